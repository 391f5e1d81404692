"""A heatmap over a thumbnail, as a picture to look at."""

import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont

from gigatrain.images.image import Image, value_range

# From cold to hot, with no pink or purple, which are the colours of the tissue below.
_COLOURS = np.array([(20, 50, 140), (0, 160, 190), (70, 200, 90), (255, 225, 40), (230, 60, 20)])
_OPACITY = 0.55
_SMALLEST = 480  # pixels of width, for the captions to fit
_GAP, _LINE = 12, 26


def _colours(shares: np.ndarray) -> PIL.Image.Image:
    stops = np.linspace(0, 1, len(_COLOURS))
    rgb = np.stack([np.interp(shares, stops, channel) for channel in _COLOURS.T], axis=-1)
    return PIL.Image.fromarray(rgb.astype(np.uint8))


def _picture(thumbnail: Image) -> PIL.Image.Image:
    values = thumbnail[:3] if thumbnail.shape[0] >= 3 else thumbnail[:1].repeat(3, axis=0)
    low, high = value_range(values.dtype)
    if values.dtype != np.uint8:  # deep images seldom fill their range
        low, high = np.percentile(values, (0.1, 99.9))
    shares = (values.astype(np.float32) - low) / max(high - low, 1e-12)
    return PIL.Image.fromarray(
        (shares.clip(0, 1) * 255).round().astype(np.uint8).transpose(1, 2, 0)
    )


def draw(
    thumbnail: Image,
    heat: np.ndarray,
    covered: tuple[float, float],
    limits: tuple[float, float],
    title: str,
    meaning: str,
) -> PIL.Image.Image:
    """The thumbnail, and beside it `heat` laid over it. Cells that are NaN are left clear.

    `covered` is how many cells of `heat` the image is high and wide; the last may stick out.
    """
    plain = _picture(thumbnail)
    scale = max(_SMALLEST / max(plain.size), 1)
    plain = plain.resize((round(plain.width * scale), round(plain.height * scale)))
    low, high = limits
    shares = np.nan_to_num((heat - low) / max(high - low, 1e-12))
    opacity = PIL.Image.fromarray((np.isfinite(heat) * 255 * _OPACITY).astype(np.uint8))
    colours, opacity = (
        layer.resize(plain.size, PIL.Image.Resampling.NEAREST, (0, 0, covered[1], covered[0]))
        for layer in (_colours(shares), opacity)
    )
    overlay = PIL.Image.composite(colours, plain, opacity)

    width = 2 * max(plain.width, _SMALLEST) + 3 * _GAP
    top, right = _LINE + _GAP, (width + _GAP) // 2
    bottom = top + plain.height + _GAP
    page = PIL.Image.new("RGB", (width, bottom + 2 * _LINE), "white")
    page.paste(plain, (_GAP, top))
    page.paste(overlay, (right, top))
    page.paste(_colours(np.tile(np.linspace(0, 1, 256), (16, 1))), (right + 60, bottom))
    pen, font = PIL.ImageDraw.Draw(page), PIL.ImageFont.load_default(16)
    pen.text((_GAP, _GAP - 2), title, "black", font)
    pen.text((right + 54, bottom + 8), f"{low:.3g}", "black", font, anchor="rm")
    pen.text((right + 322, bottom + 8), f"{high:.3g}", "black", font, anchor="lm")
    pen.text((right, bottom + _LINE - 2), meaning, "black", font)
    return page
