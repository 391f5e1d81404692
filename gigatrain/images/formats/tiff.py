"""Aperio, Hamamatsu, OME and generic TIFF, read from their stored tiles at full bit depth."""

import json
import logging
import math
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC, TIFF

from gigatrain.errors import Error
from gigatrain.images.formats import openslide
from gigatrain.images.formats._scenes import same_scene, several_scenes
from gigatrain.images.formats._tiff_tiles import (
    JPEG,
    JPEG_2000,
    OpenTiff,
    TiffLevel,
    depth_axis,
    tagged_factors,
)
from gigatrain.images.levels.pyramid import Kind, Pyramid
from gigatrain.images.levels.sparse import link_levels
from gigatrain.images.storage.blocks import File, Level, damaged, unsupported
from gigatrain.images.storage.colours import Opaque, Paletted
from gigatrain.images.storage.stored import ArrayLevel, Decoded, Raw
from gigatrain.images.tones import Tones
from gigatrain.units import MILLIMETRES

log = logging.getLogger("gigatrain.images")
# We report faults ourselves. Without a handler, Python would print tifffile's log too.
logging.getLogger("tifffile").addHandler(logging.NullHandler())

_VENDORS = None, "aperio", "hamamatsu", "generic-tiff"  # other vendors have special tile layouts
_READABLE = PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE
_RESOLUTION_UNITS = {2: 25.4, 3: 10, 4: 1, 5: 1e-3}
# Tiles or strips larger than this, in pixels, are decoded once into the disk cache.
_LARGEST_PIECE, _WIDEST_PIECE = 2**22, 2**13
_LARGEST_THUMBNAIL = 2048  # pixels a side
_CONVERT = "Convert it to OME-TIFF, such as with bfconvert."


def _level(path: Path, file: File, number: int) -> Level:
    """Level `number` with its raw values, before any palette or alpha channel is applied."""
    handle = file.handle()
    series, planes = handle.resolutions[number], handle.levels[number]
    key, depth = series.keyframe, depth_axis(series)
    level: Level
    in_pages = math.prod(series.shape) == len(planes) * len(planes[0]) * key.size
    in_one_series = len(planes) == 1 or depth is not None
    if not key.is_tiled and in_one_series and series.dataoffset is not None:
        array = Raw(path, series.dataoffset, series.shape, handle.tiff.byteorder + key.dtype.char)
        spatial = [] if depth is None else [depth]
        level = ArrayLevel(path, array, [*spatial, series.axes.index("Y"), series.axes.index("X")])
    elif key.imagedepth > 1 or (in_one_series and not in_pages):
        raise Error(f"{path} has several slices in one page. Save it with a page for each.")
    else:
        level = blocks = TiffLevel(file, number)
        height, width = blocks._block_shape[-2:]
        if height * width > _LARGEST_PIECE or width > _WIDEST_PIECE:
            shape = *level.shape[1:], level.shape[0]
            decoded = Decoded.of(path, shape, level.dtype, blocks.write)
            level = ArrayLevel(path, decoded, range(len(shape) - 1))
    return level


def _coloured(level: Level, key: Any) -> Level:
    if key.photometric == PHOTOMETRIC.PALETTE and level.shape[0] == 1:
        return Paletted(level, (key.colormap >> 8 * (key.colormap.max() > 255)).astype(np.uint8))
    if level.shape[0] == key.samplesperpixel == 4 and tuple(key.extrasamples) in ((1,), (2,)):
        return Opaque(level, premultiplied=key.extrasamples[0] == 1)
    return level


def _levels(path: Path, file: File, handle: OpenTiff, vendor: bool) -> tuple[Pyramid, list[Any]]:
    """Return the scan's pyramid and each level's series. With `vendor`, all levels are trusted.

    The series are those of `handle`. Another thread may make `file` open a new one meanwhile.
    """
    scan, first = handle.series, _level(path, file, 0)
    levels, kept = [first], [scan]
    stated: list[list[float] | None] = [None]
    pyramid = Pyramid(levels, None, factors=stated)

    def factors() -> list[list[float]]:
        return [pyramid._factors(k) for k in range(len(levels))]

    nearest = scan.keyframe.photometric == PHOTOMETRIC.PALETTE
    for number, series in enumerate(handle.resolutions[1:], start=1):
        key, level = series.keyframe, _level(path, file, number)
        if level.shape[0] != first.shape[0] or len(level.shape) != len(first.shape):
            continue
        tagged = tagged_factors(scan, series)
        levels.append(level)
        depth = [a / b for a, b in zip(first.shape[1:-2], level.shape[1:-2], strict=True)]
        stated.append(tagged and depth + tagged)
        link_levels(levels[-2:], factors()[-2:], nearest)
        # A page that is not marked as a level may only happen to have the size of one.
        marked = key.is_subifd or (key.is_reduced and key.is_tiled == scan.keyframe.is_tiled)
        steps = np.divide(factors()[-1], factors()[-2]).tolist()
        if vendor or marked or same_scene(levels[-2], level, steps):
            kept.append(series)
        else:
            del levels[-1], stated[-1]
    pyramid.levels = [_coloured(a, b.keyframe) for a, b in zip(levels, kept, strict=True)]
    return pyramid, kept


