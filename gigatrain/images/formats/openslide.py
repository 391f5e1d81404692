"""Every vendor that OpenSlide knows."""

from pathlib import Path

import numpy as np
import openslide
import PIL.Image

from gigatrain.errors import Error
from gigatrain.images.blocks import BlockImage, File
from gigatrain.images.pyramid import Pyramid

_BLOCK = 512
_CACHE = 8 * 2**20  # bytes for each open slide


def _open(path: Path) -> openslide.OpenSlide:
    slide = openslide.OpenSlide(path)
    slide.set_cache(openslide.OpenSlideCache(_CACHE))
    return slide


class _Level(BlockImage):
    """Read on a fixed grid, since above level 0 OpenSlide resamples to the place asked for."""

    def __init__(self, file: File, level: int) -> None:
        width, height = file.handle().level_dimensions[level]
        super().__init__(file, (3, height, width), np.uint8, (_BLOCK, _BLOCK))
        self._level = level

    def _decode(self, handle: openslide.OpenSlide, number: tuple[int, ...]) -> np.ndarray:
        y, x = (i * _BLOCK for i in number)
        size = min(_BLOCK, self.shape[2] - x), min(_BLOCK, self.shape[1] - y)
        factor = handle.level_downsamples[self._level]
        block = handle.read_region((round(x * factor), round(y * factor)), self._level, size)
        # What was not scanned is transparent black.
        colour = handle.properties.get(openslide.PROPERTY_NAME_BACKGROUND_COLOR, "ffffff")
        picture = PIL.Image.new("RGB", size, f"#{colour}")
        picture.paste(block, mask=block)
        return np.asarray(picture).transpose(2, 0, 1)


def vendor(path: Path) -> str | None:
    return openslide.OpenSlide.detect_format(path)


def read(path: Path) -> Pyramid | None:
    if path.is_dir():  # a DICOM slide opens from any of its files
        path = next(
            (p for p in sorted(path.iterdir()) if p.is_file() and vendor(p) == "dicom"), path
        )
    if vendor(path) is None:
        return None
    file = File(path, _open)
    try:
        slide = file.handle()
    except openslide.OpenSlideError as error:
        raise Error(
            f"{path} cannot be opened: {error}. It is damaged, incomplete or wrongly labelled; "
            "copy or export it again."
        ) from None
    try:
        spacing = tuple(float(slide.properties[f"openslide.mpp-{axis}"]) / 1000 for axis in "yx")
    except (KeyError, ValueError):
        spacing = None
    bounds = tuple(int(slide.properties.get(f"openslide.bounds-{axis}", 0)) for axis in "yx")
    levels = [_Level(file, level) for level in range(slide.level_count)]
    return Pyramid(levels, spacing, bounds=bounds)
