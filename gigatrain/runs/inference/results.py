"""A prediction folder: its table, each image's files, and a journal of what they came from."""

import csv
import io
import json
import logging
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import filelock

from gigatrain.errors import Error
from gigatrain.images.identity import Stamp, stamp
from gigatrain.text import as_text, read_text, unwritable, write_csv, write_text

log = logging.getLogger("gigatrain")

Row = dict[str, str]

TABLE = "predictions.csv"
OLD_STAMP = ".source"  # in each image's folder, from releases without a journal
_JOURNAL, _MODEL, _STAGING = ".journal", ".model", ".unfinished"
_OUR_COLUMN = re.compile("(id|image|status|prediction)$|(prob|value|pixels|ml)_")
_STALE = "stale: {}. Predict this image again."


@dataclass(slots=True)
class Entry:
    """One image's result, as a line of the journal. The last line for an image counts."""

    row: Row
    model: str = ""  # a digest of the weights, the code and the settings
    source: dict[str, Any] | None = None  # the options and the files' stamps, once it is complete
    files: dict[str, list[str]] = field(default_factory=dict)  # by name, the digests that are ours
    record: list[float] | None = None  # what a group averages
    case: str = ""  # with a bag or covariates, a digest of all that the case was predicted from


def staging_folder(output: Path, name: str) -> Path:
    """Where an image's files wait until all of them are written."""
    return output / _STAGING / name


def digest(file: Path) -> str:
    return stamp(file, exact=True).content


def read_journal(output: Path) -> tuple[dict[str, Entry], dict[str, Row]]:
    """By image: the entries, and the rows that came after the table was last written."""
    entries: dict[str, Entry] = {}
    unsaved: dict[str, Row] = {}
    with suppress(FileNotFoundError), (output / _JOURNAL).open("rb") as lines:
        for line in lines:
            try:
                given = json.loads(line)
                if given == "saved":
                    unsaved.clear()
                    continue
                entry = Entry(**given)
            except (ValueError, TypeError):  # cut short by a kill, so that image is done again
                continue
            entry.row["id"] = _safe_name(entry.row["id"])
            entries[entry.row["image"]], unsaved[entry.row["image"]] = entry, entry.row
    return entries, unsaved


@contextmanager
def opened(output: Path, weights: str, model: str, names: Sequence[str]) -> Iterator["Results"]:
    """The folder, for this process alone. The system releases the lock however the process ends."""
    table = output / TABLE
    if table.exists() and not (output / _MODEL).is_file():
        raise Error(f"{table} was not written by predict. Choose another folder with --output.")
    try:
        output.mkdir(parents=True, exist_ok=True)
        journal = (output / _JOURNAL).open("ab", buffering=0)
    except OSError as error:
        raise unwritable(output, error) from None
    with journal:
        try:
            if not filelock.lock_descriptor(journal.fileno(), blocking=False):
                log.warning("Waiting for another predict that writes to %s", output)
                filelock.lock_descriptor(journal.fileno())
        except OSError:
            log.warning("%s has no file locks. Run only one predict at a time into it.", output)
        shutil.rmtree(output / _STAGING, ignore_errors=True)
        try:
            yield Results(output, journal, weights, model, names)
        finally:
            shutil.rmtree(output / _STAGING, ignore_errors=True)


