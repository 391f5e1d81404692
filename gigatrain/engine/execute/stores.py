"""Whole fields outside autograd: in device memory, in host memory or in a scratch file."""

import bisect
import itertools
import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gigatrain.engine.backend import devices
from gigatrain.engine.backend.transfer import Transfer
from gigatrain.engine.ir.layout import Layout, Region
from gigatrain.engine.plan.plan import Sweep
from gigatrain.errors import Error
from gigatrain.units import format_bytes


def check_scratch(folder: Path | None, needed: int) -> None:
    if folder and needed and (free := shutil.disk_usage(folder).free) < needed:
        raise Error(
            f"This step needs {format_bytes(needed)} of scratch space, and {folder} has "
            f"{format_bytes(free)} free. Free some space, or name another scratch folder."
        )


class Space:
    """The bytes that one call may still take of each kind of memory, fastest first."""

    def __init__(
        self, device: torch.device, on_device: int, on_host: int, scratch: Path | None, rank: int
    ) -> None:
        self.device, self.scratch, self.rank = device, scratch, rank
        self.free, self.transfer = {device: on_device}, Transfer(device)
        host = torch.device("cpu") if device.type == "cuda" else device
        self.free[host] = self.free.get(host, 0) + on_host

    def take(
        self, count: int, dtype: torch.dtype, device: torch.device | None, zero: bool
    ) -> "_Slab | _File | None":
        """Allocate on `device`, or on disk if that is None. Returns None if the device is full."""
        if device is None:
            return _File(count, dtype, self.scratch)
        try:
            memory = _Slab(count, dtype, device, zero)
        except Exception as error:
            if not devices.is_out_of_memory(error):
                raise
            if device == list(self.free)[-1] and self.scratch is None:
                memory = devices.retry_on_oom(lambda: _Slab(count, dtype, device, zero))
            else:
                return None
        self.free[device] -= count * dtype.itemsize
        weakref.finalize(memory, self._give_back, device, count * dtype.itemsize)
        return memory

    def _give_back(self, device: torch.device, size: int) -> None:
        self.free[device] += size


class _Slab:
    """A run of elements in memory."""

    def __init__(self, count: int, dtype: torch.dtype, device: torch.device, zero: bool) -> None:
        self._values = (torch.zeros if zero else torch.empty)(count, dtype=dtype, device=device)

    def part(self, start: int, count: int) -> Tensor:
        return self._values[start : start + count]


class _File:
    """A run of elements, zero at first, in a file that has no name and so cannot be left behind."""

    def __init__(self, count: int, dtype: torch.dtype, folder: Path | None) -> None:
        size, self._dtype = count * dtype.itemsize, dtype
        if folder is None:
            raise Error(
                f"The budgets lack {format_bytes(size)} for gradients, as a retained graph keeps "
                "all its feature maps. Raise the host memory, or allow a scratch folder."
            )
        try:
            self._file = tempfile.TemporaryFile(dir=folder, prefix="gigatrain-")  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self._file.truncate(size)
            # Claimed now, since a full disk under a memory map kills the process.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self._file.fileno(), 0, size)
        except OSError as error:
            raise Error(
                f"Cannot write {format_bytes(size)} of scratch data to {folder}: {error.strerror}. "
                "Free some space, or name another scratch folder."
            ) from None

    def part(self, start: int, count: int) -> Tensor:
        """Mapped only while the tensor lives, so that the file never adds up in resident memory."""
        size = self._dtype.itemsize
        mapped = np.memmap(self._file, np.uint8, "r+", start * size, count * size)
        return torch.from_numpy(mapped).view(self._dtype)


_Place = tuple[_Slab | _File, int, Region]  # where a block starts, and how much of it is there


class Store:
    """A field in split form, cut into a block for each tile of the sweep that makes it.

    Tiles that are twins share a block. In a gradient, that block so gets the sum of theirs.
    A rank has the blocks of its own tiles, and for the length of a sweep what it borrows.
    """

    def __init__(
        self, layout: Layout, dtype: torch.dtype, sweep: Sweep, space: Space, zero: bool = False
    ) -> None:
        self.layout, self.dtype, self.sweep, self.device = layout, dtype, sweep, space.device
        self._space, self._zero, self._grid, boxes = space, zero, sweep.sharing, sweep.boxes
        self._own = self._allocate({block: boxes[block] for block in sweep.tiles_of(space.rank)})
        self._borrowed: dict[int, _Place] = {}

    def _allocate(self, regions: dict[int, Region]) -> dict[int, _Place]:
        space, pending, places = self._space, list(regions), {}
        for device in (*space.free, None):
            counts = (math.prod(self.layout.split_shape(regions[block])) for block in pending)
            starts = [0, *itertools.accumulate(counts)]
            fit = len(pending)
            if device is not None:
                fit = bisect.bisect_right(starts, space.free[device] // self.dtype.itemsize) - 1
            if fit > 0 and (memory := space.take(starts[fit], self.dtype, device, self._zero)):
                for block, start in zip(pending[:fit], starts, strict=False):
                    places[block] = memory, start, regions[block]
                pending = pending[fit:]
        return places

    def borrow(self, regions: dict[int, Region]) -> None:
        """Make room for these parts of other ranks' blocks, in place of any before."""
        self._borrowed = {}
        self._borrowed = self._allocate(regions)

    def view(self, block: int, region: Region) -> Tensor:
        memory, start, held = self._own.get(block) or self._borrowed[block]
        shape = self.layout.split_shape(held)
        return memory.part(start, math.prod(shape)).view(shape)[self.layout.index(region, held)]

    def _parts(self, region: Region) -> Iterator[tuple[Tensor, tuple[slice, ...]]]:
        """The stored values in `region`, block by block, each with its place in the region."""
        for block, overlap, in_block in self._grid.pieces(region):
            yield self.view(block, in_block), self.layout.index(overlap, region)

    def read(self, region: Region) -> Tensor:
        tile = torch.empty(self.layout.split_shape(region), dtype=self.dtype, device=self.device)
        for values, place in self._parts(region):
            self._space.transfer.fetch(tile[place], values)
        return tile

    def write(self, region: Region, tile: Tensor) -> None:
        for values, place in self._parts(region):
            self._space.transfer.send(Tensor.copy_, values, tile[place])

    def add(self, region: Region, tile: Tensor) -> None:
        for values, place in self._parts(region):
            self._space.transfer.send(Tensor.add_, values, tile[place])

    def any(self, region: Region) -> Iterator[Tensor]:
        """Yield flags, of which at least one is true unless all of `region` is zero."""
        for part, _ in self._parts(region):
            if part.is_cpu:
                yield part[(0,) * (part.ndim - 1)].any()  # one row settles it for most tiles
                yield part.count_nonzero()  # three times as fast as `any`
            else:
                yield part.any()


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

    def read(self, region: Region) -> Tensor:
        return self._transfer.fetched(self._part(region)).expand(self.layout.split_shape(region))

    def add(self, region: Region, tile: Tensor) -> None:
        part = self._part(region)
        share = devices.retry_on_oom(lambda: tile.to(part.dtype).sum_to_size(part.shape))
        self._transfer.send(Tensor.add_, part, share)
