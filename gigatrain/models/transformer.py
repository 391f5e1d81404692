"""The built-in aggregator: a transformer whose time and memory grow linearly with the vectors.

Its layers are the induced attention of the Set Transformer (Lee et al. 2019). A few learnt tokens
read all vectors, and each vector then reads those tokens.
"""

import torch
from torch import Tensor, nn


class _CrossAttention(nn.Module):
    """A transformer block in which `queries` (n, width) read `context` (m, width)."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.key_value = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)
        )

    def forward(self, queries: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """The new queries, and the attention (heads, n, m)."""
        q, k, v = (
            part.unflatten(1, (self.heads, -1)).transpose(0, 1)
            for part in (self.query(queries), *self.key_value(context).chunk(2, 1))
        )
        # One of n and m is small, so the weights are too, and no fused kernel is needed. They are
        # in float32 at least, since 1 / 50,000 is below the normal range of float16.
        wide = torch.promote_types(q.dtype, torch.float32)
        weights = (q * q.shape[2] ** -0.5 @ k.mT).softmax(2, dtype=wide)
        with torch.autocast(queries.device.type, enabled=False):
            read = weights @ v.to(wide)
        x = queries + self.out(read.transpose(0, 1).flatten(1).to(v.dtype))
        return x + self.mlp(x), weights


class SetTransformer(nn.Module):
    """From a case's vectors (N, D) to one, and the attention that it pays to each of them.

    The result depends neither on their order nor on their coordinates.
    """

    def __init__(
        self, in_features: int, width: int = 128, depth: int = 2, heads: int = 4, tokens: int = 32
    ) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(in_features, width), nn.GELU())
        self.tokens = nn.Parameter(torch.randn(depth * tokens, width) * width**-0.5)
        self.gather = nn.ModuleList(_CrossAttention(width, heads) for _ in range(depth))
        self.spread = nn.ModuleList(_CrossAttention(width, heads) for _ in range(depth))
        self.query = nn.Parameter(torch.randn(1, width) * width**-0.5)
        self.pool, self.norm = _CrossAttention(width, heads), nn.LayerNorm(width)

    def forward(self, vectors: Tensor, coords: Tensor | None = None) -> tuple[Tensor, Tensor]:
        x, each = self.embed(vectors), self.tokens.chunk(len(self.gather))
        for tokens, gather, spread in zip(each, self.gather, self.spread, strict=True):
            x = spread(x, gather(tokens, x)[0])[0]
        pooled, weights = self.pool(self.query, x)
        return self.norm(pooled[0]), weights.mean((0, 1))
