"""The cases that `evaluate` scores: a split of a run's own table, or the rows of another."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gigatrain.config.files import load_config, relative
from gigatrain.config.schema import Config
from gigatrain.data import splits
from gigatrain.data.cases import Case
from gigatrain.data.clusters import clustered
from gigatrain.data.inputs import stated_resolution
from gigatrain.data.problems import Problems
from gigatrain.data.rows import open_table, read_cases
from gigatrain.data.table import read_table
from gigatrain.errors import Error
from gigatrain.runs.saved import folder, folds
from gigatrain.runs.study.seen import OTHER_PEOPLE, Seen, listed
from gigatrain.tasks import find_task
from gigatrain.text import printable

OUT_OF_FOLD = "out_of_fold"
_COLUMNS = """table image label mask target labels outside where repeats patient patient_pattern
features time event censored bag score_by split source_mpp source_spacing foreground orientation
mask_axes annotation_origin"""
_ALLOWED_OVERRIDES = {"translation.kind", *(f"data.{key}" for key in _COLUMNS.split())}


def config_for(run: Path, table: Path | None, overrides: Sequence[str]) -> Config:
    """The run's config, made to describe another `table` if there is one."""
    for override in overrides:
        key = override.partition("=")[0].split(".")
        if key[0] != "memory" and ".".join(key[:2]) not in _ALLOWED_OVERRIDES:
            raise Error(f"'{override}' cannot change a trained model. Leave it out.")
    stored = load_config(run / "config.yaml")
    other = [f"data.table={table}"] if table else []
    if table and stated_resolution(stored.data):
        other += ["data.source_mpp=null", "data.source_spacing=null"]
    return folder.read_config(run, [*other, *overrides])


def all_cases(config: Config, by_split: bool = False) -> list[Case]:
    """With `by_split`, they have the splits that the table gives in a column of any name."""
    data, columns = config.data, find_task(config.task).columns(config)
    problems = Problems(data.table)
    if by_split:
        cases = splits.read_given(data, columns, problems)[1]
    else:
        cases = read_cases(data, columns, problems)
    problems.stop_if_any()
    return [case for case in cases if case.paths]


def _cases_of_split(
    run: Path, config: Config, cases: list[Case], split: str | None
) -> tuple[list[Case], str]:
    """The cases of one of the run's splits, matched by their paths relative to the table."""
    then, table = load_config(run / "config.yaml").data.table, config.data.table
    rows = [row for row in read_table(run / "splits.csv", ["split"]).rows if row["image"]]
    split = split or ("test" if any(row["split"] == "test" for row in rows) else "val")
    run, home = (Path(printable(str(path))) for path in (run.absolute(), then.parent))
    wanted = [relative(run / r["image"], home) for r in rows if r["split"] == split]
    present = {printable(relative(path, table.parent)): c for c in cases for path in c.paths}
    for image in (image for image in wanted if image not in present):
        raise Error(
            f"{table} no longer has {image}, of the {split} split. Restore it, or use --data."
        )
    return list(dict.fromkeys(present[image] for image in wanted)), split


@dataclass
class Cohort:
    config: Config  # describes the table
    cases: list[Case]
    name: str
    outside: bool  # whether the table was given with --data
    overrides: Sequence[str]
    notes: Sequence[str] = ()  # what a reader must know of its scores

    @property
    def out_of_fold(self) -> bool:
        """Whether each case is scored by the one fold that held it out."""
        return self.name == OUT_OF_FOLD and not self.outside

    def column(self, name: str) -> list[str]:
        """Each case's cell."""
        config = self.config
        table = open_table(config.data, find_task(config.task).columns(config))
        cells = splits.cells_of(table, config.data.table, name, self.cases)
        return [cells[case] for case in self.cases]

    def as_read_by(self, run: Path) -> tuple[Config, list[Case]]:
        """The same rows with another run's config, which may take other columns from them."""
        table = self.config.data.table
        own = not self.outside and config_for(run, None, self.overrides).data.table == table
        config = config_for(run, None if own else table, self.overrides)
        if config.data.model_copy(update={"fold": self.config.data.fold}) == self.config.data:
            return config, self.cases
        by_line = {case.line: case for case in all_cases(config)}
        for case in self.cases:
            other = by_line.get(case.line)
            if not other or (other.labels, len(other.images)) != (case.labels, len(case.images)):
                raise Error(
                    f"{table}, line {case.line}: {run} leaves this row out, or reads another label "
                    "or other images from it. Describe the table for all runs, as in "
                    "data.label=diagnosis."
                )
        return config, [by_line[case.line] for case in self.cases]


