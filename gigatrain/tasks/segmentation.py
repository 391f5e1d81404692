"""A class for each pixel, by Dice and cross-entropy over the whole image."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from gigatrain.config.schema import Config
from gigatrain.data.cases import IGNORE, Case, canonical_label
from gigatrain.data.columns import TaskColumns
from gigatrain.data.dataset import Dataset
from gigatrain.data.mask_checks import MaskCheck
from gigatrain.data.mask_labels import check_legend, study_labels, study_legend
from gigatrain.data.masks import open_mask
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.data.samples import AsFloats, Sample
from gigatrain.errors import Error
from gigatrain.images.image import Image
from gigatrain.images.masks.labels import IGNORED, label_counts
from gigatrain.images.views.masked import masked_like
from gigatrain.tasks.base import dense, mask_metrics
from gigatrain.tasks.base.averaging import output_of
from gigatrain.tasks.base.charts import LineChart
from gigatrain.tasks.base.losses import chosen_loss
from gigatrain.tasks.base.mask_predictor import MaskPredictor, Probabilities
from gigatrain.tasks.base.pixel_classes import Exclusive, Outputs, Overlapping
from gigatrain.tasks.base.pixel_losses import (
    PIXEL_LOSSES,
    DiceAndCrossEntropy,
    monai_arguments,
    own_loss,
)
from gigatrain.tasks.base.prediction import Inference, OpenedImage, Prediction, Stream
from gigatrain.tasks.base.task import Defaults, NetworkMaker, Records, mean_of_known

_BACKGROUND = "background"
_SPECIAL = {"0": 0, _BACKGROUND: 0, IGNORE: IGNORED}


class _Loss(nn.Module):
    """Returns the loss, and each channel's counts of correct, predicted and labelled pixels."""

    weights: Tensor

    def __init__(
        self, module: nn.Module, outputs: Outputs, weights: Sequence[float], loss: Any, deep: bool
    ) -> None:
        super().__init__()
        self.module, self.outputs, self.deep = module, outputs, deep
        self.loss = loss or DiceAndCrossEntropy()
        self.register_buffer("weights", torch.tensor(weights), persistent=False)

    def _loss(self, logits: Tensor, truth: Tensor, known: Tensor) -> Tensor:
        if isinstance(self.loss, DiceAndCrossEntropy):
            return self.loss(logits, truth, known, self.weights, self.outputs)
        return own_loss(self.loss, logits, truth, known, self.outputs)

    def _validated(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        outputs, space = self.outputs, (0, *range(2, logits.ndim))
        truth, known = outputs.truth(labels), labels != IGNORED
        predicted = outputs.truth(outputs.labels(logits)) & known
        counts = [(predicted & truth).sum(space), predicted.sum(space), truth.sum(space)]
        return self._loss(logits, truth, known), torch.stack(counts)

    def of_mean_output(self, probabilities: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return self._validated(self.outputs.logits(probabilities), labels)

    def forward(self, x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        outputs, space = self.outputs, (0, *range(2, x.ndim))
        deep = self.deep and self.training
        logits, *coarser = dense.all_scales(self.module(x), x, outputs.channels, deep)
        if not self.training:
            return self._validated(logits, labels)
        truth, known = outputs.truth(labels), labels != IGNORED
        volumes, loss = truth.sum(space), self._loss(logits, truth, known)
        # Each scale counts half as much as the one before, and the weights add up to 1.
        for level, own in enumerate(coarser, start=1):
            shrunk = dense.shrunk_to(labels, own.shape[2:])
            loss = loss + self._loss(own, outputs.truth(shrunk), shrunk != IGNORED) / 2**level
        return loss / (2 - 0.5 ** len(coarser)) if coarser else loss, volumes


def _dice_chart(task: "Segmentation", cases: Sequence[Case], records: Records) -> LineChart:
    scores, lines = np.transpose([task.scores(record)["dice"] for record in records]), {}
    for name, each in zip(task.scored, scores, strict=True):
        known = np.sort(each[~np.isnan(each)]).tolist()
        lines[name] = range(1, len(known) + 1), known
    return LineChart("Dice of each case", "cases, from worst to best", lines, (0, 1), whole_x=True)


class Segmentation(dense.Dense):
    predictor: ClassVar = MaskPredictor
    shared_fields: ClassVar = "classes", "regions", "windows", "values"
    charts: ClassVar = (_dice_chart,)
    built_in_losses: ClassVar = PIXEL_LOSSES

    numbers: dict[str, int] = {}  # the class of each mask value and annotation name
    legend: dict[str, str] = {}  # the value of each colour and segment name in the training masks
    outside: int = 0  # the class of pixels where no annotation is drawn
    regions: dict[str, list[int]] = {}  # the classes of each, if those are the network's outputs
    values: list[int] = []  # that written masks have for each class, unless they are its number
    own_grid: bool = False  # whether 2D masks and millilitres are on the input's grid, as NIfTI is
    blind_validation: bool = False  # whether validation skips background that has labels, too

    @property
    def channels(self) -> Outputs:
        if self.regions:
            return Overlapping(list(self.regions.values()))
        return Exclusive(len(self.classes))

    @property
    def outputs(self) -> int:
        return self.channels.channels

    @property
    def scored(self) -> list[str]:
        """The names of what has metrics."""
        return list(self.regions) or self.classes[1:]

    @classmethod
    def columns(cls, config: Config) -> TaskColumns:
        # A slide with nothing on it has no annotation file.
        return TaskColumns(files={"mask": config.data.mask}, optional_files=("mask",))

    @classmethod
    def defaults(cls, config: Config) -> Defaults:
        return Defaults(instance_norm_ranks=(3,))

    @classmethod
    def of(cls, config: Config, dataset: Dataset, preprocessing: Preprocessing) -> Self:
        names = study_labels(_given_labels(config), dataset, preprocessing)
        classes = [
            _BACKGROUND,
            *dict.fromkeys(n for n in names.values() if n.lower() not in _SPECIAL),
        ]
        if not 1 < len(classes) <= IGNORED:
            raise Error(
                f"The masks of {config.data.table} have {len(classes) - 1} classes besides the "
                f"background, and there must be 1 to {IGNORED - 1}. Check data.mask and labels."
            )
        task = cls(classes=classes, own_grid=True, blind_validation=True)
        task = task._with_mapping(names, config)
        task.values = _label_values(task.numbers, len(classes))
        task.legend = study_legend(_given_labels(config), dataset, preprocessing)
        task.regions = {
            name: task._members(name, given) for name, given in (config.data.regions or {}).items()
        }
        for name in config.train.class_weights.keys() - set(known := task.regions or classes):
            raise Error(f"train.class_weights: '{name}' is none of {', '.join(known)}.")
        return task

    def _members(self, region: str, given: Sequence[str]) -> list[int]:
        known = {name: n for n, name in enumerate(self.classes)} | self.numbers
        for name in map(canonical_label, given):
            if known.get(name, 0) in (0, IGNORED):
                raise Error(
                    f"data.regions: '{name}' of {region} is no class or mask value of the "
                    f"foreground, which has {', '.join(self.classes[1:])}. Correct it, or add it "
                    "to data.labels."
                )
        return sorted({known[canonical_label(name)] for name in given})

    def for_training(self, config: Config, dataset: Dataset) -> Self:
        settings, offered = config.train, {"num_classes": self.outputs}
        if (settings.loss or "").startswith("monai."):
            offered |= monai_arguments(settings.loss_args, self.channels)
            # Its target is one-hot already.
            args = {key: v for key, v in settings.loss_args.items() if key != "to_onehot_y"}
            settings = settings.model_copy(update={"loss_args": args})
        self._loss = chosen_loss(settings, self.built_in_losses, **offered)
        return self

    def _with_mapping(self, names: dict[str, str], config: Config) -> Self:
        for name in set(names.values()) - set(self.classes):
            if name.lower() not in _SPECIAL:
                raise Error(f"data.labels: '{name}' is none of {', '.join(self.classes)}.")
        numbers = {
            key: self.classes.index(name) if name in self.classes else _SPECIAL[name.lower()]
            for key, name in names.items()
        }
        return self.model_copy(
            update={"numbers": numbers or self.numbers, "outside": _SPECIAL[config.data.outside]}
        )

    def for_table(self, config: Config) -> Self:
        task = self._with_mapping(_given_labels(config), config)
        if task.numbers != self.numbers:  # the table's own data.labels says what its values mean
            task.legend = {}
        return task

    def warn_of_samples(
        self,
        config: Config,
        dataset: Dataset,
        preprocessing: Preprocessing,
        sample_of: Callable[[Case], Sample],
        everything: bool,
    ) -> None:
        check = MaskCheck(dataset, preprocessing, self.classes, self.numbers)
        check.warn(sample_of, everything)

    def _mask(
        self,
        dataset: Dataset,
        case: Case,
        preprocessing: Preprocessing,
        spacing: tuple[float, ...] | None,
    ) -> Image:
        """The class numbers of a case's mask file, on the grid of its image at `spacing`."""
        return open_mask(
            case.only_image.mask,
            dataset.image(case),
            spacing,
            self.numbers,
            self.outside,
            preprocessing.masks,
            self.classes,
        )

    def sample(self, dataset: Dataset, case: Case, preprocessing: Preprocessing) -> Sample:
        """Labels keep foreground from being skipped only in training, as `predict` has none."""
        pyramid = dataset.image(case)
        preprocessing.view(pyramid)  # report errors in the image before those in the mask
        labels = self._mask(dataset, case, preprocessing, preprocessing.spacing)
        blind = self.blind_validation and case.split != "train"
        source = preprocessing.scaled(
            pyramid, case.only_image.foreground, None if blind else labels
        )
        # Skipped background is background in every prediction, so nothing is learnt from it.
        seen = masked_like(source.image, labels, IGNORED)
        may_miss = blind and case.split == "val" and seen is not labels
        return Sample(source, seen, label_counts=label_counts(labels) if may_miss else None)

    def validation_record(self, sample: Sample, record: np.ndarray) -> np.ndarray:
        """Labelled pixels in skipped background count as missed."""
        if sample.label_counts is None:
            return record
        counts = [sample.label_counts.get(number, 0) for number in range(IGNORED)]
        return np.stack([*record[:2], mask_metrics.membership(self.channels) @ counts])

    def averaged_output(
        self, module: nn.Module, stream: Stream, image: Image, options: Inference
    ) -> Image:
        return output_of(stream(Probabilities(module, self.channels)), image, options)

    def objective(
        self, module: nn.Module, make: NetworkMaker, config: Config, preprocessing: Preprocessing
    ) -> nn.Module:
        weights = config.train.class_weights
        if weights and self._loss and not isinstance(self._loss, DiceAndCrossEntropy):
            raise Error("train.class_weights cannot reach your own loss. Use train.loss_args.")
        each = [weights.get(name, 1.0) for name in self.regions or self.classes]
        deep = config.train.deep_supervision
        deep = bool(config.model.args.get("deep_supervision")) if deep is None else deep
        return _Loss(module, self.channels, each, self._loss, deep)

    def arguments(self, sample: Sample, preprocessing: Preprocessing) -> list[Image]:
        assert sample.labels is not None
        return [*super().arguments(sample, preprocessing), AsFloats(sample.labels)]

    def _as_metrics(self, overlaps: dict[str, Any]) -> dict[str, float]:
        found = {kind: mean_of_known(values) for kind, values in overlaps.items()}
        for kind, values in overlaps.items() if len(self.scored) > 1 else ():
            found |= {f"{kind}_{n}": float(v) for n, v in zip(self.scored, values, strict=True)}
        return found

    def scores(self, record: np.ndarray) -> dict[str, np.ndarray]:
        return mask_metrics.of_case(record[..., self.channels.first_scored :])

    def reference(self, dataset: Dataset, case: Case, preprocessing: Preprocessing) -> Image:
        """The whole mask at the image's stored resolution."""
        pyramid = dataset.image(case)
        check_legend(self.legend, self.numbers, case.only_image.mask, pyramid, preprocessing.masks)
        mask = self._mask(dataset, case, preprocessing, None)
        mask.spacing = pyramid.view(None).spacing
        return mask

    def measure(
        self, result: Prediction, opened: OpenedImage, reference: Image, options: Inference
    ) -> np.ndarray:
        assert result.image is not None
        mask = opened.pyramid.oriented(opened.restored(result.image, labels=True))
        voxel = dense.voxel_millilitres(opened.pyramid)
        return mask_metrics.record(mask, reference, self.channels, options.tolerance, voxel)

    def metrics(self, cases: Sequence[Case], records: Records) -> dict[str, float]:
        each = np.array(records, float) if len(records) else np.zeros((0, 3, self.outputs))
        return self._as_metrics(mask_metrics.of_cases(each[..., self.channels.first_scored :]))

    def selection_score(self, row: dict[str, float]) -> float:
        return row["val_dice"]

    def describe(self, case: Case, record: np.ndarray) -> dict[str, Any]:
        volumes = mask_metrics.volumes(record[..., self.channels.first_scored :])
        return self._as_metrics(self.scores(record)) | {
            f"{kind}_{name}": float(value)
            for kind, values in volumes.items()
            for name, value in zip(self.scored, values, strict=True)
        }

    def joined(self, tasks: Sequence[Self]) -> Self:
        return self.model_copy(update={"own_grid": any(task.own_grid for task in tasks)})

    def mean_output(self, tasks: Sequence[Self], outputs: Iterable[Tensor]) -> Tensor:
        """The logits of the mean probability."""
        channels = self.channels
        return channels.logits(super().mean_output(tasks, map(channels.probabilities, outputs)))


def _label_values(numbers: dict[str, int], count: int) -> list[int]:
    """The value of each class in the user's masks. The list is empty if they are 0, 1, 2 and so on.

    Of several values, a class takes the first. One that has only names or colours takes the lowest
    value that means nothing else.
    """
    meanings = {0: 0} | {int(k): n for k, n in numbers.items() if re.fullmatch(r"-?\d+", k)}
    firsts = {number: value for value, number in reversed(meanings.items())}
    free = (value for value in itertools.count() if value not in meanings)
    values = [firsts[number] if number in firsts else next(free) for number in range(count)]
    return [] if values == list(range(count)) else values


def _given_labels(config: Config) -> dict[str, str]:
    return {
        canonical_label(key): canonical_label(name)
        for key, name in (config.data.labels or {}).items()
    }


TASK = Segmentation
