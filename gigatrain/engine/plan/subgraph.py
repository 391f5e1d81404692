"""What one sweep computes, and which region of each field a tile of it takes."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from gigatrain.engine.ir.geometry import Span
from gigatrain.engine.ir.graph import Graph, Source


@dataclass(frozen=True)
class Subgraph:
    """Some targets, and all that lies between them and the nearest stored fields or inputs."""

    store: int | None  # a field to store
    reductions: tuple[int, ...]
    targets: tuple[int, ...]  # the fields that those two take
    sources: tuple[int, ...]  # the fields that are read
    nodes: tuple[int, ...]  # the fields that are computed, in order
    extent: tuple[int, ...]  # of the coarsest target: the space that is cut into tiles


def find_subgraph(
    graph: Graph, store: int | None, reductions: tuple[int, ...], stored: Collection[int]
) -> Subgraph:
    nodes = graph.nodes
    targets = {f for r in reductions for f in nodes[r].fields} | ({store} - {None})
    sources: set[int] = set()
    computed: set[int] = set()
    pending: list[Any] = list(targets)
    while pending:
        index = pending.pop()
        if isinstance(nodes[index].op, Source) or (index in stored and index != store):
            sources.add(index)
        elif index not in computed:
            computed.add(index)
            pending += nodes[index].fields
    ordered: tuple[Any, ...] = tuple(sorted(targets))
    extent = tuple(map(min, zip(*(nodes[t].field.extent for t in ordered), strict=True)))
    return Subgraph(
        store, reductions, ordered, tuple(sorted(sources)), tuple(sorted(computed)), extent
    )


def cuts(extent: int, length: int) -> np.ndarray:
    """The boundaries of tiles of one `length`, but for the last."""
    return np.append(np.arange(0, extent, length), extent)


@dataclass
class Spans:
    """Intervals along one axis, by node."""

    owned: dict[int, Span]  # a target's share, which no other tile has
    held: dict[int, Span]  # what is computed or read of a field
    needed: dict[int, Span]  # what a node takes of its inputs

    def of_tile(self, number: int) -> "Spans":
        """One tile's intervals, as integers, from the arrays for several."""
        parts = self.owned, self.held, self.needed
        return Spans(
            *({i: (lo.item(number), hi.item(number)) for i, (lo, hi) in p.items()} for p in parts)
        )


def walk(graph: Graph, subgraph: Subgraph, axis: int, lo: Any, hi: Any) -> Spans:
    """Go backwards from the tiles [lo, hi) of `subgraph.extent`, to what each node must supply."""
    owned = {}
    for target in subgraph.targets:
        length = graph.nodes[target].field.extent[axis]
        owned[target] = lo * length // subgraph.extent[axis], hi * length // subgraph.extent[axis]
    held, needed = dict(owned), {}
    for index in reversed(subgraph.nodes):
        node = graph.nodes[index]
        reach = node.op.reach[axis] if node.op.reach else None
        need = needed[index] = reach.need(*held[index]) if reach else held[index]
        for field in node.fields:
            other = held.setdefault(field, need)
            if other is not need:
                held[field] = np.minimum(other[0], need[0]), np.maximum(other[1], need[1])
    return Spans(owned, held, needed)
