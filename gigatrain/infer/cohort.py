"""The cases that are scored: a split of a run's own table, or the rows of another."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gigatrain.config.schema import Config, Translation
from gigatrain.data.case_table import CaseTable
from gigatrain.data.cases import Case
from gigatrain.data.clusters import clustered
from gigatrain.data.unlabelled import stated_resolution
from gigatrain.errors import Error
from gigatrain.store.run import Run, members_of
from gigatrain.store.seen import OTHER_PEOPLE, Seen, listed
from gigatrain.tasks import case_table
from gigatrain.text import printable, relative

OUT_OF_FOLD = "out_of_fold"
_COLUMNS = """table image label mask target labels outside where repeats patient patient_pattern
features time event censored bag score_by split source_mpp source_spacing foreground orientation
mask_axes annotation_origin boxes box_columns box_coordinates point_radius
unannotated mask_labels"""
_ALLOWED_OVERRIDES = {"translation.kind", *(f"data.{key}" for key in _COLUMNS.split())}


def config_for(run: Run, table: Path | None, overrides: Sequence[str]) -> Config:
    """The run's config, made to describe another `table` if there is one."""
    for override in overrides:
        key = override.partition("=")[0].split(".")
        if key[0] != "memory" and ".".join(key[:2]) not in _ALLOWED_OVERRIDES:
            raise Error(f"'{override}' cannot change a trained model. Leave it out.")
    other = [f"data.table={table}"] if table else []
    if table and stated_resolution(run.config().data):
        other += ["data.source_mpp=null", "data.source_spacing=null"]
    given = {".".join(override.partition("=")[0].split(".")[:2]) for override in overrides}
    if "data.boxes" in given:
        other.append("data.mask=null")
    elif "data.mask" in given:
        other.append("data.boxes=null")
    elif table and (own := run.config().data).boxes and table.absolute() != own.table:
        # Its rows might fit other images that have the same names.
        if run.task.outputs.dense:
            raise Error(f"Give the boxes of {table} too, as in data.boxes={own.boxes}.")
        other.append("data.boxes=null")
    return run.config([*other, *overrides])


def _key(path: Path, table: Path) -> str:
    """An image's name as in `Run.splits`. It holds if the table and files move together."""
    return printable(relative(path, table.parent))


def _cases_of_split(run: Run, table: CaseTable, split: str | None) -> tuple[list[Case], str]:
    """The cases of one of the run's splits, and that split's name."""
    splits, path = run.splits(), table.data.table
    split = split or ("test" if "test" in splits.values() else "val")
    wanted = [image for image, side in splits.items() if side == split]
    present = {_key(image, path): case for case in table.cases() for image in case.paths}
    if gone := [image for image in wanted if image not in present]:
        raise Error(
            f"{path} no longer has {gone[0]}, of the {split} split. Restore it, or use --data."
        )
    return list(dict.fromkeys(present[image] for image in wanted)), split


def _folds_of_images(run: Run, cases: Sequence[Case], table: Path) -> dict[str, set[int]]:
    """The folds that held out each image.

    The table's own test rows are in every fold's test split, and so are held out by none. Published
    folds may all hold out a case that is no such row, so there `cases` tell the two apart.
    """
    tested = defaultdict[str, set[int]](set)
    for number, member in enumerate(run.members):
        for image in (image for image, split in member.splits().items() if split == "test"):
            tested[image].add(number)
    published = isinstance(run.members[0].config().data.folds, Path)
    wanted = {_key(path, table) for case in cases for path in case.paths} if published else ()
    return {i: folds for i, folds in tested.items() if len(folds) < len(run.members) or i in wanted}


def _folds_of_case(case: Case, held: dict[str, set[int]], table: Path) -> list[int]:
    each = (held.get(_key(image.paths[0], table), set()) for image in case.images)
    return sorted(set.intersection(*each))


