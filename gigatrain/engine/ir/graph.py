"""The graph of one call: a list of nodes, each with one value, in the order the module made them.

A value is a *field*, which has spatial axes and is only touched by region, or *small*, an ordinary
tensor. A `FieldOp` makes a field from fields, a `Reduction` makes a small value from fields, a
`Source` makes a field from an image or a small value, and a `SmallOp` runs once, as it is.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, reduce
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from gigatrain.engine.backend.workspace import Convolved
from gigatrain.engine.ir.geometry import Reach
from gigatrain.engine.ir.inputs import Input
from gigatrain.engine.ir.layout import Layout, Region, Steps


@cache
def _autocast_kind(device: torch.device) -> str | None:
    return device.type if torch.amp.is_autocast_available(device.type) else None


class Mode(NamedTuple):
    """The grad mode and autocast dtype under which an operator was called."""

    grad: bool
    autocast: torch.dtype | None

    @staticmethod
    def current(device: torch.device) -> "Mode":
        kind = _autocast_kind(device)
        dtype = torch.get_autocast_dtype(kind) if kind and torch.is_autocast_enabled(kind) else None
        return Mode(torch.is_grad_enabled(), dtype)

    @contextmanager
    def applied(self, device: torch.device, training: bool) -> Iterator[None]:
        with torch.set_grad_enabled(self.grad and training):
            if self.autocast is None and Mode.current(device).autocast is None:
                yield
                return
            # A cached cast would outlive the tile whose graph it belongs to.
            casts = self.autocast is not None
            with torch.autocast(device.type, self.autocast, enabled=casts, cache_enabled=False):
                yield


class Work(NamedTuple):
    """The bytes that an operator moves for a pixel, and the kernels that it launches for a tile.

    Backward is without the forward run that a field's tile repeats first.
    """

    bytes: float = 0
    backward_bytes: float = 0
    kernels: int = 0
    backward_kernels: int = 0


class Cost(NamedTuple):
    """An operator's cost per output pixel, or per input pixel for a reduction."""

    flops: float = 0
    saves_inputs: tuple[int, ...] = ()  # which of the input fields autograd keeps
    saves_output: bool = False
    saved_bytes: float = 0  # other tensors that autograd keeps; for a reduction, its seed
    temporary_bytes: float = 0
    convolved: Convolved | None = None  # of a convolution, for its workspace
    is_view: bool = False  # whether the output shares its input's memory
    may_copy: bool = False  # whether the view is a copy for some tiles
    work: Work | None = None  # None: derived by `Graph.work`
    # For an operator that is a whole network:
    backward_flops: float | None = None  # None: derived as for a matrix product
    fixed_bytes: int = 0  # memory that a tile of any size takes
    largest_batch: int = 0  # on a GPU, where a tile runs in several; see batches.py
    batch_bytes: int = 0  # memory kept per batch for backward, such as autocast's weights


class Op:
    cost = Cost()
    reach: tuple[Reach | None, ...] = ()  # per axis; None or absent means pointwise
    steps: Steps = ()  # between the pixels of its input that it is given
    positional = False  # whether equal tiles give different results in different places
    new_gradient = False  # whether backward gives its input a gradient that nothing else refers to
    # Masks over the output. The pixels of a mask are all equal, so a tile computes only one.
    shared: Sequence[np.ndarray] = ()


class FieldOp(Op):
    # An in-place version of `run`, which overwrites its first tile and takes no small values.
    overwrite: Callable[[Sequence[Tensor]], Tensor] | None = None
    # Whether `run` treats each index of the first dimension alike and apart, and so takes a batch
    # of tiles as it takes one. Other operators get a batch through `run_stacked`.
    takes_batches = False

    def run(
        self, tiles: Sequence[Tensor], smalls: Sequence[Tensor], need: Region, region: Region
    ) -> Tensor:
        """Compute `region` of the output, from `tiles` that cover `need`."""
        raise NotImplementedError

    def run_stacked(
        self,
        stacks: Sequence[Tensor],
        smalls: Sequence[Tensor],
        needs: Sequence[Region],
        regions: Sequence[Region],
    ) -> Tensor:
        """Apply `run` to tiles of one shape and phase, stacked along a new first dimension."""
        if stacks and not self.positional:
            run = torch.vmap(lambda *tiles: self.run(tiles, smalls, needs[0], regions[0]))
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")  # it then loops
                return run(*stacks)
        tiles = list(zip(*stacks, strict=True)) or [()] * len(regions)
        each = zip(tiles, needs, regions, strict=True)
        return torch.stack(
            [self.run(inputs, smalls, need, region) for inputs, need, region in each]
        )


class Peers(Protocol):
    """The ranks that share a sweep, as one of its reductions sees them."""

    def totals(self, local_total: Any) -> list[Any]:
        """The totals of all ranks that have one, in rank order."""

    def add_up(self, tensor: Tensor) -> None:
        """Replaces a tensor by its sum over the ranks."""

    def tiles(self, read: Callable[[Region], Tensor]) -> Iterator[tuple[Region, Tensor]]:
        """Sends this rank's tiles, which `read` gives in split form, and yields the others'."""


