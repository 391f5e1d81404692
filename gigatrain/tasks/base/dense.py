"""What segmentation and translation share: a network that gives an image."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from gigatrain.engine.backend import trees
from gigatrain.engine.ir.graph import wide
from gigatrain.errors import Error
from gigatrain.images.image import Image
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.storage.arrays import InMemory
from gigatrain.images.writers import write_nifti
from gigatrain.tasks.base.prediction import OpenedImage


def dense_output(output: Any, x: Tensor, channels: int) -> Tensor:
    """The first tensor that a model returns for `x`, in float32 at least."""
    found, wanted = trees.tensors(output), (len(x), channels, *x.shape[2:])
    if not found or found[0].shape != wanted:
        raise Error(
            f"The model returns {f'the shape {tuple(found[0].shape)}' if found else 'no tensor'}. "
            f"It must return {wanted}: the size of the image, and num_classes channels."
        )
    return found[0].to(wide(found[0].dtype))


def all_scales(output: Any, x: Tensor, channels: int, deep: bool) -> list[Tensor]:
    """The logits that a model returns in training, the finest first.

    Those that are stacked along a second dimension all count. Of a list, all count if `deep`.
    """
    first, *rest = trees.tensors(output) or [x]  # `dense_output` names the lack of any
    if first.ndim == x.ndim + 1:
        return [dense_output(first[:, k], x, channels) for k in range(first.shape[1])]
    found = [dense_output(output, x, channels)]
    for logits in rest if deep else ():
        if logits.ndim != x.ndim or logits.shape[:2] != found[0].shape[:2]:
            raise Error(
                f"The model also returns the shape {tuple(logits.shape)}, which is not {channels} "
                "channels of logits. Return only those, or set train.deep_supervision to false."
            )
        found.append(logits.to(found[0].dtype))
    return found


def shrunk_to(labels: Tensor, extent: Sequence[int]) -> Tensor:
    """The labels under the pixels of a coarser output: every second, fourth and so on."""
    picks: list[Any] = []
    for size, own in zip(labels.shape[2:], extent, strict=True):
        steps = (2**k for k in range(size.bit_length()) if abs(size / 2**k - own) < 1)
        if (step := next(steps, None)) is None:
            return F.interpolate(labels, tuple(extent), mode="nearest-exact")
        picks.append(slice(0, min(own * step, size), step))
    return labels[..., *picks]


def as_image(result: Tensor | Image, opened: OpenedImage) -> Image:
    """A call returns a tensor if it fitted whole, and otherwise an image on disk."""
    image = InMemory(result[0].cpu().numpy()) if isinstance(result, Tensor) else result
    image.spacing = opened.scaled.image.spacing
    return image


def geometry(pyramid: Pyramid) -> tuple[np.ndarray, bool]:
    """A volume's affine, and whether its axes are the reverse of i, j, k."""
    steps = np.diag([*(pyramid.spacing or (1, 1, 1)), 1])
    fallback = steps if pyramid.ijk else steps[[2, 1, 0, 3]]
    return fallback if pyramid.affine is None else pyramid.affine, not pyramid.ijk


def write_volume(path: Path, image: Image, opened: OpenedImage, labels: bool) -> Image:
    """Write NIfTI on the input's own grid. Returns what was written."""
    pyramid = opened.pyramid
    restored = pyramid.restore(image, opened.preprocessing.spacing, labels)
    stated = pyramid.affine is None and pyramid.override  # the user's spacing is all there is
    write_nifti(path, restored, *geometry(pyramid), None if stated else pyramid.nifti_fields)
    return restored
