"""An image's files, patient ID and digests, which reveal duplicates and changes."""

import hashlib
import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from gigatrain.images.formats.signatures import files_in, formats_of, is_zarr
from gigatrain.images.image import Image
from gigatrain.images.storage.blocks import Level
from gigatrain.images.storage.stored import derived

_HEADER = 2**16  # bytes that are searched for the names of data files
_BLOCKS, _BLOCK = 64, 4096  # a large image is sampled in this many blocks of this many bytes
_STAMPED_WHOLE = 64 * 2**20  # bytes
_HASHED_WHOLE = 2**22  # values; of a larger image, only some windows are hashed
_WINDOW, _TRIED, _HASHED = 64, 64, 4  # the side of a window, and how many are tried and hashed
_DETAILED = 16  # distinct values in a window that shows more than background
_DICOM_SLIDE = b"1.2.840.10008.5.1.4.1.1.77.1.6"  # the SOP class
# For each format, a pattern for the header lines that name another file.
_DATA_FILE = {
    "nrrd": rb"(?mi)^data ?file: *(.+?)\s*$",
    "metaimage": rb"(?m)^ElementDataFile *= *(.+?)\s*$",
    "openslide": rb"(?m)^(?:Image|Map|Optimisation)File[^=\n]*= *(.+?)\s*$",
}


def files_of(path: Path) -> list[Path]:
    """The files that an image or a mask is read from, in a fixed order. Empty if it is missing."""
    if path.is_dir():
        if is_zarr(path):
            return sorted(p for p in path.rglob("*") if p.is_file() and p.name != ".DS_Store")
        files = [file for file in files_in(path) if formats_of(file)]
        return files_of(files[0]) if len(files) == 1 else files
    if not path.is_file():
        return []
    formats = formats_of(path)
    with path.open("rb") as stream:
        head = stream.read(_HEADER)
    if "dicom" in formats and _DICOM_SLIDE in head[:1024]:
        return _same_series(path)
    beside = [
        path.parent / os.fsdecode(name)
        for kind in formats
        if kind in _DATA_FILE
        for name in re.findall(_DATA_FILE[kind], head)
    ]
    if "nifti" in formats and ".hdr" in path.name:
        beside.append(path.with_name(".img".join(path.name.rsplit(".hdr", 1))))
    if path.suffix.lower() == ".mrxs":
        beside += sorted(path.with_suffix("").glob("[!.]*"))
    return [path, *filter(os.path.isfile, beside)]


def _same_series(path: Path) -> list[Path]:
    """All files of the DICOM slide that `path` belongs to."""
    series = _tag(path, "SeriesInstanceUID")
    files = files_in(path.parent) if series else []
    return [file for file in files if _tag(file, "SeriesInstanceUID") == series] or [path]


def _tag(file: Path, name: str) -> str:
    """A DICOM tag's value. It is empty for a damaged file, which is reported when it is opened."""
    with suppress(Exception):
        if "dicom" in formats_of(file):
            import pydicom

            tags = pydicom.dcmread(file, stop_before_pixels=True, force=True, specific_tags=[name])
            return str(tags.get(name) or "")
    return ""


def dicom_patient(path: Path) -> str:
    """The PatientID of a DICOM file or series. It must never reach an output."""
    files = files_in(path) if path.is_dir() else [path]
    first = next((file for file in files if "dicom" in formats_of(file)), None)
    return _tag(first, "PatientID") if first else ""


def _digest(parts: Iterable[object]) -> str:
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:32]


