"""Images that a file keeps in blocks on a fixed grid, which are decoded on threads."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from gigatrain.errors import Error
from gigatrain.images.image import Image, Region, blocks_in, corner, lengths, slices

_OPEN_FILES = 16


@lru_cache(maxsize=1)
def _decoders(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "gigatrain-decode")


@lru_cache(maxsize=_OPEN_FILES)
def _handle(opener: Callable[[Path], Any], path: Path, version: tuple, process: int) -> Any:
    return opener(path)


def damaged(name: object, cause: object, place: Sequence[int] = ()) -> Error:
    at = ", ".join(f"{axis}={value}" for axis, value in zip("xyz", place[::-1], strict=False))
    return Error(
        f"{name} is {f'damaged at {at}' if at else 'cut short or damaged'} ({cause}). "
        "Copy or export the file again, or leave it out."
    )


class File:
    """Names an open file without holding it, so that images can be many, pickled and forked."""

    def __init__(self, path: Path, opener: Callable[[Path], Any]) -> None:
        self.name, self._path, self._opener = str(path), path.resolve(), opener
        status = path.stat()
        self._version: tuple = status.st_mtime_ns, status.st_size

    def handle(self) -> Any:
        """What `opener` made of it. It closes when it has left the cache and its last user."""
        return _handle(self._opener, self._path, self._version, os.getpid())

    def reopen(self) -> None:
        self._version = *self._version[:2], os.urandom(8)


class Level(Image):
    """One resolution of a file."""

    def check(self, pixels: float) -> None:
        """Decode about this many pixels, spread over the image, to find damage early."""
        raise NotImplementedError


class BlockImage(Level):
    def __init__(self, file: File, shape: Sequence[int], dtype: Any, block: Sequence[int]) -> None:
        super().__init__(file.name, shape, dtype, None)
        self._file, self._block_shape = file, tuple(block)

    def _decode(self, handle: Any, number: tuple[int, ...]) -> np.ndarray:
        """One block, channels first. It may reach beyond the image."""
        raise NotImplementedError

    def _read(self, region: Region) -> np.ndarray:
        out = np.empty((self.shape[0], *lengths(region)), self.dtype)

        def fill(block: tuple[tuple[int, ...], Region]) -> None:
            number, part = block
            origin = [i * step for i, step in zip(number, self._block_shape, strict=True)]
            try:
                values = self._decode(self._file.handle(), number)
                out[slices(part, corner(region))] = values[slices(part, origin)]
            except Exception as error:  # each codec has its own
                self._file.reopen()  # OpenSlide fails for good after one bad tile
                raise damaged(self._name, error, origin) from error

        list(_decoders(os.getpid()).map(fill, blocks_in(region, self._block_shape)))
        return out

    def check(self, pixels: float) -> None:
        grid = [-(-n // step) for n, step in zip(self.shape[1:], self._block_shape, strict=True)]
        count = min(math.prod(grid), math.ceil(pixels / math.prod(self._block_shape)))
        for flat in np.linspace(0, math.prod(grid) - 1, count).round().astype(int):
            origin = np.multiply(np.unravel_index(flat, grid), self._block_shape).tolist()
            self._read(tuple((at, at + 1) for at in origin))
