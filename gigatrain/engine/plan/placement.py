"""Where stores go: on the device as far as the tile leaves room, then in RAM, then on disk."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gigatrain.engine.backend.devices import SPEEDS, Budget
from gigatrain.engine.plan.lifetimes import Lifetime

_DISK_MOVES = 3  # a store is written, read in forward, and read again in backward
_PIECE_OPERATORS = 30  # for each block that a GPU moves, as a tile reads it and its neighbours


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


def link_seconds(
    stores: Sequence[Lifetime],
    shares: np.ndarray,
    blocks: np.ndarray,
    stored: np.ndarray,
    room: Any,
    kind: str,
) -> Any:
    """The seconds in which a GPU moves the stores that it has no `room` for, to RAM and back.

    A store gets the room that is left when it is made. `shares` and `blocks` have a row for each
    sweep, and `stored` has the bytes at each moment. Any columns are alternatives.
    """
    if kind == "cpu" or not stores or (stored.max(0) <= room).all():
        return 0.0
    speeds, shape = SPEEDS[kind], (-1, *[1] * (shares.ndim - 1))
    _, _, makers, sizes, firsts, _, moves = map(np.array, zip(*stores, strict=True))
    spilled = np.clip(stored[firsts] - room, 0, sizes.reshape(shape) * shares[makers])
    per_block = _PIECE_OPERATORS / speeds.operators / np.maximum(blocks[makers], 1)
    return (moves.reshape(shape) * spilled * (1 / speeds.link_bytes + per_block)).sum(0)
