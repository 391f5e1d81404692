"""A prediction folder: each image's files, and the table that is written from the manifest."""

import csv
import io
import logging
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from gigatrain.errors import Error
from gigatrain.images.identity import Stamp
from gigatrain.infer.provenance import Source
from gigatrain.store.outputs import OutputFolder
from gigatrain.text import as_text, read_text, write_csv

log = logging.getLogger("gigatrain")

Row = dict[str, str]
TABLE = "predictions.csv"
_STAGING = ".unfinished"
_OUR_COLUMN = re.compile("(id|image|status|prediction)$|(prob|value|pixels|ml)_")
_STALE = "stale: {}. Predict this image again."


@dataclass(slots=True)
class Entry:
    """One image's result, as a note in the manifest. The last one for an image counts."""

    row: Row
    model: str = ""  # a digest of the weights, the code and the settings
    source: Source | None = None  # set once the result is complete
    files: list[str] = field(default_factory=list)  # in the folder that is named by its id
    record: dict[str, Any] | None = None  # what a group averages
    case: str = ""  # with a bag or covariates, a digest of all that the case was predicted from

    @property
    def paths(self) -> list[str]:
        return [f"{self.row['id']}/{Path(name).name}" for name in self.files]


def staging_folder(output: Path, name: str) -> Path:
    """The folder where an image's files wait until all of them are written."""
    return output / _STAGING / name


def _entries(folder: OutputFolder) -> tuple[dict[str, Entry], dict[str, Row]]:
    """By image: the entries, and the rows that came after the table was last written."""
    entries: dict[str, Entry] = {}
    unsaved: dict[str, Row] = {}
    for note in folder.notes:
        if "row" in note:
            entry = Entry(**note)
            entry.row["id"] = _safe_name(entry.row["id"])
            entries[entry.row["image"]], unsaved[entry.row["image"]] = entry, entry.row
        elif "saved" in note:
            unsaved.clear()
    return entries, unsaved


def written_files(output: Path) -> set[Path]:
    """The files of the results in a folder."""
    entries = _entries(OutputFolder(output, "predict"))[0].values()
    return {output / path for entry in entries for path in entry.paths}


@contextmanager
def opened(output: Path, weights: str, model: str) -> Iterator["Predictions"]:
    """Open the prediction folder, locked for this process."""
    folder = OutputFolder(output, "predict")
    if (output / TABLE).exists() and not any("weights" in note for note in folder.notes):
        raise Error(
            f"{output / TABLE} was not written by this release of predict. Choose another folder "
            "with --output."
        )
    with folder.exclusive(announce=True):
        shutil.rmtree(output / _STAGING, ignore_errors=True)
        try:
            yield Predictions(folder, weights, model)
        finally:
            shutil.rmtree(output / _STAGING, ignore_errors=True)


