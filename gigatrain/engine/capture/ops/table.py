"""The table of rules, and what a rule has to work with.

A rule has the signature of the torch function it stands for, after a `Site`. It returns fake
tensors equal to the call's result, made either by ordinary torch calls, which are captured in their
turn, or by `site.emit`. If it raises `NotLocal`, the call runs as it is, on whole tensors.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gigatrain.engine.backend import trees
from gigatrain.engine.backend.internals import storage_id
from gigatrain.engine.capture.builder import Builder
from gigatrain.engine.capture.op_observer import Observed
from gigatrain.engine.ir.graph import Cost, FieldOp, Mode, Node, Op, Work
from gigatrain.engine.ir.layout import Dim, Layout, Region


class NotLocal(Exception):
    """The call cannot run on tiles. The message continues "`name` ..."."""


@dataclass(frozen=True)
class Rule:
    lower: Callable[..., Any]
    signature: inspect.Signature
    grows: bool
    writes: bool


RULES: dict[Any, Rule] = {}
LARGE = 2**22  # elements from which a grid or noise is a field, whatever the budget


def rule(*funcs: Any, grows: bool = False, writes: bool = False) -> Callable[[Callable], Callable]:
    """A decorator that registers a rule for `funcs`.

    With `grows`, the rule also gets calls on small values alone, which may make a feature map. With
    `writes`, it gets calls that work in place, and returns the new value of their target.
    """

    def enter(lower: Callable) -> Callable:
        for func in dict.fromkeys(funcs):  # some have two names
            if func in RULES:
                raise ValueError(f"{name_of(func)} has a rule already. Extend that one.")
            RULES[func] = Rule(lower, inspect.signature(lower), grows, writes)
        return lower

    return enter


def methods(names: str) -> list[Any]:
    """The functions `torch.name` and `Tensor.name`, where they exist, for each of the names."""
    candidates = (getattr(owner, name, None) for name in names.split() for owner in (torch, Tensor))
    return [func for func in candidates if callable(func) and not isinstance(func, type)]


def functions(names: str) -> list[Any]:
    """The function `torch.nn.functional.name` for each of the names."""
    return [getattr(F, name) for name in names.split()]


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", name) if name == "__get__" else name


def is_large(tensor: Tensor) -> bool:
    return tensor.numel() >= LARGE


def replay(site: "Site") -> Callable[[Sequence[Any]], Any]:
    """A function that repeats the call with other values in place of its operands."""
    func, count = site.func, len(site.operands)
    if count <= len(site.args) and all(isinstance(arg, Tensor) for arg in site.args[:count]):
        # As in most calls. A copy, since the module may change a list afterwards.
        rest, named = trees.Template((site.args[count:], site.kwargs)).fill(())
        return lambda values: func(*values, *rest, **named)
    call = trees.Template((site.args, site.kwargs))

    def run(values: Sequence[Any]) -> Any:
        args, kwargs = call.fill(values)
        return func(*args, **kwargs)

    return run


def per_axis(value: Any, count: int) -> tuple[int, ...]:
    """Expand an argument that is one number, or one per dimension, to a tuple."""
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    return tuple(map(int, values * count if len(values) == 1 else values))


def dim_list(dim: int | Iterable[int] | None, ndim: int) -> tuple[int, ...]:
    """The dimensions that a `dim` argument names. None and () name all."""
    dims = () if dim is None else (dim,) if isinstance(dim, int) else tuple(dim)
    return tuple(sorted(d % ndim for d in dims)) or tuple(range(ndim))


@dataclass(eq=False)
class Local(FieldOp):
    """A call in which no pixel looks at another, so that it runs on tiles unchanged."""

    call: Callable[[Sequence[Any]], Any]
    is_field: tuple[bool, ...]  # for each tensor among the call's arguments
    pick: int | None  # which of several results
    cost: Cost
    cast: torch.dtype | None = None  # of its result, if that is a float made under autocast

    def run(
        self, tiles: Sequence[Tensor], smalls: Sequence[Tensor], need: Region, region: Region
    ) -> Tensor:
        sources = {True: iter(tiles), False: iter(smalls)}
        result = self.call([next(sources[kind]) for kind in self.is_field])
        return result if self.pick is None else result[self.pick]

    def run_stacked(
        self,
        stacks: Sequence[Tensor],
        smalls: Sequence[Tensor],
        needs: Sequence[Region],
        regions: Sequence[Region],
    ) -> Tensor:
        """`torch.vmap` hides many calls from autocast, so their operands are cast here."""
        stacks, smalls = (
            [t.to(self.cast) if self.cast and t.is_floating_point() and t.ndim else t for t in each]
            for each in (stacks, smalls)
        )
        return super().run_stacked(stacks, smalls, needs, regions)


@dataclass
class Site:
    """One torch call, which has already run on fake tensors."""

    builder: Builder
    func: Callable
    args: tuple
    kwargs: dict
    out: Any  # its result, as fake tensors
    seen: Observed  # what its ATen operators did

    @cached_property
    def operands(self) -> list[Tensor]:
        return trees.tensors((self.args, self.kwargs))

    @property
    def in_place(self) -> bool:
        return any(self.out is t and storage_id(t) in self.seen.written for t in self.operands)

    @property
    def rank(self) -> int:
        return len(self.builder.graph.extent)

    def layout(self, value: Any) -> Layout | None:
        return self.builder.layout(value) if isinstance(value, Tensor) else None

    def field(self, x: Tensor, *smalls: Any) -> Layout:
        """The layout of `x`. Raises `NotLocal` unless it is a field and the others are not."""
        layout = self.layout(x)
        if layout is None or any(map(self.layout, smalls)):
            raise NotLocal("takes a feature map where it usually takes weights")
        return layout

    def axes(self, x: Tensor, count: int) -> tuple[int, ...]:
        """The spatial axis of each of the last `count` dimensions of `x`."""
        layout = self.field(x)
        axes = [layout.axis_of(dim) for dim in range(-count, 0)]
        if None in axes:
            raise NotLocal("slides along a dimension that is not one of the image's axes")
        return tuple(axis for axis in axes if axis is not None)

    def across(self, x: Tensor, *dims: int) -> Layout:
        """The layout of `x`. Raises `NotLocal` if a spatial axis lies in `dims`."""
        layout = self.field(x)
        if any(layout.dims[dim] for dim in dims):
            raise NotLocal("works along the image's axes")
        return layout

    def new(self, shape: Sequence[int], dtype: torch.dtype, *inputs: Tensor) -> Tensor:
        """A fake tensor for a value computed from `inputs`."""
        grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        grad &= dtype.is_floating_point
        return self.builder.stand_ins.new(tuple(shape), dtype, self.builder.graph.device, grad)

    def value_of(self, node: Node) -> Tensor:
        """A new fake tensor that stands for `node`."""
        device = self.builder.graph.device
        fake = self.builder.stand_ins.new(node.shape, node.dtype, device, node.requires_grad)
        return self.builder.bind(fake, node)

    def emit(
        self,
        op: Op,
        like: Tensor,
        fields: Sequence[Tensor],
        smalls: Sequence[Tensor] = (),
        layout: Layout | None = None,
    ) -> Tensor:
        """Add a node with the shape and dtype of `like`: a field if it has a layout."""
        builder = self.builder
        if layout is not None and 0 in layout.shape:
            raise NotLocal("gives an empty tensor")
        inputs = [builder.node(tensor) for tensor in fields]
        node = builder.add(op, like, inputs, [builder.snapshot(s) for s in smalls], layout)
        if layout is None:
            node.held_bytes = node.nbytes
        return builder.bind(like, node)

    def local(
        self,
        dims: Sequence[Dim],
        operands: Sequence[Tensor] | None = None,
        flops: float = 0,
        by_image: bool = False,
    ) -> Any:
        """Run the call itself on tiles, giving results with `dims`. `flops` is per element.

        `by_image` says that the call neither mixes, moves nor counts the first dimension.
        """
        originals = self.operands
        operands = originals if operands is None else operands
        is_field = tuple(self.layout(tensor) is not None for tensor in operands)
        fields = [t for t, kind in zip(operands, is_field, strict=True) if kind]
        smalls = [t for t, kind in zip(operands, is_field, strict=True) if not kind]
        extent = self.field(fields[0]).extent
        if any(self.field(tensor).extent != extent for tensor in fields):
            raise NotLocal("joins feature maps of different sizes")
        call = replay(self)
        inputs = [t for t, kind in zip(originals, is_field, strict=True) if kind]
        # Operands broadcast from the right, so none may differ in what its first dimension means.
        ndim, images = fields[0].ndim, fields[0].shape[0]
        by_image &= all((t.ndim, t.shape[0]) == (ndim, images) for t in fields)
        by_image &= all(t.ndim < ndim or (t.ndim, t.shape[0]) == (ndim, 1) for t in smalls)
        results = []
        for number, out in enumerate(trees.tensors(self.out)):
            layout = Layout(tuple(out.shape), tuple(dims), extent)
            cost = self.observed_cost(out, layout, inputs)._replace(flops=flops * layout.depth)
            op = Local(call, is_field, None if out is self.out else number, cost)
            op.takes_batches = by_image
            if out.is_floating_point() and Mode.current(out.device).autocast:
                op.cast = out.dtype
            results.append(self.emit(op, out, fields, smalls, layout))
        return results

    def observed_cost(self, out: Tensor, layout: Layout, inputs: Sequence[Tensor]) -> Cost:
        """The memory that the call was seen to keep and to use, per pixel of `out`."""
        pixels = max(math.prod(layout.shape) // max(layout.depth, 1), 1)
        saved, out_storage = set(map(storage_id, self.seen.saved)), storage_id(out)
        others = {
            key: s.nbytes() // pixels for key, s in self.seen.made.items() if key != out_storage
        }
        temporary = sum(size for storage, size in others.items() if storage not in saved)
        in_backward = self.seen.backward_copies * out.requires_grad * out.dtype.itemsize
        return Cost(
            saves_inputs=tuple(i for i, t in enumerate(inputs) if storage_id(t) in saved),
            saves_output=out_storage in saved,
            saved_bytes=sum(size for storage, size in others.items() if storage in saved),
            temporary_bytes=max(temporary, in_backward * layout.depth),
            is_view=out_storage not in self.seen.made,
            work=self._observed_work(out, inputs, pixels),
        )

    def _observed_work(self, out: Tensor, inputs: Sequence[Tensor], pixels: int) -> Work:
        """The work that the call was seen to do, and an estimate of its backward.

        That reads the gradient and what was saved, and writes the gradients of the fields. A weight
        takes one more pass over the gradient, and temporaries take as many as in forward.
        """
        seen = self.seen
        if seen.free_backward:
            return Work(seen.moved_bytes / pixels, 0, seen.kernels, 0)

        def size(*tensors: Tensor) -> int:
            return sum(tensor.numel() * tensor.dtype.itemsize for tensor in tensors)

        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        weights = sum(tensor.requires_grad for tensor in self.operands) - len(wanted)
        between = max(seen.moved_bytes - size(out, *inputs), 0) * (seen.kernels > 1)
        passes = weights + 2 * seen.backward_copies
        backward = size(out, *seen.saved, *wanted) + size(out) * passes + between
        kernels = seen.kernels - 1 + len(wanted) + weights + seen.backward_copies
        return Work(seen.moved_bytes / pixels, backward / pixels, seen.kernels, kernels)

    def line_up(
        self, operands: Sequence[Tensor], ignore: int | None = None
    ) -> tuple[tuple[Dim, ...], list[Tensor]]:
        """Broadcast operands against each other, from the right, but for dimension `ignore`.

        Returns the dims of the result, and the operands with fields in place of the small values
        that vary along a spatial dimension.
        """
        shapes = [tensor.shape for tensor in operands]
        ndim = max(map(len, shapes))
        layouts = [layout for layout in map(self.layout, operands) if layout]
        first = layouts[0]
        dims = ((),) * (ndim - len(first.dims)) + first.dims
        if any(((),) * (ndim - len(other.dims)) + other.dims != dims for other in layouts):
            raise NotLocal("pairs every pixel with other pixels")
        if ignore is not None and dims[ignore]:
            raise NotLocal("works along the image's axes")
        spatial = [d - ndim for d in range(ndim) if dims[d]]
        lined = []
        for tensor, tensor_shape in zip(operands, shapes, strict=True):
            sizes = {d: tensor_shape[d] for d in spatial if -d <= len(tensor_shape)}
            if any(size not in (1, first.shape[d]) for d, size in sizes.items()):
                raise NotLocal("joins feature maps of different sizes")
            if self.layout(tensor) is None and any(size > 1 for size in sizes.values()):
                shape = [1] * (ndim - len(tensor_shape)) + list(tensor_shape)
                for d in spatial:
                    shape[d] = first.shape[d]
                tensor = self.builder.lift(tensor, Layout(tuple(shape), dims, first.extent))
            lined.append(tensor)
        return dims, lined
