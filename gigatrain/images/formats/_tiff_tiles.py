"""An open TIFF file: its scan, the pages of each level, and the tiles in them."""

import math
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
import tifffile
from defusedxml import ElementTree
from tifffile import COMPRESSION, PHOTOMETRIC, TIFF

from gigatrain.errors import Error
from gigatrain.images.formats._jpeg2000 import Codestream, rgb_from_ycbcr
from gigatrain.images.formats._scenes import is_preview
from gigatrain.images.formats.signatures import tiff_options
from gigatrain.images.image import value_range
from gigatrain.images.levels.pyramid import stated_factors, whole_factors
from gigatrain.images.levels.sparse import SparseLevel
from gigatrain.images.storage.blocks import (
    File,
    check_jpeg_end,
    check_piece_size,
    check_size,
    damaged,
)
from gigatrain.images.storage.stored import working_dtype

JPEG = COMPRESSION.OJPEG, COMPRESSION.JPEG, COMPRESSION.JPEG_LOSSY, COMPRESSION.ALT_JPEG
JPEG_2000 = 33003, 33004, 33005, 34712
_FAX = COMPRESSION.CCITTRLE, COMPRESSION.CCITT_T4, COMPRESSION.CCITT_T6
_BAND = 2**22  # pixels that are written at a time


def depth_axis(series: Any) -> int | None:
    """The index of the depth axis: Z, or else the axis of unnamed pages or of time."""
    sizes = dict(zip(series.axes, series.shape, strict=True))
    return next((series.axes.rindex(name) for name in "ZIQT" if sizes.get(name, 1) > 1), None)


def _extent(series: Any) -> tuple[int, int]:
    return series.keyframe.imagelength, series.keyframe.imagewidth


def _is_preview(series: Any) -> bool:
    return is_preview(series.name) or is_preview(series.keyframe.description[:80])


def tagged_factors(full: Any, shrunk: Any) -> list[float] | None:
    """The downsampling factors that the resolution tags state. See `stated_factors`."""
    a, b = full.keyframe, shrunk.keyframe
    if "XResolution" not in a.tags or "XResolution" not in b.tags or not all(b.resolution):
        return None
    stated = np.divide(a.resolution, b.resolution)[::-1].tolist()
    return stated_factors(_extent(full), _extent(shrunk), stated, (b.tilelength, b.tilewidth))


