"""Numbers and grades as targets."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score

from gigatrain.tasks.pooled.targets.class_metrics import quadratic_kappa
from tests.support.project import rows


def test_kappa_is_quadratic():
    truth, grades = np.random.default_rng(0).integers(5, size=(2, 40)) // [[1], [2]] * [[1], [2]]
    expected = cohen_kappa_score(truth, grades, labels=range(5), weights="quadratic")
    assert quadratic_kappa(truth * 1.0, grades * 1.0) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("truth", "grades", "kappa"),
    [
        ([0, 1, 4, np.nan], [0, 4, 4, 1], 40 / 67),
        ([0, 1.5], [0, 2], 12 / 13),
        ([2, 2], [2, 2], np.nan),
    ],
)
def test_kappa_with_absent_fractional_and_constant_grades(truth, grades, kappa):
    found = quadratic_kappa(np.array(truth, float), np.array(grades, float))
    assert found == pytest.approx(kappa, nan_ok=True)


@pytest.mark.in_full
@pytest.mark.slow
def test_regression_learns_in_the_tables_units(run):
    Path("slides.csv").write_text(
        "image,label\n" + "".join(f"{i}.tiff,{100.5 + 50 * (i % 2)}\n" for i in range(6))
    )
    run("fit run.yaml task=regression train.epochs=8 train.schedule=cosine data.augment=false")
    run("predict slides.csv")
    values = [float(row["value_label"]) for row in rows("predictions/predictions.csv")]
    assert values == pytest.approx([100.5, 150.5] * 3, abs=15)
