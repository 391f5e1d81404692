"""Lets a network that takes only some sizes, as most U-Nets do, take any."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gigatrain.models.layers import crop_or_pad, rounded_up

_SIDE = 768  # which all the multiples divide. Nothing is computed, so it costs nothing.
_MULTIPLES = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256


def _first_tensor(output: Any) -> Any:
    parts = list(output.values()) if isinstance(output, dict) else output
    return _first_tensor(parts[0]) if isinstance(parts, (list, tuple)) else output


def find_multiple(module: nn.Module, channels: int, rank: int) -> tuple[int, ...] | None:
    """For each axis, what a size must be a multiple of for the output to have it too.

    None if any size will do, or if a trial without values cannot tell.
    """

    def takes(extent: Sequence[int]) -> bool:
        try:
            with torch.no_grad(), torch.device("meta"):
                output = _first_tensor(trial(torch.empty(1, channels, *extent)))
            return output.shape[2:] == tuple(extent)
        except Exception:  # each network checks its input in its own way
            return False

    def smallest(axis: int) -> int:
        def fits(step: int) -> bool:
            sizes = (_SIDE + times * step for times in (1, 2, 3))
            return all(takes([n if k == axis else _SIDE for k in range(rank)]) for n in sizes)

        return next(filter(fits, _MULTIPLES), 1)

    try:
        trial = copy.deepcopy(module).to("meta").eval()
    except Exception:  # it holds something that cannot be copied
        return None
    if all(takes([_SIDE + more] * rank) for more in (1, 2, 3)) or not takes([_SIDE] * rank):
        return None
    return tuple(map(smallest, range(rank)))


@dataclass(eq=False)
class _Padded:
    forward: Callable[[Tensor], Any]
    multiple: Sequence[int]

    def __call__(self, x: Tensor) -> Any:
        extent, rank = x.shape[2:], x.ndim - 2
        padded = rounded_up(extent, self.multiple)

        def cropped(output: Any) -> Any:
            if isinstance(output, dict):
                return {key: cropped(part) for key, part in output.items()}
            if isinstance(output, (list, tuple)):
                return list(map(cropped, output))
            if not isinstance(output, Tensor) or output.ndim < x.ndim:
                return output
            axes = zip(extent, output.shape[-rank:], padded, strict=True)  # it may be coarser
            kept: list[Any] = [slice(-(-size * own // whole)) for size, own, whole in axes]
            return output[(..., *kept)]

        output = self.forward(crop_or_pad(x, padded))
        return output if padded == list(extent) else cropped(output)


def pad_inputs(module: nn.Module, multiple: Sequence[int]) -> None:
    """Pad with zeros at the far ends, and crop back. It keeps its class and its weights' names."""
    module.forward = _Padded(module.forward, multiple)
