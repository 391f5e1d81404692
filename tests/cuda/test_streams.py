"""Tiles travel between the host and the GPU without a race, and a missing wait would be seen."""

import traceback

import numpy as np
import pytest
import torch
from torch import nn

import gigatrain
from gigatrain.engine import oracle
from gigatrain.engine.backend import transfer
from gigatrain.engine.stream import runner_of
from gigatrain.images.storage.arrays import InMemory, OnDisk
from gigatrain.images.views.masked import Masked
from gigatrain.images.views.spatial import Resampled
from tests.support.exact import Fn
from tests.support.stores import keep_stores_in_ram


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(transfer, "_PIECE", 2**13)


def slide():
    pixels = np.random.default_rng(0).integers(256, size=(3, 55, 55), dtype=np.uint8)
    resampled = Resampled(InMemory(pixels), (48, 48), (1.1, 1.1))
    return Masked(resampled, np.tri(8, dtype=bool), 1).normalized(0.5, 0.25)


def normalised_network():
    layers = nn.Conv2d(3, 8, 5, padding=2), nn.InstanceNorm2d(8), nn.Tanh(), nn.Conv2d(8, 8, 5)
    return nn.Sequential(*layers, nn.InstanceNorm2d(8)).to("cuda", torch.float64)


def step_with_stores_in_ram(monkeypatch, stream=None):
    """Returns the gradients' largest error. Forward runs on `stream`, and backward does not."""
    keep_stores_in_ram(monkeypatch)
    model, image = Fn(lambda m, x: m.net(x).pow(3).mean(), net=normalised_network()), slide()
    net = gigatrain.stream(model, memory="1GB", host_memory="1GB", tile=24)
    # While these live, autograd takes the weights' gradients to belong to the default stream.
    _views = [weight.view_as(weight) for weight in model.parameters()]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        loss = net(image)
    torch.cuda.synchronize()
    assert any(sweep.subgraph.store for sweep in runner_of(net).last_plan.sweeps)
    found = torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))])
    x = gigatrain.stream(nn.PReLU(init=1).to(found))(image).detach()  # the image in float64
    expected = torch.autograd.grad(model(x), list(model.parameters()))
    return float((found - torch.cat([g.flatten() for g in expected])).norm() / found.norm())


@pytest.mark.parametrize("own_stream", [False, True])
def test_a_step_with_stores_in_ram(own_stream, without_races, monkeypatch):
    stream = torch.cuda.Stream() if own_stream else None
    assert step_with_stores_in_ram(monkeypatch, stream) < oracle.TOLERANCE
    assert len(without_races.streams) == 3 + own_stream  # the host, the copies and the kernels


@torch.no_grad()
def test_a_result_that_goes_to_disk(monkeypatch):
    keep_stores_in_ram(monkeypatch)
    model, x = normalised_network(), torch.randn(1, 3, 48, 50, dtype=torch.float64)
    found = runner_of(gigatrain.stream(model, memory="1GB", tile=24)).run([x], sink=OnDisk)
    torch.testing.assert_close(torch.from_numpy(found[:]), model(x.cuda())[0].cpu())


# Each wait in transfer.py: the method that it calls, and the text of its line.
WAITS = [
    (torch.cuda.Stream, "wait_stream", "compute.wait_stream(lane)"),
    (torch.cuda.Stream, "wait_stream", "outer.wait_stream(stream)"),
    (torch.cuda.Event, "synchronize", "end.synchronize()"),
    (torch.cuda.Event, "synchronize", "arrival.synchronize()"),
    (torch.Tensor, "record_stream", "arrived.record_stream(compute)"),
]


@pytest.mark.parametrize(("owner", "method", "line"), WAITS, ids=[line for *_, line in WAITS])
def test_a_missing_wait_is_seen(owner, method, line, without_races, monkeypatch):
    wait = getattr(owner, method)

    def unless_planted(*args):
        if traceback.extract_stack(limit=2)[0].line != line:
            wait(*args)

    monkeypatch.setattr(owner, method, unless_planted)
    step_with_stores_in_ram(monkeypatch, torch.cuda.Stream())
    assert without_races.races
    without_races.races.clear()


def test_a_tensor_on_the_wrong_device_is_seen():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)
