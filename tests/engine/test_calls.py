"""A streamed module behaves as the module does, however it is called."""

import copy
import dataclasses
import gc
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import gigatrain
from gigatrain.engine import oracle
from gigatrain.engine.execute.stores import Store
from gigatrain.engine.stream import runner_of
from tests.support.calls import EXACT, Array, small_net
from tests.support.exact import Fn, assert_exact, liven, picture
from tests.support.marks import slow


def twins(model, **options):
    return model, gigatrain.stream(copy.deepcopy(model), **{"tile": 12} | options)


def assert_same_state(plain, net):
    assert_close(plain.state_dict(), net.module.state_dict(), **EXACT)
    grads = [[p.grad for p in module.parameters()] for module in (plain, net)]
    assert any(grad is not None for grad in grads[0])
    assert_close(*grads, **EXACT)


@pytest.mark.parametrize("shape", [(1, 3, 40, 33), slow((2, 3, 101, 77))])
@pytest.mark.parametrize("tile", [64, 4096, None])
def test_small_images_and_batches(shape, tile):
    x = picture(*shape)
    model = liven(torchvision.models.resnet18().eval(), x.detach())
    assert oracle.compare(model, (x,), tile=tile).error <= oracle.TOLERANCE


def test_what_fits_is_the_plain_call():
    plain, net = twins(small_net(), tile=None)
    x = picture(1, 3, 30, 30)
    assert torch.equal(plain(x), net(x))
    assert runner_of(net).last_plan is None


def test_several_calls_before_one_backward():
    plain, net = twins(small_net())
    for module in (plain, net):
        sum(module(picture(2, 3, 25 + i, 31, seed=i)).square().sum() for i in range(3)).backward()
    assert_same_state(plain, net)


def test_retained_graph_and_partial_gradients():
    plain, net = twins(small_net())
    for module in (plain, net):
        out = module(picture(2, 3, 25, 31))
        torch.autograd.grad(out.sum(), list(module.parameters())[-3], retain_graph=True)
        out[:, 0].sum().backward(retain_graph=True)
        out.square().sum().backward()
        with pytest.raises(RuntimeError, match="second time"):
            out.sum().backward()
    assert_same_state(plain, net)


def test_second_derivatives_are_refused():
    x = picture(1, 3, 25, 31)
    with pytest.raises(gigatrain.Error, match="create_graph"):
        torch.autograd.grad(gigatrain.stream(small_net(), tile=12)(x).sum(), x, create_graph=True)


def test_an_image_of_one_broadcast_value():
    model, x = small_net(nn.Identity), torch.tensor(0.5).double().expand(1, 3, 25, 31)
    found = [
        torch.autograd.grad(net(x).sum(), model[0].weight)
        for net in (gigatrain.stream(model, tile=12), model)
    ]
    assert_close(*found, **EXACT)


def test_a_weight_changed_before_backward_is_an_error():
    net = gigatrain.stream(small_net(), tile=12)
    out = net(picture(1, 3, 25, 31))
    with torch.no_grad():
        net.module[3].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    plain, net = twins(small_net())
    with mode():
        x = picture(2, 3, 25, 31, grad=False)
        assert_close(net(x), plain(x), **EXACT)
    assert_close(plain.state_dict(), net.module.state_dict(), **EXACT)


def test_a_frozen_prefix_gets_no_gradient_and_no_backward():
    model = small_net().eval()
    model[:5].requires_grad_(False)
    plan = assert_exact(model, picture(1, 3, 25, 31, grad=False), tile=12)
    assert not any(sweep.backward for sweep in plan.sweeps)


def test_unused_parts_keep_a_gradient_of_none():
    plain, net = twins(Fn(lambda m, x: (m.a(x), m.b(x)), a=small_net(), b=small_net()))
    for module in (plain, net):
        module(picture(1, 3, 25, 31))[0].sum().backward()
    assert net.module.b[0].weight.grad is None
    assert_same_state(plain, net)


def test_no_grad_inside_the_module():
    def run(m, x):
        with torch.no_grad():
            teacher = m.conv(x).tanh()
        return F.mse_loss(m.conv(x), teacher)

    assert_exact(Fn(run, conv=nn.Conv2d(3, 2, 3)).double(), picture(1, 3, 25, 31), tile=9)


def test_labels_small_arguments_and_keywords():
    def run(m, x, labels, *, gain, power):
        return F.cross_entropy(m.conv(x) * gain[:, :, None, None], labels) ** power

    plain, net = twins(Fn(run, conv=nn.Conv2d(3, 2, 3, padding=1)).double())
    labels, gain = torch.randint(2, (2, 25, 31)), picture(2, 2)
    grads = [
        torch.autograd.grad(module(picture(2, 3, 25, 31), labels, gain=gain, power=2), gain)
        for module in (plain, net)
    ]
    assert_close(*grads, **EXACT)


