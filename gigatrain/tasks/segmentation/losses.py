"""The losses of segmentation. Each is a sum over the whole image, so tiles do not change it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gigatrain.images.masks.labels import IGNORED
from gigatrain.tasks.dense.outputs import all_scales, shrunk_to
from gigatrain.tasks.losses import Loss, Losses, Share, Weight, focused
from gigatrain.tasks.segmentation.channels import Channels, Exclusive, Independent

_CERTAIN = 30.0  # a logit whose probability rounds to 1


@dataclass(frozen=True)
class DiceAndCrossEntropy:
    dice: float = 1  # the weights of the two terms
    cross_entropy: float = 1
    gamma: float = 0  # above 0, the cross-entropy is focal
    alpha: float = 0.5  # Tversky's weight of false positives; false negatives have the rest

    def __call__(
        self, logits: Tensor, truth: Tensor, known: Tensor, weights: Tensor, channels: Channels
    ) -> Tensor:
        """The loss. `truth` has a mask, and `weights` a number, for each channel."""
        space, first = (0, *range(2, logits.ndim)), channels.first_scored
        volumes = truth.sum(space)
        if not isinstance(channels, Exclusive):
            log_probs, probs = F.logsigmoid(torch.where(truth, logits, -logits)), logits.sigmoid()
            scored, counts = known, known.sum(space)
        else:
            log_probs = logits.log_softmax(1)
            probs, scored, counts = log_probs.exp(), truth, volumes
        scores = -focused(log_probs, self.gamma) if self.gamma else log_probs
        counted = (weights * counts).sum().clamp(min=1e-12)
        cross_entropy = -(weights * (scores * scored).sum(space)).sum() / counted
        if isinstance(channels, Independent):  # a pixel's likelihood is the product of its classes'
            cross_entropy = cross_entropy * channels.count
        both = 2 * self.alpha * (probs * known).sum(space) + 2 * (1 - self.alpha) * volumes.to(
            probs
        )
        # With the added 1, a class that is neither labelled nor predicted scores 1.
        overlap = (2 * (probs * truth).sum(space) + 1) / (both + 1)
        dice = (weights * (1 - overlap))[first:].sum() / weights[first:].sum().clamp(min=1e-12)
        return self.cross_entropy * cross_entropy + self.dice * dice


def own_loss(
    loss: Loss, logits: Tensor, truth: Tensor, known: Tensor, channels: Channels
) -> Tensor:
    """Call the user's loss, with ignored pixels as background that is predicted with certainty."""
    background = channels.truth(torch.zeros([1] * logits.ndim, device=logits.device)).to(logits)
    certain = _CERTAIN * (background if isinstance(channels, Exclusive) else background - 1)
    target = torch.where(known, truth.to(logits.dtype), background)
    return loss(torch.where(known, logits, certain), target).mean()


def monai_arguments(given: dict[str, Any], channels: Channels) -> dict[str, Any]:
    """Activation arguments for a MONAI loss, which by default takes logits for probabilities."""
    if given.keys() & {"sigmoid", "softmax", "other_act"}:
        return {}
    return {"softmax" if isinstance(channels, Exclusive) else "sigmoid": True}


def _dice_cross_entropy(dice: Weight = 1, cross_entropy: Weight = 1) -> DiceAndCrossEntropy:
    return DiceAndCrossEntropy(dice, cross_entropy)


def _focal(gamma: Weight = 2, dice: Weight = 0) -> DiceAndCrossEntropy:
    return DiceAndCrossEntropy(dice, gamma=gamma)


def _tversky(alpha: Share = 0.3, cross_entropy: Weight = 0) -> DiceAndCrossEntropy:
    return DiceAndCrossEntropy(1, cross_entropy, alpha=alpha)


PIXEL_LOSSES: Losses = {
    "dice_cross_entropy": _dice_cross_entropy,
    "dice": lambda: DiceAndCrossEntropy(cross_entropy=0),
    "cross_entropy": lambda: DiceAndCrossEntropy(dice=0),
    "focal": _focal,
    "tversky": _tversky,
}


class SegmentationLoss(nn.Module):
    """Returns the loss, and each channel's counts of correct, predicted and labelled pixels."""

    weights: Tensor

    def __init__(
        self, module: nn.Module, channels: Channels, weights: Sequence[float], loss: Any, deep: bool
    ) -> None:
        super().__init__()
        self.module, self.channels, self.deep = module, channels, deep
        self.loss = loss or DiceAndCrossEntropy()
        self.register_buffer("weights", torch.tensor(weights), persistent=False)

    def _loss(self, logits: Tensor, truth: Tensor, known: Tensor) -> Tensor:
        if isinstance(self.loss, DiceAndCrossEntropy):
            return self.loss(logits, truth, known, self.weights, self.channels)
        return own_loss(self.loss, logits, truth, known, self.channels)

    def _validated(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        channels, space = self.channels, (0, *range(2, logits.ndim))
        truth, known = channels.truth(labels), labels != IGNORED
        predicted = channels.truth(channels.labels(logits)) & known
        counts = [(predicted & truth).sum(space), predicted.sum(space), truth.sum(space)]
        return self._loss(logits, truth, known), torch.stack(counts)

    def of_mean_output(self, probabilities: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return self._validated(self.channels.logits(probabilities), labels)

    def forward(self, x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        channels, space = self.channels, (0, *range(2, x.ndim))
        deep = self.deep and self.training
        logits, *coarser = all_scales(self.module(x), x, channels.count, deep)
        if not self.training:
            return self._validated(logits, labels)
        truth, known = channels.truth(labels), labels != IGNORED
        volumes, loss = truth.sum(space), self._loss(logits, truth, known)
        # Each scale counts half as much as the one before, and the weights add up to 1.
        for level, own in enumerate(coarser, start=1):
            shrunk = shrunk_to(labels, own.shape[2:])
            loss = loss + self._loss(own, channels.truth(shrunk), shrunk != IGNORED) / 2**level
        return loss / (2 - 0.5 ** len(coarser)) if coarser else loss, volumes
