"""`estimate-memory`: what a training step will take, from the plan that `fit` would follow."""

import copy
import math
import re
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import nn

from gigatrain.config.files import apply_override, load_config, validate
from gigatrain.config.schema import DEFAULT_MODELS, Config, Memory
from gigatrain.data.augment import Augmenter
from gigatrain.data.problems import Problems
from gigatrain.data.reading import Preprocessing
from gigatrain.data.samples import Picture, Sample
from gigatrain.engine import devices, trees
from gigatrain.engine.ranks import Ranks
from gigatrain.engine.stream import Streamed
from gigatrain.errors import Error
from gigatrain.images.image import Image, Region, lengths
from gigatrain.images.intensity import Intensity, Tones
from gigatrain.models.build import set_training
from gigatrain.runs import folder
from gigatrain.runs.figures import Report, figures
from gigatrain.runs.setup import (
    autocast,
    autocast_dtype,
    blamed_on,
    make_network,
    open_study,
    optimizer_bytes,
    streamed,
    work,
)
from gigatrain.tasks import TASKS, Task
from gigatrain.units import format_shape

_PROBE_PIXELS = {"cpu": 2**20, "cuda": 2**25}


@dataclass
class Request:
    config: Path | None
    overrides: list[str]
    model: str | None
    size: str | None
    memory: str | None
    device: str | None
    probe: bool
    trust_code: bool
    per_image: int = 1


@dataclass
class _Subject:
    config: Config
    task: Task
    how: Preprocessing
    objective: nn.Module
    samples: dict[str, Sample]  # the largest, and perhaps the median
    epoch: list[float] | None = None  # each image's pixels; a validation image's count a quarter

    def noise(self, extent: tuple[int, ...]) -> Sample:
        def image(channels: int) -> Image:
            return _Noise(f"A {format_shape(extent)} image", (channels, *extent), np.uint8, None)

        source, target = (
            Picture(image(count), Tones((0,), (255,), clip=False), 0)
            for count in (self.how.channels, self.task.outputs)
        )
        return Sample(source, image(1), target)

    def arguments(self, sample: Sample) -> list[Image]:
        return self.task.arguments(sample, self.how)


class _Noise(Image):
    def _read(self, region: Region) -> np.ndarray:
        shape = self.shape[0], *lengths(region)
        return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def estimate(request: Request) -> Report:
    report: Report = {"machine": _machine()}
    if not (request.config or request.model or request.size):
        return report | {"untiled_sides": _untiled_sides(request)}
    subject = _subject(request)
    net, device = _planner(subject, request)
    budget = net._budget(device)
    dtype = autocast_dtype(subject.config.train.precision, budget.kind)
    cases = {}
    for name, sample in subject.samples.items():
        image = sample.source.image
        with autocast(device, dtype), blamed_on(image._name):
            cases[name] = figures(net, budget, image, net._foresee(*subject.arguments(sample)))
    if request.probe:
        _probe(subject, net, device, dtype, cases)
    return (
        report
        | cases["largest"]
        | {
            "model": subject.config.model.name,
            "planned_for": budget.kind,
            "devices_per_image": budget.ranks,
            "precision": str(dtype or torch.float32).removeprefix("torch."),
            "budget": {"device": budget.device, "host": budget.host, "scratch": budget.scratch},
            "median": cases.get("median"),
        }
    )


def _machine() -> Report:
    found = [
        {"name": f"cuda:{i} ({torch.cuda.get_device_name(i)})"}
        | dict(zip(("free_bytes", "total_bytes"), torch.cuda.mem_get_info(i), strict=True))
        for i in range(torch.cuda.device_count())
    ]
    host = {"free_bytes": devices.free_host_bytes(), "total_bytes": psutil.virtual_memory().total}
    return {
        "devices": [*found, {"name": "cpu"} | host],
        "scratch_folder": str(devices.scratch_folder(None)),
    }


def _planner(subject: _Subject, request: Request) -> tuple[Streamed, torch.device]:
    config, memory = subject.config, subject.config.memory
    device = torch.device("cpu") if request.device == "cpu" else devices.default_device()
    if request.memory:
        memory = validate(
            Memory, memory.model_dump() | {"device": request.memory}, "--memory", Path()
        )
    net = streamed(subject.objective.to(device), memory)
    net._reserved = optimizer_bytes(net, config.train.optimizer)
    set_training(net, config.model)
    if request.device and request.device != device.type:
        if memory.device is None:
            raise Error("There is no GPU here to ask. Give the card's size, as in --memory 24GB.")
        if request.probe:
            raise Error(
                "--probe measures this machine, which has no GPU. Leave out one of the two."
            )
    budget = net._budget(device)
    net._budgets[device] = replace(
        budget, kind=request.device or budget.kind, ranks=request.per_image
    )
    return net, device


def _untiled_sides(request: Request) -> Report:
    """The largest square that plain PyTorch can train on within the budget."""
    sides: Report = {}
    for name in ("resnet18", "resnet50"):
        subject = _subject(replace(request, model=name, size="4096x4096"))
        net, device = _planner(subject, request)
        budget = net._budget(device)
        with autocast(device, autocast_dtype("auto", budget.kind)):
            need = net._untiled(*subject.arguments(subject.samples["largest"]))
        room = max(budget.device - net._reserved - need.weights, 0)
        sides |= {"budget_bytes": budget.device, name: int(4096 * math.sqrt(room / need.peak))}
    return sides


