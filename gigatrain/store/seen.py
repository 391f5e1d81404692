"""What a run has seen: its training and validation cases, and those of `model.start_from`.

A run stores digests of their identifiers, so the answer outlives its files and the earlier run.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from gigatrain.config.files import load_config
from gigatrain.config.schema import Data
from gigatrain.data.case_table import CaseTable
from gigatrain.data.cases import Case, Identifier, ImageFiles, parts_of
from gigatrain.data.clusters import clustered
from gigatrain.data.guessing import BARCODES
from gigatrain.data.problems import Problems
from gigatrain.data.rows import open_table, read_cases
from gigatrain.data.table import Table, read_table
from gigatrain.errors import Error
from gigatrain.images.identity import Stamp, stamp
from gigatrain.tasks import case_table
from gigatrain.text import read_text

SOURCES = "sources.json"
_BYTES = "the files' bytes"
_NAMED = 3  # things in one message
OTHER_PEOPLE = "If they are other people, give them other ids, or set data.patient=false."


def read_sources(run: Path) -> dict[str, Any] | None:
    """The content of the run's sources.json, if it has one."""
    path = run / SOURCES
    if not path.exists():
        return None
    try:
        stored = json.loads(read_text(path))
        return {
            "files": {name: Stamp(*parts) for name, parts in stored["files"].items()},
            "images": dict(stored["images"]),
            "code": stored["code"],
            "seen": stored.get("seen") and {k: dict(v) for k, v in stored["seen"].items()},
        }
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Error(f"{path} is damaged. Copy the run folder again, or delete that file.") from None


def first_names(names: Sequence[str]) -> str:
    rest = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + rest


def listed(cases: Iterable[Case]) -> str:
    return first_names([f"{case.name} (line {case.line})" for case in cases])


def _digest(key: str) -> str:
    return hashlib.sha256(os.fsencode(key)).hexdigest()[:24]


class Match(NamedTuple):
    """The cases that a run has seen, and those that only have the id of one of its patients."""

    certain: list[Case]
    by_id: list[Case]


@dataclass
class Seen:
    """Digests of the identifiers that a run has seen, by kind and source, as "train" or "val"."""

    digests: dict[str, dict[str, str]] = field(default_factory=dict)
    table: Path | None = None  # the run's own, in which an id can only mean the same patient

    @classmethod
    def of_new_run(cls, start_from: Path | None, cases: Sequence[Case]) -> Self:
        """The record of what a new run will see. The `cases` must have their identifiers."""
        seen = cls.read(start_from)
        seen._add_cases(cases)
        return seen

    @classmethod
    def read(cls, run: Path | None, later: Sequence[Path] = ()) -> Self:
        """What a stored run has seen. `later` are the runs that started from it.

        Ids that its table has been given since count too. If it has stored no digests, they are
        made from what is left of its table and files.
        """
        if run is None or run.resolve() in later:
            return cls()
        sources, path = read_sources(run), run / "config.yaml"
        config = load_config(path) if path.is_file() else None
        table = config.data.table.resolve() if config else None
        stored = sources["seen"] if sources else None
        seen = cls(stored or {})
        if config and (run / "splits.csv").is_file():
            if not stored:
                seen = cls.read(config.model.start_from, [*later, run.resolve()])
            seen._add_cases(_cases_of_run(run, case_table(config), read_files=not stored))
        if sources and not stored:
            for name, split in sources["images"].items():
                seen._add(Identifier("image", _BYTES, sources["files"][name].content, ""), split)
        return replace(seen, table=table)

    def _add(self, identifier: Identifier, split: str) -> None:
        digests = self.digests.setdefault(f"{identifier.kind}: {identifier.source}", {})
        if digests.get(digest := _digest(identifier.key)) != "train":
            digests[digest] = split

    def _add_cases(self, cases: Sequence[Case]) -> None:
        for case in (case for case in cases if case.split != "test"):
            for identifier in (own for own in case.identifiers if own.binding):
                self._add(identifier, case.split)

    def _splits_with(self, identifier: Identifier, own_table: bool) -> Iterator[str | None]:
        digest, name = _digest(identifier.key), f"{identifier.kind}: {identifier.source}"
        if identifier.kind == "patient" and name not in self.digests and not own_table:
            # Another table may have the same ids in a column of another name.
            yield from (d.get(digest) for n, d in self.digests.items() if n.startswith("patient"))
        elif identifier.kind != "group" or own_table:
            yield self.digests.get(name, {}).get(digest)

    def match(self, table: Path, cases: Sequence[Case], splits: Sequence[str]) -> Match:
        """The cases whose cluster was in one of the run's `splits`.

        The cases are of that `table`, and have their identifiers.
        """
        own_table = table.resolve() == self.table
        certain, by_id = set[str](), set[str]()
        for case in cases:
            identifiers = list(case.identifiers)
            if f"image: {_BYTES}" in self.digests:
                contents = filter(None, (stamp(path).content for path in case.paths))
                identifiers += [Identifier("image", _BYTES, content, "") for content in contents]
            for own in identifiers:
                if any(split in splits for split in self._splits_with(own, own_table)):
                    unique = own_table or own.kind == "image" or own.source == BARCODES
                    (certain if unique else by_id).add(case.cluster)
        by_id -= certain
        return Match(*([c for c in cases if c.cluster in found] for found in (certain, by_id)))


def _cases_of_run(run: Path, source: CaseTable, read_files: bool) -> list[Case]:
    """The images of its splits.csv, and their rows too if its table can still be read."""
    data = source.data.with_literal(True)  # so that no row is lost for its label
    data = data.model_copy(update={"boxes": None, "unannotated": "auto"})  # or for its boxes
    columns, listed_cases = source.columns, []
    for row in read_table(run / "splits.csv", ["split"], ["patient"]).rows:
        if row["image"] and row["split"] != "test":
            files = ImageFiles(((run / row["image"]).resolve(),))
            listed_cases.append(Case(row.line, (files,), (), row["patient"], row["split"]))
    run_cases = clustered(data, columns, Table([], []), listed_cases, read_files=read_files)
    splits: Mapping[Path, str] = {case.paths[0]: case.split for case in listed_cases}
    with suppress(Error):
        table = open_table(data, columns)
        parts = parts_of(read_cases(data, columns, Problems(data.table), table=table))
        used = [
            replace(part, split=split)
            for part in parts
            if part.paths and (split := splits.get(part.paths[0].resolve()))
        ]
        run_cases += clustered(data, columns, table, used, read_files=read_files)
    return run_cases


def check_held_out(
    data: Data, run: Path | None, start: Seen, cases: Sequence[Case], problems: Problems
) -> None:
    """Report the held-out cases that the run of `model.start_from` has seen.

    Validation chooses the epoch in both runs, so it may have the same cases in both.
    """
    for split, before in (("val", ["train"]), ("test", ["train", "val"])):
        match = start.match(data.table, [case for case in cases if case.split == split], before)
        fix = "Hold out other cases"
        if data.folds:
            fix = "Start from a run with the same folds, and use its table and train.seed"
        elif split == "val":
            fix = "Validate on other cases, or on none with data.val_fraction: 0"
        for case in match.certain:
            problem = f"{case.name} is in {split}, but model.start_from, {run}, has seen it"
            problems.add(case.line, f"{problem} or its patient. {fix}.")
        for case in match.by_id:
            problem = f"{case.name} is in {split}, but model.start_from, {run}, has seen a patient"
            problems.add(case.line, f"{problem} with its id. {fix}. {OTHER_PEOPLE}")
