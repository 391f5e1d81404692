"""Calls in which each element depends on its own place alone, and constant fields."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gigatrain.engine.backend.internals import storage_id
from gigatrain.engine.capture.ops.table import (
    Local,
    NotLocal,
    Site,
    is_large,
    methods,
    name_of,
    rule,
)
from gigatrain.engine.ir.layout import Layout

# These reuse a tile that nothing else needs, even where the module did not write them in place.
_IN_PLACE: dict[Any, Callable[..., Tensor]] = {
    **dict.fromkeys([*methods("add"), Tensor.__add__], Tensor.add_),
    **dict.fromkeys([*methods("relu"), F.relu], Tensor.relu_),
}


def pointwise(site: Site) -> Any:
    if any(storage_id(tensor) in site.seen.written for tensor in site.operands):
        raise NotLocal("changes a feature map in place")
    dims, operands = site.line_up(site.operands)
    if site.out.device != site.builder.graph.device:
        raise NotLocal("moves a feature map to another device")
    results = site.local(dims, operands, by_image=True)
    if (in_place := _IN_PLACE.get(site.func)) and _fits_its_first_operand(site):
        op = site.builder.node(site.out).op
        assert isinstance(op, Local)
        op.overwrite = lambda tiles: in_place(*tiles)
    return results


def _fits_its_first_operand(site: Site) -> bool:
    """Whether the call takes only fields that are like its result, and no options."""
    out, first = site.out, site.operands[0]
    return (
        len(site.args) == len(site.operands)
        and site.kwargs.keys() <= {"inplace"}
        and all(site.layout(t) and (t.shape, t.dtype) == (out.shape, out.dtype) for t in site.args)
        and (out.requires_grad or not first.requires_grad)
    )


@rule(Tensor.to, Tensor.type_as)
def convert(site: Site, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if len(site.operands) > 1:  # the other tensor only lends its dtype and device
        return x.to(site.out.device, site.out.dtype, copy=True)
    return pointwise(site)


@rule(*methods("detach"), Tensor.data.__get__)  # type: ignore[attr-defined]
def detach(site: Site, x: Tensor) -> Any:
    return site.local(site.field(x).dims, by_image=True)


def _constant_field(site: Site, layout: Layout, value: Any) -> Tensor:
    if site.out.requires_grad or site.out.device != site.builder.graph.device:
        raise NotLocal("makes a tensor that is not a feature map")
    one = torch.full((), value, dtype=site.out.dtype, device=site.out.device)
    return site.builder.lift(one, layout)


def _fill_value(site: Site, position: int) -> Any:
    name = name_of(site.func)
    if "full" in name:
        return site.kwargs["fill_value"] if len(site.args) <= position else site.args[position]
    return int("ones" in name)


@rule(*methods("zeros_like ones_like full_like empty_like"))
def filled_like(site: Site, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    return _constant_field(site, site.field(input), _fill_value(site, 1))


def as_large_as_a_field(site: Site) -> Layout:
    """The layout of the result, given that it ends in the extent of some field."""
    shape = tuple(site.out.shape)
    if shape[-site.rank :] not in site.builder.extents or max(shape[-site.rank :]) == 1:
        raise NotLocal("is small")
    return Layout.trailing(shape, site.rank)


@rule(torch.zeros, torch.ones, torch.full, grows=True)
def filled(site: Site, *args: Any, **kwargs: Any) -> Any:
    return _constant_field(site, as_large_as_a_field(site), _fill_value(site, 1))


@rule(torch.empty, grows=True)
def empty(site: Site, *args: Any, **kwargs: Any) -> Any:
    if not is_large(site.out):
        raise NotLocal("is small")
    return _constant_field(site, as_large_as_a_field(site), 0)


@rule(*methods("new_zeros new_ones new_full new_empty"))
def filled_new(site: Site, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    out = site.out
    return torch.full(out.shape, _fill_value(site, 2), dtype=out.dtype, device=out.device)


@rule(Tensor.new_tensor)
def new_tensor(site: Site, x: Tensor, data: Any, *args: Any, **kwargs: Any) -> Any:
    site.field(x, data)
    return torch.tensor(data, dtype=site.out.dtype, device=site.out.device)
