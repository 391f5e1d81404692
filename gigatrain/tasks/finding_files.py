"""Writes an image's findings: as a table, and in 2D as measured objects for QuPath."""

import itertools
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.masks.components import Block
from gigatrain.images.masks.findings import Findings
from gigatrain.images.regions import corner
from gigatrain.images.writers import geojson, outlines
from gigatrain.tasks.dense.outputs import voxel_millilitres
from gigatrain.text import stream_csv

log = logging.getLogger("gigatrain")

MAX_OBJECTS = 1_000_000  # in GeoJSON
_MEASURED = "finding", "score", "pixels", "area_mm2", "diameter_mm"  # the columns that QuPath gets
_AT_ONCE = 2**12  # rows that are made Python's values at a time

Row = dict[str, Any]


def write_findings(
    folder: Path,
    layers: Sequence[Findings],
    pyramid: Pyramid,
    origin: Sequence[float] = (0, 0),
) -> None:
    """Write findings.csv, and for a 2D image findings.geojson, in one pass.

    Args:
        layers: findings on one grid, in the file's order of axes. Classes that overlap need a
            layer each. Classes are coloured in the order of their names.
        origin: the stored pixel (y, x) that QuPath counts from.
    """
    first, path = layers[0], folder / "findings.geojson"
    has_objects = first.rank == 2
    if has_objects and (count := sum(map(len, layers))) > MAX_OBJECTS:
        log.warning(
            "%s has %d findings, which are too many for QuPath, so only findings.csv lists them. "
            "--min-size drops the small ones.",
            pyramid.levels[0]._name,
            count,
        )
        has_objects = False
    grid = first.components.shape[1:], first.steps.tolist(), origin
    columns = list(_Table(first, pyramid, 0).columns(first.no_rows()))
    with geojson.collection(path, *grid) if has_objects else nullcontext() as objects:
        stream_csv(folder / "findings.csv", columns, _rows(layers, pyramid, objects))


def _rows(
    layers: Sequence[Findings], pyramid: Pyramid, objects: geojson.Collection | None
) -> Iterator[Row]:
    """Yield the table's rows, and add each finding to `objects` on the way."""
    before = colours = 0
    for findings in layers:
        table, tracer = _Table(findings, pyramid, before), _Tracer(findings)
        for block, rows in findings.by_block():
            traced = tracer.ending_in(block) if objects else {}
            for row, cells in zip(rows, table.rows(rows), strict=True):
                yield cells
                if objects is None:
                    continue
                label = int(row["label"])
                measured = {name: cells[name] for name in _MEASURED if name in cells}
                if int(row["number"]) in tracer.dropped:
                    (top, left), (bottom, right) = row["low"], row["high"]
                    parts = [
                        [np.array([(left, top), (right, top), (right, bottom), (left, bottom)])]
                    ]
                    measured["outlined_as_box"] = 1
                else:
                    parts = [list(rings) for _, rings in next(traced[label])[1]]
                own = geojson.properties("detection", cells["class"], colours + label, measured)
                objects.add(own, parts)
        before, colours = before + len(findings), colours + len(findings.names)


@dataclass
class _Table:
    """Turns findings into the cells of findings.csv. Places and sizes are in stored pixels."""

    findings: Findings
    pyramid: Pyramid
    before: int  # the number of findings in earlier layers

    def rows(self, rows: np.ndarray) -> Iterator[Row]:
        for first in range(0, len(rows), _AT_ONCE):
            columns = self.columns(rows[first : first + _AT_ONCE])
            for cells in zip(*columns.values(), strict=True):
                yield dict(zip(columns, cells, strict=True))

    def columns(self, rows: np.ndarray) -> dict[str, list]:
        findings, pyramid = self.findings, self.pyramid
        places, steps = findings.places(rows), findings.steps
        columns = {
            "finding": (rows["number"] + self.before).tolist(),
            "class": [findings.names[label - 1] for label in rows["label"].tolist()],
            "score": rows["score"].tolist(),  # with all digits, since rounding makes ties
        }
        names = "xy" if findings.rank == 2 else "ijk"
        order = slice(None, None, 1 if pyramid.ijk and findings.rank == 3 else -1)
        low, high = (np.rint(rows[end] * steps).astype(int) for end in ("low", "high"))
        for suffix, values in ("", places), ("_min", low), ("_max", high):
            columns |= {n + suffix: v for n, v in zip(names, values.T[order].tolist(), strict=True)}
        if findings.rank == 3 and pyramid.affine is not None:
            world = places @ pyramid.affine[:3, :3].T + pyramid.affine[:3, 3]
            for name, values in zip("xyz", world.T, strict=True):
                columns[f"{name}_ras_mm"] = values.round(6).tolist()
        pixels = rows["pixels"] * steps.prod()
        columns["pixels"] = np.rint(pixels).astype(int).tolist()
        return columns | {
            name: [float(f"{value:.6g}") for value in values.tolist()]
            for name, values in self._sizes(pixels).items()
        }

    def _sizes(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        """The area or volume, and the diameter of a circle or ball that is as large."""
        if not self.pyramid.spacing:
            return {}
        if self.findings.rank == 2:
            area = pixels * math.prod(self.pyramid.spacing)
            return {"area_mm2": area, "diameter_mm": np.sqrt(4 * area / math.pi)}
        volume = pixels * voxel_millilitres(self.pyramid)
        return {"ml": volume, "diameter_mm": np.cbrt(6000 * volume / math.pi)}


class _Tracer:
    """Traces findings block by block. Their corners wait until the block in which they end.

    If more than `MAX_VERTICES` wait, those of the most intricate finding are `dropped`.
    """

    def __init__(self, findings: Findings) -> None:
        self._components, self.dropped = findings.components, set[int]()
        self._waiting: dict[int, list[np.ndarray]] = defaultdict(list)
        self._counts = Counter[int]()

    def ending_in(self, block: Block) -> dict[int, Iterator]:
        """For each class, the polygons of the findings that end here, grouped by number."""
        ends = zip(block.region, self._components.shape[1:], strict=True)
        pixels = np.pad(block.widened, [(int(lo == 0), int(hi == size)) for (lo, hi), size in ends])
        corners = outlines.corners_in(pixels, corner(block.region), math.inf)
        assert corners is not None
        corners = corners[~np.isin(corners["label"], list(self.dropped))]
        is_open = corners["label"] >= block.ending.stop
        parts = [corners[~is_open]]
        for number in [number for number in self._waiting if number in block.ending]:
            parts += self._take(number)
        self._keep(corners[is_open])
        corners = np.concatenate(parts)
        labels = self._components.classes[corners["label"]]
        return {
            label: itertools.groupby(outlines.polygons(corners[labels == label]), lambda p: p[0])
            for label in np.unique(labels).tolist()
        }

    def _keep(self, corners: np.ndarray) -> None:
        corners = corners[np.argsort(corners["label"], kind="stable")]
        numbers, firsts = np.unique(corners["label"], return_index=True)
        for number, own in zip(numbers.tolist(), np.split(corners, firsts)[1:], strict=True):
            self._waiting[number].append(own.copy())
            self._counts[number] += len(own)
        while self._counts.total() > geojson.MAX_VERTICES:
            self.dropped.add(number := self._counts.most_common(1)[0][0])
            self._take(number)

    def _take(self, number: int) -> list[np.ndarray]:
        del self._counts[number]
        return self._waiting.pop(number)
