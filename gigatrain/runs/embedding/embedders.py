"""From an image to its features: by an encoder's name, or by a trained run."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gigatrain.config.files import validate
from gigatrain.config.schema import Config
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.data.resolution import settled_spacing
from gigatrain.engine.execute.progress import OnTile
from gigatrain.engine.precision import autocast, autocast_dtype, inference_dtype
from gigatrain.engine.runner import Runner
from gigatrain.errors import Error
from gigatrain.features.cache import unnamed
from gigatrain.features.vectors import RawBag
from gigatrain.features.writing import Embedding, read_record
from gigatrain.images.image import Cropped, Image
from gigatrain.images.levels.pyramid import Approximate
from gigatrain.images.opening import open_pyramid
from gigatrain.images.views.masked import Masked
from gigatrain.models.backbones import feature_map
from gigatrain.models.classifier import Classifier
from gigatrain.models.encoders import load_encoder
from gigatrain.models.tracing import computation_digest
from gigatrain.patchwise import Patchwise
from gigatrain.runs.budgets import limits_of
from gigatrain.runs.failures import errors_naming
from gigatrain.runs.inference.model import load_model
from gigatrain.runs.inference.staleness import Request, model_digest
from gigatrain.runs.processes.job import Job
from gigatrain.runs.saved.folder import CARD
from gigatrain.runs.study.encoding import FeatureMap, encode, without_backbone
from gigatrain.runs.study.network import warn_of_scale
from gigatrain.units import format_shape


@dataclass
class Settings:
    model: str  # an encoder's name, or a run folder
    patch: int | None = None
    mpp: float | None = None
    precision: str | None = None
    memory: str | None = None
    masks: bool = False  # whether the user gives foreground masks
    trust_code: bool = False

    @property
    def run(self) -> Path | None:
        folder = Path(self.model)
        return folder if (folder / CARD).exists() or (folder / "config.yaml").exists() else None


class Embedder:
    identity: str  # all that the features depend on, besides the image

    def __call__(self, request: Request, on_tile: OnTile | None) -> Embedding:
        raise NotImplementedError


def make_embedder(
    settings: Settings, requests: Sequence[Request], output: Path, job: Job
) -> Embedder:
    if settings.run:
        return _OfRun(settings.run, settings, job)
    return _ByName(settings, requests, output, job)


def _spacing_of_folder(requests: Sequence[Request], output: Path) -> Approximate | None:
    """The resolution that the files in `output` have, or else the one that suits the images."""
    for record in filter(None, map(read_record, sorted(output.glob("*.h5")))):
        if isinstance(facts := json.loads(record["encoder"])[-1], dict):
            return Approximate(facts["spacing"])
    pyramids = []
    for request in requests:
        with suppress(Error):  # it is reported when the image has its turn
            pyramids.append(open_pyramid(request.image, request.mpp, request.spacing))
    return settled_spacing([p for p in pyramids if len(p.levels[0].shape) == 3])


class _ByName(Embedder):
    """Takes each whole patch that touches the foreground, with its pixels as the file has them."""

    def __init__(
        self, settings: Settings, requests: Sequence[Request], output: Path, job: Job
    ) -> None:
        given = {
            "task": "classification",
            "data": {
                "table": "",
                "mpp": settings.mpp,
                "foreground": "-" if settings.masks else None,
            },
            "model": {"name": settings.model, "patch": settings.patch},
            "memory": {"device": settings.memory, "host": "0"},
            "output": "",
        }
        if ".py:" in settings.model:
            given["model"] = {"backbone": settings.model, "patch": settings.patch}
        self._config = config = validate(Config, given, "embed", Path.cwd())
        with torch.random.fork_rng([]):
            torch.manual_seed(0)  # for a network without published weights
            self._encoder = encoder = load_encoder(config.model)
        self._name, self._device = Path(settings.model).name, job.device
        self._dtype = autocast_dtype(settings.precision or "auto", job.device.type)
        self._runner = Runner(encoder.module.to(job.device), limits_of(config.memory), job.team)
        self._runner.always_tile()  # a whole call would compute the background too
        facts = [encoder.identity, encoder.mean, encoder.std, config.data.mpp, str(self._dtype)]
        self._fixed: dict[str, Any] = {"channels": encoder.channels}  # the same for every image
        if not config.data.mpp:
            spacing = job.world.from_first(lambda: _spacing_of_folder(requests, output))
            self._fixed["spacing"] = spacing
            facts += [{"spacing": spacing}] if spacing else []
        self.identity, self._checked = json.dumps(facts), False

    def __call__(self, request: Request, on_tile: OnTile | None) -> Embedding:
        encoder, team = self._encoder, self._runner.ranks
        pyramid = team.each(lambda: open_pyramid(request.image, request.mpp, request.spacing))
        if len(pyramid.levels[0].shape) != 3:
            raise Error(f"{request.image} is a volume. Give a run that was trained on volumes.")
        preprocessing = Preprocessing.of(self._config, [pyramid], (), skip_glass=True)
        preprocessing = preprocessing.model_copy(update=self._fixed)
        if not self._checked:
            warn_of_scale(self._config.model, preprocessing)
            self._checked = True
        scaled = team.each(lambda: preprocessing.scaled(pyramid, request.foreground))
        patches, keep = _whole_patches(preprocessing.view(pyramid), scaled.image, encoder.patch)
        image = replace(scaled, image=patches).normalized(encoder.mean, encoder.std)
        with errors_naming(request.image), autocast(self._device, self._dtype):
            spool = encode(self._runner, image, on_tile, keep)
        steps = pyramid.grid(preprocessing.spacing)[1]
        return Embedding(spool, pyramid, encoder.patch, steps, self._name)


def _whole_patches(view: Image, masked: Image, size: int) -> tuple[Image, np.ndarray]:
    """`view`, with those patches skipped that are blank in `masked`; and which are kept."""
    starts = [np.arange(length // size) * size for length in view.shape[1:]]
    if not all(map(len, starts)):
        raise Error(
            f"{view._name} has {format_shape(view.shape[1:])} pixels, too few for one patch of "
            f"{size}. Lower --patch or --mpp."
        )
    image = Cropped(view, tuple((0, len(at) * size) for at in starts))
    blank = masked._blank([(at, at + size) for at in starts])
    if blank is None:
        return image, np.ones([len(at) for at in starts], bool)
    if blank.all():
        raise Error(f"{view._name} has no whole patch with foreground. Lower --patch or --mpp.")
    return Masked(image, ~blank, white=1), ~blank


class _Pooled(nn.Module):
    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = without_backbone(classifier)

    def forward(self, bag: Tensor) -> Tensor:
        return self.classifier.pool(*self.classifier.features(bag))


class _OfRun(Embedder):
    """Reads images as the run does, so the features are those that its pooling takes."""

    def __init__(self, run: Path, settings: Settings, job: Job) -> None:
        if settings.patch or settings.mpp:
            raise Error(
                f"{run} has its own patch size and resolution. Leave out --patch and --mpp."
            )
        self._model = model = load_model(run, settings.memory, trust_code=settings.trust_code)
        module = model.module
        if not isinstance(module, Classifier) or model.card.preprocessing.of_features:
            raise Error(
                f"{run} has no backbone under the built-in pooling, so it has no features. Give "
                "a run that pools images, or an encoder's name."
            )
        self._patch = _patch_of(module, model.card.preprocessing)
        self._job, module = job, module.to(job.device)
        self._dtype = inference_dtype(model.precision, job.device.type)
        if settings.precision:
            self._dtype = autocast_dtype(settings.precision, job.device.type)
        limits = limits_of(model.memory)
        weights = sum(p.nbytes for p in module.backbone.parameters())
        self._encoder = Runner(FeatureMap(module), limits, job.team)
        self._pooling = Runner(_Pooled(module), limits, job.team, weights)
        facts, read = [model_digest(model), str(self._dtype)], model.card.preprocessing
        if model.card.model.is_factory:  # the modules that its file imports may change too
            facts.append(computation_digest(module.backbone, read.channels, read.rank))
        self.identity = json.dumps(facts)

    @torch.no_grad()
    def __call__(self, request: Request, on_tile: OnTile | None) -> Embedding:
        model = self._model
        opened = self._job.team.each(
            lambda: model.open(request.paths, request.mpp, request.spacing, request.foreground)
        )
        image, preprocessing = opened.normalized, opened.preprocessing
        with errors_naming(request.image), autocast(self._job.device, self._dtype):
            spool = encode(self._encoder, image, on_tile)
            if not spool.count:
                raise Error("all of it is background. Leave it out.")
            bag = RawBag(opened.name, *unnamed(spool), spool.width, preprocessing.rank)
            pooled = self._pooling.run([bag])[0].float().cpu().numpy()
        steps = opened.pyramid.grid(preprocessing.spacing)[1]
        return Embedding(spool, opened.pyramid, self._patch, steps, model.run.name, pooled)


@torch.no_grad()
def _patch_of(classifier: Classifier, preprocessing: Preprocessing) -> int:
    """The pixels from one vector to the next: a patch's side, or a CNN's stride."""
    if isinstance(backbone := classifier.backbone, Patchwise):
        return backbone.size
    found = feature_map(backbone.cpu(), preprocessing.channels, preprocessing.rank)
    assert isinstance(found, tuple)  # or the run could not have been built
    return found[1]
