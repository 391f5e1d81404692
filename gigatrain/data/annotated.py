"""Gives cases their boxes, and decides what it means that an image has neither masks nor boxes."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from gigatrain.config.schema import Data
from gigatrain.data.boxes import read_boxes
from gigatrain.data.cases import Case
from gigatrain.data.columns import TaskColumns
from gigatrain.data.problems import Problems
from gigatrain.data.table import Row, Table
from gigatrain.errors import Error
from gigatrain.images.masks.boxes import Boxes

log = logging.getLogger("gigatrain")


def with_annotations(
    cases: list[Case],
    data: Data,
    columns: TaskColumns,
    table: Table,
    image_of: Callable[[Row], Path | None],
    problems: Problems,
) -> list[Case]:
    """The cases, of one image each, with their boxes. An image without a finding gets empty ones.

    Where the annotations are the target, a case that is not annotated is left out.
    """
    is_target = columns.annotations == "target"
    if not data.boxes and (data.unannotated == "auto" or not data.mask):
        return cases
    if not (data.boxes or is_target or any(case.only_image.is_annotated for case in cases)):
        return cases  # such as another cohort, which has no masks and is not all normal for that
    images = [(row, path) for row in table.rows if (path := image_of(row))]
    by_image = read_boxes(data, images, image_of) if data.boxes else {}
    is_empty = data.unannotated == "background" or (is_target and data.unannotated == "auto")
    nothing, result, assumed = Boxes.of(data.boxes or data.table, "top_left", (), ()), [], []
    for case in cases:
        files = replace(case.only_image, boxes=by_image.get(case.paths[0]))
        if is_empty and not (files.boxes or files.is_annotated):
            files = replace(files, boxes=nothing)
            assumed.append((case.line, f"{nothing.path.name} has nothing on {case.paths[0].name}"))
        result.append(replace(case, images=(files,)))
    if data.unannotated == "auto":
        problems.warn(
            assumed,
            "Such an image counts as having no finding. If that is right, set data.unannotated: "
            "background. If nobody has annotated it, set data.unannotated: ignore.",
        )
    if not is_target:
        return result
    kept = [case for case in result if case.only_image.is_annotated]
    if result and not kept:
        raise Error(f"No image of {data.table} is annotated. Check data.mask or data.boxes.")
    if len(kept) < len(result):
        log.info(
            "%d rows are left out, since their findings have no coordinates",
            len(result) - len(kept),
        )
    return kept
