"""Writes an image's features as an h5 file in the layout of TRIDENT's."""

import hashlib
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gigatrain.features.spool import Spool
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.text import printable, replacing

_RECORD = "gigatrain"  # the file's attribute that says what it was made from
_PIECE = 2**24  # bytes that are read at once
_NOMINAL = 1.25  # scanners' "20×" and "40×" lie within this factor of 0.5 and 0.25 µm


@dataclass
class Embedding:
    spool: Spool
    pyramid: Pyramid
    patch: int  # pixels a side, at the encoder's resolution
    steps: list[float]  # level-0 pixels for each of those, along y and x
    encoder: str
    pooled: np.ndarray | None = None


def _magnification(pyramid: Pyramid) -> float:
    """Of level 0, where 20 stands for 0.5 µm a pixel. NaN if the resolution is unknown."""
    if not pyramid.spacing:
        return math.nan
    exact = 10 / (1000 * pyramid.spacing[-1])
    nominal = 20 * 2.0 ** round(math.log2(exact / 20))
    return nominal if max(exact / nominal, nominal / exact) < _NOMINAL else exact


def _plain(number: float) -> float:
    return int(number) if number.is_integer() else number


def _write_patches(file: h5py.File, found: Embedding, name: str) -> None:
    spool, done = found.spool, 0
    features = file.create_dataset("features", (spool.count, spool.width), np.float32)
    coords = file.create_dataset("coords", (spool.count, 2), np.int64)
    for places, vectors in spool.pieces():
        cells = np.stack(np.unravel_index(places, spool.mask.shape), 1)
        corners = np.rint(cells * found.patch * np.array(found.steps))
        features[done : done + len(places)] = vectors
        coords[done : done + len(places)] = corners[:, ::-1].astype(np.int64)
        done += len(places)
    side, magnification = round(found.patch * found.steps[-1]), _magnification(found.pyramid)
    height, width = found.pyramid.levels[0].shape[1:]
    features.attrs.update(name=name, encoder=printable(found.encoder))
    coords.attrs.update(
        patch_size=found.patch,
        patch_size_level0=side,
        level0_magnification=_plain(magnification),
        target_magnification=_plain(magnification * found.patch / max(side, 1)),
        overlap=0,
        name=name,
        level0_width=width,
        level0_height=height,
    )


def write_features(path: Path, found: Embedding, record: dict[str, Any]) -> None:
    """The file appears only once it is complete. Of a volume, it has only the pooled vector."""
    # Through a Python file, so that a full disk is an ordinary OSError.
    with replacing(path) as partial, partial.open("w+b") as stream, h5py.File(stream, "w") as file:
        if found.spool.mask.ndim == 2:
            _write_patches(file, found, printable(path.stem))
        if found.pooled is not None:
            file["pooled"] = found.pooled.astype(np.float32)
        file.attrs[_RECORD] = json.dumps(record | {"content": _content(file)})


def _content(file: h5py.File) -> str:
    """A digest of every name, attribute and value in the file, except for its record."""
    digest, names = hashlib.sha256(), ["/"]
    file.visit(names.append)
    for name in names:
        part = file[name]
        attributes = {k: np.asarray(v).tolist() for k, v in part.attrs.items() if k != _RECORD}
        digest.update(repr((name, attributes)).encode())
        if isinstance(part, h5py.Dataset):
            digest.update(repr((part.shape, part.dtype.str)).encode())
        if isinstance(part, h5py.Dataset) and part.ndim and part.size:
            rows = max(_PIECE * len(part) // part.nbytes, 1)
            for first in range(0, len(part), rows):
                digest.update(part[first : first + rows].tobytes())
    return digest.hexdigest()[:32]


def read_record(path: Path) -> dict[str, Any] | None:
    """What `write_features` noted in the file. None if it is another program's, or damaged."""
    try:
        with h5py.File(path, "r", locking=False) as file:
            return json.loads(file.attrs[_RECORD])
    except (OSError, KeyError, ValueError, TypeError):
        return None


def is_as_written(path: Path) -> bool:
    """Whether the file is known to be unedited. It reads all of the file."""
    try:
        with h5py.File(path, "r", locking=False) as file:
            return json.loads(file.attrs[_RECORD])["content"] == _content(file)
    except (OSError, KeyError, ValueError, TypeError):
        return False
