"""A small network and an array-like image, for tests of how a module is called."""

from torch import nn

EXACT = {"rtol": 1e-9, "atol": 1e-12}


def small_net(norm=nn.BatchNorm2d):
    layers = [nn.Conv2d(3, 4, 3, padding=1, bias=False), norm(4), nn.ReLU(), nn.Conv2d(4, 4, 3, 2)]
    head = [nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)]
    return nn.Sequential(*layers, *head).double()


class Array:
    """The least that the engine takes for an image."""

    def __init__(self, values):
        self.values, self.shape, self.dtype, self.reads = values, values.shape, values.dtype, []

    def __getitem__(self, index):
        self.reads.append(self.values[index].size)
        return self.values[index]
