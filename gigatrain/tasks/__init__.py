"""What is learnt: pooled targets for each case, or a dense output for each pixel."""

from gigatrain.config.conditions import POOLED_TASKS
from gigatrain.config.schema import Config
from gigatrain.data.case_table import CaseTable
from gigatrain.tasks.pooled.task import Pooled
from gigatrain.tasks.segmentation.task import Segmentation
from gigatrain.tasks.task import Task
from gigatrain.tasks.translation.task import Translation

__all__ = ["TASKS", "Task", "case_table"]

TASKS: dict[str, type[Task]] = {
    **dict.fromkeys(POOLED_TASKS, Pooled),
    "segmentation": Segmentation,
    "translation": Translation,
}


def case_table(config: Config) -> CaseTable:
    """The config's table, with the columns that its task reads."""
    columns = TASKS[config.task].columns(config.task, config.data, config.translation)
    return CaseTable(config.data, columns)
