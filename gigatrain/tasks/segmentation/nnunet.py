"""Segmentation as nnU-Net does it, for its own models and for those that are tuned from them.

The logits of windows, mirror images and folds are averaged, resampled to the file's resolution,
and only then made into classes. All three steps are linear, and so is a U-Net's last layer. Where
that layer has more outputs than inputs, as for 117 organs, it is therefore applied last, to one
small region at a time. The logits of a whole scan then never exist.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from gigatrain.data.cases import Case
from gigatrain.data.inputs import Input, PreparedImage
from gigatrain.data.planned import PlannedImage
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.data.samples import AsFloats, Sample, ScaledImage
from gigatrain.engine import Session
from gigatrain.images.image import Image, Region, View, pieces
from gigatrain.models.nnunet import PlannedUNet
from gigatrain.tasks.dense.averaging import MappedOutput, on_disk, output_of
from gigatrain.tasks.dense.task import Dense
from gigatrain.tasks.network import Network
from gigatrain.tasks.prediction import Inference, Result
from gigatrain.tasks.segmentation.channels import Channels, Exclusive, Overlapping
from gigatrain.tasks.segmentation.findings import split_scores
from gigatrain.tasks.segmentation.predictor import MaskPredictor
from gigatrain.tasks.segmentation.task import Segmentation

_LOGITS = 2**18  # that are computed at a time, so that they stay in the CPU's cache


@dataclass(frozen=True)
class Painted(Overlapping):
    """Regions that are painted over each other in order, each as its class in `classes`."""

    classes: Sequence[int]

    def labels(self, logits: Tensor) -> Tensor:
        labels = (logits[:, :1] > 0) * self.classes[0]
        for k, number in enumerate(self.classes[1:], start=1):
            labels = torch.where(logits[:, k : k + 1] > 0, number, labels)
        return labels


class NnunetSegmentation(Segmentation):
    """A segmentation whose preprocessing has `plans`. Its masks have the stored resolution."""

    mirror: tuple[int, ...]  # the axes whose mirror images are averaged, unless the user says no
    painted: list[int] = []  # regions_class_order, as class numbers

    @property
    def channels(self) -> Channels:
        if self.painted:
            return Painted(list(self.regions.values()), self.painted)
        return super().channels

    @property
    def inference(self) -> Inference:
        return Inference(windows=self.windows, mirror=self.mirror)

    def sample(self, case: Case, opened: Input, preprocessing: Preprocessing) -> Sample:
        source = opened.scaled(preprocessing)
        assert isinstance(source, PlannedImage)
        labels, _ = self.labels_of(opened, preprocessing, None)
        return Sample(source, source.grid.labels(labels))

    def predictor(self, network: Network, caches_features: bool = False) -> MaskPredictor:
        return _Predictor(self, network.module)

    def traits(self) -> dict[str, Any]:
        return super().traits() | {"mirrored axes": self.mirror, "order of regions": self.painted}

    def mean_output(self, tasks: Sequence[Self], outputs: Iterable[Tensor]) -> Tensor:
        """The mean of the logits."""
        return Dense.mean_output(self, tasks, outputs)


class _Features(nn.ModuleList):
    """The inputs of the last layers of several U-Nets, as the channels of one map."""

    def forward(self, x: Tensor) -> Tensor:
        maps = [network.last_map(x) for network in self.children()]  # type: ignore[operator]
        return torch.cat(maps, 1) if maps[1:] else maps[0]


@dataclass(eq=False)
class _AsStored(PreparedImage):
    """An image on its stored grid, which results are drawn on. The network gets `planned`."""

    planned: PreparedImage = field(kw_only=True)


class _Predictor(MaskPredictor):
    def __init__(self, task: NnunetSegmentation, network: nn.Module) -> None:
        super().__init__(task, network)
        members = list(network) if isinstance(network, nn.ModuleList) else [network]
        heads = [member.head for member in members if isinstance(member, PlannedUNet)]
        width, count = sum(head.in_channels for head in heads), task.channels.count
        if len(heads) == len(members) and width < count:
            self._heads, self._averaged = heads, MappedOutput(_Features(members), width)
        else:
            self._heads, self._averaged = [], MappedOutput(network, count)

    def _last_layer(self) -> Callable[[Tensor], Tensor]:
        """The function from rows of what is averaged to rows of logits."""
        if not self._heads:
            return lambda rows: rows
        weight = torch.cat([head.weight.flatten(1) for head in self._heads], 1) / len(self._heads)
        bias = torch.stack([head.bias for head in self._heads]).mean(0)
        weight, bias = (tensor.detach().float().cpu() for tensor in (weight, bias))
        return partial(nn.functional.linear, weight=weight, bias=bias)

    def predict(self, images: Sequence[PreparedImage], *others: Any, **named: Any) -> Result:
        """Predict like a model that reads images as they are stored, as the masks are so."""
        (opened,) = images
        assert isinstance(opened.scaled, PlannedImage)
        shown = ScaledImage(opened.pyramid.view(None), opened.scaled.grid.tones, 0)
        stored = _AsStored(opened.input, shown, opened.preprocessing, planned=opened)
        return super().predict([stored], *others, **named)

    def _run(
        self, opened: PreparedImage, session: Session, options: Inference, files: bool
    ) -> tuple[Image, Image | None]:
        assert isinstance(opened, _AsStored) and isinstance(opened.planned.scaled, PlannedImage)
        grid, channels = opened.planned.scaled.grid, self.task.channels
        image = AsFloats(_computed(opened.planned.normalized))
        options = replace(options, windows=options.windows or grid.largest_window)
        mean = output_of(self._averaged, image, session, options, False, on_pixel=True)
        by_pixel = partial(_ByPixel, grid.resized(mean), self._last_layer(), channels.count)
        background = tuple(float(k < channels.first_scored) for k in range(channels.count))
        probabilities = by_pixel(channels.probabilities, channels.count, np.float32)
        if isinstance(channels, Exclusive) and files and not options.probabilities:
            mask, highest = split_scores(_computed(by_pixel(_class_and_score, 2, np.float32)))
            return grid.placed(mask, 0), grid.placed(highest, 0)
        labels = _likeliest if isinstance(channels, Exclusive) else channels.labels
        mask = _computed(by_pixel(labels, channels.label_channels, np.uint8))
        return grid.placed(mask, 0), grid.placed(probabilities, background)


def _likeliest(logits: Tensor) -> Tensor:
    """The argmax of each row. On a CPU, NumPy's is several times as fast as PyTorch's."""
    return torch.from_numpy(logits.numpy().argmax(1, keepdims=True))


def _class_and_score(logits: Tensor) -> Tensor:
    """`labels_and_scores` for rows. The softmax is left out for the background."""
    labels = _likeliest(logits)
    scores, inside = torch.zeros(labels.shape), labels[:, 0] > 0
    scores[inside] = logits[inside].softmax(1).gather(1, labels[inside])
    return torch.cat([labels.float(), scores], 1)


class _ByPixel(View):
    """A function of each pixel's logits. Those are made from `source` a few pixels at a time."""

    def __init__(
        self,
        source: Image,
        to_logits: Callable[[Tensor], Tensor],
        logits: int,
        finish: Callable[[Tensor], Tensor],
        channels: int,
        dtype: Any,
    ) -> None:
        super().__init__(source, (channels, *source.shape[1:]), dtype)
        self._to_logits, self._finish, self._rows = to_logits, finish, max(_LOGITS // logits, 1)

    def _read(self, region: Region) -> np.ndarray:
        starts, sizes = [lo for lo, _ in region], [hi - lo for lo, hi in region]
        out = np.empty((*sizes, self.shape[0]), self.dtype)
        for part, values in pieces(self._source.crop(starts, sizes)):
            rows = torch.from_numpy(np.moveaxis(values, 0, -1).reshape(-1, len(values)))
            results = [self._finish(self._to_logits(some)) for some in rows.split(self._rows)]
            within = out[*(slice(*span) for span in part)]
            within[...] = torch.cat(results).numpy().reshape(within.shape)
        return np.moveaxis(out, -1, 0)


def _computed(image: Image) -> Image:
    """A copy in a temporary file, of an image that is costly and is read many times."""
    copy = on_disk(image.shape, image.dtype)
    for region, values in pieces(image):
        copy.write(region, values)
    return copy
