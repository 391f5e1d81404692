"""The array operations that views use, in NumPy.

The engine has a torch version for GPUs. Both round at the same places, and so give the same bits.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from gigatrain.images.reading.taps import Filter


class Backend:
    """The NumPy backend. Arrays have channels as their first axis, in any memory layout."""

    def array(self, table: np.ndarray) -> Any:
        return table

    def full(self, shape: Sequence[int], value: float, like: Any) -> Any:
        return np.full(shape, value, like.dtype)

    def floats(self, values: Any, dtype: np.dtype) -> Any:
        return values.astype(dtype, copy=False)

    def rounded(self, values: Any, like: Any) -> Any:
        """Round floats to the integer dtype of `like`. `values` may be overwritten."""
        return np.rint(values, out=values).astype(like.dtype)

    def where(self, keep: Any, values: Any, other: float) -> Any:
        return np.where(keep, values, values.dtype.type(other))

    def turned(self, values: Any, order: Sequence[int], flipped: Sequence[int]) -> Any:
        return np.flip(values.transpose(order), tuple(flipped))

    def take(self, values: Any, index: Any, axis: int) -> Any:
        return values.take(index, axis)

    def weighted(
        self, values: Any, taps: Filter, span: tuple[int, int], axis: int, dtype: np.dtype
    ) -> Any:
        """Resample `axis` to the output pixels in `span`, summing in `dtype` tap by tap."""
        # The product needs `axis` outermost. Rotating the order in memory is the cheapest way.
        order = sorted(range(values.ndim), key=lambda k: -abs(values.strides[k]))
        order = order[order.index(axis) :] + order[: order.index(axis)]
        rows = np.ascontiguousarray(values.transpose(order), dtype)
        sums = _matrix(taps, span, dtype) @ rows.reshape(len(rows), -1)
        return sums.reshape(-1, *rows.shape[1:]).transpose(*map(order.index, range(len(order))))


@lru_cache(maxsize=256)  # the pieces of a read share their rows and columns
def _matrix(taps: Filter, span: tuple[int, int], dtype: np.dtype) -> Any:
    from scipy.sparse import csr_array

    positions, weights = (table.T for table in taps.within_need(*span))
    used, (first, stop) = weights != 0, taps.need(*span)
    starts = np.concatenate([[0], used.sum(1).cumsum()])
    return csr_array(
        (weights[used].astype(dtype), positions[used], starts), (len(used), stop - first)
    )
