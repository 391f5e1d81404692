"""The recipe for tasks that pool each case."""

import math
from typing import Any

from gigatrain.config.conditions import DataSummary, trains_on_vectors
from gigatrain.config.recipes.schedule import schedule
from gigatrain.config.schema import Config

_HEADS = 4
# A head on fixed features learns in some hundreds of steps, and a tuned backbone needs more.
_STEPS_ON_VECTORS, _STEPS_ON_PIXELS = 500, 1000
_STEPS_IN_EPOCH, _LARGEST_BATCH = 24, 32
# The largest batch and the rate. An aggregator takes one case at a time, so batches save no work.
_FOR_AGGREGATORS = 8, 3e-4


def recipe(config: Config, summary: DataSummary) -> dict[str, Any]:
    model, train, values = config.model, config.train, dict[str, Any]()
    draws, batch = summary.cases * (config.data.crops or 1), train.batch_size or 1
    if not model.is_whole_network:
        # Only weights that are trained can adapt to the scale of a pretrained network's features.
        fixed = bool(config.data.features) or model.tune in ("none", "lora")
        heads = _HEADS if model.pooling == "attention" else 1
        values |= {"model.standardize": fixed, "model.heads": heads}
    if not trains_on_vectors(config):
        return values | schedule(train, config.given, draws // batch, _STEPS_ON_PIXELS, (5, 30))
    largest, rate = _FOR_AGGREGATORS if model.has_aggregator else (_LARGEST_BATCH, 1e-3)
    if not train.batch_size and train.images_per_step == 1:
        batch = min(2 ** round(math.log2(max(draws / _STEPS_IN_EPOCH, 1))), largest)
    values |= {"train.batch_size": batch, "train.lr": 1e-2 if train.optimizer == "sgd" else rate}
    return values | schedule(train, config.given, draws // batch, _STEPS_ON_VECTORS, (3, 30))
