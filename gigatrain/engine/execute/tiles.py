"""Computes one tile of a sweep, and reads the tiles of images ahead of it."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from gigatrain.engine.backend.internals import is_view, storage_id
from gigatrain.engine.execute.feed import Feed, Request
from gigatrain.engine.execute.forks import find_forks, fork
from gigatrain.engine.ir.graph import FieldOp, Graph, Node
from gigatrain.engine.ir.layout import Layout, Region, Steps, fills_storage
from gigatrain.engine.plan.plan import Sweep
from gigatrain.engine.plan.subgraph import walk

_IMAGE_SHARE = 0.25  # of a tile's memory, for its images, which are made before all else

# A box of a subgraph's extent, followed by the boxes of its twins.
Boxes = list[Region]


@dataclass
class Tile:
    """A box of a subgraph's extent, and each node's regions: see `Spans` in plan/subgraph.py."""

    box: Region
    owned: dict[int, Region]
    held: dict[int, Region]
    needed: dict[int, Region]
    pixels: dict[int, Request]  # of images


def read_around(layout: Layout, region: Region, read: Callable[[Region], Tensor]) -> Tensor:
    """Return `read(region)`, also for a region that wraps around the field's edges."""
    pieces = list(layout.unwrap(region))
    if len(pieces) == 1:
        return read(pieces[0][0])
    tile = None
    for piece, place in pieces:
        values = read(piece)
        tile = values.new_empty(layout.split_shape(region)) if tile is None else tile
        tile[place] = values
    assert tile is not None
    return tile


