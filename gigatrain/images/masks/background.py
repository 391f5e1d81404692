"""Coarse foreground masks: detected on a thumbnail, or given by the user."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Literal

import numpy as np

from gigatrain.errors import Error
from gigatrain.images.formats import read_as_stored
from gigatrain.images.image import Image, pieces, value_range
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.masks.colours import codes
from gigatrain.images.masks.labels import IGNORED
from gigatrain.images.masks.layers import Layers
from gigatrain.images.masks.options import MaskOptions
from gigatrain.images.masks.placing import axes_are_open, uncropped, with_axes_of
from gigatrain.images.masks.specks import without_specks
from gigatrain.images.storage.arrays import InMemory
from gigatrain.units import format_shape

log = logging.getLogger("gigatrain.images")

_VOLUME_CELLS = 160  # at most, along each axis of a volume
_AIR = -1024  # Hounsfield units; what lies below is padding
_BLACK = 0.1  # on a slide, what is darker than this was not lit or not scanned
_SOME = 0.05  # the least share of a picture that counts as a surround of black or of glass
_INK_BLUR = 3  # cells over which the edge of ink fades to a paler colour
_STROKE = 0.08  # an ink stroke's least length, as a share of the image's side: about 3 mm
_SMALL_HOLE = 0.002  # the largest small hole, as a share of the image: about 1 mm² of a slide
_UNSTATED = 0.001, 0.001  # mm a pixel, by which specks are sized if a file states no resolution


@dataclass(frozen=True)
class Detector:
    """A foreground detector. Models store it, so any change in results needs a new `version`."""

    kind: Literal["glass", "air"]  # bright background that is set to white, or dark set to black
    # On glass, versions 1 and 2 keep specks, and 1 keeps all inside a black frame or a pen ring.
    version: Literal[1, 2, 3] = 3
    cell: int = 8  # the smallest side of a mask cell, in pixels
    cells: int = 2048  # the largest number of cells along an axis
    contrast: float = 0.03  # the least difference from the background, where white is 1
    margin: int = 2  # cells kept around all foreground

    @property
    def constant(self) -> int:
        """The background's brightness: 0 for black, or 1 for white."""
        return int(self.kind == "glass")

    def _coarse(self, pyramid: Pyramid) -> np.ndarray:
        extent = pyramid.levels[0].shape[1:]
        cell = max(self.cell, max(extent) / _most_cells(self.cells, len(extent)))
        return _thumbnail(pyramid, tuple(math.ceil(size / cell) for size in extent))

    def value(self, pyramid: Pyramid) -> float:
        """The stored value that background is set to."""
        dtype = pyramid.levels[0].dtype
        if self.kind == "glass":
            return value_range(dtype)[not pyramid.inverted]
        if pyramid.display and pyramid.display.darkest is not None and pyramid.kind != "ct":
            return pyramid.display.darkest
        if dtype.kind == "u":
            return value_range(dtype)[pyramid.inverted]
        return _AIR if pyramid.kind == "ct" else min(float(self._coarse(pyramid).min()), 0)

    def above_air(self, pyramid: Pyramid) -> np.ndarray:
        """How much brighter than `value` each cell of the mask is, in its brightest channel."""
        above = self._coarse(pyramid).astype(np.float32) - self.value(pyramid)
        return (-above if pyramid.inverted else above).clip(0).max(0)

    def find(self, pyramid: Pyramid) -> np.ndarray | None:
        """A coarse mask of the foreground, with the file's axes. None if all is to be kept."""
        if self.kind == "glass":
            kept = self._on_glass(pyramid)
        else:
            kept = self._with_margin(self._in_air(self.above_air(pyramid)))
        if not kept.any():
            log.warning("%s looks blank, so all of it is kept.", pyramid.levels[0]._name)
            return None
        return kept

    def _with_margin(self, mask: np.ndarray) -> np.ndarray:
        """The mask with its margin, and with its holes filled."""
        return _filled(_grown(mask, self.margin))

    def _on_glass(self, pyramid: Pyramid) -> np.ndarray:
        picture = _scaled_to_unit(self._coarse(pyramid), pyramid)
        if (glass := self._glass_colour(picture)) is None:
            return np.ones(picture.shape[1:], bool)
        absorbed = glass - picture
        mask = absorbed.max(0) > self.contrast
        kept = self._with_margin(mask)
        if self.version > 1 and (ink := _strokes(picture)).any():
            kept &= ~self._enclosed_by_ink(mask, kept, ink)
        if self.version < 3:
            return kept
        # Dust and shadows are grey, so a stain is measured by its colour, if the image has any.
        stain = np.ptp(absorbed, axis=0) if len(absorbed) > 1 else absorbed[0]
        axes = zip(
            pyramid.spacing or _UNSTATED, pyramid.levels[0].shape[1:], mask.shape, strict=True
        )
        cell = tuple(spacing * pixels / cells for spacing, pixels, cells in axes)
        return without_specks(kept, (stain - self.contrast).clip(0), self.margin, cell)

    def _enclosed_by_ink(self, mask: np.ndarray, kept: np.ndarray, ink: np.ndarray) -> np.ndarray:
        """The large holes that only ink encloses. Ink itself stays, as a stain may look like it."""
        from scipy import ndimage

        in_tissue = self._with_margin(mask & ~_grown(ink, _INK_BLUR))
        holes = ndimage.label(kept & ~_grown(mask, self.margin) & ~in_tissue)[0]
        large = np.bincount(holes.ravel()) > _SMALL_HOLE * holes.size
        return large[holes] & (holes > 0)

    def _glass_colour(self, picture: np.ndarray) -> np.ndarray | None:
        """The colour of the glass, or None if there is next to none."""
        darkest, clear = picture.min(0), _looks_like_glass(picture)
        lit = 1 if self.version == 1 else max((picture.max(0) > _BLACK).mean(), _SMALL_HOLE)
        # Pure white is mostly padding round the scan, and would make the real glass look stained.
        scanned = clear & (darkest < 0.995)
        glass = scanned if scanned.mean() > 0.05 * lit else clear
        if glass.mean() < 0.01 * lit:
            return None
        # Use the brightest tenth, since pale tissue also looks like glass and may outnumber it.
        palest = glass & (darkest >= np.percentile(darkest[glass], 90))
        return np.median(picture[:, palest], axis=1).reshape(-1, *[1] * darkest.ndim)

    def _in_air(self, brightest: np.ndarray) -> np.ndarray:
        top = np.percentile(brightest, 99.9)
        air = min(np.percentile(brightest, 1), 0.1 * top)
        return brightest > air + self.contrast * (top - air)


