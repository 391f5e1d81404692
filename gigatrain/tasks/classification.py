"""One class for each image, or any number of findings."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gigatrain.config.schema import Config
from gigatrain.data.cases import IGNORE, Case, canonical_label, class_order
from gigatrain.data.columns import TaskColumns, by_rarest_finding
from gigatrain.data.dataset import Dataset
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.data.problems import Problems
from gigatrain.data.splits import patient_of
from gigatrain.errors import Error
from gigatrain.tasks.base import losses, metrics
from gigatrain.tasks.base.charts import AgreementChart, Chart, ConfusionMatrix, LineChart
from gigatrain.tasks.base.heatmaps import PooledPredictor
from gigatrain.tasks.base.pooled import CHOOSE_SPLIT, Pooled
from gigatrain.tasks.base.prediction import Prediction
from gigatrain.tasks.base.task import Records, mean_of_known

_FEW_CLASSES = 3  # up to so many, classes of one patient are not suspicious
_NAMED = 5  # classes in one warning
# Of two classes with such names, in lower case, the second is the positive one beyond doubt.
_NEGATIVE_AND_POSITIVE = {
    ("0", "1"),
    ("false", "true"),
    ("no", "yes"),
    ("negative", "positive"),
    ("absent", "present"),
}


class _Predictor(PooledPredictor["Classification"]):
    def from_scores(self, scores: np.ndarray) -> Prediction:
        classes = self.task.classes
        chosen = np.flatnonzero(self.task.decide(scores[None], self.task.cutoffs))
        probabilities = dict(zip(classes, scores.tolist(), strict=True))
        return Prediction(";".join(classes[k] for k in chosen), probabilities)

    def heatmap_output(self, scores: np.ndarray) -> tuple[int, str, tuple[float, float] | None]:
        """The predicted class, or the likeliest finding."""
        task = self.task
        best = int(
            np.argmax(scores if task.multilabel else task.decide(scores[None], task.cutoffs))
        )
        return best, f"Probability of '{self.task.classes[best]}'", (0, 1)

    def contrasts(self) -> dict[str, np.ndarray]:
        """A softmax sees only differences, so each class stands against the mean of the others."""
        rows, count = super().contrasts(), self.task.outputs
        if not self.task.multilabel:
            rows = {name: (count * row - 1) / (count - 1) for name, row in rows.items()}
        return dict(list(rows.items())[1:]) if self.task.is_binary else rows


def _roc_chart(task: "Classification", cases: Sequence[Case], records: Records) -> LineChart:
    from sklearn.metrics import roc_curve

    (truth, scores), curves = task.grouped(cases, records), {}
    for k in task.positives:
        known = ~np.isnan(truth[:, k])
        if len(set(truth[known, k])) == 2:
            curves[task.classes[k]] = roc_curve(truth[known, k], task.odds(scores)[known, k])[:2]
    return LineChart("ROC: true positive rate", "false positive rate", curves, (0, 1))


def _lines(
    task: "Classification", cases: Sequence[Case], records: Records, line: Callable
) -> dict[str, Any]:
    """For each class that is both present and absent."""
    truth, scores = task.grouped(cases, records)
    varied = (k for k in task.positives if {0, 1} <= set(truth[:, k]))
    return {task.classes[k]: line(truth[:, k], scores[:, k]) for k in varied}


def _precision_chart(task: "Classification", cases: Sequence[Case], records: Records) -> LineChart:
    lines = _lines(task, cases, records, metrics.precision_line)
    return LineChart("Precision", "recall", lines, (0, 1))


def _calibration_chart(
    task: "Classification", cases: Sequence[Case], records: Records
) -> AgreementChart:
    lines = _lines(task, cases, records, metrics.calibration_line)
    return AgreementChart("Calibration: share that is positive", "probability", lines, (0, 1), "-")


class Classification(Pooled):
    predictor: ClassVar = _Predictor
    charts: ClassVar = (_roc_chart,)
    built_in_losses: ClassVar = {"cross_entropy": losses.cross_entropy, "focal": losses.focal}
    paper_charts: ClassVar = _precision_chart, _calibration_chart
    shared_fields: ClassVar = "classes", "multilabel"

    multilabel: bool = False
    thresholds: dict[str, float] = {}  # by class, where validation could choose one
    applies_thresholds: bool = False  # otherwise it predicts at 0.5, whatever `thresholds` has
    _class_weights: list[float] | None = None

    @classmethod
    def columns(cls, config: Config) -> TaskColumns:
        if isinstance(label := config.data.label, tuple):
            return TaskColumns(label, "finding", strata=by_rarest_finding)
        return TaskColumns((label,), "class")

    @classmethod
    def of(cls, config: Config, dataset: Dataset, preprocessing: Preprocessing) -> Self:
        if isinstance(config.data.label, tuple):
            return cls(classes=list(config.data.label), multilabel=True, applies_thresholds=True)
        classes = sorted(
            {case.labels[0] for case in dataset.of_split("train")},
            key=partial(class_order, config.data),
        )
        if len(classes) < 2:
            raise Error(
                f"{config.data.table} has only the class '{classes[0]}' for training. "
                "Add images of at least two classes."
            )
        return cls(classes=classes, applies_thresholds=len(classes) == 2)

    def for_training(self, config: Config, dataset: Dataset) -> Self:
        if given := {canonical_label(k): v for k, v in config.train.class_weights.items()}:
            for name in given.keys() - set(self.classes):
                raise Error(f"train.class_weights: '{name}' is none of {', '.join(self.classes)}.")
            self._class_weights = [given.get(name, 1) for name in self.classes]
        return super().for_training(config, dataset)

    @property
    def is_binary(self) -> bool:
        return self.outputs == 2 and not self.multilabel

    def check(self, cases: Sequence[Case], problems: Problems) -> None:
        for case in cases:
            if not self.multilabel and (label := case.labels[0]) not in self.classes:
                problem = f"no training image has the label '{label}'. Correct it, or add one."
                problems.add(case.line, problem)
        super().check(cases, problems)

    def label_warnings(self, cases: Sequence[Case]) -> Iterator[str]:
        if self.multilabel:
            yield from super().label_warnings(cases)
            return
        patients, sides = defaultdict(set), defaultdict(set)
        for case in cases:
            patients[case.labels[0]].add(patient_of(case))
            sides[case.split].add(case.labels[0])
        single = sum(len(own) == 1 for own in patients.values())
        if len(patients) > _FEW_CLASSES and 2 * single > len(patients):
            yield (
                f"{single} of the {len(patients)} classes have only one patient, as if the labels "
                "were ids or measurements. Check data.label; for numbers, set task: regression."
            )
        for side in (side for side in ("val", "test") if side in sides):
            absent = [name for name in self.classes if name not in sides[side]]
            if len(sides[side]) == 1:
                only = f"{side} has only the class '{min(sides[side])}'"
                yield f"{only}, so its AUC is not defined. {CHOOSE_SPLIT}"
            elif absent:
                names = "' or '".join(absent[:_NAMED])
                yield f"{side} has no class '{names}', so its AUC leaves that out. {CHOOSE_SPLIT}"

    def label_counts(self, cases: Sequence[Case]) -> dict[str, int]:
        if self.multilabel:
            pairs = (zip(self.classes, case.labels, strict=True) for case in cases)
            counts = Counter(name for pair in pairs for name, label in pair if label == "1")
        else:
            counts = Counter(case.labels[0] for case in cases)
        return {name: counts[name] for name in self.classes}

    def logit_counts(self) -> list[int]:
        return [2, 1] if self.is_binary else [self.outputs]

    def truth(self, case: Case) -> np.ndarray:
        if self.multilabel:
            return np.array([np.nan if label == IGNORE else int(label) for label in case.labels])
        return np.array([float(name == case.labels[0]) for name in self.classes])

    def scores(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.multilabel else logits.softmax(0)

    def case_losses(self, logits: Tensor, truth: np.ndarray) -> Tensor:
        wanted, weights = logits.new_tensor(truth), logits.new_tensor(self._weights(truth))
        if not self.multilabel:
            return F.cross_entropy(logits, wanted.argmax(1), reduction="none") * weights.prod(1)
        each = F.binary_cross_entropy_with_logits(logits, wanted.nan_to_num(), reduction="none")
        return (each * wanted.isfinite() * weights).mean(1)

    def _weights(self, truth: np.ndarray) -> np.ndarray:
        """A class's weight where it is present, and else 1.

        They are not divided by their sum, which would cancel them at one case a step.
        """
        return np.where(truth == 1, self._class_weights or 1, 1)

    def chosen_loss(self, logits: Tensor, truth: np.ndarray) -> Tensor:
        wanted, weights = logits.new_tensor(truth), self._weights(truth)
        if not self.multilabel:
            loss = losses.loss_of_case(self._loss, logits, logits[None], wanted.argmax()[None])
            return loss.sum() * weights.prod()
        if not self._class_weights:
            return losses.loss_of_known(self._loss, logits, wanted, self.outputs)
        findings = zip(logits.split(1), wanted.split(1), weights.tolist(), strict=True)
        each = [w * losses.loss_of_known(self._loss, own, label, 1) for own, label, w in findings]
        return torch.stack(each).mean()

    def grouped(self, cases: Sequence[Case], records: Records) -> tuple[np.ndarray, np.ndarray]:
        truth, scores = super().grouped(cases, records)
        if not self.multilabel:  # a group with several classes has the highest
            truth = np.eye(self.outputs)[self.outputs - 1 - truth[:, ::-1].argmax(1)]
        return truth, scores

    def odds(self, scores: np.ndarray) -> np.ndarray:
        """For ranking. Odds still differ where probabilities have been rounded to 1."""
        if self.multilabel:
            return scores
        return scores / (scores @ (1 - np.eye(self.outputs))).clip(1e-300)

    @property
    def cutoffs(self) -> np.ndarray:
        """The threshold that each output's probability must exceed."""
        thresholds = self.thresholds if self.applies_thresholds else {}
        return np.array([thresholds.get(name, 0.5) for name in self.classes])

    def decide(self, scores: np.ndarray, cutoffs: np.ndarray) -> np.ndarray:
        """Which classes are predicted, as booleans (cases, classes). All decisions are made here.

        Of two classes, the second one's threshold decides. Of more, the likeliest is taken.
        """
        above = scores > cutoffs
        if self.multilabel:
            return above
        chosen = above[:, 1].astype(int) if self.is_binary else scores.argmax(1)
        return np.eye(self.outputs, dtype=bool)[chosen]

    def _decided(
        self, cases: Sequence[Case], records: Records, scorers: Sequence[Self]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The truth, the scores and the decisions of each group, at its own scorers' thresholds."""
        truth, scores = self.grouped(cases, records)
        distinct = {id(scorer): scorer for scorer in scorers or [self]}
        each = {key: scorer.cutoffs for key, scorer in distinct.items()}
        cutoffs, *others = each.values()
        if others:
            cutoffs = self.grouped(cases, [each[id(scorer)] for scorer in scorers])[1]
        return truth, scores, self.decide(scores, cutoffs)

    def metrics(self, cases: Sequence[Case], records: Records) -> dict[str, float]:
        return self._main_metrics(*self._decided(cases, records, [self]))

    def _main_metrics(
        self, truth: np.ndarray, scores: np.ndarray, called: np.ndarray
    ) -> dict[str, float]:
        """AUC is the mean, over the classes both present and absent, of each against the rest."""
        if self.multilabel:
            right = np.where(np.isnan(truth), np.nan, called == truth).ravel()
        else:
            right = called.argmax(1) == truth.argmax(1)
        areas = list(map(_area_under_curve, truth.T, self.odds(scores).T))
        found = {"auc": mean_of_known(areas), "accuracy": mean_of_known(right)}
        if self.multilabel or self.outputs > 2:
            found |= {f"auc_{name}": area for name, area in zip(self.classes, areas, strict=True)}
        return found

    def selection_score(self, row: dict[str, float]) -> float:
        return row["val_auc"]

    @property
    def positives(self) -> range:
        """The outputs that are each scored against the rest.

        Of two classes that is the second alone only if their names say so: alphabetical order would
        report how well `normal` is found, and not `cancer`.
        """
        known = self.is_binary and tuple(map(str.lower, self.classes)) in _NEGATIVE_AND_POSITIVE
        return range(int(known), self.outputs)

    @property
    def _thresholded(self) -> range:
        """The outputs whose thresholds `decide` uses."""
        if self.multilabel:
            return range(self.outputs)
        return range(1, 2) if self.is_binary else range(0)

    def with_thresholds(self, cases: Sequence[Case], records: Records) -> Self:
        truth, scores = self.grouped(cases, records)
        found = {k: metrics.youden_threshold(truth[:, k], scores[:, k]) for k in self._thresholded}
        chosen = {self.classes[k]: value for k, value in found.items() if value is not None}
        return self.model_copy(update={"thresholds": chosen})

    def with_thresholds_of(self, tasks: Sequence[Self]) -> Self:
        chosen = {name for task in tasks if task.applies_thresholds for name in task.thresholds}
        means = zip(self.classes, np.mean([t.cutoffs for t in tasks], 0).tolist(), strict=True)
        thresholds = {name: mean for name, mean in means if name in chosen}
        return self.model_copy(update={"thresholds": thresholds, "applies_thresholds": True})

    def threshold_cells(self) -> dict[str, float]:
        cutoffs = self.cutoffs.tolist()
        return {f"threshold_{self.classes[k]}": cutoffs[k] for k in self._thresholded}

    def figures(
        self, cases: Sequence[Case], records: Records, scorers: Sequence[Self]
    ) -> dict[str, float]:
        decided = self._decided(cases, records, scorers)
        names = {k: self.classes[k] for k in self.positives}
        return self._main_metrics(*decided) | metrics.of_classifier(
            *decided, names, self.multilabel
        )

    def charts_of(
        self,
        cases: Sequence[Case],
        records: Records,
        scorers: Sequence[Self],
        for_paper: bool = False,
    ) -> list[Chart | ConfusionMatrix]:
        charts = super().charts_of(cases, records, scorers, for_paper)
        if not self.multilabel:
            truth, _, called = self._decided(cases, records, scorers)
            charts.append(ConfusionMatrix(self.classes, truth.astype(int).T @ called))
        return charts

    def figure_notes(self, scorers: Sequence[Self]) -> Iterator[str]:
        if len(self.positives) == 1 and self.is_binary:
            yield f"The positive class is '{self.classes[1]}'."
        elif self.is_binary:
            yield "A metric that ends in a class's name takes that class as the positive one."
        names = {self.classes[k] for k in self._thresholded}
        if names and all(s.applies_thresholds and names <= set(s.thresholds) for s in scorers):
            yield "Cases are decided as by predict, at thresholds that were chosen on validation."
        elif names:
            yield "Cases are decided as by predict, at 0.5 where the model has no other threshold."

    def label_order(self, label: str) -> tuple:
        return super().label_order(label) if self.multilabel else (self.classes.index(label),)


def _area_under_curve(truth: np.ndarray, scores: np.ndarray) -> float:
    known = ~np.isnan(truth)
    if len(set(truth[known])) < 2:
        return np.nan
    from sklearn.metrics import roc_auc_score  # takes seconds, which a run without validation saves

    return float(roc_auc_score(truth[known], scores[known]))


TASK = Classification
