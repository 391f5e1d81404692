"""Which rank computes a tile, and which parts of the others' stores it borrows for that."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gigatrain.engine.ir.graph import Graph
from gigatrain.engine.ir.layout import Region
from gigatrain.engine.plan.subgraph import Subgraph, walk


class Halo(NamedTuple):
    """A part of a stored block that another rank than its owner reads."""

    field: int
    owner: int
    reader: int
    block: int  # the number of the tile that made it
    region: Region


def assign(weights: np.ndarray, axis: int, ranks: int) -> np.ndarray:
    """The owner of each tile of a grid: slabs across `axis`, of about equal weight."""
    ordered = np.moveaxis(weights, axis, 0)
    middles = (ordered.cumsum() - ordered.ravel() / 2) / ordered.sum()
    owners = np.minimum(middles * ranks, ranks - 1).astype(int)
    return np.moveaxis(owners.reshape(ordered.shape), 0, axis).ravel()


class Grid(NamedTuple):
    """A sweep's tiles, with their twins and owners. The arrays are by tile, in row order."""

    cuts: list[list[int]]
    firsts: np.ndarray  # the tile that is computed in its place: itself, or its first twin
    owners: np.ndarray

    @property
    def shape(self) -> list[int]:
        return [len(at) - 1 for at in self.cuts]

    def pieces(self, region: Sequence[tuple[int, int]]) -> Iterator[tuple[int, Region, Region]]:
        """Yield (first twin, overlap, the overlap in that twin) for each tile in `region`."""
        touched = [
            range(bisect.bisect(at, lo) - 1, bisect.bisect_left(at, hi))
            for at, (lo, hi) in zip(self.cuts, region, strict=True)
        ]
        shape = self.shape
        for place in itertools.product(*touched):
            first = int(self.firsts[np.ravel_multi_index(place, shape)])
            axes = zip(self.cuts, place, np.unravel_index(first, shape), region, strict=True)
            spans = [
                (max(at[i], lo), min(at[i + 1], hi), at[j] - at[i]) for at, i, j, (lo, hi) in axes
            ]
            yield (
                first,
                tuple((lo, hi) for lo, hi, _ in spans),
                tuple((lo + shift, hi + shift) for lo, hi, shift in spans),
            )


def halos(
    graph: Graph, subgraph: Subgraph, grid: Grid, makers: dict[int, Grid]
) -> tuple[Halo, ...]:
    """The halos that a sweep's ranks borrow, ordered so that neighbours can trade at once."""
    axes = [np.array(at) for at in grid.cuts]
    held = [walk(graph, subgraph, axis, at[:-1], at[1:]).held for axis, at in enumerate(axes)]
    regions: dict[tuple[int, int, int, int], Region] = {}
    for field, tile in itertools.product(
        set(subgraph.sources) & set(makers), np.unique(grid.firsts)
    ):
        maker, reader = makers[field], int(grid.owners[tile])
        place = np.unravel_index(tile, grid.shape)
        spans = zip(held, place, strict=True)
        region = tuple((int(along[field][0][i]), int(along[field][1][i])) for along, i in spans)
        for piece, _ in graph.nodes[field].field.unwrap(region):
            for block, _, part in maker.pieces(piece):
                if (owner := int(maker.owners[block])) != reader:
                    key = field, owner, reader, block
                    pairs = zip(part, regions.get(key, part), strict=True)
                    regions[key] = tuple((min(a, c), max(b, d)) for (a, b), (c, d) in pairs)
    every = (Halo(*key, region) for key, region in regions.items())
    return tuple(sorted(every, key=lambda x: (abs(x.owner - x.reader), min(x[1:3]) % 2, x)))


def borrowed_bytes(graph: Graph, all_halos: Sequence[Halo], gradients: bool) -> int:
    """The most bytes that any rank borrows, optionally with the gradients that it sends back."""
    totals = dict.fromkeys((halo.reader for halo in all_halos), 0)
    for halo in all_halos:
        node = graph.nodes[halo.field]
        size = node.dtype.itemsize + gradients * node.requires_grad * node.gradient_dtype.itemsize
        totals[halo.reader] += size * math.prod(node.field.split_shape(halo.region))
    return max(totals.values(), default=0)
