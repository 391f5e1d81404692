"""JPEG, JPEG 2000, BMP, GIF and WebP, which decode only as a whole."""

import contextlib
import struct
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
from PIL import (
    BmpImagePlugin,
    ExifTags,
    GifImagePlugin,
    Image,
    ImageFile,
    Jpeg2KImagePlugin,
    JpegImagePlugin,
    WebPImagePlugin,
)

from gigatrain.images.formats._jpeg2000 import Codestream
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.storage.blocks import Level, check_piece_size, check_size, unsupported
from gigatrain.images.storage.colours import Opaque, Paletted
from gigatrain.images.storage.stored import ArrayLevel, Decoded

# `PIL.Image.open` is bypassed because its pixel limit is global, and too low for these images.
_READERS: dict[bytes, Any] = {
    b"\xff\xd8": JpegImagePlugin.JpegImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
    b"GI": GifImagePlugin.GifImageFile,
    b"RI": WebPImagePlugin.WebPImageFile,
}
_MODES = {"1": "L", "CMYK": "RGB", "YCbCr": "RGB"}
_BAND = 256  # rows


def _open(path: Path) -> ImageFile.ImageFile:
    with path.open("rb") as stream:
        return _READERS.get(stream.read(2), Jpeg2KImagePlugin.Jpeg2KImageFile)(path)


def _write(path: Path, dtype: str, out: BinaryIO) -> None:
    with _open(path) as picture:
        if picture.format == "JPEG2000":  # Pillow would stretch 12 bits to 16
            out.write(
                imagecodecs.jpeg2k_decode(path.read_bytes()).astype(dtype, casting="safe").data
            )
            return
        for y in range(0, picture.height, _BAND):
            band = picture.crop((0, y, picture.width, min(y + _BAND, picture.height)))
            out.write(band.convert(_MODES.get(band.mode, band.mode)).tobytes())


def exif_orientation(data: bytes) -> int:
    exif = Image.Exif()
    with contextlib.suppress(SyntaxError, ValueError, struct.error):  # the pixels are still good
        exif.load(data)
        return exif.get(ExifTags.Base.Orientation, 1)
    return 1


def _check_jpeg_depth(path: Path) -> None:
    with path.open("rb") as stream:
        if stream.read(2) != b"\xff\xd8":
            return
        while len(head := stream.read(5)) == 5 and head[0] == 0xFF:
            if head[1] in (0xC1, 0xC2, 0xC3) and head[4] != 8:  # the start of a frame
                raise unsupported(path, f"it is a {head[4]}-bit JPEG", "Save it as PNG or TIFF.")
            stream.seek(max(int.from_bytes(head[2:4]), 2) - 3, 1)


def read(path: Path) -> Pyramid:
    _check_jpeg_depth(path)
    with _open(path) as picture:
        mode, format_name = _MODES.get(picture.mode, picture.mode), picture.format
        shape = picture.height, picture.width, 1 if mode == "I;16" else len(mode)
        dtype = "u2" if mode == "I;16" else "u1"
        if format_name == "JPEG2000":  # Pillow has no modes for signed or 16-bit colour pixels
            dtype = Codestream.of(path.read_bytes()).dtype.str
        exif = exif_orientation(picture.info.get("exif", b""))
        check_size(path, shape[::-1])
        check_piece_size(path, shape, np.dtype(dtype).itemsize)
        palette = picture.getpalette() if mode == "P" else None
    array = Decoded.of(path, shape, dtype, partial(_write, path.resolve(), dtype))
    with path.open("rb") as stream:
        stream.seek(-2, 2)
        if format_name not in ("JPEG", "JPEG2000") or stream.read() != b"\xff\xd9":
            array.read(((0, 1),) * 3)  # without an end marker, only decoding shows truncation
    level: Level = ArrayLevel(path, array, (0, 1))
    if palette:
        level = Paletted(level, np.array(palette, np.uint8).reshape(-1, 3).T)
    elif mode.endswith("A"):
        level = Opaque(level)
    return Pyramid([level], None, "picture", exif=exif)
