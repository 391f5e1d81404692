"""Masks and targets that a task would ignore are refused, except in a run that has begun."""

import json
from pathlib import Path

import pytest

from gigatrain.store.resuming import decisions
from tests.support.project import rows


@pytest.mark.parametrize(
    ("task", "key"), [("translation", "data.mask"), ("classification", "data.target")]
)
def test_check_stops(task, key, run):
    error = run(f"check run.yaml task={task} {key}=outline", fails=True)
    assert f"{key} would do nothing in {task}. Leave it out." in error


@pytest.mark.slow
def test_a_run_that_began_with_an_unread_mask_evaluates_and_resumes(cohort, monkeypatch):
    def of_format_3(*arguments):
        notes = decisions(*arguments)
        del notes["spec"]["data.boxes"], notes["idle_mask"]
        return notes | {"spec": notes["spec"] | {"data.mask": "outline"}}

    with monkeypatch.context() as earlier:
        earlier.setattr("gigatrain.train.trainer.decisions", of_format_3)
        cohort("fit cohort.yaml")
    config, card = Path("runs/cohort/config.yaml"), Path("runs/cohort/model/model.json")
    config.write_text(config.read_text().replace(" mask: null", " mask: outline"))
    card.write_text(json.dumps(json.loads(card.read_text()) | {"format": 3}))
    Path("cohort.csv").write_text(Path("cohort.csv").read_text().replace(",mask,", ",outline,"))
    assert "mask: outline" in config.read_text()
    assert "heatmap" not in cohort("evaluate --model runs/cohort")
    cohort("fit runs/cohort/config.yaml train.epochs=2")
    assert "data.mask was None" in cohort("fit cohort.yaml data.mask=other", fails=True)
    assert "feature map" in cohort("fit cohort.yaml data.mask=outline output=new", fails=True)
    cohort("fit cohort.yaml data.mask=outline train.epochs=3")
    cohort("fit cohort.yaml train.epochs=4")
    assert len(rows("runs/cohort/metrics.csv")) == 4
