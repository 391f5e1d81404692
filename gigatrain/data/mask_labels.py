"""The labels of a study's masks. Each must mean the same in every mask, and none may be lost."""

import logging
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from gigatrain.data.cases import IGNORE, Case
from gigatrain.data.dataset import Dataset
from gigatrain.data.masks import Contents, contents_of, legend_of
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.errors import Error
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.masks.options import MaskOptions
from gigatrain.text import natural

log = logging.getLogger("gigatrain")

Masks = Mapping[Path, Contents]
Meaning = tuple[str, str, Path | str]  # a value, its colour or segment name, and the file

_BLACK, _WHITE = "#000000", "#ffffff"
# Classes such as organ, tumour and cyst also count up from 1, but they are few.
_FEW_CLASSES, _MANY_CLASSES = 5, 20


def study_labels(
    given: dict[str, str], dataset: Dataset, preprocessing: Preprocessing
) -> dict[str, str]:
    """The class of each value, name and colour: as `given` in data.labels, or as found."""
    if given:
        return given
    masks = _read(dataset, preprocessing, {case.only_image.mask for case in dataset.cases})
    if preprocessing.masks.version > 1:
        _check_not_objects(masks)
    names = _classes(masks)
    if preprocessing.masks.version == 1:
        return names
    _check_white(names)
    check_background(masks)
    _check_covered(masks)
    _check_one_kind(masks, names)
    # Slicer's users type each name anew in every file.
    spellings: dict[str, str] = {}
    names = {label: spellings.setdefault(name.casefold(), name) for label, name in names.items()}
    return names | _aliases(masks, names)


def _read(dataset: Dataset, preprocessing: Preprocessing, wanted: set[Path | None]) -> Masks:
    options = preprocessing.masks
    spacing = preprocessing.spacing if options.version == 1 else None

    def read(case: Case) -> Contents:
        path = case.only_image.mask
        return contents_of(path if path in wanted else None, dataset.image(case), spacing, options)

    by_case = dataset.for_each("Reading masks", read)
    return {path: mask for case, mask in by_case.items() if (path := case.only_image.mask)}


def _check_not_objects(masks: Masks) -> None:
    """Raise if the values seem to number the objects in each mask, such as nuclei or glands.

    Such values count from 1 to a number that differs between masks, or else seldom recur. A class
    that a mask lacks leaves a gap instead.
    """
    each = [
        {int(label) for label in own.labels if label.isdecimal()} - {0}
        for own in masks.values()
        if not own.are_names and (own.has_palette or not any(own.labels.values()))
    ]
    each = [values if 254 in values else values - {255} for values in each]  # 255 is unlabelled
    if not (each := list(filter(None, each))):
        return
    counts, uses = list(map(len, each)), Counter(value for values in each for value in values)
    gapless = sum(max(values) == len(values) for values in each)
    count_up = max(counts) > _FEW_CLASSES and len(set(counts)) > 2 and gapless >= 0.9 * len(each)
    single = sum(count == 1 for count in uses.values())
    seldom_recur = len(each) > 2 and len(uses) > _MANY_CLASSES and 2 * single > len(uses)
    if count_up or seldom_recur or len(uses) > 255:
        raise Error(
            f"The masks, such as {next(iter(masks))}, have {min(counts)} to {max(counts)} values "
            "each, which seem to number objects (instances) and not classes. To segment all "
            'objects as one class, set data.labels: {"*": object}. If the values are classes, '
            "list them there, as in {1: liver, 2: spleen}."
        )


def _classes(masks: Masks) -> dict[str, str]:
    """The class of each mask value or name. Beside others, 255 and negatives are ignored."""
    each = {path: set(own.labels) for path, own in masks.items()}
    labels = sorted(set().union(*each.values()) - {"0"}, key=natural)
    if labels == ["255"]:
        return {"255": "foreground"}
    for path, own in each.items():
        if {"253", "254", "255"} <= own:
            raise Error(
                f"{path} has shades between 0 and 255, as JPEG and smoothing leave them. "
                "Threshold the masks and save them as PNG, or map every value in data.labels."
            )
    if "255" in labels and not any("255" in own and own - {"0", "255"} for own in each.values()):
        other = next(label for label in labels if label != "255")
        raise Error(
            f"Some masks have only 0 and 255, and others have {other}. Say in data.labels what "
            f"255 is, as in {{{other}: lesion, 255: lesion}} or 255: {IGNORE}."
        )
    ignored = [label for label in labels if re.fullmatch(r"-\d+|255", label)]
    if ignored:
        log.info(
            "Pixels of the value %s are ignored; data.labels can change that", " or ".join(ignored)
        )
    return {label: IGNORE if label in ignored else label for label in labels}


def _check_white(names: Mapping[str, str]) -> None:
    """Raise if 255 is ambiguous: it means "unlabelled" beside 1, 2, 3, but not beside greys."""
    values = [int(label) for label in names if label.isdecimal() and label != "255"]
    if "255" in names and values and max(values) > 2 * len(values):
        listed = ", ".join(f"{value}: class{k}" for k, value in enumerate(values, start=1))
        raise Error(
            f"The masks have the values {', '.join(map(str, values))} and 255, so 255 (white) may "
            "be a class, the background or unlabelled. Say which in data.labels, as in "
            f"{{{listed}, 255: class{len(values) + 1}}}, 255: background or 255: {IGNORE}."
        )


