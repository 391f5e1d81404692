"""Keys that are set and do nothing. The schema refuses some; these only get a warning."""

from collections.abc import Iterator
from operator import attrgetter

from gigatrain.config.files import keys
from gigatrain.config.schema import Config
from gigatrain.config.task_keys import TASK_KEYS


def is_set(config: Config, key: str) -> bool:
    """Whether a key differs from its default. A run's own config.yaml lists every key."""
    return attrgetter(key)(config) not in (None, keys()[key].default)


def idle_keys(config: Config, rank: int) -> Iterator[tuple[str, str]]:
    """Yield each such key, with the circumstance in which it does nothing.

    `rank` is the number of the images' spatial axes.
    """
    translation, data, is_factory = config.translation, config.data, config.model.is_factory
    model = config.model
    unpaired = translation.kind == "unpaired"
    has_critic = unpaired if translation.adversarial is None else translation.adversarial > 0
    # Whole sections are left to the schema.
    task_keys = (key for task in TASK_KEYS.values() for key in task.keys.split() if "." in key)
    unused = [key for key in dict.fromkeys(task_keys) if not config.uses(key)]
    if data.foreground:  # these are masks too
        unused = [key for key in unused if key != "data.mask_axes"]
    rules = [
        (True, f"in {config.task}", " ".join(unused)),
        (rank == 3, "for volumes", "data.annotation_origin"),
        (rank == 3 and data.orientation in ("exif", "stored"), "for volumes", "data.orientation"),
        (rank == 2 and data.orientation in ("sform", "qform"), "for 2D images", "data.orientation"),
        (translation.kind == "reconstruction", "in reconstruction", "data.target"),
        (not unpaired, f"in {translation.kind} translation", "translation.identity"),
        (not has_critic, "without translation.adversarial", "translation.critic_width"),
        (is_factory, "for a factory's network", "model.norm"),
        (
            is_factory and not model.backbone and config.uses("model.pooling"),
            "for a factory's network",
            "model.pooling model.pool_background model.heads model.standardize",
        ),
        (model.pooling != "attention", f"in {model.pooling} pooling", "model.heads"),
        (model.tune != "lora", "without model.tune: lora", "model.lora_rank"),
        (
            model.tune == "none",
            "with model.tune: none",
            "train.backbone_lr train.freeze_epochs train.backward_samples",
        ),
        (not config.train.logger, "without train.logger", "train.logger_args"),
        (bool(config.train.loss), "beside train.loss", "translation.loss"),
        (bool(data.folds) and not data.nested, "beside data.folds", "data.val_fraction"),
    ]
    for applies, where, names in rules:
        yield from ((key, where) for key in names.split() if applies and is_set(config, key))
