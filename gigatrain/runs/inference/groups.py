"""groups.csv in a prediction folder: a row for each group of `data.score_by`."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gigatrain.errors import Error
from gigatrain.runs.inference.results import Results
from gigatrain.runs.saved.own_files import OwnFiles
from gigatrain.tasks.base.heatmaps import PooledPredictor
from gigatrain.tasks.base.prediction import Predictor, table_cells
from gigatrain.text import as_csv, printable, read_text, write_text

Group = tuple[tuple[str, str], ...]  # each key column, with its cell

_TABLE, _MEMBERS = "groups.csv", ".groups"


def _read(output: Path) -> dict[str, Group]:
    path = output / _MEMBERS
    try:
        found = json.loads(read_text(path)) if path.exists() else {}
        return {image: tuple(cells.items()) for image, cells in found.items()}
    except (ValueError, AttributeError):
        raise Error(f"{path} is damaged. Delete it, and predict the tables again.") from None


def begin(output: Path, given: Mapping[str, Group]) -> None:
    """Add these images' groups to the earlier ones. The table goes, as its images may change.

    A group that is given again has only the images that it is given with now.
    """
    groups = set(given.values())
    members = {k: group for k, group in _read(output).items() if k in given or group not in groups}
    if members := members | {image: group for image, group in given.items() if group}:
        files = OwnFiles(output, "predict")
        files.check_free(_TABLE)
        files.remove_all()
        write_text(output / _MEMBERS, json.dumps({k: dict(group) for k, group in members.items()}))


def write(folder: Results, predictor: Predictor) -> None:
    """For the images of predictions.csv that a table has put into a group."""
    groups = defaultdict(list)
    for image, group in _read(folder.output).items():
        if image in folder.rows:
            groups[group].append(image)
    if groups and isinstance(predictor, PooledPredictor):
        rows = []
        for group, images in groups.items():
            cells = _cells(folder, predictor, images)
            rows.append({f"group_{k}" if k in cells else k: v for k, v in group} | cells)
        OwnFiles(folder.output, "predict").write(_TABLE, printable(as_csv(rows)).encode())


def _cells(folder: Results, predictor: PooledPredictor, images: Sequence[str]) -> dict[str, Any]:
    """A mean of some of a group's images would pass for the group's, so it needs them all."""
    done = (folder.entries.get(image) for image in images if folder.rows[image]["status"] == "ok")
    entries = [entry for entry in done if entry and entry.record]
    if lacking := len(images) - len(entries):
        status = f"failed: no result for {lacking} of its images"
        return {"images": len(images), "status": status, "prediction": ""}
    records = {entry.case or entry.row["image"]: entry.record for entry in entries}  # a bag once
    result = predictor.from_scores(np.mean(np.array(list(records.values())), 0))
    return {"images": len(images), "status": "ok"} | table_cells(result)
