"""Measurements cached from other image sizes save work, and lead to the same decisions."""

import os
import signal
import threading
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.testing import assert_close

import gigatrain
from gigatrain.engine.backend.devices import Budget
from gigatrain.engine.backend.ranks import Ranks
from gigatrain.engine.capture import fake_results, untiled
from gigatrain.engine.execute import call
from gigatrain.engine.forecast import plain_need
from gigatrain.engine.ir.inputs import find_arguments
from gigatrain.engine.plan import planner
from gigatrain.engine.plan.planner import Tiled
from gigatrain.engine.plan.whole import Whole
from gigatrain.engine.stream import runner_of
from gigatrain.images.storage.arrays import InMemory
from tests.support.calls import small_net
from tests.support.exact import Fn, normalised_chain, picture
from tests.support.gpu_plans import planned_for_a_gpu
from tests.support.slides import noise
from tests.support.zoo import generator, resnet

MiB = 2**20


def lazy(*extent, channels=3):
    return torch.zeros(()).expand(1, channels, *extent)


@pytest.fixture
def spent(monkeypatch):
    counts = Counter()
    for owner, name in ((planner, "capture"), (planner, "make_plan"), (untiled, "measure")):

        def counted(*args, name=name, function=getattr(owner, name)):  # noqa: B008
            counts[name] += 1
            return function(*args)

        monkeypatch.setattr(owner, name, counted)
    return counts


def small_resnet():
    return resnet(torchvision.models.resnet.BasicBlock).eval()


def test_new_sizes_that_fit_cost_no_trial(spent):
    net = gigatrain.stream(small_resnet(), memory="1GiB")
    runner_of(net).decide(lazy(200, 230))
    spent.clear()
    sizes = np.random.default_rng(0).integers(140, 900, (20, 2)).tolist()
    verdicts = [runner_of(net).decide(lazy(*size)) for size in sizes]
    assert not spent
    for size, verdict in list(zip(sizes, verdicts, strict=True))[:5]:
        assert verdict.need.peak >= plain_need(net.module, [lazy(*size)], "cpu").peak


def test_new_volumes_that_fit_cost_no_trial(spent):
    """Thin ones too, which a CPU unfolds where it would not a thicker one."""
    net = gigatrain.stream(nn.Sequential(nn.Conv3d(3, 8, 3), nn.Conv3d(8, 8, 3)), memory="1GiB")
    runner_of(net).decide(lazy(47, 48, 41))
    spent.clear()
    sizes = np.random.default_rng(0).integers(30, 70, (8, 3)).tolist()
    verdicts = [runner_of(net).decide(lazy(*size)) for size in sizes]
    assert not spent
    for size, verdict in zip(sizes, verdicts, strict=True):
        assert verdict.need.peak >= plain_need(net.module, [lazy(*size)], "cpu").peak


def attention(m, x):
    tokens = m.conv(x).flatten(2)
    return (tokens.mT @ tokens).softmax(-1).sum()


def dearer_when_small(m, x):
    return m.conv(F.interpolate(x, scale_factor=4) if x.shape[-1] < 500 else x).sum()


@pytest.mark.parametrize("run", [lambda m, x: m.conv(x).relu().sum(), attention, dearer_when_small])
def test_no_earlier_size_changes_the_verdict(run):
    model = Fn(run, conv=nn.Conv2d(3, 8, 4, 4))
    net, sides = gigatrain.stream(model, memory="40MiB"), (64, 400, 90, 1900, 700, 150, 1200, 260)

    def verdict(net, side):
        try:
            return type(runner_of(net).decide(lazy(side, side)))
        except gigatrain.UnsupportedModel:
            return None

    found = [verdict(net, side) for side in sides]
    assert found == [verdict(gigatrain.stream(model, memory="40MiB"), side) for side in sides]
    assert Whole in found and len(set(found)) > 1


def test_a_smaller_image_on_another_branch_is_measured():
    net = gigatrain.stream(Fn(dearer_when_small, conv=nn.Conv2d(3, 8, 4, 4)), memory="40MiB")
    assert isinstance(runner_of(net).decide(lazy(700, 700)), Whole)
    assert isinstance(runner_of(net).decide(lazy(490, 490)), Tiled)


def padded_to_a_square(m, x):
    side = max(x.shape[2:])
    return m.conv(F.pad(x, (0, side - x.shape[3], 0, side - x.shape[2]))).relu().sum()


