"""Makes sure that ranks have the same inputs, weights, random state and budget for a call."""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gigatrain.engine.backend.devices import Budget
from gigatrain.engine.backend.ranks import Ranks
from gigatrain.errors import Error

_SAMPLES = 4096  # elements of a tensor that are compared
_ALIKE = 1e-4  # GPUs need not round alike


def _sample(tensor: Tensor) -> float:
    """A weighted sum of some elements, which tells tensors apart without reading them whole."""
    if not tensor.numel() or tensor.is_meta:
        return 0.0
    count = min(tensor.numel(), _SAMPLES)
    places = np.random.default_rng(0).integers(tensor.numel(), size=count)
    values = tensor.detach().take(torch.from_numpy(places).to(tensor.device)).cpu()
    values = values.to(torch.complex128).real.nan_to_num(0, 0, 0)
    return float((values.abs() + values / 2) @ torch.linspace(1, 2, count, dtype=torch.float64))


def check_alike(ranks: Ranks, what: str, facts: Any, tensors: Sequence[Tensor] = ()) -> None:
    """Raise on every rank unless all have equal `facts`, and tensors that look the same."""
    if ranks.size == 1:
        return
    (first, marks), *others = ranks.gather((facts, list(map(_sample, tensors))))
    for rank, (other, other_marks) in enumerate(others, start=1):
        pairs = zip(marks, other_marks, strict=False)
        if other != first or not all(math.isclose(a, b, rel_tol=_ALIKE) for a, b in pairs):
            raise Error(
                f"Ranks 0 and {rank} of the group have different {what}. Ranks that share a call "
                "must have the same weights, pass the same inputs and compute the same loss."
            )


def copy_from_first(ranks: Ranks, weights: Iterable[Tensor]) -> None:
    """Give all ranks the weights of rank 0.

    GPUs that each compute the same gradient do not round alike, and training would let the
    difference grow. Autograd does not see the write, which changes nothing between two updates.
    """
    for weight in weights:
        values = ranks.broadcast(weight.data, 0)
        if ranks.rank and values.data_ptr() != weight.data_ptr():  # or they arrived in place
            weight.data.copy_(values)


def least(ranks: Ranks, budget: Budget) -> Budget:
    """A budget that every rank can keep."""
    budgets = ranks.gather(budget)
    return replace(
        min(budgets, key=lambda budget: budget.device),
        host=min(budget.host for budget in budgets),
        scratch=min(budget.scratch for budget in budgets),
        tile=budgets[0].tile,
    )


@contextmanager
def synced_rng(ranks: Ranks, device: torch.device) -> Iterator[None]:
    """Give all ranks rank 0's random state. A rank whose state differed gets it back on exit."""
    if ranks.size == 1:
        yield
        return
    initial = _generators(device)
    first = ranks.gather(initial)[0]
    _set_generators(first, device)
    try:
        yield
    finally:
        for_each = zip(initial, first, _generators(device), strict=True)
        _set_generators([now if mine == theirs else mine for mine, theirs, now in for_each], device)


def _generators(device: torch.device) -> list[Any]:
    name, keys, *rest = np.random.get_state()
    states = [torch.get_rng_state()]
    states += [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    tables = (state.numpy().tobytes() for state in states)
    return [random.getstate(), (name, list(map(int, keys)), *rest), *tables]


def _set_generators(states: list[Any], device: torch.device) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    host, *gpu = (torch.frombuffer(bytearray(state), dtype=torch.uint8) for state in states[2:])
    torch.set_rng_state(host)
    for state in gpu:
        torch.cuda.set_rng_state(state, device)
