"""Finds the images to predict in files, folders and tables."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gigatrain.config.schema import Data
from gigatrain.data.inputs import read_inputs
from gigatrain.data.layouts import by_channel, total_segmentator
from gigatrain.errors import Error
from gigatrain.features.files import SUFFIXES
from gigatrain.images.formats import looks_like_image
from gigatrain.images.opening import Spacing
from gigatrain.runs.inference.results import read_journal
from gigatrain.runs.saved.folder import read_card, read_config
from gigatrain.text import natural

TABLES = ".csv", ".tsv", ".xlsx"


@dataclass(frozen=True)
class Input:
    path: Path
    foreground: Path | None = None
    source_spacing: Spacing | None = None
    slide: Path | None = None  # if `path` is a feature file
    group: tuple[tuple[str, str], ...] = ()  # each column of `data.score_by`, with its cell
    # Inputs with the same cells of data.bag are one case.
    bag: tuple[str, ...] = ()
    table: Path | None = None
    covariates: dict[str, str] = field(default_factory=dict)
    channels: tuple[Path, ...] = ()  # the further files of the image
    name: str = ""  # of its case, where the file's name does not say it


def images_in(folder: Path, skipped: Path | None = None) -> Iterator[Path]:
    """At any depth. A folder that is one image, such as a DICOM series, is not entered."""
    for path in sorted(folder.glob("[!.]*"), key=lambda path: natural(path.name)):
        if looks_like_image(path):
            yield path
        elif path.is_dir() and not (skipped and skipped.exists() and path.samefile(skipped)):
            yield from images_in(path, skipped)


def _feature_files_in(folder: Path) -> list[Path]:
    """Not in its folders, where CLAM has each slide twice, and TRIDENT has other encoders."""
    found = (path for path in folder.glob("[!.]*") if path.suffix.lower() in SUFFIXES)
    if not (files := sorted(found, key=lambda path: natural(path.name))):
        raise Error(f"The model takes feature files, and {folder} has no .h5 or .pt file in it.")
    return files


def _results_in(folder: Path, output: Path) -> set[Path]:
    """The files of earlier results, if those were written into the folder of images."""
    if not (output.is_dir() and folder.samefile(output)):
        return set()
    entries = read_journal(output)[0].values()
    return {folder / entry.row["id"] / name for entry in entries for name in entry.files}


def find_inputs(given: Sequence[Path], run: Path | None, output: Path) -> list[Input]:
    """A table names its images as the run's own table did, or in a column `image`."""
    found: list[Input] = []
    channels = read_card(run).preprocessing.channel_files if run else ()
    named, met = list[Path](), list[Path]()  # files that may be channels: as given, or in folders
    for path in given:
        if path.suffix.lower() in TABLES:
            data = Data(table=path)
            if run:
                data = read_config(run, [f"data.table={path}"]).data
            found += _inputs_of(data)
        elif path.is_dir() and run and read_card(run).preprocessing.of_features:
            found += map(Input, _feature_files_in(path))
        elif path.is_dir() and not looks_like_image(path):
            inside = _inputs_in(path, output)
            if channels:
                met += [one.path for one in inside]
            else:
                found += inside
        elif channels:
            named.append(path)
        else:
            found.append(Input(path))
    if named or met:
        scans, others = by_channel(dict.fromkeys(named + met), channels)
        found += [Input(s.images[0], channels=s.images[1:], name=s.name) for s in scans]
        # One file may hold all the channels. In a folder of cases, the others are masks.
        found += [Input(path) for path in others if path in named or not scans]
    return _each_once(found)


def _inputs_in(folder: Path, output: Path) -> list[Input]:
    """Of a data set in a known layout, the images without their masks."""
    if layout := total_segmentator(folder):
        names = sorted({scan.images[0].name for scan in layout.scans})
        images = (c / name for c in (folder, *sorted(folder.glob("[!.]*/"))) for name in names)
        return [Input(path, name=path.absolute().parent.name) for path in images if path.exists()]
    if (folder / "dataset.json").is_file() and (folder / "imagesTr").is_dir():
        has_tests = any((folder / "imagesTs").glob("[!.]*"))
        folder /= "imagesTs" if has_tests else "imagesTr"
    written = _results_in(folder, output)
    if not (inside := [path for path in images_in(folder, output) if path not in written]):
        raise Error(f"There is no image in {folder}. Check the path.")
    return list(map(Input, inside))


def _inputs_of(data: Data) -> Iterator[Input]:
    for case in read_inputs(data):
        cells = dict(zip(data.covariates or (), case.covariates, strict=True))
        group = tuple(zip(data.score_by or (), case.group, strict=False))
        for image in case.images:
            if image.path:
                one = Input(image.path, image.foreground, image.source_spacing, image.slide, group)
                one = replace(one, channels=image.paths[1:])
                yield replace(one, bag=case.bag, table=data.table, covariates=cells)


def _each_once(found: Sequence[Input]) -> list[Input]:
    inputs: dict[str, Input] = {}
    for item in found:
        before = inputs.get(key := os.path.normpath(item.path.absolute()), item)
        if (before.bag, before.covariates, before.channels) != (
            item.bag,
            item.covariates,
            item.channels,
        ):
            raise Error(
                f"{item.path} is given twice, in different bags or with different covariates or "
                "channels. An image has one result in a folder, so predict into separate ones."
            )
        inputs[key] = item
    return list(inputs.values())


def cases_in(inputs: Sequence[Input]) -> list[list[Input]]:
    """The inputs that are predicted together."""
    cases = defaultdict(list)
    for number, item in enumerate(inputs):
        cases[item.bag or number].append(item)
    for first, *rest in cases.values():
        for other in (other for other in rest if other.table != first.table):
            raise Error(
                f"The bag '{', '.join(first.bag)}' is in {first.table} and in {other.table}. Join "
                "the tables if it is one case, or else predict them into separate folders."
            )
    return list(cases.values())
