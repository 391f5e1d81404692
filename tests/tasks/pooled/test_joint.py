"""A dense head beside a pooled label, and scoring heatmaps against masks or boxes."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
import torch.nn.functional as F
from sklearn.metrics import average_precision_score

import gigatrain
from gigatrain.data.samples import Batch
from gigatrain.engine import oracle
from gigatrain.models.aggregator import Aggregated
from tests.support.boxes import HEIGHT, SIDE, WIDTH, corner, write_boxed_cohort
from tests.support.exact import liven
from tests.support.pooled import skip_report, step_of
from tests.support.project import rows

MASKS = "data.boxes=null data.mask=outline"


@pytest.fixture
def boxed(run, monkeypatch):
    write_boxed_cohort()
    skip_report(monkeypatch)
    return run


def square(number):
    mask, (x, y) = torch.zeros(HEIGHT, WIDTH, dtype=torch.float64), corner(number)
    mask[y : y + SIDE, x : x + SIDE] = number % 2
    return mask


def plain_loss(step, case, sample, weight):
    """A case's loss in plain PyTorch, from the definition in the docs."""
    network, preprocessing = step.network.module, step.study.preprocessing
    summaries, dense = [], []
    for path, source in zip(case.paths, sample.sources, strict=True):
        stored = source.normalized(preprocessing.mean, preprocessing.std)
        x = stored.prepare(torch.from_numpy(stored.stored[:])[None], torch.float64)
        if step.study.spec.train.batch_size > 1:  # whose pixels are normalised in float32
            x = torch.from_numpy(stored[:])[None].double()
        summary = network.summarize(x)
        summaries.append(summary[0] if isinstance(network, Aggregated) else summary)
        if (number := int(path.stem)) not in (2, 3):
            logits = network.dense_head(network.backbone(x))[0]
            logit = logits[-1] - logits[0] if len(logits) == 2 else logits[0]
            truth = F.max_pool2d(square(number)[None], 4, ceil_mode=True)[0]
            found = logit.sigmoid()
            dice = (2 * (found * truth).sum() + 1) / (found.sum() + truth.sum() + 1)
            errors = F.binary_cross_entropy_with_logits(logit, truth, reduction="none")
            dense.append(sum(errors[truth == value].mean() for value in truth.unique()) + 1 - dice)
    logits = network.logits(network.merge(torch.cat(summaries)))
    label = F.cross_entropy(logits, torch.tensor([int(case.labels[0])]))
    return label + weight * sum(dense) / max(len(dense), 1)


@pytest.mark.parametrize(
    "settings",
    [
        "train.backward_samples=1000",
        f"{MASKS} train.batch_size=3",
        "data.bag=pair train.batch_size=1",
        "data.bag=pair model.pooling=net.py:pooling",
    ],
)
def test_the_tiled_joint_loss_is_the_plain_one(settings, boxed):
    step = step_of(f"memory.tile=16 train.mask_weight=0.7 {settings}")
    network, cases = liven(step.network.module), step.study.dataset.of_split("train")
    step.session.load(network)
    step.set_mode(training=True)
    size = step.study.spec.train.batch_size
    batch = step.study.whole(*cases[1 : 1 + size])  # the first has a square; the next two, no row

    def plain():
        pairs = zip(batch.cases, batch.samples, strict=True)
        return torch.stack([plain_loss(step, *pair, 0.7) for pair in pairs])

    tiled, expected = (
        oracle.step(lambda _, loss=loss: loss(), network, (torch.zeros(1),))
        for loss in (lambda: step.losses(batch), plain)
    )
    assert max(d.error for d in oracle.differences(tiled, expected)) <= oracle.TOLERANCE
    call = next(call for call in step.calls(batch, True) if call.gradients and call.extent[1] > 1)
    (sweep,) = step.plan_call(call).forecast.plan.sweeps if "samples" not in settings else [None]
    assert len(call.images) == 2
    assert sweep is None or min(sweep.grid) > 1


def test_an_image_without_a_row_trains_the_head_only_if_it_is_said_to_be_empty(boxed):
    for settings, trains in (("", False), ("data.unannotated=background", True)):
        step = step_of(settings)
        loss = step.losses(step.study.whole(step.study.dataset.cases[3])).sum()
        head = step.network.module.dense_head.weight
        assert (torch.autograd.grad(loss, head, allow_unused=True)[0] is not None) == trains


@pytest.mark.parametrize(
    "settings",
    [
        "data.augment.flip=true data.augment.turn=true",
        "data.crop=30",
        "data.patches=60 model.patch=4",
    ],
)
def test_the_evidence_follows_its_image(settings, boxed):
    Path("run.yaml").write_text(Path("run.yaml").read_text().replace(", augment: false", ""))
    step = step_of(f"data.augment.scale=0 data.augment.rotate=0 {settings}")
    sample, marked = step.study.sample(step.study.dataset.cases[5]), 0
    for seed in range(6):
        source = step.sampler.augmenter(sample, np.random.default_rng(seed)).source
        mirrored = replace(source, mirrored=bool(seed % 2))
        bright = mirrored.normalized(0, 1).stored[0] > 150
        assert np.array_equal(mirrored.evidence_as_seen[0] == 1, bright)
        marked += bright.sum()
    assert marked


