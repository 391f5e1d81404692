"""The colour of a class, the same in every file and picture."""

import colorsys

_FIRST = (
    (0, 90, 255),
    (0, 200, 60),
    (255, 215, 0),
    (0, 215, 230),
    (255, 120, 0),
    (220, 20, 20),
    (0, 115, 95),
    (170, 240, 0),
)
_HUES = 0.66  # from red to blue: the purples and pinks beyond are those of H&E


def class_colour(index: int) -> tuple[int, int, int]:
    """A class's colour as RGB from 0 to 255, saturated enough to show on grey."""
    if index < len(_FIRST):
        return _FIRST[index]
    # Irrational steps never repeat, and keep successive classes far apart.
    hue, saturation, value = (index * step % 1 for step in (0.618034, 0.414214, 0.732051))
    red, green, blue = colorsys.hsv_to_rgb(hue * _HUES, 1 - 0.35 * saturation, 1 - 0.4 * value)
    return round(255 * red), round(255 * green), round(255 * blue)
