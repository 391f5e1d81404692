"""The interval of the calibration error holds its value, and does not exclude the truth."""

import numpy as np
import pytest

from gigatrain.infer.scores import _bootstrap
from gigatrain.tasks.pooled.targets import class_metrics


def interval(monkeypatch, classes, shift):
    """The value and the bounds, for 400 cases whose labels are `shift` away from calibrated."""
    monkeypatch.setattr("gigatrain.infer.scores.RESAMPLES", 100)
    monkeypatch.setattr("sklearn.metrics.average_precision_score", lambda *_: 0)  # for speed
    monkeypatch.setattr(class_metrics, "_of_decisions", lambda *_: (0, [0] * classes))
    random = np.random.default_rng(0)
    scores = random.dirichlet(np.ones(classes), 400)
    truth = random.multinomial(1, (1 - shift) * scores + shift * np.eye(classes)[0]).astype(float)

    def metrics(picks):
        rows, names = [n for n, _ in picks], {k: str(k) for k in range(classes)}
        called = scores[rows] > 0.5
        return class_metrics.of_classifier(truth[rows], scores[rows], called, names, False)

    values = metrics([(n, 0) for n in range(400)])
    bounds = _bootstrap([[n] for n in range(400)], metrics, values)
    return {k: (bounds[k]["low"], v, bounds[k]["high"]) for k, v in values.items() if "ece" in k}


@pytest.mark.parametrize("classes", [2, 3])
def test_a_calibrated_model_may_have_no_error(classes, monkeypatch):
    for low, value, high in interval(monkeypatch, classes, 0).values():
        assert 0 == low < value < high


def test_a_miscalibrated_model_has_some(monkeypatch):
    low, value, high = interval(monkeypatch, 2, 0.5)["ece"]
    assert 0.1 < low < 0.25 < high and low < value < high
