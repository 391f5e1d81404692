"""`fit`: trains one run or resumes it. A cross-validation is that for each fold, then a score."""

import gc
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch

from gigatrain.config.files import as_yaml, load_config
from gigatrain.config.schema import Config
from gigatrain.config.spec import portable_settings
from gigatrain.data import published, splits
from gigatrain.data.cases import Case
from gigatrain.distributed.garbage import short_collections
from gigatrain.distributed.job import Job
from gigatrain.distributed.stopping import stoppable
from gigatrain.engine import autocast_dtype, without_tf32
from gigatrain.errors import Error
from gigatrain.infer import cohort as cohorts
from gigatrain.infer.ensemble import difference, traits
from gigatrain.infer.evaluation import Evaluator
from gigatrain.infer.scores import Scores, over_folds, with_baseline
from gigatrain.report.epochs import describe
from gigatrain.report.evaluation import Evaluation, write_files
from gigatrain.store import checkpoint, saving
from gigatrain.store.outputs import OutputFolder
from gigatrain.store.resuming import Resumed
from gigatrain.store.run import CONFIG, FOLDS, Run, fold_folder
from gigatrain.store.sources import Sources
from gigatrain.tasks import case_table
from gigatrain.text import write_text
from gigatrain.train import tensorboard
from gigatrain.train.opening import open_study
from gigatrain.train.pace import Pace
from gigatrain.train.step import build_step
from gigatrain.train.trainer import Outcome, Trainer

log = logging.getLogger("gigatrain")

_SET_BY_NETWORK = "channels", "mean", "std", "windows"  # so only folds that have begun know them


def fit(config: Config, job: Job) -> None:
    if config.data.fold == "all":
        return cross_validate(config, job)
    trained = fit_run(config, job)
    print(f"Best: {describe(trained.best)}")
    if trained.baseline:
        print(describe(trained.baseline, "Linear baseline on mean features:"))
    print(f"The model and report.html are in {config.output}")


def _resumed(run: Path, saved: checkpoint.Checkpoint | None) -> Resumed | None:
    return Resumed(run, saved.notes) if saved else None


def fit_run(
    config: Config, job: Job, pace: Pace | None = None, begun: Resumed | None = None
) -> Outcome:
    """Train one model, or resume its training. `begun` is as in `open_study`."""
    run, world = config.output, job.world
    world.from_first(lambda: saving.check_usable(run))
    if config.train.tensorboard:
        tensorboard.check_installed()
    with ExitStack() as stack:

        def lock_and_read() -> checkpoint.Checkpoint | None:
            stack.enter_context(saving.locked(run))
            return checkpoint.read(run)

        # A checkpoint decides how images are read, so it is read first. A new run is locked only
        # after its checks, so that a mistake in the config leaves no folder behind.
        resuming = world.from_first((run / checkpoint.LAST).exists)
        saved = world.from_first(lock_and_read) if resuming else None
        resumed = world.from_first(lambda: _resumed(run, saved))
        study = open_study(config, job, None, "some", resumed, begun=begun)
        dtype = autocast_dtype(study.spec.train.precision, job.device.type)
        trainer = Trainer(build_step(study, job.session(study.spec.memory, dtype)), job, pace)
        stack.enter_context(without_tf32())
        trainer.start(saved if resuming else world.from_first(lock_and_read))
        saved = None  # its tensors would stay in RAM
        with stoppable(job, config.train.hours, trainer.save_and_halt), short_collections():
            outcome = trainer.train()
        if lost := world.from_first(trainer.restore_model):
            raise Error(f"{lost} Restore it, or train again, as in output={run}-2.")
        with stoppable(job, None, lambda: None):
            trainer.report_heatmaps()
        return outcome


def cross_validate(config: Config, job: Job) -> None:
    """Train, or resume, one fold after the other. All devices work on each."""
    path, column, world = config.output, config.data.folds, job.world
    world.from_first(lambda: saving.check_usable(path, for_folds=True))
    begun = world.from_first(lambda: _first_begun(path))
    config = config.with_literal_table(bool(begun and begun.literal_table))
    with _quiet():
        table = case_table(config)
        cases = table.cases(by_split=not isinstance(column, int))
        names = splits.fold_names(table.data, table.open(), cases)
        configs = _configs_of_folds(config, len(names))
        held_out = _check_folds(configs, cases, job, begun)
    pace, remarks = Pace(config.train.hours, has_folds=True), list[str]()
    new = world.from_first(lambda: [not (c.output / checkpoint.LAST).exists() for c in configs])
    for number, (name, fold) in enumerate(zip(names, configs, strict=True)):
        which = f", those with '{name}' in '{column}'" if isinstance(column, str) else ""
        counts = number, len(names), held_out[number]
        log.info("fold%d, of %d folds, holds out %d cases%s", *counts, which)
        pace.begin_fold(to_come=sum(new[number + 1 :]))
        remarks += [f"fold{number}: {note}" for note in fit_run(fold, job, pace, begun).notes]
        if job.leads and not number:
            if not (path / FOLDS).exists():
                saving.mark_folds(path, len(names), finished=False)
            _write_config(config, load_config(fold.output / CONFIG))
        gc.collect()  # automatic budgets are a share of what is free
        torch.cuda.empty_cache()
    world.from_first(lambda: saving.mark_folds(path, len(names), finished=True))
    run = Run.open(path)
    with _quiet():
        cohort = world.from_first(
            lambda: cohorts.without_seen(cohorts.choose([run], None, "val", ()), [run], [])
        )
    if not cohort.cases:
        world.from_first(lambda: OutputFolder(path, "fit").remove_all())
        return print(
            f"The folds are in {run}. It has no out-of-fold scores, since each case's fold has "
            f"seen its patient or a copy. For those, start another run, as in output={run}-2."
        )
    with stoppable(job, config.train.hours, lambda: None):
        scores = Evaluator(cohort, job, trust_code=True).scores([run])
    share = config.data.val_fraction
    chosen = f"was validated on {share:.0%} of the other folds' patients"
    chosen = chosen if share else "keeps its last epoch"
    which = "the one"
    if isinstance(column, Path):
        which = "a"
        if len(published.read_folds(column)[0].ids) == len(published.SIDES):
            chosen = "was validated on its published validation cases"
    notes = [f"Each case is scored by {which} fold that held it out.", f"Each fold {chosen}."]
    notes += [*cohort.notes[1:], *remarks]
    shown = () if isinstance(column, int) else names
    world.from_first(lambda: _summarize(run, scores, notes, shown, table.data.score_by or ()))


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the messages that each fold's own run gives too."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def _first_begun(run: Path) -> Resumed | None:
    """The first fold that has a checkpoint."""
    folds = (_resumed(fold, checkpoint.read(fold)) for fold in sorted(run.glob("fold*/")))
    return next(filter(None, folds), None)


