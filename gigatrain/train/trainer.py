"""The training loop, for every task."""

import itertools
import logging
import math
import random
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from gigatrain.data.cases import Case, parts_of
from gigatrain.data.samples import Batch
from gigatrain.distributed.job import Job
from gigatrain.distributed.progress import Progress
from gigatrain.engine import SamplingError, gpu_failure
from gigatrain.errors import Error
from gigatrain.failures import errors_naming
from gigatrain.infer.model import Model
from gigatrain.models.tuning import backbone_of
from gigatrain.report.epochs import Row, best_epoch, describe, epochs_without_gain
from gigatrain.report.plan import step_report
from gigatrain.report.training import SIDE, Reporter
from gigatrain.store import checkpoint, saving
from gigatrain.store.baselines import BASELINE, save_baseline
from gigatrain.store.cases import CASES, Validated, case_digests, write_cases
from gigatrain.store.resuming import decisions
from gigatrain.store.run import CARD, WEIGHTS
from gigatrain.store.sources import Sources
from gigatrain.tasks.pooled.baseline import has_frozen_features
from gigatrain.tasks.pooled.frozen import is_frozen
from gigatrain.tasks.prediction import Pictures
from gigatrain.tasks.records import mean_of_known
from gigatrain.text import write_csv
from gigatrain.train import tensorboard
from gigatrain.train.baseline import fit_baseline, mean_vectors
from gigatrain.train.logger import opened_logger
from gigatrain.train.pace import TRAINING_WORK, Pace, measure_pooling, workload
from gigatrain.train.sampler import Batches, Draws
from gigatrain.train.schedule import Schedule
from gigatrain.train.step import Step
from gigatrain.train.summary import closing_notes, log_summary
from gigatrain.train.updates import Updater

log = logging.getLogger("gigatrain")

_FEWEST_STEPS = 20  # of a shortened run after train.freeze_epochs, unless an epoch has fewer
_WORTH_CHANGING = 0.03  # of the rest of a run, by which its end must move
_REPORT_SHARE = 0.05  # of the time, at most, goes into the report of epochs before the last


class Outcome(NamedTuple):
    best: Row  # the metrics of the best epoch
    baseline: Row  # those of the linear baseline, if the run has one
    notes: list[str]  # what a reader must know of the run's length; on the first rank only


