"""The memory in which a call keeps its stores: on the device, in RAM or in a scratch file."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gigatrain.engine.backend import devices
from gigatrain.engine.backend.transfer import Transfer
from gigatrain.errors import Error
from gigatrain.units import format_bytes


def check_scratch(folder: Path | None, needed: int) -> None:
    if folder and needed and (free := shutil.disk_usage(folder).free) < needed:
        raise Error(
            f"This step needs {format_bytes(needed)} of scratch space, and {folder} has "
            f"{format_bytes(free)} free. Free some space, or name another scratch folder."
        )


class Space:
    """The bytes that one call may still take of each kind of memory, fastest first."""

    def __init__(
        self, device: torch.device, on_device: int, on_host: int, scratch: Path | None, rank: int
    ) -> None:
        self.device, self.scratch, self.rank = device, scratch, rank
        self.free, self.transfer = {device: on_device}, Transfer(device)
        host = torch.device("cpu") if device.type == "cuda" else device
        self.free[host] = self.free.get(host, 0) + on_host

    def take(
        self, count: int, dtype: torch.dtype, device: torch.device | None, zero: bool
    ) -> "Slab | File | None":
        """Allocate on `device`, or on disk if that is None. Returns None if the device is full."""
        if device is None:
            return File(count, dtype, self.scratch)
        try:
            memory = Slab(count, dtype, device, zero)
        except Exception as error:
            if not devices.is_out_of_memory(error):
                raise
            if device == list(self.free)[-1] and self.scratch is None:
                memory = devices.retry_on_oom(lambda: Slab(count, dtype, device, zero))
            else:
                return None
        self.free[device] -= count * dtype.itemsize
        weakref.finalize(memory, self._give_back, device, count * dtype.itemsize)
        return memory

    def _give_back(self, device: torch.device, size: int) -> None:
        self.free[device] += size


class Slab:
    """A run of elements in memory."""

    def __init__(self, count: int, dtype: torch.dtype, device: torch.device, zero: bool) -> None:
        self.values = (torch.zeros if zero else torch.empty)(count, dtype=dtype, device=device)

    def part(self, start: int, count: int) -> Tensor:
        return self.values[start : start + count]


class File:
    """A run of elements, zero at first, in a file that has no name and so cannot be left behind."""

    def __init__(self, count: int, dtype: torch.dtype, folder: Path | None) -> None:
        size, self._dtype = count * dtype.itemsize, dtype
        if folder is None:
            raise Error(
                f"The budgets lack {format_bytes(size)} for gradients, as a retained graph keeps "
                "all its feature maps. Raise the host memory, or allow a scratch folder."
            )
        try:
            self._file = tempfile.TemporaryFile(dir=folder, prefix="gigatrain-")  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self._file.truncate(size)
            # Claimed now, since a full disk under a memory map kills the process.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self._file.fileno(), 0, size)
        except OSError as error:
            raise Error(
                f"Cannot write {format_bytes(size)} of scratch data to {folder}: {error.strerror}. "
                "Free some space, or name another scratch folder."
            ) from None

    def part(self, start: int, count: int) -> Tensor:
        """Mapped only while the tensor lives, so that the file never adds up in resident memory."""
        size = self._dtype.itemsize
        mapped = np.memmap(self._file, np.uint8, "r+", start * size, count * size)
        return torch.from_numpy(mapped).view(self._dtype)
