"""What the training loop, the report and prediction need to know of a task."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, ClassVar, Self

import numpy as np
import pydantic
from torch import Tensor, nn

from gigatrain.config.schema import Augment, Config
from gigatrain.data.cases import IGNORE, Case
from gigatrain.data.columns import TaskColumns
from gigatrain.data.covariates import Covariate
from gigatrain.data.dataset import Dataset
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.data.problems import Problems
from gigatrain.data.samples import Sample, ScaledImage
from gigatrain.images.image import Image
from gigatrain.tasks.base.charts import Chart, ConfusionMatrix
from gigatrain.tasks.base.losses import Losses, chosen_loss
from gigatrain.tasks.base.prediction import Inference, OpenedImage, Prediction, Predictor, Stream
from gigatrain.text import natural

# Builds another network like the model, given its input and output channels.
NetworkMaker = Callable[[int, int], nn.Module]
# A record is the small array that `Task.loss` gives for a case. Metrics are computed from records.
Records = Sequence[np.ndarray]
# Given the task, the validation cases and their records.
ChartMaker = Callable[[Any, Sequence[Case], Records], Chart | ConfusionMatrix | None]


@dataclass(frozen=True)
class Defaults:
    """A task's choices for what the config leaves open."""

    skip_glass: bool = True  # what `data.background: auto` means for slides
    augmentations: tuple[str, ...] = tuple(Augment.model_fields)  # those that may be on by default
    instance_norm_ranks: tuple[int, ...] = ()  # whole images with so many axes get InstanceNorm
    model_args: Mapping[str, Any] = field(default_factory=dict)
    mean_and_std: tuple[float, float] | None = None  # of the input, in place of the network's own
    lr: float = 1e-3  # for AdamW, without pretrained weights
    beta1: float = 0.9  # for AdamW


