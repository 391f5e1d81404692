"""For mammograms: which edge the breast is at, and a foreground without burned-in markers."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from gigatrain.images.image import Image
from gigatrain.images.intensity import Tones
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.masks.background import Detector
from gigatrain.images.preview import shrunk

Side = Literal["left", "right"]

_CELLS = 128  # along the thumbnail that decides the side
_LEVELS = 0.05, 0.1, 0.2  # of brightness, where air is 0 and the brightest cells are 1
_PEAK = 4  # a marker is this many times as bright as the level that parts it from the breast
_BRIDGE = 0.03  # the widest strip that does not join two parts, as a share of the image's side
_RING = 2  # the width of a part's surroundings, in cells
_IN_AIR = 1 / 3  # the least share of a marker's surroundings that is air


def without_markers(detector: Detector, pyramid: Pyramid, version: int) -> np.ndarray | None:
    """The coarse mask of the breast. None if all is to be kept.

    Version 1 is the largest part of the foreground. Version 2 first cuts out the markers, which a
    film's fog, its bright edge or the mask's margin often join to the breast.
    """
    from scipy import ndimage

    mask = detector.find(pyramid)
    if mask is None:
        return None
    if version > 1 and detector.kind == "air":
        markers, breast = _markers(_brightness(detector.above_air(pyramid)), detector.contrast)
        mask = mask & (breast | ~ndimage.maximum_filter(markers, 2 * detector.margin + 1))
    return _largest_part(mask) if mask.any() else None


def _largest_part(mask: np.ndarray) -> np.ndarray:
    from scipy import ndimage

    parts = ndimage.label(mask)[0]
    return parts == 1 + np.bincount(parts.ravel(), minlength=2)[1:].argmax()


def _brightness(cells: np.ndarray) -> np.ndarray:
    """The cells from 0 for air to about 1. A film's air is brighter than the padding round it."""
    from scipy import ndimage

    top = np.percentile(cells, 99.9) or cells.max()
    (film,) = ndimage.find_objects((cells > 0.01 * top).astype(np.uint8))
    air = min(np.percentile(cells[film], 10), 0.1 * top)
    return (cells - air) / (top - air)


def _chest_wall(body: np.ndarray, width: int) -> np.ndarray:
    """The mask of the `width` columns at the breast's taller end."""
    heights = body.reshape(-1, body.shape[-1]).sum(0)
    end = max(np.flatnonzero(heights)[[0, -1]], key=lambda column: heights[column])
    return abs(np.arange(len(heights)) - end) < width


def _markers(brightness: np.ndarray, contrast: float) -> tuple[np.ndarray, np.ndarray]:
    """The mask of the markers, and that of the breast beside them.

    A marker is far brighter than the gap between it and the breast. So is dense tissue in a fatty
    breast, but that has no air round it, and a fold of skin, but that lies at the chest wall.
    """
    from scipy import ndimage

    markers, air = np.zeros(brightness.shape, bool), brightness <= contrast
    bridge = [2 * round(_BRIDGE * size / 2) + 1 for size in brightness.shape]
    for level in _LEVELS:
        bright = brightness > level
        cores = ndimage.minimum_filter(bright, bridge, mode="constant")
        thick = ndimage.maximum_filter(cores, bridge)
        body = _largest_part(thick)
        if not body.any():
            break
        tissue = ndimage.binary_dilation(body) | _chest_wall(body, bridge[-1])
        for box, part in (*_parts(thick & ~body), *_parts(bright & ~thick)):
            if tissue[box][part].any() or brightness[box][part].max() < _PEAK * level:
                continue
            if air[box][ndimage.maximum_filter(part, 2 * _RING + 1) & ~part].mean() > _IN_AIR:
                markers[box] |= part
    return markers, body


def _parts(mask: np.ndarray) -> Iterator[tuple[tuple[slice, ...], np.ndarray]]:
    """Yield a box round each connected part and its surroundings, and the part's mask in it."""
    from scipy import ndimage

    parts = ndimage.label(mask)[0]
    for number, spans in enumerate(ndimage.find_objects(parts), start=1):
        box = tuple(slice(max(span.start - _RING, 0), span.stop + _RING) for span in spans)
        yield box, parts[box] == number


def breast_side(image: Image, tones: Tones) -> Side:
    """The brighter half, as displayed. Laterality tags do not say how the pixels are stored."""
    shown = tones.apply(shrunk(image, _CELLS, nearest=False).astype(np.float32), 2)
    columns = np.nansum(shown, (0, 1))
    half = len(columns) // 2
    return "left" if columns[:half].sum() >= columns[len(columns) - half :].sum() else "right"
