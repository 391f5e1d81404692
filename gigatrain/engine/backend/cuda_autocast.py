"""CUDA's autocast rules on CPU tensors, to plan for a GPU on a machine without one.

The rules differ: CUDA runs `exp`, `layer_norm` and upsampling in float32, for example, and the CPU
does that for 3D pooling and reflection pads. Fake CUDA tensors follow CUDA's rules, but cannot go
backward without a driver. So each operator is first tried on those, to learn its dtype, and then
runs in that dtype on the CPU's tensors.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gigatrain.engine.backend import internals, trees


@contextmanager
def cuda_autocast(dtype: torch.dtype) -> Iterator[None]:
    """Act like `torch.autocast("cpu", dtype)` with CUDA's rules, for the whole process."""
    on_cuda, on_cpu = map(internals.operators_with_kernel, ("AutocastCUDA", "AutocastCPU"))
    mode = internals.FakeMode()
    with internals.scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # that kernels are overridden
            for name in on_cuda:
                packet, _, overload = name.partition(".")
                operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
                library.impl(name, partial(_run, mode, operator), "AutocastCPU")
            for name in on_cpu - on_cuda:
                library.impl(name, torch.library.fallthrough_kernel, "AutocastCPU")
        with torch.autocast("cpu", dtype):
            yield


def _run(mode: internals.FakeMode, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    def cast(tensor: Tensor) -> Tensor:
        eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if eligible else tensor

    with internals.without_function_modes(), torch.autocast("cpu", enabled=False):
        dtype = _dtype_on_cuda(mode, operator, args, kwargs)
        names = internals.argument_names(operator)
        if "dtype" in names[len(args) :]:  # as `sum`, which needs no copy of its input
            kwargs["dtype"] = dtype
        elif "dtype" not in names and dtype.is_floating_point:
            args, kwargs = trees.replace((args, kwargs), Tensor, cast)
        return operator(*args, **kwargs)


def _dtype_on_cuda(mode: internals.FakeMode, operator: Any, args: tuple, kwargs: dict) -> Any:
    def fake(tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")

    # Set directly, since `torch.autocast("cuda")` switches itself off where there is no GPU.
    before = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", torch.get_autocast_dtype("cpu"))
    try:
        with internals.without_dispatch_modes(), mode:
            args, kwargs = trees.replace((args, kwargs), Tensor, fake)
            return trees.tensors(operator(*args, **kwargs))[0].dtype
    finally:
        torch.set_autocast_enabled("cuda", before[0])
        torch.set_autocast_dtype("cuda", before[1])
