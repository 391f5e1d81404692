"""Scoring with a frozen backbone: an image's features are computed once, and then only pooled."""

import hashlib
import json
import logging
import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gigatrain.config.features import POOLING
from gigatrain.config.schema import Data, Model
from gigatrain.data.cases import ImageFiles
from gigatrain.data.samples import Batch
from gigatrain.engine.runner import Runner
from gigatrain.features.cache import Entry, FeatureCache, unnamed
from gigatrain.features.vectors import Bag, RawBag
from gigatrain.images.identity import Stamp, stamp
from gigatrain.images.image import Image
from gigatrain.models.classifier import Classifier
from gigatrain.models.encoders import backbone_identity
from gigatrain.models.tracing import computation_digest
from gigatrain.patchwise import Patchwise
from gigatrain.runs.processes.job import Job
from gigatrain.runs.study.encoding import FeatureMap, encode, without_backbone
from gigatrain.runs.study.scoring import Scorer
from gigatrain.runs.study.study import Study, computed_pixels
from gigatrain.units import format_bytes

log = logging.getLogger("gigatrain")

_LAYOUT = 2  # raise this whenever an entry's bytes, or the pixels that it is made from, change
# These fields of the preprocessing never change a pixel, and may differ between folds.
ONLY_FOR_CHECKS = {"usual_channels", "usual_spacing", "stated_spacing", "dtype", "expected"}
_LIBRARIES = "gigatrain", "timm", "torchvision", "transformers"  # that define backbones
_USUAL_STRIDE = 16  # to guess the size of a CNN's bag for planning


def make_scorer(
    study: Study,
    runner: Runner,
    job: Job,
    dtype: torch.dtype | None,
    model: Model,
    training: Data | None = None,
) -> Scorer:
    """`model` is as the run stores it. `training` has the settings of a run that trains."""
    if model.tune != "none" or model.name == POOLING or not isinstance(runner.module, Classifier):
        return Scorer(study, runner, job, dtype)
    scorer = FrozenScorer(study, runner, job, dtype, model, training)
    if training:
        scorer.announce()
    return scorer


