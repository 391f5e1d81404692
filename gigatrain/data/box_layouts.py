"""The columns of a table of boxes, circles or points, and what one of its rows says."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, cast

import numpy as np

from gigatrain.config.schema import Data
from gigatrain.data.cases import canonical_label
from gigatrain.data.cells import is_missing
from gigatrain.data.table import Row, column_key
from gigatrain.errors import Error
from gigatrain.images.masks.annotations.shapes import MAX_COORDINATE
from gigatrain.images.masks.boxes import Coordinates
from gigatrain.text import as_number

# The names that a column may have, without spaces and signs. The first that a table has is taken.
_NAMES = {
    "image": "image imageid imagename imagepath imageindex file filename path seriesuid refnum "
    "slide slideid patientid id",
    "class": "findingcategories classname class category finding findinglabel lesion label target "
    "classid",
    "width": "width w",
    "height": "height h",
    "depth": "depth",
    "radius": "radius radiusmm",
    "diameter": "diameter diametermm",
}
for _axis in "xyz":
    _NAMES[f"{_axis}min"], _NAMES[f"{_axis}max"] = f"{_axis}min {_axis}1", f"{_axis}max {_axis}2"
    _NAMES[_axis] = _axis
    _NAMES[f"centre_{_axis}"] = "centre@ center@ @centre @center c@ coord@".replace("@", _axis)
_SIZES = dict(zip("xyz", ("width", "height", "depth"), strict=True))
_MIAS = {"refnum", "bg", "severity"}  # its y counts from the bottom
_NOTE = re.compile(r"\*.*|.*\*")  # MIAS has *NOTE 3* in place of some coordinates


def _squeezed(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold()


@dataclass(frozen=True)
class BoxLayout:
    image: str | None  # the column that names the image, if there is one
    classes: str | None
    place: tuple[str, ...]  # the columns of a corner or of the centre, for x, y and perhaps z
    size: tuple[str, ...]  # those of the other corner, of the sides, or of a circle's size
    kind: str  # corners, corner and size, centre and size, radius, diameter or point
    coordinates: Coordinates
    point_radius: float

    @classmethod
    def of(cls, data: Data, header: Sequence[str]) -> "BoxLayout":
        """The layout of `data.boxes`, whose columns are `header`."""
        roles, squeezed = _roles(data, header), set(map(_squeezed, header))
        axes = "xyz" if roles.keys() & {"z", "zmin", "centre_z"} else "xy"

        def columns(*names: str) -> tuple[str, ...]:
            return tuple(roles[name] for name in names) if roles.keys() >= set(names) else ()

        low, high, centre, plain = (
            columns(*(pattern.format(axis) for axis in axes))
            for pattern in ("{}min", "{}max", "centre_{}", "{}")
        )
        sides = columns(*(_SIZES[axis] for axis in axes))
        # Width and height may also be the image's, so all other sizes come first.
        choices = [
            (low, high, "corners"),
            (centre or plain, columns("radius"), "radius"),
            (centre or plain, columns("diameter"), "diameter"),
            (centre, sides, "centre and size"),
            (low or plain, sides, "corner and size"),
        ]
        place, size, kind = next((c for c in choices if all(c)), (centre or plain, (), "point"))
        if not place:
            raise Error(
                f"{data.boxes} has no columns of coordinates. Its columns are: "
                f"{', '.join(filter(None, header))}. Name them xmin, ymin, xmax, ymax; or x, y, "
                "width, height; or x, y, radius; or x, y. Or name yours in data.box_columns."
            )
        usual = "lps" if "z" in axes else "bottom_left" if squeezed >= _MIAS else "top_left"
        coordinates = usual if data.box_coordinates == "auto" else data.box_coordinates
        if (coordinates in ("lps", "ras")) != ("z" in axes):
            fitting = "lps or ras" if "z" in axes else "top_left or bottom_left"
            raise Error(
                f"{data.boxes} has {len(axes)} axes. Set data.box_coordinates to {fitting}."
            )
        if len(axes) == 2 and (column := next(iter(size), "")) and _squeezed(column).endswith("mm"):
            raise Error(f"{data.boxes} has '{column}'. For 2D images, give all numbers in pixels.")
        image, classes = roles.get("image"), roles.get("class")
        return cls(
            image, classes, place, size, kind, cast(Coordinates, coordinates), data.point_radius
        )

    def __str__(self) -> str:
        columns = ", ".join((*self.place, *self.size))
        size = f"a radius of {self.point_radius:g}" if self.kind == "point" else self.kind
        classes = f"classes from '{self.classes}'" if self.classes else "one class"
        return f"each a {self.form} by {size} ({columns}; {self.coordinates}), with {classes}"

    @property
    def form(self) -> Literal["box", "circle", "point"]:
        if self.kind in ("radius", "diameter"):
            return "circle"
        return "point" if self.kind == "point" else "box"

    def names(self, row: Row) -> list[str]:
        """The classes in a row. VinDr-Mammo lists several, as in ['Mass', 'Asymmetry']."""
        cell = row[self.classes] if self.classes else ""
        if cell.startswith("[") and not is_missing(cell):
            try:
                return [name.strip() for name in ast.literal_eval(cell)]
            except (ValueError, SyntaxError, TypeError, AttributeError, RecursionError):
                fix = "Write one class, or a list as in ['Mass', 'Asymmetry']."
                raise Error(f"'{self.classes}' is '{cell}'. {fix}") from None
        return [] if is_missing(cell) else [canonical_label(cell)]

    def shape(self, row: Row) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
        """A row's centre and half its size along each axis. None if it has no coordinates."""
        cells = {column: row[column] for column in (*self.place, *self.size)}
        if all(is_missing(cells[c]) or _NOTE.fullmatch(cells[c]) for c in self.place):
            return None
        numbers = []
        for column, cell in cells.items():
            if (number := as_number(cell)) is None or abs(number) > MAX_COORDINATE:
                raise Error(f"'{column}' is {repr(cell) if cell else 'empty'}. Write a number.")
            numbers.append(number)
        place, size = np.split(np.array(numbers), [len(self.place)])
        if self.kind == "corners":
            size = size - place
        if (size < 0).any():
            column = self.size[int(size.argmin())]
            raise Error(f"'{column}' is {cells[column]}, which gives a size below 0. Correct it.")
        half = {"radius": size, "point": np.array([self.point_radius])}.get(self.kind, size / 2)
        centre = place + half if self.kind.startswith("corner") else place
        return tuple(centre.tolist()), tuple(np.broadcast_to(half, len(place)).tolist())


def _roles(data: Data, header: Sequence[str]) -> dict[str, str]:
    """The column of each role: as data.box_columns says, or else by its name."""
    known = set(map(column_key, header))
    for role, column in data.box_columns.items():
        if role not in _NAMES:
            raise Error(f"data.box_columns: '{role}' is none of {', '.join(_NAMES)}.")
        if column and column_key(column) not in known:
            there = ", ".join(filter(None, header))
            raise Error(f"data.box_columns: {data.boxes} has no '{column}', but {there}.")
    taken = set(map(column_key, data.box_columns.values()))
    free = {_squeezed(column): column for column in header if column_key(column) not in taken}
    usual = {
        role: next((free[name] for name in names.split() if name in free), "")
        for role, names in _NAMES.items()
    }
    return {role: column for role, column in (usual | data.box_columns).items() if column}
