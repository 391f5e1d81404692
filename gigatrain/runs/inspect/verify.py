"""`verify`: the user's model and loss on the user's data, streamed against plain PyTorch."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gigatrain.config.schema import Config
from gigatrain.data.cases import Case
from gigatrain.data.problems import Problems
from gigatrain.data.samples import Sample
from gigatrain.engine import oracle
from gigatrain.engine.backend.devices import default_device
from gigatrain.engine.backend.ranks import Ranks
from gigatrain.engine.forecast import forecast
from gigatrain.engine.ledger import Limits
from gigatrain.engine.plan.plan import Plan
from gigatrain.engine.precision import autocast, autocast_dtype
from gigatrain.errors import Error
from gigatrain.images.image import Image
from gigatrain.models.tuning import set_training
from gigatrain.runs.budgets import limits_of, optimizer_bytes
from gigatrain.runs.failures import errors_naming
from gigatrain.runs.inspect.crops import Crop, background_value, crops
from gigatrain.runs.study.network import with_network
from gigatrain.runs.study.opening import open_study
from gigatrain.runs.study.study import Study
from gigatrain.tasks import Task
from gigatrain.units import format_shape

_TILES = 3  # along the shortest side
_WIDENINGS = 2, 3, 4, 6  # times a crop's width, tried in turn until it has equal blank tiles


class _WithLoss(nn.Module):
    """Returns the objective's output and the loss, so that both are compared and differentiated."""

    def __init__(self, objective: nn.Module, task: Task, case: Case) -> None:
        super().__init__()
        self.objective, self.task, self.case = objective, task, case

    def forward(self, *images: Tensor) -> tuple[Any, Tensor]:
        output = self.objective(*images)
        return output, self.task.loss(output, [self.case])[0]


def verify(config: Config) -> None:
    """Print the errors in float64, in training and in prediction. Raise if any is too large."""
    study, device = open_study(config, Problems(config.data.table), Ranks())[1], default_device()
    study, network = with_network(config, study, weights=True)
    _plan_at_real_size(config, study, network.objective.to(device), device)
    case = _case_to_compare(study)
    module = _WithLoss(network.objective, study.task, case).to(device, torch.float64)
    images = study.task.arguments(_training_sample(study, case), study.preprocessing)
    set_training(module, config.model)
    with errors_naming(case.name):
        inputs, tile = _choose_crops(module, images, device)
    tensors = tuple(torch.from_numpy(crop.values)[None].to(device) for crop in inputs)
    size = format_shape(inputs[0].shape[1:])
    print(f"{config.model.name} on a {size} crop of {case.name}, in float64 on {device}")
    worst = 0.0
    modes: dict[str, int | None] = {"training": None}
    if config.train.backward_samples and (cells := _cells(module, inputs, tile, device)):
        modes[f"training, with all {cells} cells of the sampled backward pass drawn"] = cells
    for mode, samples in (modes | {"prediction": None}).items():
        if mode == "prediction":
            module.eval()
        with errors_naming(case.name), torch.set_grad_enabled(mode != "prediction"):
            options = {"tile": tile, "backward_samples": samples}
            comparison = oracle.compare(module, tensors, lazy=tuple(inputs), **options)
        worst = max(worst, comparison.error)
        print(_describe(mode, comparison, study.preprocessing.background is not None))
    if worst > oracle.TOLERANCE:
        raise Error(
            f"The streamed result is off by {worst:.1e}, more than {oracle.TOLERANCE:.0e}. Do not "
            "train this model in tiles. Unless it draws random numbers outside PyTorch, "
            "this is a fault of gigatrain: please report it."
        )
    print(f"Exact: every error is within {oracle.TOLERANCE:.0e}.")


def _training_sample(study: Study, case: Case) -> Sample:
    """With a target, also where the task takes it from another row."""
    others = (c for c in study.dataset.cases if c.split == "train" and c.images[0].target)
    target = study.sample(case).target or study.sample(next(others, case)).target
    pool = [target] if target else []
    return study.task.with_target(study.sample(case), pool, np.random.default_rng(0))


