"""A run's model as the commands use it. `trained.py` is its public face."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gigatrain.config.schema import Memory
from gigatrain.data.covariates import encode
from gigatrain.data.samples import ScaledImage
from gigatrain.engine.backend.devices import default_device, scratch_folder
from gigatrain.engine.backend.ranks import Ranks
from gigatrain.engine.precision import autocast, inference_dtype
from gigatrain.engine.runner import Runner
from gigatrain.errors import Error
from gigatrain.features.files import FeatureFile, open_features
from gigatrain.features.places import places_on
from gigatrain.images.image import Image
from gigatrain.images.intensity import default_intensity
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.opening import Spacing, open_channels, open_pyramid
from gigatrain.images.storage.arrays import OnDisk
from gigatrain.models.classifier import Classifier
from gigatrain.runs.budgets import limits_of
from gigatrain.runs.failures import errors_naming
from gigatrain.runs.saved import folder
from gigatrain.tasks.base.prediction import OpenedImage, Prediction, Writer

log = logging.getLogger("gigatrain")


class LoadedModel:
    def __init__(
        self, card: folder.ModelCard, module: nn.Module, memory: Memory, run: Path
    ) -> None:
        self.card, self.module, self.run = card, module, run.absolute()
        self.task = card.make_task()
        self.predictor = self.task.predictor(self.task)
        self.fingerprint = folder.fingerprint(run)  # of the weights
        self.precision = folder.read_precision(run)
        self.team = Ranks()  # the ranks that share each image
        self.on_tile: Callable[[int, int, float], None] | None = None
        self.upcoming: Iterable[Image] = ()  # the next case's input, to decode ahead
        self.members: Sequence[LoadedModel] = ()  # if it is an ensemble
        self.reserved = 0  # bytes of the budget that the rest of its ensemble takes
        self.memory = memory
        self._runners: dict[tuple, Runner] = {}

    def open(
        self,
        paths: Sequence[Path],
        mpp: float | None,
        spacing: Spacing | None,
        foreground: Path | None,
    ) -> OpenedImage:
        """`paths` are the files of one image."""
        preprocessing = self.card.preprocessing
        if preprocessing.of_features:
            pyramid: Pyramid = open_features(*paths)
        else:
            pyramid = open_channels(paths, mpp, spacing, preprocessing.read_as, preprocessing.alpha)
        scaled = preprocessing.scaled(pyramid, foreground)
        return OpenedImage(paths[0].name, pyramid, scaled, preprocessing)

    def place(
        self, opened: OpenedImage, slide: Path, mpp: float | None, spacing: Spacing | None
    ) -> None:
        """Give a feature file its slide, if it can have a heatmap there."""
        assert isinstance(opened.pyramid, FeatureFile)
        if not isinstance(self.module, Classifier):
            return log.warning("%s gets no heatmap, which needs the built-in pooling.", opened.name)
        orientation = opened.preprocessing.read_as
        pyramid = self.team.each(lambda: open_pyramid(slide, mpp, spacing, orientation))
        if (places := places_on(opened.pyramid, pyramid)) is None:
            advice = "Give an h5 file with 'coords'"
            return log.warning("%s has no coordinates, so no heatmap. %s.", opened.name, advice)
        view = pyramid.view(None)
        scaled = ScaledImage(view, default_intensity(pyramid).measure(view, pyramid), 0)
        as_stored = {"kind": pyramid.kind, "channels": view.shape[0]}
        preprocessing = opened.preprocessing.model_copy(update=as_stored)
        opened.slide = OpenedImage(opened.name, pyramid, scaled, preprocessing), places

    def check_case(self, images: int, covariates: Mapping[str, str]) -> None:
        """Raise unless the model takes so many images together, and just these covariates."""
        if images > 1 and not self.task.pools_bags:
            raise Error("The model was trained without data.bag. Give it one image at a time.")
        wanted = [covariate.name for covariate in self.task.used_covariates]
        if set(wanted) != set(covariates):
            takes = f"the covariates {', '.join(wanted)}" if wanted else "no covariates"
            fix = "Leave them out."
            if wanted:
                fix = (
                    "Give a table with those columns, or in Python `covariates` with those keys. "
                    "An empty cell, or None, is a missing value."
                )
            raise Error(f"The model takes {takes}. {fix}")
        encode(self.task.used_covariates, [covariates[name] for name in wanted])  # or it raises

    def predict(
        self, images: Sequence[OpenedImage], covariates: Mapping[str, str], files: bool
    ) -> tuple[Prediction, Sequence[Writer]]:
        """One case, with a writer for each of its images."""
        name = ", ".join(opened.pyramid.levels[0]._name for opened in images)
        with torch.no_grad(), errors_naming(name):
            return self.predictor.predict_case(self.module, self._stream, images, covariates, files)

    def _stream(self, module: nn.Module) -> Callable[..., Any]:
        # A task wraps the network alike for each image. The first wrapper serves them all, so that
        # its runner's plans are reused.
        key = type(module), self.module, self.team
        if key not in self._runners:
            self._runners[key] = Runner(module, limits_of(self.memory), self.team, self.reserved)
        runner = self._runners[key]
        sink = partial(OnDisk, folder=scratch_folder(None)) if self.task.per_pixel else None
        # The caller may have moved `module` since it was loaded.
        device = next(self.module.parameters(), torch.empty(0)).device

        def call(*images: Any, number: int = 0, passes: int = 1) -> Any:
            """It is pass `number`, from 0, of those that the image takes."""

            def on_tile(done: int, tiles: int, share: float) -> None:
                if self.on_tile:
                    self.on_tile(number * tiles + done, passes * tiles, (number + share) / passes)

            with autocast(device, inference_dtype(self.precision, device.type)):
                return runner.run(images, on_tile=on_tile, sink=sink, upcoming=self.upcoming)

        return call


def load_model(
    run: Path,
    memory: int | str | None = None,
    host_memory: int | str | None = None,
    trust_code: bool = False,
) -> LoadedModel:
    """The arguments are those of `gigatrain.load`."""
    card, module = folder.read_network(run, trust_code, weights=True)
    device = default_device()
    if host_memory is None and memory is not None and device.type == "cpu":
        host_memory = 0
    budget = Memory.model_construct(device=memory, host=host_memory)
    return LoadedModel(card, module.to(device).eval(), budget, run)
