"""Finds the tiles that are equal because all that they depend on is background.

Two tiles are twins if every input is blank in both, and the same operations on the same shapes
lead from the inputs to them. Twins have one value and one Jacobian. Blankness is always traced
back to the inputs, through any stores; it is never judged from computed values.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from gigatrain.engine.ir.geometry import Span
from gigatrain.engine.ir.graph import Graph, ImageSource, Node, Source
from gigatrain.engine.ir.inputs import Input
from gigatrain.engine.plan.subgraph import Spans, Subgraph, find_subgraph, walk

_SAMPLES, _SIDES = 4096, 16  # windows, and sizes of them, to estimate how much is blank

_curves: WeakKeyDictionary[Input, tuple[np.ndarray, np.ndarray]] = WeakKeyDictionary()


class Blanks:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        first = [(np.zeros(1, int), np.ones(1, int))] * len(graph.extent)
        self._images: dict[int, Input] = {
            index: image for index, image in graph.images.items() if image.blank(first) is not None
        }
        self.exist = bool(self._images)

    @cached_property
    def _fields(self) -> dict[int, tuple[Input | None, np.ndarray]]:
        """An image behind each field that can be blank, and the field's halo in image widths."""
        fields: dict[int, tuple[Input | None, np.ndarray]] = {}
        for node in self.graph.nodes:
            if node.layout and not self._varies(node) and all(i in fields for i in node.fields):
                halo = np.zeros(len(node.layout.extent))
                image = self._images.get(node.index)
                for before, behind in map(fields.__getitem__, node.fields):
                    image, halo = image or before, np.maximum(halo, behind)
                for axis, reach in enumerate(node.op.reach):
                    if reach:
                        middle = node.layout.extent[axis] // 2
                        lo, hi = reach.need(middle, middle + 1)
                        size = self.graph.nodes[node.fields[0]].field.extent[axis]
                        halo[axis] += max((hi - lo) / size - 1 / node.layout.extent[axis], 0)
                fields[node.index] = image, halo
        return fields

    def _varies(self, node: Node) -> bool:
        """Whether a field can differ from place to place where all images are blank."""
        if not isinstance(node.op, Source):
            return node.op.positional or any(reach and reach.wraps for reach in node.op.reach)
        if isinstance(node.op, ImageSource):
            return node.index not in self._images
        sizes = self.graph.nodes[node.smalls[0]].shape[::-1]
        return any(
            dim and size > 1 for dim, size in zip(node.field.dims[::-1], sizes, strict=False)
        )

    def _apply_to(self, subgraph: Subgraph) -> bool:
        return self.exist and all(
            target in self._fields
            and not np.mod(self.graph.nodes[target].field.extent, subgraph.extent).any()
            for target in subgraph.targets
        )

    def share(self, subgraph: Subgraph, lengths: np.ndarray) -> np.ndarray:
        """The estimated share of tiles to compute, for each column of tile `lengths`."""
        if not self._apply_to(subgraph):
            return np.ones(lengths.shape[1])
        extent = np.array(subgraph.extent)[:, None]
        busy = np.zeros(lengths.shape[1])
        for image, halo in map(self._fields.__getitem__, subgraph.targets):
            if image:
                sides = (lengths / extent + halo[:, None]) * np.array(image.layout.extent)[:, None]
                busy = np.maximum(busy, np.interp(sides.mean(0), *self._curve(image)))
        kinds = 3 ** len(extent)  # first, inner and last along each axis
        return np.minimum(busy + kinds / (extent / lengths).prod(0), 1)

    def busy_pixels(self) -> float:
        """The estimated number of the first input's pixels that are not blank."""
        shares = [self._curve(image)[1][0] for image in self._images.values()]
        return max(math.prod(self.graph.extent) * max(shares, default=1), 1)

    def _curve(self, image: Input) -> tuple[np.ndarray, np.ndarray]:
        """A range of window sides, and the share of such windows that are not blank."""
        if image not in _curves:
            extent = image.layout.extent
            sides, shares = np.geomspace(1, max(extent), _SIDES).astype(int), []
            for side in sides:
                count = round(_SAMPLES ** (1 / len(extent)))
                centres = [np.linspace(0, size - 1, count).astype(int) for size in extent]
                spans = [
                    ((at - side // 2).clip(0), (at + side // 2 + 1).clip(max=size))
                    for at, size in zip(centres, extent, strict=True)
                ]
                shares.append(1 - np.mean(image.blank(spans)))  # type: ignore[arg-type]
            _curves[image] = sides, np.array(shares)
        return _curves[image]

    def twins(
        self, subgraph: Subgraph, bounds: Sequence[np.ndarray], read: np.ndarray
    ) -> np.ndarray | None:
        """The first twin of each tile, in row order, or None if there are no twins.

        Nothing reads the results outside the box `read`. Any block will do for those tiles, so they
        count as twins of the first tile inside it.
        """
        wanted = np.ones((), bool)
        for at, (lo, hi) in zip(bounds, read, strict=True):
            wanted = wanted[..., None] & (at[:-1] < hi) & (at[1:] > lo)
        twins = np.where(wanted.ravel(), numbers := np.arange(wanted.size), wanted.argmax())
        if self._apply_to(subgraph):
            subgraph = find_subgraph(self.graph, subgraph.store, subgraph.reductions, stored=())
            (kind, walks), blank = tile_kinds(self.graph, subgraph, bounds), wanted
            for index in set(subgraph.sources) & set(self._images):
                blank = blank & self._images[index].blank([spans.held[index] for spans in walks])
            kinds = kind.ravel()[places := np.flatnonzero(blank)]
            _, firsts, groups = np.unique(kinds, return_index=True, return_inverse=True)
            twins[places] = places[firsts][groups]
        return None if (twins == numbers).all() else twins


def count_in(mask: np.ndarray, spans: Sequence[Span]) -> np.ndarray:
    """The number of true pixels in each combination of one interval per axis."""
    counts = mask
    for axis, (lo, hi) in enumerate(spans):
        before = np.insert(counts.cumsum(axis), 0, 0, axis)
        counts = before.take(hi, axis) - before.take(lo, axis)
    return counts


def tile_kinds(
    graph: Graph, subgraph: Subgraph, bounds: Sequence[np.ndarray]
) -> tuple[np.ndarray, list[Spans]]:
    """A number for each tile, equal for those with the same shapes and phases; and their spans."""
    nodes = graph.nodes
    walks = [walk(graph, subgraph, axis, at[:-1], at[1:]) for axis, at in enumerate(bounds)]
    kind = np.zeros((), int)
    for axis, spans in enumerate(walks):
        # All that a tile's computation is told, relative to where the tile lies.
        traits = [hi - lo for lo, hi in spans.held.values()]
        takers: list = [(span, (target,)) for target, span in spans.owned.items()]
        takers += [(span, nodes[index].fields) for index, span in spans.needed.items()]
        for (lo, hi), fields in takers:
            traits += [hi - lo, *(lo - spans.held[field][0] for field in fields)]
        for index in subgraph.nodes:
            if (reach := nodes[index].op.reach) and (along := reach[axis]):
                traits += along.phase(*spans.held[index])
        along_axis = np.unique(traits, axis=1, return_inverse=True)[1].ravel()
        kind = kind[..., None] * len(along_axis) + along_axis
    return kind, walks
