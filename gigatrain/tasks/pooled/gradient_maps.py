"""The maps of an aggregator: its attention, and each vector's contribution by the gradient."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gigatrain.data.inputs import PreparedImage
from gigatrain.engine import Session
from gigatrain.errors import Error
from gigatrain.models.aggregator import Aggregated
from gigatrain.models.classifier import Maps
from gigatrain.tasks.pooled.aggregating import Aggregation
from gigatrain.tasks.pooled.heatmaps import cells_of


def gradient_maps(
    aggregation: Aggregation,
    images: Sequence[PreparedImage],
    each: Sequence[Tensor],
    session: Session,
) -> list[Maps]:
    """The maps of a case's images, from the foreground rows of `each`."""
    network, counts = aggregation.network, list(map(len, each))
    attention, contributions = _by_vector(aggregation, torch.cat(list(each)), session)
    # `Classifier.relative` gives each place its share of the bias.
    parts = contributions - attention[:, None] * network.head.bias.cpu()
    values = torch.cat([torch.ones(len(parts), 1), attention[:, None], parts], 1).split(counts)
    coords = (rows[:, network.width :] for rows in each)
    return [_on_grid(network, *own) for own in zip(images, coords, values, strict=True)]


def _by_vector(aggregation: Aggregation, rows: Tensor, session: Session) -> tuple[Tensor, Tensor]:
    """The attention (N,) with a mean of 1, and contributions (N, logits) whose mean is the logit.

    A vector's contribution is the logit, plus N times the change that the gradient ascribes to its
    difference from the case's mean vector. In mean pooling, that is the logit it would give alone.
    """
    head, width, count = aggregation.network.head, aggregation.network.width, len(rows)
    weights, columns = torch.ones(count), torch.zeros(count, head.out_features)
    differences = rows[:, :width] - rows[:, :width].mean(0)
    for number in range(head.out_features if count else 0):
        with torch.enable_grad():
            pooled, attention = aggregation.pool(leaf := rows.detach().requires_grad_(), session)
            logit = head(pooled.to(head.weight))[0, number]
            (gradient,) = torch.autograd.grad(logit, leaf, materialize_grads=True)
        change = count * torch.linalg.vecdot(gradient[:, :width], differences)
        columns[:, number] = logit.item() + change - change.mean()
        weights = weights if attention is None else attention.detach().float().cpu()
    if count and not (weights.min() >= 0 and 0 < weights.sum() < math.inf):
        raise Error(
            "The attention that model.pooling returns is negative, all zero or not finite. Return "
            "weights, as after a softmax; or predict with --table-only."
        )
    return weights / weights.mean(), columns


def _on_grid(network: Aggregated, image: PreparedImage, coords: Tensor, values: Tensor) -> Maps:
    """An image's maps, from a row of values for each vector. A file's vectors keep their column."""
    extent, window = image.scaled.image.shape[1:], 1
    if image.input.has_pixels:
        window = network.stride * -(-max(extent) // (network.stride * cells_of(network, image)))
    shape = [-(-size // window) for size in extent]
    sums = values
    if image.input.has_pixels:
        cells = (coords.flip(1).long() // window).clamp(min=0).minimum(torch.tensor(shape) - 1)
        sums = values.new_zeros(*shape, values.shape[1])
        sums.index_put_(tuple(cells.T), values, accumulate=True)
    # Only ratios to `share` are used, so sums do as well as means.
    share, weights, parts = sums.view(1, *shape, -1).movedim(-1, 1).tensor_split([1, 2], 1)
    summary = torch.cat([torch.zeros(network.width), weights.sum()[None]])[None]
    return Maps(summary, share.sum(), share, weights, parts, [size / window for size in extent])
