"""The feature vectors of an image's foreground, as an `Image` that the engine can tile.

The vectors stand in one column, so background takes no room. Only an aggregator asks where each of
them lies.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np

from gigatrain.errors import Error
from gigatrain.images.image import Image
from gigatrain.images.regions import Region
from gigatrain.images.storage.arrays import read_box

FLOAT, POSITION = np.dtype("<f4"), np.dtype("<i8")
MOST_AXES = 3
_BLOCK = 2**17  # values that are transposed at a time, within the CPU's cache


class Vectors(Image):
    """`count` vectors of `width` values, with the shape (width, count, 1), or one more 1 in 3D.

    The vectors of this class are all zero, which is enough to plan a call.
    """

    def __init__(self, name: str, count: int, width: int, rank: int = 2) -> None:
        super().__init__(name, (width, count, *[1] * (rank - 1)), np.float32, None)
        self.count, self.width = count, width

    @contextmanager
    def rows(self) -> Iterator[Any]:
        """Yields an object whose slices are arrays (vectors, width)."""
        yield np.broadcast_to(np.float32(0), (self.count, self.width))

    def coords(self) -> np.ndarray | None:
        """Each vector's corner as (x, y) or (x, y, z), in pixels of the network's input."""
        return None

    def _read(self, region: Region) -> np.ndarray:
        (first, stop), step = region[0], max(_BLOCK // self.width, 1)
        out = np.empty((self.width, stop - first), np.float32)
        with self.rows() as rows:
            for start in range(first, stop, step):
                out[:, start - first : start - first + step] = rows[
                    start : min(start + step, stop)
                ].T
        return self._finite(out.reshape(self.width, stop - first, *self.shape[2:]))

    def _finite(self, values: np.ndarray) -> np.ndarray:
        if not np.isfinite(values).all():
            raise Error(
                f"{self._name} has features that are NaN or infinite. Make them again in float32, "
                "or leave it out."
            )
        return values

    def drawn(self, count: int, generator: np.random.Generator) -> "Vectors":
        """A random subset of `count` vectors, or all of them if there are no more."""
        if count >= self.count:
            return self
        return _Subset(self, np.sort(generator.choice(self.count, count, replace=False)))


class _Subset(Vectors):
    def __init__(self, source: Vectors, chosen: np.ndarray) -> None:
        super().__init__(source._name, len(chosen), source.width, len(source.shape) - 1)
        self._source, self._chosen = source, chosen

    def coords(self) -> np.ndarray | None:
        return None if (coords := self._source.coords()) is None else coords[self._chosen]

    def _read(self, region: Region) -> np.ndarray:
        with self._source.rows() as rows:
            picked = [rows[at : at + 1] for at in self._chosen[slice(*region[0])].tolist()]
        values = np.concatenate(picked, dtype=np.float32).T.reshape(self.width, -1, *self.shape[2:])
        return self._finite(values)


class _RawRows:
    def __init__(self, file: BinaryIO, shape: tuple[int, int]) -> None:
        self._file, self._shape = file, shape

    def __getitem__(self, span: slice) -> np.ndarray:
        box = (span.start, span.stop), (0, self._shape[1])
        return read_box(self._file.fileno(), 0, self._shape, FLOAT, box)


class RawVectors(Vectors):
    """The vectors in an open entry of the cache, which is closed when they are let go.

    `corners` gives their `coords` from their flat positions in the feature map, and its shape.
    """

    def __init__(
        self,
        name: str,
        file: BinaryIO,
        count: int,
        width: int,
        rank: int,
        corners: Callable[[np.ndarray, list[int]], np.ndarray] | None = None,
    ) -> None:
        super().__init__(name, count, width, rank)
        self._file, self._corners = file, corners
        weakref.finalize(self, file.close)

    def coords(self) -> np.ndarray | None:
        if self._corners is None:
            return None
        start, length = self.count * self.width * FLOAT.itemsize, self.count + MOST_AXES
        places = read_box(self._file.fileno(), start, (length,), POSITION, ((0, length),))
        return self._corners(places[: self.count], places[1 - len(self.shape) :].tolist())

    @contextmanager
    def rows(self) -> Iterator[Any]:
        yield _RawRows(self._file, (self.count, self.width))


class Padded(Image):
    """The vectors of several images as one batch, with zeros after the shorter ones.

    Each has a last channel that is 1 where there is a vector.
    """

    def __init__(self, parts: Sequence[Vectors]) -> None:
        first, longest = parts[0], max(part.count for part in parts)
        shape = len(parts) * (first.width + 1), longest, *first.shape[2:]
        super().__init__(first._name, shape, np.float32, None)
        self._parts, self.batch = parts, len(parts)

    def _read(self, region: Region) -> np.ndarray:
        (first, stop), rest = region[0], region[1:]
        out = np.zeros((self.batch, self._parts[0].width + 1, stop - first), np.float32)
        for part, values in zip(self._parts, out, strict=True):
            if (count := min(part.count, stop) - first) > 0:
                values[:-1, :count] = part._read(((first, first + count), *rest)).reshape(-1, count)
                values[-1, :count] = 1
        return out.reshape(-1, stop - first, *self.shape[2:])
