"""`open`: from a path to a lazy image."""

import math
import os
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from gigatrain.errors import Error
from gigatrain.images.formats import FORMATS
from gigatrain.images.image import Image
from gigatrain.images.pyramid import Pyramid

Spacing = float | Sequence[float]


def open(
    path: str | os.PathLike,
    *,
    level: int = 0,
    mpp: float | None = None,
    spacing: Spacing | None = None,
    source_mpp: float | None = None,
    source_spacing: Spacing | None = None,
) -> Image:
    """Open a slide without reading its pixels.

        slide = gigatrain.open("slide.svs", mpp=1.0)
        corner = slide[:, :512, :512]

    Args:
        level: the pyramid level, where 0 is the finest. Levels mean different things in
            different files, so prefer `mpp`.
        mpp: resample to this many µm per pixel.
        spacing: the same in mm, as one number or one per spatial axis.
        source_mpp, source_spacing: the true resolution of level 0, whatever the file claims.
    """
    pyramid = open_pyramid(Path(path), source_mpp, source_spacing)
    wanted = _millimetres(pyramid, "", mpp, spacing)
    if wanted and level:
        raise Error(f"{path}: give either a level or a resolution, not both.")
    return pyramid.at_spacing(wanted) if wanted else pyramid.level(level)


def open_pyramid(
    path: Path, source_mpp: float | None = None, source_spacing: Spacing | None = None
) -> Pyramid:
    try:
        if not path.exists():
            raise Error(f"{path} does not exist. Check the path.")
        found = (import_module(f"gigatrain.images.formats.{name}").read(path) for name in FORMATS)
        pyramid = next(filter(None, found), None)
    except OSError as error:
        raise Error(
            f"{path} cannot be read: {error.strerror}. Check the path and its permissions."
        ) from None
    if pyramid is None:
        what = (
            "empty" if path.is_file() and not path.stat().st_size else "not a slide, or is damaged"
        )
        raise Error(f"{path} is {what}. Give a TIFF, SVS, NDPI or other file that OpenSlide reads.")
    pyramid.override = _millimetres(pyramid, "source_", source_mpp, source_spacing)
    return pyramid


def _millimetres(
    pyramid: Pyramid, prefix: str, mpp: float | None, spacing: Spacing | None
) -> tuple[float, ...] | None:
    name, rank = pyramid.levels[0]._name, len(pyramid.levels[0].shape) - 1
    if mpp is not None and spacing is not None:
        raise Error(f"{name}: give either {prefix}mpp or {prefix}spacing, not both.")
    given = spacing if mpp is None else mpp / 1000
    if given is None:
        return None
    values = tuple(map(float, given)) if isinstance(given, Sequence) else (float(given),) * rank
    if len(values) != rank or not all(0 < value < math.inf for value in values):
        raise Error(
            f"{name}: {prefix}{'spacing' if mpp is None else 'mpp'} must be above zero, "
            f"as one number or one for each of the {rank} axes."
        )
    return values
