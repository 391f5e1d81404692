"""Where the coordinates of an annotation file lie on its image."""

from dataclasses import replace
from functools import partial

import numpy as np

from gigatrain.errors import Error
from gigatrain.images.levels.orientation import EXIF_TURNS, is_open
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.masks.annotations.shapes import Annotations
from gigatrain.images.masks.options import MaskOptions
from gigatrain.images.masks.readings import only_fit
from gigatrain.units import format_shape

_STRAY = 0.1  # the share of a file's areas that may lie outside its image, as slips of the hand


def on_slide(annotations: Annotations, pyramid: Pyramid, options: MaskOptions) -> Annotations:
    """The annotations in level-0 pixels of the image as it is read, with their origin settled."""
    from gigatrain.images.masks.annotations import ndpa

    if annotations.dialect == "NDPA":
        annotations = ndpa.in_pixels(annotations, pyramid.levels[0]._name)
    if options.origin == "image":
        annotations = replace(annotations, from_bounds=False)
    if options.version == 1 or not annotations.names:
        return annotations
    key, readings = "data.annotation_origin", {"bounds": annotations}
    if annotations.from_bounds and any(pyramid.bounds) and options.origin == "auto":
        readings["image"] = replace(annotations, from_bounds=False)
    elif pyramid.exif != 1 and is_open(pyramid):
        key = "data.orientation"
        readings = {"exif": annotations, "stored": _turned(annotations, pyramid)}
    outside = {value: _outside(reading, pyramid) for value, reading in readings.items()}

    def checked(value: str) -> Annotations:
        count, total = outside[value].sum(), len(outside[value])
        if count > min(_STRAY * total, *(other.sum() for other in outside.values())):
            slide = pyramid.levels[0]
            raise Error(
                f"{annotations.path} has {count} of its {total} areas outside "
                f"{'the scanned area of ' * any(pyramid.bounds)}{slide._name}, which is "
                f"{format_shape(slide.shape[1:])} pixels. Check that it was drawn on this image, "
                "at its full resolution, and delete the areas that were drawn by mistake."
            )
        return readings[value]

    checks = {value: partial(checked, value) for value in readings}
    return only_fit(checks, key, annotations.path, pyramid, lambda a, b: a == b)


def _outside(annotations: Annotations, pyramid: Pyramid) -> np.ndarray:
    """Whether each area lies wholly before the scanned area or beyond the image."""
    import shapely

    areas = [shape.area for shape in annotations.shapes if not shape.area.is_empty]
    start, stop = pyramid.bounds[::-1], pyramid.levels[0].shape[:0:-1]
    boxes = shapely.bounds(areas).reshape(-1, 2, 2) + (start if annotations.from_bounds else 0)
    return ((boxes[:, 1] <= start) | (boxes[:, 0] >= stop)).any(1)


def _turned(annotations: Annotations, pyramid: Pyramid) -> Annotations:
    """Annotations of a picture's stored pixels, turned as its EXIF tag turned the picture."""
    import shapely

    order, flips = EXIF_TURNS[pyramid.exif]

    def turn(xy: np.ndarray) -> np.ndarray:
        yx = xy[:, ::-1][:, order]
        return np.where(flips, pyramid.levels[0].shape[1:] - yx, yx)[:, ::-1]

    shapes = (s._replace(area=shapely.transform(s.area, turn)) for s in annotations.shapes)
    return replace(annotations, shapes=tuple(shapes))
