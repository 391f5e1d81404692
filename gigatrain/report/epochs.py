"""The rows of metrics.csv: which epoch is best, and how a row is shown."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from gigatrain.tasks import Task

Row = dict[str, float]


def _rank(task: Task, row: Row) -> tuple:
    """By the task's score, and among equals by the validation loss."""
    return tuple(np.nan_to_num((task.selection_score(row), -row["val_loss"]), nan=-np.inf))


def best_epoch(task: Task, history: Sequence[Row]) -> Row:
    """The latest among equals. Without validation, that is the last epoch."""
    return max(reversed(history), key=partial(_rank, task))


def epochs_without_gain(task: Task, history: Sequence[Row]) -> float:
    return len(history) - max(history, key=partial(_rank, task))["epoch"]


def main_metrics(row: Row) -> Row:
    """The metrics that are defined, without those by class, which are named `<metric>_<class>`."""
    by_class = tuple(f"{name}_" for name in row)
    return {
        name: value
        for name, value in row.items()
        if name != "epoch" and not name.startswith(by_class) and not math.isnan(value)
    }


def describe(row: Row) -> str:
    metrics = (f"{name} {value:.4f}" for name, value in main_metrics(row).items())
    return "  ".join((f"epoch {row['epoch']}", *metrics))
