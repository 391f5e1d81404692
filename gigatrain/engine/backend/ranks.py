"""Processes that work together. Every use of `torch.distributed` in a call is here.

All ranks call the same methods in the same order. With a single rank, nothing is communicated.
"""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from gigatrain.engine.backend import cards, trees
from gigatrain.engine.backend.checksums import as_bytes
from gigatrain.errors import Error, UnsupportedModel

# In float32 elements. NCCL picks its algorithm by size, and connects each at its first use.
_WARM_UP_SIZES = 1, 2**16, 2**23

T = TypeVar("T")


class Ranks:
    def __init__(self, group: Any = None) -> None:
        self.group, self.rank, self.size = group, 0, 1
        self.on_failure: Callable[[Exception], None] | None = None  # called before any waiting
        self._warm = False
        if group is not None:
            if not isinstance(group, dist.ProcessGroup):
                raise Error(
                    f"group={group!r} is not a process group that this process belongs to. "
                    "Pass torch.distributed.group.WORLD, or what new_group() returned."
                )
            self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)

    def __deepcopy__(self, memo: dict) -> "Ranks":
        return self

    def warm_up(self, device: torch.device, pairs: bool = True) -> None:
        """Make NCCL allocate its buffers now, before a budget counts that memory as free.

        Each pair of ranks has buffers of its own for `send` and `receive`, in each direction.
        """
        if self.size == 1 or self._warm or not self._uses_nccl():
            return
        self.gather(None)
        for size in _WARM_UP_SIZES:
            message = torch.zeros(size, device=device)
            self.add_up(message)
            self.broadcast(message, 0)
        message = torch.zeros(1, device=device)
        # All ranks go through the pairs in one order, so none waits in a cycle.
        if pairs:
            for sender, receiver in itertools.permutations(range(self.size), 2):
                if self.rank == sender:
                    self.send(message, receiver)
                elif self.rank == receiver:
                    self.receive(message, sender)
        message.cpu()  # waits for the device
        self._warm = pairs

    def gather(self, value: T) -> list[T]:
        """Each rank's value, with any tensors on the CPU."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.group)
        return values

    def together(self, work: Callable[[], T]) -> list[T]:
        """Each rank's result of `work`. If it fails on one, it raises on all, and none hangs."""
        if self.size == 1:
            return [work()]
        try:
            result = trees.replace(work(), Tensor, Tensor.cpu)
        except Exception as error:
            if self.on_failure and not isinstance(error, UnsupportedModel):  # it may run whole
                self.on_failure(error)
            told = cards.failure_behind(error) or error
            ours = isinstance(told, Error)
            self.gather((None, (type(told), str(told)) if ours else (Error, repr(told))))
            raise
        outcomes: list[Any] = self.gather((result, None))
        for rank, (_, failure) in enumerate(outcomes):
            if failure:
                raise failure[0](f"On rank {rank}: {failure[1]}")
        return [result for result, _ in outcomes]

    def each(self, work: Callable[[], T]) -> T:
        """Run `work` as `together` does, but return only this rank's result."""
        results: list[T] = []
        self.together(lambda: results.append(work()))
        return results[0]

    def from_first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 only, and return its result on every rank."""
        message: list[Any] = [self.each(lambda: None if self.rank else work())]
        if self.size > 1:
            dist.broadcast_object_list(message, group=self.group, group_src=0)
        return message[0]

    def add_up(self, tensor: Tensor) -> None:
        """Replace a tensor by its sum over the ranks."""
        if self.size > 1:
            wire = tensor.to(self._wire(tensor)).contiguous()
            dist.all_reduce(wire, group=self.group)
            if wire is not tensor:
                tensor.copy_(wire)

    def send(self, tensor: Tensor, rank: int) -> None:
        dist.send(self._bytes(tensor), group=self.group, group_dst=rank)

    def receive(self, like: Tensor, rank: int) -> Tensor:
        wire = torch.empty(like.nbytes, dtype=torch.uint8, device=self._wire(like))
        dist.recv(wire, group=self.group, group_src=rank)
        return wire.view(like.dtype).view(like.shape)

    def broadcast(self, tensor: Tensor, rank: int) -> Tensor:
        """Return the tensor of `rank`. Other ranks pass a tensor of the same shape and dtype."""
        wire = self._bytes(tensor)
        dist.broadcast(wire, group=self.group, group_src=rank)
        return wire.view(tensor.dtype).view(tensor.shape)

    def _bytes(self, tensor: Tensor) -> Tensor:
        return as_bytes(tensor.to(self._wire(tensor)))

    def _uses_nccl(self) -> bool:
        # get_backend() says "undefined" after init_process_group() without a backend.
        return "nccl" in dist.get_backend_config(self.group)

    def _wire(self, tensor: Tensor) -> torch.device:
        """The device to send from: a GPU for NCCL, and the CPU for gloo."""
        if not self._uses_nccl():
            return torch.device("cpu")
        return tensor.device if tensor.is_cuda else torch.device("cuda")
