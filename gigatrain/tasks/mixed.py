"""Several targets of one network: classes, numbers and survival. Each is a task of its own."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import pydantic
import torch
from torch import Tensor

from gigatrain.config.schema import Config
from gigatrain.data.cases import IGNORE, Case
from gigatrain.data.columns import TaskColumns
from gigatrain.data.dataset import Dataset
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.data.problems import Problems
from gigatrain.errors import Error
from gigatrain.tasks.base import losses
from gigatrain.tasks.base.charts import Chart, ConfusionMatrix
from gigatrain.tasks.base.heatmaps import PooledPredictor
from gigatrain.tasks.base.pooled import Pooled
from gigatrain.tasks.base.prediction import Prediction, table_cells
from gigatrain.tasks.base.task import Records
from gigatrain.tasks.classification import Classification
from gigatrain.tasks.regression import Regression
from gigatrain.tasks.survival import Survival

_KINDS: dict[str, type[Pooled]] = {
    "classification": Classification,
    "regression": Regression,
    "survival": Survival,
}


class Target(pydantic.BaseModel):
    """Stored with a model, so its fields keep their names."""

    name: str
    kind: str
    task: pydantic.SerializeAsAny[Pooled]
    labels: tuple[int, int]  # the span of its own among a case's labels,
    logits: tuple[int, int]  # among the network's outputs,
    scores: tuple[int, int]  # and in a record

    @pydantic.field_validator("task", mode="before")
    @classmethod
    def _of_its_kind(cls, task: Any, info: pydantic.ValidationInfo) -> Any:
        return _KINDS[info.data["kind"]].model_validate(task)

    def known(self, cases: Sequence[Case]) -> dict[int, Case]:
        return _known(cases, self.labels)

    def scored(self, cases: Sequence[Case], records: Records) -> tuple[list[Case], Records]:
        known = self.known(cases)
        return list(known.values()), [records[n][slice(*self.scores)] for n in known]

    def named(self, values: dict[str, Any]) -> dict[str, Any]:
        """With the target's name before each class. Other keys are distinct as they are."""
        prefix = f"{self.name}_" if self.kind == "classification" else ""
        return {prefix + key: value for key, value in values.items()}

    @property
    def predictor(self) -> PooledPredictor:
        return self.task.predictor(self.task)


def _known(cases: Sequence[Case], span: tuple[int, int]) -> dict[int, Case]:
    """By number, the cases that have the labels of `span`, with those alone."""
    own = (replace(case, labels=case.labels[slice(*span)]) for case in cases)
    return {number: case for number, case in enumerate(own) if IGNORE not in case.labels}


def _configs(config: Config) -> Iterator[tuple[str, str, Config]]:
    """Each target's name and kind, with the config that it would have alone."""
    data = config.data
    kinds: dict[str, str] = dict(data.targets)
    if data.time or data.event or data.censored:
        if "survival" in kinds:
            raise Error("data.targets: 'survival' is the name of data.time. Rename that column.")
        kinds["survival"] = "survival"
    if not kinds:
        raise Error("The task mixed needs data.targets, as in {grade: classification}.")
    for name, kind in kinds.items():
        yield (
            name,
            kind,
            config.model_copy(update={"data": data.model_copy(update={"label": name})}),
        )


def _by_first_target(target: TaskColumns, cases: Sequence[Case]) -> list[str]:
    known = _known(cases, (0, len(target.labels)))
    strata = dict(zip(known, target.strata(list(known.values())), strict=True))
    return [strata.get(number, IGNORE) for number in range(len(cases))]


class _Predictor(PooledPredictor["Mixed"]):
    def from_scores(self, scores: np.ndarray) -> Prediction:
        texts, result = [], Prediction("")
        for target in self.task.targets:
            own = target.predictor.from_scores(scores[slice(*target.scores)])
            texts.append(f"{target.name}={own.prediction}")
            result.probabilities.update(target.named(own.probabilities))
            result.values.update(target.named(own.values))
        return replace(result, prediction=";".join(texts))

    def heatmap_output(self, scores: np.ndarray) -> tuple[int, str, tuple[float, float] | None]:
        first = self.task.targets[0]
        return first.predictor.heatmap_output(scores[slice(*first.scores)])

    def contrasts(self) -> dict[str, np.ndarray]:
        return {
            name: np.pad(row, (target.logits[0], self.task.outputs - target.logits[1]))
            for target in self.task.targets
            for name, row in target.named(target.predictor.contrasts()).items()
        }


