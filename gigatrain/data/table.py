"""Reads a CSV or TSV file into rows of text."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gigatrain.errors import Error
from gigatrain.text import read_text

_DELIMITERS = ",;\t|"
_TITLE_ROWS = 20  # at most, above the header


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
    columns: list[str]  # as `column_key`s
    rows: list[Row]


def _records(path: Path, text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        records = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise Error(f"{path}, line {reader.line_num}: {error}. Look for a stray quote.") from None
    return [(line, cells) for line, cells in records if any(cells)]


def read_table(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> Table:
    """The header is the first row that has the `required` columns, with whatever delimiter."""
    text, wanted = read_text(path), set(map(column_key, required))
    candidates = [
        (len(wanted & set(map(column_key, cells))), len(list(filter(None, cells))), -at, records)
        for records in (_records(path, text, delimiter) for delimiter in _DELIMITERS)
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
        raise Error(
            f"{path} has no column '{missing[0]}'. Its columns are: {', '.join(filter(None, header))}. "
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
        Row(line, dict(zip(columns, cells, strict=False)))
        for line, cells in body
        if cells != header
    ]
    if not rows:
        raise Error(f"{path} has no rows under its header. Add one for each image.")
    return Table(columns, rows)
