"""Writes an image's features as an h5 file in the layout of TRIDENT's."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import PIL.Image

from gigatrain.features.spool import Spool
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.text import printable

_RECORD = "gigatrain"  # the file's attribute that says what it was made from
_NOMINAL = 1.25  # scanners' "20×" and "40×" lie within this factor of 0.5 and 0.25 µm


@dataclass
class Embedding:
    spool: Spool
    pyramid: Pyramid
    patch: int  # pixels a side, at the encoder's resolution
    steps: list[float]  # level-0 pixels for each of those, along y and x
    encoder: str
    pooled: np.ndarray | None = None
    draw: Callable[[], PIL.Image.Image] | None = None  # makes a picture of the kept patches


def _magnification(pyramid: Pyramid) -> float:
    """The magnification of level 0, with 20 for 0.5 µm a pixel. NaN if that is unknown."""
    if not pyramid.spacing:
        return math.nan
    exact = 10 / (1000 * pyramid.spacing[-1])
    nominal = 20 * 2.0 ** round(math.log2(exact / 20))
    return nominal if max(exact / nominal, nominal / exact) < _NOMINAL else exact


def _plain(number: float) -> float:
    return int(number) if number.is_integer() else number


def _write_patches(file: h5py.File, embedding: Embedding, name: str) -> None:
    spool, done = embedding.spool, 0
    features = file.create_dataset("features", (spool.count, spool.width), np.float32)
    coords = file.create_dataset("coords", (spool.count, 2), np.int64)
    for places, vectors in spool.pieces():
        cells = np.stack(np.unravel_index(places, spool.mask.shape), 1)
        corners = np.rint(cells * embedding.patch * np.array(embedding.steps))
        features[done : done + len(places)] = vectors
        coords[done : done + len(places)] = corners[:, ::-1].astype(np.int64)
        done += len(places)
    side, magnification = (
        round(embedding.patch * embedding.steps[-1]),
        _magnification(embedding.pyramid),
    )
    height, width = embedding.pyramid.levels[0].shape[1:]
    features.attrs.update(name=name, encoder=printable(embedding.encoder))
    coords.attrs.update(
        patch_size=embedding.patch,
        patch_size_level0=side,
        level0_magnification=_plain(magnification),
        target_magnification=_plain(magnification * embedding.patch / max(side, 1)),
        overlap=0,
        name=name,
        level0_width=width,
        level0_height=height,
    )


def write_features(path: Path, name: str, embedding: Embedding, record: dict[str, Any]) -> None:
    """Write the features of the image `name`. A volume's file has only the pooled vector."""
    # Through a Python file, so that a full disk is an ordinary OSError.
    with path.open("w+b") as stream, h5py.File(stream, "w") as file:
        if embedding.spool.mask.ndim == 2:
            _write_patches(file, embedding, printable(name))
        if embedding.pooled is not None:
            file["pooled"] = embedding.pooled.astype(np.float32)
        file.attrs[_RECORD] = json.dumps(record)


def read_record(path: Path) -> dict[str, Any] | None:
    """The record that `write_features` stored. None if the file is foreign or damaged."""
    try:
        with h5py.File(path, "r", locking=False) as file:
            return json.loads(file.attrs[_RECORD])
    except (OSError, KeyError, ValueError, TypeError):
        return None
