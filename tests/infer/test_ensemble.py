"""Several runs as one model, in `predict`, `evaluate` and `load`."""

import json
import shutil
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import gigatrain
from gigatrain.config.schema import Memory
from gigatrain.data.cases import Case, ImageFiles
from gigatrain.distributed.job import Job
from gigatrain.infer.ensemble import load_model
from gigatrain.infer.model import Model
from gigatrain.store.run import Run
from tests.support.cohorts import CONFIG, column, write_cohort
from tests.support.project import rows

BACKBONE = "from torch import nn\ndef make(): return nn.Conv2d(3, 32, 7, 2)\n"


@pytest.fixture(autouse=True)
def without_heatmaps_in_reports(monkeypatch):
    monkeypatch.setattr("gigatrain.train.trainer.Trainer.report_heatmaps", lambda _: None)


@pytest.fixture(autouse=True)
def fewer_patients(cohort):
    write_cohort("cohort.csv", 8)


def fit_two(cohort, settings, second=""):
    cohort(f"fit cohort.yaml {settings} output=one")
    cohort(f"fit cohort.yaml {settings} {second} train.seed=1 output=two")


def card(run):
    return json.loads(Path(run, "model/model.json").read_text())


def network_output(run):
    """In plain PyTorch."""
    pixels = torch.tensor(np.array(PIL.Image.open("24.png"))).permute(2, 0, 1) / 255
    mean, std = (
        torch.tensor(card(run)["preprocessing"][k])[:, None, None] for k in ("mean", "std")
    )
    return gigatrain.load(run).module.cpu()(((pixels - mean) / std)[None])[0].detach()


def test_an_ensemble_has_the_mean_of_its_members(cohort):
    fit_two(cohort, "", "data.intensity=[10,200]")  # each reads the image in its own way
    images = [row["image"] for row in rows("outside.csv")]
    models = gigatrain.load("one"), gigatrain.load("two")
    each = np.array([[m.predict(image).probabilities["b"] for image in images] for m in models])
    assert abs(each[0] - each[1]).max() > 0.01
    both = gigatrain.load(["one", Path("two")])
    assert both.predict(images[0]).probabilities["b"] == pytest.approx(each[:, 0].mean())
    cohort("predict outside.csv --model one --model two --table-only")
    assert column(rows("predictions/predictions.csv"), "prob_b") == pytest.approx(each.mean(0))
    cohort("predict 24.png --model two --model one")  # the order makes no other model
    assert Path("predictions/24/heatmap.ome.tif").exists()
    assert "another model" in cohort("predict 24.png --model one", fails=True)
    cohort("evaluate one --model two --data outside.csv")
    cases = rows("one/evaluation/outside-with-two/cases.csv")
    assert column(cases, "prob_b") == pytest.approx(each.mean(0))
    thresholds = [card(run)["targets"]["thresholds"].get("b", 0.5) for run in ("one", "two")]
    assert column(cases, "threshold_b") == pytest.approx(np.mean(thresholds))


@pytest.mark.slow
def test_runs_that_differ_make_no_ensemble(cohort):
    fit_two(cohort, "")
    shutil.copytree("one", "copy")
    cohort("fit cohort.yaml data.label=grade output=grades")
    cohort("fit cohort.yaml task=regression data.label=grade output=numbers")
    refusals = {"copy": "same model", "grades": "differ in classes", "numbers": "differ in task"}
    for other, why in refusals.items():
        assert why in cohort(f"predict 0.png --model one --model {other} --output no", fails=True)
        assert why in cohort(f"evaluate one --model {other}", fails=True)
        with pytest.raises(gigatrain.Error, match=why):
            gigatrain.load(["one", other])
    shutil.copytree("two", "other")
    config = Path("other/config.yaml")
    config.write_text(config.read_text().replace("label: label", "label: relapse"))
    assert "different columns" in cohort("evaluate one --model other", fails=True)
    assert "--against two" in cohort("evaluate one two", fails=True)


