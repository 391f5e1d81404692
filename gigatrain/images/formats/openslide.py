"""Slides of every vendor that OpenSlide supports."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import openslide
import PIL.Image

from gigatrain.errors import Error
from gigatrain.images.formats.signatures import tiff_options
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.regions import Region, blocks_in
from gigatrain.images.storage.blocks import BlockImage, File, check_jpeg_end, check_size

_BLOCK = 512
_CACHE = 8 * 2**20  # bytes for each open slide


class _OpenSlide:
    def __init__(self, path: Path) -> None:
        self.slide, self._path = openslide.OpenSlide(path), path
        self.slide.set_cache(openslide.OpenSlideCache(_CACHE))

    @cached_property
    def _jpeg_pages(self) -> dict[tuple[int, int], Any]:
        """The tiled JPEG pages by width and height. Empty unless the slide is a TIFF."""
        import tifffile

        try:
            with tifffile.TiffFile(self._path, **tiff_options(self._path)) as tiff:
                pages: list[Any] = list(tiff.pages)
        except tifffile.TiffFileError:
            return {}
        return {
            (page.imagewidth, page.imagelength): page
            for page in reversed(pages)
            if page.is_tiled and page.compression == 7 and page.jpegheader is None
        }

    def check_tiles(self, level: int, region: Region) -> None:
        """Raise if a JPEG tile in `region` is truncated. Only TIFF pages are checked."""
        if (page := self._jpeg_pages.get(self.slide.level_dimensions[level])) is None:
            return
        columns = -(-page.imagewidth // page.tilewidth)
        with self._path.open("rb") as stream:
            for (y, x), _ in blocks_in(region, (page.tilelength, page.tilewidth)):
                if size := page.databytecounts[y * columns + x]:
                    stream.seek(page.dataoffsets[y * columns + x])
                    check_jpeg_end(stream.read(size))


class _Level(BlockImage):
    """A level that is read on a fixed grid.

    Above level 0, OpenSlide's pixel values depend on where the requested region starts.
    """

    def __init__(self, file: File, level: int) -> None:
        width, height = file.handle().slide.level_dimensions[level]
        super().__init__(file, (3, height, width), np.uint8, (_BLOCK, _BLOCK))
        check_size(file.name, self.shape)
        self._level = level

    def _decode(self, handle: _OpenSlide, number: tuple[int, ...]) -> np.ndarray:
        y, x = (i * _BLOCK for i in number)
        size = min(_BLOCK, self.shape[2] - x), min(_BLOCK, self.shape[1] - y)
        handle.check_tiles(self._level, ((y, y + size[1]), (x, x + size[0])))
        factor = handle.slide.level_downsamples[self._level]
        block = handle.slide.read_region((round(x * factor), round(y * factor)), self._level, size)
        # OpenSlide returns unscanned areas as transparent black.
        colour = handle.slide.properties.get(openslide.PROPERTY_NAME_BACKGROUND_COLOR, "ffffff")
        picture = PIL.Image.new("RGB", size, f"#{colour}")
        picture.paste(block, mask=block)
        return np.asarray(picture).transpose(2, 0, 1)


def vendor(path: Path) -> str | None:
    return openslide.OpenSlide.detect_format(path)


def read(path: Path) -> Pyramid | None:
    if vendor(path) is None:
        return None
    file = File(path, _OpenSlide)
    try:
        slide = file.handle().slide
    except openslide.OpenSlideError as error:
        raise Error(
            f"{path} cannot be opened by OpenSlide: {error}. If all of its files are there and "
            "whole, convert it to OME-TIFF, such as with bfconvert."
        ) from None
    try:
        spacing = tuple(float(slide.properties[f"openslide.mpp-{axis}"]) / 1000 for axis in "yx")
    except (KeyError, ValueError):
        spacing = None
    bounds = tuple(int(slide.properties.get(f"openslide.bounds-{axis}", 0)) for axis in "yx")
    # OpenSlide lists an Aperio slide's further focal planes as levels of the same size.
    sizes = slide.level_dimensions
    levels = [_Level(file, sizes.index(size)) for size in sorted(set(sizes), reverse=True)]
    return Pyramid(levels, spacing, bounds=bounds)
