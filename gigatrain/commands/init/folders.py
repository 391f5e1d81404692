"""Makes the table of a folder: of a known layout, or of images with masks, labels or classes."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gigatrain.commands.init.label_tables import Cells, labelled_rows
from gigatrain.commands.init.names import (
    IMAGE_WORD,
    are_classes,
    are_patients,
    listed,
    says_mask,
    split_in,
    splits_of_files,
    words,
)
from gigatrain.commands.init.pairing import Paired, pair_files
from gigatrain.data.brats import read_brats
from gigatrain.data.layouts import Layout, total_segmentator
from gigatrain.data.nnunet import read_nnunet
from gigatrain.data.table import column_key
from gigatrain.errors import Error
from gigatrain.text import as_csv, read_text, relative, write_text


@dataclass
class Tabulated:
    """The facts that a folder gives besides its table."""

    keys: dict[str, Any] = field(default_factory=dict)  # under `data`, of a known layout
    mask_kinds: list[str] = field(default_factory=list)  # the columns, if there are several


def tabulate(folder: Path, path: Path, wants_labels: bool) -> Tabulated:
    """Write the folder's table to `path`. If the user `wants_labels`, it has no masks."""
    if layout := read_nnunet(folder) or total_segmentator(folder) or read_brats(folder):
        return Tabulated(_from_layout(layout, folder, path))
    paired = pair_files(folder)
    if wants_labels:
        paired.masks = {}
    _write(path, _rows(folder, paired, path), "")
    return Tabulated(mask_kinds=list(paired.masks) if len(paired.masks) > 1 else [])


def check_name(path: Path) -> None:
    """Raise if a name is not UTF-8, since tables and configs are text and cannot hold it."""
    try:
        str(path).encode()
    except UnicodeEncodeError:
        shown = os.fsencode(path).decode(errors="backslashreplace")
        raise Error(
            f"The name of {shown} is not UTF-8, so no table or config can hold it. Rename it, "
            "or convert all names with 'convmv -f latin1 -t utf8 -r --notest FOLDER'."
        ) from None


def _write(path: Path, rows: Sequence[Cells], remark: str) -> None:
    """Write the table. One that exists must be the same, as when `init` is run again."""

    def text_of(cell: str | Path) -> str:
        if isinstance(cell, Path):
            check_name(Path(cell := relative(cell.absolute(), path.absolute().parent)))
        return cell

    # Without validation or test rows, a split says nothing.
    has_splits = any(row["split"] not in ("", "train") for row in rows)
    text = as_csv(
        {name: text_of(cell) for name, cell in row.items() if has_splits or name != "split"}
        for row in rows
    )
    if path.exists() and read_text(path) != text:
        raise Error(f"{path} exists. Give that table, or choose another name with --output.")
    write_text(path, text)
    print(f"Wrote {path}, with {len(rows)} rows{remark}.")


def _from_layout(layout: Layout, folder: Path, path: Path) -> dict[str, Any]:
    """Write a layout's table, and return its config keys."""
    if not layout.scans:
        raise Error(f"{folder} is laid out as for {layout.name}, but has no image to train on.")
    columns = [re.sub(r"\W+", "_", name) for name in layout.channels]
    if len({*map(column_key, columns), "", "mask", "split", "patient"}) < len(columns) + 4:
        columns = [f"channel_{number:04}" for number in range(len(columns))]
    rows: list[Cells] = [
        # BraTS numbers a patient's visits at the end.
        {"patient": re.sub(r"(?<=-\d{5})-\d{3}$|(?<=-RT-\d{4})-\d$", "", scan.name)}
        | dict(zip(columns, scan.images, strict=True))
        | {"mask": scan.mask or "", "split": scan.split}
        for scan in layout.scans
    ]
    _write(path, rows, f" in the layout of {layout.name}")
    rules = [rule or "auto" for rule in layout.intensity]
    keys = {
        "image": columns if columns[1:] else columns[0],
        "mask": "mask",
        "labels": layout.labels,
        "regions": layout.regions,
        "alpha": layout.alpha_is_channel and "channel",
        "intensity": any(layout.intensity)
        and (rules[0] if rules.count(rules[0]) == len(rules) else rules),
    }
    return {key: value for key, value in keys.items() if value}


def _rows(folder: Path, paired: Paired, path: Path) -> list[Cells]:
    splits = dict(zip(paired.images, splits_of_files(paired.images), strict=True))
    listed_rows = labelled_rows(folder, splits, path)
    rows = listed_rows or [(image, {"split": split}) for image, split in splits.items()]
    _tell_left_out(folder, paired.images, rows, "are in no table")
    has_own_masks = any(isinstance(v, Path) and says_mask(k) for k, v in rows[0][1].items())
    masks = {} if has_own_masks else paired.masks
    if masks:
        before = [image for image, _ in rows]
        rows = [row for row in rows if any(row[0] in kind for kind in masks.values())]
        if not rows:
            raise Error(f"In {folder}, no image of a table has a mask. Give one task's folder.")
        _tell_left_out(folder, before, rows, "have no mask")
    patients, classes = _folder_levels([image for image, _ in rows])
    # Of several levels of folders, such as site and diagnosis, the user names the label.
    levels = {f"folder_{k}": names for k, names in enumerate(classes, start=1)}
    if masks and (levels or listed_rows):
        print("The masks are used. To learn each image's label instead, give task=classification.")
    if masks or has_own_masks:
        levels = {}
    elif len(classes) < 2 and not any(cells.keys() - {"split"} for _, cells in rows):
        levels = {"label": classes[0] if classes else [""] * len(rows)}
        if classes:
            print(f"The classes are the folders {listed(dict.fromkeys(classes[0]))}.")
    levels |= {"patient": patients} if patients else {}
    table = []
    for number, (image, cells) in enumerate(rows):
        own: Cells = {"image": folder / image}
        for name, files in (paired.others | masks).items():
            own[name] = folder / files[image] if image in files else ""
        own |= {name: names[number] for name, names in levels.items()}
        taken = set(map(column_key, own))
        table.append(
            own | {f"{k} (given)" if column_key(k) in taken else k: v for k, v in cells.items()}
        )
    return table


def _tell_left_out(
    folder: Path, images: Sequence[Path], rows: Sequence[tuple[Path, Cells]], reason: str
) -> None:
    if lost := sorted(set(images) - {image for image, _ in rows}):
        print(f"{len(lost)} images {reason}, and are left out, such as {folder / lost[0]}.")


def _folder_levels(images: Sequence[Path]) -> tuple[list[str], list[list[str]]]:
    """Each image's patient, if folders tell and any repeats, and the levels that may be classes."""
    inner = [
        [name for name in image.parts[:-1] if not (split_in(name) or _only_says_images(name))]
        for image in images
    ]
    levels = [list(names) for names in zip(*inner, strict=False)]
    patients = next(filter(are_patients, levels), [])
    classes = [names for names in levels if are_classes(names) and not are_patients(names)]
    return patients if len(set(patients)) < len(patients) else [], classes


def _only_says_images(name: str) -> bool:
    """True for `images` and for the parts of an archive, such as `images_002` or `part1`."""
    letters = [word for word in words(name) if not word.isdecimal()]
    return bool(letters) and all(IMAGE_WORD.fullmatch(w) or w in ("part", "batch") for w in letters)
