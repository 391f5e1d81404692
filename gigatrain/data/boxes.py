"""Reads `data.boxes`, and gives each image its findings."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from gigatrain.config.schema import Data
from gigatrain.data.box_layouts import BoxLayout
from gigatrain.data.cases import Case, as_word
from gigatrain.data.cells import plain_numbers
from gigatrain.data.masks import OTHERS
from gigatrain.data.problems import Problems
from gigatrain.data.table import Row, Table, column_key, read_table
from gigatrain.errors import Error
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.masks.boxes import UNNAMED, Box, Boxes, PlacedBoxes
from gigatrain.images.masks.options import MaskOptions
from gigatrain.text import as_path, natural, without_extension

log = logging.getLogger("gigatrain")

_NO_FINDING = {"no finding", "no findings"}
# Without coordinates these mean the same, unless other rows have them as the class of a box.
_NORMAL = _NO_FINDING | {"0", "false", "no", "none", "norm", "normal", "negative"}

Images = Sequence[tuple[Row, Path]]  # rows of data.table, each with the first file of its image


def read_boxes(
    data: Data, images: Images, image_of: Callable[[Row], Path | None]
) -> dict[Path, Boxes]:
    """The findings of each image that `data.boxes` has a row for.

    `image_of` fills in `data.image` from a row, and gives None if the row lacks its columns.
    """
    assert data.boxes
    path, problems = data.boxes, Problems(data.boxes)
    layout = BoxLayout.of(data, read_table(path, ()).columns)
    named = filter(None, (layout.image, layout.classes))
    table = read_table(path, [*layout.place, *layout.size, *named])
    rows = _with_plain_numbers(table, layout, problems)
    boxes, unplaced = defaultdict[Path, list[Box]](list), defaultdict[Path, list[str]](list)
    strays = []
    for row, own in zip(rows, _images_of_rows(data, layout, rows, images, image_of), strict=True):
        if not own:
            strays.append((row.line, f"{data.table.name} does not have this row's image"))
            continue
        try:
            image, names, shape = _only(own), layout.names(row), layout.shape(row)
        except Error as error:
            problems.add(row.line, str(error))
            continue
        if shape and not _NO_FINDING.intersection(map(column_key, names)):
            boxes[image] += [
                Box(n, *shape, layout.form != "box", row.line) for n in names or [UNNAMED]
            ]
        elif names:
            unplaced[image] += names
    every = [box for own in boxes.values() for box in own]
    _check_spelling(every, problems)
    problems.stop_if_any()
    problems.warn(strays, "Such rows are not used. If that is a mistake, correct the image's name.")
    _check_units(path, every)
    normal = _NORMAL - {column_key(box.name) for box in every}
    log.info("%s has %d findings: %s", path, len(every), layout)
    return {
        image: Boxes.of(
            path,
            layout.coordinates,
            boxes[image],
            [name for name in unplaced[image] if column_key(name) not in normal],
        )
        for image in boxes.keys() | unplaced.keys()
    }


def _only(images: set[Path]) -> Path:
    first, *others = sorted(images)
    if others:
        raise Error(
            f"the row fits both {first} and {others[0]}. Give the column that tells them apart, as "
            "in data.box_columns: {image: image_id}."
        )
    return first


def _with_plain_numbers(table: Table, layout: BoxLayout, problems: Problems) -> list[Row]:
    """The rows without thousands separators. All columns of numbers together show their form."""
    columns = [column_key(column) for column in (*layout.place, *layout.size)]
    cells = iter(plain_numbers([row[c] for row in table.rows for c in columns], table.delimiter))
    rows = []
    for row in table.rows:
        plain = {}
        for column, cell in zip(columns, cells, strict=False):
            if cell is None:
                fix = "Write it without a thousands separator, or with a further 0 after a decimal."
                problems.add(row.line, f"'{row[column]}' may mean two numbers. {fix}")
            plain[column] = cell or row[column]
        rows.append(Row(row.line, row.cells | plain))
    return rows


def _images_of_rows(
    data: Data,
    layout: BoxLayout,
    rows: Sequence[Row],
    images: Images,
    image_of: Callable[[Row], Path | None],
) -> list[set[Path]]:
    """The images that each row may mean, by the one way of naming them that fits most rows."""
    assert data.boxes
    by_path = _index((path, path) for _, path in images)
    ways = [[by_path.get(image_of(row), set()) for row in rows]]
    if column := layout.image:
        cells, folder = [row[column] for row in rows], data.boxes.parent
        by_cell = _index((row[column], path) for row, path in images if row[column])
        by_ending = _index((end, path) for _, path in images for end in _endings(path))
        ways += [
            [by_path.get(Path(os.path.normpath(folder / as_path(cell))), set()) for cell in cells],
            [by_cell.get(cell, set()) for cell in cells],
            [by_ending.get(as_path(cell).as_posix(), set()) for cell in cells],
        ]
    best = max(ways, key=lambda way: (sum(map(bool, way)), sum(len(own) == 1 for own in way)))
    if not any(best):
        cause = f"'{column}' is '{rows[0][column]}' in its first" if column else "none names one"
        raise Error(
            f"No row of {data.boxes} belongs to an image of {data.table}: {cause}. It needs the "
            "columns of data.image, or a column with each image's path or name. Say which, as in "
            "data.box_columns: {image: file}."
        )
    return best


def _index(pairs: Iterable[tuple[object, Path]]) -> Mapping[object, set[Path]]:
    paths = defaultdict(set)
    for key, path in pairs:
        paths[key].add(path)
    return paths


def _endings(path: Path) -> set[str]:
    """The ways to name a file: `a/b.png` is also `b.png`, `a/b` and `b`."""
    endings = {Path(*path.parts[start:]).as_posix() for start in range(len(path.parts))}
    return endings | set(map(without_extension, endings))


def _check_spelling(boxes: Sequence[Box], problems: Problems) -> None:
    first: dict[str, str] = {}
    for box in boxes:
        if (other := first.setdefault(as_word(box.name), box.name)) != box.name:
            problem = f"the class '{box.name}' is also written '{other}'. Use one spelling."
            problems.add(box.line, problem)


def _check_units(path: Path, boxes: Sequence[Box]) -> None:
    if boxes and all(
        len(box.centre) == 2 and 0 <= min(box.centre) <= max(box.centre) <= 1 for box in boxes
    ):
        raise Error(
            f"All coordinates in {path} are between 0 and 1, as if they were "
            "fractions of the image's size. Give them in pixels."
        )


def box_classes(cases: Sequence[Case], given: Mapping[str, str]) -> dict[str, str]:
    """The class of each name in the cases' boxes: as `given` in data.labels, or else itself."""
    boxes = (image.boxes.boxes for case in cases for image in case.images if image.boxes)
    names = sorted({box.name for own in boxes for box in own}, key=natural)
    if given or names == ["1"]:  # as in a column that is 1 for a finding, and 0 for none
        return dict(given) or {"1": UNNAMED}
    return {name: "class_0" if name == "0" else name for name in names}  # 0 is the background


def place_boxes(
    boxes: Boxes, pyramid: Pyramid, numbers: Mapping[str, int], options: MaskOptions, outside: int
) -> PlacedBoxes:
    """Place boxes on their image. `numbers` has the class of each name, or of all others."""
    others = dict.fromkeys(
        (box.name for box in boxes.boxes if OTHERS in numbers), numbers.get(OTHERS, 0)
    )
    return PlacedBoxes(boxes, pyramid, others | dict(numbers), options, outside)
