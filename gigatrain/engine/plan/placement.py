"""Where stores go: on the device as far as the tile leaves room, then in RAM, then on disk."""

from typing import Any, NamedTuple

import numpy as np

from gigatrain.engine.backend.devices import SPEEDS, Budget

_DISK_MOVES = 3  # a store is written, read in forward, and read again in backward


class Placement(NamedTuple):
    """The most bytes of stores in each place. Numbers, or arrays of alternatives."""

    device: Any
    host: Any
    disk: Any
    seconds: Any  # that the disk adds; infinite if the stores do not fit


def disk_price(kind: str) -> float:
    """Seconds for each byte of a store on disk."""
    return _DISK_MOVES / SPEEDS[kind].disk_bytes


def place(stores: Any, block: Any, room: Any, budget: Budget) -> Placement:
    """Place `stores` bytes, whose largest block is `block`, given `room` beside the tile."""
    if budget.kind == "cpu":
        # Both budgets are RAM. The host's is used first, to leave the other to further calls.
        on_device = np.clip(stores - budget.host, 0, np.maximum(room, 0))
        spilled = stores - on_device
    else:
        # A block is not divided, so one that overflows may leave nearly its size unused.
        on_device = np.clip(stores, 0, np.maximum(room, 0))
        spilled = np.where(stores <= room, 0, np.minimum(stores - room + block, stores))
    on_host = np.minimum(spilled, budget.host)
    on_disk = spilled - on_host
    fits = (room >= 0) & (on_disk <= budget.scratch)
    seconds = np.where(fits, on_disk * disk_price(budget.kind), np.inf)
    return Placement(on_device, on_host, on_disk, seconds)
