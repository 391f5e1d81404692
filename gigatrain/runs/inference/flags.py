"""The flags of `predict` and `evaluate` that are for masks."""

import logging
from dataclasses import dataclass, fields

from gigatrain.config.files import load_config
from gigatrain.data.augment import Augmenter
from gigatrain.errors import Error
from gigatrain.runs.inference.model import LoadedModel
from gigatrain.tasks.base.prediction import Inference

log = logging.getLogger("gigatrain")


@dataclass(frozen=True)
class MaskFlags:
    probabilities: bool = False
    mirror: bool = False
    windows: bool = False
    min_size: float = 0
    largest: bool = False
    tolerance: float = 1

    def for_model(self, model: LoadedModel) -> Inference:
        """The axes to mirror and the size of the windows are those of its training."""
        for flag in fields(self):
            if getattr(self, flag.name) != flag.default and not model.predictor.takes_options:
                raise Error(
                    f"--{flag.name.replace('_', '-')} is for segmentation, and {model.run} is a "
                    f"{model.card.task}. Leave it out."
                )
        mirror = windows = tuple[int, ...]()
        if self.mirror or self.windows:
            members = [_augmenter(member) for member in model.members or [model]]
            mirror = _mirrored(members) if self.mirror else ()
            windows = _windows(members) if self.windows else ()
        return Inference(
            self.probabilities, mirror, windows, self.min_size, self.largest, self.tolerance
        )


def _augmenter(model: LoadedModel) -> Augmenter:
    config = load_config(model.run / "config.yaml")
    return Augmenter.of(config, model.card.preprocessing, model.task.defaults(config).augmentations)


def _mirrored(members: list[Augmenter]) -> tuple[int, ...]:
    axes = range(members[0].preprocessing.rank)
    if trained := tuple(k for k in axes if all(k in member.mirrored_axes for member in members)):
        return trained
    log.warning(
        "The model was trained without data.augment.flip, and --mirror takes every axis. That can "
        "make it worse, and confuses left and right organs. Compare with evaluate --mirror."
    )
    return tuple(axes)


def _windows(members: list[Augmenter]) -> tuple[int, ...]:
    crop, *others = {member.crop for member in members}
    if not crop or others:
        raise Error("--windows is for models that were trained with one data.crop. Leave it out.")
    return crop
