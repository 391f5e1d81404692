"""`train.backward_samples`, through the commands."""

import json
from pathlib import Path

import pytest
import torch

from gigatrain.engine.execute import sampled
from gigatrain.engine.execute.sweep import SamplingError
from gigatrain.engine.plan import sampling
from gigatrain.train.trainer import Trainer
from tests.support.project import rows, weights

SAMPLED = "run.yaml model.batchnorm=frozen data.background=keep train.backward_samples=3"


@pytest.fixture(autouse=True)
def small_cells(monkeypatch):
    monkeypatch.setattr(sampling, "_CELL", {2: 64, 3: 8})


@pytest.mark.slow
@pytest.mark.in_full
def test_the_error_is_reported_and_a_resumed_run_draws_alike(run, monkeypatch):
    line = f"fit {SAMPLED} train.epochs=2 train.checkpoint_minutes=0"
    run(f"{line} output=whole")
    errors = [float(row["sampling_error"]) for row in rows("whole/metrics.csv")]
    assert len(errors) == 2 and all(0.01 < error < 10 for error in errors)
    assert "Sampling error" in Path("whole/report.html").read_text()

    step = Trainer._step

    def stops_midway(trainer, epoch, *rest):
        if epoch == 2 and len(trainer.position.losses) == 2:
            raise KeyboardInterrupt
        step(trainer, epoch, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_step", stops_midway)
        run(f"{line} output=resumed", fails=True)
    assert "backward_samples was 3" in run(
        f"{line} output=resumed train.backward_samples=4", fails=True
    )
    run(f"{line} output=resumed")
    assert rows("resumed/metrics.csv") == rows("whole/metrics.csv")
    torch.testing.assert_close(weights("resumed"), weights("whole"), rtol=0, atol=0)


def test_a_statistic_is_refused_before_anything_is_written(run):
    line = f"fit {SAMPLED} model.name=resnet18 model.pretrained=false model.batchnorm=train"
    assert "Freeze BatchNorm" in run(line, fails=True)
    assert not Path("runs").exists()


def test_the_estimate_counts_the_drawn_cells(run):
    line = "estimate-memory --model resnet18 --size 8192x8192 --memory 1GiB model.batchnorm=frozen"
    found = json.loads(run(f"{line} train.backward_samples=16 --json"))
    assert found["sampled"] == [{"cells": 128**2, "drawn": 16}] and found["work_ratio"] < 0.4


def test_verify_draws_every_cell(run, monkeypatch):
    assert "cells of the sampled backward pass drawn" in run(f"verify {SAMPLED}")
    seed = sampled._Cells.seed
    monkeypatch.setattr(sampled._Cells, "seed", lambda cells, n: seed(cells, n) * (n != 2))
    assert "is off by" in run(f"verify {SAMPLED}", fails=True)


@pytest.mark.parametrize(
    ("sums", "error"), [((0, 0), 0), ((1, 101), 0.1), ((4, 5), 2), ((5, 4), 10)]
)
def test_the_error_is_relative_to_the_exact_gradient(sums, error):
    assert SamplingError(*sums).relative() == pytest.approx(error)
