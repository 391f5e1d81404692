"""The metrics of segmentation, from records that have a column for each class or region.

A record's first rows count the correct, predicted and labelled pixels. That of an evaluated volume
goes on with the rest of `Agreement`, and the mL of a voxel.
"""

import math

import numpy as np
import torch

from gigatrain.images.image import Image, pieces
from gigatrain.images.masks.comparing import Agreement, compare
from gigatrain.images.masks.labels import IGNORED, Relabelled
from gigatrain.tasks.base.pixel_classes import Exclusive, Outputs

_COUNTS = 3  # rows
_POOLED = "lesion_recall", "lesion_precision"  # over all lesions, as cases have few or none


def record(
    prediction: Image, truth: Image, outputs: Outputs, tolerance: float, voxel: float = math.nan
) -> np.ndarray:
    """The record of two images of class numbers on one grid, which are read piece by piece.

    For volumes, `tolerance` is that of the surface Dice, and `voxel` the mL of a voxel.
    """
    if len(truth.shape) == 3:
        pairs, members = _confusion(prediction, truth)[:IGNORED, :IGNORED], membership(outputs)
        predicted, labelled = members @ pairs.sum(0), members @ pairs.sum(1)
        return np.stack([(members @ pairs * members).sum(1), predicted, labelled]).astype(float)
    if isinstance(outputs, Exclusive):
        found = _of_volumes(prediction, truth, outputs.channels - 1, tolerance, voxel)
        return np.pad(found, [(0, 0), (1, 0)])  # the background is not scored
    tables = (dict(enumerate(own.tolist())) | {IGNORED: IGNORED} for own in membership(outputs))
    regions = ((Relabelled(prediction, table), Relabelled(truth, table)) for table in tables)
    return np.hstack([_of_volumes(*pair, 1, tolerance, voxel) for pair in regions])


def membership(outputs: Outputs) -> np.ndarray:
    """A row for each output channel, with 1 for the class numbers that belong to it."""
    return outputs.truth(torch.arange(IGNORED).view(1, 1, -1))[0].long().numpy()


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


def _of_volumes(
    prediction: Image, truth: Image, classes: int, tolerance: float, voxel: float
) -> np.ndarray:
    return np.stack([*compare(prediction, truth, classes, tolerance), np.full(classes, voxel)])


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole, whole, np.nan)


def volumes(record: np.ndarray) -> dict[str, np.ndarray]:
    if len(record) == _COUNTS:
        return {}
    return {"predicted_ml": record[1] * record[-1], "labelled_ml": record[2] * record[-1]}


def of_case(record: np.ndarray) -> dict[str, np.ndarray]:
    """NaN for a class that is neither labelled nor predicted."""
    correct, predicted, labelled = record[:_COUNTS]
    both = predicted + labelled
    found = {"dice": _ratio(2 * correct, both), "iou": _ratio(correct, both - correct)}
    if len(record) == _COUNTS:
        return found
    rows = Agreement(*record[:-1])
    return found | {
        "hd95": rows.hd95,
        "surface_dice": rows.surface_dice,
        "volume_error": np.where(both, abs(predicted - labelled) * record[-1], np.nan),
        "lesion_recall": _ratio(rows.lesions_found, rows.lesions),
        "lesion_precision": _ratio(rows.findings_true, rows.findings),
    }


def of_cases(records: np.ndarray) -> dict[str, np.ndarray]:
    """The mean over the cases that define a metric."""
    each, pooled = of_case(records.swapaxes(0, 1)), of_case(records.sum(0))
    return {
        name: pooled[name] if name in _POOLED else _ratio(np.nansum(v, 0), np.isfinite(v).sum(0))
        for name, v in each.items()
    }
