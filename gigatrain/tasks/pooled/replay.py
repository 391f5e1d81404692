"""Runs the images of a bag one at a time, with exact gradients, in the memory of one image.

Calls that all wait for one backward pass would each hold a share of the budget. So forward keeps
only each image's summary, and backward runs each image again, with the same random draws and
buffers. That costs one more forward pass.
"""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Summarise = Callable[[int], Tensor]  # runs the image of that number, and returns its rows (n, K)


def summaries(module: nn.Module, summarise: Summarise, count: int) -> Tensor:
    """The rows of each of a case's images in turn, with gradients for `module`'s weights."""
    trained = [p for p in module.parameters() if p.requires_grad]
    if count == 1 or not (trained and torch.is_grad_enabled()):
        return torch.cat(list(map(summarise, range(count))))
    return _Replayed.apply(module, summarise, count, *trained)


class _RandomState:
    def __init__(self, device: torch.device) -> None:
        self._device, self._cpu = device, torch.get_rng_state()
        self._gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
        self._python, self._numpy = random.getstate(), np.random.get_state()

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        if self._gpu is not None:
            torch.cuda.set_rng_state(self._gpu, self._device)
        random.setstate(self._python)
        np.random.set_state(self._numpy)


class _Replayed(torch.autograd.Function):
    """The replay of a bag. Its result is on the CPU, so backward runs on the calling thread."""

    @staticmethod
    def forward(
        ctx: Any, module: nn.Module, summarise: Summarise, count: int, *trained: Tensor
    ) -> Tensor:
        ctx.summarise, ctx.trained, ctx.states = summarise, trained, []
        ctx.buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
        rows = []
        for number in range(count):
            ctx.states.append(_RandomState(trained[0].device))
            rows.append(summarise(number).cpu())
        ctx.lengths = list(map(len, rows))
        return torch.cat(rows)

    @staticmethod
    def backward(ctx: Any, seeds: Tensor) -> Any:
        for buffer, before in ctx.buffers:  # running the images again brings them back
            buffer.copy_(before)
        totals: list[Tensor | None] = [None] * len(ctx.trained)
        after = _RandomState(ctx.trained[0].device)
        for number, seed in enumerate(seeds.split(ctx.lengths)):
            ctx.states[number].restore()
            _add_gradients(ctx, number, seed, totals)
        after.restore()
        return None, None, None, *totals


def _add_gradients(ctx: Any, number: int, seed: Tensor, totals: list[Tensor | None]) -> None:
    with torch.enable_grad():
        row = ctx.summarise(number)
    if not row.requires_grad:  # only the head is trained
        return
    gradients = torch.autograd.grad(row, ctx.trained, seed.to(row), allow_unused=True)
    for at, gradient in enumerate(gradients):
        if gradient is not None:
            total = totals[at]
            totals[at] = gradient.clone() if total is None else total.add_(gradient)
