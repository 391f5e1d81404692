"""The linear baseline beside the results of runs on frozen features."""

import csv
from pathlib import Path

import h5py
import numpy as np
import pytest

from gigatrain.store.baselines import BASELINE, read_baseline
from gigatrain.tasks.pooled import frozen


def rows(path):
    with Path(path).open(encoding="utf-8-sig") as file:
        return {row["metric"]: row for row in csv.DictReader(file)}


def write_features(name, numbers, flipped=False):
    """The mean vector tells the class and the time. Only the age tells the size."""
    lines = ["image,label,time,event,age,size"]
    for n in numbers:
        random = np.random.default_rng(n)
        with h5py.File(f"{n}.h5", "w") as file:
            file["features"] = (100 + random.normal(size=(5 + n % 4, 8)) + 3 * (n % 2)).astype("f4")
        age = random.integers(30, 90)
        lines.append(
            f"{n}.h5,{'ab'[(n + flipped) % 2]},{9 - 5 * (n % 2) + n / 99},1,{age},{age / 7}"
        )
    Path(name).write_text("\n".join(lines) + "\n")


@pytest.fixture
def features(run):
    write_features("cases.csv", range(30))
    write_features("other.csv", range(30, 40))
    config = "task: classification\ndata: {table: cases.csv, features: image}\ntrain: {epochs: 1}\n"
    Path("f.yaml").write_text(config)
    return run


def test_a_stored_baseline_scores_another_table(features):
    assert "Linear baseline on mean features:  val_auc 1.0000" in features("fit f.yaml")
    assert "linear baseline" in Path("runs/f/report.html").read_text()
    assert "baseline 1.0000" in features("evaluate runs/f --data other.csv")
    assert float(rows("runs/f/evaluation/other/metrics.csv")["accuracy"]["baseline"]) == 1
    assert "<th>baseline" in Path("runs/f/evaluation/other/report.html").read_text()
    write_features("other.csv", range(30, 40), flipped=True)  # it never sees the scored labels
    features("evaluate runs/f --data other.csv")
    assert float(rows("runs/f/evaluation/other/metrics.csv")["auc"]["baseline"]) == 0
    stored = read_baseline(Path("runs/f"))
    assert {size for array in vars(stored).values() for size in array.shape} == {8, 2}
    Path("runs/f", BASELINE).unlink()  # as in a run of an earlier release
    assert "baseline" not in features("evaluate runs/f --data other.csv")
    assert "baseline" not in rows("runs/f/evaluation/other/metrics.csv")["auc"]
    features("fit f.yaml")
    np.testing.assert_array_equal(read_baseline(Path("runs/f")).weights, stored.weights)


def test_each_target_and_covariate_of_a_mixed_task_in_folds(features):
    targets = "{label: classification, size: regression}"
    Path("f.yaml").write_text(
        "task: mixed\ntrain: {epochs: 1}\ndata: {table: cases.csv, features: image, time: time, "
        f"event: event, covariates: [age], folds: 2, fold: all, targets: {targets}}}\n"
    )
    features("fit f.yaml")
    baseline = {name: float(row["baseline"]) for name, row in rows("runs/f/cv.csv").items()}
    assert baseline["label_auc"] == 1 and baseline["survival_c_index"] > 0.65
    assert baseline["size_mae"] < 0.2


def test_a_frozen_backbone_computes_each_image_once_and_a_tuned_one_has_none(run, monkeypatch):
    encoded, encode = [], frozen.encode
    monkeypatch.setattr(frozen, "encode", lambda *args: encoded.append(1) or encode(*args))
    run("fit run.yaml model.tune=none")
    assert "baseline" in run("evaluate runs/run") and len(encoded) == 6
    assert "baseline" not in run("fit run.yaml output=tuned")
    assert not Path("tuned", BASELINE).exists()
