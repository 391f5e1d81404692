"""A sampled backward pass is unbiased, and the same for any tiles, budgets and ranks."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import gigatrain
from gigatrain.engine import oracle
from gigatrain.engine.execute import sampled as sampled_pass
from gigatrain.engine.plan import sampling
from gigatrain.engine.stream import runner_of
from tests.support.exact import Fn, picture
from tests.support.memory import Failing, measured
from tests.support.sampling import NETWORKS, gap, problem, sampled


@pytest.fixture(autouse=True)
def small_cells(monkeypatch):
    """So that small images have many."""
    monkeypatch.setattr(sampling, "_CELL", {2: 16, 3: 8})


def small(name, pooling, blank=False):
    return problem(name, pooling, blank, shrink=4 if blank or name == "3d" else 12)


def exact(model, x):
    x = x if isinstance(x, torch.Tensor) else torch.from_numpy(x[:]).double()[None]
    return oracle.step(model, model, (x,))


def draws(model, x, count, times):
    """The backbone's gradients of many draws from one forward pass, and the exact ones."""
    net, weights = gigatrain.stream(model, backward_samples=count), [*model.backbone.parameters()]
    loss, found = net(x).square().sum(), []
    call = loss.grad_fn
    while not hasattr(call, "inner"):
        call = call.next_functions[0][0]
    for seed in range(times):
        call.inner[0].seed = seed
        parts = torch.autograd.grad(loss, weights, retain_graph=True)
        found.append(torch.cat([part.flatten() for part in parts]))
    parts = torch.autograd.grad(gigatrain.stream(model)(x).square().sum(), weights)
    return torch.stack(found), torch.cat([part.flatten() for part in parts]), runner_of(net)


def bias(found, truth):
    """The error of the mean over what the spread of n draws leads one to expect, which is 1/√n."""
    return (found.mean(0) - truth).norm() / (found.var(0).sum() / len(found)).sqrt()


@pytest.mark.parametrize("pooling", ["attention", "mean", "max"])
@pytest.mark.parametrize("name", NETWORKS)
def test_the_mean_gradient_approaches_the_exact_one(name, pooling):
    found, truth, _ = draws(*small(name, pooling), count=2, times=100)
    assert (found[0] - truth).norm() > 0.05 * truth.norm()
    assert bias(found[:25], truth) < 3 and bias(found, truth) < 3


def test_leaving_out_the_weights_is_seen(monkeypatch):
    start = sampled_pass._Batches.__init__

    def unweighted(self, *given):
        start(self, *given[:-1], np.ceil(given[-1]))

    monkeypatch.setattr(sampled_pass._Batches, "__init__", unweighted)
    assert bias(*draws(*small("cnn", "attention"), count=2, times=100)[:2]) > 10


@pytest.mark.parametrize("name", ["cnn", "patches"])
def test_blank_cells_are_unbiased_too(name):
    assert bias(*draws(*small(name, "attention", blank=True), count=4, times=100)[:2]) < 3


def test_the_estimated_error_is_near_the_real_one():
    found, truth, runner = draws(*small("cnn", "attention"), count=6, times=150)
    variance, squared_norm = runner.take_sampling_error()
    assert variance == pytest.approx((found - truth).square().sum().item(), rel=0.35)
    assert squared_norm == pytest.approx(found.square().sum().item())
    assert runner.take_sampling_error() == (0, 0)


@pytest.mark.parametrize(
    ("name", "blank"), [(name, False) for name in NETWORKS] + [("cnn", True), ("patches", True)]
)
def test_one_draw_for_any_tiles_and_an_exact_head(name, blank):
    model, x = small(name, "attention", blank)
    first, truth = sampled(model, x, 5), exact(model, x)
    for options in ({"tile": 9}, {"tile": 40}, {"memory": "3MiB"}):
        assert gap(sampled(model, x, 5, **options), first) <= oracle.TOLERANCE
    assert max(gap(first, truth, part) for part in ("output", "attention", "head")) < 1e-6
    assert min(gap(first, truth), gap(first, sampled(model, x, 5, seed=1))) > 0.01


@pytest.mark.parametrize("name", NETWORKS)
def test_with_enough_cells_it_is_exact(name):
    model, x = small(name, "attention")
    x.requires_grad_()
    net = gigatrain.stream(model, backward_samples=1, tile=24)
    cells = next(iter(runner_of(net).decide(x).plan.samples.values())).cells.tiles
    comparison = oracle.compare(model, (x,), backward_samples=cells + 1, tile=12)
    assert comparison.error <= oracle.TOLERANCE and not comparison.plan.samples
    comparison = oracle.compare(model, (x,), backward_samples=cells, tile=1000)
    assert comparison.error <= oracle.TOLERANCE
    # In this small volume, a cell with its overlap is over half of all.
    assert next(iter(comparison.plan.samples.values())).batch > (name != "3d")


