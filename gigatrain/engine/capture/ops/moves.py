"""Operators that move pixels: flips, turns, rolls, differences and unfolded windows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gigatrain.engine.capture.ops.apart import apart, is_far
from gigatrain.engine.capture.ops.pad import by_axis, crop
from gigatrain.engine.capture.ops.table import NotLocal, Site, dim_list, methods, per_axis, rule
from gigatrain.engine.ir.geometry import Mirror, Reach, Window
from gigatrain.engine.ir.graph import Cost, FieldOp
from gigatrain.engine.ir.layout import Axis, Layout, Region


@dataclass(eq=False)
class Move(FieldOp):
    """An operator that maps exactly the input region that its reach needs to the output region."""

    call: Callable[[Tensor], Tensor]
    reach: tuple[Reach | None, ...]
    cost: Cost

    def run(
        self, tiles: Sequence[Tensor], smalls: Sequence[Tensor], need: Region, region: Region
    ) -> Tensor:
        return self.call(tiles[0])


@rule(*methods("flip"))
def flip(site: Site, input: Tensor, *positional: Any, dims: Any = None) -> Any:
    layout = site.field(input)
    dims = positional if dims is None else (dims,)
    dims = tuple(dims if isinstance(dims[0], int) else dims[0])
    axes = [f.number for d in dims for f in layout.dims[d] if isinstance(f, Axis)]
    if not axes:
        return site.local(layout.dims)
    mirrors = [Mirror(layout.extent[axis]) for axis in axes]
    op = Move(lambda tile: tile.flip(dims), by_axis(site.rank, axes, mirrors), Cost())
    flipped = site.emit(op, site.out, [input], layout=layout)
    return apart(site, flipped) if any(is_far(site, m.size) for m in mirrors) else flipped


@rule(*methods("flipud"))
def flipud(site: Site, input: Tensor) -> Any:
    return input.flip(0)


@rule(*methods("fliplr"))
def fliplr(site: Site, input: Tensor) -> Any:
    return input.flip(1)


@rule(*methods("rot90"))
def rot90(site: Site, input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Any:
    if k % 2:
        return input.flip(dims[k % 4 == 1]).transpose(*dims)
    return input.flip(*dims) if k % 4 else input.clone()


@rule(*methods("roll"))
def roll(site: Site, input: Tensor, shifts: Any, dims: Any = None) -> Any:
    layout = site.field(input)
    dims = per_axis(() if dims is None else dims, 1)
    if not dims or any(len(layout.dims[d]) > 1 for d in dims):
        raise NotLocal("rolls a flattened image")
    if not any(layout.dims[d] for d in dims):
        return site.local(layout.dims)
    x = input
    for shift, d in zip(per_axis(shifts, 1), dims, strict=True):
        pixels = range(x.shape[d])
        if not layout.dims[d]:
            x = x.roll(shift, d)
        elif seam := -shift % len(pixels):
            parts = (pixels[seam:], pixels[:seam])
            x = torch.cat([crop(site, x, {d % x.ndim: part}) for part in parts], d)
    return x


@rule(*methods("diff"))
def diff(
    site: Site, input: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None
) -> Any:
    parts = [part for part in (prepend, input, append) if part is not None]
    x = torch.cat(parts, dim) if len(parts) > 1 else input
    if n == 0 or n >= x.shape[dim]:
        raise NotLocal("has no rule for tiles with these arguments")
    for _ in range(n):
        later, earlier = (x.narrow(dim, start, x.shape[dim] - 1) for start in (1, 0))
        x = later ^ earlier if x.dtype == torch.bool else later - earlier
    return x


@rule(Tensor.unfold)
def windows(site: Site, x: Tensor, dimension: int, size: int, step: int) -> Any:
    before = site.field(x)
    axis = before.axis_of(dimension)
    if axis is None:
        return site.local((*site.across(x, dimension).dims, ()))
    shape = tuple(site.out.shape)
    layout = Layout(shape, (*before.dims, ()), before.resized(shape[:-1]).extent)
    reach = by_axis(site.rank, [axis], [Window(x.shape[dimension], size, step, 0)])
    op = Move(lambda tile: tile.unfold(dimension, size, step), reach, Cost(is_view=True))
    return site.emit(op, site.out, [x], layout=layout)


@rule(F.unfold)
def unfold(
    site: Site,
    input: Tensor,
    kernel_size: Any,
    dilation: Any = 1,
    padding: Any = 0,
    stride: Any = 1,
) -> Any:
    site.axes(input, 2)
    top, left = per_axis(padding, 2)
    x = F.pad(input, (left, left, top, top)) if top or left else input
    axes = zip(*(per_axis(value, 2) for value in (kernel_size, dilation, stride)), strict=True)
    for dim, (size, gap, step) in zip(dim_list((-2, -1), input.ndim), axes, strict=True):
        x = x.unfold(dim, gap * (size - 1) + 1, step)[..., ::gap]
    return x.movedim((-2, -1), (-4, -3)).reshape(site.out.shape)
