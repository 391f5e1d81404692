"""Images that a file keeps in blocks on a fixed grid, which are decoded on threads."""

import math
import os
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from gigatrain.errors import Error
from gigatrain.images.image import Image
from gigatrain.images.reading.threads import in_parallel
from gigatrain.images.regions import Region, blocks_in, corner, lengths, slices
from gigatrain.units import format_bytes, format_shape

_OPEN_FILES = 16
# Far above any real image, so a header that exceeds them is damaged.
_MAX_CHANNELS, _MAX_LENGTH, _MAX_VALUES = 2**14, 2**22, 2**42
_MAX_PIECE_BYTES = 2**31  # bytes that are decoded in one piece


@lru_cache(maxsize=_OPEN_FILES)
def cached_handle(opener: Callable[[Any], Any], source: Any, version: tuple, process: int) -> Any:
    return opener(source)


def damaged(name: object, cause: object, place: Sequence[int] = ()) -> Error:
    at = ", ".join(f"{axis}={value}" for axis, value in zip("xyz", place[::-1], strict=False))
    return Error(
        f"{name} is {f'damaged at {at}' if at else 'cut short or damaged'} ({cause}). "
        "Copy or export the file again, or leave it out."
    )


def unsupported(name: object, cause: str, fix: str) -> Error:
    """The error for a file that may be valid, but uses a feature that we cannot read."""
    return Error(f"{name} cannot be read: {cause}, which is not supported. {fix}")


def check_size(name: object, shape: Sequence[int]) -> None:
    """Refuse an absurd shape. Its first axis is that of channels."""
    too_large = shape[0] > _MAX_CHANNELS or max(shape) > _MAX_LENGTH
    if too_large or min(shape) < 1 or math.prod(map(int, shape)) > _MAX_VALUES:
        raise Error(
            f"{name} claims a size of {format_shape(tuple(shape))}, which no real image has. "
            "Its header is damaged; copy or export it again."
        )


def check_piece_size(name: object, shape: Sequence[int], itemsize: int) -> None:
    """Refuse a piece that can only be decoded whole, and is too large for that."""
    if (size := math.prod(map(int, shape)) * itemsize) > _MAX_PIECE_BYTES:
        raise Error(
            f"{name} has a piece of {format_bytes(size)} that can only be decoded whole, and the "
            f"limit is {format_bytes(_MAX_PIECE_BYTES)}. Save it as a tiled TIFF."
        )


def check_jpeg_end(data: bytes) -> None:
    """Refuse a truncated JPEG, which decoders silently pad with grey."""
    if not data.endswith(b"\xff\xd9") and b"\xff\xd9" not in data.rstrip(b"\0")[-16:]:
        raise ValueError("its compressed pixels break off")


class File:
    """A file that is opened on demand, so that images hold no descriptor and can be pickled."""

    def __init__(self, path: Path, opener: Callable[[Path], Any]) -> None:
        self.name, self._path, self._opener = str(path), path.resolve(), opener
        status = path.stat()
        self._version: tuple = status.st_mtime_ns, status.st_size

    def handle(self) -> Any:
        """The result of `opener`. It closes once it has left the cache and has no users."""
        return cached_handle(self._opener, self._path, self._version, os.getpid())

    def reopen(self) -> None:
        self._version = *self._version[:2], os.urandom(8)


class Level(Image):
    """One resolution of a file."""

    # Set for a picture that would be decoded into the disk cache, but also fits in memory.
    cache_key: tuple | None = None

    def check(self, pixels: float) -> None:
        """Decode about this many pixels, spread over the image, to find damage early."""
        raise NotImplementedError

    def read_uncached(self) -> np.ndarray:
        """The whole level, bypassing the disk cache, for a caller that reads it only once."""
        return self[:]


class BlockImage(Level):
    """A level whose blocks are compressed separately, so each is decoded as a whole."""

    _block_shape: tuple[int, ...]
    _decodes_whole_blocks = True

    def __init__(self, file: File, shape: Sequence[int], dtype: Any, block: Sequence[int]) -> None:
        super().__init__(file.name, shape, dtype, None)
        self._file, self._block_shape = file, tuple(block)

    def _decode(self, handle: Any, number: tuple[int, ...]) -> np.ndarray:
        """Decode one block, with channels first. It may reach beyond the image."""
        raise NotImplementedError

    def _origin(self, number: tuple[int, ...]) -> list[int]:
        return [i * step for i, step in zip(number, self._block_shape, strict=True)]

    def _block(self, number: tuple[int, ...]) -> np.ndarray:
        try:
            values = self._decode(self._file.handle(), number)
            if values.shape[1:] != self._block_shape or len(values) != self.shape[0]:
                self._check_covers(values.shape, number)
        except Error:  # from the finer level that this block is computed from
            raise
        except Exception as error:  # each codec has its own exception types
            self._file.reopen()  # OpenSlide fails permanently after one bad tile
            raise damaged(self._name, error, self._origin(number)) from error
        return values.astype(self.dtype, copy=False)

    def _check_covers(self, shape: tuple[int, ...], number: tuple[int, ...]) -> None:
        axes = zip(shape[1:], self._block_shape, self.shape[1:], self._origin(number), strict=True)
        short = any(length < min(step, size - at) for length, step, size, at in axes)
        if short or shape[0] != self.shape[0]:
            raise ValueError(f"a block decodes to {format_shape(shape)}")

    def _read(self, region: Region) -> np.ndarray:
        out = np.empty((self.shape[0], *lengths(region)), self.dtype)

        def fill(block: tuple[tuple[int, ...], Region]) -> None:
            number, part = block
            values = self._block(number)
            out[slices(part, corner(region))] = values[slices(part, self._origin(number))]

        in_parallel(fill, list(blocks_in(region, self._block_shape)), "blocks")
        return out

    def check(self, pixels: float) -> None:
        grid = [-(-n // step) for n, step in zip(self.shape[1:], self._block_shape, strict=True)]
        count = min(math.prod(grid), math.ceil(pixels / math.prod(self._block_shape)))
        for flat in np.linspace(0, math.prod(grid) - 1, count).round().astype(int):
            origin = np.multiply(np.unravel_index(flat, grid), self._block_shape).tolist()
            self._read(tuple((at, at + 1) for at in origin))
