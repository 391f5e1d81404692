"""Finds patients and splits that a table shows, though the config does not name them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gigatrain.data.rows import SPLITS, filled_in
from gigatrain.data.table import Row, column_key

BARCODE = r"TCGA-[0-9A-Z]{2}-[0-9A-Z]{4}"  # the part of a TCGA barcode that is the patient
BARCODES, NAMES = "TCGA's barcodes", "the files' names"  # sources of ids

_PERSON = "patient|subject|participant|person|individual|volunteer|donor|animal|mouse|rat"
_ID = r"[ .#-]*(submitter )?(u{0,2}id|no|nr|num|number|code|name|barcode|identifier|key)\.?"
# "patient age" is no id. A bare noun may head ids, or categories such as case and control.
_ID_COLUMN = rf"(.*[ .-])?({_PERSON}|case){_ID}|(pat|pt|u?subj){_ID}|pid|mrn"
_NOUN_COLUMN = rf"({_PERSON}|subj|case)s? ?#?"

_NUMBERED = r"(?i)(?<![a-z])(?:{})(?:[-_ ]?id)?(?:[-_ ][a-z]?)?\d+"
_CASE_IN_PATH = _NUMBERED.format("case")
_SHORT_IN_PATH = r"(?<![^/\\])[Pp][-_]?\d+(?![A-Za-z0-9])"  # P01_left.png
_IN_PATHS = (
    BARCODE,
    _NUMBERED.format(f"{_PERSON}|subj|pat|pt"),
    r"\bsub-[0-9A-Za-z]+",  # BIDS
    # The ids of BraTS, CPTAC, GTEx, ADNI and OASIS.
    r"BraTS-[A-Z]+-\d{5}|C3[LN]-\d{5}|GTEX-[0-9A-Z]{4,5}|\d{3}_S_\d{4}|OAS\d_?\d{4}",
    _SHORT_IN_PATH,
    _CASE_IN_PATH,
)


@dataclass(frozen=True)
class Patients:
    """One way to tell the patients of a table's rows."""

    source: str  # where the ids are from, for messages
    ids: list[str]  # one for each row; empty where it has none
    column: str | None = None  # that has them, unless they are in the images' paths
    are_cases: bool = False  # ids of cases may be numbered within each patient


def column_source(column: str) -> str:
    return f"the column '{column_key(column)}'"


def _matches(pattern: str, texts: Sequence[str]) -> list[str]:
    """The last match in each text, since a path's first folders may be anybody's."""
    return [found[-1] if (found := re.findall(pattern, text)) else "" for text in texts]


def _are_ids(column: str, cells: Sequence[str]) -> bool:
    values = set(cells) - {""}
    if re.fullmatch(_ID_COLUMN, column_key(column)):
        return bool(values)
    numbered = any(re.search(r"\d", value) for value in values - {"0", "1", "0.0", "1.0"})
    return bool(re.fullmatch(_NOUN_COLUMN, column_key(column))) and (numbered or len(values) > 2)


def _all_patients(columns: Sequence[str], rows: Sequence[Row], image: str) -> Iterator[Patients]:
    for name in columns:
        cells = [row[name] for row in rows]
        if _are_ids(name, cells):
            yield Patients(column_source(name), cells, name, "case" in name.casefold())
        if any(ids := _matches(BARCODE, cells)):
            yield Patients(BARCODES, ids, name)
    paths = [filled_in(image, row) for row in rows]
    for pattern in _IN_PATHS:
        ids = _matches(pattern, paths)
        # A P and a number may also be a stain, such as p53.
        if (all(ids) and len(set(ids)) > 2) if pattern == _SHORT_IN_PATH else any(ids):
            source = BARCODES if pattern == BARCODE else NAMES
            yield Patients(source, ids, are_cases=pattern == _CASE_IN_PATH)


def find_patients(columns: Sequence[str], rows: Sequence[Row], image: str) -> list[Patients]:
    """Every way to tell the rows' patients. `image` is as in `data.image`.

    The ids of cases stand in for those of patients, unless every row has a patient's.
    """
    found = list(_all_patients(columns, rows, image))
    people = [patients for patients in found if not patients.are_cases]
    complete = any(all(patients.ids) and len(set(patients.ids)) > 1 for patients in people)
    return people if complete else found


def find_splits(columns: Sequence[str], rows: Sequence[Row]) -> list[str]:
    """The columns that have at least two of train, val and test. Of equal ones, the first."""
    found: dict[tuple[str | None, ...], str] = {}
    for name in columns:
        sides = tuple(SPLITS.get(row[name].casefold()) for row in rows)
        if len(set(sides) - {None}) > 1:
            found.setdefault(sides, name)
    return list(found.values())
