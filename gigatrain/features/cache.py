"""The disk cache of frozen backbones' features, which runs and folds share.

An entry holds the raw vectors of one image, their flat positions in the feature map, the map's
shape, and their number.
"""

import logging
import os
import tempfile
from functools import partial
from typing import BinaryIO, NamedTuple

import numpy as np

from gigatrain.disk_cache import DiskCache, NoRoom, cache_settings
from gigatrain.features.spool import Spool
from gigatrain.features.vectors import FLOAT, MOST_AXES, POSITION

log = logging.getLogger("gigatrain")

_COUNT = 8  # bytes for the number of vectors, which also shows that an entry is complete


class Entry(NamedTuple):
    file: BinaryIO
    vectors: int


def _size(count: int, width: int) -> int:
    return count * width * FLOAT.itemsize + (count + MOST_AXES) * POSITION.itemsize + _COUNT


def _write(spool: Spool, file: BinaryIO) -> None:
    for _, vectors in spool.pieces():
        file.write(vectors.data)
    shape = ((1,) * MOST_AXES + spool.mask.shape)[-MOST_AXES:]
    file.write(np.concatenate([np.flatnonzero(spool.mask), shape], dtype=POSITION).data)
    file.write(spool.count.to_bytes(_COUNT, "little"))
    file.flush()


def unnamed(spool: Spool) -> Entry:
    """Write the features to a temporary file, which disappears when it is closed."""
    try:
        file = tempfile.TemporaryFile(dir=spool.folder)  # noqa: SIM115
        _write(spool, file)
    except OSError as error:
        raise spool.failure(error) from None
    return Entry(file, spool.count)


class FeatureCache(DiskCache):
    def __init__(self) -> None:
        super().__init__(*cache_settings("features"), ".f32", required=False)
        self._warned = False

    def find(self, key: str, width: int) -> Entry | None:
        """Open an entry with vectors of `width` values. Returns None if it is missing or cut."""
        if (file := self.open(key)) is None:
            return None
        size = os.fstat(file.fileno()).st_size - _COUNT
        count = int.from_bytes(os.pread(file.fileno(), _COUNT, max(size, 0)), "little")
        if size + _COUNT != _size(count, width):
            file.close()
            return None
        return Entry(file, count)

    def add(self, key: str, spool: Spool) -> Entry:
        """Store features and return their entry. Without room, it is in a temporary file."""
        size = _size(spool.count, spool.width)
        try:
            return Entry(self.store(key, size, partial(_write, spool)), spool.count)
        except NoRoom as error:
            problem = str(error)
        except OSError as error:
            problem = f"cannot be written: {error.strerror}"
        if not self._warned:
            log.warning(
                "The cache of features in %s %s. Some images will be computed again in each "
                "epoch, with the same result. Raise GIGATRAIN_CACHE_SIZE, or set GIGATRAIN_CACHE "
                "to a folder with room.",
                self.folder,
                problem,
            )
        self._warned = True
        return unnamed(spool)
