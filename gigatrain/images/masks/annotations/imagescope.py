"""Aperio ImageScope's XML: layers of regions, some of which are cut out of the others."""

from collections.abc import Callable, Iterator
from xml.etree.ElementTree import Element

import shapely

from gigatrain.images.masks.annotations.shapes import (
    Malformed,
    Shape,
    children,
    class_name,
    ellipse,
    enclosed,
    rectangle,
    vertices,
    within,
)

Area = Callable[[Element, str], shapely.Geometry]  # returns the area of a region, given its type

_AREAS: dict[str, Callable] = {"0": enclosed, "1": rectangle, "2": ellipse}
_NO_AREA = ("3", "4", "5")  # arrow, ruler, counter
_NEGATIVE = {"": False, "0": False, "false": False, "1": True, "true": True}


def shapes(root: Element) -> Iterator[Shape]:
    return layered(root, _area)


def layered(root: Element, area_of: Area) -> Iterator[Shape]:
    for position, layer in enumerate(children(root, "Annotation"), start=1):
        with within(f"layer {position}"):
            yield from _layer(layer, f"Layer {layer.get('Id', position)}", area_of)


def _layer(layer: Element, unnamed: str, area_of: Area) -> Iterator[Shape]:
    if layer.find("Regions") is None:
        raise Malformed("<Regions> is missing, so this is XML of an unknown dialect")
    drawn, cuts = [], []
    regions = [item for item in layer.iterfind("Regions/*") if item.tag != "RegionAttributeHeaders"]
    for position, region in enumerate(regions, start=1):
        with within(f"region {position}"):
            kind = region.get("Type", "0").strip()
            area = area_of(region, kind)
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
