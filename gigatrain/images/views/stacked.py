"""Several images on one grid, as the channels of one."""

from collections.abc import Sequence

import numpy as np

from gigatrain.images.image import Image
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
