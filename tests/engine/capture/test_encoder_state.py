"""A patch encoder's Python state: changed by the caller before backward, or by the encoder."""

import contextvars
import functools
import threading

import pytest
import torch
from hypothesis import note
from hypothesis import strategies as st
from torch import nn

import gigatrain
from gigatrain.engine.capture.patches import trial
from tests.support.exact import Fn, picture
from tests.support.programs import assert_as_plain, assert_exact_or_refused, outcome

SETTINGS = {}
WEIGHTS = []
VARIABLE, LOCAL = contextvars.ContextVar("scale"), threading.local()


def tripled(module, inputs, output):
    return output * 3 if isinstance(module, nn.Conv2d) else None


@functools.lru_cache
def cached_sine(encoder):
    return encoder.conv.bias.sin()


def kept(e, name, value):
    setattr(e, name, value)
    return 0


def counted(e, h):
    e.calls += 1
    e.seen.append(len(h))
    return h * e.calls


def cached(e):
    if e.cache is None:
        e.cache = e.conv.bias.cos()
    return e.cache


def noise(e):
    if "noise" not in vars(e):
        e.noise = torch.rand(4)
    return e.noise


# Steps of the encoder `e`, on the features `h` of a batch. All but `COUPLING` must be exact.
STEPS = {
    "a number": lambda e, h: h * e.number,
    "a tensor attribute": lambda e, h: h * e.gain,
    "a tuple": lambda e, h: (h * e.pair[0] + e.pair[1]).sin(),
    "a global": lambda e, h: h * SETTINGS["scale"],
    "a context variable": lambda e, h: h * VARIABLE.get(),
    "a thread's variable": lambda e, h: h * LOCAL.scale,
    "a cast that changes nothing": lambda e, h: h * e.conv.bias.to(h.dtype),
    "a table of values": lambda e, h: h + e.gain[h.detach().mul(9).clamp(0, 3).long()],
    "a function": lambda e, h: e.activation(h),
    "a layer": lambda e, h: e.layer(h),
    "the mode": lambda e, h: h * (2 if e.training else 3),
    "its weight through a list": lambda e, h: h * e.aliases[0],
    "a weight from outside": lambda e, h: h * WEIGHTS[0],
}
LEAVING = {
    "a counter": counted,
    "a counter that stops": lambda e, h: h * (1 + e.step + kept(e, "step", min(e.step + 1, 1))),
    "a buffer that it moves": lambda e, h: h + kept(e, "switch", e.switch.to(h.device)),
    "a cache beside a counter": lambda e, h: counted(e, h) + cached(e),
    "a value on the side": lambda e, h: h + kept(e, "aux", h.square().mean()),
    "a penalty on the side": lambda e, h: h + kept(e, "aux", e.conv.weight.norm()),
}
READING = {
    "a branch on a buffer": lambda e, h: h.sin() if e.switch > 0 else h.cos(),
    "a cache": lambda e, h: h + cached(e),
    "an lru_cache": lambda e, h: h + cached_sine(e),
}
COUPLING = {
    "a branch on the batch": lambda e, h: h / 2 if h.max() > 0.3 else h,
    "a choice by the batch": lambda e, h: torch.where(h.max() > 0.3, h / 2, h),
    "a running mean": lambda e, h: h + kept(e, "gain", 0.9 * e.gain + h.detach().mean(0)),
    "a random cache": lambda e, h: h * noise(e),
    "a branch on its size": lambda e, h: h / 2 if len(h) > 6 else h,
}
EVERY_STEP = STEPS | LEAVING | READING | COUPLING
# What the caller does between two calls, before their one backward. Each must be exact.
CHANGES = [
    "pass",
    "e.number = 3",
    "e.gain = e.gain * 3",
    "e.pair = e.pair[::-1]",
    "SETTINGS['scale'] = LOCAL.scale = 3; VARIABLE.set(3)",
    "e.activation = torch.cos",
    "e.layer = nn.Softsign()",
    "e.eval()",
    "e.pair[1].add_(1)",
    "hooks.append(e.conv.register_forward_hook(tripled))",
    "hooks.append(nn.modules.module.register_module_forward_hook(tripled))",
    "hooks[0].remove()",
]
WRITES = ["e.conv.bias.data.add_(1)", "e.switch.neg_()", "e.switch = -e.switch"]


