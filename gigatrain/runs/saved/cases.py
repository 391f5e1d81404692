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

from gigatrain.config.files import relative
from gigatrain.data.cases import Case
from gigatrain.errors import Error
from gigatrain.text import read_text, write_text

CASES = "cases.json"
Scored = list[tuple[float, Any]]  # each validation case's loss and record


class StoredCases(NamedTuple):
    digests: list[str]
    best: Scored  # of the best epoch


def case_digests(cases: Sequence[Case], folder: Path) -> list[str]:
    """A digest of all that the table says of each case, except its split.

    Files are named from the table's `folder`, so that they can move with it.
    """

    def digest(case: Case) -> str:
        images = [
            (i.paths, i.mask, i.target, i.foreground, i.source_spacing, i.orientation)
            for i in case.images
        ]
        facts = images, case.labels, case.patient, case.group, case.bag, case.covariates
        return joint_digest([json.dumps(facts, default=lambda path: relative(path, folder))])

    return list(map(digest, cases))


def joint_digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:32]


def write_cases(run: Path, stored: StoredCases) -> None:
    write_text(run / CASES, json.dumps(stored._asdict()) + "\n")


def read_stored_cases(run: Path) -> StoredCases:
    """Both lists are empty if the file is missing. The run can still be resumed."""
    path = run / CASES
    if not path.exists():
        return StoredCases([], [])
    try:
        return StoredCases(**json.loads(read_text(path)))
    except (ValueError, TypeError):
        raise Error(f"{path} is damaged. Copy the run folder again, or delete that file.") from None
