"""How a file becomes a network's input, the same in training and in prediction."""

import itertools
import logging
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
from tqdm import tqdm

from gigatrain.config.schema import Config, Data, Standardised
from gigatrain.data import resolution
from gigatrain.data.expected import MIX, RANGED, Channel, Expected, is_coloured, mostly_coloured
from gigatrain.data.inputs import stated_resolution
from gigatrain.data.mammograms import Side, breast_side, largest_part
from gigatrain.data.masks import can_go_by_names
from gigatrain.data.resolution import wanted_spacing
from gigatrain.data.samples import ScaledImage, Vectors
from gigatrain.errors import Error
from gigatrain.features.files import FeatureFile, same_encoder
from gigatrain.images.image import Image
from gigatrain.images.intensity import Intensity, Tones, default_intensity, measure_channels
from gigatrain.images.levels.channels import stacked
from gigatrain.images.levels.hounsfield import AIR
from gigatrain.images.levels.pyramid import Approximate, Kind, Orientation, Pyramid
from gigatrain.images.masks.background import Detector, choose_detector
from gigatrain.images.masks.options import MaskOptions
from gigatrain.images.opening import without_background
from gigatrain.images.views.spatial import Fill

log = logging.getLogger("gigatrain.images")

_OTHER_MAGNIFICATION = 1.6  # scanners' nominal magnifications stay within this factor


class Preprocessing(pydantic.BaseModel):
    """Stored with a model, so its fields keep their names."""

    model_config = pydantic.ConfigDict(frozen=True)

    kind: Kind
    rank: int
    channels: int
    usual_channels: int | None = None  # of most training images, before grey is repeated
    approximate: bool = False  # whether the images chose `spacing`, which is then `Approximate`
    spacing: tuple[float, ...] | None  # in mm, to resample to
    usual_spacing: tuple[float, ...] | None  # in mm, of the training images as the model saw them
    stated_spacing: bool = False  # whether the config overrode what the training files claim
    orientation: Orientation | None = None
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
    masks: MaskOptions = pydantic.Field(default_factory=MaskOptions)
    side: Side | None = None  # the edge that a breast is mirrored to
    without_markers: bool = False  # whether only the largest part of the foreground is kept
    expected: Expected | None = None  # without it, other input is only warned of

    @pydantic.field_validator("spacing")
    @classmethod
    def _with_tolerance(cls, spacing: Any, info: pydantic.ValidationInfo) -> Any:
        return Approximate(spacing) if spacing and info.data.get("approximate") else spacing

    @staticmethod
    def of(
        config: Config, pyramids: Sequence[Pyramid], masks: Iterable[Path | None], skip_glass: bool
    ) -> "Preprocessing":
        """Choose by what most of the training images, `pyramids`, are like.

        `skip_glass` is what `data.background: auto` means for slides.
        """
        data = config.data
        if data.features:
            return _of_features([p for p in pyramids if isinstance(p, FeatureFile)])
        kind, rank = statistics.mode((p.kind, len(p.levels[0].shape) - 1) for p in pyramids)
        alike = [p for p in pyramids if (p.kind, len(p.levels[0].shape) - 1) == (kind, rank)]
        of_rank = [p for p in pyramids if len(p.levels[0].shape) - 1 == rank]
        approximate = not (data.mpp or data.spacing or resolution.are_unscaled_xrays(of_rank))
        spacing = resolution.settled_spacing(of_rank) if approximate else wanted_spacing(data, rank)
        background = "skip" if data.foreground else data.background
        if background == "auto" and not (skip_glass and kind == "slide"):
            background = "keep"
        if data.side and rank != 2:
            raise Error("data.side is for mammograms, and these are volumes. Leave it out.")
        by_names = not data.labels and can_go_by_names(masks, config.train.class_weights)
        counts = [p.levels[0].shape[0] for p in alike]
        channels = statistics.mode([count for count in counts if count > 1] or counts)
        complete = [p for p in of_rank if p.levels[0].shape[0] == channels]
        bar = tqdm(complete, "Reading values", leave=False, disable=None, delay=2)
        hounsfield = list(zip(*(p.hounsfield for p in bar), strict=True))
        is_ct = kind == "volume" and all(map(statistics.mode, hounsfield))
        intensity = _intensity(data, of_rank, channels)
        usual_channels = statistics.mode(counts)
        usual = [p for p in alike if p.levels[0].shape[0] == usual_channels]
        coloured = mostly_coloured(usual)
        others = (p for p in of_rank if p.levels[0].shape[0] != usual_channels)
        mixed = data.intensity != "auto" and any(is_coloured(p) != coloured for p in others)
        expected = Expected(
            _expected_channels(data, of_rank, intensity, channels),
            None if mixed else coloured,
            resolution.overridden_claims(of_rank),
        )
        return Preprocessing(
            kind="ct" if is_ct else kind,
            rank=rank,
            channels=channels,
            usual_channels=usual_channels,
            approximate=approximate,
            spacing=spacing,
            usual_spacing=spacing or resolution.median_spacing(of_rank),
            stated_spacing=stated_resolution(data),
            orientation=data.orientation or "auto",
            alpha=data.alpha,
            dtype=statistics.mode(p.levels[0].dtype.name for p in alike),
            intensity=intensity,
            ct_channels=tuple(c for c, found in enumerate(hounsfield) if any(found)),
            channel_files=data.image if isinstance(data.image, tuple) and data.image[1:] else (),
            background=choose_detector(background, alike),
            own_masks=bool(data.foreground),
            masks=MaskOptions.new(data.mask_axes, data.annotation_origin, by_names),
            side=data.side,
            without_markers=data.markers == "remove",
            expected=expected,
        )

    @property
    def rules(self) -> tuple[Intensity, ...]:
        """The intensity rule of each channel, or one for all."""
        return self.intensity if isinstance(self.intensity, tuple) else (self.intensity,)

    @property
    def read_as(self) -> Orientation:
        """The orientation to open files with. A model that stores none took them as stored."""
        return self.orientation or "stored"

    @property
    def of_features(self) -> bool:
        """Whether the network takes feature files, in place of images."""
        return self.kind == "features"

    @property
    def normalisation(self) -> tuple[tuple[float, ...], ...] | None:
        """The mean and the deviation, once a network or an earlier run has set them."""
        return None if (self.mean, self.std) == ((0,), (1,)) else (self.mean, self.std)

    def view(self, pyramid: Pyramid) -> Image:
        """The image at the model's resolution. Reads no pixels."""
        name, (channels, *extent) = pyramid.levels[0]._name, pyramid.levels[0].shape
        if self.of_features and channels != self.channels:
            raise Error(
                f"{name} has vectors of {channels} values, and the model takes {self.channels}. "
                "Make all feature files with one encoder."
            )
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
        if self.spacing:
            resolution.check_factor(pyramid, self.spacing)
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
        if self.of_features:
            return Vectors(self.view(pyramid), Tones((0,), (1,)), 0)
        pyramid, ct_channels = self._with_air(pyramid)
        view = self.view(pyramid)
        given: Path | np.ndarray | None = foreground
        measured = view
        if self.without_markers and self.background:
            given = largest_part(self.background.find(pyramid))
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
        return ScaledImage(image, tones, fill, mirrored=mirrored)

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
        if isinstance(pyramid, FeatureFile):
            differences = self._feature_differences(pyramid)
        else:
            differences = self._image_differences(pyramid)
        for text in differences:
            if self.expected:
                raise Error(text)
            log.warning("%s", text)
        if self.spacing:
            resolution.warn_if_enlarged(pyramid, self.spacing)

    def _feature_differences(self, file: FeatureFile) -> Iterator[str]:
        if self.encoder and file.encoder and not same_encoder(file.encoder, self.encoder):
            yield (
                f"{file.path} is from {file.encoder}, and the model is for {self.encoder}. Make "
                "all feature files with one encoder, under one name."
            )
        own, usual = file.magnification, self.expected and self.expected.magnification
        if own and usual and max(own / usual, usual / own) > _OTHER_MAGNIFICATION:
            yield (
                f"{file.path} has patches at {own:.3g}×, and the model is for {usual:.3g}×. Make "
                "all feature files at one magnification."
            )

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
        if self.spacing and not pyramid.override:
            yield from resolution.doubts(pyramid, expected.overridden)
        if not self.spacing and self.usual_spacing and (self.approximate or not self.expected):
            yield from resolution.other_scale(pyramid, self.usual_spacing)

    def _implied(self, pyramid: Pyramid) -> Expected:
        """What the other fields tell of a model that has no `expected`."""
        eight_bits = self.intensity == Intensity("display") and self.dtype == "uint8"
        channel = Channel(("CT",) if self.kind == "ct" else (), (RANGED,) if eight_bits else ())
        claims = (pyramid.spacing,) if self.stated_spacing and pyramid.spacing else ()
        return Expected((channel,), self.usual_channels != 1, claims)