class OpenTiff:
    def __init__(self, path: Path) -> None:
        self.tiff = tifffile.TiffFile(path, _multifile=False, **tiff_options(path))
        weakref.finalize(self, self.tiff.close)
        self._descriptor = self.tiff.filehandle.fileno()
        first = self.tiff.pages.first
        if "<!ENTITY" in first.description:
            raise Error(
                f"{path} defines XML entities in its description, which could expand without "
                "bound. Export it again with plain metadata."
            )
        check_size(path, (first.samplesperpixel, first.imagelength, first.imagewidth))
        for pixels in self.ome("Pixels"):
            check_size(path, [int(pixels.get(f"Size{axis}", 1)) for axis in "CTZYX"])
            count = math.prod(int(pixels.get(f"Size{axis}", 1)) for axis in "TZ")
            if count > self.tiff.filehandle.size:
                raise damaged(path, f"it is too small for the {count} planes that it claims")
        # A label or an overview can be larger than a small scan.
        self.scenes = [s for s in self.tiff.series if not _is_preview(s)] or self.tiff.series
        self.series = max(self.scenes, key=lambda s: math.prod(_extent(s)))
        self.resolutions = self._resolutions()
        self.levels = [self._planes(level) for level in self.resolutions]
        for planes in self.levels:
            if planes[0][0] is not None:
                planes[0][0].keyframe.decode  # noqa: B018  (created on first use, not thread-safe)

    def ome(self, tag: str) -> list[Any]:
        """The elements named `tag` in the file's OME metadata."""
        try:
            root = ElementTree.fromstring(self.tiff.ome_metadata or "")
        except ElementTree.ParseError:
            return []
        return root.findall(f".//{{*}}{tag}")

    def _resolutions(self) -> list[Any]:
        """The series that may be pyramid levels. tifffile finds only equal steps of 2, 3 or 4."""
        scan = self.series
        levels = [scan, *(level for level in scan.levels[1:] if not _is_preview(level))]
        others = [level for scene in self.scenes if scene is not scan for level in scene.levels]

        def layout(series: Any) -> tuple:
            sizes = zip(series.axes, series.shape, strict=True)
            return series.dtype, [size for axis, size in sizes if axis not in "YX" and size > 1]

        for other in sorted(others, key=_extent, reverse=True):
            smaller = all(np.less(_extent(other), _extent(levels[-1])))
            complete = all(page is not None for page in other.pages)
            if not (smaller and complete and layout(other) == layout(scan)):
                continue
            sizes = (_extent(series) for series in (scan, levels[-1]))
            if tagged_factors(scan, other) or any(whole_factors(s, _extent(other)) for s in sizes):
                levels.append(other)
        return levels

    def _planes(self, level: Any) -> list[list[Any]]:
        """The pages that hold the channels, as a list for each slice."""
        pages, depth = list(level.pages), depth_axis(level)
        alike = [s for s in self.tiff.series if s.shape == level.shape and s.dtype == level.dtype]
        if level.kind == "shaped" and len(pages) == 1 and len(self.tiff.series) == len(alike) > 1:
            return [list(series.pages) for series in alike]  # a stack, written page by page
        if depth is None or len(pages) == 1:
            return [pages]
        inner = math.prod(level.shape[depth + 1 :]) // level.keyframe.size
        numbers = np.arange(len(pages)).reshape(-1, level.shape[depth], inner)
        return [[pages[k] for k in plane.ravel()] for plane in numbers.swapaxes(0, 1)]

    def segment(self, page: Any, index: int) -> bytes:
        size = page.databytecounts[index]
        data = os.pread(self._descriptor, size, page.dataoffsets[index])
        if len(data) < size:
            raise EOFError("the file has become shorter")
        return data


