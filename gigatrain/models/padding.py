"""Padding for networks that accept only some input sizes, as most U-Nets do."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gigatrain.models.layers import crop_or_pad, rounded_up

_SIDE = 768  # divisible by all the multiples below; on the meta device, size costs nothing
_MULTIPLES = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256


def _first_tensor(output: Any) -> Any:
    parts = list(output.values()) if isinstance(output, dict) else output
    return _first_tensor(parts[0]) if isinstance(parts, (list, tuple)) else output


def find_multiple(module: nn.Module, channels: int, rank: int) -> tuple[int, ...] | None:
    """The multiple that each input axis needs for the output to have the same size.

    Returns None if every size works, or if a trial on the meta device cannot tell.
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
    except Exception:  # the module holds something that cannot be copied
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
            axes = zip(extent, output.shape[-rank:], padded, strict=True)  # outputs may be coarser
            kept: list[Any] = [slice(-(-size * out // full)) for size, out, full in axes]
            return output[(..., *kept)]

        output = self.forward(crop_or_pad(x, padded))
        is_needed = torch.compiler.is_exporting() or padded != list(extent)
        return cropped(output) if is_needed else output


def pad_inputs(module: nn.Module, multiple: Sequence[int]) -> None:
    """Make a module zero-pad its input and crop its output. Its class and weight names stay."""
    module.forward = _Padded(module.forward, multiple)
