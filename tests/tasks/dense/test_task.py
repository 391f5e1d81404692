"""Validation and `evaluate` score the very masks and pictures that `predict` writes."""

import json
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import tifffile
from torch import nn

import gigatrain
from gigatrain.engine import is_local
from gigatrain.images.storage.arrays import InMemory
from tests.support.project import rows
from tests.support.slides import noise, write_slide

NETS = """import torch
from torch import nn

class Dark(nn.Conv2d):
    def forward(self, x):
        score = 1.5 - x[:, 1:2] + 0 * super().forward(x)
        return torch.cat([-score, score], 1) + torch.tensor([0, 1.6]).to(x).view(1, 2, 1, 1)

def dark(in_channels):
    return Dark(in_channels, 1, 1)

def normed(in_channels, num_classes):
    return nn.Sequential(nn.Conv2d(in_channels, num_classes, 1), nn.InstanceNorm2d(num_classes))
"""


@pytest.fixture
def command(run, monkeypatch):
    monkeypatch.setattr("gigatrain.report.evaluation.draw", lambda chart: None)
    Path("own.py").write_text(NETS)
    return run


def configure(task, model, data, suffix):
    lines = [f"{name}{suffix},{name}_mask.png,{name}" for name in ("train", "val")]
    Path("t.csv").write_text("\n".join(["image,mask,split", *lines]))
    Path("c.yaml").write_text(
        f"task: {task}\ndata: {{table: t.csv, {data}}}\nmodel: own.py:{model}\ntrain: {{epochs: 1}}"
    )


def dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def reported(metric, folder="val"):
    return float(rows(f"runs/c/evaluation/{folder}/cases.csv")[0][metric])


def test_labels_on_skipped_glass_count_as_missed(command):
    """The network would find the pale part, but `predict` takes it for glass."""
    truth = np.zeros((256, 256), bool)
    truth[32:96, 32:224] = True
    for shade, name in enumerate(("train", "val")):
        PIL.Image.fromarray(truth * np.uint8(255)).save(f"{name}_mask.png")
        picture = np.full((256, 256, 3), 244, np.uint8)
        picture[truth], picture[32:96, 32:96] = 238, (180 + 20 * shade, 100, 170)
        write_slide(f"{name}.tiff", picture)
    configure("segmentation", "dark", "mpp: 1", ".tiff")
    command("fit c.yaml")
    command("evaluate runs/c")
    command("predict val.tiff")
    mask = tifffile.imread("predictions/val/mask.ome.tif")
    assert mask.shape == truth.shape and np.unique(mask).tolist() == [0, 255]
    wanted = dice(mask > 0, truth)
    assert 0.4 < wanted < 0.8 and reported("dice") == pytest.approx(wanted)
    assert float(rows("runs/c/metrics.csv")[0]["val_dice"]) == pytest.approx(wanted)


def write_pictures():
    """The left half is brighter, so the statistics of a window are not those of the picture."""
    for seed, name in enumerate(("train", "val")):
        picture = noise(16, 32, seed=seed) // 4 + np.uint8(150) * (np.arange(32) < 16)
        PIL.Image.fromarray(picture).save(f"{name}.png")
        PIL.Image.fromarray(truth := (picture % 150 > 32) * np.uint8(4)).save(f"{name}_mask.png")
    return truth


def test_a_normed_network_of_crops_is_validated_and_used_in_windows(command):
    truth = write_pictures() > 0
    configure("segmentation", "normed", "crop: 4, source_mpp: 1, mpp: 2", ".png")
    command("fit c.yaml")
    card = Path("runs/c/model/model.json")
    assert json.loads(card.read_text())["targets"]["windows"] == [4, 4]
    masks = {}
    for flag in ("", "--whole"):
        command(f"predict val.png --source-mpp 1 {flag}")
        command(f"evaluate runs/c {flag}")
        masks[flag] = tifffile.imread("predictions/val/mask.ome.tif") == 4  # on the picture's grid
        assert reported("dice", f"val{flag[1:]}") == pytest.approx(dice(masks[flag], truth))
    assert (masks[""] != masks["--whole"]).mean() > 0.1
    in_python = gigatrain.load("runs/c").predict("val.png", source_mpp=1).image[0] == 1
    assert np.array_equal(in_python, masks[""][::2, ::2])
    validated = float(rows("runs/c/metrics.csv")[0]["val_dice"])
    assert validated == pytest.approx(dice(in_python, truth[1::2, 1::2]))
    assert "no mirror image" in command("predict val.png --mirror", fails=True)


def test_a_translation_is_scored_as_it_is_written(command):
    target = write_pictures()
    configure("translation", "normed", "target: mask, crop: 8", ".png")
    command("fit c.yaml")
    command("evaluate runs/c")
    model = gigatrain.load("runs/c")
    found = model.predict("val.png").image[0]
    assert found.dtype == np.uint8 and found.min() == 0  # the network's own values are clipped
    assert reported("mae") == pytest.approx(abs(found / 255 - target / 255).mean())
    command("predict val.png --whole")
    assert abs(tifffile.imread("predictions/val/translated.ome.tif") - 1.0 * found).mean() > 10


class Gated(nn.Module):
    def forward(self, x):
        return x * x.mean((2, 3), keepdim=True).sigmoid()


@pytest.mark.parametrize(
    ("layer", "local"),
    [
        (nn.ReLU(), True),
        (nn.BatchNorm2d(2), True),
        (nn.InstanceNorm2d(2, track_running_stats=True), True),
        (nn.InstanceNorm2d(2), False),
        (nn.GroupNorm(1, 2), False),
        (Gated(), False),
    ],
)
def test_statistics_of_the_whole_input_are_recognised(layer, local):
    network = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), layer).eval()
    assert is_local(network, InMemory(np.zeros((1, 16, 16), np.float32))) == local
