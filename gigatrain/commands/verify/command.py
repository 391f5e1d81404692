"""`verify`: the user's model and loss on the user's data, streamed against plain PyTorch."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from gigatrain.commands.verify.crops import Crop, background_value, crops
from gigatrain.config.schema import Config, Memory
from gigatrain.data.cases import Case
from gigatrain.data.samples import Batch
from gigatrain.distributed.job import Job
from gigatrain.engine import TOLERANCE, Comparison, Forecast, autocast_dtype, compare
from gigatrain.errors import Error
from gigatrain.failures import errors_naming
from gigatrain.images.image import Image
from gigatrain.models.tuning import set_training
from gigatrain.report.plan import main_call
from gigatrain.train.opening import open_study
from gigatrain.train.step import Step, build_step
from gigatrain.units import format_shape

_TILES = 3  # along the shortest side
_WIDENINGS = 2, 3, 4, 6  # times a crop's width, tried in turn until it has equal blank tiles


def verify(config: Config) -> None:
    """Print the errors in float64, in training and in prediction. Raise if any is too large."""
    study, device = open_study(config, job := Job()), job.device
    dtype = autocast_dtype(study.spec.train.precision, device.type)
    step = build_step(study, job.session(config.memory, dtype))
    _plan_at_real_size(step)
    case = _image_to_compare(step)
    module, images = step.objective.as_module(_uncropped(step, case))
    set_training(module.to(torch.float64), study.spec.model)
    with errors_naming(case.name):
        inputs, tile = _choose_crops(module, images, job)
    tensors = tuple(torch.from_numpy(crop.values)[None].to(device) for crop in inputs)
    size = format_shape(inputs[0].shape[1:])
    print(f"{study.spec.model.name} on a {size} crop of {case.name}, in float64 on {device}")
    worst = 0.0
    modes: dict[str, int | None] = {"training": None}
    if config.train.backward_samples and (cells := _cells(module, inputs, tile, job)):
        modes[f"training, with all {cells} cells of the sampled backward pass drawn"] = cells
    for mode, samples in (modes | {"prediction": None}).items():
        if mode == "prediction":
            module.eval()
        with errors_naming(case.name), torch.set_grad_enabled(mode != "prediction"):
            options = {"tile": tile, "backward_samples": samples}
            comparison = compare(module, tensors, lazy=tuple(inputs), **options)
        worst = max(worst, comparison.error)
        print(_describe(mode, comparison, study.preprocessing.background is not None))
    if worst > TOLERANCE:
        raise Error(
            f"The streamed result is off by {worst:.1e}, more than {TOLERANCE:.0e}. Do not "
            "train this model in tiles. Unless it draws random numbers outside PyTorch, "
            "this is a fault of gigatrain: please report it."
        )
    print(f"Exact: every error is within {TOLERANCE:.0e}.")


def _plan_at_real_size(step: Step) -> None:
    """Raise what `fit` would for the largest image. A crop is small enough to hide a refusal."""
    study, training = step.study, step.study.images_by_size("train")[-1]
    largest = max([training, *study.images_by_size("val")], key=study.pixels)
    for mode, batch in {
        "training": step.example(training),
        "prediction": study.whole(largest),
    }.items():
        call, forecast = main_call(step.plan(batch, mode == "training"))
        size = format_shape((call.batch, *call.extent) if call.batch > 1 else call.extent)
        way = f"takes {forecast.tiles} tiles" if forecast.plan else "fits whole"
        print(f"Planned at real size: {mode} on {size} pixels {way}")
        for why in forecast.plan.gathered if forecast.plan else ():
            print(f"  gathered whole for {why}")


def _image_to_compare(step: Step) -> Case:
    """The largest training image, preferably one with evidence and skipped background."""
    study = step.study
    cases = study.images_by_size("train")[::-1]
    cases = [case for case in cases if study.sample(case).source.evidence] or cases
    for case in cases if study.preprocessing.background else ():
        if background_value(study.sample(case).source.normalized(0, 1)) is not None:
            return case
    return cases[0]


def _uncropped(step: Step, case: Case) -> Batch:
    """The whole image, with a target also where the task takes that from another row."""
    study, sample = step.study, step.study.sample(case)
    others = (c for c in study.dataset.cases if c.split == "train" and c.images[0].target)
    target = sample.target or study.sample(next(others, case)).target
    sample = study.task.with_target(sample, [target] if target else [], np.random.default_rng(0))
    return replace(study.whole(case), samples=(sample,))


def _forecast(
    module: nn.Module, inputs: Sequence[Crop], tile: int, job: Job, samples: int | None = None
) -> Forecast:
    session = job.session(Memory(tile=tile), None)
    session.load(module)
    return session.plan(module, inputs, backward_samples=samples)


def _choose_crops(module: nn.Module, images: Sequence[Image], job: Job) -> tuple[list[Crop], int]:
    """The crops, and the side of a tile. Background is added until blank tiles are skipped."""
    narrow = crops(images, 1)
    extent = narrow[0].shape[1:]
    tile = math.ceil(min(size for size in extent if size >= max(extent) / 4) / _TILES)
    if background_value(images[0]) is None:
        return narrow, tile
    for times in _WIDENINGS:
        step = _forecast(module, wide := crops(images, times), tile, job)
        if step.untiled.total > step.budget.device:  # plain PyTorch has to run it too
            break
        if _tiles(step.plan)[1]:
            return wide, tile
    return narrow, tile


def _cells(module: nn.Module, inputs: Sequence[Crop], tile: int, job: Job) -> int:
    """The cells of the sampled backward pass. As many samples must give the exact gradient."""
    plan = _forecast(module, inputs, tile, job, 1).plan
    return sum(math.prod(sample.cells.grid) for sample in plan.samples.values()) if plan else 0


def _tiles(plan: Any) -> tuple[int, int]:
    """The number of tiles that are computed, and of blank ones that are skipped."""
    if plan is None:
        return 1, 0
    computed = sum(sweep.tiles for sweep in plan.sweeps)
    return computed, sum(math.prod(sweep.grid) for sweep in plan.sweeps) - computed


def _describe(mode: str, comparison: Comparison, skips_background: bool) -> str:
    plan = comparison.plan
    tiles, blank = _tiles(plan)
    reference = "a single streamed tile" if plan and plan.own_rules else "plain PyTorch"
    lines = [f"As in {mode}: {tiles} tiles against {reference}"]
    if blank:
        lines.append(f"  {blank} more tiles are blank, and take the result of an equal one")
    elif skips_background:
        lines.append("  no two tiles of this crop are equal, so skipping background is not checked")
    for kind in ("outputs", "gradients", "buffers"):
        differences = [d for d in comparison.differences if d.kind == kind]
        if (worst := comparison.worst(kind)) and (kind != "gradients" or mode != "prediction"):
            idle = sum(difference.negligible for difference in differences)
            note = f"; {idle} are zero and prove nothing" if idle and kind == "gradients" else ""
            error = f"{worst.error:.1e} ({worst.name.removeprefix('objective.')})"
            lines.append(f"  {kind:<10}{len(differences):>4}, largest error {error}{note}")
    lines += [f"  gathered whole for {why}" for why in (plan.gathered if plan else ())]
    return "\n".join(lines)
