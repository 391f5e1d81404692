"""The network and the images that an estimate is for: a config's, or noise of a given size."""

import copy
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from gigatrain.config.files import apply_override, load_config, validate
from gigatrain.config.schema import Config
from gigatrain.config.task_keys import TASK_KEYS
from gigatrain.data.cases import Case, parts_of
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.data.problems import Problems
from gigatrain.data.samples import Sample, ScaledImage
from gigatrain.engine.backend.ranks import Ranks
from gigatrain.errors import Error
from gigatrain.images.image import Image, Region, lengths
from gigatrain.images.intensity import Intensity, Tones
from gigatrain.images.masks.background import Detector
from gigatrain.images.views.masked import Masked, masked_like
from gigatrain.runs.inspect.estimate.request import Request
from gigatrain.runs.saved import folder
from gigatrain.runs.study.network import make_network, with_network
from gigatrain.runs.study.opening import open_study
from gigatrain.runs.study.study import Study, computed_pixels
from gigatrain.tasks import Task, find_task
from gigatrain.units import format_shape

_MASK_CELLS = 2**18  # of the mask that --tissue makes


class EpochImage(NamedTuple):
    pixels: int
    foreground_share: float
    training: bool


@dataclass
class Workload:
    config: Config
    task: Task
    preprocessing: Preprocessing
    objective: nn.Module
    samples: dict[str, Sample] = field(default_factory=dict)  # the largest, and perhaps the median
    # For each sample: the stored pixels that a step decodes.
    decoded: dict[str, float] = field(default_factory=dict)
    epoch: list[EpochImage] = field(default_factory=list)
    batch: int = 1

    def noise(self, extent: tuple[int, ...], tissue: float = 1) -> Sample:
        def image(channels: int) -> Image:
            return _Noise(f"A {format_shape(extent)} image", (channels, *extent), np.uint8, None)

        def scaled(image: Image) -> ScaledImage:
            return ScaledImage(image, Tones((0,), (255,), clip=False), 0)

        source = image(self.preprocessing.channels)
        if tissue < 1:
            source = Masked(source, _round_mask(extent, tissue), 1)
        labels = masked_like(source, image(1), 0)
        return Sample(scaled(source), labels, scaled(image(self.task.outputs)))

    def arguments(self, sample: Sample, real: bool = False) -> list[Any]:
        """Images, or tensors for a batch. Unless `real`, these have no values."""
        images = self.task.arguments(sample, self.preprocessing)
        if self.batch == 1:
            return images
        # A meta tensor is not on the module's device, so its copy there is counted, as an image's.
        device = "cpu" if real else "meta"
        return [torch.rand(self.batch, *image.shape, device=device) for image in images]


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


def make_workload(request: Request) -> Workload:
    extent, run, tissue = request.extent, request.run, request.tissue or 1
    named = [f"model.name={request.model}"] if request.model and not run else []
    overrides = [*request.overrides, *named]
    if request.config:
        timed = bool(request.probe or request.card)
        workload = _of_data(load_config(request.config, overrides), timed and not extent)
    elif extent is None:
        raise Error("Give the image's size as well, as in --size 50000x70000, or a config.")
    elif run:
        workload = _of_run(run, overrides, request.trust_code)
    else:
        workload = _of_name(overrides, len(extent), request.channels, tissue < 1)
    if extent is None:
        return workload
    if len(extent) != workload.preprocessing.rank:
        raise Error(
            f"The model takes images with {workload.preprocessing.rank} axes. Correct --size."
        )
    if tissue < 1 and not (workload.preprocessing.background or workload.preprocessing.own_masks):
        raise Error(
            "This model keeps the background, so all of an image is computed. "
            "Leave out --tissue, or train with data.background=skip."
        )
    sample = workload.noise(extent, tissue)
    if workload.samples:  # a config's files, whose resolution holds for this image too
        per_pixel = workload.decoded["largest"] / max(
            computed_pixels(workload.samples["largest"].source.image), 1
        )
    else:
        per_pixel = 2 if _reads_target(workload.config) else 1
    workload.samples, workload.batch = {"largest": sample}, request.batch
    workload.decoded = {"largest": request.batch * per_pixel * computed_pixels(sample.source.image)}
    return workload


def _reads_target(config: Config) -> bool:
    return "target" in find_task(config.task).columns(config).files


def _of_data(config: Config, whole_epoch: bool) -> Workload:
    study = open_study(config, Problems(config.data.table), Ranks(), exact_split=False)[1]
    study, network = with_network(config, study, weights=False)
    augmenter, generator = study.augmenter(config), np.random.default_rng(0)
    task, cases = study.task, study.images_by_size("train")
    workload = Workload(config, task, study.preprocessing, network.objective)
    for name, case in {"largest": cases[-1], "median": cases[(len(cases) - 1) // 2]}.items():
        sample = study.sample(case)
        sample = task.with_target(sample, [sample.target or sample.source], generator)
        if augmenter.crop or augmenter.patches:
            sample = augmenter(sample, generator)
        workload.samples[name] = sample
        pixels = computed_pixels(sample.source.image)
        if sample.target and _reads_target(config):
            pixels += computed_pixels(sample.target.image)
        workload.decoded[name] = pixels * _stored_per_pixel(study, case)
    for split in ("train", "val") if whole_epoch else ():
        for case in parts_of(study.by_size(split)):
            image, training = study.sample(case).source.image, split == "train"
            extent = image.shape[1:]
            if training and augmenter.crop:
                extent = tuple(map(min, extent, augmenter.crop))
            pixels, share = math.prod(extent), image._foreground_share
            if training and augmenter.patches and pixels * share > augmenter.most_pixels:
                pixels, share = int(augmenter.most_pixels), 1
            workload.epoch.append(EpochImage(pixels, share, training))
    return workload


def _stored_per_pixel(study: Study, case: Case) -> float:
    """Pixels of the level that is read, for each that the network sees."""
    pyramid, spacing = study.dataset.image(case), study.preprocessing.spacing
    level = pyramid.level_for(spacing) if spacing and pyramid.affine is None else 0
    return math.prod(pyramid.levels[level].shape[1:]) / study.pixels(case)


def _of_run(run: Path, overrides: list[str], trust_code: bool) -> Workload:
    card, module = folder.read_network(run, trust_code)
    config = load_config(run / "config.yaml", overrides)
    task, preprocessing = card.make_task(), card.preprocessing
    objective = task.objective(module, lambda *_: copy.deepcopy(module), config, preprocessing)
    return Workload(config, task, preprocessing, objective)


def _of_name(overrides: list[str], rank: int, channels: int | None, masked: bool) -> Workload:
    given: dict[str, Any] = {"data": {"table": "."}, "output": ".", "model": {}}
    for override in overrides:
        apply_override(given, override)
    # Without a task, take the first whose default model this is.
    tasks = (task for task, keys in TASK_KEYS.items() if keys.model == given["model"].get("name"))
    given.setdefault("task", next(tasks, "classification"))
    config = validate(Config, given, "estimate-memory", Path.cwd())
    skips = masked and config.data.background != "keep"
    preprocessing = Preprocessing(
        kind="slide" if rank == 2 else "ct",
        rank=rank,
        channels=channels or (3 if rank == 2 else 1),
        spacing=None,
        usual_spacing=None,
        intensity=Intensity("display"),
        background=Detector("glass") if skips else None,
        own_masks=False,
    )
    task = find_task(config.task).example(config, preprocessing.channels)
    network = make_network(config, task, preprocessing, weights=False)
    return Workload(config, task, network.preprocessing, network.objective)
