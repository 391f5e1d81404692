"""A temporary file for data that is produced in one order and written in another."""

import os
import tempfile
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


class Spool:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._reading = file, threading.Lock()
        self._places: dict[Hashable, tuple[int, int]] = {}
        self.size = 0

    def __setitem__(self, key: Hashable, data: bytes | bytearray) -> None:
        self._places[key] = self._file.seek(0, os.SEEK_END), len(data)
        self.size += self._file.write(data)

    def __getitem__(self, key: Hashable) -> bytes:
        offset, length = self._places[key]
        with self._reading:
            self._file.seek(offset)
            return self._file.read(length)


@contextmanager
def spool_beside(path: Path) -> Iterator[Spool]:
    """A spool in the folder of `path`, since the system's temporary folder may be in RAM."""
    with tempfile.TemporaryFile(dir=path.parent) as file:
        yield Spool(file)
