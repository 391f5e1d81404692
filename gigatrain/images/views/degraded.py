"""Views that imitate a worse scan. A pixel's value never depends on the region that is read."""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from statistics import NormalDist
from typing import Any

import numpy as np

from gigatrain.images.image import Image, Mapped, value_range
from gigatrain.images.reading.backend import Backend
from gigatrain.images.regions import Region, lengths
from gigatrain.images.views.spatial import Resampled

_REACH = 3  # the radius of a blur, in standard deviations
_LEVELS = 2**12
_QUANTILES = np.array([NormalDist().inv_cdf((k + 0.5) / _LEVELS) for k in range(_LEVELS)])
_MULTIPLIERS = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D  # odd, and with well-mixed bits


class _FloatView(Mapped):
    """A view that computes in floats, and returns the source's dtype."""

    _workspace = 32

    def _compute(self, values: Any, have: Region, region: Region, backend: Backend) -> Any:
        dtype = np.result_type(self.dtype, np.float32)
        result = self._changed(backend.floats(values, dtype), have, region, backend, dtype)
        if self.dtype.kind == "f":
            return result
        return backend.rounded(result.clip(*map(float, value_range(self.dtype))), values)

    def _changed(
        self, values: Any, have: Region, region: Region, backend: Backend, dtype: np.dtype
    ) -> Any:
        raise NotImplementedError


class Blurred(_FloatView):
    """A Gaussian blur, with a standard deviation in pixels for each axis. Edge pixels repeat."""

    def __init__(self, source: Image, deviations: Sequence[float]) -> None:
        super().__init__(source)
        self._kernels = []
        for deviation in deviations:
            radius = int(_REACH * deviation + 0.5)
            weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / (deviation or 1)) ** 2)
            self._kernels.append((weights / weights.sum()).tolist())

    def _need(self, region: Region) -> Region:
        axes = zip(region, self._kernels, self.shape[1:], strict=True)
        return tuple(
            (max(lo - len(k) // 2, 0), min(hi + len(k) // 2, n)) for (lo, hi), k, n in axes
        )

    def _changed(
        self, values: Any, have: Region, region: Region, backend: Backend, dtype: np.dtype
    ) -> Any:
        for axis, kernel in enumerate(self._kernels):
            (lo, hi), (first, stop), radius = region[axis], have[axis], len(kernel) // 2
            places = np.arange(lo - radius, hi + radius).clip(first, stop - 1) - first
            wide, before = backend.take(values, backend.array(places), axis + 1), [slice(None)]
            terms = (
                wide[*before * (axis + 1), k : k + hi - lo] * weight
                for k, weight in enumerate(kernel)
            )
            values = reduce(operator.iadd, terms)
        return values


class Perturbed(_FloatView):
    """A view of `source * gain + offset` plus Gaussian noise, with parameters for each channel."""

    def __init__(self, source: Image, gain: Any, offset: Any, noise: Any, seed: int) -> None:
        super().__init__(source)
        self._numbers, self._seed = np.array([gain, offset, noise], float), seed

    def _changed(
        self, values: Any, have: Region, region: Region, backend: Backend, dtype: np.dtype
    ) -> Any:
        numbers = self._numbers.astype(dtype).reshape(3, -1, *[1] * len(region))
        gain, offset, noise = backend.array(numbers)
        values = values * gain + offset
        if self._numbers[2].any():
            quantiles = backend.array(_QUANTILES.astype(dtype))
            normal = backend.take(quantiles, self._levels(region, backend).reshape(-1), 0)
            values += normal.reshape(-1, *lengths(region)) * noise
        return values

    def _levels(self, region: Region, backend: Backend) -> Any:
        """A pseudo-random quantile index for each value, hashed from its position in the image."""
        spans = np.ix_(*(np.arange(*span) for span in ((0, self.shape[0]), *region)))
        steps = (backend.array(at * math.prod(self.shape[k + 1 :])) for k, at in enumerate(spans))
        bits = reduce(operator.add, steps, self._seed)
        for multiplier in _MULTIPLIERS:
            bits *= multiplier
            bits ^= bits >> 32
        return bits & (_LEVELS - 1)


def coarsened(image: Image, steps: Sequence[float]) -> Image:
    """Simulate a lower resolution: shrink `image` by `steps`, and enlarge it again."""
    extent = image.shape[1:]
    small = [math.ceil(size / step) for size, step in zip(extent, steps, strict=True)]
    result = Resampled(Resampled(image, small, steps), extent, [1 / step for step in steps])
    result.spacing = image.spacing
    return result
