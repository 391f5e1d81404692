"""Assigns cases to training, validation and testing: stratified, and grouped by cluster.

scikit-learn's splitters refuse a class with few patients, and may hold out all of them.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from gigatrain.config.schema import Data
from gigatrain.data import published
from gigatrain.data.cases import Case, Identifier, canonical_label
from gigatrain.data.clusters import PATHS, sharing
from gigatrain.data.columns import Strata, TaskColumns
from gigatrain.data.guessing import find_splits
from gigatrain.data.problems import Problems
from gigatrain.data.rows import open_table, read_cases
from gigatrain.data.table import Table, column_key
from gigatrain.errors import Error
from gigatrain.text import natural

log = logging.getLogger("gigatrain")


def patient_of(case: Case) -> str:
    """The unit that splits and intervals draw: a case's cluster, once that is known."""
    return case.cluster or case.patient or case.name


def read_given(data: Data, columns: TaskColumns, problems: Problems) -> tuple[Table, list[Case]]:
    """The table, and its cases with the splits that it gives in a column of any name."""
    table = open_table(data, columns)
    if not (data.split or data.literal) and not any(row["split"] for row in table.rows):
        used = set(map(column_key, (*columns.labels, str(data.folds))))
        names = find_splits([n for n in table.columns if column_key(n) not in used], table.rows)
        if len(names) > 1:
            raise Error(
                f"{data.table} has different splits in the columns '{names[0]}' and '{names[1]}'. "
                "Choose one with data.split."
            )
        if names:
            log.info("The split is in the column '%s'", names[0])
            data = data.model_copy(update={"split": names[0]})
    return table, read_cases(data, columns, problems, table=table)


def assign(
    data: Data,
    seed: int,
    cases: list[Case],
    strata: Strata,
    problems: Problems,
    table: Table | None = None,
    trained: Collection[str] = (),
) -> list[Case]:
    """Hold out a share or a fold of the clusters, unless the table has done so.

    `table` is needed unless the folds are drawn. Of `data.fold: all`, this gives the first.
    `trained` are the clusters that the first weights were trained on, which make no validation.
    """
    if isinstance(data.folds, Path):
        assert table is not None
        given = published.sides_of(data, table, cases, problems)
        cases = [replace(case, split=given[case]) for case in cases]
        data = data.model_copy(update={"folds": None})  # they are now a split like any other
    else:  # folds are drawn from the val rows too
        given = {c: "train" if data.folds and c.split == "val" else c.split for c in cases}
        _check_leaks(given, "one side", problems)
    if "val" in given.values():
        return cases
    pool, sides = _pool(cases), {}
    if data.folds:
        folds = _folds_of(data, seed, pool, strata, problems, table)
        number = 0 if data.fold == "all" else data.fold
        if number >= len(folds):
            raise Error(
                f"{data.table} has {len(folds)} folds in '{data.folds}'. "
                "Lower data.fold, which counts them from 0."
            )
        sides = dict.fromkeys(pool, "train")
        sides |= dict.fromkeys(folds[number], "test" if data.nested else "val")
    if data.nested or not data.folds:
        rest = [case for case in pool if sides.get(case) != "test"]
        groups = _shuffled_patients(seed, rest, strata)
        # If all were trained on, the check of the first weights explains why that cannot be.
        held = _drawn(groups, data.val_fraction, trained) or _drawn(groups, data.val_fraction, ())
        if data.val_fraction and not held:
            _check_found_patients(data, rest)
        sides |= {case: "val" if patient_of(case) in held else "train" for case in rest}
    return [replace(case, split=sides.get(case, case.split)) for case in cases]


def _check_found_patients(data: Data, cases: Sequence[Case]) -> None:
    """Raise if ids that gigatrain found by itself may be why no case is left for validation."""
    guessed = (own for case, own, _, _ in sharing(cases) if not case.patient)
    if own := next((own for own in guessed if own.kind == "patient"), None):
        raise Error(
            f"{data.table}: going by {own.source}, {len(cases)} cases are of "
            f"{len(set(map(patient_of, cases)))} patients, too few to validate on. Set "
            "data.patient to the column of patients, or to false. If the patients are right, set "
            "data.val_fraction: 0."
        )


def possible_splits(data: Data, table: Table, cases: Sequence[Case]) -> list[set[str]]:
    """For each case as the table gives it, the sides that `assign` can put it on."""
    if isinstance(data.folds, Path):
        return published.possible_sides(data, table, cases)
    held_out, pool = "test" if data.nested else "val", _pool(cases)
    drawn = {case: {"train", "val", held_out} for case in pool}
    if isinstance(data.folds, str):
        number = 0 if data.fold == "all" else data.fold
        name = fold_names(data, table, pool)[number : number + 1]
        cells, others = cells_of(table, data.table, data.folds, pool), {"train", "val"} - {held_out}
        drawn = {case: {held_out} if cell in name else others for case, cell in cells.items()}
    elif not data.folds and any(case.split == "val" for case in cases):
        drawn = {}
    return [drawn.get(case, {case.split}) for case in cases]


