"""Masks or boxes in a task that pools. A segmentation task reads them, and names their classes."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from gigatrain.config.schema import Data, Translation
from gigatrain.config.spec import RunSpec
from gigatrain.data.cases import Case, parts_of
from gigatrain.data.columns import TaskColumns
from gigatrain.data.dataset import Dataset
from gigatrain.data.inputs import Input
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.data.samples import Sample
from gigatrain.errors import Error
from gigatrain.images.masks.labels import IGNORED
from gigatrain.images.views.masked import masked_like
from gigatrain.tasks.segmentation.task import Segmentation

log = logging.getLogger("gigatrain")


def with_evidence_columns(columns: TaskColumns, data: Data) -> TaskColumns:
    if not (data.mask or data.boxes):
        return columns
    masks = Segmentation.columns("segmentation", data, Translation())
    files = {key: getattr(masks, key) for key in ("files", "optional_files", "class_masks")}
    return replace(columns, annotations="evidence", **files)


def mask_settings(data: Data) -> Data:
    """The settings as a segmentation of the same masks or boxes would have them."""
    return data.model_copy(update={"labels": data.mask_labels})


@contextmanager
def naming_mask_labels() -> Iterator[None]:
    """Make the errors of a segmentation name the key that a pooled task has for its classes."""
    try:
        yield
    except Error as error:
        raise Error(str(error).replace("data.labels", "data.mask_labels")) from None


def annotated_images(dataset: Dataset) -> Dataset:
    """The images that have masks or boxes, or are known to have no finding, each as a case."""
    return dataset.subset(lambda cases: [c for c in parts_of(cases) if c.only_image.is_annotated])


def evidence_task(
    spec: RunSpec, dataset: Dataset, preprocessing: Preprocessing
) -> Segmentation | None:
    """The task of the dense head, or None if the run is to have none."""
    data, annotated = spec.data, annotated_images(dataset)
    if not (data.mask or data.boxes) or not spec.train.mask_weight:
        return None
    if not (training := annotated.of_split("train")):
        problem = f"{data.table}: no training image has {'boxes' if data.boxes else 'a mask'}."
        if data.mask == "mask":  # which the config.yaml of an earlier version's run lists
            log.warning("%s So data.mask trains nothing. Correct it, or leave it out.", problem)
            return None
        raise Error(
            f"{problem} Check data.{'boxes' if data.boxes else 'mask'}. If they are only for "
            "scoring heatmaps, set train.mask_weight: 0."
        )
    if spec.model.is_whole_network:
        raise Error(
            "Training on masks or boxes needs the backbone's feature map. Give a factory for the "
            "backbone alone, as model.backbone; or set train.mask_weight: 0."
        )
    if dataset.job.leads:
        total = len(parts_of(dataset.of_split("train")))
        rest = " The others count as not annotated, and train only the label." * (
            len(training) < total
        )
        log.info("%d of %d training images also train a dense head.%s", len(training), total, rest)
    with naming_mask_labels():
        as_segmentation = spec.model_copy(update={"data": mask_settings(data)})
        return Segmentation.from_data(as_segmentation, annotated, preprocessing)


def with_evidence(
    sample: Sample, task: Segmentation, opened: Input, preprocessing: Preprocessing
) -> Sample:
    """The sample with its labels. They leave its pixels as they are, as prediction has none."""
    with naming_mask_labels():
        labels, placed = task.labels_of(opened, preprocessing, preprocessing.spacing)
    seen = masked_like(sample.source.image, labels, IGNORED)
    return Sample(replace(sample.source, evidence=seen), shapes=placed.shapes() if placed else None)


def warn_of_evidence(
    task: Segmentation,
    dataset: Dataset,
    preprocessing: Preprocessing,
    sample_of: Callable[[Case], Sample],
    thorough: bool,
) -> None:
    """Warn of classes that the training images lose in resampling."""

    def with_labels(case: Case) -> Sample:
        return replace(sample := sample_of(case), labels=sample.source.evidence)

    training = annotated_images(dataset).subset(lambda own: [c for c in own if c.split == "train"])
    task.warn(training, preprocessing, with_labels, thorough)
