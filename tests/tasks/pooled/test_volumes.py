"""Volumes are classified, also by a 2D backbone that is inflated to 3D."""

from pathlib import Path

import pytest
import tifffile
import torch

import gigatrain
from gigatrain.models.backbones import make_backbone
from tests.support.files import write_volumes


@pytest.mark.parametrize("name", ["resnet10t", "densenet121"])
def test_an_inflated_backbone_sees_equal_slices_as_one(name):
    backbones = []
    for rank in (2, 3):
        torch.manual_seed(0)
        args = {"block_config": (1, 1)} if name == "densenet121" else {}
        backbones.append(make_backbone(name, args, 1, rank, False).for_images().eval())
    x = torch.randn(1, 1, 32, 32)
    flat, deep = backbones[0](x), backbones[1](x[:, :, None].expand(-1, -1, 320, -1, -1))
    assert torch.allclose(deep[:, :, deep.shape[2] // 2], flat, atol=1e-5) and flat.any()


@pytest.mark.slow
def test_volumes_are_classified_by_a_resnet(run):
    write_volumes(Path())
    Path("c.yaml").write_text(
        "task: classification\ndata: volumes.csv\ntrain: {epochs: 1}\n"
        "model: {name: resnet18, pretrained: false, batchnorm: frozen, args: {channels: [4, 4, 4, 4]}}\n"
    )
    run("fit c.yaml")
    assert sum(
        gigatrain.load("runs/c").predict("v0.nii.gz").probabilities.values()
    ) == pytest.approx(1)


def test_volumes_are_classified_with_a_heatmap(run):
    write_volumes(Path())
    run("fit run.yaml data.table=volumes.csv")
    run("predict v1.nii.gz")
    assert tifffile.imread("predictions/v1/heatmap.ome.tif").ndim == 3
    assert "has 2 axes, and the model takes 3" in run("predict 0.tiff", fails=True)
