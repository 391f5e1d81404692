"""How stored values become a network's input: by window, percentiles or z-score."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np

from gigatrain.errors import Error
from gigatrain.images.image import (
    Image,
    ImageFile,
    Normalized,
    display_tones,
    pieces,
)
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.tones import Jitter, Tones

__all__ = ["Intensity", "Jitter", "Normalized", "Tones", "default_intensity", "measure_channels"]

_PERCENTILES = 0.5, 99.5
_CT_WINDOW = -1000.0, 1000.0  # from air to dense bone
_SAMPLE = 2**22  # percentiles are exact up to this many values, and of a fixed sample beyond


@dataclass(frozen=True)
class Intensity:
    """A scaling rule, stored with a model. `limits` are a window's ends or two percentiles."""

    kind: Literal["display", "window", "percentiles", "zscore", "minmax", "none"]
    limits: tuple[float, float] | None = None
    moments: tuple[float, float] | None = None  # the mean and std that standardise a window

    def __post_init__(self) -> None:
        if self.kind == "window" and self.limits is None:
            raise Error("An intensity window needs its limits, such as [-1000, 400].")
        low, high = self.limits or _PERCENTILES
        if not low < high or (self.kind == "percentiles" and not 0 <= low < high <= 100):
            raise Error(
                f"The intensity limits {low} and {high} are not valid. "
                "Give the lower one first, and percentiles between 0 and 100."
            )

    def __str__(self) -> str:
        text = " ".join((self.kind, *map(str, self.limits or ())))
        return text + (", mean {}, std {}".format(*self.moments) if self.moments else "")

    @property
    def statistics(self) -> tuple[float, float] | None:
        """The mean and standard deviation after scaling, or None to use the network's own."""
        if self.moments and self.limits:
            (mean, std), (low, high) = self.moments, self.limits
            return (mean - low) / (high - low), std / (high - low)
        return (0, 1) if self.kind in ("zscore", "minmax", "none") else None

    def measure(self, image: Image, pyramid: ImageFile | None) -> Tones:
        """The scaling that this rule gives for `image`, a view of `pyramid`."""
        if self.kind == "display":
            return display_tones(image, pyramid)
        if self.kind == "none":
            return Tones((0,), (1,), clip=False)
        inverted = pyramid is not None and pyramid.inverted
        if self.kind == "zscore":
            mean, std = _moments(image)
            unit = np.where(std > 0, std, 1) * (-1 if inverted else 1)
            return Tones(tuple(mean.tolist()), tuple((mean + unit).tolist()), clip=False)
        if self.kind == "window":
            low, high = np.array(self.limits, float)[:, None]
        elif self.kind == "minmax":
            low, high = _extremes(image)
        else:
            low, high = _percentiles(image, self.limits or _PERCENTILES)
        if inverted:
            low, high = high, low
        high = np.where(low == high, low + (-1 if inverted else 1), high)
        return Tones(tuple(low.tolist()), tuple(high.tolist()))


def measure_channels(rules: Sequence[Intensity], image: Image, pyramid: Pyramid) -> Tones:
    """The scaling given by one rule per channel. Each channel may come from its own file."""

    @cache
    def measured(rule: Intensity, file: Pyramid) -> Tones:
        return rule.measure(file.levels[0] if rule.kind == "display" else image, file)

    lows, highs, clips = [], [], []
    for channel, (rule, file) in enumerate(zip(rules, pyramid.files, strict=True)):
        if (tones := measured(rule, file)).curve:
            raise Error(
                f"{file.levels[0]._name} has a lookup table, which one channel of several cannot "
                "have. Set its data.intensity to percentiles, or to a window."
            )
        lows.append(tones.low[channel % len(tones.low)])
        highs.append(tones.high[channel % len(tones.high)])
        clips.append(tones.clip)
    return Tones(tuple(lows), tuple(highs), all(clips), clipped=tuple(clips))


def default_intensity(pyramid: Pyramid, channel: int = 0) -> Intensity:
    file = pyramid.files[channel]
    if file.kind != "xray" and pyramid.hounsfield[channel]:
        return Intensity("window", _CT_WINDOW)
    if file.kind == "volume":
        return Intensity("zscore")
    if file.kind == "xray" or file.levels[0].dtype == np.uint8:
        return Intensity("display")
    return Intensity("percentiles", _PERCENTILES)  # 16-bit images seldom fill their range


def _moments(image: Image) -> tuple[np.ndarray, np.ndarray]:
    """Each channel's mean and standard deviation, over its finite values."""
    count, mean, squares = np.zeros((3, image.shape[0]))
    for _, values in pieces(image):
        for c, plane in enumerate(values):
            plane = plane[np.isfinite(plane)].astype(float)
            if plane.size:
                shift, total = plane.mean() - mean[c], count[c] + plane.size
                squares[c] += plane.size * (plane.var() + shift**2 * count[c] / total)
                mean[c] += shift * plane.size / total
                count[c] = total
    return mean, np.sqrt(squares / count.clip(1))


def _extremes(image: Image) -> np.ndarray:
    """The least and the greatest finite value of each channel, with shape (2, channels)."""
    least, most = np.full((2, image.shape[0]), [[np.inf], [-np.inf]])
    for _, values in pieces(image):
        for c, plane in enumerate(values):
            if (plane := plane[np.isfinite(plane)]).size:
                least[c], most[c] = min(least[c], plane.min()), max(most[c], plane.max())
    return np.nan_to_num([least, most], posinf=0, neginf=0)


def _percentiles(image: Image, limits: tuple[float, float]) -> np.ndarray:
    """The lower and the upper percentile of each channel, with shape (2, channels)."""
    share, generator, kept = _SAMPLE / math.prod(image.shape), np.random.default_rng(0), []
    for _, values in pieces(image):
        values = values.reshape(len(values), -1)
        if share < 1:
            count = values.shape[1]
            values = values[:, generator.integers(count, size=math.ceil(share * count))]
        kept.append(values)
    percentiles = np.zeros((2, image.shape[0]))
    for c, values in enumerate(np.concatenate(kept, axis=1)):
        values = values[np.isfinite(values)].astype(float)
        if values.size:
            low, high = np.percentile(values, limits)
            # A few bright specks on a flat background would otherwise be lost.
            percentiles[:, c] = (low, high) if low < high else (values.min(), values.max())
    return percentiles
