"""`Image`, and the views that its own methods return: turned, cropped and normalized ones.

They are one module because they refer to each other. All other views are in `views/`.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from gigatrain.errors import Error
from gigatrain.images.reading.backend import Backend
from gigatrain.images.reading.reader import Kept, Reader
from gigatrain.images.regions import Region, blocks_in, corner, lengths
from gigatrain.images.tones import Jitter, Tones, per_channel
from gigatrain.tile_source import TileSource
from gigatrain.units import format_shape

if TYPE_CHECKING:
    import torch


class ImageFile(Protocol):
    """The facts that an image needs about its file. `Pyramid` implements this protocol."""

    affine: np.ndarray | None
    display: Tones | None

    @property
    def levels(self) -> Sequence["Image"]: ...

    @property
    def inverted(self) -> bool: ...


class Image(TileSource):
    """An image that is read by region. A pixel's value never depends on the region asked for.

    Attributes:
        shape: (C, H, W) or (C, D, H, W).
        dtype: the NumPy dtype of its values.
        spacing: millimetres per pixel along each spatial axis, or None if unknown.

    `image[:, y0:y1, x0:x1]` is a NumPy array. Any thread or process may read.
    """

    stored: "Image"
    _foreground_share = 1.0
    _pyramid: ImageFile | None = None  # the file that it is a view of
    _canonical = False  # whether it was turned from the file's axes to those of `Pyramid.view`
    _block_shape: tuple[int, ...] | None = None  # set if its blocks are worth caching once read
    _decodes_whole_blocks = False  # whether part of a block costs as much as all of it
    _moves: tuple = ()  # the turns and crops that led to it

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
        indexed = len(items) - (at < len(items))
        if indexed > len(self.shape):
            raise IndexError(f"{self!r} has only {len(self.shape)} dimensions.")
        items[at : at + 1] = [slice(None)] * (len(self.shape) - indexed)
        region, steps, within = [], [], [items[0]]
        for item, size in zip(items[1:], self.shape[1:], strict=True):
            if isinstance(item, slice):
                picked = range(size)[item]
                ends = sorted((picked[0], picked[-1])) if picked else (0, 0)
                region.append((ends[0], ends[1] + 1))
                steps.append(abs(picked.step))
                within.append(slice(None, None if picked else 0, 1 if picked.step > 0 else -1))
            else:
                position = range(size)[operator.index(item)]
                region.append((position, position + 1))
                steps.append(1)
                within.append(0)
        return self._read_strided(tuple(region), steps)[tuple(within)]

    def _read(self, region: Region) -> np.ndarray:
        """Returns a new array with all channels of `region`."""
        raise NotImplementedError

    def _read_strided(self, region: Region, steps: Sequence[int]) -> np.ndarray:
        return self._read(region)[:, *(slice(None, None, step) for step in steps)]

    def _chain(self) -> "tuple[list[Mapped], Image]":
        """The `Mapped` views of this image, outermost first, and the base image under them."""
        return [], self

    def _block(self, number: tuple[int, ...]) -> np.ndarray:
        """Block `number` of the `_block_shape` grid. It may reach beyond the image."""
        axes = zip(number, self._block_shape or (), self.shape[1:], strict=True)
        return self._read(tuple((i * step, min((i + 1) * step, size)) for i, step, size in axes))

    def _blank(self, spans: Sequence[tuple[Any, Any]]) -> np.ndarray | None:
        """A mask of the regions that are all background, or None if no background is skipped.

        `spans` has arrays of starts and stops for each axis, and a region is any combination.
        """
        return None

    def _uniform(self, region: Region) -> np.ndarray | None:
        """Each channel's value, if it is known without reading that `region` has only one."""
        return None

    def normalized(self, mean: float | Sequence[float], std: float | Sequence[float]) -> "Image":
        """A view for a network: values are mapped to [0, 1], then to `(x - mean) / std`.

        The mapping applies the file's window and polarity. `mean` and `std` are each a number, or
        one per channel. With three, a grey image becomes three channels.
        """
        return Normalized(self, mean, std)

    def flip(self, axis: int | Sequence[int]) -> "Image":
        """A view like `np.flip(image[:], axis)`. Axes count as in `shape`, so -1 is the width."""
        order, flipped = range(len(self.shape) - 1), self._spatial_axes(axis)
        return self._moved(lambda image: Turned(image, order, [k in flipped for k in order]))

    def rot90(self, k: int = 1, axes: Sequence[int] = (-2, -1)) -> "Image":
        """A view like `np.rot90(image[:], k, axes)`: `k` quarter turns anticlockwise."""
        if len(plane := self._spatial_axes(axes)) != 2:
            raise Error(f"{self!r} cannot be turned in the axes {axes}. Give two, like (-2, -1).")
        (first, second), order = plane, list(range(len(self.shape) - 1))
        quarters = operator.index(k) % 4
        flipped = ([], [first], [first, second], [second])[quarters]
        if quarters % 2:
            order[first], order[second] = second, first
        flips = [axis in flipped for axis in range(len(order))]
        return self._moved(lambda image: Turned(image, order, flips))

    def crop(self, start: Sequence[int], size: Sequence[int]) -> "Image":
        """A view of a box inside the image. Each argument has a number for each spatial axis.

        `image.crop((y, x), (h, w))` holds `image[:, y : y + h, x : x + w]`.
        """
        extent = self.shape[1:]
        if not np.shape(start) == np.shape(size) == (len(extent),):
            raise Error(
                f"{self!r} has {len(extent)} spatial axes. "
                "Give crop a start and a size with one number for each."
            )
        starts, sizes = (tuple(map(operator.index, numbers)) for numbers in (start, size))
        region = tuple((at, at + n) for at, n in zip(starts, sizes, strict=True))
        if not all(0 <= lo < hi <= n for (lo, hi), n in zip(region, extent, strict=True)):
            raise Error(
                f"A crop of {format_shape(sizes)} at {starts} is empty or reaches outside "
                f"{self!r}. Choose a box inside the image."
            )
        return self._moved(lambda image: Cropped(image, region))

    @property
    def foreground(self) -> "Image":
        """A one-channel boolean image on the same grid, False where background is skipped.

        Reading it decodes nothing, and `image.foreground[0, ::64, ::64]` computes only the pixels
        that it returns.
        """
        return _Foreground(self)

    @property
    def identity(self) -> tuple:
        """The value that ranks compare to check that they were given the same image."""
        return Path(self._name).name, self._moves  # nodes may mount a file in different folders

    def _spatial_axes(self, axes: int | Sequence[int]) -> list[int]:
        """Convert axes of `shape`, which may be negative, to positions among the spatial axes."""
        count = len(self.shape)
        requested = [operator.index(axis) for axis in np.atleast_1d(axes)]
        positions = [axis % count - 1 for axis in requested if 0 < abs(axis) < count]
        if len(set(positions)) != len(requested):
            raise Error(
                f"{self!r} has the spatial axes 1 to {count - 1}, or {1 - count} to -1; axis 0 is "
                f"the channels. Give each at most once, not {axes}."
            )
        return positions

    def _moved(self, move: "Callable[[Image], Image]") -> "Image":
        """Return `move(self)`. A view that must stay outermost moves its source instead."""
        return move(self)


