"""Annotations as a label image, painted region by region.

Shells run one way round and holes the other, so a pixel is inside a class if the edges of that
class to its left do not cancel. That holds for overlapping shapes too, and needs no loop over them.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from gigatrain.errors import Error
from gigatrain.images.image import Image
from gigatrain.images.masks.annotations.shapes import Annotations
from gigatrain.images.regions import Region, blocks_in, corner, lengths, slices
from gigatrain.units import format_shape

_BLOCK = 2048
_PARTS = 4  # parts per side of the coarse grid, which limits the edges in memory at a time
_NOT_FOREGROUND = (0, 255)  # background, and ignored


def rasterised(
    annotations: Annotations,
    values: Mapping[str, int],
    extent: Sequence[int],
    scale: Sequence[float] = (1, 1),
    bounds: Sequence[float] = (0, 0),
    outside: int = 0,
) -> "Rasterised":
    """A uint8 image (1, *extent) in which a pixel belongs to the shapes that hold its centre.

    Args:
        values: the pixel value of each class name. Later names are painted over earlier ones.
        scale: level-0 pixels per pixel, (y, x).
        bounds: the corner of the scanned area in level-0 pixels, (y, x), where QuPath counts from.
        outside: the value where nothing is drawn.
    """
    import shapely

    missing = [name for name in annotations.names if name not in values]
    if missing:
        raise Error(
            f"{annotations.path} has shapes named {', '.join(map(repr, missing))}, which have no "
            "class. Add each name to data.labels, with its class or with `ignore`."
        )
    drawn = [shape for shape in annotations.shapes if not shape.area.is_empty]
    areas = np.array([shape.area for shape in drawn], object)
    offset = np.array(bounds[::-1] if annotations.from_bounds else (0, 0))
    areas = shapely.transform(areas, lambda xy: (xy + offset) / np.array(scale[::-1]))
    # Cutting at a frame bounds the length of every edge, however far off a vertex lies.
    frame = shapely.box(-1, -1, extent[1] + 1, extent[0] + 1)
    beyond = ~shapely.covered_by(shapely.envelope(areas), frame)
    valid = shapely.make_valid(areas[beyond], method="structure", keep_collapsed=False)
    areas[beyond] = shapely.intersection(valid, frame)
    if drawn and not shapely.area(areas).any():
        size = tuple(round(n * step) for n, step in zip(extent, scale, strict=True))
        raise Error(
            f"{annotations.path} has all its shapes outside the image, which is "
            f"{format_shape(size)} pixels at level 0. Check that it belongs to this image"
            + (", or set data.annotation_origin to image." if offset.any() else ".")
        )
    names = np.array([shape.name for shape in drawn], object)
    layers = [(value, _Outlines(areas[names == name])) for name, value in values.items()]
    return Rasterised(str(annotations.path), extent, layers, outside)


def index_pairs(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every (i, j) with j below counts[i], as two arrays."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]


def inside_rings(start: np.ndarray, end: np.ndarray, region: Region) -> np.ndarray:
    """The mask of pixels whose centres lie inside the closed rings formed by these (x, y) edges."""
    (top, bottom), (left, right) = region
    height, width = lengths(region)
    down = start[:, 1] < end[:, 1]
    # Edges are followed from their upper end, so that shapes that share one round it alike.
    upper, lower = np.where(down[:, None], start, end), np.where(down[:, None], end, start)
    first, last = (np.ceil(p[:, 1] - 0.5).clip(top, bottom).astype(int) for p in (upper, lower))
    edge, step = index_pairs(last - first)
    rows, (x, y), (dx, dy) = first[edge] + step, upper[edge].T, (lower - upper)[edge].T
    columns = np.ceil(x + (rows + 0.5 - y) * dx / dy - 0.5).clip(left, right).astype(int)
    crossings = (rows - top) * width + columns - left
    order = np.argsort(crossings)
    winding = np.cumsum(np.where(down[edge[order]], 1, -1))
    runs = np.diff(crossings[order], prepend=0, append=height * width)
    return np.repeat(np.append(False, winding != 0), runs).reshape(height, width)


class _Outlines:
    """The rings of one class, in pixels, with a spatial index of their bounding boxes."""

    def __init__(self, areas: np.ndarray) -> None:
        import shapely

        rings = shapely.get_rings(shapely.orient_polygons(shapely.get_parts(areas)))
        self._points = shapely.get_coordinates(rings)
        self._sides = shapely.get_num_coordinates(rings) - 1
        self._first = np.cumsum(self._sides + 1) - self._sides - 1
        self._boxes = shapely.bounds(rings).reshape(-1, 2, 2)
        self._index = shapely.STRtree(shapely.linestrings(self._boxes))

    def draw(self, count: int, generator: np.random.Generator) -> np.ndarray:
        """Draw random points (y, x) in the rings' bounding boxes, more often in larger boxes."""
        if not len(boxes := self._boxes):
            return np.zeros((0, 2))
        sizes = (boxes[:, 1] - boxes[:, 0] + 1).prod(1) ** 0.5
        drawn = boxes[generator.choice(len(boxes), count, p=sizes / sizes.sum())]
        return generator.uniform(drawn[:, 0], drawn[:, 1])[:, ::-1]

    def edges(self, region: Region) -> tuple[np.ndarray, np.ndarray]:
        """The start and end points of the edges that are needed to rasterise `region`."""
        import shapely

        (top, bottom), (left, right) = region
        rings = self._index.query(shapely.box(left, top, right, bottom))
        ring, side = index_pairs(self._sides[rings])
        at = self._first[rings][ring] + side
        y0, y1 = self._points[at, 1], self._points[at + 1, 1]
        at = at[(np.maximum(y0, y1) >= top) & (np.minimum(y0, y1) <= bottom)]
        return self._points[at], self._points[at + 1]


