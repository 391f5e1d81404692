"""`train.logger`: the user's own function, which gets each epoch's metrics."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from gigatrain.config.model_names import parse_code
from gigatrain.config.spec import RunSpec
from gigatrain.distributed.job import Job
from gigatrain.errors import Error
from gigatrain.models.factories import call_code, describe_failure
from gigatrain.report.epochs import Row

log = logging.getLogger("gigatrain")


@contextmanager
def opened_logger(spec: RunSpec, job: Job) -> Iterator[Callable[[Row], None]]:
    """Yield a function for the rows of metrics.csv. Only the first process has a logger."""
    name, made = spec.train.logger, []

    def make() -> None:
        if not name:
            return
        if not parse_code(name):
            raise Error(f"train.logger: write '{name}' as file.py:factory or module:factory.")
        offered = {"config": spec.as_settings(spec.output), "run": spec.output}
        made.append(call_code(name, spec.train.logger_args, "train.logger_args", **offered))
        if not callable(made[0]):
            raise Error(f"{name} must return a function that takes the metrics and the epoch.")

    def attempt(action: Callable[..., Any], *args: Any) -> None:
        try:
            action(*args)
        except Exception as error:  # a server that is down must not end the training
            log.warning(
                "%s failed with %s. metrics.csv is complete.", name, describe_failure(error)
            )

    def on_epoch(row: Row) -> None:
        metrics = {k: float(v) for k, v in row.items() if k != "epoch" and not math.isnan(v)}
        for logger in made:
            attempt(logger, metrics, int(row["epoch"]))

    job.world.from_first(make)
    try:
        yield on_epoch
    finally:
        if made and hasattr(made[0], "close"):
            attempt(made[0].close)
