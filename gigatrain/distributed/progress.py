"""Progress over tiles and images, with the time left: a bar in a terminal, lines in a log."""

import logging
import math
import sys
import time
from collections.abc import Callable
from typing import Any, Self

from tqdm import tqdm

log = logging.getLogger("gigatrain")

_LOG_EVERY = 30  # seconds

TimeLeft = Callable[[float, float], float]  # the seconds left, from those spent and the work done


class Progress:
    """A progress bar. Work is counted in any unit that is proportional to time, such as pixels."""

    def __init__(
        self,
        total: float,
        shown: bool = True,
        delay: float = 0,
        left: TimeLeft | None = None,
    ) -> None:
        """Set up the bar. `left` replaces `total` where other work follows or speeds differ."""
        self._left = left or (lambda seconds, done: seconds * max(total / done - 1, 0))
        self._done, self._work, self._label = 0.0, 0.0, ""
        self._start = self._logged = time.monotonic()
        style = "{percentage:3.0f}% |{bar:16}| {desc}"
        self._bar = tqdm(
            total=1,
            bar_format=style,
            leave=False,
            dynamic_ncols=True,
            disable=None if shown else True,
            miniters=0,
            delay=delay,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._bar.close()

    def start(self, label: str, work: float) -> None:
        """Count the previous image as done, and start one that costs `work`."""
        self._done, self._work, self._label = self._done + self._work, work, label
        self._show(0, "")

    def counting(self, label: str, count: int) -> Callable[[int, float], None]:
        """The `on_start` for a `Job.map` over `count` items."""
        return lambda done, work: self.start(f"{label} {min(done + 1, count)}/{count}", work)

    def on_tile(self, done: int, tiles: int, share: float) -> None:
        self._show(share, f", tile {done}/{tiles}")

    def write(self, line: str) -> None:
        """Print a result on standard output without disturbing the bar."""
        with self._bar.external_write_mode(sys.stderr):
            print(line, flush=True)

    def _show(self, share: float, tiles: str) -> None:
        work, now = self._done + share * self._work, time.monotonic()
        spent = max(now - self._start, 1e-9)
        left = self._left(spent, work) if work else math.inf
        done = spent / (spent + left)
        text = f"{tqdm.format_interval(left) if work else '?'} left, {self._label}{tiles}"
        if not self._bar.disable:
            self._bar.set_description_str(text, refresh=False)
            self._bar.update(done - self._bar.n)
        elif now - self._logged > _LOG_EVERY:
            self._logged = now
            log.info("%3.0f%%, %s", 100 * done, text)
