"""The generator and the discriminator for image translation."""

import torch
from torch import Tensor, nn

from gigatrain.models.layers import block, crop_or_pad, layer, normalisation


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Generator(nn.Module):
    """Residual blocks between two downsamplings and two upsamplings, after Johnson et al. (2016).

    Normalisation removes an image's overall colour, so a 1×1 skip connection restores it.
    With `bottleneck`, a number of channels, it is an autoencoder and has no skip connection.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        norm: str,
        rank: int,
        width: int = 64,
        blocks: int = 9,
        bottleneck: int | None = None,
    ) -> None:
        super().__init__()
        conv, wide, mirror = layer("Conv", rank), 4 * width, {"padding_mode": "reflect"}
        layers = [block(inputs, width, norm, rank, 7 if rank == 2 else 3, **mirror)]
        layers += [block(n, 2 * n, norm, rank, stride=2) for n in (width, 2 * width)]
        for _ in range(blocks):
            first, second = (block(wide, wide, norm, rank, **mirror) for _ in range(2))
            convolution, normalised, _ = second.children()
            nn.init.normal_(convolution.weight, std=0.1 / (3**rank * wide) ** 0.5)
            layers.append(_Residual(first, convolution, normalised))
        if bottleneck:
            layers += [conv(wide, bottleneck, 1), conv(bottleneck, wide, 1)]
        for n in (2 * width, width):
            # A transposed convolution would leave checkerboard artefacts.
            layers += [nn.Upsample(scale_factor=2), block(2 * n, n, norm, rank, **mirror)]
        self.body = nn.Sequential(*layers, conv(width, outputs, 3, padding=1, **mirror))
        self.skip = None if bottleneck else conv(inputs, outputs, 1)
        with torch.no_grad():
            if self.skip is not None and inputs == outputs:
                # Start at 0.3 of the identity: a CycleGAN that starts at the identity stays there.
                nn.init.dirac_(self.skip.weight).mul_(0.3)
                self.skip.bias.zero_()
                self.body[-1].weight.mul_(0.1)  # type: ignore[operator]

    def forward(self, x: Tensor) -> Tensor:
        y = crop_or_pad(self.body(x), x.shape[2:])
        return y if self.skip is None else y + self.skip(x)


def patch_critic(channels: int, width: int, rank: int) -> nn.Module:
    """The PatchGAN discriminator of Isola et al. (2017), which scores each patch."""
    conv = layer("Conv", rank)
    layers = [conv(channels, width, 4, 2, 1), nn.LeakyReLU(0.2, inplace=True)]
    for n, kernel, stride in ((width, 4, 2), (2 * width, 4, 2), (4 * width, 3, 1)):
        layers += [conv(n, 2 * n, kernel, stride, 1, bias=False)]
        layers += [normalisation("instance", 2 * n, rank), nn.LeakyReLU(0.2, inplace=True)]
    return nn.Sequential(*layers, conv(8 * width, 1, 3, padding=1))
