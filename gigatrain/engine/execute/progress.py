"""Reports the progress of a call."""

from collections.abc import Callable

from gigatrain.engine.plan.plan import Plan, Sweep

OnTile = Callable[[int, int, float], None]  # takes the tiles done, all tiles, and the share of time


class TileCount:
    """A counter that reports a rank's finished tiles and their share of the call's time."""

    def __init__(self, plan: Plan, rank: int, report: OnTile | None) -> None:
        self._report, self._done, self._spent = report, 0, 0.0
        self._own = {sweep: len(sweep.tiles_of(rank)) for sweep in plan.sweeps}
        self._tiles = sum(count * (1 + sweep.backward) for sweep, count in self._own.items())
        self._seconds = sum(sweep.seconds for sweep in plan.sweeps)

    def __call__(self, sweep: Sweep, backward: bool, tiles: int) -> None:
        share = 0.75 if backward else 0.25 if sweep.backward else 1
        self._done += tiles
        self._spent += tiles * share * sweep.seconds / self._own[sweep]
        if self._report:
            self._report(self._done, self._tiles, min(self._spent / self._seconds, 1))
