"""A device that takes next to no time, so that only the host's work is left to measure."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_ADD_TO_EACH = torch.ops.aten._foreach_add_.List


class StubDevice(TorchDispatchMode):
    """Answers operators on meta tensors from a cache of their results' shapes."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled, and the guard takes time

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[tuple, Any] = {}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        if func is _ADD_TO_EACH and args[0][0].is_meta:  # one launch, and no result
            return None
        if func.is_view or not (args and torch.is_tensor(args[0]) and args[0].is_meta):
            return func(*args, **(kwargs or {}))
        key = func, *map(_described, args), *(kwargs.values() if kwargs else ())
        if (known := self._known.get(key, self)) is self:
            result = func(*args, **(kwargs or {}))
            self._known[key] = None if result is args[0] else _like(result)
            return result
        return args[0] if known is None else _like(known)


def _described(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(value) if isinstance(value, list) else value


def _like(known: Any) -> Any:
    if isinstance(known, torch.Tensor):
        return torch.empty_strided(known.shape, known.stride(), dtype=known.dtype, device="meta")
    return known and tuple(map(_like, known))
