"""Derives a segmentation's classes from its masks, its files for each class, or its boxes.

Each function returns fields of `Segmentation`, where their meanings are given.
"""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from gigatrain.config.schema import Data
from gigatrain.data.boxes import box_classes
from gigatrain.data.cases import IGNORE, Case, canonical_label
from gigatrain.data.class_masks import check_class_masks, class_file_numbers
from gigatrain.data.dataset import Dataset
from gigatrain.data.mask_labels import study_labels, study_legend
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.errors import Error
from gigatrain.images.masks.boxes import UNNAMED
from gigatrain.images.masks.labels import IGNORED

Fields = dict[str, Any]

BACKGROUND = "background"
_SPECIAL = {"0": 0, BACKGROUND: 0, IGNORE: IGNORED}


def study_classes(data: Data, dataset: Dataset, preprocessing: Preprocessing) -> Fields:
    """The classes of a new run, and what the values and names in its labels mean."""
    if isinstance(data.mask, dict):
        return _of_class_files(list(data.mask), data, dataset, preprocessing)
    if data.boxes:
        return _of_boxes(data, dataset)
    return _of_masks(data, dataset, preprocessing)


def mask_meanings(classes: list[str], data: Data) -> Fields:
    """What the masks of another table mean. Without `data.labels`, they mean what they did."""
    numbers = _numbers(_given_labels(data), classes)
    return _outside(data) | ({"numbers": numbers} if numbers else {})


def class_file_meanings(data: Data) -> Fields:
    """What the values in a file of one class mean."""
    return _outside(data) | {"numbers": class_file_numbers(_given_labels(data))}


def box_meanings(classes: list[str], data: Data) -> Fields:
    """What the names in another table of boxes mean. By default, each is the class so named."""
    usual = dict.fromkeys(("1", UNNAMED) if len(classes) == 2 else (), classes[1])
    usual |= {"0": "class_0"} if "class_0" in classes else {}
    names = _given_labels(data) or usual | {name: name for name in classes[1:]}
    return _outside(data) | {"box_numbers": _numbers(names, classes)}


def _of_masks(data: Data, dataset: Dataset, preprocessing: Preprocessing) -> Fields:
    names = study_labels(_given_labels(data), dataset, preprocessing)
    classes = _classes(names)
    if not 1 < len(classes) <= IGNORED:
        raise Error(
            f"The masks of {data.table} have {len(classes) - 1} classes besides the "
            f"background, and there must be 1 to {IGNORED - 1}. Check data.mask and labels."
        )
    numbers, regions = _numbers(names, classes), data.regions or {}
    return _outside(data) | {
        "classes": classes,
        "numbers": numbers,
        "values": _label_values(numbers, len(classes)),
        "legend": study_legend(_given_labels(data), dataset, preprocessing),
        "regions": {name: _members(name, regions[name], classes, numbers) for name in regions},
    }


def _of_boxes(data: Data, dataset: Dataset) -> Fields:
    """The classes come from all cases, so that every fold has the same."""
    names = box_classes(dataset.all_cases, _given_labels(data))
    classes = _classes(names)
    if not 1 < len(classes) <= IGNORED:
        raise Error(
            f"The findings in {data.boxes} have {len(classes) - 1} classes, and there must be 1 to "
            f"{IGNORED - 1}. Check data.labels, and the column of classes in data.box_columns."
        )
    numbers = _numbers(names, classes)
    return _outside(data) | {"classes": classes, "independent": True, "box_numbers": numbers}


def _of_class_files(
    names: list[str], data: Data, dataset: Dataset, preprocessing: Preprocessing
) -> Fields:
    if len(names) >= IGNORED:
        raise Error(f"data.mask has {len(names)} classes. Give at most {IGNORED - 1}.")
    images = (image for case in dataset.of_split("train") for image in case.images)
    present = {name for image in images for name, _ in image.class_masks}
    if absent := [name for name in names if name not in present]:
        raise Error(
            f"{data.table}: no training image has a file for the class '{absent[0]}'. Correct "
            "its path in data.mask, which counts from the table's folder, or leave it out."
        )
    meanings = class_file_meanings(data)

    def check(case: Case) -> None:
        opened = dataset.input(case)
        files = opened.files.masks_of(names)
        check_class_masks(files, opened.pyramid, meanings["numbers"], preprocessing.masks)

    dataset.for_each("Reading masks", check)
    return meanings | {"classes": [BACKGROUND, *names], "independent": True}


def _given_labels(data: Data) -> dict[str, str]:
    return {
        canonical_label(key): canonical_label(name) for key, name in (data.labels or {}).items()
    }


def _outside(data: Data) -> Fields:
    return {"outside": _SPECIAL[data.outside]}


def _classes(names: dict[str, str]) -> list[str]:
    """The background, and then each class that the labels are mapped to, in their order."""
    return [BACKGROUND, *dict.fromkeys(n for n in names.values() if n.lower() not in _SPECIAL)]


def _numbers(names: dict[str, str], classes: list[str]) -> dict[str, int]:
    """The number of each label's class, from the name of that class."""
    for name in names.values():
        if name not in classes and name.lower() not in _SPECIAL:
            raise Error(f"data.labels: '{name}' is none of {', '.join(classes)}.")
    return {
        label: classes.index(name) if name in classes else _SPECIAL[name.lower()]
        for label, name in names.items()
    }


def _members(
    region: str, given: Sequence[str], classes: list[str], numbers: dict[str, int]
) -> list[int]:
    """The numbers of a region's classes, which are `given` by name or by mask value."""
    known = {name: n for n, name in enumerate(classes)} | numbers
    for name in map(canonical_label, given):
        if known.get(name, 0) in (0, IGNORED):
            raise Error(
                f"data.regions: '{name}' of {region} is no class or mask value of the "
                f"foreground, which has {', '.join(classes[1:])}. Correct it, or add it "
                "to data.labels."
            )
    return sorted({known[canonical_label(name)] for name in given})


def _label_values(numbers: dict[str, int], count: int) -> list[int]:
    """The value of each class in the user's masks. The list is empty if they are 0, 1, 2 and so on.

    Of several values, a class takes the first. One that has only names or colours takes the lowest
    value that means nothing else.
    """
    meanings = {0: 0} | {int(k): n for k, n in numbers.items() if re.fullmatch(r"-?\d+", k)}
    firsts = {number: value for value, number in reversed(meanings.items())}
    free = (value for value in itertools.count() if value not in meanings)
    values = [firsts[number] if number in firsts else next(free) for number in range(count)]
    return [] if values == list(range(count)) else values