class Results:
    """`weights` and `model` are digests. `names` are the files that the model writes."""

    def __init__(
        self, output: Path, journal: io.FileIO, weights: str, model: str, names: Sequence[str]
    ) -> None:
        self.output, self.model, self.names, self._journal = output, model, names, journal
        self._table, self._table_time = output / TABLE, 0
        self.entries, self._unsaved = read_journal(output)
        mark = output / _MODEL
        if not mark.is_file() or read_text(mark) != weights:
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
        self._owners = {row["id"].casefold(): row["image"] for row in known}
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
        self._append("saved")
        write_text(self.output / _MODEL, weights)

    def _read_table(self) -> dict[str, Row]:
        """The table is read back, so that the user's own columns and order are kept."""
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

    def _append(self, value: object) -> None:
        # The line break comes first, so that a line that was cut short spoils no other.
        line = f"\n{json.dumps(value)}".encode()
        try:
            while line:
                line = line[self._journal.write(line) :]
        except OSError as error:
            raise unwritable(self.output / _JOURNAL, error) from None

    def record(self, entry: Entry) -> None:
        self._append({k: v for k in Entry.__slots__ if (v := getattr(entry, k)) or k != "case"})
        image = entry.row["image"]
        self.entries[image], self._unsaved[image] = entry, entry.row

    def mark_stale(self, image: str, cause: str) -> None:
        """Withdraw an image's result. Its files stay, and are still known to be ours."""
        entry = self.entries[image]
        row = entry.row | {"status": _STALE.format(cause)}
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
        self._append("saved")

    def owns_id(self, image: str, name: str) -> bool:
        """Earlier releases could give two images one id."""
        return self._owners.get(name.casefold(), image) == image

    def _foreign(self, name: str, files: Sequence[str], ours: dict[str, list[str]]) -> list[Path]:
        paths = (self.output / name / file for file in files)
        return [p for p in paths if os.path.lexists(p) and digest(p) not in ours.get(p.name, ())]

    def id_for(self, image: str, path: Path, writes_files: bool) -> str:
        """The image's earlier id, unless that would put a file of the user's at risk."""
        if entry := self.entries.get(image):
            name = entry.row["id"]
            if not writes_files or not (foreign := self._foreign(name, self.names, entry.files)):
                return name
            name = self._new_id(path)
            log.warning(
                "%s was edited, or not written by predict, so its folder is left as it is. "
                "The new results go to %s.",
                foreign[0],
                self.output / name,
            )
            return name
        return self._new_id(path)

    def _new_id(self, path: Path) -> str:
        """The file's name, numbered if that is in use: names repeat across folders."""
        stem = _safe_name(path.absolute().stem.removesuffix(".ome").removesuffix(".nii"))
        while True:
            self._numbers[stem.casefold()] += 1
            number = self._numbers[stem.casefold()]
            name = stem if number == 1 else f"{stem}-{number}"
            if name.casefold() not in self._taken and self._is_free(name, path):
                self._taken.add(name.casefold())
                return name

    def _is_free(self, name: str, image: Path) -> bool:
        """A folder with files in it is another patient's, unless the image itself is there."""
        folder = self.output / name
        if not folder.is_dir():
            return not os.path.lexists(folder)
        if folder.resolve() == image.absolute().parent.resolve():
            return not any(os.path.lexists(folder / file) for file in self.names)
        return not any(folder.glob("*"))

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
        folder, staged = self.output / name, staging_folder(self.output, name)
        old = before.files if before and before.row["id"] == name else {}
        if foreign := self._foreign(name, list(entry.files), old):
            status = f"failed: {foreign[0]} was not written by predict. Predict this image again."
            entry = Entry(_status_row(entry.row, status), files=old)
        elif old or entry.files:
            # If the process is killed from here on, files of both results are known to be ours.
            both = {k: old.get(k, []) + entry.files.get(k, []) for k in old | entry.files}
            row = _status_row(entry.row, _STALE.format("predict was interrupted"))
            self.record(replace(entry, row=row, source=None, files=both))
            try:
                for file, digests in old.items():
                    if digest(folder / file) in digests:
                        (folder / file).unlink()
                (folder / OLD_STAMP).unlink(missing_ok=True)
                for file in entry.files:
                    folder.mkdir(exist_ok=True)
                    shutil.move(staged / file, folder / file)
            except OSError as error:
                raise unwritable(folder, error) from None
        shutil.rmtree(staged, ignore_errors=True)
        self.record(entry)
        return entry


def _status_row(row: Row, status: str) -> Row:
    return {"id": row["id"], "image": row["image"], "status": status, "prediction": ""}


def _safe_name(name: str) -> str:
    return re.sub(r"[^\w.()+ -]", "_", name).strip(". ").lstrip("+-") or "image"
