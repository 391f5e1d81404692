"""Images computed from other images, region by region."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gigatrain.images.image import Image, Region, blocks_in, corner, lengths, slices

_CHUNK = 2**20  # source pixels resampled at a time


class Resampled(Image):
    """Pixel i is the mean of the source from i * step to (i + 1) * step, and at least one wide.

    That is an area average when shrinking, as pyramids are made, and linear when enlarging.
    """

    def __init__(self, source: Image, extent: Sequence[int], steps: Sequence[float]) -> None:
        spacing = source.spacing and tuple(
            a * b for a, b in zip(source.spacing, steps, strict=True)
        )
        super().__init__(source._name, (source.shape[0], *extent), source.dtype, spacing)
        self._source, self._steps = source, tuple(steps)

    def _taps(self, axis: int, lo: int, hi: int) -> tuple[np.ndarray, np.ndarray]:
        """Source positions and their weights, each of shape (taps, pixels)."""
        step = self._steps[axis]
        width = max(step, 1)
        start = (np.arange(lo, hi) + 0.5) * step - width / 2
        positions = np.floor(start) + np.arange(math.ceil(width) + 1)[:, None]
        overlap = np.minimum(positions + 1, start + width) - np.maximum(positions, start)
        weights = (overlap.clip(0) / width).astype(np.float32)
        used = weights.any(1)
        return positions.astype(int).clip(0, self._source.shape[axis + 1] - 1)[used], weights[used]

    def _read(self, region: Region) -> np.ndarray:
        if set(self._steps) == {1} and self.shape == self._source.shape:
            return self._source._read(region)
        out = np.empty((self.shape[0], *lengths(region)), self.dtype)
        side = _CHUNK ** (1 / len(region))
        for _, part in blocks_in(region, [math.ceil(side / max(s, 1)) for s in self._steps]):
            taps = [self._taps(axis, *span) for axis, span in enumerate(part)]
            values = self._source._read(tuple((int(p.min()), int(p.max()) + 1) for p, _ in taps))
            for axis, (positions, weights) in enumerate(taps, start=1):
                shape = (-1, *[1] * (values.ndim - axis - 1))
                pairs = zip(positions - positions.min(), weights, strict=True)
                values = sum(values.take(at, axis) * w.reshape(shape) for at, w in pairs)  # type: ignore[assignment]
            out[slices(part, corner(region))] = (
                values if self.dtype.kind == "f" else np.rint(values)
            )
        return out


class Turned(Image):
    """Axis k of the view is axis `order[k]` of the source, reversed where `flips[k]`."""

    def __init__(self, source: Image, order: Sequence[int], flips: Sequence[bool]) -> None:
        shape = (source.shape[0], *(source.shape[axis + 1] for axis in order))
        spacing = source.spacing and tuple(source.spacing[axis] for axis in order)
        super().__init__(source._name, shape, source.dtype, spacing)
        self._source, self._order, self._flips = source, tuple(order), tuple(flips)

    def _in_source(self, region: Region) -> Region:
        spans = [
            (size - hi, size - lo) if flip else (lo, hi)
            for (lo, hi), size, flip in zip(region, self.shape[1:], self._flips, strict=True)
        ]
        return tuple(spans[self._order.index(axis)] for axis in range(len(spans)))

    def _blank(self, spans: Sequence[tuple[Any, Any]]) -> np.ndarray | None:
        blank = self._source._blank(self._in_source(tuple(spans)))
        return None if blank is None else blank.transpose(self._order)

    def _read(self, region: Region) -> np.ndarray:
        values = self._source._read(self._in_source(region))
        values = values.transpose(0, *(axis + 1 for axis in self._order))
        flipped = [axis + 1 for axis, flip in enumerate(self._flips) if flip]
        return np.ascontiguousarray(np.flip(values, flipped))


class Cropped(Image):
    def __init__(self, source: Image, region: Region) -> None:
        shape = (source.shape[0], *lengths(region))
        super().__init__(source._name, shape, source.dtype, source.spacing)
        self._source, self._corner = source, corner(region)

    def _in_source(self, region: Region) -> Region:
        return tuple((lo + at, hi + at) for (lo, hi), at in zip(region, self._corner, strict=True))

    def _read(self, region: Region) -> np.ndarray:
        return self._source._read(self._in_source(region))
