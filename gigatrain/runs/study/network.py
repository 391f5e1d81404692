"""Builds the network and the objective of a run."""

import itertools
import logging
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from gigatrain.config.presets import find_preset
from gigatrain.config.schema import Config, Model
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.errors import Error
from gigatrain.models.build import Frozen, NetworkRequirements, build, is_stock
from gigatrain.models.encoders import CNN_PATCH
from gigatrain.models.layers import Repeated
from gigatrain.models.weights import refuse_misfit
from gigatrain.runs.study.study import Study
from gigatrain.tasks import Task

log = logging.getLogger("gigatrain")

_OTHER_SCALE = (
    1.25  # a patch that covers more or less than a preset's by this factor gets a warning
)


@dataclass
class Network:
    model: Model  # the config's, with what depends on the data filled in
    module: nn.Module  # what is saved, and predicts
    objective: nn.Module  # the module, with its loss and any other networks that are trained
    library: str | None  # of the backbone
    preprocessing: Preprocessing  # with the channels, mean and deviation that this network takes
    frozen: Frozen | None = None
    misfit: str | None = None  # as in `Built`

    @property
    def unstored(self) -> set[Tensor]:
        """The parameters that pretrained files hold, and that the run so leaves out."""
        return self.frozen.parameters if self.frozen else set()


def network_need(task: Task, preprocessing: Preprocessing) -> NetworkRequirements:
    # Z-scores put the background's constant at another value in each image.
    skipped = None if any(r.statistics for r in preprocessing.rules) else preprocessing.background
    constant = skipped.constant if skipped else None
    shape = preprocessing.channels, task.outputs, preprocessing.rank, task.per_pixel
    need = NetworkRequirements(
        *shape, preprocessing.usual_spacing, constant, preprocessing.normalisation
    )
    return replace(need, covariates=sum(covariate.width for covariate in task.used_covariates))


def make_network(
    config: Config, task: Task, preprocessing: Preprocessing, weights: bool
) -> Network:
    """Without `weights`, no pretrained weights are read."""
    model, defaults = config.model.model_copy(), task.defaults(config)
    if task.per_pixel and not model.norm:
        instance = preprocessing.rank in defaults.instance_norm_ranks and not config.data.crop
        model.norm = "instance" if instance else "none"
    model.args = {**defaults.model_args, **model.args}
    torch.manual_seed(config.train.seed)
    need = replace(network_need(task, preprocessing), batches=config.batch_size > 1, is_new=True)
    if config.data.patches and not config.data.features:
        if need.rank != 2:
            raise Error("data.patches is for 2D images. For volumes, set data.crop.")
        need = replace(need, patch=CNN_PATCH)
    built = build(model, need, weights)
    mean, std = ((0,), (1,)) if config.data.features else built.statistics
    if not config.data.features:
        usual = zip(itertools.cycle(preprocessing.rules), zip(mean, std, strict=True))
        each = (rule.statistics or defaults.mean_and_std or own for rule, own in usual)
        mean, std = zip(*each, strict=True)
    preprocessing = preprocessing.model_copy(
        update={"channels": built.channels, "mean": mean, "std": std}
    )

    def make(channels: int, outputs: int) -> nn.Module:
        other = build(model, replace(need, channels=channels, outputs=outputs), weights)
        repeated = nn.Sequential(Repeated(other.channels), other.module)
        return other.module if other.channels == channels else repeated

    objective = task.objective(built.module, make, config, preprocessing)
    stored = model.model_copy(update=built.offline)
    return Network(
        stored, built.module, objective, built.library, preprocessing, built.frozen, built.misfit
    )


def with_network(config: Config, study: Study, weights: bool) -> tuple[Study, Network]:
    """The network for a study, and the study with that network's preprocessing."""
    network = make_network(config, study.task, study.preprocessing, weights)
    return replace(study, preprocessing=network.preprocessing, patch=network.model.patch), network


def try_network(config: Config, study: Study) -> None:
    """For `check`: build a network whose weights may not fit, and raise if they do not."""
    model = config.model
    if model.is_factory or (model.pretrained and not is_stock(model)):
        try:
            network = make_network(config, study.task, study.preprocessing, True)
        except Error as error:  # training may happen on another machine, which has the files
            log.warning("%s", error)
        else:
            refuse_misfit(network.misfit, model, model.name)


def warn_of_scale(model: Model, preprocessing: Preprocessing) -> None:
    """Warn if a preset's patches would show more or less tissue than it was trained on."""
    if (preset := find_preset(model.name)) and preprocessing.spacing:
        mpp, patch = 1000 * preprocessing.spacing[-1], model.patch or preset.patch
        ratio = mpp * patch / (preset.mpp * preset.patch)
        if max(ratio, 1 / ratio) > _OTHER_SCALE:
            log.warning(
                "%s expects patches of %d pixels at %g µm, and gets %d at %g µm. Unless you mean "
                "to change the magnification, leave out data.mpp and model.patch.",
                *(model.name, preset.patch, preset.mpp, patch, mpp),
            )
