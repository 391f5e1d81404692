"""Runs a patch encoder as it was at capture, however often and in whatever batches."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from contextvars import Context
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from gigatrain.engine.capture.module_state import Snapshot
from gigatrain.engine.capture.patches.draws import KeyedDraws
from gigatrain.patchwise import encoded


@dataclass(frozen=True)
class SideEffects:
    """The side effects that a trial found in an encoder."""

    draws: tuple[int | None, ...] = ()  # see `KeyedDraws`
    attention_draws: bool = False  # whether fused attention draws, which cannot be keyed
    leaves_values: bool = False  # whether it leaves more than a cache in attributes or hooks


@dataclass(frozen=True)
class Encoder:
    module: nn.Module
    snapshot: Snapshot  # of its Python state at capture
    context: Context  # the values of `contextvars` then
    tensors: Sequence[Tensor]  # its weights, its buffers and any others that it reads
    side_effects: SideEffects

    def run(
        self, batches: Iterable[tuple[Tensor, Tensor]], values: Sequence[Tensor], seed: Tensor
    ) -> list[Tensor]:
        """Encode each batch of patches and keys, with `values` in place of `tensors`.

        It leaves the encoder's state as it found it.
        """
        substitutes = dict(zip(map(id, self.tensors), values, strict=True))
        # Restoring takes milliseconds, so batches share it unless one would see another's changes.
        groups = ([batch] for batch in batches) if self.side_effects.leaves_values else [batches]
        features = []
        for group in groups:
            with self.snapshot.restored(substitutes):
                features += [self.run_batch(patches, keys, seed) for patches, keys in group]
        return features

    def run_batch(self, patches: Tensor, keys: Tensor, seed: Tensor) -> Tensor:
        """Encode one batch in the encoder's current state. `keys` and `seed` fix its draws."""
        with ExitStack() as stack:
            if self.side_effects.attention_draws:
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            if self.side_effects.draws:
                stack.enter_context(KeyedDraws(seed, keys, self.side_effects.draws))
            return self.context.copy().run(encoded, self.module, patches)
