from torch import nn


def backbone(in_channels):
    return nn.Sequential(nn.Conv2d(in_channels, 4, 4, 4), nn.ReLU())
