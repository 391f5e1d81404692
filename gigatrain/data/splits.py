"""Which side of the split each case is on: by patient, and alike for every class.

scikit-learn's splitters refuse a class with few patients, and may hold out all of them.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gigatrain.config.schema import Config
from gigatrain.data.cases import Case
from gigatrain.data.problems import Problems
from gigatrain.errors import Error

_GRADES, _BINS = 10, 4  # numbers of more kinds than this are put into so many strata


def owner(case: Case) -> str:
    return case.patient or str(case.image)


def strata(config: Config, cases: Sequence[Case]) -> list[str]:
    """What each case counts as, when splitting and balancing."""
    firsts = [case.labels[0] if case.labels else "" for case in cases]
    if config.task == "regression" and len(set(firsts)) > _GRADES:
        numbers = [float(label) if label[-1].isdigit() else 0 for label in firsts]
        edges = np.quantile(numbers, np.arange(1, _BINS) / _BINS)
        return list(map(str, np.searchsorted(edges, numbers)))
    if config.task == "classification" and isinstance(config.data.label, tuple):
        findings = [[k for k, label in enumerate(case.labels) if label == "1"] for case in cases]
        counts = Counter(k for found in findings for k in found)
        return [str(min(found, key=counts.__getitem__, default="none")) for found in findings]
    return firsts


def assign(config: Config, cases: list[Case], problems: Problems) -> list[Case]:
    """Hold out a share or a fold of the patients, unless the table has done so."""
    data = config.data
    _check_leaks(cases, problems)
    if not data.folds and any(case.split == "val" for case in cases):
        return cases
    pool = [case for case in cases if case.split != "test" and case.image]
    kinds = strata(config, pool)
    counts = Counter(kinds)
    # A patient with several labels counts for the rarest.
    by_rarity = sorted(zip(kinds, pool, strict=True), key=lambda pair: (-counts[pair[0]], pair[0]))
    groups = defaultdict(list)
    for patient, kind in {owner(case): kind for kind, case in by_rarity}.items():
        groups[kind].append(patient)
    generator = np.random.default_rng(config.train.seed)
    shuffled = [generator.permutation(sorted(groups[kind])).tolist() for kind in sorted(groups)]
    if data.folds:
        everyone = [patient for group in shuffled for patient in group]
        if len(everyone) < data.folds:
            raise Error(f"{data.table} has only {len(everyone)} patients. Lower data.folds.")
        held = set(everyone[data.fold :: data.folds])
    else:
        held = {p for group in shuffled for p in group[: _held(data.val_fraction, len(group))]}
    sides = {case: "val" if owner(case) in held else "train" for case in pool}
    cases = [replace(case, split=sides.get(case, case.split)) for case in cases]
    _check_leaks(cases, problems)
    return cases


def _held(fraction: float, count: int) -> int:
    """At least one, but never a class's last patient."""
    return min(max(round(fraction * count), fraction > 0), count - 1)


def _check_leaks(cases: list[Case], problems: Problems) -> None:
    first: dict[str, Case] = {}
    for case in cases:
        names = case.patient and f"patient '{case.patient}'", case.image and f"image {case.image}"
        for name in filter(None, names):
            if (other := first.setdefault(str(name), case)).split != case.split:
                where = f"is in {case.split} here and in {other.split} on line {other.line}"
                problems.add(case.line, f"{name} {where}. Keep it to one patient and one side.")
                break
