"""Turns the rows of a table into cases, and reports those that cannot be read."""

import logging
import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from gigatrain.config.schema import Data
from gigatrain.data.annotated import with_annotations
from gigatrain.data.cases import IGNORE, Case, ImageFiles, as_word, canonical_label
from gigatrain.data.cells import LITERAL_MISSING, is_missing, plain_numbers
from gigatrain.data.columns import LabelKind, TaskColumns
from gigatrain.data.covariates import covariate_text
from gigatrain.data.merging import bagged, check_groups, merged
from gigatrain.data.problems import Problems
from gigatrain.data.table import Row, Table, column_key, read_table
from gigatrain.errors import Error
from gigatrain.text import as_number, as_path, as_text, without_extension

log = logging.getLogger("gigatrain")

_SPLIT = re.compile(
    r"((?P<train>train(ing|[-_ ]?val)?)|(?P<val>val|valid|validate|validation|dev)"
    r"|(?P<test>test|testing|h[oe]ld[-_ ]?out))([-_ ]?(set|cohort|data|images?))?",
    re.IGNORECASE,
)
_FINDINGS = {"1": "1", "true": "1", "yes": "1", "0": "0", "false": "0", "no": "0"}
_STATUS = re.compile(r"([01]): ?[^\W\d].*")  # as cBioPortal writes it: 1:DECEASED
_FIELD = re.compile(r"\{([^{}]+?)(:stem)?\}")  # a column, and whether its extension is dropped
_NO_COLUMN = "\0"


def _template(text: str) -> str:
    return text if _FIELD.search(text) else f"{{{text}}}"


def columns_in(text: str) -> list[str]:
    return [field[1] for field in _FIELD.finditer(_template(text))]


def filled_in(template: str, row: Row) -> str:
    """A column's cell, or a template with the row's cells in it."""

    def cell(field: re.Match[str]) -> str:
        return without_extension(row[field[1]]) if field[2] else row[field[1]]

    return _FIELD.sub(cell, _template(template))


def as_tuple(value: object) -> tuple:
    return () if value is None else value if isinstance(value, tuple) else (value,)


def split_of(text: str) -> str:
    """The split that a cell or a folder stands for, as `test` for `Test set`, or else nothing."""
    match = _SPLIT.fullmatch(text)
    return next((side for side in ("train", "val", "test") if match and match[side]), "")


def _key(text: str) -> str:
    """A key that is equal for a cell and for the text that stands for it in a config."""
    return canonical_label(as_text(text)).casefold()


def _finding(text: str) -> str | None:
    """A multi-label cell as 1, 0 or IGNORE, or None if it is none of them."""
    if text == "-1" or is_missing(text):
        return IGNORE
    status = _STATUS.fullmatch(text)
    return status[1] if status else _FINDINGS.get(text.casefold())


