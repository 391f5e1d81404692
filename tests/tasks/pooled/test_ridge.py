"""Each target's linear baseline, against scikit-learn and lifelines."""

import numpy as np
import pytest

from gigatrain.tasks.pooled import ridge
from gigatrain.tasks.pooled.targets.classification import Classification
from gigatrain.tasks.pooled.targets.regression import Regression
from gigatrain.tasks.pooled.targets.survival import Survival

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(80, 6)) @ RANDOM.normal(size=(6, 6))
X = (X - X.mean(0)) / X.std(0)
SIGNAL = X[:, 0] - X[:, 1] + RANDOM.normal(size=80)
PATIENTS = list(map(str, range(80)))
PENALTY = 3  # on the summed loss, with six features of variance 1


@pytest.fixture
def fit(monkeypatch):
    monkeypatch.setattr(ridge, "_PENALTIES", np.array([PENALTY / 6]))
    return lambda target, truth: ridge.fit_ridge(
        X, truth, PATIENTS, target.baseline_loss, target.baseline_outputs
    )


def test_classes_get_logistic_regression(fit):
    from sklearn.linear_model import LogisticRegression

    labels = np.digitize(SIGNAL, [-1, 1])
    weights, _ = fit(Classification(classes=list("abc")), np.eye(3)[labels])
    reference = LogisticRegression(C=1 / PENALTY, tol=1e-8).fit(X, labels)
    np.testing.assert_allclose(weights.T, reference.coef_, atol=2e-3)


def test_numbers_get_ridge_regression_without_the_unknown_ones(fit):
    from sklearn.linear_model import Ridge

    truth = np.c_[5 + 2 * SIGNAL, np.where(np.arange(80) < 50, SIGNAL, np.nan)]
    weights, _ = fit(Regression(classes=["a", "b"], mean=[5, 0], std=[2, 1]), truth)
    for own, count in zip(weights.T, (80, 50), strict=True):
        reference = Ridge(PENALTY).fit(X[:count], SIGNAL[:count])
        np.testing.assert_allclose(own, reference.coef_, atol=2e-3)


@pytest.mark.slow
def test_survival_gets_ridge_cox(fit):
    import lifelines
    import pandas

    truth = np.c_[np.exp(-SIGNAL), np.arange(80) % 3 > 0]
    weights, _ = fit(Survival(classes=["risk"], ends=[1, 2]), truth)
    table = pandas.DataFrame(np.c_[X, truth], columns=[*"abcdef", "time", "event"])
    # lifelines penalises the mean loss, and standardises by the sample's deviation.
    reference = lifelines.CoxPHFitter(penalizer=PENALTY * 79 / 80**2).fit(table, "time", "event")
    np.testing.assert_allclose(weights[:, 0], reference.params_, atol=2e-3)


def test_tied_events_share_their_risk_set():
    import torch

    truth, risks = torch.tensor([[1.0, 1], [1, 1], [1, 0], [0.5, 0]]), torch.zeros(4, 1)
    loss = Survival(classes=["risk"], ends=[1]).baseline_loss(risks, truth)
    assert float(loss) == pytest.approx(2 * np.log(3))


def test_copies_of_a_patient_do_not_lower_the_penalty():
    """The labels are noise, which a weak penalty would learn from a held-out case's copy."""
    target, random = Regression(classes=["a"], mean=[0], std=[1]), np.random.default_rng(1)
    features, truth = (random.normal(size=(30, width)).repeat(3, 0) for width in (60, 1))

    def explained(patients):
        weights, _ = ridge.fit_ridge(features, truth, patients, target.baseline_loss, 1)
        return (features @ weights).std() / truth.std()

    assert explained([str(n // 3) for n in range(90)]) < 0.7 * explained(list(map(str, range(90))))
