"""How a file becomes a network's input, the same in training and in prediction."""

import logging
import statistics
from collections.abc import Sequence
from pathlib import Path

import pydantic
from tqdm import tqdm

from gigatrain.config.schema import Data
from gigatrain.data.cases import Case, report
from gigatrain.errors import Error
from gigatrain.images.image import Image
from gigatrain.images.opening import open_pyramid
from gigatrain.images.pyramid import Pyramid

log = logging.getLogger("gigatrain")

_CHECKED_PIXELS = 2**27  # decoded before training, over all images together
_OTHER_SCALE = 1.25  # resolutions further apart than this are worth a warning


class Preprocessing(pydantic.BaseModel):
    """Stored with a model."""

    channels: int
    spacing: tuple[float, ...] | None  # in mm, to resample to
    usual_spacing: float | None  # in mm, of the training images, if they were used as stored
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def view(self, pyramid: Pyramid) -> Image:
        """The image at the model's resolution, not yet normalised."""
        image = pyramid.at_spacing(self.spacing) if self.spacing else pyramid.level(0)
        if image.shape[0] not in (1, self.channels):
            raise Error(
                f"{image._name} has {image.shape[0]} channels, and the model takes "
                f"{self.channels}. Export it with those channels."
            )
        return image

    def warn_of_scale(self, image: Image) -> bool:
        if self.usual_spacing and image.spacing:
            ratio = image.spacing[-1] / self.usual_spacing
            if max(ratio, 1 / ratio) > _OTHER_SCALE:
                log.warning(
                    "%s has %.3g µm per pixel, and most training images have %.3g. Set data.mpp "
                    "when training, so that every image is read at one scale.",
                    image._name,
                    image.spacing[-1] * 1000,
                    self.usual_spacing * 1000,
                )
                return True
        return False


def wanted_spacing(data: Data) -> tuple[float, ...] | None:
    spacing = data.mpp / 1000 if data.mpp else data.spacing
    if isinstance(spacing, tuple) and len(spacing) != 2:
        raise Error("data.spacing: give one number, or one for each of the 2 axes.")
    return (spacing, spacing) if isinstance(spacing, float) else spacing


def open_cases(data: Data, cases: Sequence[Case], decode: bool) -> dict[Path, Pyramid]:
    """Open every image, and report all that fail at once. With `decode`, try some of their tiles."""
    pyramids: dict[Path, Pyramid] = {}
    problems, spacing = [], wanted_spacing(data)
    for case in tqdm(cases, "Opening images", leave=False, disable=None, delay=2):
        try:
            if case.image not in pyramids:
                pyramid = open_pyramid(case.image, data.source_mpp)
                level = pyramid.level_for(spacing) if spacing else 0
                if decode:
                    pyramid.levels[level].check(_CHECKED_PIXELS / len(cases))
                pyramids[case.image] = pyramid
        except Error as error:
            problems.append((case.line, str(error)))
    report(data.table, problems)
    return pyramids


def channel_count(pyramids: Sequence[Pyramid]) -> int:
    """Grey images go in as three equal channels, which suits pretrained backbones."""
    most = max(pyramid.levels[0].shape[0] for pyramid in pyramids)
    return 3 if most == 1 else most


def usual_spacing(pyramids: Sequence[Pyramid]) -> float | None:
    known = [pyramid.spacing[-1] for pyramid in pyramids if pyramid.spacing]
    return statistics.median_low(known) if known else None