def _grown(mask: np.ndarray, cells: int) -> np.ndarray:
    from scipy import ndimage

    return ndimage.maximum_filter(mask, 2 * cells + 1)


def _filled(mask: np.ndarray) -> np.ndarray:
    """Fill holes, since fat and the lumen of a gland look like glass, and lungs like air.

    This is done plane by plane, since a scan that ends in the lungs opens them to the border.
    """
    from scipy import ndimage

    cross = ndimage.generate_binary_structure(2, 1)
    planes = [cross] if mask.ndim == 2 else [np.expand_dims(cross, axis) for axis in range(3)]
    return np.any([ndimage.binary_fill_holes(mask, plane) for plane in planes], axis=0)


def _looks_like_glass(picture: np.ndarray) -> np.ndarray:
    """The mask of pixels that are bright and colourless."""
    return (picture.min(0) > 0.75) & (np.ptp(picture, axis=0) < 0.06)


def _strokes(picture: np.ndarray) -> np.ndarray:
    """The mask of ink strokes long enough to enclose a large hole, which excludes dark nuclei."""
    from scipy import ndimage

    parts = ndimage.label(_ink(picture), np.ones((3, 3)))[0]
    lengths = [max(s.stop - s.start for s in box) for box in ndimage.find_objects(parts)]
    return (np.array([0, *lengths]) > _STROKE * math.sqrt(parts.size))[parts]


def _ink(picture: np.ndarray) -> np.ndarray:
    """The mask of pixels coloured like a frame or a marker pen, and unlike common stains."""
    brightest = picture.max(0)
    if len(picture) != 3:
        return brightest < 2 * _BLACK
    red, green, blue = picture
    black = (brightest < 2 * _BLACK) | ((brightest < 0.6) & (np.ptp(picture, axis=0) < 0.08))
    green_or_cyan = green > red + 0.12
    deep_blue = (blue > green + 0.25) & (red < green + 0.05)
    bright_red = (red > green + 0.35) & (blue < green + 0.15) & (green < blue + 0.1)
    return black | green_or_cyan | deep_blue | bright_red


@lru_cache(maxsize=1)  # a thumbnail reads a whole volume, and both mask and constant need it
def _thumbnail(pyramid: Pyramid, extent: tuple[int, ...]) -> np.ndarray:
    return np.nan_to_num(pyramid.covering(extent)[:])


def _most_cells(cells: int, rank: int) -> int:
    return cells if rank == 2 else min(cells, _VOLUME_CELLS)


def _scaled_to_unit(values: np.ndarray, pyramid: Pyramid) -> np.ndarray:
    low, high = value_range(values.dtype)[:: -1 if pyramid.inverted else 1]
    return (values.astype(np.float32) - low) / (high - low)


