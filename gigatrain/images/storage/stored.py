"""Levels that are one array in a file, either raw or decoded through the cache."""

import errno
import hashlib
import io
import math
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np

from gigatrain.disk_cache import DiskCache, NoRoom, cache_settings
from gigatrain.errors import Error
from gigatrain.images.image import Image
from gigatrain.images.regions import Region, corner, slices
from gigatrain.images.storage.arrays import InMemory, read_box
from gigatrain.images.storage.blocks import File, Level, cached_handle, check_size, damaged
from gigatrain.units import format_bytes

_SMALL = 2**22  # bytes; smaller decoded arrays stay in memory, in the cache of open files
_AT_ONCE = 2**27  # bytes of the largest picture that `derived` decodes in memory
_BLOCKS = {2: (256, 4096), 3: (8, 256, 512)}  # in the file's order of axes, so that runs are long
_LAYOUT = 2  # part of every cache key: raise it whenever a format changes what it writes


@lru_cache(maxsize=1)
def _pixel_cache(folder: Path, limit: int) -> DiskCache:
    return DiskCache(folder, limit, ".raw", required=True)


class Array(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def read(self, box: Region) -> np.ndarray:
        """Read `box` into a new array."""


class Descriptor:
    """An open file descriptor, which is closed when this object is garbage-collected."""

    def __init__(self, source: Path | BinaryIO) -> None:
        stream = source.open("rb") if isinstance(source, Path) else source
        self.number = stream.fileno()
        weakref.finalize(self, stream.close)


class Raw:
    """An array in C order, `offset` bytes into a file."""

    def __init__(self, path: Path, offset: int, shape: Sequence[int], dtype: Any) -> None:
        self.shape, self.dtype = tuple(map(int, shape)), np.dtype(dtype)
        self._file, self._offset = File(path, Descriptor), offset
        needed, size = offset + math.prod(self.shape) * self.dtype.itemsize, path.stat().st_size
        if offset < 0 or needed > size:
            raise damaged(path, f"it has {size} bytes, and its header promises {needed}")

    def read(self, box: Region) -> np.ndarray:
        descriptor = self._file.handle()
        return read_box(descriptor.number, self._offset, self.shape, self.dtype, box)


@dataclass(frozen=True)
class Decoded:
    """A C-ordered array that `write` decodes into a stream, at the first read."""

    name: str
    key: tuple  # its cache key, which changes when its files do
    shape: tuple[int, ...]
    dtype: np.dtype
    write: Callable[[BinaryIO], None] = field(compare=False)
    costly: bool = False  # whether it goes to the disk cache even if it is small

    @classmethod
    def of(
        cls,
        path: Path,
        shape: Sequence[int],
        dtype: Any,
        write: Callable[[BinaryIO], None],
        files: Sequence[Path] = (),
    ) -> "Decoded":
        """Describe an array that is decoded from `files`, or by default from `path`."""
        states = [(file, file.stat()) for file in files or [path]]
        key = [(os.fspath(file.resolve()), s.st_size, s.st_mtime_ns) for file, s in states]
        shape, dtype = tuple(map(int, shape)), np.dtype(dtype)
        return cls(str(path), (*key, shape, dtype.str), shape, dtype, write)

    @property
    def _size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def _write(self, stream: BinaryIO) -> None:
        try:
            self.write(stream)
        except Error:
            raise
        except Exception as error:  # each codec has its own exception types
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise damaged(self.name, error) from error
        if stream.tell() != self._size:
            raise damaged(self.name, f"it holds {stream.tell()} of {self._size} bytes of pixels")

    def in_memory(self) -> np.ndarray:
        self._write(stream := io.BytesIO())
        return np.frombuffer(stream.getbuffer(), self.dtype).reshape(self.shape)

    def _cached_file(self) -> BinaryIO:
        """Open the array's file in the disk cache, decoding it first if it is missing or cut."""
        cache = _pixel_cache(*cache_settings("decoded"))
        key = hashlib.sha256(repr((_LAYOUT, self.key)).encode()).hexdigest()[:32]
        try:
            with cache.locked(key):
                if file := cache.open(key):
                    if os.fstat(file.fileno()).st_size == self._size:
                        return file
                    file.close()
                return cache.store(key, self._size, self._write)
        except (NoRoom, OSError) as error:
            raise Error(
                f"{self.name} must be decoded into {cache.folder}, where it takes "
                f"{format_bytes(self._size)}: {getattr(error, 'strerror', error)}. "
                "Set GIGATRAIN_CACHE to a folder with room."
            ) from None

    def _open(self) -> np.ndarray | Descriptor:
        if self._size <= _SMALL and not self.costly:
            return self.in_memory()
        return Descriptor(self._cached_file())

    def read(self, box: Region) -> np.ndarray:
        source = cached_handle(Decoded._open, self, (), os.getpid())
        if isinstance(source, np.ndarray):
            return source[slices(box, [0] * len(box))].copy()
        return read_box(source.number, 0, self.shape, self.dtype, box)


def _write_derived(level: Level, compute: Callable[[Image], np.ndarray], out: BinaryIO) -> None:
    out.write(np.ascontiguousarray(compute(InMemory(level.read_uncached()))).data)


def derived(
    level: Level,
    what: object,
    shape: Sequence[int],
    dtype: Any,
    compute: Callable[[Image], np.ndarray],
) -> Decoded:
    """An array that is computed from a level with a `cache_key`, and is cached in its place.

    `what` tells it from the other arrays of that level.
    """
    key, write = (level.cache_key, repr(what)), partial(_write_derived, level, compute)
    return Decoded(level._name, key, tuple(shape), np.dtype(dtype), write, costly=True)


@dataclass(frozen=True)
class Rescale:
    """A file's own linear map from stored values to true ones."""

    slope: float
    intercept: float

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return values * np.float64(self.slope) + self.intercept


class ArrayLevel(Level):
    """An array as an image, after `convert` if given.

    `spatial` lists the array's axes that are (D,) H and W. The other axes become channels.
    """

    def __init__(
        self,
        name: object,
        array: Array,
        spatial: Sequence[int],
        convert: Callable[[np.ndarray], np.ndarray] | None = None,
        dtype: Any = None,
    ) -> None:
        if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
            raise Error(f"{name} holds {array.dtype} values. Save it with integers or floats.")
        if len(spatial) not in (2, 3):
            raise Error(f"{name} has {len(spatial)} spatial axes. Give an image with 2 or 3.")
        self._others = [axis for axis in range(len(array.shape)) if axis not in spatial]
        channels = math.prod(array.shape[axis] for axis in self._others)
        dtype = working_dtype(array.dtype) if dtype is None else dtype
        super().__init__(str(name), (channels, *(array.shape[k] for k in spatial)), dtype, None)
        check_size(name, self.shape)
        self._array, self._spatial, self._convert = array, list(spatial), convert
        block = [_BLOCKS[len(spatial)][sorted(spatial).index(axis)] for axis in spatial]
        if chunks := getattr(array, "chunks", None):  # whole chunks, so each is decoded once
            block = [
                max(n // chunks[k], 1) * chunks[k] for n, k in zip(block, spatial, strict=True)
            ]
        self._block_shape = tuple(block)
        is_plain = len(spatial) == 2 and convert is None
        if is_plain and isinstance(array, Decoded) and _SMALL < array._size <= _AT_ONCE:
            self.cache_key = array.key, tuple(spatial)

    def _read(self, region: Region) -> np.ndarray:
        box = [(0, size) for size in self._array.shape]
        for axis, span in zip(self._spatial, region, strict=True):
            box[axis] = span
        try:
            values = self._array.read(tuple(box))
        except Error:
            raise
        except Exception as error:  # each codec has its own exception types
            raise damaged(self._name, error, corner(region)) from error
        return self._arranged(values)

    def _arranged(self, values: np.ndarray) -> np.ndarray:
        values = (self._convert(values) if self._convert else values).transpose(
            *self._others, *self._spatial
        )
        values = values.astype(self.dtype, order="C", copy=False)
        return values.reshape(self.shape[0], *values.shape[len(self._others) :])

    def read_uncached(self) -> np.ndarray:
        if isinstance(self._array, Decoded):
            return self._arranged(self._array.in_memory())
        return super().read_uncached()

    def check(self, pixels: float) -> None:
        """Read three pixels. An array that decodes as a whole is skipped if it exceeds `pixels`."""
        extent = self.shape[1:]
        if not isinstance(self._array, Decoded) or math.prod(extent) <= pixels:
            for share in (0, 0.5, 1):
                self._read(tuple((at := int(share * (size - 1)), at + 1) for size in extent))


def working_dtype(dtype: np.dtype) -> np.dtype:
    """Return `dtype` in native byte order, with bool and float16 widened."""
    swaps: dict[str, Any] = {"bool": np.uint8, "float16": np.float32}
    return np.dtype(swaps.get(dtype.name, dtype.name))


def guessed_spatial(shape: Sequence[int]) -> list[int]:
    """Guess the spatial axes of an array that has no axis names."""
    axes = list(range(len(shape)))
    if len(shape) == 3:
        return axes[:2] if shape[2] == 3 else axes[1:] if shape[0] in (1, 3) else axes
    if len(shape) == 4 and shape[3] <= 4 < shape[0]:
        return axes[:3]
    return axes[-2:] if len(shape) > 3 and shape[-3] == 1 else axes[-3:]
