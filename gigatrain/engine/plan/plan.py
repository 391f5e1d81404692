"""A plan: the sweeps of a call, their tiles and their memory."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gigatrain.engine.ir.batches import batch_sizes
from gigatrain.engine.ir.layout import Region
from gigatrain.engine.plan.shards import Grid, Halo
from gigatrain.engine.plan.subgraph import Subgraph, cuts


class TileBox(NamedTuple):
    """A box that is computed, and the twins that it stands for."""

    box: Region
    twins: np.ndarray = np.zeros((0, 0), int)  # a row for each, with its offsets from `box`

    def boxes(self) -> Iterator[Region]:
        """Yield the box, and then those of its twins."""
        yield self.box
        for offsets in self.twins.tolist():
            yield tuple((lo + by, hi + by) for (lo, hi), by in zip(self.box, offsets, strict=True))


@dataclass(frozen=True, eq=False)
class Sweep:
    """One pass over the image, tile by tile, that computes a subgraph."""

    subgraph: Subgraph
    lengths: tuple[int, ...]  # of a tile, in the subgraph's extent
    batch: int  # the most tiles that are computed at once
    kinds: np.ndarray | None  # for each tile in row order; tiles of one kind can share a batch
    twins: np.ndarray | None  # for each tile in row order, the first that is equal to it
    owners: np.ndarray | None  # for each tile in row order, the rank that computes it
    share: float  # of the subgraph's extent that the busiest rank computes, and stores
    backward: bool
    channels_last: bool  # whether its store has each pixel's channels together
    seconds: float
    flops: float
    traffic: float  # bytes that the kernels of the busiest rank move, by estimate
    launches: float  # likewise, with the engine's own work counted as launches
    first_flops: float  # of the first tile's forward, which the last sweep need not repeat
    tile_bytes: int  # the peak of the largest tile, or batch of tiles
    workspace_bytes: int  # the part of that which is inside convolution kernels
    block_bytes: int  # of a tile of its store, or of the store's gradient
    halos: tuple[Halo, ...] = ()

    @cached_property
    def cuts(self) -> list[list[int]]:
        return [
            cuts(*axis).tolist() for axis in zip(self.subgraph.extent, self.lengths, strict=True)
        ]

    @property
    def boxes(self) -> list[Region]:
        """Every tile, in row order."""
        return list(itertools.product(*(list(itertools.pairwise(axis)) for axis in self.cuts)))

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(len(axis) - 1 for axis in self.cuts)

    @cached_property
    def tiles(self) -> int:
        """The number of tiles that are computed."""
        return math.prod(self.grid) if self.twins is None else len(np.unique(self.twins))

    @cached_property
    def sharing(self) -> Grid:
        firsts = np.arange(math.prod(self.grid)) if self.twins is None else self.twins
        return Grid(self.cuts, firsts, 0 * firsts if self.owners is None else self.owners)

    def box(self, number: int) -> Region:
        spans = []
        for axis in reversed(self.cuts):
            number, place = divmod(number, len(axis) - 1)
            spans.append((axis[place], axis[place + 1]))
        return tuple(reversed(spans))

    def tiles_of(self, rank: int) -> list[int]:
        """The numbers of the tiles that a rank computes."""
        return np.unique(self.sharing.firsts[self.sharing.owners == rank]).tolist()

    def borrowed(self, field: int, rank: int) -> dict[int, Region]:
        """The parts of other ranks' blocks that a rank reads, by block."""
        return {h.block: h.region for h in self.halos if (h.field, h.reader) == (field, rank)}

    def batches(self, numbers: Sequence[int]) -> list[list[int]]:
        """Group these tiles into batches, in order. A tile with twins is a batch of its own."""
        if self.kinds is None or not numbers:
            return [[number] for number in numbers]
        kinds = np.where(np.bincount(self.sharing.firsts)[numbers] > 1, -1, self.kinds[numbers])
        groups: dict[int, list[int]] = defaultdict(list)
        for number, kind in zip(numbers, kinds.tolist(), strict=True):
            groups[kind].append(number)
        batches = [[number] for number in groups.pop(-1, [])]
        for group in groups.values():
            ends = itertools.accumulate(batch_sizes(len(group), self.batch), initial=0)
            batches += [group[start:stop] for start, stop in itertools.pairwise(ends)]
        return sorted(batches)

    def with_twins(self, batches: list[list[int]]) -> list[list[TileBox]]:
        """The same batches, with a box and its twins in place of each tile's number."""
        firsts = self.sharing.firsts
        sizes = np.bincount(firsts)

        def twinned(number: int) -> TileBox:
            places = np.argwhere(firsts.reshape(self.grid) == number)
            return TileBox(self.box(number), (places[1:] - places[0]) * self.lengths)

        return [
            [twinned(n) if sizes[n] > 1 else TileBox(self.box(n)) for n in batch]
            for batch in batches
        ]


