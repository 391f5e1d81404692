"""What a table's cells mean: marks for missing values, and numbers with thousands separators."""

import re
from collections.abc import Sequence

from gigatrain.text import as_number

LITERAL_MISSING = "", "na", "n/a", "nan", "null", "#n/a"  # the only marks with `Data.literal`
# "-" and "none" are not here, since they are results: of a stain, or of a treatment.
_MISSING = frozenset(
    (
        *LITERAL_MISSING,
        *("n.a.", "<na>", "?", ".", "missing"),
        *("#null!", "#div/0!", "#value!", "#num!", "#ref!"),  # spreadsheets
        *("--", "unknown", "not reported", "not allowed to collect"),  # GDC
        *("not available", "not applicable", "not evaluated", "not submitted"),  # cBioPortal
        *("[discrepancy]", "[pending]", "[completed]"),  # cBioPortal's TCGA studies
    )
)
_GROUPED = re.compile(
    r"[-+]?[1-9]\d{0,2}(?P<mark>[.,'’ \xa0\u202f])\d{3}((?P=mark)\d{3})*((?!(?P=mark))[.,]\d+)?"
)
_OTHER_MARK = {".": ",", ",": "."}


def is_missing(cell: str) -> bool:
    """Whether a cell is empty or has a mark such as NA, '-- or [Not Available]."""
    text = cell.casefold().lstrip("'")
    return text in _MISSING or text.removeprefix("[").removesuffix("]") in _MISSING


def plain_numbers(cells: Sequence[str], delimiter: str) -> list[str | None]:
    """A column's cells without thousands separators, and None for a cell that may be two numbers.

    1.250 is 1250 beside 310,5, and 1.25 beside 0.5. `delimiter` is that of the table, and is empty
    for a workbook, whose numbers have a decimal point.
    """
    cells = [cell.replace("−", "-") for cell in cells]
    decimal_marks = set(map(_decimal_mark, cells))
    # Semicolons suggest a decimal comma, and 95 beside 1.250 suggests whole numbers.
    points_in_doubt = delimiter == ";" or any(re.fullmatch(r"-?\d{2,3}", cell) for cell in cells)

    def plain(cell: str) -> str | None:
        if not (grouped := _GROUPED.fullmatch(cell)):
            return cell
        mark = grouped["mark"]
        if as_number(cell) is None:  # such as 1.250,5 or 1 250
            return cell.replace(mark, "")
        if mark in decimal_marks or (mark == "." and not delimiter):
            return cell
        if _OTHER_MARK[mark] in decimal_marks and delimiter:
            return cell.replace(mark, "")
        return None if mark == "," or points_in_doubt else cell

    return list(map(plain, cells))


def _decimal_mark(cell: str) -> str | None:
    """The decimal mark that a cell proves its column to have, if it proves one."""
    if grouped := _GROUPED.fullmatch(cell):
        if as_number(cell) is not None:
            return None
        if grouped["mark"] in _OTHER_MARK:
            return _OTHER_MARK[grouped["mark"]]
    elif as_number(cell) is None:
        return None
    return next((mark for mark in _OTHER_MARK if mark in cell), None)
