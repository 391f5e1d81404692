"""The tile sizes and batch sizes from which a sweep may choose.

Tiles that cut an image evenly have the least overlap for their memory. But cuDNN builds a plan for
each shape that it meets, at about a millisecond each. So on a GPU, the sides of all but the largest
tiles come from a short ladder, and small tiles run in batches whose sizes are powers of two.
"""

import math
from functools import lru_cache

import numpy as np

from gigatrain.engine.backend.devices import Speeds

_MOST_TILES = 4e6
_FEW = 4  # tiles of a rank along an axis; most of so few lie at an edge, and have odd shapes
_LAUNCH_SHARE = 0.05  # of a batch's time, below which a larger batch is not offered


def _on_ladder(length: int) -> int:
    """The next length of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    power = 1 << (length - 1).bit_length()
    return power * 3 // 4 if power * 3 // 4 >= length else power


@lru_cache(maxsize=256)
def tile_lengths(extent: tuple[int, ...], shared_axis: int, ranks: int, kind: str) -> np.ndarray:
    """Ever smaller, nearly square tiles for `extent`, of shape (axes, choices).

    Each rank gets a whole number of slabs, so that it mostly reads what it stored itself.
    """
    grid = [1] * len(extent)
    choices: dict[tuple[int, ...], None] = {}
    while True:
        grid[shared_axis] = -(-grid[shared_axis] // ranks) * ranks
        lengths = [-(-n // count) for n, count in zip(extent, grid, strict=True)]
        # Multiples of the usual strides, so that blank tiles start in the same phase.
        rounded = [-(-n // 8) * 8 if n > 128 else n for n in lengths]
        for axis, count in enumerate(grid):
            if kind == "cuda" and count > _FEW * (ranks if axis == shared_axis else 1):
                rounded[axis] = _on_ladder(lengths[axis])
        choices[tuple(map(min, rounded, extent))] = None
        axis = lengths.index(max(lengths))
        if lengths[axis] == 1 or math.prod(grid) > _MOST_TILES:
            return np.array(list(choices)).T
        grid[axis] = math.ceil(grid[axis] * 1.15)


def tile_batches(
    tiles: np.ndarray, tile_seconds: np.ndarray, launches: float, speeds: Speeds
) -> tuple[np.ndarray, np.ndarray]:
    """The batches worth trying, as the number of a tile size and the number of tiles in a batch.

    For each tile size, `tiles` are computed, and each takes `tile_seconds` beside the `launches`
    of its batch.
    """
    sizes = 2 ** np.arange(speeds.largest_batch.bit_length())
    enough = launches / speeds.operators / np.maximum(_LAUNCH_SHARE * tile_seconds, 1e-12)
    choices, powers = np.nonzero((sizes == 1) | (sizes <= np.minimum(tiles / 2, enough)[:, None]))
    return choices, sizes[powers]


def batch_count(tiles: np.ndarray, batch: np.ndarray, axes: int) -> np.ndarray:
    """About how many batches `tiles` take. Those at each edge and corner have their own."""
    return np.minimum(tiles, tiles / batch + 3**axes + np.log2(batch))
