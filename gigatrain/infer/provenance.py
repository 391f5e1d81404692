"""What a result was made from, so that a later command can tell whether it is up to date."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

from gigatrain.data.cases import Case, ImageFiles
from gigatrain.images.identity import Stamp, files_of, stamp
from gigatrain.models.factories import code_digest
from gigatrain.store.run import Run
from gigatrain.tasks.prediction import Inference

Source = dict[str, Any]  # the options, and a stamp for each file


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def source_of(
    files: ImageFiles, options: Inference | None = None, before: Source | None = None
) -> Source:
    """The stamps of an image's files, and its options.

    Files unchanged since `before` are not read.
    """
    given = [astuple(options)] if options and options != Inference() else []
    source: Source = {"resolution": json.dumps([None, files.source_spacing, *given])}
    paths = {"image": files.path, "foreground": files.foreground, "slide": files.slide}
    paths |= {f"channel {number}": path for number, path in enumerate(files.paths[1:], start=1)}
    for key, path in paths.items():
        if path:
            known = Stamp(*before[key]) if before and key in before else None
            source[key] = stamp(path, known, exact=key == "foreground")
    return source


def is_unchanged(before: Source, files: ImageFiles, options: Inference | None = None) -> bool:
    """Whether files and options are as `before`. A feature file's slide counts only if named."""
    now = source_of(files, options, before)
    return (
        now.keys() | ({"slide"} & before.keys()) == before.keys()
        and now["resolution"] == before["resolution"]
        and all(
            now[key].content and now[key].compare(Stamp(*before[key])) == "same"
            for key in now.keys() - {"resolution"}
        )
    )


def weights_digest(runs: Sequence[Run]) -> str:
    return digest(sorted(run.fingerprint for run in runs))


def model_digest(runs: Sequence[Run]) -> str:
    """A digest of the weights, classes, preprocessing, precision and code. The runs may move."""

    def of_run(run: Run) -> str:
        # Without defaults, so that a key that a later release adds is no change.
        card = run.card.model_dump(mode="json", exclude={"gigatrain"}, exclude_defaults=True)
        for key, name in run.card.model.factories.items():
            card["model"][key] = [name.rpartition(":")[2], code_digest(name)]
            card["model"].pop("backbone", None)  # the same path as the name
        return digest([run.fingerprint, run.precision, card])

    return digest(sorted(map(of_run, runs)))


def cost_of(case: Case) -> float:
    """A case's cost, by file size. Background compresses well, so size grows with the tissue."""
    try:
        return 1 + sum(file.stat().st_size for path in case.paths for file in files_of(path))
    except OSError:  # reported when it is opened
        return 1
