"""An image whose background is a constant."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from gigatrain.images.image import Image, Mapped, value_range
from gigatrain.images.reading.backend import Backend
from gigatrain.images.regions import Region, corner, halves, lengths, slices

_READ_WHOLE = 2**17  # a partly blank region of up to this many pixels is read in one go


@lru_cache(maxsize=4)
def _unpacked(bits: bytes, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Unpack a mask, and return it with its summed-area table."""
    mask = np.unpackbits(np.frombuffer(bits, np.uint8), count=int(np.prod(shape))).reshape(shape)
    counts = np.pad(mask, (1, 0)).astype(np.int32)
    for axis in range(mask.ndim):
        np.cumsum(counts, axis, out=counts)
    return mask.view(bool), counts


class Masked(Mapped):
    """A view of `source` inside the coarse `mask`, and a constant outside, where nothing is read.

    The constant is `constant` if given, and otherwise the white or black of the dtype.
    """

    _workspace = 8

    def __init__(
        self, source: Image, mask: np.ndarray, white: int, constant: float | None = None
    ) -> None:
        super().__init__(source)
        self._constant = value_range(source.dtype)[white] if constant is None else constant
        # The mask is packed, since a run holds thousands of them.
        self._bits, self._cells = np.packbits(mask).tobytes(), mask.shape
        self._foreground_share = float(mask.mean())

    def _over(self, source: Image, constant: float) -> "Masked":
        """A view of another image of the same grid through this mask."""
        view = copy.copy(self)
        Mapped.__init__(view, source)
        view._constant, view._foreground_share = constant, self._foreground_share
        return view

    def _cell(self, axis: int, position: Any) -> Any:
        return position * self._cells[axis] // self.shape[axis + 1]

    def _blank(self, spans: Sequence[tuple[Any, Any]]) -> np.ndarray:
        counts = _unpacked(self._bits, self._cells)[1]
        for axis, (lo, hi) in enumerate(spans):
            first, last = self._cell(axis, lo), self._cell(axis, hi - 1)
            counts = counts.take(last + 1, axis) - counts.take(first, axis)
        return counts == 0

    def _coarse(self, region: Region) -> np.ndarray:
        """The cells of the mask under `region`."""
        cells = (
            slice(self._cell(k, lo), self._cell(k, hi - 1) + 1) for k, (lo, hi) in enumerate(region)
        )
        return _unpacked(self._bits, self._cells)[0][*cells]

    def _boxes(self, region: Region) -> list[Region]:
        coarse = self._coarse(region)
        if not coarse.any():
            return []
        if coarse.all() or math.prod(lengths(region)) <= _READ_WHOLE:
            return [region]
        return [box for half in halves(region) for box in self._boxes(half)]

    def _compute(self, values: Any, have: Region, region: Region, backend: Backend) -> Any:
        constant = self.dtype.type(self._constant).item()
        if 0 not in lengths(have) and not (coarse := self._coarse(have)).all():
            keep = backend.array(coarse)
            for axis, span in reversed(list(enumerate(have))):  # rows last, which copy fastest
                cells = self._cell(axis, np.arange(*span))
                keep = backend.take(keep, backend.array(cells - cells[0]), axis)
            values = backend.where(keep, values, constant)
        if have == region:
            return values
        out = backend.full((self.shape[0], *lengths(region)), constant, values)
        if 0 not in lengths(have):
            out[slices(have, corner(region))] = values
        return out


def unmasked(image: Image) -> Image:
    return image._source if isinstance(image, Masked) else image


def under_mask(image: Image, change: Callable[[Image], Image]) -> Image:
    """Apply `change` to an image, and leave any skipped background as it is."""
    if not isinstance(image, Masked):
        return change(image)
    return masked_like(image, change(image._source), image._constant)


def without_margin(image: Image, cells: int) -> Image:
    """The image with so many cells taken off the edge of its mask."""
    from scipy import ndimage

    if not isinstance(image, Masked) or not cells:
        return image
    mask = ndimage.minimum_filter(_unpacked(image._bits, image._cells)[0], 2 * cells + 1)
    return Masked(image._source, mask, 0, image._constant)


def masked_like(image: Image, other: Image, constant: float) -> Image:
    """Set `other`, which has the grid of `image`, to `constant` where `image` is background."""
    if not isinstance(image, Masked):
        return other
    return image._over(other, constant)
