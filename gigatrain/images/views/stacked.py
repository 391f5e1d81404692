"""Several images on one grid, as the channels of one, and the reverse."""

from collections.abc import Sequence

import numpy as np

from gigatrain.images.image import Image, View
from gigatrain.images.regions import DEFAULT_BLOCK, Region


class Stacked(Image):
    def __init__(self, parts: Sequence[Image]) -> None:
        first, channels = parts[0], sum(part.shape[0] for part in parts)
        dtype = np.result_type(*(part.dtype for part in parts))
        super().__init__(first._name, (channels, *first.shape[1:]), dtype, first.spacing)
        self._parts, self._block_shape = parts, DEFAULT_BLOCK[len(self.shape) - 1]
        self._moves = tuple(part.identity for part in parts)

    def _read(self, region: Region) -> np.ndarray:
        return np.concatenate([part._read(region) for part in self._parts], dtype=self.dtype)


class Channel(View):
    """One channel of an image."""

    def __init__(self, source: Image, number: int) -> None:
        super().__init__(source, (1, *source.shape[1:]))
        self._number = number

    def _read(self, region: Region) -> np.ndarray:
        return self._source._read(region)[self._number : self._number + 1]
