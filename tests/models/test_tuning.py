"""What `model.tune` trains of a backbone: its last blocks, adapters, or nothing."""

import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from gigatrain.config.schema import Model
from gigatrain.models import tuning
from gigatrain.models.build import build
from gigatrain.models.tiny import tiny
from tests.support.classifiers import NEED, vit
from tests.support.encoders import (
    SWIN,
    VIT,
)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: timm.create_model("vit_tiny_patch16_224", **VIT), ["Block"] * 3),
        (
            lambda: timm.create_model("swin_tiny_patch4_window7_224", **SWIN),
            ["SwinTransformerBlock"] * 4,
        ),
        (lambda: timm.create_model("resnet18", channels=[4] * 4), ["BasicBlock"] * 8),
        (tiny, ["Conv2d"] * 5),
    ],
)
def test_blocks(make, expected):
    assert [type(block).__name__ for block in tuning.blocks(make())] == expected


def test_frozen_layers_cost_no_backward():
    flops, x = {}, torch.randn(1, 3, 64, 64)
    for choice in ("none", 1, 2, "all"):
        net = vit(tune=choice)[0]
        loss = net(x).sum()
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        flops[choice] = counter.get_total_flops()
        if choice == 1:
            parameters = net.backbone.encoder.net.named_parameters()
            trained = {key[:8] for key, p in parameters if p.grad is not None}
            assert trained == {"blocks.2", "norm.wei", "norm.bia"}
    block = flops[2] - flops[1]
    assert flops["none"] < block / 10 and flops[1] < 1.1 * block and flops["all"] > 3 * block


@pytest.mark.parametrize("choice", ["none", "lora", 1, "all"])
def test_dropout_is_off_only_in_a_frozen_backbone(choice):
    (net, model), x = vit(tune=choice, args={"proj_drop_rate": 0.5}), torch.randn(1, 3, 32, 32)
    tuning.set_training(nn.Sequential(net), model)
    assert net(x).equal(net(x)) == (choice == "none") and net.head.training


@pytest.mark.parametrize("name", ["vit", "tiny"])
def test_lora_trains_adapters_alone_and_merges_into_a_plain_network(name):
    def make(**settings):
        if name == "vit":
            return vit(**settings)[0].eval()
        return build(Model(name="tiny", **settings), NEED).module

    net, x = make(tune="lora"), torch.randn(1, 3, 64, 64)
    trained = {key: p for key, p in net.backbone.named_parameters() if p.requires_grad}
    assert len(trained) == 2 * (12 if name == "vit" else 5) and all("lora_" in k for k in trained)
    before = net(x)
    for parameter in trained.values():
        nn.init.normal_(parameter, std=0.1)
    assert not torch.allclose(net(x), before)
    for settings in ({}, {"tune": "lora"}, {"tune": "lora", "lora_rank": 2}):
        other = make(**settings)
        assert not tuning.transfer(net.state_dict(), other).left
        assert_close(other(x), net(x))
