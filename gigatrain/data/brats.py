"""The data sets of the BraTS challenges, whose editions give their labels different meanings."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gigatrain.data.layouts import (
    BRATS_SEQUENCES,
    Layout,
    Scan,
    by_channel,
    case_and_channel,
    image_files,
)
from gigatrain.errors import Error
from gigatrain.images.formats import read_pyramid
from gigatrain.images.masks.labels import label_counts, open_labels
from gigatrain.text import bare_name


class _Edition(NamedTuple):
    name: str
    classes: dict[int, str]  # by their values in the masks

    def values(self, *names: str) -> list[int]:
        return [value for value, name in self.classes.items() if name in names]


_UNTIL_2016 = _Edition(
    "BraTS until 2016", {1: "necrosis", 2: "oedema", 3: "non_enhancing", 4: "enhancing"}
)
_UNTIL_2022 = _Edition("BraTS 2017 to 2022", {1: "necrosis", 2: "oedema", 4: "enhancing"})
_SINCE_2023 = _Edition("BraTS since 2023", {1: "necrosis", 2: "oedema", 3: "enhancing"})
_AFTER_TREATMENT = _Edition(
    "BraTS after treatment", {1: "non_enhancing", 2: "oedema", 3: "enhancing", 4: "cavity"}
)
_CHILDREN_2023 = _Edition("BraTS-PED 2023", {1: "non_enhancing", 2: "oedema", 3: "enhancing"})
_CHILDREN = _Edition(
    "BraTS-PED since 2024", {1: "enhancing", 2: "non_enhancing", 3: "cyst", 4: "oedema"}
)
_RADIOTHERAPY = _Edition("BraTS-MEN-RT", {1: "gtv"})

_CORE = "necrosis", "non_enhancing", "cyst", "enhancing"
_REGIONS = {
    "whole": (*_CORE, "oedema"),
    "core": _CORE,
    "enhancing": ("enhancing",),
    "cyst": ("cyst",),
    "cavity": ("cavity",),
}
# So many masks are read to see which values an edition uses. `check` refuses any that they lack.
_MASKS_READ = 30


def read_brats(folder: Path) -> Layout | None:
    """The cases such as `case/case-t1n.nii.gz` with `case-seg.nii.gz`, or None if it has none."""
    files = image_files(folder, "**/[!.]*.nii*")
    endings = {case_and_channel(path)[1] for path in files}
    channels = [name for name in BRATS_SEQUENCES.values() if name in endings]
    radiotherapy = channels == ["t1ce"] and "gtv" in endings
    if len(channels) < 2 and not radiotherapy:
        return None
    scans, others = by_channel(files, channels)
    named = {case_and_channel(path): path for path in others}
    ending = "gtv" if radiotherapy else "seg"
    labelled = [
        scan._replace(mask=mask)
        for scan in scans
        if (mask := named.get((case_and_channel(scan.images[0])[0], ending)))
    ]
    if not labelled:
        return None
    if len(labelled) < len(scans):
        print(f"{len(scans) - len(labelled)} cases have no mask, and are left out.")
    edition = _RADIOTHERAPY if radiotherapy else _common_edition(folder, labelled)
    labels = {str(value): name for value, name in edition.classes.items()}
    regions = {
        region: values for region, names in _REGIONS.items() if (values := edition.values(*names))
    }
    return Layout(edition.name, channels, labelled, labels, regions)


def _common_edition(folder: Path, scans: Sequence[Scan]) -> _Edition:
    """The edition whose labels fit all scans, which may be from several challenges."""
    challenges = defaultdict(list)
    for scan in scans:
        # The sequences have had new names since 2023.
        renamed = bare_name(scan.images[0]).casefold().endswith(tuple(BRATS_SEQUENCES))
        challenges["-ped-" in scan.name.casefold(), renamed].append(scan)
    editions = [
        _edition_of_children(members) if children else _edition_of_adults(members, renamed)
        for (children, renamed), members in challenges.items()
    ]
    widest = max(editions, key=lambda edition: len(edition.classes))
    for edition in editions:
        if edition.values("enhancing") != widest.values("enhancing"):
            raise Error(
                f"{folder} has cases of {widest.name} and of {edition.name}, whose masks give one "
                "value different meanings. Give the folder of one edition."
            )
    return widest


def _edition_of_adults(scans: Sequence[Scan], renamed: bool) -> _Edition:
    values = set().union(*map(_mask_values, scans[:: -(-len(scans) // _MASKS_READ)]))
    if {3, 4} <= values:
        return _AFTER_TREATMENT if renamed else _UNTIL_2016
    return _SINCE_2023 if 3 in values or (renamed and 4 not in values) else _UNTIL_2022


def _edition_of_children(scans: Sequence[Scan]) -> _Edition:
    """The edition of paediatric scans. File names are alike; only the later has the label 4."""
    if any(4 in _mask_values(scan) for scan in scans):
        return _CHILDREN
    folders = [str(scan.images[0].absolute().parent.parent) for scan in scans]
    years = {year for name in folders for year in re.findall(r"(?i)brats[^/\d]*(202\d)", name)[-1:]}
    if years == {"2023"} or (not years and len(scans) >= _MASKS_READ):
        return _CHILDREN_2023
    if years and "2023" not in years:
        return _CHILDREN
    raise Error(
        f"The masks of BraTS-PED in {folders[0]} do not show their edition. Enhancing tumour is 3 "
        "in 2023, and 1 since. Put the cases into one folder with the year, such as BraTS2024."
    )


def _mask_values(scan: Scan) -> set[int]:
    assert scan.mask
    return set(label_counts(open_labels(scan.mask, read_pyramid(scan.images[0]), None)))
