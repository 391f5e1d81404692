"""A pooled network with its dense head. Both read one feature map, so they take one pass.

The head gives logits for each *cell*: the square of `stride` pixels under one feature vector. It
learns whether a cell holds any pixel of a class, so a lesion far smaller than a cell still counts.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gigatrain.data.inputs import PreparedImage
from gigatrain.data.samples import AsFloats, BatchOfImages, ScaledImage
from gigatrain.engine import Session
from gigatrain.images.image import Image
from gigatrain.images.masks.labels import IGNORED
from gigatrain.images.storage.arrays import InMemory
from gigatrain.images.views.spatial import Resampled
from gigatrain.models.aggregator import first_cell
from gigatrain.models.classifier import Classifier, Maps
from gigatrain.models.layers import function
from gigatrain.tasks.dense.averaging import on_disk
from gigatrain.tasks.objective import Call
from gigatrain.tasks.prediction import check_finite
from gigatrain.tasks.segmentation.channels import Channels
from gigatrain.tasks.segmentation.losses import DiceAndCrossEntropy

_DICE = DiceAndCrossEntropy(cross_entropy=0)


def _moved(cells: Tensor, before: Sequence[int], shape: Sequence[int]) -> Tensor:
    """Pad or crop a map to `shape`, with so many zeros `before` it along each axis."""
    axes = zip(before, shape, cells.shape[2:], strict=True)
    sides = [n for first, want, have in list(axes)[::-1] for n in (first, want - have - first)]
    return F.pad(cells, sides) if any(sides) else cells


def _loss(logits: Tensor, truth: Tensor, known: Tensor, channels: Channels) -> Tensor:
    """An image's Dice loss, plus a cross-entropy in which a class weighs as much as its absence.

    Findings fill few cells of few images. With a plain mean over the cells, the head learns that
    there is nothing anywhere, and the backbone learns nothing from it.
    """
    space = 0, *range(2, logits.ndim)
    if channels.first_scored:
        terms = [(logits.log_softmax(1), truth)]
    else:
        terms = [(F.logsigmoid(logits), truth), (F.logsigmoid(-logits), known & ~truth)]
    means = ((logs * cells).sum(space) / cells.sum(space).clamp(min=1) for logs, cells in terms)
    weights = torch.ones(channels.count, dtype=logits.dtype, device=logits.device)
    return _DICE(logits, truth, known, weights, channels) - sum(mean.sum() for mean in means)


class Joint(nn.Module):
    """The calls of the engine that give an image's summary together with a dense result."""

    def __init__(self, network: Classifier, channels: Channels) -> None:
        super().__init__()
        self.network, self.channels, self.training = network, channels, network.training

    # Training

    def forward(self, x: Tensor, labels: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
        """What the network's `summarize` gives, and the dense loss (N,) of each image."""
        network, channels = self.network, self.channels
        encoded = network.encode(x)
        logits = network.dense_logits(encoded[0])
        truth, known = (
            self._by_cell(m, logits) for m in (channels.truth(labels), labels != IGNORED)
        )
        if channels.first_scored:  # a cell is background only if it holds no class
            has_class = truth[:, 1:].to(logits.dtype).sum(1, keepdim=True) > 0
            truth = torch.cat([known & ~has_class, truth[:, 1:]], 1)
        each = ([part[n : n + 1] for part in (logits, truth, known)] for n in range(x.shape[0]))
        losses = [_loss(own, ours, cells, channels) for own, ours, cells in each]
        return network.summarize(x, *arguments, encoded=encoded), torch.stack(losses)

    def _by_cell(self, mask: Tensor, logits: Tensor) -> Tensor:
        """For each position of the logits, whether its cell has a pixel of the mask."""
        extent, shape, stride = mask.shape[2:], logits.shape[2:], self.network.stride
        window = [min(stride, size) for size in extent]
        cells = function("max_pool", len(extent))(mask.float(), window, ceil_mode=True)
        return _moved(cells, first_cell(extent, shape, stride), shape) > 0

    def with_labels(self, calls: Sequence[Call], sources: Sequence[ScaledImage]) -> list[Call]:
        """Calls of `summarize` on the `sources` in turn, with the labels of those that have any."""
        result, rest = [], iter(sources)
        for call in calls:
            each = [source.evidence_as_seen for source in itertools.islice(rest, call.batch)]
            if some := next(filter(None, each), None):
                unknown = InMemory(np.broadcast_to(np.uint8(IGNORED), some.shape))
                parts = [one or unknown for one in each]
                labels = BatchOfImages(parts) if parts[1:] else AsFloats(some)
                image, *arguments = call.images
                call = call._replace(function=self, images=[image, labels, *arguments])
            result.append(call)
        return result

    # Predicting

    def summary_and_cells(self, x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        encoded = self.network.encode(x)
        return self.network.summarize(x, *arguments, encoded=encoded), *self._cells(x, encoded[0])

    def maps_and_cells(self, x: Tensor, cells: int) -> tuple[Maps, Tensor, Tensor]:
        encoded = self.network.encode(x)
        return self.network.maps(x, cells, encoded), *self._cells(x, encoded[0])

    def _cells(self, x: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """The probabilities of the image's cells, and a mean that shows whether they are finite."""
        logits, extent, stride = (
            self.network.dense_logits(features),
            x.shape[2:],
            self.network.stride,
        )
        before = [-n for n in first_cell(extent, logits.shape[2:], stride)]
        shape = [-(-size // stride) for size in extent]
        return _moved(self.channels.probabilities(logits), before, shape), logits.mean()

    def predict(
        self, method: Any, arguments: Sequence[Any], image: PreparedImage, session: Session
    ) -> tuple[Any, Image]:
        """Run one of those two. Returns its first result, and the probabilities of each pixel.

        They are interpolated between the cells' centres, and are not mirrored as the input may be.
        """
        first, cells, mean = session.run(method, arguments, sink=on_disk)
        check_finite(mean)
        cells = InMemory(cells[0].cpu().numpy()) if isinstance(cells, Tensor) else cells
        view = image.scaled.image
        pixels: Image = Resampled(
            cells, view.shape[1:], [1 / self.network.stride] * len(view.shape[1:])
        )
        pixels = pixels.flip(-1) if image.scaled.mirrored else pixels
        pixels.spacing = view.spacing
        return first, pixels


def with_dense_losses(call: Call, session: Session, **options: Any) -> tuple[Any, Tensor]:
    """Run a call. Returns the network's output, and each image's dense loss: 0 without labels."""
    samples = call.backward_samples
    output = session.run(call.function, call.images, backward_samples=samples, **options)
    return output if isinstance(call.function, Joint) else (output, torch.zeros(call.batch))
