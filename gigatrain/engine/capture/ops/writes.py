"""In-place writes. The graph is in single assignment, so each makes a new field."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gigatrain.engine.backend.internals import storage_id
from gigatrain.engine.capture.builder import Builder
from gigatrain.engine.capture.ops.statistics import Standardize
from gigatrain.engine.capture.ops.table import Local, NotLocal, Site, name_of, replay, rule
from gigatrain.engine.ir.graph import Node


def check_writable(site: Site, target: Tensor) -> None:
    """Raise unless the in-place write to `target` can be rewritten as a new field."""
    if site.seen.reshapes_in_place and site.layout(target):
        site.builder.refuse(
            f"`{name_of(site.func)}` changes a feature map's strides or size in place",
            "Use `view` or a slice",
        )
    if site.builder.outlasts_call(target) or site.seen.reshapes_in_place:
        raise NotLocal("changes a tensor in place")
    if target.requires_grad and not torch.is_grad_enabled():
        site.builder.refuse(
            f"`{name_of(site.func).strip('_')}` changes a feature map in place under no_grad, "
            "behind autograd's back",
            "Write it out of place",
        )


def in_place(site: Site) -> Any:
    """Lower an in-place call as a new field. A tile that nothing else needs is still reused."""
    builder = site.builder
    inputs, count = [builder.node(tensor) for tensor in site.operands], len(builder.graph.nodes)
    result = _out_of_place(site)
    node = builder.node(result)
    if (
        node.index == count
        and isinstance(node.op, Local)
        and node.fields == tuple(operand.index for operand in inputs)
        and site.out is site.operands[0]
        and node.dtype == inputs[0].dtype
    ):
        cost = node.op.cost
        if cost.saves_inputs and _keeps_only_its_result(site, inputs[0], node):
            node.op.cost = cost = cost._replace(saves_inputs=(), saves_output=True)
        if not cost.saves_inputs:
            node.op.overwrite = replay(site)
    return result


def _keeps_only_its_result(site: Site, before: Node, node: Node) -> bool:
    """Whether backward needs only the result, as after LeakyReLU, and every tile can be reused.

    Out of place, that activation would keep its input too. After a normalisation that nothing else
    reads, a tile is never a crop or a view.
    """
    nodes = site.builder.graph.nodes[before.index : node.index]
    return (
        isinstance(before.op, Standardize)
        and not any(before.index in other.fields for other in nodes)
        and all(storage_id(saved) == storage_id(site.out) for saved in site.seen.saved)
    )


def _out_of_place(site: Site) -> Any:
    target, name = site.out, name_of(site.func).strip("_")
    check_writable(site, target)
    if site.kwargs.get("inplace"):
        return site.func(*site.args, **site.kwargs | {"inplace": False})
    if name in ("zero", "fill"):
        value = (*site.args, *site.kwargs.values(), 0)[1]
        return target.masked_fill(torch.ones((), dtype=torch.bool, device=target.device), value)
    if name == "copy":
        return _replaced(target, site.args[1].to(target.dtype).expand_as(target))
    if name_of(site.func).startswith("__i"):
        name = f"__{name[1:]}__"
    for owner in (Tensor, torch, F):
        if hasattr(owner, name) and not site.seen.random:
            return getattr(owner, name)(*site.args, **site.kwargs)
    raise NotLocal("has no rule for tiles")


def _replaced(old: Tensor, new: Tensor) -> Tensor:
    """Return `new`, such that the overwritten `old` gets a gradient of zero instead of None."""
    if not old.requires_grad:
        return new
    return torch.where(torch.zeros((), dtype=torch.bool, device=old.device), old, new)


def overwrite(builder: Builder, x: Tensor, value: Node) -> None:
    """Bind `x` to `value`, and apply the write to any field that `x` is a slice of."""
    bases, view = [], x
    while id(view) in builder.views and builder.knows(builder.views[id(view)][0]):
        base, index = builder.views[id(view)]
        bases.append((base, index, builder.node(base)))
        view = base
    builder.outdate(x)
    view = builder.bind(x, value)
    for base, index, before in bases:
        if not _is_box(builder, builder.bind(base, before), index):
            builder.forget(base)
            break
        view = builder.bind(base, builder.node(_assigned(base, index, view)))


@rule(Tensor.__setitem__)
def setitem(site: Site, x: Tensor, index: Any, value: Any) -> None:
    """The rule for `x[mask] = number` and `x[slices] = value`."""
    builder = site.builder
    site.field(x)
    check_writable(site, x)
    if isinstance(index, Tensor) and index.dtype == torch.bool:
        if isinstance(value, Tensor) and value.ndim:
            raise NotLocal("assigns a tensor through a boolean mask")
        result = x.masked_fill(index.reshape(*index.shape, *[1] * (x.ndim - index.ndim)), value)
    elif not _is_box(builder, x, index):
        raise NotLocal("has no rule for tiles with this index")
    elif builder.views.get(id(value), (None,))[0] is x and builder.views[id(value)][1] is index:
        return  # the end of `x[index] += y`, whose write is done
    else:
        result = _assigned(x, index, value)
    overwrite(builder, x, builder.node(result))


def _spans(x: Tensor, index: Any) -> list[int | slice]:
    """Expand `index` to one item for each dimension."""
    items = list(index) if isinstance(index, tuple) else [index]
    at = next((i for i, item in enumerate(items) if item is Ellipsis), len(items))
    items[at : at + 1] = [slice(None)] * (x.ndim - len(items) + (at < len(items)))
    return items


def _is_box(builder: Builder, x: Tensor, index: Any) -> bool:
    """Whether `index` is numbers and slices without a step, and cuts no flattened axis."""
    items, dims = _spans(x, index), builder.node(x).field.dims
    if len(items) != x.ndim or not all(type(item) in (int, slice) for item in items):
        return False
    for item, size, dim in zip(items, x.shape, dims, strict=True):
        picked = range(size)[item] if isinstance(item, slice) else range(1)
        if picked.step != 1 or not picked or (len(dim) > 1 and len(picked) < size):
            return False
    return True


def _assigned(x: Tensor, index: Any, value: Any) -> Tensor:
    """A copy of `x` with `value` at `index`, which is a box."""
    items = _spans(x, index)
    spans = [
        range(n)[item] if isinstance(item, slice) else range(item % n, item % n + 1)
        for item, n in zip(items, x.shape, strict=True)
    ]
    box = x[tuple(slice(span.start, span.stop) for span in spans)]
    if isinstance(value, Tensor):
        kept = sum(isinstance(item, slice) for item in items)
        value = value.to(x.dtype)[(0,) * max(value.ndim - kept, 0)]
        value = value[(None,) * (kept - value.ndim)]
        new = value[tuple(slice(None) if isinstance(item, slice) else None for item in items)]
        new = new.expand_as(box)
    else:
        new = torch.full_like(box, value)
    margins = [(span.start, n - span.stop) for span, n in zip(spans, x.shape, strict=True)]
    while margins and margins[0] == (0, 0):
        del margins[0]
    if not margins:
        return _replaced(x, new)
    # Padding goes by pairs from the last dimension, so the others are moved out of the way.
    inside, first = torch.ones_like(box, dtype=torch.bool), x.ndim - len(margins)
    for dim, margin in enumerate(margins, start=first):
        if margin != (0, 0):
            new, inside = (
                F.pad(t.movedim(dim, -1), margin).movedim(-1, dim) for t in (new, inside)
            )
    return torch.where(inside, new, x)
