"""Sliding windows: convolution, transposed convolution, pooling and pixel shuffle."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gigatrain.engine.backend import trees
from gigatrain.engine.backend.devices import laid_out
from gigatrain.engine.backend.workspace import Convolved
from gigatrain.engine.capture.ops.pad import by_axis, crop_last
from gigatrain.engine.capture.ops.pointwise import as_large_as_a_field
from gigatrain.engine.capture.ops.table import (
    NotLocal,
    Site,
    functions,
    name_of,
    per_axis,
    replay,
    rule,
)
from gigatrain.engine.ir.geometry import AlignedWindow, Enlarge, Spread, Window
from gigatrain.engine.ir.graph import Cost, FieldOp, Node, Work
from gigatrain.engine.ir.layout import Layout, Region, Steps


@dataclass(eq=False)
class Convolution(FieldOp):
    func: Callable[..., Tensor]
    axes: tuple[int, ...]  # of the last dimensions
    dilation: tuple[int, ...]
    groups: int
    reach: tuple[Any, ...]
    cost: Cost
    takes_batches: bool = False
    new_gradient = True

    @cached_property
    def steps(self) -> Steps:  # type: ignore[override]
        """The strides of a strided 1×1 convolution, which so copies only the pixels it reads."""
        # Along every axis: one that lies in the batch, as a volume's slices do, has no window.
        single = all(type(w) is Window and w.span == 1 and not w.before for w in self.reach)
        strides = tuple(window.stride for window in self.reach) if single else ()
        return strides if math.prod(strides) > 1 else ()

    def run(
        self, tiles: Sequence[Tensor], smalls: Sequence[Tensor], need: Region, region: Region
    ) -> Tensor:
        weight, bias = laid_out(smalls[0], tiles[0]), (*smalls, None)[1]
        if self.steps:
            return self.func(tiles[0], weight, bias, groups=self.groups)
        # Inside the image there is no padding. At its edge, the convolution's own padding, which
        # is two-sided, saves a padded copy of the tile; the outputs it spoils are cropped off.
        strides, paddings, starts = [], [], []
        for axis in self.axes:
            window = self.reach[axis]
            start, stop = window.covered(*region[axis])
            left, right = need[axis][0] - start, stop - need[axis][1]
            skipped = -((left - max(left, right, 0)) // window.stride)
            strides.append(window.stride)
            paddings.append(left + skipped * window.stride)
            starts.append(skipped)
        out = self.func(tiles[0], weight, bias, strides, paddings, self.dilation, self.groups)
        return crop_last(out, starts, self.axes, region)

    def run_stacked(
        self,
        stacks: Sequence[Tensor],
        smalls: Sequence[Tensor],
        needs: Sequence[Region],
        regions: Sequence[Region],
    ) -> Tensor:
        """A stack of single pictures is a batch. `torch.vmap` would hide it from autocast."""
        return self.run(stacks, smalls, needs[0], regions[0])


class TransposedConvolution(Convolution):
    def run(
        self, tiles: Sequence[Tensor], smalls: Sequence[Tensor], need: Region, region: Region
    ) -> Tensor:
        strides, extras, starts = [], [], []
        for axis in self.axes:
            spread, (first, last) = self.reach[axis], need[axis]
            lo, hi = (i + spread.before for i in region[axis])
            strides.append(spread.stride)
            extras.append(max(0, hi - (last - 1) * spread.stride - spread.span))
            starts.append(lo - first * spread.stride)
        weight, bias = laid_out(smalls[0], tiles[0]), (*smalls, None)[1]
        out = self.func(tiles[0], weight, bias, strides, 0, extras, self.groups, self.dilation)
        return crop_last(out, starts, self.axes, region)


def convolution_work(site: Site, x: Node, layout: Layout, smalls: Sequence[Tensor | Node]) -> Work:
    """The work of a convolution from `x` to the call's result, with a weight and perhaps a bias."""
    (weight, *bias), out = smalls, site.out
    pixels, size = math.prod(layout.extent), out.numel() * out.dtype.itemsize
    products = x.requires_grad + weight.requires_grad
    added = bool(bias) and out.is_cuda  # cuDNN leaves the bias to a kernel of its own
    summed = any(tensor.requires_grad for tensor in bias)
    casts = [tensor for tensor in smalls if tensor is weight or tensor.dtype != out.dtype]
    return Work(
        bytes=(x.nbytes + size + 2 * size * added) / pixels,
        backward_bytes=((x.nbytes + size) * products + size * summed) / pixels,
        kernels=1 + added + len(casts),
        backward_kernels=products + summed + sum(tensor.requires_grad for tensor in casts),
    )


