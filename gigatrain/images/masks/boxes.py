"""An image's boxes, circles and points from a table, and the mask that they stand for."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np

from gigatrain.errors import Error
from gigatrain.images.image import Image
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.masks.annotations import Annotations, Shape, layered, on_slide, rasterised
from gigatrain.images.masks.labels import IGNORED
from gigatrain.images.masks.layers import Layers
from gigatrain.images.masks.matching import Shapes
from gigatrain.images.masks.options import MaskOptions
from gigatrain.images.regions import DEFAULT_BLOCK, Region, corner, lengths, slices

Coordinates = Literal["top_left", "bottom_left", "lps", "ras"]
UNNAMED = "finding"  # the class of a row that names none

_QUARTER_SIDES = 32  # of a circle's outline
_MARGIN = 1.02  # on the smallest size at which a shape is sure to hold the centre of a pixel


class Box(NamedTuple):
    """One finding. Its numbers are along x and y, and in a volume also z."""

    name: str  # of its class
    centre: tuple[float, ...]
    half: tuple[float, ...]  # half its size
    is_round: bool  # a point is a small circle
    line: int


@dataclass(frozen=True)
class Boxes:
    """All that a table says of one image. Without any entry, the image has no finding."""

    digest: str  # of the content, since cases are compared often and may have many boxes
    path: Path = field(compare=False)
    coordinates: Coordinates = field(compare=False)
    boxes: tuple[Box, ...] = field(compare=False, repr=False)
    unplaced: tuple[str, ...] = field(compare=False)  # classes of findings without coordinates

    @classmethod
    def of(
        cls, path: Path, coordinates: Coordinates, boxes: Sequence[Box], unplaced: Sequence[str]
    ) -> Self:
        """The findings of an image. A row that repeats another counts once."""
        distinct = {box[:-1]: box for box in reversed(boxes)}
        content = coordinates, sorted(distinct), sorted(unplaced)
        digest = hashlib.sha256(repr(content).encode()).hexdigest()[:32]
        kept = sorted(distinct.values(), key=lambda box: (box.line, box.name))
        return cls(digest, path, coordinates, tuple(kept), tuple(unplaced))


class PlacedBoxes:
    """Boxes on their image, in the pixels and the axes of `pyramid.view(None)`.

    `numbers` has the class of each name, or 0 or `IGNORED`, and `outside` that of the other pixels
    of an image with boxes. Raises if a name has no class, or a centre is outside the image.
    """

    def __init__(
        self,
        boxes: Boxes,
        pyramid: Pyramid,
        numbers: Mapping[str, int],
        options: MaskOptions,
        outside: int,
    ) -> None:
        self._boxes, self._pyramid, self._options = boxes, pyramid, options
        self._outside = outside if boxes.boxes else 0
        self._extent, rank = np.array(pyramid.grid(None)[0]), len(pyramid.turn[0])
        for box in boxes.boxes:
            if box.name not in numbers:
                raise Error(
                    f"{boxes.path}, line {box.line}: '{box.name}' has no class. Add it to "
                    "data.labels, with its class, `background` or `ignore`."
                )
            if len(box.centre) != rank:
                has, fix = ("no", "Add it, in mm") if rank == 3 else ("a", "Remove that column")
                name = pyramid.levels[0]._name
                raise Error(f"{boxes.path} has {has} z, and {name} has {rank} axes. {fix}.")
        self._numbers = np.array([numbers[box.name] for box in boxes.boxes], int)
        self._unplaced = {numbers.get(name, IGNORED) for name in boxes.unplaced} - {0}
        self._round = np.array([box.is_round for box in boxes.boxes], bool)
        self._centres = np.reshape([box.centre for box in boxes.boxes], (-1, rank))
        self._halves = np.reshape([box.half for box in boxes.boxes], (-1, rank))
        if boxes.boxes:
            self._check_inside(self._place_in_plane() if rank == 2 else self._place_in_space())

    def _place_in_plane(self) -> str:
        """Convert the table's coordinates. Returns the image's range of them, for a message."""
        import shapely

        (height, width), pyramid = self._extent, self._pyramid
        self._centres, self._halves = self._centres[:, ::-1].copy(), self._halves[:, ::-1]
        if self._boxes.coordinates == "bottom_left":
            self._centres[:, 0] = height - self._centres[:, 0]
        if pyramid.exif != 1:  # they may have been drawn before or after the picture was turned
            drawn = self._outlines(
                self._numbers, self._halves.clip(1e-3), np.zeros_like(self._round)
            )
            areas = [shape.area for shape in on_slide(drawn, pyramid, self._options).shapes]
            low, high = shapely.bounds(areas).reshape(-1, 2, 2)[..., ::-1].swapaxes(0, 1)
            self._centres, self._halves = (low + high) / 2, (high - low) / 2
        return f"is {width} pixels wide and {height} high"

    def _place_in_space(self) -> str:
        """The same for millimetres. In an oblique scan, a box is widened to the voxels' axes."""
        to_world = _to_world(self._boxes, self._pyramid)
        axes, origin = to_world[:3, :3], to_world[:3, 3]
        back = np.linalg.inv(axes)
        self._centres = (self._centres - origin) @ back.T
        radii = self._halves * np.linalg.norm(back, axis=1)
        self._halves = np.where(self._round[:, None], radii, self._halves @ abs(back).T)
        corners = (np.indices((2, 2, 2)).reshape(3, -1).T * self._extent) @ axes.T + origin
        ends = zip("xyz", corners.min(0), corners.max(0), strict=True)
        spans = ", ".join(f"{axis} from {low:.0f} to {high:.0f}" for axis, low, high in ends)
        return f"has {spans} mm in {self._boxes.coordinates.upper()}"

    def _check_inside(self, extent: str) -> None:
        outside = np.flatnonzero(((self._centres < 0) | (self._centres > self._extent)).any(1))
        if len(outside):
            first, *others = (self._boxes.boxes[number] for number in outside)
            centre = ", ".join(f"{number:g}" for number in first.centre)
            lines = sorted({box.line for box in others} - {first.line})
            more = f" So do {len(lines)} more, as on line {lines[0]}." if lines else ""
            raise Error(
                f"{self._boxes.path}, line {first.line}: the finding at ({centre}) lies outside "
                f"{self._pyramid.levels[0]._name}, which {extent}.{more} Check that it was drawn "
                "on this image at its stored size, and check data.box_coordinates."
            )

    @property
    def has_ignored(self) -> bool:
        """Whether a mask of the boxes has pixels that are ignored."""
        return bool(self._unplaced) or IGNORED in (self._outside, *self._numbers)

    def shapes(self) -> Shapes:
        """The findings that have a class, as lesions to be found."""
        every = Shapes(self._numbers, self._centres, self._halves, self._round)
        return every.select(~np.isin(self._numbers, (0, IGNORED)))

    def labels(self, spacing: tuple[float, ...] | None) -> Image:
        """The class numbers on the grid of `pyramid.view(spacing)`. Smaller shapes lie on top.

        A finding without coordinates may be anywhere, so then all that is outside is ignored.
        """
        return self._painted(self._numbers, spacing, IGNORED if self._unplaced else self._outside)

    def layers(self, count: int, spacing: tuple[float, ...] | None) -> Layers:
        """The same with a layer for each of `count` classes, so that they may overlap."""
        parts = [
            self._painted(
                np.where(self._numbers == IGNORED, IGNORED, self._numbers == number),
                spacing,
                IGNORED if self._unplaced & {number, IGNORED} else self._outside,
            )
            for number in range(1, count + 1)
        ]
        view = self._pyramid.view(spacing)
        return Layers(view._name, parts, view.spacing, is_drawn=len(self._extent) == 2)

    def _painted(
        self, values: np.ndarray, spacing: tuple[float, ...] | None, outside: int
    ) -> Image:
        """Paint each finding whose value is not 0. None is so small that it vanishes."""
        extent, steps = self._pyramid.grid(spacing)
        least = np.where(self._round, len(extent) ** 0.5, 1)[:, None] * np.multiply(
            steps, _MARGIN / 2
        )
        halves, kept = np.maximum(self._halves, least), values > 0
        if len(extent) == 3:
            shapes = Shapes(values, self._centres / steps, halves / steps, self._round)
            return _Solids(self._pyramid.view(spacing), shapes.select(kept), outside)
        drawn = self._outlines(values, halves, self._round, kept)
        drawn, numbers = layered(drawn, {name: int(name) for name in drawn.names}, self._options)
        return rasterised(drawn, numbers, extent, steps, outside=outside)

    def _outlines(
        self,
        values: np.ndarray,
        halves: np.ndarray,
        is_round: np.ndarray,
        kept: np.ndarray | slice = slice(None),
    ) -> Annotations:
        """The findings of a 2D image as annotations, each named by its value."""
        import shapely

        centres, halves, is_round = self._centres[kept, ::-1], halves[kept, ::-1], is_round[kept]
        areas = shapely.box(*(centres - halves).T, *(centres + halves).T)
        points, radii = shapely.points(centres[is_round]), halves[is_round].max(1)
        areas[is_round] = shapely.buffer(points, radii, quad_segs=_QUARTER_SIDES)
        pairs = zip(values[kept].tolist(), areas, strict=True)
        shapes = tuple(Shape(str(value), "box", area) for value, area in pairs)
        return Annotations(self._boxes.path, shapes, False, "table")


