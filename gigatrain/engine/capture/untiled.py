"""The memory and work of a call in plain PyTorch, found by running it on fake tensors."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import flop_registry

from gigatrain.engine.backend import internals, trees
from gigatrain.engine.backend.internals import storage_id
from gigatrain.engine.backend.tracker import Tracker
from gigatrain.engine.backend.workspace import workspace_of
from gigatrain.engine.capture import fake_tensors, module_state
from gigatrain.engine.ir.inputs import Arguments
from gigatrain.patchwise import encode_at_once, encode_patches

_aten = torch.ops.aten


@dataclass(frozen=True)
class Untiled:
    weights: int  # with the gradients of earlier calls
    peak: int  # on top of the weights
    tensors: int  # the same without the workspace of convolutions
    held: int  # between forward and backward
    complete: bool  # False if the module needs real pixels to go on; the sizes are then minima
    output_shapes: tuple[tuple[int, ...], ...]
    flops: int = 0  # of convolutions and matrix products
    traffic: int = 0  # bytes that operators read and write
    operators: int = 0  # without views, which launch no kernel
    largest: int = 0  # elements of a tensor
    guessed: bool = False  # whether the module read values, so a real run may take another path
    inputs: int = 0  # the part of `peak` that is images, read whole
    forward: int = 0  # the peak of forward alone, without the inputs
    large_buffers: tuple[Tensor, ...] = ()  # that it writes to; `weights` counts a copy of each

    @property
    def total(self) -> int:
        return self.weights + self.peak


class StandInMode(TorchFunctionMode):
    def __init__(self, stand_ins: fake_tensors.StandIns) -> None:
        super().__init__()
        self.stand_ins = stand_ins

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is encode_patches:  # or the weights inside would have no stand-ins
            with self:
                return encode_at_once(*args)
        return self.call(func, args, kwargs or {})

    def call(self, func: Callable, args: tuple, kwargs: dict) -> Any:
        with internals.without_function_modes():
            args, kwargs = trees.replace((args, kwargs), Tensor, self.stand_ins.of)
        return func(*args, **kwargs)


class Gauge(Tracker):
    """A tracker that adds convolution workspace, counts work, and makes up values on request."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self._kind, self.busiest = kind, 0
        self.flops = self.traffic = self.operators = self.largest = 0
        self.guessed = False
        self.written: set[int] = set()  # storages
        # Filled in by `measure`:
        self.outputs: list[tuple[torch.Size, torch.dtype, bool]] = []  # with `requires_grad`
        self.forward_flops = 0
        self.error: Exception | None = None
        self.reals: list[Tensor] = []  # that the module used
        self.written_reals: list[Tensor] = []

    def _remove(self, key: int, size: int) -> None:
        self.written.discard(key)  # another storage may get its id
        super()._remove(key, size)

    def run(self, func: Any, args: tuple, kwargs: dict) -> Any:
        if func is _aten._local_scalar_dense.default:
            self.guessed = True
            return True if args[0].dtype == torch.bool else 1
        result = func(*args, **kwargs)
        written = trees.tensors(internals.written_arguments(func, args, kwargs))
        self.written.update(map(storage_id, written))
        if func is _aten.convolution.default:
            self._convolve(args[0], args[1], result, args[6], result, 1)
        elif func is _aten.convolution_backward.default:
            self._convolve(args[1], args[2], args[0], args[7], result, sum(args[10][:2]))
        elif formula := flop_registry.get(func.overloadpacket):
            self.flops += formula(*args, **kwargs, out_val=result)
        if not func.is_view and (made := trees.tensors(result)):
            self.operators += 1
            self.largest = max(self.largest, *(t.numel() for t in trees.tensors(args) + made))
            self.traffic += sum(map(_distinct_bytes, trees.tensors(args) + made))
        return result

    def _convolve(
        self, x: Tensor, weight: Tensor, y: Tensor, transposed: bool, made: Any, passes: int
    ) -> None:
        narrow = x if transposed else y
        self.flops += 2 * passes * narrow.numel() * math.prod(weight.shape[1:])
        extra = workspace_of(x, weight, y, transposed, self._kind)
        extra += sum(tensor.nbytes for tensor in trees.tensors(made))  # not yet counted as live
        self.busiest = max(self.busiest, self.live + extra)


def _distinct_bytes(tensor: Tensor) -> int:
    """The bytes of a tensor, counting a broadcast value only once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.dtype.itemsize


def measure(
    module: nn.Module, arguments: Arguments, kind: str, gauge: Gauge | None = None
) -> Untiled:
    """Measure forward, and backward if there is one. `module` is left as it was."""
    stand_ins, gauge, device = fake_tensors.StandIns(), gauge or Gauge(kind), arguments.device
    mode = StandInMode(stand_ins)
    state = list(itertools.chain(module.parameters(), module.buffers()))
    trained = [t for t in state if t.requires_grad and torch.is_grad_enabled()]
    # The caller's tensors are free, unless they must be copied to the device.
    inputs = sum(
        math.prod(argument.layout.shape) * argument.dtype.itemsize
        for argument in arguments.inputs
        if not isinstance(argument.value, Tensor) or argument.value.device != device
    )
    if internals.transforms_active():  # fake tensors cannot follow those
        weights = sum(map(internals.size_of, state + trained))
        return Untiled(weights, inputs, inputs, inputs, False, (), inputs=inputs)
    held = forward = 0
    with module_state.unobserved():
        args, kwargs = arguments.map(lambda argument: stand_ins.for_input(argument, device))
    with (
        module_state.dry_run(module, (*args, *kwargs.values())),
        module_state.buffers_restored(module, always=True),
    ):
        try:
            with stand_ins.mode, gauge:
                with mode, internals.custom_functions_through(mode.call):
                    result = module(*args, **kwargs)
                held, forward = gauge.live, max(gauge.peak, gauge.busiest)
                gauge.outputs = [(t.shape, t.dtype, t.requires_grad) for t in trees.tensors(result)]
                gauge.forward_flops = gauge.flops
                outputs = [t for t in trees.tensors(result) if t.requires_grad]
                fakes = [stand_ins.of(real) for real in list(stand_ins.reals.values())]
                leaves = [t for t in fakes + trees.tensors((args, kwargs)) if t.requires_grad]
                if outputs and leaves:
                    seeds = [torch.ones_like(output) for output in outputs]
                    torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)
        except Exception as error:  # the module's own errors come again in a real run
            gauge.error = error
    stand_ins.mode.spent = True
    peak = max(gauge.peak, gauge.busiest)
    gauge.reals = list(stand_ins.reals.values())
    gauge.written_reals = [t for t in gauge.reals if storage_id(stand_ins.of(t)) in gauge.written]
    large = module_state.large_buffers(module, gauge.written_reals)
    return Untiled(
        sum(map(internals.size_of, state + trained + large)),
        inputs + peak,
        inputs + gauge.peak,
        inputs + held,
        gauge.error is None,
        tuple(tuple(shape) for shape, *_ in gauge.outputs),
        flops=gauge.flops,
        traffic=gauge.traffic,
        operators=gauge.operators,
        largest=gauge.largest,
        guessed=gauge.guessed,
        inputs=inputs,
        forward=forward,
        large_buffers=tuple(large),
    )
