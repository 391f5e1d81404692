"""Runs a module once on fake tensors of the real shape, and records its calls as a graph."""

import itertools
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gigatrain.engine.backend import internals, trees
from gigatrain.engine.capture import fake_tensors, layers, module_state, ops
from gigatrain.engine.capture.builder import Builder
from gigatrain.engine.capture.generators import Generators
from gigatrain.engine.capture.module_state import Changes
from gigatrain.engine.capture.recorder import QUERIES, Recorder
from gigatrain.engine.capture.selection import Selection
from gigatrain.engine.ir.graph import Graph, ImageSource
from gigatrain.engine.ir.inputs import Arguments, Input
from gigatrain.errors import Error, UnsupportedModel

_PLAIN_VALUES = (Tensor, bool, int, float, complex, str, bytes, torch.Size, type(None))
_ENGINE = Path(__file__).parents[1]


@dataclass
class Captured:
    graph: Graph
    results: trees.Template  # of the module's result, and of the tensors that it kept
    changes: Changes
    large_buffers: list[Tensor]  # that the graph writes to

    @contextmanager
    def applied(self, module: nn.Module) -> Iterator[None]:
        """Apply forward's changes to Python state for the real run, and undo them on failure."""
        with module_state.buffers_restored(module, self.large_buffers):
            self.changes.redo()  # only now, since it may put stand-ins in the place of buffers
            try:
                yield
            except BaseException:
                self.changes.undo()
                raise

    def deliver(self, outputs: list[Tensor]) -> Any:
        """The module's result, from the values of the graph's outputs."""
        result, kept = self.results.fill(outputs)
        self.changes.redo(trees.replace(kept, trees.Opaque, lambda hidden: hidden.value))
        return trees.replace(result, ops.Sink, lambda sink: sink.target)


def capture(module: nn.Module, arguments: Arguments, sink: ops.Opener | None = None) -> Captured:
    """Record a call of `module` as a graph, and leave the module as it was.

    Raises `UnsupportedModel` for what a graph cannot express. With `sink`, each field that the
    module returns is written to an object that `sink` makes.
    """
    names = layers.layer_names(module)
    _check_layers(module, names)
    builder = Builder(Graph(arguments.device, arguments.inputs[0].layout.extent), names)
    recorder = Recorder(builder)
    try:
        result, changes = _record(module, arguments, recorder)
        with module_state.unobserved():
            results = _outputs(module, result, changes, recorder, sink)
    except Exception as error:
        if refusal := builder.refusal or _refusal_for(error, arguments, recorder, names):
            raise refusal from (None if builder.refusal else error)
        raise
    finally:
        builder.stand_ins.mode.spent = True
    large = module_state.large_buffers(module, builder.written_constants())
    used = set(map(id, builder.stand_ins.reals.values()))
    unused = (
        t for t in itertools.chain(module.parameters(), module.buffers()) if id(t) not in used
    )
    builder.graph.other_bytes = sum(map(internals.size_of, (*unused, *large)))
    return Captured(builder.graph, results, changes, large)


def _check_layers(module: nn.Module, names: dict[int, str]) -> None:
    if internals.transforms_active():
        raise UnsupportedModel(
            f"Cannot stream {names[id(module)]} under torch.func, torch.vmap or forward-mode "
            "differentiation. Use torch.autograd.grad, once for each output."
        )
    for part in module.modules():
        if isinstance(part, torch.jit.ScriptModule):
            raise UnsupportedModel(
                f"Cannot stream layer {names[id(part)]}: TorchScript hides its operators. "
                "Pass the module as it was before torch.jit.script or trace."
            )
        if torch.is_grad_enabled() and internals.has_backward_hooks(part):
            raise UnsupportedModel(
                f"Cannot stream layer {names[id(part)]}: it has a backward hook, which expects "
                "gradients of the whole image. Remove the hook."
            )


