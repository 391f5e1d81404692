"""Records, undoes and redoes the changes that a module makes to Python state."""

import itertools
import operator
import random
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gigatrain.engine.backend import internals, trees
from gigatrain.engine.capture import reachable
from gigatrain.engine.capture.reachable import Variable

# Code that mentions one of these may use a generator that all threads share.
_DRAWS = frozenset(
    """random randint randrange uniform choice choices shuffle sample gauss rand randn normal
    permutation""".split()
)
_SEEDS = frozenset(
    "manual_seed seed fork_rng set_rng_state set_state seed_everything set_determinism".split()
)
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState
_HELD = Tensor, tuple  # the items of a place that are or may hold tensors, and are no places
_VALUES = frozenset((bool, int, float, str, bytes, type(None)))
SMALL_BUFFER = 2**16  # bytes; a copy of a buffer up to this size is not counted


@dataclass(frozen=True)
class _State:
    """A copy of an array's values or a generator's state. Only its bytes are compared."""

    value: Any
    mark: Any


def _read(place: Any) -> list | dict | _State:
    if isinstance(place, dict):
        return dict(dict.items(place))
    if isinstance(place, Variable):
        return place.read()
    if isinstance(place, np.ndarray):
        return _State(place.copy(), place.tobytes())
    if isinstance(place, random.Random) or place is random:
        return _State(state := place.getstate(), state)
    if isinstance(place, np.random.Generator):
        return _State(state := place.bit_generator.state, repr(state))
    if isinstance(place, np.random.RandomState) or place is np.random:
        legacy: Any = place.get_state()
        return _State(legacy, (legacy[1].tobytes(), *legacy[2:]))
    return list(place)


def _write(place: Any, contents: Any) -> None:
    if isinstance(place, Variable):
        place.write(contents)
    elif isinstance(place, dict):
        # Key by key, since another thread may be looking, and in the order of `contents`.
        same_order = all(map(operator.eq, [key for key in place if key in contents], contents))
        for key in [key for key in place if key not in contents or not same_order]:
            del place[key]
        for key, value in contents.items():
            place[key] = value
    elif isinstance(place, np.ndarray):
        place[...] = contents.value
    elif isinstance(place, np.random.Generator):
        place.bit_generator.state = contents.value
    elif isinstance(contents, _State):
        (getattr(place, "setstate", None) or place.set_state)(contents.value)
    else:
        place.clear()
        (place.update if isinstance(place, set) else place.extend)(contents)


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, _State):
        return a.mark == b.mark
    if isinstance(a, dict):
        return list(a) == list(b) and all(map(operator.is_, a.values(), b.values()))
    return len(a) == len(b) and all(map(operator.is_, a, b))


def _items(contents: list | dict | _State) -> Collection[Any]:
    if isinstance(contents, _State):
        return ()
    return contents.values() if isinstance(contents, dict) else contents


def _mark(value: Any) -> Any:
    """A key that identifies `value` without keeping it alive. It ignores a tensor's values."""
    if type(value) in _VALUES:
        return value
    if isinstance(value, tuple):
        return tuple(map(_mark, value))
    if isinstance(value, Tensor) and internals.is_fake(value):
        return Tensor
    if isinstance(value, Tensor):
        return id(value), value.shape, value.dtype, value.device, value.requires_grad
    return id(value), id(value.__code__ if isinstance(value, FunctionType) else type(value))


@contextmanager
def _without_new_entries(caches: Sequence[Any]) -> Iterator[None]:
    """Clear each `lru_cache` that gains an entry, which may be fake or lack its gradient."""
    misses = [cache.cache_info().misses for cache in caches]
    try:
        yield
    finally:
        for cache, count in zip(caches, misses, strict=True):
            if cache.cache_info().misses != count:
                cache.cache_clear()


