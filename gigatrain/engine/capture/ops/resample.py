"""Interpolation and other resampling, one axis at a time and in absolute coordinates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gigatrain.engine.capture.ops.pad import by_axis
from gigatrain.engine.capture.ops.table import NotLocal, Site, rule
from gigatrain.engine.capture.ops.window import aligned, field_to_enlarge
from gigatrain.engine.ir.geometry import Enlarge, Reach, Span
from gigatrain.engine.ir.graph import Cost, FieldOp, Work, wide
from gigatrain.engine.ir.layout import Region

_HALOS = {"nearest": 0, "nearest-exact": 0, "linear": 1, "cubic": 2}
_FEW_TAPS = 9  # up to this many taps are added one by one, and more are gathered at once


@dataclass(frozen=True)
class Taps(Reach):
    """A resampling along one axis, in which each output is a weighted sum of a few inputs."""

    size: int
    length: int  # of the output
    mode: str
    scale: float = 0  # inputs per output
    corners: bool = False
    antialias: bool = False

    @cached_property
    def table(self) -> tuple[np.ndarray, np.ndarray]:
        """Input positions and their weights, each of shape (outputs, taps)."""
        i = np.arange(self.length)[:, None]
        if self.mode == "bins":
            start, stop = self.bins
            return _ragged(start[:, None], stop[:, None], np.ones_like)
        if self.antialias:
            return self._antialiased(i)
        if self.mode.startswith("nearest"):
            # In float32, as in PyTorch's backward for every dtype.
            centres = (i + 0.5 * (self.mode != "nearest")).astype(np.float32)
            positions, weights = np.floor(centres * np.float32(self.scale)), np.ones(i.shape)
        else:
            x = i * self.scale if self.corners else (i + 0.5) * self.scale - 0.5
            halo = _HALOS[self.mode]
            x = np.maximum(x, 0) if self.mode == "linear" else x
            positions = np.floor(x) + np.arange(1 - halo, halo + 1)
            weights = self._kernel(positions - x, -0.75)
            if self.mode == "linear" and self.scale == 1 and self.length == self.size:
                positions = np.hstack([i, i])  # PyTorch reads no neighbour, which may be NaN
        return positions.astype(np.int64).clip(0, self.size - 1), weights

    def _kernel(self, offsets: np.ndarray, a: float) -> np.ndarray:
        """The weights of a triangle filter, or of Keys' cubic filter with the parameter `a`."""
        d = np.abs(offsets)
        if self.mode == "linear":
            return np.maximum(1 - d, 0)
        near, far = ((a + 2) * d - a - 3) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
        return np.where(d <= 1, near, far * (d < 2))

    def _antialiased(self, i: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The table for antialiasing, whose kernel is stretched and ends at the image's edge."""
        if self.scale == 1 and self.length == self.size:
            return i, np.ones(i.shape)
        stretch, centres = max(self.scale, 1), (i + 0.5) * self.scale
        radius = _HALOS[self.mode] * stretch
        start = np.maximum((centres - radius + 0.5).astype(np.int64), 0)
        stop = np.minimum((centres + radius + 0.5).astype(np.int64), self.size)
        return _ragged(start, stop, lambda at: self._kernel((at - centres + 0.5) / stretch, -0.5))

    @property
    def bins(self) -> tuple[np.ndarray, np.ndarray]:
        i = np.arange(self.length)
        return i * self.size // self.length, -(-(i + 1) * self.size // self.length)

    @property
    def is_ambiguous(self) -> bool:
        """Whether PyTorch's kernels may disagree with each other about this resampling."""
        # Some take a short cut for an output once or twice as long, and ignore the scale.
        short_cuts = (self.size,) if self.antialias else (self.size, 2 * self.size)
        if self.length in short_cuts and not self.corners:
            return self.scale != self.size / self.length
        if not self.mode.startswith("nearest"):
            return False
        exact = (np.arange(self.length) + 0.5 * (self.mode != "nearest")) * self.scale
        others = np.floor(np.stack([exact + 1e-9, exact.astype(np.float32)])).clip(0, self.size - 1)
        return bool((others != self.table[0][:, 0]).any())

    def need(self, lo: Any, hi: Any) -> Span:
        positions = self.table[0]
        return positions[lo, 0], positions[hi - 1, -1] + 1


def _ragged(
    start: np.ndarray, stop: np.ndarray, weigh: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """A table whose rows run from `start` to `stop`, with weights that sum to one.

    A short row repeats its last tap, and divides that one's weight among the repeats. A weight of
    zero would turn an infinite pixel into NaN.
    """
    positions = np.minimum(start + np.arange((stop - start).max()), stop - 1)
    last = positions == stop - 1
    weights = weigh(positions) / np.where(last, last.sum(1, keepdims=True), 1)
    return positions, weights / weights.sum(1, keepdims=True)


@dataclass(eq=False)
class Resample(FieldOp):
    dim: int
    axis: int
    largest: bool  # take the largest tap instead of the sum
    reach: tuple[Any, ...]
    cost: Cost

    def run(
        self, tiles: Sequence[Tensor], smalls: Sequence[Tensor], need: Region, region: Region
    ) -> Tensor:
        x, dim = tiles[0], self.dim
        positions, weights = (t[slice(*region[self.axis])] for t in self.reach[self.axis].table)
        index = torch.from_numpy(positions - need[self.axis][0]).to(x.device, non_blocking=True)
        if self.largest:
            taps = x.index_select(dim, index.flatten()).unflatten(dim, index.shape)
            return taps.max(dim).values
        if index.shape[1] == 1:
            return x.index_select(dim, index[:, 0])
        factors = torch.from_numpy(weights.T).to(x.device, wide(x.dtype), non_blocking=True)
        factors = factors.reshape(*factors.shape, *[1] * (-dim - 1))
        if len(factors) > _FEW_TAPS:
            taps = x.index_select(dim, index.T.flatten()).unflatten(dim, index.T.shape)
            return (taps * factors).sum(dim - 1).to(x.dtype)
        out = x.index_select(dim, index[:, 0]) * factors[0]
        for tap in range(1, len(factors)):
            out = out.addcmul_(x.index_select(dim, index[:, tap]), factors[tap])
        return out.to(x.dtype)


def resample(site: Site, x: Tensor, taps: Sequence[Taps], largest: bool = False) -> Tensor:
    axes = site.axes(x, len(taps))
    x = x.to(site.out.dtype)
    # The last axis first: among equal values, PyTorch's maximum is the first in row order.
    for dim in range(-1, -len(taps) - 1, -1):
        shape = list(x.shape)
        shape[dim] = taps[dim].length
        layout = site.field(x).resized(tuple(shape))
        size = layout.depth * wide(x.dtype).itemsize
        width = taps[dim].table[0].shape[1]
        copies = width if largest else 2 * width if width > _FEW_TAPS else 2 * (width > 1)
        # Each tap is picked and weighted. Backward scatters it into zeros as large as the input.
        shrink, weighted = x.shape[dim] / shape[dim], width > 1
        passes = 2 + 2.5 * weighted, 1 + 3 * shrink + weighted * (2 + 1.5 * shrink)
        cost = Cost(
            work=Work(size * width * passes[0], size * width * passes[1], 2 * width, 4 * width),
            saves_inputs=(),
            saved_bytes=8 * layout.depth * largest,
            temporary_bytes=size * copies,
        )
        reach = by_axis(site.rank, [axes[dim]], [taps[dim]])
        op = Resample(dim, axes[dim], largest, reach, cost)
        x = site.emit(op, site.new(shape, x.dtype, x), [x], layout=layout)
    return x


@rule(F.interpolate, grows=True)
def interpolate(
    site: Site,
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    sizes, lengths = input.shape[2:], site.out.shape[2:]
    kind = mode.removeprefix("bi").removeprefix("tri")
    if mode == "area" and site.layout(input):
        return getattr(F, f"adaptive_avg_pool{len(sizes)}d")(input, lengths)
    if kind not in _HALOS or (not input.is_floating_point() and _HALOS[kind]):
        raise NotLocal("has no rule for tiles with these arguments")
    x = field_to_enlarge(site, input)
    if align_corners:
        scales = [(n - 1) / (m - 1) if m > 1 else 0 for n, m in zip(sizes, lengths, strict=True)]
    elif scale_factor is None or recompute_scale_factor:
        scales = [n / m for n, m in zip(sizes, lengths, strict=True)]
    else:
        many = isinstance(scale_factor, (tuple, list))
        scales = [1 / float(s) for s in (scale_factor if many else [scale_factor] * len(sizes))]

    # Coordinates are exact at these factors, so PyTorch's faster kernel can run on the tile.
    plain = not (align_corners or antialias)
    exact = plain and all(scale in (1, 1 / 2, 1 / 4, 1 / 8) for scale in scales)
    never_ambiguous = exact if scale_factor and not recompute_scale_factor else _HALOS[kind]
    site.builder.graph.rules_depend_on_size |= not (never_ambiguous or align_corners)
    if exact:
        factors = [round(1 / scale) for scale in scales]
        reaches = [Enlarge(n, f, _HALOS[kind]) for n, f in zip(sizes, factors, strict=True)]
        steps = tuple(map(float, factors))
        return aligned(site, x, reaches, lambda t: F.interpolate(t[0], None, steps, mode))

    corners = bool(align_corners)
    axes = zip(sizes, lengths, scales, strict=True)
    taps = [Taps(n, m, kind, scale, corners, antialias) for n, m, scale in axes]
    result = resample(site, x, taps)
    site.builder.graph.own_rules |= any(tap.is_ambiguous for tap in taps)
    return result