class _RowReader:
    """Makes a case of a row, or raises what is wrong with it."""

    def __init__(self, data: Data, columns: TaskColumns, images_only: bool) -> None:
        self.data, self.columns = data, columns
        self.channels = list(map(_template, as_tuple(data.inputs)))
        paths = {"foreground": data.foreground, **columns.files}
        self.templates = {name: _template(text) for name, text in paths.items() if text}
        self.spacings = as_tuple(data.source_mpp or data.source_spacing)
        self.classes = {_key(k): canonical_label(v) for k, v in (data.labels or {}).items()}
        self.patient, self.split = data.patient or "patient", data.split or "split"
        if data.patient is False:
            self.patient = _NO_COLUMN
        if images_only:
            self.patient = self.split = _NO_COLUMN
        files = [*self.channels, *self.templates.values(), *columns.class_masks.values()]
        if columns.annotations == "evidence":  # which another table need not have
            files = [*self.channels, *(t for name, t in self.templates.items() if name != "mask")]
        self.required: list[str] = [
            *(column for text in files for column in columns_in(text)),
            *columns.labels,
            *data.where,
            *(data.score_by or ()),
            *(data.bag or ()),
            *(data.covariates or ()),
            *(name for name in self.spacings if isinstance(name, str)),
            *(name for name in (data.patient, data.split) if name),
        ]
        self.filled: list[str] = []  # columns in which no cell may be empty
        self.absent: list[tuple[int, str]] = []  # the masks that a cell names in vain

    def wanted(self, row: Row) -> bool:
        return all(
            any(
                _key(row[column]) == _key(pattern) or fnmatchcase(_key(row[column]), _key(pattern))
                for pattern in ([patterns] if isinstance(patterns, str) else patterns)
            )
            for column, patterns in self.data.where.items()
        )

    def case(self, row: Row) -> Case:
        for column in self.filled:
            self._cell(row, column)
        if row[self.split] and not split_of(row[self.split]):
            raise Error(f"'{row[self.split]}' is not a split. Write train, val or test.")
        paths: dict[str, Any] = {k: self._path(row, k, text) for k, text in self.templates.items()}
        image = tuple(filter(None, (self._path(row, "image", text) for text in self.channels)))
        if 0 < len(image) < len(self.channels):
            raise Error("a channel of the image is missing. Fill it in, or remove the row.")
        paths["source"] = self.data.source
        if not image and not paths.get("target"):
            raise Error("there is neither an image nor a target. Fill one in, or remove the row.")
        columns = zip(self.columns.labels, self.columns.kinds, strict=True)
        labels = tuple(self._label(row, column, kind) for column, kind in columns)
        patient, spacing = self._patient(row), self._spacing(row)
        files = ImageFiles(
            image,
            source_spacing=spacing,
            orientation=self.data.orientation,
            alpha=self.data.alpha,
            line=row.line,
            class_masks=tuple(self._class_masks(row)),
            **paths,
        )
        return Case(
            line=row.line,
            images=(files,),
            labels=labels,
            patient=patient,
            split=split_of(row[self.split]) or "train",
            group=tuple(row[column] for column in self.data.score_by or ()),
            bag=tuple(self._cell(row, column) for column in self.data.bag or ()),
            covariates=tuple(covariate_text(row[name]) for name in self.data.covariates or ()),
        )

    def _cell(self, row: Row, column: str) -> str:
        if not row[column]:
            raise Error(f"'{column}' is empty. Fill it in, or remove the row.")
        return row[column]

    def _text(self, row: Row, template: str) -> str:
        for column in columns_in(template):
            self._cell(row, column)
        return filled_in(template, row)

    def _path(self, row: Row, name: str, template: str) -> Path | None:
        optional = name in self.columns.optional_files
        if optional and not all(row[column] for column in columns_in(template)):
            return None
        path = self._located(self._text(row, template))
        # A template gives every row a path, also the rows that nobody has annotated.
        may_lack = optional and self.columns.annotations == "evidence"
        return (
            None if may_lack and not (_FIELD.fullmatch(template) or os.path.lexists(path)) else path
        )

    def image_of(self, row: Row) -> Path | None:
        """The first file of the image that a row of any table names, if it has the columns."""
        is_filled = all(row[column] for column in columns_in(self.channels[0]))
        return self._located(filled_in(self.channels[0], row)) if is_filled else None

    def _located(self, text: str) -> Path:
        return Path(os.path.normpath(self.data.table.parent / as_path(text)))

    def _class_masks(self, row: Row) -> Iterator[tuple[str, Path]]:
        """Yield each class whose file exists. A broken link is reported when it is opened."""
        for name, template in self.columns.class_masks.items():
            if all(row[column] for column in columns_in(template)):
                if os.path.lexists(path := self._located(filled_in(template, row))):
                    yield name, path
                elif _FIELD.fullmatch(_template(template)):
                    self.absent.append((row.line, f"{path} does not exist"))

    def _patient(self, row: Row) -> str:
        if self.data.patient_pattern is None or self.data.patient is False:
            return row[self.patient]
        text = row[self.patient] or self._text(row, self.channels[0])
        match = re.search(self.data.patient_pattern, text)
        if match is None:
            raise Error(f"data.patient_pattern finds no patient in '{text}'. Correct one of them.")
        return match[min(match.re.groups, 1)]

    def _number(self, row: Row, column: str, text: str) -> float:
        if is_missing(text):
            raise Error(
                f"'{column}' is {repr(text) if text else 'empty'}. Fill it in, or leave such rows "
                f'out with data.where: {{{column}: "*[0-9]"}}.'
            )
        if (number := as_number(text)) is None:
            raise Error(f"'{column}' is '{text}', not a number. Correct it, or use data.labels.")
        return number

    def _time(self, row: Row, column: str) -> str:
        if (time := self._number(row, column, row[column])) < 0:
            raise Error(f"'{column}' is '{row[column]}'. A time must be a number, 0 or more.")
        return canonical_label(repr(time))

    def _event(self, row: Row, column: str) -> str:
        text = _key(self._cell(row, column))
        event = self.classes.get(text, _finding(text))
        if event not in ("0", "1"):
            raise Error(f"'{column}' is '{row[column]}'. Write 1 or 0, or map it in data.labels.")
        return event

    def _label(self, row: Row, column: str, kind: LabelKind) -> str:
        text = canonical_label(row[column])
        label = self.classes.get(_key(text))
        missing = text.casefold() in LITERAL_MISSING if self.data.literal else is_missing(text)
        if self.columns.optional_labels and label in (None, IGNORE) and missing:
            return IGNORE
        if kind == "time":
            return self._time(row, column)
        if kind in ("event", "censored"):
            return str(int(self._event(row, column)) ^ (kind == "censored"))
        if self.columns.optional_labels:  # one map serves all columns, so it need not be complete
            label = label if label is not None and kind == "class" else text
        if label is None and kind == "finding":
            if (label := _finding(text)) is None:
                raise Error(f"'{column}' is '{text}'. Write 1, 0 or nothing, or use data.labels.")
        elif label is None:
            label = canonical_label(self._cell(row, column))
            if self.classes:
                raise Error(f"the label '{text}' is not in data.labels. Add it, or correct it.")
            if kind == "class" and missing:
                raise Error(
                    f"'{column}' is '{label}', which marks a missing value. Fill it in, or list "
                    f"the classes in data.labels and map it to {IGNORE}."
                )
        if kind == "finding" and label not in ("0", "1", IGNORE):
            raise Error(f"data.labels makes '{text}' into '{label}'. Map it to 1, 0 or {IGNORE}.")
        if kind == "number" and label != IGNORE:
            return canonical_label(repr(self._number(row, column, label)))
        return label

    def _spacing(self, row: Row) -> float | tuple[float, ...] | None:
        values = []
        for given in self.spacings:
            if isinstance(given, str) and is_missing(row[given]):
                return None  # use the file's own spacing
            number = as_number(row[given]) if isinstance(given, str) else given
            if number is None or number <= 0:
                raise Error(f"'{given}' is '{row[given]}'. Write a number above zero.")
            values.append(number / 1000 if self.data.source_mpp else number)
        return values[0] if len(values) == 1 else tuple(values) or None


