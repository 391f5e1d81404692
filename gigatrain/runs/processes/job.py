"""The processes of a command: their groups, their devices, and how they end when one fails."""

import json
import logging
import math
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from importlib import import_module
from typing import NoReturn, TypeVar

import torch
import torch.distributed as dist

from gigatrain.engine.backend import cards
from gigatrain.engine.backend.devices import default_device
from gigatrain.engine.backend.ranks import Ranks
from gigatrain.engine.precision import without_tf32
from gigatrain.errors import Error

# A rank may wait for hours while another has a large slide. Heartbeats detect dead ranks instead.
_COLLECTIVE_TIMEOUT = timedelta(days=30)
_HEARTBEAT, _SILENCE, _SILENCE_AFTER_ERROR = 0.5, 40, 5  # seconds
_START_UP = 600  # seconds for all ranks to arrive, and as long again to connect
_TRANSPORT_ERRORS = "gloo", "nccl", "connection closed", "connection reset"
_NETWORK_ADVICE = (
    "Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to the network interface that the nodes share. "
    "Under SLURM, give each task a GPU with --gpus-per-node, not --gpus-per-task."
)

T = TypeVar("T")


@dataclass
class Job:
    """This process's place among the processes of a command. A team shares each image."""

    world: Ranks = field(default_factory=Ranks)
    team: Ranks = field(default_factory=Ranks)  # the ranks that share an image with this one
    device: torch.device = field(default_factory=default_device)
    watch: "_Watchdog | None" = None

    @property
    def teams(self) -> int:
        return self.world.size // self.team.size

    @property
    def team_number(self) -> int:
        return self.world.rank // self.team.size

    @property
    def leads(self) -> bool:
        return self.world.rank == 0

    def share(self, work: list[float]) -> tuple[list[int], float]:
        """Balance items of the given costs over the teams. Returns this team's items and cost."""
        loads, mine = [0.0] * self.teams, []
        for piece in sorted(range(len(work)), key=lambda piece: -work[piece]):
            team = loads.index(min(loads))
            loads[team] += work[piece]
            if team == self.team_number:
                mine.append(piece)
        return sorted(mine), loads[self.team_number]

    def each(
        self, work: list[float], do: Callable[[int], T], on_start: Callable[[int, float], None]
    ) -> list[T]:
        """Call `do(i)` for each item on the team whose `share` it is, and gather all results.

        `on_start` gets estimates for all teams: the items done, and the cost of the current ones.
        """
        (mine, load), total, own = self.share(work), sum(work), {}
        for done, piece in enumerate(mine):
            on_start(done * self.teams, work[piece] * total / load)
            own[piece] = do(piece)
        found = {piece: value for part in self.world.gather(own) for piece, value in part.items()}
        return [found[piece] for piece in range(len(work))]

    @contextmanager
    def finishing(self, save: Callable[[], None]) -> Iterator[None]:
        """Call `save` however the block ends: from another thread, if another rank ends the job."""
        if self.watch:
            self.watch.before_exit = save
        try:
            yield
        finally:
            save()
            if self.watch:
                self.watch.before_exit = None


def _prefixed(store: dist.Store) -> dist.Store:
    """torchrun keeps one store across restarts."""
    return dist.PrefixStore(f"gigatrain{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}", store)


def connect() -> dist.Store:
    """A new connection to the rendezvous store."""
    env = os.environ
    store = dist.TCPStore(
        env["MASTER_ADDR"], int(env["MASTER_PORT"]), timeout=timedelta(seconds=20)
    )
    return _prefixed(store)


