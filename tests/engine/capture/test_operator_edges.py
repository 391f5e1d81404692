"""Operators at their edges: extreme values, ties, noise, far reads, and what they may cost."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import gigatrain
from gigatrain.engine import oracle
from gigatrain.engine.capture.ops import apart, ranking, table
from gigatrain.engine.stream import runner_of
from tests.support.blanks import compare, with_islands
from tests.support.exact import Fn, assert_exact, newest_torch, picture
from tests.support.far_reads import ACROSS, FAR_READS, RESIZES
from tests.support.memory import MiB, measured
from tests.support.real_size import BUDGET, assert_streams


def after_conv(function):
    return Fn(lambda m, x: function(m.conv(x)), conv=nn.Conv2d(2, 3, 3, padding=1)).double()


def assert_same_where_not_finite(function, x, tile=9, rtol=1e-9):
    """Values and the input's gradient, with NaN and infinities in the same places."""
    model = Fn(lambda m, x: function(x))
    net = gigatrain.stream(model, tile=tile)
    steps = [oracle.step(each, model, (x.requires_grad_(),)) for each in (net, model)]
    assert_close(*steps, rtol=rtol, atol=rtol / 100, equal_nan=True)
    assert not runner_of(net).last_plan.gathered


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("fill", [-1e9, "min", -math.inf, 1e9, math.inf])
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_softmax_under_a_mask(name, fill, dtype):
    offset = torch.zeros(1, 3, 21, 23, dtype=dtype)
    # One channel is hidden altogether, and one in whole tiles.
    offset[:, 0] = offset[:, 1, :12] = torch.finfo(dtype).min if fill == "min" else fill
    x = picture(1, 3, 21, 23, grad=False).to(dtype) + offset
    rtol = 1e-9 if dtype == torch.float64 else 1e-3
    assert_same_where_not_finite(lambda x: getattr(x.flatten(2), name)(2), x, rtol=rtol)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("tile", [7, 50])
def test_a_constant_map_has_no_deviation(dtype, tile):
    x = picture(1, 20, 1, 1, grad=False).to(dtype).expand(1, 20, 98, 91).clone().requires_grad_()
    deviation = gigatrain.stream(Fn(lambda m, x: x.std((2, 3))), tile=tile)(x)
    assert not deviation.any() and not torch.autograd.grad(deviation.sum(), x)[0].any()


@pytest.mark.parametrize("name", RESIZES)
def test_what_is_not_finite_goes_only_where_pytorch_takes_it(name, monkeypatch):
    monkeypatch.setattr(ranking, "FEW", 100)
    x = picture(1, 6, 31, 37, grad=False)
    for channel, value in enumerate([math.nan, math.inf, -math.inf]):
        x[0, channel, 1, 1] = x[0, 3 + channel, 16, 36 - 7 * channel] = value
    assert_same_where_not_finite(RESIZES[name], x, tile=14)


@newest_torch
@pytest.mark.parametrize("how", ["linear", "lower", "higher", "nearest", "midpoint"])
def test_quantiles(how):
    def quantiles(x):
        return torch.quantile(x.flatten(2), x.new_tensor([0.3, 1]), 2, interpolation=how)

    assert_same_where_not_finite(quantiles, picture(1, 2, 11, 13, grad=False).float(), 7, 1e-5)


def test_ties_do_not_depend_on_the_tiles(monkeypatch):
    monkeypatch.setattr(ranking, "FEW", 100)
    x = picture(1, 1, 21, 23, grad=False).round().requires_grad_()
    order = x.flatten().sort(descending=True, stable=True)
    model = Fn(lambda m, x: (x.flatten().topk(50), x.flatten().topk(200)[0].sum()))
    for tile in (6, 10):
        top, total = gigatrain.stream(model, tile=tile)(x)
        assert torch.equal(top.indices, order.indices[:50])
        assert total == order.values[:200].sum()
        (gradient,), last = torch.autograd.grad(total, x), order.values[199]
        share = (200 - (x > last).sum()).double() / (x == last).sum()
        assert_close(gradient, (x > last) + (x == last) * share)


def test_the_top_share_after_a_change(monkeypatch):
    def changed(x):
        values = x.flatten().topk(200).values.clone()
        top = x.flatten().topk(200).values.detach()
        top[:5].zero_()
        return values.mean(), top.mean()

    monkeypatch.setattr(ranking, "FEW", 100)
    assert_exact(after_conv(changed), picture(1, 2, 21, 23), tile=9, gathers=True)