def program(steps, change="pass", uses_aux=False):
    def run(e, x):
        h = e.conv(x).tanh().mean((2, 3))
        for step in steps:
            h = EVERY_STEP[step](e, h)
        return h

    def train(wrap):
        e = Fn(run, conv=nn.Conv2d(3, 4, 3), layer=nn.Tanh(), activation=torch.sin).double()
        e.step = 0
        e.number, e.calls, e.seen, e.cache = 2, 0, [], None
        e.gain, e.aux = torch.rand(4).double(), torch.zeros(())
        e.pair, e.aliases = (torch.rand(4).double(), torch.rand(9).double()[5:]), [e.conv.bias]
        e.register_buffer("switch", torch.ones(()))
        SETTINGS["scale"], WEIGHTS[:] = 2, [picture(4)]
        LOCAL.scale = 2
        VARIABLE.set(2)
        hooks = [e.conv.register_forward_hook(lambda _, inputs, output: output + 1)]
        call, x = wrap(gigatrain.Patchwise(e, 8)), picture(1, 3, 24, 29, grad=False)
        try:
            first = call(x)
            exec(change, globals() | {"e": e, "hooks": hooks})
            loss = (first + call(x.flip(3))).sin().sum()
        finally:
            for hook in hooks:
                hook.remove()
        (loss + 100 * e.aux if uses_aux else loss).backward()
        return loss, [p.grad for p in (*e.parameters(), *WEIGHTS)], e.calls, e.seen, e.switch

    return train


@pytest.mark.parametrize("change", CHANGES)
def test_backward_runs_the_encoder_as_it_was_in_forward(change):
    assert_as_plain(program([*STEPS, *LEAVING], change), tile=16)


@pytest.mark.parametrize("step", READING)
def test_caches_keep_their_gradients_and_branches_their_way(step):
    assert_as_plain(program([step], "e.switch.neg_()"), tile=16)


def test_a_write_to_a_weight_is_refused():
    with pytest.raises(gigatrain.UnsupportedModel, match="modified by an inplace operation"):
        assert_as_plain(program([], WRITES[0]), tile=16)


@pytest.mark.parametrize("step", COUPLING)
def test_what_depends_on_other_patches_or_calls_is_refused(step):
    assert outcome(program([step]), tile=16) == "refused"


def test_a_tensor_that_it_computes_from_its_weights_is_handed_out_with_its_gradient():
    assert_as_plain(program(["a penalty on the side"], uses_aux=True), tile=16)


def test_a_tensor_that_it_computes_from_the_pixels_raises_when_it_is_used():
    step = "a value on the side"
    with pytest.raises(gigatrain.UnsupportedModel, match="has no values"):
        assert_as_plain(program([step], uses_aux=True), tile=16)
    assert outcome(program([step], uses_aux=True), memory="1GB") == "exact"  # when it runs whole


def test_the_streamed_module_cannot_pass_tensors_in_or_out_on_the_side():
    def passes_in(m, x):
        m.patches.encoder.gain = x.mean()
        return m.patches(x)

    def encoder():
        return Fn(lambda e, x: (h := x.mean((2, 3))) * e.gain + kept(e, "aux", h.sum()), gain=1)

    functions = {
        "module has computed": passes_in,
        "cannot see": lambda m, x: m.patches(x) + m.patches.encoder.aux,
    }
    for reason, function in functions.items():
        net = gigatrain.stream(Fn(function, patches=gigatrain.Patchwise(encoder(), 8)), tile=16)
        with pytest.raises(gigatrain.UnsupportedModel, match=reason):
            net(picture(1, 3, 24, 29))


def test_lora_with_a_scale_that_changes_and_weight_norm():
    import peft

    def train(wrap):
        layers = nn.Conv2d(3, 4, 8), nn.Flatten(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)
        lora = peft.LoraConfig(r=2, target_modules=["2"], init_lora_weights=False)
        encoder = peft.inject_adapter_in_model(lora, nn.Sequential(*layers)).double()
        with pytest.warns(FutureWarning):  # this older kind keeps its weight in an attribute
            nn.utils.weight_norm(encoder[4].requires_grad_())
        call, x = wrap(gigatrain.Patchwise(encoder, 8)), picture(1, 3, 24, 29)
        first = call(x)
        encoder[2].set_scale("default", 3)
        (first + call(x)).sin().sum().backward()
        return [p.grad for p in encoder.parameters()], encoder[4].weight

    assert_as_plain(train, tile=16)


def test_an_unchanged_encoder_is_tried_once_for_each_mode(monkeypatch):
    tried, probe = [], trial.probe
    monkeypatch.setattr(trial, "probe", lambda *given: tried.append(1) or probe(*given))
    model = gigatrain.Patchwise(nn.Sequential(nn.Conv2d(3, 4, 8), nn.Flatten()), 8).double()
    net, optimizer = gigatrain.stream(model, tile=16), torch.optim.AdamW(model.parameters())
    for step in range(4):
        model.train(step % 2 == 0)
        net(picture(1, 3, 24 + step, 29)).sum().backward()
        optimizer.step()
    assert len(tried) == 2


@st.composite
def programs(draw):
    names = st.sampled_from(list(EVERY_STEP))
    steps = draw(st.lists(names, min_size=1, max_size=3))
    change = draw(st.sampled_from(CHANGES + WRITES))
    uses_aux = draw(st.booleans())
    note(f"{steps}, {change}, {uses_aux=}")
    return program(steps, change, uses_aux), draw(st.sampled_from([8, 16]))


@pytest.mark.slow
def test_any_encoder_is_exact_or_refused():
    assert_exact_or_refused(programs(), least_exact=1 / 3)
