"""Ends every process of a command when one of them fails or stops answering."""

import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import NoReturn

import torch.distributed as dist

from gigatrain.engine import gpu_failure
from gigatrain.errors import Error, causes

_HEARTBEAT, _SILENCE, _SILENCE_AFTER_ERROR = 0.5, 40, 5  # seconds
START_UP = 600  # seconds for all ranks to arrive, and as long again to connect
_TRANSPORT_ERRORS = "gloo", "nccl", "connection closed", "connection reset"
NETWORK_ADVICE = (
    "Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to the network interface that the nodes share. "
    "Under SLURM, give each task a GPU with --gpus-per-node, not --gpus-per-task."
)


def prefixed(store: dist.Store) -> dist.Store:
    """The store with a key prefix for this restart, since torchrun reuses one store."""
    return dist.PrefixStore(f"gigatrain{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}", store)


def connect() -> dist.Store:
    """A new connection to the rendezvous store."""
    env = os.environ
    store = dist.TCPStore(
        env["MASTER_ADDR"], int(env["MASTER_PORT"]), timeout=timedelta(seconds=20)
    )
    return prefixed(store)


class Watchdog:
    """A thread that ends this process when any other fails or stops responding, and says why."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size, self.silence = rank, size, float(_SILENCE)
        self._store, self._parent, self._done = connect(), os.getppid(), threading.Event()
        self._ending = threading.Lock()
        self.before_exit: Callable[[], None] | None = None
        self.connect_by = time.monotonic() + START_UP  # infinite once the groups work
        self.thread = threading.Thread(target=self._run, daemon=True)

    def _run(self) -> None:
        store, keys = self._store, [f"heartbeat{rank}" for rank in range(self.size)]
        seen: dict[int, tuple[bytes, float]] = {}
        while not self._done.wait(_HEARTBEAT):
            try:
                store.add(keys[self.rank], 1)
                if store.check(["ending"]):
                    self.end(*json.loads(store.get("ending")))
                heartbeats, now = store.multi_get(keys), time.monotonic()
            except RuntimeError:
                self._abort(
                    f"Lost contact with the first node, {os.environ['MASTER_ADDR']}. See its log."
                )
            for rank, heartbeat in enumerate(heartbeats):
                if rank not in seen or seen[rank][0] != heartbeat:
                    seen[rank] = heartbeat, now
                elif now - seen[rank][1] > self.silence:
                    self._abort(
                        f"Rank {rank} has stopped answering. It was killed, or its node is down."
                    )
            if now > self.connect_by:
                self._abort(f"The ranks did not connect within {START_UP} s. {NETWORK_ADVICE}")
            if os.getppid() != self._parent:
                self._abort(f"The process that started rank {self.rank} was killed.")

    def fail(self, error: BaseException) -> NoReturn:
        texts = (repr(e).lower() for e in causes(error) if isinstance(e, RuntimeError))
        if failure := gpu_failure(error):
            if os.environ.get("GIGATRAIN_TRACEBACK"):
                sys.excepthook(type(error), error, error.__traceback__)
            where = "" if "On rank " in str(failure) else f"On rank {self.rank}: "
            self._abort(f"{where}{failure}")
        if any(sign in text for text in texts for sign in _TRANSPORT_ERRORS):
            # The cause is on another rank, and the thread is about to find out which.
            self.silence = _SILENCE_AFTER_ERROR
            time.sleep(2 * _SILENCE_AFTER_ERROR)
        elif not isinstance(error, Error) or os.environ.get("GIGATRAIN_TRACEBACK"):
            sys.excepthook(type(error), error, error.__traceback__)
        self._abort(
            str(error) if isinstance(error, Error) else f"Rank {self.rank} failed: {error!r}"
        )

    def _abort(self, cause: str) -> NoReturn:
        self.end(f"Error: {cause}", 1)

    def end(self, message: str, status: int) -> NoReturn:
        """End every rank with `status`. Each node prints `message` once."""
        self._ending.acquire()
        node, first = f"{socket.gethostname()}:{os.environ.get('GROUP_RANK', '')}", True
        with suppress(RuntimeError):
            first = self._store.add(f"told {node}", 1) == 1
        if first:
            print(message, file=sys.stderr, flush=True)
        with suppress(RuntimeError):
            self._store.compare_set("ending", "", json.dumps([message, status]))
        if save := self.before_exit:
            with suppress(Exception):  # nothing may keep the process from ending
                save()
        time.sleep(4 * _HEARTBEAT)  # the store may live in this process, or in its parent
        os._exit(status)

    def stop_request(self, own: int | None) -> int | None:
        """Publish this rank's stop signal, if any, and return one that any rank received."""
        with suppress(RuntimeError):
            if own is not None:
                self._store.set("stop", str(own))
            return int(self._store.get("stop")) if self._store.check(["stop"]) else None
        return own

    def stop(self) -> None:
        self._done.set()
        self.thread.join()
