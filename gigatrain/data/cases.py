"""The cases of a table, each with its image, label, patient and side of the split."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gigatrain.config.schema import Data
from gigatrain.data.table import Row, read_table
from gigatrain.errors import Error
from gigatrain.text import as_path

_FIELD = re.compile(r"\{([^{}]+)\}")
_WHOLE = re.compile(r"([-+]?\d+)[.,]0+")
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
_LISTED = 10  # problems in one message


@dataclass(frozen=True)
class Case:
    line: int
    image: Path
    label: str
    patient: str
    split: str  # train, val or test
    foreground: Path | None = None


def report(table: Path, problems: Sequence[tuple[int, str]]) -> None:
    """Raise one error for all the problems, each given with its line, if there are any."""
    lines = [f"{table}, line {line}: {problem}" for line, problem in problems[:_LISTED]]
    if len(problems) > _LISTED:
        lines.append(f"... and {len(problems) - _LISTED} more.")
    if lines:
        raise Error("\n".join(lines))


def read_cases(data: Data, seed: int) -> list[Case]:
    given = filter(None, (data.image, data.foreground))
    templates = [text if _FIELD.search(text) else f"{{{text}}}" for text in given]
    patient, split = data.patient or "patient", data.split or "split"
    needed = [*_FIELD.findall("".join(templates)), data.label]
    table = read_table(
        data.table, [*needed, *filter(None, (data.patient, data.split))], (patient, split)
    )
    needed += [name for name in (patient, split) if any(row[name] for row in table.rows)]
    problems = [
        (row.line, f"'{name}' is empty. Fill it in, or remove the row.")
        for row in table.rows
        for name in needed
        if not row[name]
    ]
    problems += [
        (row.line, f"'{row[split]}' is not a split. Write train, val or test.")
        for row in table.rows
        if row[split] and row[split].casefold() not in _SPLITS
    ]
    report(data.table, sorted(problems))

    def case(row: Row) -> Case:
        texts = (_FIELD.sub(lambda match: row[match[1]], template) for template in templates)
        image, *mask = (Path(os.path.normpath(data.table.parent / as_path(text))) for text in texts)
        whole = _WHOLE.fullmatch(row[data.label])
        label = whole[1] if whole else row[data.label]
        side = _SPLITS.get(row[split].casefold(), "train")
        return Case(row.line, image, label, row[patient], side, *mask)

    cases = list(map(case, table.rows))
    report(data.table, _near_twins(cases))
    if not any(case.split == "val" for case in cases):
        cases = _hold_out(cases, data.val_fraction, seed)
    report(data.table, _leaks(cases))
    return cases


def _near_twins(cases: list[Case]) -> list[tuple[int, str]]:
    first: dict[str, str] = {}
    return [
        (case.line, f"the label '{case.label}' is also written '{other}'. Use one spelling.")
        for case in cases
        if (other := first.setdefault(case.label.casefold(), case.label)) != case.label
    ]


def _owner(case: Case) -> str:
    return case.patient or str(case.image)


def _leaks(cases: list[Case]) -> list[tuple[int, str]]:
    first: dict[str, Case] = {}
    problems = []
    for case in cases:
        for name in (f"patient '{case.patient}'" if case.patient else None, f"image {case.image}"):
            if name and (other := first.setdefault(name, case)).split != case.split:
                where = f"is in {case.split} here and in {other.split} on line {other.line}"
                problems.append(
                    (case.line, f"{name} {where}. Keep it to one patient and one side.")
                )
                break
    return problems


def _hold_out(cases: list[Case], fraction: float, seed: int) -> list[Case]:
    """Move a share of each class's training patients to validation, but never the last one."""
    from sklearn.model_selection import train_test_split

    training = [case for case in cases if case.split == "train"]
    counts = Counter(case.label for case in training)
    # A patient with several labels counts for the rarest.
    by_rarity = sorted(training, key=lambda case: (-counts[case.label], case.label))
    groups = defaultdict(list)
    for owner, label in {_owner(case): case.label for case in by_rarity}.items():
        groups[label].append(owner)
    held = set()
    for owners in groups.values():
        if fraction and len(owners) > 1:
            count = min(max(round(fraction * len(owners)), 1), len(owners) - 1)
            held.update(train_test_split(sorted(owners), test_size=count, random_state=seed)[1])
    return [
        replace(case, split="val") if case.split == "train" and _owner(case) in held else case
        for case in cases
    ]


def class_names(cases: Sequence[Case]) -> list[str]:
    """In natural order, so that 2 comes before 10."""

    def parts(label: str) -> list[str | int]:
        return [int(p) if i % 2 else p.casefold() for i, p in enumerate(re.split(r"(\d+)", label))]

    return sorted({case.label for case in cases}, key=lambda label: (parts(label), label))