class View(Image):
    """An image computed from a source, by default with the source's shape, dtype and spacing."""

    def __init__(
        self, source: Image, shape: Sequence[int] | None = None, dtype: Any = None
    ) -> None:
        dtype = source.dtype if dtype is None else dtype
        super().__init__(source._name, shape or source.shape, dtype, source.spacing)
        self._source, self._foreground_share = source, source._foreground_share
        self._pyramid, self._canonical = source._pyramid, source._canonical
        self._moves = source._moves


class Mapped(View):
    """A view whose regions are computed from regions of its source, on the host or on a GPU."""

    _workspace = 3  # the most bytes that `_compute` holds for each value, of source or result

    def _need(self, region: Region) -> Region:
        """The region of the source that `region` depends on. It may be empty."""
        return region

    def _boxes(self, region: Region) -> list[Region]:
        """The parts of `_need` that are used. The rest is not decoded, and holds garbage."""
        need = self._need(region)
        return [need] if min(lengths(need)) > 0 else []

    def _compute(self, values: Any, have: Region, region: Region, backend: Backend) -> Any:
        """Compute `region` from the source's `values` in `have`, the bounding box of `_boxes`."""
        raise NotImplementedError

    def _chain(self) -> "tuple[list[Mapped], Image]":
        views, base = self._source._chain()
        return [self, *views], base

    def _read(self, region: Region) -> np.ndarray:
        return Reader(self).read(region)