class _Solids(Image):
    """Boxes and ellipsoids on the grid of a volume, painted region by region."""

    def __init__(self, view: Image, shapes: Shapes, outside: int) -> None:
        super().__init__(view._name, (1, *view.shape[1:]), np.uint8, view.spacing)
        self._block_shape, self._outside = DEFAULT_BLOCK[3], outside
        self._shapes = shapes.select(np.argsort(-shapes.radii.prod(1), kind="stable"))

    def _read(self, region: Region) -> np.ndarray:
        out, shapes = np.full((1, *lengths(region)), self._outside, np.uint8), self._shapes
        start, stop = np.transpose(region)
        # The voxels whose centres a shape's box holds.
        low = np.ceil(shapes.centres - shapes.radii - 0.5).clip(start, stop).astype(int)
        high = np.ceil(shapes.centres + shapes.radii - 0.5).clip(start, stop).astype(int)
        for k in np.flatnonzero((low < high).all(1)):
            part = tuple(zip(low[k].tolist(), high[k].tolist(), strict=True))
            axes = zip(part, shapes.centres[k], shapes.radii[k], strict=True)
            shares = np.ix_(*((np.arange(*span) + 0.5 - at) / radius for span, at, radius in axes))
            inside = sum(share**2 for share in shares) <= 1 if shapes.round[k] else True
            np.copyto(out[slices(part, corner(region))], np.uint8(shapes.labels[k]), where=inside)
        return out


def _to_world(boxes: Boxes, pyramid: Pyramid) -> np.ndarray:
    """The matrix from pixels of `pyramid.view(None)`, counted from its corner, to the boxes' mm."""
    level = pyramid.levels[0]
    if pyramid.affine is None:
        raise Error(
            f"{level._name} has no position in space, so the millimetres of {boxes.path} cannot be "
            "placed in it. Save it as NIfTI, or give masks."
        )
    to_file = np.diag([0.0, 0, 0, 1])
    for k, (axis, flipped) in enumerate(zip(*pyramid.turn, strict=True)):
        to_file[axis, k] = -1 if flipped else 1
        to_file[axis, 3] = level.shape[axis + 1] - 0.5 if flipped else -0.5
    sign = -1 if boxes.coordinates == "lps" else 1
    return np.diag([sign, sign, 1, 1]) @ pyramid.affine @ to_file
