"""The ways to cut one sweep into tiles, each with its time and its memory."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gigatrain.engine.backend import allocator, devices
from gigatrain.engine.plan.blanks import Blanks, count_in, tile_kinds
from gigatrain.engine.plan.memory import TileMemory
from gigatrain.engine.plan.plan import Sample, Sweep
from gigatrain.engine.plan.sampling import Backbone, find_backbones
from gigatrain.engine.plan.schedule import Schedule
from gigatrain.engine.plan.shards import assign
from gigatrain.engine.plan.subgraph import Subgraph, cuts, find_subgraph, walk
from gigatrain.engine.plan.tile_sizes import batch_count, tile_batches, tile_lengths
from gigatrain.engine.plan.time import TileTime

Boxes = dict[int, np.ndarray]  # a box of each field, as (axes, 2)


class Grids:
    """The candidate tile grids of one sweep, with the time and memory of each.

    In the arrays, a row is a field of the subgraph and a column is a grid with a batch size. Grids
    are priced from their first, middle and last tile. `sweep` counts all tiles of one grid.
    """

    def __init__(self, cache: "GridsCache", subgraph: Subgraph, cell: tuple[int, ...] = ()) -> None:
        """With `cell`, the only grid has tiles of that size, for a sampled backward pass."""
        self.graph = graph = cache.schedule.graph
        self.blanks = blanks = cache.blanks
        self.subgraph = subgraph
        budget = replace(cache.budget, ranks=1) if cell else cache.budget
        self.ranks, last = budget.ranks, subgraph.reductions == cache.last_reductions
        self.shared_axis = graph.extent.index(max(graph.extent))
        self.rows = [graph.nodes[index] for index in subgraph.sources + subgraph.nodes]
        ends = [i for i in (*subgraph.reductions, subgraph.store) if i is not None]
        wanted = (i for i in ends if graph.nodes[i].requires_grad and i not in cache.sampled)
        self.backward = bool(cell or (graph.training and [*wanted]))
        speeds, common = devices.SPEEDS[budget.kind], (graph, subgraph, self.rows, self.backward)
        self._speeds = speeds
        self._memory = TileMemory(*common, budget.kind)
        self._time = time = TileTime(*common, not cell, budget.kind, self._memory.weight_gradients)

        extent = np.array(subgraph.extent)[:, None]
        self.lengths = self._candidates(cache, cell)
        counts = -(-extent // self.lengths)
        tiles = counts.prod(0)
        largest, pixels = self._sample(counts)
        self._is_all_read = bool(subgraph.reductions) or subgraph.store in cache.from_end
        self._whole = np.hstack([0 * extent, extent])
        touched = self._touched(self.lengths, cache.schedule.read)
        # Of the tiles, that are computed.
        shares = blanks.share(subgraph, self.lengths) * (touched[1] - touched[0]).prod(0) / tiles
        for row, shared in self._shared():
            computed = (1 - sum(same.mean() for same in shared)) / shares + tiles / pixels[row]
            pixels[row] *= np.minimum(computed, 1)

        seconds = time.per_pixel @ pixels
        if budget.kind == "cpu" and allocator.faults_pages(graph.device):
            large = self._memory.sizes[:, None] * math.prod(largest) > allocator.LARGEST_REUSED
            seconds += time.traffic @ (pixels * large) / speeds.faulted_bytes
        # Arithmetic alone, which no grid and no other choice of stores can go below.
        least_flops = (shares * (time.flops @ pixels)).min() / self.ranks
        self.least_seconds = least_flops / speeds.flops * (0.5 if last else 1)
        traffic = time.traffic @ pixels
        first_forward = time.forward_flops @ pixels / tiles / speeds.flops

        choices, self.batches = np.arange(len(tiles)), np.ones(len(tiles), int)
        if speeds.largest_batch > 1 and not cell and self._can_batch():
            choices, self.batches = tile_batches(
                shares * tiles / self.ranks, seconds / tiles, time.per_batch, speeds
            )
        self.lengths, largest = self.lengths[:, choices], [along[:, choices] for along in largest]
        largest[0] = largest[0] * self.batches
        tiles, shares, seconds, traffic, first_forward = (
            values[choices] for values in (tiles, shares, seconds, traffic, first_forward)
        )
        computed = shares * tiles
        busiest = np.ceil(computed / self.ranks) if self.ranks > 1 else computed
        shares = shares * busiest / computed
        self._traffic = shares * traffic
        self._launches = (
            time.per_batch * batch_count(busiest, self.batches, len(extent))
            + time.per_tile * busiest
            + time.per_blank * tiles * busiest / computed
        )
        self.seconds = shares * seconds + self._launches / speeds.operators
        if last and self.backward:
            self.seconds -= first_forward

        self._price_memory(largest, budget)
        self._tabulate(shares)
        self._sweeps: dict[tuple[int, bytes], Sweep] = {}

    def _candidates(self, cache: "GridsCache", cell: tuple[int, ...]) -> np.ndarray:
        """The lengths of each grid's tiles, as (axes, grids)."""
        budget, subgraph = cache.budget, self.subgraph
        extent = np.array(subgraph.extent)[:, None]
        if cell:
            lengths = np.minimum(np.array(cell)[:, None], extent)
        elif budget.tile is None:
            lengths = tile_lengths(subgraph.extent, self.shared_axis, self.ranks, budget.kind)
        else:
            lengths = -(-extent // -(-np.array(self.graph.extent)[:, None] // budget.tile))
        for backbone in cache.backbones:
            if not cache.from_end[backbone.end].isdisjoint(subgraph.targets):
                # So that a cell lies in one block, and twin tiles consist of twin cells.
                side = np.array(backbone.cell)[:, None]
                lengths = np.minimum(-(-lengths // side) * side, extent)
        return lengths

    def _touched(self, lengths: np.ndarray, read: Boxes) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of the first tile whose result is read, and of the one after the last."""
        store = self.subgraph.store
        box = self._whole if store is None or self._is_all_read else read[store]
        return box[:, :1] // lengths, -(-box[:, 1:] // lengths)

    def _price_memory(self, largest: list[np.ndarray], budget: devices.Budget) -> None:
        """Find each grid's peak, and the bytes of one block of the store."""
        subgraph = self.subgraph
        self.peaks = self._memory.peak(largest, self.batches > 1)[0]
        if budget.kind == "cuda" and budget.tile is None:
            depths = np.array([node.field.depth for node in self.rows])[:, None]
            too_many = (depths * math.prod(largest)).max(0) > devices.MOST_ELEMENTS_ON_CUDA
            self.peaks[too_many] = np.inf
        self._blocks, self._channels_last = np.zeros(len(self.peaks)), False
        if subgraph.store is not None:
            node, rank = self.graph.nodes[subgraph.store], len(subgraph.extent)
            self._channels_last = devices.stores_channels_last(budget.kind, node.dtype, rank)
            dtype = node.gradient_dtype if self.backward else node.dtype
            self._blocks = node.field.depth * dtype.itemsize * self.lengths.prod(0)

    def _can_batch(self) -> bool:
        """Whether tiles can share a batch. A patch encoder makes batches of its own."""
        ops = [node.op for node in self.rows]
        repeat = all(reach.repeats for op in ops for reach in op.reach if reach)
        return repeat and not any(op.cost.largest_batch for op in ops)

    def _shared(self) -> list[tuple[int, Sequence[np.ndarray]]]:
        """The rows that skip blank pixels within a tile, with those pixels."""
        rows = enumerate(self.rows[(first := len(self.subgraph.sources)) :], start=first)
        return [(row, node.op.shared) for row, node in rows if node.op.shared]

    def _tabulate(self, shares: np.ndarray) -> None:
        """Keep, by rising memory, the grids that are faster than all that take less."""
        order = np.argsort(self.peaks, kind="stable")
        seconds = np.where(self.peaks < np.inf, self.seconds, np.inf)[order]
        columns = order[seconds < np.minimum.accumulate(np.append(np.inf, seconds[:-1]))]
        table = np.stack([np.arange(len(order)), self.seconds, self.peaks, shares, self._blocks])
        self._table = np.column_stack([(-1, np.inf, 0, 1, 0), table[:, columns]])

    def fastest(self, limit: Any) -> np.ndarray:
        """The column, seconds, peak, share and block of the fastest grid within `limit` bytes.

        The seconds are infinite if there is none. `limit` may be an array.
        """
        return self._table[:, self._table[2].searchsorted(limit, "right") - 1]

    def sweep(self, column: int, read: Boxes) -> tuple[Sweep, Boxes]:
        """The sweep with that grid, and the box that it reads of each of its sources.

        `read` has the box that later sweeps read of each field. Tiles outside it are left out.
        """
        subgraph, lengths = self.subgraph, self.lengths[:, column, None]
        box = np.minimum(np.hstack(self._touched(lengths, read)) * lengths, self._whole[:, 1:])
        if (key := (column, box.tobytes())) not in self._sweeps:
            self._sweeps[key] = self._count(column, box)
        walks = [walk(self.graph, subgraph, axis, *span) for axis, span in enumerate(box)]
        reads = {}
        for index in subgraph.sources:
            held, whole = [w.held[index] for w in walks], self.graph.nodes[index].field.whole
            wraps = any(lo < 0 or hi > n for (lo, hi), (_, n) in zip(held, whole, strict=True))
            reads[index] = np.array(whole if wraps else held)
        return self._sweeps[key], reads

    def _lengths(self, axis: int, lo: np.ndarray, hi: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each field's length in each tile, without and with what is computed and cropped off."""
        held = walk(self.graph, self.subgraph, axis, lo, hi).held
        lengths = np.array([held[n.index][1] - held[n.index][0] for n in self.rows], float)
        excess = np.zeros((len(self.rows), 1))
        for row in range(len(self.subgraph.sources), len(self.rows)):
            if (reach := self.rows[row].op.reach) and (along := reach[axis]):
                excess[row] = along.excess
        return lengths, lengths + excess

    def _sample(self, grids: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """Each field's longest tile and total pixels, from the first, middle and last tile."""
        largest, total = [], np.ones(1)
        for axis, (lengths, counts) in enumerate(zip(self.lengths, grids, strict=True)):
            lo = np.stack([0 * counts, (counts - 1) // 2, counts - 1]) * lengths
            hi = np.minimum(lo + lengths, self.subgraph.extent[axis])
            plain, padded = (
                part.reshape(len(self.rows), 3, -1)
                for part in self._lengths(axis, lo.ravel(), hi.ravel())
            )
            largest.append(padded.max(1))
            inner = plain[:, 1] * np.maximum(counts - 2, 0)
            total = total * (plain[:, 0] + plain[:, 2] * (counts > 1) + inner)
        return largest, total

    def _count(self, column: int, read: np.ndarray) -> Sweep:
        lengths = tuple(self.lengths[:, column].tolist())
        bounds = [cuts(*axis) for axis in zip(self.subgraph.extent, lengths, strict=True)]
        spans = [self._lengths(axis, at[:-1], at[1:]) for axis, at in enumerate(bounds)]
        largest = [padded.max(1, keepdims=True) for _, padded in spans]
        batch = int(self.batches[column])
        largest[0] = largest[0] * batch
        peak, tensors = (math.ceil(part[0]) for part in self._memory.peak(largest, batch > 1))
        twins = self.blanks.twins(self.subgraph, bounds, read)
        # Along each axis: each field's length in each tile, and last the tile's own.
        sides = [
            np.vstack([plain, np.diff(at)]) for (plain, _), at in zip(spans, bounds, strict=True)
        ]
        time, skipped = self._time, self._skipped(bounds)

        def by_tile(per_pixel: np.ndarray) -> np.ndarray:
            letters = "abcdefgh"[: len(sides)]
            each = f"r,{','.join(f'r{letter}' for letter in letters)}->{letters}"
            total = np.einsum(each, per_pixel, *sides, optimize=len(sides) == 2)
            return total - sum(per_pixel[row] * count for row, count in skipped.items())

        pixels = by_tile(np.append(0 * time.flops, 1))
        firsts = np.arange(pixels.size) if twins is None else twins
        computed = (firsts == np.arange(pixels.size)).reshape(pixels.shape)
        owners = None
        if self.ranks > 1:
            launches = time.per_tile + time.per_batch / batch
            seconds = by_tile(np.append(time.per_pixel, 0)) + launches / self._speeds.operators
            owners = assign(seconds * computed, self.shared_axis, self.ranks)[firsts]
        by_rank = np.bincount(0 * firsts if owners is None else owners, (pixels * computed).ravel())
        return Sweep(
            subgraph=self.subgraph,
            lengths=lengths,
            batch=batch,
            kinds=tile_kinds(self.graph, self.subgraph, bounds)[0].ravel() if batch > 1 else None,
            twins=twins,
            owners=owners,
            share=float(by_rank.max()) / math.prod(self.subgraph.extent),
            backward=self.backward,
            channels_last=self._channels_last,
            seconds=float(self.seconds[column]),
            flops=float(by_tile(np.append(time.flops, 0))[computed].sum()),
            traffic=float(self._traffic[column]),
            launches=float(self._launches[column]),
            first_flops=float(by_tile(np.append(time.forward_flops, 0)).flat[0]),
            tile_bytes=peak,
            workspace_bytes=peak - tensors,
            block_bytes=int(self._blocks[column]),
        )

    def _skipped(self, bounds: list[np.ndarray]) -> dict[int, Any]:
        """The number of blank pixels that each tile skips, by row."""
        skipped = {}
        for row, shared in self._shared():
            walks = (
                walk(self.graph, self.subgraph, k, b[:-1], b[1:]) for k, b in enumerate(bounds)
            )
            spans = [along.held[self.rows[row].index] for along in walks]
            skipped[row] = sum(np.maximum(count_in(same, spans) - 1, 0) for same in shared)
        return skipped


class GridsCache(dict[Subgraph, Grids]):
    """The grids of one graph's subgraphs, priced when first asked for."""

    def __init__(self, schedule: Schedule, budget: devices.Budget) -> None:
        self.schedule, self.budget, self.blanks = schedule, budget, Blanks(schedule.graph)
        # The last sweep of forward keeps a tile for backward.
        self.last_reductions = max(
            schedule.groups, key=lambda group: (schedule.levels[group[0]], group), default=None
        )
        self.backbones = find_backbones(schedule) if schedule.graph.backward_samples else []
        # Fields whose sweeps have no backward of their own, and those from each backbone's end on.
        self.sampled = {index for backbone in self.backbones for index in backbone.fields}
        self.from_end = {backbone.end: {backbone.end} for backbone in self.backbones}
        for node in schedule.fields:
            for reached in self.from_end.values():
                if not reached.isdisjoint(node.fields):
                    reached.add(node.index)
        self.samples = {backbone.end: self._sample(backbone) for backbone in self.backbones}

    def __missing__(self, subgraph: Subgraph) -> Grids:
        self[subgraph] = Grids(self, subgraph)
        return self[subgraph]

    def _sample(self, backbone: Backbone) -> Sample:
        graph = self.schedule.graph
        subgraph = find_subgraph(graph, backbone.end, (), stored=())
        cells = Grids(self, subgraph, backbone.cell).sweep(0, {})[0]
        kinds = tile_kinds(graph, subgraph, [np.array(at) for at in cells.cuts])[0].ravel()
        total = sum(other.cells for other in self.backbones)
        return Sample(cells, kinds, max(backbone.cells * (graph.backward_samples or 0) / total, 1))
