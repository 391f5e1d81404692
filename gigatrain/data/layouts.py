"""What the layouts of data sets share, and that of TotalSegmentator."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gigatrain.data.table import read_table
from gigatrain.errors import Error
from gigatrain.images.formats import looks_like_image
from gigatrain.text import bare_name, natural

# BraTS renamed its sequences in 2023.
BRATS_SEQUENCES = {"t1n": "t1", "t1c": "t1ce", "t2w": "t2", "t2f": "flair"}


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
    labels: dict[str, str] = field(default_factory=dict)  # as in a config
    regions: dict[str, list[int]] = field(default_factory=dict)
    intensity: list[Any] = field(default_factory=list)  # each channel's rule, or None
    alpha_is_channel: bool = False


def case_and_channel(path: Path) -> tuple[Path, str]:
    """A file's case and channel: `a/case_0001.nii.gz` gives `a/case` and `0001`.

    A name with no case in it takes the folder: `a/pet.nii.gz` gives `a` and `pet`.
    """
    *case, channel = re.split(r"[-_ ](?=[^-_ ]+$)", bare_name(path))
    channel = BRATS_SEQUENCES.get(channel.casefold(), channel.casefold())
    return path.parent / case[0] if case and case[0] else path.parent, channel


def by_channel(paths: Iterable[Path], channels: Sequence[str]) -> tuple[list[Scan], list[Path]]:
    """Group files into images, by a name that ends in a channel's own or in its number.

    `channels` are columns or templates. Also returns the files that are no channel.
    """
    names = [case_and_channel(Path(text))[1] for text in channels]
    numbers = {f"{number:04}": number for number in range(len(names))}
    numbers |= {name: number for number, name in enumerate(names) if names.count(name) == 1}
    by_case: dict[Path, dict[int, Path]] = defaultdict(dict)
    others = []
    for path in paths:
        case, channel = case_and_channel(path)
        if channel not in numbers:
            others.append(path)
        elif (other := by_case[case].setdefault(numbers[channel], path)) != path:
            raise Error(f"{other} and {path} are the same channel of one case. Move one away.")
    for case, files in by_case.items():
        if missing := set(range(len(names))) - files.keys():
            number = min(missing)
            raise Error(
                f"The case {case} lacks the channel {channels[number]}. Add a file whose name ends "
                f"in _{names[number]} or _{number:04}, or move the case away."
            )
    scans = [
        Scan(case.absolute().name, tuple(files[k] for k in sorted(files)))
        for case, files in by_case.items()
    ]
    return scans, others


def image_files(folder: Path, pattern: str = "[!.]*") -> list[Path]:
    files = (path for path in folder.glob(pattern) if path.is_file() and looks_like_image(path))
    return sorted(files, key=lambda path: natural(str(path)))


def total_segmentator(folder: Path) -> Layout | None:
    """The layout of a TotalSegmentator data set or of one of its cases, or else None.

    A case has `s0001/ct.nii.gz` or `mri.nii.gz`, beside `segmentations/`.
    """
    masks = [*folder.glob("segmentations"), *folder.glob("[!.]*/segmentations")]
    images = [image for mask in masks for image in image_files(mask.parent)]
    if not (kinds := {bare_name(image) for image in images} & {"ct", "mri"}):
        return None
    splits = {}
    if (meta := folder / "meta.csv").is_file():
        table = read_table(meta, ["image_id"], ["split"])
        splits = {row["image_id"]: row["split"] for row in table.rows}
    image_of = {image.parent: image for image in images if bare_name(image) in kinds}
    if case := next((mask.parent for mask in masks if mask.parent not in image_of), None):
        raise Error(f"The case {case} has no {min(kinds)}.nii.gz. Add it, or move the case away.")
    scans = [
        Scan(name := case.absolute().name, (image,), case / "segmentations", splits.get(name, ""))
        for case, image in sorted(image_of.items())
    ]
    return Layout("TotalSegmentator", ["image"], scans, intensity=["ct"] if kinds == {"ct"} else [])
