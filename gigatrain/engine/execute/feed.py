"""Brings regions of an image to the device, as the values that the network takes.

For a GPU, threads only decode a region's pieces into pinned memory. The pieces travel as they are
stored, and are resampled, masked, turned and normalised on the GPU. For a CPU, threads do all but
the last. A GPU with memory to spare holds the result, before normalising, for backward.
"""

import itertools
import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gigatrain.engine.backend.transfer import Transfer
from gigatrain.engine.execute.decoded import KeptBlocks
from gigatrain.engine.execute.view_backend import DeviceBackend
from gigatrain.engine.ir.inputs import COLOURS, Input
from gigatrain.engine.ir.layout import Region, fills_storage

_PIECE = 2**27  # bytes as stored
_PIECES_AHEAD = 2  # for each region that is on its way
# The pieces of this tile and the next, and two being copied. PyTorch rounds up to powers of two.
PINNED_BYTES = (2 * _PIECES_AHEAD + 2) * _PIECE
_LEAST_WORKSPACE = 2**20
_PREPARING = 16  # copies of its result that `prepare` may hold at once
_SMALLEST_SLAB = 2**14  # values
_SIGNED = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.int64}


@lru_cache(maxsize=1)
def _stagers(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_PIECES_AHEAD, "gigatrain-stage")


class _Part(NamedTuple):
    place: tuple[slice, ...]  # in the tile
    stage: Callable[[], Tensor]  # on a thread: reads it into host memory
    finish: Callable[[Tensor], Tensor]  # from that to its stored values, (C, *spatial)


class Request:
    """A region that has been requested. If `ahead`, its first parts are already being read."""

    def __init__(self, region: Region, parts: list[_Part], workspace: float, ahead: bool) -> None:
        self.region, self.workspace, self._parts = region, workspace, parts
        self.reads, self._started = bool(parts), self._start() if ahead else deque()

    def _start(self) -> deque[Future]:
        first = self._parts[:_PIECES_AHEAD]
        return deque(_stagers(os.getpid()).submit(part.stage) for part in first)

    def __iter__(self) -> Iterator[tuple[tuple[slice, ...], Tensor]]:
        """Yield each part's place and stored values. A second iteration reads them again."""
        staged, self._started = self._started or self._start(), deque()
        for number, part in enumerate(self._parts):
            for later in self._parts[number + _PIECES_AHEAD :][:1]:
                staged.append(_stagers(os.getpid()).submit(later.stage))
            yield part.place, part.finish(staged.popleft().result())


class Strip(NamedTuple):
    """Tiles of a batch that follow each other along the last axis, and are read as one region."""

    request: Request
    tiles: int
    step: int  # from the start of one to that of the next


def _in_strips(regions: Sequence[Region]) -> Iterator[list[Region]]:
    """Yield runs of regions that touch or overlap along the last axis, at equal steps."""
    strip = [regions[0]]
    for before, region in itertools.pairwise(regions):
        (start, stop), step = before[-1], region[-1][0] - before[-1][0]
        is_even = len(strip) == 1 or step == start - strip[-2][-1][0]
        if not (region[:-1] == before[:-1] and 0 < step <= stop - start and is_even):
            yield strip
            strip = []
        strip.append(region)
    yield strip


