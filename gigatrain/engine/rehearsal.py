"""Running a module on fake tensors, and leaving no trace of it."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gigatrain.engine import internals
from gigatrain.engine.inputs import Input


class StandIns:
    """Fake tensors for real ones, made when an operator first sees them."""

    def __init__(self) -> None:
        self.mode = internals.fake_mode()
        self._fakes: dict[int, Tensor] = {}
        self.reals: dict[int, Tensor] = {}  # by the id of the stand-in

    def of(self, tensor: Tensor) -> Tensor:
        if internals.is_fake(tensor):
            return tensor
        if id(tensor) not in self._fakes:
            with internals.without_dispatch_modes():
                fake = self.mode.from_tensor(tensor, static_shapes=True)
            self._fakes[id(tensor)] = fake
            self.reals[id(fake)] = tensor
        return self._fakes[id(tensor)]

    def new(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, requires_grad: bool
    ) -> Tensor:
        with internals.without_function_modes(), internals.without_dispatch_modes(), self.mode:
            fake = torch.empty(shape, dtype=dtype, device=device, requires_grad=requires_grad)
            # A leaf that requires grad could not be changed in place.
            with torch.enable_grad():
                return fake.clone() if requires_grad else fake

    def for_input(self, given: Input, device: torch.device) -> Tensor:
        return self.new(given.layout.shape, given.dtype, device, given.requires_grad)


@dataclass
class Traces:
    """What a module's Python code did besides computing: its new attributes, and its draws."""

    changes: list[tuple[Any, Any, Any]]  # a list or dict, and its contents before and after
    random_states: tuple[Any, Any] | None = None

    def contents(self) -> list[Any]:
        """What is new in each container."""
        return [
            [item for item in after if not any(item is old for old in before)]
            if isinstance(after, list)
            else [item for key, item in after.items() if before.get(key, self) is not item]
            for _, before, after in self.changes
        ]

    def apply(self, contents: list[Any]) -> None:
        """Redo the changes, with `contents` in place of what `contents()` gave."""
        for (container, _, after), old, new in zip(
            self.changes, self.contents(), contents, strict=True
        ):
            swap = {id(a): b for a, b in zip(old, new, strict=True)}
            if isinstance(after, list):
                _refill(container, [swap.get(id(item), item) for item in after])
            else:
                _refill(container, {k: swap.get(id(item), item) for k, item in after.items()})
        if self.random_states:
            _set_random_states(self.random_states)


@contextmanager
def _noting_traces(module: nn.Module) -> Iterator[Traces]:
    """On exit, undo what was done to `module`'s attributes and to Python's generators."""
    containers: list[Any] = [
        container
        for part in module.modules()
        for container in (vars(part), *vars(part).values())
        if isinstance(container, (dict, list))
    ]
    copies = [container.copy() for container in containers]
    states = random.getstate(), np.random.get_state()
    traces = Traces([])
    try:
        yield traces
    finally:
        for container, before in zip(containers, copies, strict=True):
            if (container or before) and _identities(container) != _identities(before):
                traces.changes.append((container, before, container.copy()))
                _refill(container, before)
        traces.random_states = random.getstate(), np.random.get_state()
        _set_random_states(states)


@contextmanager
def rehearsal(module: nn.Module) -> Iterator[Traces]:
    """For a run of `module` on fake tensors, which no one is to see."""
    grad = torch.is_grad_enabled()
    with (
        _noting_traces(module) as traces,
        internals.without_observers(),
        torch.inference_mode(False),
        torch.set_grad_enabled(grad),
    ):
        yield traces


@contextmanager
def undone_on_failure(module: nn.Module, device: torch.device) -> Iterator[None]:
    """For a real run of `module` that can be tried again as if it had never been."""
    owners: list[Any] = [torch, *[torch.cuda] * (device.type == "cuda")]
    places = [(), (device,)]
    states = [owner.get_rng_state(*place) for owner, place in zip(owners, places, strict=False)]
    try:
        with _noting_traces(module) as traces, buffers_restored(module):
            yield
    except BaseException:
        for owner, state, place in zip(owners, states, places, strict=False):
            owner.set_rng_state(state, *place)
        raise
    traces.apply(traces.contents())


def _identities(container: Any) -> list[Any]:
    if isinstance(container, list):
        return [id(item) for item in container]
    return [(key, id(item)) for key, item in container.items()]


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, list):
        container.extend(contents)
    else:
        container.update(contents)


def _set_random_states(states: tuple[Any, Any]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])


@contextmanager
def buffers_restored(module: nn.Module, always: bool = False) -> Iterator[None]:
    """A forward pass that fails leaves no running statistic half updated."""
    saved = [(buffer, buffer.detach().clone()) for buffer in module.buffers()]
    restore = True
    try:
        yield
        restore = always
    finally:
        for buffer, before in saved if restore else ():
            # Through `data`, so that earlier calls which saved a buffer can still go backward.
            buffer.data.copy_(before)


def layer_names(module: nn.Module) -> dict[int, str]:
    return {
        id(part): f"{name} ({type(part).__name__})" if name else type(part).__name__
        for name, part in module.named_modules()
    }


def running_layer(names: dict[int, str]) -> str:
    """The innermost layer on the Python stack. Hooks could tell too, but would alter the model."""
    frame: Any = sys._getframe()
    while frame is not None:
        in_layer = frame.f_code.co_name in ("forward", "_call_impl")
        if in_layer and (name := names.get(id(frame.f_locals.get("self")))):
            return name
        frame = frame.f_back
    return next(iter(names.values()))
