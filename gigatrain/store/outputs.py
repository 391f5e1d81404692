"""A folder that a command writes into. It replaces only files that it has written itself."""

import hashlib
import json
import logging
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from gigatrain.errors import Error
from gigatrain.locks import locked
from gigatrain.text import replacing, unwritable

log = logging.getLogger("gigatrain")


def _digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


class OutputFolder:
    """A command's output folder, with a hidden manifest of the files that it wrote.

    A file that was edited since is the user's. Lines are only ever added to the manifest. Each has
    a file's SHA-256 and its name, or a note in JSON, from which a command can write its tables
    again.
    """

    def __init__(self, path: Path, command: str) -> None:
        self.path, self._command, self._manifest = path, command, path / f".gigatrain-{command}"
        self.notes: list[dict[str, Any]] = []  # those that were there when it was last read
        self._digests: defaultdict[str, set[str]] = defaultdict(set)
        self._position = 0
        self._read()

    def _read(self) -> None:
        with suppress(FileNotFoundError, NotADirectoryError), self._manifest.open("rb") as stream:
            stream.seek(self._position)
            for line in stream:
                if line.startswith(b"{"):
                    with suppress(ValueError):  # cut short by a kill, so that work is done again
                        self.notes.append(json.loads(line))
                elif b" " in line:
                    digest, _, name = os.fsdecode(line.strip()).partition(" ")
                    self._digests[unquote(name, errors="surrogateescape")].add(digest)
            self._position = stream.tell()

    def _append(self, line: str) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with self._manifest.open("ab") as stream:
                # The line break comes first, so that a line that was cut short spoils no other.
                stream.write(f"\n{line}".encode())
        except OSError as error:
            raise unwritable(self._manifest, error) from None

    def note(self, value: dict[str, Any]) -> None:
        self._append(json.dumps(value))

    @contextmanager
    def exclusive(self, announce: bool = False) -> Iterator[None]:
        """Keep other processes of this command out, after reading what they have written."""

        def when_busy() -> None:
            if announce:
                log.warning("Waiting for another %s that writes to %s", self._command, self.path)

        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                supported = stack.enter_context(locked(self._manifest, when_busy))
            except OSError as error:
                raise unwritable(self.path, error) from None
            if announce and not supported:
                advice = f"Run only one {self._command} at a time into it."
                log.warning("%s has no file locks. %s", self.path, advice)
            self._read()
            yield

    def is_ours(self, name: str) -> bool:
        file = self.path / name
        try:
            known = self._digests.get(name)
            return known is not None and not file.is_symlink() and _digest(file) in known
        except OSError:
            return False

    def is_free(self, name: str) -> bool:
        return not os.path.lexists(self.path / name) or self.is_ours(name)

    def check_free(self, *names: str) -> None:
        for name in names:
            if not self.is_free(name):
                raise Error(
                    f"{self.path / name} was not written by {self._command}, or was edited since. "
                    "Move it away, or choose another folder with --output."
                )

    def _list(self, name: str, file: Path) -> None:
        """Add a file to the manifest. Call it before the rename, so a kill leaves none unlisted."""
        self._append(f"{(digest := _digest(file))} {quote(name, errors='surrogateescape')}")
        self._digests[name].add(digest)

    def write(self, name: str, data: bytes) -> None:
        self.check_free(name)
        with replacing(self.path / name) as partial:
            partial.write_bytes(data)
            self._list(name, partial)

    def move_in(self, name: str, finished: Path) -> None:
        self.check_free(name)
        try:
            with finished.open("rb") as file:
                os.fsync(file.fileno())  # or a power cut could leave the new name empty
            self._list(name, finished)
            (self.path / name).parent.mkdir(exist_ok=True)
            shutil.move(finished, self.path / name)
        except OSError as error:
            raise unwritable(self.path / name, error) from None

    def remove(self, names: Iterable[str]) -> None:
        """Delete those of the files that are ours."""
        try:
            for name in filter(self.is_ours, names):
                (self.path / name).unlink(missing_ok=True)
        except OSError as error:
            raise unwritable(self.path, error) from None

    def remove_all(self) -> None:
        """Delete our files that lie directly in the folder."""
        self.remove([name for name in self._digests if Path(name).name == name])
