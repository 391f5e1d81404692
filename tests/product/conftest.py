"""A folder with a small data set, and a way to run commands in it."""

import csv
import logging
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch

from gigatrain import cli
from tests.support import cohorts
from tests.support.slides import noise, write_slide

NETS = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, in_channels, num_classes, trouble=None):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(in_channels, 4, 3, 2), nn.BatchNorm2d(4), nn.ReLU())
        self.middle, self.head = Middle(trouble), nn.Linear(4, 5 if trouble == "shape" else num_classes)

    def forward(self, x):
        return self.head(self.middle(self.stem(x)).mean((2, 3)))

class Middle(nn.Module):
    def __init__(self, trouble):
        super().__init__()
        self.trouble = trouble

    def forward(self, x):
        if self.trouble == "branch" and x.max() > 0:
            return -x
        if self.trouble == "kink":
            return (x - x).sqrt()
        return x.missing if self.trouble == "bug" else x * float("nan") if self.trouble == "nan" else x

def volumes(in_channels):
    return nn.Sequential(nn.Conv3d(in_channels, 8, 3), nn.AdaptiveAvgPool3d(1), nn.Flatten())
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, request):
    """Runs a command in a folder with six slides and a config. Returns its stdout, or stderr."""
    if not request.node.get_closest_marker("in_full"):  # these two take most of a small run's time
        monkeypatch.setattr("gigatrain.runs.inference.evaluate._RESAMPLES", 5)
        monkeypatch.setattr("gigatrain.runs.report.page.draw", lambda chart: None)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # a factory's folder is added to it
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    log = logging.getLogger("gigatrain")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(log, name, getattr(log, name))
    for i in range(6):
        picture = np.full((150 + 31 * i, 260 - 17 * i, 3), 242, np.uint8)
        picture[20:110, 30:130] = 80 + 60 * (i % 2) + noise(90, 100, 3, seed=i) // 8
        write_slide(tmp_path / f"{i}.tiff", picture, factors=(1, 2))
    Path("slides.csv").write_text(
        "image,label\n" + "".join(f"{i}.tiff,{'ab'[i % 2]}\n" for i in range(6))
    )
    Path("run.yaml").write_text(
        "task: classification\ndata: slides.csv\nmodel: tiny\ntrain: {epochs: 1}\n"
    )
    Path("nets.py").write_text(NETS)

    def command(line, fails=False):
        monkeypatch.setattr(sys, "argv", ["gigatrain", *line.split()])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        out, err = capsys.readouterr()
        assert bool(ending.value.code) == fails, err
        return err if fails else out

    return command


@pytest.fixture
def cohort(run):
    """As `run`, with cohort.yaml of 12 patients, and outside.csv of 6 others."""
    cohorts.write_cohort("cohort.csv", 12)
    cohorts.write_cohort("outside.csv", 6, first=12)
    Path("small.py").write_text(cohorts.NET)
    Path("cohort.yaml").write_text(cohorts.CONFIG)
    return run


def rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def weights(folder):
    return safetensors.torch.load_file(f"{folder}/model/model.safetensors")
