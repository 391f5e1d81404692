"""Sees each torch call that a module makes, runs it on fake tensors, and adds it to the graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gigatrain.engine.backend import internals, trees
from gigatrain.engine.capture import fake_tensors, ops, selection
from gigatrain.engine.capture.builder import Builder
from gigatrain.engine.capture.generators import Generators
from gigatrain.engine.capture.op_observer import Observed, OpObserver
from gigatrain.engine.capture.patches import op as patches
from gigatrain.engine.capture.selection import Selection
from gigatrain.engine.ir.graph import Node, SmallOp
from gigatrain.patchwise import encode_at_once, encode_patches

# These functions ask about a tensor's metadata, not about its values.
QUERIES = frozenset(
    """shape dtype device ndim requires_grad layout is_cuda is_cpu is_meta is_nested is_sparse
    is_quantized size dim numel stride is_contiguous is_floating_point __len__ __hash__""".split()
)
_READS = frozenset(
    """item tolist numpy __array__ __bool__ __int__ __float__ __index__ __complex__ __contains__
    is_nonzero equal allclose""".split()
)
_PRINTS = frozenset(("__repr__", "__format__"))
_AUTOGRAD = frozenset("register_hook retain_grad backward grad grad_fn detach_".split())


class Recorder(TorchFunctionMode):
    def __init__(self, builder: Builder) -> None:
        super().__init__()
        self.builder = builder
        self.observer = OpObserver(builder.stand_ins.mode, self._refuse_bypass)
        self.generators = Generators(watch_default=False)
        self.own_error: Exception | None = None  # what PyTorch raised for the module's own call
        self.exported: set[int] = set()  # storages whose values went to NumPy
        self._training, self._paused = torch.is_grad_enabled(), False
        self._gathered: dict[tuple[int, int], Node] = {}

    def custom(self, func: Callable, args: tuple, kwargs: dict) -> Any:
        """Record a custom `autograd.Function`. Its backward is unknown, so fields are refused."""
        if self.observer.busy or self._paused or not torch.is_grad_enabled():
            return func(*args, **kwargs)
        with internals.without_function_modes():
            fields = map(self.builder.layout, trees.tensors((args, kwargs)))
            if any(fields) or trees.leaves((args, kwargs), Selection):
                self._refuse_custom()
            return self._record(func, args, kwargs)

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = ops.name_of(func)
        if name in QUERIES or self.observer.busy:
            return func(*args, **kwargs)
        if internals.transforms_active():
            self.builder.refuse("it uses torch.func or torch.vmap", "Write that step with a batch")
        if Selection in types or (name == "__setitem__" and isinstance(args[2], Selection)):
            with self:
                return selection.apply(func, args, kwargs)
        if func is encode_patches:
            return self._patchwise(*args)
        if name in _PRINTS:
            return f"<tensor of shape {tuple(args[0].shape)}>"
        if name in _READS:
            return self._read(func, args, kwargs)
        if name == "__set__":
            return self._set(func.__self__.__name__, *args)  # type: ignore[attr-defined]
        if name == "requires_grad_" and self._is_real(args[0]):
            self._set("requires_grad", args[0], (*args, *kwargs.values(), True)[1])
            return args[0]
        if name == "grad" and func is not torch.autograd.grad and self._is_real(args[0]):
            return func(*args)
        if name == "grad_fn" and isinstance(args[0], nn.Parameter):  # as a new layer asks
            self._refuse_autograd("makes a layer or a parameter")
        if name in _AUTOGRAD:
            self._refuse_autograd(f"uses `{name.strip('_')}` on a tensor")
        if self._training and internals.inside_custom_function():
            self._refuse_custom()
        if name in ("__getitem__", "masked_select") and trees.tensors(args[1:]):
            with self:
                if (picked := selection.select(self.builder, func, args, kwargs)) is not None:
                    return picked
        return self._record(func, args, kwargs)

    def _patchwise(self, x: Tensor, encoder: nn.Module, size: int) -> Tensor:
        self._paused = True
        try:
            prepared = patches.prepare(self.builder, x, encoder, size)
        except Exception as error:
            self.own_error = error
            raise
        finally:
            self._paused = False
        with self:
            if prepared is None:
                return encode_at_once(x, encoder, size)
            return patches.lower(self.builder, x, size, *prepared)

    @staticmethod
    def _is_real(tensor: Tensor) -> bool:
        return not internals.is_fake(tensor)

    def _read(self, func: Callable, args: tuple, kwargs: dict) -> Any:
        """Give Python a copy of a tensor's values, so neither side sees the other's writes."""
        values, named = trees.replace((args, kwargs), Tensor, self._value)
        with internals.without_dispatch_modes():
            result = func(*values, **named)
        if isinstance(result, np.ndarray) and np.shares_memory(result, values[0].numpy()):
            result.flags.writeable = False
            self.exported.add(internals.storage_id(self.builder.stand_in(args[0])))
        return result

    def _value(self, tensor: Tensor) -> Tensor:
        value = self.builder.evaluate(self.builder.stand_in(tensor))
        if value is None:
            self.builder.refuse(
                "its Python code reads a value that depends on the pixels or on a random draw, "
                "as in `if x.max() > 1` or `x.item()`",
                "Use torch.where, or decide outside the streamed module",
            )
        return value

    def _set(self, attribute: str, tensor: Tensor, value: Any) -> None:
        """Refuse to set a tensor's attribute, unless that changes nothing, as `module.to` may."""
        if attribute == "data":
            old, new = map(self.builder.stand_in, (tensor, value))
            same = internals.same_memory(old, new)
        else:
            same = attribute in ("grad", "requires_grad") and getattr(tensor, attribute) is value
        if not same:
            self._refuse_autograd(f"changes a tensor's `{attribute}`")

    def _record(self, func: Callable, args: tuple, kwargs: dict) -> Any:
        builder = self.builder
        # The call is made again later, when the module may have changed an array.
        args, kwargs = trees.replace((args, kwargs), (Tensor, np.ndarray), self._operand)
        operands = trees.tensors((args, kwargs))
        before = [(builder.node(tensor), tensor.requires_grad) for tensor in operands]
        result, seen = self._run(func, args, kwargs)
        if seen.random:
            with internals.without_dispatch_modes(), internals.without_function_modes():
                if not self.generators.draw(trees.leaves((args, kwargs), torch.Generator)):
                    self.refuse_seeding()
        if not seen.written.isdisjoint(self.exported):
            self.refuse_numpy_write()
        writes = bool(seen.written) and not seen.written.isdisjoint(
            map(internals.storage_id, operands)
        )
        if writes and internals.inside_checkpoint():
            written = (t for t in operands if internals.storage_id(t) in seen.written)
            if any(map(builder.outlasts_call, written)):
                builder.refuse(
                    "it changes a buffer under gradient checkpointing, which PyTorch then does a "
                    "second time in backward",
                    "Switch the checkpointing off; tiles are recomputed anyway",
                )
        same = any(result is tensor for tensor in operands) and not writes
        same &= all(t.requires_grad == old for t, (_, old) in zip(operands, before, strict=True))
        if not same and (writes or trees.tensors(result)):
            self._lower(ops.Site(builder, func, args, kwargs, result, seen), [n for n, _ in before])
        # `self.count += 1` must leave the real buffer in the module.
        return builder.stand_ins.reals.get(id(result), result)

    def _operand(self, value: Tensor | np.ndarray) -> Any:
        if isinstance(value, np.ndarray):
            return value.copy()
        return value if internals.is_fake(value) else self.builder.stand_in(value)

    def _lower(self, site: ops.Site, nodes: list[Node]) -> None:
        """Lower a call by its rule, or else record it on whole tensors. `nodes` are its inputs."""
        builder, name = self.builder, ops.name_of(site.func)
        try:
            with self:
                lowered = ops.lower(site)
            self._adopt(site, lowered)
        except ops.NotLocal as reason:
            inputs = [
                node if node.layout is None else self.gather(tensor, node, f"`{name}` {reason}")
                for tensor, node in zip(site.operands, nodes, strict=True)
            ]
            run = ops.replay(site)
            builder.record_small(run, site.operands, inputs, site.out, site.seen)
        except (TypeError, IndexError, KeyError, AttributeError, RuntimeError) as error:
            # PyTorch took the call, so it is a form of it that the rule did not foresee.
            builder.refuse(
                f"`{name}` has no rule for tiles with these arguments ({error})",
                "Write it in its usual form",
            )

    def _run(self, func: Callable, args: tuple, kwargs: dict) -> tuple[Any, Observed]:
        try:
            # PyTorch runs a fake mode last, so the observer sees operators before they are faked.
            with (
                internals.alone(self.observer),
                self.builder.stand_ins.mode,
                self.observer.watching() as seen,
            ):
                return func(*args, **kwargs), seen
        except internals.NEEDS_VALUES:
            self.builder.refuse(
                f"what `{ops.name_of(func)}` returns has a shape that depends on tensor values",
                "Multiply by a mask, or use torch.where, instead of selecting",
            )
        except (*internals.NO_FAKE_KERNEL, NotImplementedError):
            self.builder.refuse(
                f"PyTorch cannot tell the shape of `{ops.name_of(func)}` without running it",
                "Replace it with standard operators",
            )
        except Exception as error:
            if internals.is_too_large(error):
                self.builder.refuse(
                    f"`{ops.name_of(func)}` makes a tensor too large for PyTorch to describe, as "
                    "when every pixel is paired with every other",
                    "Pool the map first, or attend with a few queries",
                )
            self.own_error = error
            raise

    def _adopt(self, site: ops.Site, lowered: Any) -> None:
        """Let the call's own results, with PyTorch's strides and aliases, stand for `lowered`."""
        builder = self.builder
        for out, value in zip(trees.tensors(site.out), trees.tensors(lowered), strict=True):
            assert out.shape == value.shape, (site.func, out.shape, value.shape)
            if value.dtype != out.dtype:
                with self:
                    value = value.to(out.dtype)
            if site.in_place and site.seen.reshapes_in_place:
                builder.reshaped(out, builder.node(value))
            elif site.in_place:
                with self:
                    ops.overwrite(builder, out, builder.node(value))
            else:
                builder.bind(out, builder.node(value))
        if site.func is Tensor.__getitem__:
            builder.note_view(site.out, *site.args)

    def gather(self, tensor: Tensor, field: Node, why: str) -> Node:
        """The node that holds all of `field` as a small value."""
        builder, key = self.builder, (id(tensor), field.index)
        if key not in self._gathered:
            like = builder.stand_ins.new(
                field.shape, field.dtype, builder.graph.device, field.requires_grad
            )
            node = builder.add(ops.Gather(field.field), like, [field])
            node.held_bytes = node.nbytes
            builder.graph.gathers[node.index] = why
            builder.graph.needs_channels_first |= bool(why)  # what is done with it is unknown
            if order := fake_tensors.memory_order(tensor):  # `view` and random draws depend on it
                node = builder.add(SmallOp(partial(_in_order, order)), like, smalls=[node])
                node.held_bytes = node.nbytes
            self._gathered[key] = node
        return self._gathered[key]

    def refuse_seeding(self) -> NoReturn:
        self.builder.refuse(
            "it seeds or rewinds a random generator during forward",
            "Seed it before the call, or draw those values outside the streamed module",
        )

    def refuse_numpy_write(self) -> NoReturn:
        self.builder.refuse(
            "it changes memory that a tensor shares with a NumPy array",
            "Copy it first, with `torch.tensor(array)` or `tensor.numpy().copy()`",
        )

    def _refuse_autograd(self, what: str) -> NoReturn:
        self.builder.refuse(f"it {what} during forward", "Do that outside the streamed module")

    def _refuse_custom(self) -> NoReturn:
        self.builder.refuse(
            "it applies a custom autograd.Function to a feature map, and its backward is unknown",
            "Write it with plain torch functions",
        )

    def _refuse_bypass(self) -> NoReturn:
        self.builder.refuse(
            "it runs operators that gigatrain cannot see, as TorchScript and C++ extensions do",
            "Use the plain Python version of that code",
        )


def _in_order(order: list[int], values: Sequence[Tensor]) -> Tensor:
    return values[0].permute(order).contiguous().movedim(tuple(range(len(order))), tuple(order))
