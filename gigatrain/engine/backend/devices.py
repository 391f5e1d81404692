"""What differs between devices: their memory, their speed and how they run out."""

import math
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import torch

from gigatrain.engine.backend import cards
from gigatrain.errors import Error
from gigatrain.units import parse_bytes

# Shares of what is free that a budget takes by default. On a CPU, the two come from the same RAM.
GPU_SHARE, _CPU_SHARE, _HOST_SHARE, _DISK_SHARE = 0.8, 0.25, 0.4, 0.9

# By controller, for versions 2 and 1: the limit, the usage, and the prefix of the statistics.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
_OUT_OF_MEMORY = (
    "out of memory",
    "ALLOC_FAILED",
    "ALLOCATION_FAILED",  # cuDNN 9
    "can't allocate memory",
)
NO_ENGINE = (
    "cuDNN has no algorithm for a convolution in the model. It may not support that layer in this "
    "precision on this GPU. Try float32, another build of PyTorch, or "
    "torch.backends.cudnn.enabled = False."
)
MOST_ELEMENTS_ON_CUDA = 2e9  # of a tensor, since many kernels index with 32 bits
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_PAUSES = 0.01, 0.1, 1, 3  # seconds
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by dimensions

T = TypeVar("T")


@dataclass(frozen=True)
class Speeds:
    """Rough rates per second. They only rank plans against each other."""

    flops: float
    bytes: float  # through an operator
    operators: float  # on tiny tiles
    link_bytes: float = math.inf  # between the device and a store in RAM
    disk_bytes: float = 4e8
    image_bytes: float = 4e8  # decoded; for a GPU, sent to it while other threads decode
    faulted_bytes: float = 1.6e9  # through an operator, in new pages; see allocator.py
    largest_batch: int = 1  # of tiles, a power of two. A CPU gains nothing from batches


SPEEDS = {
    "cpu": Speeds(flops=8e10, bytes=8e9, operators=8e3),
    "cuda": Speeds(
        flops=4e14, bytes=2e12, operators=5e4, link_bytes=1e10, image_bytes=1e10, largest_batch=256
    ),
}


@dataclass(frozen=True)
class Budget:
    """Bytes that a call may use, and the kind of device that it is planned for."""

    device: int
    host: int
    scratch: int
    kind: str = "cpu"
    tile: int | None = None
    ranks: int = 1  # the number of ranks that share the call, each with such a budget
    taken: int = 0  # device bytes that an optimizer or earlier calls hold; not in `device`

    def without(self, size: int) -> "Budget":
        """The budget that is left once `size` bytes on the device are taken."""
        return replace(self, device=self.device - size, taken=self.taken + size)


def default_device() -> torch.device:
    """The current GPU, with its index, or else the CPU. Warns if a GPU cannot be used."""
    if problem := cards.problem():
        cards.warn_of_cpu(problem)
    elif torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def free_host_bytes() -> int:
    import psutil  # here and below, so that with budgets given the engine needs only torch

    return min([psutil.virtual_memory().available, *cgroup_rooms()])


def cgroup_rooms(root: Path = Path("/")) -> Iterator[int]:
    """The bytes left under each cgroup memory limit, such as containers and SLURM set."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers in _CGROUP_FILES:
            limit, usage, cache = _CGROUP_FILES[controllers]
            path = Path(group.lstrip("/"))
            for folder in (root / "sys/fs/cgroup" / controllers / p for p in (path, *path.parents)):
                with suppress(OSError, ValueError):  # no such level here, or no limit on it
                    stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    # The kernel gives up cached files before it kills anything.
                    cached = sum(
                        int(stats.get(f"{cache}{age}_file", 0)) for age in ("active", "inactive")
                    )
                    used = int((folder / usage).read_text()) - cached
                    yield max(int((folder / limit).read_text()) - used, 0)


def free_device_bytes(device: torch.device) -> int:
    """The bytes free for new tensors. On a GPU, that includes the allocator's unused cache."""
    if device.type != "cuda":
        return free_host_bytes()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def scratch_folder(scratch: str | Path | bool | None) -> Path | None:
    if scratch is False:
        return None
    if scratch is None or scratch is True:
        folder = Path(tempfile.gettempdir())
        return Path("/var/tmp") if _is_in_memory(folder) and Path("/var/tmp").is_dir() else folder
    try:
        Path(scratch).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(
            f"Cannot use {scratch} for scratch files: {error.strerror}. Name a writable folder."
        ) from None
    return Path(scratch)


