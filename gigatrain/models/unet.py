"""A U-Net for images and volumes of any size."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from gigatrain.models.layers import Averaged, block, crop_or_pad, layer


class Residual(nn.Module):
    """A residual block of two convolutions. A strided shortcut averages, as in ResNet-D."""

    def __init__(
        self, before: int, after: int, norm: str, kernel: Sequence[int], stride: Sequence[int]
    ) -> None:
        super().__init__()
        rank = len(kernel)
        *second, self.activation = block(after, after, norm, rank, kernel)
        self.path = nn.Sequential(block(before, after, norm, rank, kernel, stride=stride), *second)
        self.skip = nn.Sequential()
        if max(stride) > 1:
            self.skip.append(Averaged(stride))
        if before != after:
            self.skip.extend(block(before, after, norm, rank, 1)[:-1])
        last = [p for name, p in self.path.named_parameters() if name.endswith("weight")][-1]
        nn.init.zeros_(last)  # so that depth does not slow the first steps

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.path(x) + self.skip(x))


class Encoder(nn.Module):
    """A U-Net encoder with a feature map for each width. Coarse axes are downsampled later.

    A stage has two convolutions, or the number of residual blocks that `blocks` gives for it.
    """

    def __init__(
        self,
        channels: int,
        widths: Sequence[int],
        norm: str,
        spacing: Sequence[float],
        blocks: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.widths, self.strides, self.stages = list(widths), [], nn.ModuleList()
        rank, sizes = len(spacing), list(spacing)
        for number, width in enumerate(widths):
            stride = [2 if number and size < 2 * min(sizes) else 1 for size in sizes]
            sizes = [size * step for size, step in zip(sizes, stride, strict=True)]
            kernel = [3 if size < 2 * min(sizes) else 1 for size in sizes]
            if blocks:
                stem = [] if number else [block(channels, width, norm, rank, kernel)]
                first = Residual(channels if number else width, width, norm, kernel, stride)
                rest = [
                    Residual(width, width, norm, kernel, [1] * rank)
                    for _ in range(blocks[number] - 1)
                ]
                self.stages.append(nn.Sequential(*stem, first, *rest))
            else:
                plain = block(channels, width, norm, rank, kernel, stride=stride)
                self.stages.append(nn.Sequential(plain, block(width, width, norm, rank, kernel)))
            self.strides.append(stride)
            channels = width

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = []
        for stage in self.stages:
            maps.append(x := stage(x))
        return maps


class UNet(nn.Module):
    """A U-Net on a backbone whose feature maps have these `channels` and relative `strides`.

    With `deep_supervision`, it returns logits at each scale in training, the finest first.
    """

    def __init__(
        self,
        backbone: nn.Module,
        inputs: int,
        channels: Sequence[int],
        strides: Sequence[Any],
        outputs: int,
        norm: str,
        deep_supervision: bool = False,
    ) -> None:
        super().__init__()
        self.backbone, rank = backbone, len(strides[0])
        # If the backbone starts with a stride, the image itself is the finest skip connection.
        self.from_image = max(strides[0]) > 1
        channels, strides = (
            ([inputs, *channels], strides) if self.from_image else (channels, strides[1:])
        )
        self.ups, self.blocks, width = nn.ModuleList(), nn.ModuleList(), channels[-1]
        self.coarse_heads = nn.ModuleList()
        for level in reversed(range(len(strides))):
            after = 16 * 2**level if self.from_image else channels[level]
            stride = strides[level]
            self.ups.append(layer("ConvTranspose", rank)(width, after, stride, stride))
            convs = (
                block(after + channels[level], after, norm, rank),
                block(after, after, norm, rank),
            )
            self.blocks.append(nn.Sequential(*convs))
            width = after
            if deep_supervision and level:
                self.coarse_heads.append(layer("Conv", rank)(width, outputs, 1))
        self.head = layer("Conv", rank)(width, outputs, 1)

    def with_bias(self, bias: float | None) -> Self:
        """Let all logits start near `bias`, if there is one, so that rare classes start as rare."""
        if bias is not None:
            for head in (self.head, *self.coarse_heads):
                nn.init.constant_(head.bias, bias)
        return self

    def forward(self, x: Tensor) -> Tensor | list[Tensor]:
        heads, coarse = iter(self.coarse_heads if self.training else ()), list[Tensor]()
        *skips, y = [x, *self.backbone(x)] if self.from_image else self.backbone(x)
        for up, convs, skip in zip(self.ups, self.blocks, reversed(skips), strict=True):
            y = convs(torch.cat([crop_or_pad(up(y), skip.shape[2:]), skip], 1))
            if head := next(heads, None):
                coarse.insert(0, head(y))
        return [self.head(y), *coarse] if coarse else self.head(y)


def unet(
    inputs: int,
    outputs: int,
    norm: str,
    spacing: Sequence[float],
    widths: Sequence[int] = (16, 32, 64, 128),
    blocks: Sequence[int] | None = None,
    deep_supervision: bool = False,
) -> UNet:
    if blocks and (len(blocks) != len(widths) or min(blocks) < 1):
        raise ValueError(f"blocks needs a number from 1 for each of the {len(widths)} widths")
    encoder = Encoder(inputs, widths, norm, spacing, blocks)
    return UNet(encoder, inputs, encoder.widths, encoder.strides, outputs, norm, deep_supervision)