class FrozenScorer(Scorer):
    """`runner` has the whole network. Its two halves have runners of their own, in its budget."""

    def __init__(
        self,
        study: Study,
        runner: Runner,
        job: Job,
        dtype: torch.dtype | None,
        model: Model,
        training: Data | None,
    ) -> None:
        super().__init__(study, runner, job, dtype)
        classifier = runner.module
        assert isinstance(classifier, Classifier)
        self._classifier, self._model, self._cache = classifier, model, FeatureCache()
        self._varies = bool(training and (training.augment or training.crop))
        self._patches = training.patches if training else None
        self._stamps: dict[Path, Stamp] = {}
        ledger, backbone = runner.ledger, classifier.backbone
        weights = sum(t.nbytes for t in (*backbone.parameters(), *backbone.buffers()))
        gradients = sum(p.nbytes for p in classifier.parameters() if p.requires_grad)
        self._encoder, self._pooling = (
            Runner(half, ledger.limits, job.team, runner.reserved + other)
            for half, other in (
                (FeatureMap(classifier), gradients),
                (without_backbone(classifier), weights),
            )
        )
        self._encoder.ledger.budgets = self._pooling.ledger.budgets = ledger.budgets

    @property
    def runners(self) -> list[Runner]:
        return [self.runner, self._encoder, self._pooling]

    def announce(self) -> None:
        if self._varies:
            log.warning(
                "The backbone is frozen, but data.augment or data.crop changes the training "
                "images, so their features are computed in every epoch. Leave those keys out to "
                "compute them once."
            )
            return
        log.info(
            "The backbone is frozen, so features are computed once, without augmentation. "
            "Up to %s of them are kept in %s",
            format_bytes(self._cache.limit),
            self._cache.folder,
        )

    def _takes_pixels(self) -> bool:
        return self._varies and self._classifier.training

    def _whole_arguments(self, batch: Batch) -> list[Any]:
        """The cache holds all of an image, and `data.patches` draws from there."""
        if self._patches:
            (case,) = batch.cases
            batch = self.study.whole(case)
        return list(self.study.arguments(batch))

    def _most_vectors(self, count: int) -> int:
        return min(self._patches or count, count) if self._classifier.training else count

    def upcoming(self, following: Batch | None) -> Sequence[Any]:
        return ()  # its features may be in the cache

    def plan(self, batch: Batch) -> None:
        if self._takes_pixels():
            return super().plan(batch)
        backbone = self._classifier.backbone
        stride = backbone.size if isinstance(backbone, Patchwise) else _USUAL_STRIDE
        arguments = self._whole_arguments(batch)
        for at, image in _images_in(arguments):
            with torch.no_grad():
                self._encoder.decide(image)
            rank = len(image.shape) - 1
            count = self._most_vectors(math.ceil(computed_pixels(image) / stride**rank))
            arguments[at] = Bag(image._name, max(count, 1), self._classifier.width, rank)
        self._pooling_runner().decide(*arguments)

    def prepared(self, batch: Batch) -> tuple[Runner, list[Any]]:
        if self._takes_pixels():
            return super().prepared(batch)
        arguments = self._whole_arguments(batch)
        sources = [files for case in batch.cases for files in case.images]
        for (at, image), files in zip(_images_in(arguments), sources, strict=True):
            entry, rank = self._entry(files, image), len(image.shape) - 1
            bag: Bag = RawBag(image._name, *entry, self._classifier.width, rank)
            if not bag.count:  # all is background, which the whole network handles cheaply
                return super().prepared(batch)
            if (count := self._most_vectors(bag.count)) < bag.count:
                # The trainer seeds NumPy by the epoch and the case.
                bag = bag.drawn(count, np.random.default_rng(np.random.randint(2**31)))
            arguments[at] = bag
        return self._pooling_runner(), arguments

    def _pooling_runner(self) -> Runner:
        self._pooling.module.training = self._classifier.training
        return self._pooling

    def _entry(self, files: ImageFiles, image: Image) -> Entry:
        team, cache, key = self.job.team, self._cache, self._key(files)
        found = cache.find(key, width := self._classifier.width)
        # A team computes together, so none of it may wait for a lock that another holds.
        with nullcontext() if found or team.size > 1 else cache.locked(key):
            found = found or cache.find(key, width)
            if all(team.gather(found is not None)):
                assert found
                return found
            # Later draws must not depend on whether the features were in the cache.
            cards = [self.job.device] if self.job.device.type == "cuda" else []
            with torch.random.fork_rng(cards):
                spool = encode(self._encoder, image, self.on_tile)
            if found or self._key(files) != key:  # a file was changed while it was read
                return found or unnamed(spool)
            return cache.add(key, spool)

    @cached_property
    def _shared_facts(self) -> list[Any]:
        """First used after any checkpoint is loaded, so the weights are final."""
        foreground, backbone = self._classifier.foreground, self._classifier.backbone
        shape = self.study.preprocessing.channels, self.study.preprocessing.rank
        return [
            (_LAYOUT, torch.__version__, *map(_version, _LIBRARIES)),
            backbone_identity(backbone, self._model),
            self._model.is_factory and computation_digest(backbone, *shape),
            foreground and (foreground.level, foreground.stride),
            self.study.preprocessing.model_dump(mode="json", exclude=ONLY_FOR_CHECKS),
            (self.job.device.type, str(self.dtype)),
        ]

    def _key(self, files: ImageFiles) -> str:
        """A digest of all that an image's features depend on. Files count by their content."""

        def content(path: Path) -> list[str]:
            now = self._stamps[path] = stamp(path, self._stamps.get(path), path == files.foreground)
            # A large file is only sampled, so any write to it must count as a change.
            return [now.content, now.status if now.modified else ""]

        text = json.dumps([self._shared_facts, asdict(replace(files, line=0))], default=content)
        return hashlib.sha256(text.encode()).hexdigest()[:32]


def _version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:  # it is an extra
        return None


def _images_in(arguments: Sequence[Any]) -> list[tuple[int, Image]]:
    return [(at, value) for at, value in enumerate(arguments) if isinstance(value, Image)]
