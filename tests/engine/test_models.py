"""Whole networks against plain PyTorch. The benchmark `exactness` runs the zoo at full width."""

import pytest
import torchvision

from tests.support.exact import assert_exact, liven, picture
from tests.support.marks import slow, slow_except
from tests.support.zoo import ZOO

# No narrow version exists, and the full one takes minutes.
SCRIPT_ONLY = {"torchvision Inception v3"}
QUICK = (
    "torchvision ResNet-50",
    "torchvision ConvNeXt-T",
    "torchvision EfficientNet-B0",
    "nnU-Net PlainConvUNet",
    "CycleGAN step",
)


@pytest.mark.parametrize(
    ("name", "tile"), [slow("resnet18", 128), slow("resnet50", 192), slow("densenet121", 256)]
)
def test_frozen_classifier(name, tile):
    x = picture(1, 3, 301, 437)
    model = liven(getattr(torchvision.models, name)().eval(), x.detach()[..., :96, :96])
    assert_exact(model, x, tile=tile)


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("name", slow_except([n for n in ZOO if n not in SCRIPT_ONLY], *QUICK))
def test_zoo(name, training):
    model, inputs = ZOO[name].make(narrow=True, training=training)
    # A bias before a normalisation has no gradient, and a dropped block has none.
    options = {"gathers": ZOO[name].gathers, "own_rules": None if training else False}
    assert_exact(model, *inputs, tile=ZOO[name].tile, idle=0.5, **options)
