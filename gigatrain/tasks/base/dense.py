"""What segmentation and translation share: a network that gives an image."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from gigatrain.data.samples import AsFloats
from gigatrain.engine.backend import trees
from gigatrain.engine.ir.graph import wide
from gigatrain.errors import Error
from gigatrain.images.image import Image
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.writers import write_nifti
from gigatrain.tasks.base.prediction import Inference, Predictor, Stream
from gigatrain.tasks.base.task import Task


class _OnMeanOutput(nn.Module):
    """An objective that is given the mean output of sliding windows, and runs no network."""

    def __init__(self, objective: nn.Module) -> None:
        super().__init__()
        self.objective: Any = objective

    def forward(self, output: Tensor, truth: Tensor) -> Any:
        return self.objective.of_mean_output(output, truth)


class Dense(Task):
    """A task with an output for each pixel. Its objective has `module` and `of_mean_output`."""

    per_pixel: ClassVar[bool] = True

    windows: tuple[int, ...] = ()  # the size of the sliding windows that it predicts in, if any

    def averaged_output(
        self, module: nn.Module, stream: Stream, image: Image, options: Inference
    ) -> Image:
        """The network's output for an image, averaged over the windows and mirror images."""
        raise NotImplementedError

    @property
    def validates_in_windows(self) -> bool:
        return bool(self.windows)

    def validate_in_windows(
        self, objective: Any, stream: Stream, arguments: Sequence[Image]
    ) -> Any:
        image, truth = arguments
        options = Inference(windows=self.windows)
        output = self.averaged_output(objective.module, stream, image, options)
        return stream(_OnMeanOutput(objective))(AsFloats(output), truth)


T = TypeVar("T", bound=Dense)


class DensePredictor(Predictor[T]):
    def __init__(self, task: T) -> None:
        super().__init__(task)
        self.options = Inference(windows=task.windows)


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
