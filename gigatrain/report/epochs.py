"""The rows of metrics.csv: which epoch is best, and how a row is shown."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from gigatrain.tasks import Task

Row = dict[str, float]

_FEWEST_EPOCHS = 4  # that can show a trend
_CHANCE = 0.02  # at most, that noise alone looks like one
_SMALLEST_GAIN = 0.01  # of the score


def _rank(task: Task, row: Row) -> tuple:
    """A sort key for epochs: the task's score, and then the validation loss."""
    return tuple(np.nan_to_num((task.selection_score(row), -row["val_loss"]), nan=-np.inf))


def best_epoch(task: Task, history: Sequence[Row]) -> Row:
    """The best epoch's row, the latest among equals. Without validation, the last epoch's."""
    return max(reversed(history), key=partial(_rank, task))


def epochs_without_gain(task: Task, history: Sequence[Row]) -> float:
    return len(history) - max(history, key=partial(_rank, task))["epoch"]


def still_improving(task: Task, history: Sequence[Row]) -> bool:
    """Whether the validation score rose over the last third of the epochs by more than noise.

    A line through those epochs must rise significantly and by enough to matter, and the best epoch
    must be one of the last.
    """
    from scipy.stats import linregress

    last = history[-max(len(history) // 3, _FEWEST_EPOCHS) :]
    scores = np.array([task.selection_score(row) for row in last])
    if np.isnan(scores).all():
        scores = -np.array([row["val_loss"] for row in last])
    epochs = [row["epoch"] for row in last]
    # A task that always keeps its last epoch has that number as its score.
    if len(last) < _FEWEST_EPOCHS or not np.ptp(scores) > 0 or (scores == epochs).all():
        return False
    line = linregress(epochs, scores, alternative="greater")
    matters = line.slope * (len(last) - 1) >= _SMALLEST_GAIN * abs(scores[-1])
    is_recent = epochs_without_gain(task, history) < len(last) / 3
    return bool(line.pvalue < _CHANCE and matters and is_recent)


def main_metrics(row: Row) -> Row:
    """The metrics that are defined, without those by class, which are named `<metric>_<class>`."""
    by_class = tuple(f"{name}_" for name in row)
    return {
        name: value
        for name, value in row.items()
        if name != "epoch" and not name.startswith(by_class) and not math.isnan(value)
    }


def describe(row: Row, name: str = "") -> str:
    """The row's main metrics, after its `name` or else its epoch."""
    metrics = (f"{key} {value:.4f}" for key, value in main_metrics(row).items())
    return "  ".join((name or f"epoch {row['epoch']}", *metrics))