@pytest.mark.parametrize(
    "use",
    [
        lambda top: top.values.square(),
        lambda top: top.values.mean() + top.values[-1],
        lambda top: top.values.mean() + top.indices[0],
    ],
)
def test_listing_a_share_of_all_pixels_is_refused(use):
    model = after_conv(lambda x: use(x.flatten().topk(x.numel() // 10)))
    with pytest.raises(gigatrain.UnsupportedModel, match=r"`topk` lists .* `mean` or `sum`"):
        assert_streams(model, 2, 60000, 60000)


@newest_torch
def test_a_map_that_must_be_stored_and_has_no_room_is_named():
    model = after_conv(lambda x: x.flatten(2).quantile(0.9, 2))
    with pytest.raises(gigatrain.UnsupportedModel, match=r"layer inner .* 80.5 GiB .* scratch"):
        assert_streams(model, 2, 60000, 60000, budget=replace(BUDGET, scratch=2**37))


@pytest.mark.parametrize("position", [-1, 21 * 23])
def test_picking_a_pixel_outside_the_image_raises(position):
    model = Fn(lambda m, x: x.flatten(2).index_select(2, torch.tensor([3, position])))
    with pytest.raises(RuntimeError, match="out of bounds"):
        gigatrain.stream(model, tile=9)(picture(1, 2, 21, 23))


def attention_with_dropout(x):
    keys = x.flatten(2).mT
    return F.scaled_dot_product_attention(keys.mean(1, True), keys, keys, dropout_p=0.3)


# Each with its mean and variance.
NOISE = {
    "randn": (lambda x: torch.randn(x.shape, dtype=x.dtype), 0, 1),
    "rand": (lambda x: torch.rand(len(x), 1, *x.shape[2:]), 1 / 2, 1 / 12),
    "tokens": (lambda x: torch.randn(x.flatten(2).mT.shape).mT.reshape(x.shape), 0, 1),
    "normal": (lambda x: torch.normal(1, 2, x.shape), 1, 4),
    "normal round a map": (lambda x: torch.normal(x.detach() * 0 + 1, 0.5), 1, 1 / 4),
    "normal_": (lambda x: torch.empty_like(x).normal_(std=2), 0, 4),
    "uniform_": (lambda x: torch.empty(x.shape).uniform_(-1, 2), 1 / 2, 3 / 4),
    "exponential_": (lambda x: x.new_empty(x.shape).exponential_(2), 1 / 2, 1 / 4),
    "bernoulli_": (lambda x: torch.empty_like(x).bernoulli_(0.2), 0.2, 0.16),
    "bernoulli": (lambda x: torch.bernoulli(x * 0 + 0.2), 0.2, 0.16),
}


@pytest.mark.parametrize("name", [*NOISE, "attention"])
def test_noise(name, monkeypatch):
    model = after_conv(
        (lambda x: x * NOISE[name][0](x)) if name in NOISE else attention_with_dropout
    )
    x = picture(2, 2, 21, 23)
    assert_streams(model, 2, 60000, 60000, work=4 if name in NOISE else 5)  # has three sweeps
    assert_exact(model, x, tile=9, gathers=None)  # a little noise is PyTorch's own
    monkeypatch.setattr(table, "LARGE", 500)
    assert_exact(model, x, tile=9, own_rules=True)
    roomy, tiled = (oracle.step(gigatrain.stream(model, tile=t), model, (x,)) for t in (None, 9))
    assert max(d.error for d in oracle.differences(roomy, tiled)) <= oracle.TOLERANCE


@pytest.mark.parametrize("name", NOISE)
def test_noise_has_pytorchs_distribution(name, monkeypatch):
    monkeypatch.setattr(table, "LARGE", 500)
    draw, mean, variance = NOISE[name]
    noise = gigatrain.stream(Fn(lambda m, x: draw(x)), tile=150)(torch.ones(2, 2, 200, 300))
    assert noise.mean().item() == pytest.approx(mean, abs=0.02 * variance**0.5)
    assert noise.var().item() == pytest.approx(variance, rel=0.03)


def test_a_small_call_does_not_settle_the_noise_of_a_large_one(monkeypatch):
    monkeypatch.setattr(table, "LARGE", 5000)
    model, x = after_conv(lambda x: x * torch.randn(x.shape)), picture(1, 2, 60, 60)
    net = gigatrain.stream(model)
    net(picture(1, 2, 20, 20))
    steps = [oracle.step(n, model, (x,)) for n in (net, gigatrain.stream(model, tile=30))]
    assert max(d.error for d in oracle.differences(*steps)) <= oracle.TOLERANCE


@pytest.mark.parametrize("name", FAR_READS)
def test_no_scratch_is_needed(name):
    assert_streams(after_conv(FAR_READS[name]), 2, 60000, 60000, budget=replace(BUDGET, scratch=0))


def test_many_flips_in_a_row_do_not_multiply_the_work(monkeypatch):
    def run(m, x):
        for conv in m.convs:
            x = conv(x + x.flip(3))
        return x[..., :2, :2].mean() + x.mean()

    model = Fn(run, convs=nn.ModuleList(nn.Conv2d(2, 2, 3, padding=1) for _ in range(8))).double()
    plan = assert_streams(model, 2, 20000, 20000)
    assert plan.flops < 4 * (3 * 8 * 2 * 36 * 20000**2)
    monkeypatch.setattr(apart, "NEAR", {2: 4})
    assert_exact(model, picture(1, 2, 15, 17), tile=8)


@pytest.mark.parametrize("name", ACROSS)
def test_on_a_blank_background(name, monkeypatch):
    monkeypatch.setattr(apart, "NEAR", {2: 6})
    monkeypatch.setattr(ranking, "FEW", 100)
    image, x = with_islands(61, 73, channels=2)
    compare(after_conv(ACROSS[name]), image, x, tile=12)


@pytest.mark.parametrize("name", ACROSS)
def test_the_budget_holds(name):
    model = after_conv(lambda x: ACROSS[name](x).mean()).float()
    net = gigatrain.stream(model, memory=2 * MiB, host_memory=0)
    peak = measured(net, [torch.randn(1, 2, 400, 420)])
    assert peak <= min(2 * MiB, 1.02 * runner_of(net).last_plan.tensor_bytes)
