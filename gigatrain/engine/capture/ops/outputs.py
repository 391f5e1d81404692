"""Fields that leave the graph whole: as a tensor, or region by region into something else."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gigatrain.engine.ir.graph import Peers, Reduction
from gigatrain.engine.ir.layout import Layout, Region

# A function from a shape (C, *spatial) and a dtype to an image with `write(region, array)`.
Opener = Callable[[tuple[int, ...], np.dtype], Any]


class Gather(Reduction):
    """A reduction that assembles a whole field into an ordinary tensor."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def partial(self, tiles: Sequence[Tensor], region: Region) -> Tensor:
        return self.layout.split(tiles[0], region)

    def part(self, total: Any, region: Region) -> Tensor:
        """The view of `total` that holds `region`."""
        layout = self.layout
        return layout.split(total, layout.whole)[layout.index(region, layout.whole)]

    def merge(self, total: Any, partial: Tensor, region: Region) -> Any:
        total = partial.new_empty(self.layout.shape) if total is None else total
        self.part(total, region).copy_(partial)
        return total

    def across_ranks(self, total: Any, peers: Peers) -> Any:
        """Exchange the field tile by tile, since the total is too large to send."""
        for region, tile in peers.tiles(functools.partial(self.part, total)):
            total = self.merge(total, tile, region)
        return total

    def finish(self, total: Tensor) -> Tensor:
        return total.detach()

    def seed(
        self, tiles: Sequence[Tensor], region: Region, total: Any, gradient: Tensor
    ) -> tuple[Tensor, Tensor]:
        return tiles[0], self.layout.crop(gradient, self.layout.whole, region)


class Sink(Gather):
    """A field (1, C, *spatial) that is written to `target`, and so is never whole in memory."""

    def __init__(self, layout: Layout, dtype: torch.dtype, opener: Opener) -> None:
        super().__init__(layout)
        self._dtype = dtype
        self.target = opener(layout.shape[1:], _as_array(torch.empty(0, dtype=dtype)).dtype)

    def part(self, total: Any, region: Region) -> Tensor:
        values = self.target[(slice(None), *(slice(*span) for span in region))]
        return torch.from_numpy(values)[None].to(self._dtype)

    def merge(self, total: Any, partial: Tensor, region: Region) -> None:
        self.write(region, self.pixels(partial).cpu())

    def pixels(self, partial: Tensor) -> Tensor:
        """The tile as (*spatial, C), a file's order. A GPU reorders it while sending it."""
        return partial[0].movedim(0, -1)

    def write(self, region: Region, pixels: Tensor) -> None:
        self.target.write(region, _as_array(pixels.movedim(-1, 0)))

    def finish(self, total: Any) -> Tensor:
        return torch.zeros((), dtype=torch.uint8)


def _as_array(values: Tensor) -> np.ndarray:
    """The values as a NumPy array. bfloat16 becomes float32, which holds it exactly."""
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
