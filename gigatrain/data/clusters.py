"""Finds the cases that belong together, and so must be on one side of any split.

Each case gets its identifiers: its patient's ids, its group of `data.score_by`, and its images.
Cases that share an identifier, directly or through other cases, are a cluster.
"""

import itertools
import logging
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from gigatrain.config.schema import Data
from gigatrain.data.cases import Case, Identifier, canonical_label
from gigatrain.data.cells import is_missing
from gigatrain.data.columns import TaskColumns
from gigatrain.data.guessing import BARCODES, NAMES, column_source, find_patients
from gigatrain.data.inputs import SOURCES
from gigatrain.data.problems import Problems
from gigatrain.data.rows import as_tuple
from gigatrain.data.table import Table, column_key
from gigatrain.distributed.job import Job
from gigatrain.errors import Error
from gigatrain.images.identity import dicom_patient, pixel_digest, stamp

log = logging.getLogger("gigatrain")

PATHS, PIXELS, DICOM = "the files' paths", "the images' pixels", "DICOM's PatientID"

_CHUNK = 64  # files that a rank reads at a time
_THREADS = 4  # each may hold a whole decoded image
# Keys, as `patient_key` gives them, that stand where an id is unknown or has been removed.
_NO_ID = re.compile(r"|none|unknown|removed|anon[a-z]*")


class _Content(NamedTuple):
    """A file's pixel digest and DICOM patient id. Each is empty if it is unknown."""

    pixels: str = ""  # a digest
    patient: str = ""


def patient_key(patient: str) -> str:
    """A key that is equal for `P1`, `p1` and `P-1`, and `12` and `12.0`; not `7` and `007`."""
    text = canonical_label(unicodedata.normalize("NFKC", patient)).casefold()
    return " ".join(re.findall(r"\d+|[^\W\d_]+", text))


@lru_cache(maxsize=2**20)
def _cached_content(path: Path, source: str, state: tuple[int, ...]) -> _Content:
    """A file's `_Content`, cached for all folds of a run. `state` changes with the file."""
    try:
        pixels = pixel_digest(SOURCES[source].as_stored(path), path)
    except Error:  # reported when the image is used
        pixels = stamp(path).content
    return _Content(pixels, dicom_patient(path))


def _content(path: Path, source: str) -> _Content:
    with suppress(OSError):  # reported when the image is used
        status = path.stat()
        state = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return _cached_content(path.absolute(), source, state)
    return _Content()


def _images(columns: TaskColumns, case: Case) -> list[Path]:
    """The case's images, with its targets unless those are unpaired."""
    paired = "target" not in columns.optional_files
    return [*case.paths, *(image.target for image in case.images if paired and image.target)]


def _contents(paths: Sequence[Path], source: str, job: Job) -> dict[Path, _Content]:
    """Read a little of each image."""
    chunks = [paths[first : first + _CHUNK] for first in range(0, len(paths), _CHUNK)]
    with ThreadPoolExecutor(_THREADS) as pool:

        def read(chunk: Sequence[Path]) -> list[_Content]:
            return list(pool.map(lambda path: _content(path, source), chunk))

        contents = job.by_rank().map_with_progress("Looking for copies", read, chunks)
    return dict(zip(paths, itertools.chain(*contents), strict=True))


def _ids_in_table(
    data: Data, columns: TaskColumns, table: Table, cases: Sequence[Case]
) -> dict[int, list[tuple[str, str]]]:
    """The source and the text of each id of a patient, by the line of its row."""
    lines = {image.line for case in cases for image in case.images}
    rows = [row for row in table.rows if row.line in lines]
    inputs = set(map(column_key, (*columns.labels, *(data.covariates or ()))))
    names = [name for name in table.columns if column_key(name) not in inputs]
    by_line = defaultdict(list)
    for patients in find_patients(names, rows, as_tuple(data.inputs)[0]):
        for row, text in zip(rows, patients.ids, strict=True):
            by_line[row.line].append((patients.source, text))
    return by_line


