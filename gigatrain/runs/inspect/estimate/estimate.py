"""`estimate-memory`: what a training step will take, from the plan that `fit` would follow."""

import logging
import math
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch
from torch import nn

from gigatrain.config.files import validate
from gigatrain.config.schema import Memory
from gigatrain.engine.backend import devices
from gigatrain.engine.backend.cuda_autocast import cuda_autocast
from gigatrain.engine.forecast import forecast, plain_need
from gigatrain.engine.precision import autocast, autocast_dtype
from gigatrain.engine.runner import warn_if_wasteful
from gigatrain.errors import Error
from gigatrain.models.tuning import set_training
from gigatrain.runs.budgets import limits_of, optimizer_bytes
from gigatrain.runs.failures import errors_naming
from gigatrain.runs.inspect.estimate import timing
from gigatrain.runs.inspect.estimate.gpu_specs import GpuSpec
from gigatrain.runs.inspect.estimate.request import Request
from gigatrain.runs.inspect.estimate.workload import Workload, make_workload
from gigatrain.runs.report.figures import Report, figures
from gigatrain.units import parse_bytes

log = logging.getLogger("gigatrain")


@dataclass
class _Setup:
    net: nn.Module
    device: torch.device  # of the weights: the CPU, if the card is not here
    budget: devices.Budget  # without the optimizer's state
    dtype: torch.dtype | None  # for autocast

    def autocast(self) -> AbstractContextManager:
        if self.dtype and self.budget.kind != self.device.type:
            return cuda_autocast(self.dtype)
        return autocast(self.device, self.dtype)


def estimate(request: Request) -> Report:
    report: Report = {"machine": _machine()}
    if gpu := request.gpu:
        report["card"] = gpu.name
    if not (request.config or request.model or request.size):
        return report | {"untiled_sides": _untiled_sides(request)}
    workload = make_workload(request)
    setup = _set_up(workload, request)
    net, budget, dtype = setup.net, setup.budget, setup.dtype
    cases, times = {}, {}
    for name, sample in workload.samples.items():
        image = sample.source.image
        with setup.autocast(), errors_naming(image._name):
            cells = workload.config.train.backward_samples
            step = forecast(net, workload.arguments(sample), budget, cells)
        if name == "largest" and step.plan:
            warn_if_wasteful(step.plan, image.shape[1:], budget)
        case = cases[name] = figures(net, image, step, workload.batch)
        if gpu:
            case |= {"step_seconds": None, "cores_needed": None}
            ranks = budget.ranks if step.plan else 1
            if time := timing.on_card(gpu, dtype, step, ranks):
                times[name], pixels = time, workload.decoded[name] / ranks
                case["cores_needed"] = timing.cores_needed(pixels, time.seconds())
    if gpu:
        report["epoch_seconds"] = None
    if request.probe:
        times = timing.probed(workload, budget, setup.device, dtype, cases)
    for name, time in times.items():
        cases[name]["step_seconds"] = time.seconds()
    if workload.epoch and len(times) == len(cases):
        # Groups beyond a step's images have nothing to do.
        groups = min(max(request.devices // budget.ranks, 1), workload.config.train.images_per_step)
        report["epoch_seconds"] = timing.epoch_seconds(workload.epoch, cases, times) / groups
        report["epoch_devices"] = groups * budget.ranks
    return (
        report
        | cases["largest"]
        | {
            "model": workload.config.model.name,
            "batch": workload.batch,
            "planned_for": budget.kind,
            "devices_per_image": budget.ranks,
            "precision": str(dtype or torch.float32).removeprefix("torch."),
            "budget": {
                "device": budget.device + budget.taken,
                "host": budget.host,
                "scratch": budget.scratch,
            },
            "median": cases.get("median"),
        }
    )


def _machine() -> Report:
    # torch also counts cards that it cannot use, and asking those anything raises.
    count = torch.cuda.device_count() if devices.default_device().type == "cuda" else 0
    found = [
        {"name": f"cuda:{i} ({torch.cuda.get_device_name(i)})"}
        | dict(zip(("free_bytes", "total_bytes"), torch.cuda.mem_get_info(i), strict=True))
        for i in range(count)
    ]
    host = {"free_bytes": devices.free_host_bytes(), "total_bytes": psutil.virtual_memory().total}
    return {
        "devices": [*found, {"name": "cpu"} | host],
        "scratch_folder": str(devices.scratch_folder(None)),
    }


def _set_up(workload: Workload, request: Request) -> _Setup:
    config, memory, gpu = workload.config, workload.config.memory, request.gpu
    # A named card is planned without the one that is here, so that all machines answer alike.
    device = torch.device("cpu") if gpu or request.device == "cpu" else devices.default_device()
    kind = "cuda" if gpu else request.device or device.type
    if request.memory:
        memory = validate(
            Memory, memory.model_dump() | {"device": request.memory}, "--memory", Path()
        )
    elif (
        gpu and memory.device and not any(o.startswith("memory.device=") for o in request.overrides)
    ):
        log.warning(
            "Planning with the %s's memory. For fit to do so too, remove memory.device (%s) from "
            "the config. To plan with that, give it as --memory.",
            gpu.name,
            memory.device,
        )
        memory = memory.model_copy(update={"device": None})
    absent = kind != device.type
    if absent and request.probe:
        raise Error("--probe measures this machine, which has no GPU. Leave out one of the two.")
    # The CPU stands in for an absent card, whose budget must not come out of this machine's RAM.
    here = memory.model_copy(update={"device": "0"}) if absent else memory
    net = workload.objective.to(device)
    set_training(net, config.model)
    budget = limits_of(here).budget(net, device, request.per_image)
    if absent:
        budget = replace(budget, kind=kind, device=_card_budget(memory.device, gpu))
    budget = budget.without(optimizer_bytes(net, config.train.optimizer))
    precision = config.train.precision
    if gpu and precision in ("auto", "fastest"):
        precision = "bf16" if gpu.has_bf16 else "fp32"
    return _Setup(net, device, budget, autocast_dtype(precision, kind))


def _card_budget(given: str | None, gpu: GpuSpec | None) -> int:
    """As given, or what `fit` would take of an idle card."""
    if given:
        if gpu and parse_bytes(given) > gpu.gigabytes * 2**30:
            log.warning(
                "The budget of %s is more than the %s's %d GB.", given, gpu.name, gpu.gigabytes
            )
        return parse_bytes(given)
    if gpu is None:
        raise Error(
            "There is no GPU here to ask. Name the card, as in --card h100, or give its size, "
            "as in --memory 24GB."
        )
    return int(devices.GPU_SHARE * gpu.gigabytes * 1e9)


def _untiled_sides(request: Request) -> Report:
    """The largest square that plain PyTorch can train on within the budget."""
    sides: Report = {}
    for name in ("resnet18", "resnet50"):
        workload = make_workload(replace(request, model=name, size="4096x4096"))
        setup = _set_up(workload, request)
        net, budget = setup.net, setup.budget
        with setup.autocast():
            need = plain_need(net, workload.arguments(workload.samples["largest"]), budget.kind)
        room = max(budget.device - need.weights, 0)
        sides |= {
            "budget_bytes": budget.device + budget.taken,
            name: int(4096 * math.sqrt(room / need.peak)),
        }
    return sides
