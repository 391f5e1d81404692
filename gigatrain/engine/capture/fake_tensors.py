"""Tensors with a shape and no values, which stand in for real ones."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gigatrain.engine.backend import internals
from gigatrain.engine.capture.fake_results import FakeMode
from gigatrain.engine.ir.inputs import Input


class StandIns:
    """Fake tensors for real ones, made when an operator first sees them."""

    def __init__(self) -> None:
        self.mode = FakeMode()
        self._fakes: dict[int, Tensor] = {}
        self.reals: dict[int, Tensor] = {}  # by the id of the stand-in

    def of(self, tensor: Tensor) -> Tensor:
        if internals.is_fake(tensor):
            return tensor
        if id(tensor) not in self._fakes:
            self._fakes[id(tensor)] = fake = self._like(tensor)
            self.reals[id(fake)] = tensor
        return self._fakes[id(tensor)]

    def _like(self, tensor: Tensor) -> Tensor:
        with internals.without_function_modes():
            # Most are ordinary weights, for which PyTorch's general way takes ten times as long.
            if _is_plain_leaf(tensor):
                fake = self.mode.empty(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
                return fake.requires_grad_(tensor.requires_grad)
        with internals.without_dispatch_modes():
            return self.mode.from_tensor(tensor, static_shapes=True)

    def new(
        self,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        requires_grad: bool,
        order: Sequence[int] | None = None,
    ) -> Tensor:
        """A new fake tensor. `order` is the order of its dimensions, as from `memory_order`."""
        with internals.without_function_modes(), internals.without_dispatch_modes(), self.mode:
            order = range(len(shape)) if order is None else order
            fake = torch.empty_permuted(shape, tuple(order), dtype=dtype, device=device)
            # A leaf that requires grad could not be changed in place.
            with torch.enable_grad():
                return fake.requires_grad_().clone() if requires_grad else fake

    def for_input(self, argument: Input, device: torch.device) -> Tensor:
        order = memory_order(argument.value) if isinstance(argument.value, Tensor) else None
        if argument.memory_format != torch.contiguous_format:
            order = [0, *range(2, len(argument.layout.shape)), 1]
        return self.new(
            argument.layout.shape, argument.dtype, device, argument.requires_grad, order
        )


def _is_plain_leaf(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return False
    unusual = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.storage_offset()
    return tensor.is_leaf and not unusual and internals.is_sole_owner(tensor)


def memory_order(tensor: Tensor) -> list[int] | None:
    """The dimensions from outermost to innermost, or None if contiguous or broadcast."""
    if tensor.is_contiguous() or 0 in tensor.stride():
        return None
    return sorted(range(tensor.ndim), key=lambda d: -tensor.stride()[d])
