"""What a task can put in the report. A new kind of chart is a class with `title` and `draw`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Chart(Protocol):
    title: str

    def draw(self, axes: "Axes") -> None:
        """Draw the chart. Lines with a label go in the legend. Empty axes are left out."""


@runtime_checkable
class Tabulated(Protocol):
    """A chart whose points an evaluation also writes as a table."""

    def rows(self) -> Iterator[dict[str, Any]]: ...


@dataclass
class LineChart:
    title: str
    x_label: str
    lines: Mapping[str, tuple[Sequence[float], Sequence[float]]]  # x and y, by name
    y_limits: tuple[float, float] | None = None
    whole_x: bool = False  # whether x counts something, so that ticks are whole numbers

    def draw(self, axes: "Axes") -> None:
        for name, line in self.lines.items():
            points = np.array(line, float)
            x, y = points[:, np.isfinite(points[1])]
            if len(x):
                # The marker shows a line of one point, too.
                axes.plot(x, y, label=name, marker="o", markevery=[-1], clip_on=False, zorder=3)
        axes.set_xlabel(self.x_label)
        if self.y_limits:
            axes.set_ylim(self.y_limits)
        if self.whole_x:
            axes.locator_params("x", integer=True, min_n_ticks=1)


@dataclass
class AgreementChart:
    """A scatter plot whose points should lie on the diagonal."""

    title: str
    x_label: str
    points: Mapping[str, tuple[np.ndarray, np.ndarray]]  # x and y, by name
    limits: tuple[float, float] | None = None  # of both axes
    line_style: str = ""  # by default, the points are not joined

    def draw(self, axes: "Axes") -> None:
        for name, (x, y) in self.points.items():
            axes.plot(x, y, f"o{self.line_style}", label=name, alpha=0.7, clip_on=False, zorder=3)
        if self.points:
            ends = [*axes.get_xlim(), *axes.get_ylim()]
            limits = self.limits or (min(ends), max(ends))
            axes.plot(limits, limits, ":", color="grey")
            axes.set(xlim=limits, ylim=limits, xlabel=self.x_label)


@dataclass
class ConfusionMatrix:
    """A confusion matrix, which is shown as a table."""

    names: Sequence[str]
    counts: np.ndarray  # a row for each label, a column for each prediction
    title: str = "Confusion matrix"