def _is_in_memory(folder: Path) -> bool:
    import psutil

    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    return bool(mounts) and max(mounts, key=lambda m: len(m.mountpoint)).fstype == "tmpfs"


def resolve_budget(
    device: torch.device,
    memory: int | str | None,
    host_memory: int | str | None,
    scratch: Path | None,
    tile: int | None,
    ranks: int = 1,
    own_bytes: int = 0,
) -> Budget:
    """The budgets given, and a safe share of what is free for the others.

    `own_bytes` are weights and gradients that are on a GPU already, and that the budget covers.
    """
    if device.type not in ("cpu", "cuda", "meta"):
        raise Error(f"Cannot stream on {device.type}. Move the module to a CUDA device or the CPU.")
    kind = "cuda" if device.type == "cuda" else "cpu"
    # Processes on one machine have its RAM and its disk in common.
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if memory is not None:
        on_device = parse_bytes(memory)
    elif kind == "cuda":
        on_device = int(GPU_SHARE * (free_device_bytes(device) + own_bytes))
    else:
        on_device = int(_CPU_SHARE / neighbours * free_device_bytes(device))
    if host_memory is None:
        free = max(free_host_bytes() // neighbours - on_device * (kind == "cpu"), 0)
        host_memory = int(_HOST_SHARE * free)
    return Budget(
        device=on_device,
        host=parse_bytes(host_memory),
        scratch=int(_DISK_SHARE * shutil.disk_usage(scratch).free / neighbours) if scratch else 0,
        kind=kind,
        tile=tile,
        ranks=ranks,
    )


def found_no_engine(error: BaseException) -> bool:
    """Whether cuDNN found no algorithm, because no workspace fits or none is supported."""
    return isinstance(error, RuntimeError) and "unable to find an engine" in str(error)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a smaller tile may succeed. See `found_no_engine` before naming the cause."""
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)) or found_no_engine(error):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _OUT_OF_MEMORY)


def retry_on_oom(attempt: Callable[[], T]) -> T:
    """Run a small step that cannot be split, pausing and retrying if memory runs out."""
    for pause in _PAUSES:
        try:
            return attempt()
        except Exception as error:
            if not is_out_of_memory(error) or found_no_engine(error):
                raise
        time.sleep(pause)
    return attempt()


def laid_out(weight: torch.Tensor, tile: torch.Tensor) -> torch.Tensor:
    """A convolution's weight, with channels last where that is faster.

    The tile then gets the same format. Tensor cores need channels last. On a CPU forward gains a
    fifth or more, but without AVX-512 the weight's gradient takes up to three times as long.
    Nothing is timed to decide this, so a resumed run rounds as before.
    """
    if tile.is_cuda:
        faster = tile.dtype.itemsize == 2
    else:
        faster = _trains_channels_last(tile.dtype, weight.ndim - 2) or not torch.is_grad_enabled()
    return channels_last(weight, tile.dtype) if faster else weight


def _trains_channels_last(dtype: torch.dtype, axes: int) -> bool:
    return HAS_AVX512 and dtype == torch.float32 and axes == 2


def stores_channels_last(kind: str, dtype: torch.dtype, axes: int) -> bool:
    """Whether a store has each pixel's channels together, as the convolutions will want them."""
    return kind == "cuda" or _trains_channels_last(dtype, axes)


def channels_last(weight: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    order = CHANNELS_LAST.get(weight.ndim, torch.preserve_format)
    return weight.to(dtype or weight.dtype, memory_format=order)  # one launch for both
