"""What forward and backward of a sweep have in common: its inputs, and computing a batch."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gigatrain.engine.backend.allocator import Allocator
from gigatrain.engine.backend.ranks import Ranks
from gigatrain.engine.execute.feed import Feed
from gigatrain.engine.execute.space import Space
from gigatrain.engine.execute.stores import BroadcastView, Store
from gigatrain.engine.execute.tile_size import TileSizeLimit
from gigatrain.engine.execute.tiles import Batch, TileProgram
from gigatrain.engine.ir.graph import Broadcast, Graph, Reduction
from gigatrain.engine.ir.layout import Region
from gigatrain.engine.plan.plan import Sweep

Values = dict[int, Tensor]  # by node

_LARGEST_ERROR = 10  # beyond this, the exact gradient's norm cannot be told from the samples


@dataclass
class SamplingError:
    """The error of the backbone's sampled gradient, summed on the device so no step waits."""

    variance: Tensor | float = 0.0
    squared_norm: Tensor | float = 0.0  # of the sampled gradient, which includes the variance

    def relative(self) -> float:
        """The root mean square of ‖sampled − exact‖ / ‖exact‖ for one call's gradient."""
        variance, squared_norm = float(self.variance), float(self.squared_norm)
        exact = max(squared_norm - variance, variance / _LARGEST_ERROR**2)
        return math.sqrt(variance / exact) if variance else 0.0


@dataclass
class Shared:
    """The state that the sweeps of one call share."""

    graph: Graph
    space: Space
    ranks: Ranks
    size_limit: TileSizeLimit
    allocator: Allocator
    on_tiles: Callable[[Sweep, bool, int], None]  # takes whether in backward, and how many
    feeds: dict[int, Feed]  # by the node of each image
    sampling_error: SamplingError
    stores: dict[int, Store] = field(default_factory=dict)
    gradients: dict[int, Store] = field(default_factory=dict)
    # The last batch of forward, with its autograd graph. It is computed again if it was dropped.
    kept: dict[tuple[Region, ...], tuple[Values, Values]] = field(default_factory=dict)


class SweepRun:
    """One sweep of one call. It lives from forward to backward."""

    def __init__(self, shared: Shared, sweep: Sweep) -> None:
        self.shared, self.sweep, self.subgraph = shared, sweep, sweep.subgraph
        self.nodes, self.device = shared.graph.nodes, shared.graph.device
        self.program = TileProgram(shared.graph, sweep, shared.feeds)
        sources = [self.nodes[index] for index in self.subgraph.sources]
        self.broadcasts = {n.index: n.smalls[0] for n in sources if isinstance(n.op, Broadcast)}
        self.weights = [i for index in self.subgraph.nodes for i in self.nodes[index].smalls]
        # Each only once, or autograd would add its gradient twice. Duplicated fields share theirs.
        self.small_inputs = list(dict.fromkeys([*self.broadcasts.values(), *self.weights]))
        self.reductions = {
            index: op
            for index in self.subgraph.reductions
            if isinstance(op := self.nodes[index].op, Reduction)
        }
        self.totals: dict[int, object] = {}  # of the reductions, before `finish`

    def compute(self, batch: Batch, smalls: Values) -> Values:
        """A batch's targets, without autograd."""
        return self.program.compute(batch, self._read(batch, smalls), smalls, training=False)

    def record(self, batch: Batch, smalls: Values) -> tuple[Values, Values]:
        """Compute a batch under autograd: the leaves that want a gradient, and the targets.

        `smalls` are from `as_leaves`, and serve all batches.
        """
        sources = self._read(batch, smalls)
        leaves = self._leaves(sources, smalls)
        with torch.enable_grad():
            return leaves, self.program.compute(batch, sources, smalls, training=True)

    def as_leaves(self, smalls: Values) -> Values:
        return {
            i: t.detach().requires_grad_(self.nodes[i].requires_grad) for i, t in smalls.items()
        }

    def _leaves(self, sources: Values, smalls: Values) -> Values:
        inputs = sources | {index: smalls[index] for index in self.weights}
        return {i: t.requires_grad_() for i, t in inputs.items() if self.nodes[i].requires_grad}

    def _read(self, batch: Batch, smalls: Values) -> Values:
        values, transfer = {}, self.shared.space.transfer
        for index in self.subgraph.sources:
            if index in batch.pixels:
                values[index] = self.program.feeds[index].receive_batch(batch.pixels[index])
                continue
            source: Store | BroadcastView
            if index in self.broadcasts:
                small = smalls[self.broadcasts[index]].detach()
                source = BroadcastView(small, self.nodes[index].field, transfer)
            else:
                source = self.shared.stores[index]
            values[index] = source.read(batch.held(index)).detach()
        return values

    def inputs_of(
        self, index: int, batch: Batch, targets: Values
    ) -> Iterator[tuple[list[Tensor], Region]]:
        """Yield a reduction's tiles and their region, for each tile of a batch, without twins.

        A reduction to which places are all the same gets the whole batch, as one long tile.
        """
        fields, count = self.nodes[index].fields, len(batch.tiles)
        regions = batch.owned(fields[0])
        if count == 1 or self.reductions[index].takes_batches:
            yield [targets[field] for field in fields], regions[0]
        elif self.reductions[index].positional:
            tiles = zip(*(targets[field].chunk(count) for field in fields), strict=True)
            yield from zip(map(list, tiles), regions, strict=True)
        else:
            joined = [self.nodes[f].field.side_by_side(targets[f], regions[0]) for f in fields]
            yield [tile for tile, _ in joined], joined[0][1]

    def twin_regions(self, index: int, batch: Batch) -> list[Region]:
        """A reduction's regions in the twins of a batch, which is then a single tile."""
        _, *twins = batch.tiles[0].boxes()
        return [self.program.owned(box, self.nodes[index].fields[0]) for box in twins]
