"""`evaluate`: a run's metrics on a split or another table, with intervals and a row per case."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path

import numpy as np

from gigatrain.config.schema import Config
from gigatrain.data.cases import Case
from gigatrain.data.dataset import Dataset
from gigatrain.data.problems import Problems
from gigatrain.engine.precision import inference_dtype
from gigatrain.engine.runner import Runner
from gigatrain.errors import Error
from gigatrain.images.image import Image
from gigatrain.runs.budgets import limits_of
from gigatrain.runs.inference import cohort as cohorts
from gigatrain.runs.inference.cohort import Cohort
from gigatrain.runs.inference.ensemble import joined_task, load_models
from gigatrain.runs.inference.flags import MaskFlags
from gigatrain.runs.inference.model import LoadedModel, load_model
from gigatrain.runs.processes.garbage import short_collections
from gigatrain.runs.processes.job import Job
from gigatrain.runs.processes.progress import Progress
from gigatrain.runs.report.findings import Findings, write_files
from gigatrain.runs.saved import folder, folds
from gigatrain.runs.saved.own_files import OwnFiles
from gigatrain.runs.study.frozen import make_scorer
from gigatrain.runs.study.scores import Scores, differences, with_intervals
from gigatrain.runs.study.study import Study, computed_pixels
from gigatrain.tasks.base.prediction import OpenedImage
from gigatrain.text import natural

log = logging.getLogger("gigatrain")

_RESAMPLES = 1000
_HEADERS = {"cases.csv": b"image,patient,", "metrics.csv": b"metric,value,low,high\n"}  # by file


@dataclass
class Options:
    table: Path | None = None
    split: str | None = None
    overrides: Sequence[str] = ()
    output: Path | None = None
    by: Sequence[str] = ()  # columns
    against: Sequence[Path] = ()  # the runs of another model
    trust_code: bool = False
    masks: MaskFlags = field(default_factory=MaskFlags)


def evaluate(runs: Sequence[Path], options: Options, job: Job) -> None:
    """Score one run, or the ensemble of several."""
    members = folds.members_of(runs)
    joined_task(members)
    cohort = cohorts.choose(runs, options.table, options.split, options.overrides)
    if options.against:
        _check_comparable(cohort, members[0], options.against)
    if cohort.out_of_fold:
        _check_out_of_fold(runs, options.against)
    for member in members:
        cohort.as_read_by(member)  # so that it fails before any work
    cohort = job.world.from_first(lambda: cohorts.without_seen(cohort, runs, options.against))
    columns = {name: cohort.column(name) for name in options.by}
    output = options.output or runs[0] / "evaluation" / _folder_name(cohort, runs, options)
    required = [*_HEADERS, *(["by_column.csv"] if columns else [])]
    required += ["comparison.csv"] if options.against else []
    job.world.from_first(lambda: _own_files(output).check_free(*required))
    scores = _scores(runs, cohort, options, job)
    others = _scores(options.against, cohort, options, job) if options.against else None
    if not job.leads:
        return
    findings = findings_of(scores, _name(runs), cohort.name, cohort.notes)
    for column, cells in columns.items():
        parts = scores.split_by(cells)
        findings.by_column += [
            {"column": column, "group": value, "cases": len(parts[value].cases)} | row
            for value in sorted(parts, key=natural)
            for row in with_intervals(parts[value], _RESAMPLES)
        ]
    if others:
        findings.other = _name(options.against)
        findings.comparison = differences(scores, others, _RESAMPLES)
    keys = cohort.config.data.score_by or ()
    tables = {
        "cases.csv": scores.case_rows(output, keys),
        "metrics.csv": findings.summary,
        "groups.csv": scores.group_rows(keys),
        "by_column.csv": findings.by_column,
        "comparison.csv": findings.comparison,
    }
    files = _own_files(output)
    files.check_free(*required)
    write_files(files, tables, findings)
    print(findings.as_text())
    print(f"Each case is in {output / 'cases.csv'}, beside report.html")


def findings_of(scores: Scores, model: str, cohort: str, notes: Sequence[str]) -> Findings:
    notes = [*scores.task.figure_notes(scores.scorers), *notes]
    return Findings(model, cohort, scores, with_intervals(scores, _RESAMPLES), notes)


def _name(runs: Sequence[Path]) -> str:
    return "+".join(run.resolve().name for run in runs)


def _folder_name(cohort: Cohort, runs: Sequence[Path], options: Options) -> str:
    """So that the files of an ensemble, a comparison or a flag do not replace the plain ones."""
    name = f"{cohort.name}-with-{_name(runs[1:])}" if runs[1:] else cohort.name
    for flag in fields(options.masks):
        if (value := getattr(options.masks, flag.name)) != flag.default:
            name += f"-{flag.name}" if value is True else f"-{flag.name}{value:g}"
    return f"{name}-against-{_name(options.against)}" if options.against else name


def _own_files(output: Path) -> OwnFiles:
    """Earlier releases kept no list of their files. Those are recognised by their headers."""
    paths = [output / name for name in _HEADERS]
    old = all(p.is_file() and p.read_bytes().startswith(_HEADERS[p.name]) for p in paths)
    return OwnFiles(output, "evaluate", paths if old else ())


def _check_out_of_fold(*models: Sequence[Path]) -> None:
    for runs in filter(None, models):
        if len(runs) > 1 or not folds.has_folds(runs[0]):
            raise Error(
                f"Without --data or test rows, a run of folds is scored out of fold, which "
                f"{' with '.join(map(str, runs))} cannot be. Give another table with --data."
            )


def _check_comparable(cohort: Cohort, first: Path, against: Sequence[Path]) -> None:
    members = folds.members_of(against)
    joined_task(members)
    ours, theirs = (folder.read_card(run) for run in (first, members[0]))
    if (ours.task, ours.classes) != (theirs.task, theirs.classes):
        raise Error(
            f"{first} is a {ours.task} of {ours.classes}, and {members[0]} a {theirs.task} of "
            f"{theirs.classes}. Compare runs of one task, with the same classes."
        )
    cohort.as_read_by(members[0])


def _scores(runs: Sequence[Path], cohort: Cohort, options: Options, job: Job) -> Scores:
    if cohort.out_of_fold:
        return _out_of_fold(runs[0], cohort, options, job)
    members = folds.members_of(runs)
    task, each = joined_task(members), []
    # The networks of a per-pixel task run as one. Others are loaded one at a time.
    for part in [members] if task.per_pixel else [[member] for member in members]:
        config, cases = cohort.as_read_by(part[0])
        model = load_models(part, trust_code=options.trust_code)
        model.predictor.options = options.masks.for_model(model)
        records = score(model, config, cases, job)
        each.append([task.converted(model.task, record) for record in records])
        del model
    task = task.for_table(cohort.config)
    records = each[0] if len(each) == 1 else list(np.mean(each, 0))
    return Scores(task, cohort.cases, records, [task] * len(records))


def score(model: LoadedModel, config: Config, cases: Sequence[Case], job: Job) -> list[np.ndarray]:
    """Each case's record. `config` describes their table."""
    task, preprocessing = model.task.for_table(config), model.card.preprocessing
    data = config.data
    masks = preprocessing.masks.for_table(data.mask_axes, data.annotation_origin, bool(data.labels))
    orientation = data.orientation or preprocessing.orientation
    preprocessing = preprocessing.model_copy(update={"masks": masks, "orientation": orientation})
    problems = Problems(data.table)
    task.check(cases, problems)
    study = Study(Dataset(cases, problems, job.world, preprocessing.read_as), task, preprocessing)
    if task.per_pixel:
        model.memory = config.memory
        return _measured(model, study, cases, job)
    study.prepare()
    objective = task.objective(model.module, lambda *_: model.module, config, preprocessing)
    runner = Runner(objective.to(job.device), limits_of(config.memory), job.team)
    dtype = inference_dtype(model.precision, job.device.type)
    scorer = make_scorer(study, runner, job, dtype, model.card.model)
    with Progress(sum(scorer.pixels(cases)), job.leads) as progress, short_collections():
        scorer.on_tile = progress.on_tile
        return scorer.score(cases, progress, "image")[1]


