"""Embeds images into a folder. Each file says what it was made from, so the work can resume."""

import hashlib
import itertools
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gigatrain.config.files import relative
from gigatrain.disk_cache import temporary_lock
from gigatrain.engine.backend import cards
from gigatrain.engine.execute.progress import OnTile
from gigatrain.errors import Error
from gigatrain.features.writing import is_as_written, read_record, write_features
from gigatrain.images.identity import files_of
from gigatrain.runs.embedding.embedders import Embedder
from gigatrain.runs.inference.staleness import Request
from gigatrain.runs.processes.garbage import short_collections
from gigatrain.runs.processes.job import Job
from gigatrain.runs.processes.progress import Progress
from gigatrain.runs.processes.stopping import stoppable
from gigatrain.text import printable, unwritable

log = logging.getLogger("gigatrain")


def _stem(image: Path) -> str:
    return image.absolute().stem.removesuffix(".ome").removesuffix(".nii")


class _Folder:
    def __init__(self, path: Path, identity: str) -> None:
        self.path, self._identity = path, identity

    def image_name(self, request: Request) -> str:
        return relative(request.image.absolute(), self.path.absolute())

    def record(self, file: Path) -> dict[str, Any] | None:
        """None if there is no such file. Raises if it is not of this encoder."""
        if not os.path.lexists(file):
            return None
        record = read_record(file)
        if record is None or record["encoder"] != self._identity:
            cause = "is from another model or other settings"
            cause = cause if record else "was not written by embed, or is damaged"
            raise Error(f"{file} {cause}. Move it away, or choose another folder with --output.")
        return record

    def _check_unedited(self, file: Path, request: Request) -> None:
        """Call it before a file is replaced. An edited file is the user's."""
        if os.path.lexists(file) and not is_as_written(file):
            raise Error(
                f"{file} is out of date for {request.image}, but it was edited since embed wrote "
                "it, or is too old to tell. Move it away, or choose another folder with --output."
            )

    def pending(self, requests: Sequence[Request]) -> list[tuple[Request, Path]]:
        """The images that have no file yet, or have changed, each with the file to write."""
        taken, found = set(), []
        stems = {_stem(request.image).casefold() for request in requests}
        for request in requests:
            stem = _stem(request.image)
            for name in itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2))):
                if name.casefold() in taken or (name != stem and name.casefold() in stems):
                    continue
                record = self.record(file := self.path / f"{name}.h5")
                done = record is not None and request.is_unchanged(record["source"])
                if done or not record or record["image"] == self.image_name(request):
                    break
                # A template that names files by their images would find the other's features.
                if name == stem and _stem(Path(record["image"])).casefold() != stem.casefold():
                    raise Error(
                        f"{file} has the features of {record['image']}, and {request.image} needs "
                        "that name. Move it away, or choose another folder with --output."
                    )
            taken.add(name.casefold())
            if not done:
                self._check_unedited(file, request)
                found.append((request, file))
            if name != stem:
                log.warning(
                    "Another image is named %s too. %s goes to %s.", stem, request.image, file
                )
        return found

    def add(
        self, embedder: Embedder, request: Request, file: Path, job: Job, on_tile: OnTile | None
    ) -> int:
        """Returns the number of vectors."""
        # Before it is read, so that a change meanwhile shows next time.
        source = job.team.from_first(request.source)
        found, image = embedder(request, on_tile), self.image_name(request)

        def write() -> None:
            name = hashlib.sha256(os.fsencode(file.name)).hexdigest()  # its own may be too long
            with temporary_lock(file.with_name(f".{name}.lock")):  # another embed may run here too
                if (record := self.record(file)) and record["image"] != image:
                    raise Error(f"{file} was taken meanwhile. Run the command again.")
                self._check_unedited(file, request)
                record = {"encoder": self._identity, "image": image, "source": source}
                write_features(file, found, record)

        job.team.from_first(write)
        return found.spool.count


def embed_files(embedder: Embedder, requests: Sequence[Request], output: Path, job: Job) -> int:
    """Write a file for each image that lacks one. Returns how many failed."""
    folder = _Folder(output, embedder.identity)

    def plan() -> tuple[list[tuple[Request, Path]], list[float]]:
        pending = folder.pending(requests)
        try:
            output.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise unwritable(output, error) from None
        return pending, [_cost(request.image) for request, _ in pending]

    pending, costs = job.world.from_first(plan)
    if done := len(requests) - len(pending):
        log.info("%d of %d images are done already", done, len(requests))

    def embed_one(number: int) -> bool:
        request, file = pending[number]
        try:
            count = folder.add(embedder, request, file, job, progress.on_tile)
        except Error as error:
            if cards.failure_behind(error):  # every later image would fail too
                raise
            if job.team.rank == 0:
                log.error("%s", printable(str(error)))
            return False
        progress.write(printable(f"{file.name}: {count} vectors"))
        return True

    def on_start(done: int, share: float) -> None:
        progress.start(f"image {done + 1}/{len(pending)}", share)

    kept = "a file for each finished image"
    with (
        Progress(sum(costs), job.leads) as progress,
        stoppable(job, None, lambda: None, kept),
        short_collections(),
    ):
        return job.each(costs, embed_one, on_start).count(False)


def _cost(image: Path) -> float:
    """Background compresses to next to nothing, so a file's size grows with its tissue."""
    try:
        return 1 + sum(file.stat().st_size for file in files_of(image))
    except OSError:  # reported when it is opened
        return 1
