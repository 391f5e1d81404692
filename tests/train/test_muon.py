"""Muon against PyTorch's own optimizers."""

import pytest
import torch
from torch.testing import assert_close

from gigatrain.train.muon import Muon


def moved(make, shape, seen_as=None, scale=1.0):
    """How far five steps take a weight."""
    generator = torch.Generator().manual_seed(0)
    start, *gradients = torch.randn((6, *shape), generator=generator).view(6, *(seen_as or shape))
    optimizer = make([weight := start.clone().requires_grad_()])
    for gradient in gradients:
        weight.grad = gradient * scale
        optimizer.step()
    return (weight.detach() - start).view(shape)


def ours(weights):
    return Muon(weights, 0.01, (0.8, 0.999), weight_decay=0.1)


@pytest.mark.parametrize("shape", [(8, 24), (40, 6), (8, 6, 3, 3, 3)])
def test_matrices_and_kernels_move_as_with_pytorchs_muon(shape):
    def theirs(weights):
        return torch.optim.Muon(weights, 0.01, 0.1, adjust_lr_fn="match_rms_adamw")

    expected = moved(theirs, shape, (shape[0], -1))
    assert (moved(ours, shape) - expected).norm() < 0.03 * expected.norm()  # theirs is in bfloat16


@pytest.mark.parametrize("shape", [(), (8,), (16, 1, 3, 3), (2, 16)])
def test_other_parameters_move_as_with_adamw(shape):
    expected = moved(lambda p: torch.optim.AdamW(p, 0.01, (0.8, 0.999), weight_decay=0.1), shape)
    assert_close(moved(ours, shape), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("scale", [0, 1e-30])
def test_a_vanishing_gradient_leaves_only_the_decay(scale):
    decayed = moved(lambda p: torch.optim.SGD(p, 0.01, weight_decay=0.1), (8, 8), scale=0)
    assert_close(moved(ours, (8, 8), scale=scale), decayed, rtol=0, atol=1e-6)
