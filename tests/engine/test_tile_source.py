"""A `TileSource` needs only a shape, a dtype and slicing. Its other members have defaults."""

import numpy as np
import torch
from torch import nn
from torch.testing import assert_close

import gigatrain
from gigatrain.engine.stream import runner_of
from gigatrain.tile_source import TileSource


class Pixels(TileSource):
    def __init__(self, values):
        self.values, self.shape, self.dtype = values, values.shape, values.dtype

    def __getitem__(self, index):
        return self.values[index]


def streamed_as_plain(source, x):
    model = nn.Conv2d(3, 2, 3, padding=1).double()
    net = gigatrain.stream(model, tile=8)
    assert_close(net(source), model(x))
    return runner_of(net).last_plan


def test_a_source_with_only_blank_has_its_background_skipped():
    class Zeros(Pixels):
        def blank(self, spans):
            return np.ones([len(starts) for starts, _ in spans], bool)

    plan = streamed_as_plain(Zeros(np.zeros((3, 48, 48))), torch.zeros(1, 3, 48, 48).double())
    assert plan.sweeps[-1].tiles < np.prod(plan.sweeps[-1].grid)


def test_stored_tiles_are_prepared_and_split_into_a_batch():
    class Halved(TileSource):
        def __init__(self, stored):
            self.stored, self.batch = stored, 2
            self.shape, self.dtype = stored.shape, np.dtype(float)

        def prepare(self, tile, dtype):
            return tile.to(dtype) / 2

    values = np.random.default_rng(0).integers(256, size=(6, 21, 19), dtype=np.uint8)
    x = torch.from_numpy(values / 2).unflatten(0, (2, 3))
    streamed_as_plain(Halved(Pixels(values)), x)
