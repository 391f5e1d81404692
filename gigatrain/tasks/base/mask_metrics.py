"""The metrics of segmentation, from records that have a column for each class or region.

A record's first rows count the correct, predicted and labelled pixels. That of an evaluated volume
goes on with the rest of `Agreement`, and the mL of a voxel.
"""

import math

import numpy as np

from gigatrain.images.image import Image, pieces
from gigatrain.images.masks.comparing import Agreement, compare
from gigatrain.images.masks.labels import IGNORED, Relabelled
from gigatrain.tasks.base.pixel_classes import Exclusive, Outputs

_COUNTS = 3  # rows
_POOLED = "lesion_recall", "lesion_precision"  # over all lesions, as cases have few or none


def record(prediction: Image, truth: Image, outputs: Outputs, tolerance: float) -> np.ndarray:
    if isinstance(outputs, Exclusive):
        return _record(prediction, truth, outputs.channels - 1, tolerance)
    tables = (
        {n: int(n in own) for n in range(IGNORED)} | {IGNORED: IGNORED} for own in outputs.members
    )
    pairs = ((Relabelled(prediction, table), Relabelled(truth, table)) for table in tables)
    return np.hstack([_record(*pair, 1, tolerance) for pair in pairs])


def _record(prediction: Image, truth: Image, classes: int, tolerance: float) -> np.ndarray:
    if len(truth.shape) == 4:
        voxel = np.full(classes, math.prod(truth.spacing or [np.nan]) / 1000)
        return np.stack([*compare(prediction, truth, classes, tolerance), voxel])
    counts = np.zeros((_COUNTS, IGNORED))
    for region, labels in pieces(truth):
        ours, theirs = prediction._read(region)[labels != IGNORED], labels[labels != IGNORED]
        counts += [np.bincount(v, minlength=IGNORED) for v in (ours[ours == theirs], ours, theirs)]
    return counts[:, 1 : classes + 1]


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