def _measured(
    model: LoadedModel, study: Study, cases: Sequence[Case], job: Job
) -> list[np.ndarray]:
    """The records of a per-pixel task: each case is opened and predicted as by `predict`."""
    task, dataset = study.task, study.dataset
    model.card = model.card.model_copy(update={"preprocessing": study.preprocessing})

    def prepare(case: Case) -> tuple[OpenedImage, Image]:
        files = case.only_image
        opened = model.open(files.paths, None, files.source_spacing, files.foreground)
        return opened, task.reference(dataset, case, study.preprocessing)

    prepared = dataset.for_each("Preparing images", prepare)
    sizes = [computed_pixels(prepared[case][0].scaled.image) for case in cases]

    def measure(number: int) -> np.ndarray:
        opened, reference = prepared[cases[number]]
        result = model.predict([opened], {}, files=False)[0]
        return job.team.from_first(
            lambda: task.measure(result, opened, reference, model.predictor.options)
        )

    model.module.to(job.device)
    with Progress(sum(sizes), job.leads) as progress, short_collections():
        model.team, model.on_tile = job.team, progress.on_tile
        return job.each(
            sizes,
            measure,
            lambda done, share: progress.start(f"image {done + 1}/{len(cases)}", share),
        )


def _out_of_fold(run: Path, cohort: Cohort, options: Options, job: Job) -> Scores:
    """Each case is scored anew by the fold that held it out, as overrides may change its files."""
    members, table = folds.members_of([run]), cohort.config.data.table
    numbers = {key: k for k, member in enumerate(members) for key in folds.held_out_keys(member)}
    config, cases = cohort.as_read_by(members[0])
    problems, held_out = Problems(table), defaultdict(list)
    for case in cases:
        if (number := numbers.get(folds.case_key(case, table))) is None:
            problems.add(case.line, f"no fold of {run} has {case.name}. Score it with --data.")
        held_out[number].append(case)
    problems.stop_if_any()
    if (left := len(numbers) - len(cases)) > 0:
        log.warning("%d cases of the folds of %s are not among those that are scored.", left, run)
    scored: dict[Case, tuple[int, np.ndarray]] = {}
    for number, member in enumerate(members):
        if own := held_out[number]:
            model = load_model(member, trust_code=options.trust_code)
            model.predictor.options = options.masks.for_model(model)
            records = score(model, config, own, job)
            scored |= {case: (number, record) for case, record in zip(own, records, strict=True)}
    return scores_of_folds(members, config, {case: scored[case] for case in cases})


def scores_of_folds(
    members: Sequence[Path], config: Config, scored: Mapping[Case, tuple[int, np.ndarray]]
) -> Scores:
    """`scored` has each case's fold, and the record that this fold gave it."""
    task = joined_task(members).for_table(config)
    tasks = [folder.read_card(member).make_task() for member in members]
    numbers = [number for number, _ in scored.values()]
    records = [task.converted(tasks[number], record) for number, record in scored.values()]
    return Scores(task, list(scored), records, [tasks[number] for number in numbers], numbers)
