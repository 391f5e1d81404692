"""The records and metrics of segmentation. Each array has a value for each class or region."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gigatrain.images.image import Image, pieces
from gigatrain.images.masks.comparing import compare
from gigatrain.images.masks.labels import IGNORED
from gigatrain.images.masks.matching import Hits
from gigatrain.tasks.records import Record
from gigatrain.tasks.segmentation.channels import Channels, Exclusive, Independent
from gigatrain.tasks.segmentation.ranking import average_precision


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole, whole, np.nan)


@dataclass(frozen=True, eq=False)
class MaskRecord(Record):
    """The counts of correct, predicted and labelled pixels."""

    correct: np.ndarray
    predicted: np.ndarray
    labelled: np.ndarray
    # The `histograms` of the probabilities, and the hits of the findings. Validation has neither.
    levels: np.ndarray = field(default_factory=lambda: np.zeros(0), kw_only=True)
    hits: Sequence[Hits] = field(default=(), kw_only=True)

    def metrics(self) -> dict[str, np.ndarray]:
        """Dice and IoU, which are NaN for a class that is neither labelled nor predicted."""
        correct, both = self.correct, self.predicted + self.labelled
        return {"dice": _ratio(2 * correct, both), "iou": _ratio(correct, both - correct)}

    def volumes(self) -> dict[str, np.ndarray]:
        return {}


@dataclass(frozen=True, eq=False)
class VolumeRecord(MaskRecord):
    """The record of an evaluated volume, with the metrics of its surfaces."""

    hd95: np.ndarray
    surface_dice: np.ndarray
    voxel: np.ndarray  # in mL

    def metrics(self) -> dict[str, np.ndarray]:
        error = abs(self.predicted - self.labelled) * self.voxel
        return super().metrics() | {
            "hd95": self.hd95,
            "surface_dice": self.surface_dice,
            "volume_error": np.where(self.predicted + self.labelled, error, np.nan),
        }

    def volumes(self) -> dict[str, np.ndarray]:
        return {
            "predicted_ml": self.predicted * self.voxel,
            "labelled_ml": self.labelled * self.voxel,
        }


def measure(
    prediction: Image, truth: Image, channels: Channels, tolerance: float, voxel: float = math.nan
) -> MaskRecord:
    """The record of two label images on one grid, which are read piece by piece.

    For volumes, `tolerance` is that of the surface Dice, and `voxel` the mL of a voxel.
    """
    if isinstance(channels, Independent):
        counts = _layer_counts(prediction, truth)
    else:
        members, pairs = channels.membership, _confusion(prediction, truth)[:IGNORED, :IGNORED]
        sums = (members @ pairs * members).sum(1), members @ pairs.sum(0), members @ pairs.sum(1)
        counts = np.array(sums, float)
    if len(truth.shape) == 3:
        return MaskRecord(*counts)
    if isinstance(channels, Exclusive):
        surfaces = np.stack(compare(prediction, truth, channels.count - 1, tolerance))
    else:
        regions = zip(channels.layers(prediction), channels.layers(truth), strict=True)
        surfaces = np.hstack([np.stack(compare(*pair, 1, tolerance)) for pair in regions])
    return VolumeRecord(*np.vstack([counts, surfaces, np.full(counts.shape[1], voxel)]))


def _layer_counts(prediction: Image, truth: Image) -> np.ndarray:
    """The numbers of correct, predicted and labelled pixels in each layer."""
    counts = np.zeros((3, truth.shape[0]))
    for region, labels in pieces(truth):
        predicted, labelled = (prediction._read(region) == 1) & (labels != IGNORED), labels == 1
        for row, masks in zip(counts, (predicted & labelled, predicted, labelled), strict=True):
            row += list(map(np.count_nonzero, masks))
    return counts


def _confusion(prediction: Image, truth: Image) -> np.ndarray:
    """The number of pixels of each label (a row) and each prediction (a column)."""
    counts = np.zeros(256 * 256, np.int64)
    for region, labels in pieces(truth):
        predicted = prediction._read(region)
        if np.ptp(labels) == np.ptp(predicted) == 0:  # most of a slide, and much faster
            counts[256 * labels.item(0) + predicted.item(0)] += labels.size
        else:
            pairs = labels.astype(np.uint16) << 8 | predicted
            counts += np.bincount(pairs.ravel(), minlength=len(counts))
    return counts.reshape(256, 256)


def pooled_levels(records: Sequence[MaskRecord]) -> np.ndarray | None:
    """The histograms of all the cases' pixels together, if the records have any."""
    if not records or not all(record.levels.size for record in records):
        return None
    total = np.zeros(records[0].levels.shape, np.int64)
    for record in records:
        total += record.levels
    return total


def aupr(records: Sequence[MaskRecord]) -> dict[str, np.ndarray]:
    """Each class's AUPR over the pixels of all cases. Empty for the records of validation."""
    levels = pooled_levels(records)
    return {} if levels is None else {"aupr": average_precision(levels)}


def over_cases(records: Sequence[MaskRecord], count: int) -> dict[str, np.ndarray]:
    """Each metric's mean over the cases that define it. There are `count` classes or regions."""
    records = records or [MaskRecord(*np.zeros((3, count)))]
    kind, fields = type(records[0]), vars(records[0]).keys() - {"levels", "hits"}
    stacked: dict[str, Any] = {
        name: np.array([getattr(record, name) for record in records]) for name in fields
    }
    return {
        name: _ratio(np.nansum(v, 0), np.isfinite(v).sum(0))
        for name, v in kind(**stacked).metrics().items()
    }
