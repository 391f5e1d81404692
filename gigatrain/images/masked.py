"""An image whose background is a constant."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from gigatrain.images.image import Image, Region, View, corner, lengths, slices, value_range

_READ_WHOLE = 2**20  # a partly blank region of up to this many pixels is read in one go


@lru_cache(maxsize=4)
def _unpacked(bits: bytes, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The mask, and the count of foreground cells before each corner."""
    mask = np.unpackbits(np.frombuffer(bits, np.uint8), count=int(np.prod(shape))).reshape(shape)
    counts = np.pad(mask, (1, 0)).astype(np.int32)
    for axis in range(mask.ndim):
        np.cumsum(counts, axis, out=counts)
    return mask.view(bool), counts


class Masked(View):
    """`source` where the coarse `mask` is set, and a constant elsewhere, which is not read.

    That is `constant` if given, and otherwise the white or black of the dtype.
    """

    def __init__(
        self, source: Image, mask: np.ndarray, white: int, constant: float | None = None
    ) -> None:
        super().__init__(source)
        self._constant = value_range(source.dtype)[white] if constant is None else constant
        self._bits, self._cells = np.packbits(mask).tobytes(), mask.shape  # a run holds thousands
        self._foreground_share = float(mask.mean())

    def _cell(self, axis: int, position: Any) -> Any:
        return position * self._cells[axis] // self.shape[axis + 1]

    def _blank(self, spans: Sequence[tuple[Any, Any]]) -> np.ndarray:
        counts = _unpacked(self._bits, self._cells)[1]
        for axis, (lo, hi) in enumerate(spans):
            first, last = self._cell(axis, lo), self._cell(axis, hi - 1)
            counts = counts.take(last + 1, axis) - counts.take(first, axis)
        return counts == 0

    def _read(self, region: Region) -> np.ndarray:
        out = np.full((self.shape[0], *lengths(region)), self._constant, self.dtype)
        mask, pending = _unpacked(self._bits, self._cells)[0], [region]
        while pending:
            part = pending.pop()
            cells = [self._cell(axis, np.arange(*span)) for axis, span in enumerate(part)]
            coarse = mask[tuple(slice(at[0], at[-1] + 1) for at in cells)]
            if not coarse.any():
                continue
            if coarse.all():
                out[slices(part, corner(region))] = self._source._read(part)
            elif math.prod(lengths(part)) <= _READ_WHOLE:
                keep = coarse
                for axis, at in enumerate(cells):
                    keep = keep.take(at - at[0], axis)
                np.copyto(out[slices(part, corner(region))], self._source._read(part), where=keep)
            else:
                axis = int(np.argmax(lengths(part)))
                lo, hi = part[axis]
                halves = (lo, (lo + hi) // 2), ((lo + hi) // 2, hi)
                pending += [(*part[:axis], half, *part[axis + 1 :]) for half in halves]
        return out


def masked_like(image: Image, other: Image, constant: float) -> Image:
    """`other`, on the grid of `image`, with `constant` wherever that one has its own."""
    if not isinstance(image, Masked):
        return other
    return Masked(other, _unpacked(image._bits, image._cells)[0], 0, constant)
