"""Whole fields outside autograd, which are read and written by batches of tiles."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gigatrain.engine.backend import devices
from gigatrain.engine.backend.transfer import Transfer
from gigatrain.engine.execute.rows import pixel_rows
from gigatrain.engine.execute.space import File, Slab, Space
from gigatrain.engine.ir.layout import Axis, Layout, Region
from gigatrain.engine.plan.plan import Sweep

_Place = tuple[Slab | File, int, Region]  # where a block starts, and how much of it is there
_Index = tuple[Any, ...]


class Store:
    """A field in split form, cut into a block for each tile of the sweep that makes it.

    Tiles that are twins share a block. In a gradient, that block so gets the sum of theirs.
    A rank has the blocks of its own tiles, and for the length of a sweep what it borrows.

    Regions are copied block by block. That would take too many launches for a batch of small
    tiles, so one whose blocks are all on the device is moved as a table with a row for each pixel.
    """

    def __init__(
        self, layout: Layout, dtype: torch.dtype, sweep: Sweep, space: Space, zero: bool = False
    ) -> None:
        self.layout, self.dtype, self.sweep, self.device = layout, dtype, sweep, space.device
        self._space, self._zero, self._grid = space, zero, sweep.sharing
        self._own = self._allocate({n: sweep.box(n) for n in sweep.tiles_of(space.rank)})
        self._borrowed: dict[int, _Place] = {}
        # The dimensions of the split form, in their order in a block and in a tile.
        self._order = self._tile_order = list(range(len(layout.factors)))
        self._table: Tensor | None = None
        if sweep.channels_last:
            spatial = [layout.factors.index(Axis(k)) for k in range(len(layout.extent))]
            self._order = spatial + [d for d in self._order if d not in spatial]
            self._tile_order = sorted(self._order, key=bool)
            self._list_rows()

    def _allocate(self, regions: dict[int, Region]) -> dict[int, _Place]:
        space, pending, places = self._space, list(regions), {}
        for device in (*space.free, None):
            counts = (self.layout.depth * _volume(regions[block]) for block in pending)
            starts = [0, *itertools.accumulate(counts)]
            fit = len(pending)
            if device is not None:
                fit = bisect.bisect_right(starts, space.free[device] // self.dtype.itemsize) - 1
            if fit > 0 and (memory := space.take(starts[fit], self.dtype, device, self._zero)):
                for block, start in zip(pending[:fit], starts, strict=False):
                    places[block] = memory, start, regions[block]
                pending = pending[fit:]
        return places

    def _on_device(self) -> dict[int, _Place]:
        """The rank's own blocks on the device. They lie one after the other, in one slab."""
        return {
            block: place
            for block, place in self._own.items()
            if isinstance(place[0], Slab) and place[0].values.device.type == self.device.type
        }

    def _list_rows(self) -> None:
        """Note each tile's first row in the table of pixels, or -1 if its block is elsewhere."""
        firsts, depth = np.full(len(self._grid.firsts), -1), self.layout.depth
        for block, (memory, start, _) in self._on_device().items():
            firsts[block] = start // depth
            if self._table is None and isinstance(memory, Slab):
                self._table = memory.values.view(-1, depth)
        self._first_rows = firsts[self._grid.firsts].reshape(self._grid.shape)

    def borrow(self, regions: dict[int, Region]) -> None:
        """Make room for these parts of other ranks' blocks, in place of any before."""
        self._borrowed = {}
        self._borrowed = self._allocate(regions)

    def view(self, block: int, region: Region) -> Tensor:
        memory, start, held = self._own.get(block) or self._borrowed[block]
        shape = self.layout.split_shape(held)
        values = _unpermuted(memory.part(start, math.prod(shape)), shape, self._order)
        return values[self.layout.index(region, held)]

    def _parts(self, regions: Sequence[Region]) -> Iterator[tuple[Tensor, _Index]]:
        """The stored values in `regions`, block by block, each with its place in their stack."""
        for number, region in enumerate(regions):
            for inside, place in self.layout.unwrap(region):
                shift = [at.start or 0 for at in place]
                for block, overlap, in_block in self._grid.pieces(inside):
                    index = zip(self.layout.index(overlap, inside), shift, strict=True)
                    moved = (slice(at.start + by, at.stop + by) if by else at for at, by in index)
                    yield self.view(block, in_block), (number, *moved)

    def _rows(self, regions: Sequence[Region]) -> Tensor | None:
        """The rows of the table that a batch covers, or None if it is to go block by block."""
        if self._table is None or len(regions) == 1:
            return None
        grid = self._first_rows, self.sweep.lengths, self.layout.extent
        return pixel_rows(regions, *grid, self._space.transfer)

    def read(self, regions: Sequence[Region], dtype: torch.dtype | None = None) -> Tensor:
        """The batch of tiles in `regions`, which may wrap around the field's edges."""
        shape, dtype = (len(regions), *self.layout.split_shape(regions[0])), dtype or self.dtype
        if (rows := self._rows(regions)) is not None:
            assert self._table is not None
            values = self._table.index_select(0, rows).to(dtype)
            stack = _unpermuted(values, shape, _in_stack(self._order))
        else:
            order = _in_stack(self._tile_order)
            stack = torch.empty_permuted(shape, order, dtype=dtype, device=self.device)
            for values, place in self._parts(regions):
                self._space.transfer.fetch(stack[place], values)
        return self.layout.batched(stack, regions[0])

    def write(self, regions: Sequence[Region], batch: Tensor) -> None:
        self._put(regions, batch, Tensor.copy_, Tensor.index_copy_)

    def add(self, regions: Sequence[Region], batch: Tensor) -> None:
        self._put(regions, batch, Tensor.add_, Tensor.index_add_)

    def _put(
        self, regions: Sequence[Region], batch: Tensor, by_block: Callable, by_row: Callable
    ) -> None:
        stack = devices.retry_on_oom(partial(self.layout.stacked, batch, regions[0]))
        if (rows := devices.retry_on_oom(partial(self._rows, regions))) is None:
            for values, place in self._parts(regions):
                self._space.transfer.send(by_block, values, stack[place])
            return
        pixels = stack.permute(_in_stack(self._order))
        table = devices.retry_on_oom(lambda: pixels.to(self.dtype).reshape(len(rows), -1))
        by_row(self._table, 0, rows, table)

    def nonzero(self) -> set[int]:
        """The rank's own blocks that are not zero all over."""
        on_gpu = {} if self.device.type == "cpu" else self._on_device()
        flags = []
        for pixels, run in itertools.groupby(on_gpu.values(), lambda place: _volume(place[2])):
            (memory, start, _), *others = run
            shape = 1 + len(others), pixels * self.layout.depth
            flags.append(memory.part(start, math.prod(shape)).view(shape).any(1))
        # All at once, since each look waits for the GPU.
        blocks = set(itertools.compress(on_gpu, torch.cat(flags).tolist())) if flags else set()
        for block in self._own.keys() - on_gpu.keys():
            memory, start, region = self._own[block]
            values = memory.part(start, self.layout.depth * _volume(region))
            # The first values settle it for most blocks. Counting is three times as fast as `any`.
            if values[:1024].any() or values.count_nonzero():
                blocks.add(block)
        return blocks