def choose_detector(setting: str, pyramids: Sequence[Pyramid]) -> Detector | None:
    """Choose the detector for `keep`, `skip` or `auto`, by a majority of up to five images."""
    if setting == "keep":
        return None
    few = pyramids[:: -(-len(pyramids) // 5)]
    if 2 * sum(_may_be_glass(p, setting) and _is_brightfield(p) for p in few) > len(few):
        return Detector("glass")
    # Version 3 changed nothing in air. With 2, new and earlier runs share caches and ensembles.
    return Detector("air", version=2) if setting == "skip" else None


def _is_brightfield(pyramid: Pyramid) -> bool:
    picture = _scaled_to_unit(pyramid.thumbnail(64)[:], pyramid)
    brightest = picture.max(0)
    if pyramid.kind != "slide" and np.ptp(picture, axis=0).max() < 0.01:
        return False  # a grey picture that was saved with three channels
    # Floats far above 1 are measurements, not shades between black and white.
    if 0.4 < np.median(brightest) < 1.01:
        # A fundus or an endoscope's view is bright too, but has black round it, and no glass.
        black, glass = (brightest <= _BLACK).mean(), _looks_like_glass(picture).mean()
        return bool(black < _SOME or glass > _SOME)
    # A slide in a wide black frame is mostly glass, unlike fluorescence, and has some colour,
    # unlike an X-ray.
    lit = picture[:, brightest > _BLACK]
    coloured = (np.ptp(lit, axis=0) > 0.03).any()
    return bool(coloured and lit.max() < 1.01 and _looks_like_glass(lit).mean() > 1 / 3)


def _may_be_glass(pyramid: Pyramid, setting: str) -> bool:
    level = pyramid.levels[0]
    # A bright grey picture is more often an X-ray than a slide.
    grey_slide = setting == "skip" and pyramid.kind == "slide" and level.dtype.kind != "i"
    return pyramid.kind in ("slide", "picture") and (level.shape[0] == 3 or grey_slide)


def _is_scaled_copy(full: Sequence[int], extent: Sequence[int]) -> bool:
    ratios = [a / b for a, b in zip(full, extent, strict=False)]
    return all(abs(ratio / ratios[-1] - 1) <= 2 / min(extent) + 0.01 for ratio in ratios)


def given_mask(mask: Path | np.ndarray, pyramid: Pyramid, options: MaskOptions) -> np.ndarray:
    """Reduce the user's mask, of any resolution, to a coarse grid. Nonzero is foreground."""
    name, image = mask if isinstance(mask, Path) else "The foreground mask", pyramid.levels[0]
    fits = partial(_is_scaled_copy, image.shape[1:])

    def fitted(pyramid: Pyramid, file: Pyramid | None, source: Image) -> Image:
        if isinstance(mask, Path) and file:
            source = uncropped(mask, pyramid, file, source) or source
        extent = source.shape[1:]
        # A volume may be scaled differently along each axis, unless they are only swapped.
        swapped = file and axes_are_open(pyramid, file, options) and fits(extent[::-1])
        free = len(extent) == 3 and not swapped
        if len(extent) != len(image.shape) - 1 or not (free or fits(extent)):
            raise Error(
                f"{name} is {format_shape(extent)}, which is not a scaled copy of {image._name} "
                f"({format_shape(image.shape[1:])}). Give a mask of the whole image, at any "
                "resolution."
            )
        return source

    if isinstance(mask, np.ndarray):
        source = fitted(pyramid, None, InMemory(mask[None]))
    else:
        file = read_as_stored(mask)
        # Read the coarsest level that is fine enough. Averaging further would lose small specks.
        fine = [level for level in file.levels if max(level.shape[1:]) >= Detector.cells]
        source = codes(fine[-1] if fine else file.levels[0], options)
        source = with_axes_of(pyramid, file, source, fitted, options)
    extent = source.shape[1:]
    most = _most_cells(Detector.cells, len(extent))
    cells = _any_in_cells(source, [min(size, most) for size in extent], lambda v: v != 0)
    if not cells.any():
        raise Error(f"{name} is zero everywhere. Mark the foreground with any other value.")
    return cells


def labelled_cells(labels: Image, shape: Sequence[int]) -> np.ndarray:
    """The cells of a coarse grid in which some pixel is labelled as foreground."""
    if isinstance(labels, Layers) and labels.is_drawn:
        return np.any([labelled_cells(part, shape) for part in labels.parts], axis=0)
    if hasattr(labels, "_coarse_foreground"):
        # Grow by one cell, since outlines and pixels are rounded to cells differently.
        return _grown(labels._coarse_foreground(tuple(shape)), 1)
    return _any_in_cells(labels, shape, lambda v: (v != 0) & (v != np.int64(IGNORED)))


def _any_in_cells(
    image: Image, shape: Sequence[int], test: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """The cells in which any pixel passes `test`. Pixels map to cells as in `Masked`."""
    mask = np.zeros(shape, bool)
    for part, values in pieces(image):
        marked, places = test(values).any(0), []
        if not marked.any():
            continue
        for axis, span in enumerate(part):
            cell = np.arange(*span) * shape[axis] // image.shape[axis + 1]
            cells, starts = np.unique(cell, return_index=True)
            marked = np.logical_or.reduceat(marked, starts, axis)
            places.append(cells)
        mask[np.ix_(*places)] |= marked
    return mask
