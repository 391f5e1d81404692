"""Runs commands on several processes, over loopback."""

import multiprocessing
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import psutil

from gigatrain import cli

GIGATRAIN = [sys.executable, "-m", "gigatrain"]
ILLEGAL = "CUDA error: an illegal memory access was encountered"
_PRELOADED = [
    *(f"gigatrain.commands.{name}" for name in ("fit", "predict", "evaluate")),
    *("gigatrain.cli", "gigatrain.distributed.joining", "torch._dynamo", "torch.distributed.nn"),
    *("timm", "matplotlib.figure"),
]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def started(*commands):
    """Start each command. On the way out, end whatever of them is left."""
    launchers = [
        subprocess.Popen(c, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        for c in commands
    ]
    try:
        yield launchers
    finally:
        for launcher in launchers:
            if launcher.poll() is None:
                for process in [*psutil.Process(launcher.pid).children(True), launcher]:
                    process.kill()


def two_nodes(line):
    """Start a command under two torchruns, as on two nodes."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return started(
        *([*torchrun, f"--node-rank={n}", "-m", "gigatrain", *line.split()] for n in (0, 1))
    )


def ranks_once_training(launchers):
    """Wait for the first epoch of runs/run to end. Returns the processes of the ranks."""
    while not Path("runs/run/metrics.csv").exists():
        assert all(p.poll() is None for p in launchers), launchers[0].communicate()[1]
        time.sleep(0.1)
    return [rank for launcher in launchers for rank in psutil.Process(launcher.pid).children()]


class Ending(NamedTuple):
    statuses: list[int]
    stdout: str  # of all ranks together
    stderr: str


def _rank(line, environment, logs):
    os.environ.clear()
    os.environ.update(environment)
    for number, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), number)
    sys.argv = ["gigatrain", *line.split()]
    cli.main()


def on_ranks(count, line, meanwhile=lambda ranks: None, fails=False):
    """Run a command on `count` ranks, as `srun` would: no launcher ends them together.

    Importing takes most of a small command's time, so they are forked from a process that has
    done it once. `meanwhile` gets their `multiprocessing` processes.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    shared = dict(os.environ, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    with TemporaryDirectory() as folder:
        logs, ranks = [Path(folder, name) for name in ("stdout", "stderr")], []
        try:
            for number in map(str, range(count)):
                environment = shared | {"RANK": number, "LOCAL_RANK": number}
                rank = context.Process(target=_rank, args=(line, environment, logs))
                rank.start()
                ranks.append(rank)
            meanwhile(ranks)
            for rank in ranks:
                rank.join(300)
            ending = Ending([rank.exitcode for rank in ranks], *map(Path.read_text, logs))
        finally:
            for rank in ranks:
                rank.kill()
    assert None not in ending.statuses and any(ending.statuses) == fails, ending.stderr
    return ending
