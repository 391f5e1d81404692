"""The results of `evaluate` and of a cross-validation, as text, a page and files for a paper."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gigatrain.infer.scores import Row, Scores, with_intervals
from gigatrain.report.drawing import Drawing, draw
from gigatrain.report.templates import environment
from gigatrain.store.outputs import OutputFolder
from gigatrain.tasks.charts import Chart, ConfusionMatrix, Tabulated
from gigatrain.text import as_csv, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

log = logging.getLogger("gigatrain")

_MOST_IN_LEGEND = 8  # more would cover the lines
_BASELINE = (
    "The baseline is a linear model on each case's mean feature vector, trained on the same cases."
)


@dataclass
class Evaluation:
    model: str
    cohort: str
    scores: Scores
    summary: list[Row]  # each metric with its interval
    notes: list[str]
    over_folds: list[Row] = field(default_factory=list)
    folds: list[Row] = field(default_factory=list)  # the facts and metrics of each
    by_column: list[Row] = field(default_factory=list)
    other: str = ""  # the model of the comparison
    comparison: list[Row] = field(default_factory=list)

    @classmethod
    def of(cls, scores: Scores, model: str, cohort: str, notes: Sequence[str]) -> "Evaluation":
        notes = [*notes, _BASELINE] if scores.baseline else notes
        return cls(model, cohort, scores, with_intervals(scores), [*scores.notes(), *notes])

    @property
    def heading(self) -> str:
        images = sum(len(case.images) for case in self.scores.cases)
        text = f"{images} images of {self.cohort}"
        if images > len(self.scores.cases):
            text += f", in {len(self.scores.cases)} cases"
        if counts := self.scores.task.label_counts(self.scores.cases):
            text += " (" + ", ".join(f"{count} '{name}'" for name, count in counts.items()) + ")"
        if groups := self.scores.groups():
            text += f", scored as {len(groups)} groups"
        return f"{text}; 95% intervals from resampled patients"

    def subgroups(self) -> dict[str, list[Row]]:
        """The rows of `by_column`, by a title."""
        parts: dict[str, list[Row]] = {}
        for row in self.by_column:
            title = f"{row['column']}: {row['group'] or '(empty)'}, {row['cases']} cases"
            parts.setdefault(title, []).append(row)
        return parts

    def as_text(self) -> str:
        width = max(20, *(len(row["metric"]) + 2 for row in self.summary))
        blocks = [(self.heading, self.summary, _interval)]
        blocks += [("Mean ± standard deviation over the folds", self.over_folds, _spread)]
        blocks += [(title, rows, _interval) for title, rows in self.subgroups().items()]
        blocks += [(f"{self.model} minus {self.other}", self.comparison, _difference)]
        lines = []
        for title, rows, show in (block for block in blocks if block[1]):
            lines += [
                title,
                *(f"  {row['metric']:<{width}}{show(row)}{_baseline(row)}" for row in rows),
            ]
        return "\n".join([*lines, *self.notes])


def _number(value: float) -> str:
    return "not defined" if math.isnan(value) else f"{value:.4f}"


def _interval(row: Row) -> str:
    if math.isnan(row["value"]) or math.isnan(row["low"]):
        return _number(row["value"])
    return "{value:.4f}  [{low:.4f}, {high:.4f}]".format(**row)


def _baseline(row: Row) -> str:
    return f"  baseline {_number(row['baseline'])}" if "baseline" in row else ""


def _difference(row: Row) -> str:
    return _interval(row | {"value": row["difference"]})


def _spread(row: Row) -> str:
    return _number(row["mean"]) + ("" if math.isnan(row["std"]) else f" ± {row['std']:.4f}")


@dataclass
class _Standalone:
    """A chart with its title and its key inside the picture."""

    chart: Chart
    title: str

    def draw(self, axes: "Axes") -> None:
        self.chart.draw(axes)
        if not axes.get_ylabel():
            axes.set_ylabel(self.title)
        lines = [
            line for line in axes.get_lines() if not str(line.get_label()).startswith("_child")
        ]
        if 0 < len(lines) <= _MOST_IN_LEGEND:
            axes.legend(lines, [str(line.get_label()) for line in lines], fontsize="small")


def write_files(
    files: OutputFolder, tables: Mapping[str, Sequence[Row]], evaluation: Evaluation
) -> None:
    """Write the tables that have rows, report.html and each chart, in place of earlier ones."""
    made = evaluation.scores.charts()
    charts = [chart for chart in made if not isinstance(chart, ConfusionMatrix)]
    texts = {name: as_csv(rows) for name, rows in tables.items() if rows}
    matrices = [chart for chart in made if isinstance(chart, ConfusionMatrix)]
    texts["report.html"] = _page(evaluation, list(filter(None, map(draw, charts))), matrices)
    for chart in charts:
        if not (drawing := draw(_Standalone(chart, chart.title))):
            continue
        name = "_".join(re.findall(r"\w+", drawing.title.partition(":")[0].lower()))
        while f"{name}.svg" in texts:
            name += "_"
        texts[f"{name}.svg"] = drawing.svg
        if isinstance(chart, Tabulated):
            texts[f"{name}.csv"] = as_csv(chart.rows())
    files.remove_all()
    for name, text in texts.items():
        if files.is_free(name):
            files.write(name, printable(text).encode())
        else:
            log.warning(
                "%s is yours or was edited, so it is kept. Move it away to get a new one.",
                files.path / name,
            )


def _page(evaluation: Evaluation, charts: list[Drawing], matrices: list[ConfusionMatrix]) -> str:
    formats = {
        "number": _number,
        "interval": _interval,
        "spread": _spread,
        "difference": _difference,
    }
    page = environment().get_template("evaluation.html")
    return page.render(found=evaluation, charts=charts, matrices=matrices, **formats)
