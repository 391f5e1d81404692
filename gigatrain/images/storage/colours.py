"""Levels with a palette or an alpha channel. Masks are read from the raw `codes`."""

import numpy as np

from gigatrain.images.image import value_range
from gigatrain.images.regions import Region
from gigatrain.images.storage.blocks import Level


class _CodedLevel(Level):
    def __init__(self, codes: Level, channels: int, dtype: np.dtype) -> None:
        super().__init__(codes._name, (channels, *codes.shape[1:]), dtype, None)
        self.codes, self._block_shape = codes, codes._block_shape

    def _colours(self, values: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _read(self, region: Region) -> np.ndarray:
        return self._colours(self.codes._read(region))

    def read_uncached(self) -> np.ndarray:
        return self._colours(self.codes.read_uncached())

    def check(self, pixels: float) -> None:
        self.codes.check(pixels)


class Paletted(_CodedLevel):
    """A level of palette indices. `palette` has a row for each of red, green and blue."""

    def __init__(self, codes: Level, palette: np.ndarray) -> None:
        self.palette = palette[:1] if (palette == palette[0]).all() else palette
        super().__init__(codes, len(self.palette), palette.dtype)

    def _colours(self, values: np.ndarray) -> np.ndarray:
        return self.palette.take(values[0], axis=1, mode="clip")


class Opaque(_CodedLevel):
    """A level whose alpha channel is composited away: colour on white, and grey on black."""

    def __init__(self, codes: Level, premultiplied: bool = False) -> None:
        super().__init__(codes, codes.shape[0] - 1, codes.dtype)
        self._premultiplied = premultiplied

    def _colours(self, values: np.ndarray) -> np.ndarray:
        white = value_range(self.dtype)[1]
        if (values[-1] == white).all():
            return values[:-1]
        opacity, ground = values[-1:] / white, white if self.shape[0] == 3 else 0
        colour = values[:-1] * (1 if self._premultiplied else opacity) + ground * (1 - opacity)
        if self.dtype.kind != "f":
            colour = np.rint(colour).clip(0, white)
        return colour.astype(self.dtype)
