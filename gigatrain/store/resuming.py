"""What a run decided when it began, and takes from its checkpoint when it is resumed."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from gigatrain.config.keys import keys, why_idle
from gigatrain.config.resolve import resolve
from gigatrain.config.schema import Config, Data
from gigatrain.config.spec import RunSpec
from gigatrain.data.cases import Case
from gigatrain.data.dataset import Dataset
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.data.splits import possible_splits
from gigatrain.data.table import Table
from gigatrain.errors import Error
from gigatrain.store import migrate
from gigatrain.store.cases import Validated, case_digests, joint_digest, read_stored_cases
from gigatrain.store.run import CARD, Run
from gigatrain.tasks import TASKS, Task
from gigatrain.tasks.network import Network

# These may change when a run is resumed, and so may `train.epochs`, which is stored all the same.
# `data.where` may list patients, and so is not stored: all that it does shows in the cases.
_MAY_CHANGE = """output memory. data.table data.where model.partial_weights
train.patience train.hours train.tensorboard train.checkpoint_minutes train.logger"""
_NAMED = 10  # changes in one message


def _fixed_values(spec: RunSpec) -> dict[str, Any]:
    """The values that must stay as they are. The run's folder and its data may move."""
    free = tuple(_MAY_CHANGE.split())
    return {key: value for key, value in spec.values().items() if not key.startswith(free)}


def _is_idle(key: str, spec: RunSpec) -> bool:
    return key in keys() and why_idle(key, spec) is not None


def _pretrained(network: Network) -> dict[str, str] | None:
    """The checksums of the weights that the checkpoint leaves out."""
    return network.frozen.files.sha256 if network.frozen else None


def decisions(
    spec: RunSpec, cases: Sequence[Case], task: Task, network: Network, before: "Resumed | None"
) -> dict[str, Any]:
    """The decisions that every checkpoint of a run stores, for `Resumed` to read."""
    values = _fixed_values(spec)
    return {
        "spec": values,
        "defaults": sorted((values.keys() - spec.given) | (before.defaults if before else set())),
        "cases": joint_digest(case_digests(cases, spec.data.table.parent)),
        "literal_table": spec.data.literal,
        "idle_mask": before and before.idle_mask,
        "splits": [case.split for case in cases],
        "preprocessing": network.preprocessing.model_dump(mode="json"),
        "classes": task.classes,
        "task": task.stored(),
        "pretrained": _pretrained(network),
    }


class Resumed:
    """A run that goes on from a checkpoint. Its methods raise if something has changed."""

    def __init__(self, run: Path, notes: dict[str, Any]) -> None:
        self.run, self._notes = run, migrate.notes(notes)
        self.literal_table: bool = self._notes["literal_table"]
        self.idle_mask: str | None = self._notes.get("idle_mask")  # a data.mask that it never read
        self.defaults: set[str] = set(self._notes["defaults"])  # the keys that were not given
        self.preprocessing = Preprocessing.model_validate(self._notes["preprocessing"])
        self._digests, self._best = read_stored_cases(run)

    def _refuse(self, changes: Sequence[str]) -> None:
        if changes:
            raise Error(
                f"{self.run} holds a run with other settings or data:\n  "
                + "\n  ".join(changes[:_NAMED])
                + f"\nUndo that to resume it, or start another, as in output={self.run}-2."
            )

    def spec(self, config: Config, free: Collection[str] = ()) -> RunSpec:
        """The config's spec. A key that was never given keeps the default that it got at first.

        The keys in `free` may differ from the stored ones.
        """
        if config.data.mask == self.idle_mask:
            config = config.model_copy(
                update={"data": config.data.model_copy(update={"mask": None})}
            )
        spec = resolve(config.with_literal_table(self.literal_table), self.preprocessing.summary)
        stored, kept, changes = self._notes["spec"], {}, []
        for key, value in _fixed_values(spec).items():
            if key.startswith("data.augment.") and key not in stored:
                continue  # augmentation was off, which `data.augment` itself shows
            # A key that is newer than the run had its fixed default.
            before = stored[key] if key in stored else to_jsonable_python(keys()[key].default)
            if before == value or key in free or (key == "train.epochs" and key in config.given):
                continue
            if key not in config.given and (
                key in self.defaults | {"train.epochs"} or key not in stored or _is_idle(key, spec)
            ):
                kept[key] = before
            else:
                changes.append(f"{key} was {before!r}, and is {value!r}")
        self._refuse(changes)
        return spec.with_values(kept)

    def with_splits(self, given: Sequence[Case], data: Data, table: Table) -> list[Case]:
        """The cases on their stored sides. `given` are the cases as the table has them."""
        splits, moved = self._splits(given, data.table), []
        allowed = possible_splits(data, table, given)
        for case, split, now in zip(given, splits, allowed, strict=True):
            if split not in now:
                change = f"was in {split}, and is in {' or '.join(sorted(now))}"
                moved.append(f"{data.table}, line {case.line}: the case {change}")
        self._refuse(moved)
        return [replace(case, split=split) for case, split in zip(given, splits, strict=True)]

    def _splits(self, given: Sequence[Case], table: Path) -> list[str]:
        if described := migrate.described_cases(self._notes, given, table.parent):
            self._refuse_cases(given, described.now, described.before, table)
            return described.splits
        digests, stored = case_digests(given, table.parent), self._notes["cases"]
        if joint_digest(digests) != stored:
            if joint_digest(self._digests) != stored:
                self._refuse([f"the cases of {table} have changed"])
            self._refuse_cases(given, digests, self._digests, table)
        return self._notes["splits"]

    def _refuse_cases(
        self, given: Sequence[Case], now: Sequence[str], before: Sequence[str], table: Path
    ) -> None:
        """Name the rows that differ. `now` and `before` have a text for each case."""
        known = set(before)
        new = [case for case, text in zip(given, now, strict=True) if text not in known]
        self._refuse([f"{table}, line {case.line}: the case is new or has changed" for case in new])
        for case, text, earlier in zip(given, now, before, strict=False):
            if text != earlier:
                self._refuse([f"{table}, line {case.line}: a case has gone from here, or moved"])
        if len(now) != len(before):
            self._refuse([f"{table} had {len(before)} cases, and has {len(now)}"])

    def task(self, spec: RunSpec, dataset: Dataset) -> Task:
        kind = TASKS[spec.task]

        def found_again() -> dict[str, Any]:
            if (self.run / CARD).exists():
                return Run(self.run).card.targets
            return kind.from_data(spec, dataset, self.preprocessing).stored()

        fields = migrate.resumed_task(self._notes, spec.task, found_again)
        return kind.restore(spec.task, self._notes["classes"], fields)

    def best(self, task: Task) -> Validated:
        """The losses and records of the best epoch so far."""
        stored = migrate.best_records(self._notes, self._best, task)
        return [(loss, task.record_type.from_json(record)) for loss, record in stored]

    def check_pretrained(self, network: Network) -> None:
        if (stored := self._notes["pretrained"]) and stored != _pretrained(network):
            self._refuse([f"the pretrained weights were {stored}, and are {_pretrained(network)}"])
