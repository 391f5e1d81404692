"""`init`: a commented config, guessed from a table or from a folder of images."""

import json
import re
from collections import Counter, defaultdict
from pathlib import Path

from gigatrain.config.files import relative
from gigatrain.config.schema import DEFAULT_MODELS, Model
from gigatrain.data.table import Table, column_key, read_table
from gigatrain.errors import Error
from gigatrain.images.annotations import is_annotation
from gigatrain.images.formats import looks_like_image
from gigatrain.runs.finding import images_in
from gigatrain.text import as_number, as_path, write_csv, write_text

_TRIED = 20  # rows, to see which column names files
_MOST_CLASSES = 20
_MASK = re.compile("mask|label|annot|seg|truth|^gt$", re.IGNORECASE)
_LABEL = re.compile("label|class|grade|diagnos|patholog|cancer|stage|target", re.IGNORECASE)
_PATIENT = re.compile("patient|subject", re.IGNORECASE)
_ENDING = """\
  # mpp: 1.0               # µm per pixel to train slides at; by default as stored
  # spacing: [2, 1, 1]     # the same in mm, for X-rays and volumes
# model:
#   name: {model}
train:
  epochs: 10
  images_per_step: 1       # gradients are averaged over this many images
# memory:
#   device: 20GB           # by default, a share of what is free
"""


def init(source: Path, path: Path) -> None:
    if path.exists():
        raise Error(f"{path} exists. Choose another name with --output.")
    table_path = _tabulate(source, path.with_suffix(".csv")) if source.is_dir() else source
    task, keys = _guess(table_path, read_table(table_path, ()))
    keys = {"table": (relative(table_path.absolute(), path.absolute().parent), "")} | keys
    lines = [
        "# Guessed by `gigatrain init`. Read it, then run `gigatrain check` and `gigatrain fit`.",
        f"task: {task}  # classification, regression, segmentation or translation",
        "data:",
    ]
    for key, (value, note) in keys.items():
        lines.append(
            f"  {key}: {json.dumps(value, ensure_ascii=False)}" + f"  # {note}" * bool(note)
        )
    model = DEFAULT_MODELS.get(task) or Model().name
    write_text(path, "\n".join(lines) + "\n" + _ENDING.format(model=model))
    print(f"Wrote {path}, for {task}. Next: gigatrain check {path}")


def _stem(path: Path) -> str:
    """Without its extensions, or what sets a mask or a channel apart from its image."""
    name = re.sub(r"(\.[A-Za-z]\w{0,6})+$", "", path.name)
    return re.sub(r"[-_ ](mask|labels?|seg|0000)$", "", name, flags=re.IGNORECASE)


def _pairs(folder: Path, images: list[Path]) -> dict[Path, Path]:
    """The nearest mask of each image's name, or the only mask beside a folder's only image."""
    texts = (p for p in sorted(folder.rglob("[!.]*")) if p.suffix in (".xml", ".json", ".geojson"))
    masks = {p for p in images if _MASK.search(str(p.relative_to(folder)))}
    plain = [image for image in images if image not in masks]
    named, beside, crowd = defaultdict(list), defaultdict(list), Counter(p.parent for p in plain)
    for mask in [*filter(is_annotation, texts), *sorted(masks)]:
        named[_stem(mask)].append(mask)
        beside[mask.parent].append(mask)
    found: dict[Path, Path] = {}
    for image in plain:
        choices = named[_stem(image)] or (beside[image.parent] if crowd[image.parent] == 1 else [])
        nearness = {mask: len(set(mask.parts) & set(image.parts)) for mask in choices}
        nearest = [mask for mask in choices if nearness[mask] == max(nearness.values())]
        if len(nearest) > 1:
            raise Error(
                f"{image} could go with {nearest[0]} or {nearest[1]}. Write a table yourself."
            )
        found |= dict.fromkeys([image], nearest[0]) if nearest else {}
    for mask in (mask for mask, uses in Counter(found.values()).items() if uses > 1):
        raise Error(f"{mask} could go with several images. Write a table yourself.")
    if found and len(found) < len(plain):
        print(f"{len(plain) - len(found)} images have no mask, and are left out.")
    return found


def _tabulate(folder: Path, path: Path) -> Path:
    """Images with their masks; or else images in a folder for each class."""
    if path.exists():
        raise Error(f"{path} exists. Give that table, or choose another name with --output.")
    if not (images := list(images_in(folder))):
        raise Error(f"There is no image in {folder}. Give a folder of images, or a table.")
    masks, rows = _pairs(folder, images), []
    for image in masks or images:
        places = image.relative_to(folder).parts[:-1]
        split = next((place for place in places if place.lower() in ("train", "val", "test")), "")
        files = {"image": image} | ({"mask": masks[image]} if masks else {})
        row = {
            key: relative(file.absolute(), path.absolute().parent) for key, file in files.items()
        }
        label = {} if masks else {"label": next((place for place in places if place != split), "")}
        rows.append(row | label | {"split": split})
    if not all(row["split"] for row in rows):
        rows = [{key: cell for key, cell in row.items() if key != "split"} for row in rows]
    if not masks and not 1 < len({row["label"] for row in rows}) <= _MOST_CLASSES:
        rows = [row | {"label": ""} for row in rows]
        print(f"Fill in the column 'label' of {path}.")
    write_csv(path, rows)
    print(f"Wrote {path}, with {len(rows)} images.")
    return path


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


def _guess(path: Path, table: Table) -> tuple[str, dict[str, tuple[str, str]]]:
    columns = {name: [row[name] for row in table.rows] for name in table.columns if name}
    nearby: dict[str, list[Path]] = {}
    templates = {name: _template(path, name, cells, nearby) for name, cells in columns.items()}
    files = {name: text for name, text in templates.items() if text}
    image = next((name for name in files if not _MASK.search(name)), None)
    keys = {
        "image": (files[image], "a column, or a template")
        if image
        else ("image", "CHECK: no column names files that are here")
    }
    others = [name for name in columns if name != image and column_key(name) != "split"]
    mask = next((n for n in others if templates[n] == n and _MASK.search(n)), None)
    target = next((name for name in others if templates[name] == name), None)
    patient = next((name for name in others if _PATIENT.search(name)), None)
    if mask:
        task, keys["mask"] = "segmentation", (mask, "name its classes with labels: {1: tumour}")
    elif target:
        task, keys["target"] = "translation", (target, "the images to translate into")
    else:
        kinds = {name: set(columns[name]) for name in others if name != patient}
        label = min(
            kinds,
            key=lambda n: (not _LABEL.search(n), not 1 < len(kinds[n]) <= _MOST_CLASSES),
            default="label",
        )
        values = kinds.get(label, set())
        numbers = len(values) > _MOST_CLASSES and None not in map(as_number, values)
        task = "regression" if numbers else "classification"
        rest = ", ".join(" ".join(name.split()) for name in kinds if name != label)
        keys["label"] = label, f"other columns: {rest}" * bool(rest)
    if patient:
        keys["patient"] = patient, "no patient is on both sides of the split"
    return task, keys
