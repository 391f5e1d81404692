"""Keeps a whole call within its budget where a trial could not tell what it needs."""

from typing import Any

import torch
from torch import Tensor

from gigatrain.engine.backend import internals, trees
from gigatrain.engine.backend.tracker import Tracker
from gigatrain.engine.backend.workspace import workspace_of

_aten = torch.ops.aten
_BY_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class OverBudget(BaseException):
    """A call would exceed its budget. It is no `Exception`, so the module cannot swallow it."""


class Watch(Tracker):
    """A tracker that raises `OverBudget` before an operator would take more than `limit` bytes.

    Until the first operator that looks at values, the call is as its trial was.
    """

    def __init__(self, limit: float, kind: str, foreseen: bool) -> None:
        super().__init__()
        self._limit, self._kind, self._foreseen = limit, kind, foreseen

    def run(self, func: Any, args: tuple, kwargs: dict) -> Any:
        self._foreseen &= _BY_VALUES.isdisjoint(func.tags)
        unknown = not (self._foreseen or func.is_view)
        if unknown and self.live + self._bytes_for(func, args, kwargs) > self._limit:
            raise OverBudget
        return func(*args, **kwargs)

    def _bytes_for(self, func: Any, args: tuple, kwargs: dict) -> int:
        operands = trees.tensors((args, kwargs))
        if torch.Tag.data_dependent_output in func.tags:
            return 0  # a number
        try:
            shapes, named = trees.replace((args, kwargs), Tensor | torch.device, _on_meta)
            result = func(*shapes, **named | ({} if operands else {"device": "meta"}))
        except Exception:
            # Its size depends on values. At most it selects all, through positions in int64.
            masks = [tensor for tensor in operands if tensor.dtype == torch.bool] or operands[:1]
            positions = sum(8 * t.ndim * t.numel() for t in masks if t.layout == torch.strided)
            return positions + sum(map(internals.size_of, operands[:1]))
        old = set(map(internals.storage_id, trees.tensors((shapes, named))))
        made = sum(t.nbytes for t in trees.tensors(result) if internals.storage_id(t) not in old)
        if func is _aten.convolution.default:
            made += workspace_of(args[0], args[1], result, args[6], self._kind)
        return made


def _on_meta(value: Tensor | torch.device) -> Tensor | torch.device:
    if isinstance(value, torch.device):
        return torch.device("meta")
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
