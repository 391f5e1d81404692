"""The length of a run and its learning rate over time, which all recipes choose alike."""

import math
from typing import Any

from gigatrain.config.schema import Train

_WARM_UP = 0.1  # of the run


def schedule(
    train: Train, given: frozenset[str], per_epoch: int, steps: int, limits: tuple[int, int]
) -> dict[str, Any]:
    """The schedule settings for about `steps` optimizer steps, with warm-up and cosine decay.

    `per_epoch` is the number of batches in an epoch, and `limits` bound the number of epochs.
    Those of `train.freeze_epochs` are added.
    """
    wanted = math.ceil(steps / max(per_epoch / train.images_per_step, 1))
    chosen = train.freeze_epochs + min(max(wanted, limits[0]), limits[1])
    epochs = train.epochs if "train.epochs" in given else chosen
    return {"train.epochs": epochs, "train.schedule": "cosine", "train.warmup": _WARM_UP * epochs}
