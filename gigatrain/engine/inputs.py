"""Which arguments of a call are fields, and how the engine reads an image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from gigatrain.engine import trees
from gigatrain.engine.geometry import Span
from gigatrain.engine.layout import Layout, Region
from gigatrain.errors import Error

_SLABS, _SLAB = 8, 2**14  # at most so many, of at least so many values


@runtime_checkable
class Readable(Protocol):
    """A lazy image of shape (C, *spatial), sliced like an array, from any thread.

    It may also have `stored`, another `Readable`, and `prepare(tile, dtype)`. Tiles are then read
    from `stored`, travel to the device as they are, and get their values there, pixel by pixel.

    And it may have `blank(spans)`. Given the starts and stops of some intervals along each axis, it
    tells for every combination of them whether that region is all one constant, the same for all.
    It gives None if the image has no such regions.

    An `identity`, if it has one, must be equal on all ranks that share a call.
    """

    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, index: Any) -> np.ndarray: ...


def is_image(value: object) -> bool:
    return (
        not isinstance(value, (Tensor, np.ndarray))
        and hasattr(value, "dtype")
        and (
            isinstance(value, Readable)
            and isinstance(value.dtype, np.dtype)
            and len(value.shape) > 1
        )
    )


@dataclass(eq=False)
class Input:
    """An argument that is a field: a tensor, or an image, which has a batch of one."""

    value: Any
    layout: Layout
    dtype: torch.dtype

    @property
    def requires_grad(self) -> bool:
        return isinstance(self.value, Tensor) and self.value.requires_grad

    @property
    def stored(self) -> Readable:
        return self.value.stored if hasattr(self.value, "prepare") else self.value

    def blank(self, spans: Sequence[Span]) -> np.ndarray | None:
        return self.value.blank(spans) if hasattr(self.value, "blank") else None

    def read(self, region: Region) -> Tensor:
        """An image's region as it is stored."""
        array = self.stored[(slice(None), *(slice(*span) for span in region))]
        return torch.from_numpy(np.require(array, requirements=["C", "W"]))[None]

    def prepare(self, tile: Tensor) -> Tensor:
        if not hasattr(self.value, "prepare"):
            return tile.to(self.dtype)
        # In slabs, so that whatever it needs on the way stays small beside the tile.
        out = tile.new_empty((*self.layout.shape[:2], *tile.shape[2:]), dtype=self.dtype)
        axis = 2 if tile.shape[2] >= _SLABS else tile.ndim - 2
        count = min(_SLABS, 1 + out.numel() // _SLAB)
        for part, into in zip(tile.chunk(count, axis), out.chunk(count, axis), strict=True):
            into.copy_(self.value.prepare(part, self.dtype))
        return out

    def whole(self, device: torch.device) -> Tensor:
        if isinstance(self.value, Tensor):
            return self.value.to(device)
        return self.prepare(self.read(self.layout.whole).to(device))


@dataclass
class Arguments:
    """The arguments of a call, with an `Input` in place of each field."""

    tree: tuple[tuple, dict]
    inputs: list[Input]
    original: tuple[tuple, dict]

    def map(self, change: Callable[[Input], Any]) -> tuple[tuple, dict]:
        """An argument in which nothing changes is the caller's own, so a module can fill it."""
        made = {given: change(given) for given in self.inputs}

        def mapped(marked: Any, original: Any) -> Any:
            if all(made[given] is given.value for given in trees.leaves(marked, Input)):
                return original
            return trees.replace(marked, Input, made.__getitem__)

        (args, kwargs), (own_args, own_kwargs) = self.tree, self.original
        named = {key: mapped(value, own_kwargs[key]) for key, value in kwargs.items()}
        return tuple(map(mapped, args, own_args)), named


class _Candidates(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor) or is_image(value)


class _TensorOrImage(metaclass=_Candidates):
    pass


def find_fields(args: tuple, kwargs: dict, dtype: torch.dtype) -> Arguments:
    """Mark the fields among the arguments. Images will enter the module as `dtype`."""
    inputs: dict[int, Input] = {}

    def mark(value: Any) -> Any:
        shape = tuple(value.shape) if isinstance(value, Tensor) else (1, *value.shape)
        first = next(iter(inputs.values())).layout if inputs else None
        rank = len(first.extent) if first else len(shape) - 2
        if first is None and (rank < 1 or 0 in shape):
            raise Error(
                f"The first argument has shape {shape}. Pass an Image, or a tensor "
                "(N, C, H, W) or (N, C, D, H, W) that is not empty."
            )
        if isinstance(value, Tensor):
            if first and not _is_field(shape, first):
                return value
            given = Input(value, Layout.trailing(shape, rank), value.dtype)
        elif len(shape) != rank + 2:
            raise Error(f"An image of shape {shape[1:]} came with a {rank}D first argument.")
        elif value.dtype.kind != "f":
            raise Error(
                f"{value!r} holds {value.dtype} values, which a network cannot take. "
                "Pass image.normalized(mean, std)."
            )
        else:
            given = Input(value, Layout.trailing(shape, rank), dtype)
        return inputs.setdefault(id(value), given)

    tree = trees.replace((args, kwargs), _TensorOrImage, mark)
    if not inputs:
        raise Error("A streamed module needs an Image or a tensor as its first argument.")
    return Arguments(tree, list(inputs.values()), (args, kwargs))


def _is_field(shape: tuple[int, ...], first: Layout) -> bool:
    rank = len(first.extent)
    if len(shape) == rank + 2:
        return shape[0] == first.shape[0] and max(shape[2:]) > 1 and 0 not in shape
    return shape == (first.shape[0], *first.extent)
