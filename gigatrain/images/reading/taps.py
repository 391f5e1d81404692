"""The source pixels and weights (taps) of a resampled pixel, along one axis."""

import math
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np


class Filter(Protocol):
    """What a backend needs to resample an axis. `Taps` implements and documents it."""

    def __hash__(self) -> int: ...

    def need(self, lo: int, hi: int) -> tuple[int, int]: ...

    def within_need(self, lo: int, hi: int) -> tuple[np.ndarray, np.ndarray]: ...


class Taps(NamedTuple):
    """The resampling filter of one axis.

    Pixel i is the source's mean from i * step to (i + 1) * step, widened to at least one pixel.
    """

    step: float
    size: int  # the source's length; its edge pixels repeat beyond that
    nearest: bool  # take only the pixel under the centre

    @property
    def count(self) -> int:  # type: ignore[override]
        """The number of taps per pixel. Some may have zero weight."""
        return 1 if self.nearest else math.ceil(max(self.step, 1)) + (self.step % 1 > 0)

    def _window(self, pixels: Any) -> tuple[Any, float]:
        """The start of each pixel's window in the source, and the windows' width."""
        centres, width = (pixels + 0.5) * self.step, max(self.step, 1)
        return (centres, 1) if self.nearest else (centres - width / 2, width)

    def need(self, lo: int, hi: int) -> tuple[int, int]:
        first = math.floor(self._window(lo)[0])
        last = math.floor(self._window(hi - 1)[0]) + self.count - 1
        return min(max(first, 0), self.size - 1), min(max(last, 0), self.size - 1) + 1

    def of(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Source positions and their weights, each of shape (taps, pixels)."""
        start, width = self._window(pixels)
        positions = np.floor(start) + np.arange(self.count)[:, None]
        overlap = np.minimum(positions + 1, start + width) - np.maximum(positions, start)
        weights = (overlap.clip(0) / width).astype(np.float32)
        # Taps of zero weight point at the first tap, so they bring in no NaN from further away.
        positions = np.where(weights > 0, positions, positions[0])
        return positions.astype(int).clip(0, self.size - 1), weights

    @lru_cache(maxsize=32)  # noqa: B019  (the pieces of a tile share their rows and columns)
    def within_need(self, lo: int, hi: int) -> tuple[np.ndarray, np.ndarray]:
        """The taps of pixels lo to hi, relative to the start of `need`. Cached: do not modify."""
        positions, weights = self.of(np.arange(lo, hi))
        return positions - self.need(lo, hi)[0], weights
