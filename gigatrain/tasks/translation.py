"""An image for each image: from pairs, from two unpaired sets, or the input itself."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from gigatrain.config import schema
from gigatrain.data.cases import Case
from gigatrain.data.columns import TaskColumns
from gigatrain.data.dataset import Dataset
from gigatrain.data.preprocessing import Preprocessing, empty_value
from gigatrain.data.samples import Sample, ScaledImage
from gigatrain.errors import Error
from gigatrain.images import preview
from gigatrain.images.image import Image, Region, View, pieces, value_range
from gigatrain.images.intensity import Tones
from gigatrain.images.levels.orientation import check_turned_alike
from gigatrain.images.masks.placing import check_place
from gigatrain.images.writers import write_ome_tiff
from gigatrain.models.gan import patch_critic
from gigatrain.tasks.base import dense, losses
from gigatrain.tasks.base.averaging import output_of
from gigatrain.tasks.base.prediction import (
    Inference,
    OpenedImage,
    Prediction,
    Stream,
    Writer,
    save_preview,
)
from gigatrain.tasks.base.task import Defaults, NetworkMaker, Records, mean_of_known
from gigatrain.units import format_shape

_UNPAIRED_ADVERSARIAL = 0.1
_BOTTLENECK = 8  # channels of an autoencoder, at a quarter of the resolution


def _adversarial_weight(settings: schema.Translation) -> float:
    if settings.adversarial is not None:
        return settings.adversarial
    return _UNPAIRED_ADVERSARIAL if settings.kind == "unpaired" else 0.0


def _gan_loss(critic: nn.Module, real: Tensor, fake: Tensor, weight: float) -> Tensor:
    """The sum of the generator's and the critic's least-squares losses.

    Each has a gradient only for its own network, so one backward pass trains both.
    """
    frozen = {name: value.detach() for name, value in critic.named_parameters()}
    generator_loss = (torch.func.functional_call(critic, frozen, fake).float() - 1).square().mean()
    critic_errors = critic(real).float() - 1, critic(fake.detach()).float()
    return weight * (generator_loss + sum(error.square().mean() for error in critic_errors) / 2)


class _Objective(nn.Module):
    def __init__(self, module: nn.Module, settings: schema.Translation, channels: int) -> None:
        super().__init__()
        self.module, self.channels, self.squared = module, channels, settings.loss == "mse"
        self.weight, self.identity = _adversarial_weight(settings), settings.identity
        self.critics = nn.ModuleList()
        self.loss: losses.Loss | None = None  # from train.loss

    def distance(self, a: Tensor, b: Tensor) -> Tensor:
        if self.loss is not None:
            return self.loss(a, b.to(a.dtype)).mean()
        return ((a - b).square() if self.squared else (a - b).abs()).mean()

    @staticmethod
    def errors(a: Tensor, b: Tensor) -> Tensor:
        """The mean absolute and squared error, as shares of the range from −1 to 1."""
        difference = (a.detach() - b) / 2
        return torch.stack([difference.abs().mean(), difference.square().mean()])


class _Paired(_Objective):
    def of_mean_output(self, fake: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return self.distance(fake, y), self.errors(fake, y)

    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        fake = dense.dense_output(self.module(x), x, self.channels)
        loss = self.distance(fake, y)
        if self.training:
            for critic in self.critics:
                pairs = torch.cat([x, y], 1), torch.cat([x, fake], 1)
                loss = loss + _gan_loss(critic, *pairs, self.weight)
        return loss, self.errors(fake, y)


class _Cycle(_Objective):
    """CycleGAN (Zhu et al., 2017), without the pool of earlier fakes."""

    reverse: nn.Module

    def forward(self, x: Tensor, y: Tensor | None = None) -> tuple[Tensor, Tensor]:
        def translate(image: Tensor) -> Tensor:
            return dense.dense_output(self.module(image), image, self.channels)

        def translate_back(image: Tensor) -> Tensor:
            return dense.dense_output(self.reverse(image), image, x.shape[1])

        cycled = translate_back(fake_y := translate(x))
        loss = self.distance(cycled, x)
        if y is not None:
            loss = loss + self.distance(translate(fake_x := translate_back(y)), y)
            for critic, real, fake in zip(self.critics, (x, y), (fake_x, fake_y), strict=False):
                loss = loss + _gan_loss(critic, real, fake, self.weight)
            if self.identity and x.shape[1] == y.shape[1]:
                identity_loss = self.distance(translate(y), y) + self.distance(translate_back(x), x)
                loss = loss + self.identity * identity_loss
        return loss, self.errors(cycled, x)


class _Output(nn.Module):
    """Returns the network's output, and a mean that shows whether it is finite."""

    def __init__(self, module: nn.Module, task: "Translation") -> None:
        super().__init__()
        self.module, self.task = module, task

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        output = dense.dense_output(self.module(x), x, self.task.channels)
        return self.result(output), output.mean()

    def result(self, output: Tensor) -> Tensor:
        return output


