"""What forward and backward of a sweep have in common: its inputs, and computing a tile."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gigatrain.engine.backend.allocator import Allocator
from gigatrain.engine.backend.ranks import Ranks
from gigatrain.engine.execute.feed import Feed
from gigatrain.engine.execute.stores import BroadcastView, Space, Store
from gigatrain.engine.execute.tile_size import TileSizeLimit
from gigatrain.engine.execute.tiles import Tile, TileProgram, read_around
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
    on_tile: Callable[[Sweep, bool], None]  # takes whether that was in backward
    feeds: dict[int, Feed]  # by the node of each image
    sampling_error: SamplingError
    stores: dict[int, Store] = field(default_factory=dict)
    gradients: dict[int, Store] = field(default_factory=dict)
    # The last tile of forward, with its autograd graph. It is computed again if it was dropped.
    kept: dict[Region, tuple[Values, Values]] = field(default_factory=dict)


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

    def compute(self, tile: Tile, smalls: Values) -> Values:
        """A tile's targets, without autograd."""
        return self.program.compute(tile, self._read(tile, smalls), smalls, training=False)

    def record(self, tile: Tile, smalls: Values) -> tuple[Values, Values]:
        """Compute a tile under autograd: the leaves that want a gradient, and the targets.

        `smalls` are from `as_leaves`, and serve all tiles.
        """
        sources = self._read(tile, smalls)
        leaves = self._leaves(sources, smalls)
        with torch.enable_grad():
            return leaves, self.program.compute(tile, sources, smalls, training=True)

    def record_stacked(self, tiles: list[Tile], smalls: Values) -> tuple[Values, Tensor]:
        """Record stacked tiles of one shape, and return the leaves and the stored field."""
        each = [self._read(tile, smalls) for tile in tiles]
        sources = {i: torch.stack([read.pop(i) for read in each]) for i in self.subgraph.sources}
        leaves = self._leaves(sources, smalls)
        with torch.enable_grad():
            return leaves, self.program.compute_stacked(tiles, sources, smalls)

    def as_leaves(self, smalls: Values) -> Values:
        return {
            i: t.detach().requires_grad_(self.nodes[i].requires_grad) for i, t in smalls.items()
        }

    def _leaves(self, sources: Values, smalls: Values) -> Values:
        inputs = sources | {index: smalls[index] for index in self.weights}
        return {i: t.requires_grad_() for i, t in inputs.items() if self.nodes[i].requires_grad}

    def _read(self, tile: Tile, smalls: Values) -> Values:
        values, transfer = {}, self.shared.space.transfer
        for index in self.subgraph.sources:
            layout, region = self.nodes[index].field, tile.held[index]
            if index in tile.pixels:
                values[index] = self.program.feeds[index].receive(tile.pixels[index])
                continue
            source: Store | BroadcastView
            if index in self.broadcasts:
                source = BroadcastView(smalls[self.broadcasts[index]].detach(), layout, transfer)
            else:
                source = self.shared.stores[index]
            values[index] = layout.join(read_around(layout, region, source.read), region).detach()
        return values

    def inputs_of(self, index: int, box: Region, targets: Values) -> tuple[list[Tensor], Region]:
        """A reduction's tiles, and their region."""
        fields = self.nodes[index].fields
        return [targets[field] for field in fields], self.program.owned(box, fields[0])
