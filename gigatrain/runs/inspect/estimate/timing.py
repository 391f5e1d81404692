"""The time of a step and of an epoch: computed for a card, or measured here on a probe."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from gigatrain.engine.backend import devices, trees
from gigatrain.engine.forecast import Forecast
from gigatrain.engine.precision import autocast, without_tf32
from gigatrain.engine.runner import Runner
from gigatrain.runs.budgets import limits_of
from gigatrain.runs.inspect.estimate.gpu_specs import GpuSpec
from gigatrain.runs.inspect.estimate.workload import EpochImage, Workload
from gigatrain.runs.report.figures import Report

# Shares of a card's peak rates that a network's operators reach.
FLOPS_EFFICIENCY = 0.5
BANDWIDTH_EFFICIENCY = 0.6
DECODED_PIXELS_PER_CORE = 65e6  # stored pixels a second, with all else that the host does

_VALIDATION_WORK = 0.25  # of a training step on the same image
_STORE_MOVES = 4  # a store is written and read, and so is its gradient
_PROBE_PIXELS = {"cpu": 2**20, "cuda": 2**25}


@dataclass(frozen=True)
class StepTime:
    """In seconds, split by what grows with the image."""

    computing: float
    planning: float = 0  # comes first, at any size
    launching: float = 0  # the host's time to start the kernels, while the card computes

    def seconds(self, scale: float = 1) -> float:
        """For an image with `scale` times the work."""
        return self.planning + max(scale * self.computing, self.launching)


def on_card(
    gpu: GpuSpec, dtype: torch.dtype | None, forecast: Forecast, ranks: int
) -> StepTime | None:
    """Arithmetic plus memory traffic, since most operators are bound by only one of them.

    Take a plain step of 10 TFLOP and 100 GB, on a card that reaches 500 TFLOP/s and 2000 GB/s. That
    is 0.02 + 0.05 s. If the plan does 1.4 times the work of plain training, it takes 0.098 s.
    """
    need, plan, speeds = forecast.untiled, forecast.plan, devices.SPEEDS["cuda"]
    if not need.complete:
        return None
    seconds = need.flops / (FLOPS_EFFICIENCY * gpu.flops_per_second(dtype))
    seconds += need.traffic / (BANDWIDTH_EFFICIENCY * 1e9 * gpu.gigabytes_per_second)
    if plan is None:
        return StepTime(seconds, launching=need.operators / speeds.operators)
    # An operator runs once for each tile of its sweep. Forward, a third of them, runs twice.
    runs = [sweep.tiles for sweep in plan.sweeps for _ in sweep.subgraph.nodes]
    tiles = statistics.fmean(runs or [1])
    launching = 4 / 3 * need.operators * tiles / ranks / speeds.operators
    moving = plan.host_bytes / speeds.store_bytes + plan.scratch_bytes / speeds.disk_bytes
    return StepTime(max(seconds * plan.work_ratio / ranks, launching) + _STORE_MOVES * moving)


def cores_needed(decoded_pixels: float, step_seconds: float) -> int:
    """To decode a step's pixels in the time of a step."""
    return max(math.ceil(decoded_pixels / DECODED_PIXELS_PER_CORE / step_seconds), 1)


def epoch_seconds(
    images: Sequence[EpochImage], cases: dict[str, Report], times: dict[str, StepTime]
) -> float:
    """On one group of devices. Each image is scaled from the planned case nearest in size."""
    pixels = {name: math.prod(case["size"]) for name, case in cases.items()}
    total = 0.0
    for image in images:
        name = min(pixels, key=lambda name: abs(math.log(image.pixels / pixels[name])))
        scale, case = image.pixels / pixels[name], cases[name]
        if case["sweeps"] and case["foreground_share"]:  # only tiles skip the background
            scale *= image.foreground_share / case["foreground_share"]
        total += times[name].seconds(scale if image.training else scale * _VALIDATION_WORK)
    return total


def probed(
    workload: Workload,
    budget: devices.Budget,
    device: torch.device,
    dtype: torch.dtype | None,
    cases: dict[str, Report],
) -> dict[str, StepTime]:
    """Time a real step on a crop of noise, and scale it by the pixels and the work of each case."""
    size = cases["largest"]["size"]
    # A batch of large images is probed on smaller crops, but none that a network would refuse.
    most = _PROBE_PIXELS[device.type]
    side = max(round((most / workload.batch) ** (1 / len(size))), 64)
    extent = tuple(min(side, length) for length in size)
    sample, ranks = workload.arguments(workload.noise(extent), real=True), budget.ranks
    tiled = bool(cases["largest"]["sweeps"])
    tile = budget.tile or (side // 2 if tiled else None)
    net = Runner(workload.objective, limits_of(workload.config.memory))
    net.ledger.budgets[device] = replace(budget, tile=tile, ranks=1)
    for _ in range(2):  # the first warms up
        with autocast(device, dtype):
            start = time.perf_counter()
            net.decide(*sample)
            planning = time.perf_counter() - start
            output = trees.tensors(net(*sample))[0]
        with without_tf32():
            output.sum().backward()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        seconds = max(time.perf_counter() - start - 2 * planning, 0)
    rate = seconds / ranks / math.prod(extent) / (net.last_plan.work_ratio if net.last_plan else 1)
    return {
        name: StepTime(rate * math.prod(case["size"]) * case["work_ratio"], planning)
        for name, case in cases.items()
    }