def _plan_at_real_size(
    config: Config, study: Study, objective: nn.Module, device: torch.device
) -> None:
    """Raise what `fit` would for the largest image. A crop is small enough to hide a refusal."""
    budget = limits_of(config.memory).budget(objective, device)
    budget = budget.without(optimizer_bytes(objective, config.train.optimizer))
    dtype, augmenter = autocast_dtype(config.train.precision, device.type), study.augmenter(config)
    for mode in ("training", "prediction"):
        case = study.by_size("train")[-1]
        if mode == "training":
            set_training(objective, config.model)
            sample = augmenter(_training_sample(study, case), np.random.default_rng(0))
        else:
            objective.eval()
            case = max([case, *study.dataset.of_split("val")], key=study.pixels)
            (sample,) = study.whole(case).samples
        images = study.task.arguments(sample, study.preprocessing)
        grad = torch.set_grad_enabled(mode == "training")
        with grad, autocast(device, dtype), errors_naming(case.name):
            step = forecast(objective, images, budget, config.train.backward_samples)
        if step.untiled.complete:
            study.task.check_output(step.untiled.output_shapes)
        way = f"takes {_tiles(step.plan)[0]} tiles" if step.plan else "fits whole"
        print(f"Planned at real size: {mode} on {format_shape(images[0].shape[1:])} pixels {way}")
        for why in step.plan.gathered if step.plan else ():
            print(f"  gathered whole for {why}")


def _case_to_compare(study: Study) -> Case:
    """The largest training case, preferably one with skipped background."""
    cases = study.by_size("train")[::-1]
    if study.preprocessing.background:
        for case in cases:
            image = study.task.arguments(study.sample(case), study.preprocessing)[0]
            if background_value(image) is not None:
                return case
    return cases[0]


def _choose_crops(
    module: nn.Module, images: Sequence[Image], device: torch.device
) -> tuple[list[Crop], int]:
    """The crops, and the side of a tile. Background is added until blank tiles are skipped."""
    narrow = crops(images, 1)
    extent = narrow[0].shape[1:]
    tile = math.ceil(min(size for size in extent if size >= max(extent) / 4) / _TILES)
    if background_value(images[0]) is None:
        return narrow, tile
    budget = Limits.parse(tile=tile).budget(module, device)
    for times in _WIDENINGS:
        step = forecast(module, wide := crops(images, times), budget)
        if step.untiled.total > budget.device:  # plain PyTorch has to run it too
            break
        if _tiles(step.plan)[1]:
            return wide, tile
    return narrow, tile


def _cells(module: nn.Module, inputs: Sequence[Crop], tile: int, device: torch.device) -> int:
    """Of the sampled backward pass. With as many samples it must give the exact gradient."""
    plan = forecast(module, inputs, Limits.parse(tile=tile).budget(module, device), 1).plan
    return sum(math.prod(sample.cells.grid) for sample in plan.samples.values()) if plan else 0


def _tiles(plan: Plan | None) -> tuple[int, int]:
    """How many tiles are computed, and how many blank ones are skipped."""
    if plan is None:
        return 1, 0
    computed = sum(sweep.tiles for sweep in plan.sweeps)
    return computed, sum(math.prod(sweep.grid) for sweep in plan.sweeps) - computed


def _describe(mode: str, comparison: oracle.Comparison, skips_background: bool) -> str:
    plan = comparison.plan
    tiles, blank = _tiles(plan)
    reference = "a single streamed tile" if plan and plan.own_rules else "plain PyTorch"
    lines = [f"As in {mode}: {tiles} tiles against {reference}"]
    if blank:
        lines.append(f"  {blank} more tiles are blank, and take the result of an equal one")
    elif skips_background:
        lines.append("  no two tiles of this crop are equal, so skipping background is not checked")
    for kind in ("outputs", "gradients", "buffers"):
        found = [d for d in comparison.differences if d.kind == kind]
        if (worst := comparison.worst(kind)) and (kind != "gradients" or mode != "prediction"):
            idle = sum(difference.negligible for difference in found)
            note = f"; {idle} are zero and prove nothing" if idle and kind == "gradients" else ""
            error = f"{worst.error:.1e} ({worst.name.removeprefix('objective.')})"
            lines.append(f"  {kind:<10}{len(found):>4}, largest error {error}{note}")
    lines += [f"  gathered whole for {why}" for why in (plan.gathered if plan else ())]
    return "\n".join(lines)