@dataclass(frozen=True, eq=False)
class Sample:
    """The backward pass of a backbone, on some cells of its last feature map."""

    cells: Sweep  # from the inputs to that map, with a tile for each cell
    kinds: np.ndarray  # for each cell, a number that is equal for those that can share a batch
    count: float  # of cells to draw, on average
    batch: int = 1  # cells that are computed at once

    @property
    def drawn(self) -> float:
        return min(self.count, self.cells.tiles)

    @property
    def share(self) -> float:
        """The share of the cells that are drawn."""
        return self.drawn / self.cells.tiles

    @property
    def tile_bytes(self) -> int:
        return self.batch * self.cells.tile_bytes


@dataclass(frozen=True)
class Resident:
    """Device bytes that a call needs from start to end, whatever its tiles."""

    weights: int
    gradients: int  # this call's, and those that earlier calls left in `.grad`
    smalls: int  # statistics, folded weights, outputs, and their gradients
    tables: int  # of colours; see `Input.table_bytes`

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.smalls + self.tables


@dataclass(frozen=True)
class Plan:
    steps: tuple[int | Sweep, ...]  # the nodes of small values, and sweeps, in order
    frees: tuple[tuple[int, ...], ...]  # the stores to free after each moment; see lifetimes.py
    samples: dict[int, Sample]  # by the last feature map of each backbone that is sampled
    resident: Resident
    device_store_bytes: int
    pixel_bytes: int  # of images, held on a GPU for the next pass over them
    decoded_bytes: int  # of images in RAM: this one's blocks, and as many of the next
    host_bytes: int
    scratch_bytes: int
    spill_seconds: float  # that the stores outside the device add
    tensor_bytes: int  # the most at any moment, on the device and the host together
    peak_bytes: int  # the same with the workspace of convolutions
    seconds: float  # by `devices.SPEEDS`
    plain_flops: float
    own_rules: bool  # see Graph
    gathered: tuple[str, ...]  # each layer that needs a feature map whole, and why
    squeezed: bool  # whether stores were given up for lack of memory

    @cached_property
    def sweeps(self) -> list[Sweep]:
        return [step for step in self.steps if isinstance(step, Sweep)]

    def reads(self, field: int) -> int:
        """The number of times that a call reads all of a source."""
        return reads(self.sweeps, field)

    @property
    def tile_bytes(self) -> int:
        every: list[Sweep | Sample] = [*self.sweeps, *self.samples.values()]
        return max((s.tile_bytes for s in every), default=0)

    @property
    def device_bytes(self) -> int:
        return self.resident.total + self.tile_bytes + self.device_store_bytes + self.pixel_bytes

    @property
    def flops(self) -> float:
        last = (sweep for sweep in self.sweeps[-1:] if sweep.backward)
        spared = sum(sweep.first_flops * len(np.unique(sweep.sharing.owners)) for sweep in last)
        sampled = sum(sample.share * sample.cells.flops for sample in self.samples.values())
        return sum(sweep.flops for sweep in self.sweeps) - spared + sampled

    @property
    def traffic(self) -> float:
        """The bytes that the kernels of the busiest rank move."""
        sampled = (sample.share * sample.cells.traffic for sample in self.samples.values())
        return sum(sweep.traffic for sweep in self.sweeps) + sum(sampled)

    @property
    def launches(self) -> float:
        """The kernels that the busiest rank launches, with the engine's own work as so many."""
        sampled = (s.share * s.cells.launches / s.batch for s in self.samples.values())
        return sum(sweep.launches for sweep in self.sweeps) + sum(sampled)

    @property
    def work_ratio(self) -> float:
        """The plan's FLOPs divided by those of plain PyTorch."""
        return self.flops / self.plain_flops if self.plain_flops else 1.0


def reads(sweeps: Sequence[Sweep], field: int) -> int:
    return sum(1 + sweep.backward for sweep in sweeps if field in sweep.subgraph.sources)
