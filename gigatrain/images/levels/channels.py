"""Several files as the channels of one image, on the grid of the first."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from gigatrain.errors import Error
from gigatrain.images.image import Image, Turned
from gigatrain.images.levels.hounsfield import AIR
from gigatrain.images.levels.orientation import check_turned_alike
from gigatrain.images.levels.pyramid import Pyramid, nearest_turn
from gigatrain.images.storage.blocks import Level
from gigatrain.images.views.spatial import Warped
from gigatrain.images.views.stacked import Stacked
from gigatrain.units import format_shape

_SAME_PLACE = 0.01  # voxels by which two grids may differ and still count as equal
_LEAST_COVER = 0.05  # a file that covers less of the first one is probably from another study
_PROBES = 16  # points along each axis at which two grids are compared


class _StackedLevel(Stacked, Level):
    def __init__(self, parts: Sequence[Image], stored: Sequence[Level]) -> None:
        super().__init__(parts)
        self._stored = stored

    def check(self, pixels: float) -> None:
        for level in self._stored:
            level.check(pixels / len(self._stored))


def stacked(files: Sequence[Pyramid], ct_channels: Collection[int] = ()) -> Pyramid:
    """Stack `files` as the channels of one pyramid, on the grid of the first.

    Outside a file's extent, `ct_channels` and CT files are filled with air, and others with 0.
    """
    first = files[0]
    if len(files) == 1:
        return first
    for file in files[1:]:
        check_turned_alike(first, file)
    stored = [file.levels[0] for file in files]
    parts: list[Image] = []
    for file in files:
        start = sum(part.shape[0] for part in parts)
        channels = range(start, start + file.levels[0].shape[0])
        fill = tuple(AIR if file.kind == "ct" or c in ct_channels else 0 for c in channels)
        parts.append(_on_grid(file, first, fill))
    levels = [_StackedLevel(parts, stored)]
    for coarser in zip(*(file.levels[1:] for file in files), strict=False):
        if len({level.shape[1:] for level in coarser}) > 1:
            break
        levels.append(_StackedLevel(coarser, coarser))
    return replace(first, levels=levels, display=None, parts=files)


def _on_grid(file: Pyramid, first: Pyramid, fill: tuple[float, ...]) -> Image:
    level, grid = file.levels[0], first.levels[0]
    extent, size = grid.shape[1:], level.shape[1:]
    if file.affine is None or first.affine is None:
        if size != extent or file.ijk != first.ijk:
            raise Error(
                f"{level._name} ({format_shape(size)}) and {grid._name} ({format_shape(extent)}) "
                "are channels of one image, and one has no position in space to match them by. "
                "Save them in one format, on one grid."
            )
        return level
    to_file = np.linalg.inv(file.affine) @ first.affine
    probes = np.stack(np.meshgrid(*(np.linspace(0, n - 1, _PROBES) for n in extent))).reshape(3, -1)
    places = to_file[:3, :3] @ probes + to_file[:3, 3:]
    order, flips = nearest_turn(np.linalg.inv(to_file)[:3, :3])
    turned = [
        size[k] - 1 - places[k] if flip else places[k] for k, flip in zip(order, flips, strict=True)
    ]
    if (same := Turned(level, order, flips)).shape[1:] == extent and abs(
        turned - probes
    ).max() < _SAME_PLACE:
        return same
    inside = ((places > -1) & (places < np.array(size)[:, None])).all(0).mean()
    if inside < _LEAST_COVER:
        raise Error(
            f"{level._name} covers only {inside:.0%} of {grid._name}. Check that they are of one "
            "study and are registered, or list the smaller first in data.image."
        )
    centre = to_file[:3] @ [*((n - 1) / 2 for n in extent), 1]
    return Warped(level, to_file[:3, :3], False, fill, extent, centre.tolist())
