"""Reads a CSV, TSV or xlsx file, which may be zipped, into rows of text."""

import contextlib
import csv
import gzip
import io
import itertools
import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from gigatrain.errors import Error
from gigatrain.text import as_text, decoded, read_bytes

_DELIMITERS = ",;\t|"
_TITLE_ROWS = 20  # the most rows allowed above the header
_LARGEST = 2**30  # bytes, once unpacked
_SUFFIXES = ".csv", ".tsv", ".xlsx"
_ZIP, _GZIP = b"PK\3\4", b"\x1f\x8b"
_WORKBOOK = "[Content_Types].xml"  # the member that tells an xlsx file from another zip file

Records = list[tuple[int, list[str]]]  # the cells of each line that has any


@lru_cache(4096)
def column_key(name: str) -> str:
    """A key that is equal for column names that differ only in case, spaces and underscores."""
    return re.sub(r"[\s_]+", " ", name).strip().casefold()


@dataclass
class Row:
    line: int
    cells: dict[str, str]  # by `column_key`

    def __getitem__(self, column: str) -> str:
        return self.cells.get(column_key(column), "")


@dataclass
class Table:
    columns: list[str]  # as written
    rows: list[Row]
    delimiter: str = ","  # empty for a workbook


@dataclass
class _Candidate:
    """A sheet of a workbook, or a text file parsed with one candidate delimiter."""

    records: Records = field(default_factory=list)
    sheet: str = ""
    open_quote: int | None = None  # the first line with a quote that runs on over later lines
    delimiter: str = ""
    # For each record of several lines, how many cells its later lines would have as rows.
    multiline: dict[int, list[int]] = field(default_factory=dict)

    @cached_property
    def comments(self) -> int:
        """The length of the block of comment lines at the top. One # alone may start a header."""
        block = list(itertools.takewhile(lambda record: record[1][0].startswith("#"), self.records))
        return len(block) if len(block) > 1 else 0


class _Header(NamedTuple):
    """A record that may be the header."""

    reading: _Candidate
    at: int  # among the reading's records
    found: int  # how many of the required columns it has

    @property
    def rank(self) -> tuple[int, int, bool, int]:
        """A sort key for headers: most required columns, then most cells, then not a comment."""
        cells = self.reading.records[self.at][1]
        # A header may leave its first cell empty, above the row numbers.
        width = len(list(filter(None, cells))) + (not cells[0] and all(cells[1:]))
        return self.found, width, self.at >= self.reading.comments, -self.at


def _parse(text: str, delimiter: str) -> _Candidate:
    lines, reading = list(io.StringIO(text, newline=None)), _Candidate(delimiter=delimiter)
    reader, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
    try:
        for cells in reader:
            own = lines[start : reader.line_num]
            if later := list(filter(str.strip, own[1:])):
                reading.multiline[start + 1] = [line.count(delimiter) + 1 for line in later]
                if not _is_well_quoted(own, delimiter):
                    reading.open_quote = reading.open_quote or start + 1
            if any(cells := [cell.strip() for cell in cells]):
                reading.records.append((start + 1, cells))
            start = reader.line_num
    except csv.Error:  # a cell of more than 128 KiB
        reading.open_quote = reading.open_quote or start + 1
    return reading