class Rasterised(Image):
    def __init__(
        self, name: str, extent: Sequence[int], layers: list[tuple[int, _Outlines]], outside: int
    ) -> None:
        super().__init__(name, (1, *extent), np.uint8, None)
        self._layers, self._outside = layers, outside
        self._block_shape = _BLOCK, _BLOCK

    def _read(self, region: Region) -> np.ndarray:
        out = np.full((1, *lengths(region)), self._outside, np.uint8)
        for _, part in blocks_in(region, (_BLOCK, _BLOCK)):
            for value, outlines in self._layers:
                start, end = outlines.edges(part)
                if len(start):
                    inside = inside_rings(start, end, part)
                    np.copyto(out[slices(part, corner(region))], np.uint8(value), where=inside)
        return out

    def places(self, count: int, generator: np.random.Generator) -> dict[int, np.ndarray]:
        """Sample pixels (y, x), grouped by value: `count` near each class, and `count` anywhere."""
        tries = [outlines.draw(count, generator) for _, outlines in self._layers]
        tries.append(generator.uniform(0, self.shape[1:], (count, 2)))
        pixels = np.concatenate(tries).astype(np.int32).clip(0, np.subtract(self.shape[1:], 1))
        values = np.array([self._read(((y, y + 1), (x, x + 1))).item() for y, x in pixels.tolist()])
        return {value: pixels[values == value] for value in np.unique(values).tolist()}

    def _coarse_foreground(self, shape: Sequence[int]) -> np.ndarray:
        """The cells of a grid over the image that a foreground shape touches.

        No such cell is missed. Cells within half a cell of an outline may be marked too.
        """
        marked = np.zeros(shape, bool)
        cell = np.array(self.shape[:0:-1]) / shape[::-1]
        # A pixel that straddles two cells belongs to the cell of its corner, not of its centre.
        reach = np.minimum(0.5 / cell, 0.5)
        layers = [outlines for value, outlines in self._layers if value not in _NOT_FOREGROUND]
        for _, part in blocks_in(tuple((0, n) for n in shape), [-(-n // _PARTS) for n in shape]):
            spans = zip(part, cell[::-1], strict=True)
            pixels = tuple((int(lo * size), int(hi * size) + 1) for (lo, hi), size in spans)
            for outlines in layers:
                start, end = (xy / cell for xy in outlines.edges(pixels))
                marked[slices(part, (0, 0))] |= inside_rings(start, end, part)
                _mark_edges(marked, start, end, reach)
        return marked


def _mark_edges(marked: np.ndarray, start: np.ndarray, end: np.ndarray, reach: np.ndarray) -> None:
    """Mark the cells that these (x, y) edges cross, or that end within `reach` before an edge."""
    # Pieces under half a cell long touch no cells but those at the corners of their boxes.
    pieces = (2 * np.abs(end - start).max(1)).astype(int) + 1
    edge, piece = index_pairs(pieces)
    stride = ((end - start) / pieces[:, None])[edge]
    low = start[edge] + piece[:, None] * stride + np.minimum(stride, 0)
    last = np.array(marked.shape[::-1]) - 1
    box = [xy.astype(int).clip(0, last) for xy in (low - reach, low + np.abs(stride))]
    for rows in box:
        for columns in box:
            marked[rows[:, 1], columns[:, 0]] = True
