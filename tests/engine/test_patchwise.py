"""Patch encoders: exact in any batches, without work on background, and refused if they mix."""

import itertools
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gigatrain
from gigatrain.engine import oracle
from gigatrain.engine.stream import runner_of
from tests.support.blanks import compare, with_islands
from tests.support.exact import Fn, assert_exact, liven, picture
from tests.support.memory import measured
from tests.support.patchwise import (
    DRAWING,
    SIZE,
    WIDTH,
    batches_of_encoders,
    encoder,
    pooled,
    slide_model,
)


def test_in_plain_pytorch_it_encodes_each_padded_patch():
    network, x = liven(encoder("vit")), picture(2, 3, 40, 17)
    features, padded = gigatrain.Patchwise(network, SIZE)(x), F.pad(x, (0, 15, 0, 8))
    assert features.shape == (2, WIDTH, 3, 2)
    for row, column in np.ndindex(3, 2):
        patch = padded[1:, :, SIZE * row :, SIZE * column :][..., :SIZE, :SIZE]
        assert_close(features[1:, :, row, column], network(patch))


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", ["vit", "swin"])
def test_exact_at_three_budgets(name, lora):
    model, x = slide_model(name, lora), picture(1, 3, 101, 90)
    budgets = {"vit": (1.2, 2, 3), "swin": (1.2, 2, 3)}[name]
    plans = [
        assert_exact(model, x, memory=int(n * 2**20), host_memory=0, idle=0.1) for n in budgets
    ]
    assert len({plan.sweeps[0].tiles for plan in plans}) > 1


def test_the_vit_of_torchvision_whose_assertions_name_its_batch():
    network = torchvision.models.VisionTransformer(SIZE, 8, 1, 2, WIDTH, 32, num_classes=WIDTH)
    assert_exact(liven(pooled(network)), picture(1, 3, 40, 53), tile=32, idle=0.1)


def test_a_batch_of_images_and_a_convolution_behind_it():
    layers = nn.Conv2d(3, 3, 3), gigatrain.Patchwise(encoder("vit"), SIZE), nn.Conv2d(WIDTH, 2, 3)
    assert_exact(liven(nn.Sequential(*layers)), picture(2, 3, 101, 90), tile=32)


def test_the_maps_of_patches_lie_side_by_side():
    x, network = picture(2, 3, 40, 17), liven(nn.Conv2d(3, 4, (4, 8), (4, 8)))
    assert_close(gigatrain.Patchwise(network, SIZE)(x), network(F.pad(x, (0, 15, 0, 8))))


def test_a_convolution_crosses_the_seams_of_maps_that_are_not_square():
    network = nn.Sequential(nn.Conv2d(3, 4, (4, 8), (4, 8)), nn.GroupNorm(1, 4))
    model = liven(nn.Sequential(gigatrain.Patchwise(network, SIZE), nn.Conv2d(4, 2, 3)))
    assert_exact(model, picture(2, 3, 101, 90), tile=24)
    compare(model, *with_islands(163, 181), tile=40)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", ["vit", "swin"])
def test_blank_patches(name, lora):
    compare(slide_model(name, lora), *with_islands(163, 181), tile=64)


def test_only_tissue_is_computed_and_the_plan_knows_how_much():
    image, x = with_islands(640, 650)
    model = Fn(lambda m, x: m.net((x - m.mean) * 2), net=slide_model("vit"), mean=picture(3, 1, 1))
    plan = compare(model, image, x, tile=330)
    with FlopCounterMode(display=False) as counter:
        gigatrain.stream(model, tile=330)(image.normalized(0.5, 0.25)).sum().backward()
    assert plan.sweeps[-1].twins is None  # so each tile leaves out its own blank patches
    assert plan.work_ratio < 0.15
    assert plan.flops == pytest.approx(counter.get_total_flops(), rel=0.02)


def test_a_frozen_encoder_runs_once_and_has_no_backward():
    model = slide_model("vit")
    model.backbone.requires_grad_(False)
    net, x = gigatrain.stream(model, memory="1MiB"), picture(1, 3, 160, 160, grad=False)
    runner_of(net).decide(x)
    with batches_of_encoders() as batches:
        net(x).sum().backward()
    assert sum(batches) == 100 and len(batches) > 1


@pytest.mark.parametrize("name", DRAWING)
def test_dropout_does_not_depend_on_the_tiles(name):
    model = liven(pooled(DRAWING[name]()))
    assert_exact(model, picture(2, 3, 70, 53), tile=32, own_rules=True, idle=0.1)
    image, x = with_islands(163, 181)
    lazy = (image.normalized(0.5, 0.25),)
    assert oracle.compare(model, (x,), lazy, tile=48).error <= oracle.TOLERANCE


def test_dropout_has_its_rate_and_differs_between_patches_and_calls():
    dropping = gigatrain.Patchwise(nn.Sequential(nn.Flatten(), nn.Dropout(0.25)), SIZE)
    net = gigatrain.stream(dropping, tile=48)
    first, second = (net(torch.ones(1, 1, 160, 160))[0].flatten(1).T for _ in range(2))
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert len(torch.cat([first, second]).unique(dim=0)) == 200


