"""Builds large pyramidal JPEG slides from the tissue of a small one."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import imagecodecs
import numpy as np
import PIL.Image
import tifffile

import gigatrain
from gigatrain.commands.demo.synthetic import draw_slide

_TILE, _PATCHES, MPP = 256, 16, 0.5


def islands(cells: int, share: float) -> np.ndarray:
    """A square mask with four round pieces that together cover `share` of it."""
    y, x = np.mgrid[:cells, :cells] / cells
    pieces = (0.25, 0.3, 1.3), (0.7, 0.22, 1), (0.35, 0.75, 0.8), (0.77, 0.68, 1.1)
    distance = np.min([np.hypot(y - a, x - b) / size for a, b, size in pieces], axis=0)
    return distance <= np.quantile(distance, share)


@lru_cache(maxsize=1)
def source_pixels(source: Path | None) -> np.ndarray:
    """The pixels (H, W, 3) of a small slide, or without one those of a synthetic slide."""
    if source:
        return gigatrain.open(source)[:].transpose(1, 2, 0)
    return draw_slide(np.random.default_rng(0), True)[0]


def _patches(source: Path | None) -> np.ndarray:
    """The source's brightest square, for the background, and then its most stained ones."""
    pixels = source_pixels(source)
    squares = [
        pixels[y : y + _TILE, x : x + _TILE]
        for y in range(0, pixels.shape[0] - _TILE, _TILE // 2)
        for x in range(0, pixels.shape[1] - _TILE, _TILE // 2)
    ]
    squares.sort(key=np.mean)
    return np.stack([max(squares, key=np.min), *squares[:_PATCHES]])


def build(source: Path | None, path: Path, side: int, share: float, rgb: bool = False) -> None:
    """Write a square slide of which `share` is tissue.

    With `rgb`, tiles are coded as in CMU-1.svs. Otherwise their colours are subsampled.
    """
    coding: dict = {"level": 80}
    if rgb:
        coding = {"level": 30, "colorspace": "RGB", "outcolorspace": "RGB", "subsampling": (1, 1)}
    patches, cells = _patches(source), -(-side // _TILE)
    picks = np.random.default_rng(0).integers(1, _PATCHES + 1, (cells, cells)) * islands(
        cells, share
    )

    @lru_cache(maxsize=4096)
    def encoded(factor: int, numbers: bytes) -> bytes:
        small = shrunk(factor)[np.frombuffer(numbers, picks.dtype).reshape(factor, factor)]
        return imagecodecs.jpeg_encode(small.swapaxes(1, 2).reshape(_TILE, _TILE, 3), **coding)

    @lru_cache
    def shrunk(factor: int) -> np.ndarray:
        return np.stack([PIL.Image.fromarray(patch).reduce(factor) for patch in patches])

    def tiles(factor: int) -> Iterator[bytes]:
        padded = np.pad(picks, (0, factor))
        for y in range(0, side // factor, _TILE):
            for x in range(0, side // factor, _TILE):
                row, column = y // _TILE * factor, x // _TILE * factor
                yield encoded(
                    factor, padded[row : row + factor, column : column + factor].tobytes()
                )

    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        for factor in (1, 4, 16, 32):
            writer.write(
                tiles(factor),
                shape=(side // factor, side // factor, 3),
                dtype=np.uint8,
                tile=(_TILE, _TILE),
                compression="jpeg",
                compressionargs={"outcolorspace": "rgb"} if rgb else None,
                subsampling=(1, 1) if rgb else None,
                resolution=(1e4 / MPP / factor,) * 2,
                resolutionunit="CENTIMETER",
                subfiletype=int(factor > 1),
                metadata=None,
            )


def write_table(source: Path | None, folder: Path, side: int, share: float) -> None:
    """Write `slides.csv`, with one slide of this size and a tiny one for the second class."""
    build(source, folder / "large.tiff", side, share)
    build(source, folder / "tiny.tiff", 256, 1)
    (folder / "slides.csv").write_text("image,label\nlarge.tiff,a\ntiny.tiff,b\n")