def _given_rules(data: Data, channels: int) -> list[Any]:
    """What data.intensity says for each channel."""
    rules: Any = data.intensity
    if not isinstance(rules, tuple) or isinstance(rules[0], float):
        rules = [rules]
    if len(rules) not in (1, channels):
        raise Error(
            f"data.intensity has {len(rules)} rules, and the images have {channels} channels. "
            "Give one rule, or one for each channel."
        )
    return list(itertools.islice(itertools.cycle(rules), channels))


def _intensity(
    data: Data, pyramids: Sequence[Pyramid], channels: int
) -> Intensity | tuple[Intensity, ...]:
    def rule_of(channel: int, given: Any) -> Intensity:
        if isinstance(given, Standardised):
            return Intensity("window", given.window, (given.mean, given.std))
        if isinstance(given, tuple):
            return Intensity("window", given)
        if given == "auto":
            return statistics.mode(default_intensity(p, channel % len(p.files)) for p in pyramids)
        return Intensity(given)

    rules = tuple(itertools.starmap(rule_of, enumerate(_given_rules(data, channels))))
    return rules[0] if len(set(rules)) == 1 and not pyramids[0].parts else rules


def _expected_channels(
    data: Data,
    pyramids: Sequence[Pyramid],
    intensity: Intensity | tuple[Intensity, ...],
    channels: int,
) -> tuple[Channel, ...]:
    rules = intensity if isinstance(intensity, tuple) else (intensity,) * channels
    return tuple(
        Channel.of([p for p in pyramids if c < len(p.files)], c, rules[c], given != "auto")
        for c, given in enumerate(_given_rules(data, channels))
    )


def _of_features(files: Sequence[FeatureFile]) -> Preprocessing:
    magnifications: list[float | None] = [f.magnification for f in files if f.magnification]
    return Preprocessing(
        kind="features",
        rank=2,
        channels=statistics.mode(file.levels[0].shape[0] for file in files),
        spacing=None,
        usual_spacing=None,
        dtype="float32",
        expected=Expected(magnification=statistics.mode(magnifications or [None])),
        encoder=statistics.mode([file.encoder for file in files if file.encoder] or [None]),
        intensity=Intensity("display"),
        background=None,
        own_masks=False,
    )


def empty_value(image: Image, tones: Tones) -> float:
    """White for a colour picture, and otherwise black; under z-scores, no signal."""
    if image.shape[0] == 3 and image.dtype == np.uint8:
        return tones.high[0]
    return min(tones.low[0], 0) if tones.low < tones.high else tones.low[0]
