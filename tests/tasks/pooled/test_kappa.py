"""Quadratic kappa for a classification whose classes are grades."""

import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score

from gigatrain.tasks.pooled.targets.classification import Classification
from gigatrain.tasks.pooled.targets.target import Scored


def metrics(classes):
    generator, count = np.random.default_rng(0), len(classes)
    truth = generator.integers(0, count, 40)
    scores = generator.random((40, count)) + 0.4 * np.eye(count)[truth]
    scored = Scored(np.eye(count)[truth], scores, np.full_like(scores, 0.5))
    return Classification(classes=classes).metrics(scored, False), truth, scores.argmax(1)


@pytest.mark.parametrize("form", ["{}", "G{}", "grade_{}"])
def test_kappa_counts_a_grade_that_is_absent_as_a_step(form):
    grades = np.array([0, 1, 3, 4])
    values, truth, chosen = metrics([form.format(grade) for grade in grades])
    wanted = cohen_kappa_score(grades[truth], grades[chosen], labels=range(5), weights="quadratic")
    assert values["kappa"] == pytest.approx(wanted)


@pytest.mark.parametrize(
    "classes", ["0 1", "a b c", "1 2 other", "10 200 3000", "site1 site2 site3"]
)
def test_other_classes_have_no_kappa(classes):
    assert "kappa" not in metrics(classes.split())[0]
