"""One file per task: its targets, loss, metrics and predictions."""

from gigatrain.tasks.classification import Classification
from gigatrain.tasks.regression import Regression
from gigatrain.tasks.segmentation import Segmentation
from gigatrain.tasks.task import Task
from gigatrain.tasks.translation import Translation

TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "regression": Regression,
    "segmentation": Segmentation,
    "translation": Translation,
}