def _drawn(groups: Sequence[Sequence[str]], fraction: float, barred: Collection[str]) -> set[str]:
    drawn: set[str] = set()
    for group in groups:
        allowed = [patient for patient in group if patient not in barred]
        drawn.update(allowed[: _held_out_count(fraction, len(group))])
    return drawn


def _folds_of(
    data: Data,
    seed: int,
    pool: Sequence[Case],
    strata: Strata,
    problems: Problems,
    table: Table | None,
) -> list[list[Case]]:
    """The cases of each fold, in the order of `fold_names`."""
    if isinstance(data.folds, str):
        assert table is not None
        cells = cells_of(table, data.table, data.folds, pool)
        for case in (case for case in pool if not cells[case]):
            problems.add(case.line, f"'{data.folds}' is empty. Give its fold, or the split 'test'.")
        sides = {case: f"fold '{cell}'" for case, cell in cells.items() if cell}
        _check_leaks(sides, "one fold", problems)
        problems.stop_if_any()
        return [[c for c in pool if cells[c] == name] for name in fold_names(data, table, pool)]
    assert isinstance(data.folds, int)
    everyone = [patient for group in _shuffled_patients(seed, pool, strata) for patient in group]
    if len(everyone) < data.folds:
        raise Error(
            f"{data.table} has only {len(everyone)} patients. Lower data.folds, or if the rows "
            "are independent, set data.patient: false."
        )
    numbers = {patient: place % data.folds for place, patient in enumerate(everyone)}
    return [[c for c in pool if numbers[patient_of(c)] == k] for k in range(data.folds)]


def fold_names(data: Data, table: Table, cases: Sequence[Case]) -> list[str]:
    """The folds' values in the column of `data.folds`, in natural order, or else their numbers.

    Published folds have names such as `splits_0`.
    """
    if isinstance(data.folds, Path):
        return [fold.name for fold in published.read_folds(data.folds)]
    if not isinstance(data.folds, str):
        return list(map(str, range(data.folds or 0)))
    names = set(cells_of(table, data.table, data.folds, _pool(cases)).values()) - {""}
    if len(names) < 2:
        raise Error(f"{data.table}: '{data.folds}' has fewer than two folds. Check data.folds.")
    return sorted(names, key=natural)


def cells_of(table: Table, path: Path, column: str, cases: Sequence[Case]) -> dict[Case, str]:
    """Each case's cell in a column of the table at `path`. Of several rows, it is the first's."""
    count = list(map(column_key, table.columns)).count(column_key(column))
    if count > 1:
        raise Error(f"{path} has two columns named '{column}'. Rename one of them.")
    if not count:
        there = ", ".join(filter(None, table.columns))
        raise Error(f"{path} has no column '{column}'. Name one of its columns: {there}.")
    rows = {row.line: row for row in table.rows}
    return {case: canonical_label(rows[case.line][column]) for case in cases}


def _pool(cases: Sequence[Case]) -> list[Case]:
    return [case for case in cases if case.split != "test" and case.paths]


def _shuffled_patients(seed: int, pool: Sequence[Case], strata: Strata) -> list[list[str]]:
    """The patients of each stratum."""
    kinds = strata(pool)
    counts = Counter(kinds)
    # A patient with several labels counts for the rarest.
    by_rarity = sorted(zip(kinds, pool, strict=True), key=lambda pair: (-counts[pair[0]], pair[0]))
    groups = defaultdict(list)
    for patient, kind in {patient_of(case): kind for kind, case in by_rarity}.items():
        groups[kind].append(patient)
    generator = np.random.default_rng(seed)
    return [generator.permutation(sorted(groups[kind])).tolist() for kind in sorted(groups)]


def _held_out_count(fraction: float, count: int) -> int:
    """How many of a stratum's patients to hold out: at least one, but never the last."""
    return min(max(round(fraction * count), 1), count - 1) if fraction else 0


def _check_leaks(sides: Mapping[Case, str], place: str, problems: Problems) -> None:
    """Report each case that shares an identifier with a case on another side."""
    reported = set()
    for case, ours, other, theirs in sharing(list(sides)):
        if sides[case] != sides[other] and case not in reported:
            reported.add(case)
            where = f"is in {sides[case]} here and in {sides[other]} on line {other.line}"
            problem = _leak(ours, theirs, where, place)
            if ours.kind == "image" and "test" in (sides[case], sides[other]):
                line = other.line if sides[case] == "test" else case.line
                problem += f" To keep the test set whole, delete line {line}."
            problems.add(case.line, problem)


def _leak(own: Identifier, theirs: Identifier, where: str, place: str) -> str:
    renamed = own.shown != theirs.shown
    if own.kind == "image":
        how = "the same file" if own.source == PATHS else "a copy with the same pixels"
        where += f", where {theirs.shown} is {how}" if renamed else ""
        return f"image {own.shown} {where}. Remove one of the rows, or keep both to {place}."
    if own.kind == "group":
        return f"the group '{own.shown}' of data.score_by {where}. Keep it to {place}."
    who = f"patient '{own.shown}'" if own.shown else "the patient"
    where += f", where it is also written '{theirs.shown}'" if renamed else ""
    return (
        f"{who} {where}, going by {own.source}. Keep a patient to {place}. If these are not one "
        "patient, set data.patient to the column of patients, or to false."
    )