class Feed:
    """The loader of one image's tiles during one call."""

    def __init__(
        self, image: Input, transfer: Transfer, kept: KeptBlocks, tabulates: bool, room: int = 0
    ) -> None:
        """`room` is the most bytes of pixels that it may keep on the device."""
        self._room = room
        self._held: dict[Region, list[tuple[tuple[slice, ...], Tensor]]] = {}
        self._image, self._transfer, self._tabulates = image, transfer, tabulates
        self._reader = image.source.reader(kept)
        self._in_pieces = transfer.is_apart and image.views_on_device
        self._table: Tensor | None = None
        self._backend = DeviceBackend(transfer)

    def request_batch(self, regions: Sequence[Region], workspace: float) -> list[Strip]:
        """Start reading a batch of tiles, as far as the pinned memory allows. See `request`."""
        strips: list[Strip] = []
        size = 0
        for run in _in_strips(regions):
            (start, stop), end = run[0][-1], run[-1][-1][1]
            region = (*run[0][:-1], (start, end))
            size += self._image.sent_bytes * math.prod(hi - lo for lo, hi in region)
            ahead = not strips or size <= _PIECES_AHEAD * _PIECE
            step = (end - stop) // max(len(run) - 1, 1)
            strips.append(Strip(self.request(region, workspace, ahead), len(run), step))
        return strips

    def receive_batch(self, strips: Sequence[Strip]) -> Tensor:
        count, batch, done = sum(strip.tiles for strip in strips), None, 0
        if count == 1:
            return self.receive(strips[0].request)
        for request, tiles, step in strips:
            pixels = self.receive(request)
            length = pixels.shape[-1] - (tiles - 1) * step
            stack = pixels.unfold(-1, length, step or 1).movedim(-2, 0)
            batch = stack.new_empty(count, *stack.shape[1:]) if batch is None else batch
            batch[done : (done := done + tiles)] = stack
            del pixels, stack  # before the next are made
        assert batch is not None
        return batch.flatten(0, 1)

    def request(self, region: Region, workspace: float, ahead: bool = True) -> Request:
        """Start reading, from any thread. `region` may go round the image's edges.

        `workspace` is what the device can spare while no other part of the tile is there yet.
        """
        layout, parts = self._image.layout, []
        tile_bytes = math.prod(layout.tile_shape(region)) * self._image.dtype.itemsize
        workspace = max(workspace, 2 * tile_bytes, _LEAST_WORKSPACE * self._in_pieces)
        if region in self._held:
            return Request(region, [], workspace, ahead)
        for inside, place in layout.unwrap(region):
            if not self._in_pieces:
                parts.append(_Part(place, partial(self._read, inside), self._transfer.fetched))
                continue
            assert self._reader
            origin = [lo - at.start for (lo, _), at in zip(inside, place[2:], strict=True)]
            for piece in map(self._reader.piece, self._reader.split(inside, _PIECE, workspace / 2)):
                spans = zip(piece.region, origin, strict=True)
                at = (*place[:2], *(slice(lo - first, hi - first) for (lo, hi), first in spans))
                parts.append(_Part(at, partial(self._decode, piece), partial(self._compute, piece)))
        return Request(region, parts, workspace, ahead)

    def receive(self, request: Request) -> Tensor:
        image = self._image
        shape = image.layout.tile_shape(request.region)
        tile = torch.empty(
            shape,
            dtype=image.dtype,
            device=self._transfer.device,
            memory_format=image.memory_format,
        )
        if self._tabulates and self._table is None:
            self._table = self._tabulated(request.workspace)
        region = request.region
        if region not in self._held and not request.reads:  # its pixels were freed meanwhile
            request = self.request(region, request.workspace)
        holding, parts, room = region not in self._held, [], self._room
        for place, stored in self._held.get(region) or self._joined(request):
            self._prepare(tile[place], stored.unflatten(0, (len(tile), -1)), request.workspace)
            room -= stored.nbytes
            if holding and room >= 0:  # a copy, if it is a view of more
                parts.append((place, stored if fills_storage(stored) else stored.clone()))
        self._backend.sent_taps.clear()
        if holding and room >= 0:
            self._held[region], self._room = parts, room
        return tile

    def _joined(self, request: Request) -> Iterator[tuple[tuple[slice, ...], Tensor]]:
        """Yield the pieces, joined if there is room, as preparing each takes a dozen launches."""
        extent, whole = [hi - lo for lo, hi in request.region], None
        undecided = self._in_pieces  # until the first piece shows the stored dtype
        for place, stored in request:
            if undecided:
                undecided = False
                size = len(stored) * math.prod(extent) * stored.dtype.itemsize
                if stored.nbytes < size <= request.workspace / 2:
                    whole = stored.new_empty(len(stored), *extent)
            if whole is None:
                yield place, stored
            else:
                whole[:, *place[2:]] = stored
            del stored  # before the next is made
        if whole is not None:
            yield (), whole

    def clear(self) -> None:
        """Free the pixels on the device, and keep no more."""
        self._held, self._room = {}, 0

    def _read(self, region: Region) -> Tensor:
        if self._reader:
            array = self._reader.read(region)
        else:
            array = self._image.stored[(slice(None), *(slice(*span) for span in region))]
        return torch.from_numpy(np.require(array, requirements=["C", "W"]))

    def _decode(self, piece: Any) -> Tensor:
        assert self._reader
        base = self._reader.base
        shape = *(hi - lo for lo, hi in piece.need), base.shape[0]
        staged = self._transfer.buffer(shape, torch.from_numpy(np.empty(0, base.dtype)).dtype)
        self._reader.decode(piece.need, piece.boxes, np.moveaxis(staged.numpy(), -1, 0))
        return staged

    def _compute(self, piece: Any, staged: Tensor) -> Tensor:
        values = self._transfer.upload(staged).movedim(-1, 0)
        if values.dtype in _SIGNED:  # few operators take the wider unsigned types
            values = values.to(_SIGNED[values.dtype])
        return piece.compute(values.contiguous(), self._backend)

    def _prepare(self, into: Tensor, stored: Tensor, workspace: float) -> None:
        """Prepare `stored` into `into`, in slabs whose temporaries stay within `workspace`."""
        copies = 2 if self._table is not None else _PREPARING
        count = min(math.ceil(copies * into.nbytes / workspace), 1 + into.numel() // _SMALLEST_SLAB)
        axis = 2 if into.shape[2] >= count else into.ndim - 2
        slabs = ([whole] if count == 1 else whole.chunk(count, axis) for whole in (stored, into))
        for part, place in zip(*slabs, strict=True):
            place.copy_(self._prepared(part))

    def _prepared(self, stored: Tensor) -> Tensor:
        if self._table is not None:
            red, green, blue = stored[0]
            colours = torch.add(blue, torch.add(green, red.int(), alpha=256), alpha=256)
            rows = self._table.index_select(0, colours.flatten())
            return rows.view(1, *colours.shape, -1).movedim(-1, 1)
        return self._image.source.prepare(stored, self._image.dtype)

    def _tabulated(self, workspace: float) -> Tensor:
        """The lookup table, with a row of network inputs for each colour."""
        image, device = self._image, self._transfer.device
        levels = torch.arange(256, dtype=torch.uint8, device=device)
        colours = torch.stack(torch.meshgrid(levels, levels, levels, indexing="ij"))
        table = torch.empty(COLOURS, image.layout.depth, dtype=image.dtype, device=device)
        shape = (1, -1, *[1] * (len(image.layout.extent) - 2), 2**12, 2**12)
        self._prepare(table.T.view(shape), colours.view(shape), workspace)
        return table
