"""Padding, cropping and indexing."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import EllipsisType, NoneType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gigatrain.engine.capture.ops.apart import apart, is_far
from gigatrain.engine.capture.ops.outputs import Gather
from gigatrain.engine.capture.ops.table import NotLocal, Site, methods, rule
from gigatrain.engine.ir.geometry import Border, Reach, Window
from gigatrain.engine.ir.graph import Cost, FieldOp
from gigatrain.engine.ir.layout import Dim, Region, cut


def by_axis(rank: int, axes: Sequence[int | None], reaches: Sequence[Any]) -> tuple[Any, ...]:
    """Reorder reaches from the order of a tensor's dimensions to that of the spatial axes."""
    reach_of = dict(zip(axes, reaches, strict=True))
    return tuple(reach_of.get(axis) for axis in range(rank))


def crop_last(tile: Tensor, starts: Sequence[int], axes: Sequence[int], region: Region) -> Tensor:
    """Cut the lengths of `region` from the last dimensions, which lie along `axes`."""
    lengths = tuple(region[axis][1] - region[axis][0] for axis in axes)
    if tile.shape[-len(axes) :] == lengths:
        return tile
    return cut(tile, [slice(a, a + n) for a, n in zip(starts, lengths, strict=True)])


@dataclass(eq=False)
class Pad(FieldOp):
    axes: tuple[int | None, ...]  # of the last dimensions
    borders: tuple[Border, ...]  # likewise
    value: float | None
    reach: tuple[Reach | None, ...]
    cost: Cost

    def run(
        self, tiles: Sequence[Tensor], smalls: Sequence[Tensor], need: Region, region: Region
    ) -> Tensor:
        mode = self.borders[0].mode
        if mode == "circular":
            return tiles[0]  # the read has already wrapped around the edge
        amounts: list[int] = []
        index = []
        for axis, border in zip(self.axes, self.borders, strict=True):
            left, right, part = border.before, border.after, slice(None)
            if axis is not None:
                lo, hi = region[axis]
                left, right = map(int, border.overhang(lo, hi))
                start = lo - border.before - (need[axis][0] - left)
                # A region far out in the padding gets only as much of it as it is long.
                start = min(max(start, 0), left + need[axis][1] - need[axis][0] + right - hi + lo)
                part = slice(start, start + hi - lo)
            amounts[:0] = left, right
            index.append(part)
        padded = F.pad(tiles[0], amounts, mode, self.value) if any(amounts) else tiles[0]
        return cut(padded, index)


@rule(F.pad)
def pad(
    site: Site, input: Tensor, pad: Any, mode: str = "constant", value: float | None = None
) -> Any:
    layout = site.field(input)
    amounts = [int(amount) for amount in pad]
    count = len(amounts) // 2
    if not count or (mode != "constant" and min(amounts) < 0):
        raise NotLocal("has no rule for tiles with these arguments")
    axes: tuple[int | None, ...] = tuple(layout.axis_of(d) for d in range(-count, 0))
    if mode != "constant":
        axes = site.axes(input, count)
    site.across(input, *(d for d in range(-count, 0) if axes[d] is None))
    borders = tuple(
        Border(input.shape[d], amounts[-2 * d - 2], amounts[-2 * d - 1], mode)
        for d in range(-count, 0)
    )
    cost = Cost(saves_inputs=() if mode == "constant" else (0,), is_view=True, may_copy=True)
    op = Pad(axes, borders, value, by_axis(site.rank, axes, borders), cost)
    op.takes_batches = input.ndim >= count + 2
    return site.emit(op, site.out, [input], layout=layout.resized(tuple(site.out.shape)))


@dataclass(eq=False)
class Crop(FieldOp):
    """A slice along each spatial axis. The reach holds its start, and `index` its step."""

    index: tuple[slice, ...]
    reach: tuple[Reach | None, ...]
    cost = Cost(is_view=True)

    def run(
        self, tiles: Sequence[Tensor], smalls: Sequence[Tensor], need: Region, region: Region
    ) -> Tensor:
        return tiles[0][self.index]


@rule(*methods("narrow"))
def narrow(site: Site, input: Tensor, dim: int, start: int, length: int) -> Any:
    start = int(start) + (input.shape[dim] if start < 0 else 0)
    return input[(slice(None),) * (dim % input.ndim) + (slice(start, start + length),)]


@rule(*methods("select"))
def select(site: Site, input: Tensor, dim: int, index: int) -> Any:
    return input[(slice(None),) * (dim % input.ndim) + (index,)]


