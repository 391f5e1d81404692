"""Checks that an encoder gives a patch the same features in any batch."""

import math
from collections.abc import Callable, Collection
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gigatrain.engine.backend import internals, trees
from gigatrain.engine.capture import module_state, ops
from gigatrain.engine.capture.module_state import Snapshot
from gigatrain.engine.capture.patches.encoder import Encoder
from gigatrain.engine.ir.graph import Mode

_ROUNDING = {torch.float64: 1e-7, torch.float32: 5e-3}  # between batch sizes; TF32 has 10 bits
_ROUNDING_IN_HALVES = 0.1
_MIXES = (
    "gives a patch features that depend on the other patches of its batch, or on whether it runs "
    "with gradients. Move what mixes patches behind Patchwise"
)


class NotPatchwise(Exception):
    """The message continues "its encoder ...", and ends with a way out."""


def _storages(tree: Any) -> list[torch.UntypedStorage]:
    with internals.without_function_modes():
        return [t.untyped_storage() for t in trees.tensors(tree) if t.layout == torch.strided]


class PixelFlow(internals.DispatchMode):
    """Follows the values of a batch of patches through the operators of one forward pass.

    A tensor that keeps the patches apart has a whole number of elements for each. If the batch's
    size is a large prime, any other tensor that depends on the pixels has pooled the batch.
    """

    def __init__(self, patches: Tensor, unknown: Collection[int] = ()) -> None:
        """`unknown` has the ids of tensors that will have no values when the encoder runs."""
        super().__init__()
        self._count, self._unknown = len(patches), unknown
        self._from_pixels = WeakSet(_storages(patches))
        self._pooled: WeakSet[torch.UntypedStorage] = WeakSet()
        self._branches = False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if name == "device" or name.startswith("new_") or name.endswith("_like"):
            return func(*args, **kwargs)  # these read no values
        given = trees.tensors((args, kwargs))
        if any(id(tensor) in self._unknown for tensor in given):
            raise NotPatchwise(
                "reads a tensor that is computed earlier in the streamed call. Compute it before "
                "the call, or apply it behind Patchwise"
            )
        sources = [t for t in given if any(s in self._from_pixels for s in _storages(t))]
        self._branches |= bool(sources) and torch.Tag.data_dependent_output in func.tags
        result = func(*args, **kwargs)
        if sources and not func.is_view:
            pools = any(map(self._is_pooled, sources))
            for made in trees.tensors((result, internals.written_arguments(func, args, kwargs))):
                self._from_pixels.update(_storages(made))
                if pools or self._is_pooled(made):
                    self._pooled.update(_storages(made))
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
            raise NotPatchwise(_MIXES)


class Trace(TorchFunctionMode):
    """The torch functions of one forward pass, each with its numbers and its parameters."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count  # of the patches
        self.calls: list[tuple[str, list[Any]]] = []

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name = ops.name_of(func)
        if name in ("register_hook", "retain_grad"):
            raise NotPatchwise(
                f"uses `{name}` on a tensor, whose gradient never exists for all patches at once. "
                "Do that behind Patchwise"
            )
        operands = trees.leaves((args, kwargs), (int, float, nn.Parameter))
        self.calls.append((name, [id(v) if isinstance(v, Tensor) else v for v in operands]))
        return func(*args, **(kwargs or {}))

    def check_like(self, other: "Trace") -> None:
        """Raise unless both made the same calls. Only numbers such as a length may differ."""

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


def probe(encoder: Encoder, patch: Tensor) -> bool:
    """Check on real values, and return whether the encoder leaves values behind.

    A patch of noise must give the same features alone as between patches of NaN, which gets
    through any mixing of the batch, also one whose weight is still zero.
    """
    module, device = encoder.module, patch.device
    noise = torch.rand(patch.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    nan = torch.full_like(noise, math.nan)
    batch = torch.stack([nan, noise, nan, nan]).to(device, patch.dtype)  # so a flip moves the noise
    keys = torch.arange(len(batch), dtype=torch.int32, device=device)
    with module_state.dry_run(module) as run, torch.no_grad():
        with PixelFlow(patches := batch.clone()) as flow:
            between = encoder.run_as_it_is(patches, keys, keys[1])
        flow.check(between)
        leaves_values = _changes_more_than_a_cache(
            encoder, lambda: encoder.run_as_it_is(batch.clone(), keys, keys[1])
        )
    if run.changes.drew or run.iterated:
        raise NotPatchwise(
            "draws from Python's or NumPy's generator, or from an iterator. Use torch.rand"
        )
    constants = [tensor.detach() for tensor in encoder.tensors]
    [alone] = encoder.run([(batch[1:2], keys[1:2])], constants, keys[1])
    if alone.requires_grad:
        raise NotPatchwise(
            "holds a trainable tensor where gigatrain cannot replace it, such as in a default "
            "argument or a partial. Make it an attribute"
        )
    in_halves = Mode.current(device).autocast is not None
    rounding = _ROUNDING_IN_HALVES if in_halves else _ROUNDING.get(alone.dtype, _ROUNDING_IN_HALVES)
    expected, found = alone[0].double(), between[1].double()
    if expected.isfinite().all() and not (found - expected).norm() <= rounding * expected.norm():
        raise NotPatchwise(_MIXES)
    return leaves_values


def _changes_more_than_a_cache(encoder: Encoder, run_again: Callable[[], Tensor]) -> bool:
    """After a run on patches with NaN. A cache does not depend on them, and is filled only once."""
    changes = encoder.snapshot.changes()
    if not changes.places:
        return False
    if any(tensor.isnan().any() for tensor in trees.tensors(changes.new_items())):
        return True
    filled = Snapshot(encoder.module, generators=False)
    run_again()
    return filled.fingerprint() != Snapshot(encoder.module, generators=False).fingerprint()
