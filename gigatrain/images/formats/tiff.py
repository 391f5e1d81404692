"""Aperio, Hamamatsu, OME and generic TIFF, from their stored tiles and at their own bit depth."""

import logging
import math
import threading
import weakref
import xml.etree.ElementTree as ElementTree
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from gigatrain.errors import Error
from gigatrain.images.blocks import BlockImage, File, Level
from gigatrain.images.formats import openslide
from gigatrain.images.image import value_range
from gigatrain.images.pyramid import Pyramid

_MAGIC = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
_VENDORS = None, "aperio", "hamamatsu", "generic-tiff"  # others lay out tiles their own way
_LARGEST_SEGMENT = 2**26  # pixels
_JPEG = COMPRESSION.OJPEG, COMPRESSION.JPEG, COMPRESSION.JPEG_LOSSY, COMPRESSION.ALT_JPEG
_MILLIMETRES = {"nm": 1e-6, "µm": 1e-3, "μm": 1e-3, "um": 1e-3, "mm": 1, "cm": 10}
_RESOLUTION_UNITS = {2: 25.4, 3: 10, 4: 1, 5: 1e-3}

# We say what is wrong with a file ourselves.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


class _Open:
    def __init__(self, path: Path) -> None:
        self.tiff = tifffile.TiffFile(path)
        weakref.finalize(self, self.tiff.close)
        self._lock = threading.Lock()
        series = self.tiff.series
        # The largest, so that a label or an overview is never taken for the slide.
        self.series = max(series, key=lambda s: s.keyframe.imagelength * s.keyframe.imagewidth)
        self.levels: list[list[Any]] = [list(level.pages) for level in self.series.levels]
        for pages in self.levels:
            pages[0].keyframe.decode  # noqa: B018  (made on first use, which is not thread-safe)

    def segment(self, page: Any, index: int) -> bytes:
        with self._lock:
            self.tiff.filehandle.seek(page.dataoffsets[index])
            return self.tiff.filehandle.read(page.databytecounts[index])


class _Level(BlockImage):
    def __init__(self, file: File, level: int) -> None:
        pages = file.handle().levels[level]
        key = pages[0].keyframe
        block = (
            (key.tilelength, key.tilewidth) if key.is_tiled else (key.rowsperstrip, key.imagewidth)
        )
        self._level, self._colour = level, key.photometric != PHOTOMETRIC.MINISBLACK
        self._alpha = key.samplesperpixel == 4 and tuple(key.extrasamples) in ((1,), (2,))
        channels = len(pages) * key.samplesperpixel - self._alpha
        super().__init__(file, (channels, key.imagelength, key.imagewidth), key.dtype, block)

    def _decode(self, handle: _Open, number: tuple[int, ...]) -> np.ndarray:
        pages = handle.levels[self._level]
        key = pages[0].keyframe
        rows, columns = (-(-n // b) for n, b in zip(self.shape[1:], self._block_shape, strict=True))
        planes = [
            self._segment(handle, page, (plane * rows + number[0]) * columns + number[1])
            for page in pages
            for plane in range(key.shaped[0])
        ]
        values = planes[0] if len(planes) == 1 else np.concatenate(planes)
        if not self._alpha:
            return values
        white = value_range(self.dtype)[1]
        opacity = values[3:] / white
        colour = values[:3] * (opacity if key.extrasamples[0] == 2 else 1) + white * (1 - opacity)
        return colour if self.dtype.kind == "f" else np.rint(colour).clip(0, white)

    def _segment(self, handle: _Open, page: Any, index: int) -> np.ndarray:
        key = page.keyframe
        if not page.databytecounts[index]:  # not scanned
            empty = value_range(self.dtype)[1] if self._colour else 0
            return np.full((key.shaped[-1], *self._block_shape), empty, self.dtype)
        data, options = handle.segment(page, index), {}
        if key.compression in _JPEG:
            options = {"jpegtables": page.jpegtables, "jpegheader": key.jpegheader}
            # The decoder fills in a missing end with grey, and says nothing.
            if key.jpegheader is None and b"\xff\xd9" not in data.rstrip(b"\0")[-16:]:
                raise ValueError("a JPEG tile breaks off")
        return key.decode(data, index, **options)[0][0].transpose(2, 0, 1)


def _problem(handle: _Open) -> str | None:
    """Why we cannot read the stored tiles of a sound file."""
    key, series = handle.series.keyframe, handle.series
    extra = [a for a, n in zip(series.axes, series.shape, strict=True) if a not in "YXSC" and n > 1]
    if extra or key.imagedepth > 1:
        return "it is a stack of several pictures. Export one plane"
    readable = key.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
    if not (readable or (key.photometric == PHOTOMETRIC.YCBCR and key.compression in _JPEG)):
        return f"its colours are coded as {getattr(key.photometric, 'name', '?')}. Save it as RGB"
    if key.dtype is None or key.bitspersample != 8 * key.dtype.itemsize:
        return f"it has {key.bitspersample} bits per sample. Save it with 8 or 16"
    if math.prod(key.chunks) > _LARGEST_SEGMENT * key.samplesperpixel:
        return "it is stored in one piece, too large to read lazily. Save it as a tiled TIFF"
    return None


def _spacing(handle: _Open) -> tuple[float, ...] | None:
    key = handle.series.keyframe
    try:
        if handle.tiff.is_ome:
            found = ElementTree.fromstring(handle.tiff.ome_metadata or "").iterfind(".//{*}Pixels")
            pixels = next(p for p in found if int(p.attrib["SizeX"]) == key.imagewidth).attrib
            units = (_MILLIMETRES[pixels.get(f"PhysicalSize{axis}Unit", "µm")] for axis in "YX")
            return tuple(float(pixels[f"PhysicalSize{axis}"]) * next(units) for axis in "YX")
        if "XResolution" in key.tags:
            return tuple(_RESOLUTION_UNITS[key.resolutionunit] / r for r in key.resolution[::-1])
    except (KeyError, ValueError, ZeroDivisionError, StopIteration, ElementTree.ParseError):
        pass
    return None


def _is_whole(handle: _Open) -> bool:
    return all(
        page is not None
        and len(page.dataoffsets) == len(page.databytecounts) == math.prod(page.keyframe.chunked)
        and np.add(page.dataoffsets, page.databytecounts).max() <= handle.tiff.filehandle.size
        for pages in handle.levels
        for page in pages
    )


def read(path: Path) -> Pyramid | None:
    if path.is_dir():
        return None
    with path.open("rb") as stream:
        if stream.read(4) not in _MAGIC or (vendor := openslide.vendor(path)) not in _VENDORS:
            return None
    file = File(path, _Open)
    try:
        handle = file.handle()
        whole = _is_whole(handle)
    except Exception:  # a broken header can fail anywhere in the parser
        whole = False
    if not whole:
        raise Error(f"{path} is cut short or damaged. Copy or export it again, or leave it out.")
    try:
        other = openslide.read(path) if vendor else None
    except Error:
        other = None
    if problem := _problem(handle):
        if other and vendor != "generic-tiff":
            return other
        raise Error(f"{path} cannot be read: {problem}.")
    levels = [_Level(file, level) for level in range(len(handle.levels))]
    if other is None or vendor == "generic-tiff":
        return Pyramid(levels, _spacing(handle))
    # Levels are numbered as in OpenSlide, which makes up some that the file lacks.
    stored: dict[tuple, Level] = {level.shape: level for level in levels}
    return Pyramid([stored.get(level.shape, level) for level in other.levels], other.claimed)
