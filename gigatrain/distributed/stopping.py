"""Stops a command at a signal or a time limit, with its work saved, in the middle of an image.

A thread does it, since the main one may spend an hour in a step or in waiting for another rank.
"""

import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import psutil

from gigatrain.distributed.job import Job
from gigatrain.errors import Error

_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1
_POLL = 0.5  # seconds


def seconds_running() -> float:
    """The time since the command started, from which `train.hours` counts."""
    return time.time() - _start_time()


@cache
def _start_time() -> float:
    return psutil.Process().create_time()


def _stop(job: Job, save: Callable[[], None], kept: str, number: int) -> None:
    """Save and exit. `number` is the signal, or 0 for the time limit."""
    why = signal.Signals(number).name if number else "train.hours"
    message = f"Stopped by {why}, with {kept}. Run the same command to resume."
    status = 128 + number if number else 0
    try:
        save()
    except Error as error:
        message, status = f"Error: {error}", 1
    if job.watch:
        job.watch.end(message, status)
    print(f"\n{message}", file=sys.stderr, flush=True)
    os._exit(status)


@contextmanager
def stoppable(
    job: Job, hours: float | None, save: Callable[[], None], kept: str = "a checkpoint"
) -> Iterator[None]:
    """At a signal or after `hours`, call `save` on rank 0 from another thread, then exit."""
    if threading.current_thread() is not threading.main_thread():  # it cannot handle signals
        yield
        return
    limit = 3600 * (hours or float("inf"))
    done = threading.Event()
    reader, writer = socket.socketpair()

    def wait() -> None:
        while not done.is_set():
            number = 0 if seconds_running() > limit else None
            if (
                select.select([reader], [], [], _POLL)[0]
                and (sent := reader.recv(1)[0]) in _SIGNALS
            ):
                number = sent
            if job.watch:
                number = job.watch.stop_request(number)
            if number is not None and job.leads:
                _stop(job, save, kept, number)

    writer.setblocking(False)
    before: dict[Any, Any] = {number: signal.signal(number, lambda *_: None) for number in _SIGNALS}
    descriptor = signal.set_wakeup_fd(writer.fileno())
    thread = threading.Thread(target=wait, daemon=True)
    thread.start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(descriptor)
        for number, handler in before.items():
            signal.signal(number, handler)
        done.set()
        writer.send(b"\0")
        thread.join()
        reader.close()
        writer.close()
