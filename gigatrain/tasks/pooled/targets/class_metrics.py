"""The metrics that papers report of a classifier, as scikit-learn defines them.

`truth` is 1, 0 or NaN for unknown, and `scores` are probabilities. A metric that the cases do not
define, such as the sensitivity without a positive case, is NaN.
"""

from collections.abc import Mapping

import numpy as np

from gigatrain.tasks.records import SumOfGaps, mean_of_known

MOST_GRADES = 12
_BINS = 10  # of equal width, for calibration
_SYMMETRIC = "brier", "ece"  # the same for both of two classes


def known(truth: np.ndarray, *others: np.ndarray) -> list[np.ndarray]:
    """The arrays without the cases whose truth is unknown."""
    kept = ~np.isnan(truth)
    return [truth[kept].astype(int), *(other[kept] for other in others)]


def youden_threshold(truth: np.ndarray, scores: np.ndarray) -> float | None:
    """The threshold with the highest sum of sensitivity and specificity; of equals, the lowest.

    It lies midway between two cases' scores, so that rounding moves neither across it. There
    is none if no threshold does better than chance.
    """
    from sklearn.metrics import roc_curve

    truth, scores = known(truth, scores)
    if len(set(truth)) < 2 or len(set(scores)) < 2:
        return None
    false, true, thresholds = roc_curve(truth, scores, drop_intermediate=False)
    # The first and the last point call no case and every case positive.
    gains = (true - false)[1:-1].round(12)
    if gains.max() <= 0:
        return None
    best = 1 + np.flatnonzero(gains == gains.max())[-1]
    return float(thresholds[best : best + 2].mean())


def of_classifier(
    truth: np.ndarray,
    scores: np.ndarray,
    called: np.ndarray,
    names: Mapping[int, str],
    multilabel: bool,
) -> dict[str, float]:
    """Each metric's mean over the columns in `names` and, of several, each column's own.

    The arrays are (cases, classes), and `called` has the predictions. Two classes that are both in
    `names` get no means: that of their sensitivities would pass for the disease's.
    """
    if multilabel:
        pairs = (known(truth[:, k], called[:, k]) for k in names)
        findings = [_of_decisions(labels, called, 2) for labels, called in pairs]
        balanced, f1 = mean_of_known([b for b, _ in findings]), [own[1] for _, own in findings]
    else:
        balanced, f1 = _of_decisions(truth.argmax(1), called.argmax(1), truth.shape[1])
    each = {
        name: {"f1": f1[k]} | _of_scores(truth[:, k], scores[:, k], called[:, k])
        for k, name in names.items()
    }
    kinds = list(next(iter(each.values())))
    means = by_class = kinds
    if len(each) == 1:
        by_class = []
    elif len(each) == 2 and not multilabel:
        means, by_class = list(_SYMMETRIC), [kind for kind in kinds if kind not in _SYMMETRIC]
    metrics = {"balanced_accuracy": balanced}
    metrics |= {kind: _over_classes([own[kind] for own in each.values()]) for kind in means}
    metrics |= {f"{kind}_{name}": own[kind] for kind in by_class for name, own in each.items()}
    return metrics


def _over_classes(values: list[float]) -> float:
    """The mean of the values that are defined. That of sums of gaps is such a sum too."""
    count = sum(isinstance(value, SumOfGaps) for value in values)
    if not count:
        return mean_of_known(values)
    gaps = [value.gaps if isinstance(value, SumOfGaps) else np.zeros(_BINS) for value in values]
    return SumOfGaps.of(np.concatenate(gaps) / count)


def _of_decisions(truth: np.ndarray, chosen: np.ndarray, classes: int) -> tuple[float, list[float]]:
    """Balanced accuracy, and each class's F1. Here both arrays hold class numbers."""
    from sklearn.metrics import precision_recall_fscore_support

    if not len(truth):
        return np.nan, [np.nan] * classes
    _, recall, f1, support = precision_recall_fscore_support(
        truth, chosen.astype(int), labels=range(classes), zero_division=np.nan
    )
    return float(recall[support > 0].mean()) if (support > 0).sum() > 1 else np.nan, f1.tolist()


def _of_scores(truth: np.ndarray, scores: np.ndarray, called: np.ndarray) -> dict[str, float]:
    """The metrics of one class against the rest."""
    from sklearn.metrics import average_precision_score

    truth, scores, called = known(truth, scores, called)
    both = len(set(truth)) == 2
    bins = np.searchsorted(np.linspace(0, 1, _BINS + 1)[1:-1], scores)  # as `calibration_curve`
    gaps = np.bincount(bins, truth - scores, _BINS)
    # Plain means, as scikit-learn's checks of its input would take most of a bootstrap's time.
    return {
        "average_precision": float(average_precision_score(truth, scores)) if both else np.nan,
        "sensitivity": _mean(called[truth == 1]),
        "specificity": _mean(~called[truth == 0]),
        "brier": _mean((truth - scores) ** 2),
        "ece": SumOfGaps.of(gaps / len(truth)) if len(truth) else np.nan,
    }


def quadratic_kappa(truth: np.ndarray, grades: np.ndarray) -> float:
    """Cohen's kappa with quadratic weights, in which a grade that is absent still is a step.

    In this form it is Lin's concordance, so it also takes labels such as 2.5.
    """
    truth, grades = truth[~np.isnan(truth)], grades[~np.isnan(truth)]
    if len(np.union1d(truth, grades)) < 2:
        return np.nan
    by_chance = truth.var() + grades.var() + (truth.mean() - grades.mean()) ** 2
    # Rounded, so that a constant prediction gets 0 and not -1e-16.
    return round(float(1 - np.mean((truth - grades) ** 2) / by_chance), 12) + 0.0


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else np.nan


def calibration_line(truth: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each bin that has cases: their mean probability, and the share that is positive."""
    from sklearn.calibration import calibration_curve

    share, mean = calibration_curve(*known(truth, scores), pos_label=1, n_bins=_BINS)
    return mean, share


def precision_line(truth: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Recall and precision, as the steps whose area is the average precision."""
    from sklearn.metrics import precision_recall_curve

    precision, recall, _ = precision_recall_curve(*known(truth, scores))
    return recall.repeat(2)[1:-1], precision[:-1].repeat(2)


def roc_line(truth: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The false and the true positive rates."""
    from sklearn.metrics import roc_curve

    return roc_curve(*known(truth, scores))[:2]


def area_under_curve(truth: np.ndarray, scores: np.ndarray) -> float:
    """The chance that a positive case ranks above a negative one, with ties counting half."""
    truth, scores = known(truth, scores)
    negatives, positives = np.sort(scores[truth == 0]), scores[truth == 1]
    if not (len(negatives) and len(positives)):
        return np.nan
    below = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
    return float(below.sum() / (2 * len(negatives) * len(positives)))
