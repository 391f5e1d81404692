"""Outlines drawn in a slide viewer, and the masks that they stand for."""

from pathlib import Path
from typing import TYPE_CHECKING

from gigatrain.errors import Error
from gigatrain.images.masks.annotations.files import is_annotation, parsed
from gigatrain.images.masks.annotations.origin import on_slide
from gigatrain.images.masks.annotations.overlaps import layered
from gigatrain.images.masks.annotations.raster import Rasterised, rasterised
from gigatrain.images.masks.annotations.shapes import Annotations, Malformed, Shape

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

__all__ = [
    "Annotations",
    "Rasterised",
    "Shape",
    "is_annotation",
    "layered",
    "on_slide",
    "rasterised",
    "read_annotations",
]


def read_annotations(path: str | Path) -> Annotations:
    """Read a QuPath, ASAP, ImageScope, HALO or NDP.view file. The content decides the format."""
    from gigatrain.images.masks.annotations import asap, halo, imagescope, ndpa, qupath

    path = Path(path)
    try:
        content: list | dict | Element = parsed(path)
        if isinstance(content, list | dict):
            return Annotations(path, tuple(qupath.shapes(content)), True, "GeoJSON")
        if content.tag == "ASAP_Annotations":
            return Annotations(path, tuple(asap.shapes(content)), False, "ASAP")
        if content.tag == "Annotations" and content.find(".//Vertices/V") is not None:
            return Annotations(path, tuple(halo.shapes(content)), True, "HALO")
        if content.tag == "Annotations":
            return Annotations(path, tuple(imagescope.shapes(content)), False, "ImageScope")
        if content.tag == "annotations":
            return Annotations(path, tuple(ndpa.shapes(content)), False, "NDPA")
        raise Malformed(f"it is XML of an unknown dialect, with the root <{content.tag}>")
    except Malformed as error:
        raise Error(
            f"{path} cannot be read as annotations: {error}. "
            "Export it again as QuPath GeoJSON, or from ASAP, ImageScope, HALO or NDP.view."
        ) from None
