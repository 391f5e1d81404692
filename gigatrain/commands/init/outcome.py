"""Finds what a table is to be trained for: a label, or a survival time with its event."""

import re
from collections import Counter
from typing import Any

from gigatrain.commands.init.volumes import Keys
from gigatrain.data.cases import canonical_label
from gigatrain.data.cells import is_missing
from gigatrain.data.table import column_key
from gigatrain.text import as_number

MOST_CLASSES = 20
LABEL_WORDS = re.compile("label|class|grade|diagnos|patholog|cancer|stage|target", re.IGNORECASE)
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


def is_the_label(name: str) -> bool:
    """Whether a column's name says outright that it is the label."""
    return bool(_THE_LABEL.fullmatch(column_key(name)))


def find_outcome(columns: Columns) -> tuple[str, Keys]:
    """The task and its keys. Where several columns could be meant, the user has to name one."""
    known = {
        name: [canonical_label(cell) for cell in cells if not is_missing(cell)]
        for name, cells in columns.items()
        if not _FOLD.search(column_key(name))
    }
    numeric = [n for n, cells in known.items() if cells and None not in map(as_number, cells)]
    times = [name for name in numeric if _is_time(name) and len(set(known[name])) > 2]
    events = [n for n in known if _EVENT.search(column_key(n)) and 0 < len(set(known[n])) <= 2]
    measured = [name for name in numeric if name in times or _are_measurements(known[name])]
    classes = [name for name in known if name not in measured and are_classes(known[name])]
    usable = [n for n in known if LABEL_WORDS.search(n) or n in classes + measured]
    named = [n for n in known if column_key(n) == "label"] or list(filter(is_the_label, known))
    if not named and ((times and events) or any(_FOLLOW_UP.search(column_key(n)) for n in times)):
        return "survival", _survival_keys(known, times, events, usable)
    if len(candidates := named or usable) != 1:
        note = f"name one of {on_one_line(candidates)}" if candidates else "name the label's column"
        note = f"CHECK: {note}. For a number, set task: regression"
        return "classification", {"label": (None, note)}
    (label,) = candidates
    rest = on_one_line([name for name in known if name != label])
    note = f"other columns: {rest}" if rest else ""
    if known[label] and label not in classes + measured:
        note = f"CHECK: it has {len(set(known[label]))} classes in {len(known[label])} rows"
    return "regression" if label in measured else "classification", {"label": (label, note)}


def _survival_keys(known: Columns, times: list[str], events: list[str], usable: list[str]) -> Keys:
    others = [name for name in usable if name not in times + events]
    time: tuple[Any, str] = times[0], ""
    if others or times[1:]:
        note = f"CHECK: name {on_one_line(times)}"
        if others:
            note += f"; or change the task, and name one of {on_one_line(others)} in data.label"
        time = None, note
    if len(events) == 1 and (event := _event_keys(events[0], known[events[0]])):
        return {"time": time} | event
    note = "CHECK: name the column that is 1 after the event"
    note += f" ({on_one_line(events)})" if events else ""
    return {"time": time, "event": (None, f"{note}, or in data.censored one that is 1 without it")}


def _event_keys(name: str, cells: list[str]) -> Keys | None:
    """The keys that read a column of events, or None if it is unclear which value is the event."""
    values = dict.fromkeys(cells)
    if all(value.casefold() in _EVENT_WORDS for value in values):
        labels = {value: _EVENT_WORDS[value.casefold()] for value in values}
        return {"event": (name, ""), "labels": (labels, "1 is the event")}
    if all(re.match("[01]:", value) for value in values):  # cBioPortal's 1:DECEASED
        return {"event": (name, "")}
    event, censored = (form.search(column_key(name)) for form in (_ONE_IS_EVENT, _ONE_IS_CENSORED))
    if bool(event) == bool(censored) or "free" in column_key(name):
        return None
    return {"event": (name, "1: it happened")} if event else {"censored": (name, "1: no event")}


def _is_time(name: str) -> bool:
    return bool(_TIME.search(column_key(name))) and not _NO_TIME.search(column_key(name))


def on_one_line(names: list[str]) -> str:
    return ", ".join(" ".join(name.split()) for name in names)


def are_classes(cells: list[str]) -> bool:
    """Whether the cells have few values, most of which repeat."""
    counts = Counter(cells)
    single = sum(count == 1 for count in counts.values())
    return 1 < len(counts) <= MOST_CLASSES and (len(counts) == 2 or 2 * single <= len(counts))


def _are_measurements(cells: list[str]) -> bool:
    """Whether numbers are too many, or too scattered, to be classes."""
    values = {as_number(cell) or 0 for cell in cells}
    grades = all(value % 1 == 0 for value in values) and max(values) - min(values) <= MOST_CLASSES
    return len(values) > MOST_CLASSES or (len(values) > 1 and not grades and not are_classes(cells))