def _write_config(config: Config, of_fold: Config) -> None:
    """Write the config of a cross-validation, with the values that its folds use."""
    whole = _with_fold(of_fold, "all", config.model.start_from, config.output)
    write_text(config.output / CONFIG, as_yaml(portable_settings(whole, config.output)))


def _with_fold(config: Config, fold: int | str, start_from: Path | None, output: Path) -> Config:
    data = config.data.model_copy(update={"fold": fold})
    model = config.model.model_copy(update={"start_from": start_from})
    return config.model_copy(update={"data": data, "model": model, "output": output})


def _configs_of_folds(config: Config, count: int) -> list[Config]:
    """A config for each fold. It starts from the same fold of `model.start_from`.

    The other folds of that run have seen its cases.
    """
    starts = [start := config.model.start_from] * count
    if start and Run.at(start).has_folds:
        starts = [member.path for member in Run.open(start).members]
    if len(starts) != count:
        raise Error(
            f"model.start_from: {start} has {len(starts)} folds, and this run has {count}. "
            "Set data.folds as in that run."
        )
    return [
        _with_fold(config, number, start, fold_folder(config.output, number))
        for number, start in enumerate(starts)
    ]


def _check_folds(
    configs: Sequence[Config], given: Sequence[Case], job: Job, begun: Resumed | None
) -> list[int]:
    """The number of cases that each fold scores. Raises, before any change, if one would stop."""
    first, tests = None, []
    for number, config in enumerate(configs):
        run, world = config.output, job.world
        try:
            world.from_first(partial(saving.check_usable, run))
            resumed = world.from_first(lambda: _resumed(run, checkpoint.read(run)))  # noqa: B023
            study = open_study(config, job, resumed=resumed, begun=begun)
            if resumed:
                world.from_first(Sources(run, study.spec.model, study.dataset).check)
            study.task.for_table(config.data, config.translation)
        except Error as error:
            raise Error(f"data.fold: all cannot score fold{number}. {error}") from error
        fold_traits = traits(study.task, study.preprocessing) | dict.fromkeys(_SET_BY_NETWORK)
        if how := difference(first := first or fold_traits, fold_traits):
            raise Error(
                f"fold0 and fold{number} cannot form an ensemble: {how}. Settle it in the "
                "config, such as with data.labels, or add cases of what is rare."
            )
        cases = [case for case in study.dataset.all_cases if case.paths]
        tests.append([case.line for case in cases if case.split == "test"])
    if isinstance(config.data.folds, Path):  # these may hold out a case any number of times
        own_tests = {case.line for case in given if case.split == "test"}
        return [len(set(test) - own_tests) for test in tests]
    # The table's own test rows are in every fold's test split. All others must be in one.
    counts = Counter(line for test in tests for line in test)
    if any(counts[case.line] not in (1, len(configs)) for case in cases):
        raise Error(
            f"The folds that {run.parent} has begun split the cases differently from the remaining "
            "ones would, as when they have cut through patients or copies. Start another run, as "
            f"in output={run.parent}-2."
        )
    return [sum(counts[line] == 1 for line in test) for test in tests]


def _summarize(
    run: Run, scores: Scores, notes: Sequence[str], names: Sequence[str], keys: Sequence[str]
) -> None:
    """Write and print the results of a cross-validation.

    `names` are those of the folds, unless they are drawn. `keys` are `data.score_by`.
    """
    evaluation = Evaluation.of(scores, run.path.name, cohorts.OUT_OF_FOLD, notes)
    parts = dict(sorted(scores.split_by(scores.folds).items()))
    each = {number: part.metrics() for number, part in parts.items()}
    evaluation.over_folds = with_baseline(over_folds(list(each.values())), list(parts.values()))
    for number, metrics in each.items():
        facts: dict = {"fold": number} | ({"name": names[number]} if names else {})
        facts |= {"cases": scores.folds.count(number), "epoch": run.members[number].card.epoch}
        evaluation.folds.append(facts | metrics)
    tables = {
        "out_of_fold.csv": scores.case_rows(run.path, keys),
        "out_of_fold_groups.csv": scores.group_rows(keys),
        "out_of_fold_metrics.csv": evaluation.summary,
        "cv.csv": evaluation.over_folds,
        "folds.csv": evaluation.folds,
    }
    write_files(OutputFolder(run.path, "fit"), tables, evaluation)
    print(evaluation.as_text())
    print(f"The folds, cv.csv, out_of_fold.csv and report.html are in {run}")
