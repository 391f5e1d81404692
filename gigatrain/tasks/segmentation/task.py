"""A class for each pixel, by Dice and cross-entropy over the whole image."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor, nn

from gigatrain.config import schema
from gigatrain.config.spec import RunSpec
from gigatrain.data.boxes import place_boxes
from gigatrain.data.cases import Case
from gigatrain.data.class_masks import (
    check_class_masks,
    open_class_masks,
    warn_of_absent_classes,
)
from gigatrain.data.columns import TaskColumns
from gigatrain.data.dataset import Dataset
from gigatrain.data.inputs import Input, PreparedImage
from gigatrain.data.mask_checks import MaskCheck
from gigatrain.data.mask_labels import check_legend
from gigatrain.data.masks import open_mask
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.data.problems import Problems
from gigatrain.data.samples import AsFloats, Sample
from gigatrain.errors import Error
from gigatrain.images.image import Image
from gigatrain.images.masks.boxes import PlacedBoxes
from gigatrain.images.masks.labels import IGNORED
from gigatrain.images.masks.layers import class_counts
from gigatrain.images.masks.matching import Shapes
from gigatrain.images.views.masked import masked_like
from gigatrain.tasks.charts import Chart, ConfusionMatrix, LineChart
from gigatrain.tasks.dense.averaging import MappedOutput
from gigatrain.tasks.dense.outputs import voxel_millilitres
from gigatrain.tasks.dense.task import Dense, DenseObjective
from gigatrain.tasks.lesions import CaseHits, FrocChart, lesion_metrics
from gigatrain.tasks.losses import chosen_loss
from gigatrain.tasks.network import Network, Outputs
from gigatrain.tasks.prediction import Inference, Result
from gigatrain.tasks.records import mean_of_known
from gigatrain.tasks.segmentation import metrics, ranking
from gigatrain.tasks.segmentation.channels import Channels, Exclusive, Independent, Overlapping
from gigatrain.tasks.segmentation.classes import (
    BACKGROUND,
    box_meanings,
    class_file_meanings,
    mask_meanings,
    study_classes,
)
from gigatrain.tasks.segmentation.findings import findings_of, hits_of
from gigatrain.tasks.segmentation.losses import (
    PIXEL_LOSSES,
    DiceAndCrossEntropy,
    SegmentationLoss,
    monai_arguments,
)
from gigatrain.tasks.segmentation.metrics import MaskRecord
from gigatrain.tasks.segmentation.predictor import MaskPredictor

_RARE = -4.0  # the first logit of a class with a file of its own: it has 2% of the pixels


class Segmentation(Dense[MaskRecord]):
    record_type: ClassVar = MaskRecord
    options: ClassVar = frozenset(
        "probabilities mirror windows whole min_size largest tolerance".split()
    )
    skips_blank_windows: ClassVar = True

    numbers: dict[str, int] = {}  # the class of each mask value and annotation name
    legend: dict[str, str] = {}  # the value of each colour and segment name in the training masks
    outside: int = 0  # the class of pixels where no annotation is drawn
    regions: dict[str, list[int]] = {}  # the classes of each, if those are the network's outputs
    values: list[int] = []  # that written masks have for each class, unless they are its number
    own_grid: bool = True  # whether 2D masks and millilitres are on the input's grid, as NIfTI is
    blind_validation: bool = True  # whether validation skips background that has labels, too
    # Whether each class has a mask file and a sigmoid of its own. Labels are then layers, and
    # `numbers` says whether a value in such a file is its class.
    independent: bool = False
    box_numbers: dict[str, int] = {}  # the class of each name in data.boxes

    @property
    def channels(self) -> Channels:
        if self.independent:
            return Independent(len(self.classes) - 1)
        if self.regions:
            return Overlapping(list(self.regions.values()))
        return Exclusive(len(self.classes))

    @property
    def outputs(self) -> Outputs:
        return Outputs(self.channels.count, dense=True, bias=_RARE if self.independent else None)

    @property
    def rare_logits(self) -> tuple[float, ...]:
        """The logits at which every class is rare, as at the start of training."""
        return (0.0,) * self.channels.first_scored + (_RARE,) * len(self.scored)

    @property
    def mask_classes(self) -> list[str]:
        return self.classes

    @property
    def scored(self) -> list[str]:
        """The names of the regions or classes that have metrics."""
        return list(self.regions) or self.classes[1:]

    @property
    def channel_names(self) -> list[str]:
        """The name of each of the network's outputs."""
        return self.classes[: self.channels.first_scored] + self.scored

    def writes_stored_size(self, opened: PreparedImage, labels: bool) -> bool:
        """Whether an image's mask, or else its probabilities, is written on its own grid."""
        if opened.preprocessing.rank == 3 or opened.preprocessing.scale:
            return True
        # Level 0 of a slide can have a thousand times the model's pixels. A mask compresses to
        # almost nothing there, but probabilities would take gigabytes.
        return self.own_grid and (labels or opened.pyramid.kind != "slide")

    @classmethod
    def columns(cls, name: str, data: schema.Data, translation: schema.Translation) -> TaskColumns:
        if isinstance(data.mask, dict):
            return TaskColumns(class_masks=data.mask, annotations="target")
        # A slide with nothing on it has no annotation file.
        files = {"mask": data.mask} if data.mask else {}
        return TaskColumns(files=files, optional_files=("mask",), annotations="target")

    @classmethod
    def restore(cls, name: str, classes: list[str], fields: dict[str, Any]) -> Self:
        from gigatrain.tasks.segmentation.nnunet import NnunetSegmentation  # a subclass

        kind: Any = NnunetSegmentation if "painted" in fields else cls
        return kind(classes=classes, **fields)

    @classmethod
    def example(cls, spec: RunSpec, channels: int) -> Self:
        if isinstance(spec.data.mask, dict):
            return cls(classes=[BACKGROUND, *spec.data.mask], independent=True)
        return cls(classes=["first", "second"])

    @classmethod
    def from_data(cls, spec: RunSpec, dataset: Dataset, preprocessing: Preprocessing) -> Self:
        return cls(**study_classes(spec.data, dataset, preprocessing))

    def _check_files(self, opened: Input, preprocessing: Preprocessing) -> None:
        """Raise unless it is clear what the values of an input's mask files mean."""
        files, pyramid, options = opened.files, opened.pyramid, preprocessing.masks
        if self.independent:
            check_class_masks(files.masks_of(self.scored), pyramid, self.numbers, options)
        else:
            check_legend(self.legend, self.numbers, files.mask, pyramid, options)

    def check(self, cases: Sequence[Case], problems: Problems) -> None:
        if self.independent and not self.box_numbers:
            warn_of_absent_classes(self.scored, cases, problems)

    def choose_loss(self, train: schema.Train) -> None:
        offered, known = {"num_classes": self.channels.count}, self.channel_names
        if (train.loss or "").startswith("monai."):
            offered |= monai_arguments(train.loss_args, self.channels)
            # Its target is one-hot already.
            args = {key: v for key, v in train.loss_args.items() if key != "to_onehot_y"}
            train = train.model_copy(update={"loss_args": args})
        if unknown := sorted(train.class_weights.keys() - set(known)):
            raise Error(f"train.class_weights: '{unknown[0]}' is none of {', '.join(known)}.")
        self._loss = chosen_loss(train, PIXEL_LOSSES, **offered)
        if train.class_weights and self._loss and not isinstance(self._loss, DiceAndCrossEntropy):
            raise Error("train.class_weights cannot reach your own loss. Use train.loss_args.")

    def for_table(self, data: schema.Data, translation: schema.Translation) -> Self:
        if data.boxes:
            return self.model_copy(update=box_meanings(self.classes, data))
        given = set(data.mask) if isinstance(data.mask, dict) else None
        if given != (set(self.scored) if self.independent else None):
            wanted = f"a map with the classes {', '.join(self.scored)}"
            raise Error(
                f"data.mask must be {wanted if self.independent else 'one column or template'}, "
                "to fit the model's classes. Correct it."
            )
        if self.independent:
            return self.model_copy(update=class_file_meanings(data))
        task = self.model_copy(update=mask_meanings(self.classes, data))
        if task.numbers != self.numbers:  # the table's own data.labels says what its values mean
            task.legend = {}
        return task

    def warn(
        self,
        dataset: Dataset,
        preprocessing: Preprocessing,
        sample_of: Callable[[Case], Sample],
        thorough: bool,
    ) -> None:
        check = MaskCheck(dataset, preprocessing, self.classes, self.numbers)
        check.warn(sample_of, thorough)

    def labels_of(
        self, opened: Input, preprocessing: Preprocessing, spacing: tuple[float, ...] | None
    ) -> tuple[Image, PlacedBoxes | None]:
        """An input's labels on the grid of its image at `spacing`, and any boxes that gave them."""
        if not (boxes := opened.files.boxes):
            return self._mask(opened, preprocessing, spacing), None
        placed = place_boxes(
            boxes, opened.pyramid, self.box_numbers, preprocessing.masks, self.outside
        )
        if self.independent:
            return placed.layers(len(self.scored), spacing), placed
        return placed.labels(spacing), placed

    def stored_truth(self, image: PreparedImage) -> tuple[Image, Shapes | None]:
        """An image's labels at its stored size, and its boxes if they can serve as its lesions."""
        self._check_files(image.input, image.preprocessing)
        truth, placed = self.labels_of(image.input, image.preprocessing, None)
        truth.spacing = image.pyramid.view(None).spacing
        return truth, placed.shapes() if placed and not placed.has_ignored else None

    def _mask(
        self, opened: Input, preprocessing: Preprocessing, spacing: tuple[float, ...] | None
    ) -> Image:
        if self.independent:
            files, meaning = opened.files.masks_of(self.scored), (self.numbers, self.outside)
            return open_class_masks(files, opened.pyramid, spacing, *meaning, preprocessing.masks)
        where = opened.files.mask, opened.pyramid, spacing
        return open_mask(*where, self.numbers, self.outside, preprocessing.masks, self.classes)

    def sample(self, case: Case, opened: Input, preprocessing: Preprocessing) -> Sample:
        """The image with its mask. Labels stop skipping only in training, as `predict` has none."""
        opened.view(preprocessing)  # report errors in the image before those in the mask
        labels, placed = self.labels_of(opened, preprocessing, preprocessing.spacing)
        blind = self.blind_validation and case.split != "train"
        kept = None if blind else labels
        source = preprocessing.scaled(opened.pyramid, opened.files.foreground, kept)
        # Skipped background is background in every prediction, so nothing is learnt from it.
        seen = masked_like(source.image, labels, IGNORED)
        may_miss = blind and case.split == "val" and seen is not labels
        counts = class_counts(labels) if may_miss else None
        return Sample(source, seen, label_counts=counts, shapes=placed.shapes() if placed else None)

    def truth(self, sample: Sample) -> Image:
        assert sample.labels is not None
        return AsFloats(sample.labels)

    def objective(self, network: Network, spec: RunSpec) -> DenseObjective:
        train = spec.train
        weights = [train.class_weights.get(name, 1.0) for name in self.channel_names]
        module = SegmentationLoss(
            network.module, self.channels, weights, self._loss, train.deep_supervision
        )
        return DenseObjective(self, module, network.preprocessing, train.backward_samples)

    def predictor(self, network: Network, caches_features: bool = False) -> MaskPredictor:
        return MaskPredictor(self, network.module)

    def to_average(self, network: nn.Module) -> MappedOutput:
        return MappedOutput(network, self.channels.count, self.channels.probabilities)

    def validation_record(self, sample: Sample, totals: np.ndarray) -> MaskRecord:
        """A case's pixel counts. Labelled pixels in skipped background count as missed."""
        correct, predicted, labelled = totals[:, self.channels.first_scored :].astype(float)
        if sample.label_counts is not None:
            counts = [sample.label_counts.get(number, 0) for number in range(IGNORED)]
            labelled = self.channels.membership @ np.array(counts, float)
        return MaskRecord(correct, predicted, labelled)

    def scorer(
        self, case: Case, images: Sequence[PreparedImage]
    ) -> Callable[[Result, Inference], MaskRecord]:
        """A function that scores a result against the whole mask, at the stored resolution."""
        (image,) = images
        return partial(self._measure, image, *self.stored_truth(image))

    def _measure(
        self,
        image: PreparedImage,
        truth: Image,
        shapes: Shapes | None,
        result: Result,
        options: Inference,
    ) -> MaskRecord:
        assert result.prediction.image is not None
        pyramid, channels = image.pyramid, self.channels
        mask = pyramid.oriented(image.restored(result.prediction.image, labels=True))
        voxel = voxel_millilitres(pyramid)
        record = metrics.measure(mask, truth, channels, options.tolerance, voxel)
        if result.probabilities is None:
            return record
        is_restored = self.writes_stored_size(image, labels=False)
        stored = ranking.at_stored_size(result.probabilities, image, is_restored)
        levels = ranking.histograms(pyramid.oriented(stored), truth, channels)
        findings = findings_of(self, image, result.prediction.image, result.probabilities)
        hits = hits_of(findings, truth if shapes is None else shapes, channels, pyramid)
        return replace(record, levels=levels, hits=hits)

    def _hits(self, records: Sequence[MaskRecord]) -> list[CaseHits]:
        """The hits of each case by class. Empty for the records of validation."""
        return [dict(zip(self.scored, r.hits, strict=True)) for r in records if len(r.hits)]

    def _as_metrics(self, overlaps: dict[str, Any]) -> dict[str, float]:
        summary = {kind: mean_of_known(values) for kind, values in overlaps.items()}
        for kind, values in overlaps.items() if len(self.scored) > 1 else ():
            summary |= {f"{kind}_{n}": float(v) for n, v in zip(self.scored, values, strict=True)}
        return summary

    def metrics(
        self, cases: Sequence[Case], records: Sequence[MaskRecord], full: bool
    ) -> dict[str, float]:
        overlaps = metrics.over_cases(records, len(self.scored)) | metrics.aupr(records)
        return self._as_metrics(overlaps | lesion_metrics(self._hits(records)))

    def selection_score(self, row: dict[str, float]) -> float:
        return row["val_dice"]

    def cells(self, cases: Sequence[Case], records: Sequence[MaskRecord]) -> dict[str, Any]:
        (record,) = records
        by_lesion = lesion_metrics(self._hits(records), froc=False)
        return self._as_metrics(record.metrics() | metrics.aupr(records) | by_lesion) | {
            f"{kind}_{name}": float(value)
            for kind, values in record.volumes().items()
            for name, value in zip(self.scored, values, strict=True)
        }

    def charts(
        self, cases: Sequence[Case], records: Sequence[MaskRecord], full: bool
    ) -> list[Chart | ConfusionMatrix]:
        scores, lines = np.transpose([record.metrics()["dice"] for record in records]), {}
        for name, each in zip(self.scored, scores, strict=True):
            known = np.sort(each[~np.isnan(each)]).tolist()
            lines[name] = range(1, len(known) + 1), known
        order = "cases, from worst to best"
        charts = [LineChart("Dice of each case", order, lines, (0, 1), whole_x=True)]
        if (levels := metrics.pooled_levels(records)) is not None:
            curves = ranking.curves(self.scored, levels)
            charts.append(LineChart("Precision over all pixels", "recall", curves, (0, 1)))
        return [*charts, FrocChart(hits)] if (hits := self._hits(records)) else [*charts]

    def traits(self) -> dict[str, Any]:
        names = "classes", "regions", "windows", "values", "independent"
        return {name: getattr(self, name) for name in names}

    def merge(self, tasks: Sequence[Self]) -> Self:
        return self.model_copy(update={"own_grid": any(task.own_grid for task in tasks)})

    def mean_output(self, tasks: Sequence[Self], outputs: Iterable[Tensor]) -> Tensor:
        """The logits of the mean probability."""
        channels = self.channels
        return channels.logits(super().mean_output(tasks, map(channels.probabilities, outputs)))
