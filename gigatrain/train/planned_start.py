"""What a run keeps when `model.start_from` is a model of nnU-Net, or one that was tuned from it."""

from typing import Any

from torch import Tensor, nn

from gigatrain.config.schema import Augment, Config, Standardised
from gigatrain.config.spec import RunSpec
from gigatrain.data.augment import mirrored_axes
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.errors import Error
from gigatrain.images.intensity import Intensity
from gigatrain.models.nnunet import HEADS
from gigatrain.store.card import ModelCard
from gigatrain.store.run import Run
from gigatrain.tasks import Task
from gigatrain.tasks.segmentation.nnunet import NnunetSegmentation
from gigatrain.tasks.segmentation.task import Segmentation


def planned_card(config: Config) -> ModelCard | None:
    """The card of `model.start_from`, if a segmentation is to keep its plans."""
    if config.task != "segmentation" or not config.model.start_from:
        return None
    card = Run.at(config.model.start_from).card
    return card if card.preprocessing.plans else None


def _as_setting(rule: Intensity) -> Any:
    if rule.limits and rule.moments:
        return Standardised(window=rule.limits, mean=rule.moments[0], std=rule.moments[1])
    return rule.kind


def with_kept_settings(config: Config, earlier: Preprocessing) -> Config:
    """The config with the keys that the plans decide. Raises if the user has set one otherwise."""
    assert earlier.plans
    rules = tuple(map(_as_setting, earlier.rules))
    kept = {
        "spacing": "stored",  # so that only the plans resample
        "mpp": None,
        "scale": None,
        "intensity": rules if rules[1:] else rules[0],
        "background": "keep",
        "foreground": None,
        "crop": earlier.plans.patch,
    }
    for key, value in kept.items():
        if f"data.{key}" in config.given and getattr(config.data, key) not in (value, "auto", None):
            raise Error(
                f"data.{key}: a model that starts from {config.model.start_from} reads and crops "
                "its images as nnU-Net's plans say. Leave the key out."
            )
    return config.model_copy(update={"data": config.data.model_copy(update=kept)})


def with_plans(measured: Preprocessing, earlier: Preprocessing, start: object) -> Preprocessing:
    """The training images' preprocessing, with the earlier model's plans."""
    if (measured.rank, measured.channels) != (earlier.rank, earlier.channels):
        raise Error(
            f"model.start_from: {start} takes images with {earlier.rank} axes and "
            f"{earlier.channels} channels, and these have {measured.rank} and {measured.channels}. "
            "Give such images, with a file for each channel in data.image."
        )
    return measured.model_copy(update={"plans": earlier.plans})


def _same_classes(task: Segmentation, earlier: Segmentation) -> list[int | None]:
    """For each class, the number of the earlier one with its name, or with that as its value."""
    numbers = {
        str(value): n for n, value in enumerate(earlier.values or range(len(earlier.classes)))
    }
    numbers |= {name.casefold(): n for n, name in enumerate(earlier.classes)}
    return [numbers.get(name.casefold()) for name in task.classes]


def planned_task(task: Task, spec: RunSpec, card: ModelCard) -> tuple[Task, RunSpec]:
    """The task that predicts as nnU-Net does, and the spec that trains it.

    With the earlier classes, it also keeps their regions and their mirroring. Other classes may
    have a left and a right, so they are mirrored only if `data.augment.flip` says so.
    """
    earlier, data = card.make_task(), spec.data
    assert isinstance(task, Segmentation) and isinstance(earlier, NnunetSegmentation) and data.crop
    same, fields = _same_classes(task, earlier), dict(task)
    if len(same) == len(earlier.classes) and set(same) == set(range(len(same))):
        regions = {n: sorted(map(same.index, own)) for n, own in earlier.regions.items()}
        is_alike = list(task.regions.values()) in ([], list(regions.values()))
        if is_alike and not task.independent:
            painted = list(map(same.index, earlier.painted))
            fields |= {"regions": task.regions or regions, "painted": painted}
        if isinstance(data.augment, Augment) and "data.augment.flip" not in spec.given:
            augment = data.augment.model_copy(update={"flip": earlier.mirror or False})
            data = data.model_copy(update={"augment": augment})
    mirror = tuple(sorted(set(earlier.mirror) & set(mirrored_axes(data, len(data.crop or ())))))
    planned = NnunetSegmentation.model_validate(fields | {"windows": data.crop, "mirror": mirror})
    return planned, spec.model_copy(update={"data": data})


def _same_outputs(task: Segmentation, earlier: Segmentation) -> list[int | None]:
    """For each output, the earlier output that means the same classes."""
    same = _same_classes(task, earlier)

    def meanings(of: Segmentation) -> list[list[int]]:
        background = [[0]] * of.channels.first_scored
        return background + [row.nonzero()[0].tolist() for row in of.channels.membership]

    if task.channels.first_scored != earlier.channels.first_scored:  # a softmax, and sigmoids
        return [None] * task.channels.count
    known: dict[frozenset, int] = {frozenset(own): k for k, own in enumerate(meanings(earlier))}
    return [known.get(frozenset(same[n] for n in own)) for own in meanings(task)]


def with_heads_for(
    task: Task, earlier: Task, state: dict[str, Tensor], module: nn.Module
) -> tuple[dict[str, Tensor], int | None]:
    """The earlier weights with last layers for the task, and how many outputs are new in those.

    An output keeps its weights if the earlier model had its class. If no class has an earlier
    name, and there are as many, they are taken in order, and the count is None.
    """
    assert isinstance(task, Segmentation) and isinstance(earlier, Segmentation)
    rows, first = _same_outputs(task, earlier), task.channels.first_scored
    is_alike = (len(rows), first) == (earlier.channels.count, earlier.channels.first_scored)
    if is_alike and set(rows[first:]) == {None}:
        return state, None
    state = dict(state)
    for key, fresh in module.state_dict().items():
        if key.startswith(HEADS) and key in state and state[key].shape[1:] == fresh.shape[1:]:
            old, state[key] = state[key], fresh.clone()
            for row, before in enumerate(rows):
                if before is not None:
                    state[key][row] = old[before]
    return state, rows.count(None)
