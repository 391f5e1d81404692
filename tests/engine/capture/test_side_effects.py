"""What a module does besides returning a result happens as in plain PyTorch, or raises."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gigatrain
from gigatrain.engine.stream import runner_of
from tests.support.calls import EXACT, small_net
from tests.support.canvas import Canvas
from tests.support.exact import Fn, assert_exact, picture


def test_a_feature_map_kept_in_an_attribute_raises_when_used():
    def run(m, x):
        m.features = m.conv(x)
        m.pooled = m.features.mean((2, 3))
        return m.pooled.sum()

    model, x = Fn(run, conv=nn.Conv2d(3, 4, 3).double()), picture(1, 3, 30, 30)
    gigatrain.stream(model, tile=12)(x)
    assert_close(model.pooled, model.conv(x).mean((2, 3)), **EXACT)
    with pytest.raises(gigatrain.UnsupportedModel, match="Return it from the module"):
        model.features.sum()


@pytest.mark.parametrize("through_view", [False, True])
def test_a_feature_map_written_to_a_buffer(through_view):
    def run(m, x):
        y = m.conv(x)
        if through_view:
            m.memory[:1].copy_(y.detach())
        else:
            m.memory = y.detach()
        return y.square().mean()

    model = Fn(run, conv=nn.Conv2d(3, 4, 3, padding=1))
    model.register_buffer("memory", torch.zeros(1, 4, 30, 30))
    assert_exact(model.double(), picture(1, 3, 30, 30), tile=12, gathers=True)


def test_what_hooks_and_arguments_collect_is_real():
    model, x, seen, notes = small_net(), picture(2, 3, 30, 30), [], {}
    expected = copy.deepcopy(model)[:-1](x)
    model[-2].register_forward_hook(lambda module, given, output: seen.append(output))
    outer = Fn(lambda m, x, notes: notes.setdefault("logits", m.net(x)), net=model)
    logits = gigatrain.stream(outer, tile=12)(x, notes)
    assert_close(seen, [expected], **EXACT)
    assert_close(notes, {"logits": logits})


def test_the_gradient_of_an_output_that_feeds_another_is_not_shown_in_part():
    def run(m, x):
        features = m.conv(x)
        return features, features.square().mean()

    net = gigatrain.stream(Fn(run, conv=nn.Conv2d(3, 4, 3).double()), tile=12)
    features, score = net(picture(1, 3, 30, 30))
    score.retain_grad()
    score.backward(retain_graph=True)
    features.retain_grad()
    with pytest.raises(gigatrain.Error, match="retain_grad"):
        score.backward()


def test_a_gradient_is_not_shown_in_part_behind_an_operator_with_several_results():
    def run(m, x):
        pooled = m.conv(x).mean((2, 3))
        return pooled, pooled.max(1).values

    net = gigatrain.stream(Fn(run, conv=nn.Conv2d(3, 4, 3).double()), tile=12)
    pooled, best = net(picture(1, 3, 30, 30))
    pooled.retain_grad()
    with pytest.raises(gigatrain.Error, match="retain_grad"):
        best.sum().backward()


def test_frozen_statistics_fold_into_a_convolution_of_another_dtype():
    model = nn.Sequential(nn.Conv2d(3, 4, 3).bfloat16(), nn.BatchNorm2d(4)).eval()
    x = torch.randn(1, 3, 30, 30).bfloat16()
    assert_close(gigatrain.stream(model, tile=12)(x), model(x), rtol=0.02, atol=0.02)


def test_returned_fields_go_to_a_sink_tile_by_tile():
    model = Fn(lambda m, x: (m.conv(x).argmax(1, keepdim=True), x.mean()), conv=nn.Conv2d(3, 4, 3))
    net, x = gigatrain.stream(model, tile=12), torch.randn(1, 3, 30, 30)
    with torch.no_grad():
        canvas, mean = runner_of(net).run([x], sink=Canvas)
    assert canvas.writes == 9
    assert_close((torch.from_numpy(canvas.values)[None], mean), model(x))