def check_background(masks: Masks) -> None:
    """Raise if a palette leaves it unclear which value is the background.

    Tools that shrink a PNG order its palette freely, so the background need not be index 0. It is
    mostly black or white, and a transparent colour is read as white.
    """
    for path, contents in masks.items():
        if (first := contents.labels.get("0")) in (None, _BLACK):
            continue
        for label, colour in contents.labels.items():
            if colour in (_BLACK, _WHITE) and colour != first:
                raise Error(
                    f"In the palette of {path}, the value 0 is {first} and {label} is {colour}, so "
                    "either may be the background. Give each colour its class in data.labels, as "
                    f'in {{"{first}": lesion, "{colour}": background}}.'
                )


def _check_covered(masks: Masks) -> None:
    for path, mask in masks.items():
        if mask.covered:
            raise Error(
                f"In {path}, other shapes cover all of {mask.covered!r}, and a pixel has only one "
                "class. List the classes to train on in data.labels. Of two equal shapes, the "
                "later line is painted on top, and data.regions joins parts into a whole."
            )


def _check_one_kind(masks: Masks, names: Mapping[str, str]) -> None:
    """Raise if a name in one mask and a value in another may be the same class."""
    named, valued = (
        {
            label: path
            for path, own in masks.items()
            for label in own.labels
            if own.are_names == kind and names.get(label, IGNORE) != IGNORE
        }
        for kind in (True, False)
    )
    name = min(named.keys() - valued.keys(), default=None)
    value = min(valued.keys() - named.keys(), default=None)
    if name and value:
        raise Error(
            f"{named[name]} has the name {name!r}, and {valued[value]} has the value {value}, "
            "which may be the same class. Give both a class in data.labels, as in "
            f"{{{name}: {name}, {value}: {name}}}."
        )


def _kind(meaning: str) -> str:
    return "colour" if meaning.startswith("#") else "name"


def _by_meaning(kind: str, meanings: list[Meaning]) -> str:
    """The advice to map colours or names, with the first few as an example."""
    texts = sorted({text for label, text, _ in meanings if label != "0" and _kind(text) == kind})
    listed = ", ".join(f'"{text}": class{k}' for k, text in enumerate(texts[:4], start=1))
    return f"Give each {kind} its class in data.labels, as in {{{listed}}}."


def _meanings(masks: Masks) -> list[Meaning]:
    """The colours and names that tell a value from the others in its file."""
    return [
        (label, meaning, path)
        for path, contents in masks.items()
        for label, meaning in contents.labels.items()
        if meaning and list(contents.labels.values()).count(meaning) == 1
    ]


def _check_not_swapped(meanings: list[Meaning], names: Mapping[str, object]) -> None:
    """Raise if one colour or name belongs to different classes in two masks."""
    first: dict[str, tuple[str, Path | str]] = {}
    for label, meaning, path in meanings:
        kind, earlier = _kind(meaning), first.setdefault(meaning.casefold(), (label, path))
        if names.get(earlier[0]) != names.get(label):
            raise Error(
                f"The {kind} {meaning} has the value {earlier[0]} in {earlier[1]} and "
                f"{label} in {path}, so it would become two classes. {_by_meaning(kind, meanings)}"
            )


def _aliases(masks: Masks, names: Mapping[str, str]) -> dict[str, str]:
    """The class of each colour and segment name. Raises unless the masks agree on them.

    They are stored with the model, so a test mask with other values is still read rightly.
    """
    meanings = _meanings(masks)
    _check_not_swapped(meanings, names)
    first: dict[tuple[str, str], tuple[str, Path | str]] = {}
    for label, meaning, path in meanings:
        kind = _kind(meaning)
        earlier, file = first.setdefault((label, kind), (meaning, path))
        if earlier.casefold() != meaning.casefold() and label in names:
            raise Error(
                f"The value {label} has the {kind} {earlier} in {file} and {meaning} in "
                f"{path}, and both would become one class. {_by_meaning(kind, meanings)} "
                "If they are one class, list the values there."
            )
    # Only a palette can be in another order. Its colours must then tell all values apart.
    described = sum(bool(meaning) for mask in masks.values() for meaning in mask.labels.values())
    by_colour = described == len(meanings) and any(mask.has_palette for mask in masks.values())
    return {
        meaning: names.get(label, "background")
        for label, meaning, _ in meanings
        if (by_colour if _kind(meaning) == "colour" else not meaning.isdecimal())
        and meaning not in names
    }


def study_legend(
    given: Mapping[str, str], dataset: Dataset, preprocessing: Preprocessing
) -> dict[str, str]:
    """The value of each colour and segment name, where data.labels goes by values.

    Raises if the masks give one of them to different classes.
    """
    if preprocessing.masks.version == 1 or not any(map(str.isdecimal, given)):
        return {}
    by_case = dataset.for_each("Reading masks", lambda case: legend_of(case.only_image.mask))
    legends = {path: own for case, own in by_case.items() if own and (path := case.only_image.mask)}
    masks: Masks = {
        path: Contents({str(value): text for value, text in own if str(value) in ("0", *given)})
        for path, own in legends.items()
    }
    if len(set(legends.values())) > 1:  # then only the values that have pixels count
        masks = _read(dataset, preprocessing, set(legends))
    listed = {text.casefold() for pair in given.items() for text in pair}
    by_value = [own for own in _meanings(masks) if own[1].casefold() not in listed]
    _check_not_swapped(by_value, given)
    return {meaning: label for label, meaning, _ in by_value}


def check_legend(
    legend: Mapping[str, str],
    numbers: Mapping[str, int],
    path: Path | None,
    pyramid: Pyramid,
    options: MaskOptions,
) -> None:
    """Raise if a mask gives a colour or name of the study's `legend` to another class."""
    if legend and path and legend_of(path):
        trained: list[Meaning] = [(v, text, "the training masks") for text, v in legend.items()]
        own = _meanings({path: contents_of(path, pyramid, None, options)})
        _check_not_swapped(trained + own, {"0": 0, **numbers})
