"""Trains a pooled network."""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from gigatrain.config.schema import Data
from gigatrain.data.cases import Case, ImageFiles
from gigatrain.data.samples import AsFloats, Batch, BatchOfImages, ScaledImage
from gigatrain.distributed.job import Job
from gigatrain.engine import Session
from gigatrain.failures import errors_naming
from gigatrain.features.vectors import Padded, Vectors
from gigatrain.images.image import Image
from gigatrain.models.aggregator import Aggregated
from gigatrain.models.classifier import Classifier
from gigatrain.tasks.network import Network
from gigatrain.tasks.objective import Call, Objective, require_finite
from gigatrain.tasks.pooled.aggregating import Member
from gigatrain.tasks.pooled.forward import Forward
from gigatrain.tasks.pooled.joint import Joint, with_dense_losses
from gigatrain.tasks.pooled.replay import summaries
from gigatrain.tasks.records import Record

if TYPE_CHECKING:
    from gigatrain.tasks.pooled.task import Pooled

log = logging.getLogger("gigatrain")

_MEASURED_IMAGES = 32
_PADDED_VALUES = 2**23  # in one call on the vectors of several images


def _few_at_a_time(images: Sequence[Vectors]) -> Iterator[list[Vectors]]:
    some: list[Vectors] = []
    for image in images:
        longest = max(one.count for one in (*some, image))
        if some and (len(some) + 1) * longest * image.width > _PADDED_VALUES:
            yield some
            some = []
        some.append(image)
    yield some


def _members(
    batch: Batch, inputs: Sequence[tuple[nn.Module, Image]], training: bool
) -> list[list[Member]]:
    """The inputs of a batch's images, case by case."""
    images = (image for _, image in inputs)
    return [
        [Member(next(images), source, training) for source in one.sources] for one in batch.samples
    ]


