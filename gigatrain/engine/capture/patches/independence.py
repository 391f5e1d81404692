"""Checks that an encoder gives a patch the same features in any batch."""

from collections.abc import Callable, Collection
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gigatrain.engine.backend import internals, trees
from gigatrain.engine.capture import ops
from gigatrain.engine.capture.patches.draws import is_draw

MIXES = (
    "gives a patch features that depend on the other patches of its batch, or on whether it runs "
    "with gradients. Move what mixes patches behind Patchwise"
)


class NotPatchwise(Exception):
    """An encoder cannot run patchwise. The message continues "its encoder" and ends in a fix."""


def _storages(tree: Any) -> list[torch.UntypedStorage]:
    with internals.without_function_modes():
        return [t.untyped_storage() for t in trees.tensors(tree) if t.layout == torch.strided]


def _fails_on_nan(name: str, source: Tensor, made: list[Tensor]) -> bool:
    if name == "_to_copy":
        return source.is_floating_point() and made[0].dtype in (torch.int32, torch.int64)
    return "linalg" in name and "norm" not in name


class PixelFlow(internals.DispatchMode):
    """A mode that tracks which tensors of a forward pass depend on the patches.

    A tensor that keeps the patches apart has a whole number of elements for each. If the batch's
    size is a large prime, any other tensor that depends on the pixels has pooled the batch.
    """

    def __init__(self, patches: Tensor, unknown: Collection[int] = ()) -> None:
        """`unknown` has the ids of tensors that will have no values when the encoder runs."""
        super().__init__()
        self._count, self._unknown = len(patches), unknown
        self._from_pixels = WeakSet(_storages(patches))
        self._pooled: WeakSet[torch.UntypedStorage] = WeakSet()
        self._from_draws: WeakSet[torch.UntypedStorage] = WeakSet()
        self._branches = False
        self.takes_nan = True  # false if NaN would become an index, or make a solver fail

    def follow(self, seed: Tensor) -> None:
        """Treat everything that is computed from `seed` as random."""
        self._from_draws.update(_storages(seed))

    def varies(self, tensor: Tensor) -> bool:
        """Whether a tensor depends on the pixels or on a random draw."""
        return any(s in self._from_pixels or s in self._from_draws for s in _storages(tensor))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        draws = is_draw(func, args, kwargs)
        if name == "device" or name.startswith("new_") or (name.endswith("_like") and not draws):
            return func(*args, **kwargs)  # these read no values
        operands = trees.tensors((args, kwargs))
        if any(id(tensor) in self._unknown for tensor in operands):
            raise NotPatchwise(
                "reads a tensor that the streamed module has computed, or that it kept from other "
                "patches or random draws. Make that before the call, or use it behind Patchwise"
            )
        sources = [t for t in operands if any(s in self._from_pixels for s in _storages(t))]
        self._branches |= bool(sources) and torch.Tag.data_dependent_output in func.tags
        result = func(*args, **kwargs)
        if func.is_view and _storages(result)[:1] == _storages(operands)[:1]:  # `to` may copy
            return result
        made = trees.tensors((result, internals.written_arguments(func, args, kwargs)))
        if draws or any(storage in self._from_draws for storage in _storages(operands)):
            self._from_draws.update(_storages(made))
        if sources:
            pools = any(map(self._is_pooled, sources))
            self._from_pixels.update(_storages(made))
            self._pooled.update(_storages([t for t in made if pools or self._is_pooled(t)]))
            self.takes_nan &= not _fails_on_nan(name, sources[0], made)
        return result

    def _is_pooled(self, tensor: Tensor) -> bool:
        marked = any(storage in self._pooled for storage in _storages(tensor))
        return marked or tensor.numel() % self._count != 0

    def check(self, features: Tensor) -> None:
        """Raise if Python has read the pixels, or if `features` depend on a pooled value."""
        if self._branches:
            raise NotPatchwise(
                "has Python code that reads a value which depends on the pixels, as in "
                "`if x.max() > 1` or `x.item()`. Decide that outside the streamed module"
            )
        if self._is_pooled(features):
            raise NotPatchwise(MIXES)


class Trace(TorchFunctionMode):
    """The torch functions of one forward pass, each with its numbers and its parameters."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count  # of the patches
        self.calls: list[tuple[str, list[Any]]] = []
        self.takes_nan = True  # as the `PixelFlow` of that pass has found

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name = ops.name_of(func)
        if name in ("register_hook", "retain_grad"):
            raise NotPatchwise(
                f"uses `{name}` on a tensor, whose gradient never exists for all patches at once. "
                "Do that behind Patchwise"
            )
        if trees.leaves(kwargs, torch.Generator):
            raise NotPatchwise("draws from a generator of its own. Leave that argument out")
        operands = trees.leaves((args, kwargs), (int, float, nn.Parameter))
        # The stand-in of a parameter counts as one, and is new in each run.
        real = (value for value in operands if not internals.is_fake(value))
        self.calls.append((name, [id(v) if isinstance(v, Tensor) else v for v in real]))
        return func(*args, **(kwargs or {}))

    def check_like(self, other: "Trace") -> None:
        """Raise unless both traces have the same calls. Only batch-sized numbers may differ."""

        def alike(a: Any, b: Any) -> bool:
            return a == b or (type(a) is int and a * other.count == b * self.count) or a != a

        if len(self.calls) != len(other.calls) or not all(
            name == other_name and len(ours) == len(theirs) and all(map(alike, ours, theirs))
            for (name, ours), (other_name, theirs) in zip(self.calls, other.calls, strict=True)
        ):
            raise NotPatchwise(
                f"does other things to {self.count} patches than to {other.count}. Remove what "
                "branches on the size of the batch, or loops over it"
            )
