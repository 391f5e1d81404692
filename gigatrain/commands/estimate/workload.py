"""The step and the batches that an estimate is for: a config's, or noise of a given size."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from gigatrain.commands.estimate.request import Request
from gigatrain.config.conditions import TASKS, trains_on_vectors
from gigatrain.config.files import apply_override, load_config, make_config
from gigatrain.config.resolve import default_model, resolve
from gigatrain.config.spec import RunSpec
from gigatrain.data import splits
from gigatrain.data.cases import Case
from gigatrain.data.dataset import Dataset
from gigatrain.data.inputs.pixels import level_read
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.data.problems import Problems
from gigatrain.data.samples import Batch, Sample, ScaledImage, computed_pixels
from gigatrain.distributed.job import Job
from gigatrain.errors import Error
from gigatrain.images.image import Image, Region, lengths
from gigatrain.images.intensity import Intensity, Tones
from gigatrain.images.masks.background import Detector
from gigatrain.images.views.masked import Masked, masked_like
from gigatrain.store.run import Run
from gigatrain.tasks import TASKS as TASK_TYPES
from gigatrain.tasks import Task, case_table
from gigatrain.tasks.dense.averaging import times_covered
from gigatrain.tasks.dense.task import Dense
from gigatrain.tasks.network import Network
from gigatrain.tasks.objective import Call
from gigatrain.train.opening import open_study
from gigatrain.train.step import Step
from gigatrain.train.study import Study
from gigatrain.units import format_shape

_MASK_CELLS = 2**18  # of the mask that --tissue makes


class Load(NamedTuple):
    """The size of some images together."""

    pixels: float
    computed: float  # those that are not skipped as background

    @classmethod
    def of(cls, images: Sequence[Image]) -> "Load":
        pixels = sum(math.prod(image.shape[1:]) for image in images)
        return cls(pixels, sum(map(computed_pixels, images)))


class Example(NamedTuple):
    """One step to plan."""

    calls: list[Call]
    load: Load
    decoded: float  # the stored pixels that it decodes


def open_workload(request: Request) -> tuple[Study, Network | None]:
    """The study that is asked about, and its network if a run has stored one."""
    extent, run = request.extent, request.run
    named = [f"model.name={request.model}"] if request.model and not run else []
    overrides, job = [*request.overrides, *named], Job(device=torch.device("cpu"))
    if request.config:
        return open_study(load_config(request.config, overrides), job, exact_split=False), None
    if extent is None:
        raise Error("Give the image's size as well, as in --size 50000x70000, or a config.")
    if run:
        stored = Run.at(run).members[0]  # all folds have one network
        network = stored.network(request.trust_code, weights=False)
        return _without_cases(
            stored.spec(overrides), stored.task, network.preprocessing, job
        ), network
    given: dict[str, Any] = {"data": {"table": "."}, "output": ".", "model": {}}
    for override in overrides:
        apply_override(given, override)
    # Without a task, take the first whose default model this is.
    tasks = (task for task in TASKS if default_model(task) == given["model"].get("name"))
    given.setdefault("task", next(tasks, "classification"))
    config, rank = make_config(given, "estimate-memory", Path.cwd()), len(extent)
    skips = (request.tissue or 1) < 1 and config.data.background != "keep"
    preprocessing = Preprocessing(
        kind="slide" if rank == 2 else "ct",
        rank=rank,
        channels=request.channels or (3 if rank == 2 else 1),
        spacing=None,
        usual_spacing=None,
        intensity=Intensity("display"),
        background=Detector("glass") if skips else None,
        own_masks=False,
    )
    spec = resolve(config, preprocessing.summary)
    task = TASK_TYPES[spec.task].example(spec, preprocessing.channels)
    return _without_cases(spec, task, preprocessing, job), None


def _without_cases(spec: RunSpec, task: Task, preprocessing: Preprocessing, job: Job) -> Study:
    return Study(spec, task, preprocessing, Dataset([], Problems(spec.data.table), job))


def examples(step: Step, request: Request) -> dict[str, Example]:
    """The steps of the largest and the median training case, or else one of `--size`."""
    study, preprocessing, by_name = step.study, step.study.preprocessing, {}
    cases, tissue = study.by_size("train"), request.tissue or 1
    per_pixel = 2.0 if "target" in case_table(study.spec).columns.files else 1.0
    if not (extent := request.extent):
        for name, case in {"largest": cases[-1], "median": cases[(len(cases) - 1) // 2]}.items():
            batch = step.example(case)
            load = Load.of([one.image for sample in batch.samples for one in sample.sources])
            decoded = load.computed * per_pixel * _stored_per_pixel(study, case)
            by_name[name] = Example(step.calls(batch, training=True), load, decoded)
        return by_name
    if len(extent) != preprocessing.rank:
        raise Error(f"The model takes images with {preprocessing.rank} axes. Correct --size.")
    if tissue < 1 and not (preprocessing.background or preprocessing.own_masks):
        raise Error(
            "This model keeps the background, so all of an image is computed. "
            "Leave out --tissue, or train with data.background=skip."
        )
    if cases:  # a config's files, whose resolution holds for this image too
        per_pixel *= _stored_per_pixel(study, cases[-1])
    calls, load = noise(step, extent, request.batch, tissue)
    return {"largest": Example(calls, load, load.computed * per_pixel)}


def _stored_per_pixel(study: Study, case: Case) -> float:
    """Pixels of the level that is read, for each that the network sees."""
    case = max(case.parts, key=study.pixels)
    if not (opened := study.dataset.input(case)).has_pixels:
        return 1
    level = opened.pyramid.levels[level_read(opened.pyramid, study.preprocessing.spacing)]
    return math.prod(level.shape[1:]) / study.pixels(case)


class EpochLoads(NamedTuple):
    training: list[Load]  # of each batch
    validation: list[Load]  # of each batch
    whole: list[Load]  # of each training and validation case, without crops


def epoch_loads(step: Step, measured: int | None = None) -> EpochLoads:
    """The loads of an epoch. Finding background reads pixels, so `measured` can limit the cases.

    Each of the other cases is then taken to be like one of a similar size.
    """
    study, spec, augmenter = step.study, step.study.spec, step.sampler.augmenter

    def whole(split: str) -> list[tuple[Load, int]]:
        cases = study.by_size(split)
        stride = math.ceil(len(cases) / measured) if measured else 1
        alike = (min(n // stride * stride + stride // 2, len(cases) - 1) for n in range(len(cases)))
        each = ([source.image for source in study.sample(cases[n]).sources] for n in alike)
        return [(Load.of(images), len(images)) for images in each]

    def drawn(load: Load, images: int) -> Load:
        most = images * augmenter.most_pixels
        if spec.data.crop:
            return Load(*(most * n / load.pixels for n in load))
        return Load(most, most) if augmenter.patch and load.computed > most else load

    def validated(load: Load, case: Case) -> Load:
        if not (isinstance(study.task, Dense) and study.task.windows):
            return load
        extent = study.dataset.input(case).view(study.preprocessing).shape[1:]
        return Load(*(times_covered(extent, study.task.windows) * n for n in load))

    training, validation = whole("train"), [load for load, _ in whole("val")]
    computed = list(map(validated, validation, study.by_size("val")))
    size = spec.train.batch_size
    return EpochLoads(
        _in_batches([drawn(*case) for case in training] * spec.data.crops, size),
        _in_batches(computed, size if trains_on_vectors(spec) else 1),
        [load for load, _ in training] + validation,
    )


def _in_batches(loads: Sequence[Load], size: int) -> list[Load]:
    batches = (loads[first : first + size] for first in range(0, len(loads), size))
    return [Load(*map(sum, zip(*batch, strict=True))) for batch in batches]


def fold_count(spec: RunSpec) -> int:
    """The number of models that `fit` trains."""
    if spec.data.fold != "all":
        return 1
    table = case_table(spec)
    cases = table.cases(by_split=not isinstance(spec.data.folds, int))
    return len(splits.fold_names(table.data, table.open(), cases))


def noise(
    step: Step, extent: tuple[int, ...], batch: int, tissue: float = 1, real: bool = False
) -> tuple[list[Call], Load]:
    """The calls of a step on noise. A batch is made of tensors, which have values if `real`."""

    def image(channels: int) -> Image:
        return _Noise(f"a {format_shape(extent)} image", (channels, *extent), np.uint8, None)

    def scaled(image: Image) -> ScaledImage:
        return ScaledImage(image, Tones((0,), (255,), clip=False), 0)

    source = image(step.study.preprocessing.channels)
    if tissue < 1:
        source = Masked(source, _round_mask(extent, tissue), 1)
    labels, target = masked_like(source, image(1), 0), image(step.study.task.outputs.channels)
    sample = Sample(scaled(source), labels, scaled(target))
    calls = step.calls(Batch((Case(0, ()),), (sample,)), training=True)
    if batch > 1:
        # A meta tensor is not on the module's device, so its copy there is counted, as an image's.
        call, device = calls[-1], "cpu" if real else "meta"
        if calls[0].cached:  # a loop of one's own has no cache
            call = call._replace(function=step.module, images=calls[0].images)
        calls = [
            call._replace(images=[torch.rand(batch, *i.shape, device=device) for i in call.images])
        ]
    return calls, Load.of([source] * batch)


class _Noise(Image):
    def _read(self, region: Region) -> np.ndarray:
        shape = self.shape[0], *lengths(region)
        return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def _round_mask(extent: tuple[int, ...], share: float) -> np.ndarray:
    """One piece of tissue: that share of the cells which is nearest to the centre."""
    cells = [min(size, round(_MASK_CELLS ** (1 / len(extent)))) for size in extent]
    distance = sum(axis**2 for axis in np.ix_(*(np.linspace(-1, 1, count) for count in cells)))
    mask = np.zeros(cells, bool)
    mask.flat[np.argsort(distance, axis=None)[: math.ceil(share * mask.size)]] = True
    return mask
