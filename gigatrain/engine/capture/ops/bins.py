"""Adaptive pooling: to many bins as a field, and to a few wide ones as a reduction."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gigatrain.engine.capture.ops.accumulators import Extreme, Sum
from gigatrain.engine.capture.ops.resample import Taps, resample
from gigatrain.engine.capture.ops.table import NotLocal, Site, functions, name_of, rule
from gigatrain.engine.ir.graph import Cost, wide
from gigatrain.engine.ir.layout import Layout, Region

_NARROW, _WIDE = 8, 256  # pixels of a bin, along an axis
_MANY = 2**16  # bins


class _Bins:
    """The bins along the last dimensions of a field, as a tile meets them."""

    def __init__(self, taps: Sequence[Taps], axes: Sequence[int]) -> None:
        self.dims, self.axes = range(-len(taps), 0), axes
        self.edges = [tap.bins for tap in taps]
        # A tile's first and last bin are filled up to the width of the others.
        self.copies = 3.5 * math.prod(max(2 * tap.length / tap.size, 1) for tap in taps)

    def met(self, dim: int, region: Region) -> slice:
        (starts, stops), (lo, hi) = self.edges[dim], region[self.axes[dim]]
        return slice(int(np.searchsorted(stops, lo, "right")), int(np.searchsorted(starts, hi)))

    def place(self, region: Region) -> Any:
        return ..., *(self.met(dim, region) for dim in self.dims)

    def pixels(self, dim: int, region: Region, device: torch.device) -> tuple[Tensor, Tensor]:
        """A row of tile positions for each bin, and a mask of those that only pad the row."""
        lo, hi = region[self.axes[dim]]
        met = self.met(dim, region)
        start, stop = (edge[met, None].clip(lo, hi) - lo for edge in self.edges[dim])
        at = start + np.arange((stop - start).max())
        index, repeated = (
            torch.from_numpy(part).to(device, non_blocking=True)
            for part in (np.minimum(at, stop - 1), at >= stop)
        )
        return index, repeated


def _by_bin(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return x.index_select(dim, index.flatten()).unflatten(dim, index.shape)


class BinSum(Sum):
    def __init__(self, layout: Layout, bins: _Bins, like: Tensor) -> None:
        super().__init__(layout, None, like, self._sums)
        self.bins = bins
        size = layout.depth * wide(like.dtype).itemsize
        self.cost = Cost(temporary_bytes=2 * bins.copies * size)

    def place(self, region: Region) -> tuple[slice, ...]:
        return self.bins.place(region)

    def _sums(self, tiles: Sequence[Tensor], region: Region) -> Tensor:
        x = tiles[0].to(wide(tiles[0].dtype))
        for dim in reversed(self.bins.dims):
            index, repeated = self.bins.pixels(dim, region, x.device)
            repeated = repeated.view(*repeated.shape, *[1] * (-dim - 1))
            start, stop = (edge[self.bins.met(dim, region)] for edge in self.bins.edges[dim])
            widths = torch.from_numpy(stop - start).to(x.device, non_blocking=True)
            x = _by_bin(x, dim, index).masked_fill(repeated, 0).sum(dim)
            x = x / widths.view(-1, *[1] * (-dim - 1))
        return x


class BinMax(Extreme):
    """Adaptive max pooling as a reduction. Its positions count the pixels in row order."""

    def __init__(self, layout: Layout, bins: _Bins, like: Tensor) -> None:
        dims = [dim % like.ndim for dim in bins.dims]
        super().__init__(layout, dims, like, largest=True, ties_share=False)
        self.bins, self.total_shape = bins, list(like.shape)
        size = layout.depth * wide(like.dtype).itemsize
        self.cost = Cost(saved_bytes=size, temporary_bytes=bins.copies * size)

    def place(self, region: Region) -> tuple[slice, ...]:
        return self.bins.place(region)

    def partial(self, tiles: Sequence[Tensor], region: Region) -> tuple[Tensor, Tensor, Tensor]:
        x, first, stride = tiles[0], None, 1
        # The last axis first: among equal values, PyTorch's maximum is the first in row order.
        for dim in reversed(self.bins.dims):
            index = self.bins.pixels(dim, region, x.device)[0]
            x, at = _by_bin(x, dim, index).max(dim)
            at += index[:, 0].view(-1, *[1] * (-dim - 1))
            place = (at + region[self.bins.axes[dim]][0]) * stride
            first = place if first is None else place + first.gather(dim, at)
            stride *= self.layout.shape[dim]
        assert first is not None
        return x, first, torch.ones_like(first)

    def _winners(self, region: Region, total: Any) -> tuple[Tensor, Tensor]:
        """Whether each bin that the tile touches has its maximum in the tile, and where."""
        rest = self.local(total[1], region)
        inside, place, stride = torch.ones_like(rest, dtype=torch.bool), torch.zeros_like(rest), 1
        for dim in reversed(self.bins.dims):
            (lo, hi), size = region[self.bins.axes[dim]], self.layout.shape[dim]
            rest, at = rest // size, rest % size
            inside &= (lo <= at) & (at < hi)
            place += (at - lo) * stride
            stride *= hi - lo
        return inside, place * inside

    def reaches(self, region: Region, total: Any) -> Tensor:
        return self._winners(region, total)[0].any()

    def seed(
        self, tiles: Sequence[Tensor], region: Region, total: Any, gradient: Tensor
    ) -> tuple[Tensor, Tensor]:
        (inside, place), first = self._winners(region, total), self.bins.dims[0]
        shares = torch.where(inside, self.local(gradient, region), 0)
        seed = shares.new_zeros(tiles[0].shape)
        seed.flatten(first).scatter_add_(-1, place.flatten(first), shares.flatten(first))
        return tiles[0], seed


def _taps(site: Site, x: Tensor) -> list[Taps]:
    count = int(name_of(site.func).removesuffix("_with_indices")[-2])
    if not isinstance(site.out, Tensor):
        raise NotLocal("returns positions")
    return [Taps(x.shape[d], site.out.shape[d], "bins") for d in range(-count, 0)]


def _pool(site: Site, x: Tensor, taps: list[Taps], kind: type[BinSum] | type[BinMax]) -> Tensor:
    layout, axes = site.field(x), site.axes(x, len(taps))
    widest = max(tap.size / tap.length for tap in taps)
    many = math.prod(tap.length for tap in taps) > _MANY
    if widest <= (_WIDE if many else _NARROW) or any(layout.dims[: -len(taps)]):
        return resample(site, x, taps, largest=kind is BinMax)
    out = site.emit(kind(layout, _Bins(taps, axes), site.out), site.out, [x])
    site.builder.node(out).held_bytes += out.numel() * (24 if kind is BinMax else 8)  # its total
    return out


@rule(*functions("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d"))
def adaptive_max_pool(
    site: Site, input: Tensor, output_size: Any, return_indices: bool = False
) -> Any:
    taps = _taps(site, input)
    if all(tap.length == 1 for tap in taps):
        return input.flatten(-len(taps)).max(-1).values.reshape(site.out.shape)
    return _pool(site, input, taps, BinMax)


@rule(*functions("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d"))
def adaptive_avg_pool(site: Site, input: Tensor, output_size: Any) -> Any:
    taps = _taps(site, input)
    if all(tap.length in (1, tap.size) for tap in taps):
        dims = [d for d in range(-len(taps), 0) if taps[d].length == 1]
        return input.mean(dims, keepdim=True) if dims else input.clone()
    return _pool(site, input, taps, BinSum)
