"""Label images in layers, for classes that may overlap.

A label image with one channel holds class numbers. One with several has a layer for each class:
channel k is 1 where class k + 1 is, 0 where it is not, and `IGNORED` where that is unknown. With a
single class, the two forms are the same.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from gigatrain.images.image import Image, View, pieces
from gigatrain.images.masks.labels import IGNORED, label_counts
from gigatrain.images.regions import Region, blocks_in, lengths
from gigatrain.images.storage.stored import Decoded

_SLAB = 2**24  # values that are packed at a time


class ClassNumbers(View):
    """Any label image as class numbers. Where layers overlap, the first is on top."""

    def __init__(self, labels: Image) -> None:
        super().__init__(labels, (1, *labels.shape[1:]))

    def _read(self, region: Region) -> np.ndarray:
        return class_numbers(self._source._read(region))


def class_numbers(values: np.ndarray) -> np.ndarray:
    """The values of a label image as one channel of class numbers."""
    if len(values) == 1:
        return values
    numbers = _unlabelled(values)
    for number in range(len(values), 0, -1):
        numbers[values[number - 1] == 1] = number
    return numbers[None]


def _unlabelled(layers: np.ndarray) -> np.ndarray:
    """`IGNORED` where no layer is known, and elsewhere 0."""
    return (layers.min(0) == IGNORED) * np.uint8(IGNORED)


def class_masks(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the number and the mask of each class in the values of a label image.

    That includes the background and `IGNORED`, and leaves out the classes that have no pixel.
    """
    numbers = class_numbers(values)[0]
    present = np.flatnonzero(np.bincount(numbers.ravel())).tolist()
    for number in present if len(values) == 1 else (0, *range(1, len(values) + 1), IGNORED):
        is_layer = len(values) > 1 and number not in (0, IGNORED)
        if (mask := values[number - 1] == 1 if is_layer else numbers == number).any():
            yield number, mask


def class_counts(labels: Image) -> dict[int, int]:
    """The number of pixels of each class. One where layers overlap counts for each of them."""
    if labels.shape[0] == 1:
        return label_counts(labels)
    counts: Counter[int] = Counter()
    for _, values in pieces(labels):
        counts.update({n: int(np.count_nonzero(mask)) for n, mask in class_masks(values)})
    return dict(sorted(counts.items()))


class Layers(Image):
    """Label images of one class each, as the layers of one.

    With `is_drawn`, each is empty or is painted from outlines, which tell where the labels lie.
    """

    def __init__(
        self,
        name: str,
        parts: Sequence[Image],
        spacing: tuple[float, ...] | None,
        is_drawn: bool = False,
    ) -> None:
        super().__init__(name, (len(parts), *parts[0].shape[1:]), np.uint8, spacing)
        self.parts, self.is_drawn = parts, is_drawn

    def _read(self, region: Region) -> np.ndarray:
        return np.concatenate([part._read(region) for part in self.parts])


class CachedLayers(Layers):
    """Layers that are read once, and then kept in the disk cache as bits.

    A crop then takes one read, in place of decoding and resampling a file for each class. `key`
    must change whenever the values would.
    """

    def __init__(self, layers: Layers, key: tuple[Any, ...], has_ignored: bool) -> None:
        super().__init__(layers._name, layers.parts, layers.spacing)
        count, *rows, width = self.shape
        shape = (*rows, count * (1 + has_ignored), math.ceil(width / 8))
        write = partial(_write_bits, layers, has_ignored)
        self._bits = Decoded(self._name, (*key, shape), shape, np.dtype(np.uint8), write, True)

    def _read(self, region: Region) -> np.ndarray:
        *rows, (left, right) = region
        packed = self._bits.read((*rows, (0, self._bits.shape[-2]), (left // 8, -(-right // 8))))
        bits = np.unpackbits(np.moveaxis(packed, -2, 0), -1)
        bits = bits[..., left % 8 : left % 8 + lengths(region)[-1]]
        present, ignored = bits[: self.shape[0]], bits[self.shape[0] :]
        return present | ignored * np.uint8(IGNORED) if len(ignored) else present


def _write_bits(layers: Image, has_ignored: bool, out: BinaryIO) -> None:
    count, length, *rest = layers.shape
    block = max(_SLAB // (count * math.prod(rest)), 1), *rest
    for _, slab in blocks_in(tuple((0, size) for size in (length, *rest)), block):
        values = layers._read(slab)
        planes = [np.packbits(values == value, -1) for value in (1, IGNORED)[: 1 + has_ignored]]
        out.write(np.moveaxis(np.concatenate(planes), 0, -2).tobytes())
