"""The time of a sweep, as seconds for each pixel of each field, and as launches."""

import numpy as np

from gigatrain.engine.backend.devices import SPEEDS
from gigatrain.engine.ir.graph import Broadcast, Graph, ImageSource, Node
from gigatrain.engine.plan.subgraph import Subgraph

# The engine's own work, as so many operators.
_LOOP = 4  # for each batch
_BOOKKEEPING = 0.1  # for each tile, even a blank one
_VIEWS = 30, 6  # on a GPU, to make an image's pixels: for each batch, and for each tile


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
    runs in `forward`, and again in `backward`. `Graph.work` has its bytes and its kernels.
    Stores are taken to be on the device; placement.py adds what they cost elsewhere.
    """

    def __init__(
        self,
        graph: Graph,
        subgraph: Subgraph,
        fields: list[Node],
        backward: bool,
        forward: bool,
        kind: str,
        weight_gradients: int,
    ) -> None:
        row_of = {node.index: row for row, node in enumerate(fields)}
        sizes = [node.field.depth * node.dtype.itemsize for node in fields]
        self.flops, self.forward_flops, self.traffic, moving = np.zeros((4, len(fields)))
        runs, first, speeds = forward + backward, len(subgraph.sources), SPEEDS[kind]
        # Launches. Those for a blank tile are for the others too.
        self.per_batch, self.per_tile, self.per_blank = float(_LOOP), float(runs), _BOOKKEEPING

        def passes(node: Node) -> int:
            return runs + 2 * (backward and node.requires_grad)

        read: set[int] = set()
        for node in fields[first:] + [graph.nodes[index] for index in subgraph.reductions]:
            row, cost = row_of[node.index if node.layout else node.fields[0]], node.op.cost
            self.flops[row] += runs * cost.flops + backward * backward_flops(graph, node)
            self.forward_flops[row] += cost.flops if node.layout else 0
            work, wanted = graph.work(node), backward and node.requires_grad
            own_runs = runs if node.layout else forward
            self.traffic[row] += own_runs * work.bytes + wanted * work.backward_bytes
            kernels = own_runs * work.kernels + wanted * work.backward_kernels
            if not node.op.positional:
                self.per_batch += kernels
            elif node.layout:
                self.per_tile += kernels
            else:
                self.per_blank += kernels
            for index in node.fields:
                if index in read and wanted and graph.nodes[index].requires_grad:
                    self.traffic[row_of[index]] += 3 * sizes[row_of[index]]  # to add two gradients
                read.add(index)
        for row, node in enumerate(fields):
            wanted = backward and node.requires_grad
            gradient = wanted * node.field.depth * node.gradient_dtype.itemsize
            if isinstance(node.op, ImageSource):
                moving[row] += runs * node.field.depth / speeds.image_bytes
                self.per_batch += runs * (_VIEWS[0] if kind == "cuda" else 2)
                self.per_tile += runs * (_VIEWS[1] if kind == "cuda" else 0)
            elif isinstance(node.op, Broadcast):
                self.per_tile += 2 * passes(node)
            elif row < first:
                # The gradient is zeroed, added to, and searched for tiles that it does not reach.
                self.traffic[row] += (2 * runs + wanted) * sizes[row] + 4 * gradient
                self.per_batch += (runs + wanted) * 3 ** len(subgraph.extent) / 2
            elif node.index == subgraph.store:
                self.traffic[row] += (2 * forward + wanted) * sizes[row] + gradient
                self.per_batch += 2 * passes(node)
        self.per_pixel = moving + self.traffic / speeds.bytes + self.flops / speeds.flops
        self.per_batch += 3 * weight_gradients / speeds.bytes * speeds.operators
