"""A dry mock GPU, whose kernels only allocate their results. It runs steps of real size.

No value is computed, and whatever the host reads from the device is one. So every flag is true, and
the engine takes every tile for one that a gradient reaches. Stores in RAM are dry as well. Their
pages are never written, so they can be larger than this machine's memory.
"""

import math
import mmap
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tests.mock_cuda.cuda_only import cudnn_layout
from tests.mock_cuda.kernels import Kernel, mapped, replaced_names

_LARGE = 2**22  # bytes, from which a tensor on the host is dry
_NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE, which Python's mmap names only from 3.13
_HOST_WRITES = "copy_", "add_.Tensor", "zero_", "fill_.Scalar"
_HOST_FLAGS = "any", "count_nonzero"
_FUSED_CONVOLUTIONS = "cudnn_convolution_relu", "cudnn_convolution_add_relu"

# It gets an operator's name, its arguments, its keyword arguments and its result, and returns a
# function that is called whenever the operator runs on tensors of these shapes and strides.
Observer = Callable[[str, tuple, dict, Any], Callable[[], None]]

_library = torch.library.Library("aten", "IMPL")


class _Like(NamedTuple):
    """All that a dry kernel knows of a tensor."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    on_device: bool

    def empty(self, device: str) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _Like(value.shape, value.stride(), value.dtype, value.is_cuda)
    if isinstance(value, list):
        return tuple(map(_described, value))
    return float if isinstance(value, float) else value  # its value decides no shape


def _on_meta(value: Any) -> Any:
    if isinstance(value, Tensor) and (value.is_cuda or value.ndim):
        return _described(value).empty("meta")
    if isinstance(value, torch.device):
        return torch.device("meta")
    return None if isinstance(value, torch.Generator) else value


class DryKernel(Kernel):
    """A kernel that allocates results with the shapes and strides that a GPU would give."""

    def __init__(self, name: str, observer: Observer) -> None:
        super().__init__(name)
        self._observer = observer
        self._known: dict[tuple, tuple[Any, Callable[[], None]]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        key = *map(_described, given), *kwargs
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            results, record = self._known.get(key) or (self._results(args, kwargs), None)
            result = mapped(lambda like: self._allocated(like, given), results)
            if record is None:
                record = self._observer(self.name, args, kwargs, result)
                self._known[key] = results, record
            if self.name == "copy_" and result.is_cpu and result.nbytes < _LARGE:
                result.fill_(1)
        record()
        return result

    @staticmethod
    def _allocated(result: Any, given: list) -> Any:
        if isinstance(result, _Like):
            return result.empty("cuda")
        if not isinstance(result, slice):
            return result
        written = given[result.start]
        return written if written.shape == result.stop else written.resize_(result.stop)

    def _results(self, args: tuple, kwargs: dict) -> Any:
        """A `_Like` for each new tensor, and `slice(position, shape)` for each written argument."""
        if self.name == "copy_":
            return slice(0, args[0].shape)
        args = mapped(_on_meta, args)
        args = tuple(mapped(_on_meta, arg) if isinstance(arg, list) else arg for arg in args)
        kwargs = {name: mapped(_on_meta, value) for name, value in kwargs.items()}
        positions = {id(value): i for i, value in enumerate([*args, *kwargs.values()])}

        def described(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if id(value) in positions:
                return slice(positions[id(value)], value.shape)
            return _described(value)

        with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
            return mapped(described, self._meta_results(args, kwargs))

    def _meta_results(self, args: tuple, kwargs: dict) -> Any:
        """Meta tensors do not know the memory formats that cuDNN and BatchNorm give."""
        if self.name in _FUSED_CONVOLUTIONS:
            *settings, groups = args[-4:]
            y = torch.convolution(*args[:2], None, *settings, False, [0], groups)
            return torch.empty_like(y, memory_format=cudnn_layout(*args[:2]))
        if self.name == "batch_norm_update_stats":  # which has no kernel for meta tensors
            return tuple(map(torch.empty_like, args[1:3]))
        result = self.on_cpu(*args, **kwargs)
        if self.name == "convolution":
            return torch.empty_like(result, memory_format=cudnn_layout(*args[:2]))
        if self.name == "convolution_backward":
            layout = cudnn_layout(*args[1:3])
            maps = (
                t if t is None else torch.empty_like(t, memory_format=layout) for t in result[:2]
            )
            return *maps, result[2]
        if self.name in ("native_batch_norm", "native_batch_norm_backward"):
            x = args[self.name.endswith("backward")]
            return None if result[0] is None else torch.empty_like(x), *result[1:]
        return result


def _is_large(value: Any) -> bool:
    return isinstance(value, Tensor) and value.untyped_storage().nbytes() >= _LARGE


def _host_kernel(name: str, observer: Observer) -> Callable[..., Any]:
    """The CPU's kernel for an operator on stores, which leaves large tensors untouched."""
    real, base = torch.library.get_kernel(f"aten::{name}", "CPU"), name.partition(".")[0]

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if name in _HOST_FLAGS:
            return torch.ones_like(real.call_boxed(keys, args[0].new_empty(0)))
        if not any(map(_is_large, args)):
            return real.call_boxed(keys, *args, **kwargs)
        observer(base, args, kwargs, args[0])()
        return args[0]

    return kernel


def _host_allocator() -> Callable[..., Tensor]:
    """The CPU's `empty`, which reserves no RAM for a large tensor."""
    real = torch.library.get_kernel("aten::empty.memory_format", "CPU")

    def empty(keys: Any, shape: list[int], **options: Any) -> Tensor:
        dtype = options.get("dtype") or torch.get_default_dtype()
        if (size := math.prod(shape) * dtype.itemsize) < _LARGE or len(shape) > 1:
            return real.call_boxed(keys, shape, **options)
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _NO_RESERVE)
        return torch.frombuffer(pages, dtype=dtype)

    return empty


def install(observer: Observer) -> None:
    """Make the mock dry, for the rest of this process."""

    def scalar(tensor: Tensor) -> Any:
        observer("_local_scalar_dense", (tensor,), {}, None)()
        return torch.ones((), dtype=tensor.dtype).item()

    on_device = {name: DryKernel(name, observer) for name in replaced_names()}
    on_host = {name: _host_kernel(name, observer) for name in _HOST_WRITES + _HOST_FLAGS}
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that kernels are overridden
        for name, kernel in (on_device | {"_local_scalar_dense": scalar}).items():
            _library.impl(name, kernel, "CUDA", allow_override=True)
        for name, kernel in (on_host | {"empty.memory_format": _host_allocator()}).items():
            _library.impl(name, kernel, "CPU", with_keyset=True, allow_override=True)
