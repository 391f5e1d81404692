"""Which arguments of a call are fields, and how the engine reads an image."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn

from gigatrain.engine.backend import trees
from gigatrain.engine.backend.devices import CHANNELS_LAST, Budget
from gigatrain.engine.ir.geometry import Span
from gigatrain.engine.ir.layout import Layout
from gigatrain.errors import Error
from gigatrain.tile_source import ArraySource, TileSource

_DENSEST = 25  # stored pixels for each of the network's; beyond this the host resamples
_SAMPLE = 1024  # pixels a side
_TABLE_SHARE = 1 / 16  # of the budget, at most
COLOURS = 2**24


@runtime_checkable
class _ArrayLike(Protocol):
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, index: Any) -> np.ndarray: ...


def _is_image(value: Any) -> bool:
    """Whether `value` is a `TileSource`, or an array-like object that is no NumPy array."""
    return (
        not isinstance(value, (Tensor, np.ndarray))
        and isinstance(getattr(value, "dtype", None), np.dtype)
        and isinstance(value, _ArrayLike)
        and len(value.shape) > 1
    )


@dataclass(eq=False)
class Input:
    """An argument that is a field: a tensor, or an image."""

    value: Tensor | TileSource
    layout: Layout
    dtype: torch.dtype
    memory_format: torch.memory_format = torch.contiguous_format  # the format of an image's tiles

    @property
    def requires_grad(self) -> bool:
        return isinstance(self.value, Tensor) and self.value.requires_grad

    @property
    def source(self) -> TileSource:
        """The value of an input that is known to be an image."""
        assert isinstance(self.value, TileSource)
        return self.value

    @property
    def identity(self) -> object:
        return None if isinstance(self.value, Tensor) else self.value.identity

    @property
    def stored(self) -> TileSource:
        return self.source.stored

    def blank(self, spans: Sequence[Span]) -> np.ndarray | None:
        return self.source.blank(spans)

    @property
    def view_bytes(self) -> int:
        """The bytes of one pixel of `stored`."""
        return self.stored.shape[0] * self.stored.dtype.itemsize

    @cached_property
    def decoded_bytes(self) -> float:
        """The bytes decoded per pixel, estimated from the middle of the image."""
        if (reader := self.source.reader()) is None:
            return self.view_bytes
        extent = self.layout.extent
        middle = tuple((max(n - _SAMPLE, 0) // 2, min((n + _SAMPLE) // 2, n)) for n in extent)
        return reader.sizes(middle)[0] / math.prod(hi - lo for lo, hi in middle)

    @cached_property
    def views_on_device(self) -> bool:
        has_reader = self.source.reader() is not None
        return has_reader and self.decoded_bytes <= _DENSEST * self.view_bytes

    @property
    def sent_bytes(self) -> int:
        """The bytes sent to a GPU per pixel."""
        return math.ceil(self.decoded_bytes) if self.views_on_device else self.view_bytes

    def table_bytes(self, budget: Budget) -> int:
        """The bytes of the lookup table of all colours, or 0 if no table is to be made."""
        size = COLOURS * self.layout.depth * self.dtype.itemsize
        affordable = size <= _TABLE_SHARE * budget.device
        return size if affordable and self.source.worth_a_table else 0


@dataclass
class Arguments:
    """The arguments of a call, with an `Input` in place of each field."""

    tree: tuple[tuple, dict]
    inputs: list[Input]
    original: tuple[tuple, dict]
    device: torch.device  # on which the call runs

    def map(self, change: Callable[[Input], Any]) -> tuple[tuple, dict]:
        """The args and kwargs, with `change(input)` in place of each field.

        An argument in which nothing changes stays the caller's object, so a module can fill it.
        """
        made = {argument: change(argument) for argument in self.inputs}

        def mapped(marked: Any, original: Any) -> Any:
            if all(made[argument] is argument.value for argument in trees.leaves(marked, Input)):
                return original
            return trees.replace(marked, Input, made.__getitem__)

        (args, kwargs), (caller_args, caller_kwargs) = self.tree, self.original
        named = {key: mapped(value, caller_kwargs[key]) for key, value in kwargs.items()}
        return tuple(map(mapped, args, caller_args)), named

    def in_channels_last(self) -> "Arguments":
        """A copy whose images are made with channels last. Tensors keep their format."""

        def changed(argument: Input) -> Input:
            order = CHANNELS_LAST.get(len(argument.layout.shape), argument.memory_format)
            return (
                argument
                if isinstance(argument.value, Tensor)
                else replace(argument, memory_format=order)
            )

        return self._with(changed)

    def resized(self, extent: tuple[int, ...]) -> "Arguments":
        """A copy with another extent, for a trial on fake tensors. The values are not resized."""

        def changed(argument: Input) -> Input:
            shape = *argument.layout.shape[: -len(extent)], *extent
            return replace(argument, layout=argument.layout.resized(shape))

        return self._with(changed)

    def _with(self, change: Callable[[Input], Input]) -> "Arguments":
        made = {argument: change(argument) for argument in self.inputs}
        tree = trees.replace(self.tree, Input, made.__getitem__)
        return replace(self, tree=tree, inputs=list(made.values()))


class _Candidates(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor) or _is_image(value)


class _TensorOrImage(metaclass=_Candidates):
    pass


def find_arguments(module: nn.Module, args: Sequence[Any], kwargs: dict) -> Arguments:
    """Mark the fields among the arguments. Images take the dtype and device of the weights."""
    state = list(itertools.chain(module.parameters(), module.buffers()))
    if any(map(nn.parameter.is_lazy, state)):
        raise Error("The module has lazy layers. Call it once on a small crop to size them.")
    dtype = next((t.dtype for t in state if t.is_floating_point()), torch.get_default_dtype())
    original = tuple(args), kwargs
    inputs: dict[int, Input] = {}

    def mark(value: Any) -> Any:
        field = value if isinstance(value, Tensor | TileSource) else ArraySource(value)
        shape = tuple(field.shape) if isinstance(field, Tensor) else _batch_shape(field)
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
            argument = Input(value, Layout.trailing(shape, rank), value.dtype)
        elif len(shape) != rank + 2:
            raise Error(f"An image of shape {shape[1:]} came with a {rank}D first argument.")
        elif value.dtype.kind != "f":
            raise Error(
                f"{value!r} holds {value.dtype} values, which a network cannot take. "
                "Pass image.normalized(mean, std)."
            )
        else:
            argument = Input(field, Layout.trailing(shape, rank), dtype)
        return inputs.setdefault(id(value), argument)

    tree = trees.replace(original, _TensorOrImage, mark)
    if not inputs:
        raise Error("A streamed module needs an Image or a tensor as its first argument.")
    tensors = state + trees.tensors([argument.value for argument in inputs.values()])
    device = tensors[0].device if tensors else torch.device("cpu")
    return Arguments(tree, list(inputs.values()), original, device)


def _batch_shape(image: TileSource) -> tuple[int, ...]:
    return image.batch, image.shape[0] // image.batch, *image.shape[1:]


def _is_field(shape: tuple[int, ...], first: Layout) -> bool:
    rank = len(first.extent)
    if len(shape) == rank + 2:
        return shape[0] == first.shape[0] and max(shape[2:]) > 1 and 0 not in shape
    return shape == (first.shape[0], *first.extent)
