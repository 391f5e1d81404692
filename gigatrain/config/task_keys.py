"""Which keys each task uses."""

from typing import NamedTuple


class TaskKeys(NamedTuple):
    """What the schema knows of a task. The rest is in `tasks/<name>.py`."""

    model: str  # the default of model.name
    keys: str  # which it uses of the keys that only some tasks use, separated by spaces


POOLED_KEYS = """data.features data.patches data.labels data.score_by data.bag data.covariates
data.side model.pooling model.pool_background model.backbone model.patch
model.heads model.standardize train.balance"""
_SURVIVAL_KEYS = "data.time data.event data.censored data.intervals"
TASK_KEYS = {
    "classification": TaskKeys(
        "resnet18", f"data.label data.repeats {POOLED_KEYS} train.class_weights"
    ),
    "regression": TaskKeys("resnet18", f"data.label data.repeats {POOLED_KEYS}"),
    "survival": TaskKeys("resnet18", f"{_SURVIVAL_KEYS} {POOLED_KEYS}"),
    "mixed": TaskKeys("resnet18", f"data.targets {_SURVIVAL_KEYS} {POOLED_KEYS}"),
    "segmentation": TaskKeys(
        "unet",
        "data.mask data.labels data.outside data.annotation_origin data.mask_axes model.norm "
        "train.class_weights data.regions data.crop_foreground train.batch_size "
        "train.deep_supervision model.multiple",
    ),
    "translation": TaskKeys("generator", "data.target model.norm model.multiple translation"),
}
# Setting one of these for a task that does not use it is an error. The others get a warning.
REFUSED_IF_UNUSED = """translation train.class_weights train.balance data.score_by data.labels
model.norm model.backbone model.patch data.features data.patches data.bag data.covariates data.side
data.targets data.time data.event data.censored data.regions data.crop_foreground train.batch_size
train.deep_supervision"""
