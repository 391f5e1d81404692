"""Converts a mask's colours, palette or transparency to one integer per pixel."""

import numpy as np

from gigatrain.errors import Error
from gigatrain.images.image import Image, View
from gigatrain.images.masks.options import MaskOptions
from gigatrain.images.regions import Region
from gigatrain.images.storage.colours import Opaque, Paletted
from gigatrain.images.storage.stored import ArrayLevel, Rescale

CLEAR = -1  # the colour code of a transparent pixel
_FRACTION = 0.01  # how far a label may be from a whole number, as after a rescale
_BY_COLOUR = (
    'Give each colour its class in data.labels, as in {"#ff0000": tumour}, or save the mask with '
    "one channel, in which each class is a whole number."
)


def codes(level: Image, options: MaskOptions) -> Image:
    """A level's raw values: palette indices, or colours without the alpha channel."""
    if isinstance(level, Opaque):
        return _WithoutAlpha(level.codes, options)
    return getattr(level, "codes", level)


def colour_name(number: int) -> str:
    return f"#{number:06x}"


def _packed(colours: np.ndarray) -> np.ndarray:
    """Pack RGB or grey values as 0xRRGGBB. Deeper colours keep their top 8 bits."""
    shift = 8 * (colours.dtype.itemsize - 1)
    red, green, blue = np.broadcast_to(colours >> shift, (3, *colours.shape[1:])).astype(np.int32)
    return red << 16 | green << 8 | blue


def palette_of(level: Image) -> list[str]:
    """The colour of each index. Empty if the level has no palette."""
    return list(map(colour_name, _packed(level.palette))) if isinstance(level, Paletted) else []


def _tolerance(level: Image) -> float:
    """The largest distance from a whole number that a label may have.

    Labels 0 to 12 that were scaled into bytes come in steps of 12/255, so 1 is read as 0.988.
    """
    if isinstance(level, ArrayLevel) and level._array.dtype.kind in "iu":
        step = abs(level._convert.slope) if isinstance(level._convert, Rescale) else 0
        return _FRACTION + step / 2 * (step < 1)
    return _FRACTION


def _distinct(values: np.ndarray) -> list:
    """The sorted distinct values. Masks have long runs, so only each run's start is sorted."""
    flat = values.ravel()
    return np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[0])).tolist()


class _WithoutAlpha(View):
    """An image without its last channel, alpha. Transparent pixels become 0."""

    def __init__(self, source: Image, options: MaskOptions) -> None:
        super().__init__(source, (source.shape[0] - 1, *source.shape[1:]))
        self._options, self._has_clear, self._has_black = options, False, False

    def _read(self, region: Region) -> np.ndarray:
        values = self._source._read(region)
        painted = values[-1] != 0
        self._has_clear |= not painted.all()
        self._has_black |= bool((painted & ~values[:-1].any(0)).any())
        if self._has_clear and self._has_black and self._options.version > 1:
            raise Error(
                f"{self._name} has black paint on a transparent layer, which may be a class or "
                "the background. Give each colour its class in data.labels, as in "
                '{"#000000": tumour}, or paint in another colour.'
            )
        return values[:-1] * painted


class Colours(View):
    """The colour of each pixel, as 0xRRGGBB.

    If `black_is_listed` in data.labels, transparent pixels are `CLEAR`, and otherwise black.
    """

    def __init__(self, level: Image, options: MaskOptions, black_is_listed: bool) -> None:
        self._has_alpha = isinstance(level, Opaque) and black_is_listed
        if isinstance(level, Opaque):
            level = level.codes if black_is_listed else _WithoutAlpha(level.codes, options)
        super().__init__(level, (1, *level.shape[1:]), np.int32)

    @staticmethod
    def are_in(level: Image, black_is_listed: bool) -> bool:
        has_colours = level.shape[0] == 3 or (isinstance(level, Opaque) and black_is_listed)
        return isinstance(level, Paletted) or (has_colours and level.dtype.kind == "u")

    def _read(self, region: Region) -> np.ndarray:
        values = self._source._read(region)
        if self._has_alpha:
            return np.where(values[-1] != 0, _packed(values[:-1]), CLEAR)[None]
        return _packed(values)[None]


class Values(View):
    """A mask's integer labels, from integers, floats, palette indices, or grey or red colours."""

    def __init__(self, level: Image, options: MaskOptions) -> None:
        source = codes(level, options)
        if source.shape[0] not in (1, 3):
            raise Error(
                f"{source._name} has {source.shape[0]} channels. "
                "A mask has one, in which each class is a whole number."
            )
        dtype = np.int32 if source.dtype.kind == "f" else source.dtype
        super().__init__(source, (1, *source.shape[1:]), dtype)
        self.palette, self._tolerance = palette_of(level), _tolerance(level)
        self._is_grey: dict[
            int, bool
        ] = {}  # for each value read so far, whether it was grey or red

    def colour_of(self, value: int) -> str | None:
        """The colour of a value that has been read, if the file has colours."""
        if self.palette:
            return self.palette[min(value, len(self.palette) - 1)]
        if value in self._is_grey and self.dtype == np.uint8:
            return colour_name(value * (0x010101 if self._is_grey[value] else 0x010000))
        return None

    def _read(self, region: Region) -> np.ndarray:
        values = self._source._read(region)
        if len(values) == 3:
            self._check_colours(values)
            values = values[:1].copy()
        if values.dtype.kind != "f":
            return values
        whole = np.rint(values)
        odd = ~(np.abs(values - whole) <= self._tolerance) | (np.abs(whole) >= 2**31)
        if odd.any():
            raise Error(
                f"{self._name} has the value {values[odd][0]:g}, and labels are whole numbers. "
                "Threshold it, or resample it with nearest neighbours."
            )
        return whole.astype(self.dtype)

    def _check_colours(self, values: np.ndarray) -> None:
        """Raise unless the red channel alone tells all colours apart."""
        red, green, blue = values
        coloured = (green != blue) | ((green != 0) & (green != red))
        if coloured.any():
            raise Error(
                f"{self._name} has the colour {tuple(values[:, coloured][:, 0].tolist())}, "
                f"which is neither grey nor pure red. {_BY_COLOUR}"
            )
        for grey, where in ((True, green != 0), (False, green != red)):
            for value in _distinct(red * where):
                if value and self._is_grey.setdefault(value, grey) != grey:
                    raise Error(
                        f"{self._name} has the colours {(value,) * 3} and {(value, 0, 0)}, "
                        f"which would become one class. {_BY_COLOUR}"
                    )
