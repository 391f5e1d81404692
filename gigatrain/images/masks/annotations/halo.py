"""Indica Labs HALO's .annotations: ImageScope's layers, with named types and <V> for a vertex."""

from collections.abc import Callable, Iterator
from xml.etree.ElementTree import Element

import shapely

from gigatrain.images.masks.annotations import imagescope
from gigatrain.images.masks.annotations.shapes import (
    Malformed,
    Shape,
    children,
    ellipse,
    enclosed,
    openness,
    rectangle,
    vertices,
)

_AREAS: dict[str, Callable] = {"polygon": enclosed, "rectangle": rectangle, "ellipse": ellipse}
_NO_AREA = ("ruler", "pin")
_STRAIGHT = (
    0.8  # an outline with a higher `openness` is a line; three corners of a square have 0.71
)


def shapes(root: Element) -> Iterator[Shape]:
    return imagescope.layered(root, _area)


def _area(region: Element, kind: str) -> shapely.Geometry:
    if kind.lower() in _NO_AREA:
        return enclosed()
    parent = region.find("Vertices")
    if kind.lower() not in _AREAS or parent is None:
        raise Malformed(f"a <{region.tag}> of Type {kind[:40]!r} is of an unknown dialect")
    outline = vertices(children(parent, "V"))
    # HALO saves a drawn line as a Polygon too. Only a line's ends can have caps.
    most = 0 if region.get("HasEndcaps") == "1" else _STRAIGHT
    if kind.lower() == "polygon" and openness(outline) > most:
        return enclosed()
    return _AREAS[kind.lower()](outline)