@dataclass
class _WeightedSum:
    weights: dict[str, float]

    def __call__(self, each: dict[str, Tensor]) -> Tensor:
        return torch.stack([self.weights.get(name, 1) * loss for name, loss in each.items()]).sum()


def _sum(weights: dict[str, losses.Weight] | None = None) -> _WeightedSum:
    return _WeightedSum(weights or {})


class Mixed(Pooled):
    """A case adds nothing to the loss or the metrics of a target whose cell is empty."""

    predictor: ClassVar = _Predictor
    built_in_losses: ClassVar = {"sum": _sum}

    targets: list[Target]

    @classmethod
    def columns(cls, config: Config) -> TaskColumns:
        each = [_KINDS[kind].columns(own) for _, kind, own in _configs(config)]
        return TaskColumns(
            tuple(label for columns in each for label in columns.labels),
            tuple(kind for columns in each for kind in columns.kinds),
            strata=partial(_by_first_target, each[0]),
            optional_labels=True,
            ranked=False,
        )

    @classmethod
    def of(cls, config: Config, dataset: Dataset, preprocessing: Preprocessing) -> Self:
        tasks, stop = [], 0
        for name, kind, own in _configs(config):
            start, stop = stop, stop + len(_KINDS[kind].columns(own).labels)
            labelled = copy.copy(dataset)
            labelled.cases = list(_known(dataset.cases, (start, stop)).values())
            if not labelled.of_split("train"):
                raise Error(f"{config.data.table}: no training row has '{name}'. Leave it out.")
            try:
                tasks.append(_KINDS[kind].of(own, labelled, preprocessing))
            except Error as error:
                raise Error(f"The target '{name}': {error}") from None
        return cls._of_tasks(config, tasks)

    @classmethod
    def example(cls, config: Config, channels: int) -> Self:
        tasks = [_KINDS[kind].example(own, channels) for _, kind, own in _configs(config)]
        return cls._of_tasks(config, tasks)

    @classmethod
    def _of_tasks(cls, config: Config, tasks: Sequence[Pooled]) -> Self:
        targets, stops = [], np.zeros(3, int)
        for (name, kind, own), task in zip(_configs(config), tasks, strict=True):
            scores = len(task.scores(torch.zeros(task.outputs)))
            starts, stops = (
                stops,
                stops + np.array([len(task.columns(own).labels), task.outputs, scores]),
            )
            labels, logits, record = zip(starts.tolist(), stops.tolist(), strict=True)
            targets.append(
                Target(name=name, kind=kind, task=task, labels=labels, logits=logits, scores=record)
            )
        classes = [name for t in targets for name in t.named(dict.fromkeys(t.task.classes))]
        for name in (name for name in classes if classes.count(name) > 1):
            raise Error(f"data.targets: two outputs would be named '{name}'. Rename a column.")
        return cls(classes=classes, targets=targets)

    def for_training(self, config: Config, dataset: Dataset) -> Self:
        task, names = super().for_training(config, dataset), [t.name for t in self.targets]
        weights = task._loss.weights if isinstance(task._loss, _WeightedSum) else {}
        for name in weights.keys() - set(names):
            raise Error(f"train.loss_args.weights: '{name}' is none of {', '.join(names)}.")
        return task

    @property
    def outputs(self) -> int:
        return self.targets[-1].logits[1]

    def check(self, cases: Sequence[Case], problems: Problems) -> None:
        for target in self.targets:
            target.task.check(list(target.known(cases).values()), problems)
        super().check(cases, problems)

    def label_warnings(self, cases: Sequence[Case]) -> Iterator[str]:
        for target in self.targets:
            for warning in target.task.label_warnings(list(target.known(cases).values())):
                yield f"for '{target.name}', {warning}"

    def label_counts(self, cases: Sequence[Case]) -> dict[str, int]:
        each = (t.named(t.task.label_counts(list(t.known(cases).values()))) for t in self.targets)
        return {name: count for counts in each for name, count in counts.items()}

    def scores(self, logits: Tensor) -> Tensor:
        return torch.cat([t.task.scores(logits[slice(*t.logits)]) for t in self.targets])

    def loss(self, output: Any, cases: Sequence[Case]) -> tuple[Tensor, Tensor]:
        logits = self.logits(output, len(cases))
        totals = list(map(self._total_loss, logits, cases))
        return torch.stack(totals), torch.stack([self.scores(row) for row in logits.double()])

    def _total_loss(self, logits: Tensor, case: Case) -> Tensor:
        each = {
            target.name: target.task.loss(logits[None, slice(*target.logits)], [own])[0][0]
            for target in self.targets
            for own in target.known([case]).values()
        }
        if not each:
            return 0 * logits.sum()
        return losses.loss_of_case(self._loss or _sum(), logits, each).sum()

    def metrics(self, cases: Sequence[Case], records: Records) -> dict[str, float]:
        """Each is named `<target>_<metric>`."""
        each = ((t.name, t.task.metrics(*t.scored(cases, records))) for t in self.targets)
        return {f"{name}_{key}": value for name, own in each for key, value in own.items()}

    def selection_score(self, row: dict[str, float]) -> float:
        """The targets' metrics have no common unit, so the loss decides."""
        return np.nan

    def describe(self, case: Case, record: np.ndarray) -> dict[str, Any]:
        cells: dict[str, Any] = {}
        for target in self.targets:
            labels = ["" if cell == IGNORE else cell for cell in case.labels[slice(*target.labels)]]
            names = ("time", "event") if target.kind == "survival" else (f"label_{target.name}",)
            cells |= dict(zip(names, labels, strict=True))
        return cells | table_cells(self.predictor(self).from_scores(record), exact=True)

    def _scorers(self, place: int, cases: Sequence[Case], scorers: Sequence[Self]) -> list[Pooled]:
        """The scorers' tasks for one target, of the cases that have its label."""
        return [scorers[number].targets[place].task for number in self.targets[place].known(cases)]

    def charts_of(
        self,
        cases: Sequence[Case],
        records: Records,
        scorers: Sequence[Self],
        for_paper: bool = False,
    ) -> list[Chart | ConfusionMatrix]:
        found = []
        for place, target in enumerate(self.targets):
            if not (own := self._scorers(place, cases, scorers)):
                continue
            for chart in target.task.charts_of(*target.scored(cases, records), own, for_paper):
                chart.title = f"{target.name}. {chart.title}"
                found.append(chart)
        return found

    def _with_tasks(self, tasks: Iterable[Pooled]) -> Self:
        pairs = zip(self.targets, tasks, strict=True)
        targets = [target.model_copy(update={"task": task}) for target, task in pairs]
        return self.model_copy(update={"targets": targets})

    def with_thresholds(self, cases: Sequence[Case], records: Records) -> Self:
        each = (t.task.with_thresholds(*t.scored(cases, records)) for t in self.targets)
        return self._with_tasks(each)

    def with_thresholds_of(self, tasks: Sequence[Self]) -> Self:
        return self._with_tasks(
            target.task.with_thresholds_of([task.targets[place].task for task in tasks])
            for place, target in enumerate(self.targets)
        )

    def threshold_cells(self) -> dict[str, float]:
        return {
            name.replace("_", f"_{target.name}_", 1): value
            for target in self.targets
            for name, value in target.task.threshold_cells().items()
        }

    def figures(
        self, cases: Sequence[Case], records: Records, scorers: Sequence[Self]
    ) -> dict[str, float]:
        found: dict[str, float] = {}
        for place, target in enumerate(self.targets):
            own = self._scorers(place, cases, scorers)
            figures = target.task.figures(*target.scored(cases, records), own)
            found |= {f"{target.name}_{name}": value for name, value in figures.items()}
        return found

    def figure_notes(self, scorers: Sequence[Self]) -> Iterator[str]:
        for place, target in enumerate(self.targets):
            for note in target.task.figure_notes([s.targets[place].task for s in scorers]):
                yield f"{target.name}: {note}"

    def joined(self, tasks: Sequence[Self]) -> Self:
        each = zip(*([target.task for target in task.targets] for task in tasks), strict=True)
        return self._with_tasks(own[0].joined(own) for own in each)

    def converted(self, other: Self, record: np.ndarray) -> np.ndarray:
        pairs = zip(self.targets, other.targets, strict=True)
        return np.concatenate(
            [a.task.converted(b.task, record[slice(*b.scores)]) for a, b in pairs]
        )


TASK = Mixed
