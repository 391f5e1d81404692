"""Images computed from other images, region by region."""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np

from gigatrain.images.image import (
    Image,
    Region,
    View,
    blocks_in,
    corner,
    lengths,
    slices,
    value_range,
)

_CHUNK = 2**20  # source pixels resampled at a time
_BITS = 10  # a warp places its samples in subpixels, of which a pixel has 2 to this power
_BAND = 2**14  # pixels that a warp interpolates at a time, so that they stay in the CPU's cache
_CELLS = 2**18  # in which a warp knows whether its source is blank


class Resampled(View):
    """Pixel i is the mean of the source from i * step to (i + 1) * step, and at least one wide.

    That is an area average when shrinking, as pyramids are made, and linear when enlarging.
    With `nearest` it is the source's pixel under its centre. Beyond its edge the source repeats.
    """

    def __init__(
        self, source: Image, extent: Sequence[int], steps: Sequence[float], nearest: bool = False
    ) -> None:
        super().__init__(source, (source.shape[0], *extent))
        self.spacing = source.spacing and tuple(
            a * b for a, b in zip(source.spacing, steps, strict=True)
        )
        self._steps, self._nearest = tuple(steps), nearest

    def _taps(self, axis: int, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Source positions and their weights, each of shape (taps, pixels)."""
        step, last = self._steps[axis], self._source.shape[axis + 1] - 1
        if self._nearest:
            positions = ((pixels + 0.5) * step).astype(int).clip(0, last)[None]
            return positions, np.ones(positions.shape, np.float32)
        width = max(step, 1)
        start = (pixels + 0.5) * step - width / 2
        positions = np.floor(start) + np.arange(math.ceil(width) + 1)[:, None]
        overlap = np.minimum(positions + 1, start + width) - np.maximum(positions, start)
        weights = (overlap.clip(0) / width).astype(np.float32)
        used = weights.any(1)
        # Taps without weight look at the first, so that they bring in no NaN from further away.
        positions = np.where(weights > 0, positions, positions[0])
        return positions.astype(int).clip(0, last)[used], weights[used]

    def _blank(self, spans: Sequence[tuple[Any, Any]]) -> np.ndarray | None:
        same = set(self._steps) == {1}
        if self.dtype.kind == "f" and not (self._nearest or same):
            return None  # the average of a constant is rounded differently from place to place
        return self._source._blank(
            [
                (self._taps(axis, lo)[0].min(0), self._taps(axis, hi - 1)[0].max(0) + 1)
                for axis, (lo, hi) in enumerate(np.asarray(span) for span in spans)
            ]
        )

    def _read(self, region: Region) -> np.ndarray:
        if set(self._steps) == {1} and self.shape == self._source.shape:
            return self._source._read(region)
        out = np.empty((self.shape[0], *lengths(region)), self.dtype)
        side = (_CHUNK / max(self.shape[0] // 4, 1)) ** (1 / len(region))
        for _, part in blocks_in(region, [math.ceil(side / max(s, 1)) for s in self._steps]):
            taps = [self._taps(axis, np.arange(*span)) for axis, span in enumerate(part)]
            values = self._source._read(tuple((int(p.min()), int(p.max()) + 1) for p, _ in taps))
            for axis, (positions, weights) in enumerate(taps, start=1):
                positions = positions - positions.min()
                if self._nearest:
                    values = values.take(positions[0], axis)
                    continue
                shape = (-1, *[1] * (values.ndim - axis - 1))
                pairs = zip(positions, weights, strict=True)
                values = sum(values.take(at, axis) * w.reshape(shape) for at, w in pairs)  # type: ignore[assignment]
            exact = self._nearest or self.dtype.kind == "f"
            out[slices(part, corner(region))] = values if exact else np.rint(values)
        return out


class Turned(View):
    """Axis k of the view is axis `order[k]` of the source, reversed where `flips[k]`."""

    def __init__(self, source: Image, order: Sequence[int], flips: Sequence[bool]) -> None:
        super().__init__(source, (source.shape[0], *(source.shape[axis + 1] for axis in order)))
        self.spacing = source.spacing and tuple(source.spacing[axis] for axis in order)
        self._order, self._flips = tuple(order), tuple(flips)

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
        return np.ascontiguousarray(np.flip(values, tuple(flipped)))


def inverse_turn(order: Sequence[int], flips: Sequence[bool]) -> tuple[list[int], list[bool]]:
    back = [list(order).index(axis) for axis in range(len(order))]
    return back, [flips[axis] for axis in back]


class Cropped(View):
    def __init__(self, source: Image, region: Region) -> None:
        super().__init__(source, (source.shape[0], *lengths(region)))
        self._corner = corner(region)

    def _blank(self, spans: Sequence[tuple[Any, Any]]) -> np.ndarray | None:
        return self._source._blank(self._in_source(tuple(spans)))

    def _in_source(self, region: Region) -> Region:
        return tuple((lo + at, hi + at) for (lo, hi), at in zip(region, self._corner, strict=True))

    def _read(self, region: Region) -> np.ndarray:
        return self._source._read(self._in_source(region))


class Warped(View):
    """`source` turned, scaled or sheared about its centre, with `fill` where it has no pixels.

    `matrix` takes a pixel's offset from the centre to its offset in the source. Values are
    interpolated linearly, or with `nearest` not at all.
    """

    def __init__(self, source: Image, matrix: Any, nearest: bool, fill: float) -> None:
        super().__init__(source)
        self._matrix, self._nearest = np.array(matrix, float), nearest
        if self.dtype.kind != "f":
            fill = np.clip(round(fill), *value_range(self.dtype))
        self._fill = self.dtype.type(fill)

    def _terms(self, axis: int, positions: np.ndarray) -> np.ndarray:
        """What positions along one axis add to each source coordinate, shaped to broadcast.

        They are whole subpixels, so their sums are exact and the same in every region.
        """
        centre = (self.shape[axis + 1] - 1) / 2
        terms = np.outer(self._matrix[:, axis], np.asarray(positions) - centre)
        terms[axis] += centre
        shape = (-1 if other == axis else 1 for other in range(len(terms)))
        return np.rint(terms * 2**_BITS).astype(np.int64).reshape(len(terms), *shape)

    def _read(self, region: Region) -> np.ndarray:
        out = np.empty((self.shape[0], *lengths(region)), self.dtype)
        side = _CHUNK ** (1 / len(region)) / max(np.abs(self._matrix).sum(1).max(), 1)
        for _, part in blocks_in(region, [math.ceil(side)] * len(region)):
            first, *others = (self._terms(k, np.arange(*span)) for k, span in enumerate(part))
            rest = reduce(np.add, others)
            flat = [terms.reshape(len(part), -1) for terms in (first, rest)]
            lo = (flat[0].min(1) + flat[1].min(1)) >> _BITS
            hi = ((flat[0].max(1) + flat[1].max(1)) >> _BITS) + 2
            values = self._padded(tuple(zip(lo.tolist(), hi.tolist(), strict=True)))
            first -= (lo << _BITS).reshape(-1, *[1] * len(part))
            target, rows = out[slices(part, corner(region))], max(_BAND // rest[0].size, 1)
            for row in range(0, first.shape[1], rows):
                at = first[:, row : row + rows] + rest
                target[:, row : row + rows] = self._sampled(values, at)
        return out

    def _sampled(self, values: np.ndarray, at: np.ndarray) -> np.ndarray:
        """`values` at coordinates in subpixels."""
        flat = values.reshape(len(values), -1)
        strides = [math.prod(values.shape[axis + 2 :]) for axis in range(len(at))]
        whole = (at + 2 ** (_BITS - 1) if self._nearest else at) >> _BITS
        index = reduce(np.add, (w * stride for w, stride in zip(whole, strides, strict=True)))
        if self._nearest:
            return flat.take(index, 1)
        dtype = np.result_type(self.dtype, np.float32)
        shares = (at & (2**_BITS - 1)).astype(dtype) / 2**_BITS

        def blend(axis: int, offset: int) -> np.ndarray:
            if axis == len(at):
                return flat.take(index + offset, 1).astype(dtype, copy=False)
            near, far = blend(axis + 1, offset), blend(axis + 1, offset + strides[axis])
            return near + (far - near) * shares[axis]  # in this form a constant stays exact

        return blend(0, 0) if self.dtype.kind == "f" else np.rint(blend(0, 0))

    def _padded(self, box: Region) -> np.ndarray:
        values = np.full((self.shape[0], *lengths(box)), self._fill, self.dtype)
        inside = tuple(
            (max(lo, 0), min(hi, size)) for (lo, hi), size in zip(box, self.shape[1:], strict=True)
        )
        if min(lengths(inside)) > 0:
            values[slices(inside, corner(box))] = self._source._read(inside)
        return values

    @cached_property
    def _cells(self) -> tuple[int, np.ndarray, bool] | None:
        """A grid over the source: its step, the count of cells that are not blank before each
        corner, and whether `fill` is the source's constant."""
        extent = self.shape[1:]
        step = max(math.ceil((math.prod(extent) / _CELLS) ** (1 / len(extent))), 4)
        starts = [np.arange(0, size, step) for size in extent]
        blank = self._source._blank(
            [(at, np.minimum(at + step, size)) for at, size in zip(starts, extent, strict=True)]
        )
        if blank is None or not blank.any():
            return None
        first = np.unravel_index(blank.argmax(), blank.shape)
        constant = self._source._read(tuple((int(i) * step, int(i) * step + 1) for i in first))
        counts = np.pad(~blank, (1, 0)).astype(np.int32)
        for axis in range(counts.ndim):
            np.cumsum(counts, axis, out=counts)
        return step, counts, bool((constant == self._fill).all())

    def _blank(self, spans: Sequence[tuple[Any, Any]]) -> np.ndarray | None:
        if self._cells is None:
            return None
        step, counts, fill_is_blank = self._cells
        ends = [(self._terms(k, lo), self._terms(k, hi - 1)) for k, (lo, hi) in enumerate(spans)]
        lo = reduce(np.add, (np.minimum(*pair) for pair in ends)) >> _BITS
        hi = (reduce(np.add, (np.maximum(*pair) for pair in ends)) >> _BITS) + 2
        extent = np.reshape(self.shape[1:], (-1, *[1] * len(spans)))
        edges = lo.clip(0, extent) // step, -(-hi.clip(0, extent) // step)
        found = sum(
            (-1) ** sum(sides) * counts[*(edges[side][axis] for axis, side in enumerate(sides))]
            for sides in itertools.product((0, 1), repeat=len(spans))
        )
        return (found == 0) & (fill_is_blank | ((lo >= 0) & (hi <= extent)).all(0))
