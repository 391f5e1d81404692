"""The metrics of `evaluate` equal scikit-learn's on the files that it writes."""

import json
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

from tests.support.cohorts import column
from tests.support.project import rows


def of_class(cases, name, truth, called):
    scores = column(cases, f"prob_{name}")
    if f"threshold_{name}" in cases[0]:
        assert np.array_equal(called, scores > column(cases, f"threshold_{name}"))
    share, mean = calibration_curve(truth, scores, n_bins=10)
    counts = np.histogram(scores, 10, (0, 1))[0]
    return {
        "auc": sk.roc_auc_score(truth, scores),
        "f1": sk.f1_score(truth, called),
        "average_precision": sk.average_precision_score(truth, scores),
        "sensitivity": sk.recall_score(truth, called),
        "specificity": sk.recall_score(truth, called, pos_label=False),
        "brier": sk.brier_score_loss(truth, scores),
        "ece": np.average(abs(share - mean), weights=counts[counts > 0]),
    }


def with_means(each):
    found = {k: np.mean([own[k] for own in each.values()]) for k in next(iter(each.values()))}
    by_class = {f"{k}_{name}": value for name, own in each.items() for k, value in own.items()}
    return found | (by_class if len(each) > 1 else {})


def of_classes(cases, names):
    labels, called = column(cases, "label", str), column(cases, "prediction", str)
    found = with_means({n: of_class(cases, n, labels == n, called == n) for n in names})
    if len(names) == 2:  # what is the same for both has no class in its name, and the rest no mean
        same = "auc", "brier", "ece"
        found = {k: v for k, v in found.items() if k.startswith(same) != k.endswith(("_a", "_b"))}
    if names == "0123":  # grades
        found["kappa"] = sk.cohen_kappa_score(labels, called, labels=[*names], weights="quadratic")
    return found | {
        "accuracy": sk.accuracy_score(labels, called),
        "balanced_accuracy": sk.balanced_accuracy_score(labels, called),
    }


def written(table, name="value"):
    return pytest.approx({row["metric"]: float(row[name]) for row in table}, abs=1e-12)


def test_two_classes_by_site_and_against_another_run(cohort):
    cohort("fit cohort.yaml data.val_fraction=0.5 output=one")
    cohort("fit cohort.yaml train.seed=1 train.lr=1e-4 output=two")
    assert "flatters" in cohort("evaluate one")
    cases = rows("one/evaluation/val/cases.csv")
    truth, scores = column(cases, "label", str) == "b", column(cases, "prob_b")
    stored = json.loads(Path("one/model/model.json").read_text())["targets"]["thresholds"]["b"]
    sums = [sk.balanced_accuracy_score(truth, scores >= limit) for limit in (stored, *scores)]
    assert sums[0] == max(sums) and stored != 0.5

    cohort("evaluate one --data outside.csv --by site --against two --output scores")
    cohort("evaluate two --data outside.csv --output other")
    cases, others = rows("scores/cases.csv"), rows("other/cases.csv")
    assert set(column(cases, "threshold_b")) == {stored}
    ours, theirs = of_classes(cases, "ab"), of_classes(others, "ab")
    assert ours == written(rows("scores/metrics.csv"))
    gaps = {name: ours[name] - theirs[name] for name in ours}
    assert any(gaps.values()) and gaps == written(rows("scores/comparison.csv"), "difference")
    north = [
        case for case, row in zip(cases, rows("outside.csv"), strict=True) if row["site"] == "north"
    ]
    by_site = [row for row in rows("scores/by_column.csv") if row["group"] == "north"]
    assert of_classes(north, "ab") == written(by_site)
    assert {path.stem for path in Path("scores").glob("*.svg")} == {
        "roc",
        "precision",
        "calibration",
    }
    assert "<b>south" not in Path("scores/report.html").read_text()
    assert "no column 'centre'" in cohort("evaluate one --by centre", fails=True)


def test_several_classes_scored_by_groups(cohort):
    cohort("fit cohort.yaml data.label=grade data.score_by=[patient,eye] output=one")
    assert "12 images of outside" in (
        printed := cohort("evaluate one --data outside.csv --output scores")
    )
    assert "6 groups" in printed
    cases, groups = rows("scores/cases.csv"), rows("scores/groups.csv")
    keys = [(f"p{number}", "L", "2") for number in range(12, 18)]
    assert [(row["patient"], row["eye"], row["images"]) for row in groups] == keys
    assert set(column(cases, "eye", str)) == {"L"}
    assert column(groups, "prob_2") == pytest.approx(column(cases, "prob_2").reshape(6, 2).mean(1))
    assert of_classes(groups, "0123") == written(rows("scores/metrics.csv"))

    line = "predict outside.csv --model one --table-only"
    Path("24.png").rename("away.png")
    cohort(line, fails=True)
    first, *rest = rows("predictions/groups.csv")
    assert first["status"].startswith("failed") and not first["prob_2"]
    assert set(column(rest, "status", str)) == {"ok"}
    Path("away.png").rename("24.png")
    cohort(line)
    cohort("predict 0.png 24.png --model one --table-only")  # adds no group, and loses none
    predicted = rows("predictions/groups.csv")
    assert [(row["patient"], row["eye"], row["images"]) for row in predicted] == keys
    assert column(predicted, "prob_2") == pytest.approx(column(groups, "prob_2"))
    assert [row["prediction"] for row in predicted] == [row["prediction"] for row in groups]
    lines = Path("outside.csv").read_text().splitlines(True)
    Path("fewer.csv").write_text("".join(lines[:2]))
    cohort("predict fewer.csv --model one --table-only")  # the first group has lost an image
    (first,) = (row for row in rows("predictions/groups.csv") if row["patient"] == "p12")
    assert first["images"] == "1"
    assert float(first["prob_2"]) == pytest.approx(float(cases[0]["prob_2"]))
    Path("predictions/groups.csv").write_text("mine")
    assert "was edited" in cohort(line, fails=True)


def test_findings_with_unknown_labels(cohort):
    lines = [f"{n}.png,{n // 2 % 2},{('1', '0', '')[n % 3]}" for n in range(24)]
    Path("findings.csv").write_text("\n".join(["image,x,y", *lines]))
    cohort("fit cohort.yaml data.table=findings.csv data.label=[x,y] output=one")
    cohort("evaluate one --split train --output scores")
    each, balanced, right = {}, [], []
    for place, name in enumerate("xy"):
        known = [r for r in rows("scores/cases.csv") if r["label"].split(";")[place] != "ignore"]
        truth = np.array([row["label"].split(";")[place] == "1" for row in known])
        called = np.array([name in row["prediction"] for row in known])
        each[name] = of_class(known, name, truth, called)
        balanced.append(sk.balanced_accuracy_score(truth, called))
        right += list(truth == called)
    wanted = with_means(each) | {"balanced_accuracy": np.mean(balanced), "accuracy": np.mean(right)}
    assert wanted == written(rows("scores/metrics.csv"))


def test_grades(cohort):
    cohort("fit cohort.yaml task=regression data.label=grade output=one")
    cohort("evaluate one --data outside.csv --output scores")
    cases = rows("scores/cases.csv")
    truth, values, grades = (column(cases, name) for name in ("label", "value_grade", "prediction"))
    assert written(rows("scores/metrics.csv")) == {
        "kappa": sk.cohen_kappa_score(truth, grades, weights="quadratic"),
        "mae": sk.mean_absolute_error(truth, values),
        "rmse": sk.mean_squared_error(truth, values) ** 0.5,
    }