def _volume(region: Region) -> int:
    return math.prod(hi - lo for lo, hi in region)


def _in_stack(order: Sequence[int]) -> list[int]:
    return [0, *(dim + 1 for dim in order)]


def _unpermuted(values: Tensor, shape: Sequence[int], order: Sequence[int]) -> Tensor:
    """A view of `values` with `shape`, whose dimensions lie in memory in `order`."""
    inverse = sorted(range(len(order)), key=order.__getitem__)
    return values.view([shape[dim] for dim in order]).permute(inverse)


class BroadcastView:
    """An ordinary tensor seen as a field, along whose dimensions of size one it repeats."""

    def __init__(self, tensor: Tensor, layout: Layout, transfer: Transfer) -> None:
        sizes = [1] * (len(layout.shape) - tensor.ndim) + list(tensor.shape)
        whole = iter(layout.split_shape(layout.whole))
        shape = [
            min(next(whole), size)
            for size, group in zip(sizes, layout.groups, strict=True)
            for _ in group
        ]
        self.tensor, self.layout, self._transfer = tensor.reshape(shape), layout, transfer

    def _part(self, region: Region) -> Tensor:
        index = self.layout.index(region, self.layout.whole)
        sizes = self.tensor.shape
        return self.tensor[
            tuple(i if n > 1 else slice(None) for i, n in zip(index, sizes, strict=True))
        ]

    def _read(self, region: Region) -> Tensor:
        layout = self.layout
        pieces = [(self._transfer.fetched(self._part(p)), at) for p, at in layout.unwrap(region)]
        if len(pieces) == 1:
            return layout.join(pieces[0][0].expand(layout.split_shape(region)), region)
        tile = pieces[0][0].new_empty(layout.split_shape(region))
        for values, place in pieces:
            tile[place] = values
        return layout.join(tile, region)

    def read(self, regions: Sequence[Region]) -> Tensor:
        tiles = list(map(self._read, regions))
        return tiles[0] if len(tiles) == 1 else torch.cat(tiles)

    def add(self, regions: Sequence[Region], batch: Tensor) -> None:
        stack = devices.retry_on_oom(partial(self.layout.stacked, batch, regions[0]))
        for region, tile in zip(regions, stack, strict=True):
            for piece, place in self.layout.unwrap(region):
                self._add(self._part(piece), tile[place])

    def _add(self, part: Tensor, tile: Tensor) -> None:
        share = devices.retry_on_oom(lambda: tile.to(part.dtype).sum_to_size(part.shape))
        self._transfer.send(Tensor.add_, part, share)
