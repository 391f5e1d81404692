"""Finds the cases to predict in files, folders and tables."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gigatrain.config.schema import Data
from gigatrain.data.cases import Case, ImageFiles, parts_of
from gigatrain.data.inputs import SOURCES
from gigatrain.data.layouts import by_channel, total_segmentator
from gigatrain.data.table import is_table
from gigatrain.data.unlabelled import read_inputs
from gigatrain.errors import Error
from gigatrain.images.formats import looks_like_image, read_pyramid
from gigatrain.images.opening import Spacing
from gigatrain.infer.predictions import written_files
from gigatrain.store.run import Run
from gigatrain.text import bare_name, natural

KEPT_PATCHES = "kept-patches"  # the folder of `embed`'s pictures, which are no input


@dataclass(frozen=True)
class Stated:
    """The user's overrides for all images, in place of what their files or table say."""

    source_mpp: float | None = None
    source_spacing: Spacing | None = None
    foreground: str | None = None  # a path, with {stem} for the image's name

    def __post_init__(self) -> None:
        if self.source_mpp is not None and self.source_spacing is not None:
            raise Error("Give either source_mpp or source_spacing, not both.")
        if self.source_mpp is not None and not 0 < self.source_mpp < float("inf"):
            raise Error(f"source_mpp must be above zero, not {self.source_mpp}.")

    def applied(self, files: ImageFiles) -> ImageFiles:
        spacing = self.source_mpp / 1000 if self.source_mpp else self.source_spacing
        if spacing is not None:
            files = replace(
                files, source_spacing=tuple(spacing) if isinstance(spacing, Sequence) else spacing
            )
        if self.foreground:
            mask = Path(self.foreground.replace("{stem}", files.paths[0].stem))
            files = replace(files, foreground=mask)
        return files


def case_of(*paths: Path, name: str = "") -> Case:
    """A case of one image, which has a file for each channel or one for all."""
    return Case(0, (ImageFiles(paths, name=name),))


def images_in(folder: Path, skipped: Path | None = None) -> Iterator[Path]:
    """The images at any depth. A folder that is one image, as a DICOM series, is not entered."""
    for path in sorted(folder.glob("[!.]*"), key=lambda path: natural(path.name)):
        if path.name == KEPT_PATCHES:
            continue
        if looks_like_image(path):
            yield path
        elif path.is_dir() and not (skipped and skipped.exists() and path.samefile(skipped)):
            yield from images_in(path, skipped)


def find_cases(paths: Sequence[Path], run: Run | None, output: Path, stated: Stated) -> list[Case]:
    """The cases in files, folders and tables. A table uses the run's columns, or `image`."""
    images: list[tuple[Case, Path | None]] = []  # each as a case of its own, with its table
    channels = run.card.preprocessing.channel_files if run else ()
    source = SOURCES[run.card.preprocessing.source if run else "pixels"]
    named, met = list[Path](), list[Path]()  # files that may be channels: as given, or in folders
    for path in paths:
        if is_table(path):
            data = run.config([f"data.table={path}"]).data if run else Data(table=path)
            images += [(part, data.table) for part in parts_of(read_inputs(data)) if part.paths]
        elif path.is_dir() and (files := source.files_in(path)):
            images += [(case_of(file), None) for file in files]
        elif path.is_dir() and not looks_like_image(path):
            inside = _cases_in(path, output)
            met += [case.paths[0] for case in inside if channels]
            images += [(case, None) for case in inside if not channels]
        elif channels:
            named.append(path)
        else:
            images.append((case_of(path), None))
    if named or met:
        is_complete = {path: _is_colour_picture(path, run) for path in named + met}
        complete = [path for path in is_complete if is_complete[path]]
        single = [path for path in is_complete if not is_complete[path]]
        scans, others = by_channel(single, channels)
        images += [(case_of(path), None) for path in complete]
        images += [(case_of(*scan.images, name=scan.name), None) for scan in scans]
        # One file may hold all the channels. In a folder of cases, the others are masks.
        images += [
            (case_of(path), None) for path in others if path in named or not (scans or complete)
        ]
    cases = _bagged(_each_once(images))
    return [replace(case, images=tuple(map(stated.applied, case.images))) for case in cases]


def _is_colour_picture(path: Path, run: Run | None) -> bool:
    """Whether a file has all channels of a 2D model, though nnU-Net names it like the first."""
    if not run or run.card.preprocessing.rank != 2 or not bare_name(path).endswith("_0000"):
        return False
    try:
        return read_pyramid(path).levels[0].shape[0] > 1
    except Error:  # it is reported with its row
        return False


def _cases_in(folder: Path, output: Path) -> list[Case]:
    """The images in a folder. Of a data set in a known layout, the masks are left out."""
    if layout := total_segmentator(folder):
        names = sorted({scan.images[0].name for scan in layout.scans})
        images = (c / name for c in (folder, *sorted(folder.glob("[!.]*/"))) for name in names)
        return [case_of(path, name=path.absolute().parent.name) for path in images if path.exists()]
    if (folder / "dataset.json").is_file() and (folder / "imagesTr").is_dir():
        has_tests = any((folder / "imagesTs").glob("[!.]*"))
        folder /= "imagesTs" if has_tests else "imagesTr"
    written = written_files(folder) if output.is_dir() and folder.samefile(output) else set()
    if not (inside := [path for path in images_in(folder, output) if path not in written]):
        raise Error(f"There is no image in {folder}. Check the path.")
    return list(map(case_of, inside))


def _each_once(images: Sequence[tuple[Case, Path | None]]) -> list[tuple[Case, Path | None]]:
    by_path: dict[str, tuple[Case, Path | None]] = {}
    for case, table in images:
        before = by_path.get(key := os.path.normpath(case.paths[0].absolute()), (case, table))[0]
        facts = [(one.bag, one.covariates, one.paths[1:]) for one in (before, case)]
        if facts[0] != facts[1]:
            raise Error(
                f"{case.paths[0]} is given twice, in different bags or with different covariates "
                "or channels. An image has one result in a folder, so predict into separate ones."
            )
        by_path[key] = case, table
    return list(by_path.values())


def _bagged(images: Sequence[tuple[Case, Path | None]]) -> list[Case]:
    bags, tables = defaultdict[object, list[Case]](list), dict[object, Path | None]()
    for number, (case, table) in enumerate(images):
        bags[key := case.bag or number].append(case)
        if tables.setdefault(key, table) != table:
            raise Error(
                f"The bag '{', '.join(case.bag)}' is in {tables[key]} and in {table}. Join "
                "the tables if it is one case, or else predict them into separate folders."
            )
    return [replace(bag[0], images=tuple(case.only_image for case in bag)) for bag in bags.values()]
