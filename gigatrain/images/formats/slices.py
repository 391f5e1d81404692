"""A folder of pictures as a volume, in the natural order of their names."""

import re
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from gigatrain.errors import Error
from gigatrain.images.formats import read_as_stored
from gigatrain.images.formats.signatures import files_in, formats_of
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.storage.blocks import Level, damaged
from gigatrain.images.storage.colours import Paletted
from gigatrain.images.storage.stored import ArrayLevel, Decoded
from gigatrain.units import format_shape

_MIN_SLICES = 5  # slices needed to tell a volume from a folder of separate pictures
_TRIED = 5  # pictures that are compared with their neighbours


def _slice(file: Path) -> Level:
    level = read_as_stored(file).levels[0]
    return level.codes if isinstance(level, Paletted) else level


def _write(files: Sequence[Path], out: BinaryIO) -> None:
    first = _slice(files[0])
    for file in files:
        out.write(_matching_slice(first, file).read_uncached().tobytes())


def _matching_slice(first: Level, file: Path) -> Level:
    level = _slice(file)
    if (level.shape, level.dtype) != (first.shape, first.dtype):
        raise Error(
            f"{file} is {format_shape(level.shape)} {level.dtype}, and {first._name} is "
            f"{format_shape(first.shape)} {first.dtype}, so they are not slices of one volume. "
            "Keep each volume in a folder of its own."
        )
    return level


def _only_picture(file: Path, everything: Sequence[Path]) -> Pyramid:
    pyramid, largest = read_as_stored(file), max(everything, key=lambda f: f.stat().st_size)
    if pyramid.kind == "picture" and largest.stat().st_size > 10 * file.stat().st_size:
        raise Error(
            f"{file.parent} holds {file.name}, which may be only a preview of {largest.name}, "
            "whose format is unknown. Give the file that you mean."
        )
    return pyramid


def read(folder: Path) -> Pyramid | None:
    everything = files_in(folder)
    files = [file for file in everything if formats_of(file)]
    if len(files) < 2:
        return _only_picture(files[0], everything) if files else None
    suffixes = {file.suffix for file in files} - {""}
    for file in sorted(set(everything) - set(files)):
        if file.suffix in suffixes:
            raise damaged(file, "it is among the slices, but is not a picture")
    pyramid, first = read_as_stored(files[0]), _slice(files[0])
    if len(first.shape) != 3 or len(pyramid.levels) > 1:
        raise Error(f"{folder} holds {len(files)} separate images. Give one of them.")
    for file in files[1:]:
        _matching_slice(first, file)
    write = partial(_write, [file.resolve() for file in files])
    array = Decoded.of(folder, (len(files), *first.shape), first.dtype, write, files)
    level: Level = ArrayLevel(folder, array, (0, 2, 3))
    if isinstance(pyramid.levels[0], Paletted):
        level = Paletted(level, pyramid.levels[0].palette)
    return Pyramid([level], None, "volume", display=pyramid.display)


def is_one_image(folder: Path) -> bool:
    """Whether the pictures are slices: names differ by a number, and neighbours look most alike."""
    files = [file for file in files_in(folder) if formats_of(file)]
    if len(files) < _MIN_SLICES or len({re.sub(r"\d+", "0", file.name) for file in files}) > 1:
        return False
    pyramid, first = read_as_stored(files[0]), _slice(files[0])
    if len(first.shape) != 3 or len(pyramid.levels) > 1:
        return False
    middle = [slice(max(size // 2 - 256, 0), size // 2 + 256) for size in first.shape[1:]]

    @cache
    def pixels(number: int) -> np.ndarray:
        values = _matching_slice(first, files[number])[:, *middle].astype(np.float32)
        return values - np.median(values, (1, 2), keepdims=True)

    def is_slice(k: int) -> bool:
        """Whether on both sides, the neighbour is clearly more alike than a distant picture."""
        near, distant = (
            [_difference(pixels(k), pixels(k + side * step)) for side in (-1, 1)]
            for step in (1, far)
        )
        return all(a < 0.8 * b for a, b in zip(near, distant, strict=True))

    far = max(len(files) // 4, 2)
    tried = np.unique(np.linspace(far, len(files) - 1 - far, _TRIED).round().astype(int)).tolist()
    return 2 * sum(map(is_slice, tried)) > len(tried)


def _difference(one: np.ndarray, other: np.ndarray) -> float:
    """From 0 for equal pictures to 1 for masks that do not overlap, whatever their areas."""
    return float(np.abs(one - other).sum() / max((np.abs(one) + np.abs(other)).sum(), 1e-30))
