"""The time and memory of one sweep, for many tile grids at once."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from gigatrain.engine import devices
from gigatrain.engine.cone import Cone, cuts, walk
from gigatrain.engine.graph import Graph, Node, Source

_MOST_TILES = 4e6


@dataclass(frozen=True)
class Sweep:
    cone: Cone
    grid: tuple[int, ...]  # tiles along each axis
    backward: bool
    seconds: float
    flops: float
    tile_bytes: int  # the peak of the largest tile
    workspace_bytes: int  # the part of that which is inside convolution kernels

    @property
    def tiles(self) -> int:
        return math.prod(self.grid)


@lru_cache(maxsize=256)
def _grids(extent: tuple[int, ...]) -> np.ndarray:
    """Ever finer grids of nearly square tiles, of shape (rank, grids)."""
    grid, found = [1] * len(extent), []
    while True:
        found.append(tuple(grid))
        axis = max(range(len(grid)), key=lambda k: extent[k] / grid[k])
        if grid[axis] == extent[axis] or math.prod(grid) > _MOST_TILES:
            return np.array(found).T
        grid[axis] = min(math.ceil(grid[axis] * 1.15), extent[axis])


def backward_passes(graph: Graph, node: Node) -> int:
    """How many times the forward FLOPs of a node its backward takes."""
    inputs = (*node.fields, *node.smalls)[:2]
    return node.requires_grad * sum(graph.nodes[index].requires_grad for index in inputs)


class SweepModel:
    """Follows a tile through forward and backward. A row is a field, a column a grid."""

    def __init__(self, graph: Graph, cone: Cone, kind: str, tile: int | None) -> None:
        self.graph, self.cone, self.kind = graph, cone, kind
        self.rows = [graph.nodes[index] for index in cone.sources + cone.nodes]
        self.row_of = {node.index: row for row, node in enumerate(self.rows)}
        self.reductions = [graph.nodes[index] for index in cone.reductions]
        ends = self.reductions + ([] if cone.store is None else [graph.nodes[cone.store]])
        self.backward = graph.training and any(node.requires_grad for node in ends)
        self.sizes = np.array([n.field.depth * n.dtype.itemsize for n in self.rows], float)
        self._describe_memory()
        self._describe_time()
        self.grids = _grids(cone.extent)
        if tile is not None:
            counts = np.minimum(-(-np.array(graph.extent) // tile), cone.extent)
            self.grids = counts[:, None]
        largest, total = self._sample()
        self.seconds = self._per_pixel @ total + self._per_tile * self.grids.prod(0)
        self.peaks = self._peak(largest)[0]
        self.least_seconds = self._flops_per_pixel @ total.min(1) / devices.SPEEDS[kind].flops
        self._exact: dict[int, Sweep] = {}

    def estimate(self, budget: float) -> tuple[float, float]:
        """The seconds and peak of the fastest grid within `budget`; infinity if there is none."""
        seconds = np.where(self.peaks <= budget, self.seconds, math.inf)
        best = seconds.argmin()
        return float(seconds[best]), float(self.peaks[best])

    def choose(self, budget: float) -> Sweep | None:
        """The fastest grid whose every tile, not just the sampled ones, is within `budget`."""
        for column in np.argsort(self.seconds):
            if self.peaks[column] <= budget:
                sweep = self._exact.get(column) or self._exact.setdefault(column, self._at(column))
                if sweep.tile_bytes <= budget:
                    return sweep
        return None

    def _lengths(self, axis: int, lo: np.ndarray, hi: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each field's length in each tile, without and with what is computed and cropped off."""
        held = walk(self.graph, self.cone, axis, lo, hi).held
        lengths = np.array([held[n.index][1] - held[n.index][0] for n in self.rows], float)
        excess = np.zeros((len(self.rows), 1))
        for row in range(len(self.cone.sources), len(self.rows)):
            if (reach := self.rows[row].op.reach) and (along := reach[axis]):
                excess[row] = along.excess
        return lengths, lengths + excess

    def _sample(self) -> tuple[list[np.ndarray], np.ndarray]:
        """From the first, middle and last tile: the longest lengths, and all tiles' pixels."""
        largest, total = [], np.ones(1)
        for axis, (length, counts) in enumerate(zip(self.cone.extent, self.grids, strict=True)):
            picks = np.stack([0 * counts, counts // 2, counts - 1])
            lo, hi = picks * length // counts, (picks + 1) * length // counts
            lo[1] = np.minimum(lo[1], length + length // -counts)
            hi[1] = lo[1] - length // -counts
            plain, padded = (
                part.reshape(len(self.rows), 3, -1)
                for part in self._lengths(axis, lo.ravel(), hi.ravel())
            )
            largest.append(padded.max(1))
            inner = plain[:, 1] * np.maximum(counts - 2, 0)
            total = total * (plain[:, 0] + plain[:, 2] * (counts > 1) + inner)
        return largest, total

    def _at(self, column: int) -> Sweep:
        grid = tuple(map(int, self.grids[:, column]))
        largest, total = [], np.ones(1)
        for axis, (length, count) in enumerate(zip(self.cone.extent, grid, strict=True)):
            bounds = cuts(length, count)
            plain, padded = self._lengths(axis, bounds[:-1], bounds[1:])
            largest.append(padded.max(1, keepdims=True))
            total = total * plain.sum(1)
        peak, tensors = (math.ceil(part[0]) for part in self._peak(largest))
        seconds, flops = float(self.seconds[column]), float(self._flops_per_pixel @ total)
        return Sweep(self.cone, grid, self.backward, seconds, flops, peak, peak - tensors)

    def _describe_time(self) -> None:
        speeds, graph = devices.SPEEDS[self.kind], self.graph
        flops, seconds = np.zeros(len(self.rows)), np.zeros(len(self.rows))
        runs, operators = 1 + self.backward, 0
        for node in self.rows[len(self.cone.sources) :] + self.reductions:
            row = self.row_of[node.index if node.layout else node.fields[0]]
            flops[row] += node.op.cost.flops * (runs + self.backward * backward_passes(graph, node))
            passes = runs + 2 * (self.backward and node.requires_grad)
            operators += passes
            if not node.op.cost.is_view:
                for touched in (row, *(self.row_of[index] for index in node.fields)):
                    seconds[touched] += passes * self.sizes[touched] / speeds.bytes
        for row, node in enumerate(self.rows):
            if isinstance(node.op, Source) and node.op.image:
                seconds[row] += runs * node.field.depth / speeds.image_bytes
            if row < len(self.cone.sources) or node.index == self.cone.store:
                moves = runs + 2 * (self.backward and node.requires_grad)
                seconds[row] += moves * self.sizes[row] / speeds.store_bytes
                operators += 2 * moves
        self._flops_per_pixel = flops
        self._per_pixel = seconds + flops / speeds.flops
        weights = 3 * self._small_gradient_bytes / speeds.bytes
        self._per_tile = (operators + 4) / speeds.operators + weights

    def _describe_memory(self) -> None:
        """Fill matrices of bytes per pixel: a row for each moment, a column for each field."""
        rows, row_of, count = self.rows, self.row_of, len(self.rows)
        first, training = len(self.cone.sources), self.backward
        born = np.maximum(np.arange(count), first - 1)
        born[:first] = 0
        used, users = born.copy(), np.zeros(count, int)
        saver = np.full(count, count + 1)  # the first node whose backward keeps the field
        extra, passing, kernel = np.zeros(count), *np.zeros((2, count + 1, count))
        for row in range(first, count):
            node, cost = rows[row], rows[row].op.cost
            inputs = [row_of[index] for index in node.fields]
            used[inputs] = row
            users[inputs] += 1
            passing[row, row] = cost.temporary_bytes
            if cost.column_bytes:
                kernel[row, [row, *inputs]] = self.sizes[[row, *inputs]]
            if training and node.requires_grad:
                extra[row] = cost.saved_bytes
                for kept in [inputs[i] for i in cost.saves_inputs] + [row] * cost.saves_output:
                    saver[kept] = min(saver[kept], row)
        targets = [row_of[index] for index in self.cone.targets]
        used[targets] = count
        users[targets] += 1
        wanted = np.array([training and node.requires_grad for node in rows])
        for node in self.reductions:
            passing[count, row_of[node.fields[0]]] += node.op.cost.temporary_bytes
        for row in range(first):
            if isinstance(op := rows[row].op, Source) and op.image:
                # The tiles being decoded ahead, and this one on its way to floating point.
                extra[row] = 3 * rows[row].field.depth * op.image.stored.dtype.itemsize
                passing[0, row] = 2 * self.sizes[row]
        alive = used.copy()
        for row in range(count - 1, first - 1, -1):
            if rows[row].op.cost.is_view:
                for base in (row_of[index] for index in rows[row].fields):
                    alive[base] = max(alive[base], alive[row])
                    saver[base] = min(saver[base], saver[row])
        saver[:first][wanted[:first]] = 0
        saver[targets] = 0

        time = np.arange(count + 1)[:, None]
        made = born <= time
        forward = (made & ((time <= alive) | (saver <= count))) * self.sizes + made * extra
        self._held, self._kernel = forward + passing, kernel
        self._small_gradient_bytes = 0
        if not training:
            return
        backward = (saver <= time) * self.sizes + made * extra + passing
        backward += (made & (time <= used) & wanted) * self.sizes
        backward[:, targets] += (self.sizes * wanted)[targets]  # the gradients that start it
        for row in (np.flatnonzero(wanted[first:]) + first).tolist():
            node = rows[row]
            weights = [self.graph.nodes[index] for index in node.smalls]
            weights = [small for small in weights if small.requires_grad]
            self._small_gradient_bytes += sum(small.nbytes for small in weights)
            # Undoing a crop, summing a weight's gradient, and adding to a field's gradient so far.
            copies = 1 if node.op.reach else 2 * bool(weights)
            backward[row, row] += copies * self.sizes[row]
            for base in (row_of[index] for index in node.fields):
                backward[row, base] += 2 * (users[base] > 1) * wanted[base] * self.sizes[base]
        self._held = np.concatenate([self._held, backward])
        self._kernel = np.concatenate([kernel, kernel])

    def _peak(self, lengths: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """The most bytes at any moment, with and without the workspace of convolutions."""
        pixels = np.prod(lengths, axis=0)
        held, workspace = self._held @ pixels + self._small_gradient_bytes, self._kernel @ pixels
        for row in range(len(self.cone.sources), len(self.rows)):
            node = self.rows[row]
            limit = devices.unfolded_limit(self.kind, node.dtype, len(lengths))
            if limit and node.op.cost.column_bytes:
                source = self.row_of[node.fields[0]]
                thin = limit * lengths[-1][source] / self.rows[source].field.depth
                columns = node.op.cost.column_bytes * np.minimum(pixels[row], thin)
                workspace[row :: len(self.rows) + 1] += columns
        return (held + workspace).max(0), held.max(0)
