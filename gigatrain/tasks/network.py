"""Builds the network that a task and its preprocessing need."""

import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gigatrain.config.conditions import trains_on_vectors
from gigatrain.config.presets import find_preset
from gigatrain.config.schema import Model
from gigatrain.config.spec import RunSpec
from gigatrain.data.inputs import SOURCES
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.models.build import Frozen, NetworkRequirements, build
from gigatrain.models.classifier import Classifier
from gigatrain.models.encoders import CNN_PATCH
from gigatrain.models.layers import Repeated
from gigatrain.patchwise import Patchwise

log = logging.getLogger("gigatrain")

_OTHER_SCALE = 1.25  # a patch that differs from a preset's by this factor gets a warning


class Outputs(NamedTuple):
    channels: int  # or logits
    dense: bool = False  # whether it gives them for each pixel
    covariates: int = 0  # numbers that join the pooled vector
    bias: float | None = None  # that a new U-Net's logits start at
    dense_head: tuple[float, ...] = ()  # of a pooled network: the logits that it starts at


@dataclass
class Network:
    module: nn.Module  # what is saved, and predicts
    settings: Model  # as a run stores them, so that they rebuild it without a hub
    preprocessing: Preprocessing  # with the channels and the normalisation that it takes
    library: str | None = None  # of the backbone
    frozen: Frozen | None = None
    misfit: str | None = None  # as in `Built`
    # Builds another network like this one, given its input and output channels.
    make_another: Callable[[int, int], nn.Module] | None = None

    @property
    def unstored(self) -> set[Tensor]:
        """The parameters that pretrained files hold, and that the run so leaves out."""
        return self.frozen.parameters if self.frozen else set()


def requirements(outputs: Outputs, preprocessing: Preprocessing) -> NetworkRequirements:
    # Z-scores put the background's constant at another value in each image.
    skipped = None if any(r.statistics for r in preprocessing.rules) else preprocessing.background
    return NetworkRequirements(
        preprocessing.channels,
        outputs.channels,
        preprocessing.rank,
        outputs.dense,
        preprocessing.usual_spacing,
        skipped.constant if skipped else None,
        preprocessing.normalisation,
        covariates=outputs.covariates,
        bias=outputs.bias,
        dense_head=outputs.dense_head,
    )


def make_network(
    spec: RunSpec, outputs: Outputs, preprocessing: Preprocessing, weights: bool
) -> Network:
    """A network to train. Without `weights`, no pretrained weights are read."""
    model, has_pixels = spec.model, SOURCES[preprocessing.source].has_pixels
    required = replace(
        requirements(outputs, preprocessing),
        patch=CNN_PATCH if spec.data.patches and has_pixels else None,
        batches=spec.train.batch_size > 1 and not trains_on_vectors(spec),
        fits_heads="model.heads" not in spec.given,
        is_new=True,
    )
    torch.manual_seed(spec.train.seed)
    built = build(model, required, weights)
    mean, std = (0,), (1,)
    if has_pixels:
        usual = zip(itertools.cycle(preprocessing.rules), zip(*built.statistics, strict=True))
        each = (rule.statistics or spec.input_statistics or own for rule, own in usual)
        mean, std = zip(*each, strict=True)

    reading: dict[str, Any] = {"channels": built.channels, "mean": mean, "std": std}
    net = built.module
    if isinstance(net, Classifier) and isinstance(net.backbone, Patchwise) and net.foreground:
        reading["patches"] = preprocessing.patch_rule(net.backbone.size)

    def make_another(channels: int, count: int) -> nn.Module:
        other = build(model, replace(required, channels=channels, outputs=count), weights)
        repeated = nn.Sequential(Repeated(other.channels), other.module)
        return other.module if other.channels == channels else repeated

    return Network(
        built.module,
        model.model_copy(update=built.offline),
        preprocessing.model_copy(update=reading),
        built.library,
        built.frozen,
        built.misfit,
        make_another,
    )


def warn_of_scale(model: Model, preprocessing: Preprocessing) -> None:
    """Warn if a preset's patches would show more or less tissue than it was trained on."""
    if (preset := find_preset(model.name)) and preprocessing.millimetres:
        mpp, patch = 1000 * preprocessing.millimetres[-1], model.patch or preset.patch
        ratio = mpp * patch / (preset.mpp * preset.patch)
        if max(ratio, 1 / ratio) > _OTHER_SCALE:
            log.warning(
                "%s expects patches of %d pixels at %g µm, and gets %d at %g µm. Unless you mean "
                "to change the magnification, leave out data.mpp and model.patch.",
                *(model.name, preset.patch, preset.mpp, patch, mpp),
            )
