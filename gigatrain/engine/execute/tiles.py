"""Computes one batch of a sweep's tiles, and reads the pixels of the next ahead of it."""

import itertools
import math
from collections import Counter
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from gigatrain.engine.backend.internals import is_view, storage_id
from gigatrain.engine.execute.feed import Feed, Strip
from gigatrain.engine.execute.forks import find_forks, fork
from gigatrain.engine.ir.graph import FieldOp, Graph, Node
from gigatrain.engine.ir.layout import Region, fills_storage
from gigatrain.engine.plan.plan import Sweep, TileBox
from gigatrain.engine.plan.subgraph import Spans, walk

_IMAGE_SHARE = 0.25  # of a batch's memory, for its images, which are made before all else


@dataclass
class Batch:
    """Tiles of one shape and phase that are computed together. It may be a single tile."""

    tiles: Sequence[TileBox]
    spans: list[list[Spans]]  # for each tile and axis
    pixels: dict[int, list[Strip]]  # of images

    @property
    def boxes(self) -> tuple[Region, ...]:
        return tuple(tile.box for tile in self.tiles)

    def owned(self, index: int, tiles: int | None = None) -> list[Region]:
        """A target's region in each tile, or in the first `tiles`. See `Spans` for all three."""
        return [tuple(axis.owned[index] for axis in axes) for axes in self.spans[:tiles]]

    def held(self, index: int, tiles: int | None = None) -> list[Region]:
        return [tuple(axis.held[index] for axis in axes) for axes in self.spans[:tiles]]

    def needed(self, index: int, tiles: int | None = None) -> list[Region]:
        return [tuple(axis.needed[index] for axis in axes) for axes in self.spans[:tiles]]


class TileProgram:
    def __init__(self, graph: Graph, sweep: Sweep, feeds: dict[int, Feed]) -> None:
        self.graph, self.subgraph = graph, (subgraph := sweep.subgraph)
        self.feeds = {index: feeds[index] for index in subgraph.sources if index in feeds}
        self._bytes_per_pixel = sweep.tile_bytes / sweep.batch / math.prod(sweep.lengths)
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
        def on_grid(axis: int) -> Spans:
            cuts = np.array(sweep.cuts[axis])
            return walk(graph, subgraph, axis, cuts[:-1], cuts[1:])

        @cache
        def spans(axis: int, lo: int, hi: int) -> Spans:
            place, cuts = lo // sweep.lengths[axis], sweep.cuts[axis]
            if cuts[place : place + 2] == [lo, hi]:
                return on_grid(axis).of_tile(place)
            return walk(graph, subgraph, axis, np.array([lo]), np.array([hi])).of_tile(0)

        self._spans = spans

    def estimate(self, tiles: Sequence[TileBox]) -> float:
        """The peak bytes of a batch, in proportion to its pixels."""
        return self._bytes_per_pixel * len(tiles) * math.prod(hi - lo for lo, hi in tiles[0].box)

    def owned(self, box: Region, target: int) -> Region:
        """A target's share of `box`."""
        sizes = self.graph.nodes[target].field.extent
        axes = zip(box, sizes, self.subgraph.extent, strict=True)
        return tuple((lo * size // whole, hi * size // whole) for (lo, hi), size, whole in axes)

    def batch(self, tiles: Sequence[TileBox]) -> Batch:
        spans = [[self._spans(k, *span) for k, span in enumerate(tile.box)] for tile in tiles]
        batch, room = Batch(tiles, spans, {}), _IMAGE_SHARE * self.estimate(tiles)
        for index, feed in self.feeds.items():
            batch.pixels[index] = feed.request_batch(batch.held(index), room)
        return batch

    def batches(self, order: Iterable[Sequence[TileBox]]) -> Generator[Batch]:
        """While the caller computes one batch, a thread reads the next."""
        if not self.feeds:
            yield from map(self.batch, order)
            return
        with ThreadPoolExecutor(1, "gigatrain-read") as reader:
            futures = (reader.submit(self.batch, tiles) for tiles in order)
            for current, _ in itertools.pairwise(itertools.chain(futures, [None])):
                assert current is not None
                yield current.result()

    def compute(
        self, batch: Batch, values: dict[int, Tensor], smalls: dict[int, Tensor], training: bool
    ) -> dict[int, Tensor]:
        """The batch's share of each target, from `values` of the sources, which it uses up."""
        nodes, spare, forked = self.graph.nodes, set[int](), dict[int, Tensor]()
        for mode, indices in self._by_mode:
            with mode.applied(self.graph.device, training):
                for index in indices:
                    self._compute_node(index, batch, values, smalls, spare, forked)
        return {
            i: nodes[i].field.crop(values.pop(i), batch.held(i, 1)[0], batch.owned(i, 1)[0])
            for i in self.subgraph.targets
        }

    def _compute_node(
        self,
        index: int,
        batch: Batch,
        values: dict[int, Tensor],
        smalls: dict[int, Tensor],
        spare: set[int],
        forked: dict[int, Tensor],
    ) -> None:
        """Compute one node into `values`, and add it to `spare` if it may be overwritten."""
        node, count = self.graph.nodes[index], len(batch.tiles)
        [need], [region] = batch.needed(index, 1), batch.held(index, 1)
        assert isinstance(node.op, FieldOp)
        inputs = [self._input(node, field, batch, values[field], forked) for field in node.fields]
        weights, owns_memory = [smalls[i] for i in node.smalls], False
        if count > 1 and not node.op.takes_batches:
            stacks = [tiles.unflatten(0, (count, -1)) for tiles in inputs]
            stack = node.op.run_stacked(stacks, weights, batch.needed(index), batch.held(index))
            values[index] = stack.flatten(0, 1).to(node.dtype)  # vmap may hide a call from autocast
        elif node.op.overwrite and node.fields[0] in spare:
            values[index], owns_memory = node.op.overwrite(inputs), True
        else:
            values[index] = node.op.run(inputs, weights, need, region)
            owns_memory = index in self._spare and _is_new(values[index], inputs + weights)
        if owns_memory and index in self._spare:
            spare.add(index)
        first, *others = node.field.tile_shape(region)
        assert values[index].shape == (count * first, *others), node
        for field in self._dying[index]:
            if field not in self.subgraph.targets:
                del values[field]

    def _input(
        self, node: Node, field: int, batch: Batch, value: Tensor, forked: dict[int, Tensor]
    ) -> Tensor:
        """The part of `field` that `node` reads. A fork leaves its second part in `forked`."""
        if field in forked:
            return forked.pop(field)
        layout, [held] = self.graph.nodes[field].field, batch.held(field, 1)
        if field in self._forks and value.requires_grad and torch.is_grad_enabled():
            readers = self._forks[field]
            indices = [layout.index(batch.needed(r.index, 1)[0], held, r.op.steps) for r in readers]
            part, forked[field] = fork(value, indices)
            return part
        return layout.crop(value, held, batch.needed(node.index, 1)[0], node.op.steps)


def _is_new(value: Tensor, operands: list[Tensor]) -> bool:
    """Whether `value` has its own memory. Overwriting a crop would cost more than it saves."""
    shared = is_view(value) or storage_id(value) in map(storage_id, operands)
    return fills_storage(value) and not shared
