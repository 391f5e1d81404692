"""The images of another table than the one that a run was trained on."""

from gigatrain.config.schema import Config, Data
from gigatrain.data.cases import Case, columns_in, read_cases, several
from gigatrain.data.problems import Problems
from gigatrain.data.table import column_key, read_table


def stated_resolution(data: Data) -> bool:
    """Whether a number overrides what the files claim. It says nothing about other files."""
    return any(
        not isinstance(part, str) for part in several(data.source_mpp or data.source_spacing)
    )


def read_inputs(config: Config) -> list[Case]:
    """The rows need have nothing but images. Of the run's other columns, those present are used."""
    data, problems = config.data, Problems(config.data.table)
    keys = ["image", "foreground"] + ["source_mpp", "source_spacing"] * (
        not stated_resolution(data)
    )
    present = set(map(column_key, read_table(data.table, ()).columns))

    def there(templates: object) -> bool:
        return all(
            column_key(n) in present for text in several(templates) for n in columns_in(text)
        )

    kept = {key: getattr(data, key) for key in keys if there(getattr(data, key))}
    where = {column: wanted for column, wanted in data.where.items() if there(column)}
    config = config.model_copy(update={"data": Data(table=data.table, where=where, **kept)})
    cases = read_cases(config, problems, images_only=True)
    problems.stop_if_any()
    return cases
