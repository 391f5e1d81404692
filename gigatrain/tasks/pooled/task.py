"""A task that pools each case. It has one target, or as `mixed`, several."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from gigatrain.config.schema import Data, Train, Translation
from gigatrain.config.spec import RunSpec
from gigatrain.data.cases import IGNORE, Case
from gigatrain.data.columns import TaskColumns
from gigatrain.data.covariates import Covariate, check_covariates, fit_covariates
from gigatrain.data.dataset import Dataset
from gigatrain.data.inputs import Input, PreparedImage
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.data.problems import Problems
from gigatrain.data.samples import Sample
from gigatrain.errors import Error
from gigatrain.tasks.charts import Chart, ConfusionMatrix
from gigatrain.tasks.losses import Weight, chosen_loss, loss_of_case
from gigatrain.tasks.network import Network, Outputs
from gigatrain.tasks.pooled.evidence import (
    evidence_task,
    warn_of_evidence,
    with_evidence,
    with_evidence_columns,
)
from gigatrain.tasks.pooled.objective import PooledObjective
from gigatrain.tasks.pooled.predictor import PooledPredictor
from gigatrain.tasks.pooled.records import PooledRecord
from gigatrain.tasks.pooled.targets import KINDS, Target
from gigatrain.tasks.pooled.targets.target import Scored, Shown
from gigatrain.tasks.prediction import Inference, Prediction, Result, table_cells
from gigatrain.tasks.segmentation.task import Segmentation
from gigatrain.tasks.task import Task

log = logging.getLogger("gigatrain")

Records = Sequence[PooledRecord]


class _Part(NamedTuple):
    """A target, with its spans among a case's labels, the network's logits and the scores."""

    name: str  # empty for the target of a task that is not mixed
    target: Target
    labels: slice
    logits: slice
    scores: slice

    def known(self, cases: Sequence[Case]) -> dict[int, Case]:
        return _known(cases, self.labels) if self.name else dict(enumerate(cases))

    def cases(self, cases: Sequence[Case]) -> list[Case]:
        return list(self.known(cases).values())

    def scored(self, cases: Sequence[Case], records: Records) -> Scored:
        known = self.known(cases)
        return self.target.scored(list(known.values()), [records[n][self.scores] for n in known])

    def prefixed(self, values: dict[str, Any]) -> dict[str, Any]:
        return {f"{self.name}_{key}" if self.name else key: v for key, v in values.items()}

    def by_output(self, values: dict[str, Any]) -> dict[str, Any]:
        """Values by class, under names that no other target of the task has."""
        return values if self.target.names_columns else self.prefixed(values)


def _known(cases: Sequence[Case], labels: slice) -> dict[int, Case]:
    """By number, the cases that have these labels, with those alone."""
    narrowed = (replace(case, labels=case.labels[labels]) for case in cases)
    return {number: case for number, case in enumerate(narrowed) if IGNORE not in case.labels}


def _declared(task: str, data: Data) -> dict[str, tuple[type[Target], Data]]:
    """By name, the kind of each target and the settings that it would have alone."""
    if task != "mixed":
        return {"": (KINDS[task], data)}
    kinds: dict[str, str] = dict(data.targets)
    if data.time or data.event or data.censored:
        if "survival" in kinds:
            raise Error("data.targets: 'survival' is the name of data.time. Rename that column.")
        kinds["survival"] = "survival"
    if not kinds:
        raise Error("The task mixed needs data.targets, as in {grade: classification}.")
    return {name: (KINDS[k], data.model_copy(update={"label": name})) for name, k in kinds.items()}


def _by_first_target(columns: TaskColumns, cases: Sequence[Case]) -> list[str]:
    known = _known(cases, slice(len(columns.labels)))
    strata = dict(zip(known, columns.strata(list(known.values())), strict=True))
    return [strata.get(number, IGNORE) for number in range(len(cases))]


@dataclass
class _WeightedSum:
    weights: dict[str, float]

    def __call__(self, each: dict[str, Tensor]) -> Tensor:
        return torch.stack([self.weights.get(name, 1) * loss for name, loss in each.items()]).sum()


def _sum(weights: dict[str, Weight] | None = None) -> _WeightedSum:
    return _WeightedSum(weights or {})


class Pooled(Task[PooledRecord]):
    """A task with pooled targets. A case adds nothing to a target whose cell is empty."""

    record_type: ClassVar = PooledRecord

    targets: dict[str, Target]  # by name; the only target of a task that is not mixed has none
    bags: bool = False
    covariates: list[Covariate] = []
    evidence: Segmentation | None = None  # the task of the dense head, if the network has one

    @property
    def _parts(self) -> Iterator[_Part]:
        starts = 0, 0, 0
        for name, target in self.targets.items():
            counts = target.label_count, target.logit_count, target.score_count
            spans = [slice(at, at + count) for at, count in zip(starts, counts, strict=True)]
            yield _Part(name, target, *spans)
            starts = spans[0].stop, spans[1].stop, spans[2].stop

    @property
    def only_target(self) -> Target | None:
        return self.targets.get("")

    def labelled(self, cases: Sequence[Case]) -> list[tuple[Target, dict[int, Case]]]:
        """Each target, with the cases that have its labels, by their numbers."""
        return [(part.target, part.known(cases)) for part in self._parts]

    # Making a task

    @classmethod
    def columns(cls, name: str, data: Data, translation: Translation) -> TaskColumns:
        each = [kind.columns(own) for kind, own in _declared(name, data).values()]
        if name != "mixed":
            return with_evidence_columns(each[0], data)
        columns = TaskColumns(
            tuple(label for columns in each for label in columns.labels),
            tuple(kind for columns in each for kind in columns.kinds),
            strata=partial(_by_first_target, each[0]),
            optional_labels=True,
            ranked=False,
        )
        return with_evidence_columns(columns, data)

    @classmethod
    def from_data(cls, spec: RunSpec, dataset: Dataset, preprocessing: Preprocessing) -> Self:
        targets, stop, training = {}, 0, dataset.of_split("train")
        for name, (kind, data) in _declared(spec.task, spec.data).items():
            start, stop = stop, stop + len(kind.columns(data).labels)
            cases = list(_known(training, slice(start, stop)).values()) if name else training
            if not cases:
                raise Error(f"{data.table}: no training row has '{name}'. Leave it out.")
            try:
                targets[name] = kind.from_cases(data, cases)
            except Error as error:
                raise Error(f"The target '{name}': {error}" if name else str(error)) from None
        task = cls._of_targets(targets)
        task.bags = bool(spec.data.bag)
        task.covariates = fit_covariates(spec.data.covariates or (), dataset.all_cases)
        task.evidence = evidence_task(spec, dataset, preprocessing)
        return task

    @classmethod
    def example(cls, spec: RunSpec, channels: int) -> Self:
        declared = _declared(spec.task, spec.data).items()
        return cls._of_targets({name: kind.example(data) for name, (kind, data) in declared})

    @classmethod
    def _of_targets(cls, targets: dict[str, Target]) -> Self:
        task = cls(classes=[], targets=targets)
        task.classes = [
            n for p in task._parts for n in p.by_output(dict.fromkeys(p.target.classes))
        ]
        if twice := [name for name in task.classes if task.classes.count(name) > 1]:
            raise Error(f"data.targets: two outputs would be named '{twice[0]}'. Rename a column.")
        return task

    @classmethod
    def restore(cls, name: str, classes: list[str], fields: dict[str, Any]) -> Self:
        shared = {key: fields[key] for key in ("bags", "covariates", "evidence") if key in fields}
        if name == "mixed":
            targets = {t["name"]: KINDS[t["kind"]](**t["task"]) for t in fields["targets"]}
        else:
            targets = {"": KINDS[name](classes=classes, **fields)}
        return cls(classes=classes, targets=targets, **shared)

    def stored(self) -> dict[str, Any]:
        """The fields to store. Those of a single target stand beside those of the task."""
        shared = self.model_dump(mode="json", include={"bags", "covariates"})
        shared |= {"evidence": self.evidence.model_dump(mode="json")} if self.evidence else {}
        if only := self.only_target:
            return shared | only.model_dump(mode="json", exclude={"classes"})
        kinds = {kind: name for name, kind in KINDS.items()}
        targets = [
            {"name": name, "kind": kinds[type(target)], "task": target.model_dump(mode="json")}
            for name, target in self.targets.items()
        ]
        return shared | {"targets": targets}

    def choose_loss(self, train: Train) -> None:
        only = self.only_target
        built_in = only.built_in_losses if only else {"sum": _sum}
        self._loss = chosen_loss(train, built_in, num_classes=self.outputs.channels)
        if only:
            only.configure(train)
        weights = self._loss.weights if isinstance(self._loss, _WeightedSum) else {}
        if unknown := sorted(weights.keys() - self.targets.keys()):
            names = ", ".join(self.targets)
            raise Error(f"train.loss_args.weights: '{unknown[0]}' is none of {names}.")

    def for_table(self, data: Data, translation: Translation) -> Self:
        if data.bag and not self.bags:
            raise Error("The model was trained without bags. Use data.score_by, not data.bag.")
        return self

    # Checking the data

    def check(self, cases: Sequence[Case], problems: Problems) -> None:
        for part in self._parts:
            part.target.check(part.cases(cases), problems)
        check_covariates(self.covariates, cases, problems)

    def warn(
        self,
        dataset: Dataset,
        preprocessing: Preprocessing,
        sample_of: Callable[[Case], Sample],
        thorough: bool,
    ) -> None:
        if self.evidence:
            warn_of_evidence(self.evidence, dataset, preprocessing, sample_of, thorough)
        for part in self._parts if dataset.job.leads else ():
            for warning in part.target.warnings(part.cases(dataset.all_cases)):
                which = f"for '{part.name}', " if part.name else ""
                log.warning("%s: %s%s", dataset.problems.table, which, warning)

    def label_counts(self, cases: Sequence[Case]) -> dict[str, int]:
        each = (part.by_output(part.target.label_counts(part.cases(cases))) for part in self._parts)
        return {name: count for counts in each for name, count in counts.items()}

    # The network

    @property
    def outputs(self) -> Outputs:
        count = sum(target.logit_count for target in self.targets.values())
        covariates = sum(covariate.width for covariate in self.covariates)
        head = self.evidence.rare_logits if self.evidence else ()
        return Outputs(count, covariates=covariates, dense_head=head)

    @property
    def mask_classes(self) -> list[str]:
        return self.evidence.classes if self.evidence else []

    def sample(self, case: Case, opened: Input, preprocessing: Preprocessing) -> Sample:
        sample = super().sample(case, opened, preprocessing)
        if self.evidence and opened.files.is_annotated:
            return with_evidence(sample, self.evidence, opened, preprocessing)
        return sample

    @property
    def pools_bags(self) -> bool:
        return self.bags

    @property
    def used_covariates(self) -> Sequence[Covariate]:
        return self.covariates

    def objective(self, network: Network, spec: RunSpec) -> PooledObjective:
        train = spec.train
        return PooledObjective(
            self, network, spec.data, train.backward_samples, train.batch_size, train.mask_weight
        )

    def predictor(self, network: Network, caches_features: bool = False) -> PooledPredictor:
        return PooledPredictor(self, network, caches_features)

    # From logits

    def losses(self, logits: Tensor, cases: Sequence[Case]) -> Tensor:
        """The loss of each case of a batch."""
        if only := self.only_target:
            return only.losses(logits, np.stack([only.truth(c.labels) for c in cases]), self._loss)
        return torch.stack(list(map(self._mixed_loss, logits, cases)))

    def _mixed_loss(self, logits: Tensor, case: Case) -> Tensor:
        each = {
            part.name: part.target.loss(logits[part.logits], part.target.truth(own.labels), None)
            for part in self._parts
            for own in part.cases([case])
        }
        if not each:
            return 0 * logits.sum()
        return loss_of_case(self._loss or _sum(), logits, each).sum()

    def scores(self, logits: Tensor) -> Tensor:
        """Probabilities or values, from logits whose first dimension is the outputs."""
        return torch.cat([part.target.scores(logits[part.logits]) for part in self._parts])

    def _cutoffs(self) -> np.ndarray:
        return np.concatenate([target.cutoffs for target in self.targets.values()])

    def record(self, logits: Tensor) -> PooledRecord:
        return PooledRecord(self.scores(logits.double()).cpu().numpy(), self._cutoffs())

    def predict(self, record: PooledRecord) -> Prediction:
        texts, result = [], Prediction()
        for part in self._parts:
            own = part.target.predict(record[part.scores])
            texts.append(f"{part.name}={own.prediction}" if part.name else own.prediction)
            result.probabilities.update(part.by_output(own.probabilities))
            result.values.update(part.by_output(own.values))
        return replace(result, prediction=";".join(texts))

    def shown(self, record: PooledRecord) -> Shown:
        first = next(self._parts)
        return first.target.shown(record[first.scores])

    def contrasts(self) -> dict[str, np.ndarray]:
        return {
            name: np.pad(row, (part.logits.start, self.outputs.channels - part.logits.stop))
            for part in self._parts
            for name, row in part.by_output(part.target.contrasts()).items()
        }

    # Scoring

    def scorer(
        self, case: Case, images: Sequence[PreparedImage]
    ) -> Callable[[Result, Inference], PooledRecord]:
        return _record_of

    def metrics(self, cases: Sequence[Case], records: Records, full: bool) -> dict[str, float]:
        each = (p.prefixed(p.target.metrics(p.scored(cases, records), full)) for p in self._parts)
        return {name: value for metrics in each for name, value in metrics.items()}

    def selection_score(self, row: dict[str, float]) -> float:
        """The single target's score, or NaN: several have no common unit, so the loss decides."""
        return self.only_target.selection_score(row) if self.only_target else np.nan

    def cells(self, cases: Sequence[Case], records: Records) -> dict[str, Any]:
        labels, record = dict[str, str](), PooledRecord.mean(records)
        for part in self._parts:
            columns = zip(*(case.labels[part.labels] for case in cases), strict=True)
            highest = [max(column, key=part.target.label_order) for column in columns]
            if part.name:
                highest = ["" if label == IGNORE else label for label in highest]
            labels |= part.target.label_cells(
                highest, f"label_{part.name}" if part.name else "label"
            )
        cells = labels | table_cells(self.predict(record), exact=True)
        return cells | {
            f"threshold_{name}": value for name, value in self.thresholds(record).items()
        }

    def thresholds(self, record: PooledRecord | None = None) -> dict[str, float]:
        """The thresholds that decide a record, or else the task's own, by class."""
        record = PooledRecord(self._cutoffs(), self._cutoffs()) if record is None else record
        each = (p.prefixed(p.target.threshold_cells(record[p.scores])) for p in self._parts)
        return {name: value for cells in each for name, value in cells.items()}

    def charts(
        self, cases: Sequence[Case], records: Records, full: bool
    ) -> list[Chart | ConfusionMatrix]:
        charts = []
        for part in (part for part in self._parts if part.known(cases)):
            for chart in filter(None, part.target.charts(part.scored(cases, records), full)):
                chart.title = f"{part.name}. {chart.title}" if part.name else chart.title
                charts.append(chart)
        return charts

    def notes(self) -> Iterator[str]:
        for name, target in self.targets.items():
            yield from (f"{name}: {note}" if name else note for note in target.notes())

    def calibrated(self, cases: Sequence[Case], records: Records) -> tuple[Self, Records]:
        targets = {p.name: p.target.calibrated(p.scored(cases, records)) for p in self._parts}
        task = self.model_copy(update={"targets": targets})
        return task, [replace(record, thresholds=task._cutoffs()) for record in records]

    # Ensembles and folds

    def traits(self) -> dict[str, Any]:
        traits: dict[str, Any] = {"classes": self.classes}
        for part in self._parts:
            traits |= part.prefixed(part.target.traits())
        covariates = sorted(covariate.name for covariate in self.covariates)
        return traits | {"covariates": covariates, "pooling bags": self.bags}

    def merge(self, tasks: Sequence[Self]) -> Self:
        pairs = self.targets.items()
        targets = {name: own.merge([task.targets[name] for task in tasks]) for name, own in pairs}
        heads = {task.evidence and tuple(task.evidence.scored) for task in tasks}
        evidence = self.evidence if len(heads) == 1 else None  # or they cannot be scored as one
        return self.model_copy(update={"targets": targets, "evidence": evidence})

    def convert(self, other: Self, record: PooledRecord) -> PooledRecord:
        pairs = zip(self._parts, other._parts, strict=True)
        each = [a.target.convert(b.target, record[b.scores]) for a, b in pairs]
        return PooledRecord(
            np.concatenate([one.scores for one in each]),
            np.concatenate([one.thresholds for one in each]),
        )


def _record_of(result: Result, options: Inference) -> PooledRecord:
    assert isinstance(result.record, PooledRecord)
    return result.record
