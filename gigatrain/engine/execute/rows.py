"""Finds a batch's pixels in a store that is a table with a row for each pixel.

Blocks lie one after the other in the table, each in row order. Say that a field of 4 × 5 pixels has
blocks of 2 × 3, so that those in the second column are 2 × 2. Their first rows are 0, 6, 10 and 16.
The pixel (3, 4) is at (1, 1) in the last block, which is 2 wide, and so in row 16 + 1·2 + 1 = 19.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gigatrain.engine.backend.transfer import Transfer
from gigatrain.engine.ir.layout import Region


def pixel_rows(
    regions: Sequence[Region],
    first_rows: np.ndarray,
    block: Sequence[int],
    extent: Sequence[int],
    transfer: Transfer,
) -> Tensor | None:
    """The row of each pixel of `regions`, in order, on the device.

    `first_rows` has an entry for each block, which is -1 if the table lacks it. Returns None if a
    region touches such a block, or wraps around an edge. Only a few numbers for each row and
    column of a region are sent to the device.
    """
    spans, axes = np.array(regions), len(extent)
    if spans.min() < 0 or (spans[..., 1] > extent).any():
        return None
    touched, parts = [], []
    for axis, (side, size) in enumerate(zip(block, extent, strict=True)):
        shape = [len(regions), *(-1 if k == axis else 1 for k in range(axes))]
        lo, hi = regions[0][axis]
        blocks, within = np.divmod(spans[:, axis, :1] + np.arange(hi - lo), side)
        nearby = blocks - blocks[:, :1]
        reached = np.minimum(blocks[:, :1] + np.arange(nearby.max() + 1), blocks[:, -1:])
        touched.append(reached.reshape(shape))
        widths = np.minimum(size - blocks * side, side)
        parts += [part.reshape(shape) for part in (nearby, within, widths)]
    firsts = first_rows[tuple(touched)]
    if firsts.min() < 0:
        return None
    tiles = np.arange(len(regions)).reshape(-1, *[1] * axes)
    starts, numbers, *along = _sent([firsts, tiles, *parts], transfer)
    offsets = along[1]
    for within, widths in zip(along[4::3], along[5::3], strict=True):
        offsets = torch.addcmul(within, offsets, widths)
    return starts[(numbers, *along[::3])].add_(offsets).flatten()


def _sent(arrays: Sequence[np.ndarray], transfer: Transfer) -> list[Tensor]:
    """The arrays on the device, sent in one copy."""
    joined = transfer.fetched(torch.from_numpy(np.concatenate([a.ravel() for a in arrays])))
    parts = joined.split([array.size for array in arrays])
    return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]
