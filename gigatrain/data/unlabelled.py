"""Reads the images to predict from a table, which need not have labels."""

from dataclasses import replace

from gigatrain.config.schema import Data
from gigatrain.data.cases import Case
from gigatrain.data.columns import TaskColumns
from gigatrain.data.problems import Problems
from gigatrain.data.rows import as_tuple, columns_in, read_cases
from gigatrain.data.table import column_key, read_table


def stated_resolution(data: Data) -> bool:
    """Whether a number overrides what the files claim. It says nothing about other files."""
    return any(
        not isinstance(part, str) for part in as_tuple(data.source_mpp or data.source_spacing)
    )


def read_inputs(data: Data) -> list[Case]:
    """Read the cases to predict. Only the image column and any covariates are required."""
    problems, keys = Problems(data.table), ["image", "foreground", "score_by"]
    if not stated_resolution(data):
        keys += ["source_mpp", "source_spacing"]
    present = set(map(column_key, read_table(data.table, ()).columns))

    def has_columns(templates: object) -> bool:
        return all(
            column_key(n) in present for text in as_tuple(templates) for n in columns_in(text)
        )

    kept = {key: getattr(data, key) for key in keys if has_columns(getattr(data, key))}
    if isinstance(data.image, tuple):  # so that a missing channel is named
        kept["image"] = data.image
    columns = TaskColumns(merge_repeats=False)
    if (source := data.source) != "pixels":
        kept[source] = data.inputs if has_columns(data.inputs) else source
        if has_columns(slide := kept.get("image", "image")) and slide != kept[source]:
            columns = replace(columns, files={"slide": slide}, optional_files=("slide",))
    where = {column: wanted for column, wanted in data.where.items() if has_columns(column)}
    bag = data.bag if has_columns(data.bag) else None
    inputs = Data(table=data.table, where=where, bag=bag, covariates=data.covariates, **kept)
    cases = read_cases(inputs.with_literal(data.literal), columns, problems, images_only=True)
    problems.stop_if_any()
    return cases