def test_a_frozen_backbone_caches_only_the_images_without_evidence(boxed):
    step = step_of("model.tune=none train.batch_size=4")
    cases = step.study.dataset.of_split("train")[:4]
    step.objective.calibrate([step.study.whole(cases[0])], step.session, step.study.dataset.job)
    together = step.losses(step.study.whole(*cases))
    alone = torch.cat([step.losses(step.study.whole(case)) for case in cases])
    assert torch.allclose(together, alone, atol=1e-6)
    calls = step.calls(Batch(tuple(cases), tuple(map(step.study.sample, cases))), training=True)
    assert sum(call.cached for call in calls) == 2


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("data.boxes=null data.mask=other", "no training image has a mask"),
        ("data.boxes=null data.mask=other data.unannotated=background", "no training image has"),
        ("data.boxes=null data.mask=lost/{image}", "no training image has a mask"),
        ("data.mask_labels.other=a", "'spot' has no class. Add it to data.mask_labels"),
    ],
)
def test_evidence_is_never_lost_silently(settings, cause, boxed):
    assert cause in boxed(f"check run.yaml {settings}", fails=True)


def metrics_of(folder):
    return {row["metric"]: float(row["value"] or "nan") for row in rows(f"{folder}/metrics.csv")}


def from_files(name, enlarge=lambda values: values):
    """The written maps of the annotated validation images, and their masks."""
    maps = [enlarge(tifffile.imread(f"predictions/{n}/{name}")) for n in (6, 7, 10, 11)]
    return np.stack(maps), np.stack([square(n).numpy() for n in (6, 7, 10, 11)])


@pytest.mark.slow
def test_a_model_predicts_and_is_scored_on_both(boxed):
    boxed("fit run.yaml train.epochs=12 train.lr=0.1 train.precision=fp32")
    boxed("predict 6.png 7.png 10.png 11.png --model runs/run --probabilities")
    assert "scored on the 4 of 6 images" in boxed("evaluate runs/run --output whole")
    boxed("evaluate runs/run --output tiled memory.tile=16")
    metrics = metrics_of("whole")
    assert metrics == pytest.approx(metrics_of("tiled"), abs=1e-3, nan_ok=True)
    maps, truth = from_files("probabilities.ome.tif")
    assert metrics["aupr"] == pytest.approx(average_precision_score(truth.ravel(), maps.ravel()))
    assert metrics["froc"] == 1
    ((x, y), (finding,)) = corner(7), rows("predictions/7/findings.csv")
    assert x <= float(finding["x"]) < x + SIDE and y <= float(finding["y"]) < y + SIDE
    assert not rows("predictions/6/findings.csv")
    assert [bool(row["dice"]) for row in rows("whole/cases.csv")][1:4] == [True, False, False]
    (dense,) = gigatrain.load("runs/run").predict("7.png").dense
    assert np.array_equal(dense.image[0], tifffile.imread("predictions/7/mask.ome.tif"))
    Path("boxes.csv").write_text(Path("boxes.csv").read_text().replace(",6,24,", ",7,24,"))
    assert "line 3: the case is new or has changed" in boxed(
        "fit run.yaml train.epochs=13 train.lr=0.1 train.precision=fp32", fails=True
    )


@pytest.mark.slow
def test_heatmaps_are_scored_without_training_on_the_annotations(boxed):
    boxed("fit run.yaml data.boxes=null train.lr=0.1 model.heads=1")
    boxed("predict 6.png 7.png 10.png 11.png --model runs/run")
    boxed("evaluate runs/run --output boxes data.boxes=boxes.csv")
    boxed("evaluate runs/run --output masks data.mask=outline")
    metrics = metrics_of("boxes")
    assert metrics == pytest.approx(metrics_of("masks"), nan_ok=True) and "aupr" not in metrics

    def enlarge(cells):
        return F.interpolate(torch.tensor(cells)[None, None], (HEIGHT, WIDTH), mode="nearest-exact")

    maps, truth = (values.reshape(4, -1) for values in from_files("heatmap.ome.tif", enlarge))
    levels = np.rint(4096 / (1 + maps**-0.5))
    assert len(np.unique(levels)) > 20
    expected = average_precision_score(truth.ravel(), levels.ravel())
    assert metrics["heatmap_aupr"] == pytest.approx(expected, rel=1e-3)
    hits = [truth[n][maps[n] == maps[n].max()].any() for n in (1, 3)]
    assert metrics["heatmap_peak_hit"] == np.mean(hits)
