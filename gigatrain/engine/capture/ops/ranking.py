"""The largest values over space, and order statistics such as the median.

A few of the largest are a reduction. Any other rank is found by radix selection: each pass over
the stored field counts one more byte of its values, until the wanted value is known.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gigatrain.engine.backend.internals import without_dispatch_modes, without_function_modes
from gigatrain.engine.capture.ops.accumulators import Sum, TopK
from gigatrain.engine.capture.ops.apart import stored
from gigatrain.engine.capture.ops.channels import along
from gigatrain.engine.capture.ops.table import NotLocal, Site, dim_list, methods, rule
from gigatrain.engine.ir.graph import wide
from gigatrain.engine.ir.layout import Region

FEW = 2**14  # beyond this many, the sum of the largest values is found without listing them
_BYTE = 256
_LISTS_MANY = "`topk` lists a large share of the pixels, for more than their `mean` or `sum`"


@rule(*methods("topk"))
def topk(
    site: Site, input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    layout, dim = site.field(input), dim % input.ndim
    if not layout.dims[dim]:
        return along(site, input, (dim,))
    if not (isinstance(k, int) and k and input.is_floating_point()):
        raise NotLocal("has no rule for tiles with these arguments")
    for out, gives_position in zip(site.out, (False, True), strict=True):
        op = TopK(layout, dim, site.out[0], largest, gives_position)
        node = site.builder.node(site.emit(op, out, [input]))
        node.held_bytes += op.merge_bytes
        if k > FEW:
            site.builder.graph.gathers[node.index] = _LISTS_MANY
    return site.out


def sum_of_top(site: Site, values: Tensor, dims: tuple[int, ...]) -> Tensor:
    """The sum over `dims` of `topk`'s values for a large k, without listing those values."""
    graph, node = site.builder.graph, site.builder.node(values)
    op = node.op
    if not isinstance(op, TopK) or op.gives_position or op.k <= FEW or op.dim not in dims:
        raise NotLocal("takes only small values")
    if any(node.index in later.smalls for later in graph.nodes[node.index :]):
        raise NotLocal("takes values that are listed anyway")
    x = site.value_of(graph.nodes[node.fields[0]])
    x = x if values.requires_grad else x.detach()
    ranked = _Ranked(site, x, (op.dim,))
    key = ranked.key_at(ranked.count - op.k if op.largest else op.k - 1)
    better = ranked.keys > key if op.largest else ranked.keys < key
    total = torch.where(better, ranked.values, 0).sum(op.dim, keepdim=True)
    last = ranked.only(key).amax(op.dim, keepdim=True)
    return (total + last * (op.k - better.sum(op.dim, keepdim=True))).sum(dims)