def choose(
    runs: Sequence[Path], table: Path | None, split: str | None, overrides: Sequence[str]
) -> Cohort:
    """The first run decides. Of a run of folds, `val` is each case in the fold that held it out."""
    first = folds.members_of(runs)[0]
    config = config_for(first, table, overrides)
    if table:
        cases = [case for case in all_cases(config, bool(split)) if split in (None, case.split)]
        name = f"{table.stem}-{split}" if split else table.stem
    elif folds.has_folds(runs[0]):
        cases = all_cases(config, by_split=True)
        split = split or ("test" if any(case.split == "test" for case in cases) else "val")
        cases = [case for case in cases if (case.split == "test") == (split == "test")]
        name = OUT_OF_FOLD if split == "val" else split
    else:
        cases, name = _cases_of_split(first, config, all_cases(config), split)
        split = name
    if not cases:
        raise Error(
            f"{config.data.table} has no '{split}' case. Choose another --split, or --data."
        )
    return Cohort(config, cases, name, table is not None, overrides)


def without_seen(cohort: Cohort, runs: Sequence[Path], against: Sequence[Path]) -> Cohort:
    """The cohort without the cases that any of the models has seen, with clusters and notes."""
    cohort = replace(cohort, cases=with_clusters(cohort.config, cohort.cases))
    notes, own = [], folds.members_of(runs)
    if cohort.out_of_fold:
        notes.append("Each case is scored by the one fold that held it out, not by the ensemble.")
    elif len(own) > 1:
        notes.append(f"The scores are those of an ensemble of {len(own)} models.")
    if cohort.name == "train" and not cohort.outside:
        return replace(cohort, notes=[*notes, "These cases were trained on, and are not held out."])
    barred = ["train", "val"]
    if cohort.name == "val" and not cohort.outside:
        notes.append("These cases chose the epoch and any threshold, which flatters the scores.")
        barred = ["train"]
    members = [*own, *folds.members_of(against)]
    lines = {line for member in members for line in _seen_lines(cohort, member, barred)}
    seen = [case for case in cohort.cases if case.line in lines]
    if len(seen) == len(cohort.cases):
        raise Error(
            f"{cohort.config.data.table}: all {len(seen)} cases, or their patients, were seen in "
            f"training, so none can be scored as held out: {listed(seen)}. Give other cases with "
            "--data. For the scores of the training cases, use --split train."
        )
    kept = [case for case in cohort.cases if case.line not in lines]
    return replace(cohort, cases=kept, notes=[*notes, *left_out(seen, len(cohort.cases))])


def left_out(seen: Sequence[Case], total: int) -> Iterator[str]:
    """A note on the cases that are not scored because they were seen, if there are any."""
    if seen:
        yield (
            f"{len(seen)} of {total} cases are left out, since training has seen them, a copy or "
            f"their patient: {listed(seen)}."
        )


def with_clusters(config: Config, cases: Sequence[Case]) -> list[Case]:
    """Cases of the config's table, with their identifiers and clusters."""
    columns = find_task(config.task).columns(config)
    return clustered(config, columns, open_table(config.data, columns), cases)


def _seen_lines(cohort: Cohort, member: Path, barred: Sequence[str]) -> list[int]:
    """The lines of the cases that `member` would score, though it has seen them."""
    config, cases = cohort.as_read_by(member)
    if cases is not cohort.cases:
        cases = with_clusters(config, cases)
    if cohort.out_of_fold:
        keys = set(folds.held_out_keys(member))
        cases = [case for case in cases if folds.case_key(case, config.data.table) in keys]
    match = Seen.read(member).match(config, cases, barred)
    if match.by_id:
        raise Error(
            f"{config.data.table}: {len(match.by_id)} cases have the id of a patient whom {member} "
            f"has seen in training: {listed(match.by_id)}. If they are those patients, remove "
            f"their rows. {OTHER_PEOPLE}"
        )
    return [case.line for case in match.certain]
