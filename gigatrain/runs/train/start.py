"""What a network takes from outside before its first step: another run's weights, statistics."""

import logging
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor, nn

from gigatrain.config.schema import Config
from gigatrain.data.cases import Case, parts_of
from gigatrain.engine.precision import autocast
from gigatrain.engine.runner import Runner
from gigatrain.errors import Error
from gigatrain.models.classifier import Classifier, Standardize
from gigatrain.models.tuning import transfer
from gigatrain.models.weights import refuse_misfit, stay_random
from gigatrain.runs.budgets import limits_of
from gigatrain.runs.failures import errors_naming
from gigatrain.runs.saved import folder
from gigatrain.runs.study.network import Network
from gigatrain.runs.study.scoring import Scorer
from gigatrain.runs.study.study import Study

log = logging.getLogger("gigatrain")

_MEASURED_IMAGES = 32


def start_from_run(config: Config, study: Study, network: Network) -> None:
    """Take the weights of `model.start_from`, if it is set."""
    if (run := config.model.start_from) is None:
        return
    card = folder.read_card(run)
    same_code = (card.model.name, card.model.args) == (config.model.name, config.model.args)
    result = transfer(folder.read_state(run, trust_code=same_code), network.module)
    if not result.taken:
        raise Error(f"model.start_from: no weight of {run} fits this network. Check model.name.")
    count = len(list(network.module.parameters()))
    refuse_misfit(stay_random(result.needed, count), config.model, f"model.start_from: {run}")
    network.unstored.difference_update(result.changed)
    log.info("Starting from %d tensors of %s", len(result.taken), run)
    if result.left:
        log.info("%d tensors are new, such as '%s'", len(result.left), result.left[0])
    elif card.classes != study.task.classes:
        log.info("Its last layer is taken too, though it gave %s", ", ".join(card.classes))
    for key in ("mean", "std", "spacing"):
        before, now = getattr(card.preprocessing, key), getattr(study.preprocessing, key)
        if before != now:
            log.warning("model.start_from: the images' %s was %s, and is %s.", key, before, now)


class _Moments(nn.Module):
    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, x: Tensor) -> Tensor:
        return Standardize.moments(*self.classifier.features(x))


@torch.no_grad()
def measure_features(
    config: Config, scorer: Scorer, module: nn.Module, cases: Sequence[Case]
) -> None:
    """For `model.standardize`, unless a checkpoint or another run has given the statistics."""
    if not isinstance(module, Classifier) or not module.standardize or module.standardize.fitted:
        return
    cases = parts_of(cases)
    cases, job = cases[:: -(-len(cases) // _MEASURED_IMAGES)], scorer.job
    log.info("Measuring the features of %d images", len(cases))
    module.eval()

    @cache
    def measuring(runner: Runner) -> Runner:
        assert isinstance(runner.module, Classifier)
        limits, reserved = limits_of(config.memory), runner.reserved
        return Runner(_Moments(runner.module).eval(), limits, job.team, reserved)

    def moments(number: int) -> Tensor:
        batch = scorer.study.whole(cases[number])
        with errors_naming(batch.name), autocast(job.device, scorer.dtype):
            runner, arguments = scorer.prepared(batch)
            return measuring(runner).run(arguments).cpu()

    found = job.each(scorer.pixels(cases), moments, lambda *_: None)
    module.standardize.fit(torch.stack(found).sum(0))
