"""A pooled network whose pooling is any module that takes all of a case's vectors at once."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gigatrain.config.model_names import TRANSFORMER
from gigatrain.errors import Error
from gigatrain.models.classifier import Classifier, Foreground, Standardize
from gigatrain.models.factories import call_factory, describe_failure
from gigatrain.models.transformer import SetTransformer

_TRIAL_SIDE, _TRIAL_PATCH = 8, 256  # of the grid of made-up vectors on which a module is tried


def first_cell(extent: Sequence[int], shape: Sequence[int], stride: int) -> list[int]:
    """The position in a feature map of the image's first cell of `stride` pixels.

    It is 0 unless the backbone trims or pads its map, which is then centred on the image.
    """
    return [(n - (size + stride - 1) // stride) // 2 for size, n in zip(extent, shape, strict=True)]


class Aggregator(nn.Module):
    """The module of `model.pooling`, with the standardisation before it and checks after it."""

    def __init__(self, name: str, channels: int, rank: int) -> None:
        super().__init__()
        self._name = name
        if name == TRANSFORMER:
            self.module: nn.Module = SetTransformer(channels)
        else:
            self.module = call_factory(name, {}, "model.pooling", in_features=channels)
        self.width, self.has_attention = self._try_out(channels, rank)

    def forward(self, vectors: Tensor, coords: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The pooled vector (1, K), and the attention (N,) if the module returns one."""
        output: Any = self.module(vectors, coords)
        is_pair = isinstance(output, tuple | list) and len(output) == 2
        pooled, attention = output if is_pair else (output, None)
        is_vector = isinstance(pooled, Tensor) and pooled.shape[-1:].numel() == pooled.numel()
        count = vectors.shape[0]
        is_weights = isinstance(attention, Tensor) and attention.numel() == count
        if not is_vector or not (attention is None or is_weights):
            parts = output if isinstance(output, tuple | list) else [output]
            kinds = (tuple(p.shape) if isinstance(p, Tensor) else type(p).__name__ for p in parts)
            raise Error(
                f"{self._name} returns {' and '.join(map(str, kinds))} for {count} vectors. It "
                "must return one vector, or a pair of that and one attention weight a vector."
            )
        return pooled.reshape(1, -1), None if attention is None else attention.flatten()

    @torch.no_grad()
    def _try_out(self, channels: int, rank: int) -> tuple[int, bool]:
        """The length of the pooled vector, and whether the module has attention of its own."""
        coords = torch.ones([_TRIAL_SIDE] * rank).nonzero().flip(1) * float(_TRIAL_PATCH)
        vectors = torch.randn(len(coords), channels, generator=torch.Generator().manual_seed(0))
        try:
            pooled, attention = self.eval()(vectors, coords)
        except Error:
            raise
        except Exception as error:  # each module checks its input in its own way
            raise Error(
                f"{self._name} failed with {describe_failure(error)}. Its module must take vectors "
                f"(N, {channels}), and coords (N, {rank}) or None."
            ) from None
        self.train()
        return pooled.shape[1], attention is not None


class Aggregated(Classifier):
    """A pooled network whose summary of an image is a row for each of its feature vectors.

    A row has the vector, its coordinates (NaN where they are unknown), and last its mask.
    """

    def __init__(
        self,
        backbone: nn.Module,
        pooling: str,
        foreground: Foreground | None,
        standardize: bool,
        channels: int,
        classes: int,
        rank: int = 2,
        covariates: int = 0,
    ) -> None:
        aggregator = Aggregator(pooling, channels, rank)
        super().__init__(
            backbone, aggregator.width, classes, pooling, foreground, rank, covariates=covariates
        )
        self.aggregator, self.rank, self._channels = aggregator, rank, channels
        self.standardize = Standardize(channels, rank) if standardize else None

    @property
    def width(self) -> int:
        return self._channels

    @property
    def has_attention(self) -> bool:
        return self.aggregator.has_attention

    def forward(self, x: Tensor, covariates: Tensor | None = None) -> Tensor:
        return self.logits(torch.cat([self.merge(rows) for rows in self.summarize(x)]), covariates)

    def summarize(
        self,
        x: Tensor,
        cells: Tensor | None = None,
        *,
        encoded: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """The rows (N, n, D + rank + 1) of each image, for its whole feature map in row order.

        `cells` (n, rank) limits them to those squares of `stride` pixels, so that a slide's glass
        takes no memory.
        """
        features, mask = encoded or self.encode(x)
        shape, device = features.shape[2:], features.device
        first = torch.tensor(first_cell(x.shape[2:], shape, self.stride), device=device)
        sizes = torch.tensor(shape, device=device)
        steps = torch.tensor([math.prod(shape[k + 1 :]) for k in range(self.rank)], device=device)
        if cells is None:
            places = torch.arange(math.prod(shape), device=device)[:, None] // steps % sizes
        else:
            places = cells.to(device) + first
        inside = ((places >= 0) & (places < sizes)).all(1)
        both = torch.cat([features.to(mask.dtype), mask], 1).flatten(2)
        rows = both.index_select(2, (places * steps).sum(1) * inside).mT
        coords = ((places - first) * self.stride).flip(1).to(rows.dtype)
        if isinstance(self.backbone, nn.Identity):  # bare vectors lie nowhere
            coords = torch.full_like(coords, math.nan)
        parts = rows[..., :-1], coords.expand(len(rows), -1, -1), rows[..., -1:] * inside[:, None]
        return torch.cat(parts, 2)

    def foreground_of(self, rows: Tensor) -> Tensor:
        """The rows that are not background, without their mask."""
        is_kept = rows[:, -1] > 0
        return (rows if is_kept.all() else rows[is_kept])[:, :-1]

    def has_coords(self, rows: Tensor) -> bool:
        return not rows[:, self.width].isnan().any()

    def aggregate(self, vectors: Tensor, coords: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """What the aggregator gives for a case's vectors (N, D) and their coordinates."""
        vectors = self._standardized(vectors[(..., *[None] * self.rank)]).flatten(1)
        # Copies, since a module may change its arguments in place, or take a `view` of them.
        order = torch.contiguous_format
        return self.aggregator(
            vectors.clone(memory_format=order)
            if self.standardize is None
            else vectors.contiguous(),
            None if coords is None else coords.clone(memory_format=order),
        )

    def merge(self, summaries: Tensor) -> Tensor:
        """The pooled vector (1, K) of a case, from the rows of all its images; 0 if it has none."""
        if not len(rows := self.foreground_of(summaries).to(self.head.weight)):
            return rows.new_zeros(1, self.aggregator.width)
        vectors, coords = rows.split([self.width, self.rank], 1)
        return self.aggregate(vectors, coords if self.has_coords(rows) else None)[0]
