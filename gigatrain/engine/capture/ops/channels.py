"""Operators across the channels of each pixel, or another dimension that is not spatial."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gigatrain.engine.capture.ops.apart import apart, is_far, stored
from gigatrain.engine.capture.ops.table import NotLocal, Site, dim_list, functions, methods, rule
from gigatrain.engine.ir.layout import Layout

_THIN = 16  # times shorter than the whole


def along(site: Site, x: Tensor, dims: tuple[int, ...]) -> Any:
    """Lower a call that works along `dims` of `x`, and keeps or drops them."""
    layout = site.across(x, *dims)
    site.field(x, *(tensor for tensor in site.operands if tensor is not x))
    out = site.out if isinstance(site.out, Tensor) else site.out[0]
    dropped = () if out.ndim == x.ndim else tuple(d % x.ndim for d in dims)
    kept = [dim for d, dim in enumerate(layout.dims) if d not in dropped]
    return site.local(kept, by_image=bool(dims) and all(d % x.ndim for d in dims))


@rule(*methods("cat concat concatenate"))
def cat(site: Site, tensors: Any, dim: int = 0) -> Any:
    if any(tensor.ndim != site.out.ndim for tensor in tensors):
        raise NotLocal("takes an empty tensor")
    layout = next(filter(None, map(site.layout, tensors)))
    if layout.axis_of(dim) is not None:
        return _side_by_side(site, tensors, dim % site.out.ndim, layout)
    return site.local(*site.line_up(tensors, dim), by_image=dim % site.out.ndim > 0)


def _side_by_side(site: Site, tensors: Sequence[Tensor], dim: int, like: Layout) -> Tensor:
    """The sum of the parts, each padded with zeros to the whole length."""
    if any(layout and layout.dims != like.dims for layout in map(site.layout, tensors)):
        raise NotLocal("pairs every pixel with other pixels")
    if any(len(later) > 1 for later in like.dims[dim:]):
        raise NotLocal("joins flattened images")
    whole, start, padded = site.out.shape[dim], 0, []
    for part in (tensor for tensor in tensors if tensor.shape[dim]):
        length = part.shape[dim]
        if site.layout(part) is None:
            part = site.builder.lift(part, like.resized(tuple(part.shape)))
        elif is_far(site, whole - length):
            # Every tile reads at least a pixel of each part, so a thin one is computed only once.
            part = (stored if length * _THIN <= whole else apart)(site, part)
        amounts = (0, 0) * (part.ndim - 1 - dim) + (start, whole - start - length)
        padded.append(F.pad(part, amounts))
        start += length
    return sum(padded[1:], padded[0])


@rule(torch.stack)
def stack(site: Site, tensors: Any, dim: int = 0) -> Any:
    dims, operands = site.line_up(tensors)
    place = dim % site.out.ndim
    return site.local((*dims[:place], (), *dims[place:]), operands)


@rule(*methods("split chunk split_with_sizes tensor_split"))
def split(site: Site, x: Tensor, sections: Any = None, dim: int = 0, **named: Any) -> Any:
    if site.field(x).axis_of(dim) is None:
        return along(site, x, (dim,))
    if sum(out.shape[dim] for out in site.out) != x.shape[dim]:
        raise NotLocal("makes parts that overlap")
    parts, start = [], 0
    for out in site.out:
        parts.append(x.narrow(dim, start, out.shape[dim]))
        start += out.shape[dim]
    return parts


@rule(*methods("unbind"))
def unbind(site: Site, input: Tensor, dim: int = 0) -> Any:
    return along(site, input, (dim,))


@rule(*methods("cumsum cumprod logcumsumexp prod nansum nanmean"))
def one_dim(site: Site, input: Tensor, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    return along(site, input, dim_list(dim, input.ndim))


@rule(*methods("cummax cummin"))
def running_extreme(site: Site, input: Tensor, dim: int) -> Any:
    return along(site, input, (dim,))


@rule(*methods("sort argsort"), *functions("glu"))
def last_dim(site: Site, input: Tensor, dim: int = -1, *args: Any, **kwargs: Any) -> Any:
    return along(site, input, (dim,))


@rule(*methods("repeat_interleave"))
def repeat_interleave(site: Site, input: Tensor, repeats: Any, dim: int | None = None) -> Any:
    return along(site, input, dim_list(dim, input.ndim))


@rule(*methods("prelu channel_shuffle"), *functions("local_response_norm"))
def channel_dim(site: Site, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    return along(site, input, (1,))


@rule(*methods("scatter scatter_add"))
def by_index(site: Site, input: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Any:
    dims, operands = site.line_up(site.operands, dim)
    if any(site.layout(tensor) is None and tensor.ndim for tensor in operands):
        raise NotLocal("picks from a part of the image")
    return site.local(dims, operands)


@rule(*functions("one_hot"))
def one_hot(site: Site, tensor: Tensor, num_classes: int) -> Any:
    return site.local((*site.field(tensor).dims, ()))


@rule(*functions("embedding"))
def embedding(site: Site, input: Tensor, weight: Tensor, **options: Any) -> Any:
    if any(options.get(name) for name in ("max_norm", "scale_grad_by_freq", "sparse")):
        raise NotLocal("has no rule for tiles with these arguments")
    return site.local((*site.field(input, weight).dims, ()))


@rule(*functions("cosine_similarity"))
def cosine_similarity(site: Site, x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 0) -> Any:
    dims, operands = site.line_up([x1, x2], dim)
    return site.local([d for i, d in enumerate(dims) if i != dim % len(dims)], operands)
