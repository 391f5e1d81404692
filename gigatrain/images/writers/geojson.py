"""GeoJSON for QuPath: a mask as annotations, and the cells of a heatmap as detections."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from gigatrain.images.image import Image
from gigatrain.images.writers.colours import class_colour
from gigatrain.images.writers.outlines import find_corners, polygons
from gigatrain.text import replacing, write_text

MAX_VERTICES = 2_000_000
_VERTICES_AT_ONCE = 2**14  # written at a time, since one ring may hold nearly all vertices


def write_geojson(
    path: Path,
    mask: Image,
    classes: Sequence[str],
    scale: Sequence[float] = (1, 1),
    bounds: Sequence[float] = (0, 0),
) -> int:
    """Write one annotation for each connected area of each class but the first.

    Args:
        scale: level-0 pixels per mask pixel, (y, x).
        bounds: the corner of the scanned area in level-0 pixels, (y, x), where QuPath counts from.

    Returns:
        1 if the outlines are exact. For a mask too intricate for that, the n such that they are
        those of every n-th pixel.
    """
    step = 1
    while (corners := find_corners(mask, len(classes), step, MAX_VERTICES)) is None:
        step *= 2
    ys, xs = (
        [f"{min(at, size) * factor - offset:.12g}" for at in range(0, size + step, step)]
        for size, factor, offset in zip(mask.shape[1:], scale, bounds, strict=True)
    )
    with replacing(path) as partial, partial.open("w", encoding="ascii", newline="") as file:
        file.write('{"type":"FeatureCollection","features":[')
        separator = "\n"
        for label in range(1, len(classes)):
            properties = _properties(classes[label], label, step)
            for rings in polygons(corners[corners["label"] == label]):
                file.write(f'{separator}{{"type":"Feature","properties":{properties},')
                _write_geometry(file, rings, xs, ys)
                file.write("}")
                separator = ",\n"
        file.write("\n]}\n")
    return step


def write_boxes(
    path: Path,
    low: np.ndarray,
    high: np.ndarray,
    colours: np.ndarray,
    measurements: Iterable[dict[str, float]],
) -> None:
    """Write boxes as detections. Each argument has a row per box; corners are QuPath's (y, x)."""
    features = []
    corners = np.hstack([low, high]).round(2).tolist()
    for box, colour, values in zip(
        corners, colours.astype(int).tolist(), measurements, strict=True
    ):
        top, left, bottom, right = box
        ring = [(left, top), (right, top), (right, bottom), (left, bottom), (left, top)]
        feature = {
            "type": "Feature",
            "properties": {"objectType": "detection", "color": colour, "measurements": values},
            "geometry": {"type": "Polygon", "coordinates": [ring]},
        }
        features.append(json.dumps(feature, separators=(",", ":")))
    write_text(path, '{"type":"FeatureCollection","features":[\n' + ",\n".join(features) + "\n]}\n")


def _properties(name: str, label: int, step: int) -> str:
    properties: dict[str, Any] = {
        "objectType": "annotation",
        "classification": {"name": name, "color": class_colour(label)},
    }
    if step > 1:
        properties["measurements"] = {"Outline step": step}
    return json.dumps(properties, separators=(",", ":"))


def _write_geometry(
    file: TextIO, rings: Iterable[np.ndarray], xs: list[str], ys: list[str]
) -> None:
    file.write('"geometry":{"type":"Polygon","coordinates":[')
    for position, ring in enumerate(rings):
        file.write(",[" if position else "[")
        for at in range(0, len(ring), _VERTICES_AT_ONCE):
            part = ring[at : at + _VERTICES_AT_ONCE].tolist()
            file.write("".join([f"[{xs[x]},{ys[y]}]," for x, y in part]))
        file.write(f"[{xs[ring[0, 0]]},{ys[ring[0, 1]]}]]")
    file.write("]}")
