"""A task with an output for each pixel, and the objective that trains it."""

import operator
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor, nn

from gigatrain.data.preprocessing import Preprocessing
from gigatrain.data.samples import AsFloats, Batch, BatchOfImages, Sample
from gigatrain.engine import Session
from gigatrain.images.image import Image
from gigatrain.tasks.dense.averaging import MappedOutput, on_disk, output_of
from gigatrain.tasks.objective import Call, Objective, require_finite
from gigatrain.tasks.prediction import Inference
from gigatrain.tasks.records import Record
from gigatrain.tasks.task import R, Task


class Dense(Task[R]):
    options: ClassVar[frozenset[str]]  # the flags of `predict` and `evaluate` that it takes
    skips_blank_windows: ClassVar[bool]

    windows: tuple[int, ...] = ()  # the size of the sliding windows that it predicts in, if any

    @abstractmethod
    def truth(self, sample: Sample) -> Image | None:
        """The image that the loss compares the output with."""

    @abstractmethod
    def to_average(self, network: nn.Module) -> MappedOutput:
        """The network with the output that windows and mirror images are averaged in."""

    @abstractmethod
    def validation_record(self, sample: Sample, totals: np.ndarray) -> R:
        """The record of a case, from the small tensor that the loss returns beside itself."""

    @property
    def inference(self) -> Inference:
        """How it predicts, unless flags say otherwise."""
        return Inference(windows=self.windows)

    @property
    def validates_in_windows(self) -> bool:
        return bool(self.windows)

    def mean_output(self, tasks: Sequence[Self], outputs: Iterable[Tensor]) -> Tensor:
        """The output of an ensemble, from those of its networks.

        Each is computed when it is asked for, so that only one is in memory beside the sum.
        """
        return reduce(operator.add, outputs) / len(tasks)


class DenseObjective(Objective):
    """The objective of a dense task.

    Its module takes an image and its truth, and returns the loss and the totals for a record. It
    has the network as `module`, and does the same for a finished output in `of_mean_output`.
    """

    def __init__(
        self, task: Dense, module: Any, preprocessing: Preprocessing, backward_samples: int | None
    ) -> None:
        self.module, self._task, self._preprocessing = module, task, preprocessing
        self._averaged, self._of_mean = task.to_average(module.module), module.of_mean_output
        self._samples = backward_samples

    def _images(self, sample: Sample) -> list[Image]:
        source = sample.source.normalized(self._preprocessing.mean, self._preprocessing.std)
        truth = self._task.truth(sample)
        return [source] if truth is None else [source, truth]

    def _arguments(self, batch: Batch | None) -> list[Image]:
        if batch is None or len(batch.samples) == 1:
            return self._images(batch.samples[0]) if batch else []
        if not batch.arguments:
            each = map(self._images, batch.samples)
            batch.arguments.extend(map(BatchOfImages, zip(*each, strict=True)))
        return batch.arguments

    def calls(self, batch: Batch, training: bool, session: Session) -> list[Call]:
        images = self._arguments(batch)
        if training or not self._task.validates_in_windows:
            return [Call(self.module, images, training, self._samples)]
        extent = list(map(min, images[0].shape[1:], self._task.windows))
        return [
            Call(self._averaged, [images[0].crop([0] * len(extent), extent)], False, sink=on_disk)
        ]

    def losses(self, batch: Batch, session: Session, following: Batch | None) -> Tensor:
        """The batch's one loss, repeated for each of its cases."""
        images, ahead = self._arguments(batch), self._arguments(following)
        output = session.run(self.module, images, backward_samples=self._samples, upcoming=ahead)
        require_finite(*output)
        return output[0].expand(len(batch.cases))

    def validate(
        self, batch: Batch, session: Session, following: Batch | None
    ) -> list[tuple[float, Record]]:
        task, images = self._task, self._arguments(batch)
        if task.validates_in_windows:
            options = Inference(windows=task.windows)
            mean = output_of(self._averaged, images[0], session, options, task.skips_blank_windows)
            loss, totals = session.run(self._of_mean, [AsFloats(mean), images[1]])
        else:
            loss, totals = session.run(self.module, images, upcoming=self._arguments(following))
        require_finite(loss, totals)
        return [(loss.item(), task.validation_record(batch.samples[0], totals.cpu().numpy()))]

    def as_module(self, batch: Batch) -> tuple[nn.Module, list[Image]]:
        return self.module, self._images(batch.samples[0])
