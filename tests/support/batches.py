"""Makes the CPU run small tiles in batches, and lay out its stores, as a GPU does."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np

from gigatrain.engine.backend import devices
from gigatrain.engine.plan import grids


@contextmanager
def in_batches(size=4):
    """Every sweep that can have batches has them, however few its tiles."""

    def forced(tiles, *_):
        return np.arange(len(tiles)), np.full(len(tiles), size)

    with (
        mock.patch.dict(devices.SPEEDS, cpu=replace(devices.SPEEDS["cpu"], largest_batch=size)),
        mock.patch.object(devices, "stores_channels_last", lambda *_: True),
        mock.patch.object(grids, "tile_batches", forced),
    ):
        yield


def batched(plan):
    """The number of tiles that share a batch with others."""
    ranks = ((s, rank) for s in plan.sweeps for rank in np.unique(s.sharing.owners))
    batches = (batch for sweep, rank in ranks for batch in sweep.batches(sweep.tiles_of(rank)))
    return sum(len(batch) for batch in batches if len(batch) > 1)
