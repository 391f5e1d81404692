"""What a run keeps of its single cases, in cases.json and never in the checkpoint.

Checkpoints are passed around. An id, a label and an age have so few values that anyone could find
them from a digest of one case by trying them all, whatever its salt. So the checkpoint has one
digest of all cases together, and the digest of each lies beside splits.csv, which names them
anyway. The same goes for a case's loss and prediction, which together give away its label.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gigatrain.data.cases import Case
from gigatrain.errors import Error
from gigatrain.tasks.records import Record
from gigatrain.text import read_text, relative, write_text

CASES = "cases.json"
Validated = list[tuple[float, Record]]  # each validation case's loss and record


class StoredCases(NamedTuple):
    digests: list[str]
    best: list[tuple[float, Any]]  # the best epoch's `Validated`, with the records as JSON


def case_digests(cases: Sequence[Case], folder: Path) -> list[str]:
    """A digest of all that the table says of each case, except its split.

    Files are named from the table's `folder`, so that they can move with it.
    """

    def digest(case: Case) -> str:
        images = [
            (
                i.paths,
                i.mask,
                i.target,
                i.foreground,
                i.source_spacing,
                i.orientation,
                *i.class_masks,
                *([i.boxes.digest] if i.boxes else ()),
            )
            for i in case.images
        ]
        facts = images, case.labels, case.patient, case.group, case.bag, case.covariates
        return joint_digest([json.dumps(facts, default=lambda path: relative(path, folder))])

    return list(map(digest, cases))


def joint_digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:32]


def write_cases(run: Path, digests: list[str], best: Validated) -> None:
    stored = StoredCases(digests, [(loss, record.as_json()) for loss, record in best])
    write_text(run / CASES, json.dumps(stored._asdict()) + "\n")


def read_stored_cases(run: Path) -> StoredCases:
    """Read cases.json. If it is missing, both lists are empty and the run can still resume."""
    path = run / CASES
    if not path.exists():
        return StoredCases([], [])
    try:
        return StoredCases(**json.loads(read_text(path)))
    except (ValueError, TypeError):
        raise Error(f"{path} is damaged. Copy the run folder again, or delete that file.") from None
