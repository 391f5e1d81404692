"""A task is one file and a row in the schema, and nothing else asks which task it is."""

import re
import sys
from pathlib import Path

import pydantic
import pytest
import torch
from gigatrain.tasks.classification import Classification
from gigatrain.tasks.regression import Regression

import gigatrain
from gigatrain import tasks
from gigatrain.config import task_keys
from gigatrain.data.cases import Case, ImageFiles
from gigatrain.infer.model import load_model
from tests.support.project import rows

COUNTING = """
from typing import ClassVar

import numpy as np

from gigatrain.data.columns import TaskColumns, by_quantile
from gigatrain.tasks.charts import LineChart
from gigatrain.tasks.heatmaps import PooledPredictor
from gigatrain.tasks.pooled import Pooled
from gigatrain.tasks.prediction import Prediction
from gigatrain.tasks.task import Defaults, mean_of_known

class Predictor(PooledPredictor):
    def from_scores(self, scores):
        return Prediction(self.task.unit, values={"rate": float(scores[0])})

    def heatmap_output(self, scores):
        return 0, "Rate", None

def chart(task, cases, records):
    return LineChart("Rates", "$5 to $10 <b>", {"_rate": (range(len(cases)), np.ravel(records))})

class Counting(Pooled):
    predictor: ClassVar = Predictor
    charts: ClassVar = (chart,)
    unit: str

    @classmethod
    def columns(cls, config):
        return TaskColumns((config.data.label,), "number", strata=by_quantile)

    @classmethod
    def defaults(cls, config):
        return Defaults(skip_glass=False, mean_and_std=(0.25, 2))

    @classmethod
    def of(cls, config, dataset, preprocessing):
        return cls(classes=["count"], unit="cells")

    def truth(self, case):
        return np.array(case.labels, float)

    def scores(self, logits):
        return logits.exp()

    def case_losses(self, logits, truth):
        return (logits.exp() - logits.new_tensor(truth) * logits).mean(1)

    def metrics(self, cases, records):
        truth, rates = self.grouped(cases, records)
        return {"error": mean_of_known(abs(truth - rates).ravel())}

    def selection_score(self, row):
        return -row["val_error"]

TASK = Counting
"""


@pytest.mark.in_full
def test_a_new_task_goes_through_every_command(run, monkeypatch, request):
    Path("more").mkdir()
    Path("more/counting.py").write_text(COUNTING)
    monkeypatch.setattr(tasks, "__path__", [*tasks.__path__, str(Path("more").absolute())])
    request.addfinalizer(lambda: sys.modules.pop("gigatrain.tasks.counting", None))
    Path("slides.csv").write_text(
        "image,label\n" + "".join(f"{i}.tiff,{i % 2}\n" for i in range(6))
    )
    Path("run.yaml").write_text("task: counting\ndata: slides.csv\ntrain: {epochs: 1}\n")
    assert "'segmentation' or 'translation'" in run("check run.yaml", fails=True)
    monkeypatch.setitem(task_keys.TASK_KEYS, "counting", task_keys.TaskKeys("tiny", "data.label"))

    assert "train images: 4" in run("check run.yaml")
    assert "would do nothing in counting" in run("fit run.yaml train.balance=true", fails=True)
    assert "It fits whole" in run("estimate-memory run.yaml")
    assert "Exact" in run("verify run.yaml")
    assert "val_error" in run("fit run.yaml") and "error" in run("evaluate runs/run")
    run("predict 0.tiff")
    (row,) = rows("predictions/predictions.csv")
    assert row["prediction"] == "cells" and float(row["value_rate"]) > 0
    page = Path("runs/run/report.html").read_text()
    assert ">$5 to $10 &lt;b&gt;</text>" in page and "■ _rate" in page
    preprocessing = load_model(Path("runs/run")).card.preprocessing
    assert (preprocessing.background, preprocessing.std) == (None, (2, 2, 2))
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        preprocessing.channels = 1


def test_nothing_outside_tasks_asks_which_task_it_is():
    asking = re.compile(r"""\btask (==|!=|(not )?in) [("']|isinstance\([\w.]*task\b""")
    root = Path(gigatrain.__file__).parent
    files = [
        path for name in ("data", "runs", "config", "cli") for path in (root / name).rglob("*.py")
    ]
    assert files and [path.name for path in files if asking.search(path.read_text())] == []


@pytest.mark.parametrize(
    ("task", "labels"),
    [
        (Classification(classes=["a", "b"]), [("a",), ("b",), ("b",)]),
        (
            Classification(classes=["a", "b"], multilabel=True),
            [("1", "0"), ("ignore", "1"), ("0", "0")],
        ),
        (Regression(classes=["a", "b"]), [("1", "2"), ("ignore", "0.5"), ("-3", "0")]),
    ],
)
def test_each_case_of_a_batch_gets_its_own_loss(task, labels):
    cases, logits = [Case(0, (), own) for own in labels], torch.randn(3, 2)
    alone = [task.loss(row[None], [case]) for row, case in zip(logits, cases, strict=True)]
    torch.testing.assert_close(
        task.loss(logits, cases), tuple(map(torch.cat, zip(*alone, strict=True)))
    )


def test_code_for_one_image_does_not_ignore_others():
    files = ImageFiles((Path("t1.nii"), Path("t2.nii")))
    case = Case(0, (files, ImageFiles((Path("b.nii"),))))
    assert case.name == "t1.nii, t2.nii, b.nii"
    assert files.by_role() == [("image", path) for path in files.paths]
    with pytest.raises(ValueError, match="too many"):
        _ = case.only_image
