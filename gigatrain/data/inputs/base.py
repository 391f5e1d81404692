"""The interface that every source of inputs implements."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import PIL.Image

from gigatrain.config.conditions import DataSummary
from gigatrain.config.schema import Data
from gigatrain.data.cases import ImageFiles
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.data.samples import Sample, ScaledImage
from gigatrain.features.places import Places
from gigatrain.images.image import Image
from gigatrain.images.levels.pyramid import Orientation, Pyramid
from gigatrain.text import printable


class Input(ABC):
    """The opened files of one image. Opening reads only their headers."""

    has_pixels: ClassVar[bool]  # whether the network sees a picture, which can be shown as it is
    pyramid: Pyramid  # only with pixels
    target: Pyramid | None = None

    @abstractmethod
    def __init__(self, files: ImageFiles, orientation: Orientation) -> None:
        self.files = files

    def with_files(self, files: ImageFiles) -> Self:
        """The same opened image, with other masks or boxes."""
        other = copy.copy(self)
        other.files = files
        return other

    @classmethod
    @abstractmethod
    def as_stored(cls, path: Path) -> Image:
        """The values of one file, by which its copies are recognised."""

    @classmethod
    @abstractmethod
    def summarize(cls, data: Data, inputs: Sequence[Self]) -> DataSummary:
        """A summary of what most of these training inputs are like."""

    @classmethod
    @abstractmethod
    def measure(
        cls, data: Data, inputs: Sequence[Self], summary: DataSummary, by_names: bool
    ) -> Preprocessing:
        """The preprocessing for these training inputs. `by_names` is as in `MaskOptions`."""

    @classmethod
    @abstractmethod
    def describe(cls, images: Sequence["PreparedImage"]) -> Iterator[str]:
        """Yield the lines in which `check` sums up a data set."""

    @classmethod
    def files_in(cls, folder: Path) -> list[Path] | None:
        """The inputs in a folder, or None if it is to be searched for images."""
        return None

    @abstractmethod
    def decode(self, data: Data, pixels: float | None) -> None:
        """Read about so many pixels, or all, to find damage early."""

    @abstractmethod
    def view(self, preprocessing: Preprocessing) -> Image:
        """The values at the model's resolution. Reads none, but raises if the shape is wrong."""

    @abstractmethod
    def scaled(self, preprocessing: Preprocessing) -> ScaledImage:
        """The `view` with its background and range. Raises if the model is for other inputs."""

    @abstractmethod
    def thumbnail(self, sample: Sample, side: int) -> PIL.Image.Image | None:
        """A small picture of a sample of this input, if there is anything to show."""

    @abstractmethod
    def canvas(self, image: "PreparedImage") -> "Canvas | None":
        """The canvas that results are drawn on, if there is one."""


@dataclass(eq=False)
class PreparedImage:
    """An input, read as a model's training inputs were."""

    input: Input
    scaled: ScaledImage
    preprocessing: Preprocessing
    suffix: str = ""  # of its name in pictures

    @classmethod
    def of(cls, opened: Input, preprocessing: Preprocessing) -> Self:
        return cls(opened, opened.scaled(preprocessing), preprocessing)

    @property
    def name(self) -> str:
        return printable(self.input.files.paths[0].name) + self.suffix

    @property
    def pyramid(self) -> Pyramid:
        return self.input.pyramid

    @property
    def normalized(self) -> Image:
        """The network's input."""
        return self.scaled.normalized(self.preprocessing.mean, self.preprocessing.std)

    @cached_property
    def canvas(self) -> "Canvas | None":
        return self.input.canvas(self)

    def restored(self, image: Image, labels: bool) -> Image:
        """A result of the network on the file's own grid, with the file's order of axes."""
        return self.pyramid.restore(image, self.preprocessing.spacing, labels)


class Canvas(NamedTuple):
    image: PreparedImage
    places: Places | None = None  # of each vector, if the network's map is a list of vectors
