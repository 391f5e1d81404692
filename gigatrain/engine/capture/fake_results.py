"""What the commonest operators return for fake tensors, learnt once for all image sizes.

PyTorch works that out in Python, for each new shape, in up to 10 ms. But the dtypes and the order
in memory do not depend on the size of a feature map, and its extent is that of the input, or
follows from a convolution's formula.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gigatrain.engine.backend import internals

_aten = torch.ops.aten
# Only the first argument of these is a feature map.
_WITH_WEIGHTS = _aten.convolution, _aten.native_batch_norm, _aten.cudnn_batch_norm
_MOST_LEARNT = 2**14

Shape = tuple[int, ...]


class _Result(NamedTuple):
    """A tensor's metadata. A feature map has only its batch and channels here, and no strides."""

    shape: Shape
    strides: Shape | None
    channels_last: bool
    dtype: torch.dtype
    device: torch.device


class _Unusual(Exception):
    """The call is left to PyTorch."""


# By operator and arguments. An entry of None stands for the first argument, changed in place.
_learnt: dict[tuple, tuple[bool, list[_Result | None]]] = {}


class FakeMode(internals.FakeMode):
    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def ask_pytorch() -> Any:
            with internals.unlogged_fake_errors():
                return super(FakeMode, self).dispatch(func, types, args, kwargs or {})

        return self.recall(func, args, kwargs or {}, ask_pytorch)

    def recall(self, func: Any, args: tuple, kwargs: dict, ask_pytorch: Callable) -> Any:
        """An operator's result, from the cache if possible. Other modes may call this directly."""
        if self.spent or not _is_common(func):
            return ask_pytorch()
        with internals.without_function_modes():
            return self._recalled(func, args, kwargs, ask_pytorch)

    def _recalled(self, func: Any, args: tuple, kwargs: dict, ask_pytorch: Callable) -> Any:
        try:
            key, extent = self._describe(func, args, kwargs)
        except _Unusual:
            return ask_pytorch()
        if known := _learnt.get(key):
            results = [args[0] if r is None else self._make(r, extent) for r in known[1]]
            return results[0] if known[0] else tuple(results)
        result = ask_pytorch()
        single = isinstance(result, Tensor)
        try:
            tensors = [result] if single else result
            described = [None if t is args[0] else self._result(t, extent) for t in tensors]
        except _Unusual:
            return result
        if len(_learnt) >= _MOST_LEARNT:
            _learnt.clear()
        _learnt[key] = single, described
        return result

    def _describe(self, func: Any, args: tuple, kwargs: dict) -> tuple[tuple, Shape]:
        """A cache key without the extent of the feature maps, and the extent of the results."""
        first = args[0][0] if isinstance(args[0], (list, tuple)) and args[0] else args[0]
        extent = tuple(first.shape[2:]) if isinstance(first, Tensor) and first.ndim > 3 else ()
        if func.overloadpacket not in _WITH_WEIGHTS:
            extents = (tuple(t.shape[2:]) for t in args if isinstance(t, Tensor) and t.ndim > 3)
            extent = max(extent, *extents, (), key=math.prod)
        extent = extent if min(extent, default=0) > 1 else ()

        def described(value: Any, extent: Shape) -> Any:
            if isinstance(value, Tensor):
                return self._result(value, extent, broadcast=True)
            if isinstance(value, (list, tuple)):
                return tuple(described(item, extent) for item in value)
            if isinstance(value, torch.device) and value.type == "cuda" and value.index is None:
                raise _Unusual  # the current GPU may change between calls
            return float if isinstance(value, float) else (type(value), value)

        of_others = () if func.overloadpacket in _WITH_WEIGHTS else extent
        operands = described(args[0], extent), described((*args[1:], *kwargs.items()), of_others)
        if extent and func.overloadpacket is _aten.convolution:
            extent = _convolved(*args)
        return (func, torch.get_default_dtype(), len(extent), *operands), extent

    def _result(self, tensor: Any, extent: Shape, broadcast: bool = False) -> _Result:
        device = self.device_of(tensor)
        if device is None:
            raise _Unusual
        shape, strides = tuple(tensor.shape), tensor.stride()
        if extent and shape[2:] == extent:
            for channels_last in (False, True):
                if strides == _strides(shape, channels_last):
                    return _Result(shape[:2], None, channels_last, tensor.dtype, device)
            raise _Unusual
        # There is no telling how such a tensor would change with another extent.
        if extent and (max(shape[-len(extent) :], default=1) > 1 if broadcast else len(shape) > 1):
            raise _Unusual
        return _Result(shape, strides, False, tensor.dtype, device)

    def _make(self, result: _Result, extent: Shape) -> Tensor:
        shape, strides = result.shape, result.strides
        if strides is None:
            shape += extent
            strides = _strides(shape, result.channels_last)
        return self.empty(shape, strides, result.dtype, result.device)


@cache
def _is_common(func: Any) -> bool:
    if not hasattr(func, "overloadpacket") or internals.has_out_argument(func):
        return False
    listed = func.overloadpacket in (*_WITH_WEIGHTS, _aten.cat, _aten._to_copy, _aten.empty)
    return listed or (torch.Tag.pointwise in func.tags and not func.is_view)


@lru_cache(maxsize=1024)
def _strides(shape: Shape, channels_last: bool) -> Shape:
    order = (0, *range(2, len(shape)), 1) if channels_last else range(len(shape))
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


def _convolved(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    *_: Any,
) -> Shape:
    rank = x.ndim - 2
    # With channels last, a CPU's choice of kernel, and so of the result's order, depends on size.
    on_gpu = internals.fake_device(x).type == "cuda"
    ordered = on_gpu or (x.is_contiguous() and weight.is_contiguous())
    if transposed or not ordered or {len(stride), len(padding), len(dilation)} != {rank}:
        raise _Unusual
    axes = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation, strict=False)
    extent = tuple((n + 2 * p - d * (k - 1) - 1) // max(s, 1) + 1 for n, k, s, p, d in axes)
    if min(extent) < 2:
        raise _Unusual
    return extent
