"""Where an image's labels lie, so that crops can be drawn around them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gigatrain.images.image import Image, pieces
from gigatrain.images.masks.annotations.raster import Rasterised
from gigatrain.images.masks.labels import IGNORED
from gigatrain.images.masks.layers import Layers, class_masks
from gigatrain.images.regions import corner

_PLACES = 512  # that are kept of each class


@dataclass(frozen=True)
class LabelPlaces:
    """A random sample of each class's pixels, as rows of coordinates."""

    by_class: dict[int, np.ndarray]

    @staticmethod
    def of(labels: Image) -> "LabelPlaces":
        generator = np.random.default_rng(0)
        if isinstance(labels, Rasterised):  # painting a whole slide would take minutes
            return LabelPlaces(labels.places(_PLACES, generator))
        if isinstance(labels, Layers) and labels.is_drawn:
            drawn_parts = (
                (n, p) for n, p in enumerate(labels.parts, 1) if isinstance(p, Rasterised)
            )
            each = {number: part.places(_PLACES, generator) for number, part in drawn_parts}
            others = {k: at for own in each.values() for k, at in own.items() if k != 1}
            return LabelPlaces(
                others | {number: own[1] for number, own in each.items() if 1 in own}
            )
        counts: dict[int, int] = {}
        by_class: dict[int, np.ndarray] = {}
        for region, values in pieces(labels):
            for number, mask in class_masks(values):
                own = np.flatnonzero(mask)
                drawn = np.unravel_index(generator.choice(own, _PLACES), mask.shape)
                new = (np.transpose(drawn) + corner(region)).astype(np.int32)
                counts[number] = counts.get(number, 0) + len(own)
                replaced = generator.random((_PLACES, 1)) * counts[number] < len(own)
                by_class[number] = np.where(replaced, new, by_class.get(number, new))
        return LabelPlaces(by_class)

    def draw(self, generator: np.random.Generator, foreground: bool) -> np.ndarray | None:
        """A pixel of a random class, so that a rare class is seen as often as a common one.

        None if the crop may lie anywhere: it need not show foreground, and nothing is ignored.
        """
        known = sorted(self.by_class.keys() - {IGNORED})
        classes = [number for number in known if number and foreground]
        if not (classes := classes or (known if IGNORED in self.by_class else [])):
            return None
        return generator.choice(self.by_class[classes[generator.integers(len(classes))]])


def crop_start(
    extent: Sequence[int],
    crop: Sequence[int],
    shares: np.ndarray,
    pixel: np.ndarray | None,
    shift: float = 0,
) -> list[int]:
    """The corner of a crop around `pixel`, or at `shares` of the way along each axis.

    The crop lies in the image, or the image in the crop, wherever that is larger. With a `shift`,
    the `shares` move the pixel off the centre, so that its place in the crop tells nothing.
    """
    starts = []
    for axis, (size, side) in enumerate(zip(extent, crop, strict=True)):
        first, last = sorted((0, size - side))
        start = first + math.floor(shares[axis] * (last - first + 1))
        if pixel is not None and size > side:
            offset = int((shares[axis] - 0.5) * shift * (side - 1))
            start = min(max(int(pixel[axis]) - side // 2 + offset, first), last)
        starts.append(start)
    return starts
