"""The lazy images of a case, ready for a network, and batches of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from gigatrain.data.cases import Case
from gigatrain.data.crops import LabelPlaces
from gigatrain.images.image import Image, Region, View
from gigatrain.images.intensity import Jitter, Normalized, Tones
from gigatrain.images.masks.matching import Shapes
from gigatrain.images.reading.reader import Kept, Reader
from gigatrain.images.views.spatial import Fill
from gigatrain.images.views.stacked import Stacked


@dataclass(frozen=True)
class ScaledImage:
    """An image in its stored values, with the mapping of those to the range 0 to 1."""

    image: Image
    tones: Tones
    fill: Fill  # the stored value for corners that a rotation brings in
    jitter: Jitter | None = None
    mirrored: bool = False  # whether the network sees it with left and right exchanged
    evidence: Image | None = None  # in a task that pools: its labels on the grid of `image`, if any

    @property
    def evidence_as_seen(self) -> Image | None:
        return self.evidence.flip(-1) if self.evidence and self.mirrored else self.evidence

    @cached_property  # the engine recognises an image that it has read ahead by its identity
    def _as_seen(self) -> Image:
        return self.image.flip(-1) if self.mirrored else self.image

    def normalized(self, mean: Any, std: Any) -> Image:
        return Normalized(self._as_seen, mean, std, self.tones, self.jitter)


class Unscaled(ScaledImage):
    """Feature vectors, which the network takes as they are."""

    def normalized(self, mean: Any, std: Any) -> Image:
        return self.image


def computed_pixels(image: Image) -> float:
    """The number of pixels that are not skipped as background."""
    return math.prod(image.shape[1:]) * image._foreground_share


@dataclass(frozen=True)
class Sample:
    """The input of one case, with its mask or its target if it has one."""

    source: ScaledImage
    labels: Image | None = None  # on the grid of `source`
    target: ScaledImage | None = None
    bag: tuple[ScaledImage, ...] = ()  # all images, if there are several; `source` is the largest
    places: LabelPlaces | None = None  # if crops follow the labels
    # The pixels of each class, also in skipped background. Set where validation skips some.
    label_counts: dict[int, int] | None = None
    shapes: Shapes | None = None  # its boxes, for pictures

    @staticmethod
    def of_bag(sources: Sequence[ScaledImage]) -> "Sample":
        """The sample of a bag. Its images run one at a time, so the largest is planned for."""
        largest = max(sources, key=lambda source: math.prod(source.image.shape[1:]))
        return Sample(largest, bag=tuple(sources))

    @property
    def sources(self) -> tuple[ScaledImage, ...]:
        return self.bag or (self.source,)


@dataclass(frozen=True)
class Batch:
    """The cases that go through the network in one call, each with its sample."""

    cases: tuple[Case, ...]
    samples: tuple[Sample, ...]
    # Of several samples, once made. The engine knows an image that it read ahead by its identity.
    arguments: list[Image] = field(default_factory=list, compare=False)

    @property
    def name(self) -> str:
        """The names of the batch's cases, for messages."""
        return ", ".join(dict.fromkeys(case.name for case in self.cases))


class AsFloats(View):
    """An image as floats, which the engine requires. A mask is still sent as bytes."""

    def __init__(self, stored: Image) -> None:
        super().__init__(stored, dtype=np.float32)
        self.stored = stored

    def _read(self, region: Region) -> np.ndarray:
        return self.stored._read(region).astype(np.float32)

    def blank(self, spans: Sequence[tuple[Any, Any]]) -> np.ndarray | None:
        return self.stored._blank(spans)

    def reader(self, kept: Kept | None = None) -> Reader:
        return Reader(self.stored, kept)

    def prepare(self, tile: Any, dtype: Any) -> Any:
        return tile.to(dtype)


class BatchOfImages(AsFloats):
    """Inputs of one shape, which the engine makes into one tensor (N, C, *spatial)."""

    def __init__(self, images: Sequence[Image]) -> None:
        super().__init__(Stacked([i.stored if isinstance(i, AsFloats) else i for i in images]))
        self.batch = len(images)
