"""NIfTI-1 and NIfTI-2, gzipped or not. Axes stay I, J, K; any further ones are channels."""

import contextlib
import gzip
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from gigatrain.images.formats._volumes import single_level, voxels
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.storage.stored import ArrayLevel, Rescale

_MILLIMETRES = {1: 1000.0, 3: 1e-3}  # by unit code; an unknown unit counts as mm
_GEOMETRY_FIELDS = """qform_code quatern_b quatern_c quatern_d qoffset_x qoffset_y qoffset_z
sform_code srow_x srow_y srow_z""".split()


def _codec(path: Path) -> str | None:
    with path.open("rb") as stream:
        return "gzip" if stream.read(2) == b"\x1f\x8b" else None


def read(path: Path) -> Pyramid:
    with gzip.open(path) if _codec(path) else path.open("rb") as stream:
        head = stream.read(540)
    kind = nibabel.Nifti2Header if head[4:7] in (b"n+2", b"ni2") else nibabel.Nifti1Header
    header: Any = kind(head[: kind.sizeof_hdr], check=False)
    data, skip = path, int(header["vox_offset"])
    if header["magic"].item().startswith(b"ni"):  # the voxels are in a separate file
        data = path.with_name(".img".join(path.name.rsplit(".hdr", 1)))
    else:
        skip = max(skip, kind.single_vox_offset)
    shape, dtype = tuple(header.get_data_shape())[::-1], header.get_data_dtype()
    rank = min(len(shape), 3)
    spatial = [len(shape) - 1 - axis for axis in range(rank)]
    if dtype.names:  # RGB
        shape, dtype = (*shape, len(dtype.names)), dtype[0]
    array = voxels(data, _codec(data), 0, shape, dtype, skip)
    if header.get_slope_inter() in ((None, None), (1, 0)):
        level = ArrayLevel(path, array, spatial)
    else:
        level = ArrayLevel(path, array, spatial, Rescale(*header.get_slope_inter()), np.float32)

    unit = _MILLIMETRES.get(int(header["xyzt_units"]) & 7, 1.0)
    spacing, affine = np.abs(header["pixdim"][1 : rank + 1]).astype(float) * unit, None
    if header["sform_code"] or header["qform_code"]:
        header["pixdim"] = [-1 if header["pixdim"][0] < 0 else 1, *np.abs(header["pixdim"][1:])]
        affine = np.diag([unit, unit, unit, 1]) @ header.get_best_affine()
        steps = np.linalg.norm(affine[:3, :rank], axis=0)
        if steps.all() and not np.allclose(steps, spacing, rtol=1e-4, atol=0):
            spacing = steps
    pyramid = replace(single_level(level, spacing, affine), ijk=True)
    if header["sform_code"] and header["qform_code"]:
        with contextlib.suppress(ValueError):  # a quaternion that is no rotation
            qform = np.diag([unit, unit, unit, 1]) @ header.get_qform()
            pyramid.qform = single_level(level, None, qform).affine
    pyramid.nifti_fields = {name: header[name].tolist() for name in _GEOMETRY_FIELDS} | {
        "pixdim": [*header["pixdim"][:4].tolist(), 1, 1, 1, 1],
        "xyzt_units": int(header["xyzt_units"]) & 7,
    }
    return pyramid
