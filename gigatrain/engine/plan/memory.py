"""The memory of one tile, followed through forward and backward."""

from collections import defaultdict
from typing import Any

import numpy as np

from gigatrain.engine.backend.workspace import Convolved, convolution_bytes
from gigatrain.engine.capture.ops import Local, Sink
from gigatrain.engine.ir.batches import most_batches
from gigatrain.engine.ir.graph import Broadcast, Constant, Graph, ImageSource, Node
from gigatrain.engine.plan.subgraph import Subgraph

_ROW_INDEX = 24  # bytes for each pixel, to work out its place in a store


class TileMemory:
    """Matrices of bytes per pixel, with a row for each moment and a column for each field.

    `fields` are the subgraph's sources, then its nodes. Moment i is when field i is computed, or
    its gradient used; the last is that of the reductions.
    """

    def __init__(
        self, graph: Graph, subgraph: Subgraph, fields: list[Node], training: bool, kind: str
    ) -> None:
        self.graph, self.fields, self.kind, self.first = graph, fields, kind, len(subgraph.sources)
        count, column = len(fields), {node.index: i for i, node in enumerate(fields)}
        self.inputs = [
            [column[i] for i in node.fields] if i >= self.first else []
            for i, node in enumerate(fields)
        ]
        self.sizes = np.array([node.field.depth * node.dtype.itemsize for node in fields], float)
        self.targets = [column[index] for index in subgraph.targets]
        self.wanted = np.array([training and node.requires_grad for node in fields])
        self.last_use = np.arange(count)
        for i, inputs in enumerate(self.inputs):
            self.last_use[inputs] = i
        self.last_use[self.targets] = count

        self.time = np.arange(count + 1)[:, None]
        self.made = np.where(np.arange(count) < self.first, 0, np.arange(count)) <= self.time
        value_bytes, extra, passing = self._own_bytes()
        seeds = np.zeros(count)  # the gradients that start backward are held until its end
        if subgraph.store is not None:
            seeds[-1] = fields[-1].field.depth * fields[-1].gradient_dtype.itemsize
        for node in (graph.nodes[index] for index in subgraph.reductions):
            passing[count, column[node.fields[0]]] += node.op.cost.temporary_bytes
            seeds[column[node.fields[0]]] += node.op.cost.saved_bytes * node.requires_grad
        alive, saver = self._lifetimes()
        forward = (self.made & ((self.time <= alive) | (saver <= count))) * value_bytes
        phases = [forward + self.made * extra + passing]
        self.weight_gradients = 0
        if training:
            saved = (saver <= self.time) * value_bytes + self.made * extra
            phases += self._backward(saved, seeds * self.wanted, passing)
        self._held = np.concatenate(phases)
        if kind == "cuda":
            self._held += self._in_transit(subgraph)
        self._for_batches = self._gathered(subgraph)
        computed = fields[self.first :]
        self._fixed = self.weight_gradients + sum(node.op.cost.fixed_bytes for node in computed)
        self._training = training

    def _own_bytes(self) -> tuple[np.ndarray, ...]:
        """The bytes of each field's value, of what is kept beside it, and of its temporaries."""
        count, value_bytes = len(self.fields), self.sizes.copy()
        extra, passing = np.zeros(count), np.zeros((count + 1, count))
        for i, node in enumerate(self.fields):
            op, cost = node.op, node.op.cost
            if isinstance(op, ImageSource):
                # On a GPU, what has arrived of this tile and the next. On a CPU, those that are
                # read ahead. Then this one on its way to floating point.
                extra[i] = (
                    2 * op.image.sent_bytes if self.kind == "cuda" else 3 * op.image.view_bytes
                )
                passing[0, i] = 2 * self.sizes[i]
            elif isinstance(op, Broadcast):
                value_bytes[i] *= not self._is_read_in_place(node)
            elif i >= self.first:
                value_bytes[i] *= not cost.is_view or cost.may_copy
                extra[i], passing[i, i] = cost.saved_bytes * self.wanted[i], cost.temporary_bytes
        return value_bytes, extra, passing

    def _in_transit(self, subgraph: Subgraph) -> np.ndarray:
        """The bytes of the next tile's inputs and the last one's results, if no store is on GPU."""
        sizes = np.zeros(len(self.fields))
        ends = [self.graph.nodes[index] for index in subgraph.reductions]
        sunk = {node.fields[0] for node in ends if isinstance(node.op, Sink)}
        for i, node in enumerate(self.fields):
            # An image's pixels are counted among its own bytes.
            is_read = i < self.first and not isinstance(node.op, ImageSource)
            if is_read or node.index == subgraph.store or node.index in sunk:
                sizes[i] = self.sizes[i] * (1 + self.wanted[i])
        return sizes

    def _gathered(self, subgraph: Subgraph) -> np.ndarray:
        """The bytes that a batch adds to gather its sources, and to join its targets."""
        sizes = np.zeros(len(self.fields))
        sizes[self.targets] = self.sizes[self.targets] * bool(subgraph.reductions) + _ROW_INDEX
        sizes[: self.first] += self.sizes[: self.first] + _ROW_INDEX
        return sizes

    def _is_read_in_place(self, node: Node) -> bool:
        nodes = self.graph.nodes
        origin = nodes[nodes[node.smalls[0]].smalls[0]].op
        elsewhere = isinstance(origin, Constant) and origin.tensor.device != self.graph.device
        wraps = any(reach and reach.wraps for other in self.fields for reach in other.op.reach)
        return not (elsewhere or wraps or any(len(dim) > 1 for dim in node.field.dims))

    def _lifetimes(self) -> tuple[np.ndarray, np.ndarray]:
        """The last moment when forward needs each field, and the first whose backward does."""
        count = len(self.fields)
        alive, saver = self.last_use.copy(), np.full(count, count + 1)
        saver[self.targets] = 0
        saver[: self.first][self.wanted[: self.first]] = 0
        for i in range(count - 1, self.first - 1, -1):
            cost, inputs = self.fields[i].op.cost, self.inputs[i]
            if self.wanted[i]:
                for kept in [inputs[k] for k in cost.saves_inputs] + [i] * cost.saves_output:
                    saver[kept] = min(saver[kept], i)
            if cost.is_view:
                for base in inputs:
                    alive[base], saver[base] = (
                        max(alive[base], alive[i]),
                        min(saver[base], saver[i]),
                    )
        return alive, saver

    def _backward(
        self, saved: np.ndarray, seeds: np.ndarray, passing: np.ndarray
    ) -> list[np.ndarray]:
        """The bytes held during each node's backward, and while crops are undone around it."""
        sizes, count = self.sizes * self.wanted, len(self.fields)
        # A gradient exists from its field's last use on; at that moment it is being made.
        earlier = (self.made & (self.time < self.last_use)) * sizes
        earlier[:, -1] *= seeds[-1] != sizes[-1]  # a lone seed is the gradient, not a copy of it
        before, during, after = (saved + seeds + earlier for _ in range(3))
        users = np.bincount(
            [*self.targets, *(i for inputs in self.inputs for i in inputs)], minlength=count
        )
        # Adding two gradients takes one copy, and undoing a crop another. Only a reach makes crops.
        copies = 1 + any(node.op.reach for node in self.fields[self.first :])
        for i in (np.flatnonzero(self.wanted[self.first :]) + self.first).tolist():
            node, inputs = self.fields[i], self.inputs[i]
            weights = [w for w in map(self.graph.nodes.__getitem__, node.smalls) if w.requires_grad]
            self.weight_gradients += sum(weight.nbytes for weight in weights)
            before[i, i] += sizes[i] * any(reach and reach.excess for reach in node.op.reach)
            # A broadcast weight's gradient is first made for every pixel, then summed.
            pointwise = isinstance(node.op, Local) and not node.op.cost.flops
            during[i, i] += sizes[i] * pointwise * len(weights)
            during[i, inputs] += sizes[inputs]
            after[i, i] -= earlier[i, i]
            after[i, inputs] += copies * sizes[inputs] * (users[inputs] > 1)
        return [during + passing, before, after]

    def peak(self, lengths: list[np.ndarray], batched: Any) -> tuple[np.ndarray, np.ndarray]:
        """The most bytes at any moment, with and without the workspace of convolutions.

        `lengths` has for each axis an array with a row per field and a column per tile. A batch is
        given as one long tile, and `batched` says which columns are batches.
        """
        pixels = np.prod(lengths, axis=0)
        held = self._held @ pixels + self._fixed + batched * (self._for_batches @ pixels)
        for i, node in enumerate(self.fields):
            if self.kind == "cuda" and i >= self.first and self.wanted[i]:
                held += _further_batches(node, pixels[i])
        peak = tensors = held.max(0)
        convolutions = defaultdict(list)
        for i, node in enumerate(self.fields):
            if i >= self.first and node.op.cost.convolved:
                convolutions[node.dtype].append(i)
        for dtype, rows in convolutions.items():
            facts = np.array([self.fields[i].op.cost.convolved for i in rows]).T[..., None]
            sources = [self.inputs[i][0] for i in rows]
            workspace = convolution_bytes(
                Convolved(*facts),
                self.kind,
                dtype,
                channels_last=not self._training,
                input_lengths=[along[sources] for along in lengths],
                output_pixels=pixels[rows],
            )
            beside = held[rows]  # in forward, and then in backward
            if self._training:
                beside = np.maximum(beside, held[np.add(rows, len(self.fields) + 1)])
            peak = np.maximum(peak, (beside + workspace).max(0))
        return peak, tensors


def _further_batches(node: Node, pixels: np.ndarray) -> np.ndarray | int:
    """The bytes that a patch encoder keeps for each batch of a tile but the first."""
    cost = node.op.cost
    if not cost.batch_bytes:
        return 0
    return cost.batch_bytes * (most_batches(pixels * node.shape[0], cost.largest_batch) - 1)
