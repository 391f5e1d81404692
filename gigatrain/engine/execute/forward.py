"""The forward pass of a sweep, for each tile that it is given."""

from functools import partial
from typing import Any

from gigatrain.engine.backend.devices import retry_on_oom
from gigatrain.engine.capture.ops import Sink
from gigatrain.engine.execute.stores import Store
from gigatrain.engine.execute.sweep import SweepRun, Values
from gigatrain.engine.execute.tiles import Boxes, Tile
from gigatrain.engine.ir.layout import Region

Computed = tuple[Values, dict[int, Any]]  # a tile's targets, and its share of each reduction


class Forward:
    """A worker that writes the sweep's store, and adds up the totals of its reductions."""

    def __init__(self, run: SweepRun, smalls: Values, keep: Region | None) -> None:
        """The tile `keep` keeps its autograd graph, since backward starts with it."""
        self.run, self.smalls, self.keep = run, smalls, keep
        # Without autograd, other kernels run, and the last bits differ.
        self.as_in_backward = run.sweep.backward and any(
            op.needs_same_bits for op in run.reductions.values()
        )
        if (stored := run.subgraph.store) is not None:
            node, shared = run.nodes[stored], run.shared
            shared.stores[stored] = Store(node.field, node.dtype, run.sweep, shared.space)

    def work(self, tile: Tile, boxes: Boxes) -> Computed:
        run, recorded = self.run, None
        if tile.box == self.keep or self.as_in_backward:
            recorded = run.record(tile, run.as_leaves(self.smalls))
            targets = {index: value.detach() for index, value in recorded[1].items()}
        else:
            targets = run.compute(tile, self.smalls)
        ops = run.reductions.items()
        shares = {i: op.partial(*run.inputs_of(i, tile.box, targets)) for i, op in ops}
        if recorded and tile.box == self.keep:
            run.shared.kept[tile.box] = recorded
        return targets, shares

    def commit(self, tile: Tile, boxes: Boxes, computed: Computed) -> None:
        run, (targets, shares) = self.run, computed
        if (stored := run.subgraph.store) is not None:
            store, owned = run.shared.stores[stored], tile.owned[stored]
            retry_on_oom(lambda: store.write(owned, store.layout.split(targets[stored], owned)))
        for index, op in run.reductions.items():
            for box in boxes:
                tiles, region = run.inputs_of(index, box, targets)
                share = shares[index]
                if op.positional and box is not boxes[0]:
                    share = retry_on_oom(partial(op.partial, tiles, region))
                total = run.totals.setdefault(index, None)
                if isinstance(op, Sink):
                    run.shared.space.transfer.deliver(op.write, region, op.pixels(share))
                else:
                    run.totals[index] = retry_on_oom(partial(op.merge, total, share, region))
