"""Opens, predicts and writes one case after another.

Opening a slide and drawing its heatmap take seconds, which a GPU should not wait for. So there, one
thread opens the next case and another writes the last.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gigatrain.engine.backend import cards
from gigatrain.errors import Error
from gigatrain.images.image import Image
from gigatrain.runs.inference import results, staleness
from gigatrain.runs.inference.finding import Input
from gigatrain.runs.inference.model import LoadedModel
from gigatrain.runs.inference.results import Entry, Row
from gigatrain.runs.inference.staleness import Request
from gigatrain.runs.processes.job import Job
from gigatrain.tasks.base.prediction import OpenedImage, Writer, table_cells
from gigatrain.text import printable


class Pending(NamedTuple):
    """An image to predict."""

    given: Input
    request: Request
    names: Row  # its id, its path and any bag
    files: bool  # whether it gets more than a row


@dataclass
class InFlight:
    """A case on its way through the stages. Each list has an item for each image."""

    number: int
    images: Sequence[Pending]
    entries: Sequence[Entry]
    opened: list[OpenedImage] = field(default_factory=list)
    drawn: list[bool] = field(default_factory=list)
    writers: Sequence[Writer] = ()
    opening: Future | None = None
    failed: bool = False

    def attempt(self, stage: Callable[["InFlight"], None]) -> None:
        """An error in its files ends only this case."""
        try:
            if not self.failed:
                stage(self)
        except Error as error:
            if cards.failure_behind(error):  # every later image would fail too
                raise
            self.failed, status = True, printable(f"failed: {error}")
            for entry, image in zip(self.entries, self.images, strict=True):
                entry.row = image.names | {"status": status, "prediction": ""}

    def first_input(self) -> Iterator[Image]:
        """Waits for it to be opened, but only once it is asked for."""
        wait([self.opening] if self.opening else [])
        yield from (opened.normalized for opened in self.opened[:1] if not self.failed)


def overlaps(job: Job) -> bool:
    """A CPU's cores are busy already, and ranks that share an image must keep in step."""
    return job.device.type != "cpu" and job.team.size == 1


@dataclass
class Stages:
    model: LoadedModel
    output: Path
    job: Job
    on_start: Callable[[InFlight], None]
    on_end: Callable[[InFlight], None]  # in the order of the cases, and maybe from another thread

    def run(self, take: Callable[[], InFlight | None], count: int) -> None:
        """`take` gives this team's next case, of the `count` that all teams have."""
        overlap, written = overlaps(self.job), None
        # Near the end, a case that is taken early would wait here while other teams are idle.
        early = count - 2 * (self.job.teams - 1) if overlap else 0
        with (
            ThreadPoolExecutor(1, "gigatrain-open") as opener,
            ThreadPoolExecutor(1, "gigatrain-write") as writer,
        ):
            case = take()
            while case:
                self.on_start(case)
                if case.opening:
                    case.opening.result()
                else:
                    case.attempt(self._open)
                if following := take() if case.number < early else None:
                    following.opening = opener.submit(following.attempt, self._open)
                self.model.upcoming = following.first_input() if following else ()
                case.attempt(self._predict)
                if written:  # so that results do not pile up
                    written.result()
                if overlap:
                    written = writer.submit(self._finish, case)
                else:
                    self._finish(case)
                case = following or take()
            if written:
                written.result()

    def _open(self, case: InFlight) -> None:
        model, team = self.model, self.job.team
        for (_, request, _, files), entry in zip(case.images, case.entries, strict=True):
            # Before it is read, so that a change during the prediction shows next time.
            entry.source = team.from_first(request.source)
            where = request.paths, request.mpp, request.spacing, request.foreground
            case.opened.append(opened := team.each(partial(model.open, *where)))
            opened.name = printable(opened.name)
            if request.slide:
                model.place(opened, request.slide, request.mpp, request.spacing)
            case.drawn.append(files and bool(opened.slide or not request.slide))

    def _predict(self, case: InFlight) -> None:
        given = [image.given for image in case.images]
        result, case.writers = self.model.predict(case.opened, given[0].covariates, any(case.drawn))
        digest = staleness.case_digest(given, case.entries)
        for entry in case.entries:
            entry.row, entry.case = entry.row | table_cells(result), digest
            entry.record = None if result._record is None else result._record.tolist()

    def _write(self, case: InFlight) -> None:
        for entry, write, files in zip(case.entries, case.writers, case.drawn, strict=True):
            if files:
                staged = results.staging_folder(self.output, entry.row["id"])
                entry.files = self.job.team.from_first(partial(_written, write, staged))

    def _finish(self, case: InFlight) -> None:
        case.attempt(self._write)
        self.on_end(case)


def _written(write: Writer, staged: Path) -> dict[str, list[str]]:
    write(staged)
    return {file.name: [results.digest(file)] for file in sorted(staged.iterdir())}
