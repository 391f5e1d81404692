"""Every use of a private PyTorch API, so that a new release can break only this file."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import fake_tensor
from torch.nn.modules import module as module_base
from torch.utils import _python_dispatch
from torch.utils.module_tracker import ModuleTracker

from gigatrain.errors import UnsupportedModel

DispatchMode: Any = _python_dispatch.TorchDispatchMode
without_dispatch_modes = _python_dispatch._disable_current_modes
without_function_modes = torch._C.DisableTorchFunction

NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
NO_FAKE_KERNEL = (
    fake_tensor.UnsupportedOperatorException,
    fake_tensor.UnsupportedFakeTensorException,
)


class FakeMode(fake_tensor.FakeTensorMode):
    """Once it is `spent`, its tensors raise when used, instead of making more fakes in silence."""

    spent = False

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True, allow_fallback_kernels=False)

    def dispatch(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        if self.spent and func is not torch.ops.prim.device.default:
            raise UnsupportedModel(
                "This tensor was kept during a streamed call, by a hook or in an attribute, and "
                "has no values. Return it from the module instead."
            )
        return super().dispatch(func, *args, **kwargs)


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(
        module._backward_hooks
        or module._backward_pre_hooks
        or module_base._global_backward_hooks
        or module_base._global_backward_pre_hooks
    )


def buffer_table(module: torch.nn.Module) -> dict:
    return module._buffers


def forward_hooks(module: torch.nn.Module) -> list[Callable]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def is_watched(tensor: Tensor) -> bool:
    """Whether someone has asked to see its gradient."""
    return tensor.retains_grad or bool(tensor._backward_hooks)


def is_fake(value: object) -> bool:
    return isinstance(value, fake_tensor.FakeTensor)


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def storage_id(tensor: Tensor) -> int:
    """Equal for a tensor and its views, for as long as one of them lives."""
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()._cdata


def written_arguments(operator: Any, args: tuple, kwargs: dict) -> list[Any]:
    """The arguments that an ATen operator changes in place."""
    names = [argument.name for argument in operator._schema.arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    return [
        given.get(argument.name)
        for argument in operator._schema.arguments
        if (argument.alias_info and argument.alias_info.is_write)
        # The schemas of batch normalisation do not own up to their writes.
        or (argument.name.startswith("running_") and given.get("training"))
    ]


def inside_custom_function() -> bool:
    """True within the forward of an `autograd.Function`, which switches forward-mode AD off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def graph_is_retained() -> bool:
    """During backward: whether it was called with `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


_patch_lock = threading.RLock()


@contextmanager
def custom_functions_through(handler: Callable[[Callable, tuple, dict], Any]) -> Iterator[None]:
    """Route this thread's `autograd.Function.apply`, which no mode can see, to `handler`."""
    with _patch_lock:
        original = vars(torch.autograd.Function)["apply"]
        thread = threading.get_ident()

        def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
            func = original.__get__(None, cls)
            if threading.get_ident() != thread:
                return func(*args, **kwargs)
            return handler(func, args, kwargs)

        torch.autograd.Function.apply = classmethod(apply)
        try:
            yield
        finally:
            torch.autograd.Function.apply = original


@contextmanager
def without_observers() -> Iterator[None]:
    """Switch off what counts work, such as `FlopCounterMode`, so that it sees only real work."""
    tables = module_base._global_forward_pre_hooks, module_base._global_forward_hooks
    with _patch_lock, without_dispatch_modes():
        hooks = [
            (table, key, hook)
            for table in tables
            for key, hook in table.items()
            if isinstance(getattr(hook, "__self__", None), ModuleTracker)
        ]
        for table, key, _ in hooks:
            table[key] = lambda *_: None
        try:
            yield
        finally:
            for table, key, hook in hooks:
                table[key] = hook
