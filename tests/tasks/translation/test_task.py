"""Paired, unpaired and reconstructing translation, from a config to the written files."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from torch import nn
from torch.testing import assert_close

import gigatrain
from gigatrain.tasks.translation.losses import _gan_loss
from tests.support.segmentation import losses

GENERATOR = "task=translation model=generator model.args.width=2 model.args.blocks=1"


@pytest.mark.parametrize(
    "kind", [pytest.param("paired", marks=pytest.mark.in_full), "reconstruction"]
)
@pytest.mark.slow
def test_depth_and_channels_survive_translation(kind, run):
    for i in range(6):
        values = 300 + 10 * gigatrain.open(f"{i}.tiff")[:2].astype(np.uint16)
        tifffile.imwrite(f"{i}.tiff.ome.tif", values, metadata={"axes": "CYX"})
    column = "target" if kind == "paired" else "image"
    run(
        f"fit run.yaml {GENERATOR} translation.kind={kind} data.{column}={{image}}.ome.tif train.lr=0.01 train.epochs=20 train.schedule=cosine data.crop=128 data.val_fraction=0"
    )
    source = "3.tiff" if kind == "paired" else "3.tiff.ome.tif"
    run(f"predict {source} --output whole")
    run(f"predict {source} --memory 400KiB")
    tiled, whole = (
        tifffile.imread(next(Path(f).glob("*/translated.ome.tif")))
        for f in ("predictions", "whole")
    )
    truth = tifffile.imread("3.tiff.ome.tif")
    assert (tiled.dtype, tiled.shape) == (truth.dtype, truth.shape)
    assert np.abs(tiled.astype(int) - whole).max() <= 1
    assert np.abs(tiled.astype(int) - truth).mean() < np.abs(truth - truth.mean()).mean()


def test_each_side_of_a_gan_gets_only_its_own_gradient():
    critic, real = nn.Conv2d(1, 1, 3), torch.randn(1, 1, 8, 8)
    fake = torch.randn(1, 1, 8, 8, requires_grad=True)
    found = torch.autograd.grad(_gan_loss(critic, real, fake, 1), [fake, critic.weight])
    own = ((critic(real) - 1) ** 2 + critic(fake) ** 2).mean() / 2
    expected = torch.autograd.grad(((critic(fake) - 1) ** 2).mean(), fake)
    assert_close(found, expected + torch.autograd.grad(own, critic.weight))


@pytest.mark.slow
def test_a_tiled_cycle_follows_the_untiled_one(run):
    Path("slides.csv").write_text("image,target,split\n0.tiff,3.tiff,train\n1.tiff,,val\n")
    settings = f"{GENERATOR} translation.kind=unpaired translation.critic_width=2 data.mpp=2 train.epochs=2"
    for name, setting in (("whole", ""), ("tiled", "memory.tile=40")):
        run(f"fit run.yaml {settings} output={name} {setting}")
    assert losses("tiled") == pytest.approx(losses("whole"), rel=1e-3)
    assert "nothing to compare with" in run("evaluate whole", fails=True)
