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
class Habits:
    """What a trial showed that an encoder does besides computing."""

    draws: tuple[int | None, ...] = ()  # see `KeyedDraws`
    attention_draws: bool = False  # in a fused kernel, where they cannot be keyed
    leaves_values: bool = False  # in attributes or through hooks, and not only in a cache


@dataclass(frozen=True)
class Encoder:
    module: nn.Module
    snapshot: Snapshot  # of its Python state at capture
    context: Context  # the values of `contextvars` then
    tensors: Sequence[Tensor]  # its weights, its buffers and any others that it reads
    habits: Habits

    def run(
        self, batches: Iterable[tuple[Tensor, Tensor]], values: Sequence[Tensor], seed: Tensor
    ) -> list[Tensor]:
        """The features of each batch of patches and their keys, with `values` for `tensors`.

        It leaves the encoder's state as it found it.
        """
        substitutes = dict(zip(map(id, self.tensors), values, strict=True))
        # Restoring takes milliseconds, so batches share it unless one would see another's changes.
        groups = ([batch] for batch in batches) if self.habits.leaves_values else [batches]
        features = []
        for group in groups:
            with self.snapshot.restored(substitutes):
                features += [self.run_as_it_is(patches, keys, seed) for patches, keys in group]
        return features

    def run_as_it_is(self, patches: Tensor, keys: Tensor, seed: Tensor) -> Tensor:
        """One batch, in the encoder's present state. `keys` and `seed` decide its random draws."""
        with ExitStack() as stack:
            if self.habits.attention_draws:
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            if self.habits.draws:
                stack.enter_context(KeyedDraws(seed, keys, self.habits.draws))
            return self.context.copy().run(encoded, self.module, patches)
