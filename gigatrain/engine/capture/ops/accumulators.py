"""How disjoint tiles are merged into one small value, and how its gradient goes back to them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gigatrain.engine.ir.graph import Cost, Reduction, Work, wide
from gigatrain.engine.ir.layout import Axis, Layout, Region


class _Over(Reduction):
    """A reduction over some dimensions. Totals are in split form, with 1 for what is reduced."""

    copies: float = 2  # the wide-float copies of a tile that it needs at once
    # Its work, with bytes counted in passes over such a copy. None leaves that to `Graph.work`.
    passes: Work | None = None

    def __init__(self, layout: Layout, dims: Sequence[int], like: Tensor) -> None:
        reduced = [d in dims for d, group in enumerate(layout.groups) for _ in group]
        whole = layout.split_shape(layout.whole)
        self.layout, self.shape, self.dtype = layout, tuple(like.shape), like.dtype
        self.over = [d for d, gone in enumerate(reduced) if gone]
        self.total_shape = [1 if gone else n for n, gone in zip(whole, reduced, strict=True)]
        self.count = math.prod(whole[d] for d in self.over)
        self.positional = any(
            isinstance(factor, Axis) and not gone
            for factor, gone in zip(layout.factors, reduced, strict=True)
        )
        size = layout.depth * wide(like.dtype).itemsize
        work = self.passes and self.passes._replace(
            bytes=self.passes.bytes * size, backward_bytes=self.passes.backward_bytes * size
        )
        self.cost = Cost(saved_bytes=size, temporary_bytes=self.copies * size, work=work)

    def place(self, region: Region) -> tuple[slice, ...]:
        """The part of the total that a tile adds to."""
        index = self.layout.index(region, self.layout.whole)
        return tuple(slice(None) if d in self.over else part for d, part in enumerate(index))

    def local(self, whole: Tensor, region: Region) -> Tensor:
        return whole.reshape(self.total_shape)[self.place(region)]

    def values(self, tiles: Sequence[Tensor], region: Region) -> Tensor:
        return self.layout.split(tiles[0].detach(), region).to(wide(tiles[0].dtype))

    def positions(self, region: Region, device: torch.device) -> Tensor:
        """Each element's place in the row order of the reduced dimensions."""
        factors, whole = self.layout.factors, self.layout.split_shape(self.layout.whole)
        place = torch.zeros([1] * len(factors), dtype=torch.int64, device=device)
        for d in self.over:
            factor = factors[d]
            span = region[factor.number] if isinstance(factor, Axis) else (0, factor)
            along = torch.arange(*span, device=device).reshape(-1, *[1] * (len(factors) - d - 1))
            place = place * whole[d] + along
        return place

    def start(self, like: Tensor, value: float = 0) -> Tensor:
        dtype = torch.float64 if like.is_floating_point() else torch.int64
        return like.new_full(self.total_shape, value, dtype=dtype)


