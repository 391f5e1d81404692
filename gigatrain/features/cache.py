"""A bounded folder with the features of frozen backbones, which runs and folds share.

An entry is the raw vectors of one image. It gets its name only once it is complete, and a process
that has one open can read it even after another has removed it.

A run lists the folder only before it adds its first entry. From then on, a file that all processes
share has the entries' total size, so the time to add one does not grow with their number.
"""

import logging
import os
import shutil
import tempfile
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from gigatrain.features.spool import Spool
from gigatrain.features.vectors import FLOAT
from gigatrain.images.storage import cache
from gigatrain.units import format_bytes

log = logging.getLogger("gigatrain")

_ABANDONED = 3600  # seconds without a write, after which an unfinished entry's process is dead
_COUNT = 8  # bytes at the end of an entry: its number of vectors, which shows that it is whole


class Entry(NamedTuple):
    file: BinaryIO
    vectors: int


def _write(spool: Spool, file: BinaryIO) -> None:
    for _, vectors in spool.pieces():
        file.write(vectors.data)
    file.write(spool.count.to_bytes(_COUNT, "little"))
    file.flush()


def unnamed(spool: Spool) -> Entry:
    """In a temporary file, which ends with its last use."""
    try:
        file = tempfile.TemporaryFile(dir=spool.folder)  # noqa: SIM115
        _write(spool, file)
    except OSError as error:
        raise spool.failure(error) from None
    return Entry(file, spool.count)


class FeatureCache:
    def __init__(self) -> None:
        self.folder, self.limit = cache.root() / "features", cache.size_limit()
        self._start, self._warned = time.time(), False
        self._used: set[str] = set()
        self._total = self.folder / "total"
        self._old: list[tuple[float, int, str]] | None = None  # time, size and key; the oldest last
        self._old_bytes = 0

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.f32"

    def find(self, key: str, width: int) -> Entry | None:
        try:
            file = self._path(key).open("rb")
        except OSError:
            return None
        size = os.fstat(file.fileno()).st_size - _COUNT
        count = int.from_bytes(os.pread(file.fileno(), _COUNT, max(size, 0)), "little")
        if size != count * width * FLOAT.itemsize:
            file.close()
            return None
        with suppress(OSError):  # the folder may be read-only
            os.utime(file.fileno())
        self._used.add(key)
        return Entry(file, count)

    def locked(self, key: str) -> AbstractContextManager:
        """So that concurrent runs wait for an image's features, and do not all compute them."""
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError:
            return nullcontext()
        return cache.locked(self._path(key).with_suffix(".lock"))

    def add(self, key: str, spool: Spool) -> Entry:
        """If the cache has no room, the features are still returned, but not kept."""
        path, size = self._path(key), spool.count * spool.width * FLOAT.itemsize + _COUNT
        part = path.with_suffix(f".{os.urandom(6).hex()}.part")
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            with cache.locked(self.folder / "room.lock"):
                if problem := self._make_room(size):
                    return self._not_kept(spool, problem)
                with part.open("wb") as file:
                    file.truncate(size)  # so that other processes count all of it at once
            with part.open("r+b") as file:
                _write(spool, file)
                os.fsync(file.fileno())  # or a crash could leave zeros under the final name
            entry = Entry(part.open("rb"), spool.count)
            part.replace(path)
        except OSError as error:
            return self._not_kept(spool, f"cannot be written: {error.strerror}")
        finally:
            with suppress(OSError):
                part.unlink()
        self._used.add(key)
        return entry

    def _not_kept(self, spool: Spool, problem: str) -> Entry:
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

    def _is_in_use(self, key: str, status: os.stat_result) -> bool:
        """Whether an entry was used since this run began, so that it must be kept.

        Epochs go round the images, so replacing the oldest entry would remove each just before it
        is needed.
        """
        return key in self._used or status.st_mtime >= self._start

    def _survey(self) -> int:
        """Note the entries that may be removed, and return the size of all."""
        old, total = [], 0
        for file in list(os.scandir(self.folder)):
            key, _, kind = file.name.rpartition(".")
            with suppress(FileNotFoundError):
                status = file.stat()
                if kind == "part" and time.time() - status.st_mtime > _ABANDONED:
                    Path(file).unlink()
                elif kind in ("f32", "part"):
                    total += status.st_size
                if kind == "f32" and not self._is_in_use(key, status):
                    old.append((status.st_mtime, status.st_size, key))
        self._old, self._old_bytes = sorted(old, reverse=True), sum(size for _, size, _ in old)
        return total

    def _read_total(self) -> int:
        if self._old is not None:
            with suppress(FileNotFoundError, ValueError):  # the folder may be deleted at any time
                return int(self._total.read_bytes())
        return self._survey()

    def _remove_oldest(self) -> int:
        """Return the bytes that this frees. The entry may have been used or removed meanwhile."""
        assert self._old
        _, size, key = self._old.pop()
        self._old_bytes -= size
        with suppress(FileNotFoundError):
            if not self._is_in_use(key, self._path(key).stat()):
                self._path(key).unlink()
                return size
        return 0

    def _make_room(self, size: int) -> str | None:
        """Remove the least recently used entries and count `size`, or say why there is no room."""
        total = self._read_total()
        most = min(self.limit - size, total + shutil.disk_usage(self.folder).free - 2 * size)
        while self._old and 0 < total - most <= self._old_bytes:
            total -= self._remove_oldest()
        self._total.write_text(str(total + size if total <= most else total))
        if total <= most:
            return None
        if most == self.limit - size:
            return f"has reached its limit of {format_bytes(self.limit)}"
        return "is on a full disk"
