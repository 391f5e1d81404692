"""The patches of an image that an encoder gets. `embed`, `fit` and `predict` all choose here."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gigatrain.images.image import Image
from gigatrain.images.negligible import negligible
from gigatrain.images.views.masked import Masked

_POINTS = 32  # along each side of a patch, at which its share of tissue is measured
_MOST_LOST = 0.005  # the largest share of an image's tissue that may lie in dropped patches


@dataclass(frozen=True)
class PatchRule:
    """Which patches are taken. Models store it, so a change in results needs a new field."""

    size: int  # pixels a side. The grid starts at the top left, and covers the whole image
    least_share: float = 0.05  # of tissue. With 0, every patch that touches the mask is taken

    def choose(self, tissue: Image) -> np.ndarray:
        """A mask (rows, columns) of the patches to take. `tissue` is blank where it has none.

        A patch below the least share stays if too much of the image's tissue lies in such patches.
        """
        touched = touched_patches(tissue, self.size)
        if not self.least_share:
            return touched
        shares = _shares(tissue, touched, self.size)
        return touched & ~negligible(shares, shares < self.least_share, _MOST_LOST)


def touched_patches(image: Image, size: int) -> np.ndarray:
    """A mask (rows, columns) of the patches that are not all blank."""
    extent = image.shape[1:]
    starts = [np.arange(0, length, size) for length in extent]
    spans = [(at, (at + size).clip(max=n)) for at, n in zip(starts, extent, strict=True)]
    blank = image._blank(spans)
    return np.ones([len(at) for at in starts], bool) if blank is None else ~blank


def _shares(tissue: Image, touched: np.ndarray, size: int) -> np.ndarray:
    """Each patch's share of tissue, by a grid of points. What lies beyond the image is none."""
    (height, width), count = tissue.shape[1:], min(_POINTS, size)
    offsets = (2 * np.arange(count) + 1) * size // (2 * count)
    hits = np.zeros(touched.shape, np.float32)
    for row in np.flatnonzero(touched.any(1)):  # row by row, which bounds the memory
        columns = np.flatnonzero(touched[row])
        y, x = row * size + offsets, (columns[:, None] * size + offsets).ravel()
        inside = (y < height)[:, None] & (x < width)
        y, x = y.clip(max=height - 1), x.clip(max=width - 1)
        blank = tissue._blank([(y, y + 1), (x, x + 1)])
        on_tissue = inside if blank is None else inside & ~blank
        # Tissue that falls between the points still counts as one.
        hits[row, columns] = on_tissue.reshape(count, -1, count).sum((0, 2)).clip(min=1)
    return hits / count**2


class TissuePatches(Masked):
    """The patches of `source` that `rule` takes, each with all its pixels. The rest is a constant.

    `tissue` has the grid of `source`, and is blank where there is no tissue.
    """

    def __init__(self, source: Image, tissue: Image, rule: PatchRule, constant: float) -> None:
        super().__init__(source, kept := rule.choose(tissue), 1, constant)
        self._tissue, self._rule = tissue, rule
        heights, widths = (np.bincount(np.arange(n) // rule.size) for n in self.shape[1:])
        self._foreground_share = int(heights @ kept @ widths) / math.prod(self.shape[1:])

    def _cell(self, axis: int, position: Any) -> Any:
        return position // self._rule.size

    def _blank(self, spans: Any) -> Any:
        # Images without background share their plans.
        return None if self._foreground_share == 1 else super()._blank(spans)


def on_patch_grid(image: Image, move: Callable[[Image], Image]) -> Image:
    """Turn or crop an image. That shifts the grid of its patches, so they are chosen again."""
    if not isinstance(image, TissuePatches):
        return move(image)
    if (source := move(image._source)) is image._source:
        return image
    return TissuePatches(source, move(image._tissue), image._rule, image._constant)
