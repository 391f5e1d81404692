"""A table, together with the settings and the task's columns that turn its rows into cases."""

from collections.abc import Sequence
from dataclasses import dataclass

from gigatrain.config.schema import Data
from gigatrain.data import splits
from gigatrain.data.cases import Case
from gigatrain.data.clusters import clustered
from gigatrain.data.columns import TaskColumns
from gigatrain.data.problems import Problems
from gigatrain.data.rows import open_table, read_cases
from gigatrain.data.table import Table


@dataclass(frozen=True)
class CaseTable:
    data: Data
    columns: TaskColumns

    def open(self) -> Table:
        return open_table(self.data, self.columns)

    def cases(self, by_split: bool = False) -> list[Case]:
        """The cases that have an image. With `by_split`, a column of any name can give splits."""
        problems = Problems(self.data.table)
        if by_split:
            cases = splits.read_given(self.data, self.columns, problems)[1]
        else:
            cases = read_cases(self.data, self.columns, problems)
        problems.stop_if_any()
        return [case for case in cases if case.paths]

    def with_clusters(self, cases: Sequence[Case]) -> list[Case]:
        """Cases of this table, with their identifiers and clusters."""
        return clustered(self.data, self.columns, self.open(), cases)

    def cells(self, column: str, cases: Sequence[Case]) -> list[str]:
        cells = splits.cells_of(self.open(), self.data.table, column, cases)
        return [cells[case] for case in cases]
