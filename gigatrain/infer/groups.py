"""groups.csv in a prediction folder: a row for each group of `data.score_by`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from gigatrain.infer.predictions import Predictions
from gigatrain.tasks.pooled.records import PooledRecord
from gigatrain.tasks.pooled.task import Pooled
from gigatrain.tasks.prediction import table_cells
from gigatrain.text import as_csv, printable

Members = Mapping[str, dict[str, str]]  # for each image, its cell in each key column
_TABLE = "groups.csv"


def begin(predictions: Predictions, given: Members) -> Members:
    """Add these images' groups to the earlier ones. The table goes, as its images may change.

    A group that is given again has only the images that it is given with now.
    """
    folder, again = predictions.folder, {tuple(cells.items()) for cells in given.values()}
    before: Members = next((n["groups"] for n in reversed(folder.notes) if "groups" in n), {})
    members = {k: v for k, v in before.items() if k in given or tuple(v.items()) not in again}
    members |= {image: cells for image, cells in given.items() if cells}
    if members:
        folder.check_free(_TABLE)
        folder.remove([_TABLE])
    if members != before:
        folder.note({"groups": members})
    return members


def write(predictions: Predictions, members: Members, task: Pooled) -> None:
    """Write a row for each group that has images in predictions.csv."""
    groups, rows = defaultdict(list), []
    for image, cells in members.items():
        if image in predictions.rows:
            groups[tuple(cells.items())].append(image)
    for group, images in groups.items():
        result = _cells(predictions, task, images)
        rows.append({f"group_{k}" if k in result else k: v for k, v in group} | result)
    if rows:
        predictions.folder.write(_TABLE, printable(as_csv(rows)).encode())


def _cells(predictions: Predictions, task: Pooled, images: Sequence[str]) -> dict[str, Any]:
    """A group's cells. It fails if any image lacks a result, as a partial mean would mislead."""
    done = (predictions.entries.get(k) for k in images if predictions.rows[k]["status"] == "ok")
    records = [(e.case or e.row["image"], e.record) for e in done if e and e.record]
    if lacking := len(images) - len(records):
        status = f"failed: no result for {lacking} of its images"
        return {"images": len(images), "status": status, "prediction": ""}
    mean = PooledRecord.mean(
        list(map(PooledRecord.from_json, dict(records).values()))
    )  # a bag once
    return {"images": len(images), "status": "ok"} | table_cells(task.predict(mean))
