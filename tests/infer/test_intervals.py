"""The intervals of metrics, and of the differences between two models."""

from pathlib import Path

import numpy as np
import pytest

from gigatrain.data.cases import Case, ImageFiles
from gigatrain.infer.scores import Scores, differences, with_intervals
from gigatrain.report.evaluation import Evaluation
from gigatrain.tasks.pooled.records import PooledRecord
from gigatrain.tasks.pooled.task import Pooled


def scored(probabilities, copies=1):
    """Patients of alternating classes, each with `copies` equal images."""
    task, numbers = Pooled.restore("classification", ["a", "b"], {}), range(len(probabilities))
    images = (ImageFiles((Path("x"),)),)
    cases = [Case(n, images, ("ab"[n % 2],), f"p{n}") for n in numbers for _ in range(copies)]
    records = [
        PooledRecord(np.array([1 - p, p]), np.full(2, 0.5))
        for p in np.repeat(probabilities, copies)
    ]
    return Scores(task, cases, records)


def test_intervals_are_of_patients_and_a_comparison_is_paired(monkeypatch):
    monkeypatch.setattr("gigatrain.infer.scores.RESAMPLES", 60)
    random, truth = np.random.default_rng(0), np.arange(40) % 2
    scores = random.uniform(0.05, 0.7, 40) + 0.25 * truth

    def brier(table):
        return next(row for row in table if row["metric"] == "brier")

    alone = brier(with_intervals(scored(scores)))
    error = ((scores - truth) ** 2).std() / 40**0.5
    assert alone["high"] - alone["low"] == pytest.approx(2 * 1.96 * error, rel=0.3)
    assert brier(with_intervals(scored(scores, copies=3))) == pytest.approx(alone)
    # A little closer to the truth in every case: only a paired interval can show that.
    monkeypatch.setattr("gigatrain.infer.scores.RESAMPLES", 20)
    gap = brier(differences(scored(scores + 0.02 * (truth - scores)), scored(scores)))
    assert -error < gap["low"] < gap["difference"] < gap["high"] < 0


def test_one_patient_has_no_interval():
    evaluation = Evaluation.of(scored([0.25], copies=3), "run", "test", [])
    assert np.isnan([[row["low"], row["high"]] for row in evaluation.summary]).all()
    assert ["brier", "0.0625"] in [line.split() for line in evaluation.as_text().splitlines()]
