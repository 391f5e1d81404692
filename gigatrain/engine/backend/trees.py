"""Nested arguments and results: tuples, lists, dicts, slices and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_ATOMS = int, float, type(None), str, torch.Size  # the commonest leaves, so tested first


def replace(tree: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of `tree` with `change(leaf)` in place of each leaf of type `kind`."""
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, _ATOMS):
        return tree
    if isinstance(tree, (tuple, list)):
        items = [replace(item, kind, change) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if type(tree) is dict:
        return {key: replace(item, kind, change) for key, item in tree.items()}
    if isinstance(tree, dict):
        result = copy.copy(tree)
        for key, item in tree.items():
            result[key] = replace(item, kind, change)
        if _is_record(tree):  # as the outputs of transformers are
            vars(result).update(replace(vars(tree), kind, change))
        return result
    if isinstance(tree, slice):
        return slice(*replace((tree.start, tree.stop, tree.step), kind, change))
    if _is_record(tree):
        record = copy.copy(tree)
        vars(record).update(replace(vars(tree), kind, change))
        return record
    return tree


def leaves(tree: Any, kind: Any) -> list[Any]:
    """The leaves of type `kind`, in the order in which `replace` meets them."""
    matches: list[Any] = []
    _collect((tree,), kind, matches)
    return matches


def _collect(items: Iterable[Any], kind: Any, matches: list[Any]) -> None:
    for item in items:
        if isinstance(item, kind):
            matches.append(item)
        elif isinstance(item, _ATOMS):
            continue
        elif isinstance(item, (tuple, list)):
            _collect(item, kind, matches)
        elif type(item) is dict:
            _collect(item.values(), kind, matches)
        else:
            _collect(children(item) or (), kind, matches)


def children(tree: Any) -> Iterable[Any] | None:
    """The direct children of `tree`, or None for a leaf."""
    if isinstance(tree, (tuple, list)):
        return tree
    if isinstance(tree, dict):
        return [*tree.values(), *vars(tree).values()] if _is_record(tree) else tree.values()
    if isinstance(tree, slice):
        return tree.start, tree.stop, tree.step
    return vars(tree).values() if _is_record(tree) else None


def _is_record(value: Any) -> bool:
    is_instance = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_instance and hasattr(value, "__dict__")


def tensors(tree: Any) -> list[Tensor]:
    return leaves(tree, Tensor)


class Opaque:
    """A wrapper that hides a value from the functions of this module."""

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
