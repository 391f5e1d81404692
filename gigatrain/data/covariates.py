"""Covariates: from a table's cells to numbers for the network, scaled by the training cases."""

import re
from collections.abc import Collection, Sequence
from typing import Self
from unicodedata import normalize

import numpy as np
import pydantic

from gigatrain.data.cases import Case, canonical_label
from gigatrain.data.cells import is_missing
from gigatrain.data.problems import Problems
from gigatrain.errors import Error
from gigatrain.text import as_number, natural

_GRADES = 10  # whole numbers below this may be categories, as are the stages 1, 2, 3 and 3b
# A number, perhaps with a bound or a unit, as in ">89" and "12 mm".
_QUANTITY = re.compile(r"[<>≤≥~= ]*([-+]?\d+(?:[.,]\d+)?) ?(?:[^\W\d]|[%+/])*")
_NAMED = 10  # categories in a message


def covariate_text(cell: object) -> str:
    """The cell as text. A mark for a missing value stays, as format 1 made categories of some."""
    return "" if cell is None else canonical_label(normalize("NFC", str(cell).strip()))


def _is_numeric(values: Collection[str]) -> bool:
    """Whether a column with these distinct values is of numbers, and any text in it a mistake."""
    plain = [as_number(value) is not None for value in values]
    quantities = [as_number(match[1]) for match in map(_QUANTITY.fullmatch, values) if match]
    grades = set(quantities) <= set(range(_GRADES))
    mostly = 2 * len(quantities) >= len(values)
    # A few values that all have a unit, such as 20x and 40x, are categories.
    return all(plain) or (mostly and not grades and (any(plain) or len(quantities) > _GRADES))


class Covariate(pydantic.BaseModel):
    """Stored with a model, so its fields keep their names.

    A number is standardised, and a category is one-hot. One more input is 1 if it is missing.
    """

    name: str
    categories: list[str] | None = None  # in lower case; None for a number
    # The categories that only held-out cases have. They count as missing, and all others that are
    # not in `categories` are refused. With None, as in format 1, all others count as missing.
    untrained: list[str] | None = None
    mean: float = 0
    std: float = 1

    @classmethod
    def of(cls, name: str, training: Sequence[str], held_out: Sequence[str] = ()) -> Self:
        """Fit a covariate to a column's cells. Held-out cells only show its kind of values."""
        known = [cell for cell in training if not is_missing(cell)]
        if not known:
            raise Error(f"data.covariates: '{name}' is empty in all training rows. Leave it out.")
        values = {cell.casefold() for cell in (*known, *held_out) if not is_missing(cell)}
        if _is_numeric(values):
            numbers = [number for cell in known if (number := as_number(cell)) is not None] or [0]
            return cls(name=name, mean=float(np.mean(numbers)), std=float(np.std(numbers)) or 1)
        categories = set(map(str.casefold, known))
        return cls(
            name=name,
            categories=sorted(categories, key=natural),
            untrained=sorted(values - categories, key=natural),
        )

    @property
    def width(self) -> int:
        return 1 + (1 if self.categories is None else len(self.categories))

    def is_untrained(self, cell: str) -> bool:
        """Whether the cell is a category that no training case has."""
        if self.categories is None or is_missing(cell):
            return False
        return cell.casefold() not in self.categories

    def encoded(self, cell: str) -> list[float]:
        """The network's inputs for a cell. Raises if the model cannot take it."""
        if self.categories is None:
            return self._standardised(cell)
        category = cell.casefold()
        if (
            self.is_untrained(cell)
            and self.untrained is not None
            and category not in self.untrained
        ):
            names = ", ".join(self.categories[:_NAMED]) + ", ..." * (len(self.categories) > _NAMED)
            raise Error(
                f"'{self.name}' is '{cell}', and the model knows only {names}. Write one of "
                "those, or leave it empty."
            )
        one_hot = [float(name == category) for name in self.categories]
        return [*one_hot, float(not any(one_hot))]

    def _standardised(self, cell: str) -> list[float]:
        if is_missing(cell):
            return [0.0, 1.0]
        if (number := as_number(cell)) is None:
            raise Error(
                f"'{self.name}' is '{cell}', in a column of numbers. Write a number, or leave it "
                "empty. If the values are categories, start each with a letter."
            )
        return [(number - self.mean) / self.std, 0.0]

    def __str__(self) -> str:
        if self.categories is None:
            return f"{self.name} ({self.mean:.4g} ± {self.std:.4g})"
        return f"{self.name} ({len(self.categories)} categories)"


def fit_covariates(names: Sequence[str], cases: Sequence[Case]) -> list[Covariate]:
    """Fit each covariate to the training cases. `cases` are the whole study, with splits."""
    return [
        Covariate.of(
            name,
            [case.covariates[number] for case in cases if case.split == "train"],
            [case.covariates[number] for case in cases if case.split != "train"],
        )
        for number, name in enumerate(names)
    ]


def encode(covariates: Sequence[Covariate], cells: Sequence[str]) -> list[float]:
    pairs = zip(covariates, cells, strict=True)
    return [value for covariate, cell in pairs for value in covariate.encoded(cell)]


def check_covariates(
    covariates: Sequence[Covariate], cases: Sequence[Case], problems: Problems
) -> None:
    untrained = []
    for case in cases if covariates else ():
        for covariate, cell in zip(covariates, case.covariates, strict=True):
            try:
                covariate.encoded(cell)
            except Error as error:
                problems.add(case.line, str(error))
            else:
                if covariate.is_untrained(cell):
                    untrained.append((case.line, f"'{covariate.name}' is '{cell}'"))
    problems.warn(untrained, "No training case has that category, so it counts as missing.")
