"""For mammograms: which edge the breast is at, and a foreground without burned-in markers."""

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
        markers, breast = _markers(_brightness(detector.above_air(pyramid)))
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


def _markers(brightness: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mask of the markers, and that of the breast beside them.

    A marker is far brighter than the gap between it and the breast. So is dense tissue in a fatty
    breast, but that has no air round it.
    """
    from scipy import ndimage

    markers, air = np.zeros(brightness.shape, bool), brightness <= _LEVELS[0]
    bridge = [2 * round(_BRIDGE * size / 2) + 1 for size in brightness.shape]
    for level in _LEVELS:
        bright = brightness > level
        thick = ndimage.maximum_filter(ndimage.minimum_filter(bright, bridge), bridge)
        body = _largest_part(thick)
        if not body.any():
            break
        parts = ndimage.label(bright & ~body)[0]
        beside_body = ndimage.binary_dilation(body)
        for number, box in enumerate(ndimage.find_objects(parts), start=1):
            box = tuple(slice(max(span.start - 2, 0), span.stop + 2) for span in box)
            part = parts[box] == number
            is_fringe = beside_body[box][part].any() and not thick[box][part].any()
            if is_fringe or brightness[box][part].max() < _PEAK * level:
                continue
            if air[box][ndimage.maximum_filter(part, 5) & ~part].mean() > _IN_AIR:
                markers[box] |= part
    return markers, body


def breast_side(image: Image, tones: Tones) -> Side:
    """The brighter half, as displayed. Laterality tags do not say how the pixels are stored."""
    shown = tones.apply(shrunk(image, _CELLS, nearest=False).astype(np.float32), 2)
    columns = np.nansum(shown, (0, 1))
    half = len(columns) // 2
    return "left" if columns[:half].sum() >= columns[len(columns) - half :].sum() else "right"
