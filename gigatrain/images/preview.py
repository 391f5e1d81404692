"""Preview pictures: a thumbnail, and beside it a heatmap, a mask or another image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFilter
import PIL.ImageFont
import PIL.ImageOps

from gigatrain.images.image import Image
from gigatrain.images.intensity import Intensity, Tones
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.masks.labels import IGNORED
from gigatrain.images.masks.layers import class_numbers
from gigatrain.images.masks.matching import Shapes
from gigatrain.images.storage.arrays import InMemory
from gigatrain.images.views.spatial import Resampled
from gigatrain.images.writers import class_colour

# From cold to hot, with no pink or purple, which are the colours of the tissue below.
_COLOURS = np.array([(20, 50, 140), (0, 160, 190), (70, 200, 90), (255, 225, 40), (230, 60, 20)])
_SIGNED_COLOURS = np.array(
    [(0, 40, 200), (0, 170, 255), (255, 255, 255), (255, 170, 0), (220, 0, 0)]
)
_OPACITY = 0.55
_SHADE = 0, 0, 60  # the colour over what is skipped
_FADE = 0.25  # the share of a scale, above its transparent part, over which colours fade in
_SMALLEST, _LARGEST = 480, 1024  # pixels a side; captions do not fit under a smaller picture
_MARKER = 4  # the smallest radius of a finding's outline
_GAP, _LINE = 12, 26
_PLANES = 128  # at most this many planes of a volume are searched for the one to show


@dataclass(frozen=True)
class Scale:
    """The colour scale of a heatmap."""

    meaning: str
    limits: tuple[float, float]
    clear: float  # values up to this are transparent
    signed: bool = False  # whether colours diverge at 0, and `clear` applies to magnitudes

    def colours(self, values: np.ndarray) -> np.ndarray:
        low, high = self.limits
        shares = np.nan_to_num((values - low) / max(high - low, 1e-12))
        table = _SIGNED_COLOURS if self.signed else _COLOURS
        stops = np.linspace(0, 1, len(table))
        return np.stack([np.interp(shares, stops, channel) for channel in table.T], axis=-1)

    def opacity(self, values: np.ndarray) -> np.ndarray:
        """The opacity of each value, from 0 to 1. NaN is transparent."""
        above = (abs(values) if self.signed else values) - self.clear
        return np.nan_to_num(above / max(_FADE * (self.limits[1] - self.clear), 1e-12)).clip(0, 1)


def shrunk(image: Image, longest: int, nearest: bool) -> np.ndarray:
    extent = image.shape[1:]
    wanted = [max(min(size, round(size * longest / max(extent))), 1) for size in extent]
    steps = [a / b for a, b in zip(extent, wanted, strict=True)]
    return Resampled(image, wanted, steps, nearest)[:]


def busiest_plane(labels: Image) -> float:
    """The position, from 0 to 1 along a volume's first axis, of the most labelled plane."""
    if len(labels.shape) == 3:
        return 0.5
    values = class_numbers(shrunk(labels, _PLANES, nearest=True))[0]
    areas = ((values != 0) & (values != IGNORED)).sum((1, 2))
    return (areas.argmax() + 0.5) / len(areas) if areas.any() else 0.5


