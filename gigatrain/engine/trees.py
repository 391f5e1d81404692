"""Nested arguments and results: tuples, lists, dicts, slices and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


def replace(tree: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of `tree` with `change(leaf)` in place of each leaf of type `kind`."""
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, (tuple, list)) and not isinstance(tree, torch.Size):
        items = [replace(item, kind, change) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, dict):
        result = copy.copy(tree)
        for key, item in tree.items():
            result[key] = replace(item, kind, change)
        return result
    if isinstance(tree, slice):
        return slice(*replace((tree.start, tree.stop, tree.step), kind, change))
    if dataclasses.is_dataclass(tree) and hasattr(tree, "__dict__") and not isinstance(tree, type):
        record = copy.copy(tree)
        vars(record).update(replace(vars(tree), kind, change))
        return record
    return tree


def leaves(tree: Any, kind: Any) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    replace(tree, kind, note)
    return found


def tensors(tree: Any) -> list[Tensor]:
    return leaves(tree, Tensor)


class Opaque:
    """Hides a value from the functions here."""

    def __init__(self, value: Any) -> None:
        self.value = value


class _Hole(NamedTuple):
    number: int


class Template:
    """A tree without its tensors, to be filled with others in the order of `tensors(tree)`."""

    def __init__(self, tree: Any) -> None:
        numbers = iter(range(1 << 62))
        self._tree = replace(tree, Tensor, lambda _: _Hole(next(numbers)))

    def fill(self, values: Sequence[Any]) -> Any:
        return replace(self._tree, _Hole, lambda hole: values[hole.number])
