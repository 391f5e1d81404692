"""Small problems for the sampled backward pass."""

import torch
from torch import nn

import gigatrain
from gigatrain.engine import oracle
from gigatrain.models.classifier import Classifier
from tests.support.blanks import with_islands
from tests.support.exact import Fn, liven, picture


def cnn(conv):
    block = Fn(lambda m, x: x + m.conv(x.tanh()), conv=conv(4, 4, 3, padding=1))
    return nn.Sequential(conv(3, 4, 3, 2, 1), nn.SiLU(), conv(4, 4, 3, 2, 1), block, nn.Tanh())


NETWORKS = {
    "cnn": lambda: (cnn(nn.Conv2d), (600, 700)),
    "patches": lambda: (
        gigatrain.Patchwise(nn.Sequential(nn.Flatten(), nn.Linear(768, 4), nn.Tanh()), 16),
        (70, 85),
    ),
    "3d": lambda: (cnn(nn.Conv3d), (40, 50, 70)),
}


def problem(name, pooling, blank=False, shrink=1):
    torch.manual_seed(0)
    backbone, extent = NETWORKS[name]()
    extent = [n // shrink if name != "patches" else n * (1 + blank) for n in extent]
    model = liven(Classifier(backbone, 4, 2, pooling, rank=len(extent)))
    if blank:
        return model, with_islands(*extent)[0].normalized(0.5, 0.25)
    return model, picture(1, 3, *extent, grad=False)


def sampled(model, x, count, seed=0, **options):
    torch.manual_seed(seed)
    output = gigatrain.stream(model, backward_samples=count, **options)(x)
    return oracle.step(lambda _: output, model, (x,))


def gap(a, b, part=""):
    return max(d.error for d in oracle.differences(a, b) if part in d.name)