class Backdrop:
    """A thumbnail of `view` to draw overlays on. A volume shows the plane at `depth` (0 to 1).

    Unless `whole`, the view is only a part of the pyramid's image.
    """

    def __init__(
        self,
        pyramid: Pyramid,
        view: Image,
        tones: Tones,
        depth: float = 0.5,
        side: int = _LARGEST,
        whole: bool = True,
    ) -> None:
        self._depth, self._side = depth, side
        self._turned = pyramid.affine is not None  # rotate to the radiological convention
        height, width = np.multiply(view.shape[-2:], (view.spacing or (1, 1))[-2:])
        scale = np.clip(max(view.shape[-2:]), min(_SMALLEST, side), side) / max(height, width)
        self.size = max(round(width * scale), 1), max(round(height * scale), 1)
        source = pyramid.thumbnail(side) if whole and len(view.shape) == 3 else view
        self.plain = self.picture(source, tones)

    def _plane(self, image: Image, nearest: bool) -> np.ndarray:
        if len(image.shape) == 4:
            image = InMemory(image[:, int(self._depth * image.shape[1])])
        return shrunk(image, self._side, nearest)

    def _sized(self, rgb: np.ndarray, smooth: bool, box: tuple | None = None) -> PIL.Image.Image:
        method = PIL.Image.Resampling.BILINEAR if smooth else PIL.Image.Resampling.NEAREST
        picture = PIL.Image.fromarray(rgb.astype(np.uint8)).resize(self.size, method, box)
        return picture.rotate(180) if self._turned else picture

    def picture(self, image: Image, tones: Tones) -> PIL.Image.Image:
        values = self._plane(image, nearest=False)
        shares = tones.apply(values.astype(np.float32), 2)
        if shares.min() < 0 or shares.max() > 1:  # z-scores have no black and white
            shares = Intensity("percentiles").measure(InMemory(shares), None).apply(shares, 2)
        # A scan's channels are sequences, not colours.
        coloured = len(shares) >= 3 and not (self._turned and image.dtype != np.uint8)
        shares = shares[:3] if coloured else shares[:1].repeat(3, axis=0)
        return self._sized((shares * 255).round().transpose(1, 2, 0), smooth=True)

    def _overlay(self, rgb: np.ndarray, opacity: np.ndarray, box: tuple | None) -> PIL.Image.Image:
        layer, alpha = (self._sized(part, False, box) for part in (rgb, 255 * opacity))
        return PIL.Image.composite(layer, self.plain, alpha)

    def with_heat(
        self, heat: np.ndarray, covered: Sequence[float], scale: Scale
    ) -> PIL.Image.Image:
        """Overlay a heatmap, of which the image spans `covered` cells. NaN is transparent."""
        heat = heat[int(self._depth * covered[0])] if heat.ndim == 3 else heat
        box = 0, 0, covered[-1], covered[-2]
        return self._overlay(scale.colours(heat), scale.opacity(heat) * _OPACITY, box)

    def with_kept(
        self, kept: np.ndarray, covered: Sequence[float], mirror: bool
    ) -> PIL.Image.Image:
        """Outline the true cells of a grid, and shade the rest. The image spans `covered` cells."""
        height, width = covered
        # `crop` adds the cells that the grid lacks.
        cells = (
            PIL.Image.fromarray(kept).crop((0, 0, math.ceil(width), math.ceil(height))).convert("L")
        )
        inside = cells.resize(self.size, PIL.Image.Resampling.NEAREST, (0, 0, width, height))
        inside = PIL.ImageOps.mirror(inside) if mirror else inside
        inside = inside.rotate(180) if self._turned else inside
        picture = PIL.Image.blend(self.plain, PIL.Image.new("RGB", self.size, _SHADE), 0.3)
        picture.paste((0, 200, 60), mask=inside.filter(PIL.ImageFilter.MaxFilter(5)))
        picture.paste(self.plain, mask=inside)
        return picture

    def with_labels(self, labels: Image, shaded: Image | None = None) -> PIL.Image.Image:
        """Overlay the classes in their colours. Ignored pixels are grey, and `shaded` ones dark."""
        values = class_numbers(self._plane(labels, nearest=True))[0]
        palette = np.array([*map(class_colour, range(IGNORED)), (128, 128, 128)])
        rgb, opacity = palette[values], (values != 0) * _OPACITY
        if shaded is not None:
            dark = self._plane(shaded, nearest=True)[0] != 0
            rgb[dark], opacity[dark] = _SHADE, _OPACITY
        return self._overlay(rgb, opacity, None)

    def outline(self, picture: PIL.Image.Image, shapes: Shapes, extent: Sequence[int]) -> None:
        """Draw the shapes of an image of that extent, none too small to be seen."""
        pen, scale = PIL.ImageDraw.Draw(picture), np.divide(self.size[::-1], extent[-2:])
        for label, centre, radii, is_round in zip(*shapes, strict=True):
            if len(extent) == 3 and abs(centre[0] - self._depth * extent[0]) > max(radii[0], 1):
                continue
            centre = np.subtract(extent[-2:], centre[-2:]) if self._turned else centre[-2:]
            reach = np.maximum(radii[-2:] * scale, _MARKER)
            box = [*(centre * scale - reach)[::-1], *(centre * scale + reach)[::-1]]
            (pen.ellipse if is_round else pen.rectangle)(box, outline=tuple(class_colour(label)))


