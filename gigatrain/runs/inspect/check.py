"""`check`: every problem in the data, what the data are like, and pictures of them."""

import io
import itertools
import logging
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import PIL.Image

from gigatrain.config.schema import Config
from gigatrain.data.cases import Case, parts_of
from gigatrain.data.problems import Problems, counted_warnings
from gigatrain.engine.backend.ranks import Ranks
from gigatrain.errors import Error
from gigatrain.images import preview
from gigatrain.images.masks.labels import IGNORED, label_counts
from gigatrain.runs.saved.folder import read_card
from gigatrain.runs.saved.own_files import OwnFiles
from gigatrain.runs.study.network import try_network
from gigatrain.runs.study.opening import open_study
from gigatrain.runs.study.study import Study, computed_pixels
from gigatrain.text import printable
from gigatrain.units import format_shape

log = logging.getLogger("gigatrain.images")

_SIDE, _COLUMNS, _PER_SHEET = 256, 6, 48
_FLAT = 8  # grey levels
_NAMED = 5  # lines of the table


def check(config: Config, output: Path, quick: bool) -> None:
    """Raises with the list of problems, if there are any."""
    with counted_warnings() as warnings:
        _check(config, output, quick)
    print(warnings.summary())


def _check(config: Config, output: Path, quick: bool) -> None:
    problems = Problems(config.data.table, tolerant=True)
    try:
        study = open_study(config, problems, Ranks(), "some" if quick else "all")[1]
        try_network(config, study)
        if config.model.start_from:
            read_card(config.model.start_from)
        study.augmenter(config)  # checks data.crop and data.augment
        study.prepare()
        counts = study.dataset.for_each("Counting labels", lambda case: _labels(study, case))
        _print_summary(study, counts)
        old = (
            path
            for path in output.glob("thumbnails-*.png")
            if path.stem.partition("-")[2].isdecimal()
        )
        if not config.data.features:
            _draw(study, OwnFiles(output, "check", filter(_is_old_sheet, old)))
    except Error as error:  # of the whole table, often because of the rows' problems
        raise Error("\n".join([*problems.lines(), str(error)])) from None
    if lines := problems.lines():
        heading = f"{len(lines)} problems:" if len(lines) > 1 else "1 problem:"
        raise Error("\n".join([heading, *lines]))


def _labels(study: Study, case: Case) -> dict[int, int]:
    labels = study.sample(case).labels
    return label_counts(labels) if labels else {}


def _spread(values: Sequence, key: Callable, show: Callable) -> str:
    ordered = sorted(values, key=key)
    low, middle, high = map(show, (ordered[0], ordered[(len(ordered) - 1) // 2], ordered[-1]))
    return low if low == high else f"{low} to {high}, median {middle}"


def _print_summary(study: Study, counts: dict[Case, dict[int, int]]) -> None:
    dataset, preprocessing = study.dataset, study.preprocessing
    for split in filter(dataset.of_split, ("train", "val", "test")):
        cases = dataset.of_split(split)
        named = any(i.kind == "patient" and i.binding for case in cases for i in case.identifiers)
        of_patients = f"; patients: {len({case.cluster for case in cases})}" if named else ""
        print(f"{split} images: {study.count(split)}{of_patients}")
        pixels = sum((Counter(counts[case]) for case in cases), Counter())
        for number, total in sorted(pixels.items()):
            name = "ignored or skipped" if number == IGNORED else study.task.classes[number]
            images = sum(number in counts[case] for case in cases)
            print(
                f"  {name}: {100 * total / pixels.total():.3g}% of the pixels, in {images} images"
            )
    cases = [case for case in parts_of(dataset.cases) if case.paths]
    if not cases:
        return
    pyramids, views = list(map(dataset.image, cases)), [study.sample(c).source.image for c in cases]
    if preprocessing.of_features:
        sizes = _spread([view.shape[1] for view in views], int, str)
        print(f"Vectors of {preprocessing.channels} values in a file: {sizes}")
        return
    kinds = Counter(f"{p.kind}, {p.levels[0].shape[0]}×{p.levels[0].dtype}" for p in pyramids)
    print("Kinds: " + "; ".join(f"{count} {kind}" for kind, count in kinds.most_common()))
    print(
        "Sizes as trained on: " + _spread([view.shape[1:] for view in views], np.prod, format_shape)
    )
    unit, factor = ("µm", 1000) if preprocessing.kind == "slide" else ("mm", 1)
    if known := [spacing for p in pyramids if (spacing := p.view(None).spacing)]:
        text = _spread(known, np.prod, lambda sizes: "×".join(f"{n * factor:.3g}" for n in sizes))
        print(f"Stored resolution in {unit}: {text}")
    if preprocessing.spacing:
        text = "×".join(f"{n * factor:.3g}" for n in preprocessing.spacing)
        print(f"Read at, in {unit}: {text}")
    if unknown := [case.line for case, p in zip(cases, pyramids, strict=True) if not p.spacing]:
        lines = ", ".join(map(str, unknown[:_NAMED]))
        if len(unknown) > _NAMED:
            lines += ", ..."
        print(f"Without a plausible resolution: {len(unknown)} of {len(cases)} (line {lines})")
    print("Intensity:", "; ".join(map(str, preprocessing.rules)))
    if preprocessing.background:
        share = statistics.mean(computed_pixels(view) / np.prod(view.shape[1:]) for view in views)
        kind = preprocessing.background.kind
        print(f"Background ({kind}) is skipped: {1 - share:.0%} of an average image")


def _thumbnail(study: Study, case: Case) -> tuple[str, PIL.Image.Image]:
    caption = " ".join((f"{case.line}: {case.split}", *case.labels[:1], case.paths[0].name))
    picture = study.thumbnail(case, _SIDE)
    if np.ptp(np.asarray(picture)) < _FLAT:
        advice = "If it is not blank, set data.intensity to percentiles or to a window."
        log.warning("%s reaches the network as an even grey. %s", case.name, advice)
    return printable(caption), picture


def _is_old_sheet(path: Path) -> bool:
    """Releases that kept no record of their files drew sheets of this one width."""
    width = preview.contact_sheet([], _SIDE, _COLUMNS, []).width
    with suppress(OSError), PIL.Image.open(path) as picture:
        return (picture.format, picture.mode, picture.width) == ("PNG", "RGB", width)
    return False


def _draw(study: Study, folder: OwnFiles) -> None:
    """A sheet at a time, so that memory does not grow with the table."""
    classes = study.task.classes if study.task.per_pixel else []
    pictures: list[tuple[str, PIL.Image.Image]] = []
    names = (f"thumbnails-{number}.png" for number in itertools.count(1))
    failures: list[Error] = []  # in writing, which are no row's problem

    def write_sheet() -> None:
        sheet = preview.contact_sheet(pictures, _SIDE, _COLUMNS, classes)
        sheet.save(data := io.BytesIO(), "PNG")
        pictures.clear()
        try:
            folder.write(next(filter(folder.is_free, names)), data.getvalue())
        except Error as error:
            failures.append(error)

    def add(case: Case) -> None:
        for part in case.parts:
            if part.paths and not failures:
                pictures.append(_thumbnail(study, part))
            if len(pictures) == _PER_SHEET:
                write_sheet()

    folder.remove_all()
    study.dataset.for_each("Drawing", add)
    if pictures:
        write_sheet()
    if failures:
        raise failures[0]
    print(
        f"Thumbnails are in {folder.path}. Skipped background is dark, and ignored pixels are grey."
    )
