"""The moments of each channel of a tile, and the operator that normalises the tile with them.

Both use BatchNorm's kernels, which read a tile in its own dtype and compute in at least float32.
Statistics have the shape (samples, channels), with one row if the whole batch shares them. A tile's
batch may be any multiple of `samples`.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from gigatrain.engine.capture.ops.accumulators import Moments
from gigatrain.engine.ir.graph import Cost, FieldOp, Work, wide
from gigatrain.engine.ir.layout import Layout, Region

_MOST_PARTS = 1024


@lru_cache(maxsize=1024)
def _part_count(pixels: int) -> int:
    """The largest divisor of `pixels` up to its root."""
    return next(n for n in range(min(math.isqrt(pixels), _MOST_PARTS), 0, -1) if not pixels % n)


class _Parts:
    """A view of tiles in which each channel is cut into equal parts, each a channel of its own.

    BatchNorm's kernels add up a channel's pixels one after another on a CPU with channels last,
    which puts the mean of 512² equal values off by 0.25%. On a GPU with channels first they give a
    channel only one block of threads. With more and shorter channels, neither matters.
    """

    def __init__(self, x: Tensor) -> None:
        self.channels, self.channels_last = x.shape[1], x.stride(1) == 1
        pixels = math.prod(x.shape[2:])
        self.count = _part_count(len(x) * pixels if self.channels_last else pixels)

    def of(self, x: Tensor) -> Tensor:
        """The view of `x`. It is a copy if `x` is a crop, or has another memory format."""
        if self.channels_last:
            return x.movedim(1, -1).contiguous().view(-1, self.count * self.channels)
        return x.contiguous().view(len(x), self.channels * self.count, -1)

    def spread(self, values: Tensor) -> Tensor:
        """A value for each part, from one for each channel."""
        each = values.expand(self.count, -1)
        return (each if self.channels_last else each.T).contiguous().view(-1)

    def by_channel(self, values: Tensor) -> Tensor:
        """The values of the parts, as (parts, channels)."""
        if self.channels_last:
            return values.view(self.count, -1)
        return values.view(-1, self.count).T


def _samples(x: Tensor, count: int) -> list[Tensor]:
    return [x[sample::count] for sample in range(count)]


def _stacked(results: list[tuple[Tensor, ...]]) -> list[Tensor]:
    """Join the results of the samples. One sample needs no kernel for that."""
    each = zip(*results, strict=True)
    return [torch.stack(rows) if len(rows) > 1 else rows[0][None] for rows in each]


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The biased variance and the mean of each channel."""
    parts = _Parts(x)
    # Running statistics that nothing reads. On a CPU, the results have their dtype.
    means, variances = x.new_empty(2, parts.count * parts.channels, dtype=wide(x.dtype))
    if not x.is_meta:  # for which PyTorch lacks this operator
        means, variances = torch.batch_norm_update_stats(parts.of(x), means, variances, 0)
    between, mean = torch.var_mean(parts.by_channel(means), 0, correction=0)
    return between + parts.by_channel(variances).mean(0), mean


def _sums(gradient: Tensor, x: Tensor, centre: Tensor) -> tuple[Tensor, ...]:
    """Each channel's sums of `gradient * (x - centre)` and of `gradient`."""
    parts = _Parts(x)
    centres = parts.spread(centre)
    ones, wanted = torch.ones_like(centres), [False, True, True]
    _, *sums = torch.ops.aten.native_batch_norm_backward(
        parts.of(gradient), parts.of(x), ones, None, None, centres, ones, True, 0, wanted
    )
    return tuple(parts.by_channel(values).sum(0) for values in sums)


def _affine(x: Tensor, centre: Tensor, scale: Tensor, shift: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `(x - centre) * scale + shift` in one pass, rounded once to `dtype`."""
    if len(scale) == 1 and dtype == x.dtype:
        ones = torch.ones_like(scale[0])
        return torch.native_batch_norm(x, scale[0], shift[0], centre[0], ones, False, 0, 0)[0]
    out, samples = torch.empty_like(x, dtype=dtype), (-1, len(scale))
    shape = *scale.shape, *[1] * (x.ndim - 2)
    offset = torch.addcmul(shift, centre, scale, value=-1).view(shape)
    torch.addcmul(offset, x.unflatten(0, samples), scale.view(shape), out=out.unflatten(0, samples))
    return out


class ChannelMoments(Moments):
    """The moments over all dimensions after the channels, and perhaps over the batch."""

    takes_batches = True

    def __init__(
        self, layout: Layout, dims: Sequence[int], like: Tensor, dtype: torch.dtype
    ) -> None:
        super().__init__(layout, dims, like)
        self.samples, size = like.shape[1], layout.depth * dtype.itemsize
        work = Work(size, 2 * size, 16 + 4 * self.samples, 5)
        self.cost = Cost(saved_bytes=size, temporary_bytes=size, work=work)  # a crop is copied

    def partial(self, tiles: Sequence[Tensor], region: Region) -> tuple[int, Tensor, Tensor]:
        x = tiles[0].detach()
        moments = _stacked([_moments(sample) for sample in _samples(x, self.samples)])
        variance, mean = (values.view(self.total_shape) for values in moments)
        count = x.numel() // mean.numel()
        return count, mean, variance * count

    def seed(
        self, tiles: Sequence[Tensor], region: Region, total: Any, gradient: Tensor
    ) -> tuple[Tensor, Tensor]:
        x = tiles[0]
        of_variance, of_mean = gradient.reshape(2, self.samples, -1) / self.count
        mean = total[1].view_as(of_mean).to(of_mean.dtype)
        return x, _affine(x.detach(), mean, 2 * of_variance, of_mean, x.dtype)


class Standardize(FieldOp):
    """`(x - centre) * scale + shift`, with these three small inputs. The centre has no gradient."""

    takes_batches = True

    def __init__(self, x: Tensor, out: Tensor, layout: Layout, samples: int) -> None:
        self.dtype, size = out.dtype, layout.depth * out.dtype.itemsize
        both = size + layout.depth * x.dtype.itemsize
        self.cost = Cost(
            saves_inputs=(0,) if out.requires_grad else (),
            temporary_bytes=size * out.requires_grad,  # the gradient, in the tile's memory format
            work=Work(both, both * (1 + x.requires_grad), 2, 3 + 5 * samples),
        )

    def run(
        self, tiles: Sequence[Tensor], smalls: Sequence[Tensor], need: Region, region: Region
    ) -> Tensor:
        x = tiles[0]
        if x.is_leaf and x.requires_grad:
            # The gradient of a stored map is rounded only after that of its moments is added.
            x.grad_dtype = wide(x.dtype)
        return _Standardize.apply(x, *smalls, self.dtype)


class _Standardize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, centre: Tensor, scale: Tensor, shift: Tensor, dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(x, centre, scale)
        return _affine(x, centre, scale, shift, dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, centre, scale = ctx.saved_tensors
        sums: Sequence[Tensor | None] = None, None
        of_x = None
        if any(ctx.needs_input_grad[2:]):
            samples = (_samples(maps, len(scale)) for maps in (gradient, x.to(gradient.dtype)))
            sums = _stacked([_sums(*each) for each in zip(*samples, centre, strict=True)])
        if ctx.needs_input_grad[0]:
            zeros = torch.zeros_like(scale)
            of_x = _affine(gradient, zeros, scale, zeros, wide(x.dtype) if x.is_leaf else x.dtype)
        return of_x, None, *sums, None
