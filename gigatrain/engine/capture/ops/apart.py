"""Lets one tile read a field in two places that lie far apart, as in `h + h.flip(3)`.

A tile holds one region of each field, which covers all that its readers need. So a far read gets
fields of its own: a duplicate of each that it is computed from, or else a store.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from gigatrain.engine.capture.ops.table import Site
from gigatrain.engine.ir.geometry import Border, Reach
from gigatrain.engine.ir.graph import Cost, FieldOp, Node
from gigatrain.engine.ir.layout import Region

# Up to this many pixels, by the number of axes, a tile may as well cover both places.
NEAR = {1: 256, 2: 256, 3: 64}
# Each far read doubles the work before it, so after this many a field is stored.
_MOST_NESTED = 2


@dataclass(eq=False)
class Boundary(FieldOp):
    """An identity operator, whose input no other node reads."""

    reach: tuple[Reach | None, ...] = ()
    cost = Cost(is_view=True)

    def run(
        self, tiles: Sequence[Tensor], smalls: Sequence[Tensor], need: Region, region: Region
    ) -> Tensor:
        return tiles[0]


def is_far(site: Site, pixels: int) -> bool:
    return pixels > NEAR[min(site.rank, 3)]


def stored(site: Site, x: Tensor) -> Tensor:
    """Return `x` as a stored field, so that it is computed once and all readers see equal bits."""
    layout = site.field(x)
    # A field that is read with wrap-around is always stored.
    for reach in ((), tuple(Border(size, 0, 0, "circular") for size in layout.extent)):
        x = site.emit(Boundary(reach), site.new(x.shape, x.dtype, x), [x], layout=layout)
    return x


def apart(site: Site, x: Tensor) -> Tensor:
    """Return a duplicate of `x` whose computation shares no field with other readers."""
    nodes, last = site.builder.graph.nodes, site.builder.node(x)
    behind = _same_sweep(nodes, last)
    if sum(isinstance(node.op, Boundary) for node in behind) > _MOST_NESTED:
        return stored(site, x)
    copies: dict[int, int] = {}
    for node in behind:
        copies[node.index] = len(nodes)
        fields = tuple(copies.get(index, index) for index in node.fields)
        nodes.append(replace(node, index=len(nodes), fields=fields))
    like = site.new(x.shape, x.dtype, x)
    return site.emit(Boundary(), like, [site.value_of(nodes[-1])], layout=last.field)


def _same_sweep(nodes: list[Node], last: Node) -> list[Node]:
    """The fields that `last` is computed from, back to the inputs and to what must be stored."""
    computed, indices = {last.index}, {last.index}
    for node in reversed(nodes[: last.index + 1]):
        if node.index in computed:
            indices.update(node.fields)
            if not any(reach and reach.wraps for reach in node.op.reach):
                computed.update(node.fields)
    return [nodes[index] for index in sorted(indices)]
