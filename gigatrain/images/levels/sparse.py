"""Levels that may lack tiles. A missing tile is computed from the next finer level."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gigatrain.images.reading.backend import Backend
from gigatrain.images.regions import Region, blocks_in, corner, lengths, slices
from gigatrain.images.storage.blocks import BlockImage, Level
from gigatrain.images.views.spatial import Resampled

_PART = 1024  # the side of the part of the finer level that is read at a time, in pixels


class SparseLevel(BlockImage):
    _empty: float = 0  # the value of pixels that were not scanned
    _finer: Resampled | None = None  # the next finer level, shrunk to this one's grid

    def _has_tiles(self, handle: Any, numbers: Sequence[range]) -> bool:
        """Whether the file stores any block in these ranges of block indices."""
        raise NotImplementedError

    def _scanned(self, region: Region) -> bool:
        """Whether this level or a finer one stores any of `region`. Nothing is decoded."""
        axes = zip(region, self._block_shape, strict=True)
        numbers = [range(lo // step, -(-hi // step)) for (lo, hi), step in axes]
        return self._has_tiles(self._file.handle(), numbers) or self._scanned_finer(region)

    def _scanned_finer(self, region: Region) -> bool:
        if self._finer is None:
            return False
        source = self._finer._source
        return not isinstance(source, SparseLevel) or source._scanned(self._finer._need(region))

    def _missing_block(self, number: tuple[int, ...]) -> np.ndarray:
        axes = zip(self._origin(number), self._block_shape, self.shape[1:], strict=True)
        region = tuple((at, min(at + step, size)) for at, step, size in axes)
        out = np.full((self.shape[0], *lengths(region)), self._empty, self.dtype)
        if (finer := self._finer) is None or not self._scanned_finer(region):
            return out
        for _, part in blocks_in(region, [max(int(_PART / taps.step), 1) for taps in finer._taps]):
            if self._scanned_finer(part):
                # `finer._read` would deadlock: its threads would wait for this thread's pool.
                need = finer._need(part)
                values = finer._compute(finer._source._read(need), need, part, Backend())
                out[slices(part, corner(region))] = values
        return out


def link_levels(
    levels: Sequence[Level], factors: Sequence[Sequence[float]], nearest: bool = False
) -> None:
    """Link each sparse level to the next finer one. `factors` are their downsampling factors."""
    for (fine, small), (coarse, large) in itertools.pairwise(zip(levels, factors, strict=True)):
        if isinstance(coarse, SparseLevel) and coarse.shape[0] == fine.shape[0]:
            steps = [a / b for a, b in zip(large, small, strict=True)]
            coarse._finer = Resampled(fine, coarse.shape[1:], steps, nearest)
