"""The loop over batches of tiles. One that runs out of memory is tried again in halves."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Protocol

from gigatrain.engine.backend import devices
from gigatrain.engine.execute.sweep import SweepRun
from gigatrain.engine.execute.tiles import Batch
from gigatrain.engine.ir.graph import Mode
from gigatrain.engine.plan.plan import TileBox
from gigatrain.errors import Error


class Worker(Protocol):
    """The interface of `Forward` and `Backward`."""

    def work(self, batch: Batch) -> Any:
        """Compute a batch. Changes nothing, so that it can be tried again in halves."""

    def commit(self, batch: Batch, result: Any, /) -> None:
        """Write what `work` returned to the stores and the totals."""


def _halves(tiles: Sequence[TileBox]) -> Iterator[Sequence[TileBox]]:
    """Yield the halves of a batch, or those of its only tile."""
    if len(tiles) > 1:
        yield from (tiles[: len(tiles) // 2], tiles[len(tiles) // 2 :])
        return
    [(box, twins)] = tiles
    lengths = [hi - lo for lo, hi in box]
    axis = lengths.index(max(lengths))
    lo, hi = box[axis]
    for span in itertools.pairwise((lo, (lo + hi) // 2, hi)):
        yield [TileBox((*box[:axis], span, *box[axis + 1 :]), twins)]


class TileLoop:
    def __init__(self, run: SweepRun, worker: Worker) -> None:
        self.worker, self.program, self.sweep = worker, run.program, run.sweep
        self.space, self.allocator = run.shared.space, run.shared.allocator
        self.size_limit = run.shared.size_limit

    def run(self, batches: list[list[int]], on_tiles: Callable[[int], None]) -> None:
        space, order = self.space, self.sweep.with_twins(batches)
        with (
            Mode(grad=False, autocast=None).applied(space.device, training=False),
            closing(self.program.batches(order)) as prepared,
            self.allocator.capped(lambda: space.free[space.device]),
        ):
            for batch in prepared:
                self.allocator.make_room(self.sweep.tile_bytes)
                self._attempt(batch.tiles, batch)
                on_tiles(len(batch.tiles))
        space.transfer.end_sweep()

    def _attempt(self, tiles: Sequence[TileBox], batch: Batch | None = None) -> None:
        volume = len(tiles) * math.prod(hi - lo for lo, hi in tiles[0].box)
        estimate = self.program.estimate(tiles)
        if estimate <= self.size_limit.bytes or volume == 1:
            self.size_limit.largest_tried = max(self.size_limit.largest_tried, estimate)
            batch = batch or self.program.batch(tiles)
            work = partial(self.worker.work, batch)
            try:
                result = work() if volume > 1 else devices.retry_on_oom(work)
            except Exception as error:
                if not devices.is_out_of_memory(error):
                    raise
                if volume == 1 and devices.found_no_engine(error):
                    raise Error(devices.NO_ENGINE) from error
                if volume == 1:
                    raise Error(
                        "Out of memory even for the smallest tile. Stop what else uses the "
                        "device, or lower the memory budget to what is really free."
                    ) from error
            else:
                self.worker.commit(batch, result)
                return self.space.transfer.end_tile()
            # Only now has the exception let go of the failed tile's tensors.
            self.size_limit.lower(estimate, "A tile")
            self.space.transfer.complete()
            for feed in self.program.feeds.values():
                feed.clear()
        for half in _halves(tiles):
            self._attempt(half)
