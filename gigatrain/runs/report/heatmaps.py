"""Heatmaps of the report's best and worst cases."""

import logging
from collections.abc import Sequence

import PIL.Image
import torch
from torch import nn

from gigatrain.data.cases import Case
from gigatrain.engine.backend import cards
from gigatrain.errors import Error
from gigatrain.runs.failures import errors_naming
from gigatrain.runs.processes.progress import Progress
from gigatrain.runs.study.scoring import Scorer
from gigatrain.tasks.base.prediction import OpenedImage
from gigatrain.text import printable

log = logging.getLogger("gigatrain")

SIDE = 220  # of a picture, in pixels
Pictures = list[tuple[str, PIL.Image.Image]]  # with captions


@torch.no_grad()
def heatmaps_of(cases: Sequence[Case], module: nn.Module, scorer: Scorer) -> dict[Case, Pictures]:
    """Within the budget of the scorer's run. All ranks call it."""
    study, job = scorer.study, scorer.job
    predictor = study.task.predictor(study.task)

    def pictures(number: int) -> Pictures:
        case, names = cases[number], [covariate.name for covariate in study.task.used_covariates]
        images = [
            OpenedImage(
                printable(part.paths[0].name),
                study.dataset.image(part),
                study.sample(part).source,
                study.preprocessing,
            )
            for part in case.parts
        ]
        try:
            with errors_naming(case.name):
                cells = dict(zip(names, case.covariates, strict=True))
                return predictor.pictures(module, scorer.stream, images, cells, SIDE)
        except Error as error:  # the model is complete without them
            if cards.failure_behind(error):
                raise
            log.warning("The report lacks a heatmap. %s", error)
            return []

    sizes = scorer.pixels(cases)
    with Progress(sum(sizes), job.leads) as progress:
        found = job.each(
            sizes,
            pictures,
            lambda done, work: progress.start(f"heatmap {done + 1}/{len(cases)}", work),
        )
    return {case: own for case, own in zip(cases, found, strict=True) if own}
