"""Measures how fast a `fit` goes. From that follow the time left, and the epochs that fit in it."""

import logging
import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from gigatrain.distributed.progress import TimeLeft
from gigatrain.distributed.stopping import seconds_running
from gigatrain.report.training import SHOWN_CASES
from gigatrain.train.step import Step
from gigatrain.units import format_duration

log = logging.getLogger("gigatrain")

TRAINING_WORK = 4  # forward, recomputation and backward, in forward passes
PLANNED_SHARE = 0.9  # of train.hours. The rest is for what is not measured, and for slower epochs
_RELIABLE = 5  # seconds of steps, without the first, after which their speed is believed
_RELIABLE_SHARE = 0.02  # of train.hours, if that is less
_PATIENCE = 60  # seconds, after which even a first step's speed is believed


class Workload(NamedTuple):
    """The pixels of one fold, or of a run without folds."""

    training: float  # in an epoch
    validation: float
    heatmaps: float  # in the report
    unseen: float  # of the cases that only other folds use
    scored: float  # after the last fold


def workload(step: Step, has_folds: bool) -> Workload:
    """The run's workload. Cases that it does not open are taken to be of average size."""
    study, sampler = step.study, step.sampler
    training, validation = sampler.cases, study.dataset.of_split("val")
    costs, every = list(map(study.cost, training + validation)), len(study.dataset.all_cases)
    drawn = sum(sampler.pixels(draws) for batches in sampler.steps(1, 0) for draws in batches)
    average = statistics.fmean(costs)
    return Workload(
        training=drawn,
        validation=sum(costs[len(training) :]),
        heatmaps=study.has_heatmaps * min(len(validation), SHOWN_CASES) * average,
        unseen=has_folds * (every - len(costs)) * average,
        scored=has_folds * every * average,
    )


