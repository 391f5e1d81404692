"""The backward pass of a backbone, on a sample of the cells of its last feature map.

The gradient at that map is exact. The backbone's is a sum over its cells, so a cell that is drawn
with probability p counts 1/p times. Cells that are twins count as one, with their summed gradient.
"""

import math
from collections import defaultdict
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gigatrain.engine.backend import devices
from gigatrain.engine.execute.backward import Backward, gradients_of
from gigatrain.engine.execute.stores import Store
from gigatrain.engine.execute.sweep import SamplingError, SweepRun, Values
from gigatrain.engine.execute.tiles import Batch
from gigatrain.engine.ir.graph import Mode
from gigatrain.engine.ir.layout import Axis, Region
from gigatrain.engine.plan.plan import Sample, TileBox
from gigatrain.errors import Error

_EVEN = 0.1  # of the probability, spread evenly; it bounds the weight of a cell
_SKETCHED = 4096  # elements of each weight's gradient, from which the error is estimated


def probabilities(norms: np.ndarray, count: float) -> np.ndarray:
    """The cells' probabilities, which follow `norms`, are at most 1 and add up to `count`.

    A small share is spread evenly. A cell without a gradient is never drawn.
    """
    if not np.isfinite(norms).all():  # as with too large a loss scale; let the caller see that
        return (np.arange(len(norms)) == np.argmin(np.isfinite(norms))).astype(float)
    if np.count_nonzero(norms) <= count:
        return (norms > 0).astype(float)
    shares = (1 - _EVEN) * norms / norms.sum() + _EVEN * (norms > 0) / np.count_nonzero(norms)
    # With the k largest capped at 1, the others are scaled to make up the rest.
    falling = np.sort(shares[shares > 0])[::-1]
    scales = (count - np.arange(len(falling))) / falling[::-1].cumsum()[::-1]
    return np.minimum(shares * scales[np.argmax(falling * scales < 1)], 1)


def backward(run: SweepRun, sample: Sample, smalls: Values, seed: int) -> Values:
    """The gradients of the small inputs. `run` has a tile for each cell."""
    shared, ranks = run.shared, run.shared.ranks
    if (incoming := shared.gradients.pop(run.subgraph.store, None)) is None:  # type: ignore[arg-type]
        return {}
    cells = _Cells(run, incoming)
    with Mode(grad=False, autocast=None).applied(run.device, training=False):
        squares = ranks.each(cells.measure)
        ranks.add_up(squares)
        ranks.add_up(cells.twin_sums)
        squares[cells.twins] = cells.twin_sums.flatten(1).double().square().sum(1)
        # On meta tensors, as when work is counted, all cells weigh the same.
        norms = 1.0 * cells.stands_for_itself if squares.is_meta else squares.sqrt().cpu().numpy()
        chances = probabilities(norms, sample.count)
        draws, coins = np.random.default_rng(seed).random((2, len(chances)))
        drawn = np.flatnonzero(draws < chances)
        # The uncertain cells go in two halves, whose difference shows the error.
        signs = np.where(chances == 1, 0, np.where(coins < 0.5, 1, -1))
        worker = _Batches(run, sample, smalls, cells, chances)
        # The first cell always runs, so that gradients are zero and not None.
        mine = [int(c) for c in (drawn if len(drawn) else [0]) if cells.owners[c] == ranks.rank]
        by_rank = ranks.together(partial(worker.run_all, mine, signs))
        sums = {index: worker.sums.sum_for(index) for index in sorted(set().union(*by_rank))}
        for total in sums.values():
            ranks.add_up(total)
        weights = np.nan_to_num(norms[drawn] / chances[drawn]) ** 2 * np.abs(signs[drawn])
        worker.estimate(
            shared.sampling_error, sums, (1 - chances[drawn]) @ weights / (weights.sum() or 1)
        )
    return {i: devices.retry_on_oom(partial(t.to, smalls[i].dtype)) for i, t in sums.items()}


