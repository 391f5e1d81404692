"""The array operations of which an image's views are made, on the device.

They mirror those in `images/backend.py`, and round at the same places. So none may be fused.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gigatrain.engine.backend.transfer import Transfer

_FLOATS = {4: torch.float32, 8: torch.float64}


class DeviceBackend:
    def __init__(self, transfer: Transfer) -> None:
        self._transfer = transfer
        # The pieces of a tile share their rows and columns, so these are sent once for all.
        self.sent_taps: dict[tuple, list[tuple[Tensor, Tensor]]] = {}

    def array(self, table: np.ndarray) -> Tensor:
        return self._transfer.fetched(torch.from_numpy(np.array(table, order="C")))

    def full(self, shape: Sequence[int], value: float, like: Tensor) -> Tensor:
        return like.new_full(shape, value)

    def floats(self, values: Tensor, dtype: np.dtype) -> Tensor:
        return values.to(_FLOATS[dtype.itemsize])

    def rounded(self, values: Tensor, like: Tensor) -> Tensor:
        return values.round_().to(like.dtype)

    def where(self, keep: Tensor, values: Tensor, other: float) -> Tensor:
        return values.masked_fill(~keep, other)

    def turned(self, values: Tensor, order: Sequence[int], flipped: Sequence[int]) -> Tensor:
        values = values.permute(*order)
        return values.flip(*flipped) if flipped else values

    def take(self, values: Tensor, index: Tensor, axis: int) -> Tensor:
        return values.index_select(axis, index)

    def weighted(
        self, values: Tensor, taps: Any, span: tuple[int, int], axis: int, dtype: np.dtype
    ) -> Tensor:
        if (key := (taps, span, axis, dtype)) not in self.sent_taps:
            positions, weights = taps.within_need(*span)
            weights = weights.astype(dtype).reshape(*weights.shape, *[1] * (values.ndim - axis - 1))
            self.sent_taps[key] = list(zip(self.array(positions), self.array(weights), strict=True))
        terms = (values.index_select(axis, index) * weight for index, weight in self.sent_taps[key])
        total = next(terms)
        for term in terms:
            total += term
            del term  # before the next is made
        return total