class _TargetValues(_Output):
    def result(self, output: Tensor) -> Tensor:
        return self.task.target_values(output)


class _AsTargetValues(View):
    """An averaged output in the range and dtype of the target files."""

    def __init__(self, output: Image, task: "Translation") -> None:
        super().__init__(output, dtype=task.dtype)
        self._task = task

    def _read(self, region: Region) -> np.ndarray:
        return self._task.target_values(torch.from_numpy(self._source._read(region))).numpy()


class _Predictor(dense.DensePredictor["Translation"]):
    has_values = False

    def file_names(self, rank: int) -> list[str]:
        return ["translated.ome.tif"] if rank == 2 else ["translated.ome.tif", "translated.nii.gz"]

    def predict(
        self, module: nn.Module, stream: Stream, opened: OpenedImage, files: bool
    ) -> tuple[Prediction, Writer]:
        task, image = self.task, opened.normalized
        if self.options.windows:
            image = _AsTargetValues(task.averaged_output(module, stream, image, self.options), task)
        else:
            image = output_of(stream(_TargetValues(module, task)), image, self.options)
        return Prediction(image=image), partial(self._write, image, opened)

    def _write(self, image: Image, opened: OpenedImage, folder: Path) -> None:
        write_ome_tiff(folder / "translated.ome.tif", image, False, opened.name)
        if opened.preprocessing.rank == 3:
            restored = opened.restored(image, labels=False)
            dense.write_volume(folder / "translated.nii.gz", restored, opened.pyramid)
        backdrop = preview.Backdrop(opened.pyramid, opened.scaled.image, opened.scaled.tones)
        right = backdrop.picture(image, replace(self.task.tones, clip=True))
        save_preview(folder, preview.page(opened.name, backdrop.plain, right, "Translated"))


