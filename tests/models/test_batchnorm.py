"""BatchNorm learns its statistics only from batches, and keeps those that were loaded or frozen."""

import pytest
import torch
from torch import nn

from gigatrain.config.schema import Model
from gigatrain.models.batchnorm import batchnorms
from gigatrain.models.build import NetworkRequirements, build
from gigatrain.models.tuning import set_training

RESNET = {"name": "resnet10t", "args": {"channels": [8] * 4}}


def four_kinds(num_classes=2):
    """Its layers are new, in eval mode, frozen and loaded."""
    norms = [nn.BatchNorm2d(4) for _ in range(4)]
    norms[1].eval()
    norms[2].requires_grad_(False)
    norms[3].load_state_dict(norms[3].state_dict() | {"running_var": torch.full([4], 3.0)})
    return nn.Sequential(nn.Conv2d(3, 4, 3), *norms, nn.Conv2d(4, num_classes, 1))


def in_training(settings, weights=True, **need):
    model = Model(**settings)
    net = build(model, NetworkRequirements(3, 2, is_new=True, **need), weights).module
    set_training(net, model)
    return net


@pytest.mark.parametrize("key", ["name", "backbone"])
@pytest.mark.parametrize(
    ("settings", "batches", "modes"),
    [
        ({}, False, [False] * 4),
        ({}, True, [True, False, False, False]),
        ({"start_from": "run"}, True, [False] * 4),
        ({"batchnorm": "frozen"}, True, [False] * 4),
        ({"batchnorm": "train"}, False, [True] * 4),
    ],
)
def test_the_mode_of_each_layer(key, settings, batches, modes):
    layers = batchnorms(in_training({key: f"{__name__}:four_kinds", **settings}, batches=batches))
    assert [layer.training for layer in layers] == modes
    assert [layer.running_var[0] for layer in layers[1:]] == [1, 1, 3]


@pytest.mark.parametrize("batches", [False, True])
def test_only_the_new_decoder_of_a_pretrained_unet_learns_and_only_from_batches(batches):
    net = in_training(
        RESNET | {"norm": "batch", "pretrained": True}, weights=False, dense=True, batches=batches
    )
    assert {layer.training for layer in batchnorms(net.backbone)} == {False}
    assert {layer.training for layer in batchnorms(net.blocks)} == {batches}


def test_the_signal_of_a_deep_random_network_keeps_its_size():
    def size(**settings):
        net = in_training({"name": "mobilenet_v3_small", "pretrained": False, **settings})
        return net.backbone(torch.randn(1, 3, 96, 96)).std()

    assert size(batchnorm="frozen") < 1e-6 and 0.1 < size() < 10


def test_a_random_network_learns_brightness_from_one_image_at_a_time():
    net = in_training(RESNET | {"pretrained": False})
    labels = torch.arange(24) % 2
    images = 0.3 * torch.randn(24, 3, 64, 64) + labels.view(-1, 1, 1, 1) - 0.5
    optimizer = torch.optim.AdamW(net.parameters(), 1e-3)
    for k in list(range(16)) * 3:
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(images[[k]]), labels[[k]]).backward()
        optimizer.step()
    assert net.eval()(images[16:]).argmax(1).equal(labels[16:])
