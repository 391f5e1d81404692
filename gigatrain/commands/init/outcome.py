"""Finds what a table is to be trained for: a label, or a survival time with its event."""

import re
import shlex
from pathlib import Path
from typing import Any

from gigatrain.commands.init.names import (
    LABEL_WORDS,
    MOST_CLASSES,
    are_classes,
    are_mostly_single,
    listed,
)
from gigatrain.config.conditions import TIMED_TASKS
from gigatrain.data.cases import canonical_label
from gigatrain.data.cells import is_missing
from gigatrain.data.rows import split_of
from gigatrain.data.table import column_key
from gigatrain.errors import Error
from gigatrain.text import as_number

_THE_LABEL = re.compile("labels?|class|target|y|ground truth")
_FOLD = re.compile(r"\bk?fold\b(?! change)")
_ENDPOINT = r"surviv|\b(os|dfs|pfs|rfs|dss|efs)\b"
_FOLLOW_UP = re.compile(rf"{_ENDPOINT}|follow.?up|futime|(days|time) to")
_TIME = re.compile(rf"{_FOLLOW_UP.pattern}|\b(time|days?|weeks?|months?|years?|duration)\b")
_NO_TIME = re.compile(r"\b(age|birth|year of)\b")
_EVENT = re.compile(
    rf"{_ENDPOINT}|censor|^(fu)?stat(us)?$|\b(events?|vital|dead|death|died|deceased|alive)\b"
    "|relapse|recur|progress"
)
# Where the name is none of these, the numbers do not tell whether 1 is the event.
_ONE_IS_EVENT = re.compile(r"\b(events?|dead|death|died|deceased)\b")
_ONE_IS_CENSORED = re.compile(r"\b(censored|censorship|alive)\b")
_EVENT_WORDS = {"dead": 1, "deceased": 1, "alive": 0, "living": 0}

Columns = dict[str, list[str]]  # the cells by the column's name
Keys = dict[str, Any]  # those under `data`


def find_outcome(
    path: Path, candidates: Columns, columns: Columns, task: str | None, given: Keys
) -> tuple[str, Keys]:
    """The task and its keys. Raises where several of the `candidates` could be meant.

    `columns` are all those of the table at `path`. `task` and `given` are what the user has set.
    """
    if "targets" in given or task == "mixed":
        return task or "mixed", {}
    if "label" in given:
        return task or _task_of_labels(columns, given["label"]), {"label": given["label"]}
    known = {n: _known(cells) for n, cells in candidates.items() if not _FOLD.search(column_key(n))}
    for name in [name for name in known if split_of(name.removeprefix("is_"))]:
        print(f"The column '{name}' is not used as a split, which must say train, val or test.")
        del known[name]
    numeric = [name for name, cells in known.items() if _are_numbers(cells)]
    times = [name for name in numeric if _is_time(name) and len(set(known[name])) > 2]
    events = [n for n in known if _EVENT.search(column_key(n)) and 0 < len(set(known[n])) <= 2]
    measured = [name for name in numeric if name in times or _are_measurements(known[name])]
    usable = [n for n in known if LABEL_WORDS.search(n) or n in measured or are_classes(known[n])]
    named = [n for n in known if column_key(n) == "label"] or list(filter(_is_the_label, known))
    is_survival = task in TIMED_TASKS or given.keys() & {"time", "event", "censored"}
    has_follow_up = (times and events) or any(_FOLLOW_UP.search(column_key(n)) for n in times)
    if not is_survival and has_follow_up and not (named or task):
        if others := [name for name in usable if name not in times + events]:
            raise Error(
                f"{path} has survival times in {listed(times)}, and other columns that could be "
                "the label. Add task=survival to the command, or data.label=COLUMN with one of "
                f"{listed(others)}."
            )
        is_survival = True
    if is_survival:
        return "survival", _survival_keys(path, known, times, events, given)
    label = _only_label(path, known, named or usable, measured)
    return task or ("regression" if label in measured else "classification"), {"label": label}


def _known(cells: list[str]) -> list[str]:
    return [canonical_label(cell) for cell in cells if not is_missing(cell)]


def _is_the_label(name: str) -> bool:
    return bool(_THE_LABEL.fullmatch(column_key(name)))


def _are_numbers(cells: list[str]) -> bool:
    return bool(cells) and None not in map(as_number, cells)


def _task_of_labels(columns: Columns, labels: Any) -> str:
    wanted = {column_key(str(name)) for name in (labels if isinstance(labels, list) else [labels])}
    each = [_known(cells) for name, cells in columns.items() if column_key(name) in wanted]
    is_measured = any(_are_numbers(cells) and _are_measurements(cells) for cells in each)
    return "regression" if is_measured else "classification"


def _only_label(path: Path, known: Columns, candidates: list[str], measured: list[str]) -> str:
    if not candidates:
        raise Error(
            f"{path} has no column that looks like a label. Add one, or name it by adding "
            "data.label=COLUMN to the command."
        )
    label, *others = candidates
    if others:
        raise Error(
            f"{path} has several columns that could be the label. Add data.label=COLUMN to the "
            f"command, with one of {listed(candidates)}."
        )
    if not (cells := known[label]):
        raise Error(
            "No labels were found, in a table or in the names of folders. Fill in the column "
            f"'{label}' of {path}, and run `gigatrain init {shlex.quote(str(path))}`."
        )
    if label not in measured and are_mostly_single(cells):
        raise Error(
            f"{path}: '{label}' has {len(set(cells))} classes in {len(cells)} rows. If it is the "
            f"label, add {shlex.quote(f'data.label={label}')} to the command, or else name another."
        )
    return label


def _survival_keys(
    path: Path, known: Columns, times: list[str], events: list[str], given: Keys
) -> Keys:
    if "time" not in given and len(times) != 1:
        raise Error(
            f"{path} has {len(times) or 'no'} columns of times for survival. Add data.time=COLUMN "
            f"to the command, with one of {listed(times or known)}."
        )
    time = {"time": given["time"] if "time" in given else times[0]}
    if given.keys() & {"event", "censored"}:
        return time
    if len(events) == 1 and (event := _event_keys(events[0], known[events[0]])):
        return time | event
    raise Error(
        f"{path} has survival times, and it is unclear which of them end in the event. Add "
        "data.event=COLUMN to the command if 1 marks the event, or data.censored=COLUMN if 1 "
        "marks none" + (f", with one of {listed(events)}." if events else ".")
    )


def _event_keys(name: str, cells: list[str]) -> Keys | None:
    """The keys that read a column of events, or None if it is unclear which value is the event."""
    values = dict.fromkeys(cells)
    if all(value.casefold() in _EVENT_WORDS for value in values):
        return {"event": name, "labels": {v: _EVENT_WORDS[v.casefold()] for v in values}}
    if all(re.match("[01]:", value) for value in values):  # cBioPortal's 1:DECEASED
        return {"event": name}
    event, censored = (form.search(column_key(name)) for form in (_ONE_IS_EVENT, _ONE_IS_CENSORED))
    if bool(event) == bool(censored) or "free" in column_key(name):
        return None
    return {"event" if event else "censored": name}


def _is_time(name: str) -> bool:
    return bool(_TIME.search(column_key(name))) and not _NO_TIME.search(column_key(name))


def _are_measurements(cells: list[str]) -> bool:
    """Whether numbers are too many, or too scattered, to be classes."""
    values = {as_number(cell) or 0 for cell in cells}
    grades = all(value % 1 == 0 for value in values) and max(values) - min(values) <= MOST_CLASSES
    return len(values) > MOST_CLASSES or (len(values) > 1 and not grades and not are_classes(cells))