class PooledObjective(Objective):
    def __init__(
        self,
        task: "Pooled",
        network: Network,
        data: Data,
        backward_samples: int | None,
        batch_size: int,
        mask_weight: float = 1,
    ) -> None:
        self.module, self._task, self._patches = network.module, task, data.patches
        self._mask_weight = mask_weight
        # Validation images never vary, so their features are cached in any case.
        self._validation = Forward(task, network, caches_features=True)
        varies = data.augment or data.crop
        self._training = Forward(task, network, False) if varies else self._validation
        self.caches_features = self._training.backbone is not None
        self.backbone = self._validation.backbone
        self._samples = None if self.caches_features else backward_samples
        if (
            task.bags or self.backbone or batch_size > 1
        ):  # a sum of gradients waits while further calls run
            self.reserved = sum(p.nbytes for p in self.module.parameters() if p.requires_grad)

    @property
    def unaugmented(self) -> Forward:
        """The forward pass for unaugmented images, whose features are cached."""
        return self._validation

    def _calls(
        self, inputs: Sequence[tuple[nn.Module, Image]], batch: Batch, training: bool
    ) -> list[Call]:
        """The calls that summarise a batch's images in turn, each with its network.

        The pixels of several cases share one call, as BatchNorm needs. Vectors share calls while
        they are few, which only saves time. No budget has a say in either.
        """
        summarizer, calls = Forward.summarizer, list[tuple[Callable, Image]]()
        cases = len(batch.cases)
        for module, pairs in itertools.groupby(inputs, lambda pair: pair[0]):
            images = [image for _, image in pairs]
            vectors = [image for image in images if isinstance(image, Vectors)]
            if cases > 1 and vectors and isinstance(module, Classifier):
                calls += [
                    (module.summarize_padded, Padded(some))
                    if some[1:]
                    else (module.summarize, some[0])
                    for some in _few_at_a_time(vectors)
                ]
            elif cases > 1 and not vectors and not self.caches_features:
                calls.append((summarizer(module), BatchOfImages(images)))
            else:
                calls += [(summarizer(module), image) for image in images]
        plain = [Call(function, [image], training, self._samples) for function, image in calls]
        if training and (joint := self._training.joint):
            return joint.with_labels(plain, [one for own in batch.samples for one in own.sources])
        return plain

    def calls(self, batch: Batch, training: bool, session: Session) -> list[Call]:
        forward, encodings = self._training if training else self._validation, []
        inputs: list[tuple[nn.Module, Image]] = []
        for source in (source for one in batch.samples for source in one.sources):
            image = forward.pixels(source)
            if not forward.backbone or (training and source.evidence):
                inputs.append((forward.module, image))
                continue
            encoding, vectors = forward.backbone.call(image, session)
            count = (
                min(self._patches, vectors.count) if training and self._patches else vectors.count
            )
            encodings.append(encoding)
            inputs.append(
                (
                    forward.of_vectors,
                    Vectors(image._name, count, vectors.width, len(image.shape) - 1),
                )
            )
        if forward.aggregation:
            with torch.set_grad_enabled(training):
                members = _members(batch, inputs, training)
                return encodings + forward.aggregation.calls(members, session, self._samples)
        calls = self._calls(inputs, batch, training)
        # Several calls first run without gradients, and again for backward.
        first = [call._replace(gradients=False) for call in calls if training and calls[1:]]
        return [*encodings, *first, *calls]

    def _input(
        self, files: ImageFiles, source: ScaledImage, session: Session, training: bool
    ) -> tuple[nn.Module, Image]:
        forward = self._training if training else self._validation
        if training and source.evidence:  # the dense head needs the map, and not bare vectors
            return forward.module, forward.pixels(source)
        module, image = forward.input(files, source, session)
        draws = training and module is not forward.module and isinstance(image, Vectors)
        if draws and isinstance(image, Vectors) and self._patches and self._patches < image.count:
            # The trainer seeds NumPy by the epoch and the case.
            image = image.drawn(self._patches, np.random.default_rng(np.random.randint(2**31)))
        return module, image

    def _logits(
        self, batch: Batch, session: Session, following: Batch | None, training: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Each case's logits, and the sum of its images' dense losses if it trains a dense head."""
        forward, numbers = self._training if training else self._validation, itertools.count()
        inputs = [
            self._input(files, source, session, training)
            for case, sample in zip(batch.cases, batch.samples, strict=True)
            for files, source in zip(case.images, sample.sources, strict=True)
        ]
        # The next image's features may be in the cache, and then its pixels are not needed.
        reads_ahead = following and len(following.cases) == 1 and not forward.backbone
        last = (
            [forward.pixels(following.samples[0].sources[0])] if following and reads_ahead else []
        )
        has_dense, dense = training and forward.joint, None  # its losses are a last column
        if aggregation := forward.aggregation:
            members = _members(batch, inputs, training)
            pooled = aggregation.pooled(members, session, self._samples, last)
            if has_dense:
                pooled, dense = pooled[:, :-1], pooled[:, -1]
            require_finite(logits := forward.from_pooled(aggregation.network, pooled, batch.cases))
            return logits, dense
        calls = self._calls(inputs, batch, training)
        order = [call.images for call in calls] * (2 if training and calls[1:] else 1)

        def summarize(number: int) -> Tensor:
            call, done = calls[number], next(numbers)
            output, losses = with_dense_losses(
                call, session, upcoming=[*order, last][done + 1], part=(done, len(order))
            )
            rows = forward.summary(output, call.batch)
            return torch.cat([rows, losses.to(rows)[:, None]], 1) if has_dense else rows

        rows = summaries(self.module, summarize, len(calls))
        if has_dense:
            each = rows[:, -1].split([len(case.images) for case in batch.cases])
            rows, dense = rows[:, :-1], torch.stack([losses.sum() for losses in each])
        require_finite(logits := forward.logits(self.module, rows, batch.cases))
        return logits, dense

    def losses(self, batch: Batch, session: Session, following: Batch | None) -> Tensor:
        """Each case's loss: that of its label, plus the mean dense loss of its annotated images."""
        logits, dense = self._logits(batch, session, following, True)
        losses = self._task.losses(logits, batch.cases)
        if dense is not None:
            counts = [sum(bool(one.evidence) for one in own.sources) for own in batch.samples]
            weights = [self._mask_weight / max(count, 1) for count in counts]
            losses = losses + dense.to(losses) * losses.new_tensor(weights)
        require_finite(losses)
        return losses

    def validate(
        self, batch: Batch, session: Session, following: Batch | None
    ) -> list[tuple[float, Record]]:
        logits = self._logits(batch, session, following, False)[0]
        # One at a time, so that a case's loss does not depend on the others in its batch.
        pairs = zip(logits.split(1), batch.cases, strict=True)
        require_finite(losses := torch.cat([self._task.losses(row, [case]) for row, case in pairs]))
        return list(zip(losses.tolist(), map(self._task.record, logits), strict=True))

    def as_module(self, batch: Batch) -> tuple[nn.Module, list[Image]]:
        forward, source = self._training, batch.samples[0].source
        labels = [AsFloats(seen)] if (seen := source.evidence_as_seen) else []
        return _WithLoss(forward, batch.cases[0].parts[0]), [forward.pixels(source), *labels]

    def check_output(self, shapes: Sequence[tuple[int, ...]], batch: int) -> None:
        self._training.check_output(shapes, batch)

    @torch.no_grad()
    def calibrate(self, batches: Sequence[Batch], session: Session, job: Job) -> None:
        """Fit `model.standardize`, unless a checkpoint or another run has given its statistics."""
        classifier = self._validation.classifier
        if not classifier or not classifier.standardize or classifier.standardize.fitted:
            return
        batches = batches[:: -(-len(batches) // _MEASURED_IMAGES)]
        log.info("Measuring the features of %d images", len(batches))
        classifier.eval()

        def moments(batch: Batch) -> Tensor:
            with errors_naming(batch.name):
                files, source = batch.cases[0].only_image, batch.samples[0].source
                module, image = self._validation.input(files, source, session)
                assert isinstance(module, Classifier)
                return session.run(module.moments, [image]).cpu()

        classifier.standardize.fit(torch.stack(job.map(moments, batches)).sum(0))


class _WithLoss(nn.Module):
    def __init__(self, forward: Forward, case: Case) -> None:
        super().__init__()
        self.objective, self._parts = forward.module, lambda: (forward, case)  # a copy shares these

    def forward(self, x: Tensor, labels: Tensor | None = None) -> tuple[Tensor, Tensor]:
        forward, case = self._parts()
        if labels is not None and forward.joint and isinstance(self.objective, Classifier):
            output, (dense,) = Joint(self.objective, forward.joint.channels).forward(x, labels)
        else:
            output, dense = forward.summarizer(self.objective)(x), 0
        if isinstance(self.objective, Aggregated):  # whose aggregator is never tiled
            vectors = output[..., : self.objective.width] * output[..., -1:]
            return output, vectors.square().mean() + dense
        logits = forward.logits(self.objective, forward.summary(output), [case])
        return logits, forward.task.losses(logits, [case])[0] + dense
