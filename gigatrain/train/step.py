"""A training step. `fit` runs it, and `estimate-memory` and `verify` plan the very same one."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from operator import sub

import numpy as np
import torch
from torch import Tensor, nn

from gigatrain.config.conditions import trains_on_vectors
from gigatrain.config.resolve import with_network
from gigatrain.data.augment import Augmenter
from gigatrain.data.cases import Case, parts_of
from gigatrain.data.samples import Batch, computed_pixels
from gigatrain.engine import SIMILAR_SIZE, Session, is_local
from gigatrain.errors import Error
from gigatrain.failures import errors_naming
from gigatrain.images.storage.arrays import InMemory
from gigatrain.models.tuning import set_training
from gigatrain.models.weights import refuse_misfit
from gigatrain.patchwise import Patchwise
from gigatrain.report.plan import PlannedCall
from gigatrain.tasks import Task
from gigatrain.tasks.dense.task import Dense
from gigatrain.tasks.network import Network, make_network
from gigatrain.tasks.objective import Call, Objective
from gigatrain.tasks.records import Record
from gigatrain.train.sampler import Sampler
from gigatrain.train.start import start_from_run
from gigatrain.train.study import Study
from gigatrain.units import format_shape

log = logging.getLogger("gigatrain")

_STILL_FITS = 1.1  # times an automatic budget, which leaves more room than that


def build_step(
    study: Study, session: Session, weights: bool = True, network: Network | None = None
) -> "Step":
    """Build the study's network and its objective, and load them into the session.

    Without `weights`, none are read, which will do for planning. A stored `network` is used as is.
    """
    spec, task = study.spec, study.task
    if network is None:
        network = make_network(spec, task.outputs, study.preprocessing, weights)
        if weights and not study.resumed:
            refuse_misfit(network.misfit, spec.model, spec.model.name)
            start_from_run(spec.model, task, network)
        if isinstance(task, Dense) and spec.data.crop and not study.resumed:
            task = _with_windows(task, network, spec.data.crop)
    is_patch_encoder = isinstance(getattr(network.module, "backbone", None), Patchwise)
    spec = with_network(spec, network.settings, is_patch_encoder)
    if task.outputs.dense and min(spec.data.crop or [math.inf]) <= (spec.model.patch or 0):
        log.warning(
            "A crop has no second patch of %d pixels, so the decoder learns nothing of the seams "
            "between patches. Raise data.crop, or lower model.patch.",
            spec.model.patch,
        )
    objective = task.objective(network, spec)
    # SGD keeps one moving average of each gradient, and the others up to two.
    trained = sum(p.nbytes for p in objective.module.parameters() if p.requires_grad)
    reserved = (1 if spec.train.optimizer == "sgd" else 2) * trained + objective.reserved
    session.load(objective.module, reserved, retries=True)
    study = Study(spec, task, network.preprocessing, study.dataset, study.resumed)
    return Step(study, network, objective, session)


def _with_windows(task: Dense, network: Network, crop: tuple[int, ...]) -> Task:
    """The task with sliding windows, if the network takes a statistic of its whole input.

    Such a statistic, as InstanceNorm's, is another in a whole image than in the crops that the
    network has learnt from. Windows of the crops' size keep it as it was.
    """
    image = InMemory(np.broadcast_to(np.float32(0), (network.preprocessing.channels, *crop)))
    with errors_naming(f"A crop of {format_shape(crop)}"), torch.random.fork_rng([]):
        if is_local(network.module.eval(), image):
            return task
    log.info(
        "The network depends on all of its input, so it predicts in windows of %s, like its crops",
        format_shape(crop),
    )
    return task.model_copy(update={"windows": crop})


@dataclass
class Step:
    study: Study
    network: Network
    objective: Objective
    session: Session

    @property
    def module(self) -> nn.Module:
        return self.objective.module

    @cached_property
    def sampler(self) -> Sampler:
        """The sampler. With cached features, `data.patches` draws vectors and cuts no patches."""
        spec = self.study.spec
        patch = None if self.objective.caches_features else spec.model.patch
        return Sampler(self.study, Augmenter(spec.data, self.study.preprocessing, patch))

    def set_mode(self, training: bool) -> None:
        if training:
            set_training(self.module, self.study.spec.model)
        else:
            self.module.eval()

    def losses(self, batch: Batch, following: Batch | None = None) -> Tensor:
        """The training loss of each case. The `following` batch is read meanwhile."""
        return self.objective.losses(batch, self.session, following)

    @torch.no_grad()
    def validate(self, batch: Batch, following: Batch | None = None) -> list[tuple[float, Record]]:
        with errors_naming(batch.name):
            return self.objective.validate(batch, self.session, following)

    @cached_property
    def validation(self) -> list[Batch]:
        """The validation cases, whole. Only those of feature vectors go in batches."""
        spec, cases = self.study.spec, self.study.dataset.of_split("val")
        size = spec.train.batch_size if trains_on_vectors(spec) else 1
        return [self.study.whole(*cases[at : at + size]) for at in range(0, len(cases), size)]

    def example(self, case: Case) -> Batch:
        """A batch as the run makes it of that case, or of that one image of a bag."""
        return self.sampler.example(case) if case.split == "train" else self.study.whole(case)

    def calls(self, batch: Batch, training: bool) -> list[Call]:
        self.set_mode(training)
        return self.objective.calls(batch, training, self.session)

    @contextmanager
    def _as_in(self, call: Call) -> Iterator[dict]:
        room = self.session.leaving(call.spare)
        with torch.set_grad_enabled(call.gradients), errors_naming(call.name), room:
            yield {"backward_samples": call.backward_samples, "sink": call.sink}

    def plan(self, batch: Batch, training: bool = True) -> list[PlannedCall]:
        """Forecast each call that the batch takes, and raise if one cannot run."""
        calls = self.calls(batch, training)  # in which one call may stand several times
        planned = {key: self.plan_call(call) for key, call in {id(c): c for c in calls}.items()}
        return [planned[id(call)] for call in calls]

    def plan_call(self, call: Call) -> PlannedCall:
        with self._as_in(call) as options:
            forecast = self.session.plan(call.function, call.images, **options)
        if forecast.untiled.complete and self.study.dataset.cases:  # or the classes are made up
            self.objective.check_output(forecast.untiled.output_shapes, call.batch)
        return PlannedCall(call, forecast)

    def check_extremes(self) -> list[PlannedCall]:
        """Plan the smallest and the largest image of each split. Returns the largest's training."""
        self._check_batches()
        for split in ("val", "train"):
            cases = self.study.images_by_size(split)
            # An aggregator takes all images of a bag at once.
            bags = self.study.by_size(split) if self.study.spec.model.has_aggregator else []
            ends = {case for own in self._by_call(cases) for case in own[:1] + own[-1:]}
            for case in dict.fromkeys([*filter(ends.__contains__, cases), *bags[-1:]]):
                planned = self.plan(self.example(case), split == "train")
                # Only real pixels tell a module that needs them from one with a mistake.
                for call in (call for call, forecast in planned if forecast.flops is None):
                    with self._as_in(call):
                        self.session.try_out(call.function, call.images, call.sink)
        return planned

    def _by_call(self, images: list[Case]) -> list[list[Case]]:
        """The images in groups that make the same call: by split, and by training a dense head."""
        groups: dict[tuple[str, bool], list[Case]] = {}
        for case in images:
            trains_head = case.split == "train" and bool(self.study.sample(case).source.evidence)
            groups.setdefault((case.split, trains_head), []).append(case)
        return list(groups.values())

    def _check_batches(self) -> None:
        """Raise unless the images of a batch will have one size."""
        study, data = self.study, self.study.spec.data
        cases = parts_of(study.dataset.of_split("train"))
        if study.spec.train.batch_size == 1 or trains_on_vectors(study.spec) or data.features:
            return
        shapes = {study.sample(case).source.image.shape[1:]: case for case in cases}
        if data.crop:  # a smaller image is padded if it has labels
            fits = study.task.outputs.dense or all(min(map(sub, s, data.crop)) >= 0 for s in shapes)
        else:
            fits = len(shapes) == 1
        first, turns = next(iter(shapes)), data.augment and data.augment.turn and not data.crop
        if not fits or (turns and first[-1] != first[-2]):
            sizes = (f"{case.name} is {format_shape(s)}" for s, case in sorted(shapes.items())[:2])
            cause = "quarter turns change the shape" if fits else " and ".join(sizes)
            raise Error(
                f"train.batch_size needs images of one size, but {cause}. Set a data.crop that "
                "fits every image, or set train.images_per_step in its place."
            )

    def fix_plans(self) -> None:
        """Plan a series of image sizes, from which the planner adapts all later plans.

        Otherwise plans, and so rounding, would depend on the order in which images come.
        """
        study = self.study
        cases = study.dataset.of_split("val") + study.dataset.of_split("train")
        for images in self._by_call(parts_of(cases)):
            sizes = {case: computed_pixels(study.sample(case).source.image) for case in images}
            last, whole = float("inf"), 0  # the most pixels that are known to need no plan
            for case in sorted(images, key=sizes.__getitem__, reverse=True):
                if sizes[case] * SIMILAR_SIZE <= last and study.pixels(case) > whole:
                    last, calls = sizes[case], self.calls(self.example(case), case.split == "train")
                    if study.task.pools_bags:  # whose images first run without gradients
                        calls += [
                            call._replace(gradients=False) for call in calls if call.gradients
                        ]
                    whole = whole if self.rehearse(calls) else study.pixels(case)
        self.session.fix_plans()

    def rehearse(self, calls: list[Call]) -> bool:
        """Plan the calls as models for later ones. Returns whether any of them is tiled."""
        tiled = False
        for call in calls:
            with self._as_in(call) as options:
                tiled |= self.session.rehearse(call.function, call.images, **options)
        return tiled

    def keep_budget(self, before: dict[str, int]) -> dict[str, int]:
        """Keep the automatic budgets of `before` that still fit. Returns the budgets in use."""
        budget, limits = self.session.budget, self.session.limits
        automatic = {"device": limits.device is None, "host": limits.host is None, "scratch": True}
        kept: dict = {
            key: size
            for key, size in before.items()
            if automatic[key]
            and size <= _STILL_FITS * getattr(budget, key)
            and (size or key == "host")
        }
        self.session.budget = budget = replace(budget, **kept)
        return {key: getattr(budget, key) for key in automatic}
