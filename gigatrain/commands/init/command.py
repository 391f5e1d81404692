"""`init`: a commented config, guessed from a table or from a folder of images."""

import json
import os
import re
from collections import Counter, defaultdict
from pathlib import Path

from gigatrain.commands.init.outcome import (
    LABEL_WORDS,
    MOST_CLASSES,
    are_classes,
    find_outcome,
    is_the_label,
    on_one_line,
)
from gigatrain.commands.init.volumes import Keys, choices
from gigatrain.config.conditions import POOLED_TASKS, TASKS
from gigatrain.config.files import validate
from gigatrain.config.resolve import default_model
from gigatrain.config.schema import Data
from gigatrain.data.brats import read_brats
from gigatrain.data.guessing import BARCODE, find_patients, find_splits
from gigatrain.data.layouts import Layout, total_segmentator
from gigatrain.data.nnunet import read_nnunet
from gigatrain.data.rows import split_of
from gigatrain.data.table import Table, column_key, read_table
from gigatrain.errors import Error
from gigatrain.images.formats import looks_like_image
from gigatrain.images.masks.annotations import is_annotation
from gigatrain.infer.finding import images_in
from gigatrain.text import as_path, bare_name, relative, write_csv, write_text

_TRIED = 20  # rows, to see which column names files
_MASK = re.compile("mask|label|annot|seg|truth|^gt$", re.IGNORECASE)
_PATIENT_FOLDER = re.compile(rf"{BARCODE}.*|(?i:(p|pat|patient|sub|subj|subject|case|id)[-_ ]?\d+)")
_POOLED_MODEL = """\
model:
  # name: {name}         # or a patch encoder, such as uni2-h
  # tune: lora             # all, none, lora, or a number of last blocks
  # standardize: true      # for features of a frozen or LoRA-tuned encoder
  heads: 4                 # of the attention pooling"""
_ENDING = """\
  # mpp: 1.0               # µm per pixel to train slides at; by default their median
  # spacing: [2, 1, 1]     # the same in mm, for X-rays and volumes
{model}
train:
  epochs: 10
  images_per_step: 1       # gradients are averaged over this many images
# memory:
#   device: 20GB           # by default, a share of what is free
"""


def init(source: Path, path: Path) -> None:
    if path.exists():
        raise Error(f"{path} exists. Choose another name with --output.")
    if source.is_dir() and path.suffix.lower() == ".csv":
        raise Error(
            f"--output names the config, and {path} would be its table too. "
            f"Give --output {path.with_suffix('.yaml')}, which writes both."
        )
    table_path = path.with_suffix(".csv") if source.is_dir() else source
    if source.is_dir() and table_path.exists():
        raise Error(f"{table_path} exists. Give that table, or choose another name with --output.")
    keys: Keys
    if layout := _find_layout(source) if source.is_dir() else None:
        task, keys = "segmentation", _from_layout(layout, source, table_path)
    else:
        if source.is_dir():
            _tabulate(source, table_path)
        task, keys = _guess(table_path, read_table(table_path, ()))
    keys = {"table": (relative(table_path.absolute(), path.absolute().parent), "")} | keys
    _check_name(Path(keys["table"][0]))
    ending = _ending(task)
    if keys.get("mask", (None,))[0] and (chosen := _chosen(keys, path, layout)):
        keys, ending = keys | chosen[0], chosen[1]
    if layout and any(layout.intensity):
        keys["intensity"] = _stated_intensity(layout, keys), "by the names of the channels"
    *others, last = TASKS
    lines = [
        "# Guessed by `gigatrain init`. Read it, then run `gigatrain check` and `gigatrain fit`.",
        f"task: {task}  # {', '.join(others)} or {last}",
        "data:",
    ]
    for key, (value, note) in keys.items():
        text = json.dumps(value, ensure_ascii=False)
        line = f"  # {key}:" if value is None else f"  {key}: {text}"
        lines.append(f"{line}  # {note}" if note else line)
    write_text(path, "\n".join(lines) + "\n" + ending)
    for key, (_, note) in keys.items():
        if note.startswith("CHECK: "):
            print(f"Check data.{key}: {note.removeprefix('CHECK: ')}.")
    print(f"Wrote {path}, for {task}. Next: gigatrain check {path}")


def _find_layout(folder: Path) -> Layout | None:
    return read_nnunet(folder) or total_segmentator(folder) or read_brats(folder)


def _stated_intensity(layout: Layout, keys: Keys) -> object:
    """The rules that the data set states, and for its other channels those chosen in `keys`."""
    chosen = keys.get("intensity", ("auto",))[0]
    each = chosen if isinstance(chosen, list) else [chosen] * len(layout.intensity)
    rules = [stated or rule for stated, rule in zip(layout.intensity, each, strict=False)]
    return rules[0] if all(rule == rules[0] for rule in rules) else rules


def _ending(task: str) -> str:
    model = f"# model:\n#   name: {default_model(task)}"
    if task in POOLED_TASKS:
        model = _POOLED_MODEL.format(name=default_model(task))
    return _ENDING.format(model=model)


