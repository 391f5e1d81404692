"""Coordinate grids: small values that are broadcast against each other to a feature map's size.

One that is not large stays a small value, which the module can also keep, or read from Python.
"""

from typing import Any

import torch
from torch import Tensor

from gigatrain.engine.capture.ops.pointwise import as_large_as_a_field
from gigatrain.engine.capture.ops.table import NotLocal, Site, is_large, methods, rule


def _check_large(out: Tensor) -> None:
    if not is_large(out):
        raise NotLocal("is small")


def grows_by_broadcast(site: Site) -> bool:
    """Whether a pointwise call broadcasts small values to a large result."""
    out = site.out
    if not (site.seen.pointwise and isinstance(out, Tensor) and site.operands and is_large(out)):
        return False
    return all(tensor.shape[-site.rank :] != out.shape[-site.rank :] for tensor in site.operands)


def broadcast(site: Site) -> Any:
    """Lower the call, with the first operand that varies in space turned into a field."""
    layout, operands = as_large_as_a_field(site), site.operands
    if site.out.device != site.builder.graph.device or site.seen.random:
        raise NotLocal("makes a tensor that is not a feature map")
    first = next(t for t in operands if t.shape[-site.rank :].numel() > 1)
    field = site.builder.lift(first, layout)
    return site.local(*site.line_up([field if t is first else t for t in operands]))


@rule(torch.meshgrid, grows=True)
def meshgrid(site: Site, *tensors: Any, indexing: str | None = None) -> Any:
    _check_large(site.out[0])
    if any(map(site.layout, site.operands)):
        raise NotLocal("pairs every pixel with other pixels")
    count = len(site.operands)
    places = [1, 0, *range(2, count)] if indexing == "xy" and count > 1 else range(count)
    return [
        line.reshape([-1 if d == place else 1 for d in range(count)]).expand(out.shape)
        for line, place, out in zip(site.operands, places, site.out, strict=True)
    ]


@rule(*methods("outer"), grows=True)
def outer(site: Site, input: Tensor, vec2: Tensor) -> Any:
    _check_large(site.out)
    return input[:, None] * vec2


@rule(*methods("broadcast_tensors"), grows=True)
def broadcast_tensors(site: Site, *tensors: Tensor) -> Any:
    if not any(map(site.layout, tensors)):
        _check_large(site.out[0])
    return [tensor.expand(out.shape) for tensor, out in zip(tensors, site.out, strict=True)]
