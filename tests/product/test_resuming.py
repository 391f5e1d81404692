"""A checkpoint names no patient, and a run still knows which row has changed."""

import json
import shutil
from pathlib import Path

import pytest
from gigatrain.train.fit import check

from gigatrain.config.files import load_config
from gigatrain.data.unlabelled import read_inputs
from gigatrain.distributed.job import Job
from gigatrain.errors import Error
from gigatrain.infer.cohort import all_cases, config_for
from gigatrain.store import checkpoint, folder, migrate

HEAD = "image,label,patient,age,split\n"
SIDES = "train train train val val test".split()
ROWS = [f"{k}.tiff,{'ab'[k % 2]},MRN4711{k},6{k}.125,{side}\n" for k, side in enumerate(SIDES)]
SETTINGS = "data.covariates=age data.mpp=4 data.where.patient=MRN4711*"
RUN = Path("runs/run")


@pytest.fixture(autouse=True)
def without_reports(monkeypatch):
    monkeypatch.setattr("gigatrain.report.training.Reporter.write", lambda *_: None)
    monkeypatch.setattr("gigatrain.train.trainer.Trainer.report_heatmaps", lambda _: None)


@pytest.fixture
def trained(run):
    Path("slides.csv").write_text(HEAD + "".join(ROWS))
    run(f"fit run.yaml {SETTINGS}")
    return run


def checked(config, settings=""):
    return check(load_config(Path(config), settings.split()), Job())


def refusal(rows):
    Path("slides.csv").write_text(HEAD + "".join(rows))
    with pytest.raises(Error, match="other settings or data") as error:
        checked("run.yaml", SETTINGS)
    return str(error.value).splitlines()[1].rpartition("slides.csv")[2]


def test_nothing_of_a_single_case_is_in_the_checkpoint(trained):
    notes, cases = checkpoint.read(RUN).notes, json.loads((RUN / "cases.json").read_text())
    assert (notes["format"], notes["splits"], notes["best"]) == (2, SIDES, [])
    assert not notes["literal_table"] and not folder.read_card(RUN).literal_table
    assert len(cases["best"]) == 2 and len(set(cases["digests"])) == 6
    for path in (checkpoint.LAST, folder.WEIGHTS, folder.CARD):
        data = (RUN / path).read_bytes()
        for secret in ("MRN4711", "60.125", "64.125", ".tiff", *cases["digests"]):
            assert secret.encode() not in data


def test_a_changed_case_is_named_by_its_row(trained):
    for old, new in ((",a,", ",b,"), ("MRN47112", "MRN47119"), ("62.125", "26.125")):
        rows = [*ROWS[:2], ROWS[2].replace(old, new), *ROWS[3:]]
        assert refusal(rows) == ", line 4: the case is new or has changed"
    assert refusal(ROWS[:1] + ROWS[2:]) == ", line 3: a case has gone from here, or moved"
    assert refusal(ROWS[:-1]) == " had 6 cases, and has 5"
    for number, old, new in ((0, "train", "test"), (3, "val", "train"), (5, "test", "train")):
        rows = [row.replace(old, new) if k == number else row for k, row in enumerate(ROWS)]
        assert refusal(rows) == f", line {number + 2}: the case was in {old}, and is in {new}"
    (RUN / "cases.json").unlink()
    assert refusal(ROWS[1:]) == " have changed"


def test_a_run_goes_on_without_its_cases_but_makes_up_no_thresholds(trained):
    (RUN / "cases.json").unlink()
    assert "Best: epoch 1" in trained(f"fit run.yaml {SETTINGS}")
    (RUN / folder.CARD).unlink()
    assert "so are the best epoch's results" in trained(f"fit run.yaml {SETTINGS}", fails=True)


def test_scores_of_an_earlier_model_are_set_aside(trained, monkeypatch):
    (RUN / "evaluation/test").mkdir(parents=True)
    trained(f"fit run.yaml {SETTINGS}")
    assert (RUN / "evaluation/test").exists()
    monkeypatch.setattr("gigatrain.train.epochs._rank", lambda _, row: row["epoch"])
    trained(f"fit run.yaml {SETTINGS} train.epochs=2")
    assert list(RUN.glob("evaluation*/*")) == [RUN / "evaluation-of-earlier-model-1/test"]


