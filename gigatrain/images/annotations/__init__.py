"""Outlines drawn in a slide viewer, and the masks that they stand for."""

from pathlib import Path
from typing import TYPE_CHECKING

from gigatrain.errors import Error
from gigatrain.images.annotations.files import is_annotation, parsed
from gigatrain.images.annotations.raster import Rasterised, rasterised
from gigatrain.images.annotations.shapes import Annotations, Malformed, Shape

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

__all__ = ["Annotations", "Rasterised", "Shape", "is_annotation", "rasterised", "read_annotations"]


def read_annotations(path: str | Path) -> Annotations:
    """Read QuPath GeoJSON, ASAP XML or ImageScope XML, whichever the file holds."""
    from gigatrain.images.annotations import asap, imagescope, qupath

    path = Path(path)
    try:
        content: list | dict | Element = parsed(path)
        if isinstance(content, list | dict):
            return Annotations(path, tuple(qupath.shapes(content)), from_bounds=True)
        dialect = {"ASAP_Annotations": asap, "Annotations": imagescope}.get(content.tag)
        if dialect is None:
            raise Malformed(f"it is XML of an unknown dialect, with the root <{content.tag}>")
        return Annotations(path, tuple(dialect.shapes(content)), from_bounds=False)
    except Malformed as error:
        raise Error(
            f"{path} cannot be read as annotations: {error}. "
            "Export it again as QuPath GeoJSON, ASAP XML or ImageScope XML."
        ) from None
