"""What cannot be exact is refused by name, before any work, with the model left as it was."""

import copy
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import gigatrain
from tests.support.exact import Fn

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")


class Doubler(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


DOUBLE = Doubler.apply  # bound early, as libraries do


def swish(x: torch.Tensor) -> torch.Tensor:
    return x * x.sigmoid()


def attention(m, x):
    flat = x.flatten(2)
    return (flat @ (flat.mT @ flat).softmax(-1)).view_as(x)


def swallowed(m, x):
    try:
        return x if x.sum() > 0 else -x
    except Exception:
        return x


def through_a_view(m, x):
    x = x * 1
    x.permute(0, 2, 3, 1).mul_(2)
    return x


def behind_autograd(m, x):
    x = x * 1
    with torch.no_grad():
        x.clamp_(0, 1)
    return x


def hooked(m, x):
    if x.requires_grad:
        x.register_hook(lambda gradient: -gradient)
    return x


def backward_hooked():
    layer = nn.Conv2d(8, 8, 1)
    layer.register_full_backward_hook(lambda module, inner, outer: (-inner[0],))
    return layer


LAYERS = {
    "backward hook": (backward_hooked, "backward hook"),
    "attention": (lambda: Fn(attention), "pairs every pixel"),
    "custom function": (lambda: Fn(lambda m, x: Doubler.apply(x)), "autograd.Function"),
    "bound custom function": (lambda: Fn(lambda m, x: DOUBLE(x)), "autograd.Function"),
    "branch": (lambda: Fn(lambda m, x: x if x.mean() > 0 else -x), "depends on the pixels"),
    "swallowed branch": (lambda: Fn(swallowed), "depends on the pixels"),
    "item": (lambda: Fn(lambda m, x: x / x.abs().max().item()), "depends on the pixels"),
    "selection": (
        lambda: Fn(lambda m, x: x * x[x > 0].sort().values[0]),
        "depends on tensor values",
    ),
    "script module": (lambda: torch.jit.script(nn.BatchNorm2d(8)), "TorchScript"),
    "script function": (lambda: Fn(lambda m, x: m.f(x), f=torch.jit.script(swish)), "TorchScript"),
    "fft": (lambda: Fn(lambda m, x: torch.fft.fft2(x).real), "no rule for tiles"),
    "write through a view": (lambda: Fn(lambda m, x: through_a_view(m, x) + 1), "another view"),
    "new strides": (lambda: Fn(lambda m, x: (x * 1).as_strided_((2, 2), (1, 1))), "strides"),
    "write under no_grad": (lambda: Fn(behind_autograd), "under no_grad"),
    "tensor hook": (lambda: Fn(hooked), "register_hook"),
}


def around(layer):
    stem = nn.Sequential(nn.utils.spectral_norm(nn.Conv2d(3, 8, 3)), nn.BatchNorm2d(8))
    return Fn(lambda m, x: m.culprit(m.stem(x)).square().mean(), stem=stem, culprit=layer)


@pytest.mark.parametrize("name", LAYERS)
def test_refused_by_name_and_untouched(name):
    build, reason = LAYERS[name]
    model = around(build())
    state, weight = copy.deepcopy(model.state_dict()), model.stem[0].weight
    x = torch.randn(1, 3, 600, 600)
    generator = torch.get_rng_state()
    with pytest.raises(gigatrain.UnsupportedModel, match=f"layer culprit .*{reason}"):
        gigatrain.stream(model, memory="16MiB")(x)
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.stem[0].weight is weight
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("name", LAYERS)
def test_anything_runs_when_it_fits(name):
    def gradient(wrap):
        torch.manual_seed(0)
        model = around(LAYERS[name][0]())
        wrap(model)(torch.randn(1, 3, 20, 20)).backward()
        return model.stem[0].weight_orig.grad, model.state_dict()

    assert_close(gradient(gigatrain.stream), gradient(lambda model: model), rtol=0, atol=0)


def test_a_need_that_shows_only_with_real_pixels_is_still_bounded():
    def run(m, x):
        return F.interpolate(m.conv(x * x[x > 0].sort().values[0]), scale_factor=16).mean()

    with pytest.raises(gigatrain.UnsupportedModel, match="depends on tensor values"):
        gigatrain.stream(Fn(run, conv=nn.Conv2d(3, 8, 3)), memory="4MiB")(torch.randn(1, 3, 64, 64))


def test_a_result_that_cannot_be_rebuilt():
    model = Fn(lambda m, x: types.SimpleNamespace(score=x.mean()))
    with pytest.raises(gigatrain.UnsupportedModel, match="returns a SimpleNamespace"):
        gigatrain.stream(model, tile=8)(torch.randn(1, 3, 20, 20))


def test_an_output_that_does_not_fit():
    with pytest.raises(gigatrain.Error, match="Move the loss into the module"):
        gigatrain.stream(nn.Conv2d(3, 8, 3), memory="8MiB")(torch.randn(1, 3, 600, 600))


def test_a_budget_too_small_for_any_tile():
    model = nn.Sequential(nn.Conv2d(3, 512, 7), nn.AdaptiveAvgPool2d(1))
    with pytest.raises(gigatrain.Error, match=r"smallest tile.*512 KiB.*at least"):
        gigatrain.stream(model, memory="512KiB")(torch.randn(1, 3, 100, 100))


def test_the_models_own_errors_pass_through():
    with pytest.raises(RuntimeError, match=r"(?i)channel"):
        gigatrain.stream(nn.Conv2d(4, 8, 3), tile=8)(torch.randn(1, 3, 20, 20))


@pytest.mark.parametrize(
    "options", [{"memory": "4 bananas"}, {"host_memory": -1}, {"tile": 0}, {"tile": 1.5}]
)
def test_bad_options(options):
    with pytest.raises(gigatrain.Error, match=r"is not a .*size"):
        gigatrain.stream(nn.ReLU(), **options)
