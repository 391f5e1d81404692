"""How long a run is, and its learning rate over time. Positions are counted in epochs."""

import math

from gigatrain.config.schema import Train
from gigatrain.store.checkpoint import Position, Shortening


class Schedule:
    """The settings' schedule, of which `train.hours` may compress the part that is still to come.

    Take 30 epochs, shortened to 12 after the third. The other 27 then pass in 9, three times as
    fast, so the rate goes on from where it was and still falls to zero. The decision is part of
    the `position`, and so of the checkpoint.
    """

    def __init__(self, settings: Train, position: Position) -> None:
        self._settings, self._position = settings, position
        if position.shortening and position.shortening.epochs != settings.epochs:
            position.shortening = None  # the user has chosen another length since
        self.longest = self.end  # a resumed run never grows again

    @property
    def end(self) -> float:
        """The run's length. The last epoch of a shortened run may be a part of one."""
        shortening = self._position.shortening
        return shortening.end if shortening else self._settings.epochs

    @property
    def epochs(self) -> int:
        return math.ceil(self.end)

    def ends_after(self, epoch: int, done: int, count: int) -> bool:
        """Whether the run is at its end, once `done` of that epoch's `count` draws are done."""
        return done > (self.end - epoch + 1) * count - 1e-3

    def end_at(self, now: float, end: float) -> None:
        """Let the run end there, or at its full length if that comes first. `end` > `now`."""
        if (end := min(end, self.longest)) != self.end:
            self._position.shortening = Shortening(
                self._settings.epochs, now, self._scheduled(now), end
            )

    def _scheduled(self, position: float) -> float:
        """The position in the full schedule that stands for this one."""
        if not self._position.shortening:
            return position
        epochs, since, scheduled, end = self._position.shortening
        return scheduled + (position - since) * (epochs - scheduled) / (end - since)

    def factor(self, start: float, end: float) -> float:
        """The share of the highest learning rate, for a step from `start` to `end`."""
        settings, start, end = self._settings, self._scheduled(start), self._scheduled(end)
        if end < settings.warmup:
            return end / settings.warmup
        if settings.schedule == "cosine" and start > settings.warmup:
            share = (start - settings.warmup) / (settings.epochs - settings.warmup)
            return (1 + math.cos(math.pi * share)) / 2
        return 1
