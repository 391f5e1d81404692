"""`estimate-memory`: what a training step will take, from the plan that `fit` would follow."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from gigatrain.commands.estimate import timing
from gigatrain.commands.estimate.gpu_specs import GpuSpec, gpu_named
from gigatrain.commands.estimate.request import Request
from gigatrain.commands.estimate.text import whole_run
from gigatrain.commands.estimate.workload import (
    Load,
    epoch_loads,
    examples,
    fold_count,
    noise,
    open_workload,
)
from gigatrain.config.files import validate
from gigatrain.config.schema import Memory
from gigatrain.distributed.job import Job
from gigatrain.engine import GPU_SHARE, autocast_dtype, default_device, describe_machine
from gigatrain.errors import Error
from gigatrain.report.plan import Report, is_costly, main_call, step_report
from gigatrain.train.step import Step, build_step
from gigatrain.train.study import Study
from gigatrain.units import parse_bytes

log = logging.getLogger("gigatrain")

_QUICK_CASES = 4  # of each split, whose background a quick estimate finds


def estimate(request: Request, study: Study | None = None) -> Report:
    """The estimate for a request. `study` is that of its config, if it is open already."""
    report: Report = {"machine": describe_machine()}
    if gpu := request.gpu:
        report |= {"card": gpu.name}
    if not (request.config or request.model or request.size):
        return report | {"untiled_sides": _untiled_sides(request)}
    step = _step(request, study)
    budget, dtype, chosen = step.session.budget, step.session.dtype, examples(step, request)
    planned = {name: list(map(step.plan_call, one.calls)) for name, one in chosen.items()}
    cases, times = {name: step_report(calls) for name, calls in planned.items()}, {}
    call, forecast = main_call(planned["largest"])
    advice = []
    if is_costly(cases["largest"]) and not request.quick:  # it takes two more plans
        advice = forecast.advice(timing.rates(gpu, dtype) if gpu else None)
    forecast.warn_if_wasteful(call.extent, advice)
    for name, case in cases.items() if gpu else ():
        case |= {"step_seconds": None, "cores_needed": None}
        if gpu and (time := timing.on_gpu(gpu, dtype, planned[name])):
            times[name], ranks = time, budget.ranks if case["sweeps"] else 1
            case["cores_needed"] = timing.cores_needed(chosen[name].decoded / ranks, time.seconds())
    if gpu:
        report |= {"epoch_seconds": None, "total_seconds": None}
    if request.probe:
        times = timing.probed(step, planned, request.quick)
    for name, time in times.items():
        cases[name]["step_seconds"] = time.seconds()
    if not request.size and len(times) == len(cases):
        known = {chosen[name].load: (times[name], bool(cases[name]["sweeps"])) for name in cases}
        report |= _whole_run(step, request, known)
    model = step.study.spec.model
    return (
        report
        | cases["largest"]
        | {
            "model": model.name,
            "small_unet": model.name == "unet" and "widths" not in model.args,
            "batch": call.batch,
            "planned_for": budget.kind,
            "devices_per_image": budget.ranks,
            "precision": str(dtype or torch.float32).removeprefix("torch."),
            "budget": {"device": budget.device, "host": budget.host, "scratch": budget.scratch},
            "median": cases.get("median"),
            "advice": advice,
        }
    )


def _whole_run(
    step: Step, request: Request, known: Mapping[Load, tuple[timing.StepTime, bool]]
) -> Report:
    spec, ranks = step.study.spec, step.session.budget.ranks
    teams, folds = max(request.devices // ranks, 1), fold_count(spec)
    loads = epoch_loads(step, _QUICK_CASES if request.quick else None)
    first_epoch, total = timing.run_time(step, known, loads, folds, teams)
    limit = 3600 * (spec.train.hours or math.inf)
    is_shortened = total > limit and "train.epochs" not in spec.given
    return {
        "epoch_seconds": first_epoch,
        "epoch_devices": min(teams, spec.train.images_per_step) * ranks,
        "total_seconds": limit if is_shortened else total,
        "epochs": spec.train.epochs,
        "folds": folds,
        "shortened": is_shortened,
    }


def time_of_run(config: Path, study: Study) -> str:
    """A sentence on how long the study's `fit` will take on one device of this machine."""
    device = default_device()
    gpu = gpu_named(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    request = Request(config, [], card=gpu.name if gpu else None, probe=not gpu, quick=True)
    level = log.level
    log.setLevel(logging.ERROR)  # fit and check say all that is to be said
    try:
        report = estimate(request, study)
    except Error as error:
        return f"The time of the run cannot be estimated. {error}"
    finally:
        log.setLevel(level)
    if not report["total_seconds"]:
        return "For the time of the run, use gigatrain estimate-memory --probe."
    source = f"by the data sheet of the {gpu.name}" if gpu else "by a short probe"
    return f"{whole_run(report)} on this {'CPU' if device.type == 'cpu' else 'GPU'}, {source}."


def _step(request: Request, study: Study | None = None) -> Step:
    """The step that `fit` would build, in a session with the budget that is asked about."""
    study, network = (study, None) if study else open_workload(request)
    memory, precision, gpu = study.spec.memory, study.spec.train.precision, request.gpu
    # A named GPU is planned without the one that is here, so that all machines answer alike.
    device = torch.device("cpu") if gpu or request.device == "cpu" else default_device()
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
    # The CPU stands in for an absent GPU, whose budget must not come out of this machine's RAM.
    here = memory.model_copy(update={"device": "0"}) if absent else memory
    if gpu and precision in ("auto", "fastest"):
        precision = "bf16" if gpu.has_bf16 else "fp32"
    session = Job(device=device).session(here, autocast_dtype(precision, kind))
    step = build_step(study, session, weights=False, network=network)
    session.budget = session.limits.budget(step.module, device, request.per_image)
    if absent:
        session.budget = replace(session.budget, kind=kind, device=_gpu_budget(memory.device, gpu))
    if study.spec.data.crop and study.task.outputs.dense and not (request.size or request.quick):
        step.study.find_labels()
    return step


def _gpu_budget(given: str | None, gpu: GpuSpec | None) -> int:
    """The budget that is given, or what `fit` would take of an idle GPU."""
    if given:
        if gpu and parse_bytes(given) > gpu.gigabytes * 2**30:
            log.warning(
                "The budget of %s is more than the %s's %d GB.", given, gpu.name, gpu.gigabytes
            )
        return parse_bytes(given)
    if gpu is None:
        raise Error(
            "This machine has no GPU. Name the card, as in --card h100, or give its size, "
            "as in --memory 24GB."
        )
    return int(GPU_SHARE * gpu.gigabytes * 1e9)


def _untiled_sides(request: Request) -> Report:
    """The largest square that plain PyTorch can train on within the budget."""
    sides: Report = {}
    for name in ("resnet18", "resnet50"):
        step = _step(replace(request, model=name, size="4096x4096"))
        (call,), _ = noise(step, (4096, 4096), 1)
        need, budget = step.session.plan_untiled(call.function, call.images)
        room = max(budget.device - need.weights, 0)
        sides |= {
            "budget_bytes": budget.device + budget.taken,
            name: int(4096 * math.sqrt(room / need.peak)),
        }
    return sides
