"""Images as inputs: slides, pictures, X-rays and volumes."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import PIL.Image
import PIL.ImageOps

from gigatrain.config.conditions import DataSummary
from gigatrain.config.schema import Data
from gigatrain.data.cases import ImageFiles
from gigatrain.data.inputs import measuring
from gigatrain.data.inputs.base import Canvas, Input, PreparedImage
from gigatrain.data.planned import PlannedImage
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.data.resolution import format_spacing, wanted_spacing
from gigatrain.data.samples import Sample, ScaledImage
from gigatrain.errors import Error
from gigatrain.images import preview
from gigatrain.images.formats import read_as_stored
from gigatrain.images.image import Image
from gigatrain.images.levels.pyramid import Orientation, Pyramid
from gigatrain.images.opening import open_channels
from gigatrain.images.storage.arrays import InMemory
from gigatrain.images.storage.blocks import Level
from gigatrain.images.views.masked import masked_like
from gigatrain.units import format_shape

_NAMED = 5  # lines of the table


class PixelInput(Input):
    """An opened image. A row with only an unpaired target has no `pyramid`."""

    has_pixels = True

    def __init__(self, files: ImageFiles, orientation: Orientation) -> None:
        super().__init__(files, orientation)

        def opened(*paths: Path) -> Pyramid:
            read_as = files.orientation or orientation
            return open_channels(paths, None, files.source_spacing, read_as, files.alpha)

        if files.mask and not files.mask.exists():
            raise Error(
                f"{files.mask} does not exist. Check the path, or leave the cell empty if the "
                "image is all background."
            )
        if broken := [path for _, path in files.class_masks if not path.exists()]:
            raise Error(f"{broken[0]} is a broken link. Fix it, or remove it.")
        if files.paths:
            self.pyramid = opened(*files.paths)
        self.target = opened(files.target) if files.target else None

    @classmethod
    def as_stored(cls, path: Path) -> Image:
        return read_as_stored(path).view(None)

    @classmethod
    def summarize(cls, data: Data, inputs: Sequence[Self]) -> DataSummary:
        return measuring.summarize(data, [one.pyramid for one in inputs], _masks(inputs))

    @classmethod
    def measure(
        cls, data: Data, inputs: Sequence[Self], summary: DataSummary, by_names: bool
    ) -> Preprocessing:
        pyramids = [one.pyramid for one in inputs]
        return measuring.measure(data, pyramids, _masks(inputs), summary, by_names)

    @classmethod
    def describe(cls, images: Sequence[PreparedImage]) -> Iterator[str]:
        preprocessing, pyramids = images[0].preprocessing, [image.pyramid for image in images]
        kinds = Counter(f"{p.kind}, {p.levels[0].shape[0]}×{p.levels[0].dtype}" for p in pyramids)
        yield "Kinds: " + "; ".join(f"{count} {kind}" for kind, count in kinds.most_common())
        views = [image.scaled.image for image in images]
        yield "Sizes as trained on: " + spread([view.shape[1:] for view in views], format_shape)
        unit = "µm" if preprocessing.kind == "slide" else "mm"
        if stored := [spacing for p in pyramids if (spacing := p.view(None).spacing)]:
            text = spread(stored, lambda spacing: format_spacing(spacing, unit))
            yield f"Stored resolution in {unit}: {text}"
        if preprocessing.millimetres:
            yield f"Read at, in {unit}: {format_spacing(preprocessing.millimetres, unit)}"
        if preprocessing.scale:
            yield f"Read at {preprocessing.scale:g} of the stored size"
        if unknown := [image.input.files.line for image in images if not image.pyramid.spacing]:
            lines = ", ".join(map(str, unknown[:_NAMED])) + (", ..." if unknown[_NAMED:] else "")
            yield f"Without a plausible resolution: {len(unknown)} of {len(images)} (line {lines})"
        yield "Intensity: " + "; ".join(map(str, preprocessing.rules))
        if detector := preprocessing.background:
            kept = statistics.mean(view._foreground_share for view in views)
            yield f"Background ({detector.kind}) is skipped: {1 - kept:.0%} of an average image"
        if side := preprocessing.side:
            mirrored = sum(image.scaled.mirrored for image in images)
            yield f"Mirrored to put the breast at the {side}: {mirrored} of {len(images)} images"

    def decode(self, data: Data, pixels: float | None) -> None:
        for pyramid in filter(None, (self.pyramid if self.files.paths else None, self.target)):
            spacing = wanted_spacing(data, len(pyramid.levels[0].shape) - 1)
            level = pyramid.levels[level_read(pyramid, spacing)]
            if spacing and level.cache_key and isinstance(small := pyramid.view(spacing), Level):
                level = small  # so that the stored size is not cached
            level.check(pixels or math.prod(level.shape[1:]) * 2)

    def view(self, preprocessing: Preprocessing) -> Image:
        return preprocessing.view(self.pyramid)

    def scaled(self, preprocessing: Preprocessing) -> ScaledImage:
        return preprocessing.scaled(self.pyramid, self.files.foreground)

    def thumbnail(self, sample: Sample, side: int) -> PIL.Image.Image:
        """The image as the network sees it. Labels are in colour, and skipped background dark."""
        view, tones = sample.source.image, sample.source.tones
        zeros = InMemory(np.broadcast_to(np.uint8(0), (1, *view.shape[1:])))
        labels, shapes = sample.labels or sample.source.evidence or zeros, sample.shapes
        stored = self.pyramid.grid(None)[0]
        if shapes and len(shapes.labels):  # a volume shows the plane through its largest finding
            depth = min(shapes.centres[shapes.radii.prod(1).argmax(), 0] / stored[0], 1 - 1e-9)
        else:
            depth = preview.busiest_plane(labels)
        is_whole = not isinstance(sample.source, PlannedImage)
        backdrop = preview.Backdrop(self.pyramid, view, tones, depth, side, is_whole)
        picture = backdrop.with_labels(labels, masked_like(view, zeros, 1))
        if shapes:
            backdrop.outline(picture, shapes, stored)
        return PIL.ImageOps.mirror(picture) if sample.source.mirrored else picture

    def canvas(self, image: PreparedImage) -> Canvas:
        return Canvas(image)


def _masks(inputs: Sequence[PixelInput]) -> dict[Pyramid, list[Path]]:
    """The mask files of each image that has any."""
    each = ((one, [path for role, path in one.files.by_role() if role == "mask"]) for one in inputs)
    return {one.pyramid: paths for one, paths in each if paths}


def level_read(pyramid: Pyramid, spacing: tuple[float, ...] | None) -> int:
    """The level that is decoded for that spacing. A volume is always read from its finest."""
    return pyramid.level_for(spacing) if spacing and pyramid.affine is None else 0


def spread(values: Sequence, show: Callable) -> str:
    """The smallest, the largest and the median of some sizes, which may have several axes."""
    ordered = sorted(values, key=np.prod)
    low, middle, high = map(show, (ordered[0], ordered[(len(ordered) - 1) // 2], ordered[-1]))
    return low if low == high else f"{low} to {high}, median {middle}"