def _patient_identifiers(
    data: Data,
    case: Case,
    in_table: Mapping[int, Sequence[tuple[str, str]]],
    contents: Mapping[Path, _Content],
) -> Iterator[Identifier]:
    if case.patient:
        column = column_source(data.patient or "patient")
        source = "data.patient_pattern" if data.patient_pattern else column
        yield Identifier("patient", source, patient_key(case.patient) or case.patient, case.patient)
    ids = [pair for image in case.images for pair in in_table.get(image.line, ())]
    ids += [(DICOM, contents[path].patient) for path in case.paths if path in contents]
    for source, text in ids:
        # Beside the ids that the config names, only a barcode is sure to mean the same person.
        wanted = source == BARCODES or not (data.patient or data.patient_pattern)
        if wanted and not is_missing(text) and not _NO_ID.fullmatch(key := patient_key(text)):
            yield Identifier("patient", source, key, "" if source == DICOM else text)


def _other_identifiers(
    columns: TaskColumns, case: Case, contents: Mapping[Path, _Content]
) -> Iterator[Identifier]:
    if any(case.group):
        yield Identifier("group", "data.score_by", repr(case.group), ", ".join(case.group))
    for path in _images(columns, case):
        yield Identifier("image", PATHS, os.path.realpath(path), str(path))
        if path in contents and contents[path].pixels:
            yield Identifier("image", PIXELS, contents[path].pixels, str(path))


def _loosened(each: Sequence[Sequence[Identifier]]) -> Iterator[tuple[Identifier, ...]]:
    """Yield each case's identifiers. A DICOM or path id that all cases share is not binding.

    Such an id comes from an anonymiser, or is a folder's name.
    """
    counts = Counter(pair for ids in each for pair in {(i.source, i.key) for i in ids})
    for ids in each:
        yield tuple(
            i._replace(binding=counts[i.source, i.key] < len(each))
            if i.source in (DICOM, NAMES)
            else i
            for i in dict.fromkeys(ids)
        )


def sharing(cases: Sequence[Case]) -> Iterator[tuple[Case, Identifier, Case, Identifier]]:
    """Yield each case and identifier that an earlier case has too, with the first such case."""
    first: dict[tuple[str, str], tuple[Case, Identifier]] = {}
    for case in cases:
        for key in (key for key in case.identifiers if key.binding):
            other, theirs = first.setdefault((key.source, key.key), (case, key))
            if other is not case:
                yield case, key, other, theirs


def _with_clusters(cases: Sequence[Case]) -> list[Case]:
    """The cases with their clusters, each named after its first patient or image by sort order."""
    members = {case.line: [case] for case in cases}
    for case, _, other, _ in sharing(cases):
        smaller, larger = sorted((members[case.line], members[other.line]), key=len)
        if smaller is not larger:
            larger += smaller
            members |= {member.line: larger for member in smaller}
    names: dict[int, str] = {}
    for cluster in members.values():
        if cluster[0].line not in names:
            name = min(member.patient or member.name for member in cluster)
            names |= {member.line: name for member in cluster}
    return [replace(case, cluster=names[case.line]) for case in cases]


def clustered(
    data: Data,
    columns: TaskColumns,
    table: Table,
    cases: Sequence[Case],
    job: Job | None = None,
    read_files: bool = True,
) -> list[Case]:
    """The cases of `table`, with their identifiers and clusters.

    Without `read_files`, copies and DICOM's patients are not found.
    """
    paths = list(dict.fromkeys(path for case in cases for path in _images(columns, case)))
    contents = _contents(paths, data.source, job or Job()) if read_files else {}
    each = [list(_other_identifiers(columns, case, contents)) for case in cases]
    if data.patient is not False:
        in_table = _ids_in_table(data, columns, table, cases)
        for case, identifiers in zip(cases, each, strict=True):
            identifiers[:0] = _patient_identifiers(data, case, in_table, contents)
    pairs = zip(cases, _loosened(each), strict=True)
    return _with_clusters([replace(case, identifiers=identifiers) for case, identifiers in pairs])


def log_summary(cases: Sequence[Case]) -> None:
    """Say what keeps cases together, if anything does."""
    if sources := dict.fromkeys(shared.source for _, shared, _, _ in sharing(cases)):
        counts = len(cases), len({case.cluster for case in cases})
        log.info("%d cases are split as %d patients, going by %s", *counts, " and ".join(sources))


def warn_of_labels(cases: Sequence[Case], problems: Problems) -> None:
    """Warn of an image that has two labels under two names."""
    conflicts = {
        case.line: f"{ours.shown} is a copy of line {other.line}'s image, with another label"
        for case, ours, other, theirs in sharing(cases)
        if ours.kind == "image" and ours.shown != theirs.shown and case.labels != other.labels
    }
    problems.warn(sorted(conflicts.items()), "Remove the row that is wrong.")
