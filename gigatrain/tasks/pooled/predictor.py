"""Predicts a pooled task: a few numbers for a case, and a heatmap for each of its images."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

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
from gigatrain.tasks.prediction import Inference, Result, Writer, check_finite
from gigatrain.tasks.segmentation.predictor import MaskPredictor

if TYPE_CHECKING:
    from gigatrain.tasks.pooled.task import Pooled

log = logging.getLogger("gigatrain")


_MASK_PREVIEW = "mask_preview.png"


@dataclass(frozen=True)
class PooledResult(Result):
    """A result with what each image's files show. Both lists are empty without files."""

    heatmaps: Sequence[Heatmap | None] = ()
    dense: Sequence[Result] = ()  # of the dense head, if the network has one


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
        logits, maps, probabilities = compute(images, case, session, files)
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
        writers: list[Writer | None] = [heatmap.write if heatmap else None for heatmap in drawn]
        dense = []
        for number, own in enumerate(probabilities):
            assert task.evidence
            masks = MaskPredictor(task.evidence, forward.module)
            dense.append(masks.from_probabilities(images[number], own, options))
            writers[number] = partial(_write_both, dense[-1], writers[number])
        prediction = replace(task.predict(record), dense=[one.prediction for one in dense])
        pictures = hottest.pictures if hottest else None
        return PooledResult(prediction, record, writers, pictures, heatmaps=drawn, dense=dense)

    def _weighted(
        self, images: Sequence[PreparedImage], case: Case, session: Session, with_maps: bool
    ) -> tuple[Tensor, list[Maps], list[Image]]:
        """The logits, any maps and any dense probabilities, if each image is pooled alone."""
        forward, classifier = self.forward, self.forward.classifier
        both = [self._maps(classifier, one, session) for one in images if classifier and with_maps]
        maps, probabilities = [own for own, _ in both], [own for _, own in both if own]
        rows = [one.summary for one in maps] or [self._summary(one, session) for one in images]
        return forward.logits(forward.module, torch.cat(rows), [case])[0], maps, probabilities

    def _aggregated(
        self, images: Sequence[PreparedImage], case: Case, session: Session, with_maps: bool
    ) -> tuple[Tensor, list[Maps], list[Image]]:
        forward, aggregation = self.forward, self.forward.aggregation
        assert aggregation
        inputs = ((forward.input(i.input.files, i.scaled, session)[1], i.scaled) for i in images)
        has_dense = with_maps and forward.joint
        both = [aggregation.rows_and_probabilities(one, session) for one in images if has_dense]
        each = [rows for rows, _ in both] or [aggregation.rows(Member(*p), session) for p in inputs]
        pooled = aggregation.pool(torch.cat(each), session)[0]
        check_finite(logits := forward.from_pooled(aggregation.network, pooled, [case])[0])
        maps = gradient_maps(aggregation, images, each, session) if with_maps else []
        return logits, maps, [probabilities for _, probabilities in both]

    def _summary(self, image: PreparedImage, session: Session) -> Tensor:
        module, given = self.forward.input(image.input.files, image.scaled, session)
        return self.forward.summary(session.run(self.forward.summarizer(module), [given]))

    def _maps(
        self, classifier: Classifier, image: PreparedImage, session: Session
    ) -> tuple[Maps, Image | None]:
        """An image's maps, and any dense head's probabilities from the same pass."""
        arguments = [image.normalized, heatmaps.cells_of(classifier, image)]
        if joint := self.forward.joint:
            maps, probabilities = joint.predict(joint.maps_and_cells, arguments, image, session)
        else:
            maps, probabilities = session.run(classifier.maps, arguments), None
        return Maps._make(map(_on_host, maps)), probabilities


def _on_host(part: Any) -> Any:
    """A part of `Maps` in RAM, so that a bag's earlier images use no GPU memory."""
    if isinstance(part, Image):  # it went to disk with the dense head's output
        return torch.from_numpy(part[:])[None]
    return part.cpu() if isinstance(part, Tensor) else part


def _write_both(dense: Result, write_heatmap: Writer | None, folder: Path) -> None:
    (write_mask,) = dense.writers
    assert write_mask and write_heatmap
    write_mask(folder)
    (folder / "preview.png").replace(folder / _MASK_PREVIEW)
    write_heatmap(folder)
