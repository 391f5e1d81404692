"""Tells a file's scan and its downsampled copies from its other pictures."""

import re
from collections.abc import Sequence

import numpy as np

from gigatrain.errors import Error
from gigatrain.images.storage.blocks import Level

_PREVIEW = re.compile(r"(^|[\s#-])(label|macro|map|overview|preview|thumbnail)( image)?$", re.I)
_WINDOW, _CELLS = 1024, 8  # the side of a compared window, in fine pixels and in cells
_CELL_TOLERANCE = 0.15  # the share of the value range by which a cell may differ


def is_preview(name: str | None) -> bool:
    """Whether scanners or Bio-Formats give this name to a label or overview picture."""
    return bool(_PREVIEW.search((name or "").strip()))


def several_scenes(path: object, count: int, advice: str) -> Error:
    return Error(f"{path} holds {count} separate images, such as scanned regions. {advice}")


def same_scene(fine: Level, coarse: Level, steps: Sequence[float]) -> bool:
    """Whether two levels look alike in three windows. `steps` is fine pixels per coarse pixel."""
    axes = zip(coarse.shape[1:], fine.shape[1:], steps, strict=True)
    sizes = [min(n, int(m / s)) for n, m, s in axes]
    sides = [max(min(int(_WINDOW / s), n), 1) for n, s in zip(sizes[-2:], steps[-2:], strict=True)]
    sides = [1] * (len(sizes) - 2) + sides
    places = {
        tuple(int(share * max(size - side, 0)) for size, side in zip(sizes, sides, strict=True))
        for share in (0.25, 0.5, 0.75)
    }
    cells = [max(side // _CELLS, 1) for side in sides]

    def means(level: Level, scale: Sequence[float], place: Sequence[int]) -> np.ndarray:
        edges = [
            np.rint(np.arange(at, at + side + 1, cell) * step).astype(int)
            for at, side, cell, step in zip(place, sides, cells, scale, strict=True)
        ]
        values = level[:, *(slice(e[0], e[-1]) for e in edges)].astype(np.float32)
        ends.extend([values.min(), values.max()])
        for axis, e in enumerate(edges, start=1):
            sums = np.add.reduceat(values, e[:-1] - e[0], axis)
            values = np.moveaxis(np.moveaxis(sums, axis, -1) / np.diff(e), -1, axis)
        return values

    # 8-bit pictures are compared on their full range, so that noise in bare glass does not count.
    ends: list[float] = [0, 255] if fine.dtype == np.uint8 else []
    gaps = [np.abs(means(fine, steps, p) - means(coarse, [1] * len(p), p)) for p in places]
    return not np.mean(np.array(gaps).max(1) > _CELL_TOLERANCE * (max(ends) - min(ends))) > 0.05
