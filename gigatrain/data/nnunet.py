"""Data sets that a dataset.json describes: those of nnU-Net and of the Decathlon."""

import json
import os
from pathlib import Path
from typing import Any

from gigatrain.data.layouts import Layout, Scan, by_channel, case_and_channel, image_files
from gigatrain.errors import Error
from gigatrain.images.formats import read_pyramid
from gigatrain.images.storage.colours import Opaque
from gigatrain.text import as_path, bare_name, read_text

# nnU-Net scales a channel by its name. These names stand for a rule of data.intensity.
_INTENSITY_RULES: dict[str, Any] = {
    "ct": "ct",
    "nonorm": "none",
    "zscore": "zscore",
    "rescale_to_0_1": "minmax",
    "rgb_to_0_1": [0, 255],
}


def read_nnunet(folder: Path) -> Layout | None:
    """The data set in the folder, or None if it has no dataset.json."""
    if not (path := folder / "dataset.json").is_file():
        return None
    try:
        return _layout(folder, json.loads(read_text(path)))
    except (ValueError, OverflowError, KeyError, TypeError, AttributeError) as error:
        raise Error(
            f"{path} is not a dataset.json of nnU-Net or the Decathlon ({type(error).__name__}: "
            f"{error}). It needs labels, and channel_names or modality."
        ) from None


def _layout(folder: Path, notes: dict[str, Any]) -> Layout:
    given = notes.get("channel_names") or notes["modality"]
    modalities = [str(given[key]).strip() for key in sorted(given, key=int)]
    if "dataset" in notes:
        name, scans = "nnU-Net", _listed_scans(folder, notes["dataset"], len(modalities))
    else:
        name, scans = _scans_in_folders(folder, notes, modalities)
    in_one_file = bool(scans) and len(scans[0].images) == 1
    labels, regions = labels_and_regions(notes["labels"])
    return Layout(
        name,
        ["image"] if in_one_file else modalities,
        scans,
        labels,
        regions,
        intensity=[_INTENSITY_RULES.get(modality.casefold()) for modality in modalities],
        alpha_is_channel=in_one_file and _channel_counts(scans[0].images[0])[1] == len(modalities),
    )


def _channel_counts(path: Path) -> tuple[int, int | None]:
    """The number of a file's channels, and the number with its alpha channel if it has one."""
    level = read_pyramid(path).levels[0]
    return level.shape[0], level.codes.shape[0] if isinstance(level, Opaque) else None


def _listed_scans(folder: Path, cases: dict[str, Any], channels: int) -> list[Scan]:
    """The cases under the key `dataset`, whose files may have any name and lie anywhere."""

    def place(text: str) -> Path:
        return folder / as_path(os.path.expandvars(text))

    scans = [
        Scan(name, tuple(map(place, case["images"])), place(case["label"]))
        for name, case in cases.items()
    ]
    in_one_file = all(len(scan.images) == 1 for scan in scans)
    for scan in scans:
        if len(scan.images) != channels and not (
            in_one_file and channels in _channel_counts(scan.images[0])
        ):
            raise Error(
                f"{folder / 'dataset.json'} names {channels} channels, and the case {scan.name} "
                f"has files for {len(scan.images)}. List a file for each of channel_names."
            )
    return scans


def _scans_in_folders(
    folder: Path, notes: dict[str, Any], modalities: list[str]
) -> tuple[str, list[Scan]]:
    """The layout's name, and the cases in imagesTr and labelsTr."""
    pattern = f"[!.]*{notes.get('file_ending', '')}"
    images, masks = (image_files(folder / name, pattern) for name in ("imagesTr", "labelsTr"))
    numbered = any(case_and_channel(path)[1] == "0000" for path in images)
    listed = [folder / as_path(case["image"]) for case in notes.get("training", ())]
    if numbered and not (listed and listed[0].exists()):
        # The channels of a colour picture are in one file.
        channels = ["image"] if len(modalities) in _channel_counts(images[0]) else modalities
        (scans, others), name = by_channel(images, channels), "nnU-Net"
        if others:
            raise Error(
                f"{others[0]} is not among the {len(channels)} channels in "
                f"{folder / 'dataset.json'}. Add it to channel_names, or move it away."
            )
    else:
        scans, name = [Scan(bare_name(path), (path,)) for path in images], "the Decathlon"
    named = {bare_name(mask): mask for mask in masks}
    if unpaired := sorted(named.keys() ^ {scan.name for scan in scans}):
        case = unpaired[0]
        lacking = folder / ("imagesTr" if case in named else "labelsTr")
        raise Error(f"The case {case} has no file in {lacking}. Add it, or move the case away.")
    return name, [scan._replace(mask=named[scan.name]) for scan in scans]


def labels_and_regions(given: dict[str, Any]) -> tuple[dict[str, str], dict[str, list[int]]]:
    """The classes by value, and any regions. The Decathlon's keys are values, not names."""
    if all(key.isdecimal() and isinstance(name, str) for key, name in given.items()):
        return {key: given[key] for key in sorted(given, key=int) if int(key)}, {}
    sets = {n: list(map(int, v if isinstance(v, list) else [v])) for n, v in given.items()}
    sets = {name: values for name, values in sets.items() if values != [0]}
    names = {values[0]: name for name, values in sets.items() if len(values) == 1}
    labels = {str(v): names.get(v, str(v)) for v in sorted(set().union(*sets.values()))}
    overlap = any(len(values) > 1 for values in sets.values())
    return labels, {name: values for name, values in sets.items() if overlap and name != "ignore"}
