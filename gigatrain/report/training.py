"""report.html: one file, with nothing to fetch, rewritten as training goes on."""

import base64
import io
import math
import resource
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import PIL.Image
import torch

from gigatrain.config.spec import RunSpec
from gigatrain.data.cases import Case
from gigatrain.report.drawing import draw
from gigatrain.report.epochs import Row, main_metrics
from gigatrain.report.plan import Report
from gigatrain.report.plan_text import plan_lines
from gigatrain.report.templates import environment
from gigatrain.store.cases import Validated
from gigatrain.tasks import Task
from gigatrain.tasks.charts import Chart, ConfusionMatrix, LineChart
from gigatrain.tasks.prediction import Pictures
from gigatrain.tasks.records import Record
from gigatrain.text import write_text
from gigatrain.units import format_bytes

SIDE = 220  # of a picture, in pixels
_SHOWN = 3  # best cases, and as many worst
SHOWN_CASES = 2 * _SHOWN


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


def _encoded(picture: PIL.Image.Image | None) -> str:
    if picture is None:
        return ""
    picture.save(file := io.BytesIO(), "JPEG", quality=85)
    return base64.b64encode(file.getvalue()).decode()


def _extremes(best: Sequence[tuple[float, Any]]) -> dict[str, list[int]]:
    """The numbers of the cases with the lowest and the highest losses."""
    order = sorted(range(len(best)), key=lambda number: best[number][0])
    count = min(_SHOWN, math.ceil(len(order) / 2))
    return {"Best": order[:count], "Worst": order[count:][::-1][:_SHOWN]}


class Reporter:
    def __init__(
        self,
        spec: RunSpec,
        task: Task,
        validation: Sequence[Case],
        counts: Mapping[str, str],
        thumbnail: Callable[[Case, int], PIL.Image.Image | None],
        plan: Report,
        device: torch.device,
    ) -> None:
        """Set up the report. `counts` has the number of images in each split, as text."""
        self._task, self._cases, self._plan, self._device = task, validation, plan, device
        self._path = spec.output / "report.html"
        self._thumbnail = cache(lambda case: _encoded(thumbnail(case, SIDE)))
        self._content: dict[str, Any] = {"config": spec, "counts": counts}  # as last written

    def shown_cases(self, best: Validated) -> list[Case]:
        return [self._cases[n] for numbers in _extremes(best).values() for n in numbers]

    def _previews(self, best: Validated, records: Sequence[Record]) -> dict[str, list[dict]]:
        return {
            title: [
                {
                    "case": (case := self._cases[n]),
                    "name": ", ".join(case.bag) or case.paths[0].name,
                    "picture": self._thumbnail(case),
                    "facts": {"loss": best[n][0]} | self._task.cells([case], [records[n]]),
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

    def write(
        self,
        history: Sequence[Row],
        best: Row | None,
        validated: Validated,
        baseline: Row,
        notes: Sequence[str],
    ) -> None:
        """Write the page.

        `validated` has the `best` epoch's results; `baseline` is a metrics row.
        """
        curves = _training_curves(history, best) if best else []
        records: Sequence[Record] = [record for _, record in validated]
        if records:  # at the thresholds that the kept model predicts at
            records = self._task.calibrated(self._cases, records)[1]
        task_charts = self._task.charts(self._cases, records, full=False) if records else []
        charts = [chart for chart in task_charts if not isinstance(chart, ConfusionMatrix)]
        self._content |= {
            "done": len(history),
            "notes": notes,
            "baseline": baseline,
            "best": {key: value for key, value in (best or {}).items() if not math.isnan(value)},
            "curves": list(filter(None, map(draw, curves))),
            "charts": list(filter(None, map(draw, charts))),
            "matrices": [chart for chart in task_charts if isinstance(chart, ConfusionMatrix)],
            "previews": self._previews(validated, records),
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
        write_text(self._path, page)