def open_table(data: Data, columns: TaskColumns, images_only: bool = False) -> Table:
    reader = _RowReader(data, columns, images_only)
    return read_table(data.table, reader.required, (reader.patient, reader.split))


def read_cases(
    data: Data,
    columns: TaskColumns,
    problems: Problems,
    images_only: bool = False,
    table: Table | None = None,
) -> list[Case]:
    """The cases, with the splits that the table gives. `splits.assign` decides the rest.

    With `images_only`, the columns of patients and splits are not read.
    """
    reader, path = _RowReader(data, columns, images_only), data.table
    table = table or open_table(data, columns, images_only)
    rows = list(filter(reader.wanted, table.rows))
    if not rows:
        raise Error(f"No row of {path} passes data.where. Check its values.")
    if len(rows) < len(table.rows):
        log.info(
            "data.where leaves out %d of %d rows", len(table.rows) - len(rows), len(table.rows)
        )
    reader.filled = [c for c in (reader.patient, reader.split) if any(row[c] for row in rows)]
    kinds = zip(columns.labels, columns.kinds, strict=True)
    numeric = [column for column, kind in kinds if kind in ("number", "time")]
    for column in (*numeric, *(data.covariates or ())):
        rows = _with_plain_numbers(rows, column, table, data.literal, problems)
    cases = []
    for row in rows:
        try:
            cases.append(reader.case(row))
        except Error as error:
            problems.add(row.line, str(error))
    problems.warn(reader.absent, "Its class counts as absent. Correct the path, or empty the cell.")
    if columns.annotations:
        cases = with_annotations(cases, data, columns, table, reader.image_of, problems)
    one_label = not isinstance(data.label, tuple)
    if one_label and (ignored := sum(case.labels == (IGNORE,) for case in cases)):
        log.info("data.labels leaves out %d rows", ignored)
        cases = [case for case in cases if case.labels != (IGNORE,)]
    if not data.literal:
        _check_spelling(cases, problems)
    check_groups(cases, data, columns, problems)
    if columns.merge_repeats:
        cases = merged(cases, data, columns, problems)
    return bagged(cases, data, columns, problems) if data.bag else cases


def _with_plain_numbers(
    rows: list[Row], column: str, table: Table, literal: bool, problems: Problems
) -> list[Row]:
    """The rows without thousands separators in a column. All the table's rows show its form."""
    cells = plain_numbers([row[column] for row in table.rows], table.delimiter)
    plain = dict(zip((row.line for row in table.rows), cells, strict=True))
    if literal:  # only commas were ever in doubt
        plain |= {row.line: row[column] for row in rows if "," not in row[column]}
    for row in rows:
        if plain[row.line] is None:
            text = row[column]
            fix = f"In the column '{column}', write {re.sub('[.,]', '', text)} or {text}0."
            problems.add(row.line, f"'{text}' may mean two numbers. {fix}")
    key = column_key(column)
    return [Row(row.line, row.cells | {key: plain[row.line] or row[column]}) for row in rows]


def _check_spelling(cases: list[Case], problems: Problems) -> None:
    first: dict[tuple[int, str], str] = {}
    for case in cases:
        for column, label in enumerate(case.labels):
            if (other := first.setdefault((column, as_word(label)), label)) != label:
                problem = f"the label '{label}' is also written '{other}'. Use one spelling."
                problems.add(case.line, problem)