@dataclass
class Changes:
    """Each place that changed, with its contents before and after."""

    places: list[tuple[Any, Any, Any]] = field(default_factory=list)

    @property
    def drew(self) -> bool:
        """Whether one of Python's or NumPy's generators has moved."""
        changed = (place for place, before, _ in self.places if isinstance(before, _State))
        return not all(isinstance(place, np.ndarray) for place in changed)

    def new_items(self) -> list[list[Any]]:
        """The items that were added to each place."""
        added: list[list[Any]] = []
        for _, before, after in self.places:
            if isinstance(after, dict):
                added.append([v for k, v in after.items() if before.get(k, self) is not v])
            elif isinstance(after, list):
                old = set(map(id, before))
                added.append([item for item in after if id(item) not in old])
            else:
                added.append([])
        return added

    def undo(self) -> None:
        for place, before, _ in self.places:
            _write(place, before)

    def redo(self, items: list[list[Any]] | None = None) -> None:
        """Apply the changes again, with `items` in place of those from `new_items`."""
        olds = self.new_items()
        for (place, _, after), old, new in zip(self.places, olds, items or olds, strict=True):
            swap = {id(a): b for a, b in zip(old, new, strict=True) if a is not b}
            if items and not swap:
                continue
            if isinstance(after, dict):
                after = {key: swap.get(id(item), item) for key, item in after.items()}
            elif isinstance(after, list):
                after = [swap.get(id(item), item) for item in after]
            _write(place, after)


class Snapshot:
    """A copy of all that a call of `module` can read or change, except the values of tensors."""

    def __init__(
        self, module: nn.Module, arguments: Sequence[Any] = (), generators: bool = True
    ) -> None:
        """Without `generators`, Python's and NumPy's random state is left out."""
        self.reachable = state = reachable.find(module, arguments)
        # Rewinding a generator that the module does not use would repeat another thread's draws.
        alone = threading.active_count() == 1
        self.may_seed = alone or not _SEEDS.isdisjoint(state.names)
        self.may_draw = self.may_seed or not _DRAWS.isdisjoint(state.names)
        places = [*state.places, random, np.random] if self.may_draw else state.places
        if not generators:
            places = [place for place in state.places if not isinstance(place, _GENERATORS)]
        # Most are the empty tables of a layer's hooks.
        self._empty = [p for p in places if isinstance(p, dict | set) and not p]
        self._saved = [(p, _read(p)) for p in places if not isinstance(p, dict | set) or p]

    def changes(self) -> Changes:
        filled: list[tuple[Any, Any]] = [
            (p, {} if isinstance(p, dict) else []) for p in self._empty if p
        ]
        both = ((place, before, _read(place)) for place, before in self._saved + filled)
        return Changes([(place, a, b) for place, a, b in both if not _same(a, b)])

    def fingerprint(self) -> tuple:
        """A key that is equal for two snapshots of one state."""
        return tuple(
            contents.mark
            if isinstance(contents, _State)
            else _mark(tuple(contents.items() if isinstance(contents, dict) else contents))
            for _, contents in self._saved
        )

    def tensors(self) -> list[Tensor]:
        return [tensor for *_, tensors in self._holders for tensor in tensors]

    @cached_property
    def _holders(self) -> list[tuple[Any, Any, list[Tensor]]]:
        """Each place that holds tensors, alone or in tuples, with its contents and the tensors."""
        holders = (
            (place, contents, trees.tensors([v for v in _items(contents) if isinstance(v, _HELD)]))
            for place, contents in self._saved
        )
        return [holder for holder in holders if holder[2]]

    @contextmanager
    def restored(self, substitutes: Mapping[int, Tensor]) -> Iterator[None]:
        """Go back to this state, with `substitutes` for the tensors that have these ids.

        On exit, everything is as it was on entry.
        """

        def swapped(item: Any) -> Any:
            if not isinstance(item, _HELD):
                return item
            return trees.replace(item, Tensor, lambda tensor: substitutes.get(id(tensor), tensor))

        since = self.changes()
        try:
            since.undo()
            for place, contents, _ in self._holders:
                if isinstance(contents, dict):
                    _write(place, {key: swapped(item) for key, item in contents.items()})
                else:
                    _write(place, list(map(swapped, contents)))
            with _without_new_entries(self.reachable.caches):
                yield
        finally:
            self.changes().undo()
            since.redo()


