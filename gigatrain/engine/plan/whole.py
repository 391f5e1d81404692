"""Whether a call fits whole, judged where possible from the same call on other image sizes."""

import math
from dataclasses import dataclass, replace

from gigatrain.engine.backend.devices import SPEEDS
from gigatrain.engine.capture.untiled import Untiled

Extent = tuple[int, ...]

_ROUNDING = 32  # pixels by which strides and padding may lengthen an axis
_MARGIN = 1.25  # for whatever does not grow evenly with the pixels
_MOST_SIZES = 512
# To capture a call and adapt a plan to it, as a tiled call must. An untiled one mostly need not.
PLANNING_SECONDS = 0.2


@dataclass(frozen=True)
class Whole:
    """The verdict that plain PyTorch can run a call."""

    need: Untiled
    refusal: str | None = None  # why it could not be tiled
    channels_last: bool = False  # whether its images are made with channels last
    nodes: int = 0  # the size of its graph, which tells the module's branches apart
    measured: bool = True  # False if `need` comes from a larger image
    scale: float = 1  # the call's pixels over those of that image

    def seconds(self, kind: str) -> float:
        """The time on that kind of device, to compare with a plan's."""
        speeds = SPEEDS[kind]
        return self.scale * (self.need.flops / speeds.flops + self.need.traffic / speeds.bytes)


class Sizes:
    """The needs that were measured for calls which differ only in the size of their images."""

    def __init__(self) -> None:
        self.measured: dict[Extent, Whole] = {}
        self.has_trials = False
        # Where capture found that no rule of our own applies. None stands for every size.
        self.without_own_rules: set[Extent | None] = set()
        # Ranks gain nothing from sharing a call that takes at most this long untiled.
        self.unshared_seconds = PLANNING_SECONDS

    def add(self, extent: Extent, verdict: Whole) -> None:
        if len(self.measured) >= _MOST_SIZES:
            del self.measured[next(iter(self.measured))]
        self.measured[extent] = verdict

    def _comparable(self) -> list[tuple[Extent, Whole]]:
        complete = ((e, v) for e, v in self.measured.items() if v.need.complete and not v.refusal)
        return sorted(complete, key=lambda pair: math.prod(pair[0]))

    def at_most(self, extent: Extent) -> Whole | None:
        """An upper bound on the need, from a measured image that is no smaller along any axis.

        That holds only if a smaller one is known too, for which the module ran as many operators
        and did no more work for each pixel. Else it may branch on the size, or resize its input.
        """
        smaller: dict[tuple, float] = {}  # FLOPs a pixel, for the largest of each branch
        bounds = []
        for other, verdict in self._comparable():
            branch, need = (verdict.need.operators, verdict.channels_last), verdict.need
            if math.prod(other) <= math.prod(extent):
                smaller[branch] = need.flops / _padded(other)
                continue
            even = smaller.get(branch, math.inf) <= _MARGIN * need.flops / math.prod(other)
            if even and all(map(int.__le__, extent, other)):
                # What it holds is scaled, or no second call would fit before backward.
                share = min(_MARGIN * _padded(extent) / math.prod(other), 1)
                need = replace(need, held=int(share * need.held))
                scale = math.prod(extent) / math.prod(other)
                bounds.append(replace(verdict, need=need, measured=False, scale=scale))
        return min(bounds, key=lambda verdict: verdict.need.peak, default=None)

    def at_least(self, extent: Extent, nodes: int) -> float:
        """A lower bound on the bytes with the weights, if they grow no faster than the pixels."""
        needs = (
            v.need.weights + v.need.peak * min(math.prod(extent) / _padded(e), 1) / _MARGIN
            for e, v in self._comparable()
            if v.nodes == nodes
        )
        return max(needs, default=0)


def _trial_sides(extent: Extent) -> tuple[int, int]:
    """The step between trial sides, as some networks need, and the least side."""
    return (128, 48) if len(extent) < 3 else (32, 8)


def shrunk(extent: Extent) -> Extent:
    """A small trial size."""
    step, least = _trial_sides(extent)
    return tuple(min(n, (n - least) % step + least) for n in extent)


def scaled(extent: Extent, times: float) -> Extent:
    """A trial size with at most `times` the pixels."""
    factor, step = times ** (1 / len(extent)), _trial_sides(extent)[0]
    return tuple(n + math.floor(n * (factor - 1) / step) * step for n in extent)


def _padded(extent: Extent) -> int:
    return math.prod(n + _ROUNDING for n in extent)
