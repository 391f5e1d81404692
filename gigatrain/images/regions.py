"""Rectangular regions of an image, and regular grids of blocks."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

# A half-open interval per spatial axis: inside the image, and not empty.
Region = tuple[tuple[int, int], ...]

# The block shape for images that have none of their own, by number of spatial axes.
DEFAULT_BLOCK = {2: (1024, 1024), 3: (64, 128, 128)}
_SLAB = 2**22  # pixels


def blocks_in(region: Region, block: Sequence[int]) -> Iterator[tuple[tuple[int, ...], Region]]:
    """Yield the index of each grid block that `region` touches, and their intersection."""
    axes = [
        [
            (i, (max(lo, i * step), min(hi, (i + 1) * step)))
            for i in range(lo // step, -(-hi // step))
        ]
        for (lo, hi), step in zip(region, block, strict=True)
    ]
    for parts in itertools.product(*axes):
        yield tuple(i for i, _ in parts), tuple(span for _, span in parts)


def slabs(extent: Sequence[int]) -> Iterator[Region]:
    """Yield an image's extent in parts along its first axis."""
    length, *rest = extent
    step = max(_SLAB // math.prod(rest), 1)
    for first in range(0, length, step):
        yield (first, min(first + step, length)), *((0, size) for size in rest)


def halves(region: Region) -> list[Region]:
    """Split `region` in two along its longest axis."""
    sizes = lengths(region)
    axis = sizes.index(max(sizes))
    lo, hi = region[axis]
    spans = (lo, (lo + hi) // 2), ((lo + hi) // 2, hi)
    return [(*region[:axis], span, *region[axis + 1 :]) for span in spans]


def slices(part: Region, origin: Sequence[int]) -> tuple[Any, ...]:
    """The index that selects `part`, in all channels, from an array that starts at `origin`."""
    return ..., *(slice(lo - at, hi - at) for (lo, hi), at in zip(part, origin, strict=True))


def corner(region: Region) -> tuple[int, ...]:
    return tuple(lo for lo, _ in region)


def lengths(region: Region) -> tuple[int, ...]:
    return tuple(hi - lo for lo, hi in region)