def test_batches_of_cells_through_many_operators(monkeypatch):
    def run(m, x):
        y = F.dropout(F.max_pool2d(m.norm(m.a(F.pad(x, (1, 1, 1, 1), "reflect"))), 2), 0.2)
        y = y.unflatten(1, (2, 2)).transpose(1, 2).flatten(1, 2)
        y = m.linear(y.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        y = torch.cat([y, F.avg_pool2d(y, 3, 1, 1)], 1)
        return m.b(F.interpolate(y, scale_factor=2, mode="bilinear")).square().mean((2, 3))

    parts = {"norm": nn.BatchNorm2d(4).eval(), "linear": nn.Linear(4, 2)}
    model = Fn(run, a=nn.Conv2d(3, 4, 3), b=nn.Conv2d(4, 2, 3, 2), **parts).double()
    monkeypatch.setattr(sampled_pass, "probabilities", lambda norms, _: np.ones(len(norms)))
    comparison = oracle.compare(model, (picture(2, 3, 90, 100),), backward_samples=1)
    assert comparison.error <= oracle.TOLERANCE and comparison.plan.samples


def test_probabilities():
    chances = sampled_pass.probabilities(np.array([100.0, 1, 1, 2, 0]), 2)
    assert chances.sum() == pytest.approx(2) and chances[[0, 4]].tolist() == [1, 0]
    assert chances[1] == chances[2] < chances[3] < 2 * chances[2]
    assert sampled_pass.probabilities(np.array([3.0, 0, 1]), 2).tolist() == [1, 0, 1]
    assert sampled_pass.probabilities(np.array([3.0, np.inf, 1]), 1).tolist() == [0, 1, 0]


def test_work_and_memory_are_as_planned(monkeypatch):
    monkeypatch.undo()
    model = torchvision.models.resnet18().eval()
    with FlopCounterMode(display=False) as counter:
        net = gigatrain.stream(model.to("meta"), memory="2GiB", scratch=False, backward_samples=32)
        net(torch.empty(1, 3, 16384, 16384, device="meta")).sum().backward()
    plan = runner_of(net).last_plan
    assert plan.work_ratio < 0.45
    assert plan.flops == pytest.approx(counter.get_total_flops(), rel=0.03)
    assert not any(s.backward for s in plan.sweeps if s.subgraph.store is not None)
    model, x = problem("cnn", "attention")
    net = gigatrain.stream(model, memory="12MiB", host_memory=0, backward_samples=4)
    assert measured(net, [x]) <= 12 * 2**20


def test_running_out_of_memory_changes_nothing():
    model, x = small("cnn", "mean")
    torch.manual_seed(0)
    output = gigatrain.stream(model, backward_samples=12)(x)
    failing = Failing()
    work = sampled_pass._Batches._work

    def fails_in_batches(self, cells):
        failing.failures += len(cells) > 1
        if len(cells) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return work(self, cells)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampled_pass._Batches, "_work", fails_in_batches)
        shaken = oracle.step(lambda _: output, model, (x,))
    assert failing.failures and gap(shaken, sampled(model, x, 12)) <= oracle.TOLERANCE


def test_two_images_in_one_call():
    model, x = small("cnn", "mean")
    both = Fn(lambda m, x, y: m.net(x) * m.net(y), net=model)
    net = gigatrain.stream(both, backward_samples=6)
    net(x, x[..., :30, :].flip(-1)).sum().backward()
    assert sum(sample.count for sample in runner_of(net).last_plan.samples.values()) == 6


REFUSED = {
    "statistic": lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3)),
    "no single feature map": lambda: Fn(
        lambda m, x: m.b(y := m.a(x)).mean() + y.mean(), a=nn.Conv2d(3, 4, 3), b=nn.Conv2d(4, 4, 3)
    ),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_refused_at_any_size(reason):
    net = gigatrain.stream(REFUSED[reason](), backward_samples=2)
    with pytest.raises(gigatrain.UnsupportedModel, match=f"Cannot sample.*layer.*{reason}"):
        net(torch.randn(1, 3, 60, 60))
    with torch.no_grad():
        assert net(torch.randn(1, 3, 60, 60)).isfinite().all()


def test_a_frozen_backbone_has_nothing_to_sample():
    model, x = small("cnn", "attention")
    model.backbone.requires_grad_(False)
    assert oracle.compare(model, (x,), backward_samples=1, tile=24).error <= oracle.TOLERANCE


@pytest.mark.parametrize("count", [0, 2.5, True, "all"])
def test_bad_counts(count):
    with pytest.raises(gigatrain.Error, match="number of cells"):
        gigatrain.stream(nn.ReLU(), backward_samples=count)
