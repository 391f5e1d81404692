"""Images with background, and their comparison with plain PyTorch."""

import numpy as np
import torch

import gigatrain
from gigatrain.engine import oracle
from gigatrain.engine.stream import runner_of
from gigatrain.images.views.masked import Masked
from tests.support.slides import InMemory


def with_islands(height, width, channels=3):
    """An image with a little tissue, and the same as a tensor."""
    values = np.random.default_rng(0).integers(256, size=(channels, height, width), dtype=np.uint8)
    mask = np.zeros((20, 20), bool)
    mask[2:4, 3:5] = mask[19, 15] = True
    image = Masked(InMemory(values), mask, white=1)
    return image, (torch.from_numpy(image[:]).double()[None] - 127.5) / 63.75


def compare(model, image, x, *others, **options):
    """The plan, after checking a step whose loss weights every position differently."""
    tiled = oracle.clone(model)
    net = gigatrain.stream(tiled, **options)
    actual = oracle.step(net, tiled, (image.normalized(0.5, 0.25), *others))
    expected = oracle.reference_step(model, (x, *others), runner_of(net).last_plan.own_rules)
    found = oracle.differences(actual, expected)
    worst = max(found, key=lambda difference: difference.error)
    assert worst.error <= oracle.TOLERANCE, worst
    return runner_of(net).last_plan


def computed(plan):
    return sum(s.tiles for s in plan.sweeps) / sum(np.prod(s.grid) for s in plan.sweeps)
