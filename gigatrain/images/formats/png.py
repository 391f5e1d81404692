"""PNG at full bit depth, decoded in bands so that only the disk limits its size."""

import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import imagecodecs
import numpy as np

from gigatrain.images.formats._volumes import MAX_DEFLATE_RATIO, inflated
from gigatrain.images.formats.picture import exif_orientation
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.storage.blocks import Level, check_piece_size, check_size, damaged
from gigatrain.images.storage.colours import Opaque, Paletted
from gigatrain.images.storage.stored import ArrayLevel, Decoded
from gigatrain.images.tones import Tones

_GREY, _PALETTE = 0, 3
_CHANNELS = {_GREY: 1, 2: 3, _PALETTE: 1, 4: 2, 6: 4}  # by colour type
_BAND = 2**22  # bytes


def _chunks(stream: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Yield each chunk's name and length, with the stream positioned at its content."""
    at, name = 8, b""
    while name != b"IEND":
        stream.seek(at)
        if len(head := stream.read(8)) < 8:
            raise EOFError("it has no end mark")
        length, name = struct.unpack(">I4s", head)
        yield name, length
        at += length + 12


def _decode(
    width: int, height: int, depth: int, colour: int, laced: int, data: bytes
) -> np.ndarray:
    """Decode compressed rows by wrapping them in a PNG without palette, gamma or transparency."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, laced)
    parts = [b"\x89PNG\r\n\x1a\n"]
    for name, body in ((b"IHDR", header), (b"IDAT", data), (b"IEND", b"")):
        checksum = zlib.crc32(body, zlib.crc32(name))
        parts += [struct.pack(">I4s", len(body), name), body, struct.pack(">I", checksum)]
    return imagecodecs.png_decode(b"".join(parts))


@dataclass
class _Decoder:
    path: Path
    width: int
    height: int
    depth: int
    colour: int
    interlaced: int

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(">u2" if self.depth == 16 else "u1")

    @property
    def row_bytes(self) -> int:
        return -(-self.width * _CHANNELS[self.colour] * self.depth // 8)

    def _compressed(self) -> Iterator[bytes]:
        with self.path.open("rb") as stream:
            for name, length in _chunks(stream):
                for done in range(0, length if name == b"IDAT" else 0, _BAND):
                    yield stream.read(min(_BAND, length - done))

    def write(self, out: BinaryIO) -> None:
        colour = _GREY if self.colour == _PALETTE else self.colour
        if self.interlaced:
            data = b"".join(self._compressed())
            values = _decode(self.width, self.height, self.depth, colour, 1, data)
            if self.depth < 8:  # the decoder stretches these to 8 bits
                values //= 255 // (2**self.depth - 1)
            out.write(values.astype(self.dtype).data)
            return
        # A row is filtered against the one above, so each band starts with that row, unfiltered.
        above, pending, left = bytes(self.row_bytes), b"", self.height
        width = self.width if self.depth >= 8 else self.row_bytes
        for piece in inflated(self._compressed()):
            pending += piece
            rows = len(pending) // (self.row_bytes + 1)
            if rows > left:
                raise ValueError("it holds more rows than its header says")
            if not rows:
                continue
            end, left = rows * (self.row_bytes + 1), left - rows
            data, pending = zlib.compress(b"\0" + above + pending[:end], 0), pending[end:]
            values = _decode(width, rows + 1, max(self.depth, 8), colour, 0, data)[1:]
            values = values.astype(self.dtype, copy=False)
            above = values[-1].tobytes()
            if self.depth < 8:
                shifts = np.arange(8 - self.depth, -1, -self.depth, dtype=np.uint8)
                values = (values[..., None] >> shifts) & (2**self.depth - 1)
                values = values.reshape(rows, -1)[:, : self.width]
            out.write(values.tobytes())


def read(path: Path) -> Pyramid:
    chunks = {}
    with path.open("rb") as stream:
        for name, length in _chunks(stream):
            if name in (b"IHDR", b"PLTE", b"pHYs"):
                chunks[name] = stream.read(min(length, 768))
            elif name == b"eXIf":
                chunks[name] = stream.read(min(length, 2**16))
            elif name == b"IDAT":
                stream.seek(-12, 2)
                if stream.read(8) == b"\0\0\0\0IEND":  # the file is complete: skip the other chunks
                    break
    rows = _Decoder(path.resolve(), *struct.unpack(">IIBBxxB", chunks[b"IHDR"]))
    shape = rows.height, rows.width, _CHANNELS[rows.colour]
    check_size(path, shape[::-1])
    if rows.height * rows.row_bytes > MAX_DEFLATE_RATIO * path.stat().st_size:
        raise damaged(path, f"it is too small for the {rows.height}×{rows.width} pixels it claims")
    if rows.interlaced:
        check_piece_size(path, shape, rows.dtype.itemsize)
    level: Level = ArrayLevel(path, Decoded.of(path, shape, rows.dtype, rows.write), (0, 1))
    display = spacing = None
    if rows.colour == _PALETTE:
        level = Paletted(level, np.frombuffer(chunks[b"PLTE"], np.uint8).reshape(-1, 3).T)
    elif shape[2] in (2, 4):
        level = Opaque(level)
    elif rows.depth < 8:
        display = Tones((0,), (2**rows.depth - 1,))
    if b"pHYs" in chunks:
        across, down, in_metres = struct.unpack(">IIB", chunks[b"pHYs"])
        spacing = (1000 / down, 1000 / across) if in_metres and across and down else None
    exif = exif_orientation(chunks.get(b"eXIf", b""))
    return Pyramid([level], spacing, "picture", display=display, exif=exif)
