"""The processes of a command: their groups, their devices, and how they end when one fails."""

import json
import logging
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

from gigatrain.engine.devices import default_device
from gigatrain.engine.ranks import Ranks
from gigatrain.errors import Error

# A rank may wait for hours while another has a large slide. The dead are found by their pulse.
_PATIENCE = timedelta(days=30)
_BEAT, _SILENCE, _SUSPICIOUS_SILENCE = 0.5, 40, 5  # seconds
_TRANSPORT_ERRORS = "gloo", "nccl", "connection closed", "connection reset"

T = TypeVar("T")


@dataclass
class Job:
    world: Ranks = field(default_factory=Ranks)
    team: Ranks = field(default_factory=Ranks)  # those that share an image
    device: torch.device = field(default_factory=default_device)
    watch: "_Watch | None" = None

    @property
    def teams(self) -> int:
        return self.world.size // self.team.size

    @property
    def team_number(self) -> int:
        return self.world.rank // self.team.size

    @property
    def leads(self) -> bool:
        return self.world.rank == 0

    def each(
        self, work: list[float], do: Callable[[int], T], on_start: Callable[[int, float], None]
    ) -> list[T]:
        """`do` for each of some pieces of work, by one team each, such that all have about as much.

        `on_start` is told how many pieces all teams have done, and how much this one stands for.
        """
        loads, mine = [0.0] * self.teams, []
        for piece in sorted(range(len(work)), key=lambda piece: -work[piece]):
            team = loads.index(min(loads))
            loads[team] += work[piece]
            mine += [piece] * (team == self.team_number)
        own = {}
        for done, piece in enumerate(sorted(mine)):
            on_start(done * self.teams, work[piece] * sum(loads) / loads[self.team_number])
            own[piece] = do(piece)
        found = {piece: value for part in self.world.gather(own) for piece, value in part.items()}
        return [found[piece] for piece in range(len(work))]


def connect() -> dist.Store:
    """To the key-value store where the ranks met."""
    env = os.environ
    store = dist.TCPStore(
        env["MASTER_ADDR"], int(env["MASTER_PORT"]), timeout=timedelta(seconds=20)
    )
    return dist.PrefixStore(f"gigatrain{env.get('TORCHELASTIC_RESTART_COUNT', '')}", store)


class _Watch:
    """A thread that ends this process when any other fails or falls silent, and says why."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size, self.silence = rank, size, float(_SILENCE)
        self._store, self._parent, self._done = connect(), os.getppid(), threading.Event()
        self._ending = threading.Lock()
        self._store.add(f"pulse{rank}", 1)
        self.thread = threading.Thread(target=self._run, daemon=True)

    def _run(self) -> None:
        store, keys = self._store, [f"pulse{rank}" for rank in range(self.size)]
        seen: dict[int, tuple[bytes, float]] = {}
        while not self._done.wait(_BEAT):
            try:
                store.add(keys[self.rank], 1)
                if store.check(["ending"]):
                    self.end(*json.loads(store.get("ending")))
                pulses, now = store.multi_get(keys), time.monotonic()
            except RuntimeError:
                self._abort(
                    f"Lost contact with the first node, {os.environ['MASTER_ADDR']}. See its log."
                )
            for rank, pulse in enumerate(pulses):
                if rank not in seen or seen[rank][0] != pulse:
                    seen[rank] = pulse, now
                elif now - seen[rank][1] > self.silence:
                    self._abort(
                        f"Rank {rank} has stopped answering. It was killed, or its node is down."
                    )
            if os.getppid() != self._parent:
                self._abort(f"The process that started rank {self.rank} was killed.")

    def fail(self, error: BaseException) -> NoReturn:
        chain = [error]
        while chain[-1].__cause__ or chain[-1].__context__:
            chain.append(chain[-1].__cause__ or chain[-1].__context__)  # type: ignore[arg-type]
        texts = (repr(e).lower() for e in chain if isinstance(e, RuntimeError))
        if any(sign in text for text in texts for sign in _TRANSPORT_ERRORS):
            # The cause is on another rank, and the thread is about to find out which.
            self.silence = _SUSPICIOUS_SILENCE
            time.sleep(2 * _SUSPICIOUS_SILENCE)
        elif not isinstance(error, Error) or os.environ.get("GIGATRAIN_TRACEBACK"):
            sys.excepthook(type(error), error, error.__traceback__)
        self._abort(
            str(error) if isinstance(error, Error) else f"Rank {self.rank} failed: {error!r}"
        )

    def _abort(self, cause: str) -> NoReturn:
        self.end(f"Error: {cause}", 1)

    def end(self, message: str, status: int) -> NoReturn:
        """Of every rank. Each node says it once."""
        self._ending.acquire()
        node, first = f"{socket.gethostname()}:{os.environ.get('GROUP_RANK', '')}", True
        with suppress(RuntimeError):
            first = self._store.add(f"told {node}", 1) == 1
        if first:
            print(message, file=sys.stderr, flush=True)
        with suppress(RuntimeError):
            self._store.compare_set("ending", "", json.dumps([message, status]))
        time.sleep(4 * _BEAT)  # the store may live in this process, or in its parent
        os._exit(status)

    def stop_request(self, own: int | None) -> int | None:
        """The signal that any rank has had, given this one's."""
        with suppress(RuntimeError):
            if own is not None:
                self._store.set("stop", str(own))
            return int(self._store.get("stop")) if self._store.check(["stop"]) else None
        return own

    def stop(self) -> None:
        self._done.set()
        self.thread.join()


def _own_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    cards, local = torch.cuda.device_count(), int(os.environ.get("LOCAL_RANK", 0))
    if cards == 1 and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:  # each sees its own
        local = 0
    if local >= cards:
        raise Error(f"This machine has {cards} GPUs, and more were asked for. Lower --devices.")
    torch.cuda.set_device(local)
    return torch.device("cuda", local)


@contextmanager
def joined(per_image: int) -> Iterator[Job]:
    """This process as one of its job. Only the first speaks, unless something is wrong."""
    if "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Job()
        return
    device = _own_device()
    import_module("torch.distributed.nn")  # later, its default arguments would hold the group
    # With both, Python objects travel through RAM and not through the cards.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=_PATIENCE)
    world, team = Ranks(dist.group.WORLD), Ranks()
    if per_image > 1:
        team = Ranks(dist.new_subgroups(per_image, timeout=_PATIENCE)[0])
    watch = _Watch(world.rank, world.size)
    world.gather(None)
    watch.thread.start()
    if world.rank:
        logging.getLogger("gigatrain").setLevel(logging.ERROR)
    try:
        with redirect_stdout(None if world.rank else sys.stdout):
            yield Job(world, team, device, watch)
        world.gather(None)
    except Exception as error:
        watch.fail(error)
    watch.stop()
    world.gather(None)
    # A group's threads end with its last reference. One that outlives Python aborts the process.
    world.group = team.group = None
    dist.destroy_process_group()
