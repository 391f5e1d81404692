"""Finds the Python state that a call of a module can change.

That is what its layers hold, and what their code and their hooks name: globals, closures, class
attributes, and the objects in all those. The insides of PyTorch, NumPy and the standard library
are left alone.
"""

import argparse
import dis
import functools
import random
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from io import IOBase
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from gigatrain.engine.backend import internals

_DEPTH = 12
_LONGEST = 1000  # items of a container in which to look for others
_LARGEST_ARRAY = 2**20  # bytes
_CLOSED = frozenset(("torch", "numpy", *sys.stdlib_module_names))
_ATOMS = frozenset((int, float, bool, str, bytes, type(None), Tensor, nn.Parameter))
_CACHE = type(functools.lru_cache(len))


@dataclass(frozen=True, eq=False)
class Variable:
    """A global, a class attribute, a slot or a closure's cell, as a dict with one key or none."""

    owner: Any
    name: str

    def read(self) -> dict[str, Any]:
        if isinstance(self.owner, dict | type):
            table = self.owner if isinstance(self.owner, dict) else vars(self.owner)
            return {self.name: table[self.name]} if self.name in table else {}
        with suppress(AttributeError, ValueError):  # not yet bound
            return {self.name: getattr(self.owner, self.name)}
        return {}

    def write(self, contents: dict[str, Any]) -> None:
        if isinstance(self.owner, dict):
            self.owner.update(contents) if contents else self.owner.pop(self.name, None)
        elif contents:
            setattr(self.owner, self.name, contents[self.name])
        elif self.read():
            delattr(self.owner, self.name)


@dataclass
class Reachable:
    places: list[Any] = field(default_factory=list)  # containers, variables, arrays and generators
    iterators: list[tuple[Variable, Iterator]] = field(default_factory=list)
    caches: list[Any] = field(default_factory=list)  # of `functools.lru_cache`
    names: set[str] = field(default_factory=set)  # all that the code mentions


def find(module: nn.Module, arguments: Sequence[Any] = ()) -> Reachable:
    walk = _Walk()
    level: list[Any] = [*module.modules(), *arguments, *internals.global_forward_hooks()]
    for _ in range(_DEPTH):
        level = [inner for value in walk.unseen(level) for inner in walk.visit(value)]
        level += walk.named_members()
    return walk.reachable


@functools.lru_cache(maxsize=4096)
def _names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that some code uses, and all names in it."""
    used = {step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")}
    names = set(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            used, names = used | _names(inner)[0], names | _names(inner)[1]
    return frozenset(used), frozenset(names)


def _is_open(module_name: str | None) -> bool:
    name = module_name or ""
    return name.partition(".")[0] not in _CLOSED and not name.startswith("gigatrain.engine")


class _Walk:
    def __init__(self) -> None:
        self.reachable = Reachable(names={"forward", "__call__"})
        self._seen: dict[Any, Any] = {}  # keeps each value alive, so that its id is not reused
        self._namespaces: list[type | ModuleType] = []

    def unseen(self, values: Iterable[Any]) -> Iterator[Any]:
        for value in values:
            if type(value) not in _ATOMS and id(value) not in self._seen:
                self._seen[id(value)] = value
                yield value

    def named_members(self) -> list[Any]:
        """The members of the classes and Python modules seen so far that any code mentions."""
        members = []
        for space in self._namespaces:
            owner = space if isinstance(space, type) else vars(space)
            for name in self.reachable.names & vars(space).keys():
                members += self._variable(owner, name)
        return members

    def visit(self, value: Any) -> Iterable[Any]:
        """Notes what can change in `value`, and returns what it leads to."""
        kind, places = type(value), self.reachable.places
        if issubclass(kind, dict):
            places.append(value)
            return self._values(value) if value else ()
        if issubclass(kind, list | set | deque | tuple):
            if not isinstance(value, tuple):
                places.append(value)
            return list(value) if len(value) <= _LONGEST else ()
        if issubclass(kind, np.ndarray):
            if value.flags.writeable and value.nbytes <= _LARGEST_ARRAY:
                places.append(value)
            return ()
        if issubclass(kind, np.random.Generator | np.random.RandomState | random.Random):
            if kind is not random.SystemRandom:
                places.append(value)
            return ()
        if kind is FunctionType:
            return self._function(value)
        if kind is MethodType:
            return value.__func__, value.__self__
        if kind is functools.partial:
            return value.func, *value.args, *value.keywords.values()
        if kind in (staticmethod, classmethod, property):
            return [value.fget if kind is property else value.__func__]
        if kind is _CACHE:
            self.reachable.caches.append(value)
            return [value.__wrapped__]
        if issubclass(kind, type | ModuleType):
            is_class = isinstance(value, type)
            if _is_open(value.__module__ if is_class else value.__name__):
                self._namespaces.append(value)
            return value.__bases__ if is_class else ()
        if issubclass(kind, nn.Module | SimpleNamespace | argparse.Namespace | threading.local):
            return vars(value), kind
        if issubclass(kind, Tensor) or not _is_open(kind.__module__):
            return ()
        slots = [name for base in kind.__mro__ for name in _slots(base)]
        inner = [content for name in slots for content in self._variable(value, name)]
        with suppress(AttributeError):
            inner.append(object.__getattribute__(value, "__dict__"))
        return *inner, kind

    def _values(self, table: dict) -> Iterable[Any]:
        items = list(dict.items(table)) if len(table) <= _LONGEST else []
        items = [(key, value) for key, value in items if type(value) not in _ATOMS]
        self.reachable.iterators += [(Variable(table, k), v) for k, v in items if _is_iterator(v)]
        return [value for _, value in items]

    def _function(self, function: FunctionType) -> list[Any]:
        inner = [*(function.__defaults__ or ()), getattr(function, "__wrapped__", None)]
        if not _is_open(function.__globals__.get("__name__")):
            return inner
        used, names = _names(function.__code__)
        self.reachable.names |= names
        for name in used:
            inner += self._variable(function.__globals__, name)
        for cell in function.__closure__ or ():
            inner += self._variable(cell, "cell_contents")
        return [*inner, vars(function)]

    def _variable(self, owner: dict | type | CellType | Any, name: str) -> list[Any]:
        if (id(owner), name) in self._seen:
            return []
        self._seen[id(owner), name] = variable = Variable(owner, name)
        self.reachable.places.append(variable)
        values = list(variable.read().values())
        self.reachable.iterators += [(variable, v) for v in values if _is_iterator(v)]
        return values


def _slots(kind: type) -> list[str]:
    names = vars(kind).get("__slots__", ())
    return [name for name in ([names] if isinstance(names, str) else names) if name[:2] != "__"]


def _is_iterator(value: object) -> bool:
    kind: Any = type(value)
    return _is_iterator_type(kind)


@functools.lru_cache(maxsize=1024)
def _is_iterator_type(kind: type) -> bool:
    """Whether this is an iterator whose position cannot be saved, unlike a user's own class."""
    builtin = not _is_open(kind.__module__)
    return builtin and issubclass(kind, Iterator) and not issubclass(kind, IOBase)
