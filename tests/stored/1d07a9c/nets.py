from torch import nn


def backbone(in_channels):
    return nn.Sequential(nn.Conv2d(in_channels, 4, 4, 4), nn.ReLU())


def encoder(in_channels):
    return nn.Sequential(*backbone(in_channels), nn.AdaptiveAvgPool2d(1), nn.Flatten())
