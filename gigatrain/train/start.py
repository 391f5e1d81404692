"""`model.start_from`: the first weights of a network, from another run."""

import logging

from gigatrain.config.schema import Config, Model
from gigatrain.errors import Error
from gigatrain.models.tuning import transfer
from gigatrain.models.weights import refuse_misfit, stay_random
from gigatrain.store.run import Run
from gigatrain.tasks import Task
from gigatrain.tasks.network import Network

log = logging.getLogger("gigatrain")


def with_earlier_network(config: Config) -> Config:
    """The config with the U-Net of `model.start_from`, unless it names a network.

    That U-Net was chosen from the earlier run's data, and other data might give another.
    """
    start, is_named = config.model.start_from, config.given & {"model.name", "model.args"}
    if not start or is_named or config.task != "segmentation":
        return config
    if (card := Run(start).card).task != config.task or card.model.is_factory:
        return config
    earlier = card.model
    same = {"name": earlier.name, "args": earlier.args, "norm": config.model.norm or earlier.norm}
    return config.model_copy(update={"model": config.model.model_copy(update=same)})


def start_from_run(model: Model, task: Task, network: Network) -> None:
    """Take the weights of `model.start_from`, if it is set."""
    if model.start_from is None:
        return
    card = (run := Run(model.start_from)).card
    same_code = (card.model.name, card.model.args) == (model.name, model.args)
    result = transfer(run.weights(trust_code=same_code), network.module)
    if not result.taken:
        raise Error(f"model.start_from: no weight of {run} fits this network. Check model.name.")
    count = len(list(network.module.parameters()))
    refuse_misfit(stay_random(result.needed, count), model, f"model.start_from: {run}")
    network.unstored.difference_update(result.changed)
    log.info("Starting from %d tensors of %s", len(result.taken), run)
    if result.left:
        log.info("%d tensors are new, such as '%s'", len(result.left), result.left[0])
    elif card.classes != task.classes:
        log.info("Its last layer is taken too, though it gave %s", ", ".join(card.classes))
    theirs, ours = card.preprocessing.model_dump(), network.preprocessing.model_dump()
    for key in ("mean", "std", "spacing", "scale"):
        before, now = theirs[key], ours[key]
        if before != now:
            log.warning("model.start_from: the images' %s was %s, and is %s.", key, before, now)
