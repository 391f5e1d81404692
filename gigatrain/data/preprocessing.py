"""How a file becomes a network's input, the same in training and in prediction."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import pydantic

from gigatrain.config.conditions import DataSummary
from gigatrain.data import resolution
from gigatrain.data.expected import MIX, RANGED, Channel, Expected, is_coloured
from gigatrain.data.mammograms import Side, breast_side, without_markers
from gigatrain.data.planned import PlannedGrid, Plans
from gigatrain.data.samples import ScaledImage
from gigatrain.errors import Error
from gigatrain.images.image import Image
from gigatrain.images.intensity import Intensity, Tones, measure_channels
from gigatrain.images.levels.channels import stacked
from gigatrain.images.levels.hounsfield import AIR
from gigatrain.images.levels.pyramid import Approximate, Kind, Orientation, Pyramid, Scale
from gigatrain.images.masks.background import Detector
from gigatrain.images.masks.options import MaskOptions
from gigatrain.images.opening import without_background
from gigatrain.images.views.masked import without_margin
from gigatrain.images.views.patches import PatchRule, TissuePatches
from gigatrain.images.views.spatial import Fill

log = logging.getLogger("gigatrain.images")


class Preprocessing(pydantic.BaseModel):
    """The settings for reading a model's inputs. They are stored, so fields keep their names."""

    model_config = pydantic.ConfigDict(frozen=True)

    kind: str  # the `Kind` of most training images, or else the name of their source
    rank: int
    channels: int
    usual_channels: int | None = None  # of most training images, before grey is repeated
    approximate: bool = False  # whether the images chose `spacing`, which is then `Approximate`
    scale: float | None = None  # as in data.scale. `spacing` is then a `Scale`, stored as None
    spacing: tuple[float, ...] | None  # to resample to: in mm, or a `Scale`
    usual_spacing: tuple[float, ...] | None  # in mm, of the training images, before any `scale`
    stated_spacing: bool = False  # whether the config overrode what the training files claim
    orientation: Orientation = "auto"
    alpha: str = "opacity"  # as in data.alpha
    dtype: str = "uint8"  # of most training images
    encoder: str | None = None  # that most feature files of the training set name
    intensity: Intensity | tuple[Intensity, ...]  # for all channels, or for each
    ct_channels: tuple[int, ...] = ()  # those in Hounsfield units, which are padded with air
    channel_files: tuple[str, ...] = ()  # data.image, if it is a list
    mean: tuple[float, ...] = (0,)
    std: tuple[float, ...] = (1,)
    background: Detector | None
    own_masks: bool  # whether the user's masks stand in for the detector
    patches: PatchRule | None = None  # if set, an encoder gets these patches, with all their pixels
    masks: MaskOptions = pydantic.Field(default_factory=MaskOptions)
    side: Side | None = None  # the edge that a breast is mirrored to
    without_markers: bool = False  # whether only the breast is kept of the foreground
    markers_version: Literal[1, 2] = 1  # of `mammograms.without_markers`
    expected: Expected | None = None  # without it, other input is only warned of
    plans: Plans | None = None  # nnU-Net's. With them, `scaled` also crops and resamples `view`

    @pydantic.field_validator("spacing")
    @classmethod
    def _with_type(cls, spacing: Any, info: pydantic.ValidationInfo) -> Any:
        if scale := info.data.get("scale"):
            return Scale.of(scale, info.data["rank"])
        return Approximate(spacing) if spacing and info.data.get("approximate") else spacing

    @pydantic.field_serializer("spacing")
    def _without_scale(self, _: Any) -> tuple[float, ...] | None:
        return self.millimetres

    @property
    def millimetres(self) -> tuple[float, ...] | None:
        """The resolution that images are resampled to. None if their own does not matter."""
        return None if self.scale else self.spacing

    @property
    def rules(self) -> tuple[Intensity, ...]:
        """The intensity rule of each channel, or one for all."""
        return self.intensity if isinstance(self.intensity, tuple) else (self.intensity,)

    @property
    def source(self) -> str:
        """What the inputs are read from; a key of `data.inputs.SOURCES`."""
        return "pixels" if self.kind in get_args(Kind) else self.kind

    @property
    def summary(self) -> DataSummary:
        return DataSummary(self.kind, self.rank, skips_background=self.background is not None)

    def pixel_settings(self) -> dict[str, Any]:
        """The fields that can change a pixel. The others are only for checks."""
        checks = {"usual_channels", "usual_spacing", "stated_spacing", "dtype", "expected"}
        unused = set() if self.scale else {"scale"}  # so that cached features keep their keys
        unused |= {"markers_version"} if self.markers_version == 1 else set()
        unused |= set() if self.patches else {"patches"}
        unused |= set() if self.plans else {"plans"}
        return self.model_dump(mode="json", exclude=checks | unused)

    @property
    def normalisation(self) -> tuple[tuple[float, ...], ...] | None:
        """The mean and standard deviation, once a network or an earlier run has set them."""
        return None if (self.mean, self.std) == ((0,), (1,)) else (self.mean, self.std)

    def view(self, pyramid: Pyramid) -> Image:
        """The image at the model's resolution. Reads no pixels."""
        name, (channels, *extent) = pyramid.levels[0]._name, pyramid.levels[0].shape
        if len(extent) != self.rank:
            raise Error(
                f"{name} has {len(extent)} axes, and the model takes {self.rank}. "
                "Do not mix pictures with volumes."
            )
        if channels != self.channels and self.channel_files:
            raise Error(
                f"{name} gives {channels} of the model's {self.channels} channels. Give a file "
                f"for each of {', '.join(self.channel_files)}."
            )
        if channels != self.channels and (channels > 1 or len(self.rules) > 1):
            raise Error(
                f"{name} has {channels} channels, and the model takes {self.channels}. "
                "Export it with those channels."
            )
        if self.millimetres:
            resolution.check_factor(pyramid, self.millimetres)
        return pyramid.view(self.spacing)

    def scaled(
        self, pyramid: Pyramid, foreground: Path | None, labels: Image | None = None
    ) -> ScaledImage:
        """`view`, with its background set to a constant wherever `labels` has no foreground."""
        if self.own_masks != (foreground is not None):
            raise Error(
                "The model was trained with foreground masks. Give the image's with --foreground."
                if self.own_masks
                else "The model was trained without foreground masks. Leave out --foreground."
            )
        self.check(pyramid)
        if self.plans:
            return PlannedGrid(self.plans, pyramid).input(self.rules)
        pyramid, ct_channels = self._with_air(pyramid)
        view = self.view(pyramid)
        given: Path | np.ndarray | None = foreground
        measured = view
        if self.without_markers and self.background:
            given = without_markers(self.background, pyramid, self.markers_version)
            measured = without_background(view, pyramid, self.background, given)
        image = without_background(view, pyramid, self.background, given, labels, self.masks)
        # Not on `image`, or the scale would depend on the labels, which prediction lacks.
        if isinstance(self.intensity, tuple):
            tones = measure_channels(self.intensity, measured, pyramid)
        else:
            tones = self.intensity.measure(measured, pyramid)
        fill: Fill = self.background.value(pyramid) if self.background else empty_value(view, tones)
        if ct_channels and (view.shape[0] > 1 or not self.background):
            lows = enumerate(np.resize(tones.low, view.shape[0]).tolist())
            fill = tuple(min(low, AIR if c in ct_channels else 0) for c, low in lows)
        mirrored = self.side is not None and breast_side(image, tones) != self.side
        if self.patches:
            margin = self.background.margin if self.background and self.patches.least_share else 0
            constant = self.background.value(pyramid) if self.background else 0
            image = TissuePatches(view, without_margin(image, margin), self.patches, constant)
        return ScaledImage(image, tones, fill, mirrored=mirrored)

    def patch_rule(self, size: int) -> PatchRule | None:
        """The rule for an encoder's patches of that size, if they need a least share of tissue.

        They do where glass is detected, from the detector's version 3 on. Otherwise every patch
        that touches the mask is taken.
        """
        detector = None if self.own_masks else self.background
        is_tissue = detector and detector.kind == "glass" and detector.version >= 3
        return self.patches or (PatchRule(size) if is_tissue else None)

    def _with_air(self, pyramid: Pyramid) -> tuple[Pyramid, list[int]]:
        """`pyramid` with air where a CT has no values, and its channels that are CT."""
        count = pyramid.levels[0].shape[0]
        ct = [c for c in self.ct_channels if c < count and pyramid.hounsfield[c] is not False]
        if ct and pyramid.parts:
            pyramid = stacked(pyramid.parts, ct)
        if len(ct) == count and pyramid.kind == "volume":
            pyramid = replace(pyramid, kind="ct")
        return pyramid, ct

    def check(self, pyramid: Pyramid) -> None:
        """Raise unless the model is for such an image. Every command does so through `scaled`."""
        self.view(pyramid)
        self.refuse(self._image_differences(pyramid))
        if self.millimetres:
            resolution.warn_if_enlarged(pyramid, self.millimetres)

    def refuse(self, differences: Iterable[str]) -> None:
        """Raise at the first way in which an input is unlike the training inputs."""
        for text in differences:
            if self.expected:
                raise Error(text)
            log.warning("%s", text)

    def _image_differences(self, pyramid: Pyramid) -> Iterator[str]:
        name, count = pyramid.levels[0]._name, pyramid.levels[0].shape[0]
        expected = self.expected or self._implied(pyramid)
        for number, channel in enumerate(expected.channels[:count]):
            yield from channel.differences(pyramid, number, self.rules[number % len(self.rules)])
        is_unusual = self.usual_channels not in (None, count) and expected.coloured is not None
        if is_unusual and is_coloured(pyramid) != expected.coloured:
            own = "has 1 channel" if count == 1 else f"has {count} different channels"
            yield (
                f"{name} {own}, and most training images have {self.usual_channels}. Export it "
                f"with their channels, or leave it out. {MIX} display."
            )
        if self.millimetres and not pyramid.override:
            yield from resolution.doubts(pyramid, expected.overridden)
        if not self.millimetres and self.usual_spacing and (self.approximate or not self.expected):
            yield from resolution.other_scale(pyramid, self.usual_spacing)

    def _implied(self, pyramid: Pyramid) -> Expected:
        """The expected input, inferred from the other fields, for a model without `expected`."""
        eight_bits = self.intensity == Intensity("display") and self.dtype == "uint8"
        channel = Channel(("CT",) if self.kind == "ct" else (), (RANGED,) if eight_bits else ())
        claims = (pyramid.spacing,) if self.stated_spacing and pyramid.spacing else ()
        return Expected((channel,), self.usual_channels != 1, claims)


def empty_value(image: Image, tones: Tones) -> float:
    """The fill value: white for a colour picture, else black; under z-scores, no signal."""
    if image.shape[0] == 3 and image.dtype == np.uint8:
        return tones.high[0]
    return min(tones.low[0], 0) if tones.low < tones.high else tones.low[0]
