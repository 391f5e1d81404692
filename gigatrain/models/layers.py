"""Layers for 2D or 3D images. `rank` is the number of spatial axes."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LEAK = 0.1


def layer(name: str, rank: int) -> Any:
    """The layer class for a rank: `layer("Conv", 3)` is `nn.Conv3d`."""
    return getattr(nn, f"{name}{rank}d")


def function(name: str, rank: int) -> Any:
    """The function for a rank: `function("max_pool", 2)` is `F.max_pool2d`."""
    return getattr(F, f"{name}{rank}d")


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channels of each pixel, which needs no whole-image statistics."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class Repeated(nn.Module):
    """A layer that repeats a grey image in several channels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x] * self.channels, 1)


class Averaged(nn.Module):
    """Average pooling that pads with zeros to round sizes up, as a padded convolution does."""

    def __init__(self, stride: Sequence[int]) -> None:
        super().__init__()
        self.stride = tuple(stride)

    def forward(self, x: Tensor) -> Tensor:
        x = crop_or_pad(x, rounded_up(x.shape[2:], self.stride))
        # PyTorch has no half-precision 3D pooling on the CPU.
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return function("avg_pool", len(self.stride))(wide, self.stride).to(x.dtype)


def rounded_up(extent: Sequence[int], multiple: Sequence[int]) -> list[int]:
    return [(size + step - 1) // step * step for size, step in zip(extent, multiple, strict=True)]


def normalisation(name: str, channels: int, rank: int) -> nn.Module:
    if name == "instance":
        return layer("InstanceNorm", rank)(channels, affine=True)
    if name == "batch":
        return layer("BatchNorm", rank)(channels)
    return ChannelNorm(channels) if name == "layer" else nn.Identity()


def block(before: int, after: int, norm: str, rank: int, kernel: Any = 3, **options: Any) -> Any:
    """A padded convolution, a normalisation and an activation."""
    sizes = [kernel] * rank if isinstance(kernel, int) else kernel
    options = {
        "padding": [size // 2 for size in sizes],
        "bias": norm in ("layer", "none"),
    } | options
    convolution = layer("Conv", rank)(before, after, sizes, **options)
    if norm in ("layer", "none"):  # otherwise the activations shrink with depth
        nn.init.kaiming_normal_(convolution.weight, _LEAK)
    activation = nn.LeakyReLU(_LEAK, inplace=True)
    return nn.Sequential(convolution, normalisation(norm, after, rank), activation)


def crop_or_pad(x: Tensor, extent: Sequence[int]) -> Tensor:
    """Crop or zero-pad `x` to `extent` at the far end of each axis, where strides round."""
    changes = [want - have for want, have in zip(extent, x.shape[2:], strict=True)]
    is_needed = torch.compiler.is_exporting() or any(changes)  # an export serves all sizes
    return F.pad(x, [n for change in changes[::-1] for n in (0, change)]) if is_needed else x
