"""Published folds: a folder of CLAM's `splits_<k>.csv`, or nnU-Net's `splits_final.json`.

They list ids, which are matched to the table's rows. Several folds may hold out a case, or none.
"""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gigatrain.config.schema import Data
from gigatrain.config.values import CLAM_SPLITS, NNUNET_SPLITS
from gigatrain.data.cases import Case, ImageFiles, canonical_label
from gigatrain.data.clusters import sharing
from gigatrain.data.guessing import BARCODE, BARCODES, NAMES, column_source
from gigatrain.data.problems import Problems
from gigatrain.data.rows import as_tuple, columns_in, split_of
from gigatrain.data.table import Table, column_key, read_table
from gigatrain.errors import Error
from gigatrain.text import as_path, bare_name, natural, read_text, without_extension

log = logging.getLogger("gigatrain")

SIDES = "train", "val", "test"
_ID_COLUMN = re.compile(r".*(id|name|slide|case|patient|subject)")


@dataclass
class Fold:
    name: str
    where: str  # for messages
    ids: dict[str, set[str]]  # of each side that has any

    @classmethod
    def of(cls, name: str, where: str, lists: Mapping[str, Iterable[object]]) -> "Fold":
        ids = {split_of(k): {canonical_label(str(i)) for i in v} - {""} for k, v in lists.items()}
        ids = {side: ids[side] for side in SIDES if ids.get(side)}
        if ids.get("val") == ids.get("test"):  # a way to write two lists where three are required
            ids.pop("test", None)
        if "train" not in ids or len(ids) < 2:
            raise Error(f"{where} needs ids under 'train', and under 'val' or 'test'. Add them.")
        return cls(name, where, ids)


class Listing(NamedTuple):
    """A fold, matched to the cases of a table."""

    where: str  # the fold, for messages
    source: str  # of the table's ids, such as a column
    absent: set[str]  # the fold's ids that no case has
    sides: dict[Case, set[str]]  # on which it lists each case; more than one is a leak


def _clam_fold(path: Path) -> Fold:
    table = read_table(path, ())
    lists = {name: [row[name] for row in table.rows] for name in table.columns if split_of(name)}
    return Fold.of(path.stem, str(path), lists)


def _nnunet_folds(path: Path) -> list[Fold]:
    try:
        folds = enumerate(json.loads(read_text(path)))
        return [Fold.of(f"split {k}", f"{path}, split {k}", lists) for k, lists in folds]
    except (ValueError, TypeError, AttributeError):
        raise Error(
            f"{path} is not like nnU-Net's {NNUNET_SPLITS}. Give a list of folds, each as in "
            '{"train": ["a", "b"], "val": ["c"]}.'
        ) from None


def read_folds(path: Path) -> list[Fold]:
    """The folds in a folder or in a JSON file, in the order of their numbers."""
    if not path.exists():
        raise Error(f"data.folds: {path} does not exist. Check the path.")
    files = [file for file in path.glob("splits_*") if CLAM_SPLITS.fullmatch(file.name)]
    folds = [_clam_fold(file) for file in sorted(files, key=lambda file: natural(file.name))]
    if not folds and (file := path / NNUNET_SPLITS if path.is_dir() else path).is_file():
        folds = _nnunet_folds(file)
    if not folds:
        raise Error(
            f"data.folds: {path} holds no folds. Give the folder that splits_0.csv is in, or "
            f"{NNUNET_SPLITS}."
        )
    return folds


def _spellings(text: str) -> list[str]:
    """The ids that a cell or a path may stand for. nnU-Net's leave out the channel, `_0000`."""
    bare = bare_name(path := as_path(text))
    return [
        canonical_label(text),
        without_extension(text),
        path.name,
        bare,
        bare.removesuffix("_0000"),
    ]