def _convolve(
    site: Site,
    kind: type[Convolution],
    x: Tensor,
    smalls: list[Tensor],
    reaches: list[Any],
    dilation: tuple[int, ...],
    groups: int,
) -> Tensor:
    out, count = site.out, len(reaches)
    site.field(x, *smalls)
    axes = site.axes(x, count)
    layout = site.across(x, -count - 1).resized(tuple(out.shape))
    # Autocast's copy of the input is a value of its own, so that the planner counts it.
    x = x if x.dtype == out.dtype else x.to(out.dtype)
    inputs, outputs = x.shape[-count - 1], layout.shape[-count - 1]
    taps: float = layout.depth // outputs * smalls[0].numel()
    columns = taps / outputs * groups
    if kind is TransposedConvolution:
        taps /= math.prod(reach.stride for reach in reaches)
        columns = taps / inputs * groups
    cost = Cost(
        flops=2 * taps,
        saves_inputs=(0,) if out.requires_grad else (),
        convolved=Convolved(inputs, outputs, layout.depth // outputs, columns, x.requires_grad),
        work=convolution_work(site, site.builder.node(x), layout, smalls),
    )
    reach = by_axis(site.rank, axes, reaches)
    op = kind(site.func, axes, dilation, groups, reach, cost, x.ndim == count + 2)
    return site.emit(op, out, [x], smalls, layout)


@rule(*functions("conv1d conv2d conv3d"))
def convolution(
    site: Site,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    count = weight.ndim - 2
    dilation = per_axis(dilation, count)
    spans = [d * (k - 1) + 1 for d, k in zip(dilation, weight.shape[2:], strict=True)]
    if isinstance(padding, str):
        padding = [(span - 1) // 2 for span in spans] if padding == "same" else 0
    sizes, strides = input.shape[-count:], per_axis(stride, count)
    layout = site.field(input, weight, bias)
    per_pixel = {*spans, *strides} == {1} and not any(per_axis(padding, count))
    if per_pixel and None in map(layout.axis_of, range(-count, 0)):  # as on flattened tokens
        return site.local(site.across(input, -count - 1).dims, flops=2 * weight.shape[1])
    windows = list(map(Window, sizes, spans, strides, per_axis(padding, count)))
    smalls = trees.tensors((weight, bias))
    return _convolve(site, Convolution, input, smalls, windows, dilation, groups)


def field_to_enlarge(site: Site, x: Tensor) -> Tensor:
    """Return `x` as a field. A small value is lifted if the call enlarges it to a field's size."""
    if site.layout(x):
        return x
    if x.ndim != site.rank + 2 or x.device != site.builder.graph.device:
        raise NotLocal("is small")
    return site.builder.lift(x, as_large_as_a_field(site).resized(tuple(x.shape)))


@rule(*functions("conv_transpose1d conv_transpose2d conv_transpose3d"), grows=True)
def transposed_convolution(
    site: Site,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    count = weight.ndim - 2
    dilation = per_axis(dilation, count)
    spans = [d * (k - 1) + 1 for d, k in zip(dilation, weight.shape[2:], strict=True)]
    sizes, strides = input.shape[-count:], per_axis(stride, count)
    spreads = list(map(Spread, sizes, spans, strides, per_axis(padding, count)))
    x, smalls = field_to_enlarge(site, input), trees.tensors((weight, bias))
    return _convolve(site, TransposedConvolution, x, smalls, spreads, dilation, groups)


@dataclass(eq=False)
class Aligned(FieldOp):
    """An operator that runs unchanged on an aligned crop, whose spoiled border is then cut off."""

    call: Callable[[Sequence[Tensor]], Tensor]
    axes: tuple[int, ...]  # of the last dimensions
    reach: tuple[Any, ...]
    cost: Cost

    def run(
        self, tiles: Sequence[Tensor], smalls: Sequence[Tensor], need: Region, region: Region
    ) -> Tensor:
        starts = [region[k][0] - self.reach[k].first_output(need[k][0]) for k in self.axes]
        return crop_last(self.call(tiles), starts, self.axes, region)


def aligned(site: Site, x: Tensor, reaches: Sequence[Any], call: Callable | None = None) -> Tensor:
    axes = site.axes(x, len(reaches))
    layout = site.field(x).resized(tuple(site.out.shape))
    call = call or replay(site)
    cost = site.observed_cost(site.out, layout, [x])
    op = Aligned(call, axes, by_axis(site.rank, axes, reaches), cost)
    op.takes_batches = x.ndim >= len(axes) + 2
    return site.emit(op, site.out, [x], layout=layout)


def _pool_windows(
    site: Site, x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any
) -> list[AlignedWindow]:
    count = int(name_of(site.func)[-2])
    kernel = per_axis(kernel, count)
    spans = [d * (k - 1) + 1 for d, k in zip(per_axis(dilation, count), kernel, strict=True)]
    strides = per_axis(stride or kernel, count)
    return list(map(AlignedWindow, x.shape[-count:], spans, strides, per_axis(padding, count)))


def _is_global(windows: list[AlignedWindow]) -> bool:
    return all(w.span == w.size and not w.before for w in windows)


@rule(*functions("max_pool1d max_pool2d max_pool3d"), torch.max_pool2d, torch.max_pool3d)
def max_pool(
    site: Site,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    windows = _pool_windows(site, input, kernel_size, stride, padding, dilation)
    if _is_global(windows) and set(per_axis(dilation, 1)) == {1}:
        return getattr(F, f"adaptive_max_pool{len(windows)}d")(input, 1)
    return aligned(site, input, windows)


@rule(*functions("avg_pool1d avg_pool2d avg_pool3d"))
def avg_pool(
    site: Site,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    windows = _pool_windows(site, input, kernel_size, stride, padding, 1)
    if _is_global(windows) and divisor_override is None:
        return input.mean(tuple(range(-len(windows), 0)), keepdim=True)
    pool = replay(site)
    padded = any(window.before for window in windows)
    site.builder.graph.needs_channels_first |= padded and input.requires_grad

    def call(tiles: Sequence[Tensor]) -> Tensor:
        # With channels last, CUDA's backward forgets the padding in some releases of PyTorch.
        unsafe = padded and tiles[0].requires_grad
        return pool([tiles[0].to(memory_format=torch.contiguous_format)] if unsafe else tiles)

    return aligned(site, input, windows, call)


@rule(*functions("lp_pool1d lp_pool2d lp_pool3d"))
def lp_pool(
    site: Site,
    input: Tensor,
    norm_type: float,
    kernel_size: Any,
    stride: Any = None,
    ceil_mode: bool = False,
) -> Any:
    windows = _pool_windows(site, input, kernel_size, stride, 0, 1)
    if _is_global(windows) and math.isfinite(norm_type):  # GeM pooling
        total = input.pow(norm_type).sum(tuple(range(-len(windows), 0)), keepdim=True)
        return (total.sign() * total.abs().relu()).pow(1 / norm_type)  # no NaN gradient at zero
    return aligned(site, input, windows)


@rule(F.pixel_shuffle)
def pixel_shuffle(site: Site, input: Tensor, upscale_factor: int) -> Any:
    site.across(input, -3)
    return aligned(site, input, [Enlarge(size, upscale_factor) for size in input.shape[-2:]])


@rule(F.pixel_unshuffle)
def pixel_unshuffle(site: Site, input: Tensor, downscale_factor: int) -> Any:
    site.across(input, -3)
    step = downscale_factor
    return aligned(site, input, [AlignedWindow(size, step, step, 0) for size in input.shape[-2:]])