@rule(Tensor.__getitem__)
def getitem(site: Site, x: Tensor, index: Any) -> Any:
    items = list(index) if isinstance(index, tuple) else [index]
    if site.layout(x) is None and isinstance(index, Tensor) and index.dtype == torch.int64:
        return site.local((*site.field(index).dims, *[()] * (x.ndim - 1)))  # a table lookup
    layout = site.field(x, *items)
    lists = [item for item in items if isinstance(item, (list, Tensor))]
    if not all(map(_takes_one_dim, items)):
        raise NotLocal("has no rule for tiles with this index")
    at = next((i for i, item in enumerate(items) if item is Ellipsis), len(items))
    used = sum(item is not None and item is not Ellipsis for item in items)
    items[at : at + 1] = [slice(None)] * (x.ndim - used)

    places = [place for place, item in enumerate(items) if item is not None]
    for d, place in enumerate(places):
        is_flattened = layout.axis_of(d) is None or site.rank == 1
        if layout.dims[d] and is_flattened and not isinstance(items[place], slice):
            return _pick_tokens(x, d, items, place)
    # With several lists, or a list and a number, PyTorch moves dimensions about.
    several = lists and len(lists) + sum(isinstance(item, int) for item in items) > 1
    if several or any(isinstance(item, Tensor) and item.ndim != 1 for item in lists):
        raise NotLocal("has no rule for tiles with this index")
    sliced = [items[place] for place in places]
    if any(dim and isinstance(item, int) for dim, item in zip(layout.dims, sliced, strict=True)):
        return _pick(site, x, items)

    dims: list[Dim] = []
    crops: dict[int, range] = {}
    rest, d = [], 0
    for item in items:
        dim = () if item is None else layout.dims[d]
        if dim and not isinstance(item, slice):
            raise NotLocal("picks a list of the image's rows or columns")
        if dim and len(picked := range(x.shape[d])[item]) != x.shape[d]:
            crops[d] = picked
        rest.append(slice(None) if dim else item)
        dims += [] if isinstance(item, int) else [dim]
        d += item is not None
    if crops:
        part = crop(site, x, crops)
        dropped = max(max(r[0], x.shape[d] - 1 - r[-1]) for d, r in crops.items())
        return (apart(site, part) if is_far(site, dropped) else part)[tuple(rest)]
    if any(a is not b and a != b for a, b in zip(items, rest, strict=True)):
        return x[tuple(rest)]  # a slice that spans the image need not span a tile
    return site.local(dims)


def _takes_one_dim(item: Any) -> bool:
    """Whether an index item is supported: it takes one dimension, or is `None` or `...`."""
    if isinstance(item, list):
        return all(type(number) is int for number in item)
    if isinstance(item, Tensor):
        return item.ndim == 1 or (item.ndim > 1 and item.dtype == torch.int64)
    return isinstance(item, (int, slice, NoneType, EllipsisType)) and not isinstance(item, bool)


def _pick_tokens(x: Tensor, dim: int, items: list[Any], place: int) -> Tensor:
    """Takes the pixels that one item names along a flattened `dim`, and then indexes those."""
    item = items[place]
    if isinstance(item, Tensor) and item.dtype != torch.int64:
        raise NotLocal("has no rule for tiles with this index")
    wanted = torch.as_tensor(item, dtype=torch.int64, device=x.device)
    positions = torch.where(wanted < 0, wanted + x.shape[dim], wanted).flatten()
    each = torch.arange(len(positions), device=x.device).view(wanted.shape) if wanted.ndim else 0
    return x.index_select(dim, positions)[(*items[:place], each, *items[place + 1 :])]


def _pick(site: Site, x: Tensor, items: list[Any]) -> Tensor:
    """Gather a pixel, a row or a plane, which lacks a spatial axis and so is a small value."""
    sizes, slices, rest = iter(x.shape), [], []
    for item in items:
        size = 1 if item is None else next(sizes)
        single = isinstance(item, int)
        slices.append(slice(item % size, item % size + 1) if single else item)
        rest.append(0 if single else slice(None))
    part = x[tuple(slices)]
    layout = site.layout(part)
    if layout is None or layout.extent == site.field(x).extent:
        raise NotLocal("drops one of the image's axes")
    return site.emit(Gather(layout), site.new(part.shape, x.dtype, part), [part])[tuple(rest)]


def crop(site: Site, x: Tensor, crops: dict[int, range]) -> Tensor:
    """Crop `x` to the range of pixels that `crops` gives for each dimension."""
    layout = site.field(x)
    axes = [layout.axis_of(d) for d in crops]
    if None in axes:
        raise NotLocal("slices a flattened image")
    windows = [Window(x.shape[d], 1, r.step, -r.start) for d, r in crops.items()]
    shape = tuple(len(crops[d]) if d in crops else size for d, size in enumerate(x.shape))
    index = tuple(slice(None, None, crops[d].step if d in crops else 1) for d in range(x.ndim))
    op = Crop(index, by_axis(site.rank, axes, windows))
    return site.emit(op, site.new(shape, x.dtype, x), [x], layout=layout.resized(shape))
