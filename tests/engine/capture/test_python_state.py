"""Python's side effects in forward happen once for each call, or the call is refused."""

import collections
import dataclasses
import functools
import itertools
import random
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gigatrain
from tests.support.exact import newest_torch
from tests.support.programs import assert_as_plain, assert_trains_as_plain, image, net, trained

WAYS = {"tiled": {"tile": 12}, "whole": {"memory": "1GB"}, "tried whole": {"memory": "300KB"}}
CALLS = 0


def in_a_global():
    def count():
        global CALLS
        CALLS += 1
        return CALLS

    globals()["CALLS"] = 0
    return count


def in_a_closure():
    calls = 0

    def count():
        nonlocal calls
        calls += 1
        return calls

    return count


def in_a_class():
    class Counter:
        calls = 0

        def __call__(self):
            return self.more()

        def more(self):
            type(self).calls += 1
            return self.calls

    return Counter()


def in_slots():
    @dataclasses.dataclass(slots=True)
    class Counter:
        calls: int = 0

        def more(self):
            self.calls += 1
            return self.calls

    return Counter().more


def in_a(container, change):
    return lambda: functools.partial(change, container())


COUNTERS = {
    "global": in_a_global,
    "closure": in_a_closure,
    "class attribute": in_a_class,
    "slots": in_slots,
    "namespace": in_a(lambda: types.SimpleNamespace(n=[]), lambda o: o.n.append(1) or len(o.n)),
    "deque": in_a(collections.deque, lambda d: d.append(1) or len(d)),
    "set": in_a(set, lambda s: s.add(len(s)) or len(s)),
    "array": in_a(lambda: np.zeros(2), lambda a: torch.tensor(np.add(a, 1, out=a)).sum()),
    "shared array": in_a(lambda: np.zeros(2), lambda a: torch.from_numpy(np.add(a, 1, a)).sum()),
    "iterator": in_a(lambda: {"it": itertools.count(1)}, lambda d: next(d["it"])),
    "NumPy's generator": in_a(lambda: np.random.default_rng(0), lambda g: g.random()),
    "Python's generator": in_a(lambda: random.Random(0), lambda g: g.random()),
    "torch's generator": in_a(torch.Generator, lambda g: torch.rand((), generator=g)),
    "the shared generators": lambda: (
        random.seed(0) or np.random.seed(0) or (lambda: random.random() + np.random.rand())
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", COUNTERS)
def test_state_moves_once_for_each_call(name, way):
    def program(wrap):
        model = net(lambda m, x: m.b(m.a(x)).mean() * m.count(), count=COUNTERS[name]())
        return trained(model, wrap, calls=2), model.count()

    assert_as_plain(program, **WAYS[way])


def test_another_thread_never_draws_a_number_twice():
    drawn, asked, answered = [], threading.Semaphore(0), threading.Semaphore(0)

    def draw():
        while asked.acquire() and drawn is not None:
            drawn.append((random.random(), torch.rand(()).item()))
            answered.release()

    def run(m, x):
        asked.release(), answered.acquire()  # so that it draws during each run of this
        return m.a(x).mean()

    (thread := threading.Thread(target=draw, daemon=True)).start()
    for options in (*WAYS.values(), {"tile": 12}):
        gigatrain.stream(net(run), **options)(image())
    found, drawn = drawn, None
    asked.release(), thread.join()
    assert len(found) > 4 and all(len(set(part)) == len(found) for part in zip(*found, strict=True))


@pytest.mark.parametrize("way", WAYS)
def test_a_cache_keeps_no_fake_tensor(way):
    def program(wrap):
        ramp = functools.lru_cache(lambda n: torch.linspace(0, 1, n))
        model = net(lambda m, x: (m.a(x) * ramp(x.shape[-1])).mean())
        return trained(model, wrap, calls=2), model(image())

    assert_as_plain(program, **WAYS[way])


def test_what_a_hook_keeps_in_an_object_is_real():
    def program(wrap):
        model, kept = net(lambda m, x: m.pool(m.a(x)), pool=nn.AdaptiveAvgPool2d(1)), Kept()
        model.pool.register_forward_hook(kept.take)
        wrap(model)(image())
        return kept.output + 0

    class Kept:
        def take(self, module, given, output):
            self.output = output

    assert_as_plain(program)


def test_a_kept_feature_map_raises_for_grad_cam():
    model, kept = net(lambda m, x: m.b(m.a(x)).mean()), []
    model.a.register_forward_hook(lambda *given: kept.append(given[2]))
    score = gigatrain.stream(model, tile=12)(image())
    assert kept[0].shape == (2, 4, 25, 31)
    with pytest.raises(gigatrain.UnsupportedModel, match="has no values"):
        torch.autograd.grad(score, kept[0])


def test_an_output_that_is_both_a_dict_and_a_dataclass():
    @dataclasses.dataclass
    class Output(collections.OrderedDict):
        logits: torch.Tensor = None

        def __post_init__(self):
            self["logits"] = self.logits

    def program(wrap):
        output = wrap(net(lambda m, x: Output(m.a(x).mean())))(image())
        return output.logits + 0, output["logits"] + 0

    assert_as_plain(program)


def forked(m, x):
    with torch.random.fork_rng([]):
        first = torch.rand(())
    return m.a(x) * first * torch.rand(())


def reseeded(m, x):
    own = torch.Generator()
    first, second = (torch.rand((), generator=own.manual_seed(1)) for _ in range(2))
    return m.a(x) * first * second


def written_through_numpy(m, x):
    gain = torch.zeros(1)
    gain.numpy()[:] = 2
    return m.a(x) * gain


def written_behind_numpy(m, x):
    array = (gain := torch.zeros(1)).numpy()
    gain += 2
    return m.a(x) * float(array[0])


def array_changed_after_use(m, x):
    y = m.a(x) * torch.from_numpy(array := np.ones(1))
    array += 1
    return y.detach() + m.a(x)


SPARSE = torch.eye(4).double().to_sparse()
REFUSED = {
    "seed": (lambda m, x: torch.manual_seed(7) and m.a(x) * torch.rand(()), "seeds"),
    "fork_rng": (forked, "seeds or rewinds"),
    "reseeded generator": (reseeded, "seeds or rewinds"),
    "freezing": (lambda m, x: m.b.requires_grad_(False)(m.a(x)), "requires_grad"),
    "new data": (lambda m, x: setattr(m.a.bias, "data", m.a.bias.data / 2) or m.a(x), "`data`"),
    "write through NumPy": (written_through_numpy, "through NumPy"),
    "write behind NumPy": (written_behind_numpy, "shares with a NumPy array"),
    "array changed after use": (array_changed_after_use, "shares with a NumPy array"),
    "a new layer": (lambda m, x: nn.Conv2d(4, 4, 1).double()(m.a(x)), "makes a layer"),
    "vmap": (lambda m, x: torch.vmap(torch.sin)(m.a(x)), "vmap"),
    "sparse": (lambda m, x: torch.sparse.mm(SPARSE, m.a(x).mean((2, 3)).T), "sparse"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused_in_tiles_and_as_plain_when_whole(name):
    function, reason = REFUSED[name]
    model = net(function)
    state = torch.get_rng_state()
    with pytest.raises(gigatrain.UnsupportedModel, match=f"layer Fn.*{reason}"):
        gigatrain.stream(model, tile=12)(image())
    assert torch.equal(torch.get_rng_state(), state)
    assert all(p.requires_grad for p in model.parameters())
    assert_trains_as_plain(function, memory="1GB")


@newest_torch
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.BatchNorm2d(4),
        lambda: nn.InstanceNorm2d(4, track_running_stats=True),
        lambda: nn.utils.spectral_norm(nn.Conv2d(4, 4, 1)),
    ],
)
def test_state_under_checkpointing_would_move_twice(layer):
    def run(m, x):
        return checkpoint(m.layer, m.a(x), use_reentrant=False).relu_()

    model = net(run)
    model.layer = layer().double()
    with pytest.raises(gigatrain.UnsupportedModel, match="under gradient checkpointing"):
        gigatrain.stream(model, tile=12)(image())
    torch.testing.assert_close(gigatrain.stream(model.eval(), tile=12)(image()), model(image()))


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: -gradient)


reverse = Reverse.apply


def halved(m, x):
    m.a.weight.data *= 0.5
    return m.a(x)


HARMLESS = {
    "to": lambda m, x: m.a.to(x.device)(x),
    "requires_grad as it is": lambda m, x: m.a.requires_grad_(True)(x),
    "data in place": halved,
    "a function bound early": lambda m, x: reverse(m.a(x).mean((2, 3))) * 2,
    "a generator of its own": lambda m, x: m.a(x) * torch.rand((), generator=torch.Generator()),
    "reading through NumPy": lambda m, x: m.a(x) * float(m.a.bias.detach().numpy().sum()),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_uses_of_the_same_things(name):
    assert_trains_as_plain(HARMLESS[name])


def test_transforms_round_the_call():
    def gradient(wrap):
        return torch.func.grad(wrap(net(lambda m, x: m.a(x).square().mean())))(image())

    assert_as_plain(gradient, memory="1GB")
    with pytest.raises(gigatrain.UnsupportedModel, match=r"torch\.func"):
        gradient(functools.partial(gigatrain.stream, tile=12))
    call = gigatrain.stream(net(lambda m, x: m.a(x).mean((2, 3))), tile=12)
    with pytest.raises(gigatrain.UnsupportedModel, match="vectorize"):
        torch.autograd.functional.jacobian(call, image(), vectorize=True)
