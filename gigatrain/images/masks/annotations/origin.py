"""Places annotations on their image, by choosing the origin of their coordinates."""

import logging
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

log = logging.getLogger("gigatrain.images")

_STRAY = 0.1  # the share of a file's areas that may lie outside the image, drawn by accident
_OFF_CENTRE = 0.5  # the share of the annotated area whose shapes may be centred outside the image


def on_slide(annotations: Annotations, pyramid: Pyramid, options: MaskOptions) -> Annotations:
    """Convert annotations to level-0 pixels of the opened image, and choose their origin."""
    from gigatrain.images.masks.annotations import ndpa

    if annotations.dialect == "NDPA":
        annotations = ndpa.in_pixels(annotations, pyramid.levels[0]._name)
    if options.origin == "image":
        annotations = replace(annotations, from_bounds=False)
    if not annotations.names:
        return annotations
    if options.version > 1:
        annotations = _only_reading(annotations, pyramid, options)
    if count := _outside(annotations, pyramid).sum():
        name = pyramid.levels[0]._name
        log.warning(
            "%s has areas outside %s, which are left out: %d.", annotations.path, name, count
        )
    return annotations


def _only_reading(annotations: Annotations, pyramid: Pyramid, options: MaskOptions) -> Annotations:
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
            what = f"{count} of its {total} areas"
        elif _off_centre(readings[value], pyramid) > _OFF_CENTRE:
            what = "most of what it outlines"
        else:
            return readings[value]
        slide = pyramid.levels[0]
        raise Error(
            f"{annotations.path} has {what} outside "
            f"{'the scanned area of ' * any(pyramid.bounds)}{slide._name}, which is "
            f"{format_shape(slide.shape[1:])} pixels. Check that it was drawn on this image, "
            "at its full resolution, and delete the areas that were drawn by mistake."
        )

    checks = {value: partial(checked, value) for value in readings}
    return only_fit(checks, key, annotations.path, pyramid, lambda a, b: a == b)


def _boxes(annotations: Annotations, pyramid: Pyramid) -> tuple[np.ndarray, np.ndarray]:
    """Each area's bounding box in the image, as minimum and maximum (x, y), and its size."""
    import shapely

    areas = [shape.area for shape in annotations.shapes if not shape.area.is_empty]
    origin = pyramid.bounds[::-1] if annotations.from_bounds else 0
    return shapely.bounds(areas).reshape(-1, 2, 2) + origin, shapely.area(areas)


def _is_beyond(least: np.ndarray, greatest: np.ndarray, pyramid: Pyramid) -> np.ndarray:
    """Whether each box lies wholly before the scanned area or beyond the image."""
    start, stop = pyramid.bounds[::-1], pyramid.levels[0].shape[:0:-1]
    return np.any((greatest <= start) | (least >= stop), axis=1)


def _outside(annotations: Annotations, pyramid: Pyramid) -> np.ndarray:
    boxes, _ = _boxes(annotations, pyramid)
    return _is_beyond(boxes[:, 0], boxes[:, 1], pyramid)


def _off_centre(annotations: Annotations, pyramid: Pyramid) -> float:
    """The share of the annotated area that belongs to shapes centred outside the image.

    A large outline from a finer level may still touch the image, and so does a frame round the
    image. Only the frame has its centre inside.
    """
    boxes, sizes = _boxes(annotations, pyramid)
    return float(np.average(_is_beyond(boxes.mean(1), boxes.mean(1), pyramid), weights=sizes))


def _turned(annotations: Annotations, pyramid: Pyramid) -> Annotations:
    """Turn annotations of a picture's stored pixels by the picture's EXIF orientation."""
    import shapely

    order, flips = EXIF_TURNS[pyramid.exif]

    def turn(xy: np.ndarray) -> np.ndarray:
        yx = xy[:, ::-1][:, order]
        return np.where(flips, pyramid.levels[0].shape[1:] - yx, yx)[:, ::-1]

    shapes = (s._replace(area=shapely.transform(s.area, turn)) for s in annotations.shapes)
    return replace(annotations, shapes=tuple(shapes))