class _RecordingIterator:
    """A wrapper around an iterator that records the items taken from it."""

    def __init__(self, iterator: Iterator) -> None:
        self.iterator = iterator
        self.taken: list[Any] = []

    def __iter__(self) -> Iterator:
        return self

    def __next__(self) -> Any:
        self.taken.append(next(self.iterator))
        return self.taken[-1]


@dataclass
class DryRun:
    may_seed: bool
    changes: Changes = field(default_factory=Changes)  # known at its end
    iterated: bool = False  # whether it took items from an iterator that was there before


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide work on fake tensors from profilers, compilers and inference mode."""
    grad = torch.is_grad_enabled()
    with internals.without_observers(), torch.inference_mode(False), torch.set_grad_enabled(grad):
        yield


@contextmanager
def dry_run(module: nn.Module, arguments: Sequence[Any] = ()) -> Iterator[DryRun]:
    """A context for running `module` on fake tensors, which undoes its changes on exit."""
    snapshot = Snapshot(module, arguments)
    run, seeded = DryRun(snapshot.may_seed), torch.get_rng_state()
    iterators = [
        (variable, _RecordingIterator(iterator))
        for variable, iterator in snapshot.reachable.iterators
    ]
    for variable, recording in iterators:
        variable.write({variable.name: recording})
    try:
        with unobserved(), _without_new_entries(snapshot.reachable.caches):
            yield run
    finally:
        rewound = []
        for variable, recording in iterators:
            if variable.read().get(variable.name) is recording:
                variable.write(after := {variable.name: recording.iterator})
                if recording.taken:
                    before = {variable.name: itertools.chain(recording.taken, recording.iterator)}
                    rewound.append((variable, before, after))
        run.changes.places, run.iterated = snapshot.changes().places + rewound, bool(rewound)
        run.changes.undo()
        if run.may_seed:
            torch.set_rng_state(seeded)


@contextmanager
def undone_on_failure(
    module: nn.Module, device: torch.device, large: Collection[Tensor] = ()
) -> Iterator[None]:
    """Undo a real run of `module` if it fails. See `buffers_restored` for `large`."""
    snapshot, on_host = Snapshot(module), torch.get_rng_state()
    on_gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    try:
        with buffers_restored(module, large):
            yield
    except BaseException:
        snapshot.changes().undo()
        torch.set_rng_state(on_host)
        if on_gpu is not None:
            torch.cuda.set_rng_state(on_gpu, device)
        raise


@contextmanager
def buffers_restored(
    module: nn.Module, large: Collection[Tensor] = (), always: bool = False
) -> Iterator[None]:
    """Restore the module's buffers if the block fails, or in any case with `always`.

    Of the buffers above `SMALL_BUFFER`, it keeps a copy only of those in `large`.
    """
    dense = (buffer for buffer in module.buffers() if buffer.layout == torch.strided)
    small = [buffer for buffer in dense if buffer.nbytes <= SMALL_BUFFER]
    with torch.no_grad():
        saved = [(buffer, buffer.clone()) for buffer in (*small, *large)]
    restore = True
    try:
        yield
        restore = always
    finally:
        if restore:
            for buffer, before in saved:
                # Through `data`, so that earlier calls which saved a buffer can still go backward.
                buffer.data.copy_(before)


def large_buffers(module: nn.Module, written: Collection[Tensor]) -> list[Tensor]:
    """The buffers above `SMALL_BUFFER` that share their memory with one of `written`."""
    storages = set(map(internals.storage_id, written))
    buffers = (buffer for buffer in module.buffers() if internals.storage_id(buffer) in storages)
    return [buffer for buffer in buffers if internals.size_of(buffer) > SMALL_BUFFER]
