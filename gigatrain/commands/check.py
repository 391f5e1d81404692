"""`check`: every problem in the data, what the data are like, and pictures of them."""

import io
import itertools
import logging
import math
from collections import Counter
from pathlib import Path

import numpy as np
import PIL.Image
import torch

from gigatrain.config.schema import Config
from gigatrain.data.cases import Case, parts_of
from gigatrain.data.inputs import SOURCES, PreparedImage
from gigatrain.data.problems import Problems, counted_warnings
from gigatrain.distributed.job import Job
from gigatrain.errors import Error
from gigatrain.images import preview
from gigatrain.images.masks.labels import IGNORED
from gigatrain.images.masks.layers import class_counts
from gigatrain.models.build import is_stock
from gigatrain.models.weights import refuse_misfit
from gigatrain.store.outputs import OutputFolder
from gigatrain.store.run import Run
from gigatrain.tasks.network import make_network
from gigatrain.text import printable
from gigatrain.train.opening import open_study
from gigatrain.train.study import Study

log = logging.getLogger("gigatrain.images")

_SIDE, _COLUMNS, _PER_SHEET = 256, 6, 48
_FLAT = 8  # grey levels


def check(config: Config, output: Path, quick: bool) -> None:
    """Check a config's data. Raises with the list of problems, if there are any."""
    with counted_warnings() as warnings:
        _check(config, output, quick)
    print(warnings.summary())


def _check(config: Config, output: Path, quick: bool) -> None:
    problems = Problems(config.data.table, tolerant=True)
    try:
        job = Job(device=torch.device("cpu"))
        study = open_study(config, job, problems, "some" if quick else "all")
        _try_network(study)
        if config.model.start_from:
            _ = Run.at(config.model.start_from).card
        study.prepare()
        counts = study.dataset.for_each(
            "Counting labels", lambda case: {part: _labels(study, part) for part in case.parts}
        )
        _print_summary(study, {part: n for own in counts.values() for part, n in own.items()})
        if SOURCES[config.data.source].has_pixels:
            _draw(study, OutputFolder(output, "check"))
    except Error as error:  # of the whole table, often because of the rows' problems
        raise Error("\n".join([*problems.lines(), str(error)])) from None
    if lines := problems.lines():
        heading = f"{len(lines)} problems:" if len(lines) > 1 else "1 problem:"
        raise Error("\n".join([heading, *lines]))


def _labels(study: Study, case: Case) -> dict[int, int]:
    sample = study.sample(case)
    labels = sample.labels or sample.source.evidence
    return class_counts(labels) if labels else {}


def _try_network(study: Study) -> None:
    """Build a network whose weights may not fit, and raise if they do not."""
    model = study.spec.model
    if model.is_factory or (model.pretrained and not is_stock(model)):
        try:
            network = make_network(study.spec, study.task.outputs, study.preprocessing, True)
        except Error as error:  # training may happen on another machine, which has the files
            logging.getLogger("gigatrain").warning("%s", error)
        else:
            refuse_misfit(network.misfit, model, model.name)


def _print_summary(study: Study, counts: dict[Case, dict[int, int]]) -> None:
    dataset, preprocessing = study.dataset, study.preprocessing
    for split in filter(dataset.of_split, ("train", "val", "test")):
        cases = dataset.of_split(split)
        named = any(i.kind == "patient" and i.binding for case in cases for i in case.identifiers)
        of_patients = f"; patients: {len({case.cluster for case in cases})}" if named else ""
        print(f"{split} images: {study.count(split)}{of_patients}")
        if (
            len(annotated := [part for part in parts_of(cases) if counts[part]])
            < len(parts_of(cases))
            and study.task.mask_classes
        ):
            print(f"  annotated, with or without findings: {len(annotated)} images")
        cases = annotated
        pixels = sum((Counter(counts[case]) for case in cases), Counter())
        size = sum(math.prod(study.sample(case).source.image.shape[1:]) for case in cases)
        for number, total in sorted(pixels.items()):
            name = "ignored or skipped" if number == IGNORED else study.task.mask_classes[number]
            images = sum(number in counts[case] for case in cases)
            print(f"  {name}: {100 * total / size:.3g}% of the pixels, in {images} images")
    prepared = [
        PreparedImage(dataset.input(case), study.sample(case).source, preprocessing)
        for case in parts_of(dataset.cases)
        if case.paths
    ]
    for line in SOURCES[preprocessing.source].describe(prepared) if prepared else ():
        print(line)


def _thumbnail(study: Study, case: Case) -> tuple[str, PIL.Image.Image]:
    caption = " ".join((f"line {case.line}: {case.split}", *case.labels[:1], case.paths[0].name))
    is_pooled = not study.task.outputs.dense
    if is_pooled and study.task.mask_classes and not case.only_image.is_annotated:
        caption += " (not annotated)"
    picture = study.thumbnail(case, _SIDE)
    assert picture, "only inputs with pixels are drawn"
    if np.ptp(np.asarray(picture)) < _FLAT:
        advice = "If it is not blank, set data.intensity to percentiles or to a window."
        log.warning("%s is a uniform grey after scaling. %s", case.name, advice)
    return printable(caption), picture


def _draw(study: Study, folder: OutputFolder) -> None:
    """Draw one sheet at a time, so that memory does not grow with the table."""
    classes = study.task.mask_classes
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
        f"Thumbnails are in {folder.path}. Skipped background is dark blue, and the network sees "
        "nothing of it. Ignored pixels are grey."
    )