def test_one_streamed_network_on_the_output_of_another():
    first, second = nn.Conv2d(3, 3, 3).double(), small_net()
    plain = nn.Sequential(first, second)
    chained = nn.Sequential(*(gigatrain.stream(copy.deepcopy(m), tile=9) for m in plain))
    for net in (chained, gigatrain.stream(chained, tile=12)):
        x = picture(2, 3, 25, 31)
        assert_close(*(torch.autograd.grad(m(x).square().sum(), x) for m in (plain, net)), **EXACT)


def test_an_image_is_read_by_region():
    plain, net = twins(small_net().eval())
    x = picture(1, 3, 50, 62, grad=False).float()
    image = Array(x[0].numpy())
    plain(x.double()).sum().backward()
    net(image).sum().backward()
    assert_same_state(plain, net)
    assert max(image.reads) < x.numel() / 8


def test_an_integer_image_is_refused():
    with pytest.raises(gigatrain.Error, match="normalized"):
        gigatrain.stream(small_net())(Array(np.zeros((3, 20, 20), np.uint8)))


def test_a_failed_read_leaves_the_buffers_alone():
    class Failing(Array):
        def __getitem__(self, index):
            raise OSError("bad tile")

    net = gigatrain.stream(small_net(), tile=12)
    before = copy.deepcopy(net.state_dict())
    with pytest.raises(OSError, match="bad tile"):
        net(Failing(np.zeros((3, 40, 40))))
    assert_close(net.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("tile", [12, None])
def test_python_state_advances_once_per_call(tile):
    @dataclasses.dataclass
    class Result:
        score: torch.Tensor

    def run(m, x):
        m.calls += 1
        score = m.net(x * random.uniform(1, 2)) * m.calls
        m.average = 0.9 * m.average + 0.1 * score.detach().mean()
        m.penalty = score.square().sum()
        return Result(score)

    model = Fn(run, net=small_net(), calls=0)
    model.register_buffer("average", torch.zeros((), dtype=torch.float64))
    plain, net = twins(model, tile=tile)
    for call, module in ((plain, plain), (net, net.module)):
        random.seed(0)
        for _ in range(2):
            (call(picture(2, 3, 25, 31)).score.sum() + module.penalty).backward()
    assert net.module.calls == 2
    assert_same_state(plain, net)


def test_a_custom_function_on_small_values():
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.view_as(x))
        backward = staticmethod(lambda ctx, gradient: -3 * gradient)

    model = Fn(lambda m, x: Reverse.apply(m.net(x)), net=small_net())
    assert_exact(model, picture(2, 3, 25, 31), tile=12)


def test_stores_are_freed_without_the_garbage_collector():
    circular = nn.Conv2d(4, 4, 3, padding=1, padding_mode="circular").double()  # needs a store
    net = gigatrain.stream(small_net().insert(3, circular), tile=12)

    def stores():
        return sum(type(thing) is Store for thing in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = stores()
        out = net(picture(2, 3, 50, 62))
        assert stores() > before and runner_of(net).ledger.leases
        out.sum().backward()
        assert stores() == before and not runner_of(net).ledger.leases
        net(picture(2, 3, 50, 62))
        assert stores() == before and not runner_of(net).ledger.leases
    finally:
        gc.enable()


def test_counters_see_the_planned_work_and_no_rehearsal():
    net = gigatrain.stream(small_net().float().eval(), tile=100)
    with FlopCounterMode(display=False) as counter:
        net(torch.randn(1, 3, 300, 300)).sum().backward()
    planned = runner_of(net).last_plan.flops
    assert counter.get_total_flops() == pytest.approx(planned, rel=0.03)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 0.02), (torch.float16, 0.004)])
def test_low_precision_sums_across_tiles_in_float32(dtype, limit):
    model = Fn(lambda m, x: m.conv(x).sigmoid().mean(), conv=nn.Conv2d(3, 2, 1))
    plain, net = twins(model, tile=24)
    x = torch.rand(1, 3, 768, 768)
    plain(x).mul(2**-4).backward()
    with torch.autocast("cpu", dtype):
        out = net(x)
    out.float().mul(2**-4).backward()
    expected, actual = plain.conv.weight.grad, net.module.conv.weight.grad
    assert out.dtype == dtype and runner_of(net).last_plan.sweeps[0].tiles == 1024
    assert (actual - expected).norm() < limit * expected.norm()


def test_the_wrapper_can_be_copied_after_use():
    net = gigatrain.stream(small_net().eval(), tile=12)
    x = picture(1, 3, 25, 31)
    assert_close(net(x), copy.deepcopy(net)(x), **EXACT)
