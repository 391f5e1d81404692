"""The lazy image that every format and view is."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gigatrain.errors import Error
from gigatrain.units import format_shape

if TYPE_CHECKING:
    import torch

# A half-open interval per spatial axis: inside the image, and not empty.
Region = tuple[tuple[int, int], ...]


class Image:
    """An image that is read by region. A pixel's value never depends on the region asked for.

    Attributes:
        shape: (C, H, W).
        dtype: the NumPy dtype of its values.
        spacing: millimetres per pixel along each spatial axis, or None if unknown.

    `image[:, y0:y1, x0:x1]` is a NumPy array. Any thread or process may read.
    """

    _foreground_share = 1.0

    def __init__(
        self, name: str, shape: Sequence[int], dtype: Any, spacing: tuple[float, ...] | None
    ) -> None:
        self.shape = tuple(map(int, shape))
        self.dtype = np.dtype(dtype)
        self.spacing = spacing
        self._name = name

    def __repr__(self) -> str:
        return f"<Image {self._name}: {format_shape(self.shape)} {self.dtype}>"

    def __getitem__(self, index: Any) -> np.ndarray:
        items = list(index) if isinstance(index, tuple) else [index]
        at = next((i for i, item in enumerate(items) if item is Ellipsis), len(items))
        given = len(items) - (at < len(items))
        if given > len(self.shape):
            raise IndexError(f"{self!r} has only {len(self.shape)} dimensions.")
        items[at : at + 1] = [slice(None)] * (len(self.shape) - given)
        region, within = [], [items[0]]
        for item, size in zip(items[1:], self.shape[1:], strict=True):
            if isinstance(item, slice):
                picked = range(size)[item]
                ends = sorted((picked[0], picked[-1])) if picked else (0, 0)
                region.append((ends[0], ends[1] + 1))
                within.append(slice(None, None if picked else 0, picked.step))
            else:
                position = range(size)[operator.index(item)]
                region.append((position, position + 1))
                within.append(0)
        return self._read(tuple(region))[tuple(within)]

    def _read(self, region: Region) -> np.ndarray:
        """A new array with all channels of `region`."""
        raise NotImplementedError

    def _blank(self, spans: Sequence[tuple[Any, Any]]) -> np.ndarray | None:
        """Which regions are all background; None if it has none.

        `spans` has arrays of starts and stops for each axis, and a region is any combination.
        """
        return None

    def normalized(self, mean: float | Sequence[float], std: float | Sequence[float]) -> "Image":
        """A view for a network: values mapped to [0, 1], less `mean`, over `std`.

        Each is a number, or one per channel. With three, a grey image becomes three channels.
        """
        return Normalized(self, mean, std)


class Normalized(Image):
    """Tiles travel as `stored`, and are given their values by `prepare` where they are used."""

    def __init__(self, stored: Image, mean: Any, std: Any) -> None:
        mean, std = (
            np.array(v, float).reshape(-1, *[1] * len(stored.shape[1:])) for v in (mean, std)
        )
        channels = max(stored.shape[0], len(mean), len(std))
        if {stored.shape[0], len(mean), len(std)} - {1, channels} or not std.all():
            raise Error(
                f"{stored._name} has {stored.shape[0]} channels, but there are {len(mean)} means "
                f"and {len(std)} standard deviations. Give one of each per channel, none zero."
            )
        super().__init__(stored._name, (channels, *stored.shape[1:]), np.float32, stored.spacing)
        low, high = value_range(stored.dtype)
        self.stored, self._foreground_share = stored, stored._foreground_share
        self._zero = np.zeros((channels, *mean.shape[1:])) + low + mean * (high - low)
        self._unit = std * (high - low)

    def _read(self, region: Region) -> np.ndarray:
        values = self.stored._read(region) - self._zero.astype(np.float32)
        return (values / self._unit.astype(np.float32)).astype(np.float32, copy=False)

    def _blank(self, spans: Sequence[tuple[Any, Any]]) -> np.ndarray | None:
        return self.stored._blank(spans)

    blank = _blank

    def prepare(self, tile: "torch.Tensor", dtype: "torch.dtype") -> "torch.Tensor":
        tile = tile.double() if dtype.itemsize > 4 else tile.float()
        return (tile - tile.new_tensor(self._zero)).div_(tile.new_tensor(self._unit)).to(dtype)


def value_range(dtype: np.dtype) -> tuple[float, float]:
    """Black and white."""
    return (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 1)


def blocks_in(region: Region, block: Sequence[int]) -> Iterator[tuple[tuple[int, ...], Region]]:
    """The blocks of a regular grid that `region` touches: each one's number, and the overlap."""
    axes = [
        [
            (i, (max(lo, i * step), min(hi, (i + 1) * step)))
            for i in range(lo // step, -(-hi // step))
        ]
        for (lo, hi), step in zip(region, block, strict=True)
    ]
    for parts in itertools.product(*axes):
        yield tuple(i for i, _ in parts), tuple(span for _, span in parts)


def slices(part: Region, origin: Sequence[int]) -> tuple[Any, ...]:
    """Selects `part`, in all channels, from an array whose first pixel is at `origin`."""
    return ..., *(slice(lo - at, hi - at) for (lo, hi), at in zip(part, origin, strict=True))


def corner(region: Region) -> tuple[int, ...]:
    return tuple(lo for lo, _ in region)


def lengths(region: Region) -> tuple[int, ...]:
    return tuple(hi - lo for lo, hi in region)
