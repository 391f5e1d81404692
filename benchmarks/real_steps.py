"""Training steps of real size, which `counts` counts on the mock and `gpu-check` times on a GPU.

Their images are noise that takes no memory and needs no decoding.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import ndimage
from torch import nn

import gigatrain
from gigatrain.config.schema import Model
from gigatrain.images.image import Image, Region
from gigatrain.images.regions import slices
from gigatrain.images.views.masked import Masked
from gigatrain.models.build import NetworkRequirements, build
from gigatrain.models.unet import unet

_MEAN, _STD = 0.5, 0.25
_SLIDE = 160, 200  # cells of 256 pixels, which make 2.1 gigapixels
_MASK_CELLS, _MARGIN = 2048, 2  # of the mask that tissue detection gives for such a slide


@dataclass(frozen=True)
class RealStep:
    """A network and an image, with the input on which plain PyTorch is measured in their place."""

    network: Callable[[], nn.Module]  # on the CPU; the sum of its output is the loss
    shape: tuple[int, ...]  # of the image, with its channels
    plain_shape: tuple[
        int, ...
    ]  # of a batch that fits whole, and is large enough to keep a GPU busy
    tissue: Callable[[], np.ndarray] | None = None  # a coarse mask; without one, all is tissue
    memory: str = "64GB"  # what `fit` takes of a GPU with 80 GB
    host_memory: str = "64GB"

    def image(self) -> Any:
        image: Image = _Noise(self.shape)
        if self.tissue:
            image = Masked(image, _as_detected(self.tissue()), white=1)
        return image.normalized(_MEAN, _STD)

    def streamed(self, network: nn.Module) -> nn.Module:
        budgets = {"memory": self.memory, "host_memory": self.host_memory}
        return gigatrain.stream(network, **budgets, scratch=False)

    @property
    def tissue_pixels(self) -> float:
        return float(math.prod(self.shape[1:]) * (self.tissue().mean() if self.tissue else 1))

    @property
    def plain_steps(self) -> float:
        """The number of plain steps that have as many pixels as the tissue."""
        return self.tissue_pixels / (self.plain_shape[0] * math.prod(self.plain_shape[2:]))


def train(network: nn.Module, x: Any) -> None:
    """Run one forward and backward pass on the GPU, in bfloat16."""
    with torch.autocast("cuda", torch.bfloat16):
        loss = network(x).float().sum()
    loss.backward()


class _Noise(Image):
    """Random bytes, of which each row is a shifted view of one short array."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__("noise", shape, np.dtype(np.uint8), None)
        strides = 1, *(1009, 101)[4 - len(shape) :], shape[0]
        length = int(np.dot(shape, strides))
        values = np.random.default_rng(0).integers(256, size=length, dtype=np.uint8)
        self._values = np.lib.stride_tricks.as_strided(values, shape, strides, writeable=False)

    def _read(self, region: Region) -> np.ndarray:
        return self._values[slices(region, [0] * len(region))]


def needle_cores() -> np.ndarray:
    """Three slanting cores, each 0.9 mm wide and 18 mm long at 0.5 µm."""
    y, x = np.indices(_SLIDE)
    offset = y - 0.18 * x - 4 * np.sin(x / 17)
    cores = np.any([abs(offset - top) < 3.5 for top in (20, 70, 120)], axis=0)
    return cores & (x > 25) & (x < 165)


def fragments() -> np.ndarray:
    """Scattered pieces that cover a fifth of the slide."""
    heights = ndimage.gaussian_filter(np.random.default_rng(1).normal(size=_SLIDE), 4)
    return heights > np.quantile(heights, 0.8)


def _as_detected(tissue: np.ndarray) -> np.ndarray:
    """The mask that `fit` would compute: finer, with a margin, and with its holes filled."""
    cells = (math.ceil(_MASK_CELLS * n / max(tissue.shape)) for n in tissue.shape)
    centres = ((np.arange(m) + 0.5) * n / m for m, n in zip(cells, tissue.shape, strict=True))
    fine = tissue[np.ix_(*(axis.astype(int) for axis in centres))]
    return ndimage.binary_fill_holes(ndimage.maximum_filter(fine, 2 * _MARGIN + 1))


def _classifier(name: str, skips_glass: bool) -> Callable[[], nn.Module]:
    """The network that `fit` builds, with attention pooling and frozen BatchNorm."""
    model = Model(name=name, pretrained=False, batchnorm="frozen", pooling="attention")
    background, statistics = 1 if skips_glass else None, ((_MEAN,), (_STD,))
    required = NetworkRequirements(3, 2, background=background, statistics=statistics)
    return lambda: build(model, required, weights=False).module.eval()


class _Mean(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x).float().mean()


def _unet(*widths: int) -> Callable[[], nn.Module]:
    return lambda: _Mean(unet(1, 3, "instance", (1, 1, 1), widths))


def _slide(tissue: Callable[[], np.ndarray]) -> RealStep:
    shape = 3, *(256 * cells for cells in _SLIDE)
    return RealStep(_classifier("resnet50", True), shape, (1, 3, 4096, 4096), tissue)


STEPS = {
    "cores": _slide(needle_cores),
    "fragments": _slide(fragments),
    "gigapixel": RealStep(_classifier("resnet50", False), (3, 32768, 32768), (1, 3, 4096, 4096)),
    "unet": RealStep(_unet(32, 64, 128, 256, 320, 320), (1, 300, 512, 512), (1, 1, 256, 256, 256)),
}
# This one is tiled, and keeps stores in RAM.
TOY = RealStep(_unet(8, 8), (1, 64, 96, 96), (1, 1, 32, 32, 32), memory="24MB", host_memory="1GB")
