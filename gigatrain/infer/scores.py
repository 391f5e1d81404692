"""Scored cases: their rows, their metrics with intervals, and the difference between two models."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
from tqdm import tqdm

from gigatrain.data.cases import Case
from gigatrain.data.splits import patient_of
from gigatrain.tasks import Task
from gigatrain.tasks.charts import Chart, ConfusionMatrix
from gigatrain.tasks.pooled.locating import Located, LocatedScores
from gigatrain.tasks.records import Record, SumOfGaps
from gigatrain.text import relative

RESAMPLES = 1000

Row = dict[str, Any]
_Picks = Sequence[tuple[int, int]]  # each drawn case's number, and which copy of its patient it is


@dataclass(frozen=True)
class Scores:
    task: Task
    cases: Sequence[Case]
    records: Sequence[Record]
    folds: Sequence[int] = ()  # for each case, if they are out of fold
    baseline: Sequence[Record] = ()  # the linear baseline's records, if every model has one
    # Of a pooled task with masks or boxes: for each case, the records of its annotated images.
    located: Sequence[Sequence[Located]] = ()
    locating: LocatedScores | None = None

    def subset(self, numbers: Sequence[int]) -> Self:
        names = "cases", "records", "folds", "baseline", "located"
        parts = [name for name in names if getattr(self, name)]
        kept: Row = {name: [getattr(self, name)[n] for n in numbers] for name in parts}
        return replace(self, **kept)

    def split_by(self, values: Sequence[Any]) -> dict[Any, Self]:
        """The scores of the cases with each value. `values` has one for each case."""
        return {value: self.subset(numbers) for value, numbers in _places(values).items()}

    @property
    def _annotated(self) -> list[Located]:
        return [record for own in self.located for record in own]

    def metrics(self) -> dict[str, float]:
        metrics = self.task.metrics(self.cases, self.records, full=True)
        return metrics | (self.locating.metrics(self._annotated) if self.locating else {})

    def charts(self) -> list[Chart | ConfusionMatrix]:
        charts = self.task.charts(self.cases, self.records, full=True)
        return charts + (self.locating.charts(self._annotated) if self.locating else [])

    def notes(self) -> list[str]:
        """What a reader must know of the metrics."""
        notes, images = list(self.task.notes()), sum(len(case.images) for case in self.cases)
        return (
            [*notes, self.locating.note(len(self._annotated), images)] if self.locating else notes
        )

    def baseline_metrics(self) -> dict[str, float]:
        """The baseline's metrics. Empty if there is no baseline."""
        return replace(self, records=self.baseline, located=()).metrics() if self.baseline else {}

    def of_draw(self, picks: _Picks) -> dict[str, float]:
        drawn = self.subset([number for number, _ in picks])
        # A patient who is drawn twice makes two groups.
        cases = [
            replace(case, group=(*case.group, str(copy))) if case.group else case
            for case, (_, copy) in zip(drawn.cases, picks, strict=True)
        ]
        return replace(drawn, cases=cases).metrics()

    def patients(self) -> list[list[int]]:
        """The numbers of each patient's cases."""
        return list(_places([patient_of(case) for case in self.cases]).values())

    def groups(self) -> list[list[int]]:
        """The numbers of the cases that are scored as one. Empty without `data.score_by`."""
        groups = _places([case.group for case in self.cases])
        return [numbers for key, numbers in groups.items() if key]

    def case_rows(self, folder: Path, keys: Sequence[str]) -> list[Row]:
        """The rows for a file in `folder`. `keys` are the columns of `data.score_by`."""
        rows = [
            {"image": ";".join(relative(path, folder.absolute()) for path in case.paths)}
            | {"patient": case.patient}
            | self._cells([number])
            for number, case in enumerate(self.cases)
        ]
        key_cells = _key_cells(keys, self.cases, rows)
        return [row | cells for row, cells in zip(rows, key_cells, strict=True)]

    def group_rows(self, keys: Sequence[str]) -> list[Row]:
        rows, firsts = [], []
        for numbers in self.groups():
            cases = [self.cases[number] for number in numbers]
            row: Row = {"patient": ";".join(dict.fromkeys(case.patient for case in cases))}
            row["images"] = sum(len(case.images) for case in cases)
            rows.append(row | self._cells(numbers))
            firsts.append(cases[0])
        key_cells = _key_cells(keys, firsts, rows)
        return [cells | row for row, cells in zip(rows, key_cells, strict=True)]

    def _cells(self, numbers: Sequence[int]) -> Row:
        """The result of a case or a group, with the folds that gave it."""
        part = self.subset(numbers)
        cells = self.task.cells(part.cases, part.records)
        cells |= self.locating.cells(part._annotated) if self.locating else {}
        return cells | ({"fold": ";".join(map(str, sorted(set(part.folds))))} if self.folds else {})


