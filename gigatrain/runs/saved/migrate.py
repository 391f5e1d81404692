"""Reads the checkpoints of format 1.

Its model cards need no code: the default of a field that a card lacks means what format 1 did.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pydantic

from gigatrain.config.files import relative
from gigatrain.config.schema import Config
from gigatrain.data.cases import Case
from gigatrain.data.cells import LITERAL_MISSING
from gigatrain.data.dataset import Dataset
from gigatrain.runs.saved import folder
from gigatrain.runs.saved.resuming import Resumed
from gigatrain.tasks import find_task

# The fields of its tasks, their targets and their covariates. Thresholds belong to one epoch's
# model, and not to the task that is trained.
_TASK_FIELDS = """classes bags covariates name categories mean std multilabel grades ends baseline
numbers outside regions kind channels dtype limits targets task labels logits scores"""


def resumed(run: Path, notes: dict[str, Any]) -> Resumed:
    """The run whose checkpoint, of any format, has these notes."""
    return _Format1(run, notes) if notes["format"] == 1 else Resumed(run, notes)


class _Format1(Resumed):
    """One mapping, the identity, had the settings, the preprocessing and a text for each case."""

    def __init__(self, run: Path, notes: dict[str, Any]) -> None:
        identity = notes["identity"]
        parts = ((*key.partition("."), value) for key, value in identity.items())
        converted = {
            "settings": identity,
            "preprocessing": {key: v for start, _, key, v in parts if start == "preprocessing"},
            "pretrained": identity.get("pretrained weights"),
        }
        super().__init__(run, converted)
        self._texts = [text for key, text in identity.items() if key.startswith("case ")]
        self.best = notes["best"]

    def _splits(self, given: Sequence[Case], table: Path) -> list[str]:
        """A text cannot be taken apart, since a label may be `test`. So each split is tried."""
        known, splits, texts = set(self._texts), [], []
        for case in given:
            each = {
                _case_text(replace(case, split=split), table.parent): split
                for split in ("train", "val", "test")
            }
            texts.append(text := next((text for text in each if text in known), ""))
            splits.append(each.get(text, ""))
        self._refuse_cases(given, texts, self._texts, table)
        return splits

    def _task_fields(self, config: Config, dataset: Dataset) -> dict[str, Any]:
        """Only the card had the task, and a run has no card before its first epoch ends."""
        if (self.run / folder.CARD).exists():
            task = folder.read_card(self.run).make_task()
        else:
            task = find_task(config.task).of(config, dataset, self.preprocessing)
            task = task.for_training(config, dataset)
        return _earlier_fields(task) | {"classes": self._notes["settings"]["classes"]}


def _earlier_fields(value: Any) -> Any:
    """Plain values without the later fields, so that those take their defaults."""
    if isinstance(value, pydantic.BaseModel):
        return {name: _earlier_fields(v) for name, v in value if name in _TASK_FIELDS.split()}
    return list(map(_earlier_fields, value)) if isinstance(value, list) else value


def _case_text(case: Case, table_folder: Path) -> str:
    if len(case.images) > 1:
        return " + ".join(_case_text(part, table_folder) for part in case.parts)
    image = case.only_image
    parts = [
        *(*image.paths, case.labels, case.patient, case.split),
        *(image.mask, image.target, image.foreground),
        *(case.group, image.source_spacing, image.orientation),
        *(case.bag, tuple("" if c.casefold() in LITERAL_MISSING else c for c in case.covariates)),
    ]
    named = (relative(p, table_folder) if isinstance(p, Path) else p for p in parts)
    return ", ".join(";".join(map(str, p)) if isinstance(p, tuple) else str(p) for p in named if p)
