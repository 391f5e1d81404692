"""Every use of a private PyTorch API, so that a new release can break only this file."""

import inspect
import logging
import operator
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import fake_tensor
from torch.autograd import forward_ad
from torch.nn.modules import module as module_base
from torch.utils import _python_dispatch
from torch.utils.module_tracker import ModuleTracker

from gigatrain.errors import UnsupportedModel

DispatchMode: Any = _python_dispatch.TorchDispatchMode
fake_device = operator.attrgetter("fake_device")
without_dispatch_modes = _python_dispatch._disable_current_modes
without_function_modes = torch._C.DisableTorchFunction
never_compiled = torch._disable_dynamo
norms = torch._foreach_norm
add_to_each = torch._foreach_add_
scoped_library = torch.library._scoped_library

NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
NO_FAKE_KERNEL = (
    fake_tensor.UnsupportedOperatorException,
    fake_tensor.UnsupportedFakeTensorException,
)

_META = torch.device("meta")
_NO_VALUES = (
    "This tensor was kept during a streamed call, by a hook or in an attribute, and has no values. "
    "Return it from the module instead."
)


class UncompiledMode(DispatchMode):
    """A dispatch mode that skips the costly guard against `torch.compile`, which never sees it."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def alone(mode: Any) -> AbstractContextManager:
    """A context in which `mode` is the only dispatch mode. It is free if that is already so."""
    stack = _python_dispatch._get_current_dispatch_mode_stack()
    return nullcontext() if stack == [mode] else _instead_of_others(mode)


@contextmanager
def _instead_of_others(mode: Any) -> Iterator[None]:
    with without_dispatch_modes(), mode:
        yield


class FakeMode(fake_tensor.FakeTensorMode):
    """A fake tensor mode whose tensors raise when they are used after it is `spent`."""

    spent = False

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._attributes: dict[torch.device, dict[str, Any]] = {}  # of a new tensor

    @cached_property
    def avoid_device_init(self) -> bool:
        """PyTorch's own answer, cached, since it looks for devices on every entry to the mode."""
        return super().avoid_device_init

    def dispatch(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        if self.spent and func is not torch.ops.prim.device.default:
            raise UnsupportedModel(_NO_VALUES)
        return super().dispatch(func, *args, **kwargs)

    def device_of(self, value: object) -> torch.device | None:
        """The device of an ordinary strided fake tensor of this mode, or None for other values."""
        if type(value) is not fake_tensor.FakeTensor or value.fake_mode is not self:
            return None
        ordinary = value.constant is None and value.layout == torch.strided
        return value.fake_device if ordinary and not value.is_conj() else None

    def empty(
        self,
        shape: Sequence[int],
        strides: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> Tensor:
        """A faster equivalent of `torch.empty_strided` under this mode."""
        with torch._C._DisableTorchDispatch(), without_function_modes():
            values = torch.empty_strided(shape, strides, dtype=dtype, device=_META)
            if device not in self._attributes:
                fake = fake_tensor.FakeTensor(self, values, device)
                if fake.fake_device == device:  # not "cuda", which may mean another GPU later
                    self._attributes[device] = dict(vars(fake))
                return fake
            fake = Tensor._make_subclass(
                fake_tensor.FakeTensor,
                values,
                False,
                dispatch_device=True,
                device_for_backend_keys=device,
            )
            torch._C._set_warn_deprecated_on_mutable_data_ptr(fake)
            vars(fake).update(self._attributes[device])
            return fake


def without_values(fake: Tensor, queries: Collection[str]) -> Tensor:
    """Make `fake` raise for every function but `queries`, even one that runs no operator."""
    fake.__class__ = _spent_class(frozenset(queries))
    return fake


@cache
def _spent_class(queries: frozenset[str]) -> type:
    class Spent(fake_tensor.FakeTensor):
        @classmethod
        def __torch_function__(
            cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            name = getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", "")
            if name not in queries:
                raise UnsupportedModel(_NO_VALUES)
            with without_function_modes():
                return func(*args, **(kwargs or {}))

    return Spent


@contextmanager
def unlogged_fake_errors() -> Iterator[None]:
    """Suppress the traceback that PyTorch logs before it raises an error on fake tensors."""

    def is_no_traceback(record: logging.LogRecord) -> bool:
        return not record.exc_info

    fake_tensor.log.addFilter(is_no_traceback)
    try:
        yield
    finally:
        fake_tensor.log.removeFilter(is_no_traceback)


def is_too_large(error: Exception) -> bool:
    """Whether PyTorch raised `error` because a tensor's size does not fit in 64 bits."""
    signs = "size calculation overflow", "integer multiplication overflow"
    return any(sign in str(error) for sign in signs)


def is_about_fakes(error: Exception) -> bool:
    """Whether PyTorch raised `error` because a tensor has no values."""
    signs = "faketensor", "fake tensor", "meta tensor", "data pointer", "tensor subclass"
    return isinstance(error, NEEDS_VALUES + NO_FAKE_KERNEL) or any(
        sign in str(error).lower() for sign in signs
    )


def transforms_active() -> bool:
    """Whether `torch.func`, `torch.vmap` or forward-mode differentiation is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_batched(tensor: Tensor) -> bool:
    """Whether the tensor is batched by vmap, as gradients are in a vectorised Jacobian."""
    functorch = torch._C._functorch
    return functorch.is_batchedtensor(tensor) or functorch.is_legacy_batchedtensor(tensor)


def version(tensor: Tensor) -> int:
    """The number of in-place writes to the tensor that autograd knows of."""
    return 0 if tensor.is_inference() else tensor._version


def size_of(tensor: Tensor) -> int:
    """The bytes of a dense or sparse tensor."""
    if tensor.layout == torch.strided:
        return tensor.numel() * tensor.element_size()
    return tensor._nnz() * (tensor.element_size() + 8 * tensor.ndim)


def same_memory(a: Tensor, b: Tensor) -> bool:
    def place(t: Tensor) -> tuple:
        return storage_id(t), t.dtype, t.shape, t.stride(), t.storage_offset()

    return place(a) == place(b)


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(
        module._backward_hooks
        or module._backward_pre_hooks
        or module_base._global_backward_hooks
        or module_base._global_backward_pre_hooks
    )


def global_forward_hooks() -> tuple[dict, dict]:
    """The tables of the hooks that run before and after every module."""
    return module_base._global_forward_pre_hooks, module_base._global_forward_hooks


def buffer_table(module: torch.nn.Module) -> dict:
    return module._buffers


def is_watched(tensor: Tensor) -> bool:
    """Whether the tensor retains its gradient or has a backward hook."""
    return tensor.retains_grad or bool(tensor._backward_hooks)


def is_fake(value: object) -> bool:
    return isinstance(value, fake_tensor.FakeTensor)


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def is_sole_owner(tensor: Tensor) -> bool:
    """Whether no other tensor shares its memory."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) <= 2  # `storage` is one of its users


def storage_id(tensor: Tensor) -> int:
    """An id that is equal for a tensor and its views, for as long as one of them lives."""
    with torch._C.DisableTorchFunction():
        try:
            return tensor.untyped_storage()._cdata
        except NotImplementedError:  # it is sparse, or wraps another
            return id(tensor)


@cache
def argument_names(func: Any) -> list[str]:
    """The argument names of an ATen operator."""
    return [argument.name for argument in func._schema.arguments]


def has_out_argument(func: Any) -> bool:
    return any(argument.is_out for argument in func._schema.arguments)


@cache
def _written_names(func: Any) -> list[str]:
    return [a.name for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]


def written_arguments(func: Any, args: tuple, kwargs: dict) -> list[Any]:
    """The arguments that an ATen operator changes in place."""
    if not _written_names(func) and "training" not in argument_names(func):
        return []
    arguments = dict(zip(argument_names(func), args, strict=False)) | kwargs
    # The schemas of batch normalisation do not declare their writes.
    statistics = ("running_mean", "running_var") if arguments.get("training") else ()
    return [arguments.get(name) for name in (*_written_names(func), *statistics)]


def operators_with_kernel(key: str) -> set[str]:
    """The ATen operators that have a kernel for a dispatch key, such as "AutocastCUDA"."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}


def inside_checkpoint() -> bool:
    """Whether `torch.utils.checkpoint` would run the present code again in backward."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return bool(hooks) and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def inside_custom_function() -> bool:
    """Whether an `autograd.Function`'s forward is running, which switches forward-mode AD off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def graph_is_retained() -> bool:
    """Whether the running backward pass was called with `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


_patch_lock = threading.RLock()


@contextmanager
def custom_functions_through(
    handler: Callable[[Callable, tuple, dict], Any], bound_early: bool = False
) -> Iterator[None]:
    """Route this thread's `autograd.Function.apply`, which no mode can see, to `handler`.

    With `bound_early`, this includes an `apply` that was bound before, as in `grl = Reverse.apply`.
    Such a call is caught when it looks up `forward`, and is then applied again from within.
    """
    function, thread, depth = torch.autograd.Function, threading.get_ident(), 0

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        func = original.__get__(None, cls)
        if threading.get_ident() != thread:
            return func(*args, **kwargs)
        depth += 1
        try:
            return handler(func, args, kwargs)
        finally:
            depth -= 1

    def forward_of(cls: Any) -> Callable:
        plain_forward = inspect.getattr_static(cls, "forward").__get__(None, cls)
        if (
            threading.get_ident() != thread
            or depth
            or cls.setup_context is not function.setup_context
        ):
            return plain_forward

        def forward(ctx: Any, *args: Any) -> Any:
            if not isinstance(ctx, torch._C._FunctionBase) or not ctx.next_functions:
                return plain_forward(ctx, *args)
            with without_function_modes(), torch.enable_grad():
                return apply(cls, *args)

        return forward

    with _patch_lock:
        original, meta = vars(function)["apply"], type(function)
        function.apply = classmethod(apply)
        if added := bound_early and "forward" not in vars(meta):
            meta.forward = property(forward_of)  # type: ignore[attr-defined]
        try:
            yield
        finally:
            function.apply = original
            if added:
                del meta.forward  # type: ignore[attr-defined]


@contextmanager
def without_observers() -> Iterator[None]:
    """Switch off what counts or compiles work, such as `FlopCounterMode`."""
    compiles = "torch._dynamo" in sys.modules
    eager = torch.compiler.set_stance("force_eager") if compiles else nullcontext()
    with _patch_lock, without_dispatch_modes(), eager:
        hooks = [
            (table, key, hook)
            for table in global_forward_hooks()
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


def sizes_unlike_one() -> AbstractContextManager:
    """Let `torch.export` keep sizes general, where it would assert that they are not 0 or 1."""
    from torch.fx.experimental import _config

    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
