"""The time of a step and of a run: computed for a GPU, or measured here on a probe."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from gigatrain.commands.estimate.gpu_specs import GpuSpec
from gigatrain.commands.estimate.workload import EpochLoads, Load, noise
from gigatrain.config.conditions import trains_on_vectors
from gigatrain.engine import tensors_in, without_tf32
from gigatrain.report.plan import PlannedCall, main_call
from gigatrain.report.training import SHOWN_CASES
from gigatrain.tasks.objective import Call
from gigatrain.train.pace import TRAINING_WORK
from gigatrain.train.step import Step

# Shares of a GPU's peak rates that a network's operators reach.
FLOPS_EFFICIENCY = 0.5
BANDWIDTH_EFFICIENCY = 0.6
DECODED_PIXELS_PER_CORE = 65e6  # stored pixels a second, with all else that the host does

_PROBE_PIXELS = {"cpu": 2**20, "cuda": 2**25}
_QUICK_SHARE = 1 / 8  # of those pixels, in a quick probe


@dataclass(frozen=True)
class CallsTime:
    """The seconds of some calls, split by what grows with the image."""

    computing: float = 0
    planning: float = 0  # comes first, at any size
    launching: float = 0  # the host's time to start the kernels, while the GPU computes

    def seconds(self, scale: float = 1) -> float:
        """The time for an image with `scale` times the work."""
        return self.planning + max(scale * self.computing, self.launching)


class StepTime(NamedTuple):
    features: CallsTime  # of a frozen backbone, which are computed once
    repeated: CallsTime  # the calls of every epoch

    def seconds(self) -> float:
        return self.features.seconds() + self.repeated.seconds()


class RunTime(NamedTuple):
    first_epoch: float
    total: float


def _by_kind(step: Sequence[PlannedCall]) -> tuple[list[PlannedCall], list[PlannedCall]]:
    """The calls of the two parts of a `StepTime`."""
    return [one for one in step if one.call.cached], [one for one in step if not one.call.cached]


def rates(gpu: GpuSpec, dtype: torch.dtype | None) -> tuple[float, float]:
    """The FLOPs and the bytes a second that a network's operators reach on that GPU."""
    flops = FLOPS_EFFICIENCY * gpu.flops_per_second(dtype)
    return flops, BANDWIDTH_EFFICIENCY * 1e9 * gpu.gigabytes_per_second


def on_gpu(gpu: GpuSpec, dtype: torch.dtype | None, step: Sequence[PlannedCall]) -> StepTime | None:
    """The time by the GPU's data sheet. None if the network needs real pixels to run."""
    parts = []
    for calls in _by_kind(step):
        each = [forecast.roofline(*rates(gpu, dtype)) for _, forecast in calls]
        if None in each:
            return None
        computing, launching = map(sum, zip((0, 0), *filter(None, each), strict=True))
        parts.append(CallsTime(computing, launching=launching))
    return StepTime(*parts)


def cores_needed(decoded_pixels: float, step_seconds: float) -> int:
    """The CPU cores that it takes to decode a step's pixels in the time of a step."""
    return max(math.ceil(decoded_pixels / DECODED_PIXELS_PER_CORE / step_seconds), 1)


