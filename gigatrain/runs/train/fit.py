"""`fit`: takes the run folder, resumes from its checkpoint if it has one, and trains."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

from gigatrain.config.schema import Config
from gigatrain.data.cases import Case
from gigatrain.data.problems import Problems
from gigatrain.engine.precision import without_tf32
from gigatrain.errors import Error
from gigatrain.runs.processes.garbage import short_collections
from gigatrain.runs.processes.job import Job
from gigatrain.runs.processes.stopping import stoppable
from gigatrain.runs.saved import checkpoint, folder, migrate
from gigatrain.runs.saved.resuming import Resumed
from gigatrain.runs.saved.sources import Sources
from gigatrain.runs.study.epochs import Row
from gigatrain.runs.study.opening import open_study
from gigatrain.runs.study.study import Study
from gigatrain.runs.train import tensorboard
from gigatrain.runs.train.trainer import Trainer


def _resumed(run: Path, saved: checkpoint.Checkpoint | None) -> Resumed | None:
    return migrate.resumed(run, saved.notes) if saved else None


def check(config: Config, job: Job) -> tuple[list[Case], Study]:
    """Raise if `fit` would refuse the folder, the data or the checkpoint.

    It writes nothing, and builds no network. The result is that of `open_study`.
    """
    run, world = config.output, job.world
    world.from_first(lambda: folder.check_usable(run))
    resumed = world.from_first(lambda: _resumed(run, checkpoint.read(run)))
    config = resumed.config(config) if resumed else config
    cases, study = open_study(config, Problems(config.data.table), world, "none", resumed)
    if resumed:
        world.from_first(Sources(config, study.dataset).check)
    return cases, study


def fit(config: Config, job: Job | None = None) -> Row:
    """Train, or resume training, and return the metrics of the best epoch."""
    job, run = job or Job(), config.output
    job.world.from_first(lambda: folder.check_usable(run))
    if config.train.tensorboard:
        tensorboard.check_installed()
    with ExitStack() as stack:

        def lock_and_read() -> checkpoint.Checkpoint | None:
            stack.enter_context(folder.locked(run, job.leads))
            return job.world.from_first(lambda: checkpoint.read(run))

        # A checkpoint decides how images are read, so it is read first. A new run is locked only
        # after its checks, so that a mistake in the config leaves no folder behind.
        resuming = job.world.from_first((run / checkpoint.LAST).exists)
        saved = lock_and_read() if resuming else None
        trainer = Trainer(config, job, job.world.from_first(partial(_resumed, run, saved)))
        stack.enter_context(without_tf32())
        trainer.start(saved if resuming else lock_and_read())
        del saved  # its tensors would stay in RAM
        with stoppable(job, config.train.hours, trainer.save_and_halt), short_collections():
            best = trainer.run()
        if lost := job.world.from_first(trainer.restore_model):
            raise Error(f"{lost} Restore it, or train again, as in output={run}-2.")
        with stoppable(job, None, lambda: None):
            trainer.report_heatmaps()
        return best
