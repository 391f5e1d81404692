"""The digest of a backbone follows all that it computes with, wherever that is defined."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from gigatrain.models.tracing import computation_digest
from gigatrain.patchwise import Patchwise


class Net(nn.Module):
    def __init__(self, activation=F.relu, gain=1.0, slope=0.1, table=(1, 2), first=0, skip=True):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(3, 2, 8, 8)
        self.register_buffer("gain", torch.tensor(gain), persistent=False)
        self.activation, self.slope, self.first, self.skip = activation, slope, first, skip
        self.table = np.array(table, np.float32).reshape(2, 1, 1)

    def forward(self, x):
        x = self.conv(x[..., self.first :] * self.gain)
        y = F.leaky_relu(self.activation(x), self.slope) * torch.from_numpy(self.table)
        return y + (x if self.skip else y)


def test_each_change_that_no_state_dict_shows_gives_another_digest():
    changes = {"activation": F.gelu, "gain": 2.0, "slope": 0.2, "table": (1, 3), "first": 1}
    nets = [Net(), Net(skip=False), *(Net(**{key: value}) for key, value in changes.items())]
    digests = [computation_digest(net, 3, 2) for net in nets]
    assert len(set(digests)) == len(nets)
    assert computation_digest(Net(), 3, 2) == digests[0]


def test_it_looks_inside_a_patch_encoder():
    first, second = (computation_digest(Patchwise(Net(slope=s), 16), 3, 2) for s in (0.1, 0.2))
    assert first != second
