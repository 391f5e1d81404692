"""The forecast of a step as plain numbers, for `estimate-memory` and for a run's report."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import psutil

from gigatrain.engine import Forecast
from gigatrain.tasks.objective import Call

Report = dict[str, Any]

# What a process grows by once it computes, besides tensors: kernels, threads, decoders, the heap.
_RUNNING_BYTES = 250 * 2**20
COSTLY = 2  # times the work of plain training
_CUDA_BYTES = 2**30  # an allowance in RAM for CUDA's libraries, and for cuDNN's cache of plans


class PlannedCall(NamedTuple):
    call: Call
    forecast: Forecast


def main_call(step: Sequence[PlannedCall]) -> PlannedCall:
    """The call whose plan stands for the step's: the one that plain PyTorch would need most for."""
    return max(step, key=lambda planned: planned.forecast.untiled.total)


def is_costly(report: Report) -> bool:
    """Whether a step repeats so much work, or uses the disk, that a user should hear why."""
    ratio = report["foreground_work_ratio"] or report["work_ratio"]
    return bool(report["sweeps"]) and (ratio > COSTLY or report["scratch_bytes"] > 0)


def _flops(step: Sequence[PlannedCall]) -> int | None:
    each = [forecast.flops for _, forecast in step]
    return None if None in each else round(sum(filter(None, each)))


def step_report(step: Sequence[PlannedCall]) -> Report:
    """The report of a step. Its calls run in turn, so their work adds up and memory does not."""
    (call, main), forecasts = main_call(step), [forecast for _, forecast in step]
    peak, budget, need = max(forecasts, key=lambda one: one.device_bytes), main.budget, main.untiled
    plans = [forecast.plan for forecast in forecasts if forecast.plan]
    growth = max(forecast.resident_growth for forecast in forecasts) + _RUNNING_BYTES
    # A bag's first pass over its images is work that plain PyTorch would not do.
    needed = [(c, (f.flops or 0) / f.work_ratio) for c, f in step if c.gradients or c.cached]
    plain, flops = sum(work for _, work in needed), _flops(step)
    on_foreground = sum(work * own.foreground_share for own, work in needed)
    report = {
        "image": call.name,
        "size": call.extent,
        "foreground_share": call.foreground_share,
        "untiled_bytes": need.total + budget.taken,
        "untiled_batch": call.batch * max(budget.device - need.weights, 0) // max(need.peak, 1),
        "device_bytes": peak.device_bytes,
        "host_bytes": max((plan.host_bytes for plan in plans), default=0),
        "scratch_bytes": max((plan.scratch_bytes for plan in plans), default=0),
        "tensor_bytes": max(forecast.tensor_bytes for forecast in forecasts),
        # The weights are in this process already, as they would be in `fit`.
        "process_bytes": psutil.Process().memory_info().rss
        + growth
        + (_CUDA_BYTES if budget.kind != "cpu" else 0),
        "step_flops": flops,
        "work_ratio": flops / plain if flops and plain and step[1:] else main.work_ratio,
        "foreground_work_ratio": flops / on_foreground if flops and on_foreground else None,
        "breakdown": peak.breakdown(),
        "sweeps": main.sweeps(call.extent),
        "gathered": main.plan.gathered if main.plan else (),
        "statistics": main.statistics(),
        "sampled": [
            {"cells": sample.cells.tiles, "drawn": round(sample.drawn)}
            for sample in (main.plan.samples.values() if main.plan else ())
        ],
    }
    if any(call.cached for call, _ in step):
        report["cached_step_flops"] = _flops([one for one in step if not one.call.cached])
    return report
