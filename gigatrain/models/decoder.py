"""A light convolutional decoder for a pretrained 2D encoder: a CNN, or a transformer's tokens."""

import itertools
import operator
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gigatrain.models.layers import block, crop_or_pad

_NARROWEST, _WIDEST = 32, 128


def _width(stride: int) -> int:
    """The decoder's channels at a stride. Fine maps are narrow, since they cost the most."""
    return min(max(8 * stride, _NARROWEST), _WIDEST)


def _prime_factors(number: int) -> list[int]:
    first = next((n for n in range(2, number + 1) if number % n == 0), None)
    return [first, *_prime_factors(number // first)] if first else []


class TokenPyramid(nn.Module):
    """Makes feature maps at several strides of a map of tokens, which has only one.

    The finer maps come from a small CNN on the image, as tokens are too coarse for edges. Tokens of
    16 pixels give the strides 2, 4, 8 and 16, and tokens of 14 pixels give 2 and 14.
    """

    def __init__(self, inputs: int, features: int, stride: int, norm: str) -> None:
        super().__init__()
        steps = _prime_factors(stride)[:-1]
        self.strides = [*itertools.accumulate(steps, operator.mul), stride]
        self.channels = [*map(_width, self.strides[:-1]), _WIDEST]
        self.details = nn.ModuleList(
            block(before, after, norm, 2, 2 * step - 1, stride=step)
            for before, after, step in zip(
                [inputs, *self.channels], self.channels, steps, strict=False
            )
        )
        self.tokens = nn.Sequential(
            block(features, _WIDEST, norm, 2, 1), block(_WIDEST, _WIDEST, norm, 2)
        )

    def forward(self, x: Tensor, tokens: Tensor) -> list[Tensor]:
        # The tokens of the padding around the last patches are dropped.
        extent = [(size + self.strides[-1] - 1) // self.strides[-1] for size in x.shape[2:]]
        maps = [x := stage(x) for stage in self.details]
        return [*maps, self.tokens(crop_or_pad(tokens, extent))]


class LightUNet(nn.Module):
    """A U-Net with one convolution at each stride of its backbone, and none at full resolution.

    The head gives the logits of all the pixels under each cell of the finest map. `channels` and
    `strides` are those of the backbone's maps, or of a `pyramid` on its tokens.
    """

    def __init__(
        self,
        backbone: nn.Module,
        channels: Sequence[int],
        strides: Sequence[int],
        outputs: int,
        norm: str,
        bias: float | None = None,
        pyramid: TokenPyramid | None = None,
    ) -> None:
        super().__init__()
        self.backbone, self.pyramid, self.stride = backbone, pyramid, strides[0]
        self.factors = [coarse // fine for fine, coarse in itertools.pairwise(strides)][::-1]
        self.narrowing, self.blocks, width = nn.ModuleList(), nn.ModuleList(), channels[-1]
        for skip, stride in zip(channels[-2::-1], strides[-2::-1], strict=True):
            self.narrowing.append(nn.Conv2d(width, width := _width(stride), 1))
            self.blocks.append(block(width + skip, width, norm, 2))
        self.head = nn.Conv2d(width, outputs * self.stride**2, 3, padding=1)
        with torch.no_grad():  # the pixels of a cell start alike, or they show a chequered pattern
            for values in self.head.parameters():
                values.copy_(values[:outputs].repeat_interleave(self.stride**2, 0))
        if bias is not None and self.head.bias is not None:
            nn.init.constant_(self.head.bias, bias)

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)  # which is faster on a CPU, too
        maps = self.backbone(x)
        *skips, y = self.pyramid(x, maps) if self.pyramid else maps
        stages = zip(self.narrowing, self.blocks, self.factors, reversed(skips), strict=True)
        for narrow, convolution, factor, skip in stages:
            mode = "bilinear" if factor > 2 else "nearest"
            y = F.interpolate(narrow(y), scale_factor=factor, mode=mode)
            y = convolution(torch.cat([crop_or_pad(y, skip.shape[2:]), skip], 1))
        return crop_or_pad(F.pixel_shuffle(self.head(y), self.stride).contiguous(), x.shape[2:])
