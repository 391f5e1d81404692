"""Writes a network as a program of `torch.export`, and checks the file against the network."""

import itertools
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from gigatrain.commands.export.interface import Interface, Plain
from gigatrain.engine import sizes_unlike_one
from gigatrain.errors import Error
from gigatrain.models.factories import describe_failure
from gigatrain.units import format_shape

_TOLERANCE = 1e-4  # of the largest output, or of 1 if that is smaller
_LARGE = 1000, 1023, 1024, 4096, 4099, 50_000  # sides at which the program's conditions must hold
_PERIOD = 64  # they must also hold at this many sides in a row, which covers usual strides


class Written(NamedTuple):
    interface: Interface
    smallest: int  # the least length of a free axis
    error: float  # the largest that the check found


def relative_error(actual: Tensor, expected: Tensor, what: str) -> float:
    """The largest difference over the largest value. Raises unless it is only rounding."""
    if actual.shape != expected.shape:
        raise Error(f"{what} has the shape {tuple(actual.shape)}, not {tuple(expected.shape)}")
    error = float((actual - expected).abs().max() / expected.abs().max().clamp(min=1))
    if not error <= _TOLERANCE:
        raise Error(f"{what} differs from the run's by {error:.1e}")
    return error


@contextmanager
def explained() -> Iterator[None]:
    """Keep a library's own reports out of the terminal, and turn its failure into an `Error`."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    except (Error, OSError):
        raise
    except Exception as error:  # tracing and loading fail with many types
        if "DataDependent" in type(error).__name__:
            place = describe_failure(error).partition(": ")[0].removeprefix(type(error).__name__)
            raise Error(f"its Python code{place} depends on a tensor's values") from error
        raise Error(describe_failure(error).partition("\n")[0][:300].rstrip(".")) from error
    finally:
        logging.disable(before)


@torch.no_grad()
def write_program(module: nn.Module, interface: Interface, path: Path) -> Written:
    """Export `module`. Raises unless the file gives what the interface's network does."""
    rank, unit = interface.rank, interface.unit
    extent = tuple(2 * unit + more for more in (5, 11, 14)[:rank])
    with explained():
        program = _traced(module, interface, extent)
        takes = _conditions(program, interface)
        if interface.has_batches and not all(takes(batch, extent) for batch in (1, 3)):
            return write_program(module, replace(interface, has_batches=False), path)
        smallest = _smallest(takes, extent)
        _check_operators(program)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # which has paths of this machine
        torch.export.save(program, path)
        del program
        loaded, ours = torch.export.load(path).module(), Plain(interface.network.module, interface)
        # Sides that strides divide, odd ones, unequal ones, and the smallest.
        trials = [(2 * unit,) * rank, (2 * unit + 1, unit + 7, unit + 2), (unit + 4, 3 * unit - 2)]
        trials = [(*sides, unit)[:rank] for sides in trials] + [(smallest,) * rank]
        errors = []
        for batch, sides in zip((1, 2, 1, 1), trials, strict=True):
            sides = tuple(max(side, smallest) for side in sides)
            what, given = f"its output at {format_shape(sides)}", interface.example(batch, sides)
            actual = loaded(*(tensor.clone() for tensor in given))
            errors.append(relative_error(actual, ours(*given), what))
    return Written(interface, smallest, max(errors))


def _traced(module: nn.Module, interface: Interface, extent: tuple[int, ...]) -> ExportedProgram:
    free = tuple(
        {dim: Dim.AUTO for dim, length in enumerate(shape) if isinstance(length, str)}
        for shape in interface.shapes().values()
    )
    with sizes_unlike_one():
        return torch.export.export(
            Plain(module, interface),
            interface.example(2, extent),
            dynamic_shapes=(free,),
            prefer_deferred_runtime_asserts_over_guards=True,
        )


def _conditions(
    program: ExportedProgram, interface: Interface
) -> Callable[[int, tuple[int, ...]], bool]:
    """A function that tells whether the program accepts a batch and an extent, without running it.

    Each branch that the network takes on a size becomes a condition, which the program asserts.
    """
    nodes, names = program.graph.nodes, program.graph_signature.user_inputs
    traced = [node.meta["val"].shape for node in nodes if node.name in names]
    axes = [
        (name, _formula(size))
        for shape, sizes in zip(interface.shapes().values(), traced, strict=True)
        for name, size in zip(shape, sizes, strict=True)
        if isinstance(name, str)
    ]
    asserts = (node.args[0] for node in nodes if "assert_scalar" in str(node.target))
    rules = {_formula(node.meta["val"]) for node in asserts if isinstance(node, torch.fx.Node)}
    for symbol, limits in program.range_constraints.items():
        rules |= {symbol >= limits.lower, symbol <= limits.upper}

    def takes(batch: int, extent: tuple[int, ...]) -> bool:
        lengths = interface.lengths(batch, extent)
        values = {size: _formula(lengths[name]) for name, size in axes if size.is_Symbol}
        if any(size.xreplace(values) != lengths[name] for name, size in axes):
            return False
        # A rule with other symbols is about values, such as the number of foreground vectors.
        return all(rule.xreplace(values) for rule in rules if rule.free_symbols <= values.keys())

    return takes


def _formula(size: Any) -> Any:
    import sympy

    return size.node.expr if isinstance(size, torch.SymInt | torch.SymBool) else sympy.sympify(size)


def _smallest(takes: Callable[[int, tuple[int, ...]], bool], traced: tuple[int, ...]) -> int:
    """The least side from which on all sizes are accepted. Raises if there is none."""
    for side in itertools.chain(_LARGE, range(min(traced) + _PERIOD, 0, -1)):
        each = [(*traced[:axis], side, *traced[axis + 1 :]) for axis in range(len(traced))]
        refused = [extent for extent in (*each, (side,) * len(traced)) if not takes(1, extent)]
        if refused and side >= min(traced):
            raise Error(
                f"its code depends on the input's size, so that it would not take "
                f"{format_shape(refused[0])}"
            )
        if refused:
            return side + 1
    return 1


def _check_operators(program: ExportedProgram) -> None:
    for node in program.graph.nodes:
        if getattr(node.target, "namespace", "aten") not in ("aten", "prims", "higher_order"):
            raise Error(f"it uses the operator {node.target}, which plain PyTorch lacks")