def _content(path: Path, files: list[Path], whole_up_to: float) -> str:
    sizes = [file.stat().st_size for file in files]
    # A Zarr chunk's file name gives its position in the array.
    names = [str(file.relative_to(path)) for file in files] if is_zarr(path) else []
    digest = hashlib.sha256(repr((sizes, names)).encode())
    if sum(sizes) <= whole_up_to:
        for file in files:
            with file.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
        return digest.hexdigest()[:32]
    chosen = list(zip(files, sizes, strict=True))[:: math.ceil(len(files) / _BLOCKS)]
    steps = max(_BLOCKS // len(chosen), 2)
    for file, size in chosen:
        with file.open("rb", buffering=0) as stream:
            for step in range(steps + 1):
                stream.seek(max(size - _BLOCK, 0) * step // steps)
                digest.update(stream.read(_BLOCK))
    return digest.hexdigest()[:32]


class Stamp(NamedTuple):
    """An image's state at one time. It is stored in files, so its meaning must not change."""

    status: str  # digest of sizes and times; while it is equal, the content is not read again
    content: str  # digest of the bytes, or of a sample of them
    modified: str  # digest of the times alone, set only if the content was sampled

    def compare(self, other: "Stamp") -> Literal["same", "changed", "unsure"]:
        """Compare two stamps. A large image with a new time but an equal sample is "unsure"."""
        if self.content != other.content:
            return "changed"
        return "same" if self.modified == other.modified else "unsure"


def stamp(path: Path, before: Stamp | None = None, exact: bool = False) -> Stamp:
    """The image's current stamp, empty if it is unreadable. Up to 64 MiB, all bytes are hashed."""
    with suppress(OSError):
        if files := files_of(path):
            stats = [file.stat() for file in files]
            status = _digest((s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for s in stats)
            if before and before.status == status:
                return before
            limit = math.inf if exact else _STAMPED_WHOLE
            sampled = sum(s.st_size for s in stats) > limit
            modified = _digest(int(s.st_mtime) for s in stats) if sampled else ""
            return Stamp(status, _content(path, files, limit), modified)
    return Stamp("", "", "")


def _windows(image: Image) -> Iterator[np.ndarray]:
    """Yield windows on a regular grid, in a fixed order that is spread over the image."""
    extent = image.shape[1:]
    cells = round(_TRIED ** (1 / len(extent)))  # along each axis
    for number in range(_TRIED):
        place = np.unravel_index((27 * number + 27) % _TRIED, [cells] * len(extent))
        centres = ((2 * k + 1) * size // (2 * cells) for k, size in zip(place, extent, strict=True))
        starts = (max(centre - _WINDOW // 2, 0) for centre in centres)
        yield image[:, *(slice(start, start + _WINDOW) for start in starts)]


def pixel_digest(image: Image, path: Path) -> str:
    """A digest that is equal for images with the same pixels, in any format and number type.

    It is empty for a blank image, which never counts as a duplicate. A large image is identified
    by its size and a few windows with detail, or else by the bytes at `path`. Runs store these
    digests, so they must not change.
    """
    if not isinstance(image, Level) or image.cache_key is None:
        return _pixel_digest(image, path)

    def compute(whole: Image) -> np.ndarray:
        return np.frombuffer(_pixel_digest(whole, path).ljust(32).encode(), np.uint8)

    return (
        derived(image, "digest", (32,), np.uint8, compute)
        .read(((0, 32),))
        .tobytes()
        .decode()
        .strip()
    )


def _pixel_digest(image: Image, path: Path) -> str:
    if math.prod(image.shape) <= _HASHED_WHOLE:
        parts = [image[:]]
        pixels = parts[0].reshape(image.shape[0], -1)
        if pixels.shape[1] > 1 and (pixels == pixels[:, :1]).all():
            return ""
    else:
        detailed = (window for window in _windows(image) if len(np.unique(window)) >= _DETAILED)
        if not (parts := list(itertools.islice(detailed, _HASHED))):
            return stamp(path).content
    digest = hashlib.sha256(repr(image.shape[1:]).encode())
    for values in parts:
        grey = (values == values[:1]).all()  # it may have been saved as RGB
        digest.update((values[:1] if grey else values).astype("<f4").tobytes())
    return digest.hexdigest()[:32]