def holders(run: Run, cases: Sequence[Case], table: Path) -> tuple[list[int | None], int]:
    """The fold that held out each case, and how many images the folds held out in all.

    A case that is in `cases` several times gets each of its folds in turn.
    """
    held, turns, folds = _folds_of_images(run, cases, table), Counter[int](), list[int | None]()
    for case in cases:
        case_folds = _folds_of_case(case, held, table)
        folds.append(case_folds[turns[case.line] % len(case_folds)] if case_folds else None)
        turns[case.line] += 1
    return folds, sum(map(len, held.values()))


def _once_for_each_fold(
    run: Run, cases: Sequence[Case], table: Path
) -> tuple[list[Case], list[str]]:
    """Each case as often as published folds held it out, and notes on that."""
    held = _folds_of_images(run, cases, table)
    counts, notes = [len(_folds_of_case(case, held, table)) for case in cases], []
    if several := sum(count > 1 for count in counts):
        notes.append(
            f"{several} cases are held out by several folds, and count once for each. The "
            "intervals resample their patients as one."
        )
    if never := counts.count(0):
        notes.append(f"{never} of {len(cases)} cases are held out by no fold, and are not scored.")
    return [case for case, count in zip(cases, counts, strict=True) for _ in range(count)], notes


@dataclass
class Cohort:
    table: CaseTable
    translation: Translation  # says whether the table has pairs
    cases: list[Case]
    name: str
    outside: bool  # whether the table was given with --data
    overrides: Sequence[str]
    notes: Sequence[str] = ()  # what a reader must know of its scores
    seen: Sequence[Case] = ()  # the cases that are left out, since training has seen them

    @property
    def out_of_fold(self) -> bool:
        """Whether each case is scored by the one fold that held it out."""
        return self.name == OUT_OF_FOLD and not self.outside

    @property
    def left_out(self) -> int:
        return sum(len(case.images) for case in self.seen)

    def as_read_by(self, run: Run) -> tuple[Config, list[Case]]:
        """The same rows with another run's config, which may take other columns from them."""
        table = self.table.data.table
        same_table = not self.outside and config_for(run, None, self.overrides).data.table == table
        config = config_for(run, None if same_table else table, self.overrides)
        if config.data.model_copy(update={"fold": self.table.data.fold}) == self.table.data:
            return config, self.cases
        by_line = {case.line: case for case in case_table(config).cases()}
        for case in self.cases:
            other = by_line.get(case.line)
            if not other or (other.labels, len(other.images)) != (case.labels, len(case.images)):
                raise Error(
                    f"{table}, line {case.line}: {run} leaves this row out, or reads another label "
                    "or other images from it. Describe the table for all runs, as in "
                    "data.label=diagnosis."
                )
        return config, [by_line[case.line] for case in self.cases]


def _leak_notes(run: Run, source: CaseTable, held_out: Sequence[Case]) -> list[str]:
    """Notes for the reader if published folds have patients on both sides of a split."""
    data = source.data
    if data.patient is not False:
        moved = "A patient whom the published folds have on two sides is held out with all cases."
        return [moved] if data.leaks == "hold_out" else []
    by_patient = data.model_copy(update={"patient": None})
    cases = clustered(by_patient, source.columns, source.open(), source.cases(), read_files=False)
    clusters = {_key(path, data.table): case.cluster for case in cases for path in case.paths}
    trained = [
        {clusters.get(image) for image, split in member.splits().items() if split != "test"}
        for member in run.members
    ]
    leaked = sum(
        fold is not None and clusters[_key(case.paths[0], data.table)] in trained[fold]
        for case, fold in zip(held_out, holders(run, held_out, data.table)[0], strict=True)
    )
    note = (
        f"The folds leak: {leaked} of {len(held_out)} held-out cases seem to be of a patient whom "
        "their fold has seen, which flatters the scores. data.patient is false, so they are scored."
    )
    return [note] if leaked else []


