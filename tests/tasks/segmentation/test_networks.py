"""Networks of nnU-Net and MONAI segment images of any size, without a wrapper."""

import json
from pathlib import Path

import nibabel
import pytest
import torch

import gigatrain
from gigatrain.models.unet import unet
from tests.support.marks import slow_except
from tests.support.segmentation import (
    MULTIPLES,
    assert_tiles_change_nothing,
    configure,
    inputs_of,
    step_of,
    tensors,
)


@pytest.mark.parametrize("model", slow_except(["residual", *MULTIPLES], "residual", "dynunet"))
def test_networks_are_exact_on_odd_sizes(run, model):
    step = step_of(configure(model))
    assert_tiles_change_nothing(step.module, images := inputs_of(step))
    step.module(*tensors(images))[0].backward()
    idle = [name for name, p in step.module.named_parameters() if p.grad is None]
    assert not idle, "a head of the deep supervision has no loss"


@pytest.mark.parametrize("model", slow_except(list(MULTIPLES), "segresnet"))
def test_networks_train_and_predict_without_a_wrapper(run, model):
    configure(model)
    run("fit seg.yaml")
    run("predict v1.nii.gz")
    assert nibabel.load("predictions/v1/mask.nii.gz").shape == (19, 21, 14)
    card = json.loads(Path("runs/seg/model/model.json").read_text())
    assert card["model"]["multiple"] == MULTIPLES[model]
    assert type(gigatrain.load("runs/seg").module).__module__.startswith(("monai", "dynamic"))


@pytest.mark.parametrize(
    ("name", "text"), [("halving", "returns the shape"), ("Flat", "own.py, line")]
)
def test_a_shape_error_is_one_line(run, caplog, name, text):
    configure(f"name: 'own.py:{name}'")
    error = run("fit seg.yaml", fails=True)
    assert text in error.splitlines()[-1] and "Traceback" not in error + caplog.text


def test_thick_slices_are_not_halved_at_first():
    net = unet(1, 2, "instance", (5, 1, 1), (2, 2, 2, 2))
    assert net.backbone.strides[1:] == [[1, 2, 2], [1, 2, 2], [2, 2, 2]]
    assert net(torch.randn(1, 1, 3, 17, 30)).shape == (1, 2, 3, 17, 30)
