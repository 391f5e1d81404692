"""The folder of a run of several folds: its ordinary runs, and their scores of held-out cases."""

import hashlib
import json
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gigatrain.config.files import relative
from gigatrain.config.schema import Config
from gigatrain.data.cases import Case
from gigatrain.errors import Error
from gigatrain.images.identity import stamp
from gigatrain.models.factories import code_digest
from gigatrain.runs.saved import folder
from gigatrain.runs.saved.folder import FOLDS
from gigatrain.text import read_text, write_text

_HELD_OUT = "held_out.json"  # in each fold's run


def has_folds(run: Path) -> bool:
    return (run / FOLDS).is_file()


def fold_folder(run: Path, number: int) -> Path:
    return run / f"fold{number}"


def check_usable(run: Path) -> None:
    if run.is_file():
        raise Error(f"{run} is a file. Set output to a folder.")
    # Folds may have been trained beforehand, each by a job of its own.
    others = [path for path in run.glob("[!.]*") if not re.fullmatch(r"fold\d+", path.name)]
    if others and not has_folds(run):
        what = "a run of one model" if (run / folder.CARD).exists() else "other files"
        raise Error(f"{run} already holds {what}. Choose another folder, as in output={run}-2.")


def mark(run: Path, count: int, finished: bool) -> None:
    write_text(run / FOLDS, json.dumps({"folds": count, "finished": finished}) + "\n")


def _finished_folds(run: Path) -> list[Path]:
    try:
        found = json.loads(read_text(run / FOLDS))
        members, finished = [fold_folder(run, k) for k in range(found["folds"])], found["finished"]
    except (ValueError, KeyError, TypeError):
        raise Error(f"{run / FOLDS} is damaged. Copy the run folder again.") from None
    if not finished:
        raise Error(
            f"{run} has folds that are not finished. Go on with the same fit command, or name a "
            f"single fold, such as {members[0]}."
        )
    return members


def members_of(runs: Sequence[Path]) -> list[Path]:
    """The ordinary runs that `runs` stand for. Raises if one has no model."""
    members = [m for run in runs for m in (_finished_folds(run) if has_folds(run) else [run])]
    for member in members:
        folder.read_card(member)
    return members


def only_run(parent: Path = Path("runs")) -> Path:
    found = [path.parents[1] for path in parent.glob(f"*/{folder.CARD}")]
    found = sorted(found + [path.parent for path in parent.glob(f"*/{FOLDS}")])
    if len(found) == 1:
        return found[0]
    if not found:
        raise Error(
            f"There is no trained run under {parent}/. Name one with --model, or run fit first."
        )
    raise Error(
        "There are several runs. Choose one:" + "".join(f"\n  --model {run}" for run in found)
    )


def case_key(case: Case, table: Path) -> str:
    """Names a case wherever its table and its files move together."""
    return ", ".join(relative(path, table.parent) for path in case.paths)


class HeldOut(NamedTuple):
    """A fold's scores of the cases that it held out."""

    keys: list[str]  # from `case_key`
    records: list[np.ndarray]
    inputs: str = ""  # from `inputs_digest`


def inputs_digest(config: Config, cases: Sequence[Case]) -> str:
    """A digest of all that a fold's scores of these cases depend on, besides its weights."""
    code = code_digest(config.model.name) if config.model.is_factory else ""
    parts: list[object] = [version("gigatrain"), code, read_text(config.output / folder.CARD)]
    for case in cases:
        files = (pair for image in case.images for pair in image.by_role())
        stamps = [stamp(path, exact=role in ("mask", "foreground")) for role, path in files]
        states = [(each.content, each.modified) for each in stamps]
        parts.append([case_key(case, config.data.table), case.labels, case.covariates, states])
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def write_held_out(fold: Path, held_out: HeldOut) -> None:
    cases = list(zip(held_out.keys, (record.tolist() for record in held_out.records), strict=True))
    found = {"weights": folder.fingerprint(fold), "inputs": held_out.inputs, "cases": cases}
    write_text(fold / _HELD_OUT, json.dumps(found) + "\n")


def read_held_out(fold: Path) -> HeldOut | None:
    """None unless the scores are of the fold's present model."""
    path = fold / _HELD_OUT
    if not path.is_file():
        return None
    try:
        found = json.loads(read_text(path))
        keys, records = [key for key, _ in found["cases"]], [np.array(r) for _, r in found["cases"]]
        current = found["weights"] == folder.fingerprint(fold)
        return HeldOut(keys, records, found.get("inputs", "")) if current else None
    except (ValueError, KeyError, TypeError):
        raise Error(f"{path} is damaged. Delete it, and run the same fit command.") from None


def held_out_keys(fold: Path) -> list[str]:
    if (held_out := read_held_out(fold)) is None:
        raise Error(f"{fold} has not scored its fold. Go on with the fit command of {fold.parent}.")
    return held_out.keys
