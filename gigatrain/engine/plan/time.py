"""The time of a sweep, as seconds for each pixel of each field and for each tile."""

import numpy as np

from gigatrain.engine.backend.devices import Speeds
from gigatrain.engine.ir.graph import Graph, ImageSource, Node
from gigatrain.engine.plan.subgraph import Subgraph

_LOOP_OPERATORS = 4  # the tile loop's own work, as so many operators


def backward_flops(graph: Graph, node: Node) -> float:
    """A node's backward FLOPs per pixel. A product repeats once per factor with a gradient."""
    if not node.requires_grad:
        return 0
    if (known := node.op.cost.backward_flops) is not None:
        return known
    factors = (*node.fields, *node.smalls)[:2]
    return node.op.cost.flops * sum(graph.nodes[index].requires_grad for index in factors)


class TileTime:
    """The time model of a sweep's tiles.

    The arrays have an entry for each of `fields`: the subgraph's sources, then its nodes. A node
    runs in `forward`, and again in `backward`. Differentiating it moves twice the bytes of a run.
    """

    def __init__(
        self,
        graph: Graph,
        subgraph: Subgraph,
        fields: list[Node],
        backward: bool,
        forward: bool,
        speeds: Speeds,
        weight_gradients: int,
    ) -> None:
        row_of = {node.index: row for row, node in enumerate(fields)}
        sizes = [node.field.depth * node.dtype.itemsize for node in fields]
        self.flops, self.forward_flops, self.traffic, moving = np.zeros((4, len(fields)))
        runs, operators, first = forward + backward, _LOOP_OPERATORS, len(subgraph.sources)

        def passes(node: Node) -> int:
            return runs + 2 * (backward and node.requires_grad)

        for node in fields[first:] + [graph.nodes[index] for index in subgraph.reductions]:
            row, cost = row_of[node.index if node.layout else node.fields[0]], node.op.cost
            self.flops[row] += runs * cost.flops + backward * backward_flops(graph, node)
            self.forward_flops[row] += cost.flops if node.layout else 0
            operators += passes(node) * cost.operators
            if not cost.is_view:
                for touched in (row, *(row_of[index] for index in node.fields)):
                    self.traffic[touched] += passes(node) * sizes[touched]
        for row, node in enumerate(fields):
            if isinstance(node.op, ImageSource):
                moving[row] += runs * node.field.depth / speeds.image_bytes
            if row < first or node.index == subgraph.store:
                moving[row] += passes(node) * sizes[row] / speeds.store_bytes
                operators += 2 * passes(node)
        self.per_pixel = moving + self.traffic / speeds.bytes + self.flops / speeds.flops
        self.per_tile = operators / speeds.operators + 3 * weight_gradients / speeds.bytes
