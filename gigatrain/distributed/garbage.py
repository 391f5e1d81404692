"""Keeps Python's garbage collector from stalling a loop over images."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_FROZEN_BY_PYTHON = 10_000  # more than it has by itself, which from 3.12 is some hundreds


@contextmanager
def short_collections() -> Iterator[None]:
    """Limit garbage collection to the objects that are made inside the block.

    Looking through those of the libraries stops every thread, and so the GPU, for 0.2 s.
    """
    if gc.get_freeze_count() > _FROZEN_BY_PYTHON:  # the program's own doing, not ours to undo
        yield
        return
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
