"""Connects the processes of a command, and gives each its device."""

import logging
import math
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta
from importlib import import_module

import torch
import torch.distributed as dist

from gigatrain.distributed.job import Job
from gigatrain.distributed.watchdog import NETWORK_ADVICE, START_UP, Watchdog, prefixed
from gigatrain.engine import Ranks, gpu_failure, select_gpu, without_tf32
from gigatrain.errors import Error, causes

# A rank may wait for hours while another has a large slide. Heartbeats detect dead ranks instead.
_COLLECTIVE_TIMEOUT = timedelta(days=30)


def _rendezvous(rank: int, size: int) -> dist.Store:
    """Wait for every rank to start. init_process_group would wait for `_COLLECTIVE_TIMEOUT`."""
    env, limit = os.environ, timedelta(seconds=START_UP)
    keys = [f"heartbeat{other}" for other in range(size)]
    try:
        # With a size of 1 it returns at once, so that those who are missing can be named.
        store = prefixed(next(dist.rendezvous("env://", rank, 1, timeout=limit))[0])
        store.add(keys[rank], 1)
        deadline = time.monotonic() + START_UP
        while not store.check(keys) and time.monotonic() < deadline:
            time.sleep(0.05)
        missing = [str(other) for other, key in enumerate(keys) if not store.check([key])]
    except RuntimeError as error:
        raise Error(
            f"Rank {rank} cannot reach the others at {env['MASTER_ADDR']}:{env['MASTER_PORT']}: "
            f"{str(error).splitlines()[0].rstrip('.')}. See the first node's log, and check "
            "MASTER_ADDR and MASTER_PORT."
        ) from error
    if missing:
        raise Error(f"Rank {', '.join(missing)} did not start within {START_UP} s. See its log.")
    return store


def _own_gpu() -> int | None:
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
    index = _own_gpu()
    problem = select_gpu(index)
    store.set(f"device{rank}", "cpu" if index is None or problem else "cuda")
    kinds = store.multi_get([f"device{other}" for other in range(size)])
    if index is not None and not problem:
        return torch.device("cuda", index)
    if b"cuda" in kinds:
        reason = problem or "Give it one, or hide them all with an empty CUDA_VISIBLE_DEVICES."
        raise Error(
            f"Rank {rank} on {socket.gethostname()} has no usable GPU, unlike others. {reason}"
        )
    return torch.device("cpu")


def _groups(
    store: dist.Store, rank: int, size: int, per_image: int, device: torch.device
) -> tuple[Ranks, Ranks]:
    """The world and this rank's team, with NCCL's buffers allocated."""
    import_module("torch.distributed.nn")  # later, its default arguments would hold the group
    # With both, Python objects travel through RAM and not through the GPUs.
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
            f"Rank {rank} cannot connect to the others: {cause}. {NETWORK_ADVICE}"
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
        if (failure := gpu_failure(error)) and failure not in causes(error):
            raise failure from error
        raise


@contextmanager
def _among_ranks(per_image: int) -> Iterator[Job]:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if rank:
        logging.getLogger("gigatrain").setLevel(logging.ERROR)
    torch.cuda.is_available()  # starts the driver, which can take long and would stop the heartbeat
    store = _rendezvous(rank, size)
    watch = Watchdog(rank, size)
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