def run_time(
    step: Step,
    planned: Mapping[Load, tuple[StepTime, bool]],
    loads: EpochLoads,
    folds: int,
    teams: int,
) -> RunTime:
    """The seconds of `fit`. Each batch is scaled from the planned one nearest in size.

    `planned` has the time of each, and whether it is tiled: only tiles skip the background.
    """
    study, settings = step.study, step.study.spec.train

    def nearest(load: Load) -> tuple[StepTime, float]:
        known = min(planned, key=lambda other: abs(math.log(load.pixels / other.pixels)))
        duration, tiled = planned[known]
        skips = tiled and known.computed
        return duration, load.computed / known.computed if skips else load.pixels / known.pixels

    def repeated(batches: Sequence[Load], work: float) -> float:
        return sum(own.repeated.seconds(work * scale) for own, scale in map(nearest, batches))

    # These two are for one case of the average size.
    cases, forward = len(loads.whole), repeated(loads.whole, 1 / TRAINING_WORK) / len(loads.whole)
    encoding = (
        sum(scale * own.features.seconds() for own, scale in map(nearest, loads.whole)) / cases
    )
    # Teams beyond a step's images have nothing to do.
    busy = min(teams, settings.images_per_step)
    epoch = (
        repeated(loads.training, 1) / busy + repeated(loads.validation, 1 / TRAINING_WORK) / teams
    )
    heatmaps = study.has_heatmaps * min(len(study.dataset.of_split("val")), SHOWN_CASES)
    fold = settings.epochs * epoch + heatmaps * (encoding + forward) / teams
    # Each case has its features computed once for all folds, and is scored once at the end.
    once = len(study.dataset.all_cases) * (encoding + forward) if folds > 1 else cases * encoding
    return RunTime(epoch + cases * encoding / teams, folds * fold + once / teams)


def _work(step: Sequence[PlannedCall]) -> float:
    """The FLOPs; or the pixels, for a network that needs real ones to run."""
    return sum(f.flops or call.batch * math.prod(call.extent) for call, f in step)


def probed(
    step: Step, planned: Mapping[str, Sequence[PlannedCall]], quick: bool
) -> dict[str, StepTime]:
    """Time real calls on a crop of noise, and scale them by the work of each planned step."""
    (largest, forecast), session = main_call(planned["largest"]), step.session
    most, budget = (
        _PROBE_PIXELS[session.device.type] * (_QUICK_SHARE if quick else 1),
        session.budget,
    )
    # A batch of large images is probed on smaller crops, but none that a network would refuse.
    side = max(round((most / largest.batch) ** (1 / len(largest.extent))), 64)
    encodings, calls = ([c for c, _ in own] for own in _by_kind(planned.get("median", [])))
    if calls and trains_on_vectors(step.study.spec):  # pooling is probed at its own size
        calls, largest = calls[-1:], encodings[0] if encodings else largest
        side = max(round(most ** (1 / len(largest.extent))), 64)
    else:
        calls = []
    extent = tuple(min(side, length) for length in largest.extent)
    small = noise(step, extent, largest.batch, real=True)[0] if encodings or not calls else []
    tile = budget.tile or (side // 2 if forecast.plan else None)
    session.budget = replace(budget, tile=tile, ranks=1)
    features = _speed(step, [call for call in small if call.cached])
    if calls:
        session.budget = replace(budget, ranks=1)
    repeated = _speed(step, calls or [call for call in small if not call.cached])
    session.budget = budget

    def scaled(speed: CallsTime, own: Sequence[PlannedCall]) -> CallsTime:
        work = sum(_work([one]) / (budget.ranks if one.forecast.plan else 1) for one in own)
        return replace(speed, computing=speed.computing * work)

    return {
        name: StepTime(*map(scaled, (features, repeated), _by_kind(own)))
        for name, own in planned.items()
    }


def _speed(step: Step, calls: list[Call]) -> CallsTime:
    """Run the calls, and return their time with `computing` for one unit of `_work`."""
    session = step.session
    if not calls:
        return CallsTime()
    for _ in range(2):  # the first warms up
        start = time.perf_counter()
        step.rehearse(calls)
        planning = time.perf_counter() - start
        for call in calls:
            with torch.set_grad_enabled(call.gradients), without_tf32():
                output = session.run(call.function, call.images, sink=call.sink)
                if call.gradients and (first := tensors_in(output)[0]).requires_grad:
                    first.sum().backward()
        if session.device.type == "cuda":
            torch.cuda.synchronize(session.device)
        seconds = max(time.perf_counter() - start - 2 * planning, 0)
    probe = [step.plan_call(call._replace(backward_samples=None)) for call in calls]
    return CallsTime(seconds / _work(probe), planning)
