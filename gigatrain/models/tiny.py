"""A light backbone for trying things out: 3,700 FLOPs per pixel, and no normalisation."""

from torch import nn

from gigatrain.models.layers import layer


def tiny(in_channels: int = 3, rank: int = 2) -> nn.Sequential:
    """A five-layer CNN that gives 64 features at a stride of 8."""
    layers: list[nn.Module] = []
    for width, stride in ((16, 2), (32, 2), (32, 1), (64, 2), (64, 1)):
        convolution = layer("Conv", rank)(in_channels, width, 3, stride, padding=1)
        nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
        layers += [convolution, nn.ReLU(inplace=True)]
        in_channels = width
    return nn.Sequential(*layers)
