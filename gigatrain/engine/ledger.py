"""The budgets that all calls of one module share, and what each call holds of them."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, Self

import torch
from torch import nn

from gigatrain.engine.backend import devices, internals, rank_checks
from gigatrain.engine.backend.devices import Budget
from gigatrain.engine.backend.ranks import Ranks
from gigatrain.errors import Error
from gigatrain.units import parse_bytes


@dataclass(frozen=True)
class Limits:
    """The memory limits that the user set. None stands for a safe share of what is free."""

    device: int | None = None
    host: int | None = None
    scratch: Path | None = None  # None forbids scratch files
    tile: int | None = None

    @classmethod
    def parse(
        cls,
        memory: int | str | None = None,
        host_memory: int | str | None = None,
        scratch: str | Path | bool | None = None,
        tile: int | None = None,
    ) -> Self:
        """Build the limits from the arguments of `stream`."""
        if tile is not None and (not isinstance(tile, int) or tile < 1):
            raise Error(f"tile={tile!r} is not a size. Give a whole number of pixels, or None.")
        device, host = (None if n is None else parse_bytes(n) for n in (memory, host_memory))
        return cls(device, host, devices.scratch_folder(scratch), tile)

    def budget(self, module: nn.Module, device: torch.device, ranks: int = 1) -> Budget:
        """The budget in bytes, given what is free now. It covers weights and gradients too."""
        state = [*module.parameters(), *module.buffers()]
        state += [p.grad for p in module.parameters() if p.grad is not None]
        state_bytes = sum(internals.size_of(t) for t in state if t.device == device)
        return devices.resolve_budget(
            device, self.device, self.host, self.scratch, self.tile, ranks, state_bytes
        )


class Cache(Protocol):
    def clear(self) -> None: ...


@dataclass(eq=False)
class Lease:
    """Bytes that a call keeps between its forward and its backward."""

    device: int
    host: int = 0
    caches: Sequence[Cache] = ()  # not counted, since the next call clears them


class Ledger:
    def __init__(self, limits: Limits, ranks: Ranks) -> None:
        self.limits, self.ranks = limits, ranks
        self.budgets: dict[torch.device, Budget] = {}
        self.leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        # The weights whose gradients each rank has computed for itself, in an untiled call.
        self.unshared: dict[nn.Parameter, None] = {}

    def budget(self, module: nn.Module, device: torch.device) -> Budget:
        """The device's budget. It is fixed at the first call, so later calls tile alike."""
        if device not in self.budgets:
            self.ranks.warm_up(device)
            self.budgets[device] = self.limits.budget(module, device, self.ranks.size)
        return self.budgets[device]

    def free(self, module: nn.Module, device: torch.device, reserved: int) -> Budget:
        """The budget left for a new call on every rank, after `reserved` device bytes."""
        leases = list(self.leases)
        on_device = reserved + sum(lease.device for lease in leases)
        free = self.budget(module, device).without(on_device)
        host = max(free.host - sum(lease.host for lease in leases), 0)
        return rank_checks.least(self.ranks, replace(free, host=host))

    def clear_caches(self) -> None:
        for lease in self.leases:
            for cache in lease.caches:
                cache.clear()
