"""Reading text files, and writing text and CSV files atomically."""

import csv
import io
import math
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

import charset_normalizer

from gigatrain.errors import Error

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
# The last extension, and those that stand before another, as in .seg.nrrd and .svs.geojson.
_EXTENSIONS = re.compile(
    r"(\.(nii|nrrd|ome|seg|mask|labels?|tiff?|svs|ndpi|mrxs|scn|dcm|png|jpe?g))*\.[a-z]\w{0,6}$",
    re.IGNORECASE,
)


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise Error(f"{path} cannot be read: {error.strerror}. Check the path.") from None


def read_text(path: Path) -> str:
    """The text of a file in UTF-8, UTF-16 or Windows-1252."""
    return decoded(read_bytes(path), path)


def decoded(data: bytes, path: Path) -> str:
    """The text in `data`, which came from `path`."""
    # The library's scores are made for prose, and misjudge a table with "20×" in it. With one byte
    # to score and no threshold, it goes by which encodings can decode the file.
    match = charset_normalizer.from_bytes(
        data,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=_ENCODINGS,
        preemptive_behaviour=False,
    ).best()
    if match is None or "\0" in str(match):
        raise Error(
            f"{path} is not a text file in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8: "
            "a table as 'CSV UTF-8' or xlsx, a config as YAML."
        )
    return str(match)


def as_number(text: str) -> float | None:
    """The finite number in `text`, which may have a decimal comma. None if there is none."""
    text = text.replace(",", ".")
    return float(text) if _NUMBER.fullmatch(text) and math.isfinite(float(text)) else None


def bare_name(path: Path) -> str:
    """The file's name without its extensions: `case.v2.nii.gz` gives `case.v2`."""
    return without_extension(path.name)


def without_extension(text: str) -> str:
    return _EXTENSIONS.sub("", text)


def natural(text: str) -> tuple:
    """A key that sorts numbers by size, also within words: 2 before 10."""
    parts = [int(p) if i % 2 else p.casefold() for i, p in enumerate(re.split(r"(\d+)", text))]
    number = as_number(text)
    return number is None, number or 0, parts, text


def as_path(text: str) -> Path:
    """A path, also one written on Windows."""
    return Path(os.path.expanduser(text.replace("\\", "/")))  # noqa: PTH111  (which never raises)


def relative(path: Path, folder: Path) -> str:
    """The path as it is written in a file in `folder`."""
    return os.path.relpath(path, folder)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which becomes `path` only once it is complete."""
    # The name is shortened, since the final one may be as long as the file system allows.
    checksum = zlib.crc32(os.fsencode(path.name))
    partial = path.with_name(f".{path.stem[:50]}.{checksum:x}.partial{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            _sync(partial)  # or a power cut could leave the new name empty
            partial.replace(path)
            with suppress(OSError):  # not every file system can sync a folder
                _sync(path.parent)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise unwritable(path, error) from None


def unwritable(path: Path, error: OSError) -> Error:
    return Error(
        f"{path} cannot be written: {error.strerror}. Free some space, or write elsewhere."
    )


def printable(text: str) -> str:
    """`text` with the non-UTF-8 bytes of a file name escaped, such as \\udce9."""
    return text.encode(errors="backslashreplace").decode()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(printable(text), encoding="utf-8", newline="")


def _cell(value: Any) -> Any:
    """A value as a CSV cell. Text that a spreadsheet would run as a formula gets an apostrophe.

    NaN is left blank.
    """
    if isinstance(value, float) and math.isnan(value):
        return ""
    if (
        isinstance(value, str)
        and value.startswith(tuple("=+-@\t\r"))
        and not _NUMBER.fullmatch(value)
    ):
        return f"'{value}"
    return value


def as_text(cell: str) -> str:
    """Remove the apostrophe that `write_csv` puts before formula-like text."""
    return cell[1:] if cell == _cell(cell[1:]) != cell[1:] else cell


def write_csv(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    write_text(path, as_csv(rows))


def as_csv(rows: Iterable[Mapping[str, Any]]) -> str:
    rows = list(rows)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    _write_rows(text := io.StringIO(), columns, rows)
    return text.getvalue()


def stream_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """Write a table whose rows need not fit in memory."""
    with (
        replacing(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        _write_rows(file, columns, rows)


def _write_rows(file: TextIO, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column, "")) for column in columns] for row in rows)
