"""`x[mask]`: the pixels that a mask picks, whose number is not known before they are computed.

A selection keeps all pixels as rows, beside the mask. Whatever treats each row alone runs on all
of them, and a reduction counts only those that were picked. All else is refused.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from gigatrain.engine.backend import trees
from gigatrain.engine.capture import ops
from gigatrain.engine.capture.builder import Builder
from gigatrain.engine.ir.graph import Reduction, wide

_REDUCTIONS = frozenset("sum mean var std max min amax amin any all logsumexp".split())
_LOSSES = frozenset(
    """l1_loss mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy
    binary_cross_entropy_with_logits""".split()
)
_OPERATORS = """add sub mul truediv floordiv mod pow and or xor matmul""".split()
_HARMLESS = 0.5  # in the rows that were not picked, so that no gradient there is NaN


def select(builder: Builder, func: Callable, args: tuple, kwargs: dict) -> "Selection | None":
    """The `Selection` that the call makes, or None unless it masks a feature map's pixels."""
    if ops.name_of(func) == "masked_select" and len(args) == 2:
        x, mask, dim = args[0], args[1].expand_as(args[0]), 0
    elif func is Tensor.__getitem__ and (mask_and_dim := _mask_in(args[1])):
        x, (mask, dim) = args[0], mask_and_dim
    else:
        return None
    dims, layout = range(dim, dim + mask.ndim), builder.layout(x)
    if not layout or x.shape[dim : dims.stop] != mask.shape:
        return None
    if any(spatial and d not in dims for d, spatial in enumerate(layout.dims)):
        return None
    rows = x.flatten(dim, dims.stop - 1)
    return Selection(builder, rows, dim, mask, builder.node(mask).index)


def _mask_in(index: Any) -> tuple[Tensor, int] | None:
    """The mask of `x[mask]` or `x[:, mask]`, and its first dimension."""
    items = index if isinstance(index, tuple) else (index,)
    picks = [(d, item) for d, item in enumerate(items) if not _is_everything(item)]
    if len(picks) == 1 and isinstance(mask := picks[0][1], Tensor) and mask.dtype == torch.bool:
        return (mask, picks[0][0]) if mask.ndim else None
    return None


def _is_everything(item: Any) -> bool:
    return isinstance(item, slice) and item == slice(None)