def _ome_pixels(handle: OpenTiff) -> Any:
    """The scan's OME `Pixels` attributes. Other images in the file may share its size or name."""
    images, scan = handle.ome("Image"), handle.series
    if len(images) == len(handle.tiff.series):
        images = [i for i, s in zip(images, handle.tiff.series, strict=True) if s is scan]
    images.sort(key=lambda image: image.get("Name", "") != scan.name)
    elements = (pixels for image in images for pixels in image.iterfind("{*}Pixels"))
    return next(p.attrib for p in elements if int(p.get("SizeX")) == scan.keyframe.imagewidth)


def _spacing(handle: OpenTiff, rank: int) -> tuple[float, ...] | None:
    key, axes = handle.series.keyframe, "ZYX"[-rank:]
    try:
        if handle.tiff.is_ome:
            pixels = _ome_pixels(handle)
            units = (MILLIMETRES[pixels.get(f"PhysicalSize{axis}Unit", "µm")] for axis in axes)
            return tuple(float(pixels[f"PhysicalSize{axis}"]) * next(units) for axis in axes)
        imagej = handle.tiff.imagej_metadata or {}
        if "unit" in imagej:
            steps = [abs(imagej["spacing"])] if rank == 3 else []
            steps += [1 / r for r in key.resolution[::-1]]
            names = (imagej.get(f"{axis.lower()}unit", imagej["unit"]) for axis in axes)
            return tuple(step * MILLIMETRES[name] for step, name in zip(steps, names, strict=True))
        if "XResolution" in key.tags and rank == 2:
            return tuple(_RESOLUTION_UNITS[key.resolutionunit] / r for r in key.resolution[::-1])
    except (KeyError, ValueError, ZeroDivisionError, StopIteration):
        pass
    return None


def _display(key: Any) -> Tones | None:
    """The display range of greyscale that is inverted, or has fewer bits than its dtype."""
    inverted = key.photometric == PHOTOMETRIC.MINISWHITE
    if key.photometric == PHOTOMETRIC.PALETTE or key.dtype.kind not in "bu":
        return None
    if isinstance(key.bitspersample, tuple):  # the decoder stretches these to the dtype
        return None
    if not inverted and key.bitspersample == 8 * key.dtype.itemsize:
        return None
    black, white = (0, 2**key.bitspersample - 1)[:: -1 if inverted else 1]
    return Tones((black,), (white,), darkest=black)


def _check_complete(path: Path, handle: OpenTiff) -> None:
    pages = [page for planes in handle.levels for plane in planes for page in plane]
    spread = len({uuid.get("FileName") for uuid in handle.ome("UUID")}) > 1
    if any(page is None for page in pages):
        if spread:
            raise unsupported(path, "its planes are spread over several files", _CONVERT)
        raise damaged(path, "some planes are missing")
    if spread and handle.series.kind != "ome":
        log.warning("%s is one file of several, and only its planes are read. %s", path, _CONVERT)
    for page in pages:
        count = math.prod(page.keyframe.chunked)
        if not len(page.dataoffsets) == len(page.databytecounts) == count:
            raise damaged(path, "it lists too few tiles for its size")
        if np.add(page.dataoffsets, page.databytecounts).max() > handle.tiff.filehandle.size:
            raise damaged(path, "its pixels break off")
    # The parser stops without complaint at a page that lies beyond the end.
    tiff = handle.tiff
    if not tiff.is_ndpi and tiff.pages.next_page_offset:
        link = os.pread(tiff.filehandle.fileno(), tiff.tiff.offsetsize, tiff.pages.next_page_offset)
        if (
            int.from_bytes(link, "little" if tiff.byteorder == "<" else "big")
            >= tiff.filehandle.size
        ):
            raise damaged(path, "its last pages are missing")


