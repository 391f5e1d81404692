"""Builds a graph, and knows which node each fake tensor stands for."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from gigatrain.engine.backend import checksums, trees
from gigatrain.engine.backend.internals import (
    storage_id,
    without_dispatch_modes,
    without_function_modes,
)
from gigatrain.engine.capture import fake_tensors, layers
from gigatrain.engine.capture.module_state import SMALL_BUFFER
from gigatrain.engine.capture.op_observer import Observed
from gigatrain.engine.ir.graph import Broadcast, Constant, Graph, Mode, Node, Op, SmallOp
from gigatrain.engine.ir.layout import Layout
from gigatrain.errors import UnsupportedModel


class Like(NamedTuple):
    """A value that needs no fake tensor, since the module never sees it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool


_NOTHING = Like((), torch.uint8, False)


@dataclass
class _Binding:
    tensor: Tensor  # kept alive, so that its id and its storage's id are not reused
    storage: int
    node: Node
    epoch: int


class Builder:
    def __init__(self, graph: Graph, names: dict[int, str]) -> None:
        self.graph = graph
        self.stand_ins = fake_tensors.StandIns()
        self.extents = {graph.extent}  # of all fields so far
        self.refusal: UnsupportedModel | None = None
        self._names, self._declaring = names, False
        self._bindings: dict[int, _Binding] = {}
        self._epochs: dict[int, int] = {}  # writes so far, for each storage that held a field
        self._written: set[int] = set()
        self._constants: set[int] = set()
        self._touches: dict[int, set[int]] = {}  # the storages of each small node
        self._writes: dict[int, set[int]] = {}
        self._random: set[int] = set()
        self._snapshots: list[Node] = []
        self._statistics: set[int] = set()  # storages of small tensors, but no weights or inputs
        self._shared: list[tuple[Tensor, int]] = []  # tensors on NumPy's memory, with checksums
        self.views: dict[int, tuple[Tensor, Any]] = {}  # by id: the field and the index

    def refuse(self, reason: str, remedy: str) -> NoReturn:
        layer = layers.running_layer(self._names)
        # Remembered, since the model's own code may catch it.
        self.refusal = self.refusal or UnsupportedModel(
            f"Cannot stream layer {layer}: {reason}. {remedy}."
        )
        raise self.refusal

    def stand_in(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._bindings:
            return tensor
        if tensor.layout != torch.strided:
            self.refuse("it uses a sparse tensor", "Make it dense, or use it outside the module")
        fake = self.stand_ins.of(tensor)
        if fake is not tensor and id(fake) not in self._bindings:
            node, storage = self.add(Constant(tensor), fake), storage_id(fake)
            node.held_bytes = node.nbytes
            self._touches[node.index] = {storage}
            self._constants.add(storage)
            self.bind(fake, node)
            if node.held_bytes <= SMALL_BUFFER and not isinstance(tensor, nn.Parameter):
                self._statistics.add(storage)
            if not self._declaring and _is_on_foreign_memory(tensor):
                self._shared.append((tensor, _checksum(tensor)))
        return fake

    def argument(self, tensor: Tensor) -> None:
        """Declare a tensor that the caller passed. Its memory does not count towards the call."""
        self._declaring = True
        self.node(tensor).held_bytes = 0
        self._statistics.discard(storage_id(self.stand_in(tensor)))
        self._declaring = False

    def shared_memory_changed(self) -> bool:
        """Whether a tensor was changed through NumPy after the module had used it."""
        return any(_checksum(tensor) != before for tensor, before in self._shared)

    def written_constants(self) -> list[Tensor]:
        reals = self.stand_ins.reals.values()
        return [real for real in reals if storage_id(self.stand_ins.of(real)) in self._written]

    def note_view(self, view: Tensor, base: Tensor, index: Any) -> None:
        """Record that `view` is `base[index]`, so that a write to it reaches `base` too."""
        if storage_id(view) == storage_id(base) and view is not base and self.layout(base):
            self.views[id(view)] = base, index

    def reshaped(self, tensor: Tensor, node: Node) -> None:
        """Rebind a tensor that was reshaped in place, and drop the views that involve it."""
        self.views = {
            view: (base, index)
            for view, (base, index) in self.views.items()
            if view != id(tensor) and base is not tensor
        }
        self.bind(tensor, node)

    def node(self, tensor: Tensor) -> Node:
        binding = self._bindings.get(id(self.stand_in(tensor)))
        if binding is None:
            self.refuse(
                "it uses a feature map that it kept from an earlier call, or one that was made "
                "where gigatrain cannot see",
                "Pass it as an argument, or make it with plain torch functions",
            )
        if binding.epoch != self._epochs.get(binding.storage, 0):
            self.refuse(
                "it reads a feature map after changing it in place through another view",
                "Write that step out of place, such as `a = a + b` for `a += b`",
            )
        return binding.node

    def knows(self, fake: Tensor) -> bool:
        """Whether `fake` is bound to a node, and has missed no write since."""
        binding = self._bindings.get(id(fake))
        return binding is not None and binding.epoch == self._epochs.get(storage_id(fake), 0)

    def outlasts_call(self, fake: Tensor) -> bool:
        """Whether `fake` stands for a weight, a buffer or another real tensor, or for its view."""
        return storage_id(fake) in self._constants

    def layout(self, tensor: Tensor) -> Layout | None:
        return self.node(tensor).layout

    def bind(self, tensor: Tensor, node: Node) -> Tensor:
        storage = storage_id(tensor)
        if node.layout is not None:
            self._epochs.setdefault(storage, 0)
        self._bindings[id(tensor)] = _Binding(tensor, storage, node, self._epochs.get(storage, 0))
        return tensor

    def outdate(self, tensor: Tensor) -> None:
        """Invalidate the other views of `tensor` after a write, which they cannot follow."""
        storage = storage_id(tensor)
        self._epochs[storage] = self._epochs.get(storage, 0) + 1

    def forget(self, tensor: Tensor) -> None:
        """Mark `tensor` as having missed a write through another view."""
        self._bindings[id(tensor)].epoch = -1

    def add(
        self,
        op: Op,
        like: Tensor | Like | None,
        fields: Sequence[Node] = (),
        smalls: Sequence[Node] = (),
        layout: Layout | None = None,
    ) -> Node:
        """Append a node whose value has the shape and dtype of `like`."""
        like = _NOTHING if like is None else like
        with without_function_modes():  # otherwise each attribute would go through the recorder
            shape, dtype, requires_grad = tuple(like.shape), like.dtype, like.requires_grad
        node = Node(
            index=len(self.graph.nodes),
            op=op,
            fields=tuple(node.index for node in fields),
            smalls=tuple(node.index for node in smalls),
            shape=shape,
            dtype=dtype,
            requires_grad=requires_grad,
            mode=Mode.current(self.graph.device),
            layer=layers.running_layer(self._names),
            layout=layout,
        )
        if layout is not None:
            assert layout.tile_shape(layout.whole) == node.shape, (layout, node)
            self.extents.add(layout.extent)
        self.graph.nodes.append(node)
        return node

    def snapshot(self, small: Tensor) -> Node:
        """A small value as it is now, for sweeps that run after later writes to it."""
        small = self.stand_in(small)
        node = self.add(SmallOp(operator.itemgetter(0)), small, smalls=[self.node(small)])
        self._touches[node.index] = {storage_id(small)}
        self._snapshots.append(node)
        return node

    def latest(self, small: Tensor) -> Node:
        """The node of a small value, which may have come to need a gradient through a write."""
        node = self.node(small)
        return node if node.requires_grad == small.requires_grad else self.snapshot(small)

    def lift(self, small: Tensor, layout: Layout, order: Sequence[int] | None = None) -> Tensor:
        """A field that is `small`, broadcast to `layout`."""
        needs_grad = small.requires_grad and torch.is_grad_enabled()
        fake = self.stand_ins.new(layout.shape, small.dtype, self.graph.device, needs_grad, order)
        return self.bind(fake, self.add(Broadcast(), fake, (), [self.snapshot(small)], layout))

    def derive(
        self, run: Callable[..., Any], nodes: list[Node], tensors: list[Tensor], like: list[Like]
    ) -> list[Node]:
        """Add the small values that `run` makes from `nodes` and `tensors`, without running it."""
        tensors = list(map(self.stand_in, tensors))
        smalls = [*nodes, *map(self.node, tensors)]
        every = self.add(SmallOp(lambda values: run(*values)), None, smalls=smalls)
        self._touches[every.index] = set(map(storage_id, tensors))
        derived = [self._pick(every, number, value) for number, value in enumerate(like)]
        for node in derived:
            node.held_bytes = node.nbytes
        return derived

    def _pick(self, several: Node, number: int, like: Tensor | Like) -> Node:
        several.requires_grad |= like.requires_grad
        return self.add(SmallOp(lambda values: values[0][number]), like, smalls=[several])

    def record_small(
        self,
        run: Callable[[Sequence[Any]], Any],
        operands: list[Tensor],
        inputs: list[Node],
        result: Any,
        seen: Observed,
    ) -> None:
        """Record a call that runs once, as it is, on the values of `inputs`."""
        outputs = trees.tensors(result)
        single = isinstance(result, Tensor)
        run_all = run if single else lambda values: trees.tensors(run(values))
        node = self.add(SmallOp(run_all), result if single else None, smalls=inputs)
        node.held_bytes = seen.made_bytes
        self._touches[node.index] = set(map(storage_id, operands + outputs))
        self._writes[node.index] = seen.written
        self._written |= seen.written
        if seen.random:
            self._random.add(node.index)
        for tensor in operands:
            if storage_id(tensor) in seen.written and storage_id(tensor) in self._epochs:
                self.outdate(tensor)
        for tensor, source in zip(operands, inputs, strict=True):
            if storage_id(tensor) in seen.written:
                self.bind(tensor, source)
        for number, tensor in enumerate(outputs):
            self.bind(tensor, node if single else self._pick(node, number, tensor))

    def evaluate(self, tensor: Tensor) -> Tensor | None:
        """The current value of a small tensor, or None if it depends on pixels or random draws."""
        wanted, storages, chain = {self.node(tensor).index}, {storage_id(tensor)}, []
        for node in reversed(self.graph.nodes):
            if node.index in wanted or self._writes.get(node.index, set()) & storages:
                if not isinstance(node.op, (Constant, SmallOp)) or node.index in self._random:
                    return None
                wanted.update(node.smalls)
                storages |= self._touches.get(node.index, set())
                chain.append(node)
        values: dict[int, Any] = {}
        with without_dispatch_modes():
            for node in reversed(chain):
                if isinstance(node.op, Constant):
                    values[node.index] = node.op.tensor.detach().clone()
                elif isinstance(node.op, SmallOp):
                    with node.mode.applied(self.graph.device, training=False):
                        values[node.index] = node.op.run([values[i] for i in node.smalls])
        return values[self.node(tensor).index]

    def finish(self) -> None:
        """Mark ordered operators and the snapshots that must copy, once all writes are known."""
        for node in self.graph.nodes:
            if isinstance(node.op, SmallOp):
                touches = self._touches.get(node.index, set())
                node.op.ordered = node.index in self._random or bool(touches & self._written)
        for node in self._snapshots:
            assert isinstance(node.op, SmallOp)
            # A later call may update running statistics before this one's backward reads them.
            statistic = self.graph.training and self._touches[node.index] <= self._statistics
            if node.op.ordered or statistic:
                node.op.run = lambda values: values[0].clone()
                node.mode = node.mode._replace(grad=True)
                node.held_bytes = node.nbytes


def _is_on_foreign_memory(tensor: Tensor) -> bool:
    """Whether the tensor's memory is external, as from `torch.from_numpy` or a mapped file."""
    with without_function_modes():
        return type(tensor) is Tensor and tensor.is_cpu and not tensor.untyped_storage().resizable()


def _checksum(tensor: Tensor) -> int:
    with without_function_modes(), without_dispatch_modes():
        return checksums.crc(tensor)
