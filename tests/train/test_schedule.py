"""The learning rate's schedule, early stopping, and going on in the middle of an epoch."""

import pytest
import torch
from torch.testing import assert_close

import gigatrain
from tests.support.project import rows, weights


def test_the_backbone_waits_and_the_schedule_is_kept(run, monkeypatch):
    step, seen = torch.optim.SGD.step, []

    def watched(optimizer):
        group = optimizer.param_groups[0]
        norm = torch.nn.utils.get_total_norm(
            [p.grad for p in group["params"] if p.grad is not None]
        )
        seen.append((group["lr"], group["params"][0].grad is not None, float(norm)))
        step(optimizer)

    monkeypatch.setattr(torch.optim.SGD, "step", watched)
    settings = "optimizer=sgd lr=0.1 epochs=3 images_per_step=2 warmup=1 schedule=cosine freeze_epochs=1 clip=0.001"
    run("fit run.yaml " + " ".join(f"train.{setting}" for setting in settings.split()))
    rates, thawed, norms = zip(*seen, strict=True)
    assert rates == pytest.approx([0.05, 0.1, 0.1, 0.0854, 0.05, 0.0146], abs=1e-4)
    assert thawed == (False, False, True, True, True, True) and norms == pytest.approx(
        [1e-3] * 6, rel=0.01
    )


def test_training_stops_when_it_no_longer_helps(cohort):
    cohort("fit cohort.yaml output=runs/run train.epochs=9 train.patience=2 train.lr=1e-30")
    assert len(rows("runs/run/metrics.csv")) == 3


@pytest.mark.parametrize(
    ("schedule", "first_epochs"), [("", 3), ("train.schedule=constant train.warmup=0", 2)]
)
def test_a_run_goes_on_from_the_middle_of_an_epoch(schedule, first_epochs, run, monkeypatch):
    """Only at a constant rate is a run that is made longer the same as one that began so."""
    settings = f"run.yaml model.name=nets.py:Net model.batchnorm=train train.checkpoint_minutes=0 train.balance=true {schedule}"
    run(f"fit {settings} train.epochs=3 output=calm")
    step, steps = torch.optim.AdamW.step, []

    def failing(optimizer):
        steps.append(step(optimizer))
        if len(steps) == 7:
            raise gigatrain.Error("The power failed.")

    monkeypatch.setattr(torch.optim.AdamW, "step", failing)
    run(f"fit {settings} train.epochs={first_epochs}", fails=True)
    run(f"fit {settings} train.epochs=3")
    assert len(steps) == 13 and rows("calm/metrics.csv") == rows("runs/run/metrics.csv")
    assert_close(weights("calm"), weights("runs/run"), rtol=0, atol=0)
