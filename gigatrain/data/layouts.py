"""Data sets as nnU-Net, the Decathlon, BraTS and TotalSegmentator lay them out."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gigatrain.data.table import read_table
from gigatrain.errors import Error
from gigatrain.images.formats import looks_like_image, read_pyramid
from gigatrain.images.masks.labels import label_counts, open_labels
from gigatrain.text import as_path, bare_name, natural

# BraTS renamed its sequences in 2023.
_BRATS = {"t1n": "t1", "t1c": "t1ce", "t2w": "t2", "t2f": "flair"}
_MASKS_READ = 10  # to see which values an edition of BraTS uses


class Scan(NamedTuple):
    name: str
    images: tuple[Path, ...]  # a file for each channel
    mask: Path | None = None
    split: str = ""


@dataclass
class Layout:
    name: str
    channels: list[str]  # one for each file of an image
    scans: list[Scan]
    modalities: list[str] = field(default_factory=list)  # of each channel, where they are stated
    labels: dict[str, str] = field(default_factory=dict)  # as in a config
    regions: dict[str, list[int]] = field(default_factory=dict)


def find_layout(folder: Path) -> Layout | None:
    if (path := folder / "dataset.json").is_file():
        try:
            return _described(folder, json.loads(path.read_bytes()))
        except (ValueError, OverflowError, KeyError, TypeError, AttributeError) as error:
            raise Error(
                f"{path} is no dataset.json of nnU-Net or the Decathlon ({type(error).__name__}: "
                f"{error}). It needs labels, and channel_names or modality."
            ) from None
    return total_segmentator(folder) or _brats(folder)


def _case_and_channel(path: Path) -> tuple[Path, str]:
    """`a/case_0001.nii.gz` is channel 0001 of `a/case`, and `a/pet.nii.gz` channel pet of `a`."""
    *case, channel = re.split(r"[-_ ](?=[^-_ ]+$)", bare_name(path))
    channel = _BRATS.get(channel.casefold(), channel.casefold())
    return path.parent / case[0] if case and case[0] else path.parent, channel


def by_channel(paths: Iterable[Path], channels: Sequence[str]) -> tuple[list[Scan], list[Path]]:
    """Group files into images, by a name that ends in a channel's own or in its number.

    `channels` are columns or templates. Also returns the files that are no channel.
    """
    names = [_case_and_channel(Path(text))[1] for text in channels]
    numbers = {f"{number:04}": number for number in range(len(names))}
    numbers |= {name: number for number, name in enumerate(names) if names.count(name) == 1}
    found: dict[Path, dict[int, Path]] = defaultdict(dict)
    others = []
    for path in paths:
        case, channel = _case_and_channel(path)
        if channel not in numbers:
            others.append(path)
        elif (other := found[case].setdefault(numbers[channel], path)) != path:
            raise Error(f"{other} and {path} are the same channel of one case. Move one away.")
    for case, files in found.items():
        for number in sorted(set(range(len(names))) - files.keys()):
            raise Error(
                f"The case {case} lacks the channel {channels[number]}. Add a file whose name ends "
                f"in _{names[number]} or _{number:04}, or move the case away."
            )
    scans = [
        Scan(case.absolute().name, tuple(files[k] for k in sorted(files)))
        for case, files in found.items()
    ]
    return scans, others


def _images(folder: Path, pattern: str = "[!.]*") -> list[Path]:
    files = (path for path in folder.glob(pattern) if path.is_file() and looks_like_image(path))
    return sorted(files, key=lambda path: natural(str(path)))


def _described(folder: Path, notes: dict[str, Any]) -> Layout:
    given = notes.get("channel_names") or notes["modality"]
    modalities = [str(given[key]).strip() for key in sorted(given, key=int)]
    images, masks = _images(folder / "imagesTr"), _images(folder / "labelsTr")
    numbered = any(_case_and_channel(path)[1] == "0000" for path in images)
    listed = [folder / as_path(case["image"]) for case in notes.get("training", ())]
    if numbered and not (listed and listed[0].exists()):
        # The three channels of a colour picture are in one file.
        in_one = read_pyramid(images[0]).levels[0].shape[0] == len(modalities)
        channels = ["image"] if in_one else modalities
        (scans, others), name = by_channel(images, channels), "nnU-Net"
        for path in others:
            raise Error(
                f"{path} is none of the {len(channels)} channels in {folder / 'dataset.json'}. "
                "Add it to channel_names, or move it away."
            )
    else:
        channels, name = ["image"], "the Decathlon"
        scans = [Scan(bare_name(path), (path,)) for path in images]
    named = {bare_name(mask): mask for mask in masks}
    for case in sorted(named.keys() ^ {scan.name for scan in scans}):
        lacking = folder / ("imagesTr" if case in named else "labelsTr")
        raise Error(f"The case {case} has no file in {lacking}. Add it, or move the case away.")
    scans = [scan._replace(mask=named[scan.name]) for scan in scans]
    return Layout(name, channels, scans, modalities, *_labels(notes["labels"]))


def _labels(given: dict[str, Any]) -> tuple[dict[str, str], dict[str, list[int]]]:
    """The classes by value, and any regions. The Decathlon's keys are values, not names."""
    if all(key.isdecimal() and isinstance(name, str) for key, name in given.items()):
        return {key: given[key] for key in sorted(given, key=int) if int(key)}, {}
    sets = {n: list(map(int, v if isinstance(v, list) else [v])) for n, v in given.items()}
    sets = {name: values for name, values in sets.items() if values != [0]}
    names = {values[0]: name for name, values in sets.items() if len(values) == 1}
    labels = {str(v): names.get(v, str(v)) for v in sorted(set().union(*sets.values()))}
    overlap = any(len(values) > 1 for values in sets.values())
    return labels, {name: values for name, values in sets.items() if overlap and name != "ignore"}