@pytest.fixture
def format1(run):
    shutil.copytree(Path(__file__).parents[1] / "stored", ".", dirs_exist_ok=True)
    return run


def test_a_key_that_an_older_run_lacked_had_its_default(format1):
    shutil.copy("slides.csv", "format1")
    with pytest.raises(Error, match=r"model\.tune was 'all', and is 'none'"):
        checked("format1/segmentation/config.yaml", "model.tune=none")


def test_format_1_names_a_changed_row(format1):
    table = Path("fa0cd86/slides.csv")
    table.write_text(table.read_text().replace(",70\n", ",71\n"))
    with pytest.raises(Error, match=r"slides\.csv, line 5: the case is new or has changed"):
        checked("fa0cd86/mixed/config.yaml")


@pytest.mark.parametrize("name", ["crops", "mixed"])
def test_format_1_keeps_its_task_if_it_was_stopped_before_it_had_a_model(name, format1):
    with_card = checked(f"fa0cd86/{name}/config.yaml")[1].task
    shutil.rmtree(f"fa0cd86/{name}/model")
    assert checked(f"fa0cd86/{name}/config.yaml")[1].task.model_dump() == with_card.model_dump()


def test_format_1_keeps_its_decisions_once_it_is_saved_in_format_2(format1):
    line = "fit fa0cd86/factory.yaml output=fa0cd86/factory train.epochs="
    format1(f"{line}3")
    before = checkpoint.read(Path("fa0cd86/factory"))
    format1(f"{line}4")
    after, count = checkpoint.read(Path("fa0cd86/factory")), "network.1.num_batches_tracked"
    assert before.notes["format"] == 2 and "p0.jpg" not in json.dumps(before.notes)
    assert after.notes["literal_table"] and folder.read_card(Path("fa0cd86/factory")).literal_table
    for key in ("settings", "splits", "preprocessing", "task"):
        assert after.notes[key] == before.notes[key]
    assert after.tensors[count] == before.tensors[count] + 2  # it is still in train mode


def test_edits_to_a_found_split_or_a_column_of_folds_stop_a_resumed_run(run):
    def write(sides, folds):
        cells = zip(range(6), "ababab", sides.split(), folds, strict=True)
        lines = (f"{k}.tiff,{label},{side},{fold}\n" for k, label, side, fold in cells)
        Path("slides.csv").write_text("image,label,subset,part\n" + "".join(lines))

    write("train train train train train test", "001112")
    run("fit run.yaml data.folds=part")
    assert [case.split for case in checked("run.yaml", "data.folds=part")[0]][1:3] == [
        "val",
        "train",
    ]
    for sides, folds, message in (
        ("train train train train test test", "001112", "line 6: the case was in train"),
        ("train train train train train test", "000112", "line 4: the case was in train"),
        ("train train train train train test", "011112", "line 3: the case was in val"),
    ):
        write(sides, folds)
        with pytest.raises(Error, match=message):
            checked("run.yaml", "data.folds=part")


def test_a_run_of_format_1_reads_tables_as_it_did(format1):
    Path("t.csv").write_text(
        "image;label;ki67;months;dead;age;subset\n"
        "0.tiff;unknown;1.250;1;1;1.250;train\n1.tiff;a;9,5;2;1;95;test\n2.tiff;a.;NA;3;0;;test\n"
    )
    run = Path("fa0cd86/mixed")
    cases = all_cases(config_for(run, Path("t.csv").absolute(), ()), by_split=True)
    assert [c.labels[:2] for c in cases] == [("unknown", "1.25"), ("a", "9.5"), ("a.", "ignore")]
    assert {case.split for case in cases} == {"train"}
    assert read_inputs(folder.read_config(run, ["data.table=t.csv"]).data)[0].covariates == (
        "1.250",
    )
    config = load_config(run / "config.yaml")
    assert not config.data.literal
    assert migrate.resumed(run, checkpoint.read(run).notes).config(config).data.literal
