"""Coarse masks of what is worth looking at: found on a thumbnail, or given by the user."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import PIL.Image

from gigatrain.errors import Error
from gigatrain.images.formats import read_pyramid
from gigatrain.images.image import Image, value_range
from gigatrain.images.pyramid import Pyramid
from gigatrain.units import format_shape

log = logging.getLogger("gigatrain")

_BAND = 256  # rows of a mask file that are read at a time


@dataclass(frozen=True)
class Detector:
    """Stored with a model. A change to what these settings find needs a new version."""

    kind: Literal["glass", "air"]  # bright and set to white, or dark and set to black
    version: Literal[1] = 1
    cell: int = 8  # the mask has a cell for at least this many pixels a side,
    cells: int = 2048  # and at most this many cells along the image
    contrast: float = 0.03  # of foreground against background, in the range from black to white
    margin: int = 2  # cells kept round all foreground

    @property
    def constant(self) -> int:
        """From 0 for black to 1 for white."""
        return int(self.kind == "glass")

    def _coarse(self, pyramid: Pyramid) -> np.ndarray:
        longest = min(self.cells, -(-max(pyramid.levels[0].shape[1:]) // self.cell))
        return _unit(pyramid.thumbnail(longest)[:])

    def find(self, pyramid: Pyramid) -> np.ndarray | None:
        """A coarse mask of the foreground. None if all of the image is to be kept."""
        from scipy import ndimage

        picture = self._coarse(pyramid)
        mask = self._on_glass(picture) if self.kind == "glass" else self._in_air(picture)
        if not mask.any():
            log.warning("%s looks blank, so all of it is kept.", pyramid.levels[0]._name)
            return None
        # Holes stay: fat and the lumen of a gland look like glass, and lungs like air.
        mask = ndimage.maximum_filter(mask, 2 * self.margin + 1)
        return ndimage.binary_fill_holes(mask)

    def _on_glass(self, picture: np.ndarray) -> np.ndarray:
        darkest, brightest = picture.min(0), picture.max(0)
        clear = (darkest > 0.75) & (brightest - darkest < 0.06)
        # Pure white is mostly padding round the scan, and would make the real glass look stained.
        scanned = clear & (darkest < 0.995)
        glass = scanned if scanned.mean() > 0.05 else clear
        if glass.mean() < 0.01:
            return np.ones(darkest.shape, bool)
        # The brighter half, since pale tissue passes for clear too.
        colour = np.median(picture[:, glass & (darkest >= np.median(darkest[glass]))], axis=1)
        return (colour[:, None, None] - picture).max(0) > self.contrast

    def _in_air(self, picture: np.ndarray) -> np.ndarray:
        brightest = picture.max(0)
        top = np.percentile(brightest, 99.9)
        air = min(np.percentile(brightest, 1), 0.1 * top)
        return brightest > air + self.contrast * (top - air)


def _unit(values: np.ndarray) -> np.ndarray:
    low, high = value_range(values.dtype)
    return (values.astype(np.float32) - low) / (high - low)


def choose_detector(setting: str, pyramids: Sequence[Pyramid]) -> Detector | None:
    """For `keep`, `skip` or `auto`, by what most of a few of the images look like."""
    if setting == "keep":
        return None
    pictures = [_unit(p.thumbnail(64)[:]) for p in pyramids[:: -(-len(pyramids) // 5)]]
    bright = [picture for picture in pictures if np.median(picture.max(0)) > 0.4]
    slides = [picture for picture in bright if len(picture) == 3]
    if 2 * len(slides if setting == "auto" else bright) > len(pictures):
        return Detector("glass")
    return Detector("air") if setting == "skip" else None


def given_mask(mask: Path | np.ndarray, image: Image) -> np.ndarray:
    """The user's mask of any resolution, made coarse. All that is not zero is foreground."""
    name = mask if isinstance(mask, Path) else "The foreground mask"
    if isinstance(mask, np.ndarray):
        values = mask != 0
    else:
        values = _read_picture(mask)
        values = _read_slide(read_pyramid(mask)) if values is None else values
    ratios = [a / b for a, b in zip(image.shape[1:], values.shape, strict=False)]
    if (
        values.ndim != len(image.shape) - 1
        or abs(ratios[0] / ratios[-1] - 1) > 2 / min(values.shape) + 0.01
    ):
        raise Error(
            f"{name} is {format_shape(values.shape)}, which is no scaled copy of {image._name} "
            f"({format_shape(image.shape[1:])}). Give a mask of the whole image, at any resolution."
        )
    if not values.any():
        raise Error(f"{name} is zero everywhere. Mark the foreground with any other value.")
    for axis, size in enumerate(values.shape):
        starts = np.arange(min(size, Detector.cells)) * size // min(size, Detector.cells)
        values = np.logical_or.reduceat(values, starts, axis)
    return values


def _read_picture(path: Path) -> np.ndarray | None:
    try:
        with PIL.Image.open(path, formats=("PNG", "BMP", "GIF")) as picture:
            values = np.asarray(
                picture.convert("RGB") if picture.mode in ("RGBA", "LA") else picture
            )
    except PIL.Image.DecompressionBombError:
        raise Error(
            f"{path} is too large a PNG. Shrink the mask, or save it as a tiled TIFF."
        ) from None
    except OSError:
        return None
    return values.any(2) if values.ndim == 3 else values != 0


def _read_slide(pyramid: Pyramid) -> np.ndarray:
    """From the coarsest level that is fine enough, in bands, since an average would lose specks."""
    fine = [level for level in pyramid.levels if max(level.shape[1:]) >= Detector.cells]
    level = fine[-1] if fine else pyramid.levels[0]
    step = -(-max(level.shape[1:]) // Detector.cells)
    band, starts = step * max(_BAND // step, 1), np.arange(0, level.shape[2], step)
    rows = []
    for y in range(0, level.shape[1], band):
        values = np.logical_or.reduceat(level[:, y : y + band].any(0), starts, 1)
        rows.append(np.logical_or.reduceat(values, np.arange(0, len(values), step), 0))
    return np.concatenate(rows)
