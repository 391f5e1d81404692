"""How a file becomes a network's input, the same in training and in prediction."""

import itertools
import logging
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from gigatrain.config.schema import Config, Data, Standardised
from gigatrain.data.inputs import stated_resolution
from gigatrain.data.mammograms import Side, breast_side, largest_part
from gigatrain.data.masks import can_go_by_names
from gigatrain.data.samples import ScaledImage, Vectors
from gigatrain.errors import Error
from gigatrain.features.files import FeatureFile
from gigatrain.images.image import Image
from gigatrain.images.intensity import Intensity, Tones, default_intensity, measure_channels
from gigatrain.images.levels.pyramid import Kind, Orientation, Pyramid
from gigatrain.images.masks.background import Detector, choose_detector
from gigatrain.images.masks.options import MaskOptions
from gigatrain.images.opening import without_background
from gigatrain.units import format_shape

log = logging.getLogger("gigatrain.images")

_OTHER_SCALE = 1.25  # resolutions further apart than this are worth a warning
_ENLARGED = 1.9  # so is an image enlarged this much, as a 20× slide is for a 40× model
_MOST_ENLARGED = 16  # an X-ray or a volume is refused beyond this
# A picture or a volume may show anything, so only these can be told apart.
_MODALITIES = {"slide": "a slide", "xray": "an X-ray", "ct": "a CT scan"}


class Preprocessing(pydantic.BaseModel):
    """Stored with a model, so its fields keep their names."""

    model_config = pydantic.ConfigDict(frozen=True)

    kind: Kind
    rank: int
    channels: int
    usual_channels: int | None = None  # of most training images, before grey is repeated
    spacing: tuple[float, ...] | None  # in mm, to resample to
    usual_spacing: tuple[float, ...] | None  # in mm, of the training images as the model saw them
    stated_spacing: bool = False  # whether the config overrode what the training files claim
    orientation: Orientation | None = None
    dtype: str = "uint8"  # of most training images
    encoder: str | None = None  # that most feature files of the training set name
    intensity: Intensity | tuple[Intensity, ...]  # for all channels, or for each
    channel_files: tuple[str, ...] = ()  # data.image, if it is a list
    mean: tuple[float, ...] = (0,)
    std: tuple[float, ...] = (1,)
    background: Detector | None
    own_masks: bool  # whether the user's masks stand in for the detector
    masks: MaskOptions = pydantic.Field(default_factory=MaskOptions)
    side: Side | None = None  # the edge that a breast is mirrored to
    without_markers: bool = False  # whether only the largest part of the foreground is kept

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
        spacing = wanted_spacing(data, rank)
        known = [own for p in alike if (own := p.view(None).spacing)]
        usual = tuple(map(statistics.median_low, zip(*known, strict=True))) or None
        background = "skip" if data.foreground else data.background
        if background == "auto" and not (skip_glass and kind == "slide"):
            background = "keep"
        if data.side and rank != 2:
            raise Error("data.side is for mammograms, and these are volumes. Leave it out.")
        by_names = not data.labels and can_go_by_names(masks, config.train.class_weights)
        counts = [p.levels[0].shape[0] for p in alike]
        channels = statistics.mode([count for count in counts if count > 1] or counts)
        return Preprocessing(
            kind=kind,
            rank=rank,
            channels=channels,
            usual_channels=statistics.mode(counts),
            spacing=spacing,
            usual_spacing=spacing or usual,
            stated_spacing=stated_resolution(data),
            orientation=data.orientation,
            dtype=statistics.mode(p.levels[0].dtype.name for p in alike),
            intensity=_intensity(data, alike, channels),
            channel_files=data.image if isinstance(data.image, tuple) and data.image[1:] else (),
            background=choose_detector(background, alike),
            own_masks=bool(data.foreground),
            masks=MaskOptions(data.mask_axes, data.annotation_origin, by_names),
            side=data.side,
            without_markers=data.markers == "remove",
        )

    @property
    def rules(self) -> tuple[Intensity, ...]:
        """The intensity rule of each channel, or one for all."""
        return self.intensity if isinstance(self.intensity, tuple) else (self.intensity,)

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
        image = pyramid.view(self.spacing)
        times = self._enlargement(pyramid)
        if times > _MOST_ENLARGED and pyramid.kind not in ("slide", "picture"):
            raise Error(
                f"{name} is {_MODALITIES.get(pyramid.kind, 'a volume')}, and the model's "
                f"resolution would enlarge it {times:.0f} times, to "
                f"{format_shape(image.shape[1:])} pixels. Use a model for such images, or correct "
                "data.mpp (in µm), data.spacing (in mm) or the file's source_spacing."
            )
        return image

    def _enlargement(self, pyramid: Pyramid) -> float:
        """The factor of the axis that is enlarged least, since thick slices are common."""
        return 1 / max(pyramid.grid(self.spacing)[1])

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
        if self.of_features:
            return Vectors(self.view(pyramid), Tones((0,), (1,)), 0)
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
        fill = self.background.value(pyramid) if self.background else empty_value(view, tones)
        mirrored = self.side is not None and breast_side(image, tones) != self.side
        return ScaledImage(image, tones, fill, mirrored=mirrored)

    def warn_if_unlike(self, pyramids: Iterable[Pyramid]) -> None:
        """For each way to differ from the training images, warn of the first image that does."""
        first: dict[str, str] = {}
        counts: Counter[str] = Counter()
        for pyramid in pyramids:
            for way, text in self._differences(pyramid):
                first.setdefault(way, f"{pyramid.levels[0]._name} {text}")
                counts[way] += 1
        for way, text in first.items():
            count = f" ({counts[way]} such images)" if counts[way] > 1 else ""
            log.warning("%s%s", text, count, extra={"topic": way})

    def _differences(self, pyramid: Pyramid) -> Iterator[tuple[str, str]]:
        if isinstance(pyramid, FeatureFile):
            if self.encoder and pyramid.encoder not in (None, self.encoder):
                fact = f"is from {pyramid.encoder}, and most training files from {self.encoder}."
                yield "encoder", f"{fact} Unless these are the same, its result means nothing."
            return
        image = self.view(pyramid)
        unit, key, factor = ("µm", "mpp", 1000) if self.kind == "slide" else ("mm", "spacing", 1)
        if pyramid.kind != self.kind and {pyramid.kind, self.kind} <= _MODALITIES.keys():
            own_kind, usual_kind = _MODALITIES[pyramid.kind], _MODALITIES[self.kind]
            fact = f"is {own_kind}, and the model is for {usual_kind}."
            yield "kind", f"{fact} Leave it out, or use another model."
        # Older models do not say whether their three channels were a grey image repeated.
        count = image.shape[0]
        usual_count = self.usual_channels or (count if self.channels == 3 else self.channels)
        if count != usual_count:
            fact = "has 1 channel, which is repeated" if count == 1 else f"has {count} channels"
            fact += f", and most training images have {usual_count}."
            yield "channels", f"{fact} Export every image with the same channels."
        if self.spacing and (times := self._enlargement(pyramid)) > _ENLARGED:
            fact = f"is enlarged {times:.3g} times to reach {min(self.spacing) * factor:.3g} {unit}"
            fix = f"Give a finer scan, train with a larger data.{key}, or correct source_{key}."
            yield "coarse", f"{fact} per pixel, so it lacks the detail of that resolution. {fix}"
        if self.usual_spacing and image.spacing:
            own, usual = image.spacing[-1] * factor, self.usual_spacing[-1] * factor
            if max(own / usual, usual / own) > _OTHER_SCALE:
                fact = f"has {own:.3g} {unit} per pixel, and most training images have {usual:.3g}."
                yield "scale", f"{fact} Train with data.{key} to read every image at one scale."
        if self.stated_spacing and self.spacing and not pyramid.override:
            fact = "is read at the resolution that it claims, which in training was overridden."
            yield "claim", f"{fact} If it is wrong here too, state it with source_{key}."
        if (
            self.intensity == Intensity("display")
            and not pyramid.display
            and image.dtype != self.dtype
        ):
            fact = f"holds {image.dtype}, and most training images hold {self.dtype}."
            yield "depth", f"{fact} Convert it if it does not fill its range, or it will look dark."


