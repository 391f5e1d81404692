"""Classes with a file each are trained, written and scored, and AUPR is that of the files."""

import json
from pathlib import Path

import numpy as np
import pytest
import shapely
import slicerio
import tifffile
import torch
import torch.nn.functional as F
from sklearn.metrics import average_precision_score

from gigatrain.images.storage.arrays import InMemory
from gigatrain.images.writers import write_seg_nrrd
from gigatrain.tasks.segmentation import ranking
from gigatrain.tasks.segmentation.channels import Exclusive, Independent, Overlapping
from gigatrain.tasks.segmentation.losses import DiceAndCrossEntropy
from gigatrain.tasks.segmentation.metrics import measure
from tests.support.lesions import CLASSES, lesion_config, write_lesions
from tests.support.project import rows
from tests.support.segmentation import assert_tiles_change_nothing, inputs_of, step_of


@pytest.mark.parametrize(
    ("channels", "members"),
    [
        (Exclusive(3), [[1], [2]]),
        (Overlapping([[1, 2], [2]]), [[1, 2], [2]]),
        (Independent(2), None),
    ],
)
def test_aupr_is_scikit_learns_over_many_pieces(channels, members):
    random, extent = np.random.default_rng(0), (900, 1300)
    truth = np.zeros((channels.label_channels, *extent), np.uint8)
    values = np.zeros((channels.count, *extent), np.float32)
    corner = truth[:, :60, :60]
    corner[:] = random.choice([0, 1, 2 if members else 1, 255], corner.shape)
    values[:, :60, :60] = random.random((channels.count, 60, 60)) * (0.5 + 0.5 * (corner == 1))
    values[:, :3, :3] = 1
    written = ranking.Rounded(InMemory(values))
    found = ranking.average_precision(ranking.histograms(written, InMemory(truth), channels))
    for k, plane in enumerate(written[-2:]):
        labels = truth[0 if members else k]
        known, inside = labels != 255, np.isin(labels, members[k] if members else 1)
        assert found[k] == pytest.approx(
            average_precision_score(inside[known], plane[known]), 1e-12
        )


def test_a_class_without_pixels_has_no_aupr():
    images = InMemory(np.full((1, 4, 4), 0.5, np.float32)), InMemory(np.zeros((1, 4, 4), np.uint8))
    counts = ranking.histograms(*images, Independent(1))
    assert np.isnan(ranking.average_precision(counts)).all() and not ranking.curves(["a"], counts)


def test_each_class_adds_its_own_cross_entropy():
    logits, labels = torch.randn(2, 3, 5, 5), torch.randint(2, (2, 3, 5, 5))
    loss = DiceAndCrossEntropy(dice=0)(
        logits, labels == 1, labels < 2, torch.ones(3), Independent(3)
    )
    each = F.binary_cross_entropy_with_logits(logits, labels.float(), reduction="none")
    assert torch.allclose(loss, each.sum(1).mean())


def test_tiles_do_not_change_the_loss_of_overlapping_classes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lesions()
    step = step_of(lesion_config())
    assert_tiles_change_nothing(step.module, inputs_of(step))


@pytest.mark.parametrize("extent", [(9, 8), (5, 6, 7)])
def test_layers_are_counted_apart(extent):
    random = np.random.default_rng(0)
    mask, truth = (random.choice(np.uint8(own), (2, *extent)) for own in ([0, 1], [0, 1, 255]))
    record = measure(InMemory(mask), InMemory(truth), Independent(2), 1)
    ours, theirs = ((mask == 1) & (truth != 255)).reshape(2, -1), (truth == 1).reshape(2, -1)
    wanted = [(ours & theirs).sum(1), ours.sum(1), theirs.sum(1)]
    assert np.array_equal([record.correct, record.predicted, record.labelled], wanted)


def test_slicers_file_keeps_the_layers(tmp_path):
    import nrrd

    mask, path = np.zeros((2, 4, 5, 6), np.uint8), tmp_path / "mask.seg.nrrd"
    mask[0, 1:3], mask[1, :, 2:4, 1:] = 1, 1
    write_seg_nrrd(path, InMemory(mask), np.eye(4), ["background", "a", "b"], False)
    assert np.array_equal(nrrd.read(str(path))[0], mask * np.reshape([1, 2], (2, 1, 1, 1)))
    segments = slicerio.read_segmentation(str(path), skip_voxels=True)["segments"]
    found = [(s["name"], s["layer"], s["labelValue"], s["extent"]) for s in segments]
    assert found == [("a", 0, 1, [1, 2, 0, 4, 0, 5]), ("b", 1, 2, [0, 3, 2, 3, 1, 5])]


@pytest.mark.slow
def test_evaluate_scores_the_files_that_predict_writes(run):
    truth = write_lesions()[3:]
    run("fit lesions.yaml data.scale=0.5 data.augment=false train.epochs=25 train.lr=0.05")
    run("predict 3.png 4.png --model runs/lesions --probabilities")
    run("evaluate runs/lesions")
    masks, written = (
        np.stack([tifffile.imread(f"predictions/{n}/{name}.ome.tif") for n in (3, 4)])
        for name in ("mask", "probabilities")
    )
    assert masks.shape == written.shape == truth.shape and masks.all(1).any()
    metrics = {row["metric"]: row for row in rows("runs/lesions/evaluation/test/metrics.csv")}
    wanted = [average_precision_score(truth[:, k].ravel(), written[:, k].ravel()) for k in (0, 1)]
    names = [f"aupr_{name}" for name in CLASSES]
    assert [float(metrics[name]["value"]) for name in names] == pytest.approx(wanted, 1e-12)
    low, mean, high = (float(metrics["aupr"][key]) for key in ("low", "value", "high"))
    assert low < high and 0.5 < mean == pytest.approx(np.mean(wanted), 1e-12)
    features = json.loads(Path("predictions/4/annotations.geojson").read_text())["features"]
    y, x = np.indices(truth.shape[2:]) + 0.5
    for name, mask in zip(CLASSES, masks[1], strict=True):
        own = (f for f in features if f["properties"]["classification"]["name"] == name)
        area = shapely.union_all([shapely.geometry.shape(f["geometry"]) for f in own])
        assert np.array_equal(shapely.contains_xy(area, x, y), mask)
        assert float(rows("predictions/predictions.csv")[1][f"pixels_{name}"]) == mask.sum() / 4
