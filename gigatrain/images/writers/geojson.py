"""GeoJSON for QuPath: a mask as annotations, and findings or a heatmap's cells as detections."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import numpy as np

from gigatrain.images.image import Image
from gigatrain.images.views.stacked import Channel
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
    while (corners := _corners(mask, len(classes), step)) is None:
        step *= 2
    measurements = {"Outline step": step} if step > 1 else {}
    with collection(path, mask.shape[1:], scale, bounds, step) as objects:
        for label in range(1, len(classes)):
            own = properties("annotation", classes[label], label, measurements)
            for _, rings in polygons(corners[corners["label"] == label]):
                objects.add(own, [rings])
    return step


class Collection:
    """An open FeatureCollection. `ys` and `xs` have the text for each grid line."""

    def __init__(self, file: TextIO, ys: list[str], xs: list[str]) -> None:
        self._file, self._ys, self._xs, self._separator = file, ys, xs, "\n"

    def add(self, properties: str, parts: Sequence[Iterable[np.ndarray]]) -> None:
        """Write one object. Each of its `parts` is a polygon, as `outlines.polygons` gives them."""
        write, several = self._file.write, len(parts) > 1
        write(f'{self._separator}{{"type":"Feature","properties":{properties},"geometry":')
        write(f'{{"type":"{"Multi" * several}Polygon","coordinates":{"[" * several}')
        for number, rings in enumerate(parts):
            write(",[" if number else "[")
            self._write_rings(rings)
            write("]")
        write("]" * several + "}}")
        self._separator = ",\n"

    def _write_rings(self, rings: Iterable[np.ndarray]) -> None:
        write, xs, ys = self._file.write, self._xs, self._ys
        for position, ring in enumerate(rings):
            write(",[" if position else "[")
            for at in range(0, len(ring), _VERTICES_AT_ONCE):
                part = ring[at : at + _VERTICES_AT_ONCE].tolist()
                write("".join([f"[{xs[x]},{ys[y]}]," for x, y in part]))
            write(f"[{xs[ring[0, 0]]},{ys[ring[0, 1]]}]]")


@contextmanager
def collection(
    path: Path,
    extent: Sequence[int],
    scale: Sequence[float],
    bounds: Sequence[float],
    step: int = 1,
) -> Iterator[Collection]:
    """Open a file for outlines on a grid of `extent`. The rest is as in `write_geojson`."""
    ys, xs = (
        [f"{min(at, size) * factor - offset:.12g}" for at in range(0, size + step, step)]
        for size, factor, offset in zip(extent, scale, bounds, strict=True)
    )
    with replacing(path) as partial, partial.open("w", encoding="ascii", newline="") as file:
        file.write('{"type":"FeatureCollection","features":[')
        yield Collection(file, ys, xs)
        file.write("\n]}\n")


def properties(kind: str, name: str, label: int, measurements: Mapping[str, float]) -> str:
    """The JSON that gives an object its kind, its class with that class's colour, and numbers."""
    fields = {"objectType": kind, "classification": {"name": name, "color": class_colour(label)}}
    measured = {"measurements": measurements} if measurements else {}
    return json.dumps(fields | measured, separators=(",", ":"))


def _corners(mask: Image, classes: int, step: int) -> np.ndarray | None:
    """The corners of the outlines of class numbers or of layers. None if there are too many."""
    if mask.shape[0] == 1:
        return find_corners(mask, classes, step, MAX_VERTICES)
    found: list[np.ndarray] = []
    for number in range(mask.shape[0]):
        corners = find_corners(Channel(mask, number), 2, step, MAX_VERTICES - sum(map(len, found)))
        if corners is None:
            return None
        corners["label"] = number + 1
        found.append(corners)
    return np.concatenate(found)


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
