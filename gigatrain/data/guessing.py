"""Finds patients and splits that a table shows, though the config does not name them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gigatrain.data.rows import filled_in, split_of
from gigatrain.data.table import Row, column_key

BARCODE = r"(?i:TCGA[-_.][0-9A-Z]{2}[-_.][0-9A-Z]{4})"  # the patient's part of a TCGA barcode
BARCODES, NAMES = "TCGA's barcodes", "the files' names"  # sources of ids

_PERSON = "patient|subject|participant|person|individual|volunteer|donor|animal|mouse|rat"
_PART = "study|studyinstance|study instance|exam|accession|visit|lesion|specimen|biopsy|slide"
_ID = "u{0,2}id|idx|index|no|nr|num|number|code|name|barcode|identifier|key|hash"
_DISGUISED = r"anon[a-z]*|pseudo[a-z]*|hash(ed)?|deid[a-z]*"


def _id_column(nouns: str) -> str:
    """A pattern for names such as `PatientID`, `id_patient` and `Patient no. (anonymised)`."""
    core = rf"({nouns})(s|'s|en)?[ .#-]*(submitter )?({_ID})\.?|(id|no|nr)[ .-]*(of )?({nouns})"
    return rf"(.*[ .#-]|{_DISGUISED})?({core})( ?\(.*\)| ({_DISGUISED}|x|y))?"


# "patient age" is no id. A bare noun may head ids, or categories such as case and control.
_ID_COLUMN = _id_column(f"{_PERSON}|dog|pig|case|medical record|nhs")
_ID_COLUMN += rf"|(pat|pt|u?subj)[ .#-]*({_ID})\.?|pid|mrn|empi( anon)?"
_ID_COLUMN += "|rid|eid"  # the participants of ADNI and of the UK Biobank
_NOUN_COLUMN = rf"({_PERSON}|subj|case)s? ?#?"
_PART_COLUMN = _id_column(_PART)
_FEW = 10  # distinct values. With no more, study_id names cohorts, and lesion_id counts from 1.

# A magnification, as in mouse_20x, is no id.
_NUMBERED = r"(?i)(?<![a-z])(?:{})(?:[-_ ]?id)?(?:[-_ ]+[a-z]?|\.)?\d++(?!x(?![a-z]))"
_CASE_IN_PATH = _NUMBERED.format("case")
_SHORT_IN_PATH = r"(?<![^/\\])[Pp][-_]?\d+(?![A-Za-z0-9])"  # P01_left.png
_PUBLIC_IDS = (
    r"BraTS-[A-Z]+-\d{5}|BraTS20_(?:Training|Validation)_\d{3}|BraTS2021_\d{5}",
    r"C3[LN]-\d{5}",  # CPTAC
    r"GTEX-[0-9A-Z]{4,5}",
    r"\d{3}_S_\d{4}",  # ADNI
    r"OAS\d_?\d{4}",  # OASIS
    r"LIDC-IDRI-\d{4}|ProstateX-\d{4}",
    r"(?<=_)P_\d{5}(?=_)",  # CBIS-DDSM
    r"SOB_[BM]_[A-Z]+-\d\d-\d+",  # BreakHis
    r"(?<![^/\\])\d+(?=_(?:left|right)\.)",  # EyePACS and ODIR
)
_IN_PATHS = (
    BARCODE,
    _NUMBERED.format(f"{_PERSON}|subj|pat|(?-i:pt|Pt|PT)"),  # pT2 is a tumour's stage
    r"(?<![0-9A-Za-z])sub-[A-Za-z]*\d[0-9A-Za-z]*",  # BIDS; not sub-solid
    r"(?<![^/\\])[Ss]ub_?\d+",
    "|".join(_PUBLIC_IDS),
    _SHORT_IN_PATH,
    _CASE_IN_PATH,
)


@dataclass(frozen=True)
class Patients:
    """The patient id of each row of a table, from one source."""

    source: str  # where the ids are from, for messages
    ids: list[str]  # one for each row; empty where it has none
    column: str | None = None  # that has them, unless they are in the images' paths
    stand_in: bool = False  # cases may be numbered within each patient, and names may repeat


def column_source(column: str) -> str:
    return f"the column '{column_key(column)}'"


def _matches(pattern: str, texts: Sequence[str]) -> list[str]:
    """The last match in each text, since a path's first folders may be anybody's."""
    return [hits[-1] if (hits := re.findall(pattern, text)) else "" for text in texts]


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
            yield Patients(column_source(name), cells, name, bool(re.search("(?i)case|name", name)))
        elif re.fullmatch(_PART_COLUMN, column_key(name)) and _FEW < len(set(cells)) < len(cells):
            yield Patients(column_source(name), cells, name, stand_in=True)
        if any(ids := _matches(BARCODE, cells)):
            yield Patients(BARCODES, ids, name)
    paths = [filled_in(image, row) for row in rows]
    for pattern in _IN_PATHS:
        ids = _matches(pattern, paths)
        # A P and a number may also be a stain, such as p53.
        if (all(ids) and len(set(ids)) > 2) if pattern == _SHORT_IN_PATH else any(ids):
            source = BARCODES if pattern == BARCODE else NAMES
            yield Patients(source, ids, stand_in=pattern == _CASE_IN_PATH)


def find_patients(columns: Sequence[str], rows: Sequence[Row], image: str) -> list[Patients]:
    """Every way to tell the rows' patients. `image` is as in `data.image`.

    Unless every row has a patient's id, names and the ids of cases, exams or slides stand in.
    """
    candidates = list(_all_patients(columns, rows, image))
    people = [patients for patients in candidates if not patients.stand_in]
    varied = [patients for patients in people if len(set(patients.ids)) > 1]
    return varied if any(all(patients.ids) for patients in varied) else candidates


def find_splits(columns: Sequence[str], rows: Sequence[Row]) -> list[str]:
    """The columns that have at least two of train, val and test. Of equal ones, the first.

    A column with many other values holds notes.
    """
    by_sides: dict[tuple[str, ...], str] = {}
    for name in columns:
        sides = tuple(split_of(row[name]) for row in rows)
        others = {row[name] for row, side in zip(rows, sides, strict=True) if not side}
        if len(set(sides) - {""}) > 1 and len(others) <= _FEW:
            by_sides.setdefault(sides, name)
    return list(by_sides.values())
