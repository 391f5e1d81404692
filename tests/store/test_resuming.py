"""A checkpoint names no patient, and a run still knows which row has changed."""

import json
import shutil
from pathlib import Path

import pytest

from gigatrain.errors import Error
from gigatrain.store import checkpoint, saving
from gigatrain.store.run import CARD, WEIGHTS, Run
from tests.support.stored import resumed_study

HEAD = "image,label,patient,age,split,mpp\n"
SIDES = "train train train val val test".split()
ROWS = [f"{k}.tiff,{'ab'[k % 2]},MRN4711{k},6{k}.125,{side},0.5\n" for k, side in enumerate(SIDES)]
LINE = "run.yaml data.covariates=age data.mpp=4 data.source_mpp=mpp data.where.patient=MRN4711*"
RUN = Path("runs/run")


@pytest.fixture(autouse=True)
def without_reports(monkeypatch):
    monkeypatch.setattr("gigatrain.report.training.Reporter.write", lambda *_: None)
    monkeypatch.setattr("gigatrain.train.trainer.Trainer.report_heatmaps", lambda _: None)


@pytest.fixture
def fitted(run, trained):
    Path("slides.csv").write_text(HEAD + "".join(ROWS))
    trained(LINE)
    return run


def refusal(rows):
    Path("slides.csv").write_text(HEAD + "".join(rows))
    with pytest.raises(Error, match="other settings or data") as error:
        resumed_study(LINE)
    return str(error.value).splitlines()[1].rpartition("slides.csv")[2]


def test_nothing_of_a_single_case_is_in_the_checkpoint(fitted):
    notes, cases = checkpoint.read(RUN).notes, json.loads((RUN / "cases.json").read_text())
    assert (notes["format"], notes["splits"]) == (4, SIDES) and "best" not in notes
    assert not notes["literal_table"] and not Run(RUN).card.literal_table
    assert len(cases["best"]) == 2 and len(set(cases["digests"])) == 6
    for path in (checkpoint.LAST, WEIGHTS, CARD):
        data = (RUN / path).read_bytes()
        for secret in ("MRN4711", "60.125", "64.125", ".tiff", *cases["digests"]):
            assert secret.encode() not in data


def test_a_changed_case_is_named_by_its_row(fitted):
    for old, new in (
        (",a,", ",b,"),
        ("MRN47112", "MRN47119"),
        ("62.125", "26.125"),
        (",0.5", ",0.4"),
    ):
        rows = [*ROWS[:2], ROWS[2].replace(old, new), *ROWS[3:]]
        assert refusal(rows) == ", line 4: the case is new or has changed"
    assert refusal(ROWS[:1] + ROWS[2:]) == ", line 3: a case has gone from here, or moved"
    assert refusal(ROWS[:-1]) == " had 6 cases, and has 5"
    for number, old, new in ((0, "train", "test"), (3, "val", "train"), (5, "test", "train")):
        rows = [row.replace(old, new) if k == number else row for k, row in enumerate(ROWS)]
        assert refusal(rows) == f", line {number + 2}: the case was in {old}, and is in {new}"
    (RUN / "cases.json").unlink()
    assert refusal(ROWS[1:]) == " have changed"


def test_a_moved_project_goes_on_unless_its_cases_change(fitted, monkeypatch, tmp_path_factory):
    monkeypatch.chdir(shutil.copytree(".", tmp_path_factory.mktemp("moved") / "project"))
    assert fitted(f"fit {LINE} train.epochs=2").startswith("epoch 2")
    Path("slides.csv").write_text(HEAD + "".join(ROWS[:-1]))
    assert "had 6 cases, and has 5" in fitted(f"fit {LINE} train.epochs=3", fails=True)


def test_a_run_goes_on_without_its_cases_but_makes_up_no_thresholds(fitted):
    (RUN / "cases.json").unlink()
    assert "Best: epoch 1" in fitted(f"fit {LINE}")
    (RUN / CARD).unlink()
    assert "so are the best epoch's results" in fitted(f"fit {LINE}", fails=True)


def test_scores_of_an_earlier_model_are_set_aside(fitted, monkeypatch):
    (RUN / "evaluation/test").mkdir(parents=True)
    fitted(f"fit {LINE}")
    assert (RUN / "evaluation/test").exists()
    monkeypatch.setattr("gigatrain.report.epochs._rank", lambda _, row: row["epoch"])
    fitted(f"fit {LINE} train.epochs=2")
    assert list(RUN.glob("evaluation*/*")) == [RUN / "evaluation-of-earlier-model-1/test"]


def test_a_checkpoint_is_read_once_and_under_the_lock(fitted, monkeypatch):
    read, names = checkpoint.read_tensors, []

    def watched(path):
        names.append(path.name)
        with (
            pytest.raises(Error, match="Another fit"),
            saving.locked(RUN),
        ):
            pass
        return read(path)

    monkeypatch.setattr(checkpoint, "read_tensors", watched)
    assert fitted(f"fit {LINE} train.epochs=2").startswith("epoch 2")
    assert names.count("last.safetensors") == 1


def test_edits_to_a_found_split_or_a_column_of_folds_stop_a_resumed_run(run):
    def write(sides, folds):
        cells = zip(range(6), "ababab", sides.split(), folds, strict=True)
        lines = (f"{k}.tiff,{label},{side},{fold}\n" for k, label, side, fold in cells)
        Path("slides.csv").write_text("image,label,subset,part\n" + "".join(lines))

    write("train train train train train test", "001112")
    line = "run.yaml data.folds=part data.mpp=4"
    run(f"fit {line}")
    cases = resumed_study(line).dataset.all_cases
    assert [case.split for case in cases[1:3]] == ["val", "train"]
    for sides, folds, message in (
        ("train train train train test test", "001112", "line 6: the case was in train"),
        ("train train train train train test", "000112", "line 4: the case was in train"),
        ("train train train train train test", "011112", "line 3: the case was in val"),
    ):
        write(sides, folds)
        with pytest.raises(Error, match=message):
            resumed_study(line)
