"""Finds the tables of labels that come with a folder of images, and the image of each row."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gigatrain.commands.init.names import may_name_files, says_mask, split_in_path
from gigatrain.data.guessing import find_splits
from gigatrain.data.rows import split_of
from gigatrain.data.table import Row, column_key, is_table, read_table
from gigatrain.errors import Error
from gigatrain.text import as_path, bare_name

Cells = dict[str, str | Path]  # by column; a path is that of a file

_FILES_TRIED = 20  # rows, to see whether a column names files


@dataclass
class _LabelTable:
    path: Path
    columns: frozenset[str]  # by `column_key`, without those of the image and the split
    rows: list[tuple[Path, Cells]]  # each with its image
    unmatched: list[int]  # the lines that name no image


class _Images:
    """Finds an image by a cell, which has its name with or without folders and extension."""

    def __init__(self, splits: Mapping[Path, str]) -> None:
        self.splits = splits
        self.named: dict[str, list[Path]] = defaultdict(list)
        for image in splits:
            for name in {image.name, bare_name(image)}:
                self.named[name].append(image)

    def candidates(self, cell: str) -> list[Path]:
        path = as_path(cell)
        named = self.named.get(path.name) or self.named.get(bare_name(path), [])
        folders = set(path.parts[:-1])
        shared = {image: len(folders & set(image.parts[:-1])) for image in named}
        return [image for image in named if shared[image] == max(shared.values())]

    def find(self, cell: str, split: str) -> list[Path]:
        """The images that a cell names in its split. Validation may be in the training folder."""
        named = self.candidates(cell)
        allowed = ("", "train") if split == "val" else ("",)
        exact = [image for image in named if not split or self.splits[image] == split]
        return exact or [image for image in named if self.splits[image] in allowed]


def labelled_rows(
    folder: Path, splits: Mapping[Path, str], written: Path
) -> list[tuple[Path, Cells]]:
    """The rows of the folder's tables, each with its image. Empty if no table names the images.

    `splits` has each image, counted from `folder`. `written` is the table that `init` writes.
    """
    images = _Images(splits)
    paths = [
        path
        for path in sorted(folder.rglob("[!.]*"))
        if is_table(path) and path.is_file() and "submission" not in path.name.casefold()
        if path.resolve() != written.resolve()
    ]
    tables = [table for path in paths if (table := _read(folder, path, images))]
    # A competition lists its test images with some of the columns, and no labels.
    widest = max((table.columns for table in tables), key=len, default=frozenset())
    for table in tables:
        if table.columns < widest:
            print(f"{table.path} is left out, as it lacks columns that another table has.")
    tables = [table for table in tables if not table.columns < widest]
    first: dict[Path, _LabelTable] = {}
    for table in tables:
        others = [first.setdefault(image, table) for image, _ in table.rows]
        others += [tables[0]] if table.columns != tables[0].columns else []
        if other := next((other for other in others if other is not table), None):
            raise Error(
                f"{other.path} and {table.path} both describe the images, and are not parts of "
                "one table. Give the table to train on, or the folder of one task."
            )
    for table in tables:
        print(f"Read {len(table.rows)} rows of {table.path}.")
        if lines := table.unmatched:
            print(f"{len(lines)} more name no image here, and are left out, as line {lines[0]}.")
    return [row for table in tables for row in table.rows]


def _read(folder: Path, path: Path, images: _Images) -> _LabelTable | None:
    """The table, or None if none of its columns names images in most rows."""
    try:
        table = read_table(path, ())
    except Error as error:
        print(f"This is not read as a table: {error}")
        return None
    columns = {name: [row[name] for row in table.rows] for name in table.columns if name}
    matches = {
        name: sum(bool(images.candidates(cell)) for cell in cells)
        for name, cells in columns.items()
        if may_name_files(name, cells)
    }
    key = max(matches, key=lambda name: (matches[name], not says_mask(name)), default="")
    if 2 * matches.get(key, 0) < len(table.rows):
        return None
    named = [name for name in columns if column_key(name) == "split"]
    split_column = next(iter(named or find_splits([*columns], table.rows)), "")
    kept = [name for name in columns if name not in (key, split_column)]
    files = [name for name in kept if _names_files(path, columns[name])]
    stated = split_in_path(path.relative_to(folder).parts)
    result = _LabelTable(path, frozenset(map(column_key, kept)), [], [])
    for row in table.rows:
        split = row[split_column] if split_column else stated
        image = _image_of(folder, path, row, images.find(row[key], split_of(split)))
        if image is None:
            result.unmatched.append(row.line)
            continue
        cells: Cells = {name: row[name] for name in kept}
        cells |= {name: path.parent / as_path(row[name]) for name in files if row[name]}
        result.rows.append((image, cells | {"split": split or images.splits[image]}))
    return result


def _image_of(folder: Path, table: Path, row: Row, images: Sequence[Path]) -> Path | None:
    if images[1:]:
        raise Error(
            f"{table}, line {row.line}: this could be {folder / images[0]} or "
            f"{folder / images[1]}. Give the folder of one task, or write the paths into the table."
        )
    return images[0] if images else None


def _names_files(table: Path, cells: Sequence[str]) -> bool:
    tried = [cell for cell in cells if cell][:_FILES_TRIED]
    return any(is_file(table.parent / as_path(cell)) for cell in tried)


def is_file(path: Path) -> bool:
    """Whether the path is a file. False also for free text that is too long to be a path."""
    try:
        return path.is_file()
    except OSError:
        return False
