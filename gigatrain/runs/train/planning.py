"""Plans a run before it trains, so that it fails early and is tiled alike when resumed."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from gigatrain.config.schema import Config
from gigatrain.data.cases import Case, parts_of
from gigatrain.data.samples import Batch
from gigatrain.engine.capture.module_state import buffers_restored
from gigatrain.engine.forecast import Forecast, forecast
from gigatrain.engine.plan.planner import SIMILAR
from gigatrain.engine.precision import autocast
from gigatrain.images.image import Image
from gigatrain.models.tuning import set_training
from gigatrain.runs.failures import errors_naming
from gigatrain.runs.study.scoring import Scorer
from gigatrain.runs.study.study import computed_pixels
from gigatrain.runs.train.sampler import Sampler

_STILL_FITS = 1.1  # times an automatic budget, which leaves more room than that


class RunPlanner:
    def __init__(self, config: Config, scorer: Scorer, sampler: Sampler) -> None:
        self._config, self._sampler, self._dtype = config, sampler, scorer.dtype
        self._study, self._runner, self._device = scorer.study, scorer.runner, scorer.job.device
        self._scorer = scorer
        # Images that are validated in windows never run whole.
        self._splits = ["train"] if self._study.task.validates_in_windows else ["val", "train"]
        self._numbers = {  # the images of a bag run one at a time, so each is planned alone
            part: (number, at)
            for number, case in enumerate(sampler.cases)
            for at, part in enumerate(case.parts)
        }

    @contextmanager
    def _as_in_run(self, case: Case) -> Iterator[Batch]:
        """Yield a batch of `case`, with the network in the mode of the case's split."""
        training = case in self._numbers
        if training:
            set_training(self._runner.module, self._config.model)
        else:
            self._runner.module.eval()
        with (
            torch.set_grad_enabled(training),
            autocast(self._device, self._dtype),
            errors_naming(case.name),
        ):
            if training:
                number, at = self._numbers[case]
                yield self._sampler.example(number).parts[at]
            else:
                yield self._study.whole(case)

    def check_extremes(self) -> tuple[Image, Forecast]:
        """Plan the smallest and the largest case of each split, and raise if one cannot run.

        Returns the largest training image, with its forecast.
        """
        study, budget = self._study, self._runner.free_budget(self._device)
        samples = self._config.train.backward_samples
        for split in self._splits:
            cases = study.images_by_size(split)
            for case in dict.fromkeys(cases[:1] + cases[-1:]):
                with self._as_in_run(case) as batch:
                    step = forecast(self._runner.module, study.arguments(batch), budget, samples)
                    if not (step.plan or step.untiled.complete):
                        # Only real pixels tell a module that needs them from one with a mistake.
                        with buffers_restored(self._runner.module, always=True):
                            self._runner.run(study.arguments(batch))
                if step.untiled.complete:
                    study.task.check_output(step.untiled.output_shapes, len(batch.cases))
        return batch.samples[0].source.image, step

    def fix_budget(self, before: dict[str, int]) -> dict[str, int]:
        """Keep the automatic budgets of `before` that still fit. Returns the budgets in use."""
        budget, given = self._runner.budget(self._device), self._config.memory
        automatic = {"device": not given.device, "host": not given.host, "scratch": True}
        kept: dict[str, Any] = {
            key: size
            for key, size in before.items()
            if automatic[key]
            and size <= _STILL_FITS * getattr(budget, key)
            and (size or key == "host")
        }
        budget = self._runner.ledger.budgets[self._device] = replace(budget, **kept)
        return {key: getattr(budget, key) for key in automatic}

    def fix_plans(self) -> None:
        """Plan a series of image sizes, from which the planner adapts all later plans.

        Otherwise plans, and so rounding, would depend on the order in which images come.
        """
        study = self._study
        for split in self._splits:
            sizes = {
                c: computed_pixels(study.sample(c).source.image)
                for c in parts_of(study.dataset.of_split(split))
            }
            last = math.inf
            for case in sorted(sizes, key=sizes.__getitem__, reverse=True):
                if sizes[case] * SIMILAR <= last:
                    last = sizes[case]
                    with self._as_in_run(case) as batch:
                        self._scorer.plan(batch)
                        if self._config.data.bag:  # whose images first run without gradients
                            with torch.no_grad():
                                self._scorer.plan(batch)
        for runner in self._scorer.runners:
            runner.planner.learning = False
