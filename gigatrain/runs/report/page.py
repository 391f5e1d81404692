"""report.html: one file, with nothing to fetch, rewritten as training goes on."""

import base64
import io
import math
import resource
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import PIL.Image
import torch

from gigatrain.config.schema import Config
from gigatrain.data.cases import Case
from gigatrain.runs.report.drawing import draw
from gigatrain.runs.report.figures import Report
from gigatrain.runs.report.heatmaps import SIDE, Pictures
from gigatrain.runs.report.plan_text import plan_lines
from gigatrain.runs.report.templates import environment
from gigatrain.runs.saved.checkpoint import Position
from gigatrain.runs.study.epochs import Row, main_metrics
from gigatrain.runs.study.study import Study
from gigatrain.tasks import Task
from gigatrain.tasks.base.charts import Chart, ConfusionMatrix, LineChart
from gigatrain.text import write_text
from gigatrain.units import format_bytes

_SHOWN = 3  # best cases, and as many worst


def _peak_resident() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _training_curves(history: Sequence[Row], best: Row) -> list[Chart]:
    epochs = [row["epoch"] for row in history]

    def over_epochs(title: str, **keys: str) -> Chart:
        lines = {name: (epochs, [row[key] for row in history]) for name, key in keys.items()}
        return LineChart(title, "epoch", lines, whole_x=True)

    metrics = [key for key in main_metrics(best) if key.startswith("val_") and key != "val_loss"]
    sampled = [key for key in best if key == "sampling_error"]
    return [
        over_epochs("Loss", training="train_loss", validation="val_loss"),
        *(over_epochs(key.removeprefix("val_"), validation=key) for key in metrics),
        *(over_epochs("Sampling error of an image's gradient", training=key) for key in sampled),
    ]


def _encoded(picture: PIL.Image.Image) -> str:
    picture.save(file := io.BytesIO(), "JPEG", quality=85)
    return base64.b64encode(file.getvalue()).decode()


def _extremes(best: Sequence[tuple[float, Any]]) -> dict[str, list[int]]:
    """The numbers of the cases with the lowest and the highest losses."""
    order = sorted(range(len(best)), key=lambda number: best[number][0])
    count = min(_SHOWN, math.ceil(len(order) / 2))
    return {"Best": order[:count], "Worst": order[count:][::-1][:_SHOWN]}


class Reporter:
    def __init__(self, config: Config, study: Study, plan: Report, device: torch.device) -> None:
        self._config, self._study, self._plan, self._device = config, study, plan, device
        self._cases = study.dataset.of_split("val")
        self._thumbnail = cache(lambda case: _encoded(study.thumbnail(case, SIDE)))
        self._content: dict[str, Any] = {}  # of the page as it was last written

    def shown_cases(self, position: Position) -> list[Case]:
        return [self._cases[n] for numbers in _extremes(position.best).values() for n in numbers]

    def _previews(
        self, task: Task, best: Sequence[tuple[float, Any]]
    ) -> dict[str, list[dict[str, Any]]]:
        return {
            title: [
                {
                    "case": (case := self._cases[n]),
                    "name": ", ".join(case.bag) or case.paths[0].name,
                    "picture": self._thumbnail(case),
                    "facts": {"loss": best[n][0]} | task.describe(case, np.array(best[n][1])),
                }
                for n in numbers
            ]
            for title, numbers in _extremes(best).items()
        }

    def _memory(self) -> list[list[str]]:
        rows = [("Resident size of the process", self._plan["process_bytes"], _peak_resident())]
        if self._device.type == "cuda":
            rows += [("On the GPU", self._plan["device_bytes"], torch.cuda.max_memory_allocated())]
        return [[title, *map(format_bytes, sizes)] for title, *sizes in rows]

    def write(self, position: Position, best: Row | None) -> None:
        history = position.history
        curves = _training_curves(history, best) if best else []
        records = [np.array(record) for _, record in position.best]
        task = self._study.task  # with the thresholds that the kept model predicts at
        task = task.with_thresholds(self._cases, records) if records else task
        own = task.charts_of(self._cases, records, [task] * len(records)) if records else []
        charts = [chart for chart in own if not isinstance(chart, ConfusionMatrix)]
        self._content = {
            "config": self._config,
            "done": len(history),
            "counts": {split: self._study.count(split) for split in ("train", "val")},
            "best": {key: value for key, value in (best or {}).items() if not math.isnan(value)},
            "curves": list(filter(None, map(draw, curves))),
            "charts": list(filter(None, map(draw, charts))),
            "matrices": [chart for chart in own if isinstance(chart, ConfusionMatrix)],
            "previews": self._previews(task, position.best),
            "memory": self._memory(),
            "plan": "\n".join(plan_lines(self._plan)[1:]),
        }
        self.add_heatmaps({})

    def add_heatmaps(self, pictures: Mapping[Case, Pictures]) -> None:
        """Write the page again, with these in place of the cases' thumbnails."""
        heatmaps = {
            case: [(caption, _encoded(picture)) for caption, picture in own]
            for case, own in pictures.items()
        }
        page = environment().get_template("report.html").render(**self._content, heatmaps=heatmaps)
        write_text(self._config.output / "report.html", page)
