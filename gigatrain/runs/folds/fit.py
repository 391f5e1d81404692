"""`data.fold: all`: trains each fold as an ordinary run, and scores the cases that it held out."""

import gc
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from gigatrain.config.files import dump_config
from gigatrain.config.schema import Config
from gigatrain.data import splits
from gigatrain.data.cases import Case
from gigatrain.data.problems import Problems
from gigatrain.data.rows import open_table, read_cases
from gigatrain.errors import Error
from gigatrain.runs.inference import ensemble, evaluate
from gigatrain.runs.inference.model import load_model
from gigatrain.runs.processes.job import Job
from gigatrain.runs.processes.stopping import stoppable
from gigatrain.runs.report.findings import write_files
from gigatrain.runs.saved import folder, folds, sources
from gigatrain.runs.saved.own_files import OwnFiles
from gigatrain.runs.study.opening import open_study
from gigatrain.runs.study.scores import over_folds
from gigatrain.runs.train.fit import fit
from gigatrain.tasks import find_task
from gigatrain.tasks.base.task import Records
from gigatrain.text import write_text

log = logging.getLogger("gigatrain")


def fit_folds(config: Config, job: Job) -> None:
    """Train, or resume, one fold after the other. All devices work on each."""
    run, column = config.output, config.data.folds
    job.world.from_first(lambda: folds.check_usable(run))
    held_out = _held_out_cases(config)
    count = len(held_out)
    configs = [_config_of_fold(config, *fold) for fold in enumerate(_starts(config, count))]
    if not job.world.from_first((run / "config.yaml").exists):
        _check_folds(configs, job)
        job.world.from_first(lambda: folds.mark(run, count, finished=False))
    scored: dict[Case, tuple[int, np.ndarray]] = {}
    for number, (name, cases) in enumerate(held_out.items()):
        which = f", those with '{name}' in '{column}'" if isinstance(column, str) else ""
        log.info("fold%d, of %d folds, holds out %d cases%s", number, count, len(cases), which)
        fit(configs[number], job)
        _release_memory()
        if not number:  # only now is a resumed run known to have the same settings
            job.world.from_first(lambda: write_text(run / "config.yaml", dump_config(config, run)))
        records = _held_out_records(configs[number], cases, count, job)
        scored |= {case: (number, record) for case, record in zip(cases, records, strict=True)}
        _release_memory()
    job.world.from_first(lambda: _summarise(config, scored, list(held_out)))


def _held_out_cases(config: Config) -> dict[str, list[Case]]:
    columns, problems = find_task(config.task).columns(config), Problems(config.data.table)
    table = open_table(config.data, columns)
    cases = read_cases(config.data, columns, problems, table=table)
    problems.stop_if_any()
    return splits.folds_of(config, cases, columns.strata, problems, table)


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


def _check_folds(configs: Sequence[Config], job: Job) -> None:
    """Find now what would stop the last fold, such as a class that only that fold has."""
    level, first = log.level, None
    log.setLevel(logging.ERROR)  # each fold's own run gives the same messages
    try:
        for number, config in enumerate(configs):
            try:
                study = open_study(config, Problems(config.data.table), job.world)[1]
                study.task.for_table(config)
            except Error as error:
                raise Error(f"data.fold: all cannot score fold{number}. {error}") from error
            own = ensemble.traits(study.task, study.preprocessing)
            if how := ensemble.difference(first := first or own, own):
                raise Error(
                    f"fold0 and fold{number} would make no ensemble: {how}. Settle it in the "
                    "config, such as with data.labels, or add cases of what is rare."
                )
    finally:
        log.setLevel(level)


def _release_memory() -> None:
    """Automatic budgets are a share of what is free."""
    gc.collect()
    torch.cuda.empty_cache()


def _held_out_records(config: Config, cases: Sequence[Case], count: int, job: Job) -> Records:
    """They are stored, so that a resumed run scores no fold twice."""
    fold, keys = config.output, [folds.case_key(case, config.data.table) for case in cases]
    stored = job.world.from_first(lambda: folds.read_held_out(fold))
    if not stored or [key for key, _ in stored] != keys:
        job.world.from_first(lambda: folds.mark(fold.parent, count, finished=False))
        job.world.from_first(OwnFiles(fold.parent, "fit").remove_all)  # they are of earlier models
        with stoppable(job, config.train.hours, lambda: None):
            records = evaluate.score(load_model(fold, trust_code=True), config, cases, job)
        job.world.from_first(lambda: folds.write_held_out(fold, keys, records))
        stored = job.world.from_first(lambda: folds.read_held_out(fold))
    assert stored
    return [record for _, record in stored]


def _notes(config: Config, held_out: Sequence[Sequence[Case]]) -> Iterator[str]:
    yield "Each case is scored by the one fold that held it out."
    if share := config.data.val_fraction:
        yield f"Each fold was validated on {share:.0%} of the other folds' patients."
    else:
        yield "Each fold keeps its last epoch."
    cases_of: defaultdict[Path, list[Case]] = defaultdict(list)
    for start, cases in zip(_starts(config, len(held_out)), held_out, strict=True):
        if start:
            cases_of[start] += cases
    for start, cases in cases_of.items():
        for leak in sources.leaks(start, sorted(cases, key=lambda case: case.line)):
            yield f"These scores are not independent of model.start_from. In {start}, {leak}"


def _summarise(
    config: Config, scored: Mapping[Case, tuple[int, np.ndarray]], names: Sequence[str]
) -> None:
    """`names` are those of the folds in the table's column, if there is one."""
    run, keys, column = config.output, config.data.score_by or (), config.data.folds
    members = [folds.fold_folder(run, number) for number in range(len(names))]
    cases = sorted(scored, key=lambda case: case.line)
    scores = evaluate.scores_of_folds(members, config, {case: scored[case] for case in cases})
    held_out = [[case for case in cases if scored[case][0] == k] for k in range(len(names))]
    findings = evaluate.findings_of(scores, run.name, "out_of_fold", list(_notes(config, held_out)))
    each = [part.figures() for _, part in sorted(scores.split_by(scores.folds).items())]
    findings.over_folds = over_folds(each)
    for number, fold in enumerate(members):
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
    folder.warn_of_evaluations(run, members)
    print(findings.as_text())
    print(f"The folds, cv.csv, out_of_fold.csv and report.html are in {run}")
