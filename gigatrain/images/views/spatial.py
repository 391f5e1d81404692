"""Resampled and warped views."""

import itertools
import math
import operator
from collections.abc import Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np

from gigatrain.images.image import Image, Mapped, value_range
from gigatrain.images.reading.backend import Backend
from gigatrain.images.reading.taps import Taps
from gigatrain.images.regions import Region, corner, lengths, slices

Fill = float | tuple[float, ...]  # one value for all channels, or one for each

_BITS = 10  # a warp's coordinates are fixed-point numbers with this many fractional bits
_CELLS = 2**18  # cells of the grid on which a warp looks up whether its source is blank
# An enlarged region is found to be uniform from its source, if it has this many times the pixels,
_ENLARGED = 3
_LOOKED_AT = 2**18  # and the source has at most this many there.


class Resampled(Mapped):
    """A view of `source` at another resolution, with `steps` source pixels per pixel.

    Pixel i is the source's mean from i * step to (i + 1) * step, widened to at least one pixel.
    That is an area average when shrinking, as pyramids are made, and linear when enlarging.
    With `nearest` it is the source's pixel under its centre. Beyond its edge the source repeats.
    """

    _workspace = 16

    def __init__(
        self, source: Image, extent: Sequence[int], steps: Sequence[float], nearest: bool = False
    ) -> None:
        super().__init__(source, (source.shape[0], *extent))
        self.spacing = source.spacing and tuple(
            a * b for a, b in zip(source.spacing, steps, strict=True)
        )
        sizes = zip(steps, source.shape[1:], strict=True)
        self._taps = [Taps(step, size, nearest) for step, size in sizes]

    def _need(self, region: Region) -> Region:
        return tuple(taps.need(*span) for taps, span in zip(self._taps, region, strict=True))

    def _blank(self, spans: Sequence[tuple[Any, Any]]) -> np.ndarray | None:
        if self.dtype.kind == "f" and any(taps.count > 1 for taps in self._taps):
            return None  # the average of a constant is rounded differently from place to place
        return self._source._blank(
            [
                (taps.of(lo)[0].min(0), taps.of(hi - 1)[0].max(0) + 1)
                for taps, (lo, hi) in zip(self._taps, map(np.asarray, spans), strict=True)
            ]
        )

    def _uniform(self, region: Region) -> np.ndarray | None:
        need, repeats = self._need(region), all(taps.count == 1 for taps in self._taps)
        pixels = math.prod(lengths(need))
        if not repeats or pixels > min(math.prod(lengths(region)) / _ENLARGED, _LOOKED_AT):
            return None
        values = self._source._read(need).reshape(self.shape[0], -1)
        return values[:, 0] if (values == values[:, :1]).all() else None

    def _compute(self, values: Any, have: Region, region: Region, backend: Backend) -> Any:
        source, dtype, averaged = values, np.result_type(self.dtype, np.float32), False
        for axis, (taps, span) in enumerate(zip(self._taps, region, strict=True)):
            if taps.count > 1:
                values, averaged = backend.weighted(values, taps, span, axis + 1, dtype), True
            elif taps.step != 1 or span != have[axis]:
                positions = backend.array(taps.within_need(*span)[0][0])
                values = backend.take(values, positions, axis + 1)
        return backend.rounded(values, source) if averaged and self.dtype.kind != "f" else values


def inverse_turn(order: Sequence[int], flips: Sequence[bool]) -> tuple[list[int], list[bool]]:
    back = [list(order).index(axis) for axis in range(len(order))]
    return back, [flips[axis] for axis in back]