def test_the_heatmap_is_of_the_first_member_that_is_closest_to_the_mean(cohort, monkeypatch):
    fit_two(cohort, "")
    cohort("fit cohort.yaml train.seed=2 output=three")
    predict, scores, drawn = Model.predict, {}, {}

    def watched(model, opened, session, files=False):
        result, run = predict(model, opened, session), model.runs[0].path.name
        scores.setdefault(opened.case.name, {})[run] = result.record.scores[1]
        if files:
            drawn[opened.case.name] = run
        return result

    def drawn_by(*runs):
        model = load_model([Run(Path(run)) for run in runs], trust_code=True)
        session = model.session(Job(), Memory())
        for number in range(24, 36):
            case = Case(0, (ImageFiles((Path(f"{number}.png"),)),))
            model.predict(model.open(case), session, files=True)
        return dict(drawn)

    monkeypatch.setattr(Model, "predict", watched)
    assert set(drawn_by("one", "two").values()) == {"one"}  # two are always equally close
    assert set(drawn_by("two", "one").values()) == {"two"}
    chosen = drawn_by("one", "two", "three")
    assert chosen == {image: sorted(own, key=own.get)[1] for image, own in scores.items()}
    assert set(chosen.values()) != {"one"}


def test_a_shared_frozen_backbone_runs_once(cohort):
    Path("own.py").write_text(BACKBONE)
    Path("cohort.yaml").write_text(CONFIG.replace("small.py:pooled", "{backbone: 'own.py:make'}"))
    cohort("fit cohort.yaml output=source")
    fit_two(cohort, "model.start_from=source model.tune=none model.standardize=true")

    def counted(runs):
        model = gigatrain.load(runs)
        model.predict("24.png")  # which plans
        with FlopCounterMode(display=False) as counter:
            return model.predict("24.png").probabilities["b"], counter.get_total_flops()

    (one, work), (two, _), (both, joint) = map(counted, ("one", "two", ["one", "two"]))
    assert one != two and both == pytest.approx((one + two) / 2) and joint < 1.5 * work
    source, _ = counted("source")
    assert counted(["one", "source"])[0] == pytest.approx((one + source) / 2)
    cohort("predict 24.png --model one --model two")
    assert float(rows("predictions/predictions.csv")[0]["prob_b"]) == pytest.approx(both)
    assert Path("predictions/24/preview.png").exists()


def test_a_segmentation_takes_the_class_of_the_highest_mean_probability(cohort):
    fit_two(cohort, "task=segmentation model=small.py:dense train.lr=1e-4")
    each = [network_output(run).softmax(0) for run in ("one", "two")]
    wanted = (each[0] + each[1]).argmax(0).numpy()
    assert all((own.argmax(0).numpy() != wanted).any() for own in each)
    assert (gigatrain.load(["one", "two"]).predict("24.png").image[:][0] == wanted).all()
    cohort("evaluate one --model two --data outside.csv --output scores")
    truth = np.array(PIL.Image.open("m24.png"))
    dice = 2 * (truth & wanted).sum() / (truth.sum() + wanted.sum())
    assert float(rows("scores/cases.csv")[0]["dice"]) == pytest.approx(dice)
    cohort(
        "fit cohort.yaml task=segmentation model=small.py:dense data.intensity=[10,200] output=x"
    )
    assert "differ in intensity" in cohort("predict 0.png --model one --model x", fails=True)


@pytest.mark.slow
def test_a_translation_is_the_mean_picture(cohort):
    settings = "task=translation data.target=image translation.adversarial=0 model=small.py:dense"
    fit_two(cohort, settings)
    one, two, both = (
        gigatrain.load(runs).predict("24.png").image[:].astype(float)
        for runs in ("one", "two", ["one", "two"])
    )
    inside = (np.minimum(one, two) > 0) & (np.maximum(one, two) < 255)  # neither is clipped
    assert abs(one - two)[inside].max() > 4 and abs(both - (one + two) / 2)[inside].max() <= 1
