"""ASAP's XML, the format of CAMELYON."""

from collections.abc import Callable, Iterator
from xml.etree.ElementTree import Element

from gigatrain.images.masks.annotations.shapes import (
    Malformed,
    Shape,
    children,
    class_name,
    enclosed,
    number,
    rectangle,
    vertices,
    within,
)

_AREAS: dict[str, Callable] = {"polygon": enclosed, "spline": enclosed, "rectangle": rectangle}
_NO_AREA = ("dot", "pointset", "measurement")


def shapes(root: Element) -> Iterator[Shape]:
    lists = root.findall("Annotations")
    if not lists:
        raise Malformed("<ASAP_Annotations> holds no <Annotations>")
    annotations = [annotation for parent in lists for annotation in children(parent, "Annotation")]
    for position, annotation in enumerate(annotations, start=1):
        with within(f"annotation {position}"):
            yield _shape(annotation)


def _shape(annotation: Element) -> Shape:
    kind, group = annotation.get("Type", "").strip(), annotation.get("PartOfGroup", "").strip()
    name = class_name(None if group == "None" else group)
    if kind.lower() in _NO_AREA:
        return Shape(name, kind, enclosed())
    if kind.lower() not in _AREAS:
        raise Malformed(f"the Type {kind[:40]!r} is unknown")
    parent = annotation.find("Coordinates")
    if parent is None:
        raise Malformed("<Coordinates> is missing")
    coordinates = children(parent, "Coordinate")
    if any("Order" in coordinate.attrib for coordinate in coordinates):
        coordinates.sort(key=lambda coordinate: number(coordinate, "Order"))
    return Shape(name, kind, _AREAS[kind.lower()](vertices(coordinates)))