def total_segmentator(folder: Path) -> Layout | None:
    """`s0001/ct.nii.gz` or `mri.nii.gz`, beside `segmentations/`. `folder` may be one such case."""
    masks = [*folder.glob("segmentations"), *folder.glob("[!.]*/segmentations")]
    images = [image for mask in masks for image in _images(mask.parent)]
    if not (kinds := {bare_name(image) for image in images} & {"ct", "mri"}):
        return None
    splits = {}
    if (meta := folder / "meta.csv").is_file():
        table = read_table(meta, ["image_id"], ["split"])
        splits = {row["image_id"]: row["split"] for row in table.rows}
    own = {image.parent: image for image in images if bare_name(image) in kinds}
    for case in (mask.parent for mask in masks if mask.parent not in own):
        raise Error(f"The case {case} has no {min(kinds)}.nii.gz. Add it, or move the case away.")
    scans = [
        Scan(name := case.absolute().name, (image,), case / "segmentations", splits.get(name, ""))
        for case, image in sorted(own.items())
    ]
    return Layout("TotalSegmentator", ["image"], scans, sorted(kinds) if len(kinds) == 1 else [])


def _brats(folder: Path) -> Layout | None:
    """`case/case-t1n.nii.gz` and so on, with `case-seg.nii.gz`."""
    files = _images(folder, "**/[!.]*.nii*")
    found = {_case_and_channel(path)[1] for path in files}
    if len(channels := [name for name in _BRATS.values() if name in found]) < 2:
        return None
    scans, others = by_channel(files, channels)
    masks = {
        case: path for path in others for case, end in [_case_and_channel(path)] if end == "seg"
    }
    scans = [scan._replace(mask=masks.get(_case_and_channel(scan.images[0])[0])) for scan in scans]
    if not (labelled := [scan for scan in scans if scan.mask]):
        return None
    if len(labelled) < len(scans):
        print(f"{len(scans) - len(labelled)} cases have no mask, and are left out.")
    values: set[int] = set()
    for scan in labelled[:: -(-len(labelled) // _MASKS_READ)]:
        assert scan.mask
        values.update(label_counts(open_labels(scan.mask, read_pyramid(scan.images[0]), None)))
    # Enhancing tumour was 4 until 2022. Since 2024, 4 is the cavity of a resection.
    renamed = bare_name(labelled[0].images[0]).endswith(tuple(_BRATS))
    enhancing = 3 if 3 in values or (renamed and 4 not in values) else 4
    labels = {"1": "necrosis", "2": "oedema", str(enhancing): "enhancing"}
    regions = {"whole": [1, 2, enhancing], "core": [1, enhancing], "enhancing": [enhancing]}
    if {3, 4} <= values:
        labels["4"], regions["cavity"] = "cavity", [4]
    return Layout("BraTS", channels, labelled, channels, labels, regions)
