"""A number or a grade for each image, or several."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from gigatrain.config.schema import Config
from gigatrain.data.cases import IGNORE, Case, label_columns
from gigatrain.data.dataset import Dataset
from gigatrain.data.reading import Preprocessing
from gigatrain.errors import Error
from gigatrain.tasks.pooled import Pooled
from gigatrain.tasks.task import Chart, Confusion, Prediction, mean_of_known

_MOST_GRADES = 12


def _numbers(case: Case) -> np.ndarray:
    return np.array([np.nan if label == IGNORE else float(label) for label in case.labels])


class Regression(Pooled):
    """`classes` are the names of the columns. The network gives (value − mean) / std."""

    mean: list[float] = [0, 0]
    std: list[float] = [1, 1]
    grades: tuple[int, int] | None = None  # the lowest and the highest, if all are whole numbers

    @classmethod
    def of(cls, config: Config, dataset: Dataset, how: Preprocessing) -> Self:
        names = list(label_columns(config))
        table = np.transpose([_numbers(case) for case in dataset.of_split("train")])
        columns = [column[~np.isnan(column)] for column in table]
        for name, column in zip(names, columns, strict=True):
            if len(set(column)) < 2:
                raise Error(f"{config.data.table}: '{name}' never varies in training. Check it.")
        every = np.concatenate(columns)
        graded = (every % 1 == 0).all() and np.ptp(every) < _MOST_GRADES
        return cls(
            classes=names,
            mean=[column.mean() for column in columns],
            std=[column.std() for column in columns],
            grades=(int(every.min()), int(every.max())) if graded else None,
        )

    def truth(self, case: Case) -> np.ndarray:
        return _numbers(case)

    def scores(self, logits: Tensor) -> Tensor:
        mean, std = logits.new_tensor([self.mean, self.std])
        return (logits.movedim(0, -1) * std + mean).movedim(-1, 0)

    def judge(self, output: Any, case: Case) -> tuple[Tensor, Tensor]:
        logits = self.logits(output)
        wanted = logits.new_tensor((self.truth(case) - self.mean) / self.std)
        each = F.smooth_l1_loss(logits, wanted.nan_to_num(), reduction="none")
        return (each * wanted.isfinite()).mean(), self.scores(logits.double())

    def _graded(self, values: np.ndarray) -> np.ndarray:
        return values.round().clip(*self.grades) if self.grades else values

    def metrics(self, cases: Sequence[Case], records: Sequence[np.ndarray]) -> dict[str, float]:
        truth, values = self.grouped(cases, records)
        errors = (values - truth).ravel()
        found = {"mae": mean_of_known(abs(errors)), "rmse": mean_of_known(errors**2) ** 0.5}
        if self.grades:
            kappas = map(_quadratic_kappa, truth.T, self._graded(values).T)
            found = {"kappa": mean_of_known(list(kappas))} | found
        return found

    def exhibits(
        self, cases: Sequence[Case], records: Sequence[np.ndarray]
    ) -> list[Chart | Confusion]:
        from sklearn.metrics import confusion_matrix

        truth, values = (part.ravel() for part in self.grouped(cases, records))
        truth, values = truth[~np.isnan(truth)], values[~np.isnan(truth)]
        if not self.grades or not len(truth):
            return []
        grades = np.union1d(truth.round(), range(self.grades[0], self.grades[1] + 1))
        counts = confusion_matrix(truth.round(), self._graded(values), labels=grades)
        return [Confusion([f"{grade:g}" for grade in grades], counts)]

    def merit(self, row: dict[str, float]) -> float:
        return row["val_kappa"] if self.grades else -row["val_mae"]

    def verdict(self, scores: np.ndarray) -> Prediction:
        text = ";".join(f"{value + 0:.6g}" for value in self._graded(scores))
        return Prediction(text, values=dict(zip(self.classes, scores.tolist(), strict=True)))

    def shown(self, scores: np.ndarray) -> tuple[int, str, tuple[float, float] | None]:
        return 0, f"'{self.classes[0]}'", self.grades


def _quadratic_kappa(truth: np.ndarray, grades: np.ndarray) -> float:
    """By the grades' own distances, so that one which is absent still counts as a step."""
    truth, grades = truth[~np.isnan(truth)], grades[~np.isnan(truth)]
    if not len(truth):
        return np.nan
    by_chance = truth.var() + grades.var() + (truth.mean() - grades.mean()) ** 2
    return float(1 - np.mean((truth - grades) ** 2) / by_chance) if by_chance else np.nan
