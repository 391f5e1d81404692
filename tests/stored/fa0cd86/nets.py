"""The networks of the stored runs. Their checksums cover this file, so it must not change."""

from torch import nn


def backbone(in_channels):
    layers = []
    for before in (in_channels, 6):
        layers += [nn.Conv2d(before, 6, 3, 2, 1, bias=False), nn.BatchNorm2d(6), nn.ReLU()]
    return nn.Sequential(*layers)


def careless(in_channels, num_classes):
    """It freezes a BatchNorm layer, and loads weights of which none fits."""
    pooling = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    net = nn.Sequential(*backbone(in_channels), *pooling, nn.Linear(6, num_classes))
    net[1].eval().requires_grad_(False)
    net.load_state_dict(backbone(in_channels).state_dict(prefix="module."), strict=False)
    return net
