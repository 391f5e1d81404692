"""Logs what a run is about to do."""

import logging

from gigatrain.data.cases import parts_of
from gigatrain.engine.forecast import Forecast
from gigatrain.images.image import Image
from gigatrain.runs.processes.job import Job
from gigatrain.runs.study.study import Study, computed_pixels
from gigatrain.units import format_bytes, format_shape

log = logging.getLogger("gigatrain")


def log_summary(study: Study, largest: Image, forecast: Forecast, job: Job) -> None:
    training, validation = map(study.dataset.of_split, ("train", "val"))
    log.info("Training images: %s", study.count("train"))
    log.info("Validation images: %s", study.count("val"))
    if not validation:
        log.warning("No patient can be spared for validation, so the last epoch is kept.")
    if study.task.per_pixel and study.task.classes:
        log.info("Classes: %s", ", ".join(study.task.classes))
    if covariates := study.task.used_covariates:
        log.info("Covariates: %s", ", ".join(map(str, covariates)))
    parts = parts_of(training + validation)
    images = [study.sample(part).source.image for part in parts]
    if spacing := study.preprocessing.spacing:
        factor, unit = (1000, "µm") if study.preprocessing.kind == "slide" else (1, "mm")
        log.info("Resolution: %s %s a pixel", "×".join(f"{s * factor:.3g}" for s in spacing), unit)
    if detector := study.preprocessing.background:
        kept = sum(map(computed_pixels, images)) / sum(map(study.pixels, parts))
        log.info(
            "Background (%s) is skipped; %.0f%% of the pixels are kept", detector.kind, 100 * kept
        )
    way, reserved = "so it runs whole", forecast.budget.taken
    if plan := forecast.plan:
        tiles = sum(sweep.tiles for sweep in plan.sweeps)
        way = f"and takes {format_bytes(plan.device_bytes + reserved)} in {tiles} tiles"
    need, size = format_bytes(forecast.untiled.total + reserved), format_shape(largest.shape[1:])
    log.info("The largest (%s) needs %s untiled, %s, on %s", size, need, way, job.device.type)
    for sample in plan.samples.values() if plan else ():
        log.info("Its backward pass runs on about %d of %d cells", sample.drawn, sample.cells.tiles)
    if job.world.size > 1:
        log.info("%d devices, %d to an image", job.world.size, job.team.size)