class Trainer:
    def __init__(self, step: Step, job: Job, pace: Pace | None = None) -> None:
        """Prepare the images and check that the step can run. Writes nothing.

        The folds of a cross-validation share one `pace`.
        """
        self.pace = pace or Pace(step.study.spec.train.hours)
        self.step, self.job, study, resumed = step, job, step.study, step.study.resumed
        self.study, self.spec, self.settings, self.run = (
            study,
            study.spec,
            study.spec.train,
            study.spec.output,
        )
        if resumed:
            resumed.check_pretrained(step.network)
        study.prepare()
        if study.spec.data.crop and study.task.outputs.dense:
            study.find_labels()
        self.sampler, self.validation = step.sampler, study.dataset.of_split("val")
        self.frozen: list[torch.Tensor] = []  # for the first epochs
        if self.settings.freeze_epochs:
            backbone = backbone_of(step.network.module, self.spec.model, "train.freeze_epochs")
            self.frozen = [p for p in backbone.parameters() if p.requires_grad]
        job.team.on_failure = job.watch.fail if job.watch else None
        self.updater, cases = Updater(step, job), study.dataset.all_cases
        self._digests = case_digests(cases, self.spec.data.table.parent)
        self._decisions = decisions(self.spec, cases, study.task, step.network, resumed)
        self.position, self._last_save = checkpoint.Position(may_shorten=True), time.monotonic()
        self.schedule, self.notes = Schedule(self.settings, self.position), list[str]()
        self._best: Validated = resumed.best(study.task) if resumed else []
        self._next_report = 0.0  # the earliest time for it
        self._changing = threading.Lock()  # held while the weights and the position disagree
        self._next: dict[Draws, Draws] = {}  # the batch after each, for this team in this epoch
        self._freeze(self.settings.epochs)  # the last epoch needs the most memory
        log_summary(step, largest := step_report(step.check_extremes()), job)
        counts = {split: study.count(split) for split in ("train", "val")}
        self.reporter = Reporter(
            self.spec, study.task, self.validation, counts, study.thumbnail, largest, job.device
        )
        self.pace.prepared(workload(step, self.pace.has_folds))

    def start(self, saved: checkpoint.Checkpoint | None) -> None:
        """Restore the checkpoint, if there is one, and write the run folder's first files."""
        study, step = self.study, self.step
        sources = Sources(self.run, self.spec.model, study.dataset)
        if saved:
            state, self.position = checkpoint.unpack(saved)
            self.schedule = Schedule(self.settings, self.position)
            self.updater.load_state(state, self.run)
            self.job.world.from_first(sources.check)
            done = len(self.position.history), len(self.position.losses)
            log.info("Resuming from the checkpoint after %d epochs and %d images", *done)
        # Whoever gives the number of epochs wants them all, if need be in several commands.
        self.position.may_shorten &= "train.epochs" not in self.spec.given
        self.position.budget = step.keep_budget(self.position.budget)
        step.fix_plans()
        if self.job.leads:
            saving.begin(self.spec, study.dataset.all_cases)
            sources.write()
            write_cases(self.run, self._digests, self._best)
            if (lost := self.restore_model()) and len(self.position.history) < self.schedule.epochs:
                log.warning("%s Only a better epoch will give this run a model.", lost)
            self._write_metrics_and_report()

    def restore_model(self) -> str | None:
        """Rewrite missing files of the best epoch's model. If that fails, return what is lost."""
        if not self.position.history:
            return None
        epoch, weights, card = int(self.best()["epoch"]), self.run / WEIGHTS, self.run / CARD
        try:
            checkpoint.read_tensors(weights)
        except Error:
            lost = f"{weights} is {'damaged' if weights.exists() else 'missing'}"
            if epoch < len(self.position.history) or self.position.losses:
                return f"{lost}, and the checkpoint is from after the best epoch, {epoch}."
            log.warning("%s. It is written again from the checkpoint.", lost)
            saving.save_weights(self.run, self.step.network)
        if not card.exists():
            if len(self._best) != len(self.validation):  # for its thresholds
                return f"{card} is missing, and so are the best epoch's results in {CASES}."
            log.warning("%s is missing. It is written again.", card)
            self._save_card(epoch)
        return None

    def _save_card(self, epoch: int) -> None:
        task = self.study.task.calibrated(self.validation, [record for _, record in self._best])[0]
        saving.save_card(self.spec, task, self.step.network, epoch)

    def best(self) -> Row:
        return best_epoch(self.study.task, self.position.history)

    def train(self) -> Outcome:
        """Train the remaining epochs."""
        history, schedule = self.position.history, self.schedule
        if len(history) >= schedule.epochs:
            log.info("This run is finished. To train it further, raise train.epochs.")
        self._fit_baseline()
        self._calibrate()
        left = self.pace.while_training(lambda: (self._now, schedule.end), self._shortens)
        with (
            opened_logger(self.spec, self.job) as on_epoch,
            Progress(0, self.job.leads, left=left) as progress,
        ):
            self.step.session.on_tile = progress.on_tile
            while not self._is_over():
                epoch, start = len(history) + 1, time.monotonic()
                self._train(epoch, progress)
                self._validate_and_save(epoch, progress)
                seconds = time.monotonic() - start
                self.pace.announce(self._now, schedule.end, self._shortens)
                progress.write(f"{describe(history[-1])}  ({seconds:.0f} s)")
                on_epoch(history[-1])
        if len(history) < schedule.epochs:
            log.info("Stopped early: no better result for %d epochs", self.settings.patience)
        for note in self.notes:
            log.warning("%s", note)
        return Outcome(self.best(), self.position.baseline, self.notes)

    def _fit_baseline(self) -> None:
        """Compute the frozen features, if the run has any, and fit the baseline to them."""
        step, job, pace = self.step, self.job, self.pace
        if not has_frozen_features(step.network):
            return job.world.from_first(lambda: save_baseline(self.run, None))
        if self._is_over() and job.world.from_first((self.run / BASELINE).exists):
            return
        left, pixels = None, sum(map(self.study.cost, [*self.sampler.cases, *self.validation]))
        if is_frozen(step.network):
            if step.objective.caches_features:
                pace.pooled(*measure_pooling(step))
            left = pace.while_encoding(pixels, self._now, self.schedule.end, self._shortens)
        start, means = time.monotonic(), mean_vectors(step, job, left)
        if left:
            pace.encoded(time.monotonic() - start, pixels)
            start = time.monotonic()
        self.position.baseline = job.world.from_first(lambda: fit_baseline(step, means))
        pace.add_overhead(time.monotonic() - start)
        if job.leads and self._is_over():
            self._write_metrics_and_report()

    def _calibrate(self) -> None:
        """Measure the training images. Frozen features are in the cache by now."""
        images = list(map(self.study.whole, parts_of(self.sampler.cases)))
        self.step.objective.calibrate(images, self.step.session, self.job)
        with self._changing:
            self.updater.snapshot()

    @property
    def _now(self) -> float:
        """The position in the run, in epochs."""
        return len(self.position.history) + len(self.position.losses) / self.sampler.count

    @property
    def _shortens(self) -> bool:
        return bool(self.settings.hours) and self.position.may_shorten

    def _is_over(self) -> bool:
        return len(self.position.history) >= self.schedule.epochs or self._out_of_patience()

    def _keep_to_hours(self) -> None:
        """Move the run's end so that it comes within `train.hours`. The first rank decides."""
        schedule, now, count = self.schedule, self._now, self.sampler.count
        draws = self.settings.batch_size * self.settings.images_per_step  # of a step
        fewest = self.settings.freeze_epochs + min(_FEWEST_STEPS * draws / count, 1)
        least = max(now + 1 / count, min(fewest, schedule.longest))

        def decide() -> float:
            if not self.pace.is_reliable:
                return schedule.end
            end = self.pace.affordable_end(now, least, schedule.longest)
            # Whole steps.
            end = math.floor(end) + min(math.ceil(end % 1 * count / draws) * draws / count, 1)
            moves = abs(end - schedule.end) > _WORTH_CHANGING * (schedule.end - now)
            return end if moves else schedule.end

        end, before = self.job.world.from_first(decide), self.position.shortening
        with self._changing:
            schedule.end_at(now, end)
        if self.position.shortening and not before:
            # The new length is not given: the first steps are slow, while the caches are empty.
            epochs = self.settings.epochs
            log.info("To end within train.hours, the schedule of %d epochs is shortened", epochs)

    def report_heatmaps(self) -> None:
        """Add heatmaps to the report. Call it last, as it loads the best epoch's weights."""
        job, study, network, path = self.job, self.study, self.step.network, self.run / WEIGHTS
        cases = job.world.from_first(lambda: self.reporter.shown_cases(self._best))
        if not cases or not study.has_heatmaps:
            return
        state = job.world.from_first(lambda: checkpoint.read_tensors(path)[0])
        checkpoint.put_weights(network.module.eval(), state, path, network.unstored)
        del state
        model, costs = Model(study.task, network), list(map(study.cost, cases))

        def pictures(case: Case) -> Pictures:
            try:
                draw = model.predict(model.open(case), self.step.session, files=True).pictures
                return draw(SIDE) if draw else []
            except Error as error:  # the model is complete without them
                if gpu_failure(error):
                    raise
                log.warning("The report lacks a heatmap. %s", error)
                return []

        with Progress(sum(costs), job.leads) as progress:
            self.step.session.on_tile = progress.on_tile
            drawn = job.map(pictures, cases, costs, progress.counting("heatmap", len(cases)))
        heatmaps = {case: own for case, own in zip(cases, drawn, strict=True) if own}
        job.world.from_first(lambda: self.reporter.add_heatmaps(heatmaps))

    def _out_of_patience(self) -> bool:
        history, patience = self.position.history, self.settings.patience
        if not (history and patience and self.validation):
            return False
        return epochs_without_gain(self.study.task, history) >= patience

    def _validation_costs(self) -> list[float]:
        return [sum(map(self.study.cost, batch.cases)) for batch in self.step.validation]

    def _validate(self, epoch: int, progress: Progress) -> Validated:
        batches, costs = self.step.validation, self._validation_costs()
        after = dict(itertools.pairwise(self.job.share(costs)))
        self.step.set_mode(training=False)

        def validate(number: int) -> Validated:
            following = batches[after[number]] if number in after else self._first_batch(epoch + 1)
            return self.step.validate(batches[number], following)

        on_start = progress.counting(
            f"epoch {epoch}/{self.schedule.epochs}, validating", len(batches)
        )
        return list(itertools.chain(*self.job.map(validate, range(len(batches)), costs, on_start)))

    def _validate_and_save(self, epoch: int, progress: Progress) -> None:
        start = time.monotonic()
        position, validated = self.position, self._validate(epoch, progress)
        metrics = {"loss": mean_of_known([loss for loss, _ in validated])}
        records = [record for _, record in validated]
        metrics |= self.study.task.metrics(self.validation, records, full=False)
        row = {"epoch": epoch, "train_loss": float(np.mean(position.losses))}
        row |= {f"val_{name}": value for name, value in metrics.items()}
        if self.settings.backward_samples:
            row["sampling_error"] = SamplingError(*position.sampling).relative()
        with self._changing:
            position.history.append(row)
            position.losses, position.sampling = [], (0, 0)
            if not self.job.leads:
                return
            # The model first: if the checkpoint then fails, the epoch is repeated identically.
            if self.best() is row:
                self._best = validated
                saving.withdraw_scores(self.run)
                saving.save_weights(self.run, self.step.network)
                self._save_card(epoch)
                write_cases(self.run, self._digests, self._best)
            self._save()
            self.pace.closed_epoch(time.monotonic() - start)
            self._write_metrics_and_report()
            if self.settings.tensorboard:
                tensorboard.log_epoch(self.run, row)

    def save_and_halt(self) -> None:
        """Save a checkpoint, from any thread, and block all later steps."""
        self._changing.acquire()
        self._save()

    def _save(self) -> None:
        checkpoint.save(self.run, self.updater.state(), self.position, self._decisions)
        self._last_save = time.monotonic()

    def _write_metrics_and_report(self) -> None:
        history, start = self.position.history, time.monotonic()
        if history:
            write_csv(self.run / saving.METRICS, history)
        if is_last := self._is_over():
            self.notes = closing_notes(self.study.task, self.position)
        if is_last or start >= self._next_report:  # drawing can take longer than a short epoch
            best, baseline = self.best() if history else None, self.position.baseline
            self.reporter.write(history, best, self._best, baseline, self.notes)
            if history:
                self._next_report = start + (time.monotonic() - start) / _REPORT_SHARE

    def _freeze(self, epoch: int) -> None:
        for parameter in self.frozen:
            parameter.requires_grad_(epoch > self.settings.freeze_epochs)

    def _steps(self, epoch: int) -> list[Batches]:
        """An epoch's steps that are not yet done."""
        is_current = epoch == len(self.position.history) + 1
        return self.sampler.steps(epoch, len(self.position.losses) if is_current else 0)

    def _own_batches(self, epoch: int) -> Iterator[Draws]:
        """The batches that this team will compute, in order."""
        for step in self._steps(epoch):
            mine = self.job.share(list(map(self.sampler.pixels, step)))
            yield from (step[at] for at in mine)

    def _first_batch(self, epoch: int) -> Batch | None:
        draws = next(self._own_batches(epoch), None) if epoch <= self.schedule.epochs else None
        return self.sampler.batch(epoch, draws) if draws else None

    def _following(self, epoch: int, draws: Draws) -> Batch | None:
        """The batch to read ahead while `draws` is computed."""
        if draws in self._next:
            return self.sampler.batch(epoch, self._next[draws])
        mine = self.job.share(self._validation_costs())
        return self.step.validation[mine[0]] if mine else self._first_batch(epoch + 1)

    def _train(self, epoch: int, progress: Progress) -> None:
        self.step.set_mode(training=True)
        self._freeze(epoch)
        self._next = dict(itertools.pairwise(self._own_batches(epoch)))
        losses, count = self.position.losses, self.sampler.count
        for step in self._steps(epoch):
            if self.schedule.ends_after(epoch, len(losses), count):
                break
            if self._shortens:
                self._keep_to_hours()
            self._step(epoch, step, progress)

    def _step(self, epoch: int, step: Batches, progress: Progress) -> None:
        settings, losses, count = self.settings, self.position.losses, self.sampler.count
        cases = sum(map(len, step))

        def on_start(done: int, share: float) -> None:
            image = len(losses) + done * len(step[0]) + 1
            progress.start(f"epoch {epoch}/{self.schedule.epochs}, image {image}/{count}", share)

        def work(draws: Draws) -> tuple[list[float], SamplingError]:
            return self.accumulate(epoch, draws, 1 / cases), self.step.session.take_sampling_error()

        began, costs = time.monotonic(), [TRAINING_WORK * self.sampler.pixels(d) for d in step]
        results = self.job.map(work, step, costs, on_start)
        start = epoch - 1 + len(losses) / count
        with self._changing:
            self.updater.step(self.schedule.factor(start, start + cases / count), len(step))
            for of_batch, error in results:
                losses.extend(of_batch)
                sums = self.position.sampling
                self.position.sampling = (
                    sums[0] + float(error.variance),
                    sums[1] + float(error.squared_norm),
                )
            self.pace.stepped(time.monotonic() - began, sum(costs) / TRAINING_WORK)
            since_save = time.monotonic() - self._last_save
            if self.job.leads and since_save > 60 * settings.checkpoint_minutes:
                self._save()

    def accumulate(self, epoch: int, draws: Draws, weight: float) -> list[float]:
        """Add a batch's gradients, all or none of them, and return the loss of each case."""
        batch = self.sampler.batch(epoch, draws)

        def forward_and_backward() -> tuple[torch.Tensor, dict]:
            _seed_all(self.settings.seed, epoch, *itertools.chain(*draws))
            losses = self.step.losses(batch, self._following(epoch, draws))
            return losses.detach(), self.updater.gradients(losses.sum() * weight)

        with errors_naming(batch.name):
            losses, gradients = self.step.session.retrying(forward_and_backward)
            self.updater.add(gradients)
        return losses.tolist()


def _seed_all(*key: int) -> None:
    """Make a model's own random draws depend on the case, not on what ran before it."""
    seed = int(np.random.SeedSequence([*key, 2]).generate_state(1)[0])
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