def measure_pooling(step: Step) -> tuple[float, float]:
    """The seconds and the pixels of a batch of cached features, in validation. Nothing changes."""
    study, cases = step.study, sorted(step.sampler.cases, key=step.study.cost)
    batch = study.whole(*[cases[len(cases) // 2]] * study.spec.train.batch_size)
    step.set_mode(training=False)
    step.validate(batch)  # computes the features, and warms up
    start = time.monotonic()
    step.validate(batch)
    return time.monotonic() - start, sum(map(study.cost, batch.cases))


class Pace:
    """An estimate of training speed, shared by all folds since they take about equally long.

    Only the first rank's measurements are used, so that all ranks follow one decision.
    """

    def __init__(self, hours: float | None, has_folds: bool = False) -> None:
        self._limit, self.has_folds = 3600 * (hours or math.inf), has_folds
        self._workload = Workload(0, 0, 0, 0, 0)
        self._seconds = self._pixels = 0.0  # of recent training steps
        self._guess = 0.0  # the seconds for a pixel of training, until a step is measured
        self._encoding = 0.0  # the seconds for a pixel in a frozen backbone
        self._unseen = 0.0  # the seconds for the features that later folds will compute
        self._closings: list[float] = []  # the seconds to validate and save, in each epoch
        self._steps, self._announced, self._pools_only = 0, False, False
        self.begin_fold(0)

    def begin_fold(self, to_come: int) -> None:
        """Start timing a fold. `to_come` folds are still to be trained after it."""
        self._to_come, self._overhead, self._warm = to_come, 0.0, False
        self._began = self._measured = time.monotonic()

    def prepared(self, workload: Workload) -> None:
        self._workload = workload
        self.add_overhead(time.monotonic() - self._began)

    def add_overhead(self, seconds: float) -> None:
        """Count time that each fold spends once."""
        self._overhead += seconds

    def guess(self, forward_seconds: float, pixels: float) -> None:
        """Take the speed of training from that of a forward pass, until a step is measured."""
        self._guess = TRAINING_WORK * forward_seconds / max(pixels, 1)

    def pooled(self, seconds: float, pixels: float) -> None:
        """Note the time of a forward pass over cached features, which is all that epochs need."""
        self._pools_only = True
        self.guess(seconds, pixels)

    def encoded(self, seconds: float, pixels: float) -> None:
        """Note the time of a frozen backbone's features. Later folds find most in the cache."""
        self._encoding = max(self._encoding, seconds / max(pixels, 1))
        self._unseen = 0 if self._steps else self._encoding * self._workload.unseen

    def stepped(self, seconds: float, pixels: float) -> None:
        """Record a step's time. A fold's first also warms up, so it counts only until the next."""
        if self._warm or not self._steps:
            kept = self._steps > 1
            self._seconds, self._pixels = (
                kept * self._seconds + seconds,
                kept * self._pixels + pixels,
            )
        self._steps, self._warm, self._measured = self._steps + 1, True, time.monotonic()

    def closed_epoch(self, seconds: float) -> None:
        """Record the time to close an epoch.

        Earlier epochs count ever less, as speed can change.
        """
        self._closings = [*self._closings[-2:], seconds]
        self._seconds, self._pixels = self._seconds / 2, self._pixels / 2
        self._measured = time.monotonic()

    @property
    def is_reliable(self) -> bool:
        enough = min(_RELIABLE if self._steps > 1 else _PATIENCE, _RELIABLE_SHARE * self._limit)
        return bool(self._closings) or self._seconds >= enough

    def _parts(self) -> tuple[float, float, float, float]:
        """The seconds of an epoch's steps and its validation, a fold's end and the command's."""
        work, rate = self._workload, self._seconds / self._pixels if self._pixels else self._guess
        closing = rate / TRAINING_WORK * work.validation
        if self._closings:
            closing = statistics.median_low(self._closings)
        forward = closing / work.validation if work.validation else rate / TRAINING_WORK
        heatmaps = max(forward, self._encoding) * work.heatmaps
        return rate * work.training, closing, heatmaps, forward * work.scored + self._unseen

    def _seconds_left(self, now: float, end: float) -> float:
        steps, closing, heatmaps, last = self._parts()
        this_fold = (end - now) * steps + (math.ceil(end) - math.floor(now)) * closing + heatmaps
        later_fold = self._overhead + end * steps + math.ceil(end) * closing + heatmaps
        return this_fold + self._to_come * later_fold + last

    def affordable_end(self, now: float, least: float, most: float) -> float:
        """The longest run, in epochs, with which this fold and all later ones end in time."""
        seconds = PLANNED_SHARE * self._limit - seconds_running()
        if self._seconds_left(now, most) <= seconds:
            return most
        while most - least > 1e-4:
            middle = (least + most) / 2
            fits = self._seconds_left(now, middle) <= seconds
            least, most = (middle, most) if fits else (least, middle)
        return least

    def while_encoding(self, pixels: float, now: float, end: float, shortens: bool) -> TimeLeft:
        """The `left` of a `Progress` over a frozen backbone's features of so many pixels."""

        def left(seconds: float, done: float) -> float:
            if not self._pools_only:
                self.guess(seconds, done)
            before = self._encoding
            self.encoded(seconds, done)
            rest = seconds * (pixels / done - 1) + self._seconds_left(now, end)
            self._encoding = before  # the first images are slower than the rest
            is_known = seconds >= (_RELIABLE if done > pixels / 20 else _PATIENCE)
            return self._shown(rest, shortens, is_known)

        return left

    def while_training(self, span: Callable[[], tuple[float, float]], shortens: bool) -> TimeLeft:
        """The `left` of a `Progress` over epochs. `span` gives the position and the run's end."""

        def left(seconds: float, done: float) -> float:
            if not self._steps:
                self.guess(seconds, done)
            rest = max(self._seconds_left(*span()) - (time.monotonic() - self._measured), 0)
            return self._shown(rest, shortens, self.is_reliable or seconds >= _PATIENCE)

        self._measured = time.monotonic()
        return left

    def announce(self, now: float, end: float, shortens: bool) -> None:
        """Log the time of the whole run, unless that has been done."""
        self._shown(self._seconds_left(now, end), shortens, is_known=True)

    def _shown(self, left: float, shortens: bool, is_known: bool) -> float:
        """The seconds left within `train.hours`. The first known figure is logged."""
        spent = seconds_running()
        left = min(left, max(self._limit - spent, 0)) if shortens else left
        if is_known and not self._announced:
            self._announced, folds = True, self._to_come + 1
            what = f"The whole run, with {folds} folds," if self._to_come else "The whole run"
            stops = spent + left > self._limit and not shortens
            advice = ". train.hours will stop it before that, with a checkpoint" if stops else ""
            log.info("%s will take about %s%s", what, format_duration(spent + left), advice)
        return left
