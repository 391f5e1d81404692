"""`--devices N`: starts a copy of the command for each device, and ends them together."""

import os
import signal
import socket
import subprocess
import sys
import time

from gigatrain.errors import Error
from gigatrain.images.reading.threads import core_count

_GRACE = 5  # seconds that other ranks get to report the cause after one fails


def adopt_slurm() -> None:
    """Under `srun`, set the variables that `torchrun` would."""
    env = os.environ
    if "RANK" in env or int(env.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return
    nodes = int(env.get("SLURM_STEP_NUM_NODES", 1))
    if nodes > 1 and "MASTER_ADDR" not in env:
        raise Error("srun spans several nodes. Export MASTER_ADDR, the name of the first one.")
    env.setdefault("MASTER_ADDR", "127.0.0.1")
    env.setdefault("MASTER_PORT", str(20000 + int(env.get("SLURM_JOB_ID", 0)) % 10000))
    env["RANK"], env["LOCAL_RANK"] = env["SLURM_PROCID"], env.get("SLURM_LOCALID", "0")
    env["WORLD_SIZE"] = env["SLURM_STEP_NUM_TASKS"]
    env["LOCAL_WORLD_SIZE"] = str(-(-int(env["WORLD_SIZE"]) // nodes))


def process_count(devices: int | None, per_image: int | None) -> int:
    """The number of processes in the job, whether we, torchrun or srun start them."""
    adopt_slurm()
    started = int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else None
    if started and devices not in (None, started):
        raise Error(f"--devices is {devices}, but {started} processes were started. Leave it out.")
    count = started or devices or per_image or 1
    if count % (per_image or 1):
        raise Error(f"{count} devices cannot form groups of {per_image}. Choose a divisor.")
    return count


def check_occupied(images_per_step: int, count: int, per_image: int) -> None:
    if images_per_step < count // per_image:
        raise Error(
            f"train.images_per_step is {images_per_step}, too few to occupy {count} devices. Raise "
            f"it to {count // per_image}, or share each image with --devices-per-image {count}."
        )


def sharing(count: int, images: int) -> int:
    """The smallest number of devices per image that leaves none idle."""
    return next(k for k in range(1, count + 1) if count % k == 0 and count // k <= max(images, 1))


def launch(count: int) -> None:
    """Start `count` ranks and exit with their status. In a rank, or for 1, it just returns."""
    if count == 1 or "RANK" in os.environ:
        return
    # Not torch's launcher: it loses the ranks' exit status after a signal, and when one rank fails
    # it sends the others SIGTERM, which they would report as a requested stop.
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = {"OMP_NUM_THREADS": str(max(core_count() // count, 1))} | dict(os.environ)
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    env |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    command = [sys.executable, "-P", "-m", "gigatrain", *sys.argv[1:]]
    children = [
        subprocess.Popen(command, env=env | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
        for rank in range(count)
    ]

    def pass_on(number: int, _: object) -> None:
        for child in children:
            child.send_signal(number)

    for kind in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(kind, pass_on)
    while None in (codes := [child.poll() for child in children]) and not any(codes):
        time.sleep(0.1)
    killed = [(rank, -code) for rank, code in enumerate(codes) if code and code < 0]
    deadline = time.monotonic() + (0 if killed else _GRACE)
    for child in children:
        try:
            child.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()
    if killed:
        rank, number = killed[0]
        hint = " Often RAM has run out; lower memory.host." if number == signal.SIGKILL else ""
        raise Error(f"Rank {rank} was killed by {signal.Signals(number).name}.{hint}")
    sys.exit(next(filter(None, codes), 0))
