"""What is wrong with the rows of a table, collected so that it is all told at once."""

from dataclasses import dataclass, field
from pathlib import Path

from gigatrain.errors import Error

_LISTED = 10  # in one message


@dataclass
class Problems:
    table: Path
    tolerant: bool = False  # go on with the sound rows, to find everything
    found: set[tuple[int, str]] = field(default_factory=set)

    def add(self, line: int, problem: str) -> None:
        self.found.add((line, problem))

    def lines(self) -> list[str]:
        return [f"{self.table}, line {line}: {problem}" for line, problem in sorted(self.found)]

    def stop_if_any(self) -> None:
        lines = self.lines()
        if len(lines) > _LISTED:
            lines[_LISTED:] = [f"... and {len(lines) - _LISTED} more. `gigatrain check` lists all."]
        if lines and not self.tolerant:
            raise Error("\n".join(lines))
