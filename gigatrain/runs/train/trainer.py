"""The training loop, for every task."""

import itertools
import logging
import random
import threading
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from gigatrain.config.schema import Config
from gigatrain.data.problems import Problems
from gigatrain.data.samples import Batch
from gigatrain.engine.capture.module_state import buffers_restored, large_buffers
from gigatrain.engine.execute.sweep import SamplingError
from gigatrain.engine.precision import autocast_dtype
from gigatrain.engine.runner import Runner
from gigatrain.models.tuning import backbone_of, set_training
from gigatrain.models.weights import refuse_misfit
from gigatrain.runs.budgets import limits_of, optimizer_bytes
from gigatrain.runs.failures import errors_naming
from gigatrain.runs.processes.job import Job
from gigatrain.runs.processes.progress import Progress
from gigatrain.runs.report.figures import figures
from gigatrain.runs.report.heatmaps import heatmaps_of
from gigatrain.runs.report.page import Reporter
from gigatrain.runs.saved import checkpoint, folder
from gigatrain.runs.saved.cases import StoredCases, case_digests, write_cases
from gigatrain.runs.saved.resuming import Resumed, decisions
from gigatrain.runs.saved.sources import Sources
from gigatrain.runs.study.epochs import Row, best_epoch, describe, epochs_without_gain
from gigatrain.runs.study.frozen import make_scorer
from gigatrain.runs.study.network import with_network
from gigatrain.runs.study.opening import open_study
from gigatrain.runs.study.windows import with_windows
from gigatrain.runs.train import tensorboard
from gigatrain.runs.train.logger import opened_logger
from gigatrain.runs.train.planning import RunPlanner
from gigatrain.runs.train.sampler import Draws, Sampler, Step
from gigatrain.runs.train.start import measure_features, start_from_run
from gigatrain.runs.train.summary import log_summary
from gigatrain.runs.train.updates import Updater
from gigatrain.tasks.base.task import mean_of_known

log = logging.getLogger("gigatrain")

_TRAINING_WORK = 4  # forward, recomputation and backward, in forward passes
_REPORT_SHARE = 0.05  # of the time, at most, goes into the report of epochs before the last


