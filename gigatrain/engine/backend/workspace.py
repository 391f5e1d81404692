"""The memory that a convolution takes inside its kernel, where no tracker sees it."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_CHANNEL_BLOCK = 16  # oneDNN copies channels in blocks of this many
_READ_AS_IT_IS = 3  # an input with so few channels is not copied, unless it needs a gradient
_THIN = 20480  # elements for each position along the last axis


class Convolved(NamedTuple):
    """The sizes that decide a convolution's workspace: numbers, or arrays for several."""

    inputs: Any  # channels
    outputs: Any
    batch: Any
    columns: Any  # elements of the unfolded input, for each output pixel
    input_gradient: Any  # whether one is computed


def unfolded_limit(kind: str, dtype: torch.dtype, rank: int) -> float:
    """The most elements per last-axis position for which a convolution unfolds its input.

    On a CPU, oneDNN takes neither float64 nor inputs this thin, and the fallback copies the input
    once for each kernel position. In 2D such an input is too small to matter.
    """
    if kind != "cpu":
        return 0
    if dtype == torch.float64:
        return math.inf
    return _THIN if rank == 3 else 0


def convolution_bytes(
    conv: Convolved,
    kind: str,
    dtype: torch.dtype,
    channels_last: bool,
    input_lengths: Any,
    output_pixels: Any,
) -> Any:
    """The workspace: input and output in the kernel's own layout, and any unfolded input.

    `input_lengths` has an entry for each axis.
    """
    inputs, outputs = conv.inputs, conv.outputs
    if kind == "cpu" and dtype != torch.float64 and not channels_last:
        as_it_is = (inputs <= _READ_AS_IT_IS) & np.logical_not(conv.input_gradient)
        inputs, outputs = np.where(as_it_is, inputs, _in_blocks(inputs)), _in_blocks(outputs)
    elements = conv.batch * (inputs * math.prod(input_lengths) + outputs * output_pixels)
    if limit := unfolded_limit(kind, dtype, len(input_lengths)):
        # A thicker input is not unfolded, but a thin tile at its edge may be.
        thin = limit * input_lengths[-1] / (conv.batch * conv.inputs)
        elements = elements + conv.columns * np.minimum(output_pixels, thin)
    return elements * dtype.itemsize


def _in_blocks(channels: Any) -> Any:
    return -(-channels // _CHANNEL_BLOCK) * _CHANNEL_BLOCK


def workspace_of(x: Tensor, weight: Tensor, y: Tensor, transposed: bool, kind: str) -> int:
    """The workspace bytes of one convolution in plain PyTorch, forward or backward."""
    narrow, pixels = x if transposed else y, math.prod(y.shape[2:])
    columns = narrow.numel() // narrow.shape[1] * math.prod(weight.shape[1:])
    conv = Convolved(x.shape[1], y.shape[1], len(x), columns / max(pixels, 1), x.requires_grad)
    return int(convolution_bytes(conv, kind, x.dtype, False, x.shape[2:], pixels))
