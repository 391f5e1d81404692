"""Runs one sweep over all its tiles, forward or backward."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gigatrain.engine.cone import cuts
from gigatrain.engine.cost import Sweep
from gigatrain.engine.graph import Graph, Mode, Reduction, Source, wide
from gigatrain.engine.stores import Broadcast, Space, Store, unwrap
from gigatrain.engine.tiles import Tile, TileProgram, read_around


@dataclass
class Shared:
    """What the sweeps of one call hand to each other."""

    graph: Graph
    space: Space
    on_tile: Callable[[Sweep, bool], None]
    stores: dict[int, Store] = field(default_factory=dict)
    gradients: dict[int, Store] = field(default_factory=dict)


class SweepRun:
    """Each tile is first worked out, which changes nothing, and then committed."""

    def __init__(self, shared: Shared, sweep: Sweep) -> None:
        self.shared, self.sweep, self.cone = shared, sweep, sweep.cone
        self.nodes, self.device = shared.graph.nodes, shared.graph.device
        self.program = TileProgram(shared.graph, self.cone)
        self.cuts = [
            cuts(*axis).tolist() for axis in zip(self.cone.extent, sweep.grid, strict=True)
        ]
        sources = [self.nodes[index] for index in self.cone.sources]
        self.lifted = {
            n.index: n.smalls[0] for n in sources if isinstance(n.op, Source) and n.smalls
        }
        self.weights = [i for index in self.cone.nodes for i in self.nodes[index].smalls]
        self.small_inputs = [*self.lifted.values(), *self.weights]
        self.reductions = {
            index: op
            for index in self.cone.reductions
            if isinstance(op := self.nodes[index].op, Reduction)
        }
        self.totals: dict[int, Any] = {}

    def forward(self, smalls: dict[int, Tensor]) -> list[Tensor]:
        """Write the store, and return the values of the reductions."""
        store = self.cone.store
        if store is not None:
            node = self.nodes[store]
            self.shared.stores[store] = Store(node.field, node.dtype, self.cuts, self.shared.space)

        def work(tile: Tile) -> Any:
            targets = self.program.compute(tile, self._read(tile, smalls), smalls, training=False)
            partials = {
                i: op.partial(*self._taken(i, tile, targets)) for i, op in self.reductions.items()
            }
            return targets.get(store), partials  # type: ignore[arg-type]

        def commit(tile: Tile, result: Any) -> None:
            values, partials = result
            if store is not None:
                region = tile.owned[store]
                self.shared.stores[store].write(region, node.field.split(values, region))
            for index, op in self.reductions.items():
                region = tile.owned[self.nodes[index].fields[0]]
                self.totals[index] = op.merge(self.totals.get(index), partials[index], region)

        self._each_tile(work, commit, backward=False)
        return [op.finish(self.totals[index]) for index, op in self.reductions.items()]

    def backward(self, smalls: dict[int, Tensor], given: dict[int, Tensor]) -> dict[int, Tensor]:
        """Add to the gradients of stored sources, and return those of the small inputs.

        `given` has the gradients of the reductions; that of the store is in `shared`.
        """
        incoming = self.shared.gradients.pop(self.cone.store, None)  # type: ignore[arg-type]
        if incoming is None and not given:
            return {}
        # In float16, a pixel's share of a large image's gradient would round to zero.
        halves = any(self.nodes[index].dtype == torch.float16 for index in self.cone.nodes)
        boost = 2 ** (self.sweep.tiles.bit_length() - 1) if halves else 1
        given = {index: gradient.to(wide(gradient.dtype)) for index, gradient in given.items()}
        if boost > 1:
            given = {index: gradient * boost for index, gradient in given.items()}
        smalls = {
            i: t.detach().requires_grad_(self.nodes[i].requires_grad) for i, t in smalls.items()
        }
        weights = {index: smalls[index] for index in self.weights if smalls[index].requires_grad}
        sums: dict[int, Tensor] = {}

        def work(tile: Tile) -> dict[int, Tensor | None]:
            sources = self._read(tile, smalls)
            leaves = {
                i: t.requires_grad_() for i, t in sources.items() if self.nodes[i].requires_grad
            }
            with torch.enable_grad():
                targets = self.program.compute(tile, sources, smalls, training=True)
                seeds = [
                    self.reductions[i].seed(
                        *self._taken(i, tile, targets), self.totals[i], gradient
                    )
                    for i, gradient in given.items()
                ]
            if incoming is not None and self.cone.store is not None:
                gradient = incoming.read(tile.owned[self.cone.store])
                target = targets[self.cone.store]
                seeds.append(
                    (target, (gradient.mul_(boost) if boost > 1 else gradient).view(target.shape))
                )
            leaves |= weights
            outputs = [
                (value, seed.to(value.dtype)) for value, seed in seeds if value.requires_grad
            ]
            if not outputs or not leaves:
                return {}
            values, starts = zip(*outputs, strict=True)
            found = torch.autograd.grad(values, list(leaves.values()), starts, allow_unused=True)
            return dict(zip(leaves, found, strict=True))

        def commit(tile: Tile, found: dict[int, Tensor | None]) -> None:
            for index, gradient in found.items():
                if gradient is None:
                    continue
                if boost > 1:
                    gradient = gradient.to(wide(gradient.dtype)) / boost
                if index in weights:
                    self._sum_for(index, smalls, sums).add_(gradient)
                    continue
                layout, region = self.nodes[index].field, tile.held[index]
                into: Store | Broadcast
                if index in self.lifted:
                    total = self._sum_for(self.lifted[index], smalls, sums)
                    into = Broadcast(total, layout, self.device)
                else:
                    into = self._gradient_store(index)
                for piece, place in unwrap(layout, region):
                    into.add(piece, layout.split(gradient, region)[place])

        self._each_tile(work, commit, backward=True)
        return {index: total.to(smalls[index].dtype) for index, total in sums.items()}

    def _each_tile(self, work: Callable, commit: Callable, backward: bool) -> None:
        boxes = itertools.product(*(list(itertools.pairwise(axis)) for axis in self.cuts))
        with Mode(grad=False, autocast=None).applied(self.device, training=False):
            for tile in self.program.tiles(boxes):
                commit(tile, work(tile))
                self.shared.on_tile(self.sweep, backward)

    def _read(self, tile: Tile, smalls: dict[int, Tensor]) -> dict[int, Tensor]:
        values = {}
        for index in self.cone.sources:
            layout, region = self.nodes[index].field, tile.held[index]
            if index in tile.pixels:
                values[index] = self.program.images[index].prepare(tile.pixels[index], self.device)
                continue
            source: Store | Broadcast
            if index in self.lifted:
                source = Broadcast(smalls[self.lifted[index]].detach(), layout, self.device)
            else:
                source = self.shared.stores[index]
            values[index] = layout.join(read_around(layout, region, source.read), region).detach()
        return values

    def _taken(self, index: int, tile: Tile, targets: dict[int, Tensor]) -> tuple[list, Any]:
        """A reduction's tiles, and their region."""
        fields = self.nodes[index].fields
        return [targets[field] for field in fields], tile.owned[fields[0]]

    @staticmethod
    def _sum_for(index: int, smalls: dict[int, Tensor], sums: dict[int, Tensor]) -> Tensor:
        if index not in sums:
            small = smalls[index]
            sums[index] = small.new_zeros(small.shape, dtype=wide(small.dtype))
        return sums[index]

    def _gradient_store(self, index: int) -> Store:
        shared, node = self.shared, self.nodes[index]
        if index not in shared.gradients:
            blocks = shared.stores[index].cuts
            shared.gradients[index] = Store(
                node.field, node.gradient_dtype, blocks, shared.space, zero=True
            )
        return shared.gradients[index]
