"""The order of an epoch's cases, and their augmentation. Both depend only on the seed."""

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gigatrain.config.schema import Config
from gigatrain.data.samples import Batch, Sample
from gigatrain.runs.study.study import Study, computed_pixels


class Draw(NamedTuple):
    number: int  # of the training case
    repeat: int  # how often it came before in this epoch, with train.balance or data.crops


Draws = tuple[Draw, ...]  # those of one batch
Step = list[Draws]  # the batches whose gradients make one optimizer step


class Sampler:
    def __init__(self, config: Config, study: Study) -> None:
        self._settings, self._study = config.train, study
        self._strata = study.task.columns(config).strata
        self.cases = study.dataset.of_split("train")
        samples = (study.sample(case) for case in study.dataset.cases if case.split == "train")
        self._targets = [sample.target for sample in samples if sample.target]
        self._augmenter = study.augmenter(config)
        if self._augmenter.on_labels is not None:
            study.find_labels()
        self.count = len(self.cases) * (config.data.crops or 1)  # of an epoch's draws
        self._batch_size = config.batch_size
        # The engine recognises an image that it has read ahead by its identity.
        self.batch = lru_cache(maxsize=2)(self._batch)

    def steps(self, epoch: int, done: int) -> list[Step]:
        """An epoch's steps, after its first `done` draws."""
        order, size = self._order(epoch), self._batch_size
        batches = [tuple(order[first : first + size]) for first in range(done, len(order), size)]
        size = self._settings.images_per_step
        return [batches[first : first + size] for first in range(0, len(batches), size)]

    def example(self, number: int) -> Batch:
        """A full batch of one case, to plan with."""
        return self.batch(0, tuple(Draw(number, k) for k in range(self._batch_size)))

    def pixels(self, draws: Draws) -> float:
        """How many are computed for a batch."""
        most = self._augmenter.most_pixels
        samples = (self._study.sample(self.cases[draw.number]) for draw in draws)
        images = (source.image for sample in samples for source in sample.sources)
        return sum(min(computed_pixels(image), most) for image in images)

    def _order(self, epoch: int) -> list[Draw]:
        generator, count = np.random.default_rng([self._settings.seed, epoch]), len(self.cases)
        order = generator.permutation(self.count) % count
        if self._settings.balance:
            strata = self._strata(self.cases)
            sizes = Counter(strata)
            chances = [1 / sizes[stratum] / len(sizes) for stratum in strata]
            order = generator.choice(count, self.count, p=chances)
        seen: Counter[int] = Counter()
        draws = []
        for number in order.tolist():
            draws.append(Draw(number, seen[number]))
            seen[number] += 1
        return draws

    def _batch(self, epoch: int, draws: Draws) -> Batch:
        cases = tuple(self.cases[draw.number] for draw in draws)
        return Batch(cases, tuple(self._sample(epoch, draw) for draw in draws))

    def _sample(self, epoch: int, draw: Draw) -> Sample:
        generator = np.random.default_rng([self._settings.seed, epoch, *draw, 1])
        sample = self._study.sample(self.cases[draw.number])
        sample = self._study.task.with_target(sample, self._targets, generator)
        return self._augmenter(sample, generator)
