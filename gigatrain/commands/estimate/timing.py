"""The time of a step and of an epoch: computed for a GPU, or measured here on a probe."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from gigatrain.commands.estimate.gpu_specs import GpuSpec
from gigatrain.commands.estimate.workload import Load, epoch_loads, noise
from gigatrain.engine import tensors_in, without_tf32
from gigatrain.report.plan import PlannedCall, main_call
from gigatrain.train.step import Step

# Shares of a GPU's peak rates that a network's operators reach.
FLOPS_EFFICIENCY = 0.5
BANDWIDTH_EFFICIENCY = 0.6
DECODED_PIXELS_PER_CORE = 65e6  # stored pixels a second, with all else that the host does

_VALIDATION_WORK = 0.25  # of a training step on the same image
_PROBE_PIXELS = {"cpu": 2**20, "cuda": 2**25}


@dataclass(frozen=True)
class StepTime:
    """A step's seconds, split by what grows with the image."""

    computing: float
    planning: float = 0  # comes first, at any size
    launching: float = 0  # the host's time to start the kernels, while the GPU computes

    def seconds(self, scale: float = 1) -> float:
        """The time for an image with `scale` times the work."""
        return self.planning + max(scale * self.computing, self.launching)


def on_gpu(gpu: GpuSpec, dtype: torch.dtype | None, step: Sequence[PlannedCall]) -> StepTime | None:
    """The time by the GPU's data sheet. None if the network needs real pixels to run."""
    flops = FLOPS_EFFICIENCY * gpu.flops_per_second(dtype)
    bandwidth = BANDWIDTH_EFFICIENCY * 1e9 * gpu.gigabytes_per_second
    each = [forecast.roofline(flops, bandwidth) for _, forecast in step]
    if None in each:
        return None
    computing, launching = map(sum, zip(*filter(None, each), strict=True))
    return StepTime(computing, launching=launching)


def cores_needed(decoded_pixels: float, step_seconds: float) -> int:
    """The CPU cores that it takes to decode a step's pixels in the time of a step."""
    return max(math.ceil(decoded_pixels / DECODED_PIXELS_PER_CORE / step_seconds), 1)


def epoch_seconds(step: Step, planned: Mapping[Load, tuple[StepTime, bool]]) -> float:
    """The first epoch on one team. Each batch is scaled from the planned one nearest in size.

    `planned` has the time of each, and whether it is tiled: only tiles skip the background.
    """

    def seconds(load: Load, work: float) -> float:
        nearest = min(planned, key=lambda other: abs(math.log(load.pixels / other.pixels)))
        duration, tiled = planned[nearest]
        scale = (
            load.computed / nearest.computed
            if tiled and nearest.computed
            else load.pixels / nearest.pixels
        )
        return duration.seconds(work * scale)

    training, validation = epoch_loads(step)
    share = 1 if step.objective.caches_features else _VALIDATION_WORK
    return sum(seconds(load, 1) for load in training) + sum(seconds(v, share) for v in validation)


def _work(step: Sequence[PlannedCall]) -> float:
    """The FLOPs; or the pixels, for a network that needs real ones to run."""
    return sum(f.flops or call.batch * math.prod(call.extent) for call, f in step)


def probed(step: Step, planned: Mapping[str, Sequence[PlannedCall]]) -> dict[str, StepTime]:
    """Time a real step on a crop of noise, and scale it by the work of each planned one."""
    (largest, forecast), session = main_call(planned["largest"]), step.session
    # A batch of large images is probed on smaller crops, but none that a network would refuse.
    most, budget = _PROBE_PIXELS[session.device.type], session.budget
    side = max(round((most / largest.batch) ** (1 / len(largest.extent))), 64)
    extent = tuple(min(side, length) for length in largest.extent)
    calls = noise(step, extent, largest.batch, real=True)[0]
    tile = budget.tile or (side // 2 if forecast.plan else None)
    session.budget = replace(budget, tile=tile, ranks=1)
    for _ in range(2):  # the first warms up
        start = time.perf_counter()
        step.rehearse(calls)
        planning = time.perf_counter() - start
        for call in calls:
            with torch.set_grad_enabled(call.gradients), without_tf32():
                output = session.run(call.function, call.images, sink=call.sink)
                if call.gradients:
                    tensors_in(output)[0].sum().backward()
        if session.device.type == "cuda":
            torch.cuda.synchronize(session.device)
        seconds = max(time.perf_counter() - start - 2 * planning, 0)
    probe = [step.plan_call(call._replace(backward_samples=None)) for call in calls]
    rate, session.budget = seconds / budget.ranks / _work(probe), budget
    return {name: StepTime(rate * _work(own), planning) for name, own in planned.items()}
