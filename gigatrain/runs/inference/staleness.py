"""Whether a stored prediction is up to date: its inputs are unchanged, and its files exist."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

from gigatrain.images.identity import Stamp, files_of, stamp
from gigatrain.images.opening import Spacing
from gigatrain.models.factories import code_digest, code_files
from gigatrain.runs.inference.finding import Input
from gigatrain.runs.inference.model import LoadedModel
from gigatrain.runs.inference.results import OLD_STAMP, Entry, Results, digest
from gigatrain.runs.saved.folder import CARD
from gigatrain.tasks.base.prediction import PREVIEW, Inference


@dataclass(frozen=True, slots=True)
class Request:
    """All that goes into one prediction, besides the model."""

    image: Path
    mpp: float | None
    spacing: Spacing | None
    foreground: Path | None
    slide: Path | None = None  # if `image` is a feature file
    channels: tuple[Path, ...] = ()  # the further files of the image
    options: Inference = field(default_factory=Inference)

    @property
    def paths(self) -> tuple[Path, ...]:
        return self.image, *self.channels

    def source(self, before: dict[str, Any] | None = None) -> dict[str, Any]:
        """As the journal stores it. Files whose status is as it was `before` are not read."""
        options = [astuple(self.options)] if self.options != Inference() else []
        found: dict[str, Any] = {"resolution": json.dumps([self.mpp, self.spacing, *options])}
        files = {"image": self.image, "foreground": self.foreground, "slide": self.slide}
        files |= {f"channel {number}": path for number, path in enumerate(self.channels, start=1)}
        for key, path in files.items():
            if path:
                known = Stamp(*before[key]) if before and key in before else None
                found[key] = stamp(path, known, exact=key == "foreground")
        return found

    def is_unchanged(self, before: dict[str, Any]) -> bool:
        """Since its `source` was `before`. A slide counts only while it is named."""
        now = self.source(before)
        return (
            now.keys() | ({"slide"} & before.keys()) == before.keys()
            and now["resolution"] == before["resolution"]
            and all(
                now[key].content and now[key].compare(Stamp(*before[key])) == "same"
                for key in now.keys() - {"resolution"}
            )
        )


def result_names(model: LoadedModel) -> list[str]:
    """The files that the model writes for each image."""
    return [*model.predictor.file_names(model.card.preprocessing.rank), PREVIEW]


def model_digest(model: LoadedModel) -> str:
    """A digest of the weights, classes, preprocessing, precision and code. The run may move."""
    if model.members:
        each = " ".join(sorted(map(model_digest, model.members)))
        return hashlib.sha256(each.encode()).hexdigest()[:32]
    # Without defaults, so that a key that a later release adds is no change.
    card = model.card.model_dump(mode="json", exclude={"gigatrain"}, exclude_defaults=True)
    if (settings := model.card.model).is_factory:
        card["model"]["name"] = [settings.name.rpartition(":")[2], code_digest(settings.name)]
        card["model"].pop("backbone", None)  # the same path
    text = json.dumps([model.fingerprint, model.precision, card], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def is_done(folder: Results, entry: Entry, request: Request, needs_files: bool) -> bool:
    before, place = entry.source, folder.output / entry.row["id"]
    if not before or entry.model != folder.model or (needs_files and not entry.files):
        return False
    if needs_files and not all(_has_content(place / name) for name in entry.files):
        return False
    return request.is_unchanged(before)


def case_digest(inputs: Sequence[Input], entries: Sequence[Entry]) -> str:
    """A bag's result is stale once any of its images is predicted again, added or left out."""
    first = inputs[0]
    if not first.bag and not first.covariates:
        return ""
    sources = sorted(json.dumps([e.row["image"], e.source], sort_keys=True) for e in entries)
    text = json.dumps([first.bag, first.covariates, sources], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def left_behind(folder: Results, images: Mapping[str, str]) -> list[str]:
    """The other images whose result is that of a bag that now has other members.

    `images` has the bag of each image that is given. A bag has changed if it is given without one
    of its images, or if one of its images is given in another bag or alone.
    """
    bags = set(images.values()) - {""}
    cases = {entry.case for image in images if (entry := folder.entries.get(image))} - {""}
    return [
        image
        for image, entry in folder.entries.items()
        if image not in images
        and entry.source
        and (entry.row.get("bag") in bags or entry.case in cases)
    ]


def _has_content(file: Path) -> bool:
    return file.is_file() and file.stat().st_size > 0


def model_time(model: LoadedModel) -> int:
    """When its card or its code last changed, in nanoseconds."""
    settings = model.card.model
    files = [model.run / CARD, *(code_files(settings.name) if settings.is_factory else ())]
    return max((file.stat().st_mtime_ns for file in files if file.exists()), default=0)


def adopt(
    folder: Results,
    image: str,
    request: Request,
    settings: tuple,
    changed: int,
    optional: frozenset[str],
) -> None:
    """Make an entry for a row from a release without a journal.

    Such a release wrote a stamp last, with the image's size, its time and `settings`. So the
    result stands if that is equal, and nothing else is newer than the stamp: no file of the
    image, no mask, no result, and not the model, which `changed` at that time. It wrote
    none of the `optional` files.
    """
    row = folder.rows[image]
    if not folder.owns_id(image, row["id"]):
        return
    place, entry = folder.output / row["id"], Entry(row, folder.model)
    names = [name for name in folder.names if name not in optional]
    with suppress(OSError):
        written = (place / OLD_STAMP).stat().st_mtime_ns
        for file in filter(Path.is_file, (place / name for name in names)):
            entry.files[file.name] = [digest(file)] if file.stat().st_mtime_ns <= written else []
        status = request.image.stat()
        expected = repr((status.st_size, int(status.st_mtime), *settings)).encode()
        sources = [f for p in (request.image, request.foreground) if p for f in files_of(p)]
        if (
            row["status"] == "ok"
            and request.options == Inference()
            and (place / OLD_STAMP).read_bytes() == expected
            and len(entry.files) == len(names)
            and max([changed, *(file.stat().st_mtime_ns for file in sources)]) <= written
        ):
            entry.source = request.source()
    if not entry.source and row["status"] == "ok" and request.image.exists():
        entry.row = row | {"status": "stale: its image, model or files have changed."}
    folder.record(entry)
