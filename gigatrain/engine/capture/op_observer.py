"""What one torch call does, as seen from the ATen operators that it runs on fake tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gigatrain.engine.backend import internals, trees
from gigatrain.engine.capture.fake_results import FakeMode

# Pointwise operators that PyTorch does not tag as such, in one release or another.
_POINTWISE = frozenset(
    """_to_copy alias celu clone detach elu floor_divide gelu hardshrink hardsigmoid hardswish
    hardtanh leaky_relu log_sigmoid_forward masked_fill mish relu6 rsub softplus softshrink
    threshold where""".split()
)
# Operators that only make or move a number, on the way to a pointwise one.
_SCALAR = frozenset(("scalar_tensor", "lift_fresh", "device"))
# Operators whose backward hands on the gradient, or views of it.
_FREE_BACKWARD = frozenset(("add", "cat", "clone", "stack"))
# The temporaries of a backward that is a formula of several kernels, such as that of `pow`.
_BACKWARD_COPIES = {"abs": 1, "sin": 1, "sqrt": 1, "cos": 2, "pow": 2, "reciprocal": 2, "rsqrt": 2}
_DEVICE = torch.ops.prim.device.default


@dataclass
class Observed:
    pointwise: bool = True
    random: bool = False
    reshapes_in_place: bool = False
    written: set[int] = field(default_factory=set)  # storage ids
    made: dict[int, torch.UntypedStorage] = field(default_factory=dict)  # new memory, by id
    saved: list[Tensor] = field(default_factory=list)  # by autograd, for backward
    kernels: int = 0
    moved_bytes: int = 0  # that those kernels read and write
    free_backward: bool = True
    backward_copies: int = 0  # of the result's size

    @property
    def made_bytes(self) -> int:
        return sum(storage.nbytes() for storage in self.made.values())


class OpObserver(internals.UncompiledMode):
    """A mode that describes the recorder's calls, and reports operators that bypass it."""

    def __init__(self, fakes: FakeMode, on_bypass: Callable[[], None]) -> None:
        super().__init__()
        self._fakes, self._on_bypass = fakes, on_bypass
        self._seen: Observed | None = None

    @property
    def busy(self) -> bool:
        return self._seen is not None

    @contextmanager
    def watching(self) -> Iterator[Observed]:
        self._seen = seen = Observed()
        try:
            with torch.autograd.graph.saved_tensors_hooks(seen.saved.append, torch.as_tensor):
                yield seen
        finally:
            self._seen = None

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is _DEVICE and internals.is_fake(args[0]):  # two in three calls ask only this
            return internals.fake_device(args[0])
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if name in _SCALAR:
            return func(*args, **kwargs)
        seen, operands = self._seen, trees.tensors((args, kwargs))
        written = trees.tensors(internals.written_arguments(func, args, kwargs))
        if seen is None:
            if written or any(map(internals.is_fake, operands)):
                self._on_bypass()
            return func(*args, **kwargs)
        result = self._fakes.recall(func, args, kwargs, partial(func, *args, **kwargs))
        seen.pointwise &= torch.Tag.pointwise in func.tags or name in _POINTWISE
        seen.random |= torch.Tag.nondeterministic_seeded in func.tags
        seen.reshapes_in_place |= torch.Tag.inplace_view in func.tags
        seen.written.update(map(internals.storage_id, written))
        old = set(map(internals.storage_id, operands))
        results = trees.tensors(result)
        made = {
            s: t.untyped_storage() for t in results if (s := internals.storage_id(t)) not in old
        }
        seen.made |= made
        if made or written:
            seen.kernels += 1
            seen.moved_bytes += sum(t.numel() * t.dtype.itemsize for t in operands + results)
            seen.free_backward &= name in _FREE_BACKWARD
            seen.backward_copies += _BACKWARD_COPIES.get(name, 0)
        return result
