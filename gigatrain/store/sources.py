"""sources.json: the state of the files that a run learnt from, and digests of what it has seen."""

import json
import logging
from pathlib import Path

from gigatrain.config.schema import Model
from gigatrain.data.cases import Case
from gigatrain.data.dataset import Dataset
from gigatrain.errors import Error
from gigatrain.images.identity import Stamp, files_of, stamp
from gigatrain.models.factories import code_digest
from gigatrain.store import checkpoint
from gigatrain.store.seen import SOURCES, Seen, first_names, read_sources
from gigatrain.text import relative, write_text

log = logging.getLogger("gigatrain")


class Sources:
    """The state of a run's files, named from the table's folder since run and data may move."""

    def __init__(self, run: Path, model: Model, dataset: Dataset) -> None:
        self._run, self._folder = run, dataset.problems.table.parent
        self._start_from, self._cases = model.start_from, dataset.cases
        self._last = self._run / checkpoint.LAST
        self._before = dataset.job.world.from_first(
            lambda: read_sources(self._run) if self._last.exists() else None
        )
        found = dataset.for_each("Taking checksums", self._stamps).values()
        self._files = {name: state for part in found for name, state in part.items()}
        self._images = {self._name(path): c.split for c in dataset.cases for path in c.paths}
        self._model = " or ".join(model.factories.values())
        self._code = "".join(map(code_digest, model.factories.values()))

    def _name(self, path: Path) -> str:
        return relative(path, self._folder)

    def _stamps(self, case: Case) -> dict[str, Stamp]:
        known, stamps = self._before["files"] if self._before else {}, {}
        for image in case.images:
            for role, path in image.by_role():
                name = self._name(path)
                # A corrected mask may differ in a few bytes, which a sample would miss.
                stamps[name] = stamp(path, known.get(name), exact=role in ("mask", "foreground"))
        return stamps

    def check(self) -> None:
        """Refuse to resume from the checkpoint with other pixels. Warn where that is uncertain."""
        if self._before is None:
            saved = self._last.stat().st_mtime_ns
            unsure = [
                name
                for name in self._files
                if any(file.stat().st_mtime_ns > saved for file in files_of(self._folder / name))
            ]
        else:
            before = self._before["files"]
            states = {n: now.compare(before[n]) for n, now in self._files.items() if n in before}
            if changed := [name for name, state in states.items() if state == "changed"]:
                raise Error(
                    f"{self._run} was trained on files that have changed since: "
                    f"{first_names(changed)}.\n"
                    f"Restore them to resume it, or start another, as in output={self._run}-2."
                )
            unsure = [name for name, state in states.items() if state == "unsure"]
            if self._before["code"] != self._code:
                log.warning("The code of %s has changed since the checkpoint.", self._model)
        if unsure:
            log.warning(
                "These files have been modified or copied since the checkpoint: %s. If their "
                "content has changed, start another run, as in output=%s-2.",
                first_names(unsure),
                self._run,
            )

    def write(self) -> None:
        if self._last.exists():  # a resumed run has seen what it had seen
            seen = self._before["seen"] if self._before else None
        else:
            seen = Seen.of_new_run(self._start_from, self._cases).digests
        content = {"files": self._files, "images": self._images, "code": self._code, "seen": seen}
        write_text(self._run / SOURCES, json.dumps(content) + "\n")
