"""A folder of cached files with a size limit, which processes share.

An entry is written under a temporary name and renamed once it is complete. A process that has an
entry open can still read it after another has evicted it.

The file `total` holds the size of all entries, so adding one does not require listing the folder.
"""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from platformdirs.unix import Unix

from gigatrain.locks import locked
from gigatrain.units import format_bytes, parse_bytes

_ABANDONED = 3600  # seconds without a write, after which a part or lock file is removed


def user_cache() -> Path:
    """The folder `gigatrain` in `$XDG_CACHE_HOME` or `~/.cache`, on macOS too."""
    return Unix("gigatrain").user_cache_path


def cache_settings(name: str) -> tuple[Path, int]:
    """The folder of the cache `name` and its size limit in bytes, from the environment."""
    root = Path(os.environ.get("GIGATRAIN_CACHE") or user_cache())
    return root / name, parse_bytes(os.environ.get("GIGATRAIN_CACHE_SIZE") or "20GiB")


@contextmanager
def temporary_lock(path: Path) -> Iterator[None]:
    """Hold a lock whose file is removed afterwards. Go on without it if it cannot be created."""
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(locked(path))
            stack.callback(_remove, path)
        yield


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


class NoRoom(Exception):
    """An entry does not fit. The message says why."""


class DiskCache:
    """Files named by a key and `suffix`. The least recently used ones make room for new ones.

    If entries are `required`, one is stored even above the limit, and may evict all others.
    Otherwise, entries used since this object was made are kept, and a new one is refused instead:
    epochs cycle through the images, so each entry would be evicted just before its next use.
    """

    def __init__(self, folder: Path, limit: int, suffix: str, required: bool) -> None:
        self.folder, self.limit, self._suffix, self._required = folder, limit, suffix, required
        self._total, self._start = folder / "total", time.time_ns()
        self._used: set[str] = set()  # file times can lag behind the clock
        # The time, size and path of each entry that may be evicted, with the oldest last.
        self._evictable: list[tuple[int, int, Path]] = []
        self._evictable_bytes, self._scanned = 0, False

    def open(self, key: str) -> BinaryIO | None:
        """Open an entry and mark it as used. Returns None if it is missing."""
        try:
            file = (self.folder / f"{key}{self._suffix}").open("rb")
        except OSError:
            return None
        with suppress(OSError):  # the folder may be read-only
            os.utime(file.fileno())
        self._used.add(key)
        return file

    @contextmanager
    def locked(self, key: str) -> Iterator[None]:
        """Keep processes from computing one entry at once. Entries are correct without it too."""
        with suppress(OSError):
            self._create_folder()
        with temporary_lock(self.folder / f"{key}.lock"):
            yield

    def store(self, key: str, size: int, write: Callable[[BinaryIO], None]) -> BinaryIO:
        """Add an entry of the `size` bytes that `write` writes, and return it open.

        Raises `NoRoom` if it does not fit, and `OSError` if the folder cannot be written.
        """
        part = self.folder / f"{key}.{os.urandom(6).hex()}.part"
        self._create_folder()
        with ExitStack() as on_failure:
            with locked(self.folder / "lock"):
                self._reserve(size)
                on_failure.callback(_remove, self._total)  # so that the folder is counted again
                on_failure.callback(_remove, part)
                file = on_failure.enter_context(part.open("w+b"))
                file.truncate(size)  # so that other processes count all of it at once
            write(file)
            file.seek(0)
            file.flush()
            os.fsync(file.fileno())  # or a crash could leave zeros under the final name
            # A scan could miss a file during its rename. The folder may be deleted at any time.
            with suppress(FileNotFoundError), locked(self.folder / "lock"):
                part.replace(self.folder / f"{key}{self._suffix}")
            on_failure.pop_all()
        self._used.add(key)
        return file

    def _create_folder(self) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)  # it holds patients' data

    def _scan(self) -> int:
        """Remove abandoned files, list the evictable entries, and return the size of all."""
        entries, total = [], 0
        for path in list(self.folder.iterdir()):
            with suppress(FileNotFoundError):
                status = path.stat()
                if path.suffix in (".part", ".lock") and time.time() - status.st_mtime > _ABANDONED:
                    path.unlink()
                elif path.suffix in (".part", self._suffix):
                    total += status.st_size
                in_use = path.stem in self._used or status.st_mtime_ns >= self._start
                if path.suffix == self._suffix and (self._required or not in_use):
                    entries.append((status.st_mtime_ns, status.st_size, path))
        self._evictable, self._scanned = sorted(entries, reverse=True), True
        self._evictable_bytes = sum(size for _, size, _ in entries)
        return total

    def _read_total(self) -> int:
        if self._scanned:
            with suppress(FileNotFoundError, ValueError):
                return int(self._total.read_bytes())
        return self._scan()

    def _evict(self, total: int, size: int) -> tuple[int, bool]:
        """Evict entries to make room for `size`. Returns the new total, and whether it fits."""
        # At least `size` bytes of the disk should stay free afterwards.
        most = min(self.limit - size, total + shutil.disk_usage(self.folder).free - 2 * size)
        while self._evictable and total > most:
            if not self._required and total - most > self._evictable_bytes:
                break
            used_at, length, path = self._evictable.pop()
            self._evictable_bytes -= length
            with suppress(FileNotFoundError):
                if path.stat().st_mtime_ns == used_at:  # otherwise it was used since the scan
                    path.unlink()
                    total -= length
        return total, total <= most

    def _reserve(self, size: int) -> None:
        """Make room for `size` bytes and add them to the total, or raise `NoRoom`."""
        total, fits = self._evict(self._read_total(), size)
        if self._required and not fits:
            total, _ = self._evict(self._scan(), size)
            fits = size <= shutil.disk_usage(self.folder).free
        self._total.write_text(str(total + size if fits else total))
        if fits:
            return
        if self._required:
            raise NoRoom(f"only {format_bytes(shutil.disk_usage(self.folder).free)} are free")
        if total + size > self.limit:
            raise NoRoom(f"has reached its limit of {format_bytes(self.limit)}")
        raise NoRoom("is on a full disk")
