"""A target is one thing to learn of each case: a class, a number or a survival time."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pydantic
import torch
from torch import Tensor

from gigatrain.config.schema import Data, Train
from gigatrain.data.cases import IGNORE, Case
from gigatrain.data.columns import TaskColumns
from gigatrain.data.problems import Problems
from gigatrain.tasks.charts import Chart, ConfusionMatrix
from gigatrain.tasks.losses import Loss, Losses
from gigatrain.tasks.pooled.records import PooledRecord
from gigatrain.tasks.prediction import Prediction
from gigatrain.text import natural

CHOOSE_SPLIT = "Add patients, or assign them in a column 'split'."


class Scored(NamedTuple):
    """Arrays with a row for each case, or for each group that is scored as one."""

    truth: np.ndarray
    scores: np.ndarray
    thresholds: np.ndarray


class Shown(NamedTuple):
    """The score that a heatmap shows."""

    position: int
    name: str
    limits: tuple[float, float] | None = None


class Target(pydantic.BaseModel):
    """The base of all targets. Methods get cases with only its labels; its fields are stored."""

    built_in_losses: ClassVar[Losses] = {}
    names_columns: ClassVar[bool] = True  # whether `classes` are distinct from other targets' own

    classes: list[str]  # the names of its classes or columns

    @classmethod
    @abstractmethod
    def columns(cls, data: Data) -> TaskColumns: ...

    @classmethod
    @abstractmethod
    def from_cases(cls, data: Data, cases: Sequence[Case]) -> Self:
        """The target with its fields, such as the classes, found from the training cases."""

    @classmethod
    def example(cls, data: Data) -> Self:
        return cls(classes=["first", "second"])

    # How many labels it has in a case, logits in the network's output, and scores in a record.

    @property
    def label_count(self) -> int:
        return len(self.classes)

    @property
    def logit_count(self) -> int:
        return len(self.classes)

    @property
    def score_count(self) -> int:
        return self.logit_count

    @property
    def takes_one_logit(self) -> bool:
        """Whether a network may give one logit in place of two."""
        return False

    # Labels

    def check(self, cases: Sequence[Case], problems: Problems) -> None:
        """Report the cases whose labels this target does not know."""

    def warnings(self, cases: Sequence[Case]) -> Iterator[str]:
        """Yield what makes the labels, or their spread over the splits, look like a mistake."""
        for side in ("val", "test"):
            columns = zip(*(case.labels for case in cases if case.split == side), strict=True)
            pairs = zip(self.classes, columns, strict=False)
            if constant := [name for name, column in pairs if len(set(column) - {IGNORE}) < 2]:
                names = "', '".join(constant)
                yield f"'{names}' never varies in {side}, so its score says little. {CHOOSE_SPLIT}"

    def label_counts(self, cases: Sequence[Case]) -> dict[str, int]:
        return {}

    def label_order(self, label: str) -> tuple:
        """A sort key. A group of cases has the highest of their labels."""
        return label != IGNORE, natural(label)

    def label_cells(self, labels: Sequence[str], column: str) -> dict[str, str]:
        return {column: ";".join(labels)}

    @abstractmethod
    def truth(self, labels: Sequence[str]) -> np.ndarray:
        """The labels as numbers, with NaN where they are unknown."""

    # From logits

    def configure(self, train: Train) -> None:
        """Take what the settings say of its loss, besides the function."""

    def losses(self, logits: Tensor, truth: np.ndarray, chosen: Loss | None) -> Tensor:
        """The loss of each case of a batch."""
        return torch.stack([self.loss(*pair, chosen) for pair in zip(logits, truth, strict=True)])

    @abstractmethod
    def loss(self, logits: Tensor, truth: np.ndarray, chosen: Loss | None) -> Tensor:
        """One case's loss: the target's own, unless `train.loss` has `chosen` another."""

    @abstractmethod
    def scores(self, logits: Tensor) -> Tensor:
        """Probabilities or values, from logits whose first dimension is the outputs."""

    @property
    def cutoffs(self) -> np.ndarray:
        """The threshold of each score."""
        return np.full(self.score_count, 0.5)

    @abstractmethod
    def predict(self, record: PooledRecord) -> Prediction: ...

    def threshold_cells(self, record: PooledRecord) -> dict[str, float]:
        """The thresholds at which a case was decided, by class."""
        return {}

    @abstractmethod
    def shown(self, record: PooledRecord) -> Shown: ...

    def contrasts(self) -> dict[str, np.ndarray]:
        """The contributions to draw, by name. Each is a weighted sum of the logits."""
        return dict(zip(self.classes, np.eye(self.logit_count), strict=False))

    # The linear baseline

    @property
    def baseline_outputs(self) -> int:
        """The number of baseline outputs: one for each logit, or one that stands for them all."""
        return self.logit_count

    @abstractmethod
    def baseline_loss(self, outputs: Tensor, truth: Tensor) -> Tensor:
        """The baseline's loss, summed over the cases in the rows. It must be convex."""

    # Scoring

    def scored(self, cases: Sequence[Case], records: Sequence[PooledRecord]) -> Scored:
        """The arrays to score. Each group has the highest truth and its cases' mean scores."""
        groups = defaultdict(list)
        for number, case in enumerate(cases):
            groups[case.group or number].append(number)
        each = groups.values()
        truth = [np.fmax.reduce([self.truth(cases[n].labels) for n in group]) for group in each]
        means = [PooledRecord.mean([records[n] for n in group]) for group in each]
        width = len(truth[0]) if truth else self.score_count
        return Scored(
            np.reshape(truth, (-1, width)),
            np.reshape([record.scores for record in means], (-1, self.score_count)),
            np.reshape([record.thresholds for record in means], (-1, self.score_count)),
        )

    @abstractmethod
    def metrics(self, scored: Scored, full: bool) -> dict[str, float]: ...

    @abstractmethod
    def selection_score(self, row: dict[str, float]) -> float: ...

    def charts(self, scored: Scored, full: bool) -> Sequence[Chart | ConfusionMatrix | None]:
        return []

    def notes(self) -> Iterator[str]:
        yield from ()

    def calibrated(self, scored: Scored) -> Self:
        """The target with the thresholds that these validation cases suggest."""
        return self

    # Ensembles and folds

    def traits(self) -> dict[str, Any]:
        """The properties, besides the classes, that the models of an ensemble must share."""
        return {}

    def merge(self, targets: Sequence[Self]) -> Self:
        return self

    def convert(self, other: Self, record: PooledRecord) -> PooledRecord:
        return record
