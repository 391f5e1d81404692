"""Randomness on a field: a function of a seed and the position, so that every tile agrees."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gigatrain.engine.capture.ops.pointwise import as_large_as_a_field
from gigatrain.engine.capture.ops.table import (
    NotLocal,
    Site,
    functions,
    is_large,
    methods,
    name_of,
    rule,
)
from gigatrain.engine.ir.graph import Cost, FieldOp, Work, wide
from gigatrain.engine.ir.layout import Axis, Layout, Region


def mix(x: Tensor) -> Tensor:
    """Scramble int32 values in place, with the constants of MurmurHash3's finaliser."""
    for shift, factor in ((16, 0x85EBCA6B - 2**32), (13, 0xC2B2AE35 - 2**32), (16, 1)):
        x ^= (x >> shift).bitwise_and_((1 << 32 - shift) - 1)
        x *= factor
    return x


def to_uniform(key: Tensor) -> Tensor:
    """Float32 values in (0, 1), from mixed ones, which it overwrites."""
    return key.bitwise_and_(2**23 - 1).float().add_(0.5).mul_(2**-23)


@dataclass(eq=False)
class Uniform(FieldOp):
    """Float32 values in (0, 1). The small input has a seed for each factor of the layout."""

    layout: Layout
    device: torch.device
    cost: Cost
    positional = True

    def run(
        self, tiles: Sequence[Tensor], smalls: Sequence[Tensor], need: Region, region: Region
    ) -> Tensor:
        key = torch.zeros((), dtype=torch.int32, device=self.device)
        for factor, seed in zip(self.layout.factors, smalls[0], strict=True):
            span = region[factor.number] if isinstance(factor, Axis) else (0, factor)
            along = torch.arange(*span, dtype=torch.int32, device=self.device)
            key = mix(key[..., None] ^ mix(along ^ seed))
        return self.layout.join(to_uniform(key), region)


def _uniform(site: Site, layout: Layout, generator: torch.Generator | None = None) -> Tensor:
    graph = site.builder.graph
    graph.own_rules = True
    device, count = generator.device if generator else "cpu", len(layout.factors)
    seeds = torch.randint(2**31 - 1, [count], generator=generator, dtype=torch.int32, device=device)
    # `mix` makes 27 passes over the keys in 12 kernels, and runs twice for each factor.
    work = Work(bytes=4 * layout.depth * (27 + 9), kernels=27 * count + 5)
    op = Uniform(layout, graph.device, Cost(temporary_bytes=8 * layout.depth, work=work))
    return site.emit(op, site.new(layout.shape, torch.float32), [], [seeds], layout)


def _normal(uniform: Tensor) -> Tensor:
    return torch.erfinv(2 * uniform - 1) * math.sqrt(2)


def _is_ours(site: Site, draws: Tensor) -> bool:
    """Whether position-keyed noise replaces PyTorch's. Only the number of draws decides this."""
    site.builder.graph.rules_depend_on_size = True
    return is_large(draws)


def _draw(site: Site) -> Tensor:
    """Uniform noise in the result's shape. Raises `NotLocal` if PyTorch should draw it."""
    out, graph = site.out, site.builder.graph
    if site.in_place and site.layout(out) is None:
        raise NotLocal("changes a tensor in place")
    fields = [layout for layout in map(site.layout, site.operands) if layout]
    fields = fields or [node.layout for node in reversed(graph.nodes) if node.layout]
    layout = next((layout for layout in fields if layout.shape == out.shape), None)
    layout = layout or as_large_as_a_field(site)
    if not _is_ours(site, out) or out.device != graph.device or out.dtype.is_complex:
        raise NotLocal("draws PyTorch's own random numbers")
    if site.kwargs.get("requires_grad") or any(t.requires_grad for t in site.operands if t is out):
        raise NotLocal("draws a tensor that requires a gradient")
    return _uniform(site, layout, site.kwargs.get("generator"))


def inner_dropout(site: Site, x: Tensor, p: float) -> Tensor:
    """Apply the dropout that is part of another call, such as attention."""
    if p and site.layout(x) and not _is_ours(site, x):
        # In one row, so that it is not taken for a feature map.
        ones = torch.ones(1, x.numel(), 1, dtype=x.dtype, device=x.device)
        return x * F.dropout(ones, p).view(x.shape)
    return F.dropout(x, p) if p else x


@rule(F.dropout)
def dropout(
    site: Site, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    if not training or p == 0:
        return input
    return input * (_uniform(site, site.field(input)) >= p) * (1 / (1 - p) if p < 1 else 0)


@rule(torch.dropout)
def native_dropout(site: Site, input: Tensor, p: float, train: bool) -> Any:
    return F.dropout(input, p, train)


@rule(*functions("dropout1d dropout2d dropout3d"))
def channel_dropout(site: Site, input: Tensor, **options: Any) -> Any:
    # With too few dimensions, dropout1d and dropout3d take the input to have no batch.
    count = int(name_of(site.func)[-2])
    drawn = 1 if count != 2 and input.ndim != count + 2 else 2
    site.across(input, *range(drawn))
    shape = (*input.shape[:drawn], *[1] * (input.ndim - drawn))
    return input * site.func(torch.ones(shape, dtype=input.dtype, device=input.device), **options)


@rule(torch.rand_like, torch.randn_like)
def noise_like(site: Site, input: Tensor, *, dtype: Any = None, device: Any = None) -> Any:
    values = _uniform(site, site.field(input))
    return values if site.func is torch.rand_like else _normal(values)


@rule(torch.rand, torch.randn, grows=True)
def noise(site: Site, *size: Any, **options: Any) -> Any:
    return _draw(site) if site.func is torch.rand else _normal(_draw(site))


@rule(torch.normal, grows=True)
def normal(site: Site, mean: Any = 0.0, std: Any = 1.0, size: Any = None, **options: Any) -> Any:
    if site.out.requires_grad:
        raise NotLocal("draws a tensor that requires a gradient")
    return _normal(_draw(site)) * std + mean


@rule(Tensor.normal_, writes=True)
def fill_normal(site: Site, x: Tensor, mean: float = 0, std: float = 1, **options: Any) -> Any:
    return _normal(_draw(site)) * std + mean


@rule(Tensor.uniform_, writes=True)
def fill_uniform(site: Site, x: Tensor, low: float = 0, to: float = 1, **options: Any) -> Any:
    low = options.get("from", low)
    return _draw(site).to(wide(x.dtype)) * (to - low) + low


@rule(Tensor.exponential_, writes=True)
def fill_exponential(site: Site, x: Tensor, lambd: float = 1, **options: Any) -> Any:
    return _draw(site).log() / -lambd


@rule(Tensor.bernoulli_, writes=True)
def fill_bernoulli(site: Site, x: Tensor, p: Any = 0.5, **options: Any) -> Any:
    return _draw(site) < p


@rule(*methods("bernoulli"))
def bernoulli(site: Site, input: Tensor, p: float | None = None, **options: Any) -> Any:
    drawn = _draw(site) < (input if p is None else p)
    # Through `where`, so that the input gets a gradient of zero, and not None.
    return torch.where(drawn | ~drawn, drawn, input) if input.requires_grad else drawn
