"""A backbone, pooling over its whole feature map, and a linear layer."""

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gigatrain.errors import Error
from gigatrain.models.layers import function, layer
from gigatrain.patchwise import Patchwise

# Attention scores level off at ± this. Their exponentials then need no maximum taken off first,
# so pooling takes one pass over the image, and the feature map is never kept.
_SCORE_LIMIT = 30
_MASKED_VALUE = -1e4  # below any feature, for max pooling
# Hundreds of features move a logit together in a step. A covariate's one weight must keep up.
_COVARIATE_GAIN = 10
_SMALLEST_DEVIATION = 0.05  # of the average over channels, so that a dead one is not amplified


class GatedAttention(nn.Module):
    """A positive weight for each position and head, after Ilse, Tomczak and Welling (2018)."""

    def __init__(self, channels: int, rank: int, heads: int = 1) -> None:
        super().__init__()
        hidden, conv = min(channels, 128), layer("Conv", rank)
        self.value, self.gate = conv(channels, hidden, 1), conv(channels, hidden, 1)
        self.score = conv(hidden, heads, 1, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        score = self.score(self.value(features).tanh() * self.gate(features).sigmoid())
        score = score.to(torch.promote_types(score.dtype, torch.float32))
        return torch.exp(_SCORE_LIMIT * torch.tanh(score / _SCORE_LIMIT))


class Foreground(nn.Module):
    """A mask over a feature map: true where some pixel is not the background constant."""

    def __init__(self, constant: Sequence[float], stride: int) -> None:
        super().__init__()
        self.level, self.stride = sum(constant), stride

    def forward(self, x: Tensor, features: Tensor) -> Tensor:
        # The constant is black or white, so no other colour has its sum.
        distance = (x.detach().sum(1, keepdim=True) - self.level).abs()
        window = [min(self.stride, n) for n in x.shape[2:]]
        cells = function("max_pool", len(window))(distance, window, ceil_mode=True)
        gaps = [a - b for a, b in zip(features.shape[2:], cells.shape[2:], strict=True)]
        return F.pad(cells, [n for gap in gaps[::-1] for n in (gap // 2, gap - gap // 2)]) > 1e-5


class Standardize(nn.Module):
    """Gives each channel a mean of 0 and a standard deviation of 1, as measured once."""

    mean: Tensor
    std: Tensor
    fitted: Tensor

    def __init__(self, channels: int, rank: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels, *[1] * rank))
        self.register_buffer("std", torch.ones(channels, *[1] * rank))
        self.register_buffer("fitted", torch.tensor(False))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.std

    def fit(self, moments: Tensor) -> None:
        """Set the statistics from the sum of `Classifier.moments` over some images."""
        mean, square = moments[1:] / moments[0].clamp(min=1)
        std = (square - mean**2).clamp(min=0).sqrt()
        varies = std.mean() > 1e-6 * square.mean().sqrt()  # by more than rounding
        self.mean.copy_(mean.view_as(self.mean))
        if varies:
            self.std.copy_(std.clamp(min=_SMALLEST_DEVIATION * std.mean()).view_as(self.std))
        self.fitted.fill_(True)


class Maps(NamedTuple):
    """An image's summary, with means over the cells of a coarse grid."""

    summary: Tensor
    foreground: Tensor  # the number of positions that are not background
    share: Tensor  # of each cell, that is foreground
    weights: Tensor  # of each head
    parts: Tensor  # each head's weight, times that head's part of each logit
    spans: list[float]  # the image's extent, in cells


class Classifier(nn.Module):
    """A pooled network, in three stages: `encode`, `pool` and `logits`.

    Each image of a case is encoded and pooled alone, into a summary. `merge` joins the summaries,
    so one image is a bag of one.
    """

    stride = 1  # pixels from one position of the feature map to the next

    def __init__(
        self,
        backbone: nn.Module,
        channels: int,
        classes: int,
        pooling: str,
        foreground: Foreground | None = None,
        rank: int = 2,
        heads: int = 1,
        standardize: bool = False,
        covariates: int = 0,
    ) -> None:
        super().__init__()
        self.backbone, self.pooling, self.foreground = backbone, pooling, foreground
        self.standardize = Standardize(channels, rank) if standardize else None
        self.attention = GatedAttention(channels, rank, heads) if pooling == "attention" else None
        self.head = nn.Linear(channels, classes)
        # The head's columns for the covariates, which join the pooled vector.
        self.covariates = nn.Parameter(torch.zeros(classes, covariates)) if covariates else None
        self.dense_head: nn.Module | None = None  # gives logits for each position of the map

    @property
    def width(self) -> int:
        """The number of channels of the backbone's feature map."""
        return self.head.in_features

    @property
    def has_attention(self) -> bool:
        return self.attention is not None

    @property
    def heads(self) -> int:
        return 1 if self.attention is None else self.attention.score.out_channels

    def forward(self, x: Tensor, covariates: Tensor | None = None) -> Tensor:
        return self.logits(self.summarize(x)[:, : self.width], covariates)

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The backbone's map (N, D, ...), and a mask (N, 1, ...) that is 0 for background."""
        features = self.backbone(x)
        dtype = torch.promote_types(features.dtype, torch.float32)
        if self.foreground is None:
            return features, torch.ones_like(features[:, :1], dtype=dtype)
        return features, self.foreground(x, features).to(dtype)

    def pool(self, features: Tensor, mask: Tensor) -> Tensor:
        """Each image's summary (N, D + heads): its pooled vector, and each head's total weight."""
        return self._pool(self._standardized(features), mask)[0]

    def summarize(self, x: Tensor, *, encoded: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """The summary of each image. `encoded` is what `encode` gave for it, if that has run."""
        return self.pool(*(encoded or self.encode(x)))

    def add_dense_head(self, biases: Sequence[float], rank: int) -> None:
        """Add a linear layer on each feature vector, with an output for each of the `biases`."""
        self.dense_head = head = layer("Conv", rank)(self.width, len(biases), 1)
        head.bias = nn.Parameter(torch.tensor(biases))

    def dense_logits(self, features: Tensor) -> Tensor:
        assert self.dense_head
        logits = self.dense_head(self._standardized(features))
        return logits.to(torch.promote_types(logits.dtype, torch.float32))

    def summarize_padded(self, x: Tensor) -> Tensor:
        """The summaries of a batch of feature maps, whose last channel is their mask."""
        return self.pool(x[:, :-1], x[:, -1:])

    def merge(self, summaries: Tensor) -> Tensor:
        """The pooled vector (1, D) of a case, from a summary for each of its images.

        The average over a bag is that of its images' averages, each weighted by its total weight.
        """
        vectors, totals = summaries.to(self.head.weight).split([self.width, self.heads], 1)
        if len(vectors) == 1:
            return vectors
        if self.pooling == "max":
            return vectors.max(0, keepdim=True).values
        whole = totals.sum(0)
        shares = totals / (whole + (whole == 0))
        return (vectors.unflatten(1, (self.heads, -1)) * shares[..., None]).sum(0).flatten()[None]

    def logits(self, vectors: Tensor, covariates: Tensor | None = None) -> Tensor:
        logits = self.head(vectors.to(self.head.weight))
        if self.covariates is None:
            return logits
        if covariates is None:
            raise Error("The model was trained with covariates. Pass them after the image.")
        return logits + F.linear(_COVARIATE_GAIN * covariates.to(self.covariates), self.covariates)

    def without_backbone(self) -> Self:
        """The classifier of this one's feature vectors. It shares all other weights."""
        rest = copy.copy(self)
        rest._modules = dict(self._modules)
        rest.backbone, rest.foreground = nn.Identity(), None
        return rest

    def feature_map(self, x: Tensor) -> Tensor:
        """What `encode` gives as one map in float32, with the mask as its last channel."""
        return torch.cat([part.float() for part in self.encode(x)], 1)

    def moments(self, x: Tensor) -> Tensor:
        """The foreground's size, and the sums of its features and of their squares, as (3, D)."""
        features, mask = (part.double() for part in self.encode(x))
        dims = (0, *range(2, features.ndim))
        sums = (features * mask).sum(dims), (features * features * mask).sum(dims)
        return torch.stack([mask.sum(dims).expand_as(sums[0]), *sums])

    @property
    def map_channels(self) -> int:
        """The number of channels of all `maps` together."""
        return 1 + self.heads * (1 + self.head.out_features)

    def maps(self, x: Tensor, cells: int, encoded: tuple[Tensor, Tensor] | None = None) -> Maps:
        """Maps of at most `cells` a side. They need no total, so they take no second pass."""
        features, mask = encoded or self.encode(x)
        features, shape = self._standardized(features), features.shape[2:]
        summary, weights = self._pool(features, mask)
        heads, rank = self.heads, len(shape)
        kernel = self.head.weight.unflatten(1, (heads, -1)).transpose(0, 1).flatten(0, 1)
        parts = function("conv", rank)(features, kernel[(..., *[None] * rank)], groups=heads)
        parts = (parts.unflatten(1, (heads, -1)) * weights.unsqueeze(2)).flatten(1, 2)
        window = [min(-(-max(shape) // cells), size) for size in shape]
        shrink = function("avg_pool", rank)
        share, weights, parts = (shrink(m, window, ceil_mode=True) for m in (mask, weights, parts))
        extent: Sequence[float] = shape
        if isinstance(self.backbone, Patchwise):  # whose last patches reach beyond the image
            extent = [size / self.backbone.size for size in x.shape[2:]]
        spans = [size / side for size, side in zip(extent, window, strict=True)]
        return Maps(summary, mask.sum(), share, weights, parts, spans)

    def relative(self, maps: Maps, average: Tensor) -> tuple[Tensor, Tensor]:
        """Attention and contributions, from `maps` and each head's average weight in the case.

        Attention is a place's weight over the average, as the mean over the heads. A contribution
        is the logit that the place would give alone, times its attention: except in max pooling,
        its mean over the foreground is the logit. Both are NaN in background.
        """
        ones = [1] * (maps.share.ndim - 2)
        divisor = maps.share * average.view(-1, self.heads, *ones)
        attention = (maps.weights / divisor).mean(1, keepdim=True)
        logits = (maps.parts.unflatten(1, (self.heads, -1)) / divisor.unsqueeze(2)).sum(1)
        return attention, logits + attention * self.head.bias.to(maps.share).view(-1, *ones)

    def _standardized(self, features: Tensor) -> Tensor:
        return features if self.standardize is None else self.standardize(features)

    def _pool(self, features: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The summary, and the weight of each position for each head."""
        space = tuple(range(2, features.ndim))
        weights = mask if self.attention is None else mask * self.attention(features)
        totals = weights.sum(space)
        average = totals / math.prod(features.shape[2:])
        average = average + (average == 0)
        if self.pooling == "max":
            kept = features.masked_fill(mask == 0, _MASKED_VALUE)
            pooled = function("adaptive_max_pool", len(space))(kept, 1)
        elif self.heads == 1:
            pooled = (features * weights).mean(space) / average
        else:  # each head pools its own share of the channels
            weighted = features.unflatten(1, (self.heads, -1)) * weights.unsqueeze(2)
            pooled = weighted.mean(tuple(dim + 1 for dim in space)) / average.unsqueeze(2)
        return torch.cat([pooled.flatten(1).to(totals.dtype), totals], 1), weights