class Warped(Mapped):
    """An affine transform of `source` about its centre, with `fill` where it has no pixels.

    `matrix` takes a pixel's offset from the centre to its offset in the source. Values are
    interpolated linearly, or with `nearest` not at all. The view may have an `extent` of its own,
    and its centre may lie elsewhere in the source.
    """

    _workspace = 80

    def __init__(
        self,
        source: Image,
        matrix: Any,
        nearest: bool,
        fill: Fill,
        extent: Sequence[int] | None = None,
        centre: Sequence[float] | None = None,
    ) -> None:
        super().__init__(source, extent and (source.shape[0], *extent))
        self._centre = centre or [(size - 1) / 2 for size in source.shape[1:]]
        self._matrix, self._nearest = np.array(matrix, float), nearest
        fills = np.broadcast_to(fill, self.shape[0])
        if self.dtype.kind != "f":
            fills = np.clip(fills.round(), *value_range(self.dtype))
        self._fill = fills.astype(self.dtype)

    def _terms(self, axis: int, positions: np.ndarray) -> np.ndarray:
        """The contribution of `positions` along one axis to each source coordinate.

        The terms are shaped to broadcast. They are fixed-point integers, so their sums are exact
        and the same in every region.
        """
        centre = (self.shape[axis + 1] - 1) / 2
        terms = np.outer(self._matrix[:, axis], np.asarray(positions) - centre)
        terms[axis] += self._centre[axis]
        shape = (-1 if other == axis else 1 for other in range(len(terms)))
        return np.rint(terms * 2**_BITS).astype(np.int64).reshape(len(terms), *shape)

    def _source_box(self, region: Region) -> Region:
        """The box of the source that the samples touch. It may reach beyond the source."""
        ends = [self._terms(k, np.array([lo, hi - 1])) for k, (lo, hi) in enumerate(region)]
        terms = np.stack([pair.reshape(len(region), 2) for pair in ends])
        lo, hi = terms.min(2).sum(0) >> _BITS, (terms.max(2).sum(0) >> _BITS) + 2
        return tuple(zip(lo.tolist(), hi.tolist(), strict=True))

    def _need(self, region: Region) -> Region:
        spans = zip(self._source_box(region), self._source.shape[1:], strict=True)
        return tuple((min(max(lo, 0), size), min(max(hi, 0), size)) for (lo, hi), size in spans)

    def _filled(self, region: Region, like: Any, backend: Backend) -> Any:
        out = backend.full((self.shape[0], *lengths(region)), self._fill[0].item(), like)
        for channel in np.flatnonzero(self._fill != self._fill[0]).tolist():
            out[channel] = backend.full(lengths(region), self._fill[channel].item(), like)
        return out

    def _compute(self, values: Any, have: Region, region: Region, backend: Backend) -> Any:
        if 0 in lengths(have):
            return self._filled(region, values, backend)
        box = self._source_box(region)
        padded = self._filled(box, values, backend)
        padded[slices(have, corner(box))] = values
        terms = [self._terms(k, np.arange(*span)) for k, span in enumerate(region)]
        coordinates = []
        for axis, (lo, _) in enumerate(box):
            terms[axis][axis] -= lo << _BITS
            # Axes that add nothing are left out, so an in-plane rotation is computed only once.
            parts = (t[axis] for k, t in enumerate(terms) if k == axis or self._matrix[axis, k])
            coordinates.append(reduce(operator.add, map(backend.array, parts)))
        return self._sampled(padded, coordinates, lengths(region), backend)

    def _sampled(self, values: Any, at: list[Any], extent: Sequence[int], backend: Backend) -> Any:
        """Sample `values` at the fixed-point coordinates `at`, which broadcast to `extent`."""
        flat = values.reshape(len(values), -1)
        strides = [math.prod(values.shape[axis + 2 :]) for axis in range(len(at))]
        whole = ((c + 2 ** (_BITS - 1) if self._nearest else c) >> _BITS for c in at)
        index = reduce(operator.add, map(operator.mul, whole, strides)).reshape(-1)

        def taken(offset: int) -> Any:
            return backend.take(flat[:, offset:], index, 1).reshape(-1, *extent)

        if self._nearest:
            return taken(0)
        dtype = np.result_type(self.dtype, np.float32)
        shares = [backend.floats(c & (2**_BITS - 1), dtype) / 2**_BITS for c in at]

        def blend(axis: int, offset: int) -> Any:
            if axis == len(at):
                return backend.floats(taken(offset), dtype)
            near, far = blend(axis + 1, offset), blend(axis + 1, offset + strides[axis])
            far -= near  # in this form a constant stays exact
            far *= shares[axis]
            far += near
            return far

        return blend(0, 0) if self.dtype.kind == "f" else backend.rounded(blend(0, 0), values)

    @cached_property
    def _cells(self) -> tuple[int, np.ndarray, bool] | None:
        """A coarse grid over the source, or None if nothing is blank.

        Returns its step, the summed-area table of its cells that are not blank, and whether
        `fill` equals the source's background.
        """
        extent = self._source.shape[1:]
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
        return step, counts, bool((constant.ravel() == self._fill).all())

    def _blank(self, spans: Sequence[tuple[Any, Any]]) -> np.ndarray | None:
        if self._cells is None:
            return None
        step, counts, fill_is_blank = self._cells
        ends = [(self._terms(k, lo), self._terms(k, hi - 1)) for k, (lo, hi) in enumerate(spans)]
        lo = reduce(np.add, (np.minimum(*pair) for pair in ends)) >> _BITS
        hi = (reduce(np.add, (np.maximum(*pair) for pair in ends)) >> _BITS) + 2
        extent = np.reshape(self._source.shape[1:], (-1, *[1] * len(spans)))
        edges = lo.clip(0, extent) // step, -(-hi.clip(0, extent) // step)
        foreground = sum(
            (-1) ** sum(sides) * counts[*(edges[side][axis] for axis, side in enumerate(sides))]
            for sides in itertools.product((0, 1), repeat=len(spans))
        )
        return (foreground == 0) & (fill_is_blank | ((lo >= 0) & (hi <= extent)).all(0))
