"""The classification target: one class for each image, or any number of labels."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gigatrain.config.schema import Data, Train
from gigatrain.data.cases import IGNORE, Case, canonical_label, class_order
from gigatrain.data.columns import TaskColumns, by_rarest_finding
from gigatrain.data.problems import Problems
from gigatrain.data.splits import patient_of
from gigatrain.errors import Error
from gigatrain.tasks import losses as built_in
from gigatrain.tasks.charts import AgreementChart, Chart, ConfusionMatrix, LineChart
from gigatrain.tasks.pooled.records import PooledRecord
from gigatrain.tasks.pooled.targets import class_metrics
from gigatrain.tasks.pooled.targets.target import CHOOSE_SPLIT, Scored, Shown, Target
from gigatrain.tasks.prediction import Prediction
from gigatrain.tasks.records import mean_of_known

_FEW_CLASSES = 3  # up to so many, classes of one patient are not suspicious
_NAMED = 5  # classes in one warning
_GRADE = re.compile(r"(?:.*grade|isup|stage|g)?[-_ ]*(\d+)", re.IGNORECASE)
# Of two classes with such names, in lower case, the second is the positive one beyond doubt.
_NEGATIVE_AND_POSITIVE = {
    ("0", "1"),
    ("false", "true"),
    ("no", "yes"),
    ("negative", "positive"),
    ("absent", "present"),
}


class Classification(Target):
    built_in_losses: ClassVar = {"cross_entropy": built_in.cross_entropy, "focal": built_in.focal}
    names_columns: ClassVar = False

    multilabel: bool = False
    thresholds: dict[str, float] = {}  # by class, where validation could choose one
    chooses_thresholds: bool = True  # otherwise it predicts at 0.5
    _class_weights: list[float] | None = None

    @classmethod
    def columns(cls, data: Data) -> TaskColumns:
        if isinstance(data.label, tuple):
            return TaskColumns(data.label, "finding", strata=by_rarest_finding)
        return TaskColumns((data.label,), "class")

    @classmethod
    def from_cases(cls, data: Data, cases: Sequence[Case]) -> Self:
        if isinstance(data.label, tuple):
            return cls(classes=list(data.label), multilabel=True)
        classes = sorted({case.labels[0] for case in cases}, key=partial(class_order, data))
        if len(classes) < 2:
            raise Error(
                f"{data.table} has only the class '{classes[0]}' for training. "
                "Add images of at least two classes."
            )
        return cls(classes=classes)

    @property
    def label_count(self) -> int:
        return len(self.classes) if self.multilabel else 1

    @property
    def is_binary(self) -> bool:
        return len(self.classes) == 2 and not self.multilabel

    @property
    def grades(self) -> np.ndarray | None:
        """Each class's grade, if there are over two, all named like `3`, `G3` or `grade_3`."""
        matches = list(map(_GRADE.fullmatch, self.classes))
        grades = np.array([float(match[1]) for match in matches if match])
        if self.multilabel or not 2 < len(set(grades)) == len(self.classes):
            return None
        return grades if np.ptp(grades) < class_metrics.MOST_GRADES else None

    @property
    def takes_one_logit(self) -> bool:
        return self.is_binary

    def check(self, cases: Sequence[Case], problems: Problems) -> None:
        for case in cases:
            if not self.multilabel and (label := case.labels[0]) not in self.classes:
                problem = f"no training image has the label '{label}'. Correct it, or add one."
                problems.add(case.line, problem)

    def warnings(self, cases: Sequence[Case]) -> Iterator[str]:
        if self.multilabel:
            yield from super().warnings(cases)
            return
        patients, sides = defaultdict(set), defaultdict(set)
        for case in cases:
            patients[case.labels[0]].add(patient_of(case))
            sides[case.split].add(case.labels[0])
        single = sum(len(ids) == 1 for ids in patients.values())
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

    def label_order(self, label: str) -> tuple:
        if self.multilabel or label == IGNORE:
            return super().label_order(label)
        return True, self.classes.index(label)

    def truth(self, labels: Sequence[str]) -> np.ndarray:
        if self.multilabel:
            return np.array([np.nan if label == IGNORE else int(label) for label in labels])
        return np.array([float(name == labels[0]) for name in self.classes])

    def configure(self, train: Train) -> None:
        given = {canonical_label(name): weight for name, weight in train.class_weights.items()}
        if unknown := sorted(given.keys() - set(self.classes)):
            raise Error(
                f"train.class_weights: '{unknown[0]}' is none of {', '.join(self.classes)}."
            )
        self._class_weights = [given.get(name, 1) for name in self.classes] if given else None

    def loss(self, logits: Tensor, truth: np.ndarray, chosen: built_in.Loss | None) -> Tensor:
        # The weights are not divided by their sum, which would cancel them at one case a step.
        weights, wanted = (
            np.where(truth == 1, self._class_weights or 1, 1),
            logits.new_tensor(truth),
        )
        if not self.multilabel:
            loss = chosen or built_in.cross_entropy()
            each = built_in.loss_of_case(loss, logits, logits[None], wanted.argmax()[None])
            return each.sum() * weights.prod()
        if not chosen:
            each = F.binary_cross_entropy_with_logits(logits, wanted.nan_to_num(), reduction="none")
            return (each * wanted.isfinite() * logits.new_tensor(weights)).mean()
        if not self._class_weights:
            return built_in.loss_of_known(chosen, logits, truth, self.logit_count)
        findings = zip(logits.split(1), truth[:, None], weights.tolist(), strict=True)
        terms = [
            w * built_in.loss_of_known(chosen, logit, label, 1) for logit, label, w in findings
        ]
        return torch.stack(terms).mean()

    def baseline_loss(self, outputs: Tensor, truth: Tensor) -> Tensor:
        """The loss of logistic regression."""
        if not self.multilabel:
            return F.cross_entropy(outputs, truth, reduction="sum")
        known = truth.isfinite()
        return F.binary_cross_entropy_with_logits(outputs[known], truth[known], reduction="sum")

    def scores(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.multilabel else logits.softmax(0)

    @property
    def cutoffs(self) -> np.ndarray:
        return np.array([self.thresholds.get(name, 0.5) for name in self.classes])

    @property
    def _thresholded(self) -> range:
        """The outputs whose thresholds `decide` uses."""
        if self.multilabel:
            return range(self.logit_count)
        return range(1, 2) if self.is_binary else range(0)

    def decide(self, scores: np.ndarray, cutoffs: np.ndarray) -> np.ndarray:
        """The predicted classes, as booleans (cases, classes). All decisions are made here.

        Of two classes, the second one's threshold decides. Of more, the likeliest is taken.
        """
        above = scores > cutoffs
        if self.multilabel:
            return above
        chosen = above[:, 1].astype(int) if self.is_binary else scores.argmax(1)
        return np.eye(self.logit_count, dtype=bool)[chosen]

    def predict(self, record: PooledRecord) -> Prediction:
        chosen = np.flatnonzero(self.decide(record.scores[None], record.thresholds))
        probabilities = dict(zip(self.classes, record.scores.tolist(), strict=True))
        return Prediction(";".join(self.classes[k] for k in chosen), probabilities)

    def threshold_cells(self, record: PooledRecord) -> dict[str, float]:
        return {self.classes[k]: float(record.thresholds[k]) for k in self._thresholded}

    def shown(self, record: PooledRecord) -> Shown:
        """The predicted class, or the likeliest finding."""
        decided = self.decide(record.scores[None], record.thresholds)
        best = int(np.argmax(record.scores if self.multilabel else decided))
        return Shown(best, f"Probability of '{self.classes[best]}'", (0, 1))

    def contrasts(self) -> dict[str, np.ndarray]:
        """The logit weights to draw.

        Under a softmax, each class is set against the others' mean.
        """
        rows, count = super().contrasts(), self.logit_count
        if not self.multilabel:
            rows = {name: (count * row - 1) / (count - 1) for name, row in rows.items()}
        return dict(list(rows.items())[1:]) if self.is_binary else rows

    def scored(self, cases: Sequence[Case], records: Sequence[PooledRecord]) -> Scored:
        scored, count = super().scored(cases, records), self.logit_count
        if self.multilabel:
            return scored
        # A group with several classes has the highest.
        return scored._replace(truth=np.eye(count)[count - 1 - scored.truth[:, ::-1].argmax(1)])

    def _odds(self, scores: np.ndarray) -> np.ndarray:
        """Values to rank by. Odds still differ where probabilities have been rounded to 1."""
        if self.multilabel:
            return scores
        return scores / (scores @ (1 - np.eye(self.logit_count))).clip(1e-300)

    @property
    def positives(self) -> range:
        """The outputs that are each scored against the rest.

        Of two classes that is the second alone only if their names say so: alphabetical order would
        report how well `normal` is found, and not `cancer`.
        """
        known = self.is_binary and tuple(map(str.lower, self.classes)) in _NEGATIVE_AND_POSITIVE
        return range(int(known), self.logit_count)

    def metrics(self, scored: Scored, full: bool) -> dict[str, float]:
        """The metrics. AUC is the one-vs-rest mean over classes both present and absent."""
        truth, scores, called = scored.truth, scored.scores, self.decide(*scored[1:])
        if self.multilabel:
            right = np.where(np.isnan(truth), np.nan, called == truth).ravel()
        else:
            right = called.argmax(1) == truth.argmax(1)
        areas = list(map(class_metrics.area_under_curve, truth.T, self._odds(scores).T))
        metrics = {"auc": mean_of_known(areas), "accuracy": mean_of_known(right)}
        if (grades := self.grades) is not None:
            metrics["kappa"] = class_metrics.quadratic_kappa(truth @ grades, called @ grades)
        if not self.is_binary:
            metrics |= {f"auc_{name}": area for name, area in zip(self.classes, areas, strict=True)}
        if full:
            names = {k: self.classes[k] for k in self.positives}
            metrics |= class_metrics.of_classifier(truth, scores, called, names, self.multilabel)
        return metrics

    def selection_score(self, row: dict[str, float]) -> float:
        return row["val_auc"]

    def charts(self, scored: Scored, full: bool) -> list[Chart | ConfusionMatrix]:
        truth, scores = scored.truth, scored.scores

        def lines(line: Callable, values: np.ndarray) -> dict[str, Any]:
            varied = (k for k in self.positives if {0, 1} <= set(truth[:, k]))
            return {self.classes[k]: line(truth[:, k], values[:, k]) for k in varied}

        roc = lines(class_metrics.roc_line, self._odds(scores))
        charts: list[Chart | ConfusionMatrix] = [
            LineChart("ROC: true positive rate", "false positive rate", roc, (0, 1))
        ]
        if full:
            title, bins = "Calibration: share that is positive", class_metrics.calibration_line
            charts += [
                LineChart(
                    "Precision", "recall", lines(class_metrics.precision_line, scores), (0, 1)
                ),
                AgreementChart(title, "probability", lines(bins, scores), (0, 1), "-"),
            ]
        if not self.multilabel:
            counts = truth.astype(int).T @ self.decide(scores, scored.thresholds)
            charts.append(ConfusionMatrix(self.classes, counts))
        return charts

    def notes(self) -> Iterator[str]:
        if len(self.positives) == 1 and self.is_binary:
            yield f"The positive class is '{self.classes[1]}'."
        elif self.is_binary:
            yield "A metric that ends in a class's name takes that class as the positive one."
        names = {self.classes[k] for k in self._thresholded}
        if names and names <= set(self.thresholds):
            yield "Predictions use the thresholds that were chosen on validation."
        elif names:
            yield "Predictions use a threshold of 0.5, unless the model stores another."

    def calibrated(self, scored: Scored) -> Self:
        truth, scores = scored.truth.T, scored.scores.T
        outputs = self._thresholded if self.chooses_thresholds else ()
        best = {k: class_metrics.youden_threshold(truth[k], scores[k]) for k in outputs}
        thresholds = {self.classes[k]: value for k, value in best.items() if value is not None}
        return self.model_copy(update={"thresholds": thresholds})

    def traits(self) -> dict[str, Any]:
        return {"multilabel": self.multilabel}

    def merge(self, targets: Sequence[Self]) -> Self:
        """The ensemble's target, with the mean of each threshold that all the models have."""
        names = [name for name in self.thresholds if all(name in t.thresholds for t in targets)]
        means = {name: float(np.mean([t.thresholds[name] for t in targets])) for name in names}
        return self.model_copy(update={"thresholds": means})
