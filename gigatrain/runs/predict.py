"""Prediction over files, into an output folder."""

import csv
import io
import itertools
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from gigatrain.config.files import relative
from gigatrain.errors import Error
from gigatrain.images import preview
from gigatrain.images.opening import open_pyramid
from gigatrain.images.pyramid import Pyramid
from gigatrain.runs.progress import Progress
from gigatrain.runs.trained import Trained
from gigatrain.text import as_text, read_text, replacing, write_csv, write_text

log = logging.getLogger("gigatrain")

_THUMBNAIL = 1024


def predict_files(
    model: Trained,
    paths: Sequence[Path],
    output: Path,
    source_mpp: float | None = None,
    foreground: str | None = None,
) -> int:
    """Add a row to predictions.csv and write a preview for each file. Returns how many failed."""
    table = output / "predictions.csv"
    rows, failures = _earlier_rows(model, output, table), 0
    with Progress(len(paths)) as progress:
        model._on_tile = progress.on_tile
        for number, path in enumerate(paths, start=1):
            progress.start(f"image {number}/{len(paths)}", 1)
            image = relative(path.absolute(), output.absolute())
            name = rows[image]["id"] if image in rows else _new_id(path, rows)
            row = {"id": name, "image": image, "status": "ok", "prediction": ""}
            row |= {f"prob_{label}": "" for label in model.classes}
            mask = Path(foreground.replace("{stem}", path.stem)) if foreground else None
            try:
                pyramid, picture = open_pyramid(path, source_mpp), output / name / "preview.png"
                row |= _predict(model, path, pyramid, mask, picture, progress)
            except Error as error:
                log.error("%s", error)
                failures, row["status"] = failures + 1, f"failed: {error}"
            if row["status"] == "ok" or rows.get(image, row)["status"] != "ok":
                rows[image] = row
            write_csv(table, rows.values())
            write_text(output / ".model", model._fingerprint)
    return failures


def _predict(
    model: Trained,
    path: Path,
    pyramid: Pyramid,
    mask: Path | None,
    picture: Path,
    progress: Progress,
) -> dict[str, str]:
    result, heat = model._explain(pyramid, mask)
    verdict = f"{result.prediction} ({result.probabilities[result.prediction]:.3f})"
    thumbnail, title = pyramid.thumbnail(_THUMBNAIL), f"{path.name}: {verdict}"
    with replacing(picture) as partial:
        preview.draw(thumbnail, heat.values, heat.covered, heat.limits, title, heat.meaning).save(
            partial
        )
    shares = ", ".join(f"{label} {share:.4f}" for label, share in result.probabilities.items())
    progress.write(f"{path}: {result.prediction} ({shares})")
    columns = {f"prob_{label}": f"{share:.8g}" for label, share in result.probabilities.items()}
    return {"prediction": result.prediction} | columns


def _earlier_rows(model: Trained, output: Path, table: Path) -> dict[str, dict[str, str]]:
    """By image. Predictions of two models are never mixed, and none is overwritten by another's."""
    if not table.exists():
        return {}
    rows = list(csv.DictReader(io.StringIO(read_text(table))))
    mark = output / ".model"
    if not mark.is_file() or read_text(mark) != model._fingerprint:
        raise Error(
            f"{table} is from another model. Choose another folder with --output, or delete it."
        )
    if any(None in row or not {"id", "image", "status"} <= row.keys() for row in rows):
        raise Error(
            f"{table} has been edited. Move it away, or choose another folder with --output."
        )
    rows = [{as_text(key): as_text(value or "") for key, value in row.items()} for row in rows]
    return {row["image"]: row | {"id": _safe(row["id"])} for row in rows}


def _safe(name: str) -> str:
    return re.sub(r"[^\w.()+ -]", "_", name).strip(". ").lstrip("+-") or "image"


def _new_id(path: Path, rows: dict[str, dict[str, str]]) -> str:
    """The file's name, numbered if another has it: names repeat across folders."""
    stem = _safe(path.absolute().stem.removesuffix(".ome"))
    taken = {row["id"].casefold() for row in rows.values()} | {"predictions.csv"}
    names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
    return next(name for name in names if name.casefold() not in taken)
