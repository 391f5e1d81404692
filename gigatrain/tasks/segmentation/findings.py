"""The findings of a segmentation: the components of its written mask, scored by the network."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from gigatrain.data.inputs import PreparedImage
from gigatrain.engine import scratch_folder
from gigatrain.images.image import Image, Region, View, pieces
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.masks.findings import Findings
from gigatrain.images.masks.matching import Hits, Shapes, match
from gigatrain.images.regions import corner, lengths, slices
from gigatrain.images.storage.arrays import OnDisk
from gigatrain.images.views.stacked import Channel
from gigatrain.tasks.segmentation.channels import Channels, Exclusive

if TYPE_CHECKING:
    from gigatrain.tasks.segmentation.task import Segmentation


def labels_and_scores(logits: Tensor) -> Tensor:
    """Each pixel's likeliest class and its probability, as two channels. The background has 0.

    That is all that findings need of a softmax, and far less to store than all its classes.
    """
    labels = logits.argmax(1, keepdim=True).to(logits.dtype)
    return torch.cat([labels, logits.softmax(1).amax(1, keepdim=True) * labels.clamp(max=1)], 1)


def split_scores(both: Image) -> tuple[Image, Image]:
    """The mask and the scores, from an image of `labels_and_scores`."""
    mask = OnDisk((1, *both.shape[1:]), np.uint8, both.spacing, scratch_folder(None))
    for region, values in pieces(both):
        if values[0].any():
            mask.write(region, values[0])
    return mask, Channel(both, 1)


class _Highest(View):
    """The highest of an image's channels. They may be many, so they are read in small pieces."""

    def __init__(self, source: Image) -> None:
        super().__init__(source, (1, *source.shape[1:]))

    def _read(self, region: Region) -> np.ndarray:
        out = np.empty((1, *lengths(region)), self.dtype)
        for part, values in pieces(self._source.crop(corner(region), lengths(region))):
            out[slices(part, [0] * len(part))] = np.ascontiguousarray(values).max(0)
        return out


def _layers(channels: Channels, labels: Image) -> list[Image]:
    """Label images in none of which the scored classes overlap."""
    return [labels] if isinstance(channels, Exclusive) else channels.layers(labels)


def _shapes_by_layer(channels: Channels, shapes: Shapes) -> list[Shapes]:
    """The same for lesions that are shapes."""
    if isinstance(channels, Exclusive):
        return [shapes]
    return [shapes.select(row[shapes.labels] > 0).as_one_class() for row in channels.membership]


def _in_file_axes(shapes: Shapes, pyramid: Pyramid) -> Shapes:
    order, flips = pyramid.turn
    centres = np.where(flips, pyramid.grid(None)[0] - shapes.centres, shapes.centres)
    back = np.argsort(order)
    return shapes._replace(centres=centres[:, back], radii=shapes.radii[:, back])


def findings_of(
    task: "Segmentation", opened: PreparedImage, mask: Image, probabilities: Image
) -> list[Findings]:
    """The findings of the written mask. Both images are on the model's grid.

    Of a softmax, `probabilities` may have only the highest. A slide's findings are found on the
    model's grid, as its written mask only repeats those pixels.
    """
    channels, steps = task.channels, None
    if isinstance(channels, Exclusive):
        names = [task.scored]
        scores: list[Image] = [_Highest(probabilities)]
    else:
        names = [[name] for name in task.scored]
        scores = [Channel(probabilities, number) for number in range(channels.count)]
    layers = list(zip(_layers(channels, mask), scores, strict=True))
    if task.writes_stored_size(opened, labels=False):
        # Scores are not interpolated, which would lower the peak of a small finding.
        layers = [(opened.restored(a, True), opened.restored(b, True)) for a, b in layers]
    else:
        steps = opened.pyramid.grid(opened.preprocessing.spacing)[1]
    folder = scratch_folder(None)
    return [Findings(own, *pair, steps, folder) for own, pair in zip(names, layers, strict=True)]


def hits_of(
    findings: list[Findings], truth: Image | Shapes, channels: Channels, pyramid: Pyramid
) -> tuple[Hits, ...]:
    """The hits of each scored class. `truth` has the labels on the grid of `pyramid.view(None)`."""
    lesions: Sequence[Image | Shapes]
    if isinstance(truth, Shapes):
        lesions = _shapes_by_layer(channels, _in_file_axes(truth, pyramid))
    else:
        lesions = [pyramid.restore(layer, None, labels=True) for layer in _layers(channels, truth)]
    matches = (match(own, lesions[k], scratch_folder(None)) for k, own in enumerate(findings))
    return tuple(hits for by_class in matches for hits in by_class.values())