def _parse_size(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d{0,7}([xX×][1-9]\d{0,7}){1,2}", text.replace(" ", "")):
        raise Error(f"--size {text} is not a size. Write HxW or DxHxW, as in 50000x70000.")
    return tuple(map(int, re.findall(r"\d+", text)))


def _subject(request: Request) -> _Subject:
    extent = _parse_size(request.size) if request.size else None
    run = Path(request.model) if request.model and Path(request.model).is_dir() else None
    named = [f"model.name={request.model}"] if request.model and not run else []
    overrides = [*request.overrides, *named]
    if request.config and run:
        raise Error(f"Give either a config or the run {run}, not both.")
    if request.config:
        subject = _of_data(load_config(request.config, overrides), request.probe and not extent)
    elif extent is None:
        raise Error("Give the image's size as well, as in --size 50000x70000, or a config.")
    elif run:
        card, module = folder.read_network(run, request.trust_code)
        config, task, how = (
            load_config(run / "config.yaml", overrides),
            card.make_task(),
            card.preprocessing,
        )
        objective = task.objective(module, lambda *_: copy.deepcopy(module), config, how)
        subject = _Subject(config, task, how, objective, {})
    else:
        subject = _of_name(overrides, len(extent))
    if extent and len(extent) != subject.how.rank:
        raise Error(f"The model takes images with {subject.how.rank} axes. Correct --size.")
    if extent:
        subject.samples = {"largest": subject.noise(extent)}
    return subject


def _of_data(config: Config, whole_epoch: bool) -> _Subject:
    study = open_study(config, Problems(config.data.table), Ranks())[1]
    task, how, cases = study.task, study.how, study.by_size("train")
    augmenter, generator = Augmenter.of(config, how.kind, how.rank), np.random.default_rng(0)
    objective, samples = make_network(config, task, how, weights=False).objective, {}
    for name, case in {"largest": cases[-1], "median": cases[(len(cases) - 1) // 2]}.items():
        sample = study.sample(case)
        sample = task.partnered(sample, [sample.target or sample.source], generator)
        samples[name] = augmenter(sample, generator) if config.data.crop else sample
    subject = _Subject(config, task, how, objective, samples)
    if whole_epoch:
        limit = math.prod(augmenter.crop or [math.inf])
        sizes = {
            split: [work(study.sample(c).source.image) for c in study.by_size(split)]
            for split in ("train", "val")
        }
        subject.epoch = [min(size, limit) for size in sizes["train"]] + [
            size / 4 for size in sizes["val"]
        ]
    return subject


def _of_name(overrides: list[str], rank: int) -> _Subject:
    given: dict[str, Any] = {"data": {"table": "."}, "output": ".", "model": {}}
    for override in overrides:
        apply_override(given, override)
    tasks = {name: task for task, name in DEFAULT_MODELS.items()}
    given.setdefault("task", tasks.get(given["model"].get("name"), "classification"))
    config = validate(Config, given, "estimate-memory", Path.cwd())
    how = Preprocessing(
        kind="slide" if rank == 2 else "ct",
        rank=rank,
        channels=3 if rank == 2 else 1,
        spacing=None,
        usual_spacing=None,
        intensity=Intensity("display"),
        background=None,
        own_masks=False,
    )
    task = TASKS[config.task].example(config, how.channels)
    return _Subject(config, task, how, make_network(config, task, how, weights=False).objective, {})


def _probe(
    subject: _Subject, net: Streamed, device: torch.device, dtype: Any, cases: dict[str, Report]
) -> None:
    """Time a real step on a crop of noise, and scale it by the pixels and the work of each case."""
    image = subject.samples["largest"].source.image
    side = round(_PROBE_PIXELS[device.type] ** (1 / (len(image.shape) - 1)))
    extent = tuple(min(side, size) for size in image.shape[1:])
    sample, ranks = subject.arguments(subject.noise(extent)), net._budget(device).ranks
    tiled = bool(cases["largest"]["sweeps"])
    budget = replace(net._budget(device), tile=side // 2 if tiled and not net._tile else net._tile)
    net._budgets[device] = replace(budget, ranks=1)
    for _ in range(2):  # the first warms up
        with autocast(device, dtype):
            start = time.perf_counter()
            net._choose(*sample)
            planning = time.perf_counter() - start
            output = trees.tensors(net(*sample))[0]
        output.sum().backward()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        seconds = max(time.perf_counter() - start - 2 * planning, 0)
    rate = (
        seconds / ranks / math.prod(extent) / (net._last_plan.work_ratio if net._last_plan else 1)
    )
    for case in cases.values():
        case["step_seconds"] = planning + rate * math.prod(case["size"]) * case["work_ratio"]
    if subject.epoch:
        typical = cases["median"]
        per_pixel = rate * typical["work_ratio"] / typical["foreground_share"]
        cases["largest"]["epoch_seconds"] = sum(
            planning + per_pixel * pixels for pixels in subject.epoch
        )
