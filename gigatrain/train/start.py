"""`model.start_from`: the first weights of a network, from another run."""

import logging
from typing import Any

from gigatrain.config.conditions import POOLED_TASKS
from gigatrain.config.model_names import NNUNET
from gigatrain.config.schema import Config, Model
from gigatrain.errors import Error
from gigatrain.models.nnunet import unknown_code
from gigatrain.models.tuning import transfer
from gigatrain.models.weights import refuse_misfit, stay_random
from gigatrain.store.run import Run
from gigatrain.tasks import Task
from gigatrain.tasks.network import Network
from gigatrain.train.planned_start import with_heads_for

log = logging.getLogger("gigatrain")


def earlier_network(config: Config) -> dict[str, Any]:
    """The defaults, by their dotted keys, that rebuild the network of `model.start_from`.

    A recipe chose that network for the earlier run, and might choose another for this one.
    """
    if not config.model.start_from:
        return {}
    model, card, names = config.model, Run.at(config.model.start_from).card, list[str]()
    is_named = card.model.is_factory or config.given & {"model.name", "model.args"}
    has_pooling = not (model.is_whole_network or card.model.is_whole_network)
    if {config.task, card.task} <= set(POOLED_TASKS) and has_pooling:
        has_heads = model.pooling == card.model.pooling == "attention"
        names = ["heads", "standardize"] if has_heads else ["standardize"]
    elif config.task == card.task == "segmentation" and not is_named:
        names = ["name", "args", "norm", "decoder"]
        if card.model.name == NNUNET and (code := unknown_code(card.model.args)):
            raise Error(
                f"model.start_from: {model.start_from} needs {', '.join(code)}, which is not one "
                "of nnU-Net's usual classes. Build the network in a factory, and give that as "
                "model.name."
            )
    elif config.task == card.task == "segmentation" and model.name == card.model.name:
        names = ["norm", "decoder"]
    return {f"model.{name}": getattr(card.model, name) for name in names}


def start_from_run(model: Model, task: Task, network: Network) -> None:
    """Take the weights of `model.start_from`, if it is set."""
    if model.start_from is None:
        return
    card = (run := Run.at(model.start_from)).card
    same_code = (card.model.name, card.model.args) == (model.name, model.args)
    same_code &= card.model.factories.get("pooling") in (None, model.pooling)
    state, new_outputs = run.weights(trust_code=same_code), None
    if network.preprocessing.plans:
        state, new_outputs = with_heads_for(task, run.task, state, network.module)
    result = transfer(state, network.module)
    if not result.taken:
        raise Error(f"model.start_from: no weight of {run} fits this network. Check model.name.")
    count = len(list(network.module.parameters()))
    refuse_misfit(stay_random(result.needed, count), model, f"model.start_from: {run}")
    network.unstored.difference_update(result.changed)
    log.info("Starting from %d tensors of %s", len(result.taken), run)
    if result.left:
        log.info("%d tensors are new, such as '%s'", len(result.left), result.left[0])
    elif new_outputs is not None:
        log.info("Its last layer is taken class by class, and %d outputs are new", new_outputs)
    elif card.classes != task.classes:
        log.info("Its last layer is taken too, though it gave %s", ", ".join(card.classes))
    if not run.has_table:
        log.warning(
            "%s does not list the cases that it has seen. If it was trained on held-out cases of "
            "this run, their scores are too high.",
            run,
        )
    theirs, ours = card.preprocessing.model_dump(), network.preprocessing.model_dump()
    for key in ("mean", "std", "spacing", "scale"):
        before, now = theirs[key], ours[key]
        if before != now:
            log.warning("model.start_from: the images' %s was %s, and is %s.", key, before, now)
