"""A backbone, pooling over its whole feature map, and a linear layer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Attention scores level off at ± this. Their exponentials then need no maximum taken off first,
# so pooling takes one pass over the image, and the feature map is never kept.
_SCORE_LIMIT = 30


class GatedAttention(nn.Module):
    """A positive weight for each position, after Ilse, Tomczak and Welling (2018)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = min(channels, 128)
        self.value, self.gate = nn.Conv2d(channels, hidden, 1), nn.Conv2d(channels, hidden, 1)
        self.score = nn.Conv2d(hidden, 1, 1, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        score = self.score(self.value(features).tanh() * self.gate(features).sigmoid())
        score = score.to(torch.promote_types(score.dtype, torch.float32))
        return torch.exp(_SCORE_LIMIT * torch.tanh(score / _SCORE_LIMIT))


class Classifier(nn.Module):
    def __init__(self, backbone: nn.Module, channels: int, classes: int, pooling: str) -> None:
        super().__init__()
        self.backbone, self.pooling = backbone, pooling
        self.attention = GatedAttention(channels) if pooling == "attention" else None
        self.head = nn.Linear(channels, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self._pool(self.backbone(x))[0])

    def explain(self, x: Tensor, cells: int) -> tuple[Tensor, Tensor, tuple[float, float]]:
        """The logits, a map at most `cells` a side, and how many of its cells the image spans.

        With attention, the map has one channel: the weight of a place over the average weight.
        Otherwise it has one per class: the logits that a place would give alone.
        """
        features = self.backbone(x)
        pooled, weights = self._pool(features)
        height, width = features.shape[2:]
        step = -(-max(height, width) // cells)
        window = min(step, height), min(step, width)
        if weights is None:
            heat = F.conv2d(features, self.head.weight[:, :, None, None], self.head.bias)
            heat = F.avg_pool2d(heat, window, ceil_mode=True)
        else:
            heat = F.avg_pool2d(weights, window, ceil_mode=True) / weights.mean()
        return self.head(pooled), heat, (height / window[0], width / window[1])

    def _pool(self, features: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.attention is not None:
            weights = self.attention(features)
            return (features * weights).mean((2, 3)) / weights.mean((2, 3)), weights
        if self.pooling == "max":
            return F.adaptive_max_pool2d(features, 1).flatten(1), None
        return features.mean((2, 3)), None