def choose(
    runs: Sequence[Run], table: Path | None, split: str | None, overrides: Sequence[str]
) -> Cohort:
    """The cohort to score, which the first run decides. With folds, `val` means out of fold."""
    if not (table or runs[0].has_table):
        raise Error(f"{runs[0]} has no table of its own. Give one of images and masks with --data.")
    config = config_for(first := runs[0].members[0], table, overrides)
    source, notes = case_table(config), list[str]()
    if table:
        cases = [case for case in source.cases(bool(split)) if split in (None, case.split)]
        name = f"{table.stem}-{split}" if split else table.stem
    elif runs[0].has_folds:
        cases = source.cases(by_split=True)
        split = split or ("test" if any(case.split == "test" for case in cases) else "val")
        cases = [case for case in cases if (case.split == "test") == (split == "test")]
        name = OUT_OF_FOLD if split == "val" else split
        if name == OUT_OF_FOLD and isinstance(config.data.folds, Path):
            cases, notes = _once_for_each_fold(runs[0], cases, source.data.table)
            notes += _leak_notes(runs[0], source, cases)
    else:
        cases, name = _cases_of_split(first, source, split)
        split = name
    if not cases:
        raise Error(
            f"{source.data.table} has no '{split}' case. Choose another --split, or --data."
        )
    return Cohort(source, config.translation, cases, name, table is not None, overrides, notes)


def without_seen(cohort: Cohort, runs: Sequence[Run], against: Sequence[Run]) -> Cohort:
    """The cohort without the cases that any of the models has seen, with clusters and notes."""
    cohort = replace(cohort, cases=cohort.table.with_clusters(cohort.cases))
    notes, members = [], members_of(runs)
    if cohort.out_of_fold:
        which = "a" if isinstance(cohort.table.data.folds, Path) else "the one"
        notes.append(f"Each case is scored by {which} fold that held it out, not by the ensemble.")
        notes += cohort.notes
    elif len(members) > 1:
        notes.append(f"The scores are those of an ensemble of {len(members)} models.")
    notes += [
        f"{run} does not list the cases that it has seen, so none is left out for that."
        for run in (*runs, *against)
        if not run.has_table
    ]
    if cohort.name == "train" and not cohort.outside:
        return replace(cohort, notes=[*notes, "These cases were trained on, and are not held out."])
    barred = ["train", "val"]
    if cohort.name == "val" and not cohort.outside:
        notes.append("These cases chose the epoch and any threshold, which flatters the scores.")
        barred = ["train"]
    lines = {line for run in (*runs, *against) for line in _seen_lines(cohort, run, barred)}
    if seen := [case for case in cohort.cases if case.line in lines]:
        notes.append(
            f"{len(seen)} of {len(cohort.cases)} cases are left out, since training has seen them, "
            f"a copy or their patient: {listed(seen)}."
        )
    kept = [case for case in cohort.cases if case.line not in lines]
    return replace(cohort, cases=kept, notes=notes, seen=seen)


def _seen_lines(cohort: Cohort, run: Run, barred: Sequence[str]) -> list[int]:
    """The lines of the cases that a member of `run` would score, though it has seen them."""
    lines, folds = [], None
    for number, member in enumerate(run.members):
        config, cases = cohort.as_read_by(member)
        table = config.data.table
        if cases is not cohort.cases:
            cases = case_table(config).with_clusters(cases)
        if cohort.out_of_fold:
            folds = folds or holders(run, cases, table)[0]
            cases = [case for case, fold in zip(cases, folds, strict=True) if fold == number]
        match = Seen.read(member.path).match(table, cases, barred)
        if match.by_id:
            raise Error(
                f"{table}: {len(match.by_id)} cases have the id of a patient whom {member} has "
                f"seen in training: {listed(match.by_id)}. If they are those patients, remove "
                f"their rows. {OTHER_PEOPLE}"
            )
        lines += [case.line for case in match.certain]
    return lines
