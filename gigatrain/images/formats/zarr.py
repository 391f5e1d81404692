"""OME-Zarr 0.4 and 0.5, and plain Zarr arrays."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from gigatrain.errors import Error
from gigatrain.images.formats._scenes import is_preview, several_scenes
from gigatrain.images.levels.pyramid import Pyramid, stated_factors
from gigatrain.images.regions import Region
from gigatrain.images.storage.blocks import File, check_piece_size
from gigatrain.images.storage.stored import ArrayLevel, guessed_spatial
from gigatrain.units import MILLIMETRES


def _open(path: Path) -> Any:
    return zarr.open(path, mode="r")


class _Chunks:
    def __init__(self, path: Path) -> None:
        self._file = File(path, _open)
        array = self._file.handle()
        self.shape, self.dtype = tuple(array.shape), np.dtype(array.dtype)
        self.chunks = tuple(array.chunks)
        check_piece_size(path, self.chunks, self.dtype.itemsize)

    def read(self, box: Region) -> np.ndarray:
        return self._file.handle()[tuple(slice(*span) for span in box)]


def _multiscales(group: Any) -> Any:
    attributes = dict(group.attrs)
    return attributes.get("ome", attributes).get("multiscales")


def _scale(owner: dict, rank: int) -> np.ndarray:
    steps = owner.get("coordinateTransformations", [])
    return math.prod((step["scale"] for step in steps if "scale" in step), start=np.ones(rank))


def _pyramid(name: Path, folder: Path, scales: dict) -> Pyramid:
    arrays = [_Chunks(folder / dataset["path"]) for dataset in scales["datasets"]]
    shape = arrays[0].shape
    axes = scales.get("axes") or "tczyx"[-len(shape) :]
    axes = [{"name": axis} if isinstance(axis, str) else axis for axis in axes]
    spatial = [
        k
        for k, axis in enumerate(axes)
        if axis.get("type") == "space" or axis["name"].lower() in ("x", "y", "z")
    ]
    if len(spatial) == 3 and shape[spatial[0]] == 1:
        spatial = spatial[1:]
    scale = _scale(scales["datasets"][0], len(shape)) * _scale(scales, len(shape))
    spacing = None
    if all(axes[k].get("unit") in MILLIMETRES for k in spatial):
        spacing = tuple(float(scale[k] * MILLIMETRES[axes[k]["unit"]]) for k in spatial)
    levels = [ArrayLevel(name, array, spatial) for array in arrays]
    finest = _scale(scales["datasets"][0], len(shape))
    factors = [
        stated_factors(
            levels[0].shape[1:],
            level.shape[1:],
            (_scale(dataset, len(shape))[spatial] / finest[spatial]).tolist(),
            [arrays[0].chunks[k] for k in spatial],
        )
        if finest[spatial].all()
        else None
        for level, dataset in zip(levels, scales["datasets"], strict=True)
    ]
    return Pyramid(levels, spacing, "slide" if len(spatial) == 2 else "volume", factors=factors)


def _only_scan(path: Path, group: Any) -> str:
    """bioformats2raw numbers a file's images, among which are its label and overview."""
    scans, number = [], 0
    while str(number) in group:
        scales = _multiscales(group[str(number)])
        if scales and not is_preview(scales[0].get("name")):
            scans.append(str(number))
        number += 1
    if len(scans) > 1:
        raise several_scenes(
            path, len(scans), f"Give the folder of each, such as {path / scans[0]}."
        )
    return scans[0] if scans else "0"


def read(path: Path) -> Pyramid:
    folder, node = path, _open(path)
    if isinstance(node, zarr.Group) and not _multiscales(node):
        names = [_only_scan(path, node)] if "0" in node else list(node.keys())
        if len(names) != 1:
            raise Error(
                f"{path} holds {len(names)} Zarr groups or arrays. Give the image's folder."
            )
        folder, node = path / names[0], node[names[0]]
    if isinstance(node, zarr.Array):
        spatial = guessed_spatial(node.shape)
        level = ArrayLevel(path, _Chunks(folder), spatial)
        return Pyramid([level], None, "slide" if len(spatial) == 2 else "volume")
    if not _multiscales(node):
        raise Error(f"{path} is a Zarr group with no image in it. Give the image's own folder.")
    return _pyramid(path, folder, _multiscales(node)[0])
