"""Several images as one case."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from torch import nn

import gigatrain
from gigatrain.engine import Limits, Session, oracle
from gigatrain.engine.backend.tracker import Tracker
from gigatrain.models.classifier import Classifier
from gigatrain.tasks.pooled.replay import summaries
from tests.support.cohorts import column
from tests.support.exact import liven, picture
from tests.support.project import rows


def classifier(pooling, heads=1, last=None):
    backbone = nn.Sequential(
        nn.Conv2d(3, 4, 3, 2), nn.Tanh(), nn.Conv2d(4, 4, 3), last or nn.Tanh()
    )
    model = Classifier(backbone, 4, 2, pooling, heads=heads, covariates=2)
    return model.double() if last else liven(model)


def session_of(model, memory=None, host=None, tile=None):
    session = Session(Limits.parse(memory, host, None, tile), torch.device("cpu"))
    session.load(model)
    return session


def of_bag(model, images, session):
    each = summaries(model, lambda n: session.run(model.summarize, [images[n]]), len(images))
    return model.logits(model.merge(each), torch.tensor([[0.3, 1]], dtype=torch.float64))


def step(model, function):
    return oracle.step(lambda _: function(), model, (torch.zeros(1),))


@pytest.mark.parametrize(
    ("pooling", "heads"), [("attention", 1), ("attention", 2), ("mean", 1), ("max", 1)]
)
def test_a_bag_is_one_pooling_over_all_its_images(pooling, heads):
    model = classifier(pooling, heads)
    images = [picture(1, 3, 31 + 9 * n, 47 - 8 * n, seed=n, grad=False) for n in range(3)]

    def plain():
        features = torch.cat([model.backbone(x).flatten(2) for x in images], 2)[..., None]
        vector = model.pool(features, torch.ones_like(features[:, :1]))[:, : model.width]
        return model.logits(vector, torch.tensor([[0.3, 1]], dtype=torch.float64))

    session = session_of(model, tile=12)
    tiled = step(model, lambda: of_bag(model, images, session))
    assert session.plan(model.summarize, [images[0]]).plan.sweeps[0].tiles > 1
    assert max(d.error for d in oracle.differences(tiled, step(model, plain))) <= oracle.TOLERANCE


@pytest.mark.parametrize("samples", [None, 1])
def test_backward_repeats_the_draws_and_moves_buffers_once(samples):
    last = nn.Dropout2d(0.5) if samples else nn.Sequential(nn.BatchNorm2d(4), nn.Dropout(0.5))
    model, seen = classifier("attention", last=last), []
    images = [picture(1, 3, 300, 40, seed=n, grad=False) for n in range(2)]
    twin = copy.deepcopy(model)
    session = session_of(model, tile=128)

    def summarise(number):
        seen.append(session.run(model.summarize, [images[number]], backward_samples=samples))
        return seen[-1]

    summaries(model, summarise, 2).sum().backward()
    torch.testing.assert_close(seen[:2], seen[2:], rtol=1e-9, atol=0)
    for x in images:
        twin.encode(x)
    torch.testing.assert_close(dict(model.named_buffers()), dict(twin.named_buffers()))


def test_memory_does_not_grow_with_the_number_of_images():
    model, x, peaks = classifier("attention").float(), torch.randn(1, 3, 200, 200), []
    for count in (2, 8):
        model.zero_grad()
        with Tracker() as tracker:
            of_bag(model, [x] * count, session_of(model, "1MiB", 0)).sum().backward()
        peaks.append(tracker.peak)
    assert peaks[1] <= 1.01 * peaks[0] <= 2**20


@pytest.mark.parametrize("tune", ["all", pytest.param("none", marks=pytest.mark.slow)])
def test_fit_evaluate_and_predict(cohort, tune):
    settings = f"model=tiny model.tune={tune} data.bag=patient data.covariates=[grade,site]"
    cohort(f"fit cohort.yaml {settings} output=one")
    trained = {row["patient"] for row in rows("one/splits.csv") if row["split"] == "train"}
    grades = [int(row["grade"]) for row in rows("cohort.csv") if row["patient"] in trained]
    stored = json.loads(Path("one/model/model.json").read_text())["targets"]["covariates"]
    assert stored[0]["mean"] == pytest.approx(np.mean(grades)) and len(trained) < 12

    assert "12 images of outside, in 6 cases" in cohort("evaluate one --data outside.csv")
    wanted = column(rows("one/evaluation/outside/cases.csv"), "prob_b")
    Path("new.csv").write_text("".join(Path("outside.csv").read_text().splitlines(True)[:5]))
    cohort("predict new.csv --model one")
    table = rows("predictions/predictions.csv")
    assert column(table, "prob_b") == pytest.approx(wanted[:2].repeat(2), abs=1e-6)
    assert [row["bag"] for row in table] == ["p12", "p12", "p13", "p13"]
    maps = [tifffile.imread(f"predictions/{n}/heatmap.ome.tif") for n in (24, 25)]
    assert np.mean(maps) == pytest.approx(1) and maps[0].mean() != maps[1].mean()

    model, known = gigatrain.load("one"), {"grade": 0, "site": "north"}
    alike = model.predict(["24.png", "25.png"], covariates=known).probabilities["b"]
    other = model.predict(["24.png", "25.png"], covariates=known | {"grade": None})
    assert alike == pytest.approx(wanted[0], abs=1e-6) and other.probabilities["b"] != alike
    assert "takes the covariates grade, site" in cohort("predict 0.png --model one", fails=True)

    Path("new.csv").write_text("".join(Path("outside.csv").read_text().splitlines(True)[:4]))
    printed = cohort("predict new.csv --model one")  # the second bag has lost an image
    assert "26.png" in printed and "24.png" not in printed

    def statuses():
        return [row["status"].partition(":")[0] for row in rows("predictions/predictions.csv")]

    assert statuses() == ["ok", "ok", "ok", "stale"]
    head, first = Path("new.csv").read_text().splitlines()[:2]
    Path("new.csv").write_text(f"{head}\n{first.replace('p12', 'p99')}")
    cohort("predict new.csv --model one --table-only")  # an image has moved to another bag
    assert statuses() == ["ok", "stale", "ok", "stale"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("model=tiny data.bag=site", "another patient"),
        ("model=tiny data.bag=patient data.label=image", "another label"),
        ("model=tiny data.bag=patient data.covariates=mask", "another 'mask'"),
        ("data.bag=patient", "need the built-in pooling"),
    ],
)
def test_rows_of_a_bag_must_agree(cohort, settings, message):
    assert message in cohort(f"fit cohort.yaml {settings}", fails=True)
