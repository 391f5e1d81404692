"""Some patches of an image, drawn at random."""

import numpy as np

from gigatrain.images.image import Image, View
from gigatrain.images.regions import Region
from gigatrain.images.views.patches import touched_patches


class Mosaic(View):
    """Square patches of `source`, one below the other. `corners` has the y and x of each."""

    def __init__(self, source: Image, corners: np.ndarray, size: int) -> None:
        super().__init__(source, (source.shape[0], len(corners) * size, size))
        self.corners, self._size, self._foreground_share = corners.tolist(), size, 1.0
        self._moves += (("patches", size, *corners.ravel().tolist()),)

    def _read(self, region: Region) -> np.ndarray:
        ((top, bottom), (left, right)), size, parts = region, self._size, []
        for number in range(top // size, -(-bottom // size)):
            y, x = self.corners[number]
            lo, hi = max(top - number * size, 0), min(bottom - number * size, size)
            parts.append(self._source._read(((y + lo, y + hi), (x + left, x + right))))
        return np.concatenate(parts, axis=1)


def random_patches(image: Image, count: int, size: int, generator: np.random.Generator) -> Image:
    """A mosaic of `count` random foreground patches, or `image` itself if it has no more.

    A patch that would reach beyond the image is moved inside it.
    """
    extent = np.array(image.shape[1:])
    cells = np.argwhere(touched_patches(image, size))
    if len(cells) <= count or extent.min() < size:
        return image
    drawn = cells[np.sort(generator.choice(len(cells), count, replace=False))]
    return Mosaic(image, np.minimum(drawn * size, extent - size), size)
