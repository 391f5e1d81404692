"""The forward pass of a sweep, for each batch of tiles that it is given."""

from functools import partial
from typing import Any

from torch import Tensor

from gigatrain.engine.backend import trees
from gigatrain.engine.backend.devices import retry_on_oom
from gigatrain.engine.capture.ops import Sink
from gigatrain.engine.execute.stores import Store
from gigatrain.engine.execute.sweep import SweepRun, Values
from gigatrain.engine.execute.tiles import Batch
from gigatrain.engine.ir.graph import Reduction
from gigatrain.engine.ir.layout import Region

# A batch's targets, and for each reduction its shares, with their regions.
Computed = tuple[Values, dict[int, list[tuple[Any, Region]]]]


class Forward:
    """A worker that writes the sweep's store, and adds up the totals of its reductions."""

    def __init__(self, run: SweepRun, smalls: Values, keep: tuple[Region, ...]) -> None:
        """The batch of the boxes `keep` keeps its autograd graph, since backward starts with it."""
        self.run, self.smalls, self.keep = run, smalls, keep
        # Without autograd, other kernels run, and the last bits differ.
        self.as_in_backward = run.sweep.backward and any(
            op.needs_same_bits for op in run.reductions.values()
        )
        if (stored := run.subgraph.store) is not None:
            node, shared = run.nodes[stored], run.shared
            shared.stores[stored] = Store(node.field, node.dtype, run.sweep, shared.space)

    def work(self, batch: Batch) -> Computed:
        run, recorded, keeps = self.run, None, batch.boxes == self.keep
        if keeps or self.as_in_backward:
            recorded = run.record(batch, run.as_leaves(self.smalls))
            targets = {index: value.detach() for index, value in recorded[1].items()}
        else:
            targets = run.compute(batch, self.smalls)
        shares = {
            index: [
                (op.partial(tiles, at), at) for tiles, at in run.inputs_of(index, batch, targets)
            ]
            for index, op in run.reductions.items()
        }
        if recorded and keeps:
            run.shared.kept[self.keep] = recorded
        return targets, shares

    def commit(self, batch: Batch, computed: Computed) -> None:
        run, (targets, shares) = self.run, computed
        if (stored := run.subgraph.store) is not None:
            run.shared.stores[stored].write(batch.owned(stored), targets[stored])
        for index, op in run.reductions.items():
            for share, region in shares[index]:
                self._merge(index, share, region)
            if op.positional:
                tiles = [targets[field] for field in run.nodes[index].fields]
                for region in run.twin_regions(index, batch):
                    self._merge(index, retry_on_oom(partial(op.partial, tiles, region)), region)
            elif twins := len(batch.tiles[0].twins):
                others = retry_on_oom(partial(_repeated, op, *shares[index][0], twins))
                run.totals[index] = retry_on_oom(partial(op.absorb, run.totals[index], others))

    def _merge(self, index: int, share: Any, region: Region) -> None:
        run, op = self.run, self.run.reductions[index]
        total = run.totals.setdefault(index, None)
        if isinstance(op, Sink):
            run.shared.space.transfer.deliver(op.write, region, op.pixels(share))
        else:
            run.totals[index] = retry_on_oom(partial(op.merge, total, share, region))


def _repeated(op: Reduction, share: Any, region: Region, count: int) -> Any:
    """The total of `count` tiles that have the same share, by doubling."""
    total = op.merge(None, share, region)
    for bit in f"{count:b}"[1:]:
        total = op.absorb(total, trees.replace(total, Tensor, Tensor.clone))
        if bit == "1":
            total = op.merge(total, share, region)
    return total
