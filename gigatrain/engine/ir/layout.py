"""Where a field's spatial axes lie among its tensor dimensions."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

# A half-open interval per spatial axis, in the pixels of one field.
Region = tuple[tuple[int, int], ...]
# The distance between the pixels that are taken of a region, for each axis. () takes them all.
Steps = tuple[int, ...]


@dataclass(frozen=True)
class Axis:
    number: int


# What one tensor dimension is made of. () is a dimension with nothing spatial in it, (Axis(0),) a
# plain axis, and (3, Axis(0), Axis(1)) three channels flattened together with the picture.
Dim = tuple[int | Axis, ...]


@dataclass(frozen=True)
class Layout:
    """A field's shape. A tile has the same dimensions, with a region's lengths for the extent.

    The *split* form of a tile has one dimension per factor, so that regions can be sliced from it.
    A *batch* is several tiles of one shape, concatenated along the first dimension.
    """

    shape: tuple[int, ...]
    dims: tuple[Dim, ...]  # what each dimension is made of; empty unless it holds a spatial axis
    extent: tuple[int, ...]

    @staticmethod
    def trailing(shape: tuple[int, ...], rank: int) -> "Layout":
        """The usual layout: the last `rank` dimensions are the spatial axes, in order."""
        dims = ((),) * (len(shape) - rank) + tuple((Axis(k),) for k in range(rank))
        return Layout(tuple(shape), dims, tuple(shape[-rank:]))

    @cached_property
    def groups(self) -> tuple[Dim, ...]:
        """`dims`, with each dimension that is not spatial replaced by its size."""
        return tuple(dim or (size,) for dim, size in zip(self.dims, self.shape, strict=True))

    @cached_property
    def factors(self) -> Dim:
        return tuple(factor for group in self.groups for factor in group)

    @cached_property
    def depth(self) -> int:
        """The number of elements per pixel."""
        return math.prod(self._pixel_shape)

    @cached_property
    def whole(self) -> Region:
        return tuple((0, length) for length in self.extent)

    def axis_of(self, dim: int) -> int | None:
        """The spatial axis that dimension `dim` is, if it is exactly one."""
        match self.dims[dim]:
            case (Axis(number),):
                return number
        return None

    def resized(self, shape: tuple[int, ...]) -> "Layout":
        """The same arrangement of dimensions, with another shape."""
        extent = list(self.extent)
        for dim, size in enumerate(shape):
            if (axis := self.axis_of(dim)) is not None:
                extent[axis] = size
        return Layout(tuple(shape), self.dims, tuple(extent))

    def split_shape(self, region: Region) -> tuple[int, ...]:
        return tuple(_length(factor, region) for factor in self.factors)

    def tile_shape(self, region: Region) -> tuple[int, ...]:
        shape = list(self._pixel_shape)
        for dim, axis in self._spatial:
            shape[dim] *= region[axis][1] - region[axis][0]
        return tuple(shape)

    @cached_property
    def _pixel_shape(self) -> tuple[int, ...]:
        return tuple(math.prod(f for f in group if isinstance(f, int)) for group in self.groups)

    @cached_property
    def _spatial(self) -> tuple[tuple[int, int], ...]:
        """The pair (dimension, axis) for each spatial axis."""
        dims = enumerate(self.dims)
        return tuple((dim, f.number) for dim, group in dims for f in group if isinstance(f, Axis))

    def index(self, region: Region, within: Region, steps: Steps = ()) -> tuple[slice, ...]:
        """The index that selects `region` from the split form of a tile covering `within`."""
        axes = zip(region, within, steps or [None] * len(region), strict=True)
        slices = [slice(a - o, b - o, step) for (a, b), (o, _), step in axes]
        return tuple(slices[f.number] if isinstance(f, Axis) else slice(None) for f in self.factors)

    def split(self, tile: Tensor, region: Region) -> Tensor:
        shape = self.split_shape(region)
        return tile if tile.shape == shape else tile.reshape(shape)

    def join(self, tile: Tensor, region: Region) -> Tensor:
        shape = self.tile_shape(region)
        return tile if tile.shape == shape else tile.reshape(shape)

    def unwrap(self, region: Region) -> Iterator[tuple[Region, tuple[slice, ...]]]:
        """Split a region that may wrap around the field's edges into (piece, index) pairs."""
        axes = []
        for (lo, hi), size in zip(region, self.extent, strict=True):
            turns = range(lo // size * size, hi, size)
            axes.append([(max(lo, turn), min(hi, turn + size), turn) for turn in turns])
        for piece in itertools.product(*axes):
            inside = tuple((lo - turn, hi - turn) for lo, hi, turn in piece)
            yield inside, self.index(tuple((lo, hi) for lo, hi, _ in piece), region)

    @cached_property
    def is_sliceable(self) -> bool:
        """Whether a tile is its own split form, and so a batch is sliced just as one tile is."""
        return len(self.factors) == len(self.shape) and not self.dims[0]

    def stacked(self, batch: Tensor, region: Region) -> Tensor:
        """A batch of tiles as (tiles, *split form)."""
        return batch.reshape(-1, *self.split_shape(region))

    def batched(self, stack: Tensor, region: Region) -> Tensor:
        """The inverse of `stacked`."""
        if len(stack) == 1:  # a reshape would give the first dimension a stride of its choice
            return self.join(stack.squeeze(0), region)
        return stack.reshape(-1, *self.tile_shape(region)[1:])

    def side_by_side(self, batch: Tensor, region: Region) -> tuple[Tensor, Region]:
        """A batch of tiles as one long tile, with a region of its size."""
        stack, dim = self.stacked(batch, region), self.factors.index(Axis(0))
        long = ((0, len(stack) * (region[0][1] - region[0][0])), *region[1:])
        return stack.movedim(0, dim).reshape(self.tile_shape(long)), long

    def crop(self, batch: Tensor, have: Region, want: Region, steps: Steps = ()) -> Tensor:
        """The part `want` of a tile, or of each tile in a batch."""
        if have == want and not steps:
            return batch
        index = self.index(want, have, steps)
        if self.is_sliceable:
            return cut(batch, index)
        return self.batched(cut(self.stacked(batch, have), index), _thinned(want, steps))


def _thinned(region: Region, steps: Steps) -> Region:
    """A region with as many pixels as `steps` take of `region`."""
    if not steps:
        return region
    return tuple((0, len(range(*span, step))) for span, step in zip(region, steps, strict=True))


def fills_storage(tile: Tensor) -> bool:
    """Whether the tile spans all of its storage, so it is neither a crop nor a broadcast."""
    return tile.nbytes == tile.untyped_storage().nbytes() and 0 not in tile.stride()


def cut(tile: Tensor, index: Sequence[slice]) -> Tensor:
    """Return `tile[..., *index]`.

    Its backward makes one tensor, where slicing makes one for each axis.
    """
    if not (tile.requires_grad and fills_storage(tile)):
        return tile[(slice(None),) * (tile.ndim - len(index)) + tuple(index)]
    shape, strides, offset = list(tile.shape), list(tile.stride()), tile.storage_offset()
    for dim, part in enumerate(index, -len(index)):
        span = range(shape[dim])[part]
        offset += span.start * strides[dim]
        shape[dim], strides[dim] = len(span), span.step * strides[dim]
    return tile if tuple(shape) == tile.shape else tile.as_strided(shape, strides, offset)


def _length(factor: int | Axis, region: Region) -> int:
    if isinstance(factor, int):
        return factor
    start, stop = region[factor.number]
    return stop - start