class TiffLevel(SparseLevel):
    def __init__(self, file: File, level: int) -> None:
        handle = file.handle()
        planes, volume = handle.levels[level], len(handle.levels[0]) > 1
        key = planes[0][0].keyframe
        block = (
            (key.tilelength, key.tilewidth) if key.is_tiled else (key.rowsperstrip, key.imagewidth)
        )
        extent = (len(planes), key.imagelength, key.imagewidth)[not volume :]
        shape = len(planes[0]) * key.samplesperpixel, *extent
        super().__init__(file, shape, working_dtype(key.dtype), (1, *block)[not volume :])
        check_size(file.name, shape)
        check_piece_size(file.name, (shape[0], *block), self.dtype.itemsize)
        if key.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR):
            self._empty = value_range(self.dtype)[1]
        self._level, self._columns = level, -(-key.imagewidth // block[1])
        count = -(-key.imagelength // block[0]) * self._columns
        self._starts = range(0, key.shaped[0] * count, count)  # first tile of each sample plane
        self._single = not volume and len(planes[0]) == len(self._starts) == 1
        self._jpeg = key.compression in JPEG
        self._bytes = key.compression not in (*TIFF.IMAGE_COMPRESSIONS, *_FAX)
        # Bio-Formats writes RGB under Aperio's code for YCbCr.
        self._aperio_ycbcr = key.compression == 33003 and handle.tiff.is_svs
        tagged_ycbcr = key.compression in JPEG_2000 and key.photometric == PHOTOMETRIC.YCBCR
        self._ycbcr = (self._aperio_ycbcr or tagged_ycbcr) and key.shaped[-1] == 3

    def _has_tiles(self, handle: OpenTiff, numbers: Sequence[range]) -> bool:
        depths, rows, columns = (range(1), *numbers)[-3:]
        firsts = [start + y * self._columns for start in self._starts for y in rows]
        return any(
            any(page.databytecounts[first + columns.start : first + columns.stop])
            for z in depths
            for page in handle.levels[self._level][z]
            for first in firsts
        )

    def _decode(self, handle: OpenTiff, number: tuple[int, ...]) -> np.ndarray:
        index = number[-2] * self._columns + number[-1]
        if self._single:
            values = self._segment(handle, handle.levels[self._level][0][0], index)
            return self._missing_block(number) if values is None else values
        pages = handle.levels[self._level][number[0] if len(number) == 3 else 0]
        parts: list[Any] = [
            self._segment(handle, page, start + index) for page in pages for start in self._starts
        ]
        if any(part is None for part in parts):
            made = self._missing_block(number)
            height, width = made.shape[-2:]
            fillers = made.reshape(len(parts), -1, height, width)
            parts = [
                filler if part is None else part[:, :height, :width]
                for part, filler in zip(parts, fillers, strict=True)
            ]
        values = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return values[:, None] if len(number) == 3 else values

    def _segment(self, handle: OpenTiff, page: Any, index: int) -> np.ndarray | None:
        """Decode a tile or strip as (C, H, W). Returns None if the file lacks it."""
        if not page.databytecounts[index]:
            return None
        key, data = page.keyframe, handle.segment(page, index)
        if self._jpeg:
            if (header := key.jpegheader) is None:
                check_jpeg_end(data)
            values = key.decode(data, index, jpegtables=page.jpegtables, jpegheader=header)[0][0]
        elif self._bytes:
            values = self._unpacked(key, data, index)
        else:
            values = key.decode(data, index)[0][0]
            if self._ycbcr:
                stream = Codestream.of(data)
                if stream.left_as_coded and (self._aperio_ycbcr or not stream.colour_transform):
                    values = rgb_from_ycbcr(values)
        return values.transpose(2, 0, 1)

    def _unpacked(self, key: Any, data: bytes, index: int) -> np.ndarray:
        """Decode a tile whose codec gives plain bytes.

        A tile with too few bytes is refused, where tifffile would pad it with black.
        """
        (height, width), samples = self._block_shape[-2:], key.shaped[-1]
        y, x = divmod(index % self._starts.step, self._columns)
        rows = min(height, self.shape[-2] - y * height)
        columns = min(width, self.shape[-1] - x * width)
        bits = key.bitspersample
        pixel_bits = sum(bits) if isinstance(bits, tuple) else bits * samples
        raw = imagecodecs.bitorder_decode(data) if key.fillorder == 2 else data
        if compressed := key.compression != COMPRESSION.NONE:
            room = height * width * samples * key.dtype.itemsize
            raw = TIFF.DECOMPRESSORS[key.compression](raw, out=room)
        if len(raw) == rows * -(-columns * pixel_bits // 8):  # some writers crop edge tiles
            width = columns
        if len(raw) < (needed := rows * -(-width * pixel_bits // 8)):
            raise ValueError(f"a tile holds {len(raw)} of {needed} bytes")
        differenced = key.predictor == 2 and compressed and key.dtype.kind != "f"
        if bits != 8 * key.dtype.itemsize or not (key.predictor == 1 or differenced):
            return key.decode(data, index)[0][0]
        values = np.frombuffer(raw, key.parent.byteorder + key.dtype.char, rows * width * samples)
        values = values.reshape(rows, width, samples).astype(key.dtype, copy=False)
        return imagecodecs.delta_decode(values, axis=1) if differenced else values

    def write(self, out: BinaryIO) -> None:
        """Write all pixels to `out` with channels last, in bands of whole tiles or strips."""
        height, width = self.shape[-2:]
        step = self._block_shape[-2] * max(_BAND // (self._block_shape[-2] * width), 1)
        for plane in np.ndindex(self.shape[1:-2]):
            for y in range(0, height, step):
                region = (*((z, z + 1) for z in plane), (y, min(y + step, height)), (0, width))
                out.write(np.ascontiguousarray(np.moveaxis(self._read(region), 0, -1)).data)
