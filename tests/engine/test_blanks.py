"""Blank tiles are computed once. The reference is plain PyTorch on the masked image."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

import gigatrain
from gigatrain.engine import oracle
from gigatrain.engine.stream import runner_of
from gigatrain.images.image import Turned
from gigatrain.images.views.masked import Masked
from gigatrain.models.classifier import Classifier, Foreground
from gigatrain.models.tiny import tiny
from tests.support.blanks import compare, computed, with_islands
from tests.support.exact import Fn, liven, normalised_chain
from tests.support.layers import layer
from tests.support.slides import InMemory
from tests.support.zoo import generator


def test_the_reference_keeps_its_digits_on_an_even_background():
    """A bias before BatchNorm has no gradient. PyTorch's kernel leaves 1e-12 of one here."""
    x = with_islands(400, 300)[1]
    model = liven(normalised_chain(3), x)
    kernel = oracle.step(twin := oracle.clone(model), twin, (x,))
    formula = oracle.reference_step(model, (x,))
    assert formula["gradients"]["net.1.bias"].norm() < 5e-14
    assert max(d.error for d in oracle.differences(formula, kernel)) < 1e-7


@pytest.mark.slow
def test_resnet18_with_a_weight_for_every_position():
    image, x = with_islands(1100, 900)
    model = nn.Sequential(*list(torchvision.models.resnet18().eval().children())[:-2])
    plan = compare(liven(model.eval(), x[..., 90:250, 120:250]), image, x, tile=96)
    assert len(plan.sweeps) > 1 and computed(plan) < 0.8


def conv(*args, **options):
    return nn.Conv2d(3, 3, *args, **options)


SHARING = {
    "train-mode norm": lambda: nn.Sequential(conv(3), nn.BatchNorm2d(3), nn.Tanh(), conv(3, 2, 1)),
    "generator": lambda: generator(2, 1),
    "enlarged": lambda: nn.Sequential(
        conv(3, 4), nn.Upsample(scale_factor=4, mode="bicubic"), conv(3)
    ),
    "extremes": lambda: Fn(
        lambda m, x: [m.c(x).amin((2, 3)), F.adaptive_max_pool2d(m.c(x), 1)], c=conv(3)
    ),
    "strips": lambda: Fn(
        lambda m, x: [m.c(x).mean(2), F.adaptive_avg_pool2d(m.c(x), 3)], c=conv(3)
    ),
    "softmax": lambda: Fn(
        lambda m, x: m.c(x).flatten(2).softmax(2) @ m.c(x).flatten(2).mT, c=conv(3)
    ),
    **{
        f"{pooling} pooling of tissue": lambda pooling=pooling: Classifier(
            tiny(), 64, 2, pooling, Foreground([2, 2, 2], 8)
        )
        for pooling in ("attention", "mean", "max")
    },
}


@pytest.mark.parametrize("name", SHARING)
def test_blank_tiles_are_shared(name):
    image, x = with_islands(321, 403)
    assert computed(compare(SHARING[name]().double(), image, x, tile=32)) < 0.7


NOT_SHARING = {
    "dropout": lambda: nn.Sequential(nn.Dropout(), conv(3)),
    "a weight per pixel": lambda: Fn(lambda m, x: m.c(x * m.w), c=conv(3), w=torch.rand(121, 143)),
    "circular padding": lambda: conv(3, padding=1, padding_mode="circular"),
}


@pytest.mark.parametrize("name", NOT_SHARING)
def test_sharing_ends_where_position_matters(name):
    image, x = with_islands(121, 143)
    assert computed(compare(NOT_SHARING[name]().double(), image, x, tile=16)) == 1


def test_labels_over_background_are_not_blank():
    image, x = with_islands(121, 143)
    model = Fn(lambda m, x, labels: F.cross_entropy(m.c(x), labels), c=conv(3, padding=1)).double()
    compare(model, image, x, torch.randint(3, (1, 121, 143)), tile=16)


def test_a_turned_image_knows_its_background():
    image, x = with_islands(121, 143)
    turned = Turned(image, (1, 0), (True, False))
    assert computed(compare(conv(3).double(), turned, x.mT.flip(2), tile=16)) < 0.5


def test_background_is_never_read_and_never_stored():
    values = InMemory(np.zeros((3, 6000, 6000), np.uint8))
    mask = np.zeros((60, 60), bool)
    mask[10:13, 40:43] = True
    layers = conv(3), nn.InstanceNorm2d(3), conv(3, padding=1, padding_mode="reflect")
    model = Fn(
        lambda m, x: m.net(x).square().mean(), net=nn.Sequential(*layers, nn.InstanceNorm2d(3))
    )
    net = gigatrain.stream(model, memory="16MiB", host_memory="64MiB", scratch=False)
    net(Masked(values, mask, white=1).normalized(0.5, 0.25)).backward()
    assert runner_of(net).last_plan.work_ratio < 0.15
    assert all(
        y0 > 0 and y1 < 2400 and x0 > 2900 and x1 < 5400 for (y0, y1), (x0, x1) in values.reads
    )


@pytest.mark.slow
@settings(max_examples=40)
@given(st.lists(layer(2), min_size=1, max_size=4), st.integers(6, 12))
def test_any_network(layers, tile):
    image, x = with_islands(83, 97, channels=2)
    model = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.Tanh(), *layers).double()
    try:
        steps = [
            oracle.step(m, m, (x * k,))
            for m, k in ((copy.deepcopy(model), k) for k in (1, 1 + 1e-15))
        ]
    except (RuntimeError, ValueError):
        assume(False)
    assume(max(d.error for d in oracle.differences(*steps)) < 1e-11)
    assume(steps[0]["outputs"]["output 0"].numel() > 0)
    compare(model, image, x, tile=tile)
