"""A picture of a volume's mask, in three planes."""

from collections.abc import Sequence

import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont

from gigatrain.images import preview
from gigatrain.images.image import Image, Turned
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.masks.layers import class_counts
from gigatrain.images.tones import Tones
from gigatrain.images.writers import class_colour

_SIDE, _GAP, _LINE = 420, 24, 26  # pixels
# For each plane: the order of the view's axes (S, A, R), and the sides left, right, up and down.
_PLANES = {
    "axial": ((0, 1, 2), "RLAP"),
    "coronal": ((1, 0, 2), "RLSI"),
    "sagittal": ((2, 0, 1), "APSI"),
}


def planes_page(
    title: str, pyramid: Pyramid, view: Image, tones: Tones, mask: Image, classes: Sequence[str]
) -> PIL.Image.Image:
    """Draw the most labelled plane along each axis, and below it the same plane with the mask.

    Sides are named only if the file says which they are.
    """
    font, step = PIL.ImageFont.load_default(16), _SIDE + 2 * _GAP
    present = [(n, classes[n].replace("\n", " ")) for n in class_counts(mask) if n]
    width = 36 + int(max((font.getlength(name) for _, name in present), default=0))
    columns, top = max(3 * step // (width + _GAP), 1), 2 * _LINE + 2 * step
    height = top + -(-len(present) // columns) * _LINE + _GAP // 2
    sheet = PIL.Image.new("RGB", (3 * step, height), "white")
    pen = PIL.ImageDraw.Draw(sheet)
    pen.text((_GAP, _GAP // 2), title, "black", font)
    lengths = np.multiply(view.shape[1:], view.spacing or 1)
    for column, (name, (order, sides)) in enumerate(_PLANES.items()):
        image, labels = (Turned(one, order, [False] * 3) for one in (view, mask))
        depth = preview.busiest_plane(labels)
        side = max(round(_SIDE * lengths[list(order[1:])].max() / lengths.max()), 1)  # shared scale
        backdrop = preview.Backdrop(pyramid, image, tones, depth, side)
        name = name if pyramid.affine is not None else f"across axis {column}"
        x = column * step + step // 2
        pen.text((x, 1.7 * _LINE), name, "black", font, anchor="mm")
        for row, picture in enumerate((backdrop.plain, backdrop.with_labels(labels))):
            y, (dx, dy) = 2 * _LINE + row * step + step // 2, (n // 2 for n in picture.size)
            sheet.paste(picture, (x - dx, y - dy))
            dx, dy = dx + _GAP // 2, dy + _GAP // 2
            places = (x - dx, y), (x + dx, y), (x, y - dy), (x, y + dy)
            if pyramid.affine is not None:
                for letter, place in zip(sides, places, strict=True):
                    pen.text(place, letter, "black", font, anchor="mm")
    for at, (number, name) in enumerate(present):
        x, y = _GAP + at % columns * width, top + at // columns * _LINE
        pen.rectangle((x, y + 2, x + 14, y + 16), class_colour(number))
        pen.text((x + 20, y), name, "black", font)
    return sheet
