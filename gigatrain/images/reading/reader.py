"""Reading through a chain of views: the base is decoded, and the views are computed from it.

A read is split into pieces. Threads decode the blocks under a piece into one array. The views are
then computed from that array, either by threads with NumPy or by the engine on a GPU.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from gigatrain.images.reading.backend import Backend
from gigatrain.images.reading.threads import in_parallel, thread_count
from gigatrain.images.regions import (
    DEFAULT_BLOCK,
    Region,
    blocks_in,
    corner,
    halves,
    lengths,
    slices,
)

_DECODED = 2**26  # bytes of the base that a read on the host holds at a time
_WORKSPACE = 6 * 2**20  # bytes of workspace per thread, small enough for the CPU's cache
_AHEAD = 2**20  # pixels per thread in one batch of read-ahead; other reads run between batches

Number = tuple[int, ...]  # a block's index along each axis


class Step(Protocol):
    """The interface of a view that a reader uses. `image.Mapped` implements and documents it."""

    _workspace: int

    def _need(self, region: Region) -> Region: ...

    def _boxes(self, region: Region) -> list[Region]: ...

    def _compute(self, values: Any, have: Region, region: Region, backend: Backend) -> Any: ...


class Source(Protocol):
    """The interface of an image that a reader uses. `image.Image` implements and documents it."""

    shape: tuple[int, ...]
    dtype: np.dtype
    _block_shape: tuple[int, ...] | None
    _decodes_whole_blocks: bool

    def _read(self, region: Region) -> np.ndarray: ...

    def _block(self, number: Number) -> np.ndarray: ...

    def _chain(self) -> "tuple[Sequence[Step], Source]": ...


class Kept(Protocol):
    """A bounded cache of decoded blocks."""

    def block(self, number: Number, decode: Callable[[Number], np.ndarray]) -> np.ndarray | None:
        """The cached block, decoded now if need be. None if the cache is full."""


@dataclass
class Piece:
    """One region of a read: the boxes to decode, and the steps that compute it from them."""

    region: Region
    need: Region  # the region of the base that it depends on
    boxes: list[Region]  # the parts of `need` that are used
    steps: list[tuple[Step, Region, Region]]  # each view, with its input and output regions

    def compute(self, values: Any, backend: Backend) -> Any:
        """Compute `region` from the base image's values in `need`."""
        for view, have, region in reversed(self.steps):
            values = view._compute(values, have, region, backend)
        return values


def _bounding_box(boxes: Sequence[Region], rank: int) -> Region:
    if not boxes:
        return ((0, 0),) * rank
    axes = zip(*boxes, strict=True)
    return tuple((min(lo for lo, _ in spans), max(hi for _, hi in spans)) for spans in axes)


class Reader:
    """Reads regions of one image. `base` is the image under its views. Thread-safe."""

    def __init__(self, image: Source, kept: Kept | None = None) -> None:
        self.image = image
        self._views, self.base = image._chain()
        self._rank = len(image.shape) - 1
        self._grid = self.base._block_shape or DEFAULT_BLOCK[self._rank]
        self._kept = kept if self.base._block_shape else None

    def sizes(self, region: Region) -> tuple[int, int]:
        """The bytes of decoded pixels that `region` needs, and the bytes of workspace."""
        pixels, most = math.prod(lengths(region)), 0
        for view in self._views:
            region = view._need(region)
            below = math.prod(lengths(region))
            most, pixels = max(most, view._workspace * max(pixels, below)), below
            if not below:
                break
        channels, size = self.base.shape[0], self.base.dtype.itemsize
        return pixels * channels * size, most * channels * (2 if size > 2 else 1)

    def split(self, region: Region, decoded: float, workspace: float) -> Iterator[Region]:
        """Split `region` until the `sizes` of each part are within these two byte limits."""
        base, views = self.sizes(region)
        if (base <= decoded and views <= workspace) or max(lengths(region)) == 1:
            yield region
            return
        for half in halves(region):
            yield from self.split(half, decoded, workspace)

    def piece(self, region: Region) -> Piece:
        need, boxes, steps = region, [region], []
        for view in self._views:
            used = view._boxes(need)
            boxes = used if boxes == [need] else [b for box in boxes for b in view._boxes(box)]
            steps.append((view, _bounding_box(used, self._rank), need))
            need = steps[-1][1]
            if not used:
                return Piece(region, need, [], steps)
        return Piece(region, need, boxes, steps)

    def _numbers(self, boxes: Sequence[Region]) -> set[Number]:
        """The indices of the blocks that `boxes` touch."""
        numbers: set[Number] = set()
        for box in boxes:
            axes = zip(box, self._grid, strict=True)
            numbers.update(
                itertools.product(*(range(lo // n, -(-hi // n)) for (lo, hi), n in axes))
            )
        return numbers

    def decode(self, need: Region, boxes: Sequence[Region], out: np.ndarray) -> None:
        """Decode `boxes` of the base into `out`, an array that covers the region `need`."""
        base, kept = self.base, self._kept
        # For each axis and block along it: its span in the base, in `out`, and in the block.
        axes = [
            {
                i: (
                    span,
                    slice(span[0] - lo, span[1] - lo),
                    slice(span[0] - i * n, span[1] - i * n),
                )
                for (i,), (span,) in blocks_in(((lo, hi),), (n,))
            }
            for (lo, hi), n in zip(need, self._grid, strict=True)
        ]

        def copy(number: Number) -> None:
            if not all(map(dict.__contains__, axes, number)):  # a box may reach beyond `need`
                return
            part, place, within = zip(*map(dict.__getitem__, axes, number), strict=True)
            values = None if kept is None else kept.block(number, base._block)
            if values is None and base._decodes_whole_blocks:
                values = base._block(number)
            out[:, *place] = base._read(part) if values is None else values[:, *within]

        in_parallel(copy, sorted(self._numbers(boxes)), "views")

    def decode_ahead(self) -> Iterator[None]:
        """Fill the cache with decoded blocks, yielding after each batch."""
        if (kept := self._kept) is None:
            return
        whole = tuple((0, size) for size in self.image.shape[1:])
        numbers, full = sorted(self._numbers(self.piece(whole).boxes), reverse=True), []

        def keep(number: Number) -> None:
            if kept.block(number, self.base._block) is None:
                full.append(number)

        count = math.ceil(_AHEAD / math.prod(self._grid)) * thread_count()
        for first in range(0, len(numbers), count):
            in_parallel(keep, numbers[first : first + count], "views")
            if full:
                return
            yield

    def read(self, region: Region) -> np.ndarray:
        """Compute `region` of the image on the CPU."""
        out = np.empty((self.image.shape[0], *lengths(region)), self.image.dtype)
        if not self._views:
            self.decode(region, [region], out)
            return out
        for part in self.split(region, _DECODED, math.inf):
            self._read_part(part, out[slices(part, corner(region))])
        return out

    def _read_part(self, part: Region, out: np.ndarray) -> None:
        pieces = list(map(self.piece, self.split(part, math.inf, _WORKSPACE)))
        need = _bounding_box([piece.need for piece in pieces if piece.boxes], self._rank)
        # The memory layout is channels last, as decoders produce it.
        values = np.moveaxis(np.empty((*lengths(need), self.base.shape[0]), self.base.dtype), -1, 0)
        self.decode(need, [box for piece in pieces for box in piece.boxes], values)

        def compute(piece: Piece) -> None:
            have = values[slices(piece.need, corner(need if piece.boxes else piece.need))]
            out[slices(piece.region, corner(part))] = piece.compute(have, Backend())

        in_parallel(compute, pieces, "views")
