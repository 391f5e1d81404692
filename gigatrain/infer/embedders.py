"""From an image to its features: by an encoder's name, or by a trained run."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import PIL.Image
import torch

from gigatrain.config.files import make_config
from gigatrain.config.model_names import parse_code
from gigatrain.config.resolve import resolve
from gigatrain.data.cases import Case
from gigatrain.data.inputs import PixelInput, PreparedImage, open_case
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.data.resolution import settled_spacing
from gigatrain.distributed.job import Job
from gigatrain.engine import Session, autocast_dtype
from gigatrain.errors import Error
from gigatrain.failures import errors_naming
from gigatrain.features.cache import unnamed
from gigatrain.features.spool import Spool
from gigatrain.features.writing import Embedding, read_record
from gigatrain.images import preview
from gigatrain.images.image import Image
from gigatrain.images.levels.pyramid import Approximate
from gigatrain.images.masks.background import Detector
from gigatrain.images.views.patches import PatchRule, touched_patches
from gigatrain.infer.ensemble import load_model
from gigatrain.infer.model import prediction_memory
from gigatrain.infer.provenance import model_digest
from gigatrain.models.aggregator import Aggregated
from gigatrain.models.classifier import Classifier, Foreground
from gigatrain.models.encoders import load_encoder
from gigatrain.models.tracing import computation_digest
from gigatrain.store.run import CARD, CONFIG, Run
from gigatrain.tasks.network import Outputs, requirements, warn_of_scale
from gigatrain.tasks.pooled.aggregating import Aggregation, Member
from gigatrain.tasks.pooled.frozen import encode, entry_vectors
from gigatrain.units import format_shape

log = logging.getLogger("gigatrain")

_ALL_BACKGROUND = "all of it is background. Leave it out."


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
    def run(self) -> Run | None:
        folder = Path(self.model)
        return Run(folder) if (folder / CARD).exists() or (folder / CONFIG).exists() else None


class Embedder(Protocol):
    identity: str  # all that the features depend on, besides the image
    session: Session

    def __call__(self, case: Case) -> Embedding: ...


def make_embedder(settings: Settings, cases: Sequence[Case], output: Path, job: Job) -> Embedder:
    if run := settings.run:
        return _RunEmbedder(run, settings, job)
    return _NamedEmbedder(settings, cases, output, job)


def _identities(output: Path) -> Iterator[str]:
    """The `Embedder.identity` of each file in the folder."""
    records = filter(None, map(read_record, sorted(output.glob("*.h5"))))
    return (record["encoder"] for record in records)


def _spacing_of_folder(cases: Sequence[Case], output: Path) -> Approximate | None:
    """The resolution that the files in `output` have, or else the one that suits the images."""
    for identity in _identities(output):
        if isinstance(facts := json.loads(identity)[-1], dict):
            return Approximate(facts["spacing"])
    pyramids = []
    for case in cases:
        with suppress(Error):  # it is reported when the image has its turn
            pyramids.append(open_case(case, "auto")[0].pyramid)
    return settled_spacing([p for p in pyramids if len(p.levels[0].shape) == 3])


class _NamedEmbedder:
    """An embedder for a named encoder. It takes the patches that `fit` would give that encoder."""

    def __init__(self, settings: Settings, cases: Sequence[Case], output: Path, job: Job) -> None:
        factory = parse_code(settings.model)
        key = "backbone" if factory and factory.path else "name"
        given = {
            "task": "classification",
            "data": {
                "table": "",
                "mpp": settings.mpp,
                "augment": False,
                "foreground": "-" if settings.masks else None,
            },
            "model": {key: settings.model, "patch": settings.patch},
            "memory": {"device": settings.memory, "host": "0"},
            "output": "",
        }
        self._config = config = make_config(given, "embed", Path.cwd())
        with torch.random.fork_rng([]):
            torch.manual_seed(0)  # for a network without published weights
            self._encoder = encoder = load_encoder(config.model)
        dtype = autocast_dtype(settings.precision or "auto", job.device.type)
        self._name, self.session = Path(settings.model).name, job.session(config.memory, dtype)
        self.session.load(encoder.module)
        facts: list[Any] = [
            encoder.identity,
            encoder.mean,
            encoder.std,
            config.data.mpp,
            str(dtype),
        ]
        self._fixed: dict[str, Any] = {"channels": encoder.channels}  # the same for every image
        if not config.data.mpp:
            spacing = job.world.from_first(lambda: _spacing_of_folder(cases, output))
            self._fixed["spacing"] = spacing
            facts += [{"spacing": spacing}] if spacing else []
        self._networks: dict[float | None, Classifier] = {}
        earlier, self._checked = json.dumps(facts), False
        choice = {"detector": Detector.version, "least_share": PatchRule.least_share}
        identity = json.dumps([choice, *facts])
        self.identity = job.world.from_first(
            lambda: next(filter({earlier, identity}.__contains__, _identities(output)), identity)
        )
        self._is_earlier = self.identity == earlier
        if self._is_earlier:
            log.info(
                "An earlier release began %s, so its choice of patches is kept: with specks, and "
                "without the edges. For today's, choose another folder with --output.",
                output,
            )

    def _network(self, background: float | None) -> Classifier:
        """The encoder as `fit` runs it, which leaves out a patch that is all `background`."""
        if background not in self._networks:
            encoder, foreground = self._encoder, None
            if background is not None:
                constant = (background - np.array(encoder.mean)) / encoder.std
                foreground = Foreground(constant.tolist(), encoder.patch)
            network = Classifier(encoder.module, encoder.width, 1, "mean", foreground)
            del network.head  # it is not used, and its random weights would differ between ranks
            self._networks[background] = network.eval()
        return self._networks[background]

    def _preprocessing(self, opened: PixelInput, name: str) -> Preprocessing:
        if (summary := opened.summarize(self._config.data, [opened])).rank != 2:
            raise Error(f"{name} is a volume. Give a run that was trained on volumes.")
        measured = opened.measure(resolve(self._config, summary).data, [opened], summary, False)
        if self._is_earlier and measured.background:
            detector = replace(measured.background, version=2)
            measured = measured.model_copy(update={"background": detector})
        size, (mean, std) = self._encoder.patch, (self._encoder.mean, self._encoder.std)
        rule = measured.patch_rule(size) or PatchRule(size, least_share=0)
        return measured.model_copy(update=self._fixed | {"patches": rule, "mean": mean, "std": std})

    def __call__(self, case: Case) -> Embedding:
        encoder, team = self._encoder, self.session.ranks
        (opened,) = team.each(lambda: open_case(case, "auto"))
        assert isinstance(opened, PixelInput)
        preprocessing = self._preprocessing(opened, case.name)
        if not self._checked:
            warn_of_scale(self._config.model, preprocessing)
            self._checked = True
        image = team.each(lambda: PreparedImage.of(opened, preprocessing))
        pixels, background = image.normalized, requirements(Outputs(1), preprocessing).background
        if self._is_earlier:
            pixels, background = _whole_patches(pixels, encoder.patch), None
        with errors_naming(case.name):
            within = touched_patches(pixels, encoder.patch)
            spool = encode(self._network(background).feature_map, pixels, self.session, within)
            if not spool.count:
                raise Error(_ALL_BACKGROUND)
        return _embedding(spool, image, encoder.patch, self._name)


def _whole_patches(image: Image, size: int) -> Image:
    """The image without the patches that reach beyond it, as earlier releases read it."""
    if min(extent := image.shape[1:]) < size:
        raise Error(
            f"{image._name} has {format_shape(extent)} pixels, too few for one patch of "
            f"{size}. Lower --patch or --mpp."
        )
    return image.crop((0, 0), [length - length % size for length in extent])


def _embedding(
    spool: Spool, image: PreparedImage, patch: int, name: str, pooled: np.ndarray | None = None
) -> Embedding:
    def picture() -> PIL.Image.Image:
        view = image.scaled.image
        backdrop = preview.Backdrop(image.pyramid, view, image.scaled.tones)
        spans = [length / patch for length in view.shape[1:]]
        kept = backdrop.with_kept(spool.mask, spans, image.scaled.mirrored)
        caption = f"Patches of {patch} pixels: {spool.count}. What is shaded was left out."
        return preview.page(image.name, backdrop.plain, kept, caption)

    steps = image.pyramid.grid(image.preprocessing.spacing)[1]
    drawn = picture if spool.mask.ndim == 2 else None
    return Embedding(spool, image.pyramid, patch, steps, name, pooled, drawn)


class _RunEmbedder:
    """An embedder that reads images as a run does, and so gives the features that it pools."""

    def __init__(self, run: Run, settings: Settings, job: Job) -> None:
        if settings.patch or settings.mpp:
            raise Error(
                f"{run} has its own patch size and resolution. Leave out --patch and --mpp."
            )
        self._model = model = load_model([run], settings.trust_code)
        module, read = model.network.module, model.preprocessing
        if not isinstance(module, Classifier) or read.source != "pixels":
            raise Error(
                f"{run} has no backbone under the built-in pooling, so it has no features. Give "
                "a run that pools images, or an encoder's name."
            )
        self._classifier, self._pooling = module, module.without_backbone()
        self._aggregation = Aggregation(module) if isinstance(module, Aggregated) else None
        self._name, self.session = (
            run.path.absolute().name,
            model.session(job, prediction_memory(settings.memory)),
        )
        if settings.precision:
            self.session.dtype = autocast_dtype(settings.precision, job.device.type)
        facts = [model_digest([run]), str(self.session.dtype)]
        if run.card.model.is_factory:  # the modules that its file imports may change too
            facts.append(computation_digest(module.backbone, read.channels, read.rank))
        self.identity = json.dumps(facts)

    @torch.no_grad()
    def __call__(self, case: Case) -> Embedding:
        classifier, session = self._classifier, self.session
        (image,) = session.ranks.each(lambda: self._model.open(case)).images
        with errors_naming(case.name):
            spool = encode(classifier.feature_map, image.normalized, session)
            if not spool.count:
                raise Error(_ALL_BACKGROUND)
            vectors = entry_vectors(classifier, image.normalized, unnamed(spool))
            if self._aggregation:
                pooled = self._aggregation.pooled([[Member(vectors, image.scaled)]], session)[0]
            else:
                pooled = session.run(self._pooling.summarize, [vectors])[0, : spool.width]
        return _embedding(spool, image, classifier.stride, self._name, pooled.float().cpu().numpy())