def _chosen(keys: Keys, path: Path, layout: Layout | None) -> tuple[Keys, str] | None:
    given = {key: value for key, (value, _) in keys.items() if value is not None}
    try:
        data = validate(Data, given, str(path), path.absolute().parent)
        return choices(data, layout.modalities if layout else ())
    except Error as error:  # `check` will list all such problems
        print(f"No settings are chosen from the images, as one cannot be read: {error}")
        return None


def _cells(files: dict[str, Path | None], table: Path) -> dict[str, str]:
    cells = {k: relative(f.absolute(), table.absolute().parent) for k, f in files.items() if f}
    for name in cells.values():
        _check_name(Path(name))
    return cells


def _from_layout(layout: Layout, folder: Path, path: Path) -> Keys:
    """Write its table, and return its keys."""
    if not layout.scans:
        raise Error(f"{folder} is laid out as for {layout.name}, but has no image to train on.")
    columns = [re.sub(r"\W+", "_", name) for name in layout.channels]
    if len({*map(column_key, columns), "", "mask", "split", "patient"}) < len(columns) + 4:
        columns = [f"channel_{number:04}" for number in range(len(columns))]
    has_splits, rows = any(scan.split for scan in layout.scans), []
    for scan in layout.scans:
        files: dict[str, Path | None] = dict(zip(columns, scan.images, strict=True))
        # BraTS numbers a patient's visits at the end.
        patient = re.sub(r"(?<=-\d{5})-\d{3}$|(?<=-RT-\d{4})-\d$", "", scan.name)
        row = {"patient": patient} | _cells(files | {"mask": scan.mask}, path)
        rows.append(row | {"split": scan.split} if has_splits else row)
    write_csv(path, rows)
    print(f"Wrote {path}, with {len(rows)} cases in the layout of {layout.name}.")
    _ask_for_splits(rows, path)
    keys: Keys = {
        "image": (columns, "a file for each channel") if columns[1:] else (columns[0], "")
    }
    keys["mask"] = (
        "mask",
        "" if layout.labels else 'to choose: labels: {liver: liver, "*": background}',
    )
    if layout.labels:
        keys["labels"] = layout.labels, ""
    if layout.regions:
        keys["regions"] = layout.regions, "what the network predicts, and what is scored"
    if layout.alpha_is_channel:
        keys["alpha"] = "channel", "dataset.json names it"
    return keys


def _ask_for_splits(rows: list[dict[str, str]], path: Path) -> None:
    """Tell of the rows that lack a split where others have one. `check` and `fit` refuse them."""
    if lines := [line for line, row in enumerate(rows, start=2) if row.get("split") == ""]:
        print(
            f"Fill in the column 'split' of {path}. It is empty in {len(lines)} of {len(rows)} "
            f"rows, first on line {lines[0]}."
        )


def _check_name(path: Path) -> None:
    """Tables and configs are text, which cannot hold a name that is in no known encoding."""
    try:
        str(path).encode()
    except UnicodeEncodeError:
        shown = os.fsencode(path).decode(errors="backslashreplace")
        raise Error(
            f"The name of {shown} is not UTF-8, so no table or config can hold it. Rename it, "
            "or convert all names with 'convmv -f latin1 -t utf8 -r --notest FOLDER'."
        ) from None


def _stem(path: Path) -> str:
    """Without its extensions, or what sets a mask or a channel apart from its image."""
    return re.sub(r"[-_ ](mask|labels?|seg|0000)$", "", bare_name(path), flags=re.IGNORECASE)


def _pairs(folder: Path, images: list[Path]) -> dict[Path, Path]:
    """The nearest mask of each image's name, or the only mask beside a folder's only image."""
    texts = (p for p in sorted(folder.rglob("[!.]*")) if p.suffix in (".xml", ".json", ".geojson"))
    masks = {p for p in images if _MASK.search(str(p.relative_to(folder)))}
    scans = [image for image in images if image not in masks]
    named, beside, per_folder = (
        defaultdict(list),
        defaultdict(list),
        Counter(p.parent for p in scans),
    )
    for mask in [*filter(is_annotation, texts), *sorted(masks)]:
        named[_stem(mask)].append(mask)
        beside[mask.parent].append(mask)
    found: dict[Path, Path] = {}
    for image in scans:
        choices = named[_stem(image)] or (
            beside[image.parent] if per_folder[image.parent] == 1 else []
        )
        nearness = {mask: len(set(mask.parts) & set(image.parts)) for mask in choices}
        nearest = [mask for mask in choices if nearness[mask] == max(nearness.values())]
        if len(nearest) > 1:
            raise Error(
                f"{image} could go with {nearest[0]} or {nearest[1]}. Write a table yourself."
            )
        found |= dict.fromkeys([image], nearest[0]) if nearest else {}
    for mask in (mask for mask, uses in Counter(found.values()).items() if uses > 1):
        raise Error(f"{mask} could go with several images. Write a table yourself.")
    if found and len(found) < len(scans):
        print(f"{len(scans) - len(found)} images have no mask, and are left out.")
    return found