class Trainer:
    def __init__(self, config: Config, job: Job, resumed: Resumed | None = None) -> None:
        """Open the data, build the network and check that it can run. Writes nothing."""
        config = resumed.config(config) if resumed else config
        self.config, self.job, self.settings = config, job, config.train
        problems = Problems(config.data.table)
        self.cases, study = open_study(config, problems, job.world, "some", resumed)
        study, self.network = with_network(config, study, weights=True)
        if resumed:
            resumed.check_pretrained(self.network)
        else:
            refuse_misfit(self.network.misfit, config.model, config.model.name)
            start_from_run(config, study, self.network)
            study = with_windows(config, study, self.network.module)
        study.prepare()
        self.study, self.sampler = study, Sampler(config, study)
        self.validation = study.dataset.of_split("val")
        self.objective = self.network.objective.to(job.device)
        self.frozen: list[torch.Tensor] = []  # for the first epochs
        if self.settings.freeze_epochs:
            backbone = backbone_of(self.network.module, config.model, "train.freeze_epochs")
            self.frozen = [p for p in backbone.parameters() if p.requires_grad]
        # A step that fails is tried again, from a copy of the buffers.
        self.copied = large_buffers(self.objective, list(self.objective.buffers()))
        reserved = optimizer_bytes(self.objective, self.settings.optimizer)
        if config.data.bag:  # the sum of its images' gradients
            reserved += sum(p.nbytes for p in self.objective.parameters() if p.requires_grad)
        reserved += sum(buffer.nbytes for buffer in self.copied)
        limits, samples = limits_of(config.memory), self.settings.backward_samples
        self.runner = Runner(self.objective, limits, job.team, reserved, samples)
        job.team.on_failure = job.watch.fail if job.watch else None
        dtype = autocast_dtype(self.settings.precision, job.device.type)
        self.scorer = make_scorer(study, self.runner, job, dtype, self.network.model, config.data)
        defaults = study.task.defaults(config)
        self.updater = Updater(self.network, config, defaults, job, dtype == torch.float16)
        self._digests = case_digests(self.cases, config.data.table.parent)
        self._decisions = decisions(config, self.cases, self._digests, study, self.network)
        self.position, self._last_save = checkpoint.Position(), time.monotonic()
        self.position.best = resumed.best if resumed else []
        self._next_report = 0.0  # the earliest time for it
        self._changing = threading.Lock()  # held while the weights and the position disagree
        self._next: dict[Draws, Draws] = {}  # the batch after each, for this team in this epoch

        self._planner = RunPlanner(config, self.scorer, self.sampler)
        self._freeze(self.settings.epochs)  # the last epoch needs the most memory
        largest, step = self._planner.check_extremes()
        log_summary(study, largest, step, job)
        self.reporter = Reporter(config, study, figures(self.objective, largest, step), job.device)

    def start(self, saved: checkpoint.Checkpoint | None) -> None:
        """Restore the checkpoint, if there is one, and write the run folder's first files."""
        run, sources = self.config.output, Sources(self.config, self.study.dataset)
        if saved:
            state, position = checkpoint.unpack(saved)
            self.position = replace(position, best=self.position.best)
            self.updater.load_state(state, run)
            self.job.world.from_first(sources.check)
            done = len(self.position.history), len(self.position.losses)
            log.info("Going on from the checkpoint after %d epochs and %d images", *done)
        measure_features(self.config, self.scorer, self.network.module, self.sampler.cases)
        self.updater.snapshot()
        self.position.budget = self._planner.fix_budget(self.position.budget)
        self._planner.fix_plans()
        if self.job.leads:
            folder.begin(self.config, self.cases)
            sources.write()
            write_cases(run, StoredCases(self._digests, self.position.best))
            if (lost := self.restore_model()) and len(self.position.history) < self.settings.epochs:
                log.warning("%s Only a better epoch will give this run a model.", lost)
            self._write_metrics_and_report()

    def restore_model(self) -> str | None:
        """Rewrite missing files of the best epoch's model. If that fails, return what is lost."""
        if not self.position.history:
            return None
        epoch = int(self.best()["epoch"])
        return folder.restore_model(self.config, self.study, self.network, epoch, self.position)

    def best(self) -> Row:
        return best_epoch(self.study.task, self.position.history)

    def run(self) -> Row:
        """Train the remaining epochs, and return the metrics of the best."""
        history, epochs = self.position.history, self.settings.epochs
        remaining = range(len(history) + 1, epochs + 1)
        batches = (draws for epoch in remaining for step in self._steps(epoch) for draws in step)
        total = _TRAINING_WORK * sum(map(self.sampler.pixels, batches))
        total += len(remaining) * sum(self.scorer.pixels(self.validation))
        if len(history) >= epochs:
            log.info("This run is finished. To train it further, raise train.epochs.")
        with (
            opened_logger(self.config, self.job) as on_epoch,
            Progress(total, self.job.leads) as progress,
        ):
            self.scorer.on_tile = progress.on_tile
            while len(history) < epochs and not self._out_of_patience():
                epoch, start = len(history) + 1, time.monotonic()
                self._train(epoch, progress)
                self._validate_and_save(epoch, progress)
                seconds = time.monotonic() - start
                progress.write(f"{describe(history[-1])}  ({seconds:.0f} s)")
                on_epoch(history[-1])
        if len(history) < epochs:
            log.info("Stopped early: no better result for %d epochs", self.settings.patience)
        return self.best()

    def report_heatmaps(self) -> None:
        """The last thing to do, as it gives the network the weights of the best epoch."""
        world, path = self.job.world, self.config.output / folder.WEIGHTS
        cases = world.from_first(lambda: self.reporter.shown_cases(self.position))
        has_pixels = not self.study.preprocessing.of_features
        if cases and has_pixels and self.study.task.predictor.has_pictures:
            state = world.from_first(lambda: checkpoint.read_tensors(path)[0])
            checkpoint.put_weights(self.network.module, state, path, self.network.unstored)
            del state
            found = heatmaps_of(cases, self.network.module.eval(), self.scorer)
            world.from_first(lambda: self.reporter.add_heatmaps(found))

    def _out_of_patience(self) -> bool:
        history, patience = self.position.history, self.settings.patience
        if not (history and patience and self.validation):
            return False
        return epochs_without_gain(self.study.task, history) >= patience

    def _validate_and_save(self, epoch: int, progress: Progress) -> None:
        position, label = self.position, f"epoch {epoch}/{self.settings.epochs}, validating"
        losses, records = self.scorer.score(
            self.validation, progress, label, self._first_batch(epoch + 1)
        )
        found = {"loss": mean_of_known(losses)} | self.study.task.metrics(self.validation, records)
        row = {"epoch": epoch, "train_loss": float(np.mean(position.losses))}
        row |= {f"val_{name}": value for name, value in found.items()}
        if self.settings.backward_samples:
            row["sampling_error"] = SamplingError(*position.sampling).relative()
        with self._changing:
            position.history.append(row)
            position.losses, position.sampling = [], (0, 0)
            if not self.job.leads:
                return
            # The model first: if the checkpoint then fails, the epoch is repeated identically.
            if self.best() is row:
                position.best = [(a, b.tolist()) for a, b in zip(losses, records, strict=True)]
                folder.save_model(self.config, self.study, self.network, epoch, position.best)
                write_cases(self.config.output, StoredCases(self._digests, position.best))
            self._save()
            self._write_metrics_and_report()
            if self.settings.tensorboard:
                tensorboard.log_epoch(self.config.output, row)

    def save_and_halt(self) -> None:
        """Save a checkpoint, from any thread, and block all later steps."""
        self._changing.acquire()
        self._save()

    def _save(self) -> None:
        checkpoint.save(self.config.output, self.updater.state(), self.position, self._decisions)
        self._last_save = time.monotonic()

    def _write_metrics_and_report(self) -> None:
        history, start = self.position.history, time.monotonic()
        folder.write_metrics(self.config.output, history)
        is_last = len(history) >= self.settings.epochs or self._out_of_patience()
        if is_last or start >= self._next_report:  # drawing can take longer than a short epoch
            self.reporter.write(self.position, self.best() if history else None)
            if history:
                self._next_report = start + (time.monotonic() - start) / _REPORT_SHARE

    def _freeze(self, epoch: int) -> None:
        for parameter in self.frozen:
            parameter.requires_grad_(epoch > self.settings.freeze_epochs)

    def _steps(self, epoch: int) -> list[Step]:
        """An epoch's steps that are not yet done."""
        is_current = epoch == len(self.position.history) + 1
        return self.sampler.steps(epoch, len(self.position.losses) if is_current else 0)

    def _own_batches(self, epoch: int) -> Iterator[Draws]:
        """Those that this team will compute, in order."""
        for step in self._steps(epoch):
            mine = self.job.share(list(map(self.sampler.pixels, step)))[0]
            yield from (step[at] for at in mine)

    def _first_batch(self, epoch: int) -> Batch | None:
        draws = next(self._own_batches(epoch), None) if epoch <= self.settings.epochs else None
        return self.sampler.batch(epoch, draws) if draws else None

    def _following(self, epoch: int, draws: Draws) -> Batch | None:
        """The batch to read ahead while `draws` is computed."""
        if draws in self._next:
            return self.sampler.batch(epoch, self._next[draws])
        return self.scorer.first(self.validation) or self._first_batch(epoch + 1)

    def _train(self, epoch: int, progress: Progress) -> None:
        set_training(self.objective, self.config.model)
        self._freeze(epoch)
        self._next = dict(itertools.pairwise(self._own_batches(epoch)))
        for step in self._steps(epoch):
            self._step(epoch, step, progress)

    def _step(self, epoch: int, step: Step, progress: Progress) -> None:
        settings, losses, count = self.settings, self.position.losses, self.sampler.count
        cases = sum(map(len, step))

        def on_start(done: int, share: float) -> None:
            image = len(losses) + done * len(step[0]) + 1
            progress.start(f"epoch {epoch}/{settings.epochs}, image {image}/{count}", share)

        found = self.job.each(
            [_TRAINING_WORK * self.sampler.pixels(draws) for draws in step],
            lambda at: (
                self.accumulate(epoch, step[at], 1 / cases),
                self.runner.take_sampling_error(),
            ),
            on_start,
        )
        start = epoch - 1 + len(losses) / count
        with self._changing:
            self.updater.step(start, start + cases / count, len(step))
            for of_batch, (variance, squared_norm) in found:
                losses.extend(of_batch)
                before = self.position.sampling
                self.position.sampling = before[0] + variance, before[1] + squared_norm
            since_save = time.monotonic() - self._last_save
            if self.job.leads and since_save > 60 * settings.checkpoint_minutes:
                self._save()

    def accumulate(self, epoch: int, draws: Draws, weight: float) -> list[float]:
        """Add a batch's gradients, all or none of them, and return the loss of each case."""
        batch = self.sampler.batch(epoch, draws)
        while True:
            _seed_all(self.settings.seed, epoch, *itertools.chain(*draws))
            with errors_naming(batch.name):
                try:
                    with buffers_restored(self.objective, self.copied):
                        losses = self.scorer.forward(batch, self._following(epoch, draws))[0]
                        found = self.updater.gradients(losses.sum() * weight)
                    break
                except RuntimeError as error:  # a whole call that runs out of memory is tiled
                    if not any(runner.learn_from(error) for runner in self.scorer.runners):
                        raise
            losses = None  # type: ignore[assignment]  # frees the failed graph
        with errors_naming(batch.name):
            self.updater.add(found)
        return losses.tolist()


def _seed_all(*key: int) -> None:
    """Make a model's own random draws depend on the case, not on what ran before it."""
    seed = int(np.random.SeedSequence([*key, 2]).generate_state(1)[0])
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
