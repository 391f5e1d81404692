"""A backbone, pooling over its whole feature map, and a linear layer."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gigatrain.models.layers import function, layer

# Attention scores level off at ± this. Their exponentials then need no maximum taken off first,
# so pooling takes one pass over the image, and the feature map is never kept.
_SCORE_LIMIT = 30
_NEVER_LARGEST = -1e4


class GatedAttention(nn.Module):
    """A positive weight for each position, after Ilse, Tomczak and Welling (2018)."""

    def __init__(self, channels: int, rank: int) -> None:
        super().__init__()
        hidden, conv = min(channels, 128), layer("Conv", rank)
        self.value, self.gate = conv(channels, hidden, 1), conv(channels, hidden, 1)
        self.score = conv(hidden, 1, 1, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        score = self.score(self.value(features).tanh() * self.gate(features).sigmoid())
        score = score.to(torch.promote_types(score.dtype, torch.float32))
        return torch.exp(_SCORE_LIMIT * torch.tanh(score / _SCORE_LIMIT))


class Foreground(nn.Module):
    """Which places of a feature map have a pixel under them that is not the background constant."""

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


class Classifier(nn.Module):
    def __init__(
        self,
        backbone: nn.Module,
        channels: int,
        classes: int,
        pooling: str,
        foreground: Foreground | None = None,
        rank: int = 2,
    ) -> None:
        super().__init__()
        self.backbone, self.pooling, self.foreground = backbone, pooling, foreground
        self.attention = GatedAttention(channels, rank) if pooling == "attention" else None
        self.head = nn.Linear(channels, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self._pool(x, self.backbone(x))[0])

    def explain(self, x: Tensor, cells: int) -> tuple[Tensor, Tensor, list[float]]:
        """The logits, a map at most `cells` a side, and how many of its cells the image spans.

        With attention, the map has one channel: the weight of a place over the average weight.
        Otherwise it has one per class: the logits that a place would give alone.
        It is NaN where the pooling leaves out background.
        """
        features = self.backbone(x)
        pooled, weights, counted = self._pool(x, features)
        extent = features.shape[2:]
        window = [min(-(-max(extent) // cells), size) for size in extent]
        if self.attention is None:
            heat = self.head(features.movedim(1, -1)).movedim(-1, 1) * counted
            average: Tensor | float = 1.0
        else:
            heat, average = weights, weights.mean() / counted.mean()
        shrunk = function("avg_pool", len(extent))
        heat, counted = (shrunk(t, window, ceil_mode=True) for t in (heat, counted))
        spans = [size / side for size, side in zip(extent, window, strict=True)]
        return self.head(pooled), heat / counted / average, spans

    def _pool(self, x: Tensor, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The pooled vector, each place's weight, and whether each place counts, as 0 or 1."""
        dtype = torch.promote_types(features.dtype, torch.float32)
        if self.foreground is None:
            counted = torch.ones_like(features[:, :1], dtype=dtype)
        else:
            counted = self.foreground(x, features).to(dtype)
        if self.pooling == "max":
            kept = features.masked_fill(counted == 0, _NEVER_LARGEST)
            return function("adaptive_max_pool", x.ndim - 2)(kept, 1).flatten(1), counted, counted
        weights = counted if self.attention is None else counted * self.attention(features)
        space = tuple(range(2, x.ndim))
        total = weights.mean(space)
        return (features * weights).mean(space) / (total + (total == 0)), weights, counted
