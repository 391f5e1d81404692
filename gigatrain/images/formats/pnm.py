"""Netpbm's grey PGM and colour PPM, at 8 or 16 bits, as bytes or as text."""

import re
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.storage.blocks import check_size, damaged
from gigatrain.images.storage.stored import Array, ArrayLevel, Decoded, Raw
from gigatrain.images.tones import Tones

# The type, the width, the height and the value of white. Comments may stand between them.
_HEADER = re.compile(rb"P([2356])" + rb"(?:\s|#[^\r\n]*+)++(\d+)" * 3 + rb"(\r\n|\s)")
_LONGEST_HEADER = 2**16


def _write_text(path: Path, offset: int, dtype: str, out: BinaryIO) -> None:
    with path.open("rb") as stream:
        stream.seek(offset)
        while lines := stream.readlines(2**20):
            words = re.sub(rb"#[^\r\n]*", b"", b"".join(lines)).split()
            out.write(np.array(list(map(int, words)), dtype).data)


def read(path: Path) -> Pyramid:
    with path.open("rb") as stream:
        header = _HEADER.match(stream.read(_LONGEST_HEADER))
    if not header or not 0 < int(header[4]) < 2**16:
        raise damaged(path, "its header lacks a width, a height or a largest value under 65536")
    kind, width, height, white = map(int, header.groups()[:4])
    shape, dtype = (height, width, 3 if kind in (3, 6) else 1), "u1" if white < 256 else ">u2"
    check_size(path, shape[::-1])
    offset = header.start(5) + 1
    if kind < 5:
        text = partial(_write_text, path.resolve(), offset, dtype)
        array: Array = Decoded.of(path, shape, dtype, text)
    else:
        # One byte ends the header. Only the size tells a Windows line end from a pixel of 10.
        size = height * width * shape[2] * np.dtype(dtype).itemsize
        fills_file = header.end() + size == path.stat().st_size
        array = Raw(path, header.end() if fills_file else offset, shape, dtype)
    display = None if white in (255, 65535) else Tones((0,), (white,))
    return Pyramid([ArrayLevel(path, array, (0, 1))], None, "picture", display=display)
