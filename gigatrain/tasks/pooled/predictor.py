"""Predicts a pooled task: a few numbers for a case, and a heatmap for each of its images."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from gigatrain.data.cases import Case
from gigatrain.data.inputs import PreparedImage
from gigatrain.engine import Session
from gigatrain.images.image import Image
from gigatrain.models.classifier import Classifier, Maps
from gigatrain.tasks.network import Network
from gigatrain.tasks.pooled import heatmaps
from gigatrain.tasks.pooled.aggregating import Member
from gigatrain.tasks.pooled.forward import Forward
from gigatrain.tasks.pooled.gradient_maps import gradient_maps
from gigatrain.tasks.pooled.heatmap_files import Heatmap
from gigatrain.tasks.prediction import Inference, Result, check_finite

if TYPE_CHECKING:
    from gigatrain.tasks.pooled.task import Pooled

log = logging.getLogger("gigatrain")


class PooledPredictor:
    has_values: ClassVar[bool] = True

    def __init__(self, task: "Pooled", network: Network, caches_features: bool) -> None:
        self.task, self.forward = task, Forward(task, network, caches_features)

    def predict(
        self,
        images: Sequence[PreparedImage],
        covariates: Sequence[str],
        session: Session,
        options: Inference,
        files: bool,
    ) -> Result:
        task, forward, classifier = self.task, self.forward, self.forward.classifier
        files = files and any(image.canvas for image in images)
        case = Case(0, tuple(one.input.files for one in images), covariates=tuple(covariates))
        compute = self._aggregated if forward.aggregation else self._weighted
        logits, maps = compute(images, case, session, files)
        check_finite(logits)
        record = task.record(logits)

        def logits_of(window: Image) -> Tensor:
            summary = forward.summary(session.run(forward.module, [window]))
            return forward.logits(forward.module, summary, [case])[0]

        drawn: list[Heatmap | None] = []
        if classifier and files:
            drawn = heatmaps.from_maps(task, classifier, images, maps, record)
        elif files and images[0].input.has_pixels:
            drawn = [heatmaps.from_windows(task, logits_of, image, record) for image in images]
        elif files:
            log.warning("%s gets no heatmap, which needs the built-in pooling.", images[0].name)
        hottest = max(filter(None, drawn), key=lambda one: one.main.known.max(), default=None)
        writers = [heatmap.write if heatmap else None for heatmap in drawn]
        return Result(task.predict(record), record, writers, hottest.pictures if hottest else None)

    def _weighted(
        self, images: Sequence[PreparedImage], case: Case, session: Session, with_maps: bool
    ) -> tuple[Tensor, list[Maps]]:
        """The logits, and any maps, of a network that pools each image alone."""
        forward, classifier = self.forward, self.forward.classifier
        maps = [_maps(classifier, image, session) for image in images if classifier and with_maps]
        rows = [one.summary for one in maps] or [self._summary(one, session) for one in images]
        return forward.logits(forward.module, torch.cat(rows), [case])[0], maps

    def _aggregated(
        self, images: Sequence[PreparedImage], case: Case, session: Session, with_maps: bool
    ) -> tuple[Tensor, list[Maps]]:
        forward, aggregation = self.forward, self.forward.aggregation
        assert aggregation
        inputs = ((forward.input(i.input.files, i.scaled, session)[1], i.scaled) for i in images)
        each = [aggregation.rows(Member(*pair), session) for pair in inputs]
        pooled = aggregation.pool(torch.cat(each), session)[0]
        check_finite(logits := forward.from_pooled(aggregation.network, pooled, [case])[0])
        return logits, gradient_maps(aggregation, images, each, session) if with_maps else []

    def _summary(self, image: PreparedImage, session: Session) -> Tensor:
        module, given = self.forward.input(image.input.files, image.scaled, session)
        return self.forward.summary(session.run(self.forward.summarizer(module), [given]))


def _maps(classifier: Classifier, image: PreparedImage, session: Session) -> Maps:
    """An image's maps, on the host so that a bag's earlier images use no GPU memory."""
    maps = session.run(classifier.maps, [image.normalized, heatmaps.cells_of(classifier, image)])
    return Maps._make(part.cpu() if isinstance(part, Tensor) else part for part in maps)
