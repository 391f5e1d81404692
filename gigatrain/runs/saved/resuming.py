"""What a run decided when it began, and takes from its checkpoint when it is resumed."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from gigatrain.config.files import keys, portable_settings
from gigatrain.config.schema import Config
from gigatrain.data.cases import Case
from gigatrain.data.dataset import Dataset
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.data.splits import possible_splits
from gigatrain.data.table import Table
from gigatrain.errors import Error
from gigatrain.runs.saved.cases import case_digests, joint_digest, read_stored_cases
from gigatrain.runs.study.network import Network
from gigatrain.runs.study.study import Study
from gigatrain.tasks import Task, find_task

# These may change when a run is resumed. `data.where` may list patients, and so is not stored: all
# that it does shows in the cases.
_MAY_CHANGE = """output memory. data.table data.where model.partial_weights
train.epochs train.patience train.hours train.tensorboard train.checkpoint_minutes train.logger"""
_NAMED = 10  # changes in one message


def _fixed_settings(config: Config) -> dict[str, Any]:
    """The keys that must stay as they are. The run's folder and its data may move."""
    settings: dict[str, Any] = {}
    for section, values in portable_settings(config, config.data.table.parent).items():
        pairs = values.items() if isinstance(values, dict) else [("", values)]
        settings |= {f"{section}.{key}".rstrip("."): value for key, value in pairs}
    free = tuple(_MAY_CHANGE.split())
    return json.loads(json.dumps({k: v for k, v in settings.items() if not k.startswith(free)}))


def _pretrained(network: Network) -> dict[str, str] | None:
    """The checksums of the weights that the checkpoint leaves out."""
    return network.frozen.files.sha256 if network.frozen else None


def decisions(
    config: Config, cases: Sequence[Case], digests: Sequence[str], study: Study, network: Network
) -> dict[str, Any]:
    """What every checkpoint of a run stores, for `Resumed` to read. `digests` are the cases'."""
    return {
        "settings": _fixed_settings(config),
        "cases": joint_digest(digests),
        "literal_table": config.data.literal,
        "splits": [case.split for case in cases],
        "preprocessing": study.preprocessing.model_dump(mode="json"),
        "task": study.task.model_dump(mode="json"),
        "pretrained": _pretrained(network),
    }


def _without_blanks(value: Any) -> Any:
    """A mapping without its blank entries, which an earlier release may have lacked."""
    if not isinstance(value, dict):
        return value
    return {key: part for key, part in value.items() if part is not None}


class Resumed:
    """A run that goes on from a checkpoint. Its methods raise if something has changed."""

    def __init__(self, run: Path, notes: dict[str, Any]) -> None:
        self.run, self._notes = run, notes
        self.literal_table: bool = notes.get("literal_table", True)
        self._digests, self.best = read_stored_cases(run)

    def _refuse(self, changes: Sequence[str]) -> None:
        if changes:
            raise Error(
                f"{self.run} holds a run with other settings or data:\n  "
                + "\n  ".join(changes[:_NAMED])
                + f"\nUndo that to go on with it, or start another, as in output={self.run}-2."
            )

    def config(self, config: Config) -> Config:
        """The config, with the run's own way to read tables, and by default its BatchNorm mode."""
        stored = self._notes["settings"]
        batchnorm = config.model.batchnorm or stored["model.batchnorm"]
        model = config.model.model_copy(update={"batchnorm": batchnorm})
        config, fields, changes = config.model_copy(update={"model": model}), keys(), []
        for key, value in _fixed_settings(config).items():
            # A key that an earlier release lacked had its default.
            before = stored[key] if key in stored else to_jsonable_python(fields[key].default)
            if _without_blanks(before) != _without_blanks(value):
                changes.append(f"{key} was {before!r}, and is {value!r}")
        self._refuse(changes)
        return config.with_literal_table(self.literal_table)

    def with_splits(self, given: Sequence[Case], config: Config, table: Table) -> list[Case]:
        """The cases on their stored sides. `given` are the cases as the table has them."""
        data = config.data
        splits, moved = self._splits(given, data.table), []
        for case, split, now in zip(
            given, splits, possible_splits(data, table, given), strict=True
        ):
            if split not in now:
                change = f"was in {split}, and is in {' or '.join(sorted(now))}"
                moved.append(f"{data.table}, line {case.line}: the case {change}")
        self._refuse(moved)
        return [replace(case, split=split) for case, split in zip(given, splits, strict=True)]

    def _splits(self, given: Sequence[Case], table: Path) -> list[str]:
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

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing.model_validate(self._notes["preprocessing"])

    def task(self, config: Config, dataset: Dataset) -> Task:
        """The stored task, with its loss."""
        stored = find_task(config.task).model_validate(self._task_fields(config, dataset))
        return stored.model_copy().for_training(config, dataset).model_copy(update=dict(stored))

    def _task_fields(self, config: Config, dataset: Dataset) -> dict[str, Any]:
        return self._notes["task"]

    def check_pretrained(self, network: Network) -> None:
        if (stored := self._notes["pretrained"]) and stored != _pretrained(network):
            self._refuse([f"the pretrained weights were {stored}, and are {_pretrained(network)}"])
