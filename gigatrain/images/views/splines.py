"""Views that are resized by spline interpolation, or padded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from gigatrain.images.image import Image, View
from gigatrain.images.reading.backend import Backend
from gigatrain.images.regions import Region, corner, lengths, slices
from gigatrain.images.views.spatial import Fill

_POLE = math.sqrt(3) - 2  # by this factor, a pixel's weight in a cubic spline falls at each step
_REACH = 11  # pixels to each side, beyond which that weight is below a millionth


def _cubic(distances: np.ndarray) -> np.ndarray:
    """The cubic spline that is 1 at a pixel and 0 at all others. It is a sum of B-splines."""
    knots = np.floor(distances) + np.arange(-1, 3).reshape(4, 1, 1)
    away = abs(distances - knots)
    basis = ((2 - away) ** 3 - 4 * (1 - away).clip(0) ** 3) / 6
    return (math.sqrt(3) * _POLE ** abs(knots) * basis).sum(0)


@dataclass(frozen=True)
class SplineTaps:
    """The filter that resizes an axis from `size` to `length` pixels. Edge pixels repeat.

    A spline's `order` is 0 for the nearest pixel, 1 for linear, or 3 for cubic.
    """

    size: int
    length: int
    order: int

    def _of(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Source positions and their weights, each of shape (taps, pixels)."""
        places = self.size / self.length * (pixels + 0.5) - 0.5
        if self.order == 0:
            positions, weights = np.floor(places + 0.5)[None], np.ones((1, len(pixels)))
        else:
            reach = _REACH if self.order == 3 else 1
            positions = np.floor(places) + np.arange(1 - reach, 1 + reach)[:, None]
            weights = _cubic(places - positions) if self.order == 3 else 1 - abs(places - positions)
        weights = (weights / weights.sum(0)).astype(np.float32)
        return positions.astype(int).clip(0, self.size - 1), weights

    @lru_cache(maxsize=256)  # noqa: B019  (the pieces of an image share their rows and columns)
    def need(self, lo: int, hi: int) -> tuple[int, int]:
        positions = self._of(np.array([lo, hi - 1]))[0]
        return int(positions.min()), int(positions.max()) + 1

    def within_need(self, lo: int, hi: int) -> tuple[np.ndarray, np.ndarray]:
        positions, weights = self._of(np.arange(lo, hi))
        return positions - self.need(lo, hi)[0], weights


class Interpolated(View):
    """`source` resized to `extent`, in float32, with a spline of the given order along each axis.

    It is `scipy.ndimage.zoom` with `grid_mode=True` and `mode="nearest"`. Unlike `Resampled`, it
    does not average when it shrinks.
    """

    def __init__(self, source: Image, extent: Sequence[int], orders: Sequence[int]) -> None:
        super().__init__(source, (source.shape[0], *extent), np.float32)
        axes = enumerate(zip(source.shape[1:], extent, orders, strict=True))
        self._taps = {k: SplineTaps(a, b, order) for k, (a, b, order) in axes if a != b}
        self.spacing = source.spacing and tuple(
            step * a / b
            for step, a, b in zip(source.spacing, source.shape[1:], extent, strict=True)
        )

    def _read(self, region: Region) -> np.ndarray:
        need = (self._taps[k].need(*s) if k in self._taps else s for k, s in enumerate(region))
        values = self._source._read(tuple(need)).astype(np.float32, copy=False)
        for axis, taps in self._taps.items():
            values = Backend().weighted(values, taps, region[axis], axis + 1, self.dtype)
        return values


class Padded(View):
    """`source` at `start` in a larger `extent`, with `fill` around it."""

    def __init__(
        self, source: Image, start: Sequence[int], extent: Sequence[int], fill: Fill
    ) -> None:
        super().__init__(source, (source.shape[0], *extent))
        self._start, self._fill = tuple(start), np.reshape(fill, (-1, *[1] * len(extent)))

    def _read(self, region: Region) -> np.ndarray:
        axes = list(zip(region, self._start, self._source.shape[1:], strict=True))
        inside = tuple((max(lo, at), min(hi, at + size)) for (lo, hi), at, size in axes)
        need = tuple((max(lo - at, 0), min(hi - at, size)) for (lo, hi), at, size in axes)
        if inside == tuple(region):
            return self._source._read(need)
        out = np.full((self.shape[0], *lengths(region)), self._fill, self.dtype)
        if min(lengths(inside)) > 0:
            out[slices(inside, corner(region))] = self._source._read(need)
        return out