class _Watchdog:
    """A thread that ends this process when any other fails or stops responding, and says why."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size, self.silence = rank, size, float(_SILENCE)
        self._store, self._parent, self._done = connect(), os.getppid(), threading.Event()
        self._ending = threading.Lock()
        self.before_exit: Callable[[], None] | None = None
        self.connect_by = time.monotonic() + _START_UP  # infinite once the groups work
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
                self._abort(f"The ranks did not connect within {_START_UP} s. {_NETWORK_ADVICE}")
            if os.getppid() != self._parent:
                self._abort(f"The process that started rank {self.rank} was killed.")

    def fail(self, error: BaseException) -> NoReturn:
        texts = (repr(e).lower() for e in cards.causes(error) if isinstance(e, RuntimeError))
        if failure := cards.failure_behind(error):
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


def _rendezvous(rank: int, size: int) -> dist.Store:
    """Wait for every rank to start. init_process_group would wait for `_COLLECTIVE_TIMEOUT`."""
    env, limit = os.environ, timedelta(seconds=_START_UP)
    keys = [f"heartbeat{other}" for other in range(size)]
    try:
        # With a size of 1 it returns at once, so that those who are missing can be named.
        store = _prefixed(next(dist.rendezvous("env://", rank, 1, timeout=limit))[0])
        store.add(keys[rank], 1)
        deadline = time.monotonic() + _START_UP
        while not store.check(keys) and time.monotonic() < deadline:
            time.sleep(0.05)
        missing = [str(other) for other, key in enumerate(keys) if not store.check([key])]
    except RuntimeError as error:
        raise Error(
            f"Rank {rank} cannot meet the others at {env['MASTER_ADDR']}:{env['MASTER_PORT']}: "
            f"{str(error).splitlines()[0].rstrip('.')}. See the first node's log, and check "
            "MASTER_ADDR and MASTER_PORT."
        ) from error
    if missing:
        raise Error(f"Rank {', '.join(missing)} did not start within {_START_UP} s. See its log.")
    return store


def _own_card() -> int | None:
    if not torch.cuda.is_available():
        return None
    count, local = torch.cuda.device_count(), int(os.environ.get("LOCAL_RANK", 0))
    if count == 1 and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:  # each sees its own
        return 0
    if local >= count:
        raise Error(f"This machine has {count} GPUs, and more were asked for. Lower --devices.")
    return local


def _own_device(store: dist.Store, rank: int, size: int) -> torch.device:
    """This rank's device. A mix of CPUs and GPUs is refused, since it would deadlock."""
    index = _own_card()
    problem = cards.problem(index)
    store.set(f"device{rank}", "cpu" if index is None or problem else "cuda")
    kinds = store.multi_get([f"device{other}" for other in range(size)])
    if index is not None and not problem:
        return torch.device("cuda", index)
    if b"cuda" in kinds:
        reason = problem or "Give it one, or hide them all with an empty CUDA_VISIBLE_DEVICES."
        raise Error(
            f"Rank {rank} on {socket.gethostname()} has no usable GPU, unlike others. {reason}"
        )
    if problem:
        cards.warn_of_cpu(problem)
    return torch.device("cpu")


def _groups(
    store: dist.Store, rank: int, size: int, per_image: int, device: torch.device
) -> tuple[Ranks, Ranks]:
    """The world and this rank's team, with NCCL's buffers allocated."""
    import_module("torch.distributed.nn")  # later, its default arguments would hold the group
    # With both, Python objects travel through RAM and not through the cards.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    try:
        dist.init_process_group(
            backend, timeout=_COLLECTIVE_TIMEOUT, store=store, rank=rank, world_size=size
        )
        world, team = Ranks(dist.group.WORLD), Ranks()
        if per_image > 1:
            team = Ranks(dist.new_subgroups(per_image, timeout=_COLLECTIVE_TIMEOUT)[0])
        if per_image < size:  # teams add up their gradients, and send each other nothing else
            world.warm_up(device, pairs=False)
        team.warm_up(device)
        world.gather(None)
    except RuntimeError as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise Error(
            f"Rank {rank} cannot connect to the others: {cause}. {_NETWORK_ADVICE}"
        ) from error
    return world, team


@contextmanager
def joined(per_image: int) -> Iterator[Job]:
    """Join the command's other processes, if any. Only rank 0 prints, except for errors."""
    alone = "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1
    # Here, and not only under autocast, so that backward is in true float32 too.
    with without_tf32(), _alone() if alone else _among_ranks(per_image) as job:
        yield job


@contextmanager
def _alone() -> Iterator[Job]:
    try:
        yield Job()
    except (RuntimeError, Error) as error:  # a kernel's error shows at any later CUDA call
        if (failure := cards.failure_behind(error)) and failure not in cards.causes(error):
            raise failure from error
        raise


@contextmanager
def _among_ranks(per_image: int) -> Iterator[Job]:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if rank:
        logging.getLogger("gigatrain").setLevel(logging.ERROR)
    torch.cuda.is_available()  # starts the driver, which can take long and would stop the heartbeat
    store = _rendezvous(rank, size)
    watch = _Watchdog(rank, size)
    watch.thread.start()
    try:
        device = _own_device(store, rank, size)
        world, team = _groups(store, rank, size, per_image, device)
        watch.connect_by = math.inf
        if rank and team.rank == 0:  # it opens images that the first rank never sees
            logging.getLogger("gigatrain.images").setLevel(logging.WARNING)
        with redirect_stdout(None if rank else sys.stdout):
            yield Job(world, team, device, watch)
        world.gather(None)
    except Exception as error:
        watch.fail(error)
    watch.stop()
    world.gather(None)
    # A group's threads end with its last reference. One that outlives Python aborts the process.
    world.group = team.group = None
    dist.destroy_process_group()
