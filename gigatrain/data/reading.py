"""How a file becomes a network's input, the same in training and in prediction."""

import logging
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pydantic

from gigatrain.config.schema import Config, Data
from gigatrain.data.samples import Picture
from gigatrain.errors import Error
from gigatrain.images.background import Detector, choose_detector
from gigatrain.images.image import Image
from gigatrain.images.intensity import Intensity, Tones, default_intensity
from gigatrain.images.opening import without_background
from gigatrain.images.pyramid import Kind, Pyramid

log = logging.getLogger("gigatrain")

_OTHER_SCALE = 1.25  # resolutions further apart than this are worth a warning


class Preprocessing(pydantic.BaseModel):
    """Stored with a model."""

    kind: Kind
    rank: int
    channels: int
    spacing: tuple[float, ...] | None  # in mm, to resample to
    usual_spacing: tuple[float, ...] | None  # in mm, of the training images as the model saw them
    intensity: Intensity
    mean: tuple[float, ...] = (0,)
    std: tuple[float, ...] = (1,)
    background: Detector | None
    own_masks: bool  # whether the user's masks stand in for the detector

    @staticmethod
    def of(config: Config, pyramids: Sequence[Pyramid]) -> "Preprocessing":
        """By what most of the training images are like."""
        data = config.data
        kind, rank = statistics.mode((p.kind, len(p.levels[0].shape) - 1) for p in pyramids)
        alike = [p for p in pyramids if (p.kind, len(p.levels[0].shape) - 1) == (kind, rank)]
        spacing = wanted_spacing(data, rank)
        known = [own for p in alike if (own := p.view(None).spacing)]
        usual = tuple(map(statistics.median_low, zip(*known, strict=True))) or None
        if isinstance(data.intensity, tuple):
            intensity = Intensity("window", data.intensity)
        elif data.intensity == "auto":
            intensity = statistics.mode(map(default_intensity, alike))
        else:
            intensity = Intensity(data.intensity)
        background = "skip" if data.foreground else data.background
        if background == "auto" and (config.task == "translation" or kind != "slide"):
            background = "keep"
        counts = [p.levels[0].shape[0] for p in alike]
        return Preprocessing(
            kind=kind,
            rank=rank,
            channels=statistics.mode([count for count in counts if count > 1] or counts),
            spacing=spacing,
            usual_spacing=spacing or usual,
            intensity=intensity,
            background=choose_detector(background, alike),
            own_masks=bool(data.foreground),
        )

    def view(self, pyramid: Pyramid) -> Image:
        """The image at the model's resolution. Reads no pixels."""
        name, (channels, *extent) = pyramid.levels[0]._name, pyramid.levels[0].shape
        if len(extent) != self.rank:
            raise Error(
                f"{name} has {len(extent)} axes, and the model takes {self.rank}. "
                "Do not mix pictures with volumes."
            )
        if channels not in (1, self.channels):
            raise Error(
                f"{name} has {channels} channels, and the model takes {self.channels}. "
                "Export it with those channels."
            )
        return pyramid.view(self.spacing)

    def picture(
        self, pyramid: Pyramid, foreground: Path | None, labels: Image | None = None
    ) -> Picture:
        """`view`, with its background set to a constant wherever `labels` has no foreground."""
        if self.own_masks != (foreground is not None):
            raise Error(
                "The model was trained with foreground masks. Give the image's with --foreground."
                if self.own_masks
                else "The model was trained without foreground masks. Leave out --foreground."
            )
        view = self.view(pyramid)
        image = without_background(view, pyramid, self.background, foreground, labels)
        # Not of `image`, or the scale would depend on the labels, which prediction lacks.
        tones = self.intensity.measure(view, pyramid)
        fill = self.background.value(pyramid) if self.background else empty_value(view, tones)
        return Picture(image, tones, fill)

    def warn_of_scale(self, image: Image) -> bool:
        if self.usual_spacing and image.spacing:
            ratio = image.spacing[-1] / self.usual_spacing[-1]
            if max(ratio, 1 / ratio) > _OTHER_SCALE:
                unit, key, factor = (
                    ("µm", "mpp", 1000) if self.kind == "slide" else ("mm", "spacing", 1)
                )
                log.warning(
                    "%s has %.3g %s per pixel, and most training images have %.3g. Set data.%s "
                    "when training, so that every image is read at one scale.",
                    *(image._name, image.spacing[-1] * factor, unit),
                    *(self.usual_spacing[-1] * factor, key),
                )
                return True
        return False


def empty_value(image: Image, tones: Tones) -> float:
    """White for a colour picture, and otherwise black."""
    return (tones.high if image.shape[0] == 3 and image.dtype == np.uint8 else tones.low)[0]


def wanted_spacing(data: Data, rank: int) -> tuple[float, ...] | None:
    spacing = data.mpp / 1000 if data.mpp else data.spacing
    if isinstance(spacing, tuple) and len(spacing) != rank:
        raise Error(f"data.spacing: give one number, or one for each of the {rank} axes.")
    return (spacing,) * rank if isinstance(spacing, float) else spacing
