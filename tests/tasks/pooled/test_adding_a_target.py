"""A kind of target is one file and two entries, and nothing else asks which target it is."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pydantic
import pytest
import torch

import gigatrain
from gigatrain.data.cases import IGNORE, Case
from gigatrain.tasks.pooled.targets import KINDS, Classification
from gigatrain.tasks.pooled.task import Pooled
from tests.support import counting
from tests.support.cohorts import column
from tests.support.pooled import step_of
from tests.support.project import rows

# It runs all commands in one process, since each would spend seconds on imports.
COMMANDS = """import contextlib, io, json, sys
from gigatrain import cli
printed = {}
for line in sys.argv[1:]:
    sys.argv = ["gigatrain", *line.split()]
    with contextlib.redirect_stdout(io.StringIO()) as out:
        try:
            cli.main()
        except SystemExit as ending:
            assert not ending.code, line
    printed[line] = out.getvalue()
print(json.dumps(list(printed.values())))
"""


def add_to_a_copy_of_the_package():
    """Do as the docstring of `targets` says. Python finds the copy in the current folder."""
    root = shutil.copytree(Path(gigatrain.__file__).parent, Path("gigatrain"))
    shutil.copy(counting.__file__, root / "tasks/pooled/targets")
    with (root / "tasks/pooled/targets/__init__.py").open("a") as file:
        file.write("from .counting import Counting\nKINDS['counting'] = Counting\n")
    names = root / "config/conditions.py"
    start = "TargetKind = Literal["
    names.write_text(names.read_text().replace(start, f"{start}'counting', "))


@pytest.mark.slow
def test_a_new_target_goes_through_every_command_alone_and_within_mixed(run):
    lines = (f"{i}.tiff,{i % 2},{'ab'[i % 2]}\n" for i in range(6))
    Path("slides.csv").write_text("image,nuclei,label\n" + "".join(lines))
    alone = "run.yaml task=counting data.label=nuclei"
    mixed = "run.yaml task=mixed data.targets.nuclei=counting data.targets.label=classification"
    assert "'segmentation' or 'translation'" in run(f"check {alone}", fails=True)
    add_to_a_copy_of_the_package()
    commands = [f"{name} {alone}" for name in ("check", "estimate-memory", "verify")]
    for name, settings in (("alone", alone), ("mixed", mixed)):
        commands += [
            f"fit {settings} output={name}",
            f"evaluate {name}",
            f"predict 0.tiff --model {name} --output {name}/predictions",
        ]
    done = subprocess.run(
        [sys.executable, "-c", COMMANDS, *commands], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    checked, estimated, verified, fitted, _, _, fitted_mixed, *_ = json.loads(done.stdout)
    assert (
        "train images: 4" in checked and "The whole image fits" in estimated and "Exact" in verified
    )
    assert "val_error" in fitted and "val_nuclei_error" in fitted_mixed
    for name, label, metric in (
        ("alone", "label", "error"),
        ("mixed", "label_nuclei", "nuclei_error"),
    ):
        cases, metrics = (rows(f"{name}/evaluation/val/{t}.csv") for t in ("cases", "metrics"))
        error = abs(column(cases, label) - column(cases, "value_rate")).mean()
        assert (metrics[0]["metric"], float(metrics[0]["value"])) == (metric, pytest.approx(error))
        (row,) = rows(f"{name}/predictions/predictions.csv")
        assert re.fullmatch("cells|nuclei=cells;label=[ab]", row["prediction"])
        assert float(row["value_rate"]) > 0 and Path(name, "predictions/0/preview.png").exists()
        page = Path(name, "report.html").read_text()
        assert ">$5 to $10 &lt;b&gt;</text>" in page and "■ _rate" in page
    assert "does nothing" not in done.stderr


def test_a_new_target_is_stored_and_scored_beside_others(monkeypatch):
    monkeypatch.setitem(KINDS, "counting", counting.Counting)
    targets = {
        "kind": Classification(classes=["a", "b"]),
        "nuclei": counting.Counting(classes=["nuclei"], unit="cells"),
    }
    stored = json.dumps(Pooled(classes=[], targets=targets).stored())
    task = Pooled.restore("mixed", ["kind_a", "kind_b", "nuclei"], json.loads(stored))
    record = task.record(torch.tensor([0, 1, np.log(3)]))
    assert task.predict(record).prediction == "kind=b;nuclei=cells"
    cases = [Case(0, (), labels) for labels in (("a", "1"), ("b", IGNORE), ("b", "7"))]
    assert task.metrics(cases, [record] * 3, False)["nuclei_error"] == pytest.approx(3)


def test_a_task_cannot_change_how_images_are_read(run):
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        step_of().study.preprocessing.channels = 1


@pytest.mark.parametrize(
    ("folders", "question"),
    [
        (
            "data cli features models report",
            r"""task (==|!=|(not )?in) [("']|isinstance\([\w.]*task\b""",
        ),
        (".", r"""task (==|!=|(not )?in) \(?["'](classification|regression|survival)"""),
        (".", r"isinstance\([^,]*, [^)]*\b(Classification|Regression|Survival)\b"),
    ],
)
def test_no_code_asks_what_is_not_its_concern(folders, question):
    """Defaults and commands may tell pooled tasks from dense ones, but no target from another."""
    root = Path(gigatrain.__file__).parent
    files = [path for name in folders.split() for path in (root / name).rglob("*.py")]
    assert files and [p.name for p in files if re.search(rf"\b{question}", p.read_text())] == []
