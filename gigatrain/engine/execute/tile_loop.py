"""The loop over tiles. A tile that runs out of memory is tried again in halves."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any, Protocol

from gigatrain.engine.backend import devices
from gigatrain.engine.execute.sweep import SweepRun
from gigatrain.engine.execute.tiles import Boxes, Tile
from gigatrain.engine.ir.graph import Mode
from gigatrain.errors import Error


class Worker(Protocol):
    """The interface of `Forward` and `Backward`."""

    def work(self, tile: Tile, boxes: Boxes) -> Any:
        """Compute a tile. Changes nothing, so that it can be tried again in halves."""

    def commit(self, tile: Tile, boxes: Boxes, result: Any, /) -> None:
        """Write what `work` returned to the stores and the totals."""


def _halves(boxes: Boxes) -> Iterator[Boxes]:
    lengths = [hi - lo for lo, hi in boxes[0]]
    axis, half = lengths.index(max(lengths)), max(lengths) // 2
    for start, stop in ((0, half), (half, max(lengths))):
        yield [
            (*box[:axis], (box[axis][0] + start, box[axis][0] + stop), *box[axis + 1 :])
            for box in boxes
        ]


class TileLoop:
    def __init__(self, run: SweepRun, worker: Worker) -> None:
        self.worker, self.program, self.sweep = worker, run.program, run.sweep
        self.space, self.allocator = run.shared.space, run.shared.allocator
        self.size_limit = run.shared.size_limit

    def run(self, order: list[Boxes], on_tile: Callable[[], None]) -> None:
        space = self.space
        with (
            Mode(grad=False, autocast=None).applied(space.device, training=False),
            closing(self.program.tiles(boxes[0] for boxes in order)) as tiles,
            self.allocator.capped(lambda: space.free[space.device]),
        ):
            for tile, boxes in zip(tiles, order, strict=True):
                self.allocator.make_room(self.sweep.tile_bytes)
                self._attempt(boxes, tile)
                on_tile()
        space.transfer.end_sweep()

    def _attempt(self, boxes: Boxes, tile: Tile | None = None) -> None:
        volume = math.prod(hi - lo for lo, hi in boxes[0])
        estimate = self.sweep.tile_bytes * volume / math.prod(self.sweep.lengths)
        if estimate <= self.size_limit.bytes or volume == 1:
            self.size_limit.largest_tried = max(self.size_limit.largest_tried, estimate)
            tile = tile or self.program.tile(boxes[0])
            work = partial(self.worker.work, tile, boxes)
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
                self.worker.commit(tile, boxes, result)
                return self.space.transfer.end_tile()
            # Only now has the exception let go of the failed tile's tensors.
            self.size_limit.lower(estimate, "A tile")
            self.space.transfer.complete()
            for feed in self.program.feeds.values():
                feed.clear()
        for half in _halves(boxes):
            self._attempt(half)
