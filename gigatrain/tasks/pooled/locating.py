"""Scores where a pooled model sees its findings: its heatmaps, and any dense head's masks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gigatrain.config.schema import Data, Translation
from gigatrain.data.cases import Case
from gigatrain.data.inputs import PreparedImage
from gigatrain.engine import scratch_folder
from gigatrain.images.image import Cropped, Image
from gigatrain.images.masks.boxes import UNNAMED
from gigatrain.images.masks.findings import Findings
from gigatrain.images.masks.labels import IGNORED, Relabelled, label_counts
from gigatrain.images.masks.layers import ClassNumbers
from gigatrain.images.masks.matching import Hits, Shapes, match
from gigatrain.images.storage.arrays import InMemory
from gigatrain.images.views.spatial import Resampled
from gigatrain.tasks.charts import Chart, ConfusionMatrix
from gigatrain.tasks.lesions import FrocChart, lesion_metrics
from gigatrain.tasks.pooled.evidence import mask_settings, naming_mask_labels
from gigatrain.tasks.pooled.heatmap_files import Heatmap
from gigatrain.tasks.pooled.predictor import PooledResult
from gigatrain.tasks.prediction import Inference, Result
from gigatrain.tasks.records import mean_of_known
from gigatrain.tasks.segmentation import ranking
from gigatrain.tasks.segmentation.channels import Independent
from gigatrain.tasks.segmentation.classes import BACKGROUND, class_file_meanings
from gigatrain.tasks.segmentation.metrics import MaskRecord
from gigatrain.tasks.segmentation.task import Segmentation

_HEATMAP = "heatmap"
_ANY_CLASS = {number: min(number, 1) for number in range(IGNORED)} | {IGNORED: IGNORED}


class Located(NamedTuple):
    """The record of one annotated image."""

    levels: np.ndarray  # the heatmap's `histograms`
    hits: Hits  # of the heatmap's findings
    peak: float  # 1 if its hottest cell holds a pixel of a finding, or 0; NaN without findings
    head: MaskRecord | None


class Locator:
    """Makes the records of annotated images, for the table that `data` describes."""

    def __init__(self, head: Segmentation | None, data: Data) -> None:
        settings, self._has_head = mask_settings(data), head is not None
        with naming_mask_labels():
            self._task = head.for_table(settings, Translation()) if head else _any_finding(settings)

    def scorer(
        self, case: Case, images: Sequence[PreparedImage]
    ) -> Callable[[Result, Inference], list[Located]]:
        """A function from a result with files to its records. Raises if a mask cannot be read."""
        with naming_mask_labels():
            each = {
                number: self._image_scorer(part, image)
                for number, (part, image) in enumerate(zip(case.parts, images, strict=True))
                if part.only_image.is_annotated
            }

        def score(result: Result, options: Inference) -> list[Located]:
            assert isinstance(result, PooledResult)
            with naming_mask_labels():
                return [own(result, number, options) for number, own in each.items()]

        return score

    def _image_scorer(
        self, case: Case, image: PreparedImage
    ) -> Callable[[PooledResult, int, Inference], Located]:
        if not self._has_head and (path := case.only_image.mask):
            files = replace(case.only_image, mask=None, class_masks=((UNNAMED, path),))
            image = replace(image, input=image.input.with_files(files))
        labels, shapes = self._task.stored_truth(image)
        truth = Relabelled(ClassNumbers(labels), _ANY_CLASS)
        of_head = self._task.scorer(case, [image]) if self._has_head else None

        def score(result: PooledResult, number: int, options: Inference) -> Located:
            heatmap = result.heatmaps[number]
            assert heatmap, "every image with pixels has one"
            head = of_head(result.dense[number], options) if of_head else None
            return Located(*_measure(heatmap, truth, shapes), head)

        return score


def _any_finding(data: Data) -> Segmentation:
    """A task that reads all that is marked in a mask, and every box, as a finding."""
    names = list(data.mask) if isinstance(data.mask, dict) else [UNNAMED]
    task = Segmentation(classes=[BACKGROUND, *names], independent=True, **class_file_meanings(data))
    return task.model_copy(update={"box_numbers": {"*": 1} | task.numbers})


def _measure(
    heatmap: Heatmap, truth: Image, shapes: Shapes | None
) -> tuple[np.ndarray, Hits, float]:
    """Compare a heatmap with the findings of all classes, on the grid of `pyramid.view(None)`."""
    opened, cells = heatmap.opened, _as_scores(heatmap)
    view, pyramid = opened.scaled.image, opened.pyramid
    steps = np.divide(heatmap.covered, view.shape[1:]).tolist()
    scores: Image = Resampled(InMemory(cells[None]), view.shape[1:], steps, nearest=True)
    scores = scores.flip(-1) if opened.scaled.mirrored else scores
    stored = pyramid.oriented(ranking.at_stored_size(scores, opened, False))
    levels = ranking.histograms(stored, truth, Independent(1))

    factors, folder = pyramid.grid(opened.preprocessing.spacing)[1], scratch_folder(None)
    findings = Findings.above(_HEATMAP, scores, steps=factors, folder=folder)
    hits = match(findings, truth if shapes is None else _without_classes(shapes), folder)[_HEATMAP]

    if not levels[0, 1].any():
        return levels, hits, math.nan
    low, high = heatmap.boxes(np.array([np.unravel_index(cells.argmax(), cells.shape)]))
    start = np.minimum(np.rint(low[0] * factors), np.subtract(truth.shape[1:], 1))
    stop = np.rint(high[0] * factors).clip(start + 1, truth.shape[1:])
    under = Cropped(truth, tuple((int(a), int(b)) for a, b in zip(start, stop, strict=True)))
    return levels, hits, float(1 in label_counts(under))


def _as_scores(heatmap: Heatmap) -> np.ndarray:
    """The main layer from 0 to 1, in its own order. Above 0.5 is what the preview shows."""
    layer = heatmap.main
    if layer.name == "attention":  # which has no upper limit
        roots = np.sqrt(layer.values)
        scores = roots / (1 + roots)
    else:
        low, high = layer.scale.limits
        scores = (layer.values - low) / max(high - low, 1e-12)
    return np.nan_to_num(scores).clip(0, 1).astype(np.float32)


def _without_classes(shapes: Shapes) -> Shapes:
    """The shapes as lesions of one class. A box that has several classes counts once."""
    outlines = np.column_stack([shapes.centres, shapes.radii, shapes.round])
    return shapes.select(np.unique(outlines, axis=0, return_index=True)[1]).as_one_class()


@dataclass
class LocatedScores:
    """The metrics of `Located` records. Each annotated image counts as a case."""

    head: Segmentation | None
    example: Located  # any record, so that a set of cases that has none gets the same metrics

    @cached_property
    def _undefined(self) -> dict[str, float]:
        return dict.fromkeys(self.metrics([self.example]), math.nan)

    def _heads(self, records: Sequence[Located]) -> list[MaskRecord]:
        return [record.head for record in records if record.head]

    def metrics(self, records: Sequence[Located]) -> dict[str, float]:
        if not records:
            return self._undefined
        levels = sum(record.levels.astype(np.int64) for record in records)
        metrics = {
            "heatmap_peak_hit": mean_of_known([record.peak for record in records]),
            "heatmap_aupr": ranking.average_precision(np.asarray(levels)).item(),
            "heatmap_froc": lesion_metrics([{_HEATMAP: r.hits} for r in records])["froc"].item(),
        }
        return (self.head.metrics((), self._heads(records), True) if self.head else {}) | metrics

    def cells(self, records: Sequence[Located]) -> dict[str, Any]:
        """The cells of a case's row. They are empty if it is not annotated."""
        names = (name for name in self._undefined if "froc" not in name.split("_")[:2])
        metrics = self.metrics(records)
        return {name: metrics[name] if records else "" for name in names}

    def charts(self, records: Sequence[Located]) -> list[Chart | ConfusionMatrix]:
        heatmaps = FrocChart(
            [{_HEATMAP: record.hits} for record in records], "FROC of the heatmaps"
        )
        return [*(self.head.charts((), self._heads(records), True) if self.head else ()), heatmaps]

    def note(self, count: int, total: int) -> str:
        which = "The dense head and the heatmaps are" if self.head else "The heatmaps are"
        rest = " The others are not annotated, and are not taken to be normal." * (count < total)
        return f"{which} scored on the {count} of {total} images with masks or boxes.{rest}"