def _record(module: nn.Module, arguments: Arguments, recorder: Recorder) -> tuple[Any, Changes]:
    builder = recorder.builder

    def declare(argument: Input) -> Tensor:
        if isinstance(argument.value, Tensor):
            builder.argument(argument.value)
            with torch.enable_grad():
                order = fake_tensors.memory_order(argument.value)
                return builder.lift(argument.value, argument.layout, order)
        fake = builder.stand_ins.for_input(argument, builder.graph.device)
        return builder.bind(fake, builder.add(ImageSource(argument), fake, layout=argument.layout))

    with module_state.unobserved():
        args, kwargs = arguments.map(declare)
        for tensor in trees.tensors(arguments.tree):
            builder.argument(tensor)
    call_args = (*args, *kwargs.values())
    with module_state.dry_run(module, call_args) as run:
        generators = recorder.generators = Generators(run.may_seed)
        try:
            with (
                recorder.observer,
                recorder,
                internals.custom_functions_through(recorder.custom, bound_early=True),
            ):
                result = module(*args, **kwargs)
            if not generators.untouched():
                recorder.refuse_seeding()
        finally:
            generators.rewind()
        if builder.shared_memory_changed():
            recorder.refuse_numpy_write()
    copies = [arg for arg in call_args if any(map(internals.is_fake, trees.tensors(arg)))]
    if any(place is arg for place, *_ in run.changes.places for arg in copies):
        builder.refuse(
            "it changes the list or dict in which it got the image", "Return a new one instead"
        )
    if builder.refusal:
        raise builder.refusal
    return result, run.changes


def _refusal_for(
    error: Exception, arguments: Arguments, recorder: Recorder, names: dict[int, str]
) -> UnsupportedModel | None:
    """The refusal for an error that only capture causes, or None for the module's own error."""
    if isinstance(error, Error) or error is recorder.own_error:
        return None
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    first = arguments.tree[0][0] if arguments.tree[0] else None
    if isinstance(error, ValueError) and "read-only" in str(error) and recorder.exported:
        reason = "it writes to a tensor through NumPy. Write to the tensor itself"
    elif isinstance(first, list | tuple) and isinstance(error, TypeError | AttributeError):
        reason = f"it does not take a list of images ({error}). Call it once for each image"
    elif Path(frames[-1].f_code.co_filename).is_relative_to(_ENGINE) or internals.is_about_fakes(
        error
    ):
        reason = (
            f"it does something that gigatrain cannot follow ({type(error).__name__}: {error}). "
            "Write that step with standard operators"
        )
    else:
        return None
    return UnsupportedModel(
        f"Cannot stream layer {layers.innermost(frames[::-1], names)}: {reason}."
    )


def _outputs(
    module: nn.Module, result: Any, changes: Changes, recorder: Recorder, sink: ops.Opener | None
) -> trees.Template:
    """Make outputs of the graph from what the module returned, and from what it kept."""
    builder, written = recorder.builder, []
    _check_result(result, builder)
    tables = {id(internals.buffer_table(part)) for part in module.modules()}
    new_buffers = (after for place, _, after in changes.places if id(place) in tables)
    buffers = {id(buffer) for table in new_buffers for buffer in table.values()}

    def returned(tensor: Tensor) -> Any:
        field = builder.node(tensor)
        if sink is None or field.layout is None:
            return tensor
        op = ops.Sink(field.layout, field.dtype, sink)
        written.append(builder.add(op, None, [field]))
        return op

    def kept(tensor: Tensor) -> Any:
        if not internals.is_fake(tensor):
            return trees.Opaque(tensor)
        if builder.knows(tensor) and (id(tensor) in buffers or builder.layout(tensor) is None):
            return tensor
        # A feature map never exists whole, so its stand-in raises when it is used.
        return trees.Opaque(internals.without_values(tensor, QUERIES))

    def new_item(item: Any) -> Any:
        has_fakes = any(map(internals.is_fake, trees.tensors(item)))
        return trees.replace(item, Tensor, kept) if has_fakes else trees.Opaque(item)

    results = (
        trees.replace(result, Tensor, returned),
        [list(map(new_item, items)) for items in changes.new_items()],
    )
    outputs = []
    for tensor in trees.tensors(results):
        if (node := builder.node(tensor)).layout is None:
            outputs.append(builder.latest(tensor))
        else:
            why = "it keeps a feature map in a buffer" if id(tensor) in buffers else ""
            outputs.append(recorder.gather(tensor, node, why))
    builder.graph.outputs = tuple(node.index for node in outputs + written)
    builder.finish()
    return trees.Template(results)


def _check_result(result: Any, builder: Builder) -> None:
    """Refuse a result that cannot be rebuilt, since its tensors would reach the user as fakes."""
    if isinstance(result, _PLAIN_VALUES):
        return
    if isinstance(result, Selection):
        result.refuse("return")
    if (parts := trees.children(result)) is None:
        builder.refuse(
            f"it returns a {type(result).__name__}",
            "Return tensors, or tuples, lists, dicts or dataclasses of them",
        )
    for part in parts:
        _check_result(part, builder)
