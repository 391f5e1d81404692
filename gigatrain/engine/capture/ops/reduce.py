"""Sums, moments, extremes, norms and softmax: per pixel as they are, over space by merging."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gigatrain.engine.capture.ops.accumulators import Extreme, LogSumExp, Moments, SoftmaxShift, Sum
from gigatrain.engine.capture.ops.channels import along
from gigatrain.engine.capture.ops.pointwise import pointwise
from gigatrain.engine.capture.ops.ranking import sum_of_top
from gigatrain.engine.capture.ops.table import NotLocal, Site, dim_list, methods, name_of, rule
from gigatrain.engine.ir.graph import wide


def _is_local(site: Site, x: Tensor, dims: tuple[int, ...]) -> bool:
    return not any(site.field(x).dims[d] for d in dims)


def _kept_shape(x: Tensor, dims: tuple[int, ...]) -> list[int]:
    return [1 if d in dims else size for d, size in enumerate(x.shape)]


@rule(*methods("sum mean"), grows=True)
def total(
    site: Site, input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    dims = dim_list(dim, max(input.ndim, 1))
    if site.layout(input) is None:
        top = sum_of_top(site, input, dims).reshape(site.out.shape)
        return top / (input.numel() // top.numel()) if name_of(site.func) == "mean" else top
    if input.is_complex():
        raise NotLocal("takes complex numbers")
    if _is_local(site, input, dims):
        return along(site, input, dims)
    op = Sum(site.field(input), dims, site.out, mean=name_of(site.func) == "mean")
    return site.emit(op, site.out, [input])


@rule(*methods("any all count_nonzero"))
def count(site: Site, input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    dims, name = dim_list(dim, input.ndim), name_of(site.func)
    if _is_local(site, input, dims):
        return along(site, input, dims)
    if name == "all":
        return (input == 0).sum(dims, keepdim=keepdim) == 0
    nonzero = (input != 0).sum(dims, keepdim=keepdim)
    return nonzero > 0 if name == "any" else nonzero


def moments(site: Site, x: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The biased variance and the mean over `dims`, with `keepdim` and in at least float32."""
    if site.layout(x) is None or _is_local(site, x, dims):
        return torch.var_mean(x.to(wide(x.dtype)), dims, correction=0, keepdim=True)
    both = site.new([2, *_kept_shape(x, dims)], wide(x.dtype), x)
    variance, mean = site.emit(Moments(site.field(x), dims, both), both, [x]).unbind()
    return variance, mean


def _root(squares: Tensor, power: float) -> Tensor:
    """The root, with PyTorch's gradient of zero at zero."""
    zero = squares == 0
    return torch.where(zero, 0, torch.where(zero, 1, squares) ** (1 / power))


@rule(*methods("var std var_mean std_mean"))
def variance(
    site: Site,
    input: Tensor,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Any:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    dims = dim_list(dim, input.ndim)
    if _is_local(site, input, dims):
        return along(site, input, dims)
    name, count = name_of(site.func), math.prod(input.shape[d] for d in dims)
    freedom = count - (unbiased if correction is None else correction)
    if freedom <= 0:
        raise NotLocal("has no degrees of freedom")
    spread, mean = moments(site, input, dims)
    spread = spread * (count / freedom)
    spread = _root(spread, 2) if name.startswith("std") else spread
    if name.endswith("mean"):
        return spread.reshape(site.out[0].shape), mean.reshape(site.out[0].shape).clone()
    return spread.reshape(site.out.shape)


@rule(*methods("max min amax amin argmax argmin"))
def extreme(
    site: Site, input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Any = None
) -> Any:
    if isinstance(dim, Tensor) or other is not None:
        return pointwise(site)
    dims, name = dim_list(dim, input.ndim), name_of(site.func)
    if _is_local(site, input, dims):
        return along(site, input, dims)
    single = isinstance(site.out, Tensor)
    results = []
    for number, out in enumerate([site.out] if single else site.out):
        op = Extreme(site.field(input), dims, out, name.endswith("max"), ties_share=single)
        op.gives_position = number == 1 or name.startswith("arg")
        results.append(site.emit(op, out, [input]))
    return results


@rule(*methods("logsumexp"), torch.special.logsumexp)
def logsumexp(site: Site, input: Tensor, dim: Any, keepdim: bool = False) -> Any:
    dims = dim_list(dim, input.ndim)
    if _is_local(site, input, dims):
        return along(site, input, dims)
    out = site.new(site.out.shape, wide(input.dtype), input)
    return site.emit(LogSumExp(site.field(input), dims, out), out, [input])


@rule(*methods("softmax log_softmax"), F.softmax, F.log_softmax)
@rule(torch.special.softmax, torch.special.log_softmax)
def softmax(site: Site, input: Tensor, dim: int | None = None, *args: Any, **kwargs: Any) -> Any:
    if dim is None:
        dim = 0 if input.ndim in (0, 1, 3) else 1  # F.softmax's old default
    dims = dim_list(dim, input.ndim)
    if _is_local(site, input, dims):
        return along(site, input, dims)
    x = input.to(torch.promote_types(input.dtype, site.out.dtype))
    both = site.new([2, *_kept_shape(x, dims)], wide(x.dtype), x)
    top, rest = site.emit(SoftmaxShift(site.field(x), dims, both), both, [x]).unbind()
    # One after the other: in their sum, a maximum such as -1e9 would swallow the rest.
    logarithm = (x - top.detach()).sub_(rest)
    return logarithm if "log" in name_of(site.func) else logarithm.exp()


@rule(F.softmin)
def softmin(site: Site, input: Tensor, **options: Any) -> Any:
    return F.softmax(-input, **options)


def _norm(site: Site, x: Tensor, power: Any, dim: Any) -> Any:
    dims = dim_list(dim, x.ndim)
    if _is_local(site, x, dims):
        return along(site, x, dims)
    power = 2 if power in ("fro", None) else power
    if not isinstance(power, (int, float)) or power < 1:
        raise NotLocal("has no rule for tiles with these arguments")
    if power == math.inf:
        return x.abs().amax(dims).reshape(site.out.shape)
    if power == 2:  # from the moments, which need no squared copy of the field
        spread, mean = moments(site, x, dims)
        powers = (spread + mean * mean) * math.prod(x.shape[d] for d in dims)
    else:
        powers = (x.to(wide(x.dtype)).abs() ** power).sum(dims)
    return _root(powers, power).reshape(site.out.shape)


@rule(*methods("norm"))
def norm(site: Site, input: Tensor, p: Any = "fro", dim: Any = None, *args: Any, **kw: Any) -> Any:
    return _norm(site, input, p, dim)


@rule(torch.linalg.norm)
def any_norm(site: Site, A: Tensor, ord: Any = None, dim: Any = None, *args: Any, **kw: Any) -> Any:
    if ord not in (None, "fro") and len(dim_list(dim, A.ndim)) > 1:
        raise NotLocal("takes the norm of a matrix")
    return _norm(site, A, ord, dim)


@rule(torch.linalg.vector_norm)
def vector_norm(site: Site, x: Tensor, ord: Any = 2, dim: Any = None, *args: Any, **kw: Any) -> Any:
    return _norm(site, x, ord, dim)


@rule(F.normalize)
def normalize(
    site: Site, input: Tensor, p: float = 2, dim: Any = 1, eps: float = 1e-12, out: Any = None
) -> Any:
    return input / input.norm(p, dim, keepdim=True).clamp_min(eps)
