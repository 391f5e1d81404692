"""A heatmap's files land on the lesion, also with the options for mammograms."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
import safetensors.torch
import tifffile
import torch
from torch import nn

from gigatrain.infer.ensemble import load_model
from gigatrain.infer.finding import case_of
from gigatrain.models.classifier import Classifier
from gigatrain.store.run import Run
from tests.support.files import write_volumes, write_xray
from tests.support.project import rows

# Its one feature is the brightness of each block of pixels.
BRIGHTNESS = """from torch import nn
def blocks(in_channels, rank=2):
    side = 4 if rank == 2 else 1
    net = getattr(nn, f"Conv{rank}d")(in_channels, 1, side, side, bias=False)
    nn.init.constant_(net.weight, 1 / net.weight.numel())
    return net
"""
CONFIG = """task: classification
data: {{table: {table}, augment: false}}
model: {{backbone: "bright.py:blocks", args: {{rank: {rank}}}, pooling: mean}}
train: {{epochs: 1, lr: 1e-12}}
"""


def fit_brightness(run, table, rank, settings=""):
    """The brighter a place, the likelier the predicted class."""
    Path("bright.py").write_text(BRIGHTNESS)
    Path("bright.yaml").write_text(CONFIG.format(table=table, rank=rank))
    run(f"fit bright.yaml {settings}")
    path = "runs/bright/model/model.safetensors"
    head = {"head.weight": torch.tensor([[0.0], [0.5]]), "head.bias": torch.tensor([0, 2.0])}
    safetensors.torch.save_file(safetensors.torch.load_file(path) | head, path)


@pytest.mark.parametrize(("pooling", "heads"), [("attention", 2), ("mean", 1)])
def test_contributions_average_to_the_logits(pooling, heads):
    model, x = Classifier(nn.Conv2d(3, 4, 3), 4, 3, pooling, heads=heads), torch.randn(1, 3, 9, 12)
    maps = model.maps(x, 99)
    attention, parts = model.relative(maps, maps.summary[:, model.width :] / maps.foreground)
    torch.testing.assert_close(parts.mean((2, 3)), model(x))
    assert attention.mean().item() == pytest.approx(1)


def mammogram(side, marker=True):
    """A lesion at rows 40 to 48, and 20 to 28 columns from the chest wall."""
    y, x = np.mgrid[:400, :302]
    values = np.where(np.hypot(y - 150, x) < 160, 1500 + x + y % 7, 0)
    values[40:48, 20:28] = 3000
    values[360:390, 250:290] = 4000 * marker
    return values if side == "left" else values[:, ::-1]


def test_a_mirrored_mammogram_has_its_heatmap_where_the_file_has_the_lesion(run):
    for side in ("left", "right"):
        write_xray(Path(f"{side}.dcm"), mammogram(side))
    Path("breasts.csv").write_text("image,label\nleft.dcm,a\nright.dcm,b\n")
    fit_brightness(run, "breasts.csv", 2, "data.side=left data.background=skip data.markers=remove")
    model = load_model([Run.open(Path("runs/bright"))])
    left, right = (
        model.open(case_of(Path(f"{side}.dcm"))).images[0].normalized[:]
        for side in ("left", "right")
    )
    assert np.array_equal(left[:, :60, :60], right[:, :60, :60])
    assert np.ptp(left[0, 350:, 240:]) == 0 == np.ptp(right[0, 350:, 240:])  # the marker is gone

    run("predict left.dcm right.dcm")
    for side, x in (("left", 24), ("right", 278)):
        boxes = json.loads(Path(f"predictions/{side}/heatmap.geojson").read_text())["features"]
        centre = np.mean(boxes[0]["geometry"]["coordinates"][0][:4], 0)
        assert abs(centre - (x, 44)).max() <= 4
        assert boxes[0]["properties"]["measurements"]["contribution_b"] > 2
        heat = tifffile.imread(f"predictions/{side}/heatmap.ome.tif")
        assert heat[int(44 / 400 * len(heat)), int(x / 302 * heat.shape[1])] == np.nanmax(heat)
        top = rows(f"predictions/{side}/top_patches.csv")[0]
        assert int(top["x"]) <= x <= int(top["x"]) + int(top["width"])


def test_a_volume_has_its_heatmap_on_its_own_grid(run):
    write_volumes(Path(), 2)
    fit_brightness(run, "volumes.csv", 3)
    run("predict v1.nii.gz")
    heat, source = (nibabel.load(path) for path in ("predictions/v1/heatmap.nii.gz", "v1.nii.gz"))
    assert heat.shape == source.shape and np.allclose(heat.affine, source.affine, atol=1e-4)
    mask, values = nibabel.load("m1.nii.gz").get_fdata(), heat.get_fdata()
    assert np.array_equal(values >= values[mask == 1].min(), mask == 1)
    top = rows("predictions/v1/top_patches.csv")[0]
    assert mask[int(top["i"]), int(top["j"]), int(top["k"])] == 1


def test_the_report_shows_the_best_epochs_heatmaps(trained):
    page = (trained("run.yaml") / "report.html").read_text()
    assert page.count("Attention, not probability") == 2 == page.count("Contribution to")
