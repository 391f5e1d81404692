"""The connected components of a label image, found a slab at a time."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gigatrain.images.image import Image
from gigatrain.images.masks.labels import IGNORED
from gigatrain.images.regions import Region
from gigatrain.images.storage.arrays import OnDisk

_SLAB = 2**22  # pixels


def slabs(image: Image) -> Iterator[Region]:
    length, *rest = image.shape[1:]
    step = max(_SLAB // math.prod(rest), 1)
    for first in range(0, length, step):
        yield (first, min(first + step, length)), *((0, size) for size in rest)


def _numbered(values: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """Return each pixel's component number, counted from 1, and the class of each component."""
    from scipy import ndimage

    numbers, classes = np.zeros(values.shape, np.int64), list[int]()
    for value, box in enumerate(ndimage.find_objects(values, IGNORED - 1), start=1):
        if box:
            components, count = ndimage.label(values[box] == value, np.ones([3] * values.ndim))
            np.add(components, len(classes), out=numbers[box], where=components > 0)
            classes += [value] * count
    return numbers, classes


class Components:
    """The connected components of a label image. Pixels that touch at a corner are connected.

    `classes` and `sizes` have an entry for each. The first is for background and ignored pixels.
    """

    def __init__(self, labels: Image) -> None:
        from scipy.sparse import coo_array, csgraph

        self._labels, classes, sizes = labels, [0], [np.zeros(1, np.int64)]
        links, last = [np.zeros((2, 1), np.int64)], None
        for region, numbers, slab_classes in self._by_slab():
            if last is not None:  # the first plane is the last of the slab before
                links.append(np.unique(np.stack([last[last > 0], numbers[0][last > 0]]), axis=1))
            inside = numbers[-(region[0][1] - region[0][0]) :]
            sizes.append(
                np.bincount(inside[inside > 0] - len(classes), minlength=len(slab_classes))
            )
            classes, last = classes + slab_classes, numbers[-1]
        pairs = np.concatenate(links, axis=1)
        graph = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), (len(classes),) * 2)
        count, self._joined = csgraph.connected_components(graph, directed=False)
        self.sizes = np.bincount(self._joined, np.concatenate(sizes))
        self.classes = np.zeros(count, np.uint8)
        self.classes[self._joined] = classes

    def _by_slab(self) -> Iterator[tuple[Region, np.ndarray, list[int]]]:
        """Label each slab together with the plane before it. Numbers continue across slabs."""
        before = 0
        for region in slabs(self._labels):
            (lo, hi), *rest = region
            numbers, classes = _numbered(self._labels._read(((max(lo - 1, 0), hi), *rest))[0])
            numbers[numbers > 0] += before
            before += len(classes)
            yield region, numbers, classes

    def __iter__(self) -> Iterator[tuple[Region, np.ndarray]]:
        """Yield each slab's region, and the component number of each of its pixels."""
        for region, numbers, _ in self._by_slab():
            yield region, self._joined[numbers[-(region[0][1] - region[0][0]) :]]


def cleaned(
    labels: Image, grouped: Image, min_pixels: float, largest: bool, folder: Path | None
) -> Image:
    """Remove from `labels` the small components of `grouped`, in which classes may be merged."""
    components = Components(grouped)
    kept = components.sizes >= min_pixels
    if largest:
        order = np.argsort(-components.sizes, kind="stable")
        firsts = order[np.unique(components.classes[order], return_index=True)[1]]
        kept &= np.isin(np.arange(len(kept)), firsts)
    result = OnDisk(labels.shape, labels.dtype, labels.spacing, folder)
    for region, numbers in components:
        result.write(region, labels._read(region) * kept[numbers])
    return result