def _are_patients(folders: list[str]) -> bool:
    """True for names like `P1`, `case_07`, `00123` or `LIDC-0001`; not `grade1` or `01_TUMOR`."""
    names = set(folders)
    if all(map(_PATIENT_FOLDER.fullmatch, names)):
        return True
    numbered = len({re.sub(r"\d+", "0", name) for name in names}) == 1 < len(names)
    long = all(re.search(r"\d{3}", name) for name in names)
    return numbered and (long or len(names) > MOST_CLASSES) and not LABEL_WORDS.search(folders[0])


def _tabulate(folder: Path, path: Path) -> None:
    """Write a table of the folder's images with their masks, or with subfolders as classes."""
    if not (images := list(images_in(folder))):
        raise Error(f"There is no image in {folder}. Give a folder of images, or a table.")
    masks = _pairs(folder, images)
    places = {image: image.relative_to(folder).parts[:-1] for image in masks or images}
    inner = [[p for p in parts if not split_of(p)] for parts in places.values()]
    levels = [list(names) for names in zip(*inner, strict=False)]
    patients = next(filter(_are_patients, levels), None)
    classes = [names for names in levels if are_classes(names) and not _are_patients(names)]
    # Of several levels of folders, such as site and diagnosis, the user names the label.
    columns = {f"folder_{k}": names for k, names in enumerate(classes, start=1)}
    if len(classes) < 2:
        columns = {"label": classes[0] if classes else [""] * len(places)}
    splits = [next(filter(None, map(split_of, parts)), "") for parts in places.values()]
    columns = {} if masks else columns
    if patients and len(set(patients)) < len(patients):
        columns["patient"] = patients
    if any(splits):
        columns["split"] = splits
    rows = [
        _cells({"image": image, "mask": masks.get(image)}, path)
        | {name: cells[number] for name, cells in columns.items()}
        for number, image in enumerate(places)
    ]
    write_csv(path, rows)
    print(f"Wrote {path}, with {len(rows)} images.")
    if "label" in columns and classes:
        print(f"The classes are the folders {', '.join(dict.fromkeys(classes[0]))}.")
    elif "label" in columns:
        print(f"Fill in the column 'label' of {path}.")
    _ask_for_splits(rows, path)


def _template(
    path: Path, column: str, cells: list[str], files: dict[str, list[Path]]
) -> str | None:
    """The column's name if it holds paths, or a template if it holds the names of files nearby."""
    cells = list(filter(None, cells))[:_TRIED]
    if not cells or 2 * len(set(cells)) <= len(cells):
        return None
    named = [path.parent / as_path(cell) for cell in cells]
    if any(file.is_file() or looks_like_image(file) for file in named):
        return column
    if not files:
        for file in images_in(path.parent):
            for key in {file.name, _stem(file)}:
                files.setdefault(key, []).append(file)
    found = Counter(
        f"{{{column}}}".join(relative(file, path.parent).rsplit(cell, 1))
        for cell in cells
        for file in files.get(cell, ())
    )
    return min(found, key=lambda text: (-found[text], bool(_MASK.search(text))), default=None)


def _guess(path: Path, table: Table) -> tuple[str, Keys]:
    columns = {name: [row[name] for row in table.rows] for name in table.columns if name}
    nearby: dict[str, list[Path]] = {}
    templates = {name: _template(path, name, cells, nearby) for name, cells in columns.items()}
    files = {name: text for name, text in templates.items() if text}
    image = next((name for name in files if not _MASK.search(name)), None)
    keys: Keys = {
        "image": (files[image], "a column, or a template")
        if image
        else ("image", "CHECK: no column names files that are here")
    }
    splits = find_splits([*columns], table.rows)
    others = [n for n in columns if n not in (image, *splits) and column_key(n) != "split"]
    targets = [name for name in others if templates[name] == name]
    masks = list(filter(_MASK.search, targets))
    patients = [own.column for own in find_patients(table.columns, table.rows, keys["image"][0])]
    rest = {name: columns[name] for name in others if name not in (*patients, *targets)}
    if masks:
        task = "segmentation"
        keys["mask"] = _one_of(masks, "mask", "name its classes with labels: {1: tumour}")
    elif targets and not any(map(is_the_label, rest)):
        task = "translation"
        keys["target"] = _one_of(targets, "target", "the images to translate into")
    else:
        task, outcome = find_outcome(rest)
        keys |= outcome
    if "target" not in keys and (unused := [name for name in targets if name not in masks]):
        note = f"CHECK: {', '.join(map(repr, unused))} has files too. For channels, give a list"
        keys["image"] = keys["image"][0], note
    return task, keys


def _one_of(columns: list[str], key: str, note: str) -> tuple[str | None, str]:
    """The only column, or the one that is named as the key is. Otherwise the user has to choose."""
    if len(named := [name for name in columns if column_key(name) == key] or columns) == 1:
        return named[0], note
    return None, f"CHECK: name one of {on_one_line(columns)}"
