"""The shapes that all annotation formats are read into, and helpers for their parsers."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

if TYPE_CHECKING:
    from shapely import Geometry

UNCLASSIFIED = "unclassified"
MAX_COORDINATE = 10**9
MAX_DEPTH = 64
_ELLIPSE_SIDES = 720  # keeps the error within 1e-5 of the radius
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"


class Malformed(Exception):
    """The reason why a file is unreadable. `read_annotations` adds the file and the remedy."""


class Shape(NamedTuple):
    name: str  # the class name
    kind: str  # the type, as the file spells it
    area: "Geometry"  # valid polygons in the file's (x, y); empty for a line or a point


@dataclass(frozen=True)
class Annotations:
    path: Path
    shapes: tuple[Shape, ...]
    from_bounds: bool  # whether coordinates count from the corner of the scanned area
    dialect: Literal["GeoJSON", "ASAP", "ImageScope", "HALO", "NDPA", "table"]

    @property
    def names(self) -> list[str]:
        """The classes that cover some area. A ruler or a marker does not make a class."""
        return sorted({shape.name for shape in self.shapes if not shape.area.is_empty})


@contextmanager
def within(place: str) -> Iterator[None]:
    """Add `place` to the message of any `Malformed` error that is raised inside."""
    try:
        yield
    except Malformed as error:
        raise Malformed(f"in {place}, {error}") from None


def class_name(*candidates: str | None) -> str:
    """The first candidate that is not blank."""
    return next((text.strip() for text in candidates if text and text.strip()), UNCLASSIFIED)


def children(parent: Element, tag: str) -> list[Element]:
    """All children of `parent`. Another tag is an error: skipping it could lose an outline."""
    for child in parent:
        if child.tag != tag:
            raise Malformed(f"<{parent.tag}> holds <{child.tag}> where <{tag}> is expected")
    return list(parent)


def number(element: Element, attribute: str) -> float:
    return parse_number(element, attribute, element.get(attribute))


def parse_number(element: Element, key: str, text: str | None) -> float:
    """Parse `text`, the value of the attribute or child `key` of `element`, as a number."""
    if text is None:
        raise Malformed(f"a <{element.tag}> has no {key}")
    try:
        return float(text.replace(",", "."))  # viewers write the decimal mark of their locale
    except ValueError:
        raise Malformed(f"{key}={text[:40]!r} is not a number") from None


def vertices(elements: Iterable[Element]) -> np.ndarray:
    return points([(number(element, "X"), number(element, "Y")) for element in elements])


def points(values: Any) -> np.ndarray:
    """Validate a list of positions and return an (n, 2) array. An array is returned unchecked."""
    if isinstance(values, np.ndarray):
        return values
    if values == []:
        return np.empty((0, 2))
    try:
        array = np.array(values, float)
    except (TypeError, ValueError, OverflowError):
        array = np.empty(0)
    if array.ndim != 2 or array.shape[1] < 2:
        raise Malformed("the coordinates are not pairs of numbers")
    if not np.abs(array[:, :2]).max() <= MAX_COORDINATE:
        raise Malformed(f"a coordinate is not a number within ±{MAX_COORDINATE:,}")
    return array[:, :2]


def enclosed(outline: np.ndarray | None = None, *holes: np.ndarray) -> "Geometry":
    """The area inside an outline, which may be open or cross itself. Empty without an outline."""
    import shapely

    if outline is None or len(outline) < 3:
        return shapely.Polygon()
    rings = [shapely.linearrings(hole) for hole in holes if len(hole) >= 3]
    polygon = shapely.polygons(outline, rings or None)
    if polygon.is_valid:
        return polygon
    # Unlike the default method, this keeps areas that the outline encloses twice.
    return shapely.make_valid(polygon, method="structure", keep_collapsed=False)


def openness(outline: np.ndarray) -> float:
    """The gap between a stroke's ends over its length: 0 if it is closed, 1 if it is straight."""
    length = np.linalg.norm(np.diff(outline, axis=0), axis=1).sum()
    return float(np.linalg.norm(outline[-1] - outline[0]) / length) if length else 0


def ellipse(corners: np.ndarray) -> "Geometry":
    """The ellipse inscribed in the bounding box of `corners`."""
    if len(corners) < 2:
        raise Malformed("an ellipse has fewer than two vertices")
    low, high = corners.min(0), corners.max(0)
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_SIDES, endpoint=False)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    return enclosed((high + low) / 2 + circle * (high - low) / 2)


def rectangle(corners: np.ndarray) -> "Geometry":
    """The rectangle with two opposite `corners`, or with four in any order."""
    import shapely

    if len(corners) == 2:
        (x0, y0), (x1, y1) = corners
        corners = np.array([(x0, y0), (x1, y0), (x1, y1), (x0, y1)])
    hull = shapely.MultiPoint(corners).convex_hull
    return hull if hull.area else enclosed()
