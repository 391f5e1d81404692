"""Randomness inside a patch encoder, keyed by the patch's position and not by its batch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gigatrain.engine.backend import internals
from gigatrain.engine.capture.ops.random import mix, to_uniform
from gigatrain.errors import UnsupportedModel

TEMPORARY_BYTES = 16  # for each value that is drawn


def _normal(uniform: Tensor) -> Tensor:
    return torch.erfinv(2 * uniform - 1) * math.sqrt(2)


# Each maps uniform values and the operator's named arguments to its result.
_DISTRIBUTIONS: dict[str, Callable[[Tensor, dict], Tensor]] = {
    "bernoulli": lambda u, a: u < a.get("p", a["self"]),
    "bernoulli_": lambda u, a: u < a.get("p", 0.5),
    "native_dropout": lambda u, a: u < 1 - a["p"],
    "rand": lambda u, a: u,
    "rand_like": lambda u, a: u,
    "uniform_": lambda u, a: a.get("from", 0) + u * (a.get("to", 1) - a.get("from", 0)),
    "randn": lambda u, a: _normal(u),
    "randn_like": lambda u, a: _normal(u),
    "normal_": lambda u, a: a.get("mean", 0) + _normal(u) * a.get("std", 1),
}


def _named(func: Any, args: tuple, kwargs: dict) -> dict[str, Any]:
    return dict(zip(internals.argument_names(func), args, strict=False)) | kwargs


def is_draw(func: Any, args: tuple, kwargs: dict) -> bool:
    """Whether the call draws random numbers. Attention and RReLU are tagged so even if not."""
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return False
    named, names = _named(func, args, kwargs), internals.argument_names(func)
    switches = [name for name in ("dropout_p", "training") if name in names]
    return all(named.get(name) for name in switches) and named.get("train") is not False


def can_be_keyed(name: str) -> bool:
    return name in _DISTRIBUTIONS


class KeyedDraws(internals.DispatchMode):
    """A mode that derives each random value from the seed, the draw, the patch and the position.

    `dims` has, for each draw in turn, the dimension along which the patches lie. A draw without
    one is the same for all batches. `keys` has a number for each patch of the batch.
    """

    def __init__(self, seed: Tensor, keys: Tensor, dims: Sequence[int | None]) -> None:
        super().__init__()
        self._seed, self._keys, self._dims = seed, keys, enumerate(dims)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not is_draw(func, args, kwargs):
            return func(*args, **kwargs)
        name, named = func.overloadpacket.__name__, _named(func, args, kwargs)
        like = next((named[key] for key in ("self", "input") if key in named), None)
        if like is None:
            like = torch.empty(named["size"], dtype=named.get("dtype"), device=named.get("device"))
        values = _DISTRIBUTIONS[name](self._uniform(like.shape).to(like.device), named)
        if name == "native_dropout":
            return like * values * (1 / (1 - named["p"]) if named["p"] < 1 else 0), values
        if name.endswith("_"):
            return like.copy_(values)
        return torch.empty_like(like, dtype=named.get("dtype")).copy_(values)

    def _uniform(self, shape: Sequence[int]) -> Tensor:
        number, batch_dim = next(self._dims, (None, None))
        if number is None:
            raise UnsupportedModel(
                "The patch encoder draws more random values for some patches than for others. "
                "Make its dropout independent of the pixels."
            )
        key = mix(mix(self._seed + 0) ^ number)
        for dim, size in enumerate(shape):
            along = torch.arange(size, dtype=torch.int32, device=self._keys.device)
            if dim == batch_dim:  # each patch may have several rows, as a Swin's windows are
                rows = size // len(self._keys)
                along = mix(self._keys.repeat_interleave(rows)) ^ (along % rows)
            key = mix(key[..., None] ^ mix(along))
        return to_uniform(key)
