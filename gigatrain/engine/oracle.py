"""The exactness check: a streamed step compared with the same step in plain PyTorch."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gigatrain.engine.backend import trees
from gigatrain.engine.plan.plan import Plan
from gigatrain.engine.stream import runner_of, stream

TOLERANCE = 1e-9
_FLOOR = 1e-3  # times the tolerance and the largest norm of a kind: 1e-12 G

Step = dict[str, dict[str, Tensor | None]]  # outputs, gradients and buffers, by name


@dataclass(frozen=True)
class Difference:
    kind: str
    name: str
    error: float  # ‖a − b‖ / (‖b‖ + G / 1000), with G the largest norm of the kind
    negligible: bool  # so small that any value near zero would pass


@dataclass(frozen=True)
class Comparison:
    differences: list[Difference]
    plan: Plan | None

    def worst(self, kind: str | None = None) -> Difference | None:
        of_kind = [d for d in self.differences if kind in (None, d.kind)]
        return max(of_kind, key=lambda difference: difference.error, default=None)

    @property
    def error(self) -> float:
        return max(difference.error for difference in self.differences)


def step(net: nn.Module, module: nn.Module, args: tuple, seed: int = 0) -> Step:
    """Run forward through `net`, and backward from a loss with random output weights."""
    args = trees.replace(args, Tensor, lambda t: t.detach().clone().requires_grad_(t.requires_grad))
    with torch.random.fork_rng([p.device for p in module.parameters() if p.is_cuda][:1]):
        torch.manual_seed(seed)
        outputs = trees.tensors(net(*args))
    leaves: dict[str, Tensor] = dict(module.named_parameters())
    leaves |= {f"input {i}": tensor for i, tensor in enumerate(trees.tensors(args))}
    leaves = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    generator = torch.Generator().manual_seed(seed)
    ends = [output for output in outputs if output.requires_grad]
    weights = [(torch.rand(end.shape, generator=generator) + 0.2).to(end) for end in ends]
    gradients: Any = [None] * len(leaves)
    if ends:
        gradients = torch.autograd.grad(ends, list(leaves.values()), weights, allow_unused=True)
    return {
        "outputs": {f"output {i}": output.detach() for i, output in enumerate(outputs)},
        "gradients": dict(zip(leaves, gradients, strict=True)),
        "buffers": {name: buffer.clone() for name, buffer in module.named_buffers()},
    }


def differences(actual: Step, expected: Step) -> list[Difference]:
    results = []
    for kind, tensors in expected.items():
        norms = {
            name: 0.0 if t is None else float(t.double().norm()) for name, t in tensors.items()
        }
        floor = _FLOOR * max(norms.values(), default=0)
        for name, b in tensors.items():
            a = actual[kind].get(name)
            if a is None or b is None:
                error = 0.0 if a is b else float("inf")
            elif a.shape != b.shape:
                error = float("inf")
            else:
                gap = (a.double() - b.double().to(a.device)).norm()
                error = (
                    float((gap / (norms[name] + floor)).nan_to_num(torch.inf)) if gap != 0 else 0.0
                )
            results.append(Difference(kind, name, error, norms[name] <= TOLERANCE * floor))
    return results


class _Widened(TorchFunctionMode):
    """A mode that turns casts to float32 into float64, since their rounding would hide faults."""

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        args, kwargs = trees.replace(
            (args, kwargs or {}), torch.dtype, lambda d: torch.float64 if d == torch.float32 else d
        )
        return (Tensor.double if func is Tensor.float else func)(*args, **kwargs)

    @staticmethod
    def run(forward: Callable, *args: Any, **kwargs: Any) -> Any:
        with _Widened():
            return forward(*args, **kwargs)


class _PairwiseBatchNorm(TorchFunctionMode):
    """Train-mode BatchNorm by its formula, whose sums PyTorch adds up pairwise.

    PyTorch's CPU kernel adds pixel after pixel. Over an even background every addition rounds the
    same way, and gradients lose three or four digits.
    """

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))  # which also updates the running statistics
        if func is not nn.functional.batch_norm or not (kwargs or {}).get("training"):
            return result
        x, named = args[0], kwargs or {}
        dims, shape = (0, *range(2, x.ndim)), (-1, *[1] * (x.ndim - 2))
        centred = x - x.mean(dims, keepdim=True)
        y = centred / (centred.square().mean(dims, keepdim=True) + named["eps"]).sqrt()
        if named["weight"] is not None:
            y = y * named["weight"].view(shape)
        if named["bias"] is not None:
            y = y + named["bias"].view(shape)
        return torch.empty_like(result).copy_(y)


def reference_step(module: nn.Module, args: tuple, own_rules: bool = False) -> Step:
    """The reference step: in plain PyTorch, or in a single tile if `own_rules` is set."""
    if own_rules:
        return step(stream(module, tile=2**62), module, args)
    with _PairwiseBatchNorm():
        return step(module, module, args)


def compare(module: nn.Module, args: tuple, lazy: tuple = (), **options: Any) -> Comparison:
    """Compare `stream(module, **options)` with the module itself, on copies of it.

    The streamed copy takes `lazy` if given: the same values as `args`, as images.
    """
    plain, tiled = clone(module), clone(module)
    if any(tensor.dtype == torch.float64 for tensor in trees.tensors(args)):
        for twin in (plain, tiled):
            twin.forward = partial(_Widened.run, twin.forward)
    net = stream(tiled, **options)
    actual = step(net, tiled, lazy or args)
    plan = runner_of(net).last_plan
    own_rules = bool(plan and plan.own_rules)
    expected = reference_step(plain, lazy if lazy and own_rules else args, own_rules)
    return Comparison(differences(actual, expected), plan)


def clone(module: nn.Module) -> nn.Module:
    """A deep copy, also of a module whose hooks have left a computed weight in it."""
    computed = {
        id(value): value.detach().clone()
        for part in module.modules()
        for value in vars(part).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(module, computed)
