"""Pixels of a flattened image, picked by their positions.

Positions that depend on the pixels, such as those from `topk`, must be few. Those that are known
before the call may be many.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gigatrain.engine.backend import internals
from gigatrain.engine.capture.ops import ranking
from gigatrain.engine.capture.ops.accumulators import Sum
from gigatrain.engine.capture.ops.channels import along, by_index
from gigatrain.engine.capture.ops.table import Site, methods, rule
from gigatrain.engine.ir.graph import Peers, Reduction, wide
from gigatrain.engine.ir.layout import Axis, Layout, Region


class Pick(Sum):
    """A sum in which each tile adds the wanted pixels it has. A second field holds positions."""

    def __init__(self, layout: Layout, dim: int, index_shape: Sequence[int], like: Tensor) -> None:
        super().__init__(layout, [dim], like, self._picked)
        self.dim, self.index_shape, self.positional = dim, tuple(index_shape), True
        places = 16 * self.count / math.prod(layout.extent)
        self.cost = self.cost._replace(temporary_bytes=self.cost.temporary_bytes + places)

    def _picked(self, tiles: Sequence[Tensor], region: Region) -> Tensor:
        corner: Any = (..., *[0] * len(region))
        x, wanted = tiles[0], tiles[1][corner].contiguous()
        places = self.positions(region, x.device).flatten()
        at = torch.searchsorted(places, wanted).clamp_(max=len(places) - 1)
        inside, at = (part.view(self.index_shape) for part in (places[at] == wanted, at))
        picked = torch.where(inside, x.gather(self.dim, at.expand(self.shape)), 0)
        return picked.to(wide(x.dtype)) if x.is_floating_point() else picked


class Take(Reduction):
    """The pixels at known positions. Only they are kept, and only their tiles get a gradient."""

    def __init__(self, layout: Layout, dim: int, positions: np.ndarray, like: Tensor) -> None:
        self.dim, self._like = dim, (tuple(like.shape), like.dtype, like.device)
        self._order = np.argsort(positions, kind="stable")
        self._places = np.stack(np.unravel_index(positions[self._order], layout.extent))
        self.cost = self.cost._replace(temporary_bytes=2 * layout.depth * like.dtype.itemsize + 16)

    def _inside(self, region: Region) -> np.ndarray:
        """Two rows: the places in the result that a tile fills, and their places in the tile."""
        (starts, stops), places = np.array(region).T[..., None], self._places
        first, last = np.searchsorted(places[0], region[0])
        band = places[:, first:last]
        inside = first + np.flatnonzero(((band >= starts) & (band < stops)).all(0))
        in_tile = np.ravel_multi_index(tuple(places[:, inside] - starts), (stops - starts).ravel())
        return np.stack([self._order[inside], in_tile])

    def _zeros(self) -> Tensor:
        shape, dtype, device = self._like
        return torch.zeros(shape, dtype=dtype, device=device)

    def partial(self, tiles: Sequence[Tensor], region: Region) -> tuple[Tensor, Tensor]:
        in_result, in_tile = torch.from_numpy(self._inside(region)).to(tiles[0].device)
        return in_result, tiles[0].index_select(self.dim, in_tile)

    def merge(self, total: Any, partial: tuple[Tensor, Tensor], region: Region) -> Tensor:
        return (self._zeros() if total is None else total).index_copy_(self.dim, *partial)

    def across_ranks(self, total: Any, peers: Peers) -> Tensor:
        """A sum, which is exact since each pixel is zero on all ranks but one."""
        peers.add_up(total := self._zeros() if total is None else total)
        return total

    def finish(self, total: Tensor) -> Tensor:
        return total.detach()

    def reaches(self, region: Region, total: Any) -> bool:
        return bool(self._inside(region).size)

    def seed(
        self, tiles: Sequence[Tensor], region: Region, total: Any, gradient: Tensor
    ) -> tuple[Tensor, Tensor]:
        in_result, values = self.partial(tiles, region)
        return values, gradient.index_select(self.dim, in_result)


def _known_positions(site: Site, x: Tensor, dim: int, index: Tensor) -> np.ndarray | None:
    """The values of `index`, if they are known now, and `dim` is the flattened image alone."""
    layout = site.layout(x)
    if layout is None or site.layout(index) or not site.out.numel() or site.out.is_meta:
        return None
    if layout.dims[dim] != tuple(map(Axis, range(site.rank))):
        return None
    with internals.without_function_modes(), internals.without_dispatch_modes():
        if (value := site.builder.evaluate(index)) is None:
            return None
        positions = value.cpu().numpy().ravel()
    is_valid = positions.min() >= 0 and positions.max() < x.shape[dim]
    return positions if is_valid else None


def _picks_pixels(site: Site, x: Tensor, dim: int, index: Tensor) -> bool:
    """Whether `dim` holds all the image's axes, and a small `index` takes a few places along it."""
    layout, out, dim = site.layout(x), site.out, dim % x.ndim
    if layout is None or site.layout(index) or x.is_complex() or not out.numel():
        return False
    others = (d for d in range(x.ndim) if d != dim)
    whole = all(not layout.dims[d] and out.shape[d] == x.shape[d] for d in others)
    return whole and out.shape[dim] <= min(ranking.FEW, x.shape[dim] // 2)


def _pick(site: Site, x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Pick the pixels at `index`, which has the result's dimensions or broadcasts to them."""
    layout, wanted = site.field(x), index.flatten().long()
    # Tiles would ignore a position outside the image, so raise for one here, as PyTorch does.
    wanted.new_zeros(1).gather(0, wanted // x.shape[dim])
    everywhere = Layout.trailing((len(wanted), *layout.extent), site.rank)
    positions = site.builder.lift(wanted.view(-1, *[1] * site.rank), everywhere)
    out = site.emit(Pick(layout, dim % x.ndim, index.shape, site.out), site.out, [x, positions])
    site.builder.node(out).held_bytes += 24 * out.numel() + 32 * len(wanted)  # as it adds up
    return out


@rule(*methods("gather"))
def gather(site: Site, input: Tensor, dim: int, index: Tensor, **options: Any) -> Any:
    if _picks_pixels(site, input, dim, index):
        return _pick(site, input, dim, index)
    return by_index(site, input, dim, index)


@rule(*methods("index_select"))
def index_select(site: Site, input: Tensor, dim: int, index: Tensor) -> Any:
    if (positions := _known_positions(site, input, dim, index)) is not None:
        op = Take(site.field(input), dim % input.ndim, positions, site.out)
        out = site.emit(op, site.out, [input])
        site.builder.graph.gathers[site.builder.node(out).index] = ""
        return out
    if _picks_pixels(site, input, dim, index):
        shape = [-1 if d == dim % input.ndim else 1 for d in range(input.ndim)]
        return _pick(site, input, dim, index.reshape(shape))
    return along(site, input, (dim,))


@rule(*methods("take_along_dim"))
def take_along_dim(site: Site, input: Tensor, indices: Tensor, dim: int | None = None) -> Any:
    if dim is None:
        input, indices, dim = input.flatten(), indices.flatten(), 0
    shape = list(site.out.shape)
    shape[dim] = input.shape[dim]
    indices = torch.where(indices < 0, indices + shape[dim], indices)
    return input.expand(shape).gather(dim, indices.expand(site.out.shape))
