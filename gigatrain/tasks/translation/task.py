"""An image for each image: from pairs, from two unpaired sets, or the input itself."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from gigatrain.config import schema
from gigatrain.config.spec import RunSpec
from gigatrain.data.cases import Case
from gigatrain.data.columns import TaskColumns
from gigatrain.data.dataset import Dataset
from gigatrain.data.inputs import Input, PreparedImage
from gigatrain.data.preprocessing import Preprocessing, empty_value
from gigatrain.data.samples import Sample, ScaledImage
from gigatrain.errors import Error
from gigatrain.images.image import Image, pieces, value_range
from gigatrain.images.intensity import Tones
from gigatrain.images.levels.orientation import check_turned_alike
from gigatrain.images.masks.placing import check_place
from gigatrain.models.gan import patch_critic
from gigatrain.tasks import losses
from gigatrain.tasks.dense.averaging import MappedOutput
from gigatrain.tasks.dense.task import Dense, DenseObjective
from gigatrain.tasks.network import Network, Outputs
from gigatrain.tasks.prediction import Inference, Result
from gigatrain.tasks.records import Record, mean_of_known
from gigatrain.tasks.translation.losses import CycleLoss, PairedLoss
from gigatrain.tasks.translation.predictor import TranslationPredictor
from gigatrain.units import format_shape

_LOSSES: losses.Losses = {"l1": losses.l1, "mse": losses.mse, "smooth_l1": losses.smooth_l1}


@dataclass(frozen=True, eq=False)
class PixelErrors(Record):
    """Mean errors, as shares of the range of the targets."""

    absolute: np.ndarray
    squared: np.ndarray


class Translation(Dense[PixelErrors]):
    record_type: ClassVar = PixelErrors
    options: ClassVar = frozenset(("windows", "whole"))
    skips_blank_windows: ClassVar = False

    kind: Literal["paired", "unpaired", "reconstruction"]
    channels: int  # of the targets, like the next two
    dtype: str = "uint8"
    limits: tuple[float, float] = (0, 255)  # the values that the network gives as −1 and 1

    @classmethod
    def columns(cls, name: str, data: schema.Data, translation: schema.Translation) -> TaskColumns:
        kind = translation.kind
        return TaskColumns(
            files={} if kind == "reconstruction" else {"target": data.target},
            optional_files=("image", "target") if kind == "unpaired" else (),
            merge_repeats=False,
        )

    @classmethod
    def from_data(cls, spec: RunSpec, dataset: Dataset, preprocessing: Preprocessing) -> Self:
        task = cls(classes=[], kind=spec.translation.kind, channels=1)

        def target_range(case: Case) -> tuple[int, str, float, float] | None:
            if (
                case.split != "train"
                or (image := task._target(dataset.input(case), preprocessing)) is None
            ):
                return None
            low, high = value_range(image.dtype)
            if image.dtype != np.uint8:  # deep images seldom fill their range
                ends = [(np.nanmin(part), np.nanmax(part)) for _, part in pieces(image)]
                low, high = float(np.nanmin(ends)), float(np.nanmax(ends))
            return image.shape[0], image.dtype.name, low, high

        ranges = list(filter(None, dataset.for_each("Reading targets", target_range).values()))
        if not ranges:
            raise Error(f"{spec.data.table} has no target for training. Check data.target.")
        channels, dtypes, lows, highs = zip(*ranges, strict=True)
        task.channels, task.dtype = channels[0], np.result_type(*set(dtypes)).name
        if "uint8" in dtypes and len(set(dtypes)) > 1:
            raise Error(
                f"Some targets of {spec.data.table} have 8 bits, and some more. Convert them."
            )
        task.limits = min(lows), max(*highs, min(lows) + 1e-6)
        return task

    @classmethod
    def example(cls, spec: RunSpec, channels: int) -> Self:
        return cls(classes=[], kind=spec.translation.kind, channels=channels)

    @property
    def outputs(self) -> Outputs:
        return Outputs(self.channels, dense=True)

    def choose_loss(self, train: schema.Train) -> None:
        self._loss = losses.chosen_loss(train, _LOSSES, num_classes=self.channels)

    @property
    def tones(self) -> Tones:
        return Tones(self.limits[:1], self.limits[1:], clip=False)

    def target_values(self, output: Tensor) -> Tensor:
        """The network's output in the range and dtype of the target files."""
        (low, high), dtype = self.limits, np.dtype(self.dtype)
        values = (output + 1) * ((high - low) / 2) + low
        if dtype.kind != "f":
            values = values.round().clamp(*value_range(dtype))
        return values.to(getattr(torch, dtype.name))

    def to_average(self, network: nn.Module) -> MappedOutput:
        return MappedOutput(network, self.channels)

    @property
    def validates_in_windows(self) -> bool:
        """Whether validation uses windows. Unpaired never does: its cycle chooses no epoch."""
        return bool(self.windows) and self.kind != "unpaired"

    def _target(self, opened: Input, preprocessing: Preprocessing) -> Image | None:
        pyramid = opened.pyramid if self.kind == "reconstruction" else opened.target
        if pyramid and self.kind == "paired" and not pyramid.spacing:
            source = opened.pyramid  # a target of its size has its resolution
            if source.levels[0].shape[1:] == pyramid.levels[0].shape[1:]:
                pyramid = replace(pyramid, override=source.spacing)
        return pyramid.view(preprocessing.spacing) if pyramid else None

    def sample(self, case: Case, opened: Input, preprocessing: Preprocessing) -> Sample:
        """The image with its target. Without an image, the target stands in as an unused source."""
        image = self._target(opened, preprocessing)
        if image is None:
            return super().sample(case, opened, preprocessing)
        assert image._pyramid is not None
        # A MONOCHROME1 target is learnt as it is shown.
        tones = (
            Tones(self.limits[1:], self.limits[:1], clip=False)
            if image._pyramid.inverted
            else self.tones
        )
        target = ScaledImage(image, tones, empty_value(image, tones))
        sample = super().sample(case, opened, preprocessing) if case.paths else Sample(target)
        extent = sample.source.image.shape[1:]
        if (len(image.shape) - 1, image.shape[0]) != (preprocessing.rank, self.channels):
            raise Error(
                f"{image._name} is {format_shape(image.shape)}, and targets have {self.channels} "
                f"channels and {preprocessing.rank} axes. Export them all alike."
            )
        if self.kind == "paired" and image.shape[1:] != extent:
            raise Error(
                f"{image._name} is {format_shape(image.shape[1:])}, and {case.name} is "
                f"{format_shape(extent)}. Register them, or set translation.kind to unpaired."
            )
        if self.kind == "paired" and (file := opened.target):
            check_turned_alike(opened.pyramid, file)
            if preprocessing.millimetres is None or preprocessing.approximate:
                check_place(opened.pyramid, file)
        return replace(sample, target=target)

    def for_table(self, data: schema.Data, translation: schema.Translation) -> Self:
        if translation.kind == "unpaired":
            raise Error(
                "The model was trained without pairs, so there is nothing to compare with. "
                "Give a table of pairs with --data, and translation.kind=paired."
            )
        return self.model_copy(update={"kind": translation.kind})

    def objective(self, network: Network, spec: RunSpec) -> DenseObjective:
        settings, preprocessing = spec.translation, network.preprocessing
        kind = CycleLoss if self.kind == "unpaired" else PairedLoss
        module = kind(network.module, settings, self.channels)
        module.loss, critic_channels = self._loss, [preprocessing.channels + self.channels]
        if self.kind == "unpaired":
            assert network.make_another
            module.reverse = network.make_another(self.channels, preprocessing.channels)
            critic_channels = [preprocessing.channels, self.channels]
        if settings.adversarial:
            module.critics.extend(
                patch_critic(n, settings.critic_width, preprocessing.rank) for n in critic_channels
            )
        return DenseObjective(self, module, preprocessing, spec.train.backward_samples)

    def predictor(self, network: Network, caches_features: bool = False) -> TranslationPredictor:
        return TranslationPredictor(self, network.module)

    def truth(self, sample: Sample) -> Image | None:
        return sample.target.normalized(0.5, 0.5) if sample.target else None

    def with_target(
        self, sample: Sample, pool: Sequence[ScaledImage], generator: np.random.Generator | None
    ) -> Sample:
        if self.kind != "unpaired":
            return sample
        target = pool[int(generator.integers(len(pool)))] if generator else None
        return replace(sample, target=target)

    def validation_record(self, sample: Sample, totals: np.ndarray) -> PixelErrors:
        return PixelErrors(*totals.astype(float))

    def scorer(
        self, case: Case, images: Sequence[PreparedImage]
    ) -> Callable[[Result, Inference], PixelErrors]:
        target = self.sample(case, images[0].input, images[0].preprocessing).target
        assert target is not None
        return partial(_measure, self.limits, target.normalized(0, 1))

    def metrics(
        self, cases: Sequence[Case], records: Sequence[PixelErrors], full: bool
    ) -> dict[str, float]:
        each = [self.cells([], [record]) for record in records]
        return {name: mean_of_known([row[name] for row in each]) for name in self._metric_names}

    @property
    def _metric_names(self) -> tuple[str, str]:
        return ("cycle_mae", "cycle_psnr") if self.kind == "unpaired" else ("mae", "psnr")

    def selection_score(self, row: dict[str, float]) -> float:
        """Minus the MAE, or if unpaired the epoch: a low cycle error proves no good translation."""
        return row["epoch"] if self.kind == "unpaired" else -row["val_mae"]

    def cells(self, cases: Sequence[Case], records: Sequence[PixelErrors]) -> dict[str, Any]:
        (record,) = records
        values = float(record.absolute), -10 * math.log10(max(float(record.squared), 1e-20))
        return dict(zip(self._metric_names, values, strict=True))

    def traits(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("kind", "channels", "dtype", "windows")}

    def merge(self, tasks: Sequence[Self]) -> Self:
        lows, highs = zip(*(task.limits for task in tasks), strict=True)
        return self.model_copy(update={"limits": (min(lows), max(highs))})

    def _scale_of(self, other: Self) -> float:
        return (other.limits[1] - other.limits[0]) / (self.limits[1] - self.limits[0])

    def convert(self, other: Self, record: PixelErrors) -> PixelErrors:
        scale = self._scale_of(other)
        return PixelErrors(record.absolute * scale, record.squared * scale**2)

    def mean_output(self, tasks: Sequence[Self], outputs: Iterable[Tensor]) -> Tensor:
        (low, high), pairs = self.limits, zip(tasks, outputs, strict=True)
        in_our_range = [
            (output + 1) * self._scale_of(task) + (2 * (task.limits[0] - low) / (high - low) - 1)
            for task, output in pairs
        ]
        return super().mean_output(tasks, in_our_range)


def _measure(
    limits: tuple[float, float], target: Image, result: Result, options: Inference
) -> PixelErrors:
    """The mean absolute and squared error. `target` has the `limits` at 0 and 1."""
    assert result.prediction.image is not None
    (low, high), sums = limits, np.zeros(2)
    for region, wanted in pieces(target):
        errors = (result.prediction.image._read(region).astype(float) - low) / (high - low) - wanted
        sums += abs(errors).sum(), np.square(errors).sum()
    return PixelErrors(*sums / math.prod(target.shape))
