"""The order of an epoch's cases, and their augmentation. Both depend only on the seed."""

from collections import Counter
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from gigatrain.data.augment import Augmenter
from gigatrain.data.cases import Case
from gigatrain.data.samples import Batch, Sample, ScaledImage, computed_pixels
from gigatrain.tasks import case_table
from gigatrain.train.study import Study


class Draw(NamedTuple):
    number: int  # of the training case
    repeat: int  # how often it came before in this epoch, with train.balance or data.crops


Draws = tuple[Draw, ...]  # the draws of one batch
Batches = list[Draws]  # the batches whose gradients make one optimizer step


class Sampler:
    def __init__(self, study: Study, augmenter: Augmenter) -> None:
        self._settings, self._study = study.spec.train, study
        self._strata = case_table(study.spec).columns.strata
        self.cases = study.dataset.of_split("train")
        self._numbers = {image: n for n, case in enumerate(self.cases) for image in case.images}
        self.augmenter = augmenter
        self.count = len(self.cases) * study.spec.data.crops  # of an epoch's draws
        # The engine recognises an image that it has read ahead by its identity.
        self.batch = lru_cache(maxsize=2)(self._batch)

    def steps(self, epoch: int, done: int) -> list[Batches]:
        """An epoch's steps, after its first `done` draws."""
        order, size = self._order(epoch), self._settings.batch_size
        batches = [tuple(order[first : first + size]) for first in range(done, len(order), size)]
        size = self._settings.images_per_step
        return [batches[first : first + size] for first in range(0, len(batches), size)]

    @cached_property
    def _targets(self) -> list[ScaledImage]:
        """The pool that unpaired training draws from."""
        cases = [case for case in self._study.dataset.cases if case.split == "train"]
        if all(case.paths and case.images[0].target is None for case in cases):
            return []
        return [sample.target for sample in map(self._study.sample, cases) if sample.target]

    def example(self, case: Case) -> Batch:
        """A full batch of one training case, or of one image of a bag, to plan with."""
        number = self._numbers[case.images[0]]
        batch = self.batch(0, tuple(Draw(number, k) for k in range(self._settings.batch_size)))
        if case in batch.cases:
            return batch
        at = self.cases[number].parts.index(case)
        return Batch(
            (case,) * len(batch.cases), tuple(Sample(one.bag[at]) for one in batch.samples)
        )

    def pixels(self, draws: Draws) -> float:
        """The number of pixels that are computed for a batch."""
        most = self.augmenter.most_pixels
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
        return self.augmenter(sample, generator)
