"""Keeps what the allocators hold besides a call's tensors within its plan.

On a CPU, a large tensor gets new pages each time, and faulting them in can take as long as the
convolution. Smaller ones reuse freed memory, which glibc keeps in fragments that may not fit later
tiles. On a GPU, cuDNN's autotuning tries workspaces as large as all free memory.
"""

import ctypes
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

LARGEST_REUSED = 2**25  # bytes

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def faults_pages(device: torch.device) -> bool:
    """Whether page faults are costly, as they are on a CPU unless PyTorch uses huge pages."""
    return device.type == "cpu" and os.environ.get("THP_MEM_ALLOC_ENABLE") != "1"


def _resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


class Allocator:
    """Allocator limits for a call that plans to add `peak` bytes, and has `room` on the device."""

    def __init__(self, device: torch.device, peak: int, room: int, store_room: int) -> None:
        self._device, self._limit = device, 0
        if _trim and device.type == "cpu":
            _trim(0)  # otherwise what earlier calls freed would raise the limit each time
            self._limit = _resident() + peak
        self._tunes = device.type == "cuda" and torch.backends.cudnn.benchmark
        if self._tunes:
            torch.cuda.empty_cache()
            self._cap = torch.cuda.memory_reserved(device) + room
            self._seen = torch.cuda.memory_allocated(device) + store_room

    def make_room(self, tile_bytes: int) -> None:
        """Return freed memory to the system, unless twice the tile's bytes fit beside it."""
        large = tile_bytes > LARGEST_REUSED
        if _trim and self._limit and large and _resident() + 2 * tile_bytes > self._limit:
            _trim(0)

    @contextmanager
    def capped(self, store_room: Callable[[], int]) -> Iterator[None]:
        """Cap PyTorch's GPU memory during a sweep, so that autotuning stays within the plan."""
        if not self._tunes:
            yield
            return
        cuda, device = torch.cuda, self._device
        # Memory allocated since the last sweep, other than stores, belongs to the caller.
        self._cap += max(cuda.memory_allocated(device) + store_room() - self._seen, 0)
        before = cuda.get_per_process_memory_fraction(device)
        share = self._cap / cuda.get_device_properties(device).total_memory
        cuda.set_per_process_memory_fraction(min(share, before), device)
        try:
            yield
        finally:
            cuda.set_per_process_memory_fraction(before, device)
            self._seen = cuda.memory_allocated(device) + store_room()
