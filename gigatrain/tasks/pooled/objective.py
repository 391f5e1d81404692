"""Trains a pooled network on one case at a time."""

import itertools
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from gigatrain.config.schema import Data
from gigatrain.data.cases import Case
from gigatrain.data.samples import Batch
from gigatrain.distributed.job import Job
from gigatrain.engine import Session
from gigatrain.failures import errors_naming
from gigatrain.features.vectors import Vectors
from gigatrain.images.image import Image
from gigatrain.models.classifier import Classifier
from gigatrain.tasks.network import Network
from gigatrain.tasks.objective import Call, Objective, require_finite
from gigatrain.tasks.pooled.forward import Forward
from gigatrain.tasks.pooled.records import PooledRecord
from gigatrain.tasks.pooled.replay import summaries

if TYPE_CHECKING:
    from gigatrain.tasks.pooled.task import Pooled

log = logging.getLogger("gigatrain")

_MEASURED_IMAGES = 32


class PooledObjective(Objective):
    def __init__(
        self, task: "Pooled", network: Network, data: Data, backward_samples: int | None
    ) -> None:
        self.module, self._task, self._patches = network.module, task, data.patches
        # Validation images never vary, so their features are cached in any case.
        self._validation = Forward(task, network, caches_features=True)
        varies = data.augment or data.crop
        self._training = Forward(task, network, False) if varies else self._validation
        self.caches_features = self._training.backbone is not None
        self.backbone = self._validation.backbone
        self._samples = None if self.caches_features else backward_samples
        if task.bags or self.backbone:  # a sum of gradients waits while further calls run
            self.reserved = sum(p.nbytes for p in self.module.parameters() if p.requires_grad)

    def calls(self, batch: Batch, training: bool, session: Session) -> list[Call]:
        forward, calls = self._training if training else self._validation, list[Call]()
        for image in map(forward.pixels, batch.samples[0].sources):
            module = forward.module
            if forward.backbone:
                encoding, vectors = forward.backbone.call(image, session)
                count = (
                    min(self._patches or vectors.count, vectors.count)
                    if training
                    else vectors.count
                )
                image = Vectors(image._name, count, vectors.width, len(image.shape) - 1)
                module, calls = forward.of_vectors, [*calls, encoding]
            call = Call(forward.summarizer(module), [image], training, self._samples)
            # The images of a bag first run without gradients, and again for backward.
            is_replayed = training and batch.samples[0].bag
            calls += [call._replace(gradients=False), call] if is_replayed else [call]
        return calls

    def _logits(
        self, batch: Batch, session: Session, following: Batch | None, training: bool
    ) -> Tensor:
        forward = self._training if training else self._validation
        (case,), (sample,) = batch.cases, batch.samples
        sources, numbers = sample.sources, itertools.count()
        order = sources * (2 if training and sample.bag else 1)
        after = [*order[1:], following.samples[0].sources[0] if following else None]

        def summarize(number: int) -> Tensor:
            module, image = forward.input(case.images[number], sources[number], session)
            if training and self._patches and module is not forward.module:
                assert isinstance(image, Vectors)
                if self._patches < image.count:  # the trainer seeds NumPy by the epoch and the case
                    image = image.drawn(
                        self._patches, np.random.default_rng(np.random.randint(2**31))
                    )
            done = next(numbers)
            # The next image's features may be in the cache, and then its pixels are not needed.
            ahead = (
                [forward.pixels(next_one)]
                if (next_one := after[done]) and not forward.backbone
                else []
            )
            output = session.run(
                forward.summarizer(module),
                [image],
                backward_samples=self._samples,
                upcoming=ahead,
                part=(done, len(order)),
            )
            return forward.summary(output)

        rows = summaries(self.module, summarize, len(sources))
        logits = forward.logits(self.module, rows, case.covariates)
        require_finite(logits)
        return logits

    def losses(self, batch: Batch, session: Session, following: Batch | None) -> Tensor:
        loss = self._task.loss(self._logits(batch, session, following, True), batch.cases[0])
        require_finite(loss)
        return loss[None]

    def validate(
        self, batch: Batch, session: Session, following: Batch | None
    ) -> tuple[float, PooledRecord]:
        logits = self._logits(batch, session, following, False)
        require_finite(loss := self._task.loss(logits, batch.cases[0]))
        return loss.item(), self._task.record(logits)

    def as_module(self, batch: Batch) -> tuple[nn.Module, list[Image]]:
        forward = self._training
        return _WithLoss(forward, batch.cases[0]), [forward.pixels(batch.samples[0].source)]

    def check_output(self, shapes: Sequence[tuple[int, ...]]) -> None:
        self._training.check_output(shapes)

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

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        forward, case = self._parts()
        summary = forward.summary(forward.summarizer(self.objective)(x))
        logits = forward.logits(self.objective, summary, case.covariates)
        return logits, forward.task.loss(logits, case)