def resized_by_its_short_side(m, x):
    size = [256 * n // min(x.shape[2:]) for n in x.shape[2:]]
    return m.conv(F.interpolate(x, size, mode="bilinear")).relu().sum()


@pytest.mark.parametrize("run", [padded_to_a_square, resized_by_its_short_side])
def test_a_need_that_depends_on_the_shape_is_not_judged_by_pixels(run):
    net = gigatrain.stream(Fn(run, conv=nn.Conv2d(3, 8, 3)), memory="60MiB")
    assert isinstance(runner_of(net).decide(lazy(300, 300)), Whole)
    assert isinstance(runner_of(net).decide(lazy(60, 1500)), Tiled)


def test_calls_at_new_sizes_leave_room_for_each_other():
    net = gigatrain.stream(small_net().float(), memory="100MiB")
    net(lazy(200, 200)).sum().backward()
    outputs = [(net(lazy(side, side)), runner_of(net).last_plan) for side in (210, 220, 230, 240)]
    assert [plan for _, plan in outputs] == [None] * 4


def test_a_module_put_in_the_place_of_another_is_the_one_that_runs():
    net, x = gigatrain.stream(small_net().eval(), tile=12), picture(1, 3, 30, 30)
    net(x)
    net.module = small_net().eval()
    assert_close(net(x), net.module(x))


def test_another_padding_mode_gets_the_stores_that_it_needs():
    model = nn.Sequential(nn.Conv2d(3, 2, 3), nn.Conv2d(2, 2, 3, padding=1)).double()
    net, x = gigatrain.stream(model, tile=12), picture(1, 3, 30, 30)
    for model[1].padding_mode in ("reflect", "circular"):
        assert_close(net(x), model(x))


def test_results_are_not_recalled_across_ranks_of_image():
    model = Fn(lambda m, x: x * m.w, w=torch.rand(1, 3, 1, 1, 1))
    for shape in ((1, 3, 9, 9, 9), (1, 3, 9, 9)):
        x = torch.rand(shape)
        assert_close(gigatrain.stream(model, tile=4)(x), model(x))


def test_a_rule_of_our_own_is_found_at_a_later_size():
    net = gigatrain.stream(Fn(lambda m, x: F.interpolate(x, scale_factor=1.04, mode="bilinear")))
    assert isinstance(runner_of(net).decide(lazy(100, 100)), Whole)
    assert runner_of(net).decide(lazy(20, 20)).plan.own_rules


def test_similar_sizes_share_their_stores_without_a_search(spent):
    options = {"memory": "24MiB", "host_memory": "200MiB", "scratch": False}
    net = gigatrain.stream(torchvision.models.DenseNet(8, (6, 6), 8).eval(), **options)
    runner_of(net).decide(lazy(1000, 1100))
    spent.clear()
    plan = runner_of(net).decide(lazy(1130, 1020)).plan
    assert spent == {"capture": 1}
    searched = runner_of(gigatrain.stream(net.module, **options)).decide(lazy(1130, 1020)).plan
    assert len(plan.sweeps) > 1 and plan.seconds < 1.02 * searched.seconds
    assert plan.device_bytes <= 24 * MiB
    spent.clear()
    runner_of(net).decide(lazy(5000, 5000))
    assert spent["make_plan"] == 1


def test_once_learning_has_ended_plans_do_not_depend_on_the_order(spent):
    net = gigatrain.stream(normalised_chain(2).float(), memory="2MiB")
    runner_of(net).planner.learning = False
    for side in (300, 310):
        runner_of(net).decide(lazy(side, side))
    assert spent["make_plan"] == 2


@pytest.mark.parametrize("shape", [(2, 3, 70, 90), (1, 3, 33, 64), (1, 3, 32, 32)])
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_recalled_results_are_those_of_pytorch(shape, order, monkeypatch):
    model = torchvision.models.DenseNet(4, (2, 2), 4)

    def graph(shape):
        x = torch.zeros(shape).contiguous(memory_format=order)
        found = runner_of(gigatrain.stream(model, tile=16)).decide(x).captured.graph
        return found.structure(), found.sizes()

    graph((*shape[:2], 50, 41))
    recalled = graph(shape)
    monkeypatch.setattr(fake_results, "_is_common", lambda _: False)
    assert recalled == graph(shape)


def test_a_mismatch_is_still_noticed_at_a_later_size():
    net = gigatrain.stream(Fn(lambda m, x: x * m.w, w=torch.ones(1, 1, 1, 20)), tile=8)
    net(torch.zeros(1, 1, 20, 20))
    with pytest.raises(RuntimeError):
        runner_of(net).decide(torch.zeros(1, 1, 20, 21))


def test_a_whole_call_on_a_gpu_can_be_indexed_with_32_bits():
    net = planned_for_a_gpu(Fn(lambda m, x: m.net(x).mean(), net=generator(64, 1)), 2**40)
    with torch.no_grad():
        assert isinstance(runner_of(net).decide(lazy(2000, 2000)), Whole)
        assert plain_need(net.module, [lazy(7000, 7000)], "cuda").largest > 2**31
        assert isinstance(runner_of(net).decide(lazy(7000, 7000)), Tiled)


LAYOUTS = {
    "a plain network": (lambda m, x: m.conv(x), True),
    "a view": (lambda m, x: m.conv(x).view(1, -1).mean(), False),
    "padded average pooling": (lambda m, x: F.avg_pool2d(m.conv(x), 3, 1, 1), False),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_whole_calls_get_channels_last_in_half_precision(name):
    run, wanted = LAYOUTS[name]
    model, seen = Fn(run, conv=nn.Conv2d(3, 4, 3)), []
    net, image = planned_for_a_gpu(model), InMemory(noise(3, 40, 50)).normalized(0.5, 0.25)
    x = torch.from_numpy(image[:])[None]
    model.conv.register_forward_pre_hook(lambda _, given: seen.append(given[0].stride(1) == 1))
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = net(image), model(x)
        net(x)
    net(image)
    assert seen == [wanted, False, False, False]
    assert found.is_contiguous()
    assert_close(found, expected, rtol=0.02, atol=0.02)


def test_a_returned_feature_map_has_the_gradient_of_what_follows_it():
    model = Fn(lambda m, x: (y := m.conv(x), y.sum()), conv=nn.Conv2d(3, 4, 3))
    with torch.autocast("cpu", torch.bfloat16):
        features, score = planned_for_a_gpu(model)(InMemory(noise(3, 40, 50)).normalized(0, 1))
    assert (torch.autograd.grad(score, features)[0] == 1).all()


def test_backward_stays_on_the_thread_that_signals_reach():
    """Autograd hands a node to a device's thread if one of its results is on that device."""
    net, threads = gigatrain.stream(small_net().to("meta"), tile=12), set()
    out = net(picture(1, 3, 30, 30, grad=False).to("meta"))
    node = out.grad_fn.next_functions[0][0]
    assert node._forward_cls is call._CallNode
    assert [given.device.type for given in node._input_metadata] == ["cpu"]

    def interrupt(done, tiles, share):
        threads.add((threading.current_thread(), torch.autograd.is_multithreading_enabled()))
        if share > 0.5:
            os.kill(os.getpid(), signal.SIGINT)

    out = runner_of(net).run([picture(1, 3, 30, 30, grad=False).to("meta")], on_tile=interrupt)
    threads.clear()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with pytest.raises(KeyboardInterrupt):
        out.sum().backward()
    signal.signal(signal.SIGINT, before)
    assert threads == {(threading.current_thread(), False)}


def test_what_is_decoded_is_not_charged_to_the_card():
    def plan(host):
        image = InMemory(np.broadcast_to(np.uint8(0), (3, 9000, 9000))).normalized(0.5, 0.25)
        return runner_of(planned_for_a_gpu(small_resnet(), 2**30, host)).decide(image).plan

    roomy, tight = plan(2**33), plan(0)
    assert roomy.decoded_bytes >= 3 * 9000**2 and tight.decoded_bytes == 0
    assert max(roomy.device_bytes, tight.device_bytes) <= 2**30


def decider(ranks):
    """Decides calls of a small network for one of so many CPU ranks, with ample memory."""
    model = normalised_chain(3).float()
    budget, own = Budget(2**36, 2**36, 0, ranks=ranks), planner.Planner(model)
    return lambda side: own.decide(find_arguments(model, [lazy(side, side)], {}), budget, Ranks())


def test_ranks_share_a_call_that_fits_whole_only_if_that_is_faster(spent):
    decide = decider(ranks=64)
    assert isinstance(decide(100), Whole) and not spent["make_plan"]
    shared, whole = decide(3000), decider(ranks=1)(3000)
    assert isinstance(shared, Tiled) and shared.plan.seconds < whole.seconds("cpu") / 2


def test_ranks_do_not_plan_again_where_sharing_was_slower(spent, monkeypatch):
    monkeypatch.setattr(planner, "PLANNING_SECONDS", 1e6)
    decide = decider(ranks=2)
    assert isinstance(decide(3000), Whole) and spent["make_plan"] == 1
    spent.clear()
    assert all(isinstance(decide(side), Whole) for side in (3000, 2500)) and not spent
