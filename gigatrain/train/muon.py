"""Muon (Jordan et al. 2024) for weight matrices, and AdamW for the other parameters.

`torch.optim.Muon` takes no convolution's weight, and works in bfloat16, whose rounding would let
the tile size show in the result.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
_POLYNOMIAL = 3.4445, -4.775, 2.0315  # odd powers from the first; the authors' coefficients
_ITERATIONS = 5
_EPSILON = 1e-8
_ADAMW_RMS = 0.2  # of a usual AdamW update. With the same size, one learning rate suits both.
_NARROW = 4  # channels. A stem, a head or a depthwise kernel has too few directions to balance.


def orthogonalised(matrix: Tensor) -> Tensor:
    """The matrix with its singular values brought near 1, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:  # the Gram matrix is smaller that way round
        return orthogonalised(matrix.T).T
    first, third, fifth = _POLYNOMIAL
    x = matrix / matrix.norm().clamp_min(_EPSILON)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=third, alpha=fifth), x, beta=first)
    return x


class Muon(torch.optim.Optimizer):
    def __init__(
        self, groups: Iterable[Any], lr: float, betas: tuple[float, float], weight_decay: float
    ) -> None:
        """Set up the optimizer. `betas` apply to the parameters that AdamW updates."""
        super().__init__(groups, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (p for p in group["params"] if p.grad is not None):
                if weight.ndim > 1 and min(weight.shape[:2]) > _NARROW:
                    update = _muon(weight.grad, self.state[weight])
                else:
                    update = _adam(weight.grad, self.state[weight], *group["betas"])
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])


def _muon(gradient: Tensor, state: dict[str, Tensor]) -> Tensor:
    if not state:
        state["momentum"] = torch.zeros_like(gradient)
    ahead = gradient.lerp(state["momentum"].lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM).flatten(1)
    return orthogonalised(ahead).reshape(gradient.shape) * (_ADAMW_RMS * max(ahead.shape) ** 0.5)


def _adam(gradient: Tensor, state: dict[str, Tensor], beta1: float, beta2: float) -> Tensor:
    if not state:
        state["mean"], state["square"] = torch.zeros_like(gradient), torch.zeros_like(gradient)
        state["step"] = torch.zeros(())  # on the host
    steps = state["step"].add_(1).item()
    mean = state["mean"].lerp_(gradient, 1 - beta1) / (1 - beta1**steps)
    square = state["square"].lerp_(gradient.square(), 1 - beta2) / (1 - beta2**steps)
    return mean / square.sqrt_().add_(_EPSILON)
