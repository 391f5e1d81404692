"""The FLOPs and bytes of each kernel that PyTorch launches, and their time on an H100 by roofline.

A kernel reads each operand once and writes each result once. It takes the longer of the times for
those bytes and for its FLOPs. The host launches kernels one after another, and the GPU waits for it
whenever it has none left.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from gigatrain.engine import tensors_in
from tests.mock_cuda.cuda_only import cudnn_layout

# These rates are assumed, at about half the data sheet's FLOPs and three quarters of its bandwidth.
FLOPS = 5e14
BANDWIDTH = 2.6e12
STRIDED_BANDWIDTH = 1.4e12  # of kernels that cannot load vectors, as on a crop or a broadcast
HOST_BANDWIDTH = 1e10  # of copies between a store in RAM and pinned memory
LAUNCH_SECONDS = 2e-5  # of the host for each kernel, with Python's share
LEAST_SECONDS = 2e-6  # of the GPU for any kernel
QUEUE = 1024  # kernels that can wait for the GPU before the host has to

_REDUCTIONS = frozenset("sum mean var var_mean amax amin any all".split())
_BY_ROW = {"index_select": 2, "index_copy_": 2, "index_add_": 3}  # passes over the rows


class Cost(NamedTuple):
    """The cost of one kernel, or of one copy within RAM."""

    name: str
    bytes: int
    flops: int = 0
    bandwidth: float = BANDWIDTH
    on_host: bool = False

    @property
    def seconds(self) -> float:
        return max(self.bytes / self.bandwidth, self.flops / FLOPS, LEAST_SECONDS)


@dataclass
class Total:
    calls: int = 0
    flops: int = 0
    bytes: int = 0
    seconds: float = 0


def _bytes(*tensors: Tensor) -> int:
    """The bytes of tensors, in which a broadcast value counts once."""
    return sum(
        t.itemsize * math.prod(n for n, stride in zip(t.shape, t.stride(), strict=True) if stride)
        for t in tensors
    )


def _steps(tensor: Tensor) -> list[tuple[int, int]]:
    return [(n, stride) for n, stride in zip(tensor.shape, tensor.stride(), strict=True) if n > 1]


def _is_dense(tensor: Tensor) -> bool:
    """Whether a tensor's elements lie side by side, in any order of its dimensions."""
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride)[::-1]).is_contiguous()


def _pointwise(name: str, tensors: list[Tensor]) -> Cost:
    """PyTorch loads vectors only if all operands are dense and laid out alike."""
    maps = [tensor for tensor in tensors if tensor.numel() > 1]
    if all(_is_dense(tensor) and _steps(tensor) == _steps(maps[0]) for tensor in maps):
        return Cost(name, _bytes(*tensors))
    return Cost(f"{name}, strided", _bytes(*tensors), bandwidth=STRIDED_BANDWIDTH)


def _convolution(name: str, args: tuple, result: Any) -> Iterator[Cost]:
    """cuDNN needs dense operands in one layout, and leaves the bias to a kernel of its own."""
    backward, fused = name == "convolution_backward", name.startswith("cudnn")
    y, x, weight = args[:3] if backward else (result, *args[:2])
    for operand in (x, weight, y):
        if not operand.is_contiguous(memory_format=cudnn_layout(x, weight)):
            yield Cost("copy for a convolution", 2 * operand.nbytes, 0, STRIDED_BANDWIDTH)
    transposed = not fused and args[6 + backward]
    flops = 2 * (x if transposed else y).numel() * math.prod(weight.shape[1:])
    added = args[2].nbytes if name == "cudnn_convolution_add_relu" else 0
    for _ in range(sum(args[10][:2]) if backward else 1):
        yield Cost(name, x.nbytes + weight.nbytes + y.nbytes + added, flops)
    if backward and args[10][2]:
        yield Cost("bias of a convolution, backward", y.nbytes)
    if name == "convolution" and args[2] is not None:
        yield Cost("bias of a convolution", 2 * y.nbytes, 0, STRIDED_BANDWIDTH)


def costs(name: str, args: tuple, kwargs: dict, result: Any) -> Iterator[Cost]:
    """The kernels that one call of an operator launches."""
    written = {id(tensor) for tensor in tensors_in(kwargs.get("out"))}
    inputs = [tensor for tensor in tensors_in((args, kwargs)) if id(tensor) not in written]
    if name in ("copy_", "fill_", "zero_"):  # these do not read what they overwrite
        inputs = inputs[1:]
    outputs = tensors_in(args[0] if result is None and name.endswith("_") else result)
    tensors = [tensor for tensor in inputs + outputs if tensor.is_cuda or tensor.ndim]
    if not any(tensor.is_cuda for tensor in tensors):
        if name in ("copy_", "add_"):
            yield Cost(f"{name} in RAM", result.nbytes, 0, HOST_BANDWIDTH, on_host=True)
    elif name == "copy_" and args[0].device != args[1].device:
        yield Cost("copy to or from the host", 0)  # the GPU computes meanwhile
    elif name.startswith(("convolution", "cudnn_convolution")):
        yield from _convolution(name, args, result)
    elif formula := flop_registry.get(getattr(torch.ops.aten, name)):
        operands = {key: value for key, value in kwargs.items() if key != "out"}
        yield Cost(name, _bytes(*tensors), formula(*args, **operands, out_val=result))
    elif name in _BY_ROW:  # these touch only some rows of their first operand
        rows = result if name == "index_select" else args[3]
        yield Cost(name, args[2].nbytes + _BY_ROW[name] * rows.nbytes, 0, STRIDED_BANDWIDTH)
    elif name in _REDUCTIONS or "norm" in name or name.startswith("_foreach"):
        yield Cost(name, _bytes(*tensors))
    else:
        yield _pointwise(name, tensors)


class Tally:
    """The kernels of a step by name, and the clocks of the host and of the GPU."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.kernels: dict[str, Total] = defaultdict(Total)
        self.in_ram: dict[str, Total] = defaultdict(Total)
        self._host = 0.0
        self._ends = deque([0.0], QUEUE)  # of the latest kernels

    @property
    def seconds(self) -> float:
        return max(self._host, self._ends[-1])

    def observe(self, name: str, args: tuple, kwargs: dict, result: Any) -> Callable[[], None]:
        """The dry mock's `Observer`."""
        is_read = name == "copy_" and args[0].is_cpu and args[1].is_cuda
        waits = name == "_local_scalar_dense" or (is_read and not any(args[2:]))
        return partial(self.add, list(costs(name, args, kwargs, result)), waits)

    def add(self, launched: list[Cost], waits: bool = False) -> None:
        """Count an operator's kernels. With `waits`, the host then waits for the GPU."""
        for cost in launched:
            total, seconds = (
                (self.in_ram if cost.on_host else self.kernels)[cost.name],
                cost.seconds,
            )
            total.calls += 1
            total.flops += cost.flops
            total.bytes += cost.bytes
            total.seconds += seconds
            if cost.on_host:
                self._host += seconds
                continue
            room = self._ends[0] if len(self._ends) == QUEUE else 0
            self._host = max(self._host, room) + LAUNCH_SECONDS
            self._ends.append(self.seconds + seconds)
        if waits:
            self._host = self.seconds
