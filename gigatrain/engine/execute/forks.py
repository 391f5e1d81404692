"""Gives two operators their crops of one tile, so that backward adds the gradients in place.

Autograd would undo a crop by filling a new tile with zeros and copying the gradient into it, and
then add that tile to the other gradient. Every residual block has such a crop.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gigatrain.engine.ir.graph import Graph, Node
from gigatrain.engine.plan.subgraph import Subgraph

Index = tuple[slice, ...]  # of a tile's last dimensions


def find_forks(graph: Graph, subgraph: Subgraph) -> dict[int, list[Node]]:
    """The two readers of each field that is worth forking. The first makes a new gradient."""
    readers = defaultdict(list)
    for node in map(graph.nodes.__getitem__, subgraph.nodes):
        for field in node.fields:
            readers[field].append(node)

    def is_worth_it(field: Node, first: Node, second: Node) -> bool:
        # The second's gradient waits for the first's. That of a concatenation would keep more.
        is_small = second.op.new_gradient or second.field.depth <= field.field.depth
        return first.op.new_gradient and first.mode.grad and is_small and field.field.is_sliceable

    return {
        field: pair
        for field, pair in readers.items()
        if len(pair) == 2 and is_worth_it(graph.nodes[field], *pair)
    }


def fork(tile: Tensor, indices: Sequence[Index]) -> tuple[Tensor, Tensor]:
    """Return `tile[..., *index]` for two indices. Backward overwrites the first one's gradient."""
    return _Fork.apply(tile, *((..., *index) for index in indices))


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tile: Tensor, first: Any, second: Any) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.indices, ctx.shape = (first, second), tile.shape
        ctx.order = sorted(range(tile.ndim), key=tile.stride, reverse=True)  # in memory
        return tile[first], tile[second]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, None, None]:
        total, parts = None, list(zip(gradients, ctx.indices, strict=True))
        if gradients[0] is not None and gradients[0].shape == ctx.shape:
            total, _ = parts.pop(0)
        for gradient, index in parts:
            if gradient is not None:
                if total is None:
                    total = torch.empty_permuted(
                        ctx.shape, ctx.order, dtype=gradient.dtype, device=gradient.device
                    ).zero_()
                total[index].add_(gradient)
        return total, None, None
