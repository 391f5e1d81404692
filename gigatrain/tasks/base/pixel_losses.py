"""The losses of segmentation. Each is a sum over the whole image, so tiles do not change it."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gigatrain.tasks.base.losses import Loss, Losses, Share, Weight, focused
from gigatrain.tasks.base.pixel_classes import Outputs, Overlapping

_CERTAIN = 30.0  # a logit whose probability rounds to 1


@dataclass(frozen=True)
class DiceAndCrossEntropy:
    dice: float = 1  # the weights of the two terms
    cross_entropy: float = 1
    gamma: float = 0  # above 0, the cross-entropy is focal
    alpha: float = 0.5  # Tversky's weight of false positives; false negatives have the rest

    def __call__(
        self, logits: Tensor, truth: Tensor, known: Tensor, weights: Tensor, outputs: Outputs
    ) -> Tensor:
        """`truth` has a mask, and `weights` a number, for each channel."""
        space, first = (0, *range(2, logits.ndim)), outputs.first_scored
        volumes = truth.sum(space)
        if isinstance(outputs, Overlapping):
            log_probs, probs = F.logsigmoid(torch.where(truth, logits, -logits)), logits.sigmoid()
            scored, counts = known, known.sum(space)
        else:
            log_probs = logits.log_softmax(1)
            probs, scored, counts = log_probs.exp(), truth, volumes
        scores = -focused(log_probs, self.gamma) if self.gamma else log_probs
        counted = (weights * counts).sum().clamp(min=1e-12)
        cross_entropy = -(weights * (scores * scored).sum(space)).sum() / counted
        both = 2 * self.alpha * (probs * known).sum(space) + 2 * (1 - self.alpha) * volumes.to(
            probs
        )
        # With the added 1, a class that is neither labelled nor predicted scores 1.
        overlap = (2 * (probs * truth).sum(space) + 1) / (both + 1)
        dice = (weights * (1 - overlap))[first:].sum() / weights[first:].sum().clamp(min=1e-12)
        return self.cross_entropy * cross_entropy + self.dice * dice


def own_loss(loss: Loss, logits: Tensor, truth: Tensor, known: Tensor, outputs: Outputs) -> Tensor:
    """The user's loss gets an ignored pixel as background that is predicted with certainty."""
    background = outputs.truth(torch.zeros([1] * logits.ndim, device=logits.device)).to(logits)
    certain = _CERTAIN * (background - 1 if isinstance(outputs, Overlapping) else background)
    target = torch.where(known, truth.to(logits.dtype), background)
    return loss(torch.where(known, logits, certain), target).mean()


def monai_arguments(given: dict[str, Any], outputs: Outputs) -> dict[str, Any]:
    """What to offer a loss of MONAI's, which by default would take logits for probabilities."""
    if given.keys() & {"sigmoid", "softmax", "other_act"}:
        return {}
    return {"sigmoid" if isinstance(outputs, Overlapping) else "softmax": True}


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