class Selection:
    """A stand-in for `x[mask]`. Dimension `dim` of `rows` holds every pixel, picked or not."""

    def __init__(self, builder: Builder, rows: Tensor, dim: int, mask: Tensor, key: int) -> None:
        self._builder, self._dim, self._mask, self._key = builder, dim, mask, key
        self._picked = mask.reshape(-1, *[1] * (rows.ndim - dim - 1)).clone()
        self._rows = self._filled(rows, _HARMLESS if rows.is_floating_point() else 0)
        self.dtype, self.device, self.ndim = rows.dtype, rows.device, rows.ndim

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: tuple, kwargs: Any = None) -> Any:
        return apply(func, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if (name.startswith("_") and not name.startswith("__")) or not hasattr(Tensor, name):
            raise AttributeError(name)
        if name == "dim":
            return lambda: self.ndim
        if not callable(method := getattr(Tensor, name)):
            self.refuse(name)
        return partial(_call, method, self)

    def refuse(self, name: str) -> NoReturn:
        self._builder.refuse(
            f"it uses `{name.strip('_')}` on a selection `x[mask]`, whose shape depends on tensor "
            "values",
            "Reduce the selection at once, or multiply by the mask and divide by its sum",
        )

    def _filled(self, rows: Tensor, value: float) -> Tensor:
        return rows.masked_fill(~self._picked, value)

    def _like(self, rows: Tensor) -> "Selection":
        return Selection(self._builder, rows, self._dim, self._mask, self._key)

    def _by_row(self, func: Callable, args: tuple, kwargs: dict) -> Any:
        """Run the call on all rows, and refuse it unless it treats each row alone."""
        builder, name = self._builder, ops.name_of(func)
        count, rows = len(builder.graph.nodes), builder.node(self._rows).field.dims[self._dim]
        if any(map(builder.layout, trees.tensors((args, kwargs)))):
            self.refuse(name)
        args, kwargs = trees.replace((args, kwargs), Selection, lambda s: s._rows)
        result = func(*args, **kwargs)
        new = builder.graph.nodes[count:]
        if any(isinstance(n.op, Reduction) or n.op.positional or any(n.op.reach) for n in new):
            self.refuse(name)
        if not (tensors := trees.tensors(result)):
            self.refuse(name)
        for layout in map(builder.layout, tensors):
            if not layout or layout.dims[self._dim : self._dim + 1] != (rows,):
                self.refuse(name)
        return trees.replace(result, Tensor, self._like)

    def _reduced(self, name: str, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
        x = self._rows
        dims = ops.dim_list(dim, x.ndim)
        over: dict[str, Any] = {"dim": dims, "keepdim": keepdim}
        if name in ("max", "min") and dim is not None:  # positions would count all rows
            self.refuse(name)
        others = math.prod(x.shape[d] for d in dims if d != self._dim)
        if name in ("any", "all"):
            hits = self._filled((x != 0) if name == "any" else (x == 0), False).sum(**over)
            return hits > 0 if name == "any" else hits == 0
        if name == "sum":
            return self._filled(x, 0).sum(**over, **options)
        if not x.is_floating_point():
            self.refuse(name)
        count = self._picked.sum() * others
        if name == "logsumexp":
            return self._filled(x, -math.inf).logsumexp(**over)
        if name.endswith(("max", "min")):
            largest = name.endswith("max")
            x = self._filled(x, -math.inf if largest else math.inf)
            return torch.where(count > 0, (x.amax if largest else x.amin)(**over), math.nan)
        total = self._filled(x, 0).sum(dims, keepdim=True, dtype=wide(x.dtype))
        if name == "mean":
            mean = total / count
            return (mean if keepdim else mean.squeeze(dims)).to(options.get("dtype") or x.dtype)
        squares = self._filled(x - total / count, 0).square().sum(**over)
        variance = squares / (count - options.get("correction", int(options.get("unbiased", True))))
        return (variance if name == "var" else variance.sqrt()).to(x.dtype)


def _call(func: Callable, *args: Any, **kwargs: Any) -> Any:
    return apply(func, args, kwargs)


def apply(func: Callable, args: tuple, kwargs: dict) -> Any:
    """Run a torch call that has a selection among its arguments."""
    name, (first, *others) = ops.name_of(func), trees.leaves((args, kwargs), Selection)
    if any((s._key, s._dim) != (first._key, first._dim) for s in others):
        first.refuse(f"{name}` with another mask, or the same mask computed again, `{name}")
    if func is Tensor.__setitem__ and args[2] is first:
        return _assign(args[0], args[1], first)
    if (name.endswith("_") and not name.endswith("__")) or name == "__setitem__":
        first.refuse(name)
    if name in _REDUCTIONS and args[0] is first and not others and not trees.tensors(args):
        dim = args[1] if len(args) > 1 else kwargs.get("dim")
        if len(args) > 2 or isinstance(dim, bool):
            first.refuse(name)
        if first._dim in ops.dim_list(dim, first.ndim):
            return first._reduced(name, *args[1:], **kwargs)
    reduction = kwargs.get("reduction", "none")
    if reduction != "none" and (kwargs.get("size_average"), kwargs.get("reduce")) == (None, None):
        if (
            func in (F.cross_entropy, F.nll_loss)
            and others
            and not others[0].dtype.is_floating_point
        ):
            target = others[0]._filled(others[0]._rows, kwargs["ignore_index"])
            return func(first._rows, target, **kwargs)
        if name in _LOSSES and (kwargs.get("weight") is None or "cross_entropy" in name):
            return first._by_row(func, args, kwargs | {"reduction": "none"})._reduced(reduction)
    return first._by_row(func, args, kwargs)


def _assign(x: Tensor, index: Any, values: Selection) -> None:
    """Carry out `x[mask] = y[mask]`, which is also how `x[mask] *= 2` ends."""
    builder, mask_and_dim = values._builder, _mask_in(index)
    if not mask_and_dim or (builder.node(mask_and_dim[0]).index, mask_and_dim[1]) != (
        values._key,
        values._dim,
    ):
        values.refuse("setitem")
    mask, dim = mask_and_dim
    new = values._rows.unflatten(dim, mask.shape)
    x.copy_(torch.where(mask.reshape(*mask.shape, *[1] * (x.ndim - dim - mask.ndim)), new, x))


def _method(name: str) -> Callable:
    return lambda self, *args: apply(getattr(Tensor, name), (self, *args), {})


for _name in "neg abs invert eq ne lt le gt ge getitem setitem".split():
    setattr(Selection, f"__{_name}__", _method(f"__{_name}__"))
for _name in _OPERATORS:
    setattr(Selection, f"__{_name}__", _method(f"__{_name}__"))
    setattr(Selection, f"__r{_name}__", _method(f"__r{_name}__"))
for _name in "len iter bool float int".split():
    setattr(Selection, f"__{_name}__", lambda self, name=_name: self.refuse(name))