class Task(pydantic.BaseModel):
    """Targets, loss and metrics. The fields are stored with a model, so they keep their names."""

    per_pixel: ClassVar[bool] = False  # whether the network gives an output for each pixel
    predictor: ClassVar[type[Predictor]]
    charts: ClassVar[tuple[ChartMaker, ...]] = ()  # what the report shows of the best epoch
    paper_charts: ClassVar[tuple[ChartMaker, ...]] = ()  # what an evaluation shows besides
    shared_fields: ClassVar[tuple[str, ...]] = ("classes",)  # equal in the models of an ensemble
    built_in_losses: ClassVar[Losses] = {}

    classes: list[str]
    # From train.loss. It is not stored, so that using a model never runs the code of its loss.
    _loss: Any = None

    # What the task declares before any data are read

    @classmethod
    def columns(cls, config: Config) -> TaskColumns:
        raise NotImplementedError

    @classmethod
    def defaults(cls, config: Config) -> Defaults:
        return Defaults()

    # Making a task

    @classmethod
    def of(cls, config: Config, dataset: Dataset, preprocessing: Preprocessing) -> Self:
        """The task with its fields, such as the classes, found from the data."""
        raise NotImplementedError

    @classmethod
    def example(cls, config: Config, channels: int) -> Self:
        """A typical task, for an estimate without data."""
        return cls(classes=["first", "second"])

    def for_training(self, config: Config, dataset: Dataset) -> Self:
        """The task from `of`, with what all tasks take from the config alike."""
        self._loss = chosen_loss(config.train, self.built_in_losses, num_classes=self.outputs)
        return self

    def for_table(self, config: Config) -> Self:
        """The trained task, to be evaluated on the table that `config` describes."""
        return self

    @property
    def outputs(self) -> int:
        """The network's output channels."""
        return len(self.classes)

    @property
    def pools_bags(self) -> bool:
        """Whether a case may have several images."""
        return False

    @property
    def used_covariates(self) -> Sequence[Covariate]:
        return ()

    # Checking the data

    def check(self, cases: Sequence[Case], problems: Problems) -> None:
        """Report the cases whose labels this task does not know."""

    def label_warnings(self, cases: Sequence[Case]) -> Iterator[str]:
        """Yield what makes the labels, or their spread over the splits, look like a mistake."""
        yield from ()

    def warn_of_samples(
        self,
        config: Config,
        dataset: Dataset,
        preprocessing: Preprocessing,
        sample_of: Callable[[Case], Sample],
        everything: bool,
    ) -> None:
        """Log warnings that need pixels. All ranks call it. Unless `everything`, be quick."""

    def label_counts(self, cases: Sequence[Case]) -> dict[str, int]:
        """How many cases have each class, if cases have classes."""
        return {}

    # Training

    def sample(self, dataset: Dataset, case: Case, preprocessing: Preprocessing) -> Sample:
        """A case's lazy images. Reads only enough to find the background and the value range."""
        return Sample(preprocessing.scaled(dataset.image(case), case.only_image.foreground))

    def with_target(
        self, sample: Sample, pool: Sequence[ScaledImage], generator: np.random.Generator | None
    ) -> Sample:
        """The sample with a target from `pool`, if the task draws one. Validation gives None."""
        return sample

    def arguments(self, sample: Sample, preprocessing: Preprocessing) -> list[Image]:
        """What the objective is called with."""
        return [sample.source.normalized(preprocessing.mean, preprocessing.std)]

    def objective(
        self, module: nn.Module, make: NetworkMaker, config: Config, preprocessing: Preprocessing
    ) -> nn.Module:
        """The module that is streamed in training. Its outputs must be small."""
        return module

    def check_output(self, shapes: Sequence[tuple[int, ...]], batch: int = 1) -> None:
        """Raise if the objective's outputs have the wrong shapes."""

    def loss(self, output: Any, cases: Sequence[Case]) -> tuple[Tensor, Tensor]:
        """From the objective's output for a batch: losses and records, a row for each case.

        By default, the objective returns one loss and one record, which all its cases share.
        """
        loss, record = output
        return loss.expand(len(cases)), record.expand(len(cases), *record.shape)

    # Validation and scoring

    @property
    def validates_in_windows(self) -> bool:
        """Whether validation calls `validate_in_windows` in place of the objective."""
        return False

    def validate_in_windows(
        self, objective: nn.Module, stream: Stream, arguments: Sequence[Image]
    ) -> Any:
        """The objective's output for an image that is predicted in sliding windows."""
        raise NotImplementedError

    def validation_record(self, sample: Sample, record: np.ndarray) -> np.ndarray:
        """The objective's record, completed with what the objective cannot see of the sample."""
        return record

    def metrics(self, cases: Sequence[Case], records: Records) -> dict[str, float]:
        """NaN stands for an undefined metric. One by class is named `<metric>_<class>`."""
        raise NotImplementedError

    def selection_score(self, row: dict[str, float]) -> float:
        """Ranks an epoch by its row of metrics.csv. Higher is better; with NaN the loss decides."""
        raise NotImplementedError

    def describe(self, case: Case, record: np.ndarray) -> dict[str, Any]:
        """The cells of one case's row in an evaluation."""
        raise NotImplementedError

    def charts_of(
        self,
        cases: Sequence[Case],
        records: Records,
        scorers: Sequence[Self],
        for_paper: bool = False,
    ) -> list[Chart | ConfusionMatrix]:
        """`scorers` are as for `figures`."""
        makers = self.charts + self.paper_charts if for_paper else self.charts
        return [chart for make in makers if (chart := make(self, cases, records))]

    # Evaluations, folds and ensembles. The defaults suit any task whose records can be averaged.

    def reference(self, dataset: Dataset, case: Case, preprocessing: Preprocessing) -> Image:
        """For a per-pixel task: the lazy image that `measure` compares a prediction with."""
        raise NotImplementedError

    def measure(
        self, result: Prediction, opened: OpenedImage, reference: Image, options: Inference
    ) -> np.ndarray:
        """For a per-pixel task: the record of a result of `predict`."""
        raise NotImplementedError

    def with_thresholds(self, cases: Sequence[Case], records: Records) -> Self:
        """The task as it is stored with a model that gave these records in validation."""
        return self

    def with_thresholds_of(self, tasks: Sequence[Self]) -> Self:
        """This task with the mean thresholds of `tasks`, for the mean of their probabilities."""
        return self

    def threshold_cells(self) -> dict[str, float]:
        """For the row of a case that this task's model has scored."""
        return {}

    def figures(
        self, cases: Sequence[Case], records: Records, scorers: Sequence[Self]
    ) -> dict[str, float]:
        """An evaluation's metrics. `scorers` has, for each case, the task of the model that ran."""
        return self.metrics(cases, records)

    def figure_notes(self, scorers: Sequence[Self]) -> Iterator[str]:
        """Yield what a reader must know of those figures."""
        yield from ()

    def as_one(self, cases: Sequence[Case], records: Records) -> tuple[Case, np.ndarray]:
        """A group of `data.score_by` as one case: its highest labels, and its mean record."""
        columns = zip(*(case.labels for case in cases), strict=True)
        labels = tuple(max(column, key=self.label_order) for column in columns)
        return replace(cases[0], labels=labels), np.mean(records, 0)

    def label_order(self, label: str) -> tuple:
        return label != IGNORE, natural(label)

    def joined(self, tasks: Sequence[Self]) -> Self:
        """The task of several models together, of which this is the first."""
        return self.with_thresholds_of(tasks)

    def converted(self, other: Self, record: np.ndarray) -> np.ndarray:
        """A record of `other`'s model in this task's terms, if those depend on the training set."""
        return record

    def mean_output(self, tasks: Sequence[Self], outputs: Iterable[Tensor]) -> Tensor:
        """For a per-pixel task: the output of an ensemble, from those of its networks.

        Each is computed when it is asked for, so that only one is in memory beside the sum.
        """
        return reduce(operator.add, outputs) / len(tasks)


def mean_of_known(values: Sequence[float] | np.ndarray) -> float:
    known = [value for value in values if not np.isnan(value)]
    return float(np.mean(known)) if known else np.nan
