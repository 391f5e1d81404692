"""Hamamatsu NDP.view's .ndpa, whose coordinates are nanometres from the centre of the glass."""

from collections.abc import Iterator
from dataclasses import replace
from xml.etree.ElementTree import Element

import numpy as np
import shapely

from gigatrain.errors import Error
from gigatrain.images.masks.annotations.shapes import (
    Annotations,
    Malformed,
    Shape,
    children,
    class_name,
    ellipse,
    enclosed,
    openness,
    parse_number,
    points,
    within,
)

_NO_AREA = ("pin", "pointer", "linearmeasure")
_NEARLY_CLOSED = 0.1  # people also outline lesions with the open-line tool


def shapes(root: Element) -> Iterator[Shape]:
    for position, view in enumerate(children(root, "ndpviewstate"), start=1):
        with within(f"annotation {position}"):
            drawn = view.findall("annotation")
            if not drawn and view.find("lens") is None:  # with a lens, it is a saved view
                raise Malformed("<annotation> is missing, so this is XML of an unknown dialect")
            unit = (view.findtext("coordformat") or "nanometers").strip()
            if unit.lower() != "nanometers":
                raise Malformed(f"the coordformat {unit[:40]!r} is unknown")
            for item in drawn:
                name = class_name(view.findtext("title"), item.get("color", "").lower())
                kind = item.get("type", "freehand").strip()
                yield Shape(name, kind, _area(item, kind.lower()))


def _numbers(element: Element, *tags: str) -> list[float]:
    return [parse_number(element, tag, element.findtext(tag)) for tag in tags]


def _area(item: Element, kind: str) -> shapely.Geometry:
    if kind in _NO_AREA:
        return enclosed()
    if kind == "circle":
        x, y, radius = _numbers(item, "x", "y", "radius")
        return ellipse(points([(x - radius, y - radius), (x + radius, y + radius)]))
    parent = item.find("pointlist")
    if kind != "freehand" or parent is None:
        raise Malformed(f"an <annotation> of type {kind[:40]!r} is of an unknown dialect")
    outline = points([_numbers(point, "x", "y") for point in children(parent, "point")])
    if item.findtext("closed", "1").strip() == "0" and openness(outline) > _NEARLY_CLOSED:
        return enclosed()
    return enclosed(outline)


def in_pixels(annotations: Annotations, slide: str) -> Annotations:
    """Convert annotations from nanometres to level-0 pixels, using the scan's slide offset."""
    import openslide

    try:
        with openslide.OpenSlide(slide) as file:
            keys = [
                (f"hamamatsu.{a}OffsetFromSlideCentre", f"openslide.mpp-{a.lower()}") for a in "XY"
            ]
            centre, mpp = np.array([[float(file.properties[k]) for k in pair] for pair in keys]).T
            middle = np.array(file.dimensions) / 2
    except (openslide.OpenSlideError, KeyError, ValueError):
        raise Error(
            f"{annotations.path} counts from the centre of the glass, and {slide} does not say "
            "where that is. Give the Hamamatsu slide that it was drawn on, not a converted copy."
        ) from None
    moved = (
        shape._replace(
            area=shapely.transform(shape.area, lambda xy: (xy - centre) / (1000 * mpp) + middle)
        )
        for shape in annotations.shapes
    )
    return replace(annotations, shapes=tuple(moved))