class Sum(_Over):
    """A sum or mean over `dims`; or, with `share`, the sum of any linear function of the tiles."""

    def __init__(
        self,
        layout: Layout,
        dims: Sequence[int] | None,
        like: Tensor,
        share: Callable[[Sequence[Tensor], Region], Tensor] | None = None,
        mean: bool = False,
        flops: float = 0,
    ) -> None:
        self.copies = 2 if share else int(like.dtype.itemsize < 4 or not like.is_floating_point())
        super().__init__(layout, dims or (), like)
        self.share, self.divisor = share, self.count if mean else 1
        self.cost = self.cost._replace(flops=flops, saved_bytes=0)  # its seed is small
        if share:
            self.total_shape = list(like.shape)
        else:
            size = layout.depth * like.dtype.itemsize
            self.cost = self.cost._replace(work=Work(size, size, 3, 2))

    def place(self, region: Region) -> tuple[slice, ...]:
        return () if self.share else super().place(region)

    def partial(self, tiles: Sequence[Tensor], region: Region) -> Tensor:
        if self.share:
            return self.share(tiles, region)
        dtype = wide(self.dtype) if self.dtype.is_floating_point else torch.int64
        return self.layout.split(tiles[0], region).sum(self.over, keepdim=True, dtype=dtype)

    def merge(self, total: Any, partial: Tensor, region: Region) -> Tensor:
        total = self.start(partial) if total is None else total
        total[self.place(region)] += partial
        return total

    def absorb(self, total: Tensor, other: Tensor) -> Tensor:
        return total + other

    def finish(self, total: Tensor) -> Tensor:
        result = total if self.divisor == 1 else total / self.divisor
        return result.reshape(self.shape).to(self.dtype, copy=True)

    def seed(
        self, tiles: Sequence[Tensor], region: Region, total: Any, gradient: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self.partial(tiles, region), self.local(gradient, region) / self.divisor


class Moments(_Over):
    """A reduction to the stacked biased variance and mean. Merging about the means is stable."""

    passes = Work(7, 6, 25, 7)

    def partial(self, tiles: Sequence[Tensor], region: Region) -> tuple[int, Tensor, Tensor]:
        x = self.values(tiles, region)
        mean = x.mean(self.over, keepdim=True)
        count, centred = x.numel() // mean.numel(), x - mean
        # The mean's rounding error is taken out. A constant map must have a variance of exactly
        # zero, as in PyTorch, or the gradient of its standard deviation would be pure noise.
        error = centred.mean(self.over, keepdim=True).nan_to_num_(0, 0, 0)
        squares = centred.square_().sum(self.over, keepdim=True) - count * error.square()
        return count, mean + error, squares.clamp_(min=0)

    def merge(self, total: Any, partial: tuple[int, Tensor, Tensor], region: Region) -> Any:
        total = [self.start(partial[1]) for _ in range(3)] if total is None else total
        self.absorb([part[self.place(region)] for part in total], partial)
        return total

    def absorb(self, total: Any, other: Any) -> Any:
        (counts, means, sums), (count, mean, squares) = total, other
        delta, seen = mean - means, counts + count
        weight = (seen - counts) / seen.clamp(min=1)  # exactly 1 for the first tile
        more_squares, shift = squares + delta * delta * counts * weight, delta * weight
        sums += more_squares
        means += shift
        counts += count
        return total

    def finish(self, total: Any) -> Tensor:
        _, mean, squares = total
        return torch.stack([squares / self.count, mean]).reshape(self.shape).to(self.dtype)

    def seed(
        self, tiles: Sequence[Tensor], region: Region, total: Any, gradient: Tensor
    ) -> tuple[Tensor, Tensor]:
        x = self.values(tiles, region)
        of_variance, of_mean = (self.local(part, region) / self.count for part in gradient)
        centred = x - self.local(total[1], region).to(x.dtype)
        return tiles[0], centred.mul_(2 * of_variance).add_(of_mean).reshape(tiles[0].shape)


class LogSumExp(_Over):
    """A log-sum-exp, whose total is the maximum and the sum of exp(x - maximum)."""

    passes = Work(6, 6, 20, 6)

    @staticmethod
    def _shift(top: Tensor) -> Tensor:
        return top.masked_fill(top.isinf(), 0)

    def partial(self, tiles: Sequence[Tensor], region: Region) -> tuple[Tensor, Tensor]:
        x = self.values(tiles, region)
        top = x.amax(self.over, keepdim=True)
        return top, (x - self._shift(top)).exp_().sum(self.over, keepdim=True)

    def merge(self, total: Any, partial: tuple[Tensor, Tensor], region: Region) -> Any:
        total = total or [self.start(partial[0], value) for value in (-math.inf, 0)]
        self.absorb([part[self.place(region)] for part in total], partial)
        return total

    def absorb(self, total: Any, other: Any) -> Any:
        top = torch.maximum(total[0], other[0])
        first, more = (sums * (old - self._shift(top)).exp() for old, sums in (total, other))
        sums = first + more
        total[0].copy_(top)
        total[1].copy_(sums)
        return total

    def finish(self, total: Any) -> Tensor:
        return (total[0] + total[1].log()).reshape(self.shape).to(self.dtype)

    def seed(
        self, tiles: Sequence[Tensor], region: Region, total: Any, gradient: Tensor
    ) -> tuple[Tensor, Tensor]:
        # From the rounded result, as in PyTorch.
        shares = (self.values(tiles, region) - self.local(self.finish(total), region)).exp_()
        return tiles[0], shares.mul_(self.local(gradient, region)).reshape(tiles[0].shape)


class SoftmaxShift(LogSumExp):
    """The maximum, which counts as a constant, and the rest of the log-sum-exp, stacked."""

    def finish(self, total: Any) -> Tensor:
        rest = total[1].log().masked_fill(total[0].isinf(), math.nan)
        return torch.stack([total[0], rest]).reshape(self.shape).to(self.dtype)

    def seed(
        self, tiles: Sequence[Tensor], region: Region, total: Any, gradient: Tensor
    ) -> tuple[Tensor, Tensor]:
        top, rest = (self.local(part, region) for part in self.finish(total))
        shares = (self.values(tiles, region) - top).sub_(rest).exp_()
        return tiles[0], shares.mul_(self.local(gradient[1], region)).reshape(tiles[0].shape)


class Extreme(_Over):
    """The largest or smallest value, or its position.

    Equal values share the gradient if `ties_share`, as with `amax`. Otherwise the first in row
    order gets it, as with `max(dim)` and max pooling.
    """

    copies, passes = 3.5, Work(10, 5, 40, 15)

    def __init__(
        self, layout: Layout, dims: Sequence[int], like: Tensor, largest: bool, ties_share: bool
    ) -> None:
        super().__init__(layout, dims, like)
        self.largest, self.ties_share, self.needs_same_bits = largest, ties_share, ties_share
        self.gives_position, self.positional = False, True

    def partial(self, tiles: Sequence[Tensor], region: Region) -> tuple[Tensor, Tensor, Tensor]:
        x = self.layout.split(tiles[0], region)
        best = (x.amax if self.largest else x.amin)(self.over, keepdim=True)
        wins = (x == best) | x.isnan()
        first = torch.where(wins, self.positions(region, x.device), self.count)
        return best, first.amin(self.over, keepdim=True), wins.sum(self.over, keepdim=True)

    def merge(self, total: Any, partial: tuple[Tensor, Tensor, Tensor], region: Region) -> Any:
        total = [part.new_zeros(self.total_shape) for part in partial] if total is None else total
        self.absorb([part[self.place(region)] for part in total], partial)
        return total

    def absorb(self, total: Any, other: Any) -> Any:
        (values, firsts, counts), (value, first, count) = total, other
        better = (value > values) if self.largest else (value < values)
        better |= (counts == 0) | (value.isnan() & ~values.isnan())
        better &= count > 0
        equal = ~better & (value == values) & (count > 0)
        first = torch.where(better | (equal & (first < firsts)), first, firsts)
        count = torch.where(better, count, counts + count * equal)
        values.copy_(torch.where(better, value, values))
        firsts.copy_(first)
        counts.copy_(count)
        return total

    def finish(self, total: Any) -> Tensor:
        return total[self.gives_position].reshape(self.shape).clone()

    def reaches(self, region: Region, total: Any) -> Tensor:
        _, first, count = (self.local(part, region) for part in total)
        wins = (self.positions(region, first.device) == first).any()
        return wins | (count > 1).any() if self.ties_share else wins

    def seed(
        self, tiles: Sequence[Tensor], region: Region, total: Any, gradient: Tensor
    ) -> tuple[Tensor, Tensor]:
        value, first, count = (self.local(part, region) for part in total)
        # By position where that is enough: a recomputed value may differ in its last bit.
        wins, share = self.positions(region, first.device) == first, self.local(gradient, region)
        if self.ties_share:
            wins = wins | ((self.layout.split(tiles[0].detach(), region) == value) & (count > 1))
            share = share / count
        return tiles[0], torch.where(wins, share, 0).reshape(tiles[0].shape)


class TopK(_Over):
    """The k largest or smallest values along one dimension, or their positions.

    The total holds values and positions, best first, along a last dimension. Among equal values,
    the first in row order wins.
    """

    def __init__(
        self, layout: Layout, dim: int, values: Tensor, largest: bool, gives_position: bool
    ) -> None:
        super().__init__(layout, [dim], values)
        self.dim, self.k, self.largest = dim, values.shape[dim], largest
        self.gives_position, self.positional = gives_position, True
        self.rows = [n for d, n in enumerate(self.total_shape) if d not in self.over]
        size = wide(values.dtype).itemsize
        self.merge_bytes = values.numel() * 12 * (size + 8)
        # Two selections, each of which pairs every value with its position.
        self.cost = self.cost._replace(temporary_bytes=layout.depth * (2 * size + 32))

    def place(self, region: Region) -> tuple[slice, ...]:
        return tuple(part for d, part in enumerate(super().place(region)) if d not in self.over)

    def _as_rows(self, split: Tensor) -> Tensor:
        return split.flatten(self.over[0], self.over[-1]).movedim(self.over[0], -1)

    def _places(self, region: Region, device: torch.device) -> Tensor:
        return self.positions(region, device).flatten()

    def partial(self, tiles: Sequence[Tensor], region: Region) -> tuple[Tensor, Tensor]:
        x = self._as_rows(self.values(tiles, region))
        k, places = min(self.k, x.shape[-1]), self._places(region, x.device)
        last = x.topk(k, largest=self.largest).values[..., -1:]
        # Which of several equal values `topk` takes is open, so they are chosen by position.
        equal = (x == last) | (x.isnan() & last.isnan())
        better = (x > last) | x.isnan() if self.largest else (x < last) | last.isnan()
        order = torch.where(equal, places, self.count).masked_fill_(better & ~equal, -1)
        chosen = order.topk(k, largest=False).indices
        return x.gather(-1, chosen), places[chosen]

    def merge(self, total: Any, partial: tuple[Tensor, Tensor], region: Region) -> Any:
        worst = -math.inf if self.largest else math.nan, self.count
        shape = (*self.rows, self.k)
        total = total or [part.new_full(shape, v) for part, v in zip(partial, worst, strict=True)]
        self.absorb([part[self.place(region)] for part in total], partial)
        return total

    def absorb(self, total: Any, other: Any) -> Any:
        values, places = (torch.cat(pair, -1) for pair in zip(total, other, strict=True))
        places, order = places.sort()
        values, order = values.gather(-1, order).sort(stable=True, descending=self.largest)
        places = places.gather(-1, order[..., : self.k])
        total[0].copy_(values[..., : self.k])
        total[1].copy_(places)
        return total

    def finish(self, total: Any) -> Tensor:
        result = total[self.gives_position].movedim(-1, self.over[0]).reshape(self.shape)
        dtype = torch.int64 if self.gives_position else self.dtype
        return result.to(dtype, memory_format=torch.contiguous_format, copy=True)

    def _winners(self, region: Region, total: Any) -> tuple[Tensor, Tensor]:
        """Whether each of the k winners lies in the tile, and its position in the tile's row."""
        wanted = total[1][self.place(region)].contiguous()
        places = self._places(region, wanted.device)
        at = torch.searchsorted(places, wanted).clamp_(max=len(places) - 1)
        return places[at] == wanted, at

    def reaches(self, region: Region, total: Any) -> Tensor:
        return self._winners(region, total)[0].any()

    def seed(
        self, tiles: Sequence[Tensor], region: Region, total: Any, gradient: Tensor
    ) -> tuple[Tensor, Tensor]:
        inside, at = self._winners(region, total)
        shares = gradient.movedim(self.dim, -1).reshape(total[1].shape)[self.place(region)]
        seed = shares.new_zeros(self.layout.split_shape(region))
        self._as_rows(seed).scatter_add_(-1, at, torch.where(inside, shares, 0))
        return tiles[0], seed.reshape(tiles[0].shape)
