"""Opens a path as a lazy image."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from gigatrain.errors import Error
from gigatrain.images.formats import read_pyramid
from gigatrain.images.image import Image
from gigatrain.images.levels.channels import stacked
from gigatrain.images.levels.pyramid import Orientation, Pyramid
from gigatrain.images.masks.background import Detector, choose_detector, given_mask, labelled_cells
from gigatrain.images.masks.options import MaskOptions
from gigatrain.images.storage.arrays import InMemory
from gigatrain.images.storage.colours import Opaque
from gigatrain.images.views.masked import Masked

Spacing = float | Sequence[float]


def open(
    path: str | os.PathLike,
    *,
    level: int = 0,
    mpp: float | None = None,
    spacing: Spacing | None = None,
    source_mpp: float | None = None,
    source_spacing: Spacing | None = None,
    background: Literal["keep", "skip", "auto"] = "keep",
    foreground: str | os.PathLike | np.ndarray | None = None,
    orientation: Orientation | None = None,
) -> Image:
    """Open a slide, an X-ray or a volume as an image that is read by region.

        slide = gigatrain.open("slide.svs", mpp=1.0)
        corner = slide[:, :512, :512]

    Opening does not load the image. With "skip" or "auto" as `background`, it looks for the
    foreground at a low resolution.

    Args:
        level: the pyramid level, where 0 is the finest. Levels mean different things in
            different files, so prefer `mpp`.
        mpp: resample to this many µm per pixel.
        spacing: the same in mm, as one number or one per spatial axis, in the order of `shape`.
        source_mpp, source_spacing: the true resolution of level 0, whatever the file claims.
        background: "skip" sets glass to white, or the air around a body to black. A streamed
            module then spends next to nothing on it. "auto" does so on brightfield slides only.
        foreground: your own mask instead, as a file or an array of any resolution. Where it is
            zero is background.
        orientation: needed only where a file can be read in two ways. A picture is turned as its
            EXIF tag says, unless this is "stored". A NIfTI is placed by its sform, unless this is
            "qform".
    """
    pyramid = open_pyramid(Path(path), source_mpp, source_spacing, orientation)
    wanted = _millimetres(pyramid, "", mpp, spacing)
    if wanted and level:
        raise Error(f"{path}: give either a level or a resolution, not both.")
    if background not in ("keep", "skip", "auto"):
        raise Error(f"background={background!r} is unknown. Give 'keep', 'skip' or 'auto'.")
    image = pyramid.at_spacing(wanted) if wanted else pyramid.level(level)
    detector = choose_detector(background if foreground is None else "skip", [pyramid])
    mask = Path(foreground) if isinstance(foreground, (str, os.PathLike)) else foreground
    return without_background(image, pyramid, detector, mask)


def without_background(
    image: Image,
    pyramid: Pyramid,
    detector: Detector | None,
    foreground: Path | np.ndarray | None,
    keep: Image | None = None,
    options: MaskOptions | None = None,
) -> Image:
    """Set `image`, a view of `pyramid`, to a constant outside the given or detected mask.

    `keep` has labels on the grid of `image`. Labelled pixels always stay foreground.
    """
    if detector is None:
        return image
    options = options or MaskOptions.new()
    if foreground is None:
        mask = detector.find(pyramid)
    else:
        mask = given_mask(foreground, pyramid, options)
    if mask is None or mask.all():
        return image
    if image._canonical:
        mask = pyramid.oriented(InMemory(mask[None]))[0]
    if keep is not None:
        mask = mask | labelled_cells(keep, mask.shape)
    return image if mask.all() else Masked(image, mask, detector.constant, detector.value(pyramid))


def open_pyramid(
    path: Path,
    source_mpp: float | None = None,
    source_spacing: Spacing | None = None,
    orientation: Orientation | None = None,
) -> Pyramid:
    pyramid = read_pyramid(path, orientation)
    pyramid.override = _millimetres(pyramid, "source_", source_mpp, source_spacing)
    return pyramid


def open_channels(
    paths: Sequence[Path],
    source_mpp: float | None = None,
    source_spacing: Spacing | None = None,
    orientation: Orientation | None = None,
    alpha: str = "opacity",
) -> Pyramid:
    """Open files as the channels of one image. `alpha="channel"` keeps alpha as a channel."""
    files = [open_pyramid(path, source_mpp, source_spacing, orientation) for path in paths]
    if alpha == "channel":
        for file in files:
            file.levels = [lv.codes if isinstance(lv, Opaque) else lv for lv in file.levels]
    return stacked(files)


def _millimetres(
    pyramid: Pyramid, prefix: str, mpp: float | None, spacing: Spacing | None
) -> tuple[float, ...] | None:
    name, rank = pyramid.levels[0]._name, len(pyramid.levels[0].shape) - 1
    if mpp is not None and spacing is not None:
        raise Error(f"{name}: give either {prefix}mpp or {prefix}spacing, not both.")
    millimetres = spacing if mpp is None else mpp / 1000
    if millimetres is None:
        return None
    values = tuple(np.array(millimetres, float).ravel().tolist()) * (
        1 if np.ndim(millimetres) else rank
    )
    if len(values) != rank or not all(0 < value < math.inf for value in values):
        raise Error(
            f"{name}: {prefix}{'spacing' if mpp is None else 'mpp'} must be above zero, "
            f"as one number or one for each of the {rank} axes."
        )
    return values
