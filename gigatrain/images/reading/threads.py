"""The threads that read images, one for each core."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import TypeVar

DECODING_THREAD = "gigatrain-decode"
_MAX_THREADS = 16  # more would only wait for the GIL
_BATCHES = 4  # batches per thread: each costs Python time, but several balance the load

T = TypeVar("T")


def core_count() -> int:
    """The cores that this process may use, which under SLURM are fewer than the machine has."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def thread_count() -> int:
    return min(core_count(), _MAX_THREADS)


@lru_cache(maxsize=2)
def _pool(name: str, process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count(), name)


def in_parallel(work: Callable[[T], object], items: Sequence[T], pool: str) -> None:
    """Call `work` on each item, and raise the first error once all threads are done.

    A caller that is a thread of `pool` does the work itself, since waiting could deadlock.
    """
    name = f"{DECODING_THREAD}-{pool}"

    def run(batch: Sequence[T]) -> None:
        for item in batch:
            work(item)

    if threading.current_thread().name.startswith(name):
        return run(items)
    size = len(items) // (_BATCHES * thread_count()) + 1
    submit = _pool(name, os.getpid()).submit
    futures = [submit(run, items[at : at + size]) for at in range(0, len(items), size)]
    for error in [future.exception() for future in futures]:
        if error:
            raise error
