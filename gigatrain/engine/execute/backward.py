"""The backward pass of a sweep, for each tile that it is given."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from gigatrain.engine.backend import internals
from gigatrain.engine.backend.devices import retry_on_oom
from gigatrain.engine.execute.stores import BroadcastView, Store
from gigatrain.engine.execute.sweep import SweepRun, Values
from gigatrain.engine.execute.tiles import Boxes, Tile
from gigatrain.engine.ir.graph import wide


class Backward:
    """A worker that recomputes each tile under autograd, and adds up the gradients."""

    def __init__(
        self, run: SweepRun, smalls: Values, reduction_grads: Values, incoming: Store | None
    ) -> None:
        """`reduction_grads` are the reductions' gradients, and `incoming` is the store's."""
        self.run, self.nodes, self.incoming = run, run.nodes, incoming
        # In float16, a pixel's share of a large image's gradient would round to zero.
        halves = any(self.nodes[index].dtype == torch.float16 for index in run.subgraph.nodes)
        self.loss_scale = 2 ** (run.sweep.tiles.bit_length() - 1) if halves else 1
        self.reduction_grads = {
            i: retry_on_oom(partial(self._scaled, g, self.loss_scale))
            for i, g in reduction_grads.items()
        }
        self.smalls = run.as_leaves(smalls)
        self.sums: Values = {}
        self.stores: set[int] = set()  # whose gradients it has added to

    @staticmethod
    def _scaled(gradient: Tensor, factor: float) -> Tensor:
        gradient = gradient.to(wide(gradient.dtype))
        return gradient if factor == 1 else gradient * factor

    def reached(self, tiles: list[Boxes]) -> list[Boxes]:
        """The tiles that a gradient reaches. A maximum or an ignored label may leave some out."""
        if self.run.device.type == "meta":
            return tiles
        reached, on_device = set(), []
        for number, boxes in enumerate(tiles):
            for flag in self._flags(boxes):
                if isinstance(flag, Tensor) and not flag.is_cpu:
                    on_device.append((number, flag))
                elif flag:
                    reached.add(number)
                    break
        if on_device:  # all at once, since each check waits for the device
            numbers, flags = zip(*on_device, strict=True)
            reached.update(itertools.compress(numbers, torch.stack(flags).tolist()))
        return [tiles[number] for number in sorted(reached)]

    def _flags(self, boxes: Boxes) -> Iterator[bool | Tensor]:
        """Yield flags, of which at least one is true if a gradient reaches the tile."""
        run, owned = self.run, self.run.program.owned
        for index, box in itertools.product(self.reduction_grads, boxes):
            region = owned(box, self.nodes[index].fields[0])
            yield run.reductions[index].reaches(region, run.totals[index])
        if self.incoming and run.subgraph.store is not None:
            yield from self.incoming.any(owned(boxes[0], run.subgraph.store))

    def work(self, tile: Tile, boxes: Boxes) -> Values:
        run, stored = self.run, self.run.subgraph.store
        kept = run.shared.kept.pop(tile.box, None)
        run.shared.kept.clear()
        leaves, targets = kept or run.record(tile, self.smalls)
        with torch.enable_grad():
            seeds = [
                seed
                for index in self.reduction_grads
                for seed in self._seeds(index, boxes, targets)
            ]
        if self.incoming is not None and stored is not None:
            gradient = self._scaled(self.incoming.read(tile.owned[stored]), self.loss_scale)
            seeds.append((targets[stored], gradient.view(targets[stored].shape)))
        gradients = gradients_of(seeds, leaves)
        return (
            gradients
            if self.loss_scale == 1
            else {i: self._scaled(g, 1 / self.loss_scale) for i, g in gradients.items()}
        )

    def _seeds(self, index: int, boxes: Boxes, targets: Values) -> list[tuple[Tensor, Tensor]]:
        """The tensors and gradients that start backward for one reduction, summed over twins."""
        op, total, gradient = (
            self.run.reductions[index],
            self.run.totals[index],
            self.reduction_grads[index],
        )
        if len(boxes) == 1 or not op.positional:
            gradient = self._scaled(gradient, len(boxes))
            return [op.seed(*self.run.inputs_of(index, boxes[0], targets), total, gradient)]
        fields = self.nodes[index].fields
        leaves = {f: targets[f].detach().requires_grad_(targets[f].requires_grad) for f in fields}
        sums: Values = {}
        for box in boxes:
            seed = op.seed(*self.run.inputs_of(index, box, leaves), total, gradient)
            for f, part in gradients_of([seed], leaves).items():
                sums[f] = self._scaled(part, 1) + sums.get(f, 0)
        return [(targets[f], part) for f, part in sums.items()]

    def commit(self, tile: Tile, boxes: Boxes, gradients: Values) -> None:
        small = {i: gradient for i, gradient in gradients.items() if self.nodes[i].layout is None}
        if small:
            internals.add_to_each(list(map(self.sum_for, small)), list(small.values()))
        for index, gradient in gradients.items():
            if index in small:
                continue
            layout, region = self.nodes[index].field, tile.held[index]
            into: Store | BroadcastView
            if index in self.run.broadcasts:
                total = self.sum_for(self.run.broadcasts[index])
                into = BroadcastView(total, layout, self.run.shared.space.transfer)
            else:
                into = self.gradient_store(index)
            gradient = retry_on_oom(partial(layout.split, gradient, region))
            for piece, place in layout.unwrap(region):
                into.add(piece, gradient[place])

    def sum_for(self, index: int) -> Tensor:
        if index not in self.sums:
            small = self.smalls[index]
            self.sums[index] = retry_on_oom(
                lambda: small.new_zeros(small.shape, dtype=wide(small.dtype))
            )
        return self.sums[index]

    def gradient_store(self, index: int) -> Store:
        shared, node = self.run.shared, self.nodes[index]
        if index not in shared.gradients:
            maker = shared.stores[index].sweep
            shared.gradients[index] = Store(
                node.field, node.gradient_dtype, maker, shared.space, zero=True
            )
        if index not in self.stores:
            self.stores.add(index)
            shared.gradients[index].borrow(self.run.sweep.borrowed(index, shared.ranks.rank))
        return shared.gradients[index]


def gradients_of(seeds: list[tuple[Tensor, Tensor]], leaves: Values) -> Values:
    starts = [(value, seed.to(value.dtype)) for value, seed in seeds if value.requires_grad]
    leaves = {index: leaf for index, leaf in leaves.items() if leaf.requires_grad}
    if not starts or not leaves:
        return {}
    values, gradients = zip(*starts, strict=True)
    results = torch.autograd.grad(values, list(leaves.values()), gradients, allow_unused=True)
    return {index: g for index, g in zip(leaves, results, strict=True) if g is not None}
