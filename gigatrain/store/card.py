"""model.json: all that is needed, besides the weights, to use a model."""

from typing import Any

import pydantic

from gigatrain.config.schema import Model, TaskName
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.models.hub import WeightFiles
from gigatrain.tasks import TASKS, Task


class ModelCard(pydantic.BaseModel):
    format: int
    gigatrain: str  # the version that wrote it
    task: TaskName
    classes: list[str]
    targets: dict[str, Any]  # the task's other fields
    model: Model
    library: str | None
    preprocessing: Preprocessing
    epoch: int
    pretrained: WeightFiles | None = None  # has the frozen weights that the run leaves out
    literal_table: bool  # see `Data.literal`

    def make_task(self) -> Task:
        return TASKS[self.task].restore(self.task, self.classes, self.targets)
