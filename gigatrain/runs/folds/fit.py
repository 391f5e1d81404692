"""`data.fold: all`: trains each fold as an ordinary run, and scores the cases that it held out."""

import gc
import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from gigatrain.config.files import dump_config
from gigatrain.config.schema import Config
from gigatrain.data import splits
from gigatrain.data.cases import Case
from gigatrain.data.rows import open_table
from gigatrain.errors import Error
from gigatrain.runs.inference import cohort, ensemble, evaluate
from gigatrain.runs.inference.model import load_model
from gigatrain.runs.processes.job import Job
from gigatrain.runs.processes.stopping import stoppable
from gigatrain.runs.report.findings import write_files
from gigatrain.runs.saved import checkpoint, folder, folds, migrate
from gigatrain.runs.saved.own_files import OwnFiles
from gigatrain.runs.study.scores import over_folds
from gigatrain.runs.study.seen import Seen
from gigatrain.runs.train.fit import check, fit
from gigatrain.tasks import find_task
from gigatrain.tasks.base.task import Records
from gigatrain.text import write_text

log = logging.getLogger("gigatrain")


def fit_folds(config: Config, job: Job) -> None:
    """Train, or resume, one fold after the other. All devices work on each."""
    run, column = config.output, config.data.folds
    job.world.from_first(lambda: folds.check_usable(run))
    config = config.with_literal_table(job.world.from_first(lambda: _reads_literally(run)))
    with _quiet():
        names = _fold_names(config)
        count = len(names)
        configs = [_config_of_fold(config, *fold) for fold in enumerate(_starts(config, count))]
        held_out = _held_out_cases(configs, job)
    scored: dict[Case, tuple[int, np.ndarray]] = {}
    for number, (name, cases) in enumerate(zip(names, held_out, strict=True)):
        which = f", those with '{name}' in '{column}'" if isinstance(column, str) else ""
        log.info("fold%d, of %d folds, holds out %d cases%s", number, count, len(cases), which)
        _fit_fold(configs[number], count, job)
        _release_memory()
        if not number:
            job.world.from_first(lambda: write_text(run / "config.yaml", dump_config(config, run)))
        records = _held_out_records(configs[number], cases, count, job)
        scored |= {case: (number, record) for case, record in zip(cases, records, strict=True)}
        _release_memory()
    job.world.from_first(lambda: _summarise(config, scored, names))


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the messages that each fold's own run will give again."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def _reads_literally(run: Path) -> bool:
    """Whether the folds that were begun have `Data.literal`. The others must read alike."""
    for fold in sorted(run.glob("fold*/")):
        if saved := checkpoint.read(fold):
            return migrate.resumed(fold, saved.notes).literal_table
    return False


def _fold_names(config: Config) -> list[str]:
    table = open_table(config.data, find_task(config.task).columns(config))
    cases = cohort.all_cases(config, by_split=isinstance(config.data.folds, str))
    return splits.fold_names(config.data, table, cases)


def _starts(config: Config, count: int) -> Sequence[Path | None]:
    """The run that each fold starts from. Another run's other folds have seen its cases."""
    start = config.model.start_from
    if start is None or not folds.has_folds(start):
        return [start] * count
    if len(members := folds.members_of([start])) != count:
        raise Error(
            f"model.start_from: {start} has {len(members)} folds, and this run has {count}. "
            "Set data.folds as in that run."
        )
    return members


def _config_of_fold(config: Config, number: int, start: Path | None) -> Config:
    data = config.data.model_copy(update={"fold": number})
    model = config.model.model_copy(update={"start_from": start})
    output = folds.fold_folder(config.output, number)
    return config.model_copy(update={"data": data, "model": model, "output": output})


def _held_out_cases(configs: Sequence[Config], job: Job) -> list[list[Case]]:
    """The cases that each fold scores. Raises, before anything is changed, if a fold would stop."""
    first, tests = None, []
    for number, config in enumerate(configs):
        try:
            cases, study = check(config, job)
            study.task.for_table(config)
        except Error as error:
            raise Error(f"data.fold: all cannot score fold{number}. {error}") from error
        own = ensemble.traits(study.task, study.preprocessing)
        if how := ensemble.difference(first := first or own, own):
            raise Error(
                f"fold0 and fold{number} would make no ensemble: {how}. Settle it in the "
                "config, such as with data.labels, or add cases of what is rare."
            )
        tests.append([case for case in cases if case.split == "test" and case.paths])
    # The table's own test rows are in every fold's test split. All others must be in one.
    counts, run = Counter(case.line for test in tests for case in test), configs[0].output.parent
    if any(counts[case.line] not in (1, len(configs)) for case in cases if case.paths):
        raise Error(
            f"The folds that {run} has begun divide the cases otherwise than the remaining ones "
            "would, as when they have cut through patients or copies. Start another run, as in "
            f"output={run}-2."
        )
    return [[case for case in test if counts[case.line] == 1] for test in tests]


