"""Normalisation layers. One that uses the whole image is a reduction, then a pointwise operator."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gigatrain.engine.capture.builder import Like
from gigatrain.engine.capture.ops.reduce import moments
from gigatrain.engine.capture.ops.statistics import ChannelMoments, Standardize
from gigatrain.engine.capture.ops.table import Site, rule
from gigatrain.engine.capture.ops.window import Convolution, convolution_work
from gigatrain.engine.ir.graph import Mode, wide


def _scale_and_shift(
    variance: Tensor, mean: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    scale = torch.rsqrt(variance.to(wide(variance.dtype)) + eps)
    scale = scale if weight is None else scale * weight
    return scale, -mean * scale if bias is None else bias - mean * scale


def _channel_moments(site: Site, x: Tensor, over_batch: bool) -> tuple[Tensor, Tensor]:
    """The biased variance and the mean of each channel, of shape (samples or 1, channels)."""
    both = site.new((2, 1 if over_batch else len(x), x.shape[1]), wide(x.dtype), x)
    dims = (0,) * over_batch + tuple(range(2, x.ndim))
    op = ChannelMoments(site.field(x), dims, both, x.dtype)
    variance, mean = site.emit(op, both, [x]).unbind()
    return variance, mean


def _standardize(
    site: Site, x: Tensor, variance: Tensor, mean: Tensor, weight: Any, bias: Any, eps: float
) -> Tensor:
    """Normalise `x` with these statistics, and apply a weight and a bias per channel."""
    # Taking the mean off first keeps the sums of backward from cancelling. The shift has its
    # gradient, through a difference that is zero.
    centre = mean.detach()
    scale, shift = _scale_and_shift(variance, mean - centre, weight, bias, eps)
    smalls = [values.to(mean.dtype) for values in (centre, scale, shift)]
    layout = site.field(x)
    return site.emit(Standardize(x, site.out, layout, len(mean)), site.out, [x], smalls, layout)


def _with_own_statistics(
    site: Site,
    x: Tensor,
    over_batch: bool,
    running: tuple[Tensor | None, Tensor | None],
    affine: tuple[Tensor | None, Tensor | None],
    momentum: float,
    eps: float,
) -> Tensor:
    variance, mean = _channel_moments(site, x, over_batch)
    count = x.numel() // mean.numel()
    with torch.no_grad():
        for buffer, now, factor in zip(
            running, (mean, variance), (1, count / max(count - 1, 1)), strict=True
        ):
            if buffer is not None:
                # Through `data`, so earlier calls that saved the buffer can still go backward.
                buffer.data.mul_(1 - momentum).add_(now.mean(0), alpha=momentum * factor)
    return _standardize(site, x, variance, mean, *affine, eps)


@rule(F.batch_norm)
def batch_norm(
    site: Site,
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    site.field(input, running_mean, running_var, weight, bias)
    layout = site.across(input, 1)
    if training:
        running = running_mean, running_var
        return _with_own_statistics(site, input, True, running, (weight, bias), momentum, eps)

    builder = site.builder
    before = builder.node(input)
    op = before.op
    if (
        type(op) is not Convolution
        or before.mode != Mode.current(builder.graph.device)
        or before.requires_grad != input.requires_grad
        or input.ndim != len(op.axes) + 2
    ):
        return site.local(layout.dims, by_image=True)
    # Folded into the convolution before it, which halves what a tile keeps for backward.
    nodes = builder.graph.nodes
    kernel, *offset = (nodes[index] for index in before.smalls)
    statistics = [running_mean, running_var, weight, bias]
    present = [tensor for tensor in statistics if tensor is not None]
    absent = [tensor is None for tensor in statistics]

    def fold(kernel: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
        values = iter(others[len(offset) :])
        mean, variance, *affine = (None if gap else next(values) for gap in absent)
        mean = mean - others[0] if offset else mean  # type: ignore[operator]
        scale, shift = _scale_and_shift(variance, mean, *affine, eps)  # type: ignore[arg-type, call-arg]
        folded = kernel * scale.reshape(-1, *[1] * (kernel.ndim - 1))
        return folded.to(kernel.dtype), shift.to(kernel.dtype)

    def wanted(*values: Any) -> bool:
        return torch.is_grad_enabled() and any(v is not None and v.requires_grad for v in values)

    like = [
        Like(kernel.shape, kernel.dtype, wanted(kernel, running_var, weight)),
        Like(kernel.shape[:1], kernel.dtype, wanted(*offset, *present)),
    ]
    smalls = builder.derive(fold, [kernel, *offset], present, like)
    saves = (0,) if site.out.requires_grad else ()
    source = nodes[before.fields[0]]
    work = convolution_work(site, source, layout, smalls)
    op = replace(op, cost=op.cost._replace(saves_inputs=saves, work=work))
    node = builder.add(op, site.out, [source], smalls, layout)
    return builder.bind(site.out, node)


@rule(F.instance_norm)
def instance_norm(
    site: Site,
    input: Tensor,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if not use_input_stats:
        return F.batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    site.field(input, running_mean, running_var, weight, bias)
    site.across(input, 0, 1)
    running = running_mean, running_var
    return _with_own_statistics(site, input, False, running, (weight, bias), momentum, eps)


@rule(F.group_norm)
def group_norm(
    site: Site,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    site.field(input, weight, bias)
    site.across(input, 0, 1)
    # From the moments of each channel, so that the reduction reads the field as it is.
    variance, mean = _channel_moments(site, input, over_batch=False)
    variances, means = (t.unflatten(1, (num_groups, -1)) for t in (variance, mean))
    centre = means.mean(2, keepdim=True)
    spread = (variances + (means - centre) ** 2).mean(2, keepdim=True)
    variance, mean = (
        t.repeat_interleave(means.shape[2], 2).flatten(1, 2) for t in (spread, centre)
    )
    return _standardize(site, input, variance, mean, weight, bias, eps)


@rule(F.layer_norm)
def layer_norm(
    site: Site,
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    layout = site.field(input, weight, bias)
    dims = tuple(range(input.ndim - len(normalized_shape), input.ndim))
    if not any(layout.dims[d] for d in dims):
        return site.local(layout.dims, by_image=0 not in dims)
    variance, mean = moments(site, input, dims)
    out = (input - mean) * torch.rsqrt(variance + eps)
    out = out if weight is None else out * weight
    return out if bias is None else out + bias


@rule(F.rms_norm, torch.rms_norm)
def rms_norm(
    site: Site, input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> Any:
    site.field(input, weight)
    layout = site.across(input, *range(-len(normalized_shape), 0))
    return site.local(layout.dims, by_image=len(normalized_shape) < input.ndim)
