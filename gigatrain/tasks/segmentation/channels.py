"""What the output channels of a segmentation network mean."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from gigatrain.images.image import Image
from gigatrain.images.masks.labels import IGNORED, Relabelled
from gigatrain.images.masks.layers import Layers
from gigatrain.images.views.stacked import Channel

_TINY = 1e-30


class Channels(ABC):
    """The meaning of a network's `count` channels. Those from `first_scored` on have metrics.

    Labels are class numbers (N, 1, ...), except that `Independent` has a layer for each class.
    """

    first_scored: ClassVar[int] = 0

    @property
    @abstractmethod
    def count(self) -> int: ...

    @property
    def label_channels(self) -> int:
        return 1

    @abstractmethod
    def truth(self, labels: Tensor) -> Tensor:
        """A mask for each channel."""

    @abstractmethod
    def labels(self, logits: Tensor) -> Tensor:
        """The predicted labels."""

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def logits(self, probabilities: Tensor) -> Tensor:
        return probabilities.clamp(min=_TINY).log() - (1 - probabilities).clamp(min=_TINY).log()

    @cached_property
    def membership(self) -> np.ndarray:
        """A row for each scored channel, with 1 for the class numbers that belong to it."""
        numbers = torch.arange(IGNORED).view(1, 1, -1)
        return self.truth(numbers)[0, self.first_scored :].long().numpy()

    def layers(self, labels: Image) -> list[Image]:
        """An image for each scored channel, which is 1 in its class, else 0 or `IGNORED`."""
        tables = (dict(enumerate(row.tolist())) | {IGNORED: IGNORED} for row in self.membership)
        return [Relabelled(labels, table) for table in tables]

    def layer_values(self, labels: np.ndarray) -> np.ndarray:
        """The same for a piece of a label image, as the channels of one array."""
        table = np.pad(self.membership.astype(np.uint8), [(0, 0), (0, 1)], constant_values=IGNORED)
        return table.take(labels[0], axis=1)


@dataclass(frozen=True)
class Exclusive(Channels):
    """A softmax over the classes, of which the first is the background."""

    classes: int
    first_scored: ClassVar = 1

    @property
    def count(self) -> int:
        return self.classes

    def truth(self, labels: Tensor) -> Tensor:
        numbers = torch.arange(self.count, device=labels.device)
        return labels == numbers.view(1, -1, *[1] * (labels.ndim - 2))

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def logits(self, probabilities: Tensor) -> Tensor:
        return probabilities.clamp(min=_TINY).log()

    def labels(self, logits: Tensor) -> Tensor:
        return logits.argmax(1, keepdim=True)


@dataclass(frozen=True)
class Overlapping(Channels):
    """A sigmoid for each region. `members` has the class numbers of each region."""

    members: Sequence[Sequence[int]]

    @property
    def count(self) -> int:
        return len(self.members)

    def truth(self, labels: Tensor) -> Tensor:
        masks = [reduce(operator.or_, (labels == n for n in region)) for region in self.members]
        return torch.cat(masks, 1)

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


@dataclass(frozen=True)
class Independent(Channels):
    """A sigmoid for each class but the background. A pixel may have any of them together."""

    classes: int

    @property
    def count(self) -> int:
        return self.classes

    @property
    def label_channels(self) -> int:
        return self.count

    def truth(self, labels: Tensor) -> Tensor:
        return labels == 1

    def labels(self, logits: Tensor) -> Tensor:
        return logits > 0

    @cached_property
    def membership(self) -> np.ndarray:
        return np.eye(self.count, IGNORED, 1, int)

    def layers(self, labels: Image) -> list[Image]:
        if type(labels) is Layers:  # then the other layers need not be read
            return list(labels.parts)
        return [Channel(labels, number) for number in range(self.count)]

    def layer_values(self, labels: np.ndarray) -> np.ndarray:
        return labels
