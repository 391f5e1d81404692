"""The flags of `predict` and `evaluate` that are for masks."""

from dataclasses import dataclass, fields

from gigatrain.config.files import load_config
from gigatrain.data.augment import Augmenter
from gigatrain.errors import Error
from gigatrain.runs.inference.model import LoadedModel
from gigatrain.tasks.base.prediction import Inference


@dataclass(frozen=True)
class MaskFlags:
    probabilities: bool = False
    mirror: bool = False
    windows: bool = False
    min_size: float = 0
    largest: bool = False
    tolerance: float = 1
    whole: bool = False

    def for_model(self, model: LoadedModel) -> Inference:
        """The axes to mirror and the size of the windows are those of its training."""
        for flag in fields(self):
            for_any_image = flag.name in ("windows", "whole")
            applies = model.task.per_pixel if for_any_image else model.predictor.takes_options
            if getattr(self, flag.name) != flag.default and not applies:
                raise Error(
                    f"--{flag.name.replace('_', '-')} is for segmentation, and {model.run} is a "
                    f"{model.card.task}. Leave it out."
                )
        if self.windows and self.whole:
            raise Error("--windows and --whole exclude each other. Leave out one of them.")
        members = model.members or [model]
        mirror = _mirrored(list(map(_augmenter, members))) if self.mirror else ()
        windows = () if self.whole else model.predictor.options.windows
        if self.windows and not windows:
            windows = _windows(list(map(_augmenter, members)))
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
    raise Error(
        "--mirror is for models that were trained with data.augment.flip. This one has seen no "
        "mirror image, and would confuse left and right. Leave it out."
    )


def _windows(members: list[Augmenter]) -> tuple[int, ...]:
    crop, *others = {member.crop for member in members}
    if not crop or others:
        raise Error("--windows is for models that were trained with one data.crop. Leave it out.")
    return crop
