"""The oracle as an assertion, and models made ready for it."""

import itertools

import pytest
import torch
from torch import nn

from gigatrain.engine import oracle

BatchNorm = nn.modules.batchnorm._BatchNorm
newest_torch = pytest.mark.skipif(torch.__version__ < "2.14", reason="older releases refuse this")


class Fn(nn.Module):
    """A module that calls `function(self, *inputs)`. Keyword arguments become its attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, *inputs, **named):
        return self.function(self, *inputs, **named)


def normalised_chain(depth=6):
    blocks = [(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Tanh()) for _ in range(depth)]
    net = nn.Sequential(nn.Conv2d(3, 4, 1), *itertools.chain(*blocks))
    return Fn(lambda m, x: m.net(x).square().mean((2, 3)), net=net).double()


def picture(*shape, seed=0, grad=True):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, dtype=torch.float64, generator=generator).requires_grad_(grad)


def liven(model, *inputs):
    """Give `model` float64, nonzero weights and calibrated statistics, so no test is vacuous."""
    training = model.training
    model.double()
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator, dtype=torch.float64)
            if parameter.abs().max() < 1e-3:
                parameter.copy_(0.1 * noise + 0.4 * ("bias" not in name and noise.ndim != 2))
            elif parameter.ndim == 1:
                parameter.mul_(1 + 0.1 * noise)
        norms = [m for m in model.modules() if isinstance(m, BatchNorm)]
        if norms:
            momenta = [norm.momentum for norm in norms]
            model.eval()
            for norm in norms:
                norm.train().momentum = 1.0
            batch = [
                torch.cat([x, x.flip(-1) * 1.5 if x.is_floating_point() else x]) for x in inputs
            ]
            model(*batch)
            for norm, momentum in zip(norms, momenta, strict=True):
                norm.momentum = momentum
                if norm.running_var is not None:
                    norm.running_var.add_(0.01 * norm.running_var.mean())
    return model.train(training)


def assert_exact(module, *inputs, gathers=False, own_rules=False, idle=0.0, **options):
    """Assert that streamed equals plain to 1e-9, on several tiles along every axis.

    `idle` is the share of gradients that may be too small to prove anything.
    """
    comparison = oracle.compare(module, inputs, **options)
    assert comparison.error <= oracle.TOLERANCE, comparison.worst()
    assert comparison.plan is not None, "ran as plain PyTorch"
    assert any(min(sweep.grid) > 1 for sweep in comparison.plan.sweeps), "ran as too few tiles"
    gradients = [d for d in comparison.differences if d.kind == "gradients"]
    negligible = [d.name for d in gradients if d.negligible]
    assert len(negligible) <= idle * len(gradients), negligible
    assert gathers in (None, bool(comparison.plan.gathered)), comparison.plan.gathered
    assert own_rules in (None, comparison.plan.own_rules), "compared with the wrong reference"
    return comparison.plan
