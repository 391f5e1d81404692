"""Small crops of a sample's images, for `verify`."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gigatrain.images.image import Image
from gigatrain.tile_source import TileSource

Box = tuple[slice, ...]  # a slice for each spatial axis

_SIDES = {2: (301, 437), 3: (43, 53, 61)}  # no multiple of any stride
_TRIES = 5  # places along each axis
_BLANK_TRIES = 128  # likewise, to find a pixel of background


def busiest_box(image: Image) -> Box:
    """The box with the most contrast, since a crop of glass would prove little."""
    axes = [
        [
            slice(at, min(at + side, size))
            for at in np.unique(np.linspace(0, max(size - side, 0), _TRIES, dtype=int))
        ]
        for size, side in zip(image.shape[1:], _SIDES[len(image.shape) - 1], strict=True)
    ]
    return max(itertools.product(*axes), key=lambda box: image[:, *box][0].std())


def background_value(image: Image) -> np.ndarray | None:
    """The value of each channel where the image is skipped. None if no such pixel is found."""
    places = [np.linspace(0, size - 1, _BLANK_TRIES, dtype=int) for size in image.shape[1:]]
    blank = image.blank([(at, at + 1) for at in places])
    if blank is None or not blank.any():
        return None
    first = np.unravel_index(blank.argmax(), blank.shape)
    return image[:, *(slice(at[k], at[k] + 1) for at, k in zip(places, first, strict=True))]


class Crop(TileSource):
    """A lazy image for the engine, in float64: a box of `image`, followed by background.

    The last axis is `times` as long as the box. Two tiles are computed as one only if all that
    they read is background, which a crop of tissue alone seldom offers.
    """

    def __init__(self, image: Image, box: Box, times: int = 1) -> None:
        self._image, self._box, self._background = image, box, background_value(image)
        self.values = inside = image[:, *box].astype(np.float64)
        self.shape, self.dtype = (*inside.shape[:-1], inside.shape[-1] * times), inside.dtype
        if times > 1:
            self.values = np.zeros(self.shape)
            self.values[:] = 0 if self._background is None else self._background
            self.values[..., : inside.shape[-1]] = inside

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.values[index].copy()

    def blank(self, spans: Sequence[tuple[Any, Any]]) -> np.ndarray | None:
        if self._background is None:
            return None
        inside = [
            (np.minimum(part.start + lo, part.stop - 1), np.minimum(part.start + hi, part.stop))
            for (lo, hi), part in zip(spans, self._box, strict=True)
        ]
        beyond = self._box[-1].start + spans[-1][0] >= self._box[-1].stop
        blank = self._image.blank(inside)
        return None if blank is None else blank | beyond


def crops(images: Sequence[Image], times: int) -> list[Crop]:
    """A crop of each image. Those on the grid of the first get the same box."""
    box, extent = busiest_box(images[0]), images[0].shape[1:]
    return [
        Crop(image, box, times) if image.shape[1:] == extent else Crop(image, busiest_box(image))
        for image in images
    ]
