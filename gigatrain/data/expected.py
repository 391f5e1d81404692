"""What a model's training images were like, so that it can refuse others."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from gigatrain.images.intensity import Intensity
from gigatrain.images.levels.pyramid import Pyramid

HOUNSFIELD = "Hounsfield units"
RANGED = "8-bit or windowed values"
MIX = "To train on both, have both among the training images, and set data.intensity to"
_SAMPLED = 8  # training images that are looked at for colour
_TINT, _TINTED = 0.05, 0.02  # a colour picture has this share of pixels with such a tint
# DICOM's codes. The others, such as OT for "other", do not say what a picture shows.
_MODALITIES = {
    "CT": "CT",
    "MR": "MRI",
    "PT": "PET",
    "NM": "nuclear medicine",
    "US": "ultrasound",
    "CR": "X-ray",
    "DX": "X-ray",
    "RG": "X-ray",
    "MG": "mammography",
    "XA": "angiography",
    "SM": "microscopy",
    "OP": "eye photography",
    "OPT": "OCT",
}


@dataclass(frozen=True)
class Channel:
    """The modalities and the kinds of values that one channel takes. Empty means any."""

    modalities: tuple[str, ...] = ()
    values: tuple[str, ...] = ()

    @classmethod
    def of(cls, images: Sequence[Pyramid], number: int, rule: Intensity, chosen: bool) -> Self:
        """The `Channel` that accepts what most of `images` have in channel `number`.

        If the user has `chosen` the rule, it takes all that they have. One window still cannot
        serve two modalities.
        """

        def taken(names: Iterable[str | None], mixed: bool) -> tuple[str, ...]:
            known = list(filter(None, names))
            return tuple(sorted(set(known))) if mixed or not known else (statistics.mode(known),)

        return cls(
            taken((_modality(p, number) for p in images), chosen and rule.kind != "window"),
            taken((_values(p, number, rule) for p in images), chosen),
        )

    def differences(self, pyramid: Pyramid, number: int, rule: Intensity) -> Iterator[str]:
        """Sentences on how channel `number` of `pyramid` is not what this channel takes."""
        name = pyramid.files[number].levels[0]._name
        mix = f"{MIX} percentiles or zscore."
        if self.modalities and (own := _modality(pyramid, number)) not in (None, *self.modalities):
            usual = " or ".join(self.modalities)
            yield f"{name} is {own}, and the model is for {usual}. Leave it out. {mix}"
        if self.values and (own := _values(pyramid, number, rule)) not in (None, *self.values):
            usual = " or ".join(self.values)
            if HOUNSFIELD in (own, *self.values):
                mix += " If both are CT, set it to a window, such as [-200, 300]."
            yield (
                f"{name} holds {own}, and the model is for {usual}. Export it like the training "
                f"images, or leave it out. {mix}"
            )


@dataclass(frozen=True)
class Expected:
    """The input that a model is for. It is stored with the model, so fields keep their names."""

    channels: tuple[Channel, ...] = ()
    coloured: bool | None = False  # whether the training images have colour; None if only some do
    overridden: tuple[tuple[float, ...], ...] = ()  # spacings that training files claimed wrongly
    magnification: float | None = None  # that most feature files state


def _modality(pyramid: Pyramid, channel: int) -> str | None:
    return _MODALITIES.get(pyramid.files[channel].modality or "")


def _values(pyramid: Pyramid, channel: int, rule: Intensity) -> str | None:
    """The kind of a channel's values, as far as `rule` depends on it. None if it is unknown."""
    file = pyramid.files[channel]
    dtype = file.levels[0].dtype
    if rule.kind == "display":
        has_range = file.display or dtype == np.uint8
        return RANGED if has_range else f"{dtype} values without a window"
    if (hounsfield := pyramid.hounsfield[channel]) is not False:
        return HOUNSFIELD if hounsfield else None
    if rule.kind in ("window", "none"):
        return "8-bit values" if dtype == np.uint8 else f"deep values that are not {HOUNSFIELD}"
    return f"values that are not {HOUNSFIELD}"


def is_coloured(pyramid: Pyramid) -> bool:
    """Whether an image is more than one grey channel, which is often saved three times."""
    count = pyramid.levels[0].shape[0]
    if count != 3 or pyramid.kind != "picture":
        return count > 1
    values = np.nan_to_num(pyramid.thumbnail(64)[:].astype(float))
    return bool((np.ptp(values, axis=0) > _TINT * values.max()).mean() > _TINTED)


def mostly_coloured(pyramids: Sequence[Pyramid]) -> bool:
    return statistics.mode(map(is_coloured, pyramids[:: -(-len(pyramids) // _SAMPLED)]))
