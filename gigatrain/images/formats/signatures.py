"""Recognises formats by their first bytes, without importing any decoder."""

import re
import zlib
from pathlib import Path
from typing import Any

from gigatrain.text import natural

# How each format's files start, in the order in which they are tried.
SIGNATURES = {
    # Before TIFF, since a DICOM file's preamble may be a TIFF header.
    "dicom": rb".{128}DICM|[\x02\x08]\0[\0-\x18]\0(?:[A-Z]{2}|.\0\0\0)|\0\x08\0[\0-\x18][A-Z]{2}",
    "tiff": rb"II[*+]\0|MM\0[*+]",
    "png": rb"\x89PNG\r\n",
    "picture": rb"\xff\xd8\xff|BM.{4}\0{4}|GIF8[79]a|RIFF.{4}WEBP|\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "pnm": rb"P[2356]\s+[#\d]",
    "nifti": rb".{344}n[+i]1\0|.{4}n[+i]2\0",
    "nrrd": rb"NRRD000",
    "metaimage": rb"(?:\w+ *=[^\n]*\n)*(?:ObjectType *= *Image|NDims *=)",
    "npy": rb"\x93NUMPY",
    "openslide": rb"\[(?:Uncompressed )?Virtual Microscope Specimen|ZISRAWFILE",
}
_BY_OPENSLIDE = ".mrxs", ".svslide"  # by signature, these are a JPEG preview and a database
_ZARR = "zarr.json", ".zarray", ".zgroup"
_NDPI_TAG = (65420).to_bytes(2, "little")  # every page of a Hamamatsu slide has it


def formats_of(file: Path) -> list[str]:
    """The formats that a file may have, by its first bytes."""
    if file.suffix.lower() in _BY_OPENSLIDE:
        return ["openslide"]
    with file.open("rb") as stream:
        head = stream.read(4096)
    names = list(SIGNATURES)
    if head.startswith(b"\x1f\x8b"):
        try:
            head, names = zlib.decompressobj(31).decompress(head, 512), ["nifti"]
        except zlib.error:
            return []
    return [name for name in names if re.match(SIGNATURES[name], head, re.DOTALL)]


def tiff_options(file: Path) -> dict[str, Any]:
    """The arguments that `tifffile.TiffFile` needs to open the file, whatever its name.

    An NDPI slide has the header of a 32-bit TIFF, but 64-bit offsets. That matters from 4 GiB on,
    and tifffile expects it only of a file whose name ends in `.ndpi`.
    """
    with file.open("rb") as stream:
        head, size = stream.read(12), file.stat().st_size
        first_page = int.from_bytes(head[4:], "little")
        if head[:4] != b"II*\0" or size < 2**32 or first_page >= size:
            return {}
        stream.seek(first_page)
        entries = stream.read(12 * int.from_bytes(stream.read(2), "little"))
    tags = (entries[at : at + 2] for at in range(0, len(entries), 12))
    return {"is_ndpi": True} if _NDPI_TAG in tags else {}


def files_in(folder: Path) -> list[Path]:
    """The files that are not hidden, in natural order: `2` before `10`."""
    files = (path for path in folder.iterdir() if path.is_file() and path.name[0] != ".")
    return sorted(files, key=lambda path: natural(path.name))


def is_zarr(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _ZARR)