def page(
    title: str,
    left: PIL.Image.Image,
    right: PIL.Image.Image,
    caption: str = "",
    classes: Sequence[str] = (),
) -> PIL.Image.Image:
    """Draw two pictures side by side, with a caption or a legend of `classes`."""
    width = 2 * max(left.width, _SMALLEST) + 3 * _GAP
    top, middle = _LINE + _GAP, (width + _GAP) // 2
    bottom = top + left.height + _GAP
    sheet = PIL.Image.new("RGB", (width, bottom + 2 * _LINE), "white")
    sheet.paste(left, (_GAP, top))
    sheet.paste(right, (middle, top))
    pen, font = PIL.ImageDraw.Draw(sheet), PIL.ImageFont.load_default(16)
    pen.text((_GAP, _GAP - 2), title, "black", font)
    pen.text((middle, bottom), caption, "black", font)
    _legend(pen, (middle, bottom), classes)
    return sheet


def heat_page(
    title: str, plain: PIL.Image.Image, panels: Sequence[tuple[PIL.Image.Image, Scale]]
) -> PIL.Image.Image:
    """Draw the plain picture and then its heatmaps, each above its colour bar."""
    step = max(plain.width, _SMALLEST) + _GAP, plain.height + 2 * _LINE + 2 * _GAP
    columns = 2 if len(panels) in (1, 3) else 3
    size = columns * step[0] + _GAP, (len(panels) // columns + 1) * step[1] + _LINE
    sheet = PIL.Image.new("RGB", size, "white")
    pen, font = PIL.ImageDraw.Draw(sheet), PIL.ImageFont.load_default(16)
    pen.text((_GAP, _GAP - 2), title, "black", font)
    sheet.paste(plain, (_GAP, _LINE + _GAP))
    for number, (picture, scale) in enumerate(panels, start=1):
        x, y = _GAP + number % columns * step[0], _LINE + _GAP + number // columns * step[1]
        sheet.paste(picture, (x, y))
        y, values = y + plain.height + _GAP, np.tile(np.linspace(*scale.limits, 256), (16, 1))
        bar = 255 + (scale.colours(values) - 255) * scale.opacity(values)[..., None]
        sheet.paste(PIL.Image.fromarray(bar.astype(np.uint8)), (x + 70, y))
        pen.rectangle((x + 69, y - 1, x + 326, y + 16), outline="grey")
        pen.text((x + 64, y + 8), f"{scale.limits[0]:.3g}", "black", font, anchor="rm")
        pen.text((x + 332, y + 8), f"{scale.limits[1]:.3g}", "black", font, anchor="lm")
        pen.text((x, y + _LINE - 2), scale.meaning.replace("\n", " "), "black", font)
    return sheet


def _legend(pen: PIL.ImageDraw.ImageDraw, at: tuple[float, int], classes: Sequence[str]) -> None:
    (x, y), font = at, PIL.ImageFont.load_default(16)
    for index, name in enumerate(classes[1:], start=1):
        pen.rectangle((x, y + 2, x + 14, y + 16), class_colour(index))
        pen.text((x + 20, y), name.replace("\n", " "), "black", font)
        x += 36 + pen.textlength(name.replace("\n", " "), font)


def contact_sheet(
    pictures: Sequence[tuple[str, PIL.Image.Image]], side: int, columns: int, classes: Sequence[str]
) -> PIL.Image.Image:
    step, rows = (side + _GAP, side + _GAP + _LINE), -(-len(pictures) // columns)
    sheet = PIL.Image.new("RGB", (columns * step[0] + _GAP, rows * step[1] + _LINE + _GAP), "white")
    pen, font = PIL.ImageDraw.Draw(sheet), PIL.ImageFont.load_default(13)
    for number, (caption, picture) in enumerate(pictures):
        x, y = _GAP + number % columns * step[0], _GAP + number // columns * step[1]
        sheet.paste(picture, (x, y + _LINE - 6))
        while pen.textlength(caption := caption.replace("\n", " "), font) > side:
            caption = caption[:-1]
        pen.text((x, y), caption, "black", font)
    _legend(pen, (_GAP, rows * step[1] + _GAP), classes)
    return sheet
