"""MetaImage: .mha, and .mhd beside its pixels. Axes are Z, Y, X."""

from pathlib import Path

import numpy as np

from gigatrain.errors import Error
from gigatrain.images.formats._volumes import LPS, affine_of, millimetres, single_level, voxels
from gigatrain.images.levels.pyramid import Kind, Pyramid
from gigatrain.images.storage.blocks import damaged
from gigatrain.images.storage.stored import ArrayLevel

_TYPES = {"CHAR": "i1", "SHORT": "i2", "INT": "i4", "LONG": "i4", "LONG_LONG": "i8"}
_TYPES |= {f"U{name}": f"u{code[1]}" for name, code in _TYPES.items()}
_TYPES |= {"FLOAT": "f4", "DOUBLE": "f8"}
_LONGEST_LINE = 2**16


def read(path: Path) -> Pyramid:
    header: dict[str, str] = {}
    with path.open("rb") as stream:
        while "ElementDataFile" not in header:
            if not (line := stream.readline(_LONGEST_LINE)):
                raise damaged(path, "its header breaks off")
            key, _, value = line.decode(errors="replace").partition("=")
            header[key.strip()] = value.strip()
        start = stream.tell()

    def numbers(*names: str) -> np.ndarray | None:
        arrays = (np.array(header[name].split(), float) for name in names if name in header)
        return next(arrays, None)

    def true(*names: str) -> bool:
        return any(header.get(name, "").lower() in ("true", "1") for name in names)

    data, name = path, header["ElementDataFile"]
    if name.startswith("LIST") or "%" in name or header.get("BinaryData", "").lower() == "false":
        raise Error(f"{path} keeps its pixels as text or in several files. Save it as one .mha.")
    if name.upper() != "LOCAL":
        data, start = path.parent / name, 0
    shape = [int(size) for size in header["DimSize"].split()][::-1]
    axes, rank = len(shape), min(len(shape), 3)
    order = ">" if true("BinaryDataByteOrderMSB", "ElementByteOrderMSB") else "<"
    dtype = order + _TYPES[header["ElementType"].removeprefix("MET_").removesuffix("_ARRAY")]
    shape.append(int(header.get("ElementNumberOfChannels", 1)))
    if true("CompressedData"):
        if start + int(header.get("CompressedDataSize", 0)) > data.stat().st_size:
            raise damaged(data, "the compressed pixels break off")
        array = voxels(data, "zlib", start, shape, dtype)
    else:
        array = voxels(data, None, start, shape, dtype, int(header.get("HeaderSize", 0)))
    level = ArrayLevel(path, array, range(axes - rank, axes))

    spacing = numbers("ElementSpacing", "ElementSize")
    if spacing is None:
        return single_level(level, None, None)
    (unit,), known = millimetres([header.get("DistanceUnits", "").strip("?")])
    spacing, affine = spacing[:rank][::-1] * unit, None
    if rank == 3:
        matrix = numbers("TransformMatrix", "Orientation", "Rotation")
        rows = np.eye(3) if matrix is None else matrix.reshape(axes, axes)[:3, :3]
        origin = numbers("Offset", "Position", "Origin")
        first = 0 if origin is None else origin[:3] * unit
        affine = LPS @ affine_of(rows[::-1] * spacing[:, None], first)
    modality = header.get("Modality", "").removeprefix("MET_MOD_") or None
    kind: Kind = "ct" if modality == "CT" else "volume"
    pyramid = single_level(level, spacing if known else None, affine, kind)
    pyramid.modality = modality
    return pyramid
