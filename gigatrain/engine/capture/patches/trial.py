"""Tries a patch encoder on fake tensors: what one patch costs, and whether it can be streamed."""

import contextvars
import math
import weakref
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from gigatrain.engine.backend import internals, trees
from gigatrain.engine.capture import untiled
from gigatrain.engine.capture.module_state import Snapshot
from gigatrain.engine.capture.patches import draws
from gigatrain.engine.capture.patches.encoder import Encoder, SideEffects
from gigatrain.engine.capture.patches.independence import NotPatchwise, PixelFlow, Trace
from gigatrain.engine.capture.patches.probe import probe
from gigatrain.engine.ir.batches import largest_batch
from gigatrain.engine.ir.graph import Cost, Mode, Work
from gigatrain.engine.ir.inputs import find_arguments
from gigatrain.patchwise import encoded

_FEW, _MANY = 3, 1021  # patches, in the two runs on fake tensors; `PixelFlow` needs a prime
_REMEMBERED = 8  # trials of one encoder


@dataclass(frozen=True)
class Trial:
    shape: tuple[int, ...]  # of a patch's features: (D,), or (D, h, w)
    dtype: torch.dtype
    requires_grad: bool
    cost: Cost  # of one patch
    side_effects: SideEffects
    tensors: list[weakref.ref[Tensor]]  # see `Encoder.tensors`
    reads_values: bool  # whether Python reads tensor values, so new weights may change its path
    takes_nan: bool  # see `PixelFlow`

    def encoder(self, module: nn.Module, snapshot: Snapshot) -> Encoder:
        tensors = [tensor for ref in self.tensors if (tensor := ref()) is not None]
        return Encoder(module, snapshot, contextvars.copy_context(), tensors, self.side_effects)


_trials: weakref.WeakKeyDictionary[nn.Module, dict[tuple, Trial]] = weakref.WeakKeyDictionary()


def try_encoder(module: nn.Module, patch: Tensor) -> tuple[Encoder, Trial]:
    """Try the encoder on patches like `patch`, (C, size, size). Raises `NotPatchwise`.

    A trial is made again whenever anything that the encoder can reach in Python has changed.
    """
    snapshot = Snapshot(module, generators=False)
    key = patch.shape, patch.dtype, patch.requires_grad, Mode.current(patch.device)
    known = _trials.setdefault(module, {})
    trial = known.get(state := (key, snapshot.fingerprint()))
    # A new tensor may have the id of one that has died.
    if trial is None or trial.reads_values or any(ref() is None for ref in trial.tensors):
        unknown = {id(tensor) for tensor in snapshot.tensors() if internals.is_fake(tensor)}
        trial = _measure(_Watched(module, unknown), patch, attention_draws=False)
        encoder = trial.encoder(module, snapshot)
        leaves_values = not patch.is_meta and probe(encoder, patch, trial.takes_nan)
        if leaves_values and trial.reads_values:  # fake tensors could not tell what it leaves
            raise NotPatchwise(
                "both reads a tensor's value in Python and keeps values of its own, in an "
                "attribute or through a hook. Use torch.where, or keep nothing"
            )
        side_effects = replace(trial.side_effects, leaves_values=leaves_values)
        if len(known) >= _REMEMBERED:
            known.clear()
        known[state] = trial = replace(trial, side_effects=side_effects)
    return trial.encoder(module, snapshot), trial


class _Gauge(untiled.Gauge):
    """A gauge that also records the name and the shape of each random draw."""

    def __init__(self, kind: str) -> None:
        super().__init__(kind)
        self.draws: list[tuple[str, torch.Size]] = []
        self.draws_in_backward = False

    def run(self, func: Any, args: tuple, kwargs: dict) -> Any:
        result, name = super().run(func, args, kwargs), func.overloadpacket.__name__
        # The backward of fused attention only replays the draws of its forward.
        if draws.is_draw(func, args, kwargs) and not name.endswith("_backward"):
            self.draws.append((name, trees.tensors(result)[0].shape))
            self.draws_in_backward |= bool(self.outputs)
        return result


class _Watched(nn.Module):
    """An encoder whose forward passes are checked and traced."""

    def __init__(self, encoder: nn.Module, unknown: Collection[int]) -> None:
        super().__init__()
        self.encoder, self._unknown = encoder, unknown

    def forward(self, patches: Tensor, trace: Trace) -> Tensor:
        with PixelFlow(patches, self._unknown) as flow, trace:
            features = encoded(self.encoder, patches)
        flow.check(features)
        trace.takes_nan = flow.takes_nan
        return features


