"""Masks that store each structure separately: DICOM SEG, RTSTRUCT, or a file per organ.

They are painted once into a label volume on the image's grid, which is kept in the disk cache.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from gigatrain.images.formats.signatures import files_in, formats_of, is_zarr
from gigatrain.images.identity import files_of
from gigatrain.images.image import Image
from gigatrain.images.levels.orientation import is_open
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.masks.options import MaskOptions
from gigatrain.images.masks.painting import painting_order
from gigatrain.images.masks.placing import affines_disagree
from gigatrain.images.masks.readings import on_qform, only_fit, same_pixels
from gigatrain.images.masks.structures.organs import Organs
from gigatrain.images.masks.structures.source import Structures
from gigatrain.images.regions import slabs
from gigatrain.images.storage.arrays import OnDisk
from gigatrain.images.storage.stored import ArrayLevel, Decoded


def read_structures(path: Path) -> Structures | None:
    """Open a mask of separate structures. Returns None for other masks and unreadable files."""
    try:
        files = files_in(path) if path.is_dir() and not is_zarr(path) else [path]
        kinds = {file: formats_of(file) for file in files}
    except OSError:
        return None
    organs = [file for file in files if {"nifti", "nrrd", "metaimage"} & set(kinds[file])]
    if path.is_dir() and organs:
        return Organs(path, organs)
    if len(dicoms := [file for file in files if "dicom" in kinds[file]]) != 1:
        return None
    from gigatrain.images.masks.structures import dicom

    return dicom.read(dicoms[0])


def painted(
    structures: Structures, pyramid: Pyramid, lines: Mapping[int, int], options: MaskOptions
) -> Image:
    """A label image on level 0 that holds the 1-based index of the topmost structure.

    `lines` maps the index of each structure to paint to its line in data.labels.
    """
    if not (structures.has_positions and is_open(pyramid) and affines_disagree(pyramid, None)):
        return _cached(structures, pyramid, lines, options)

    def tried(image: Pyramid) -> Image:
        labels = _cached(structures, image, lines, options)
        labels[0, 0, 0, 0]  # the first read paints it, and raises if it does not fit
        return labels

    readings = {"sform": partial(tried, pyramid), "qform": partial(tried, on_qform(pyramid))}
    return only_fit(readings, "data.orientation", structures.path, pyramid, same_pixels)


def _cached(
    structures: Structures, pyramid: Pyramid, lines: Mapping[int, int], options: MaskOptions
) -> Image:
    extent, dtype = pyramid.levels[0].shape[1:], np.min_scalar_type(len(structures.segments))
    write = partial(_paint, structures, pyramid, lines, options, dtype)
    array = Decoded.of(structures.path, extent, dtype, write, files_of(structures.path))
    grid = None if pyramid.affine is None else pyramid.affine.tobytes()
    depends_on = grid, pyramid.levels[0]._name, pyramid.orientation, repr(options), *lines.items()
    return ArrayLevel(
        structures.path, replace(array, key=(*array.key, *depends_on)), range(len(extent))
    )


def _paint(
    structures: Structures,
    pyramid: Pyramid,
    lines: Mapping[int, int],
    options: MaskOptions,
    dtype: np.dtype,
    out: BinaryIO,
) -> None:
    sizes = [0] * len(structures.segments)
    for number, _, inside in structures.pieces(pyramid, lines.keys(), options):
        sizes[number] += int(np.count_nonzero(inside))
    order = painting_order(sizes, [lines.get(k, 0) for k in range(len(sizes))], options)
    heights = np.zeros(len(structures.segments) + 1, int)
    heights[[number + 1 for number in order]] = range(1, len(order) + 1)
    canvas = OnDisk((1, *pyramid.levels[0].shape[1:]), dtype)
    for number, region, inside in structures.pieces(pyramid, order, options):
        if inside.any():
            values = canvas._read(region)[0]
            below = values[inside]
            values[inside] = np.where(heights[below] < heights[number + 1], number + 1, below)
            canvas.write(region, values)
    for region in slabs(canvas.shape[1:]):
        out.write(canvas._read(region).tobytes())
