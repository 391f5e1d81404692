"""Exact polygons along the pixel edges of a label image.

Only the corners of outlines are collected, block by block. On every row and every column of the
grid, the corners of a class pair up in order into edges, so blocks leave no seams.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from gigatrain.images.image import Image
from gigatrain.images.regions import Region, blocks_in, corner

_BLOCK = 2048

# A corner turns around one of the four pixels that meet at (y, x), which `south` and `east` name.
# It is convex if that pixel is of its class.
_CORNER = np.dtype(
    [("label", "i4"), ("y", "i4"), ("x", "i4"), ("south", "?"), ("east", "?"), ("convex", "?")]
)


def find_corners(mask: Image, classes: int, step: int, limit: int) -> np.ndarray | None:
    """Find the outline corners of classes 1 and up, in every `step`-th pixel.

    Returns None if there are more than `limit`.
    """
    grid = tuple((0, -(-size // step) + 1) for size in mask.shape[1:])
    corners, count = [], 0
    for _, part in blocks_in(grid, [max(_BLOCK // step, 1)] * 2):
        pixels = _around(mask, part, step)
        pixels[(pixels < 0) | (pixels >= classes)] = 0
        if (own := corners_in(pixels, corner(part), limit - count)) is None:
            return None
        corners.append(own)
        count += len(own)
    return np.concatenate(corners)


def corners_in(pixels: np.ndarray, first: Sequence[int], limit: float) -> np.ndarray | None:
    """The corners between the `pixels` of one block, whose first grid point is `first`.

    Returns None if there are more than `limit`.
    """
    across, down = pixels[:, 1:] != pixels[:, :-1], pixels[1:] != pixels[:-1]
    turns = (across[1:] | across[:-1]) & (down[:, 1:] | down[:, :-1])
    if np.count_nonzero(turns) > limit:  # each is at least one corner
        return None
    y, x = np.divmod(np.flatnonzero(turns).astype(np.int32), turns.shape[1])
    four, corners = {(i, j): pixels[y + i, x + j] for i in (0, 1) for j in (0, 1)}, []
    for (south, east), pixel in four.items():
        beside, over = four[south, 1 - east], four[1 - south, east]
        apart = (pixel != beside) & (pixel != over)
        enclosed = apart & (beside == over) & (beside == four[1 - south, 1 - east])
        for convex, labels, chosen in (True, pixel, apart), (False, beside, enclosed):
            at = np.flatnonzero(chosen & (labels != 0))
            if (limit := limit - len(at)) < 0:
                return None
            fields = labels[at], y[at] + first[0], x[at] + first[1], south, east, convex
            corners.append(np.empty(len(at), _CORNER))
            for name, values in zip(_CORNER.names or (), fields, strict=True):
                corners[-1][name] = values
    return np.concatenate(corners)


def _around(mask: Image, part: Region, step: int) -> np.ndarray:
    """The sampled pixels on all sides of some grid points, with 0 beyond the image."""
    region, margins = [], []
    for (lo, hi), size in zip(part, mask.shape[1:], strict=True):
        first, stop = max(lo - 1, 0), min(hi, -(-size // step))
        region.append((first * step, (stop - 1) * step + 1))
        margins.append((first - (lo - 1), hi - stop))
    return np.pad(mask._read(tuple(region))[0, ::step, ::step], margins)


def polygons(corners: np.ndarray) -> Iterator[tuple[int, Iterator[np.ndarray]]]:
    """Yield valid polygons with their labels, in the order of those. Two labels may not touch.

    A polygon is a shell and then its holes, each an open ring of (x, y). Rings come one at a time,
    as a polygon may have a great many. Take all before the next polygon.
    """
    if not len(corners):
        return
    corners = corners[np.lexsort((corners["east"], corners["x"], corners["y"]))]
    x, y = corners["x"], corners["y"]
    # With the class on its right hand, a walk leaves these corners along the row.
    along_row = (corners["east"] == corners["south"]) == corners["convex"]
    following = np.empty(len(corners), np.int32)
    by_column = np.lexsort((corners["south"], y, x)).astype(np.int32)
    following[by_column[::2]], following[by_column[1::2]] = by_column[1::2], by_column[::2]
    following[along_row] = np.flatnonzero(along_row) ^ 1
    # Where pixels touch diagonally, two corners coincide. A ring that holds both touches itself,
    # which is invalid. Swapping their successors splits it into two rings that touch.
    ring = _walk(following)[0]
    twins = np.flatnonzero((x[1:] == x[:-1]) & (y[1:] == y[:-1]) & (ring[1:] == ring[:-1]))
    following[twins], following[twins + 1] = following[twins + 1], following[twins]
    ring, order = _walk(following)
    starts = np.append(0, np.cumsum(np.bincount(ring)))
    eastward = along_row[::2]
    ring_of_edge = np.where(eastward, ring[1::2], ring[::2])  # the ring of its end corner
    shells = _shells(x[::2].copy(), x[1::2].copy(), ring_of_edge, eastward)
    points = np.column_stack([x[order], y[order]])
    labels = corners["label"][order[starts[:-1]]]
    members = np.lexsort((shells != np.arange(len(shells)), shells, labels))
    for shell, group in itertools.groupby(members, shells.__getitem__):
        yield int(labels[shell]), (points[starts[i] : starts[i + 1]] for i in group)


def _walk(following: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The number of each corner's ring, and the corners in walking order, ring after ring."""
    rings, order = np.full_like(following, -1), np.empty_like(following)
    ring_of, visited, after = rings.data, order.data, following.data  # far quicker than arrays
    count = position = 0
    for at in range(len(following)):
        if ring_of[at] < 0:
            while ring_of[at] < 0:
                ring_of[at], visited[position] = count, at
                at, position = after[at], position + 1
            count += 1
    return rings, order


def _shells(
    left: np.ndarray, right: np.ndarray, rings: np.ndarray, eastward: np.ndarray
) -> np.ndarray:
    """The shell of each ring, from the horizontal edges in top-down order.

    A shell's top edge runs east. A hole belongs with the nearest edge above its own top.
    """
    shells = np.full(rings.max() + 1, -1, np.int32)
    above = np.empty(right.max(), np.int32)
    shell_of = shells.data
    for lo, hi, ring, east in zip(left.data, right.data, rings.data, eastward, strict=True):
        if shell_of[ring] < 0:
            shell_of[ring] = ring if east else int(above[lo])
        if east:  # only these have the class below them
            above[lo:hi] = shell_of[ring]
    return shells
