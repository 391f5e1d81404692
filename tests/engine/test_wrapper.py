"""What `stream` returns can be used as the module was, and the budget holds for odd models."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

import gigatrain
from gigatrain.engine.stream import runner_of
from tests.support.calls import Array, small_net
from tests.support.exact import Fn
from tests.support.programs import assert_as_plain, image, net, trained


def test_attributes_are_those_of_the_module():
    model = net(lambda m, x: m.a(x).mean() * m.gain, gain=1)
    wrapped = gigatrain.stream(model, tile=12)
    wrapped.gain, wrapped.a = 2, nn.Conv2d(3, 1, 1).double()
    assert wrapped.b is model.b and wrapped.a is model.a and model.gain == 2
    assert_close(wrapped(image()), model(image()))
    assert list(wrapped.state_dict()) == [f"module.{key}" for key in model.state_dict()]
    assert not hasattr(wrapped, "absent")


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("plain", [False, True])
def test_it_loads_its_own_weights_and_the_plain_ones(plain, nested):
    outer = nn.Sequential if nested else lambda module: module
    source, target = small_net(), small_net()
    state = outer(source if plain else gigatrain.stream(source)).state_dict()
    outer(gigatrain.stream(target)).load_state_dict(state)
    assert_close(target.state_dict(), source.state_dict())
    state.popitem()
    with pytest.raises(RuntimeError, match=r"Missing key.*7\.bias"):
        outer(gigatrain.stream(target)).load_state_dict(state)


def test_copies_and_pickles():
    wrapped, file = gigatrain.stream(small_net().eval(), tile=12), io.BytesIO()
    expected = wrapped(image())
    torch.save(wrapped, file), file.seek(0)
    for other in (copy.deepcopy(wrapped), torch.load(file, weights_only=False)):
        assert other.module is not wrapped.module is runner_of(wrapped).module
        assert torch.equal(other(image()), expected) and runner_of(other).last_plan


def test_compiling_leaves_the_engine_untraced():
    graphs = []

    def backend(graph, inputs):
        graphs.append([node.target for node in graph.graph.nodes if node.op.startswith("call")])
        return graph

    def program(wrap):
        model = small_net()
        if (wrapped := wrap(model)) is not model:
            wrapped = torch.compile(wrapped, backend=backend)
            wrapped(Array(np.zeros((3, 20, 20))))
        else:
            wrapped(torch.zeros(1, 3, 20, 20).double())
        return trained(model, lambda _: wrapped)

    assert_as_plain(program)
    assert not graphs


def test_a_compiled_module_is_streamed_as_it_was():
    def program(wrap):
        return trained(small_net(), lambda m: wrap(torch.compile(m, backend="eager")))

    assert_as_plain(program)


def test_a_list_of_images_is_no_batch():
    with pytest.raises(gigatrain.UnsupportedModel, match="once for each image"):
        gigatrain.stream(nn.Conv2d(3, 2, 3), tile=4)([Array(np.zeros((3, 9, 9), np.float32))] * 2)


def wide(function, **parts):
    return Fn(function, wide=nn.Conv2d(3, 32, 3), **parts)


def with_buffer(function):
    model = wide(function)
    model.register_buffer("queue", torch.zeros(2**18))
    return model


def thin():
    layers = nn.Conv2d(3, 1, 3, padding=1), nn.ReLU(), nn.Conv2d(1, 1, 3, padding=1)
    return Fn(lambda m, x: m.layers(x).mean(), layers=nn.Sequential(*layers))


# With whether the call can be made at all.
ODD = {
    "a branch on pixels": (
        lambda: wide(lambda m, x: x.sum() if x.mean() > 99 else m.wide(x)),
        False,
    ),
    "a branch on a weight": (
        lambda: wide(lambda m, x: x.sum() if m.wide.bias[0] > 99 else m.wide(x).mean()),
        True,
    ),
    "a selection": (lambda: wide(lambda m, x: x[x > -9].mean() * m.wide.bias.sum()), True),
    "a sorted selection": (lambda: wide(lambda m, x: x[x > -9].sort()[0] * m.wide.bias[0]), False),
    "an idle buffer": (lambda: with_buffer(lambda m, x: m.wide(x).mean()), True),
    "a written buffer": (
        lambda: with_buffer(lambda m, x: m.queue.add_(1)[0] * m.wide(x).mean()),
        True,
    ),
    "one channel": (thin, True),
}


@pytest.mark.parametrize("name", ODD)
def test_the_allocator_stays_within_the_budget(name):
    make, possible = ODD[name]
    model, x, budget = make(), torch.randn(1, 3, 256, 256), 4 * 2**20
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        try:
            gigatrain.stream(model, memory=budget, host_memory=0)(x).sum().backward()
            assert possible
        except gigatrain.UnsupportedModel:
            assert not possible
    events = profiler.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    peak = np.cumsum([size for _, size in changes]).max()
    assert peak + sum(t.nbytes for t in model.state_dict().values()) <= budget
