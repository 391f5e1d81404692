"""One decision for each case serves the column `prediction`, the metrics and the charts."""

from pathlib import Path

import numpy as np
import pytest
import torch

from gigatrain.commands import predict
from gigatrain.data.cases import Case, ImageFiles
from gigatrain.infer.scores import Scores
from gigatrain.store import migrate
from gigatrain.tasks.pooled.targets.class_metrics import youden_threshold
from gigatrain.tasks.pooled.task import Pooled

SECOND = [0.1, 0.25, 0.2, 0.3, 0.35, 0.9]  # the first two cases are of the first class


def classifier(classes, **fields):
    return Pooled.restore("classification", list(classes), fields)


def binary(threshold, classes="01"):
    return classifier(classes, thresholds={classes[1]: threshold})


def record(task, *probabilities):
    return task.record(torch.tensor(probabilities, dtype=torch.float64).log())


def scored(task, scorers=None):
    images = (ImageFiles((Path("x"),)),)
    cases = [Case(n, images, (task.classes[n > 1],), f"p{n}") for n in range(6)]
    pairs = zip(scorers or [task] * 6, SECOND, strict=True)
    return Scores(task, cases, [record(scorer, 1 - p, p) for scorer, p in pairs])


def predictions(scores):
    return "".join(row["prediction"] for row in scores.case_rows(Path(), ()))


@pytest.mark.parametrize(
    ("fields", "wanted", "sensitivity"),
    [({"applies_thresholds": True}, "000111", 0.75), ({}, "000001", 0.25)],
)
def test_the_metrics_are_those_of_the_predictions(fields, wanted, sensitivity):
    """A model of format 1 stores a threshold that it has never predicted at."""
    targets = {"thresholds": {"1": 0.27}} | fields
    card = {"format": 2, "task": "classification", "targets": targets, "preprocessing": {}}
    scores = scored(task := classifier("01", **migrate.card(card)["targets"]))
    assert "".join(task.predict(one).prediction for one in scores.records) == wanted
    assert predictions(scores) == wanted and scores.metrics()["sensitivity"] == sensitivity


def test_each_fold_decides_at_its_own_threshold():
    folds = [binary(0.05), binary(0.32)]
    scores = scored(folds[0].merge(folds), folds * 3)
    assert predictions(scores) == "101011"
    found = scores.metrics()
    assert (found["sensitivity"], found["specificity"], found["accuracy"]) == (0.75, 0.5, 4 / 6)
    matrix = scores.task.charts(scores.cases, scores.records, full=True)[-1]
    assert matrix.counts.tolist() == [[1, 1], [1, 3]]


def test_each_finding_has_its_threshold():
    task = classifier("xy", thresholds={"y": 0.2}, multilabel=True)
    assert task.predict(task.record(torch.tensor([0.3, 0.3]).logit())).prediction == "y"


def test_of_three_classes_the_likeliest_is_predicted_and_scored():
    task = classifier("abc", thresholds={"a": 0.1})
    cases = [Case(n, (), (name,)) for n, name in enumerate("abc")]
    records = [record(task, 0.3, 0.4, 0.3)] * 2 + [record(task, 0.3, 0.3, 0.4)]
    metrics = task.metrics(cases, records, full=True)
    assert [metrics[f"sensitivity_{name}"] for name in "abc"] == [0, 1, 1]


def test_a_threshold_lies_between_two_cases():
    truth, scores = np.array([0, 0, 1, np.nan, 1]), np.array([0.1, 0.2, 0.4, 0.25, 0.9])
    assert youden_threshold(truth, scores) == pytest.approx(0.3)
    assert youden_threshold(truth, np.full(5, 0.3)) is None


def test_no_threshold_is_taken_from_a_model_that_is_worse_than_chance():
    assert youden_threshold(np.array([1.0, 0]), np.array([0.1, 0.2])) is None


@pytest.mark.parametrize("classes", [("cancer", "normal"), ("1", "2"), ("yes", "no")])
def test_both_classes_are_reported_unless_their_names_tell_the_positive_one(classes):
    found = scored(binary(0.27, classes)).metrics()
    assert [found[f"sensitivity_{name}"] for name in classes] == [1, 0.75]
    assert not found.keys() & {"sensitivity", "specificity", "f1", "average_precision"}
    assert scored(binary(0.27, ("No", "Yes"))).metrics()["sensitivity"] == 0.75


def test_predict_names_a_threshold_that_is_not_a_half(monkeypatch):
    said = []
    monkeypatch.setattr(predict.log, "info", lambda text, *values: said.append(text % values))
    for threshold in (0.5, 0.27):
        predict._explain_thresholds(binary(threshold).thresholds())
    assert said == ["The validation cases chose these thresholds: '1' above 0.27"]