class _Ranked:
    """A field's values in ascending order along `dims`, with NaN last."""

    def __init__(self, site: Site, x: Tensor, dims: tuple[int, ...]) -> None:
        layout = site.field(x)
        if any(dim and d not in dims for d, dim in enumerate(layout.dims)):
            raise NotLocal("ranks along only some of the image's axes")
        if not x.is_floating_point():
            raise NotLocal("has no rule for tiles with integers")
        self.site, self.dims, self.count = site, dims, math.prod(x.shape[d] for d in dims)
        self.shape = [1 if d in dims else size for d, size in enumerate(x.shape)]
        # Stored, since a value that is computed again may differ in its last bit.
        self.values = stored(site, x).to(wide(x.dtype))
        bits = self.values.detach().view(torch.int64 if x.dtype == torch.float64 else torch.int32)
        most = torch.iinfo(bits.dtype).max
        keys = torch.where(bits < 0, -(bits & most), bits)
        self.keys = keys.masked_fill(self.values.isnan(), most - 2 * _BYTE)  # integers, in order

    def key_at(self, rank: int) -> Tensor:
        """The key that has `rank` others before it."""
        keys = self.keys
        # The leading bytes of the wanted key are `first` plus 0 to 255.
        first = torch.full(self.shape, -_BYTE // 2, dtype=keys.dtype, device=keys.device)
        for shift in range(8 * keys.dtype.itemsize - 8, -1, -8):
            below = first - 1
            bins = torch.bitwise_right_shift(keys, shift).clamp(below, first + _BYTE) - below
            passed = (self._histogram(bins).cumsum(-1) <= rank).sum(-1, dtype=keys.dtype)
            first = (below + passed.view(self.shape)) * (_BYTE if shift else 1)
        return first

    def _histogram(self, bins: Tensor) -> Tensor:
        """Count, for each row, the values below the range, in each of its 256 bins, and above."""
        dims, rows = self.dims, math.prod(self.shape)

        def share(tiles: Sequence[Tensor], region: Region) -> Tensor:
            index = tiles[0].movedim(dims, tuple(range(-len(dims), 0))).reshape(rows, -1).long()
            ones = index.new_ones(()).expand_as(index)
            return index.new_zeros(rows, _BYTE + 2).scatter_add_(1, index, ones)

        layout, counts = self.site.field(bins), self.site.new((rows, _BYTE + 2), torch.int64)
        op = Sum(layout, None, counts, share)
        op.cost = op.cost._replace(temporary_bytes=16 * layout.depth)
        self.site.builder.node(self.site.emit(op, counts, [bins])).held_bytes *= 3  # as it adds up
        return counts

    def only(self, key: Tensor, with_nan: bool = False) -> Tensor:
        """A field whose maximum is the value with this key. `with_nan` lets NaN propagate."""
        chosen = self.keys == key
        chosen = chosen | self.values.isnan() if with_nan else chosen
        return torch.where(chosen, self.values, -math.inf)

    def pick(self, rank: int, with_nan: bool = False) -> tuple[Tensor, Tensor]:
        """The value of this rank along the one dimension, and its first position."""
        key, (dim,) = self.key_at(rank), self.dims
        only = self.only(key, with_nan)
        value, place = only.max(dim, keepdim=True)
        # Where the value is -inf, all of `only` is. It is then the minimum.
        least, first = self.values.masked_fill(self.keys != key, math.inf).min(dim, keepdim=True)
        lowest = value == -math.inf
        return torch.where(lowest, least, value), torch.where(lowest, first, place)


def _like(results: Sequence[Tensor], outs: Sequence[Tensor]) -> list[Tensor]:
    return [result.reshape(out.shape) for result, out in zip(results, outs, strict=True)]


@rule(*methods("kthvalue"))
def kthvalue(site: Site, input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    if not site.field(input).dims[dim]:
        return along(site, input, (dim,))
    return _like(_Ranked(site, input, (dim % input.ndim,)).pick(k - 1), site.out)


@rule(*methods("median"))
def median(site: Site, input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    dims = dim_list(dim, input.ndim)
    if not any(site.field(input).dims[d] for d in dims):
        return along(site, input, dims)
    ranked = _Ranked(site, input, dims)
    middle = (ranked.count - 1) // 2
    if dim is None:
        return ranked.only(ranked.key_at(middle), with_nan=True).max()
    return _like(ranked.pick(middle, with_nan=True), site.out)


def _known(site: Site, q: Tensor) -> list[float]:
    with without_dispatch_modes(), without_function_modes():
        values = site.builder.evaluate(q)
        if values is None or q.requires_grad:
            raise NotLocal("takes a `q` that depends on the pixels, or is trained")
        return values.flatten().tolist()


@rule(*methods("quantile"))
def quantile(
    site: Site,
    input: Tensor,
    q: Any,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Any:
    site.field(input, q)
    if dim is not None and not site.field(input).dims[dim] and not isinstance(q, Tensor):
        return along(site, input, (dim,))
    wanted = _known(site, q) if isinstance(q, Tensor) else [q]
    x = input.flatten() if dim is None else input
    ranked, results = _Ranked(site, x, ((dim or 0) % x.ndim,)), []
    for share in wanted:
        at = share * (ranked.count - 1)
        ends = math.floor(at), math.ceil(at)
        one = {"lower": ends[0], "higher": ends[1], "nearest": round(at)}.get(interpolation)
        ranks = dict.fromkeys(ends if one is None else [one])
        low, *high = (ranked.pick(rank, with_nan=True)[0] for rank in ranks)
        weight = 0.5 if interpolation == "midpoint" else at - ends[0]
        results.append(low.lerp(high[0], weight) if high else low)
    return torch.stack(results).reshape(site.out.shape)