def _places(values: Sequence[Any]) -> dict[Any, list[int]]:
    places = defaultdict(list)
    for number, value in enumerate(values):
        places[value].append(number)
    return places


def _key_cells(keys: Sequence[str], cases: Sequence[Case], rows: Sequence[Row]) -> list[Row]:
    """Each case's key columns. One whose name the rows use for other values gets a prefix."""
    cells: list[Row] = [{} for _ in cases]
    for place, key in enumerate(keys):
        values = [case.group[place] for case in cases]
        free = all(row.get(key, value) == value for row, value in zip(rows, values, strict=True))
        for case_cells, value in zip(cells, values, strict=True):
            case_cells[key if free else f"group_{key}"] = value
    return cells


def with_intervals(scores: Scores) -> list[Row]:
    """Each metric with its 95% interval: metric, value, low and high, and any baseline."""
    values = scores.metrics()
    bounds = _bootstrap(scores.patients(), scores.of_draw, values)
    rows = [{"metric": k, "value": v} | bounds[k] for k, v in values.items()]
    return with_baseline(rows, [scores])


def with_baseline(rows: list[Row], parts: Sequence[Scores]) -> list[Row]:
    """The rows of metrics with the baseline's mean over the `parts`, if they have a baseline."""
    each = over_folds([part.baseline_metrics() for part in parts])
    means = {row["metric"]: row["mean"] for row in each}
    return [row | {"baseline": means[row["metric"]]} for row in rows] if means else rows


def differences(ours: Scores, theirs: Scores) -> list[Row]:
    """The differences between two models. Both are scored on each resample of the same cases."""

    def gaps(picks: _Picks) -> dict[str, float]:
        first, second = ours.of_draw(picks), theirs.of_draw(picks)
        return {name: first[name] - second[name] for name in first if name in second}

    bounds, others = _bootstrap(ours.patients(), gaps, {}), theirs.metrics()
    return [
        {"metric": name, "value": value, "other": others[name], "difference": value - others[name]}
        | bounds[name]
        for name, value in ours.metrics().items()
        if name in others
    ]


def over_folds(each: Sequence[Mapping[str, float]]) -> list[Row]:
    """Each metric's mean and sample standard deviation, over the folds that define it."""
    rows = []
    for name in each[0]:
        known = [metrics[name] for metrics in each if not math.isnan(metrics[name])]
        mean = float(np.mean(known)) if known else math.nan
        std = float(np.std(known, ddof=1)) if len(known) > 1 else math.nan
        rows.append({"metric": name, "mean": mean, "std": std})
    return rows


def _bootstrap(
    patients: list[list[int]],
    metrics: Callable[[_Picks], dict[str, float]],
    values: Mapping[str, float],
) -> dict[str, Row]:
    """Percentile intervals. Patients are resampled, as their images are alike."""
    import sklearn

    generator, draws = np.random.default_rng(0), []
    done: dict[bytes, dict[str, float]] = {}  # a few patients have few distinct resamples
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        for _ in tqdm(range(RESAMPLES), "Resampling", leave=False, disable=None, delay=2):
            drawn = np.sort(generator.integers(len(patients), size=len(patients)))
            key = drawn.tobytes() if len(patients) < RESAMPLES else b""
            if not key or key not in done:
                done[key] = metrics([(n, k) for k, at in enumerate(drawn) for n in patients[at]])
            draws.append(done[key])
    bounds = {}
    for name in draws[0]:
        known = [draw[name] for draw in draws if not math.isnan(draw[name])]
        if not known or len(patients) < 2:  # one patient's resamples are all the same
            bounds[name] = {"low": math.nan, "high": math.nan}
            continue
        low, high = np.percentile(known, (2.5, 97.5)).tolist()
        if isinstance(value := values.get(name), SumOfGaps):
            # Resampling adds noise, which raises such a sum, so its low percentile is too high.
            # The true sum is at least this one, less the sum of the gaps' errors.
            errors = [abs(cast(SumOfGaps, draw).gaps - value.gaps).sum() for draw in known]
            low, high = max(value - float(np.percentile(errors, 97.5)), 0.0), max(high, value)
        bounds[name] = {"low": low, "high": high}
    return bounds
