"""The recipe for tasks with an output for each pixel."""

from typing import Any

from gigatrain.config.conditions import DataSummary
from gigatrain.config.schema import Config


def recipe(config: Config, summary: DataSummary) -> dict[str, Any]:
    return {}
