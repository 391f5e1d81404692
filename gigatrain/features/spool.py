"""Collects a feature map tile by tile in a temporary file, and keeps only its foreground."""

import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gigatrain.errors import Error
from gigatrain.features.vectors import FLOAT
from gigatrain.images.regions import Region, lengths
from gigatrain.images.storage.arrays import read_box

_PIECE = 2**20  # values that are handed out at a time


def _runs(mask: np.ndarray) -> Iterator[tuple[tuple[int, ...], int]]:
    """The first index and the length of each run of true values along the last axis."""
    edges = np.argwhere(np.diff(mask, prepend=False, append=False))
    for first, last in zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True):
        yield tuple(first), last[-1] - first[-1]


class Spool:
    """A sink for the engine. The last channel of `shape` is the mask, which `within` may narrow.

    Each vector has its place in a sparse file, so their order does not depend on the tiles.
    """

    def __init__(
        self,
        shape: Sequence[int],
        dtype: Any,
        folder: Path | None,
        within: np.ndarray | None = None,
    ) -> None:
        self.shape, self.width = tuple(shape), shape[0] - 1
        self.mask = np.zeros(shape[1:], bool)
        self._within = np.broadcast_to(True, shape[1:]) if within is None else within
        self.folder = folder or Path(tempfile.gettempdir())
        try:
            self._file = tempfile.TemporaryFile(dir=self.folder, buffering=0)  # noqa: SIM115
        except OSError as error:
            raise self.failure(error) from None
        weakref.finalize(self, self._file.close)

    @property
    def count(self) -> int:
        return int(np.count_nonzero(self.mask))

    def failure(self, error: OSError) -> Error:
        return Error(
            f"Features cannot be written in {self.folder}: {error.strerror}. Make room there, or "
            "choose another folder with memory.scratch or $TMPDIR."
        )

    def _place(self, region: Region, index: Sequence[int]) -> int:
        at = [lo + i for (lo, _), i in zip(region, index, strict=True)]
        return int(np.ravel_multi_index(at, self.mask.shape))

    def write(self, region: Region, array: np.ndarray) -> None:
        box = tuple(slice(*span) for span in region)
        self.mask[box] = (array[-1] > 0) & self._within[box]
        vectors = np.moveaxis(array[: self.width], 0, -1)
        for index, length in _runs(self.mask[box]):
            run = np.ascontiguousarray(vectors[index[:-1]][index[-1] :][:length], FLOAT)
            if not np.isfinite(run).all():
                raise Error(
                    "the backbone's features are not finite. Look for NaN values in the image, "
                    "or compute in fp32."
                )
            rest = run.reshape(-1).view(np.uint8).data
            offset = self._place(region, index) * self.width * FLOAT.itemsize
            try:
                while rest:
                    written = os.pwrite(self._file.fileno(), rest, offset)
                    rest, offset = rest[written:], offset + written
            except OSError as error:
                raise self.failure(error) from None

    def _vectors(self, first: int, count: int) -> np.ndarray:
        box = (first, first + count), (0, self.width)
        return read_box(self._file.fileno(), 0, (self.mask.size, self.width), FLOAT, box)

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        """What was written to a region, with zeros for background. Ranks send it to each other."""
        region = tuple((span.start, span.stop) for span in index[1:])
        out = np.zeros((*lengths(region), self.shape[0]), np.float32)
        out[..., self.width :] = self.mask[index[1:]][..., None]
        for at, length in _runs(self.mask[index[1:]]):
            run = self._vectors(self._place(region, at), length)
            out[at[:-1]][at[-1] : at[-1] + length, : self.width] = run
        return np.ascontiguousarray(np.moveaxis(out, -1, 0))

    def pieces(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the foreground in row order: flat positions in the map, and their vectors."""
        flat, step = self.mask.reshape(-1), max(_PIECE // self.width, 1)
        for start in range(0, len(flat), step):
            if (part := flat[start : start + step]).any():
                runs = [self._vectors(start + at, length) for (at,), length in _runs(part)]
                yield start + np.flatnonzero(part), np.concatenate(runs)
