"""Decides whether a network that is trained on crops predicts in sliding windows."""

import logging
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from gigatrain.config.schema import Config
from gigatrain.engine.capture.capture import capture
from gigatrain.engine.forecast import statistics
from gigatrain.engine.ir.inputs import find_arguments
from gigatrain.errors import UnsupportedModel
from gigatrain.images.storage.arrays import InMemory
from gigatrain.runs.failures import errors_naming
from gigatrain.runs.study.study import Study
from gigatrain.units import format_shape

log = logging.getLogger("gigatrain")


def with_windows(config: Config, study: Study, module: nn.Module) -> Study:
    """The study of a new run, whose task has `windows` if its network needs them.

    A statistic of the whole input, such as InstanceNorm's, is another in a whole image than in the
    crops that the network has learnt from. Windows of the crops' size keep it as it was.
    """
    crop = study.augmenter(config).crop
    if not (study.task.per_pixel and crop):
        return study
    with errors_naming(f"A crop of {format_shape(crop)}"):
        if is_local(module, (study.preprocessing.channels, *crop)):
            return study
    log.info(
        "The network depends on all of its input, so it predicts in windows of %s, like its crops",
        format_shape(crop),
    )
    return replace(study, task=study.task.model_copy(update={"windows": crop}))


@torch.no_grad()
def is_local(module: nn.Module, shape: tuple[int, ...]) -> bool:
    """Whether the network, in eval mode, is known to take no statistic of its whole input."""
    image = InMemory(np.broadcast_to(np.float32(0), shape))
    try:
        graph = capture(module.eval(), find_arguments(module, [image], {})).graph
    except UnsupportedModel:
        return False
    return not statistics(graph)
