"""Augmentation, drawn once per image and epoch."""

import numpy as np

from gigatrain.images.image import Image
from gigatrain.images.views import Turned


def augmented(image: Image, seed: int, epoch: int, case: int) -> Image:
    """One of the eight flips and quarter turns. It depends on nothing but the arguments."""
    generator = np.random.default_rng([seed, epoch, case])
    rank = len(image.shape) - 1
    return Turned(
        image, generator.permutation(rank).tolist(), (generator.random(rank) < 0.5).tolist()
    )
