"""Matrix products: per pixel as they are, and over all pixels as a sum of the tiles' products."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gigatrain.engine.capture.ops.accumulators import Sum
from gigatrain.engine.capture.ops.table import NotLocal, Site, methods, replay, rule
from gigatrain.engine.ir.graph import wide
from gigatrain.engine.ir.layout import Layout, Region

Labels = Sequence[str | int]  # a name for each dimension, as in einsum


@rule(F.linear)
def linear(site: Site, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    site.field(input, weight, bias)
    dims = site.across(input, -1).dims
    results = site.local(dims[: site.out.ndim], flops=2 * input.shape[-1])
    # Also for a matrix of pixels, where `by_image` would take the weight's rows for images.
    site.builder.node(site.out).op.takes_batches = True  # type: ignore[attr-defined]
    return results


@rule(*methods("matmul mm bmm mv dot"), Tensor.__matmul__)
def matmul(site: Site, input: Tensor, other: Tensor) -> Any:
    def labels(x: Tensor, matrix: str) -> Labels:
        return ["k"] if x.ndim == 1 else [*range(2 - x.ndim, 0), *matrix]

    ends = ["i"] * (input.ndim > 1) + ["j"] * (other.ndim > 1)
    result = [*range(len(ends) - site.out.ndim, 0), *ends]
    return _contract(site, [labels(input, "ik"), labels(other, "kj")], result)


@rule(torch.einsum)
def einsum(site: Site, equation: Any, *operands: Any) -> Any:
    if not isinstance(equation, str) or "->" not in equation:
        raise NotLocal("needs an equation with '->' to run on tiles")

    def labels(term: str, x: Tensor) -> Labels:
        head, _, tail = term.partition("...")
        return [*head, *range(len(head) + len(tail) - x.ndim, 0), *tail]

    terms, result = equation.replace(" ", "").split("->")
    inputs = list(map(labels, terms.split(","), site.operands))
    return _contract(site, inputs, labels(result, site.out))


def _contract(site: Site, inputs: Sequence[Labels], result: Labels) -> Any:
    operands = site.operands
    layouts = list(map(site.layout, operands))
    spatial = [
        {label: dim for label, dim in zip(labels, layout.dims, strict=True) if dim}
        for labels, layout in zip(inputs, layouts, strict=True)
        if layout
    ]
    first, dims = next(filter(None, layouts)), spatial[0]
    if any(other != dims for other in spatial) or any(len(set(s)) < len(s) for s in inputs):
        raise NotLocal("pairs every pixel with other pixels")
    sizes: dict[str | int, int] = {}
    for labels, x in zip(inputs, operands, strict=True):
        sizes |= {k: max(n, sizes.get(k, 1)) for k, n in zip(labels, x.shape, strict=True)}
    for number, (labels, x) in enumerate(zip(inputs, operands, strict=True)):
        layout = layouts[number]
        if layout is None and any(label in dims for label in labels):
            layout = Layout(tuple(x.shape), tuple(dims.get(k, ()) for k in labels), first.extent)
            if not dims.keys() <= set(labels) or layout.tile_shape(layout.whole) != x.shape:
                raise NotLocal("has weights for each row or column of the image")
            operands[number] = site.builder.lift(x, layout)
        elif layout and layout.extent != first.extent:
            raise NotLocal("joins feature maps of different sizes")
    flops = 2 * math.prod(sizes.values())
    if dims.keys() <= set(result):
        return site.local([dims.get(k, ()) for k in result], operands, flops / site.out.numel())
    if dims.keys() & set(result) or not all(map(site.layout, operands)):
        raise NotLocal("sums over only a part of the image's axes")
    call = replay(site)

    def share(tiles: Sequence[Tensor], region: Region) -> Tensor:
        return call(
            [tile.to(wide(tile.dtype)) if tile.is_floating_point() else tile for tile in tiles]
        )

    deepest = max((site.field(x) for x in operands), key=lambda layout: layout.depth)
    op = Sum(deepest, None, site.out, share, flops=flops / math.prod(first.extent))
    return site.emit(op, site.out, operands)
