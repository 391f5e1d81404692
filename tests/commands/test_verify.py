"""`verify` runs what training runs: the loss, skipped background, and the real size."""

import re
from pathlib import Path

import numpy as np
import pytest

from gigatrain.commands.verify import crops
from gigatrain.tasks.pooled.task import Pooled
from tests.support.marks import slow
from tests.support.slides import noise, write_slide

SORTING = """
from torch import nn

class Net(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 2, 1)

    def forward(self, x):
        return super().forward(x).flatten(2).sort(2).values[..., -9:].mean(2)
"""


@pytest.mark.parametrize(
    "setting",
    [
        "",
        "data.label=[label]",
        "task=regression",
        "task=survival data.time=time data.event=event data.intervals=1",
    ],
)
def test_the_loss_is_compared(setting, run, monkeypatch):
    Path("slides.csv").write_text("image,label,time,event\n0.tiff,0,1,1\n1.tiff,1,2,1\n")
    line = f"verify run.yaml model.name=nets.py:Net model.batchnorm=train data.background=keep {setting}"
    assert "Exact" in run(line)
    losses = Pooled.losses

    def unrepeatable(task, logits, cases, generator=np.random.default_rng(0)):  # noqa: B008
        return losses(task, logits, cases) * generator.uniform(1, 2)

    monkeypatch.setattr(Pooled, "losses", unrepeatable)
    assert "is off by" in run(line, fails=True)


@pytest.mark.parametrize(
    "setting",
    ["", slow("task=segmentation model=unet model.args.widths=[4,8] data.mask={image}.npy")],
)
def test_blank_tiles_are_compared(setting, run, monkeypatch):
    for i in range(6):
        np.save(
            f"{i}.tiff.npy",
            np.pad(np.ones((40, 40), np.uint8), ((30, 80 + 31 * i), (40, 180 - 17 * i))),
        )
    printed = run(f"verify run.yaml {setting}")
    assert "Exact" in printed and len(re.findall(r"\d+ more tiles are blank", printed)) == 2
    blank = crops.Crop.blank

    def also_tissue(crop, spans):
        return blank(crop, spans) | (spans[-1][0] > 20)

    monkeypatch.setattr(crops.Crop, "blank", also_tissue)
    assert "is off by" in run(f"verify run.yaml {setting}", fails=True)


def test_a_crop_hides_no_refusal(run):
    Path("sorting.py").write_text(SORTING)
    line = "verify run.yaml model.name=sorting.py:Net data.background=keep memory.device=8MiB"
    assert "Planned at real size" in run(line)
    write_slide(Path("0.tiff"), np.tile(noise(200, 200, 3), (10, 10, 1)))
    assert re.search(r"0\.tiff: .*(sort|flatten)", run(line, fails=True))


@pytest.mark.parametrize(
    ("setting", "printed"),
    [
        ("data.crop=64 train.batch_size=3 task=segmentation model=small.py:dense", "3×64×64"),
        ("data.bag=patient data.covariates=[grade] model=tiny", "training on 16×16"),
        ("model=tiny model.tune=none", "training on 16×16"),
    ],
)
def test_batches_bags_and_frozen_backbones_are_planned_and_compared(setting, printed, cohort):
    said = cohort(f"verify cohort.yaml {setting}")
    assert printed in said and "Exact" in said
