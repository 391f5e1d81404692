"""NRRD, with its header attached or not. Axes are Z, Y, X."""

from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import nrrd
import numpy as np

from gigatrain.errors import Error
from gigatrain.images.formats._volumes import affine_of, millimetres, single_level, voxels
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.storage.blocks import check_piece_size, unsupported
from gigatrain.images.storage.stored import ArrayLevel, Decoded

_CODECS = {"raw": None, "gz": "gzip", "gzip": "gzip", "bz2": "bzip2", "bzip2": "bzip2"}
_SPACES = {"ras": (1, 1, 1), "las": (-1, 1, 1), "lps": (-1, -1, 1)}  # the signs that give RAS


def _from_text(path: Path, out: BinaryIO) -> None:
    out.write(nrrd.read(str(path), index_order="C")[0].tobytes())


def read(path: Path) -> Pyramid:
    with path.open("rb") as stream:
        header: dict[str, Any] = nrrd.read_header(stream)
        start = stream.tell()
    # The standard allows each field name with or without spaces.
    header = {name.replace(" ", ""): value for name, value in header.items()}
    shape = [int(size) for size in header["sizes"][::-1]]
    dtype = nrrd.reader._determine_datatype(header)
    data = path
    if name := header.get("datafile"):
        if name.startswith("LIST") or "%" in name:
            raise Error(f"{path} keeps its pixels in several files. Save it as one .nrrd.")
        data, start = path.parent / name, 0
    with data.open("rb") as stream:
        stream.seek(start)
        for _ in zip(range(header.get("lineskip", 0)), stream, strict=False):
            pass
        start = stream.tell()
    if (encoding := header["encoding"].lower()) in _CODECS:
        array = voxels(data, _CODECS[encoding], start, shape, dtype, header.get("byteskip", 0))
    elif encoding not in ("ascii", "text", "txt"):
        raise unsupported(path, f"its encoding is {encoding}", "Save it as raw or gzip.")
    else:
        check_piece_size(path, shape, dtype.itemsize)
        array = Decoded.of(path, shape, dtype, partial(_from_text, path.resolve()), [data])

    directions = header.get("spacedirections")
    if directions is not None:
        directions = list(directions)[::-1]
        spatial = [k for k, d in enumerate(directions) if d is not None and np.isfinite(d).all()]
    else:
        kinds = header.get("kinds", ["domain"] * len(shape))[::-1]
        spatial = [k for k, kind in enumerate(kinds) if kind in ("domain", "space", "???", "none")]
    spatial = spatial[-3:]
    level = ArrayLevel(path, array, spatial)
    # `units` lists a unit for each array axis, and `space units` for each axis of space.
    axis_units = [(header.get("units", [])[::-1] + [""] * len(shape))[axis] for axis in spatial]
    if directions is None:
        if (spacings := header.get("spacings")) is None:
            return single_level(level, None, None)
        names = (
            axis_units
            if any(axis_units)
            else header.get("spaceunits", axis_units)[::-1][: len(axis_units)]
        )
        unit, known = millimetres(names)
        return single_level(level, spacings[::-1][spatial] * unit if known else None, None)
    steps, affine = np.array([directions[axis] for axis in spatial]), None
    unit, known = millimetres(header.get("spaceunits", axis_units[::-1]))
    unit = np.resize(unit, steps.shape[1])
    steps = steps * unit
    space = header.get("space", "").lower()
    signs = _SPACES.get(space) or _SPACES.get("".join(word[:1] for word in space.split("-")))
    if signs and steps.shape == (3, 3):
        affine = affine_of(steps * signs, header.get("spaceorigin", np.zeros(3)) * unit * signs)
    return single_level(level, np.linalg.norm(steps, axis=1) if known else None, affine)
