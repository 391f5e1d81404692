"""Reads a CSV, TSV or xlsx file into rows of text."""

import contextlib
import csv
import io
import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gigatrain.errors import Error
from gigatrain.text import as_text, read_text

_DELIMITERS = ",;\t|"
_TITLE_ROWS = 20  # at most, above the header
_LARGEST_WORKBOOK = 2**30

Records = list[tuple[int, list[str]]]  # the cells of each line that has any


def column_key(name: str) -> str:
    """Equal for column names that differ only in case, spaces and underscores."""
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


def _records(path: Path, text: str, delimiter: str) -> Records:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        records = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise Error(f"{path}, line {reader.line_num}: {error}. Look for a stray quote.") from None
    return [(line, cells) for line, cells in records if any(cells)]


def _sheets(path: Path) -> list[Records]:
    import openpyxl

    def text(value: object) -> str:
        whole = isinstance(value, float) and value.is_integer()
        return "" if value is None else f"{value:.0f}" if whole else str(value).strip()

    def shown(cell: Any) -> str:
        # Excel keeps the id 007 as the number 7, with a format that pads it.
        padded = isinstance(cell.value, int) and re.fullmatch("0+", cell.number_format or "")
        return text(cell.value).zfill(len(padded[0]) if padded else 0)

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _LARGEST_WORKBOOK:
                raise Error(f"{path} unpacks to more than 1 GiB. Save the table as CSV.")
        with path.open("rb") as file:
            sheets = []
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # some programs write wrong ones
                rows = enumerate(([*map(shown, row)] for row in sheet.iter_rows()), start=1)
                sheets.append([(line, cells) for line, cells in rows if any(cells)])
            return sheets
    except Error:
        raise
    except Exception:  # of the archive, its XML or the workbook
        raise Error(f"{path} is damaged, or no xlsx workbook. Save it again, or as CSV.") from None


def _readings(path: Path) -> list[Records]:
    """Each sheet of a workbook, or a text as each delimiter would cut it."""
    if path.is_file() and path.stat().st_size and _starts_like_zip(path):
        return _sheets(path)
    text = read_text(path)
    return [_records(path, text, delimiter) for delimiter in _DELIMITERS]


def _starts_like_zip(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"PK\3\4"
    return False


def read_table(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> Table:
    """The header is the first row that has the `required` columns, with whatever delimiter."""
    wanted = set(map(column_key, required))

    def width(cells: list[str]) -> int:
        """A header may leave its first cell empty, above the row numbers."""
        return len(list(filter(None, cells))) + (not cells[0] and all(cells[1:]))

    candidates = [
        (len(wanted & set(map(column_key, cells))), width(cells), -at, records)
        for records in _readings(path)
        for at, (_, cells) in enumerate(records[:_TITLE_ROWS])
    ]
    if not candidates:
        raise Error(
            f"{path} is empty. It needs a header such as 'image,label', and a row per image."
        )
    complete = [c for c in candidates if c[0] == len(wanted)]
    *_, minus_at, records = max(complete or candidates, key=lambda c: (c[0], c[1], c[2]))
    (_, header), *body = records[-minus_at:]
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
                "Put quotes round a value that contains the delimiter."
            )
    rows = [
        Row(line, dict(zip(columns, map(as_text, cells), strict=False)))
        for line, cells in body
        if cells != header
    ]
    if not rows:
        raise Error(f"{path} has no rows under its header. Add one for each image.")
    return Table(header, rows)
