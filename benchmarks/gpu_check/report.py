"""What a part has found, printed and saved row by row, so that it outlasts the part's process."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_LEAST_GAIN = 0.05  # for which a speed-up is worth its code


@dataclass
class Report:
    folder: Path  # temporary, and shared by all parts
    part: str
    toy: bool
    slide: Path | None  # a real one, for its tissue

    def check(self, name: str, met: bool | None, **figures: Any) -> None:
        """Add a row. `met` is None for figures that are only measured."""
        met = None if met is None else bool(met)
        cells = (f"{k} {v:.3g}" if isinstance(v, float) else f"{k} {v}" for k, v in figures.items())
        print(f"  {'FAILED ' * (met is False)}{name}: {', '.join(cells)}", flush=True)
        self._add("rows", {"name": name, "met": met, **figures})

    def target(self, name: str, met: bool, **figures: Any) -> None:
        """Add a row about speed or memory, which toy sizes cannot show."""
        self.check(name, None if self.toy else met, **figures)

    def speed_up(self, name: str, seconds_on: float, seconds_off: float) -> None:
        gain = seconds_off / seconds_on - 1
        times = {"seconds_on": seconds_on, "seconds_off": seconds_off}
        self.target(name, gain >= _LEAST_GAIN, **times, gain=gain)

    def machine(self, **facts: str) -> None:
        self._add("machine", facts)

    def error(self, text: str) -> None:
        print(text, flush=True)
        self._add("error", text)

    def read(self) -> dict[str, Any]:
        found: dict[str, Any] = {"rows": []}
        lines = self._file.read_text().splitlines() if self._file.exists() else []
        for key, value in map(json.loads, lines):
            found[key] = [*found[key], value] if key == "rows" else value
        return found

    @property
    def _file(self) -> Path:
        return self.folder / f"{self.part}.jsonl"

    def _add(self, key: str, value: Any) -> None:
        with self._file.open("a") as file:
            file.write(json.dumps([key, value]) + "\n")
