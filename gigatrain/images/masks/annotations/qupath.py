"""GeoJSON as QuPath exports it, in old releases and new."""

from collections.abc import Iterator
from typing import Any

import shapely

from gigatrain.images.masks.annotations.shapes import (
    MAX_DEPTH,
    TOO_DEEP,
    Malformed,
    Shape,
    class_name,
    enclosed,
    points,
    within,
)

_NO_AREA = ("Point", "MultiPoint", "LineString", "MultiLineString")


def shapes(content: list | dict) -> Iterator[Shape]:
    if isinstance(content, dict):
        collection = _type(content) == "FeatureCollection"
        content = _listed(content.get("features"), "features") if collection else [content]
    for position, item in enumerate(content, start=1):
        with within(f"object {position}"):
            if _type(item) != "Feature":
                yield Shape(class_name(), _type(item), _area(item))
            elif "geometry" not in item:
                raise Malformed("the geometry is missing")
            elif item["geometry"] is not None:
                geometry = item["geometry"]
                yield Shape(_name(item.get("properties")), _type(geometry), _area(geometry))


def _type(item: Any) -> str:
    if not isinstance(item, dict) or not isinstance(item.get("type"), str):
        raise Malformed("the JSON is of an unknown dialect, with no GeoJSON type")
    return item["type"]


def _listed(value: Any, what: str) -> list:
    if not isinstance(value, list):
        raise Malformed(f"the {what} are not a list")
    return value


def _name(properties: Any) -> str:
    label = properties.get("classification") if isinstance(properties, dict) else None
    if not label:
        return class_name()
    if isinstance(label, dict):
        label = label.get("name", label.get("names"))
    parts = label if isinstance(label, list) else [label]  # a derived class has several names
    if not all(isinstance(part, str | int) for part in parts):
        raise Malformed("the classification has no name")
    return class_name(": ".join(map(str, parts)))


def _polygon(rings: Any) -> shapely.Geometry:
    return enclosed(*map(points, _listed(rings, "coordinates")))


def _area(geometry: Any, depth: int = 0) -> shapely.Geometry:
    kind = _type(geometry)
    if depth > MAX_DEPTH:
        raise Malformed(TOO_DEEP)
    if kind in _NO_AREA:
        return enclosed()
    if kind == "Polygon":
        return _polygon(geometry.get("coordinates"))
    if kind == "MultiPolygon":
        parts = [_polygon(part) for part in _listed(geometry.get("coordinates"), "coordinates")]
    elif kind == "GeometryCollection":
        members = _listed(geometry.get("geometries"), "geometries")
        parts = [_area(member, depth + 1) for member in members]
    else:
        raise Malformed(f"the type {kind[:40]!r} is of an unknown dialect")
    return shapely.union_all(parts)