def _is_well_quoted(lines: list[str], delimiter: str) -> bool:
    """Whether the lines are validly quoted, allowing for spaces after a closing quote."""
    tidy = (re.sub(r'" +', '"', line) for line in lines)
    try:
        list(csv.reader(tidy, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return False
    return True


def _check_quotes(path: Path, reading: _Candidate) -> None:
    if reading.open_quote:
        raise Error(
            f"{path}, line {reading.open_quote}: a quote opens here and is not closed, so later "
            "rows would be lost. Remove it, or close it at the end of its cell."
        )


def _check_swallowed_rows(path: Path, reading: _Candidate, records: Records) -> None:
    """Raise if a quoted cell seems to hold whole rows. Two stray quotes are valid CSV."""
    widths = {len(cells) for line, cells in records if line not in reading.multiline} - {1}
    for line, later in reading.multiline.items():
        if 2 * sum(width in widths for width in later) >= len(later):
            raise Error(
                f"{path}, line {line}: a quoted cell runs on over lines that look like rows. If "
                "they are rows, remove the quotes. If they are one cell, remove its line breaks."
            )


def _check_one_table(path: Path, chosen: _Header, headers: Sequence[_Header]) -> None:
    """Raise if another of the `headers` has rows under it that would not be read."""
    reading = chosen.reading
    for other in headers:
        if other.reading.sheet != reading.sheet and other.reading.records[other.at + 1 :]:
            raise Error(
                f"{path} has rows with these columns on the sheets '{reading.sheet}' and "
                f"'{other.reading.sheet}'. Delete one sheet, after moving any cases that you need."
            )
        if other.reading is reading and reading.comments <= other.at < chosen.at - 1:
            raise Error(
                f"{path} has a header on line {reading.records[other.at][0]} and another on line "
                f"{reading.records[chosen.at][0]}. Put all rows under one header, or delete "
                "those that are not cases."
            )


def _sheets(path: Path, data: bytes) -> list[_Candidate]:
    import openpyxl

    def text(value: object) -> str:
        whole = isinstance(value, float) and value.is_integer()
        return "" if value is None else f"{value:.0f}" if whole else str(value).strip()

    def shown(cell: Any) -> str:
        # Excel keeps the id 007 as the number 7, with a format that pads it.
        padded = isinstance(cell.value, int) and re.fullmatch("0+", cell.number_format or "")
        return text(cell.value).zfill(len(padded[0]) if padded else 0)

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > _LARGEST:
                raise Error(f"{path} unpacks to more than 1 GiB. Save the table as CSV.")
        with io.BytesIO(data) as file:
            sheets = []
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # some programs write wrong ones
                rows = enumerate(([*map(shown, row)] for row in sheet.iter_rows()), start=1)
                sheets.append(_Candidate([row for row in rows if any(row[1])], sheet.title))
            return sheets
    except Error:
        raise
    except Exception:  # of the archive, its XML or the workbook
        raise Error(
            f"{path} is damaged, or is not an xlsx workbook. Save it again, or as CSV."
        ) from None


def is_table(path: Path) -> bool:
    """Whether a file's name is that of a table: `a.csv`, `a.tsv.gz` or any zip file."""
    return path.name.lower().removesuffix(".gz").endswith((*_SUFFIXES, ".zip"))


def _only_table(path: Path, archive: zipfile.ZipFile) -> str:
    """The name of the archive's table. A lone member is the table, whatever its name."""
    files = (member.filename for member in archive.infolist() if not member.is_dir())
    names = [name for name in files if not PurePosixPath(name).name.startswith(".")]
    tables = names if len(names) == 1 else [n for n in names if n.lower().endswith(_SUFFIXES)]
    if len(tables) != 1:
        raise Error(
            f"{path} holds {len(tables) or 'no'} tables among {len(names)} files"
            + (f", such as {tables[0]} and {tables[1]}" if tables else "")
            + ". Unpack it, and give the file or the folder that you need."
        )
    return tables[0]


def _packed_table(path: Path) -> IO[bytes] | gzip.GzipFile | None:
    """A stream of the table in a zip or gzip file. None for any other file, or a workbook."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        start = file.read(4)
        if start.startswith(_GZIP):
            return gzip.open(path)
        if start == _ZIP and path.suffix.lower() != ".xlsx":
            with zipfile.ZipFile(path) as archive:
                if _WORKBOOK not in archive.namelist():
                    return archive.open(_only_table(path, archive))
    return None


def _unpacked(path: Path) -> bytes:
    """The bytes of the table in an archive, or else those of the file itself."""
    try:
        if not (stream := path.is_file() and _packed_table(path)):
            return read_bytes(path)
        with stream:
            data = stream.read(_LARGEST + 1)
    except Error:
        raise
    except Exception as error:  # of the archive or of its compression
        raise Error(
            f"{path} is damaged, or is not an xlsx workbook or a zipped table ({error}). "
            "Download it again, or save the table as CSV."
        ) from None
    if len(data) > _LARGEST:
        raise Error(f"{path} unpacks to more than 1 GiB. Unpack it, and give the table.")
    return data


def _parse_all(path: Path) -> list[_Candidate]:
    data = _unpacked(path)
    if data.startswith(_ZIP):
        return _sheets(path, data)
    text = decoded(data, path)
    return [_parse(text, delimiter) for delimiter in _DELIMITERS + " " * _is_spaced(text)]


def _is_spaced(text: str) -> bool:
    """Whether spaces may part the cells, as in MIAS's Info.txt, since nothing else does."""
    lines = filter(str.strip, text.splitlines())
    return not set(_DELIMITERS) & set(text) and all(len(line.split()) > 2 for line in lines)


def read_table(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> Table:
    """Read a table. Its header is the first row with the `required` columns, by any delimiter."""
    wanted, readings = set(map(column_key, required)), _parse_all(path)
    candidates = [
        _Header(reading, at, len(wanted & set(map(column_key, cells))))
        for reading in readings
        for at, (_, cells) in enumerate(reading.records[: reading.comments + _TITLE_ROWS])
    ]
    if not candidates:
        for reading in readings:
            _check_quotes(path, reading)
        raise Error(
            f"{path} is empty. It needs a header such as 'image,label', and a row per image."
        )
    chosen = max(candidates, key=lambda candidate: candidate.rank)
    records = chosen.reading.records[chosen.at :]
    (_, header), *body = records
    _check_quotes(path, chosen.reading)
    _check_swallowed_rows(path, chosen.reading, records)
    if wanted:
        _check_one_table(path, chosen, [c for c in candidates if c.found == len(wanted)])
    columns = list(map(column_key, header))
    if missing := [name for name in required if column_key(name) not in columns]:
        there = ", ".join(filter(None, header))
        raise Error(
            f"{path} has no column '{missing[0]}'. Its columns are: {there}. "
            "Rename one, or name yours in the config, as in 'data.label: diagnosis'."
        )
    if twice := [name for name in (*required, *optional) if columns.count(column_key(name)) > 1]:
        raise Error(f"{path} has two columns named '{twice[0]}'. Rename one of them.")
    for line, cells in body:
        if any(cells[len(columns) :]):
            raise Error(
                f"{path}, line {line}: there are more cells than columns. "
                "Put quotes around a value that contains the delimiter."
            )
    rows = [
        Row(line, dict(zip(columns, map(as_text, cells), strict=False)))
        for line, cells in body
        if cells != header
    ]
    if not rows:
        raise Error(f"{path} has no rows under its header. Add one for each image.")
    return Table(header, rows, chosen.reading.delimiter)