class TileProgram:
    def __init__(self, graph: Graph, sweep: Sweep, feeds: dict[int, Feed]) -> None:
        self.graph, self.subgraph = graph, (subgraph := sweep.subgraph)
        self.feeds = {index: feeds[index] for index in subgraph.sources if index in feeds}
        self._bytes_per_pixel = sweep.tile_bytes / math.prod(sweep.lengths)
        # Entering autocast takes as long as launching a kernel.
        runs = itertools.groupby(subgraph.nodes, lambda index: graph.nodes[index].mode)
        self._by_mode = [(mode, list(indices)) for mode, indices in runs]
        last_use = {field: index for index in subgraph.nodes for field in graph.nodes[index].fields}
        self._dying = {
            index: [f for f in set(graph.nodes[index].fields) if last_use[f] == index]
            for index in subgraph.nodes
        }
        uses = Counter(
            [*subgraph.targets, *(f for i in subgraph.nodes for f in graph.nodes[i].fields)]
        )
        # Fields that one node uses, and that backward does not need for their own sake.
        self._spare = {
            i for i in subgraph.nodes if uses[i] == 1 and not graph.nodes[i].op.cost.saves_output
        }
        self._forks = find_forks(graph, subgraph)

        @cache
        def spans(axis: int, lo: int, hi: int) -> list[dict[int, tuple[int, int]]]:
            parts = vars(walk(graph, subgraph, axis, lo, hi)).values()
            return [{i: (int(a), int(b)) for i, (a, b) in part.items()} for part in parts]

        self._spans = spans

    def owned(self, box: Region, target: int) -> Region:
        """A target's share of `box`."""
        sizes = self.graph.nodes[target].field.extent
        axes = zip(box, sizes, self.subgraph.extent, strict=True)
        return tuple((lo * size // whole, hi * size // whole) for (lo, hi), size, whole in axes)

    def tile(self, box: Region) -> Tile:
        axes = [self._spans(axis, *span) for axis, span in enumerate(box)]
        owned, held, needed = (
            {index: tuple(axis[index] for axis in part) for index in part[0]}
            for part in zip(*axes, strict=True)
        )
        room = _IMAGE_SHARE * self._bytes_per_pixel * math.prod(hi - lo for lo, hi in box)
        pixels = {index: feed.request(held[index], room) for index, feed in self.feeds.items()}
        return Tile(box, owned, held, needed, pixels)

    def tiles(self, boxes: Iterable[Region]) -> Generator[Tile]:
        """While the caller computes one tile, a thread reads the next."""
        if not self.feeds:
            yield from map(self.tile, boxes)
            return
        with ThreadPoolExecutor(1, "gigatrain-read") as reader:
            futures = (reader.submit(self.tile, box) for box in boxes)
            for current, _ in itertools.pairwise(itertools.chain(futures, [None])):
                assert current is not None
                yield current.result()

    def compute(
        self, tile: Tile, values: dict[int, Tensor], smalls: dict[int, Tensor], training: bool
    ) -> dict[int, Tensor]:
        """The tile's share of each target, from `values` of the sources, which it uses up."""
        nodes, spare, forked = self.graph.nodes, set[int](), dict[int, Tensor]()
        for mode, indices in self._by_mode:
            with mode.applied(self.graph.device, training):
                for index in indices:
                    self._compute_node(index, tile, values, smalls, spare, forked)
        return {
            index: nodes[index].field.crop(values.pop(index), tile.held[index], region)
            for index, region in tile.owned.items()
        }

    def compute_stacked(
        self, tiles: list[Tile], values: dict[int, Tensor], smalls: dict[int, Tensor]
    ) -> Tensor:
        """The stored field under autograd, for tiles of one shape along a new first dimension."""
        nodes, first = self.graph.nodes, tiles[0]

        def cropped(field: int, want: Region, steps: Steps = ()) -> Tensor:
            return nodes[field].field.crop_stacked(values[field], first.held[field], want, steps)

        for mode, indices in self._by_mode:
            with mode.applied(self.graph.device, training=True):
                for node in map(nodes.__getitem__, indices):
                    assert isinstance(node.op, FieldOp)
                    values[node.index] = node.op.run_stacked(
                        [cropped(f, first.needed[node.index], node.op.steps) for f in node.fields],
                        [smalls[index] for index in node.smalls],
                        [tile.needed[node.index] for tile in tiles],
                        [tile.held[node.index] for tile in tiles],
                    )
                    for field in self._dying[node.index]:
                        del values[field]
        [(target, region)] = first.owned.items()
        return cropped(target, region)

    def _compute_node(
        self,
        index: int,
        tile: Tile,
        values: dict[int, Tensor],
        smalls: dict[int, Tensor],
        spare: set[int],
        forked: dict[int, Tensor],
    ) -> None:
        """Compute one node into `values`, and add it to `spare` if it may be overwritten."""
        node, need, region = self.graph.nodes[index], tile.needed[index], tile.held[index]
        assert isinstance(node.op, FieldOp)
        inputs = [self._input(node, field, tile, values[field], forked) for field in node.fields]
        weights = [smalls[i] for i in node.smalls]
        if node.op.overwrite and node.fields[0] in spare:
            values[index], owns_memory = node.op.overwrite(inputs), True
        else:
            values[index] = node.op.run(inputs, weights, need, region)
            owns_memory = index in self._spare and _is_new(values[index], inputs + weights)
        if owns_memory and index in self._spare:
            spare.add(index)
        assert values[index].shape == node.field.tile_shape(region), node
        for field in self._dying[index]:
            if field not in tile.owned:
                del values[field]

    def _input(
        self, node: Node, field: int, tile: Tile, value: Tensor, forked: dict[int, Tensor]
    ) -> Tensor:
        """The part of `field` that `node` reads. A fork leaves its second part in `forked`."""
        if field in forked:
            return forked.pop(field)
        layout, held, readers = self.graph.nodes[field].field, tile.held[field], self._forks
        if field in readers and value.requires_grad and torch.is_grad_enabled():
            indices = [layout.index(tile.needed[r.index], held, r.op.steps) for r in readers[field]]
            part, forked[field] = fork(value, indices)
            return part
        return layout.crop(value, held, tile.needed[node.index], node.op.steps)


def _is_new(value: Tensor, operands: list[Tensor]) -> bool:
    """Whether `value` has its own memory. Overwriting a crop would cost more than it saves."""
    shared = is_view(value) or storage_id(value) in map(storage_id, operands)
    return fills_storage(value) and not shared
