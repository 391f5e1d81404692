"""Survival, alone and beside other targets. Its metrics equal lifelines' on the written files."""

from pathlib import Path

import numpy as np
import pytest
import torch
from lifelines.statistics import logrank_test
from lifelines.utils import concordance_index
from sklearn.metrics import mean_absolute_error, roc_auc_score

import gigatrain
from gigatrain.tasks.pooled.records import PooledRecord
from gigatrain.tasks.pooled.targets.survival import Survival
from tests.support.cohorts import column
from tests.support.project import rows

FIT = "fit cohort.yaml data.table=times.csv data.time=months"


@pytest.fixture
def times(cohort):
    """Bright pictures, which are the odd patients', have the shorter times."""
    lines = ["image,months,dead,alive,label,size"]
    for n in range(36):
        bright, dead = n // 2 % 2, int(n % 5 > 0)
        label, size = "" if n == 3 else "ab"[bright], "" if n % 7 == 0 else n / 7
        lines.append(f"{n}.png,{50 - 40 * bright + n / 4},{dead},{1 - dead},{label},{size}")
    Path("times.csv").write_text("\n".join(lines))
    return cohort


def c_index(cases):
    risks = column(cases, "value_risk")
    return concordance_index(column(cases, "time"), -risks, column(cases, "event"))


def metrics(path):
    return {row["metric"]: float(row["value"]) for row in rows(path)}


def test_the_loss_is_the_likelihood_of_the_hazards():
    target, hazards = Survival(classes=["risk"], ends=[2, 4, 8]), np.array([0.1, 0.2, 0.5])
    logits = torch.tensor(hazards).logit()
    # Time, event, and the chance of what was seen.
    seen = [(3, 1, 0.9 * 0.2), (2, 1, 0.1), (3, 0, 0.72), (2.5, 0, 0.9), (9, 1, 0.36), (0, 0, 1)]
    losses = torch.stack([target.loss(logits, np.array(case[:2]), None) for case in seen])
    assert (-losses).exp().tolist() == pytest.approx([chance for *_, chance in seen])
    assert target.scores(logits).tolist() == pytest.approx([1 - 1.98 / 3, 0.9, 0.72, 0.36])
    other = Survival(classes=["risk"], ends=[4, 8])
    record = PooledRecord(np.array([0.3, 0.8, 0.6]), other.cutoffs)
    assert target.convert(other, record).scores == pytest.approx([0.3, 0.9, 0.8, 0.6])


@pytest.mark.slow
def test_folds_and_their_ensemble(times):
    line = f"{FIT} task=survival data.censored=alive data.folds=2 data.fold=all train.epochs=2"
    assert "28 'event', 8 'censored'" in times(f"{line} output=cv")
    cases = rows("cv/out_of_fold.csv")
    assert column(cases, "event").tolist() == column(rows("times.csv"), "dead").tolist()
    assert metrics("cv/out_of_fold_metrics.csv") == {"c_index": c_index(cases)}
    time, event, risk = (column(cases, name) for name in ("time", "event", "value_risk"))
    high = risk > np.median(risk)
    p = logrank_test(time[high], time[~high], event[high], event[~high]).p_value
    assert f"log-rank p = {p:.2g}" in Path("cv/report.html").read_text()
    each = [gigatrain.load(f"cv/fold{k}").predict("0.png").values["risk"] for k in range(2)]
    times("predict 0.png --model cv")
    (row,) = rows("predictions/predictions.csv")
    assert float(row["value_risk"]) == pytest.approx(np.mean(each))


@pytest.mark.parametrize(
    ("settings", "row", "message"),
    [
        ("data.event=dead", "0.png,-1,1", "line 38: 'months' is '-1'"),
        ("data.event=dead", "0.png,1,2", "line 38: 'dead' is '2'. Write 1 or 0"),
        ("data.event=dead", "0.png,,1", "line 38: 'months' is empty"),
        ("data.event=dead data.censored=alive", "", "either data.event"),
    ],
)
def test_bad_times_and_events_name_their_row(times, settings, row, message):
    Path("times.csv").write_text(f"{Path('times.csv').read_text()}\n{row}")
    assert message in times(f"{FIT} task=survival {settings}", fails=True)


@pytest.mark.slow
def test_several_targets_with_empty_cells(times):
    targets = "data.targets.label=classification data.targets.size=regression"
    times(f"{FIT} task=mixed data.event=dead {targets} data.folds=2 data.fold=all output=cv")
    cases, found = rows("cv/out_of_fold.csv"), metrics("cv/out_of_fold_metrics.csv")
    labelled, sized = ([row for row in cases if row[f"label_{key}"]] for key in ("label", "size"))
    assert (len(labelled), len(sized)) == (35, 30)
    truth, scores = column(labelled, "label_label", str) == "b", column(labelled, "prob_label_b")
    called = scores >= column(labelled, "threshold_label_b")
    error = mean_absolute_error(column(sized, "label_size"), column(sized, "value_size"))
    assert [found[k] for k in ("label_auc", "label_sensitivity_b", "size_mae")] == pytest.approx(
        [roc_auc_score(truth, scores), called[truth].mean(), error]
    )
    assert found["survival_c_index"] == c_index(cases)
    assert set(gigatrain.load("cv").predict("0.png").probabilities) == {"label_a", "label_b"}


def test_a_run_is_scored_by_its_concordance(times):
    times(f"{FIT} task=survival data.event=dead data.val_fraction=0.5")
    times("evaluate runs/cohort --output scores")
    wanted = c_index(rows("scores/cases.csv"))
    assert metrics("scores/metrics.csv") == {"c_index": wanted}
    (epoch,) = rows("runs/cohort/metrics.csv")
    assert float(epoch["val_c_index"]) == pytest.approx(wanted, abs=1e-4)