class Translation(dense.Dense):
    predictor: ClassVar = _Predictor
    shared_fields: ClassVar = "kind", "channels", "dtype", "windows"
    built_in_losses: ClassVar = {"l1": losses.l1, "mse": losses.mse, "smooth_l1": losses.smooth_l1}

    kind: Literal["paired", "unpaired", "reconstruction"]
    channels: int  # of the targets, like the next two
    dtype: str = "uint8"
    limits: tuple[float, float] = (0, 255)  # the values that the network gives as −1 and 1

    @classmethod
    def columns(cls, config: schema.Config) -> TaskColumns:
        kind = config.translation.kind
        return TaskColumns(
            files={} if kind == "reconstruction" else {"target": config.data.target},
            optional_files=("image", "target") if kind == "unpaired" else (),
            merge_repeats=False,
        )

    @classmethod
    def defaults(cls, config: schema.Config) -> Defaults:
        defaults = Defaults(
            skip_glass=False,
            augmentations=("flip", "turn"),  # others would change the colour or sharpness to learn
            instance_norm_ranks=(2, 3),
            mean_and_std=None if config.model.pretrained else (0.5, 0.5),
        )
        if config.translation.kind == "reconstruction":
            args = {"bottleneck": _BOTTLENECK} if config.model.name == "generator" else {}
            defaults = replace(defaults, instance_norm_ranks=(), model_args=args)
        if _adversarial_weight(config.translation):
            # A lower rate and beta1 stabilise GAN training.
            defaults = replace(defaults, lr=2e-4, beta1=0.5)
        return defaults

    @classmethod
    def of(cls, config: schema.Config, dataset: Dataset, preprocessing: Preprocessing) -> Self:
        task = cls(classes=[], kind=config.translation.kind, channels=1)

        def target_range(case: Case) -> tuple[int, str, float, float] | None:
            if (
                case.split != "train"
                or (image := task._target(dataset, case, preprocessing)) is None
            ):
                return None
            low, high = value_range(image.dtype)
            if image.dtype != np.uint8:  # deep images seldom fill their range
                ends = [(np.nanmin(part), np.nanmax(part)) for _, part in pieces(image)]
                low, high = float(np.nanmin(ends)), float(np.nanmax(ends))
            return image.shape[0], image.dtype.name, low, high

        found = list(filter(None, dataset.for_each("Reading targets", target_range).values()))
        if not found:
            raise Error(f"{config.data.table} has no target for training. Check data.target.")
        channels, dtypes, lows, highs = zip(*found, strict=True)
        task.channels, task.dtype = channels[0], np.result_type(*set(dtypes)).name
        if "uint8" in dtypes and len(set(dtypes)) > 1:
            raise Error(
                f"Some targets of {config.data.table} have 8 bits, and some more. Convert them."
            )
        task.limits = min(lows), max(*highs, min(lows) + 1e-6)
        return task

    @classmethod
    def example(cls, config: schema.Config, channels: int) -> Self:
        return cls(classes=[], kind=config.translation.kind, channels=channels)

    @property
    def outputs(self) -> int:
        return self.channels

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

    def averaged_output(
        self, module: nn.Module, stream: Stream, image: Image, options: Inference
    ) -> Image:
        return output_of(stream(_Output(module, self)), image, options, skip_blank=False)

    @property
    def validates_in_windows(self) -> bool:
        """Without pairs, validation has only the cycle, which chooses no epoch."""
        return bool(self.windows) and self.kind != "unpaired"

    def _target(self, dataset: Dataset, case: Case, preprocessing: Preprocessing) -> Image | None:
        pyramid = dataset.image(case) if self.kind == "reconstruction" else dataset.target(case)
        if pyramid and self.kind == "paired" and not pyramid.spacing:
            source = dataset.image(case)  # a target of its size has its resolution
            if source.levels[0].shape[1:] == pyramid.levels[0].shape[1:]:
                pyramid = replace(pyramid, override=source.spacing)
        return pyramid.view(preprocessing.spacing) if pyramid else None

    def sample(self, dataset: Dataset, case: Case, preprocessing: Preprocessing) -> Sample:
        """In a row without an image, the target stands in for the source, which is never used."""
        image = self._target(dataset, case, preprocessing)
        if image is None:
            return super().sample(dataset, case, preprocessing)
        assert image._pyramid is not None
        # A MONOCHROME1 target is learnt as it is shown.
        tones = (
            Tones(self.limits[1:], self.limits[:1], clip=False)
            if image._pyramid.inverted
            else self.tones
        )
        target = ScaledImage(image, tones, empty_value(image, tones))
        sample = super().sample(dataset, case, preprocessing) if case.paths else Sample(target)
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
        if self.kind == "paired" and (file := dataset.target(case)):
            check_turned_alike(dataset.image(case), file)
            if preprocessing.spacing is None or preprocessing.approximate:
                check_place(dataset.image(case), file)
        return replace(sample, target=target)

    def for_table(self, config: schema.Config) -> Self:
        if config.translation.kind == "unpaired":
            raise Error(
                "The model was trained without pairs, so there is nothing to compare with. "
                "Give a table of pairs with --data, and translation.kind=paired."
            )
        return self.model_copy(update={"kind": config.translation.kind})

    def objective(
        self,
        module: nn.Module,
        make: NetworkMaker,
        config: schema.Config,
        preprocessing: Preprocessing,
    ) -> nn.Module:
        settings, critic_channels = config.translation, [preprocessing.channels + self.channels]
        objective = (_Cycle if self.kind == "unpaired" else _Paired)(
            module, settings, self.channels
        )
        objective.loss = self._loss
        if self.kind == "unpaired":
            objective.reverse = make(self.channels, preprocessing.channels)
            critic_channels = [preprocessing.channels, self.channels]
        if objective.weight:
            objective.critics.extend(
                patch_critic(n, settings.critic_width, preprocessing.rank) for n in critic_channels
            )
        return objective

    def arguments(self, sample: Sample, preprocessing: Preprocessing) -> list[Image]:
        target = [sample.target.normalized(0.5, 0.5)] if sample.target else []
        return [*super().arguments(sample, preprocessing), *target]

    def with_target(
        self, sample: Sample, pool: Sequence[ScaledImage], generator: np.random.Generator | None
    ) -> Sample:
        if self.kind != "unpaired":
            return sample
        target = pool[int(generator.integers(len(pool)))] if generator else None
        return replace(sample, target=target)

    def reference(self, dataset: Dataset, case: Case, preprocessing: Preprocessing) -> Image:
        """The target, with `limits` at 0 and 1."""
        target = self.sample(dataset, case, preprocessing).target
        assert target is not None
        return target.normalized(0, 1)

    def measure(
        self, result: Prediction, opened: OpenedImage, reference: Image, options: Inference
    ) -> np.ndarray:
        assert result.image is not None
        (low, high), sums = self.limits, np.zeros(2)
        for region, target in pieces(reference):
            errors = (result.image._read(region).astype(float) - low) / (high - low) - target
            sums += abs(errors).sum(), np.square(errors).sum()
        return sums / math.prod(reference.shape)

    def metrics(self, cases: Sequence[Case], records: Records) -> dict[str, float]:
        each = [self.describe(*pair) for pair in zip(cases, records, strict=True)]
        return {name: mean_of_known([row[name] for row in each]) for name in self._metric_names}

    @property
    def _metric_names(self) -> tuple[str, str]:
        return ("cycle_mae", "cycle_psnr") if self.kind == "unpaired" else ("mae", "psnr")

    def selection_score(self, row: dict[str, float]) -> float:
        """Unpaired training keeps the last epoch: a low cycle error proves no good translation."""
        return row["epoch"] if self.kind == "unpaired" else -row["val_mae"]

    def describe(self, case: Case, record: np.ndarray) -> dict[str, Any]:
        figures = float(record[0]), -10 * float(np.log10(max(record[1], 1e-20)))
        return dict(zip(self._metric_names, figures, strict=True))

    def joined(self, tasks: Sequence[Self]) -> Self:
        lows, highs = zip(*(task.limits for task in tasks), strict=True)
        return self.model_copy(update={"limits": (min(lows), max(highs))})

    def _scale_of(self, other: Self) -> float:
        return (other.limits[1] - other.limits[0]) / (self.limits[1] - self.limits[0])

    def converted(self, other: Self, record: np.ndarray) -> np.ndarray:
        """Errors are shares of the range of a model's own targets."""
        return record * self._scale_of(other) ** np.array([1, 2])

    def mean_output(self, tasks: Sequence[Self], outputs: Iterable[Tensor]) -> Tensor:
        (low, high), pairs = self.limits, zip(tasks, outputs, strict=True)
        in_our_range = [
            (output + 1) * self._scale_of(task) + (2 * (task.limits[0] - low) / (high - low) - 1)
            for task, output in pairs
        ]
        return super().mean_output(tasks, in_our_range)


TASK = Translation
