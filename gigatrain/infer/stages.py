"""Opens, predicts and writes one case after another.

Opening a slide and drawing its heatmap take seconds, which a GPU should not wait for. So there, one
thread opens the next case and another writes the last.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

from gigatrain.data.cases import Case
from gigatrain.distributed.job import Job
from gigatrain.distributed.progress import Progress
from gigatrain.engine import Session, gpu_failure
from gigatrain.errors import Error
from gigatrain.images.image import Image
from gigatrain.infer import provenance
from gigatrain.infer.model import Model, OpenCase
from gigatrain.infer.predictions import Entry, staging_folder
from gigatrain.tasks.prediction import Writer, table_cells
from gigatrain.text import printable


@dataclass(eq=False)
class Pending:
    """A case on its way through the stages."""

    case: Case
    entries: Sequence[Entry]  # one for each image, which the stages fill in
    files: bool  # whether it gets more than its rows
    opened: OpenCase | None = None
    writers: Sequence[Writer | None] = ()
    opening: Future | None = None
    failed: bool = False

    def attempt(self, stage: Callable[["Pending"], None]) -> None:
        """Run a stage. An error in the case's files fails only this case."""
        try:
            if not self.failed:
                stage(self)
        except Error as error:
            if gpu_failure(error):  # every later image would fail too
                raise
            self.failed, status = True, {"status": printable(f"failed: {error}"), "prediction": ""}
            for entry in self.entries:
                entry.row = {
                    k: entry.row[k] for k in ("id", "image", "bag") if k in entry.row
                } | status


def case_digest(case: Case, entries: Sequence[Entry]) -> str:
    """A digest of a case's bag, covariates and sources.

    A bag's result is stale once any of its images is predicted again, added or left out.
    """
    if not case.bag and not case.covariates:
        return ""
    sources = sorted(provenance.digest([entry.row["image"], entry.source]) for entry in entries)
    return provenance.digest([case.bag, case.covariates, sources])


def overlaps(job: Job) -> bool:
    """Whether stages may overlap: not on a busy CPU, nor if ranks share an image in lockstep."""
    return job.device.type != "cpu" and job.team.size == 1


@dataclass
class Stages:
    model: Model
    session: Session
    output: Path
    job: Job
    on_end: Callable[[Pending], None]  # in the order of the cases, and maybe from another thread

    def run(self, cases: Sequence[Pending], costs: Sequence[float], progress: Progress) -> None:
        overlap, written = overlaps(self.job), list[Future]()
        mine = [cases[number] for number in self.job.share(costs)]
        after = dict(pairwise(mine)) if overlap else {}

        def work(pending: Pending) -> None:
            if pending.opening:
                pending.opening.result()
            else:
                pending.attempt(self._open)
            if following := after.get(pending):
                following.opening = opener.submit(following.attempt, self._open)
            self.session.upcoming = self._first_input(following) if following else ()
            pending.attempt(self._predict)
            if written:  # so that results do not pile up
                written.pop().result()
            if following:
                written.append(writer.submit(self._finish, pending))
            else:
                self._finish(pending)

        label = "bag" if any(pending.case.bag for pending in cases) else "image"
        with (
            ThreadPoolExecutor(1, "gigatrain-open") as opener,
            ThreadPoolExecutor(1, "gigatrain-write") as writer,
        ):
            self.job.map(work, cases, costs, progress.counting(label, len(cases)))

    def _first_input(self, pending: Pending) -> Iterator[Image]:
        """Yield the case's first input, waiting for it to be opened only when it is asked for."""
        wait([pending.opening] if pending.opening else [])
        yield from self.model.first_input(pending.opened) if pending.opened else ()

    def _open(self, pending: Pending) -> None:
        model, team = self.model, self.job.team
        # Before they are read, so that a change during the prediction shows next time.
        for files, entry in zip(pending.case.images, pending.entries, strict=True):
            entry.source = team.from_first(partial(provenance.source_of, files, model.options))
        pending.opened = team.each(lambda: model.open(pending.case))

    def _predict(self, pending: Pending) -> None:
        assert pending.opened
        result = self.model.predict(pending.opened, self.session, pending.files)
        pending.writers, digest = result.writers, case_digest(pending.case, pending.entries)
        for entry in pending.entries:
            entry.row, entry.case = entry.row | table_cells(result.prediction), digest
            entry.record = result.record.as_json() if result.record else None

    def _write(self, pending: Pending) -> None:
        for entry, write in zip(pending.entries, pending.writers, strict=False):
            if write:
                staged = staging_folder(self.output, entry.row["id"])
                entry.files = self.job.team.from_first(partial(_written, write, staged))

    def _finish(self, pending: Pending) -> None:
        pending.attempt(self._write)
        pending.opened, pending.writers = None, ()  # which frees its images and its files
        self.on_end(pending)


def _written(write: Writer, staged: Path) -> list[str]:
    write(staged)
    return sorted(file.name for file in staged.iterdir())