def _texts_of(case: Case, image: ImageFiles, cells: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each text that may hold an image's id, with its source."""
    yield from ((column_source(name), cell) for name, cell in cells.items())
    yield "the patients", case.patient
    if image.path:
        yield NAMES, image.path.name
        yield "the folders' names", image.path.parent.name
        yield BARCODES, "".join(re.findall(BARCODE, str(image.path))[-1:])


def _ids_of_rows(
    data: Data, table: Table, cases: Sequence[Case], listed: set[str]
) -> tuple[str, dict[int, str]]:
    """The source that has the most of the `listed` ids, and the id of each line that has one."""
    named = [name for text in as_tuple(data.inputs) for name in columns_in(text)]
    columns = [name for name in table.columns if _ID_COLUMN.fullmatch(column_key(name))] + named
    rows, by_source = {row.line: row for row in table.rows}, defaultdict[str, dict[int, str]](dict)
    known = {without_extension(text): text for text in sorted(listed)} | {i: i for i in listed}
    for case, image in ((one, image) for one in cases for image in one.images):
        for source, text in _texts_of(case, image, {c: rows[image.line][c] for c in columns}):
            if own := next((known[s] for s in _spellings(text) if s in known), None):
                by_source[source][image.line] = own
    if not by_source:
        raise Error(
            f"data.folds: no id in {data.folds}, such as '{min(listed)}', is that of an image or "
            f"a patient in {data.table}. Give this table's folds, or add a column 'id' with theirs."
        )
    counts = {source: len(set(ids.values())) for source, ids in by_source.items()}
    best, *others = (source for source in by_source if counts[source] == max(counts.values()))
    if other := next((source for source in others if by_source[source] != by_source[best]), None):
        raise Error(
            f"data.folds: the ids in {data.folds} fit both {best} and {other} of {data.table}, "
            "which give different folds. Use ids that only one of them has, as with a prefix."
        )
    return best, by_source[best]


def listing(data: Data, table: Table, cases: Sequence[Case]) -> Listing:
    """The fold `data.fold`, and where it lists the cases. The table's test rows are in `test`."""
    assert isinstance(data.folds, Path)
    folds, number = read_folds(data.folds), 0 if data.fold == "all" else data.fold
    if number >= len(folds):
        raise Error(f"{data.folds} has {len(folds)} folds. Lower data.fold, which counts from 0.")
    fold, listed = folds[number], {i for fold in folds for ids in fold.ids.values() for i in ids}
    source, ids = _ids_of_rows(data, table, cases, listed)
    # With only two lists, `val` is the held-out fold, as with folds of any other kind.
    renamed = {"val": "test"} if data.nested and "test" not in fold.ids else {}
    sides = {}
    for case in cases:
        case_ids = {ids.get(image.line) for image in case.images}
        sides[case] = {renamed.get(side, side) for side in fold.ids if case_ids & fold.ids[side]}
        if case.split == "test" and sides[case] - {"test"}:
            raise Error(
                f"{data.table}, line {case.line}: the row's split is test, but {fold.where} trains "
                "or validates on it. Correct one of them, or remove the table's column of splits."
            )
        sides[case] |= {"test"} if case.split == "test" else set() if case.paths else {"train"}
    present = set(ids.values())
    if side := next((side for side in fold.ids if not fold.ids[side] & present), None):
        raise Error(
            f"{fold.where}: no id under '{side}', such as '{min(fold.ids[side])}', is in "
            f"{data.table}, going by {source}. Check data.folds and data.where."
        )
    return Listing(fold.where, source, set[str]().union(*fold.ids.values()) - present, sides)


def in_fold(data: Data, table: Table, cases: list[Case]) -> list[Case]:
    """The cases that take part. A published fold need not list them all."""
    if not isinstance(data.folds, Path):
        return cases
    sides = (fold := listing(data, table, cases)).sides
    log.info("%s lists the cases by %s", fold.where, fold.source)
    if fold.absent:
        text = "%s lists %d ids that are not among the cases of %s, such as '%s'."
        log.warning(text, fold.where, len(fold.absent), data.table, min(fold.absent))
    if left := [case for case in cases if not sides[case]]:
        text = "%s does not list %d of %d cases, such as that on line %d. They are left out."
        log.warning(text, fold.where, len(left), len(cases), left[0].line)
    return [case for case in cases if sides[case]]


def sides_of(
    data: Data, table: Table, cases: Sequence[Case], problems: Problems
) -> dict[Case, str]:
    """The side of each of the cases that `in_fold` gives, which have their clusters.

    A cluster on several sides is a problem, or with `data.leaks` goes to the last of them.
    """
    sides = (fold := listing(data, table, cases)).sides
    of_cluster = defaultdict[str, set[str]](set)
    for case in cases:
        of_cluster[case.cluster] |= sides[case]
    chosen = {case: max(of_cluster[case.cluster], key=SIDES.index) for case in cases}
    if not (moved := [case for case in cases if sides[case] != {chosen[case]}]):
        return chosen
    if data.leaks == "hold_out":
        log.info("data.leaks moves %d cases to the held-out side of their patients", len(moved))
        return chosen
    first, cut = moved[0], {case.cluster for case in moved}
    links = [link for case, link, _, _ in sharing(cases) if case.cluster == first.cluster]
    both = " and ".join(sorted(of_cluster[first.cluster], key=SIDES.index))
    problems.add(
        first.line,
        f"{fold.where} has this case's patient in {both}"
        + (f", going by {links[0].source}" if links else "")
        + f". It leaks {len(cut)} patients in all, which would flatter the scores. Add "
        "data.leaks=hold_out, which keeps the held-out patients and gives them all their cases."
        + (
            " To reproduce the published numbers with their leak, add data.patient=false instead."
            if links and all(link.kind == "patient" for link in links)
            else ""
        ),
    )
    return chosen


def possible_sides(data: Data, table: Table, cases: Sequence[Case]) -> list[set[str]]:
    """For each case, the sides that it can have in a run of this fold. It needs no clusters."""
    sides = listing(data, table, cases).sides
    if data.leaks == "hold_out":
        return [set(SIDES[max(map(SIDES.index, sides[case])) :]) for case in cases]
    draws = not any("val" in own for own in sides.values())
    return [
        sides[case] | ({"val"} if draws and "train" in sides[case] else set()) for case in cases
    ]