def _weights(fold: Path) -> str | None:
    return folder.fingerprint(fold) if (fold / folder.WEIGHTS).is_file() else None


def _fit_fold(config: Config, count: int, job: Job) -> None:
    """Once the fold's model has changed, the run's scores go, also if it is stopped or fails."""
    before = job.world.from_first(lambda: _weights(config.output))
    try:
        fit(config, job)
    finally:
        if job.leads and _weights(config.output) != before:
            _withdraw_scores(config.output.parent, count)
            folder.set_aside_evaluations(config.output.parent)


def _withdraw_scores(run: Path, count: int) -> None:
    folds.mark(run, count, finished=False)
    OwnFiles(run, "fit").remove_all()


def _release_memory() -> None:
    """Automatic budgets are a share of what is free."""
    gc.collect()
    torch.cuda.empty_cache()


def _held_out_records(config: Config, cases: Sequence[Case], count: int, job: Job) -> Records:
    """They are stored, and are computed again only if something that they depend on has changed."""
    fold, table = config.output, config.data.table
    inputs = job.world.from_first(lambda: folds.inputs_digest(config, cases))
    stored = job.world.from_first(lambda: folds.read_held_out(fold))
    if not stored or stored.inputs != inputs:
        with stoppable(job, config.train.hours, lambda: None):
            records = evaluate.score(load_model(fold, trust_code=True), config, cases, job)
        scores = folds.HeldOut([folds.case_key(case, table) for case in cases], records, inputs)
        job.world.from_first(lambda: _withdraw_scores(fold.parent, count))
        if not stored:  # a job of its own may have trained the fold further
            job.world.from_first(lambda: folder.set_aside_evaluations(fold.parent))
        job.world.from_first(lambda: folds.write_held_out(fold, scores))
        stored = job.world.from_first(lambda: folds.read_held_out(fold))
    assert stored
    return stored.records


def _notes(config: Config) -> Iterator[str]:
    yield "Each case is scored by the one fold that held it out."
    if share := config.data.val_fraction:
        yield f"Each fold was validated on {share:.0%} of the other folds' patients."
    else:
        yield "Each fold keeps its last epoch."


def _seen(config: Config, members: Sequence[Path], fold_of: Mapping[Case, int]) -> list[Case]:
    """The cases that their fold has seen after all. A resumed run keeps a split that leaks."""
    found: list[Case] = []
    for number, member in enumerate(members):
        own = [case for case in fold_of if fold_of[case] == number]
        found += itertools.chain(*Seen.read(member).match(config, own, ["train", "val"]))
    return found


def _summarise(
    config: Config, scored: Mapping[Case, tuple[int, np.ndarray]], names: Sequence[str]
) -> None:
    """`names` are those of the folds in the table's column, if there is one."""
    run, keys, column = config.output, config.data.score_by or (), config.data.folds
    members = [folds.fold_folder(run, number) for number in range(len(names))]
    cases = cohort.with_clusters(config, sorted(scored, key=lambda case: case.line))
    seen = set(_seen(config, members, {case: scored[case][0] for case in cases}))
    unseen = {case: scored[case] for case in cases if case not in seen}
    if not unseen:
        OwnFiles(run, "fit").remove_all()
        folds.mark(run, len(members), finished=True)
        print(
            f"The folds are in {run}. It has no out-of-fold scores, since each case's fold has "
            f"seen its patient or a copy. For those, start another run, as in output={run}-2."
        )
        return
    scores = evaluate.scores_of_folds(members, config, unseen)
    notes = [*_notes(config), *cohort.left_out([c for c in cases if c in seen], len(cases))]
    findings = evaluate.findings_of(scores, run.name, cohort.OUT_OF_FOLD, notes)
    each = {number: part.figures() for number, part in scores.split_by(scores.folds).items()}
    findings.over_folds = over_folds([each[number] for number in sorted(each)])
    for number in sorted(each):
        fold = members[number]
        facts = {"fold": number} | ({"name": names[number]} if isinstance(column, str) else {})
        facts |= {"cases": scores.folds.count(number), "epoch": folder.read_card(fold).epoch}
        findings.folds.append(facts | each[number])
    tables = {
        "out_of_fold.csv": scores.case_rows(run, keys),
        "out_of_fold_groups.csv": scores.group_rows(keys),
        "out_of_fold_metrics.csv": findings.summary,
        "cv.csv": findings.over_folds,
        "folds.csv": findings.folds,
    }
    write_files(OwnFiles(run, "fit"), tables, findings)
    folds.mark(run, len(members), finished=True)
    print(findings.as_text())
    print(f"The folds, cv.csv, out_of_fold.csv and report.html are in {run}")
