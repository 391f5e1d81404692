"""Aperio ImageScope's XML: layers of regions, some of which are cut out of the others."""

from collections.abc import Callable, Iterator
from xml.etree.ElementTree import Element

import numpy as np
import shapely

from gigatrain.images.annotations.shapes import (
    Malformed,
    Shape,
    children,
    class_name,
    enclosed,
    rectangle,
    vertices,
    within,
)

_ELLIPSE_SIDES = 720  # within 1e-5 of the radius


def _ellipse(corners: np.ndarray) -> shapely.Geometry:
    """The one that fits the box around `corners`."""
    if len(corners) < 2:
        raise Malformed("an ellipse has fewer than two vertices")
    low, high = corners.min(0), corners.max(0)
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_SIDES, endpoint=False)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    return enclosed((high + low) / 2 + circle * (high - low) / 2)


_AREAS: dict[str, Callable] = {"0": enclosed, "1": rectangle, "2": _ellipse}
_NO_AREA = ("3", "4", "5")  # arrow, ruler, counter
_NEGATIVE = {"": False, "0": False, "false": False, "1": True, "true": True}


def shapes(root: Element) -> Iterator[Shape]:
    for position, layer in enumerate(children(root, "Annotation"), start=1):
        with within(f"layer {position}"):
            yield from _layer(layer, f"Layer {layer.get('Id', position)}")


def _layer(layer: Element, unnamed: str) -> Iterator[Shape]:
    if layer.find("Regions") is None:
        raise Malformed("<Regions> is missing, so this is XML of an unknown dialect")
    drawn, cuts = [], []
    regions = [item for item in layer.iterfind("Regions/*") if item.tag != "RegionAttributeHeaders"]
    for position, region in enumerate(regions, start=1):
        with within(f"region {position}"):
            kind = region.get("Type", "0").strip()
            area = _area(region, kind)
            negative = _NEGATIVE.get(region.get("NegativeROA", "").strip().lower())
            if negative is None:
                raise Malformed("NegativeROA is neither 0 nor 1")
        if negative:
            cuts.append(area)
        else:
            name = class_name(layer.get("Name"), region.get("Text"), unnamed)
            drawn.append(Shape(name, kind, area))
    index = shapely.STRtree(cuts)
    for shape in drawn:
        area = shape.area
        for cut in index.geometries[index.query(area)]:
            if not cut.contains_properly(shape.area):  # an island in a hole stays
                area = area.difference(cut)
        yield shape._replace(area=area)


def _area(region: Element, kind: str) -> shapely.Geometry:
    if kind in _NO_AREA:
        return enclosed()
    parent = region.find("Vertices")
    if kind not in _AREAS or parent is None:
        raise Malformed(f"a <{region.tag}> of Type {kind[:40]!r} is of an unknown dialect")
    return _AREAS[kind](vertices(children(parent, "Vertex")))
