"""Pointwise intensity and colour transforms, for both NumPy arrays and torch tensors."""

from dataclasses import dataclass
from typing import Any

import numpy as np

# Optical densities in red, green and blue of haematoxylin, of eosin and of anything grey.
_STAINS = np.array([(0.65, 0.70, 0.29), (0.07, 0.99, 0.11), (1, 1, 1)]).T
_LOG_OFFSET = 2**-8  # added before a logarithm, so that black has a finite density


def per_channel(like: Any, values: Any, rank: int) -> Any:
    """Convert `values` to the dtype and device of `like`, to broadcast over `rank` last axes."""
    values = np.array(values, float).reshape(-1, *[1] * rank)
    if isinstance(like, np.ndarray):
        return values.astype(like.dtype)
    # A blocking copy would wait for the GPU to finish the previous tile.
    return like.new_tensor(values, device="cpu").to(like.device, non_blocking=True)


def _call(name: str, values: Any, **options: Any) -> Any:
    if isinstance(values, np.ndarray):
        return getattr(np, name)(values, **options)
    return getattr(values, name)(**options)


@dataclass(frozen=True)
class Tones:
    """A mapping from stored values to a scale on which black is 0 and white is 1.

    `low` and `high` are the stored values of black and white, for all channels or for each.
    """

    low: tuple[float, ...]
    high: tuple[float, ...]  # below `low` where high values are dark
    clip: bool = True
    curve: tuple[float, ...] | None = None  # a lookup table over equal steps from 0 to 1
    darkest: float | None = None  # the darkest value that the file could hold
    clipped: tuple[bool, ...] = ()  # whether each channel is clipped, if only some are

    def apply(self, values: Any, rank: int) -> Any:
        width = np.subtract(self.high, self.low)
        values = (values - per_channel(values, self.low, rank)) / per_channel(values, width, rank)
        values = _call("nan_to_num", values, nan=0.0, posinf=1.0, neginf=0.0)
        if self.clip:
            values = values.clip(0, 1)
        elif any(self.clipped):
            reach = np.where(self.clipped, 0, np.inf)
            values = values.clip(*(per_channel(values, end, rank) for end in (-reach, 1 + reach)))
        if self.curve is None:
            return values
        index = (values * (len(self.curve) - 1)).round()
        index = index.astype(np.intp) if isinstance(index, np.ndarray) else index.long()
        return per_channel(values, self.curve, 0)[index]


@dataclass(frozen=True)
class Jitter:
    """A random change of colour, the same all over an image. White and black stay as they are."""

    stains: tuple[float, ...]  # the relative change of haematoxylin and of eosin
    saturation: float  # the relative change of saturation
    gamma: float
    tints: tuple[float, ...]  # a further gamma for each channel

    @classmethod
    def draw(
        cls,
        generator: np.random.Generator,
        channels: int,
        stain: float,
        colour: float,
        gamma: float,
    ) -> "Jitter":
        """Draw a random jitter. Each strength is about the largest relative change; 0 is off."""
        first, second, saturation, exponent, *tints = generator.uniform(-1, 1, 4 + channels)
        return cls(
            (float(stain * first), float(stain * second)),
            float(colour * saturation),
            float(np.exp(gamma * exponent)),
            tuple(np.exp(colour / 2 * np.array(tints)).tolist()),
        )

    def apply(self, values: Any, rank: int, bounded: bool) -> Any:
        """Apply the jitter. Stain and saturation change only values `bounded` to [0, 1]."""
        channels = values.shape[-rank - 1]

        def mixed(planes: Any, matrix: np.ndarray) -> Any:
            """Multiply by `matrix`, whose rows sum to 0. Differences keep greys exactly 0."""
            red, green, blue = (planes[..., c : c + 1, *[slice(None)] * rank] for c in range(3))
            reds, blues = (per_channel(planes, matrix[:, c], rank) for c in (0, 2))
            return (red - green) * reds + (blue - green) * blues

        if bounded and channels == 3 and any(self.stains):
            matrix = _STAINS @ np.diag((*self.stains, 0)) @ np.linalg.inv(_STAINS)
            light = values.clip(0, 1) + _LOG_OFFSET
            values = (light * _call("exp", mixed(_call("log", light), matrix)) - _LOG_OFFSET).clip(
                0, 1
            )
        if bounded and channels == 3 and self.saturation:
            values = (values + mixed(values, self.saturation * (np.eye(3) - 1 / 3))).clip(0, 1)
        tinted = channels > 1 and channels == len(self.tints)
        exponents = self.gamma * np.array(self.tints if tinted else 1.0)
        if (exponents == 1).all():
            return values
        # exp and log round alike for regions of any shape, which pow does not.
        size = abs(values).clip(1e-30, None)
        change = _call("log", size) * per_channel(values, exponents - 1, rank)
        return values * _call("exp", change.clip(None, 80))
