"""Images that are plain arrays: in memory, or in a temporary file."""

import math
import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gigatrain.errors import Error
from gigatrain.images.image import Image
from gigatrain.images.regions import Region, lengths, slices

_GAP = 2**13  # bytes that are cheaper to read than to skip
_BUFFER = 2**22  # bytes read at a time, gaps included


def _runs(shape: Sequence[int], box: Region, axis: int) -> Iterator[tuple[tuple[int, ...], int]]:
    """Yield each index of `box` over the axes before `axis`, and the offset of its first row."""
    strides = [math.prod(shape[k + 1 :]) for k in range(axis + 1)]
    places = np.array(box[axis][0] * strides[axis])
    for k in reversed(range(axis)):
        places = np.add.outer(np.arange(*box[k]) * strides[k], places)
    return zip(np.ndindex(places.shape), places.ravel().tolist(), strict=True)


def _fill(descriptor: int, target: np.ndarray, offset: int) -> None:
    rest = target.reshape(-1).view(np.uint8).data
    while rest:
        count = os.preadv(descriptor, [rest], offset)
        if not count:
            raise EOFError("the file ends before its last pixel")
        rest, offset = rest[count:], offset + count


def read_box(
    descriptor: int, offset: int, shape: Sequence[int], dtype: np.dtype, box: Region
) -> np.ndarray:
    """Read `box` of a C-ordered array in a file. Unlike a memory map, nothing stays resident."""
    out, size = np.empty(lengths(box), dtype), dtype.itemsize
    # Whole rows along `axis` are read, several at a time, if little of each row is wasted.
    axis = len(shape) - 1
    while axis and (math.prod(shape[axis:]) - math.prod(out.shape[axis:])) * size <= _GAP:
        axis -= 1
    row, rows = tuple(shape[axis + 1 :]), out.shape[axis]
    if row == out.shape[axis + 1 :]:
        for index, place in _runs(shape, box, axis):
            _fill(descriptor, out[index], offset + place * size)
        return out
    stride, wanted = math.prod(row) * size, slices(box[axis + 1 :], [0] * len(row))
    buffer = np.empty((min(max(_BUFFER // stride, 1), rows), *row), dtype)
    for index, place in _runs(shape, box, axis):
        for first in range(0, rows, len(buffer)):
            part = buffer[: rows - first]
            _fill(descriptor, part, offset + place * size + first * stride)
            out[index][first : first + len(part)] = part[wanted]
    return out


class InMemory(Image):
    """An image that wraps an array (C, *spatial) without copying it."""

    def __init__(self, array: np.ndarray, spacing: tuple[float, ...] | None = None) -> None:
        super().__init__("array", array.shape, array.dtype, spacing)
        self._array = array

    def _read(self, region: Region) -> np.ndarray:
        return self._array[slices(region, [0] * len(region))].copy()


class OnDisk(Image):
    """A writable image in a temporary file in `folder`. It is zero until written.

    The file has channels last, so that many channels take no more system calls than one.
    """

    def __init__(
        self,
        shape: Sequence[int],
        dtype: Any,
        spacing: tuple[float, ...] | None = None,
        folder: str | Path | None = None,
    ) -> None:
        super().__init__("a temporary image", shape, dtype, spacing)
        self._folder = folder or tempfile.gettempdir()
        try:
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self._file.truncate(math.prod(self.shape) * self.dtype.itemsize)
        except OSError as error:
            raise self._failure(error) from None

    def _failure(self, error: OSError) -> Error:
        return Error(
            f"A temporary image cannot be written in {self._folder}: {error.strerror}. "
            "Make room there, or choose another folder."
        )

    def write(self, region: Region, array: np.ndarray) -> None:
        """Set all channels of `region`. Threads may write disjoint regions at once."""
        box, shape = (*region, (0, self.shape[0])), (*self.shape[1:], self.shape[0])
        if any(lo < 0 or hi > size for (lo, hi), size in zip(box, shape, strict=True)):
            raise IndexError(f"{region} is not inside {self!r}.")
        array = np.broadcast_to(array, (self.shape[0], *lengths(region)))
        array = np.ascontiguousarray(np.moveaxis(array, 0, -1), self.dtype)
        axis = len(box) - 1
        while axis and array.shape[axis] == shape[axis]:
            axis -= 1
        try:
            for index, place in _runs(shape, box, axis):
                rest, offset = array[index].reshape(-1).view(np.uint8).data, place * array.itemsize
                while rest:
                    count = os.pwrite(self._file.fileno(), rest, offset)
                    rest, offset = rest[count:], offset + count
        except OSError as error:
            raise self._failure(error) from None

    def _read(self, region: Region) -> np.ndarray:
        box, shape = (*region, (0, self.shape[0])), (*self.shape[1:], self.shape[0])
        return np.moveaxis(read_box(self._file.fileno(), 0, shape, self.dtype, box), -1, 0)
