"""Small programs, run once in plain PyTorch and once streamed."""

from collections import Counter

import torch
from hypothesis import given
from torch import nn

import gigatrain
from tests.support.exact import Fn, picture


def net(function, **parts):
    """A module with two convolutions: `a` takes the image, and `b` takes `a`'s output."""
    layers = {"a": nn.Conv2d(3, 4, 3, padding=1), "b": nn.Conv2d(4, 4, 3, padding=1)}
    return Fn(function, **layers | parts).double()


def image(side=25, seed=0):
    return picture(2, 3, side, side + 6, seed=seed, grad=False)


def trained(model, wrap, calls=1, x=None):
    """Outputs, gradients and buffers after some calls and one backward."""
    call, outside = wrap(model), torch.ones((), requires_grad=True)
    outputs = [call(image() if x is None else x) for _ in range(calls)]
    sum((output * outside).sin().sum() for output in outputs).backward()
    return outputs, [p.grad for p in model.parameters()], list(model.buffers())


def assert_as_plain(program, **options):
    """Assert that `program(wrap)` gives the same values plain and streamed, by default in tiles."""
    results = []
    for wrap in (lambda m: m, lambda m: gigatrain.stream(m, **options or {"tile": 12})):
        torch.manual_seed(0)
        results.append(program(wrap))
    torch.testing.assert_close(results[1], results[0], rtol=1e-9, atol=1e-11, equal_nan=True)


def outcome(program, **options):
    """Return "exact", "refused", or "invalid" if plain PyTorch raises. A wrong result fails."""
    try:
        torch.manual_seed(0)
        program(lambda module: module)
    except RuntimeError:
        return "invalid"
    try:
        assert_as_plain(program, **options)
    except gigatrain.UnsupportedModel:
        return "refused"
    return "exact"


def assert_exact_or_refused(programs, least_exact):
    """Assert that each program is exact or refused, and the share `least_exact` is exact.

    `programs` is a strategy for pairs of a program and a tile size.
    """
    outcomes = Counter()

    @given(programs)
    def check(drawn):
        outcomes[outcome(drawn[0], tile=drawn[1])] += 1

    check()
    assert outcomes["exact"] >= least_exact * outcomes.total(), outcomes


def assert_trains_as_plain(function, calls=1, **options):
    assert_as_plain(lambda wrap: trained(net(function), wrap, calls), **options)
