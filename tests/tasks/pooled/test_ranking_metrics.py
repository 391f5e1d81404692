"""The metrics that rank cases equal those of lifelines and scikit-learn, also with many ties."""

import numpy as np
import pytest
from lifelines import KaplanMeierFitter
from lifelines.statistics import logrank_test
from lifelines.utils import concordance_index
from numpy.testing import assert_allclose
from sklearn.metrics import roc_auc_score

from gigatrain.tasks.pooled.targets.class_metrics import area_under_curve
from gigatrain.tasks.pooled.targets.survival_metrics import (
    concordance,
    kaplan_meier,
    survival_curve,
)


def cohorts(count):
    """Yield times, events and risks. Each has few distinct values, and a time may be 0."""
    for seed in range(count):
        random = np.random.default_rng(seed)
        size = random.integers(12, 60)
        times = random.integers(random.integers(3, 12), size=size).astype(float)
        events = (random.random(size) < random.uniform(0.3, 1)).astype(float)
        yield times, events, random.integers(5, size=size) - times // 4


def test_concordance():
    for times, events, risks in cohorts(100):
        wanted = concordance_index(times, -risks, events)
        assert concordance(times, events, risks) == pytest.approx(wanted, abs=1e-12)


@pytest.mark.parametrize(
    ("times", "events"), [([], []), ([1, 2], [0, 0]), ([1, 1], [1, 1]), ([1, 2], [0, 1])]
)
def test_concordance_needs_a_pair_whose_order_is_known(times, events):
    assert np.isnan(concordance(np.array(times), np.array(events), np.arange(len(times))))


def test_the_survival_curve_and_its_interval():
    for times, events, _ in cohorts(20):
        steps, curve, low, high = survival_curve(np.c_[times, events])
        fitted = KaplanMeierFitter().fit(times, events)
        assert steps.tolist() == sorted(set(times))
        assert_allclose(curve, fitted.survival_function_.loc[steps].to_numpy()[:, 0], atol=1e-12)
        assert_allclose(np.c_[low, high], fitted.confidence_interval_.loc[steps], atol=1e-9)


def test_the_log_rank_test_compares_the_cases_above_and_below_the_median_risk():
    for times, events, risks in cohorts(20):
        high, chart = risks > np.median(risks), kaplan_meier(np.c_[times, events], risks)
        p = logrank_test(times[high], times[~high], events[high], events[~high]).p_value
        assert chart.title.endswith(f"log-rank p = {p:.2g}")
        assert chart.groups["high risk"][:, 0].tolist() == times[high].tolist()


def test_there_are_no_curves_without_an_event_or_with_equal_risks():
    assert kaplan_meier(np.array([[1.0, 0], [2, 0]]), np.array([0, 1])) is None
    assert kaplan_meier(np.array([[1.0, 1], [2, 1]]), np.array([1, 1])) is None


def test_the_area_under_the_curve_leaves_out_unknown_labels():
    random = np.random.default_rng(0)
    for size in range(2, 60):
        truth = np.r_[0, 1, random.choice([0, 1, np.nan], size)]
        scores, known = random.integers(6, size=len(truth)) / 5, ~np.isnan(truth)
        wanted = roc_auc_score(truth[known], scores[known])
        assert area_under_curve(truth, scores) == pytest.approx(wanted, abs=1e-12)
    assert np.isnan(area_under_curve(np.array([1, 1, np.nan]), np.array([0.1, 0.2, 0.3])))
