"""Finds what a table's columns are: the inputs, and the masks, targets or labels to learn."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from gigatrain.commands.init.label_tables import is_file
from gigatrain.commands.init.names import (
    LABEL_WORDS,
    listed,
    may_name_files,
    says_mask,
    splits_of_files,
)
from gigatrain.commands.init.outcome import Columns, Keys, find_outcome
from gigatrain.commands.init.pairing import find_images
from gigatrain.config.conditions import TIMED_TASKS
from gigatrain.data.guessing import find_patients, find_splits
from gigatrain.data.inputs import SOURCES
from gigatrain.data.rows import as_tuple, columns_in, filled_in
from gigatrain.data.table import Table, column_key, read_table
from gigatrain.errors import Error
from gigatrain.features.files import SUFFIXES
from gigatrain.images.formats import looks_like_image
from gigatrain.text import as_path, bare_name, relative, without_extension

_TRIED = 20  # rows, to see which column holds paths
_OUTCOMES = {"label", "time", "event", "censored", "targets"}

Files = Mapping[str, Sequence[Path]]  # by their names, with and without the extension


def guess_keys(
    path: Path, task: str | None, given: Keys, features: Path | None, is_download: bool
) -> tuple[str, Keys]:
    """The task, and the keys under `data` that name the table's columns. Raises if it is unclear.

    `task` and `given` are what the user has set. With `is_download`, the table is that of a folder.
    """
    table = read_table(path, ())
    columns = {name: [row[name] for row in table.rows] for name in table.columns if name}
    paths = [name for name, cells in columns.items() if _holds_paths(path, name, cells)]
    key, inputs = _inputs(path, columns, paths, given, features)
    templates = as_tuple(tuple(inputs) if isinstance(inputs, list) else str(inputs))
    splits = [n for n in columns if column_key(n) == "split"] or find_splits([*columns], table.rows)
    if not (splits or given.keys() & {"split", "folds", "val_fraction"} or is_download):
        _check_no_hidden_split(path, table, templates[0])
    patients = [own.column for own in find_patients(table.columns, table.rows, templates[0])]
    used = {column_key(name) for text in templates for name in columns_in(text)}
    used |= {column_key(name) for name in (*splits, *patients) if name}
    files = [name for name in paths if column_key(name) not in used]
    rest = {
        n: cells for n, cells in columns.items() if column_key(n) not in used and n not in files
    }
    if dense := _dense_keys(path, task, given, [] if key == "features" else files, rest):
        _note_unused(files, given | dense[1])
        return dense[0], {key: inputs} | dense[1]
    if is_download and not (task in TIMED_TASKS or given.keys() & _OUTCOMES):
        # A data set's own table of labels is named for them, as "Retinopathy grade" is.
        named = [name for name in rest if LABEL_WORDS.search(name)]
        given = given | ({"label": named[0]} if len(named) == 1 and any(rest[named[0]]) else {})
    try:
        task, outcome = find_outcome(path, rest, columns, task, given)
    except Error as error:
        if not files:
            raise
        raise Error(
            f"{error} There are also files in {listed(files)}. If they are masks, add "
            f"data.mask={files[0]}; if they are to be translated into, data.target={files[0]}."
        ) from None
    _note_unused(files, given)
    return task, {key: inputs} | outcome


def _note_unused(files: Sequence[str], keys: Keys) -> None:
    """Say which columns of files none of the `keys` names."""
    named = _named_columns(keys.values())
    if unused := [name for name in files if column_key(name) not in named]:
        print(f"The files in {listed(unused)} are not used. For channels, list them in data.image.")


def _named_columns(values: Iterable[Any]) -> set[str]:
    """The columns that config values name, also those in a map from classes to columns."""
    texts = (
        t for value in values for t in (value.values() if isinstance(value, dict) else [value])
    )
    return {column_key(text) for text in texts if isinstance(text, str)}


def _holds_paths(table: Path, column: str, cells: Sequence[str]) -> bool:
    cells = list(filter(None, cells))
    named = (table.parent / as_path(cell) for cell in cells[:_TRIED])
    return may_name_files(column, cells) and any(is_file(p) or looks_like_image(p) for p in named)


def _inputs(
    table: Path, columns: Columns, paths: Sequence[str], given: Keys, features: Path | None
) -> tuple[str, Any]:
    """`image` or `features`, with its column or template."""
    if key := next((key for key in ("features", "image") if key in given), None):
        return key, given[key]
    if features:
        files = SOURCES["features"].files_in(features) or []
        if template := _template(table, columns, lambda: _by_name(files)):
            return "features", template
        raise Error(
            f"No column of {table} names the files in {features}, such as {files[0].name}. Give "
            "the folder of this table's features, or add a column with those names."
        )
    if column := _input_column(table, paths, given):
        first = table.parent / as_path(next(filter(None, columns[column])))
        return "features" if first.suffix.lower() in SUFFIXES else "image", column
    if template := _template(table, columns, cache(lambda: _by_name(_nearby(table)))):
        return "image", template
    raise Error(
        f"No column of {table} names images in its folder. Give init the folder that holds both "
        "the table and the images; or add 'data.image=FOLDER/{COLUMN}.png' to the command, or for "
        "feature files --features FOLDER."
    )


def _input_column(table: Path, paths: Sequence[str], given: Keys) -> str | None:
    """The column of inputs among those of `paths`, if any. Raises if several could be meant."""
    outputs = {"target", *_named_columns(map(given.get, ("mask", "target")))}
    free = [name for name in paths if not says_mask(name) and column_key(name) not in outputs]
    candidates = [name for name in free if column_key(name) in ("image", "features")] or free
    if len(candidates) > 1:
        raise Error(
            f"{table} has several columns that could hold the inputs. Add data.image=COLUMN to the "
            f"command, or data.features=COLUMN for feature files, with one of {listed(candidates)}."
        )
    return next(iter(candidates), None)


def _nearby(table: Path) -> set[Path]:
    """The images in the table's folder. A row may name a folder of slices, or a picture in it."""
    images = set(find_images(table.parent))
    return images | {p for p in {image.parent for image in images} if looks_like_image(p)}


