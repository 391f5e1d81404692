"""NIfTI, and Slicer's segmentation NRRD: a header, then gzipped voxels with i running fastest."""

import gzip
import io
import math
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from gigatrain.images.image import Image
from gigatrain.images.regions import blocks_in, corner
from gigatrain.images.storage.spool import spool_beside
from gigatrain.images.storage.stored import working_dtype
from gigatrain.images.writers.colours import class_colour
from gigatrain.text import replacing

_SLAB_BYTES = 2**24
_NIFTI1_SIDE = 2**15 - 1
_RAS_TO_LPS = np.diag([-1, -1, 1, 1])


def write_nifti(
    path: Path,
    image: Image,
    affine: np.ndarray,
    reverse: bool,
    fields: dict[str, Any] | None = None,
) -> None:
    """Write a volume as .nii.gz, with several channels along the fourth dimension.

    Args:
        affine: 4×4, from a voxel's index, in the order of the image's axes, to RAS millimetres.
        reverse: whether the file's i, j, k are the image's axes backwards, or else in order.
        fields: header fields of a NIfTI on the same grid. They take the place of `affine`, so
            that every reader puts the two files in one place, whichever affine it prefers.
    """
    import nibabel

    sizes, affine = _file_grid(image, affine, reverse)
    channels = image.shape[0]
    dtype = working_dtype(image.dtype)
    header: Any = (
        nibabel.Nifti2Header() if max(image.shape) > _NIFTI1_SIDE else nibabel.Nifti1Header()
    )
    header.set_data_shape((*sizes, channels) if channels > 1 else sizes)
    header.set_data_dtype(dtype)
    header.set_sform(affine, "scanner")
    header.set_qform(affine, "scanner")
    header.set_xyzt_units("mm")
    for name, value in (fields or {}).items():
        header[name] = value
    start = io.BytesIO()
    header.write_to(start)
    with (
        replacing(path) as partial,
        spool_beside(path) as spool,
        partial.open("wb") as file,
        _gzipped(file) as stream,
    ):
        stream.write(start.getvalue().ljust(header.get_data_offset(), b"\0"))
        # A read gives all channels, but the file holds one after the other.
        count = 0
        for _, slab in _slabs(image, reverse):
            stream.write(slab[0].astype(dtype, copy=False).tobytes())
            for channel in range(1, channels):
                spool[channel, count] = zlib.compress(slab[channel].astype(dtype).tobytes(), 1)
            count += 1
        for channel in range(1, channels):
            for position in range(count):
                stream.write(zlib.decompress(spool[channel, position]))


def write_seg_nrrd(
    path: Path,
    mask: Image,
    affine: np.ndarray,
    classes: Sequence[str],
    reverse: bool,
    values: Sequence[int] = (),
) -> None:
    """Write a segment for each class but the first. The geometry is as for `write_nifti`.

    `values` has the label value of each class. They are used if the format allows them: 0 for the
    background, and positive numbers for the rest. Otherwise the classes are numbered.
    A mask in layers keeps them.
    """
    from scipy import ndimage

    sizes, affine = _file_grid(mask, affine, reverse)
    layers = mask.shape[0]
    if not values or values[0] or min(values) < 0:
        values = range(len(classes))
    dtype = np.result_type(f"u{min(mask.dtype.itemsize, 2)}", np.min_scalar_type(max(values)))
    table = np.array(values, dtype.newbyteorder("<"))
    low, high = np.full((len(classes), 3), max(sizes)), np.full((len(classes), 3), -1)
    # The header gives each segment's extent, so the voxels wait until all have been seen.
    with replacing(path) as partial, tempfile.TemporaryFile(dir=path.parent) as voxels:
        with _gzipped(voxels) as stream:
            for origin, slab in _slabs(mask, reverse):
                if layers > 1:
                    slab = slab * np.arange(1, layers + 1, dtype=dtype).reshape(-1, 1, 1, 1)
                known = (slab > 0) & (slab < len(classes))
                labels = np.moveaxis(np.where(known, slab, 0), 0, -1).astype(dtype, order="C")
                stream.write(table[labels].tobytes())
                for label, box in enumerate(ndimage.find_objects(labels), start=1):
                    if box:
                        first, stop = np.array([(s.start, s.stop) for s in box[:3]]).T + origin
                        low[label] = np.minimum(low[label], first)
                        high[label] = np.maximum(high[label], stop - 1)
        low[high < 0] = 0  # Slicer's empty extent is 0 to -1
        extents = np.stack([low, high], -1)[:, ::-1].reshape(-1, 6)
        lines = _nrrd_fields(sizes, layers, dtype, _RAS_TO_LPS @ affine)
        for label in range(1, len(classes)):
            layer = label - 1 if layers > 1 else 0
            lines += _segment_fields(label, values[label], layer, classes[label], extents[label])
        with partial.open("wb") as file:
            file.write(("\n".join(lines) + "\n\n").encode(errors="replace"))
            voxels.seek(0)
            shutil.copyfileobj(voxels, file)


