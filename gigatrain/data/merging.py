"""Rows that belong together: repeats of an image, bags, and groups that are scored as one."""

import logging
from dataclasses import replace
from functools import partial

from gigatrain.config.schema import Data
from gigatrain.data.cases import IGNORE, Case, class_order
from gigatrain.data.cells import is_missing
from gigatrain.data.columns import TaskColumns
from gigatrain.data.problems import Problems
from gigatrain.errors import Error
from gigatrain.text import as_number

log = logging.getLogger("gigatrain")

_UNRANKED = "whose label differs. List the classes in data.labels, from lowest to highest."


def _have_order(ours: tuple[str, ...], theirs: tuple[str, ...], data: Data) -> bool:
    """Whether the labels have a known order. Alphabetical order would put normal above cancer."""
    differing = {
        label for pair in zip(ours, theirs, strict=True) if pair[0] != pair[1] for label in pair
    }
    return bool(data.labels) or None not in map(as_number, differing - {IGNORE})


def check_groups(cases: list[Case], data: Data, columns: TaskColumns, problems: Problems) -> None:
    groups: dict[tuple[str, ...], Case] = {}
    for case in (case for case in cases if case.group):
        first = groups.setdefault(case.group, case)
        scored = f"it is scored with line {first.line},"
        if not columns.ranked and first.labels != case.labels:
            problems.add(case.line, f"{scored} whose label differs. Make them agree.")
        elif not _have_order(first.labels, case.labels, data):
            problems.add(case.line, f"{scored} {_UNRANKED}")


def _joined(first: Case, case: Case, data: Data, columns: TaskColumns, relation: str) -> Case:
    """`first` with the labels and covariates of both. `relation` begins an error's sentence."""
    if case.labels != first.labels and not columns.ranked:
        raise Error(f"{relation}, with another label. Make them agree.")
    if case.labels != first.labels and data.repeats == "refuse":
        raise Error(f"{relation}, with another label. Remove a row, or set data.repeats: highest.")
    if not _have_order(case.labels, first.labels, data):
        raise Error(f"{relation}, {_UNRANKED}")
    cells = list(zip(first.covariates, case.covariates, strict=True))
    for name, (ours, theirs) in zip(data.covariates or (), cells, strict=True):
        if not (is_missing(ours) or is_missing(theirs)) and ours.casefold() != theirs.casefold():
            raise Error(f"{relation}, with another '{name}'. Make them agree, or leave one empty.")
    pairs = zip(case.labels, first.labels, strict=True)
    labels = tuple(max(pair, key=partial(class_order, data)) for pair in pairs)
    covariates = tuple(theirs if is_missing(ours) and theirs else ours for ours, theirs in cells)
    return replace(first, labels=labels, covariates=covariates)


def merged(cases: list[Case], data: Data, columns: TaskColumns, problems: Problems) -> list[Case]:
    """One case for each image. Rows in different splits stay apart, to be reported as a leak."""
    by_image: dict[tuple, Case] = {}
    for case in cases:
        first = by_image.setdefault(key := (case.paths, case.split, case.patient, case.bag), case)
        again = f"{case.name} is on line {first.line} too"
        try:
            ours, theirs = case.only_image, first.only_image
            if (ours.mask, ours.class_masks) != (theirs.mask, theirs.class_masks):
                raise Error(f"{again}, with another mask. Join the two masks into one file.")
            by_image[key] = _joined(first, case, data, columns, again)
        except Error as error:
            problems.add(case.line, str(error))
    if len(by_image) < len(cases) and not problems.found:
        log.info("%d rows repeat an image, and are merged", len(cases) - len(by_image))
    return list(by_image.values())


def bagged(cases: list[Case], data: Data, columns: TaskColumns, problems: Problems) -> list[Case]:
    """One case for each bag, with its images in the table's order."""
    bags: dict[tuple[str, ...], Case] = {}
    for case in cases:
        first = bags.setdefault(case.bag, case)
        relation = f"the bag '{', '.join(case.bag)}' is on line {first.line} too"
        try:
            for key in ("patient", "split", "group"):
                if getattr(case, key) != getattr(first, key):
                    fix = "Make them agree, or add that column to data.bag."
                    raise Error(f"{relation}, with another {key}. {fix}")
            images = first.images if case.paths[0] in first.paths else first.images + case.images
            bags[case.bag] = replace(_joined(first, case, data, columns, relation), images=images)
        except Error as error:
            problems.add(case.line, str(error))
    return list(bags.values())