def _by_name(files: Iterable[Path]) -> Files:
    named = defaultdict(list)
    for file in files:
        for name in {file.name, bare_name(file), bare_name(file).removesuffix("_0000")}:
            named[name].append(file)
    return named


def _template(table: Path, columns: Columns, files: Callable[[], Files]) -> str | None:
    """The template that gives a file for most rows, such as `features/{slide_id:stem}.pt`."""
    counts: Counter[str] = Counter()
    for column, cells in columns.items():
        if not may_name_files(column, cells := list(filter(None, cells))):
            continue
        named = files()
        for cell in set(cells):
            name, field = (cell, "") if cell in named else (without_extension(cell), ":stem")
            for file in named.get(name, ()):
                folder = Path(relative(file.parent.absolute(), table.absolute().parent))
                counts[str(folder / file.name.replace(name, f"{{{column}{field}}}", 1))] += 1
    best = min(counts, key=lambda text: (-counts[text], says_mask(text)), default=None)
    return f"./{best}" if best and best.startswith("{") and best.endswith("}") else best


def _check_no_hidden_split(path: Path, table: Table, template: str) -> None:
    """Raise if the files lie in folders for training and testing, and no column says so."""
    splits = splits_of_files([as_path(filled_in(template, row)) for row in table.rows])
    if {"train", "test"} <= set(splits):
        raise Error(
            f"By their paths, {splits.count('test')} files of {path} are a test set, and no column "
            "says so. Give init their folder, or add a column 'split'. To mix them into training, "
            "add data.val_fraction=0.2 to the command."
        )


def _dense_keys(
    path: Path, task: str | None, given: Keys, files: Sequence[str], rest: Columns
) -> tuple[str, Keys] | None:
    """The task and the column of masks or of targets, or None if labels are to be learnt."""
    masks = [name for name in files if says_mask(name)]
    targets = [name for name in files if column_key(name) == "target"]
    kinds = ("segmentation", "mask", masks), ("translation", "target", targets)
    for name, key, _ in kinds:
        if key in given and task in (None, name):
            return name, {key: given[key]}
    for name, key, named in kinds:
        if task == name or (named and not task and not given.keys() & _OUTCOMES):
            candidates = [column for column in named if column_key(column) == key] or named or files
            if len(candidates) == 1:
                return name, {key: candidates[0]}
            if not candidates and name == "translation":  # a reconstruction has no targets
                return name, {}
            raise Error(
                f"{path} has {len(candidates) or 'no'} columns that could hold the {key}s. Add "
                f"data.{key}=COLUMN to the command, with one of {listed(candidates or rest)}."
            )
    return None