class _FakeRun(NamedTuple):
    need: untiled.Untiled
    gauge: _Gauge
    trace: Trace


def _run_on_fakes(module: _Watched, patch: Tensor, count: int) -> _FakeRun:
    kind, trace = "cuda" if patch.is_cuda else "cpu", Trace(count)
    arguments = find_arguments(module, [patch.expand(count, *patch.shape), trace], {})
    need = untiled.measure(module, arguments, kind, gauge := _Gauge(kind))
    if error := gauge.error:
        if not gauge.outputs and not internals.is_about_fakes(error):
            raise error  # the encoder's own error, such as for a wrong patch size
        raise NotPatchwise(
            f"cannot be measured without pixels ({type(error).__name__}: {error}). Switch off "
            "its gradient checkpointing, and any step whose shape depends on values"
        )
    if gauge.written_reals:
        raise NotPatchwise(
            "changes a buffer or a weight for each batch, as spectral normalisation does in "
            "training. Put that layer in eval mode"
        )
    if gauge.draws_in_backward:
        raise NotPatchwise("repeats its dropout in backward. Switch off its gradient checkpointing")
    return _FakeRun(need, gauge, trace)


def _measure(module: _Watched, patch: Tensor, attention_draws: bool) -> Trial:
    with sdpa_kernel(SDPBackend.MATH) if attention_draws else nullcontext():
        few, many = (_run_on_fakes(module, patch, count) for count in (_FEW, _MANY))
    few.trace.check_like(many.trace)
    if unkeyed := [name for name, _ in few.gauge.draws if not draws.can_be_keyed(name)]:
        if "attention" in unkeyed[0] and not attention_draws:
            return _measure(module, patch, attention_draws=True)
        raise NotPatchwise(
            f"draws with `{unkeyed[0]}`, which has no rule. Use dropout or torch.rand"
        )
    dims = tuple(
        next((d for d, (a, b) in enumerate(zip(small, large, strict=False)) if a != b), None)
        for (_, small), (_, large) in zip(few.gauge.draws, many.gauge.draws, strict=False)
    )
    [(shape, dtype, requires_grad)] = few.gauge.outputs
    state = [t for t in (*module.parameters(), *module.buffers()) if not internals.is_fake(t)]
    # A tensor that only one of the runs has read was made within it.
    in_both = set(map(id, many.gauge.reals))
    tensors = {id(t): t for t in state + [t for t in few.gauge.reals if id(t) in in_both]}.values()
    gradients = requires_grad * sum(t.nbytes for t in tensors if t.requires_grad)
    return Trial(
        shape=tuple(shape[1:]),
        dtype=dtype,
        requires_grad=requires_grad,
        cost=_cost(few, many, patch, requires_grad, gradients),
        side_effects=SideEffects(dims, attention_draws),
        tensors=list(map(weakref.ref, tensors)),
        reads_values=few.need.guessed,
        takes_nan=few.trace.takes_nan,
    )


def _cost(few: _FakeRun, many: _FakeRun, patch: Tensor, backward: bool, gradients: int) -> Cost:
    """The cost of one patch. The plan itself counts the `gradients` bytes of the weights."""
    drawn = max((math.prod(shape) for _, shape in many.gauge.draws), default=0) / _MANY
    held, peak = many.need.held / _MANY, many.need.peak / _MANY
    copy = patch.numel() * patch.element_size()  # of the patch, in its batch
    batch_bytes = int(max(few.need.held - _FEW * held, 0))
    # Forward is taken for a third of a step's work. The weights are read once for many patches.
    operators = few.need.operators // (1 + 2 * backward)
    moved = (many.need.traffic - few.need.traffic) / (_MANY - _FEW) / (1 + 2 * backward)
    return Cost(
        flops=many.gauge.forward_flops / _MANY,
        backward_flops=(many.need.flops - many.gauge.forward_flops) / _MANY,
        saved_bytes=held + copy,
        temporary_bytes=peak - held * backward + 2 * copy + draws.TEMPORARY_BYTES * drawn,
        work=Work(moved, 2 * moved * backward, operators, 2 * operators * backward),
        fixed_bytes=int(max(few.need.peak - gradients - _FEW * peak, batch_bytes)),
        batch_bytes=batch_bytes * backward,
        largest_batch=largest_batch(many.need.largest / _MANY),
    )