class _Cells:
    """The gradient of the last feature map, by cell. Cells are numbered in row order."""

    def __init__(self, run: SweepRun, gradient: Store) -> None:
        self._run, self._gradient, self._sweep = run, gradient, run.sweep
        layout, self.firsts = gradient.layout, run.sweep.sharing.firsts
        self._axes = [layout.factors.index(Axis(k)) for k in range(len(layout.extent))]
        self._ends = list(range(-len(self._axes), 0))
        self.stands_for_itself = self.firsts == np.arange(len(self.firsts))
        self.twins = np.flatnonzero(np.bincount(self.firsts) > 1)  # the first of each set
        self._rows = np.full(len(self.firsts), len(self.twins))  # of each cell in `twin_sums`
        self._rows[self.twins] = np.arange(len(self.twins))
        self._rows = self._rows[self.firsts]
        depths = [factor for factor in layout.factors if isinstance(factor, int)]
        self.twin_sums = torch.zeros(
            (len(self.twins), *depths, *run.sweep.lengths), dtype=gradient.dtype, device=run.device
        )
        # A cell is the job of the rank that has its gradient, and a set of twins that of rank 0.
        self._numbers = np.arange(len(self.firsts)).reshape(run.sweep.grid)
        self.owners = np.zeros(len(self.firsts), int)
        for box, owner in zip(gradient.sweep.boxes, gradient.sweep.sharing.owners, strict=True):
            self.owners[self._within(box)] = owner
        self.owners[self.twins] = 0

    def _within(self, box: Region) -> np.ndarray:
        spans = zip(box, self._sweep.lengths, strict=True)
        return self._numbers[tuple(slice(lo // n, -(-hi // n)) for (lo, hi), n in spans)].ravel()

    def measure(self) -> Tensor:
        """The squared norm of each cell in this rank's blocks. Twins go into `twin_sums`."""
        run, transfer = self._run, self._run.shared.space.transfer
        squares = torch.zeros(len(self.firsts), dtype=torch.float64, device=run.device)
        maker = self._gradient.sweep
        for box in map(maker.box, maker.tiles_of(run.shared.ranks.rank)):
            numbers, values = self._within(box), self._by_cell(box)
            alone = self._rows[numbers] == len(self.twins)
            places, singles, twins, rows = (
                transfer.fetched(torch.from_numpy(part))
                for part in (
                    numbers[alone],
                    np.flatnonzero(alone),
                    np.flatnonzero(~alone),
                    self._rows[numbers[~alone]],
                )
            )
            squares[places] = (
                torch.linalg.vector_norm(values.flatten(1), dim=1)[singles].double() ** 2
            )
            self.twin_sums.index_add_(0, rows, values[twins])
        return squares

    def _by_cell(self, box: Region) -> Tensor:
        """The gradient in `box` as (cells, *depths, *lengths), with zeros beyond the map's edge."""
        values = self._gradient.layout.split(self._gradient.read([box]), box)
        values, lengths = values.movedim(self._axes, self._ends), self._sweep.lengths
        missing = [-(hi - lo) % n for (lo, hi), n in zip(box, lengths, strict=True)]
        values = F.pad(values, [n for more in missing[::-1] for n in (0, more)])
        for axis, length in zip(self._ends, lengths, strict=True):
            values = values.unflatten(axis, (-1, length)).movedim(axis - 1, len(lengths) + axis)
        return values.flatten(0, len(lengths) - 1)

    def seed(self, cell: int) -> Tensor:
        box, layout = self._sweep.box(cell), self._gradient.layout
        if (row := self._rows[cell]) == len(self.twins):
            return self._gradient.read([box])
        values = self.twin_sums[row]
        for axis, (lo, hi) in zip(self._ends, box, strict=True):
            values = values.narrow(axis, 0, hi - lo)
        return layout.join(values.movedim(self._ends, self._axes), box)


class _Batches:
    """A worker that recomputes cells of one shape together, and sums their weighted gradients."""

    def __init__(
        self, run: SweepRun, sample: Sample, smalls: Values, cells: _Cells, chances: np.ndarray
    ) -> None:
        self._run, self._sample = run, sample
        self._cells, self._chances = cells, chances
        self.sums = Backward(run, smalls, {}, None)
        self._differences: Values = {}

    def run_all(self, cells: list[int], signs: np.ndarray) -> set[int]:
        groups, size = defaultdict(list), self._sample.batch
        for cell in cells:
            groups[self._sample.kinds[cell], signs[cell]].append(cell)
        shared = self._run.shared
        for (_, sign), group in groups.items():
            for first in range(0, len(group), size):
                shared.allocator.make_room(self._run.sweep.tile_bytes)
                self._attempt(group[first : first + size], int(sign))
        shared.space.transfer.end_sweep()
        return set(self.sums.sums)

    def _attempt(self, cells: list[int], sign: int) -> None:
        try:
            batch, gradients = self._work(cells)
        except Exception as error:
            if not devices.is_out_of_memory(error):
                raise
            if len(cells) == 1:
                raise Error(
                    "Out of memory for one cell of the sampled backward pass. Stop what else uses "
                    "the device, or leave out backward_samples."
                ) from error
        else:
            self.sums.commit(batch, gradients)
            if sign:
                for index in gradients.keys() & self._run.weights:
                    part = sign * _sketch(gradients[index])
                    self._differences[index] = self._differences.get(index, 0) + part
            return self._run.shared.space.transfer.end_tile()
        for half in np.array_split(cells, 2):
            self._attempt(half.tolist(), sign)

    def _work(self, cells: list[int]) -> tuple[Batch, Values]:
        """The batch of these cells, and the gradients of its sources and weights."""
        run = self._run
        batch = run.program.batch([TileBox(run.sweep.box(cell)) for cell in cells])
        leaves, targets = run.record(batch, self.sums.smalls)
        weights = (1 / self._chances[cell] if self._chances[cell] else 0 for cell in cells)
        seeds = torch.cat([self._cells.seed(c) * w for c, w in zip(cells, weights, strict=True)])
        [result] = targets.values()
        return batch, gradients_of([(result, seeds)], leaves)

    def estimate(self, error: SamplingError, sums: Values, unsampled: float) -> None:
        """Add this step's variance to `error`. `unsampled` is the weighted mean of 1 - p."""
        whole = {index: _sketch(sums[index]) for index in sums if index in self._run.weights}
        if whole:
            parts = [self._differences.get(index, 0 * part) for index, part in whole.items()]
            self._run.shared.ranks.add_up(difference := torch.cat(parts))
            squared_norm = torch.cat([*whole.values()]).square().sum()
            error.variance += (unsampled * difference.square().sum()).nan_to_num(0, 0)
            error.squared_norm += squared_norm.nan_to_num(0, 0)


def _sketch(gradient: Tensor) -> Tensor:
    """A strided sample of the gradient's elements, scaled to about its norm."""
    step = (gradient.numel() // _SKETCHED) | 1
    step += 2 * (step % 3 == 0)  # or it would meet the same place of every 3 × 3 kernel
    return gradient.flatten()[::step].double() * math.sqrt(step)
