"""One decision for each case serves the column `prediction`, the metrics and the charts."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from gigatrain.tasks.classification import Classification
from gigatrain.tasks.metrics import youden_threshold

from gigatrain.data.cases import Case, ImageFiles
from gigatrain.infer.scores import Scores
from gigatrain.report.drawing import draw
from gigatrain.tasks.charts import LineChart

SECOND = [0.1, 0.25, 0.2, 0.3, 0.35, 0.9]  # the first two cases are of the first class


def scored(task, scorers=None):
    images = (ImageFiles((Path("x"),)),)
    cases = [Case(n, images, (task.classes[n > 1],), f"p{n}") for n in range(6)]
    return Scores(task, cases, [np.array([1 - p, p]) for p in SECOND], scorers or [task] * 6)


def binary(threshold, classes="01", applies=True):
    thresholds = {classes[1]: threshold}
    return Classification(classes=list(classes), thresholds=thresholds, applies_thresholds=applies)


def predictions(scores):
    return "".join(row["prediction"] for row in scores.case_rows(Path(), ()))


@pytest.mark.parametrize(
    ("applies", "wanted", "sensitivity"), [(True, "000111", 0.75), (False, "000001", 0.25)]
)
def test_the_metrics_are_those_of_the_predictions(applies, wanted, sensitivity):
    """A model of an earlier release stores a threshold that it has never predicted at."""
    scores = scored(task := binary(0.27, applies=applies))
    assert "".join(task.predictor(task).from_scores(r).prediction for r in scores.records) == wanted
    assert predictions(scores) == wanted and scores.figures()["sensitivity"] == sensitivity


def test_each_fold_decides_at_its_own_threshold():
    folds = [binary(0.05), binary(0.32)]
    scores = scored(folds[0].joined(folds), folds * 3)
    assert predictions(scores) == "101011"
    found = scores.figures()
    assert (found["sensitivity"], found["specificity"], found["accuracy"]) == (0.75, 0.5, 4 / 6)
    matrix = scores.task.charts_of(scores.cases, scores.records, scores.scorers)[-1]
    assert matrix.counts.tolist() == [[1, 1], [1, 3]]


def test_each_finding_has_its_threshold():
    task = binary(0.2, "xy").model_copy(update={"multilabel": True})
    assert task.predictor(task).from_scores(np.array([0.3, 0.3])).prediction == "y"


def test_of_three_classes_the_likeliest_is_predicted_and_scored():
    task = Classification(classes=list("abc"), thresholds={"a": 0.1})
    cases = [Case(n, (), (name,)) for n, name in enumerate("abc")]
    found = task.figures(cases, np.array([[0.3, 0.4, 0.3]] * 2 + [[0.3, 0.3, 0.4]]), [task] * 3)
    assert [found[f"sensitivity_{name}"] for name in "abc"] == [0, 1, 1]


def test_no_threshold_is_taken_from_a_model_that_is_worse_than_chance():
    assert youden_threshold(np.array([1.0, 0]), np.array([0.1, 0.2])) is None


@pytest.mark.parametrize("classes", [("cancer", "normal"), ("1", "2"), ("yes", "no")])
def test_both_classes_are_reported_unless_their_names_tell_the_positive_one(classes):
    found = scored(binary(0.27, classes)).figures()
    assert [found[f"sensitivity_{name}"] for name in classes] == [1, 0.75]
    assert not found.keys() & {"sensitivity", "specificity", "f1", "average_precision"}
    assert scored(binary(0.27, ("No", "Yes"))).figures()["sensitivity"] == 0.75


def test_a_chart_is_valid_xml_whatever_its_text():
    svg = draw(LineChart("", "grade\x0b1\x1b <&", {"a": ([0, 1], [0, 1])})).svg
    assert "grade\ufffd1\ufffd <&" in ElementTree.fromstring(svg).itertext()
