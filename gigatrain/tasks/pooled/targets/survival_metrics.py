"""Harrell's concordance, and Kaplan-Meier curves with the log-rank test."""

import bisect
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BELOW_AXIS, _ROW, _GAP = 39, 12, 16  # in points: the table's first row, its rows, and its names
_NAMES = 0.23  # the share of the figure's width that is left for the groups' names


def concordance(times: np.ndarray, events: np.ndarray, risks: np.ndarray) -> float:
    """The share of pairs in which the case with the earlier event has the higher risk.

    Equal risks count half. A case that is censored at the time of an event has outlived it, and two
    events at one time have no order. It is NaN if no two cases have a known order.
    """
    later: list[float] = []  # sorted: the risks of all who outlive the present event
    tied: list[float] = []
    concordant, pairs, before = 0, 0, None
    for at in np.lexsort((events, -times)).tolist():
        if (times[at], events[at]) != before:
            for risk in tied:
                bisect.insort(later, risk)
            before, tied = (times[at], events[at]), []
        tied.append(risk := float(risks[at]))
        if events[at]:
            concordant += bisect.bisect_left(later, risk) + bisect.bisect_right(later, risk)
            pairs += len(later)
    return concordant / (2 * pairs) if pairs else np.nan


def _censored(group: np.ndarray) -> Any:
    from scipy.stats import CensoredData

    return CensoredData.right_censored(group[:, 0], group[:, 1] == 0)


def survival_curve(group: np.ndarray) -> tuple[np.ndarray, ...]:
    """The times of a Kaplan-Meier curve, its values, and the bounds of its 95% log-log interval."""
    from scipy.stats import ecdf

    curve = ecdf(_censored(group)).sf
    with warnings.catch_warnings(action="ignore"):  # the interval is undefined at 1 and at 0
        interval = curve.confidence_interval(method="log-log")
    values = curve.probabilities
    bounds = (
        np.where(values % 1, end.probabilities, values) for end in (interval.low, interval.high)
    )
    return curve.quantiles, values, *bounds


@dataclass
class KaplanMeier:
    title: str
    groups: dict[str, np.ndarray]  # each has a row of time and event for each case

    def draw(self, axes: "Axes") -> None:
        colours = {}
        for name, group in self.groups.items():
            (times, events), (steps, curve, low, high) = group.T, survival_curve(group)
            label = f"{name}: {len(times)} cases, {events.sum():g} events"
            (line,) = axes.step(np.r_[0, steps], np.r_[1, curve], where="post", label=label)
            colour, censored = line.get_color(), times[events == 0]
            axes.fill_between(steps, low, high, step="post", color=colour, alpha=0.15, linewidth=0)
            axes.plot(censored, curve[steps.searchsorted(censored)], "|", color=colour)
            colours[name] = colour
        axes.set(xlabel="time; ticks are censored cases", xlim=(0, None), ylim=(0, 1.02))
        axes.set_ylabel(f"share without an event\n{self.title.rpartition(': ')[2]}")
        self._draw_at_risk(axes, colours)

    def _draw_at_risk(self, axes: "Axes", colours: dict[str, Any]) -> None:
        """Draw the number at risk in each group below each tick."""
        from matplotlib.figure import Figure

        figure, box = axes.get_figure(), axes.get_position()
        assert isinstance(figure, Figure)
        height, added = figure.get_figheight(), (len(self.groups) + 1) * _ROW / 72
        figure.set_figheight(total := height + added)
        bottom = (box.y0 * height + added) / total
        axes.set_position((_NAMES, bottom, box.x1 - _NAMES, box.height * height / total))
        axes.locator_params("x", nbins=5)
        ticks = [tick for tick in axes.get_xticks() if 0 <= tick <= axes.get_xlim()[1]]

        def write(text: str, time: float, row: int, right: float = 0, **style: Any) -> None:
            offset = right, -_BELOW_AXIS - row * _ROW
            place = ("data", "axes fraction")
            axes.annotate(text, (time, 0), offset, place, "offset points", **style)

        write("at risk", 0, 0, -_GAP, ha="right", weight="bold")
        for row, (name, group) in enumerate(self.groups.items(), start=1):
            write(name, 0, row, -_GAP, ha="right", color=colours[name])
            for tick in ticks:
                count = (group[:, 0] >= tick).sum()
                write(str(count), tick, row, ha="center", color=colours[name])


def kaplan_meier(truth: np.ndarray, risks: np.ndarray) -> KaplanMeier | None:
    """The curves of the cases above and below the median risk. `truth` has times and events."""
    from scipy.stats import logrank

    is_high = risks > np.median(risks)
    if not is_high.any() or not truth[:, 1].any():
        return None
    low, high = truth[~is_high], truth[is_high]
    with warnings.catch_warnings(action="ignore"):  # one group may never be at risk at an event
        p = np.nan_to_num(logrank(_censored(low), _censored(high)).pvalue, nan=1)
    groups = {"low risk": low, "high risk": high}
    return KaplanMeier(f"Kaplan-Meier by median risk: log-rank p = {p:.2g}", groups)
