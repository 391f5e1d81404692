"""A lock between processes, which the system releases however its holder ends."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import lock_descriptor


@contextmanager
def locked(path: Path, when_busy: Callable[[], None] = lambda: None) -> Iterator[bool]:
    """Hold a lock on a file, which is created if need be. Yields False if locks are unsupported.

    `when_busy` is called before waiting for another holder, and may raise instead.
    """
    # A `FileLock` would fall back to a marker file, which a kill leaves behind.
    with path.open("ab") as file:
        try:
            if not lock_descriptor(file.fileno(), blocking=False):
                when_busy()
                lock_descriptor(file.fileno())
            supported = True
        except OSError:  # as on some network file systems
            supported = False
        yield supported
