"""What the commands need to know of a task."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import pydantic

from gigatrain.config.schema import Data, Train, Translation
from gigatrain.config.spec import RunSpec
from gigatrain.data.cases import Case
from gigatrain.data.columns import TaskColumns
from gigatrain.data.covariates import Covariate
from gigatrain.data.dataset import Dataset
from gigatrain.data.inputs import Input, PreparedImage
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.data.problems import Problems
from gigatrain.data.samples import Sample, ScaledImage
from gigatrain.tasks.charts import Chart, ConfusionMatrix
from gigatrain.tasks.network import Network, Outputs
from gigatrain.tasks.objective import Objective
from gigatrain.tasks.prediction import Inference, Predictor, Result
from gigatrain.tasks.records import Record

R = TypeVar("R", bound=Record)


class Task(pydantic.BaseModel, Generic[R]):
    """The base of all tasks: what is learnt and how it is scored. Its fields are stored."""

    record_type: ClassVar[type[Record]]

    classes: list[str]
    _loss: Any = None  # from train.loss; not stored, so that using a model never runs its code

    # Making a task

    @classmethod
    @abstractmethod
    def columns(cls, name: str, data: Data, translation: Translation) -> TaskColumns:
        """The columns that the task of that name reads from each row."""

    @classmethod
    @abstractmethod
    def from_data(cls, spec: RunSpec, dataset: Dataset, preprocessing: Preprocessing) -> Self:
        """The task with its fields, such as the classes, found from the training cases."""

    @classmethod
    @abstractmethod
    def example(cls, spec: RunSpec, channels: int) -> Self:
        """A typical task, for an estimate without data."""

    @classmethod
    def restore(cls, name: str, classes: list[str], fields: dict[str, Any]) -> Self:
        """The task of that name whose `stored` fields these are."""
        return cls(classes=classes, **fields)

    def stored(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"classes"})

    @abstractmethod
    def choose_loss(self, train: Train) -> None:
        """Take the loss and the class weights that the settings name."""

    @abstractmethod
    def for_table(self, data: Data, translation: Translation) -> Self:
        """The trained task, to be evaluated on the table that these settings describe."""

    # Checking the data

    def check(self, cases: Sequence[Case], problems: Problems) -> None:
        """Report the cases whose labels this task does not know."""

    def warn(
        self,
        dataset: Dataset,
        preprocessing: Preprocessing,
        sample_of: Callable[[Case], Sample],
        thorough: bool,
    ) -> None:
        """Warn of labels that look like a mistake. All ranks call it."""

    def label_counts(self, cases: Sequence[Case]) -> dict[str, int]:
        """The number of cases in each class, if cases have classes."""
        return {}

    # The network

    @property
    @abstractmethod
    def outputs(self) -> Outputs:
        """The outputs that the network must have."""

    @property
    def pools_bags(self) -> bool:
        return False

    @property
    def mask_classes(self) -> list[str]:
        """The classes of a sample's labels, from the background on. Empty if it has none."""
        return []

    @property
    def used_covariates(self) -> Sequence[Covariate]:
        return ()

    def sample(self, case: Case, opened: Input, preprocessing: Preprocessing) -> Sample:
        """The lazy images of one input. Reads only enough to find its background and its range."""
        return Sample(opened.scaled(preprocessing))

    def with_target(
        self, sample: Sample, pool: Sequence[ScaledImage], generator: np.random.Generator | None
    ) -> Sample:
        """The sample with a target from `pool`, if the task draws one. Validation gives None."""
        return sample

    @abstractmethod
    def objective(self, network: Network, spec: RunSpec) -> Objective: ...

    @abstractmethod
    def predictor(self, network: Network, caches_features: bool = False) -> Predictor:
        """The network's predictor. With `caches_features`, frozen features use the disk cache."""

    # Scoring

    @abstractmethod
    def scorer(
        self, case: Case, images: Sequence[PreparedImage]
    ) -> Callable[[Result, Inference], R]:
        """A function from the case's result to its record. Raises if the labels cannot be read."""

    @abstractmethod
    def metrics(self, cases: Sequence[Case], records: Sequence[R], full: bool) -> dict[str, float]:
        """The metrics of validation, or all those of an evaluation.

        NaN stands for an undefined metric. One by class is named `<metric>_<class>`.
        """

    @abstractmethod
    def selection_score(self, row: dict[str, float]) -> float:
        """Ranks an epoch by its row of metrics.csv. Higher is better; with NaN the loss decides."""

    @abstractmethod
    def cells(self, cases: Sequence[Case], records: Sequence[R]) -> dict[str, Any]:
        """The cells of the row for one case, or for a group that is scored as one."""

    def charts(
        self, cases: Sequence[Case], records: Sequence[R], full: bool
    ) -> list[Chart | ConfusionMatrix]:
        """The charts of a run's report, or all those of an evaluation."""
        return []

    def notes(self) -> Iterator[str]:
        """Yield what a reader must know of the metrics."""
        yield from ()

    def calibrated(self, cases: Sequence[Case], records: Sequence[R]) -> tuple[Self, Sequence[R]]:
        """The task and its validation records, with the thresholds that those suggest."""
        return self, records

    # Ensembles and folds

    @abstractmethod
    def traits(self) -> dict[str, Any]:
        """The properties that the models of an ensemble must share."""

    @abstractmethod
    def merge(self, tasks: Sequence[Self]) -> Self:
        """The task of several models together, of which this is the first."""

    def convert(self, other: Self, record: R) -> R:
        """A record of `other`'s model in this task's terms, if those depend on the training set."""
        return record
