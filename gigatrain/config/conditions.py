"""Where keys apply. Each field of the schema is annotated with the conditions that make it idle."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args

from gigatrain.config.model_names import NNUNET, POOLING

TargetKind = Literal["classification", "regression", "survival"]
POOLED_TASKS = *get_args(TargetKind), "mixed"
TIMED_TASKS = "survival", "mixed"  # those that take data.time
DENSE_TASKS = "segmentation", "translation"
TASKS = *POOLED_TASKS, *DENSE_TASKS


@dataclass(frozen=True)
class DataSummary:
    """The facts about a data set on which defaults and conditions depend."""

    kind: str  # of most training inputs: slide, picture, xray, ct, volume or features
    rank: int  # their number of spatial axes
    cases: int = 1  # for training
    size: tuple[int, ...] | None = None  # the median, at the resolution that is trained at
    spacing: tuple[float, ...] | None = None  # that resolution in mm, or else the median
    is_stained: bool = False  # whether most are pictures of tissue in haematoxylin and eosin
    table_names_validation: bool = False
    has_validation: bool = True
    skips_background: bool = True


@dataclass(frozen=True)
class Idle:
    """A circumstance in which a key does nothing."""

    where: str  # for messages; `{0}` is the config
    of_config: Callable[[Any], object] = lambda config: True
    of_data: Callable[[DataSummary], bool] | None = None
    is_error: bool = False  # otherwise, setting the key gets a warning
    was_warning: bool = False  # of an error: whether earlier runs may have been stored with the key

    @property
    def refused(self) -> "Idle":
        return replace(self, is_error=True)

    @property
    def now_refused(self) -> "Idle":
        return replace(self, is_error=True, was_warning=True)

    def holds(self, config: Any, summary: DataSummary | None) -> bool:
        in_data = self.of_data is None or (summary is not None and self.of_data(summary))
        return in_data and bool(self.of_config(config))


def for_tasks(*tasks: str) -> Idle:
    return Idle("in {0.task}", lambda config: config.task not in tasks)


def trains_on_vectors(config: Any) -> bool:
    """Whether the built-in pooling is all that is trained, on feature files or cached features."""
    data, model = config.data, config.model
    is_cached = model.tune == "none" and not (data.augment or data.crop)
    is_pooled = config.task in POOLED_TASKS and not model.is_whole_network
    return is_pooled and bool(data.features or is_cached)


def has_annotations(config: Any) -> bool:
    """Whether the config's images may have masks or boxes."""
    return config.task != "translation" and bool(config.data.mask or config.data.boxes)


def _has_no_critic(config: Any) -> bool:
    weight = config.translation.adversarial
    return config.translation.kind != "unpaired" if weight is None else weight == 0


POOLED, DENSE = for_tasks(*POOLED_TASKS), for_tasks(*DENSE_TASKS)
LABELS = for_tasks(*(kind for kind in get_args(TargetKind) if kind != "survival"))
SURVIVAL = for_tasks(*TIMED_TASKS)
SEGMENTATION, TRANSLATION = for_tasks("segmentation"), for_tasks("translation")
LABELLED = for_tasks(*POOLED_TASKS, "segmentation")
CROPS = Idle("without data.crop", lambda c: not c.data.crop, is_error=True)
ANNOTATED = Idle("without data.mask or data.boxes", lambda c: not has_annotations(c))
MASKS = replace(ANNOTATED, of_config=lambda c: not (has_annotations(c) or c.data.foreground))
BOXES = Idle("without data.boxes", lambda c: not c.data.boxes)

_FEATURES = "with data.features, whose files take the place of the images and the backbone"
PIXELS = Idle(_FEATURES, lambda c: c.data.features, is_error=True)
BACKBONE = Idle(
    _FEATURES,
    lambda c: c.data.features and not c.model.is_whole_network and c.model.name != POOLING,
    is_error=True,
)
TUNABLE = Idle(
    _FEATURES,
    lambda c: c.data.features and not c.model.is_whole_network and c.model.tune != "none",
    is_error=True,
)

BUILT_HERE = Idle("for a factory's network", lambda c: c.model.is_factory)
UNPLANNED = Idle("for nnU-Net's network", lambda c: c.model.name == NNUNET)
OWN_POOLING = Idle("for a factory's network", lambda c: c.model.is_whole_network)
ATTENTION = Idle("in {0.model.pooling} pooling", lambda c: c.model.pooling != "attention")
LORA = Idle("without model.tune: lora", lambda c: c.model.tune != "lora")
TUNED = Idle("with model.tune: none", lambda c: c.model.tune == "none")
LOGGER = Idle("without train.logger", lambda c: not c.train.logger)

TARGETS = Idle("in reconstruction", lambda c: c.translation.kind == "reconstruction")
UNPAIRED = Idle("in {0.translation.kind} translation", lambda c: c.translation.kind != "unpaired")
CRITIC = Idle("without translation.adversarial", _has_no_critic)
DEFAULT_LOSS = Idle("beside train.loss", lambda c: c.train.loss)

NO_FOLDS = Idle("beside data.folds", lambda c: c.data.folds and not c.data.nested)
PUBLISHED = Idle("without published folds", lambda c: not isinstance(c.data.folds, Path))
NO_VAL_ROWS = Idle(
    "beside the table's val rows", lambda c: not c.data.folds, lambda d: d.table_names_validation
)
VALIDATION = Idle("without validation images", of_data=lambda d: not d.has_validation)
SKIPPING = Idle("where no background is skipped", of_data=lambda d: not d.skips_background)
PLANAR = Idle("for volumes", of_data=lambda d: d.rank == 3)
EXIF = Idle(
    "for volumes", lambda c: c.data.orientation in ("exif", "stored"), lambda d: d.rank == 3
)
AFFINE = Idle(
    "for 2D images", lambda c: c.data.orientation in ("sform", "qform"), lambda d: d.rank == 2
)
