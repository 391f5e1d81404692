"""`data.fold: all`, and folds from a column."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import recall_score, roc_auc_score
from torch.testing import assert_close

import gigatrain
from gigatrain.commands import fit
from gigatrain.config.files import load_config
from gigatrain.store.run import Run
from tests.support.cohorts import column
from tests.support.project import rows, weights
from tests.support.segmentation import write_masks
from tests.support.stored import copy_stored

FOLDS = "cohort.yaml data.folds=3 data.fold=all"
FIT = f"fit {FOLDS}"


@pytest.fixture(autouse=True)
def without_heatmaps_in_reports(monkeypatch):
    monkeypatch.setattr("gigatrain.train.trainer.Trainer.report_heatmaps", lambda _: None)


def files(folder):
    """All but the folds' own reports, which state the process's memory, and the file stamps."""
    paths = (p for p in Path(folder).rglob("*") if p.is_file())
    varying = {"sources.json", "last.safetensors"}
    kept = (p for p in paths if p.name not in varying and not p.match("fold?/report.html"))
    return {str(path.relative_to(folder)): path.read_bytes() for path in kept}


def test_each_case_is_scored_by_a_model_that_never_saw_it(cohort):
    printed = cohort(f"{FIT} train.epochs=2 output=cv")
    cases = rows("cv/out_of_fold.csv")
    assert [row["image"] for row in cases] == [f"../{number}.png" for number in range(24)]
    areas = []
    for fold in range(3):
        own = [row for row in cases if row["fold"] == str(fold)]
        splits = rows(f"cv/fold{fold}/splits.csv")
        sides = {
            side: {r["patient"] for r in splits if r["split"] == side}
            for side in ("train", "val", "test")
        }
        assert sides["test"] == {row["patient"] for row in own}
        assert sorted(map(len, sides.values())) == [2, 4, 6]  # of 12, so none is on two sides
        model = gigatrain.load(f"cv/fold{fold}")
        found = [model.predict(Path("cv", row["image"])).probabilities["b"] for row in own]
        assert column(own, "prob_b") == pytest.approx(found)
        card = json.loads(Path(f"cv/fold{fold}/model/model.json").read_text())
        assert set(column(own, "threshold_b")) == {card["targets"]["thresholds"]["b"]}
        areas.append(roc_auc_score(column(own, "label", str), found))
    auc = rows("cv/cv.csv")[0]
    assert list(auc) == ["metric", "mean", "std"] and auc["metric"] == "auc"
    assert [float(auc["mean"]), float(auc["std"])] == pytest.approx(
        [np.mean(areas), np.std(areas, ddof=1)]
    )
    assert f"{np.mean(areas):.4f} ± " in printed
    truth, called = (
        column(cases, "label", str) == "b",
        column(cases, "prob_b") > column(cases, "threshold_b"),
    )
    pooled = {row["metric"]: float(row["value"]) for row in rows("cv/out_of_fold_metrics.csv")}
    assert pooled["sensitivity_b"] == pytest.approx(recall_score(truth, called))
    assert pooled["specificity_b"] == pytest.approx(recall_score(~truth, ~called))

    cohort("evaluate cv --by site")
    assert rows("cv/evaluation/out_of_fold/metrics.csv") == rows("cv/out_of_fold_metrics.csv")
    assert "ensemble of 3 models" in cohort("evaluate cv --data outside.csv")
    assert "all 24 cases" in cohort("evaluate cv --data cohort.csv", fails=True)
    assert "Give another table with --data" in cohort("evaluate cv --against cv/fold0", fails=True)
    before = files("cv")
    assert "data.folds" in cohort(f"{FIT} data.folds=4 output=cv", fails=True)
    assert files("cv") == before
    assert "already holds" in cohort("fit cohort.yaml output=cv", fails=True)
    assert "already holds a run of one model" in cohort(f"{FIT} output=cv/fold0", fails=True)


@pytest.mark.slow
def test_trained_further_it_has_the_scores_of_its_new_models(cohort, trained):
    cases = rows(trained(f"{FOLDS} output=cv") / "out_of_fold.csv")
    Path("cv/evaluation/out_of_fold").mkdir(parents=True)
    cohort(f"{FIT} train.epochs=2 output=cv")
    row = rows("cv/out_of_fold.csv")[0]
    now = gigatrain.load(f"cv/fold{row['fold']}").predict("0.png").probabilities["b"]
    assert float(row["prob_b"]) == pytest.approx(now) and rows("cv/out_of_fold.csv") != cases
    assert not Path("cv/evaluation").exists() and Path("cv/evaluation-of-earlier-model-1").is_dir()


@pytest.mark.slow
def test_stopped_or_trained_by_separate_jobs_it_gives_the_same_files(cohort, trained, monkeypatch):
    line = f"{FIT} output=cv"
    calm = files(trained(f"{FOLDS} output=cv"))
    shutil.rmtree("cv")
    cohort("fit cohort.yaml data.folds=3 data.fold=2 data.nested=true output=cv/fold2")
    fit_run = fit.fit_run

    def stop(config, *rest):
        outcome = fit_run(config, *rest)
        if config.output.name == "fold1":
            raise gigatrain.Error("stopped")
        return outcome

    with monkeypatch.context() as patch:
        patch.setattr(fit, "fit_run", stop)
        cohort(line, fails=True)
    assert "not finished" in cohort("predict 0.png --model cv", fails=True)
    cohort(line)
    assert files("cv") == calm
    Path("cv/cv.csv").write_text("my notes")
    cohort(line)
    assert files("cv") | {".gigatrain-fit": b""} == calm | {
        "cv.csv": b"my notes",
        ".gigatrain-fit": b"",
    }

    # A refused command changes nothing, though its first fold would be a new run.
    shutil.move("cv/fold0", "fold0")
    before = files("cv")
    assert "train.seed" in cohort(f"{line} train.seed=5", fails=True) and files("cv") == before
    shutil.move("fold0", "cv/fold0")

    # A fold's scores follow a held-out file, though that fold does not train again.
    row = next(row for row in rows("cv/out_of_fold.csv") if row["fold"] == "0")
    shutil.copy("30.png", name := Path(row["image"]).name)
    assert f"changed since: {name}" in cohort(line, fails=True)
    shutil.rmtree("cv/fold1"), shutil.rmtree("cv/fold2")
    cohort(line)
    now = next(r for r in rows("cv/out_of_fold.csv") if r["image"] == row["image"])["prob_b"]
    expected = gigatrain.load("cv/fold0").predict(name).probabilities["b"]
    assert float(now) == pytest.approx(expected) and now != row["prob_b"]


def test_folds_come_from_a_column(cohort):
    line = "fit cohort.yaml task=regression data.label=grade data.folds=Site"
    cohort(f"{line} data.fold=all data.score_by=[patient,eye] output=cv")
    assert [row["name"] for row in rows("cv/folds.csv")] == ["<b>south", "'=west", "north"]
    sites = {f"../{row['image']}": row["site"] for row in rows("cohort.csv")}
    found = {(row["fold"], sites[row["image"]]) for row in rows("cv/out_of_fold.csv")}
    assert found == {("0", "<b>south"), ("1", "=west"), ("2", "north")}
    page = Path("cv/report.html").read_text()
    assert "&lt;b&gt;south" in page and "<b>south" not in page
    groups = rows("cv/out_of_fold_groups.csv")
    assert [(row["patient"], row["eye"]) for row in groups] == [(f"p{n}", "L") for n in range(12)]
    errors = column(groups, "label") - column(groups, "value_grade")
    pooled = {row["metric"]: float(row["value"]) for row in rows("cv/out_of_fold_metrics.csv")}
    assert pooled["mae"] == pytest.approx(abs(errors).mean())

    cohort(f"{line} data.fold=2 output=one")
    held = {row["image"] for row in rows("one/splits.csv") if row["split"] == "val"}
    assert held == {image for image, site in sites.items() if site == "north"}


@pytest.mark.parametrize(
    ("overrides", "old", "new", "message"),
    [
        ("data.fold=all", "", "", "Set folds too"),
        ("data.folds=1", "", "", "a whole number from 2"),
        ("data.folds=3 data.fold=every", "", "", "or all"),
        ("data.folds=centre", "", "", "no column 'centre'"),
        ("data.folds=eye", "", "", "fewer than two folds"),
        ("data.folds=site data.fold=3", "", "", "has 3 folds"),
        ("data.folds=site", "north", "", "line 2: 'site' is empty"),
        ("data.folds=site", "north", "=west", "Keep a patient to one fold"),
        ("data.folds=site data.fold=all", "p0,a", "p0,rare", "cannot score fold2"),
    ],
)
def test_mistakes_are_found_before_any_fold_is_trained(cohort, overrides, old, new, message):
    table = Path("cohort.csv")
    table.write_text(table.read_text().replace(old, new, 1))
    error = cohort(f"fit cohort.yaml {overrides} output=cv", fails=True)
    assert message in error and not Path("cv").exists()


@pytest.mark.slow
def test_each_fold_starts_from_its_own_in_an_earlier_run(cohort, trained):
    trained(f"{FOLDS} output=cv").rename("first")
    again = f"{FIT} model.start_from=first train.lr=1e-12"
    assert "left out" not in cohort(f"{again} output=second")
    for fold in range(3):
        assert_close(weights(f"second/fold{fold}"), weights(f"first/fold{fold}"))
    # Another seed deals other folds.
    assert "with the same folds" in cohort(f"{again} train.seed=1 output=third", fails=True)
    assert not Path("third").exists()
    assert "first has 3 folds" in cohort(f"{again} data.folds=2 output=fourth", fails=True)


def test_stored_folds_that_leak_score_only_what_they_have_not_seen(cohort):
    copy_stored("fa0cd86/folds")
    config = load_config(Path("folds/config.yaml"))
    patients = {
        Path(row[config.data.features]).name: row["patient_id"] for row in rows(config.data.table)
    }
    unseen = set()
    for fold in Path("folds").glob("fold?"):
        sides = {Path(row["image"]).name: row["split"] for row in rows(fold / "splits.csv")}
        seen = {patients[name] for name, side in sides.items() if side != "test"}
        unseen |= {name for name in sides if patients[name] not in seen}
    assert 0 < len(unseen) < len(patients)
    assert f"{len(patients) - len(unseen)} of {len(patients)} cases" in cohort(
        "fit folds/config.yaml"
    )
    assert {Path(row["image"]).name for row in rows("folds/out_of_fold.csv")} == unseen
    cohort("evaluate folds --split val")
    assert {Path(r["image"]).name for r in rows("folds/evaluation/out_of_fold/cases.csv")} == unseen
    shutil.rmtree("folds/fold1")
    assert "Start another run" in cohort("fit folds/config.yaml", fails=True)


def test_the_remaining_folds_take_the_defaults_of_those_that_have_begun(run, monkeypatch):
    line = f"fit run.yaml task=segmentation model=unet {write_masks()} data.folds=2"
    line += " data.val_fraction=0 data.mpp=2"
    run(f"{line} data.fold=0 data.nested=true output=cv/fold0")
    monkeypatch.setattr("gigatrain.config.recipes.schedule._WARM_UP", 0.5)  # a later release
    run(f"{line} data.fold=all output=cv")
    assert [member.spec().train.warmup for member in Run.open(Path("cv")).members] == [0.1, 0.1]
    stored = load_config(Path("cv/config.yaml"))
    assert (stored.train.warmup, stored.train.schedule, stored.data.fold) == (0.1, "cosine", "all")
    before = weights("cv/fold1")
    run("fit cv/config.yaml")
    assert_close(weights("cv/fold1"), before)
