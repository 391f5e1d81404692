"""Helpers for NIfTI, NRRD and MetaImage, which hold one voxel array and its geometry."""

import bz2
import gzip
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from gigatrain.errors import Error
from gigatrain.images.levels.pyramid import Kind, Pyramid
from gigatrain.images.storage.blocks import Level, check_size, damaged
from gigatrain.images.storage.stored import Array, Decoded, Raw
from gigatrain.units import MILLIMETRES

LPS = np.diag([-1.0, -1, 1, 1])  # converts between LPS and RAS, in either direction
MAX_DEFLATE_RATIO = 1100  # deflate cannot shrink data further than 1032 times
_PIECE = 2**22
_BZIP2_END = 0x177245385090  # the end mark, which is not aligned to bytes


def inflated(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Decompress a zlib or gzip stream in pieces of bounded size."""
    inflater = zlib.decompressobj(47)
    for piece in pieces:
        while not inflater.eof and (out := inflater.decompress(piece, _PIECE)):
            yield out
            piece = inflater.unconsumed_tail
    if not inflater.eof:
        raise EOFError("the compressed pixels are cut short")


def _unpack(path: Path, codec: str, start: int, skip: int, size: int, out: BinaryIO) -> None:
    with path.open("rb") as file:
        file.seek(start)
        openers: dict[str, Any] = {"gzip": gzip.open, "bzip2": bz2.open}
        stream = openers[codec](file) if codec in openers else file
        pieces: Iterator[bytes] = iter(partial(stream.read, _PIECE), b"")
        at = -skip
        # Read to the end, so that the checksum is verified.
        for piece in pieces if codec in openers else inflated(pieces):
            out.write(piece[max(-at, 0) : max(size - at, 0)])
            at += len(piece)
            if at > size + _PIECE:
                raise ValueError("it holds far more than its header says")


def voxels(
    path: Path, codec: str | None, start: int, shape: Sequence[int], dtype: Any, skip: int = 0
) -> Array:
    """The array that follows `skip` bytes in the stream that begins at `start`.

    A negative `skip` means that the array ends with the file.
    """
    check_size(path, (1, *shape))
    size, length = math.prod(shape) * np.dtype(dtype).itemsize, path.stat().st_size
    if codec is None:
        return Raw(path, start + skip if skip >= 0 else max(length - size, start), shape, dtype)
    if skip < 0:
        raise Error(
            f"{path} is compressed, yet does not say where its pixels start. Save it again."
        )
    if codec != "bzip2" and size > MAX_DEFLATE_RATIO * length:
        raise damaged(path, f"its {length} bytes cannot hold the {size} that its header promises")
    write = partial(_unpack, path.resolve(), codec, start, skip, size)
    array = Decoded.of(path, shape, dtype, write)
    with path.open("rb") as file:
        file.seek(max(length - 11, 0))
        tail = file.read()
    # An unexpected ending means a truncated or multi-part stream. Only decoding tells which.
    if codec == "gzip" and int.from_bytes(tail[-4:], "little") != (skip + size) % 2**32:
        array.read(((0, 1),) * len(shape))
    if codec == "bzip2" and f"{_BZIP2_END:048b}" not in f"{int.from_bytes(tail):088b}":
        array.read(((0, 1),) * len(shape))
    return array


def millimetres(units: Sequence[str]) -> tuple[np.ndarray, bool]:
    """The size of each unit in mm, and whether all are known. A missing unit counts as mm.

    An unknown unit has the size 1, which still gives the directions of the axes.
    """
    names = [unit.strip().lower().replace("metre", "meter") or "mm" for unit in units]
    sizes = [MILLIMETRES.get(name) or MILLIMETRES.get(name.removesuffix("s")) for name in names]
    return np.array([size or 1 for size in sizes], float), None not in sizes


def single_level(
    level: Level, spacing: Iterable[float] | None, affine: np.ndarray | None, kind: Kind = "volume"
) -> Pyramid:
    """A pyramid of one level. The affine is dropped if it is singular or the image is 2D."""
    volume = len(level.shape) == 4
    if affine is not None and not (
        volume and np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3
    ):
        affine = None
    claimed = None if spacing is None else tuple(map(float, spacing))
    return Pyramid([level], claimed, kind, affine)


def affine_of(steps: Any, origin: Any) -> np.ndarray:
    """Build an affine from each axis's step vector and the position of the first voxel."""
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = np.transpose(steps), origin
    return affine
