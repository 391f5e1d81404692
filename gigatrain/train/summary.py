"""What a run is about to do, and what a reader must know of how it ended."""

import logging

from gigatrain.data.cases import parts_of
from gigatrain.data.resolution import format_spacing
from gigatrain.data.samples import computed_pixels
from gigatrain.distributed.job import Job
from gigatrain.report.epochs import still_improving
from gigatrain.report.plan import Report
from gigatrain.store.checkpoint import Position
from gigatrain.tasks import Task
from gigatrain.train.step import Step
from gigatrain.units import format_bytes, format_shape

log = logging.getLogger("gigatrain")


def log_summary(step: Step, largest: Report, job: Job) -> None:
    study = step.study
    training, validation = map(study.dataset.of_split, ("train", "val"))
    log.info("Training images: %s", study.count("train"))
    log.info("Validation images: %s", study.count("val"))
    if not validation:
        log.warning("There are too few patients for validation, so the last epoch is kept.")
    if study.task.outputs.dense and study.task.classes:
        log.info("Classes: %s", ", ".join(study.task.classes))
    if covariates := study.task.used_covariates:
        log.info("Covariates: %s", ", ".join(map(str, covariates)))
    parts = parts_of(training + validation)
    images = [study.sample(part).source.image for part in parts]
    if spacing := study.preprocessing.millimetres:
        unit = "µm" if study.preprocessing.kind == "slide" else "mm"
        log.info("Resolution: %s %s a pixel", format_spacing(spacing, unit), unit)
    if scale := study.preprocessing.scale:
        log.info("Images are read at %g of their stored size", scale)
    if detector := study.preprocessing.background:
        kept = sum(map(computed_pixels, images)) / sum(map(study.pixels, parts))
        log.info(
            "Background (%s) is skipped; %.0f%% of the pixels are kept", detector.kind, 100 * kept
        )
    if (backbone := getattr(step.objective, "backbone", None)) and step.objective.caches_features:
        log.info(
            "The backbone is frozen, so features are computed once, without augmentation. "
            "Up to %s of them are kept in %s",
            format_bytes(backbone.cache.limit),
            backbone.cache.folder,
        )
    elif backbone:
        log.warning(
            "The backbone is frozen, but data.augment or data.crop changes the training "
            "images, so their features are computed in every epoch. Leave those keys out to "
            "compute them once."
        )
    way, need = "so it runs whole", format_bytes(largest["untiled_bytes"])
    if tiles := sum(sweep["tiles"] for sweep in largest["sweeps"]):
        way = f"and takes {format_bytes(largest['device_bytes'])} in {tiles} tiles"
    size = format_shape(largest["size"])
    log.info("The largest (%s) needs %s untiled, %s, on %s", size, need, way, job.device.type)
    for sample in largest["sampled"]:
        log.info("Its backward pass runs on about %(drawn)d of %(cells)d cells", sample)
    if job.world.size > 1:
        log.info("%d devices, %d to an image", job.world.size, job.team.size)


def closing_notes(task: Task, position: Position) -> list[str]:
    """Notes on a finished run's length: whether it was shortened, or was still improving."""
    notes, short = [], position.shortening
    if short and short.end < short.epochs:
        notes.append(
            f"train.hours shortened the run from {short.epochs} to {short.end:.3g} epochs."
        )
    if still_improving(task, position.history):
        key = "train.hours" if notes else "train.epochs"
        notes.append(
            f"Validation was still improving at the end. A run with more {key} may do better."
        )
    return notes
