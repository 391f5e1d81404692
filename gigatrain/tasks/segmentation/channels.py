"""What the output channels of a segmentation network mean."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

_TINY = 1e-30


@dataclass(frozen=True)
class Exclusive:
    """A softmax over the classes, of which the first is the background."""

    count: int
    first_scored = 1

    def truth(self, labels: Tensor) -> Tensor:
        """A mask for each channel, from class numbers (N, 1, ...)."""
        numbers = torch.arange(self.count, device=labels.device)
        return labels == numbers.view(1, -1, *[1] * (labels.ndim - 2))

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def logits(self, probabilities: Tensor) -> Tensor:
        return probabilities.clamp(min=_TINY).log()

    def labels(self, logits: Tensor) -> Tensor:
        return logits.argmax(1, keepdim=True)


@dataclass(frozen=True)
class Overlapping:
    """A sigmoid for each region. `members` has the class numbers of each region."""

    members: Sequence[Sequence[int]]
    first_scored = 0

    @property
    def count(self) -> int:
        return len(self.members)

    def truth(self, labels: Tensor) -> Tensor:
        masks = [reduce(operator.or_, (labels == n for n in region)) for region in self.members]
        return torch.cat(masks, 1)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def logits(self, probabilities: Tensor) -> Tensor:
        return probabilities.clamp(min=_TINY).log() - (1 - probabilities).clamp(min=_TINY).log()

    def labels(self, logits: Tensor) -> Tensor:
        """The class whose regions are likeliest: that with the highest sum of their logits."""
        scores = [
            sum(
                (logits[:, k : k + 1] for k, region in enumerate(self.members) if n in region),
                logits[:, :1] * 0,
            )
            for n in range(max(map(max, self.members)) + 1)
        ]
        return torch.cat(scores, 1).argmax(1, keepdim=True)


Channels = Exclusive | Overlapping
