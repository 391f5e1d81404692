"""The output of a dense network: its shapes, and its place in space."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gigatrain.engine import tensors_in
from gigatrain.errors import Error
from gigatrain.images.image import Image
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.writers import write_nifti


def dense_output(output: Any, x: Tensor, channels: int) -> Tensor:
    """The first tensor that a model returns for `x`, in float32 at least."""
    tensors, wanted = tensors_in(output), (x.shape[0], channels, *x.shape[2:])
    if not tensors or tensors[0].shape != wanted:
        returned = f"the shape {tuple(tensors[0].shape)}" if tensors else "no tensor"
        raise Error(
            f"The model returns {returned}. It must return {wanted}: the size of the image, and "
            "num_classes channels."
        )
    return tensors[0].to(torch.promote_types(tensors[0].dtype, torch.float32))


def all_scales(output: Any, x: Tensor, channels: int, deep: bool) -> list[Tensor]:
    """The logits that a model returns in training, the finest first.

    Those that are stacked along a second dimension all count. Of a list, all count if `deep`.
    """
    first, *rest = tensors_in(output) or [x]  # `dense_output` names the lack of any
    if first.ndim == x.ndim + 1:
        return [dense_output(first[:, k], x, channels) for k in range(first.shape[1])]
    tensors = [dense_output(output, x, channels)]
    for logits in rest if deep else ():
        if logits.ndim != x.ndim or logits.shape[:2] != tensors[0].shape[:2]:
            raise Error(
                f"The model also returns the shape {tuple(logits.shape)}, which is not {channels} "
                "channels of logits. Return only those, or set train.deep_supervision to false."
            )
        tensors.append(logits.to(tensors[0].dtype))
    return tensors


def shrunk_to(labels: Tensor, extent: Sequence[int]) -> Tensor:
    """The labels under the pixels of a coarser output: every second, fourth and so on."""
    picks: list[Any] = []
    for size, coarse in zip(labels.shape[2:], extent, strict=True):
        steps = (2**k for k in range(size.bit_length()) if abs(size / 2**k - coarse) < 1)
        if (step := next(steps, None)) is None:
            return F.interpolate(labels, tuple(extent), mode="nearest-exact")
        picks.append(slice(0, min(coarse * step, size), step))
    return labels[..., *picks]


def geometry(pyramid: Pyramid) -> tuple[np.ndarray, bool]:
    """A volume's affine, and whether its axes are the reverse of i, j, k."""
    steps = np.diag([*(pyramid.spacing or (1, 1, 1)), 1])
    fallback = steps if pyramid.ijk else steps[[2, 1, 0, 3]]
    return fallback if pyramid.affine is None else pyramid.affine, not pyramid.ijk


def voxel_millilitres(pyramid: Pyramid) -> float:
    """The volume of a stored voxel, or NaN. It allows for the shear of a tilted gantry."""
    if not pyramid.spacing or len(pyramid.spacing) != 3:
        return math.nan
    axes = np.eye(3) if pyramid.affine is None else pyramid.affine[:3, :3]
    shear = abs(float(np.linalg.det(axes / np.linalg.norm(axes, axis=0))))
    return shear * math.prod(pyramid.spacing) / 1000


def write_volume(path: Path, image: Image, pyramid: Pyramid) -> None:
    """Write NIfTI. `image` is on the grid of `pyramid`."""
    stated = pyramid.affine is None and pyramid.override  # the user's spacing is all there is
    write_nifti(path, image, *geometry(pyramid), None if stated else pyramid.nifti_fields)
