"""How a file becomes a network's input, the same in training and in prediction."""

import logging
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import pydantic
from tqdm import tqdm

from gigatrain.config.schema import Data
from gigatrain.data.cases import Case, report
from gigatrain.errors import Error
from gigatrain.images.background import Detector
from gigatrain.images.image import Image
from gigatrain.images.opening import open_pyramid, without_background
from gigatrain.images.pyramid import Pyramid

log = logging.getLogger("gigatrain")

T = TypeVar("T")

_CHECKED_PIXELS = 2**27  # decoded before training, over all images together
_OTHER_SCALE = 1.25  # resolutions further apart than this are worth a warning


class Preprocessing(pydantic.BaseModel):
    """Stored with a model."""

    channels: int
    spacing: tuple[float, ...] | None  # in mm, to resample to
    usual_spacing: float | None  # in mm, of the training images, if they were used as stored
    mean: tuple[float, ...]
    std: tuple[float, ...]
    background: Detector | None
    own_masks: bool  # whether the user's masks stand in for the detector

    def view(self, pyramid: Pyramid) -> Image:
        """The image at the model's resolution. Reads no pixels."""
        image = pyramid.at_spacing(self.spacing) if self.spacing else pyramid.level(0)
        if image.shape[0] not in (1, self.channels):
            raise Error(
                f"{image._name} has {image.shape[0]} channels, and the model takes "
                f"{self.channels}. Export it with those channels."
            )
        return image

    def masked(self, pyramid: Pyramid, foreground: Path | None) -> Image:
        """`view`, with its background set to a constant. It is not yet normalised."""
        if self.own_masks != (foreground is not None):
            raise Error(
                "The model was trained with foreground masks. Give the image's with --foreground."
                if self.own_masks
                else "The model was trained without foreground masks. Leave out --foreground."
            )
        return without_background(self.view(pyramid), pyramid, self.background, foreground)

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


def for_each(
    table: Path, cases: Sequence[Case], doing: str, action: Callable[[Case], T]
) -> dict[Case, T]:
    """What `action` gives for each case. All that fail are reported at once."""
    results, problems = {}, []
    for case in tqdm(cases, doing, leave=False, disable=None, delay=2):
        try:
            results[case] = action(case)
        except Error as error:
            problems.append((case.line, str(error)))
    report(table, problems)
    return results


def open_cases(data: Data, cases: Sequence[Case], decode: bool) -> dict[Case, Pyramid]:
    """With `decode`, some tiles of each image are tried."""
    spacing = wanted_spacing(data)

    def open_case(case: Case) -> Pyramid:
        pyramid = open_pyramid(case.image, data.source_mpp)
        level = pyramid.level_for(spacing) if spacing else 0
        if decode:
            pyramid.levels[level].check(_CHECKED_PIXELS / len(cases))
        return pyramid

    return for_each(data.table, cases, "Opening images", open_case)


def channel_count(pyramids: Sequence[Pyramid]) -> int:
    """Grey images go in as three equal channels, which suits pretrained backbones."""
    most = max(pyramid.levels[0].shape[0] for pyramid in pyramids)
    return 3 if most == 1 else most


def usual_spacing(pyramids: Sequence[Pyramid]) -> float | None:
    known = [pyramid.spacing[-1] for pyramid in pyramids if pyramid.spacing]
    return statistics.median_low(known) if known else None