def _intensity(
    data: Data, pyramids: Sequence[Pyramid], channels: int
) -> Intensity | tuple[Intensity, ...]:
    def rule_of(given: Any, files: Iterable[Pyramid]) -> Intensity:
        if isinstance(given, Standardised):
            return Intensity("window", given.window, (given.mean, given.std))
        if isinstance(given, tuple):
            return Intensity("window", given)
        return (
            statistics.mode(map(default_intensity, files)) if given == "auto" else Intensity(given)
        )

    rules: Any = data.intensity
    if not isinstance(rules, tuple) or isinstance(rules[0], float):
        rules = [rules]
    if len(rules) == 1 and not pyramids[0].parts:
        return rule_of(rules[0], pyramids)
    if len(rules) not in (1, channels):
        raise Error(
            f"data.intensity has {len(rules)} rules, and the images have {channels} channels. "
            "Give one rule, or one for each channel."
        )
    by_channel = zip(*(p.files for p in pyramids if len(p.files) == channels), strict=True)
    return tuple(map(rule_of, itertools.cycle(rules), by_channel))


def _of_features(files: Sequence[FeatureFile]) -> Preprocessing:
    return Preprocessing(
        kind="features",
        rank=2,
        channels=statistics.mode(file.levels[0].shape[0] for file in files),
        spacing=None,
        usual_spacing=None,
        dtype="float32",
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


def wanted_spacing(data: Data, rank: int) -> tuple[float, ...] | None:
    spacing = data.mpp / 1000 if data.mpp else data.spacing
    if isinstance(spacing, tuple) and len(spacing) != rank:
        raise Error(f"data.spacing: give one number, or one for each of the {rank} axes.")
    return (spacing,) * rank if isinstance(spacing, float) else spacing
