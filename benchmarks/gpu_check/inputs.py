"""The networks and the images that several parts use."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import nn

import gigatrain
from benchmarks.gpu_check.report import Report
from gigatrain.engine.ir.graph import wide
from gigatrain.images.image import Turned
from gigatrain.images.storage.arrays import InMemory
from gigatrain.images.views.masked import Masked
from gigatrain.images.views.spatial import Resampled

TISSUE = 0.6  # the share of a slide


class Mean(nn.Sequential):
    """Layers, and then a loss."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = super().forward(x)
        return y.to(wide(y.dtype)).square().mean()


def toy_network(rank: int = 2) -> nn.Module:
    """Its norm makes two sweeps and a store."""
    conv, norm = (getattr(nn, f"{name}{rank}d") for name in ("Conv", "InstanceNorm"))
    return Mean(conv(3 if rank == 2 else 1, 8, 3, 2), norm(8), nn.Tanh(), conv(8, 8, 3))


def noise(*shape: int) -> gigatrain.Image:
    return InMemory(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))


def viewed(image: gigatrain.Image, step: float) -> gigatrain.Image:
    """The image resampled, with a round piece of tissue, and turned."""
    extent = [int(size / step) for size in image.shape[1:]]
    rank = len(extent)
    tissue = sum(at**2 for at in np.ogrid[(slice(-1, 1, 99j),) * rank]) < 1
    masked = Masked(Resampled(image, extent, [step] * rank), tissue, white=1)
    return Turned(masked, np.roll(range(rank), 1).tolist(), [True] + [False] * (rank - 1))


def slide_files(report: Report, sides: Sequence[int]) -> list[Path]:
    """JPEG pyramids with four pieces of tissue. Those that an earlier part wrote are used again."""
    from benchmarks import slides  # here, since parts that read no file need only torch and scipy

    def written(side: int) -> Path:
        if not (path := report.folder / f"{side}.tiff").exists():
            slides.build(report.slide, partial := path.with_suffix(".partial"), side, TISSUE)
            partial.rename(path)
        return path

    with ThreadPoolExecutor() as pool:
        return list(pool.map(written, sides))
