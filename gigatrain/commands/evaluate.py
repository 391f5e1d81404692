"""`evaluate`: a run's metrics on a split or another table, with intervals and a row per case."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gigatrain.distributed.job import Job
from gigatrain.errors import Error
from gigatrain.infer import cohort as cohorts
from gigatrain.infer.cohort import Cohort
from gigatrain.infer.ensemble import merged_task
from gigatrain.infer.evaluation import Evaluator
from gigatrain.infer.flags import MaskFlags
from gigatrain.infer.scores import differences, with_intervals
from gigatrain.report.evaluation import Evaluation, write_files
from gigatrain.store.outputs import OutputFolder
from gigatrain.store.run import Run, members_of
from gigatrain.store.seen import listed
from gigatrain.text import natural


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


def evaluate(paths: Sequence[Path], options: Options, job: Job) -> None:
    """Score one run, or the ensemble of several."""
    runs, against = list(map(Run.open, paths)), list(map(Run.open, options.against))
    cohort = _cohort(runs, against, options, job)
    columns = {name: cohort.table.cells(name, cohort.cases) for name in options.by}
    output = options.output or runs[0].path / "evaluation" / _folder_name(cohort, paths, options)
    required = ["cases.csv", "metrics.csv", *(["by_column.csv"] if columns else [])]
    required += ["comparison.csv"] if against else []
    job.world.from_first(lambda: OutputFolder(output, "evaluate").check_free(*required))
    evaluator = Evaluator(cohort, job, options.trust_code, options.masks)
    scores, others = evaluator.scores(runs), evaluator.scores(against) if against else None
    if not job.leads:
        return
    evaluation = Evaluation.of(scores, _name(paths), cohort.name, cohort.notes)
    for column, cells in columns.items():
        parts = scores.split_by(cells)
        evaluation.by_column += [
            {"column": column, "group": value, "cases": len(parts[value].cases)} | row
            for value in sorted(parts, key=natural)
            for row in with_intervals(parts[value])
        ]
    if others:
        evaluation.other, evaluation.comparison = (
            _name(options.against),
            differences(scores, others),
        )
    keys = cohort.table.data.score_by or ()
    tables = {
        "cases.csv": scores.case_rows(output, keys),
        "metrics.csv": evaluation.summary,
        "groups.csv": scores.group_rows(keys),
        "by_column.csv": evaluation.by_column,
        "comparison.csv": evaluation.comparison,
    }
    folder = OutputFolder(output, "evaluate")
    folder.check_free(*required)
    write_files(folder, tables, evaluation)
    print(evaluation.as_text())
    print(f"Each case is in {output / 'cases.csv'}, beside report.html")


def _cohort(runs: Sequence[Run], against: Sequence[Run], options: Options, job: Job) -> Cohort:
    """The cases to score. Raises, before any work, if the runs cannot score them."""
    ours, theirs = members_of(runs), members_of(against)
    merged_task(ours)
    chosen = cohorts.choose(runs, options.table, options.split, options.overrides)
    if theirs:
        merged_task(theirs)
        first, other = ours[0].card, theirs[0].card
        if (first.task, first.classes) != (other.task, other.classes):
            raise Error(
                f"{ours[0]} is a {first.task} of {first.classes}, and {theirs[0]} a {other.task} "
                f"of {other.classes}. Compare runs of one task, with the same classes."
            )
    for model in filter(None, (runs, against) if chosen.out_of_fold else ()):
        if len(model) > 1 or not model[0].has_folds:
            raise Error(
                f"Without --data or test rows, a run of folds is scored out of fold, which "
                f"{' with '.join(map(str, model))} cannot be. Give another table with --data."
            )
    for member in (*ours, *theirs):
        chosen.as_read_by(member)
    cohort = job.world.from_first(lambda: cohorts.without_seen(chosen, runs, against))
    if not cohort.cases:
        raise Error(
            f"{cohort.table.data.table}: all {len(cohort.seen)} cases, or their patients, were "
            f"seen in training, so none can be scored as held out: {listed(cohort.seen)}. Give "
            "other cases with --data. For the scores of the training cases, use --split train."
        )
    has_annotations = any(image.is_annotated for case in cohort.cases for image in case.images)
    if cohort.table.columns.annotations == "evidence" and not has_annotations:
        note = "No case has a mask or boxes, so localisation is not scored."
        return replace(cohort, notes=[*cohort.notes, note])
    return cohort


def _name(runs: Sequence[Path]) -> str:
    return "+".join(run.resolve().name for run in runs)


def _folder_name(cohort: Cohort, runs: Sequence[Path], options: Options) -> str:
    """A name under which an ensemble, a comparison or a flag does not replace the plain results."""
    name = f"{cohort.name}-with-{_name(runs[1:])}" if runs[1:] else cohort.name
    for flag, value in options.masks.given().items():
        name += f"-{flag}" if value is True else f"-{flag}{value:g}"
    return f"{name}-against-{_name(options.against)}" if options.against else name