class Turned(Mapped):
    """A view whose axis k is axis `order[k]` of the source, reversed where `flips[k]`."""

    def __init__(self, source: Image, order: Sequence[int], flips: Sequence[bool]) -> None:
        super().__init__(source, (source.shape[0], *(source.shape[axis + 1] for axis in order)))
        self.spacing = source.spacing and tuple(source.spacing[axis] for axis in order)
        self._order, self._flips = tuple(order), tuple(flips)
        self._moves += (("turn", *map(int, order), *map(bool, flips)),)

    def _need(self, region: Region) -> Region:
        spans = [
            (size - hi, size - lo) if flip else (lo, hi)
            for (lo, hi), size, flip in zip(region, self.shape[1:], self._flips, strict=True)
        ]
        return tuple(spans[self._order.index(axis)] for axis in range(len(spans)))

    def _blank(self, spans: Sequence[tuple[Any, Any]]) -> np.ndarray | None:
        blank = self._source._blank(self._need(tuple(spans)))
        return None if blank is None else blank.transpose(self._order)

    def _compute(self, values: Any, have: Region, region: Region, backend: Backend) -> Any:
        flipped = [axis + 1 for axis, flip in enumerate(self._flips) if flip]
        return backend.turned(values, [0, *(axis + 1 for axis in self._order)], flipped)


class Cropped(Mapped):
    """One region of `source`."""

    def __init__(self, source: Image, region: Region) -> None:
        super().__init__(source, (source.shape[0], *lengths(region)))
        self._corner = corner(region)
        self._moves += (("crop", *map(int, self._corner), *self.shape[1:]),)

    def _blank(self, spans: Sequence[tuple[Any, Any]]) -> np.ndarray | None:
        return self._source._blank(self._need(tuple(spans)))

    def _need(self, region: Region) -> Region:
        return tuple((lo + at, hi + at) for (lo, hi), at in zip(region, self._corner, strict=True))

    def _compute(self, values: Any, have: Region, region: Region, backend: Backend) -> Any:
        return values