def test_eval_before_backward_does_not_change_the_gradients():
    def gradients(then_eval):
        torch.manual_seed(0)
        model = liven(pooled(DRAWING["vit"]()))
        loss = gigatrain.stream(model, tile=32)(picture(1, 3, 70, 53)).square().sum()
        model.train(not then_eval)
        return torch.autograd.grad(loss, list(model.parameters()))

    assert_close(gradients(True), gradients(False), rtol=0, atol=0)


def test_a_value_that_the_encoder_caches_keeps_its_gradient():
    def run(m, x):
        if m.cache is None:
            m.cache = m.bias.sin()
        return (m.linear(x.flatten(1)) + m.cache).tanh()

    network = Fn(run, linear=nn.Linear(3 * SIZE**2, WIDTH), bias=picture(WIDTH), cache=None)
    assert_exact(liven(pooled(network)), picture(1, 3, 70, 53), tile=32)


TIMES_A_WEIGHT = partial(torch.mul, torch.ones((), requires_grad=True))
NUMBERS = itertools.count(1)
MIXING = {
    "a batch mean": (lambda m, y: y - y.mean(0), "other patches"),
    "a gate that is still closed": (lambda m, y: y + 0 * y.flip(0), "other patches"),
    "the place in the batch": (lambda m, y: y + torch.arange(len(y))[:, None], "other patches"),
    "BatchNorm as a function": (
        lambda m, y: F.batch_norm(y[..., None].repeat(1, 1, 2), None, None, training=True)[..., 0],
        "other patches",
    ),
    "Python's generator": (lambda m, y: y * (random.random() < 2), "Python's"),
    "a shuffle": (lambda m, y: y[:, torch.randperm(WIDTH)], "randperm"),
    "a weight in a partial": (lambda m, y: TIMES_A_WEIGHT(y), "cannot replace"),
    "a choice by the batch": (lambda m, y: torch.where(y.max() > 99, y / 255, y), "other patches"),
    "a mean that ignores NaN": (lambda m, y: y + 0 * y.nan_to_num().mean(0), "other patches"),
    "the first patch": (lambda m, y: y + (y[0] > 99), "other patches"),
    "a branch on the pixels": (lambda m, y: y / 255 if y.max() > 99 else y, "reads a value"),
    "a list of the pixels": (lambda m, y: y * (y[0, :2].tolist()[0] < 99), "reads a value"),
    "a branch behind a branch on a buffer": (
        lambda m, y: y if m.count > 0 or y.max() > 99 else -y,
        "reads a value",
    ),
    "a branch on the size": (lambda m, y: y.sin() if len(y) > 8 else y.cos(), "size of the batch"),
    "a number by the size": (lambda m, y: y * (2 if len(y) > 8 else 3), "size of the batch"),
    "a division by the size": (lambda m, y: y / len(y), "other patches"),
    "a branch on the grad mode": (lambda m, y: y * (1 + torch.is_grad_enabled()), "gradients"),
    "a hook on a tensor": (lambda m, y: (y.register_hook(torch.sign), y)[1], "register_hook"),
    "its own generator": (lambda m, y: y + torch.rand(1, generator=torch.Generator()), "its own"),
    "a seed": (lambda m, y: (torch.manual_seed(5), y + torch.rand(1))[1], "seeds"),
    "an iterator": (lambda m, y: y * min(next(NUMBERS), 1), "iterator"),
    "a buffer": (lambda m, y: y * m.count.add_(1), "changes a buffer"),
    "checkpointed dropout": (
        lambda m, y: checkpoint(F.dropout, y, use_reentrant=False),
        "checkpointing",
    ),
}


@pytest.mark.parametrize("name", MIXING)
def test_what_would_couple_patches_is_refused(name):
    function, reason = MIXING[name]
    network = Fn(lambda m, x: function(m, m.linear(x.flatten(1))), linear=nn.Linear(768, WIDTH))
    network.register_buffer("count", torch.zeros(()))
    with pytest.raises(gigatrain.UnsupportedModel, match=rf"backbone \(Patchwise\).*{reason}"):
        gigatrain.stream(pooled(network), tile=32)(torch.randn(1, 3, 70, 53))
    assert network.count == 0


def test_batchnorm_is_refused_in_training_and_exact_when_frozen():
    layers = nn.Conv2d(3, WIDTH, 3), nn.BatchNorm2d(WIDTH), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model, x = pooled(nn.Sequential(*layers)).double(), picture(1, 3, 70, 53)
    with pytest.raises(gigatrain.UnsupportedModel, match=r"1 \(BatchNorm2d\).*eval mode"):
        model(x)
    assert_exact(model.eval(), x, tile=32)


def test_an_encoder_that_returns_tokens_is_an_error():
    model = gigatrain.Patchwise(nn.Flatten(2), SIZE)
    for net in (model, gigatrain.stream(model, tile=32)):
        with pytest.raises(gigatrain.Error, match=r"must return one tensor \(n, D\)"):
            net(torch.randn(1, 3, 70, 53))


@pytest.mark.parametrize("training", [True, False])
def test_batches_fit_the_budget(training):
    net = gigatrain.stream(pooled(encoder("vit")), memory="2MiB", host_memory=0)
    with torch.set_grad_enabled(training):
        peak = measured(net, [torch.randn(1, 3, 320, 320)])
    plan = runner_of(net).last_plan
    assert 0.6 * plan.tensor_bytes < peak <= plan.tensor_bytes <= 2 * 2**20