def _is_thumbnail(key: Any, scan: Any) -> bool:
    """Whether a page is a small picture in strips, as unnamed labels and overviews are."""
    side, scan_side = (max(page.imagewidth, page.imagelength) for page in (key, scan))
    return not key.is_tiled and side <= min(scan_side / 4, _LARGEST_THUMBNAIL)


def spacing_beside(path: Path) -> tuple[float, ...] | None:
    """Read a stack's spacing from nnU-Net's case.json, for case.tif or case_0000.tif."""
    stems = path.stem, re.sub(r"_\d{4}$", "", path.stem)
    for file in (path.with_name(f"{stem}.json") for stem in stems):
        try:
            spacing = json.loads(file.read_bytes())["spacing"]
        except (FileNotFoundError, KeyError, TypeError):  # there is none, or it is not nnU-Net's
            continue
        except ValueError as error:
            raise Error(
                f"{file} may give the spacing of {path.name}, but is not JSON: {error}."
            ) from None
        numbers = spacing if isinstance(spacing, list) else []
        if len(numbers) != 3 or not all(isinstance(n, (int, float)) and n > 0 for n in numbers):
            raise Error(f"{file} has the spacing {spacing}. Give three numbers above zero, in mm.")
        return tuple(map(float, numbers))
    return None


def _unreadable(key: Any) -> str | None:
    """The reason why the page's tiles cannot be read directly, or None if they can."""
    if key.compression != COMPRESSION.NONE and key.compression not in TIFF.DECOMPRESSORS:
        return f"it is compressed as {getattr(key.compression, 'name', key.compression)}"
    in_jpeg = key.compression in JPEG or (key.compression in JPEG_2000 and key.dtype == np.uint8)
    known = key.photometric in _READABLE or (key.photometric == PHOTOMETRIC.YCBCR and in_jpeg)
    if key.is_subsampled and key.compression not in JPEG:
        return "its colours are subsampled outside JPEG"
    if not (known and key.dtype and key.dtype.kind in "biuf"):
        return f"its values are {key.dtype}, coded as {getattr(key.photometric, 'name', '?')}"
    return None


def read(path: Path) -> Pyramid | None:
    if path.suffix.lower() == ".vsi":
        raise Error(
            f"{path} is only a preview, since an Olympus slide keeps its scan in the folder "
            f"_{path.stem}_. With that folder beside it, convert it to OME-TIFF, such as with "
            "bfconvert."
        )
    file = File(path, OpenTiff)
    handle = file.handle()
    if (vendor := openslide.vendor(path)) not in _VENDORS:
        return None
    _check_complete(path, handle)
    try:
        other = openslide.read(path) if vendor in ("aperio", "hamamatsu") else None
    except Error:
        other = None
    key = handle.series.keyframe
    cause = _unreadable(key)
    if other and (cause or len(handle.levels[0]) > 1):  # OpenSlide picks one focal plane
        return other
    if cause:
        raise unsupported(path, cause, "Save it as grey or RGB, with Deflate or JPEG compression.")
    pyramid, kept = _levels(path, file, handle, other is not None)
    if other:
        # Levels are numbered as in OpenSlide, which synthesises some that the file lacks.
        stored = {level.shape: level for level in pyramid.levels}
        other.levels = [stored.get(level.shape, level) for level in other.levels]
        return other
    others = {id(s): s for s in (*handle.scenes, *handle.resolutions) if not s.keyframe.is_reduced}
    left = [others[k] for k in others.keys() - set(map(id, kept))]
    left = [series for series in left if not _is_thumbnail(series.keyframe, key)]
    if left and not 1 < len(handle.levels[0]) == len(handle.scenes):  # unless they are slices
        advice = "Save each as a file of its own, such as with bfconvert -series."
        raise several_scenes(path, len(left) + 1, advice)
    rank = len(pyramid.levels[0].shape) - 1
    flat: Kind = "slide" if key.is_tiled or len(kept) > 1 or handle.tiff.is_ome else "picture"
    pyramid.kind = "volume" if rank == 3 else flat
    pyramid.claimed = (spacing_beside(path) if rank == 3 else None) or _spacing(handle, rank)
    pyramid.display = _display(key)
    pyramid.exif = key.tags.valueof("Orientation", 1)
    return pyramid