class Normalized(View):
    """A network's input. The engine reads tiles of `stored`, and calls `prepare` on the device."""

    def __init__(
        self,
        stored: Image,
        mean: Any,
        std: Any,
        tones: Tones | None = None,
        jitter: Jitter | None = None,
    ) -> None:
        mean, std = (np.array(v, float).ravel() for v in (mean, std))
        channels = max(stored.shape[0], len(mean), len(std))
        if {stored.shape[0], len(mean), len(std)} - {1, channels} or not std.all():
            raise Error(
                f"{stored._name} has {stored.shape[0]} channels, but there are {len(mean)} means "
                f"and {len(std)} standard deviations. Give one of each per channel, none zero."
            )
        super().__init__(stored, (channels, *stored.shape[1:]), np.float32)
        self.stored, self._jitter, self._pyramid = stored, jitter, None
        self._tones = tones or display_tones(stored, stored._pyramid)
        self._mean, self._std = mean + np.zeros(channels), std

    @property
    def identity(self) -> tuple:
        return *super().identity, self._jitter

    def _moved(self, move: Callable[[Image], Image]) -> Image:
        stored = self.stored._moved(move)
        return Normalized(stored, self._mean, self._std, self._tones, self._jitter)

    def _standardised(self, values: Any) -> Any:
        tones, rank, zero, unit = self._tones, len(self.shape) - 1, self._mean, self._std
        if tones.clip or any(tones.clipped) or self._jitter or self.stored.dtype.kind == "f":
            values = tones.apply(values, rank)
        else:  # both steps are linear, so they merge into one pass
            width = np.subtract(tones.high, tones.low)
            zero, unit = tones.low + zero * width, unit * width
        if self._jitter:
            whole_range = (*tones.low, *tones.high) == value_range(self.stored.dtype)
            values = self._jitter.apply(values, rank, tones.clip or whole_range)
        values = values - per_channel(values, zero, rank)
        values /= per_channel(values, unit, rank)
        return values

    def _read(self, region: Region) -> np.ndarray:
        values = self.stored._read(region)
        values = values.astype(np.result_type(values, np.float32), order="C", copy=False)
        return self._standardised(values).astype(np.float32, copy=False)

    def _blank(self, spans: Sequence[tuple[Any, Any]]) -> np.ndarray | None:
        return self.stored._blank(spans)

    blank = _blank

    def reader(self, kept: Kept | None = None) -> Reader:
        return Reader(self.stored, kept)

    @property
    def worth_a_table(self) -> bool:
        """Whether a lookup table of all colours beats jitter, which takes about 40 passes."""
        coloured = self.stored.shape[0] == 3 and self.stored.dtype == np.uint8
        pixels = math.prod(self.shape[1:]) * self._foreground_share
        return self._jitter is not None and coloured and pixels > 256**3

    def prepare(self, tile: "torch.Tensor", dtype: "torch.dtype") -> "torch.Tensor":
        return self._standardised(tile.double() if dtype.itemsize > 4 else tile.float()).to(dtype)


class _Foreground(View):
    """A boolean view that is True wherever `source` is not blank."""

    def __init__(self, source: Image) -> None:
        super().__init__(source, (1, *source.shape[1:]), bool)
        self._pyramid = None  # the file's window does not apply to a mask

    def _moved(self, move: Callable[[Image], Image]) -> Image:
        return _Foreground(self._source._moved(move))

    def _read(self, region: Region) -> np.ndarray:
        return self._read_strided(region, [1] * len(region))

    def _read_strided(self, region: Region, steps: Sequence[int]) -> np.ndarray:
        pixels = [np.arange(lo, hi, step) for (lo, hi), step in zip(region, steps, strict=True)]
        blank = self._source._blank([(at, at + 1) for at in pixels])
        return np.ones((1, *map(len, pixels)), bool) if blank is None else ~blank[None]


def value_range(dtype: np.dtype) -> tuple[float, float]:
    """The values of black and white."""
    return (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 1)


def pieces(image: Image, values: int = 2**21) -> Iterator[tuple[Region, np.ndarray]]:
    """Yields all of `image` as regions and their pixels, about `values` numbers at a time."""
    extent, room = image.shape[1:], values / image.shape[0]
    block = list(extent)
    for done, axis in enumerate(np.argsort(extent)):  # short axes leave their share to long ones
        block[axis] = min(extent[axis], math.ceil(room ** (1 / (len(extent) - done))))
        room /= block[axis]
    for _, part in blocks_in(tuple((0, size) for size in extent), block):
        yield part, image._read(part)


def display_tones(image: Image, pyramid: ImageFile | None) -> Tones:
    """The stored values that a viewer would show as black and white."""
    if pyramid is not None and pyramid.display:
        return pyramid.display
    low, high = value_range(image.dtype)
    if pyramid is None or (image.dtype.kind == "u" and image.dtype.itemsize <= 2):
        return Tones((low,), (high,), clip=False)
    # Other types have no natural black and white. The file's extremes serve all its views alike.
    least, most = math.inf, -math.inf
    for _, values in pieces(pyramid.levels[-1]):
        values = values[np.isfinite(values)]
        if values.size:
            least, most = min(least, float(values.min())), max(most, float(values.max()))
    if least >= 0 and most <= 1:
        return Tones((0,), (1,))
    return Tones((least,), (most if most > least else least + 1,))
