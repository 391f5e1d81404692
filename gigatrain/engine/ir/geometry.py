"""Which input interval an output interval needs, along one axis. Integer arithmetic only.

Intervals are half-open and never empty. `lo` and `hi` are integers, or arrays with one per tile.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

Span = tuple[Any, Any]


class Reach:
    """The geometry of an operator along one axis. Subclasses are frozen dataclasses."""

    def need(self, lo: Any, hi: Any) -> Span:
        raise NotImplementedError

    def phase(self, lo: Any, hi: Any) -> tuple[Any, ...]:
        """A key that is equal for same-length intervals that are computed in the same way."""
        return (lo,)

    @property
    def repeats(self) -> bool:
        """Whether intervals in different places can have the same `phase`."""
        return type(self).phase is not Reach.phase

    @property
    def excess(self) -> int:
        """The most output pixels that are computed beyond the wanted ones and cropped off."""
        return 0

    @property
    def wraps(self) -> bool:
        """Whether `need` wraps around the image's edge. Its input must then be stored."""
        return False


def clip(lo: Any, hi: Any, size: int) -> Span:
    """The part of an interval inside [0, size), or else the nearest pixel."""
    lo = np.minimum(np.maximum(lo, 0), size - 1)
    return lo, np.maximum(np.minimum(hi, size), lo + 1)


@dataclass(frozen=True)
class Window(Reach):
    """A sliding window: output i reads `span` inputs, starting at i * stride - before."""

    size: int
    span: int
    stride: int
    before: int

    def covered(self, lo: Any, hi: Any) -> Span:
        """The input interval that the outputs read, padding included."""
        return lo * self.stride - self.before, (hi - 1) * self.stride - self.before + self.span

    def need(self, lo: Any, hi: Any) -> Span:
        return clip(*self.covered(lo, hi), self.size)

    def phase(self, lo: Any, hi: Any) -> tuple[Any, ...]:
        return (self.need(lo, hi)[0] - lo * self.stride,)

    @property
    def excess(self) -> int:
        return 2 * -(-max(self.before, 0) // self.stride)


@dataclass(frozen=True)
class AlignedWindow(Window):
    """A window whose input starts on a multiple of the stride and is at least one span long.

    On such a crop the operator can run with its own padding and rounding rules.
    """

    def need(self, lo: Any, hi: Any) -> Span:
        start, stop = self.covered(lo, hi)
        start = np.maximum(np.minimum(start, self.size - self.span), 0)
        start = start // self.stride * self.stride
        return start, np.minimum(np.maximum(stop, start + self.span), self.size)

    def first_output(self, start: int) -> int:
        return start // self.stride


@dataclass(frozen=True)
class Enlarge(Reach):
    """Upsampling: input i becomes `factor` outputs, which read `halo` inputs to either side."""

    size: int
    factor: int
    halo: int = 0

    def need(self, lo: Any, hi: Any) -> Span:
        if not self.halo:
            return lo // self.factor, (hi - 1) // self.factor + 1
        # The input just left of an output's centre.
        first, last = ((2 * i + 1 - self.factor) // (2 * self.factor) for i in (lo, hi - 1))
        return clip(first - self.halo + 1, last + self.halo + 1, self.size)

    def first_output(self, start: int) -> int:
        return start * self.factor

    def phase(self, lo: Any, hi: Any) -> tuple[Any, ...]:
        return (lo - self.need(lo, hi)[0] * self.factor,)

    @property
    def excess(self) -> int:
        return (2 * self.halo + 2) * self.factor


@dataclass(frozen=True)
class Spread(Reach):
    """A transposed window: input i writes `span` outputs from i * stride - before."""

    size: int
    span: int
    stride: int
    before: int

    def need(self, lo: Any, hi: Any) -> Span:
        lo, hi = lo + self.before, hi + self.before
        first = np.minimum(-((self.span - 1 - lo) // self.stride), lo // self.stride)
        return clip(first, (hi - 1) // self.stride + 1, self.size)

    def phase(self, lo: Any, hi: Any) -> tuple[Any, ...]:
        return (lo - self.need(lo, hi)[0] * self.stride,)

    @property
    def excess(self) -> int:
        return 2 * (max(self.span, self.stride) - 1)


@dataclass(frozen=True)
class Mirror(Reach):
    """A flip: output i is the i-th input from the end."""

    size: int

    def need(self, lo: Any, hi: Any) -> Span:
        return self.size - hi, self.size - lo

    def phase(self, lo: Any, hi: Any) -> tuple[Any, ...]:
        return ()


@dataclass(frozen=True)
class Border(Reach):
    """Padding, in one of `F.pad`'s modes."""

    size: int
    before: int
    after: int
    mode: str

    def overhang(self, lo: Any, hi: Any) -> Span:
        """How much padding an output interval takes at each end of the input."""
        left, right = np.maximum(self.before - lo, 0), np.maximum(hi - self.before - self.size, 0)
        if self.mode == "reflect":
            return left, right
        return np.minimum(left, hi - lo), np.minimum(right, hi - lo)  # padding is uniform

    def need(self, lo: Any, hi: Any) -> Span:
        if self.wraps:
            return lo - self.before, hi - self.before
        start, stop = clip(lo - self.before, hi - self.before, self.size)
        if self.mode != "reflect":
            return start, stop
        left, right = self.overhang(lo, hi)
        return np.minimum(start, self.size - 1 - right), np.maximum(stop, left + 1)

    def phase(self, lo: Any, hi: Any) -> tuple[Any, ...]:
        return self.overhang(lo, hi)

    @property
    def excess(self) -> int:
        widest = 0 if self.wraps else max(self.before, self.after, 0)
        return 2 * widest if self.mode == "reflect" else min(widest, 1)

    @property
    def wraps(self) -> bool:
        return self.mode == "circular"
