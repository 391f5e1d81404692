"""Feature files as inputs. Their vectors take the place of an image and a backbone."""

import logging
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import PIL.Image

from gigatrain.config.conditions import DataSummary
from gigatrain.config.schema import Data
from gigatrain.data.cases import ImageFiles
from gigatrain.data.expected import Expected
from gigatrain.data.inputs.base import Canvas, Input, PreparedImage
from gigatrain.data.inputs.pixels import PixelInput, spread
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.data.samples import Sample, ScaledImage, Unscaled
from gigatrain.errors import Error
from gigatrain.features.files import SUFFIXES, open_features, same_encoder
from gigatrain.features.places import outline, places_on
from gigatrain.images.image import Image
from gigatrain.images.intensity import Intensity, Tones, default_intensity
from gigatrain.images.levels.pyramid import Orientation
from gigatrain.text import natural

log = logging.getLogger("gigatrain")

_OTHER_MAGNIFICATION = 1.6  # scanners' nominal magnifications stay within this factor


class FeatureInput(Input):
    has_pixels = False

    def __init__(self, files: ImageFiles, orientation: Orientation) -> None:
        super().__init__(files, orientation)
        self.file = open_features(*files.paths)

    @classmethod
    def as_stored(cls, path: Path) -> Image:
        return open_features(path).vectors

    @classmethod
    def summarize(cls, data: Data, inputs: Sequence[Self]) -> DataSummary:
        return DataSummary("features", 2)

    @classmethod
    def measure(
        cls, data: Data, inputs: Sequence[Self], summary: DataSummary, by_names: bool
    ) -> Preprocessing:
        files = [one.file for one in inputs]
        magnifications: list[float | None] = [f.magnification for f in files if f.magnification]
        return Preprocessing(
            kind="features",
            rank=2,
            channels=statistics.mode(file.vectors.width for file in files),
            spacing=None,
            usual_spacing=None,
            orientation="stored",
            dtype="float32",
            expected=Expected(magnification=statistics.mode(magnifications or [None])),
            encoder=statistics.mode([file.encoder for file in files if file.encoder] or [None]),
            intensity=Intensity("display"),
            background=None,
            own_masks=False,
        )

    @classmethod
    def describe(cls, images: Sequence[PreparedImage]) -> Iterator[str]:
        counts = spread([image.scaled.image.shape[1] for image in images], str)
        yield f"Vectors of {images[0].preprocessing.channels} values in a file: {counts}"

    @classmethod
    def files_in(cls, folder: Path) -> list[Path]:
        """The folder's feature files. Subfolders hold CLAM's copies or TRIDENT's other encoders."""
        paths = (path for path in folder.glob("[!.]*") if path.suffix.lower() in SUFFIXES)
        if files := sorted(paths, key=lambda path: natural(path.name)):
            return files
        raise Error(f"The model takes feature files, and {folder} has no .h5 or .pt file in it.")

    def decode(self, data: Data, pixels: float | None) -> None:
        self.file.vectors.check(pixels or math.inf)

    def view(self, preprocessing: Preprocessing) -> Image:
        if (width := self.file.vectors.width) != preprocessing.channels:
            raise Error(
                f"{self.file.path} has vectors of {width} values, and the model takes "
                f"{preprocessing.channels}. Make all feature files with one encoder."
            )
        return self.file.vectors

    def scaled(self, preprocessing: Preprocessing) -> ScaledImage:
        if self.files.foreground:
            raise Error("The model was trained without foreground masks. Leave out --foreground.")
        vectors = self.view(preprocessing)
        preprocessing.refuse(self._differences(preprocessing))
        return Unscaled(vectors, Tones((0,), (1,)), 0)

    def _differences(self, preprocessing: Preprocessing) -> Iterator[str]:
        file, encoder, expected = self.file, preprocessing.encoder, preprocessing.expected
        if encoder and file.encoder and not same_encoder(file.encoder, encoder):
            yield (
                f"{file.path} is from {file.encoder}, and the model is for {encoder}. Make "
                "all feature files with one encoder, under one name."
            )
        stated, usual = file.magnification, expected and expected.magnification
        if stated and usual and max(stated / usual, usual / stated) > _OTHER_MAGNIFICATION:
            yield (
                f"{file.path} has patches at {stated:.3g}×, and the model is for {usual:.3g}×. "
                "Make all feature files at one magnification."
            )

    def thumbnail(self, sample: Sample, side: int) -> PIL.Image.Image | None:
        return outline(self.file, side)

    def canvas(self, image: PreparedImage) -> Canvas | None:
        """The slide that the features are from, if it is named and the file has coordinates."""
        if not self.files.slide:
            return None
        files = replace(self.files, paths=(self.files.slide,), source="pixels")
        slide = PixelInput(files, image.preprocessing.orientation)
        if (places := places_on(self.file, pyramid := slide.pyramid)) is None:
            advice = "Give an h5 file with 'coords'"
            log.warning("%s has no coordinates, so no heatmap. %s.", image.name, advice)
            return None
        view = pyramid.view(None)
        scaled = ScaledImage(view, default_intensity(pyramid).measure(view, pyramid), 0)
        as_stored = {"kind": pyramid.kind, "channels": view.shape[0]}
        preprocessing = image.preprocessing.model_copy(update=as_stored)
        return Canvas(PreparedImage(slide, scaled, preprocessing, image.suffix), places)
