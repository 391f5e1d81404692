"""Likely leaks between the sides of a split. They are warnings, and never change the split.

What is surely a leak, one patient id or one path on two sides, is refused in `splits`.
"""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

from gigatrain.config.schema import Config
from gigatrain.data.cases import Case, canonical_label
from gigatrain.data.guessing import BARCODE, find_patients, find_split
from gigatrain.data.problems import Problems
from gigatrain.data.rows import as_tuple
from gigatrain.data.table import Table, column_key
from gigatrain.images.identity import fingerprint

Key = TypeVar("Key", bound=Hashable)


def patient_key(patient: str) -> str:
    """Equal for `P1`, `p1` and `P-1`, and for `12` and `12.0`; not for `7` and `007`."""
    text = canonical_label(unicodedata.normalize("NFKC", patient)).casefold()
    return " ".join(re.findall(r"\d+|[^\W\d_]+", text))


def _in_two_splits(keyed: Iterable[tuple[Key, Case]]) -> Iterator[tuple[Key, Case, Case]]:
    """Yield each key that is in two splits once, with a later case and the first that has it."""
    first: dict[Key, Case] = {}
    reported = set()
    for key, case in keyed:
        if (
            key
            and (other := first.setdefault(key, case)).split != case.split
            and key not in reported
        ):
            reported.add(key)
            yield key, case, other


def _sides(case: Case, other: Case) -> str:
    return f"in {case.split} here and in {other.split} on line {other.line}"


def warn_of_table(config: Config, table: Table, cases: Sequence[Case], problems: Problems) -> None:
    """Warn of patients, groups and splits in the table that the cases' final splits ignore."""
    cases = [case for case in cases if case.paths]
    _warn_of_spellings(cases, problems)
    groups = _in_two_splits((case.group, case) for case in cases)
    problems.warn(
        [(c.line, f"the group '{', '.join(key)}' is {_sides(c, o)}") for key, c, o in groups],
        "Rows that are scored as one belong on one side. Name their patient with data.patient.",
    )
    by_line = {row.line: row for row in table.rows}
    used = Table(table.columns, [by_line[case.line] for case in cases])
    _warn_of_patients(config, used, cases, problems)
    named = config.data.split or config.data.folds or "split" in map(column_key, table.columns)
    if not named and (column := find_split(table.columns, used.rows)):
        problems.warn(
            [(cases[0].line, f"the column '{column}' holds a split, which is not followed")],
            f"Its held-out rows are trained on. To follow it, set data.split: {column}",
        )


def _warn_of_spellings(cases: Sequence[Case], problems: Problems) -> None:
    spellings: dict[str, dict[str, Case]] = defaultdict(dict)
    for case in (case for case in cases if case.patient):
        spellings[patient_key(case.patient)].setdefault(case.patient, case)
    found = []
    for first, *others in (group.values() for group in spellings.values()):
        for case in others:
            both = f"patient '{case.patient}' ({case.split}) is also written '{first.patient}'"
            found.append((case.line, f"{both} ({first.split}, line {first.line})"))
    problems.warn(found, "They count as two patients. If they are one, use one spelling.")


def _warn_of_patients(
    config: Config, table: Table, cases: Sequence[Case], problems: Problems
) -> None:
    stated = any(case.patient for case in cases)
    drawn = config.data.folds or not any(row[config.data.split or "split"] for row in table.rows)
    files = as_tuple(config.data.features or config.data.image)[0]
    for patients in find_patients(table.columns, table.rows, files):
        # Beside the user's own ids, only a barcode is sure to mean the same person.
        if stated and patients.keys.get("patient_pattern") != BARCODE:
            continue
        crossed = _in_two_splits(zip(patients.ids, cases, strict=True))
        found = [(c.line, f"'{name}' is {_sides(c, o)}") for name, c, o in crossed]
        if not found and drawn and not stated and patients.shared:  # another seed could leak
            first: dict[str, Case] = {}
            for name, case in zip(patients.ids, cases, strict=True):
                if name and (other := first.setdefault(name, case)) is not case:
                    found.append((case.line, f"'{name}' is on line {other.line} too"))
        if found:
            keys = " and ".join(f"data.{k}: {json.dumps(v)}" for k, v in patients.keys.items())
            advice = "That looks like one patient, and the split does not know it"
            problems.warn(found, f"{advice}, so scores may be too high. Set {keys}")
            return


def copies(paths: Iterable[Path]) -> dict[Path, Path]:
    """Map each file that is a link to an earlier one, or a copy of it, to that earlier file."""
    alike = defaultdict(list)
    for path in tqdm(
        dict.fromkeys(paths), "Looking for copies", leave=False, disable=None, delay=2
    ):
        if sample := fingerprint(path):
            alike[sample].append(path)
    found = {}
    for group in (group for group in alike.values() if len(group) > 1):
        reals = {path: path.resolve() for path in group}
        distinct = set(reals.values())
        # Only a match of two real files has to be confirmed by reading them whole.
        content = {real: len(distinct) > 1 and fingerprint(real, exact=True) for real in distinct}
        first: dict[object, Path] = {}
        for path, real in reals.items():
            if (original := first.setdefault(content[real] or real, path)) != path:
                found[path] = original
    return found


def warn_of_copies(config: Config, cases: Sequence[Case], problems: Problems) -> None:
    """Warn of an image that, under two names, is in two splits or has two labels."""
    files = [(path, case) for case in cases for path in case.paths]
    if config.translation.kind == "paired":
        files += [(i.target, case) for case in cases for i in case.images if i.target]
    originals = copies(path for path, _ in files)
    first: dict[Path, tuple[Path, Case]] = {}
    leaks, conflicts = {}, {}
    for path, case in files:
        name, other = first.setdefault(originals.get(path, path), (path, case))
        same = f"{path} is the same file as {name}" if path != name else f"{path} is used twice"
        refused = path == name and path in case.paths and path in other.paths  # by `splits`
        if other.split != case.split and not refused:
            leaks[case.line] = f"{same}, {_sides(case, other)}"
        elif other.labels != case.labels and path != name:
            conflicts[case.line] = f"{same} on line {other.line}, with another label"
    problems.warn(
        sorted(leaks.items()), "Scores will be too high. Remove one, or give both one patient."
    )
    problems.warn(sorted(conflicts.items()), "Remove the row that is wrong.")
