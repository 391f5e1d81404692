"""The flags of `predict` and `evaluate` that are for masks."""

from dataclasses import dataclass, fields

from gigatrain.data.augment import mirrored_axes
from gigatrain.errors import Error
from gigatrain.infer.model import Model
from gigatrain.tasks.dense.task import Dense
from gigatrain.tasks.prediction import Inference

_OF_DENSE_HEADS = frozenset(("probabilities", "min_size", "largest", "tolerance"))


@dataclass(frozen=True)
class MaskFlags:
    probabilities: bool = False
    mirror: bool | None = None  # None leaves it to the model
    windows: bool = False
    min_size: float = 0
    largest: bool = False
    tolerance: float = 1
    whole: bool = False

    def given(self) -> dict[str, bool | float]:
        values = {flag: getattr(self, flag.name) for flag in fields(self)}
        return {flag.name: value for flag, value in values.items() if value != flag.default}

    def for_model(self, model: Model) -> Inference:
        """The inference options. Mirror axes and window size come from the model's training."""
        taken, run = model.task.options if isinstance(model.task, Dense) else (), model.runs[0]
        if not isinstance(model.task, Dense) and model.task.mask_classes:
            taken = _OF_DENSE_HEADS
        if refused := [name for name in self.given() if name not in taken]:
            flag = "no_" * (self.given()[refused[0]] is False) + refused[0]
            raise Error(
                f"--{flag.replace('_', '-')} is for segmentation, and {run} is a "
                f"{run.card.task}. Leave it out."
            )
        if self.windows and self.whole:
            raise Error("--windows and --whole exclude each other. Leave out one of them.")
        windows = () if self.whole else model.options.windows
        if self.windows and not windows:
            windows = _windows(model)
        mirror = () if self.mirror is False else model.options.mirror
        if self.mirror and not mirror:
            mirror = _mirrored(model)
        return Inference(
            self.probabilities, mirror, windows, self.min_size, self.largest, self.tolerance
        )


def _mirrored(model: Model) -> tuple[int, ...]:
    each = [set(mirrored_axes(run.spec().data, model.preprocessing.rank)) for run in model.runs]
    if trained := set.intersection(*each):
        return tuple(sorted(trained))
    raise Error(
        "--mirror is for models that were trained with data.augment.flip. This one has seen no "
        "mirror image, and would confuse left and right. Leave it out."
    )


def _windows(model: Model) -> tuple[int, ...]:
    crop, *others = {run.spec().data.crop for run in model.runs}
    if not crop or others:
        raise Error("--windows is for models that were trained with one data.crop. Leave it out.")
    return crop
