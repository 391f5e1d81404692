"""Masks and targets that a task would ignore are refused, except in a run that has begun."""

from pathlib import Path

import pytest

from gigatrain.config.conditions import SEGMENTATION
from gigatrain.config.keys import keys


@pytest.mark.parametrize("key", ["data.mask", "data.target"])
def test_check_stops(key, run):
    error = run(f"check run.yaml {key}=outline", fails=True)
    assert f"{key} would do nothing in classification. Leave it out." in error


@pytest.mark.slow
def test_a_run_that_began_with_a_mask_evaluates_and_resumes(cohort, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(keys()["data.mask"], "metadata", [SEGMENTATION])
        cohort("fit cohort.yaml data.mask=outline")
    assert "mask: outline" in Path("runs/cohort/config.yaml").read_text()
    cohort("evaluate --model runs/cohort")
    cohort("fit runs/cohort/config.yaml train.epochs=2")
    assert "would do nothing" in cohort("fit cohort.yaml data.mask=other", fails=True)
    assert "would do nothing" in cohort("fit cohort.yaml data.mask=outline output=new", fails=True)
    cohort("fit cohort.yaml data.mask=outline train.epochs=3")
    cohort("fit cohort.yaml train.epochs=4")
    assert len(Path("runs/cohort/metrics.csv").read_text().splitlines()) == 5
