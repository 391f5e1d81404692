"""`embed`: writes each image's features. A file says what it was made from, so work can resume."""

import itertools
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gigatrain.data.cases import Case
from gigatrain.distributed.garbage import short_collections
from gigatrain.distributed.job import Job
from gigatrain.distributed.progress import Progress
from gigatrain.distributed.stopping import stoppable
from gigatrain.engine import gpu_failure
from gigatrain.errors import Error
from gigatrain.features.writing import read_record, write_features
from gigatrain.infer.embedders import Embedder, Settings, make_embedder
from gigatrain.infer.finding import KEPT_PATCHES
from gigatrain.infer.provenance import cost_of, is_unchanged, source_of
from gigatrain.store.outputs import OutputFolder
from gigatrain.text import printable, relative, unwritable

log = logging.getLogger("gigatrain")


def _stem(image: Path) -> str:
    return image.absolute().stem.removesuffix(".ome").removesuffix(".nii")


class _FeatureFolder:
    def __init__(self, path: Path, identity: str) -> None:
        self.path, self._identity, self._files = path, identity, OutputFolder(path, "embed")

    def _image_name(self, case: Case) -> str:
        return relative(case.paths[0].absolute(), self.path.absolute())

    def _record(self, file: Path) -> dict[str, Any] | None:
        """The file's provenance record, if it exists. Raises if it is from another encoder."""
        if not os.path.lexists(file):
            return None
        record = read_record(file)
        if record is None or record["encoder"] != self._identity:
            cause = "is from another model or other settings"
            cause = cause if record else "was not written by embed, or is damaged"
            raise Error(f"{file} {cause}. Move it away, or choose another folder with --output.")
        return record

    def pending(self, cases: Sequence[Case]) -> list[tuple[Case, Path]]:
        """The images that have no file yet, or have changed, each with the file to write."""
        taken, pending = set(), []
        stems = {_stem(case.paths[0]).casefold() for case in cases}
        for case in cases:
            stem = _stem(case.paths[0])
            for name in itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2))):
                if name.casefold() in taken or (name != stem and name.casefold() in stems):
                    continue
                record = self._record(file := self.path / f"{name}.h5")
                done = record is not None and is_unchanged(record["source"], case.only_image)
                if done or not record or record["image"] == self._image_name(case):
                    break
                # A template that names files by their images would find the other's features.
                if name == stem and _stem(Path(record["image"])).casefold() != stem.casefold():
                    raise Error(
                        f"{file} has the features of {record['image']}, and {case.paths[0]} needs "
                        "that name. Move it away, or choose another folder with --output."
                    )
            taken.add(name.casefold())
            if not done:
                self._files.check_free(file.name)
                pending.append((case, file))
            if name != stem:
                log.warning(
                    "Another image is named %s too. %s goes to %s.", stem, case.paths[0], file
                )
        return pending

    def _add_picture(self, name: str, picture: Path) -> None:
        if self._files.is_free(name):
            self._files.move_in(name, picture)
        else:
            log.warning("%s was edited or not written by embed, so it is kept.", self.path / name)

    def add(self, embedder: Embedder, case: Case, file: Path, job: Job) -> int:
        """Write the case's file and its picture, and return the number of vectors."""
        # Before it is read, so that a change meanwhile shows next time.
        source = job.team.from_first(lambda: source_of(case.only_image))
        embedding, image = embedder(case), self._image_name(case)
        record = {"encoder": self._identity, "image": image, "source": source}

        def write() -> None:
            finished = self.path / f".{os.urandom(8).hex()}.unfinished"
            picture = finished.with_suffix(".picture")
            try:
                write_features(finished, file.stem, embedding, record)
                if embedding.draw:
                    embedding.draw().save(picture, "PNG")
                with self._files.exclusive():  # another embed may run here too
                    if (before := self._record(file)) and before["image"] != image:
                        raise Error(
                            f"{file} was just created by another process. Run the command again."
                        )
                    if embedding.draw:  # first, since the features mark the image as done
                        self._add_picture(f"{KEPT_PATCHES}/{file.stem}.png", picture)
                    self._files.move_in(file.name, finished)
            except OSError as error:
                raise unwritable(file, error) from None
            finally:
                finished.unlink(missing_ok=True)
                picture.unlink(missing_ok=True)

        job.team.from_first(write)
        return embedding.spool.count


def embed(settings: Settings, cases: Sequence[Case], output: Path, job: Job) -> int:
    """Write a file for each image that lacks one. Returns how many failed."""
    embedder = make_embedder(settings, cases, output, job)
    folder = _FeatureFolder(output, embedder.identity)

    def plan() -> tuple[list[tuple[Case, Path]], list[float]]:
        pending = folder.pending(cases)
        try:
            output.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise unwritable(output, error) from None
        return pending, [cost_of(case) for case, _ in pending]

    pending, costs = job.world.from_first(plan)
    if done := len(cases) - len(pending):
        log.info("%d of %d images are done already", done, len(cases))

    def embed_one(item: tuple[Case, Path]) -> bool:
        case, file = item
        try:
            count = folder.add(embedder, case, file, job)
        except Error as error:
            if gpu_failure(error):  # every later image would fail too
                raise
            if job.team.rank == 0:
                log.error("%s", printable(str(error)))
            return False
        progress.write(printable(f"{file.name}: {count} vectors"))
        return True

    kept = "a file for each finished image"
    with (
        Progress(sum(costs), job.leads) as progress,
        stoppable(job, None, lambda: None, kept),
        short_collections(),
    ):
        embedder.session.on_tile = progress.on_tile
        return job.map(embed_one, pending, costs, progress.counting("image", len(pending))).count(
            False
        )
