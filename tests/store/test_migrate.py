"""The runs of earlier releases predict and resume as they did. See tests/stored/README.md."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from gigatrain.config import keys
from gigatrain.config.files import load_config, read_settings
from gigatrain.data.unlabelled import read_inputs
from gigatrain.errors import Error
from gigatrain.infer.cohort import config_for
from gigatrain.store import checkpoint
from gigatrain.store.run import Run
from gigatrain.tasks import case_table
from tests.stored import record
from tests.support.stored import PLANS, copy_stored, resumed_spec, resumed_study

SLOW = {"fa0cd86/lora"}  # it imports transformers


def names(wanted):
    marks = dict.fromkeys(SLOW, pytest.mark.slow)
    return [pytest.param(n, marks=marks.get(n, ())) for n, plan in PLANS.items() if wanted in plan]


@pytest.fixture
def stored(name, run, monkeypatch):
    monkeypatch.setattr("gigatrain.train.trainer.Trainer.report_heatmaps", lambda _: None)
    return copy_stored(name)


def expected(stored, kind):
    stem = f"expected/{stored}.{kind}"
    with np.load(f"{stem}.npz") as arrays:
        return json.loads(Path(f"{stem}.json").read_text()), dict(arrays)


def about(cells, **tolerance):
    return {k: v if isinstance(v, str) else pytest.approx(v, **tolerance) for k, v in cells.items()}


@pytest.mark.parametrize("name", names("predict"))
def test_a_stored_run_predicts_as_it_did(name, stored):
    cells, images = record.predictions(stored, PLANS[name]["predict"])
    old_cells, old_images = expected(stored, "predicted")
    # Rounding on another CPU may change a pixel or two, and the cells of a mask count pixels.
    assert cells == about(old_cells, rel=1e-4, abs=2 if old_images else 1e-5)
    assert images.keys() == old_images.keys()
    for key, old in old_images.items():
        assert images[key].shape == old.shape
        assert np.count_nonzero(images[key] != old) <= 2


def last_weights(members):
    """Named as in `record.resumed`."""
    states = {m.name: safetensors.numpy.load_file(m / checkpoint.LAST) for m in members}
    return {f"{name} {key}": v for name, state in states.items() for key, v in state.items()}


def distance(first, second):
    learnt = [key for key in first if key.endswith(("weight", "bias"))]
    return np.linalg.norm(np.concatenate([(first[key] - second[key]).ravel() for key in learnt]))


@pytest.mark.parametrize("name", names("resume"))
def test_a_stored_run_resumes_as_it_did(name, stored):
    members = [member.path for member in Run(stored).members]
    start = last_weights(members)
    cells, weights = record.resumed(stored, Path(PLANS[name]["resume"]))
    old_cells, old_weights = expected(stored, "resumed")
    assert cells == about(old_cells, rel=1e-4)
    assert weights.keys() == old_weights.keys()
    for key, old in old_weights.items():
        np.testing.assert_allclose(weights[key], old, rtol=1e-4, atol=1e-4, err_msg=key)
    # At a default learning rate, a whole epoch stays within that tolerance.
    assert distance(old_weights, weights) < 0.01 * distance(old_weights, start)

    for member in members:  # it is of today's format now, and its config.yaml says the same
        notes, config = checkpoint.read(member).notes, load_config(member / "config.yaml")
        spec = resumed_spec(f"{member}/config.yaml")
        assert notes["format"] == checkpoint.FORMAT and config.train.lr == spec.train.lr
        assert notes["spec"].items() <= spec.values().items()
        assert spec.as_settings(member.absolute()) == read_settings(member / "config.yaml")
        assert not list(keys.warnings(config, spec.summary))


@pytest.mark.parametrize("name", ["format1/segmentation"])
def test_a_key_that_an_older_run_lacked_had_its_default(stored):
    with pytest.raises(Error, match=r"model\.tune was 'all', and is 'none'"):
        resumed_spec("segmentation/config.yaml model.tune=none")


@pytest.mark.parametrize("name", ["fa0cd86/mixed", "aacfe37/threshold"])
def test_a_changed_row_is_named(stored):
    table = Path("slides.csv")
    table.write_text(table.read_text().replace("P1,cancer", "P1,normal"))
    with pytest.raises(Error, match=r"slides\.csv, line 5: the case is new or has changed"):
        resumed_study(f"{stored}/config.yaml")


@pytest.mark.parametrize("name", ["fa0cd86/mixed"])
def test_format_1_names_a_row_whose_covariate_has_changed(stored):
    table = Path("slides.csv")
    table.write_text(table.read_text().replace(",70\n", ",71\n"))
    with pytest.raises(Error, match=r"slides\.csv, line 5: the case is new or has changed"):
        resumed_study("mixed/config.yaml")


@pytest.mark.parametrize("name", ["fa0cd86/crops", "fa0cd86/mixed", "aacfe37/bags"])
def test_a_run_keeps_its_task_if_it_was_stopped_before_it_had_a_model(stored):
    with_card = resumed_study(f"{stored}/config.yaml").task
    shutil.rmtree(stored / "model")
    task = resumed_study(f"{stored}/config.yaml").task
    assert (task.classes, task.stored()) == (with_card.classes, with_card.stored())


@pytest.mark.parametrize("name", ["aacfe37/threshold"])
def test_format_2_finds_the_threshold_of_a_lost_card_again(stored, run):
    before = Run(stored).task.only_target.thresholds
    (stored / "model/model.json").unlink()
    run("fit threshold/config.yaml")
    assert before and Run(stored).task.only_target.thresholds == pytest.approx(before)


@pytest.mark.parametrize("name", ["fa0cd86/factory"])
def test_format_1_keeps_its_decisions_once_it_is_saved_in_todays_format(stored, run):
    line = "fit factory.yaml output=factory train.epochs="
    run(f"{line}3")
    before = checkpoint.read(stored)
    run(f"{line}4")
    after, count = checkpoint.read(stored), "network.1.num_batches_tracked"
    assert before.notes["format"] == checkpoint.FORMAT and "p0.jpg" not in json.dumps(before.notes)
    assert after.notes["literal_table"] and Run(stored).card.literal_table
    assert before.notes["spec"]["train.epochs"] == 3
    assert after.notes["spec"] == before.notes["spec"] | {"train.epochs": 4}
    for key in ("defaults", "splits", "preprocessing", "task"):
        assert after.notes[key] == before.notes[key]
    assert after.tensors[count] == before.tensors[count] + 2  # it is still in train mode


@pytest.mark.parametrize("name", ["fa0cd86/mixed"])
def test_a_run_of_format_1_reads_tables_as_it_did(stored):
    Path("t.csv").write_text(
        "image;label;ki67;months;dead;age;subset\n"
        "0.tiff;unknown;1.250;1;1;1.250;train\n1.tiff;a;9,5;2;1;95;test\n2.tiff;a.;NA;3;0;;test\n"
    )
    cases = case_table(config_for(Run(stored), Path("t.csv").absolute(), ())).cases(by_split=True)
    assert [c.labels[:2] for c in cases] == [("unknown", "1.25"), ("a", "9.5"), ("a.", "ignore")]
    assert {case.split for case in cases} == {"train"}
    assert read_inputs(Run(stored).config(["data.table=t.csv"]).data)[0].covariates == ("1.250",)
    assert not load_config(stored / "config.yaml").data.literal
    assert resumed_spec("mixed/config.yaml").data.literal
