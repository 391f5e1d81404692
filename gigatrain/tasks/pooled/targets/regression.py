"""The regression target: one or more numbers or grades for each image."""

from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np
from torch import Tensor

from gigatrain.config.schema import Data
from gigatrain.data.cases import IGNORE, Case
from gigatrain.data.columns import TaskColumns, by_quantile
from gigatrain.data.rows import as_tuple
from gigatrain.errors import Error
from gigatrain.tasks import losses as built_in
from gigatrain.tasks.charts import AgreementChart, Chart, ConfusionMatrix
from gigatrain.tasks.pooled.records import PooledRecord
from gigatrain.tasks.pooled.targets.class_metrics import MOST_GRADES, quadratic_kappa
from gigatrain.tasks.pooled.targets.target import Scored, Shown, Target
from gigatrain.tasks.prediction import Prediction
from gigatrain.tasks.records import mean_of_known


def _numbers(labels: Sequence[str]) -> np.ndarray:
    return np.array([np.nan if label == IGNORE else float(label) for label in labels])


def _are_grades(values: np.ndarray) -> bool:
    return bool((values % 1 == 0).all() and np.ptp(values) < MOST_GRADES)


class Regression(Target):
    """A regression target. `classes` names the columns; the network gives (value − mean) / std."""

    built_in_losses: ClassVar = {
        "smooth_l1": built_in.smooth_l1,
        "l1": built_in.l1,
        "mse": built_in.mse,
    }

    mean: list[float] = [0, 0]
    std: list[float] = [1, 1]
    grades: tuple[int, int] | None = None  # the lowest and the highest, if all are whole numbers

    @classmethod
    def columns(cls, data: Data) -> TaskColumns:
        return TaskColumns(as_tuple(data.label), "number", strata=by_quantile)

    @classmethod
    def from_cases(cls, data: Data, cases: Sequence[Case]) -> Self:
        names = list(cls.columns(data).labels)
        table = np.transpose([_numbers(case.labels) for case in cases])
        columns = [column[~np.isnan(column)] for column in table]
        for name, column in zip(names, columns, strict=True):
            if len(set(column)) < 2:
                raise Error(f"{data.table}: '{name}' never varies in training. Check it.")
        every = np.concatenate(columns)
        return cls(
            classes=names,
            mean=[column.mean() for column in columns],
            std=[column.std() for column in columns],
            grades=(int(every.min()), int(every.max())) if _are_grades(every) else None,
        )

    def truth(self, labels: Sequence[str]) -> np.ndarray:
        return _numbers(labels)

    def scores(self, logits: Tensor) -> Tensor:
        mean, std = logits.new_tensor([self.mean, self.std])
        return (logits.movedim(0, -1) * std + mean).movedim(-1, 0)

    def loss(self, logits: Tensor, truth: np.ndarray, chosen: built_in.Loss | None) -> Tensor:
        wanted = (truth - self.mean) / self.std
        return built_in.loss_of_known(
            chosen or built_in.smooth_l1(), logits, wanted, self.logit_count
        )

    def baseline_loss(self, outputs: Tensor, truth: Tensor) -> Tensor:
        """The squared error of ridge regression."""
        wanted = (truth - truth.new_tensor(self.mean)) / truth.new_tensor(self.std)
        return (outputs - wanted)[truth.isfinite()].square().sum() / 2

    def graded(self, values: np.ndarray) -> np.ndarray:
        """The nearest grades, if the task has grades."""
        return values.round().clip(*self.grades) if self.grades else values

    def predict(self, record: PooledRecord) -> Prediction:
        # Adding 0 turns -0.0 into 0.0.
        text = ";".join(f"{value + 0:.6g}" for value in self.graded(record.scores))
        return Prediction(text, values=dict(zip(self.classes, record.scores.tolist(), strict=True)))

    def shown(self, record: PooledRecord) -> Shown:
        return Shown(0, f"'{self.classes[0]}'", self.grades)

    def contrasts(self) -> dict[str, np.ndarray]:
        """The logit weights to draw, scaled to the units of the labels."""
        return {name: row * self.std for name, row in super().contrasts().items()}

    def metrics(self, scored: Scored, full: bool) -> dict[str, float]:
        truth, values, _ = scored
        errors = (values - truth).ravel()
        metrics = {"mae": mean_of_known(abs(errors)), "rmse": mean_of_known(errors**2) ** 0.5}
        if self.grades:
            kappas = map(quadratic_kappa, truth.T, self.graded(values).T)
            metrics = {"kappa": mean_of_known(list(kappas))} | metrics
        return metrics

    def selection_score(self, row: dict[str, float]) -> float:
        return row["val_kappa"] if self.grades else -row["val_mae"]

    def charts(self, scored: Scored, full: bool) -> list[Chart | ConfusionMatrix | None]:
        truth, values = scored.truth.T, scored.scores.T
        points = {name: (truth[k], values[k]) for k, name in enumerate(self.classes)}
        agreement = AgreementChart("Prediction", "label", points) if full else None
        return [self._confusion_matrix(truth.ravel(), values.ravel()), agreement]

    def _confusion_matrix(self, truth: np.ndarray, values: np.ndarray) -> ConfusionMatrix | None:
        from sklearn.metrics import confusion_matrix

        truth, values = truth[~np.isnan(truth)], values[~np.isnan(truth)]
        if not self.grades or not len(truth):
            return None
        grades = np.union1d(truth.round(), range(self.grades[0], self.grades[1] + 1))
        counts = confusion_matrix(truth.round(), self.graded(values), labels=grades)
        return ConfusionMatrix([f"{grade:g}" for grade in grades], counts)

    def merge(self, targets: Sequence[Self]) -> Self:
        ends = [end for target in targets for end in target.grades or ()]
        grades = (min(ends), max(ends)) if all(target.grades for target in targets) else None
        return self.model_copy(update={"grades": grades})
