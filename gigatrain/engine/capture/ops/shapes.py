"""Operators that rearrange dimensions: permutes, reshapes and broadcasts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gigatrain.engine.capture.ops.pointwise import as_large_as_a_field
from gigatrain.engine.capture.ops.table import NotLocal, Site, methods, name_of, rule
from gigatrain.engine.ir.graph import Cost, FieldOp
from gigatrain.engine.ir.layout import Axis, Dim, Layout, Region

_WIDEST_BLOCK = 32  # pixels along an axis that a reshape may turn into channels


class _Cut(NotLocal):
    """A reshape cuts an axis into blocks of a few pixels."""

    def __init__(self, axis: Axis, block: int) -> None:
        super().__init__("cuts one of the image's axes into pieces")
        self.axis, self.block = axis, block


@dataclass(eq=False)
class Reshape(FieldOp):
    """An operator that gives a tile the shape that its region has in `layout`."""

    layout: Layout
    method: Callable[[Tensor, tuple[int, ...]], Tensor] = Tensor.reshape

    def __post_init__(self) -> None:
        # A cropped tile's axes cannot be merged without a copy.
        self.cost = Cost(is_view=True, may_copy=any(len(dim) > 1 for dim in self.layout.dims))

    def run(
        self, tiles: Sequence[Tensor], smalls: Sequence[Tensor], need: Region, region: Region
    ) -> Tensor:
        return self.method(tiles[0], self.layout.tile_shape(region))


def regroup(layout: Layout, shape: tuple[int, ...]) -> Layout:
    """The layout after a reshape, which may merge spatial axes but not cut one up."""
    if shape == layout.shape:
        return layout
    pending = list(_tidy(layout.factors))
    dims: list[Dim] = []
    for size in shape:
        group: list[int | Axis] = []
        while pending and (size > 1 or (not group and _size(pending[0], layout) == 1)):
            factor = pending.pop(0)
            if isinstance(factor, int) and factor > size and factor % size == 0:
                pending.insert(0, factor // size)
                factor = size
            block, rest = divmod(_size(factor, layout), size)
            if isinstance(factor, Axis) and 1 < block <= _WIDEST_BLOCK and not rest:
                raise _Cut(factor, block)
            if size % _size(factor, layout):
                raise NotLocal("cuts one of the image's axes into pieces")
            size //= _size(factor, layout)
            group.append(factor)
        dims.append(_tidy(group) if any(isinstance(f, Axis) for f in group) else ())
    if pending:
        raise NotLocal("drops one of the image's axes")
    return Layout(shape, tuple(dims), layout.extent)


def _size(factor: int | Axis, layout: Layout) -> int:
    return factor if isinstance(factor, int) else layout.extent[factor.number]


def _tidy(factors: Sequence[int | Axis]) -> Dim:
    """The factors without ones and with adjacent numbers merged, so that layouts compare equal."""
    result: list[int | Axis] = []
    for factor in factors:
        if isinstance(factor, int) and result and isinstance(last := result[-1], int):
            result[-1] = last * factor
        elif factor != 1:
            result.append(factor)
    return tuple(result)


@rule(*methods("view reshape flatten unflatten squeeze unsqueeze view_as reshape_as ravel"))
def reshape(site: Site, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if site.out.dtype != input.dtype:
        if site.out.dtype.itemsize != input.dtype.itemsize:
            raise NotLocal("reinterprets the bytes of a feature map")
        return site.local(site.field(input).dims, by_image=True)
    if (before := site.layout(input)) is None:
        return input.reshape(site.out.shape)
    try:
        layout = regroup(before, tuple(site.out.shape))
    except _Cut as cut:  # as in space-to-depth: the axis counts blocks, and a block is channels
        dim = before.factors.index(cut.axis)
        split = input.reshape(before.split_shape(before.whole))
        if site.field(split).axis_of(dim) != cut.axis.number:
            raise
        return split.unfold(dim, cut.block, cut.block).movedim(-1, dim + 1).reshape(site.out.shape)
    return site.emit(Reshape(layout), site.out, [input], layout=layout)


@rule(*methods("squeeze_ unsqueeze_ transpose_ swapaxes_ swapdims_ t_"), writes=True)
def reshape_in_place(site: Site, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    before = site.value_of(site.builder.node(input))  # `input` has its new shape already
    return getattr(before, name_of(site.func)[:-1])(*args, **kwargs)


def _permuted(site: Site, x: Tensor, order: Sequence[int]) -> Any:
    dims = site.field(x).dims
    return site.local([dims[d] for d in order], by_image=order[0] % x.ndim == 0)


@rule(*methods("permute"))
def permute(site: Site, input: Tensor, *order: Any, dims: Any = None) -> Any:
    return _permuted(site, input, dims or (order if isinstance(order[0], int) else order[0]))


@rule(*methods("transpose swapaxes swapdims t"), Tensor.mT.__get__)  # type: ignore[attr-defined]
def transpose(site: Site, input: Tensor, dim0: int = -1, dim1: int = -2) -> Any:
    order = list(range(input.ndim))
    if input.ndim > 1:
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permuted(site, input, order)


@rule(Tensor.T.__get__)  # type: ignore[attr-defined]
def reverse(site: Site, x: Tensor) -> Any:
    return _permuted(site, x, range(x.ndim)[::-1])


@rule(*methods("movedim moveaxis"))
def movedim(site: Site, input: Tensor, source: Any, destination: Any) -> Any:
    sources, places = (
        [d % input.ndim for d in ([dims] if isinstance(dims, int) else dims)]
        for dims in (source, destination)
    )
    order = [d for d in range(input.ndim) if d not in sources]
    for place, dim in sorted(zip(places, sources, strict=True)):
        order.insert(place, dim)
    return _permuted(site, input, order)


@rule(*methods("expand expand_as broadcast_to repeat tile"), grows=True)
def expand(site: Site, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    shape = tuple(site.out.shape)
    added = len(shape) - input.ndim
    changed = [d for d in range(input.ndim) if input.shape[d] != shape[d + added]]
    repeats = any(input.shape[d] > 1 for d in changed)
    if (before := site.layout(input)) is None:
        if repeats or input.numel() == math.prod(shape):
            if len(site.operands) > 1 and name_of(site.func) == "expand_as":
                return input.expand(shape)
            raise NotLocal("is small")
        layout = site.layout(site.operands[-1]) or as_large_as_a_field(site)
        return site.builder.lift(input, layout)
    site.across(input, *changed)
    layout = Layout(shape, ((),) * added + before.dims, before.extent)
    if repeats:
        return site.local(layout.dims)
    return site.emit(Reshape(layout, Tensor.expand), site.out, [input], layout=layout)