class Reduction(Op):
    """An operator that folds the disjoint tiles of some fields into one small value."""

    positional = True
    takes_batches = False  # whether `partial` and `seed` take a batch of tiles as they take one
    needs_same_bits = False  # whether backward compares recomputed values with those of forward

    def partial(self, tiles: Sequence[Tensor], region: Region) -> Any:
        """One tile's partial result. It has no side effects, so it can be retried."""
        raise NotImplementedError

    def merge(self, total: Any, partial: Any, region: Region) -> Any:
        """Add `partial` to `total`, which is None at first. Allocate before any change."""
        raise NotImplementedError

    def absorb(self, total: Any, other: Any) -> Any:
        """Combine the totals of two ranks."""
        raise NotImplementedError

    def across_ranks(self, total: Any, peers: Peers) -> Any:
        """The total of all tiles, with the same bits on every rank. An idle rank passes None."""
        return reduce(self.absorb, peers.totals(total))

    def finish(self, total: Any) -> Tensor:
        raise NotImplementedError

    def reaches(self, region: Region, total: Any) -> bool | Tensor:
        """Whether a gradient may reach `region`. False means that it is zero all over."""
        return True

    def seed(
        self, tiles: Sequence[Tensor], region: Region, total: Any, gradient: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A tensor computed from the tile and its gradient, from which backward starts."""
        raise NotImplementedError


class Source(Op):
    """A field that is read, not computed."""


@dataclass(eq=False)
class ImageSource(Source):
    image: Input


class Broadcast(Source):
    """A field that repeats the node's one small input along its dimensions of size one."""


@dataclass(eq=False)
class SmallOp(Op):
    run: Callable[[Sequence[Any]], Any]
    ordered: bool = False  # it draws random numbers, or touches memory that is written to


@dataclass(eq=False)
class Constant(Op):
    """A tensor that was there before the call."""

    tensor: Tensor


@dataclass(eq=False)
class Node:
    index: int
    op: Op
    fields: tuple[int, ...]
    smalls: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    mode: Mode
    layer: str
    layout: Layout | None = None  # for a field
    held_bytes: int = 0  # for a small value: the device memory that it adds to the call

    @property
    def field(self) -> Layout:
        assert self.layout is not None
        return self.layout

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def gradient_dtype(self) -> torch.dtype:
        return wide(self.dtype)


@cache
def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which to sum values of `dtype` across tiles."""
    return torch.promote_types(dtype, torch.float32)


@dataclass(eq=False)
class Graph:
    device: torch.device
    extent: tuple[int, ...]  # of the first input
    nodes: list[Node] = field(default_factory=list)
    outputs: tuple[int, ...] = ()
    gathers: dict[int, str] = field(default_factory=dict)  # by node: why it needs a whole field
    other_bytes: int = 0  # weights and buffers that the call does not use, or keeps a copy of
    backward_samples: int | None = None  # cells on which backward runs; None for all
    own_rules: bool = False  # whether the result differs from PyTorch's, so it is never run untiled
    rules_depend_on_size: bool = False  # whether `own_rules` may change with the image's size
    needs_channels_first: bool = False  # plain PyTorch may give another result with channels last

    @property
    def images(self) -> dict[int, Input]:
        """The `Input` of each node that is read from an image."""
        return {n.index: n.op.image for n in self.nodes if isinstance(n.op, ImageSource)}

    @property
    def training(self) -> bool:
        return any(self.nodes[index].requires_grad for index in self.outputs)

    def work(self, node: Node) -> Work:
        """The work of a field's operator or of a reduction.

        Unless the operator says otherwise, it reads its inputs, writes its output, and writes and
        reads its temporaries. Its backward does as much again.
        """
        cost, inputs = node.op.cost, [self.nodes[index] for index in node.fields]
        if cost.work or (cost.is_view and not cost.may_copy):
            return cost.work or Work()
        own = node if node.layout else inputs[0]
        maps = sum(field.nbytes for field in (*inputs, node) if field.layout)
        moved = maps / math.prod(own.field.extent) + 2 * cost.temporary_bytes + cost.saved_bytes
        kernels = 1 + math.ceil(cost.temporary_bytes / (own.field.depth * wide(own.dtype).itemsize))
        return Work(moved, moved, kernels, kernels)

    def structure(self) -> tuple:
        """A key that is equal for the graphs of one network at different image sizes."""
        return (self.outputs, self.backward_samples), tuple(
            (type(n.op), getattr(n.op, "ordered", None), n.fields, n.smalls)
            + (n.dtype, n.requires_grad, n.layout and n.layout.depth)
            + tuple(reach and reach.wraps for reach in n.op.reach)
            for n in self.nodes
        )

    def sizes(self) -> tuple:
        """A key for the graph's sizes. Graphs equal in this and `structure` share a plan."""
        return (
            tuple((n.op.cost, n.op.reach, n.shape, n.layout, n.held_bytes) for n in self.nodes),
            self.other_bytes,
            tuple(image.sent_bytes for image in self.images.values()),
        )