class Predictions:
    def __init__(self, folder: OutputFolder, weights: str, model: str) -> None:
        """Read the folder. `weights` is a digest of the weights, `model` of all that predicts."""
        self.folder, self.output, self.model = folder, folder.path, model
        self._table, self._table_time = folder.path / TABLE, 0
        self.entries, self._unsaved = _entries(folder)
        if [note["weights"] for note in folder.notes if "weights" in note][-1:] != [weights]:
            self._change_model(weights)
        self.rows = self._read_table()
        self._merge()
        for image, row in self.rows.items():
            entry = self.entries.get(image)
            if row["status"] == "ok" and entry and entry.source and entry.model != model:
                cause = "the model's code or settings have changed"
                self._unsaved[image] = row | {"status": _STALE.format(cause)}
        known = [*self.rows.values(), *(entry.row for entry in self.entries.values())]
        self._taken = {row["id"].casefold() for row in known} | {TABLE}
        self._numbers: Counter[str] = Counter()

    def _change_model(self, weights: str) -> None:
        if self._table.exists():
            raise Error(
                f"{self._table} is from another model. Choose another folder with --output."
            )
        if any(entry.files for entry in self.entries.values()):
            log.warning(
                "%s holds files from another model. Only the folders that %s lists are this one's.",
                self.output,
                TABLE,
            )
        self._unsaved.clear()
        self.folder.note({"saved": True, "weights": weights})

    def _read_table(self) -> dict[str, Row]:
        """Read the table back, so that the user's own columns and order are kept."""
        if not self._table.exists():
            return {}
        self._table_time = self._table.stat().st_mtime_ns
        reader = csv.DictReader(io.StringIO(read_text(self._table)), strict=True)
        with suppress(csv.Error):
            rows = list(reader)
            columns = set(reader.fieldnames or ())
            if {"id", "image", "status"} <= columns and not any(None in row for row in rows):
                rows = [{as_text(k): as_text(v or "") for k, v in row.items()} for row in rows]
                by_image = {row["image"]: row | {"id": _safe_name(row["id"])} for row in rows}
                if len(by_image) == len(rows):
                    return by_image
        raise Error(
            f"{self._table} has been edited. Move it away, or choose another folder with --output."
        )

    def _merge(self) -> None:
        for image, row in self._unsaved.items():
            before = self.rows.get(image, {})
            theirs = {k: v for k, v in before.items() if k not in row and not _OUR_COLUMN.match(k)}
            self.rows[image] = row | theirs

    def record(self, entry: Entry) -> None:
        self.folder.note(asdict(entry))
        image = entry.row["image"]
        self.entries[image], self._unsaved[image] = entry, entry.row

    def has_files(self, entry: Entry) -> bool:
        paths = [self.output / path for path in entry.paths]
        return bool(paths) and all(path.is_file() and path.stat().st_size for path in paths)

    def withdraw_changed_bags(self, bags: Mapping[str, str]) -> None:
        """Mark as stale the other images whose result is that of a bag with other members now.

        `bags` has the bag of each image that is given. A bag has changed if it is given without one
        of its images, or if one of its images is given in another bag or alone.
        """
        names = set(bags.values()) - {""}
        cases = {entry.case for image in bags if (entry := self.entries.get(image))} - {""}
        for image, entry in list(self.entries.items()):
            if (
                image not in bags
                and entry.source
                and (entry.row.get("bag") in names or entry.case in cases)
            ):
                row = entry.row | {"status": _STALE.format("its bag has changed")}
                self.record(replace(entry, row=row, source=None))

    def restore_row(self, image: str) -> None:
        """Put back the row of a finished result, in case the table has lost it."""
        row = self.entries[image].row
        if self._unsaved.get(image, self.rows.get(image, {})).get("status") != "ok":
            self._unsaved[image] = row

    def save(self) -> None:
        if not self._unsaved:
            return
        if self._table.exists() and self._table.stat().st_mtime_ns != self._table_time:
            self.rows = self._read_table()  # edited while this ran
        self._merge()
        write_csv(self._table, self.rows.values())
        self._table_time = self._table.stat().st_mtime_ns
        self._unsaved.clear()
        self.folder.note({"saved": True})

    def id_for(self, image: str, path: Path, name: str) -> str:
        """The image's earlier id, or else a new one: `name` if there is one, or the file's."""
        if entry := self.entries.get(image):
            return entry.row["id"]
        return self._new_id(_safe_name(name) if name else _stem(path), path.absolute().parent)

    def _new_id(self, stem: str, home: Path | None = None) -> str:
        """`stem`, numbered if it is in use: names repeat across folders.

        A folder with files in it is another patient's, unless it is the image's own `home`.
        """
        while True:
            self._numbers[stem.casefold()] += 1
            number = self._numbers[stem.casefold()]
            name = stem if number == 1 else f"{stem}-{number}"
            folder = self.output / name
            is_home = home is not None and folder.resolve() == home.resolve()
            is_free = is_home or not (
                any(folder.glob("*")) if folder.is_dir() else os.path.lexists(folder)
            )
            if is_free and name.casefold() not in self._taken:
                self._taken.add(name.casefold())
                return name

    def fail(self, entry: Entry) -> None:
        """Record a failure. An earlier result is removed only if its image has changed."""
        image = entry.row["image"]
        before = self.entries.get(image)
        if before is None or before.row["id"] != entry.row["id"]:
            self.record(Entry(entry.row))
            return
        states = [Stamp(*e.source["image"]).content for e in (before, entry) if e.source]
        if len(set(states) - {""}) == 2:
            self.commit(Entry(entry.row))
        else:
            self._unsaved[image] = entry.row

    def commit(self, entry: Entry) -> Entry:
        """Move an image's new files into its folder, in place of all that we wrote there before."""
        name, before = entry.row["id"], self.entries.get(entry.row["image"])
        staged, old = staging_folder(self.output, name), before.paths if before else []
        at_risk = [*old, *entry.paths] if entry.files else []
        if foreign := [path for path in at_risk if not self.folder.is_free(path)]:
            stem = _stem(self.output / entry.row["image"])
            stem = stem if name.rpartition("-")[0] == stem else name  # so not numbered twice
            entry, old = replace(entry, row=entry.row | {"id": self._new_id(stem)}), []
            log.warning(
                "%s was edited, or not written by predict, so its folder is left as it is. "
                "The new results go to %s.",
                self.output / foreign[0],
                self.output / entry.row["id"],
            )
        if old or entry.files:
            # If the process is killed from here on, files of both results are known to be ours.
            both = sorted({*(Path(path).name for path in old), *entry.files})
            row = _status_row(entry.row, _STALE.format("predict was interrupted"))
            self.record(replace(entry, row=row, source=None, files=both))
            self.folder.remove(old)
            for file, path in zip(entry.files, entry.paths, strict=True):
                self.folder.move_in(path, staged / file)
        shutil.rmtree(staged, ignore_errors=True)
        self.record(entry)
        return entry


def _status_row(row: Row, status: str) -> Row:
    return {"id": row["id"], "image": row["image"], "status": status, "prediction": ""}


def _stem(image: Path) -> str:
    return _safe_name(image.absolute().stem.removesuffix(".ome").removesuffix(".nii"))


def _safe_name(name: str) -> str:
    return re.sub(r"[^\w.()+ -]", "_", name).strip(". ").lstrip("+-") or "image"
