"""The backward pass of a sweep, for each batch of tiles that it is given."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from gigatrain.engine.backend import internals
from gigatrain.engine.backend.devices import retry_on_oom
from gigatrain.engine.execute.stores import BroadcastView, Store
from gigatrain.engine.execute.sweep import SweepRun, Values
from gigatrain.engine.execute.tiles import Batch
from gigatrain.engine.ir.graph import wide
from gigatrain.engine.plan.plan import TileBox


class Backward:
    """A worker that recomputes each batch under autograd, and adds up the gradients."""

    def __init__(
        self, run: SweepRun, smalls: Values, reduction_grads: Values, incoming: Store | None
    ) -> None:
        """`reduction_grads` are the reductions' gradients, and `incoming` is the store's."""
        self.run, self.nodes, self.incoming = run, run.nodes, incoming
        # In float16, a pixel's share of a large image's gradient would round to zero.
        # The scale makes a batch's gradient about as large as the whole image's.
        halves = any(self.nodes[index].dtype == torch.float16 for index in run.subgraph.nodes)
        batches = max(run.sweep.tiles // run.sweep.batch, 1)
        self.loss_scale = 2 ** (batches.bit_length() - 1) if halves else 1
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

    def reached(self, tiles: list[int]) -> list[int]:
        """The tiles that a gradient reaches. A maximum or an ignored label may leave some out."""
        run = self.run
        if run.device.type == "meta" or not tiles:
            return tiles
        if any(not run.reductions[index].positional for index in self.reduction_grads):
            return tiles
        reached, on_device = self.incoming.nonzero() if self.incoming else set(), []
        others = [[number] for number in tiles if self.reduction_grads and number not in reached]
        for [number], [tile] in zip(others, run.sweep.with_twins(others), strict=True):
            for flag in self._flags(tile):
                if isinstance(flag, Tensor) and not flag.is_cpu:
                    on_device.append((number, flag))
                elif flag:
                    reached.add(number)
                    break
        if on_device:  # all at once, since each check waits for the device
            numbers, flags = zip(*on_device, strict=True)
            reached.update(itertools.compress(numbers, torch.stack(flags).tolist()))
        return [number for number in tiles if number in reached]

    def _flags(self, tile: TileBox) -> Iterator[bool | Tensor]:
        """Yield flags, of which at least one is true if a reduction's gradient reaches the tile."""
        run = self.run
        for index in self.reduction_grads:
            for box in tile.boxes():
                region = run.program.owned(box, self.nodes[index].fields[0])
                yield run.reductions[index].reaches(region, run.totals[index])

    def work(self, batch: Batch) -> Values:
        run, stored = self.run, self.run.subgraph.store
        kept = run.shared.kept.pop(batch.boxes, None)
        run.shared.kept.clear()
        leaves, targets = kept or run.record(batch, self.smalls)
        with torch.enable_grad():
            seeds = [
                seed
                for index in self.reduction_grads
                for seed in self._seeds(index, batch, targets)
            ]
        if self.incoming is not None and stored is not None:
            if self.loss_scale == 1 and not seeds:
                gradient = self.incoming.read(batch.owned(stored), targets[stored].dtype)
            else:
                gradient = self._scaled(self.incoming.read(batch.owned(stored)), self.loss_scale)
            seeds.append((targets[stored], gradient))
        gradients = gradients_of(seeds, leaves)
        return (
            gradients
            if self.loss_scale == 1
            else {i: self._scaled(g, 1 / self.loss_scale) for i, g in gradients.items()}
        )

    def _seeds(self, index: int, batch: Batch, targets: Values) -> list[tuple[Tensor, Tensor]]:
        """The tensors and gradients that start backward for one reduction, summed over twins."""
        run, twins = self.run, len(batch.tiles[0].twins)
        op, total, gradient = run.reductions[index], run.totals[index], self.reduction_grads[index]
        if not (twins and op.positional):
            gradient = self._scaled(gradient, 1 + twins)
            return [
                op.seed(*part, total, gradient) for part in run.inputs_of(index, batch, targets)
            ]
        fields = self.nodes[index].fields
        leaves = {f: targets[f].detach().requires_grad_(targets[f].requires_grad) for f in fields}
        sums: Values = {}
        for region in batch.owned(fields[0]) + run.twin_regions(index, batch):
            seed = op.seed([leaves[f] for f in fields], region, total, gradient)
            for f, part in gradients_of([seed], leaves).items():
                sums[f] = self._scaled(part, 1) + sums.get(f, 0)
        return [(targets[f], part) for f, part in sums.items()]

    def commit(self, batch: Batch, gradients: Values) -> None:
        small = {i: gradient for i, gradient in gradients.items() if self.nodes[i].layout is None}
        if small:
            internals.add_to_each(list(map(self.sum_for, small)), list(small.values()))
        for index, gradient in gradients.items():
            if index in small:
                continue
            into: Store | BroadcastView
            if index in self.run.broadcasts:
                total = self.sum_for(self.run.broadcasts[index])
                into = BroadcastView(total, self.nodes[index].field, self.run.shared.space.transfer)
            else:
                into = self.gradient_store(index)
            into.add(batch.held(index), gradient)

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


def _summed(seeds: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
    """One seed for each tensor, rounded to its dtype only after the sum.

    Autograd would round first. In half precision, a seed that is small beside another is then
    lost, and that of a map's mean is small at every pixel.
    """
    sums: dict[int, tuple[Tensor, Tensor]] = {}
    for value, seed in seeds:
        if id(value) in sums:
            seed = torch.add(sums[id(value)][1], seed, out=torch.empty_like(value))
        sums[id(value)] = value, seed
    return [(value, seed.to(value.dtype)) for value, seed in sums.values()]


def gradients_of(seeds: list[tuple[Tensor, Tensor]], leaves: Values) -> Values:
    starts = _summed([(value, seed) for value, seed in seeds if value.requires_grad])
    leaves = {index: leaf for index, leaf in leaves.items() if leaf.requires_grad}
    if not starts or not leaves:
        return {}
    values, gradients = zip(*starts, strict=True)
    results = torch.autograd.grad(values, list(leaves.values()), gradients, allow_unused=True)
    return {index: g for index, g in zip(leaves, results, strict=True) if g is not None}