def _file_grid(image: Image, affine: Any, reverse: bool) -> tuple[tuple[int, ...], np.ndarray]:
    """The volume's sizes and affine in the file's axis order i, j, k."""
    assert len(image.shape) == 4, "only volumes have an affine"
    axes = [2, 1, 0] if reverse else [0, 1, 2]
    return tuple(image.shape[1 + axis] for axis in axes), np.array(affine, float)[:, [*axes, 3]]


def _slabs(image: Image, reverse: bool) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
    """Yield the file's parts in order, each as its corner (k, j, i) and an array (C, k, j, i)."""
    sizes = image.shape[1:] if reverse else image.shape[:0:-1]
    voxels = _SLAB_BYTES // (image.shape[0] * image.dtype.itemsize)
    block = [max(1, voxels // math.prod(sizes[axis + 1 :])) for axis in range(3)]
    for _, part in blocks_in(tuple((0, size) for size in sizes), block):
        values = image._read(part) if reverse else image._read(part[::-1]).transpose(0, 3, 2, 1)
        yield corner(part), values


def _gzipped(file: IO[bytes]) -> gzip.GzipFile:
    """A gzip stream without a name or a time, so that equal results give equal files."""
    return gzip.GzipFile("", "wb", compresslevel=3, fileobj=file, mtime=0)


def _nrrd_fields(
    sizes: Sequence[int], layers: int, dtype: np.dtype, to_lps: np.ndarray
) -> list[str]:
    *directions, origin = (f"({','.join(map(repr, column))})" for column in to_lps[:3].T.tolist())
    kinds = ["domain"] * 3
    if layers > 1:
        sizes, directions, kinds = [layers, *sizes], ["none", *directions], ["list", *kinds]
    return [
        "NRRD0004",
        f"type: {dtype.name}",
        f"dimension: {len(sizes)}",
        "space: left-posterior-superior",
        f"sizes: {' '.join(map(str, sizes))}",
        f"space directions: {' '.join(directions)}",
        f"kinds: {' '.join(kinds)}",
        "endian: little",
        "encoding: gzip",
        f"space origin: {origin}",
        "Segmentation_ContainedRepresentationNames:=Binary labelmap|",
        "Segmentation_MasterRepresentation:=Binary labelmap",
        "Segmentation_ReferenceImageExtentOffset:=0 0 0",
    ]


def _segment_fields(label: int, value: int, layer: int, name: str, extent: np.ndarray) -> list[str]:
    fields = {
        "ID": f"Segment_{label}",
        # A line break would start a new field, and a backslash an escape.
        "Name": re.sub(r"[\0-\x1f\x7f]", " ", name).replace("\\", "\\\\"),
        "NameAutoGenerated": 0,
        "LabelValue": value,
        "Layer": layer,
        "Color": " ".join(f"{part / 255:.6g}" for part in class_colour(label)),
        "ColorAutoGenerated": 0,
        "Extent": " ".join(map(str, extent)),
    }
    return [f"Segment{label - 1}_{key}:={text}" for key, text in fields.items()]
