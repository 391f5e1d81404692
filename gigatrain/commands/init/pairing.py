"""Tells a folder's images from the files that go with them, such as masks, and pairs the two."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gigatrain.commands.init.names import (
    IMAGE_WORD,
    MASK_WORD,
    MOST_CLASSES,
    says_mask,
    split_in,
    split_in_path,
    words,
)
from gigatrain.data.rows import split_of
from gigatrain.errors import Error
from gigatrain.images.formats import read_pyramid
from gigatrain.images.formats.signatures import files_in, formats_of, is_zarr
from gigatrain.images.masks.annotations import is_annotation
from gigatrain.images.preview import shrunk
from gigatrain.infer.finding import images_in
from gigatrain.text import bare_name

Key = tuple[str, ...]  # the words of a file's name that identify its case
Columns = dict[str, dict[Path, Path]]  # for each kind of file, that of each image

_EXTENSION = re.compile("dcm|nii|tiff?|png|jpe?g|svs")  # inside a name, as in a.dcm_vess.png
_SAMPLED_SIDE, _FLAT = 64, 0.7  # the share of neighbours that are equal in a mask


@dataclass
class Paired:
    """A folder's files. All paths count from the folder."""

    images: list[Path]
    masks: Columns = field(default_factory=dict)  # one kind is always named `mask`
    others: Columns = field(default_factory=dict)  # whose names do not say what they are


def pair_files(folder: Path) -> Paired:
    """The folder's images, with their masks and other files. Raises if masks match no image."""
    files = [path.relative_to(folder) for path in find_images(folder)]
    if not files:
        raise Error(f"There is no image in {folder}. Give a folder of images, or a table.")
    # If all are named as masks are, the word means something else, as in label_0 and label_1.
    images = [path for path in files if not _is_mask(path)] or files
    named = sorted(set(files) - set(images))
    texts = (p for p in sorted(folder.rglob("[!.]*")) if p.suffix in (".xml", ".json", ".geojson"))
    outlines = [path.relative_to(folder) for path in texts if is_annotation(path)]
    others = _with_endings(images) or _in_flat_folders(folder, images)
    images = [path for path in images if path not in others]
    index = _Index(folder, images)
    owners = {mask: image for mask in (*outlines, *named) if (image := index.owner(mask))}
    lone = [mask for mask in named if mask not in owners]
    if 2 * len(lone) > len(named):
        raise Error(
            f"{len(lone)} files such as {folder / lone[0]} are named as masks, and match no image "
            f"such as {folder / images[0]}. Name each mask as its image, or write a table with "
            "the columns image and mask, and give that."
        )
    if lone:
        print(f"{len(lone)} masks have no image, and are left out, such as {folder / lone[0]}.")
    masks = _by_kind(folder, owners)
    if len(masks) == 1:
        masks = {"mask": masks.popitem()[1]}
    return Paired(images, masks, _by_kind(folder, others))


def find_images(folder: Path) -> list[Path]:
    """The images at any depth. Folders of pictures are volumes only if most images are such.

    Numbered photographs that were taken in a row can look like a volume's slices.
    """
    images = list(images_in(folder))
    inside = {
        path: [file for file in files_in(path) if formats_of(file)]
        for path in images
        if path.is_dir() and not is_zarr(path)
    }
    stacks = {path: own for path, own in inside.items() if "dicom" not in formats_of(own[0])}
    pictures = {file.suffix for own in stacks.values() for file in own}
    loose = sum(path.suffix in pictures for path in images if path not in stacks)
    if len(stacks) > max(loose, 2) and not any(split_in(path.name) for path in stacks):
        return images
    return [file for path in images for file in stacks.get(path, [path])]


def _is_mask(path: Path) -> bool:
    """Whether a file is a mask, by its name or the innermost folder that says masks or images."""
    if says_mask(bare_name(path)):
        return True
    for name in reversed(path.parts[:-1]):
        if says_mask(name) or any(map(IMAGE_WORD.fullmatch, words(name))):
            return says_mask(name)
    return False


def _own_words(name: str) -> list[str]:
    general = MASK_WORD, IMAGE_WORD, _EXTENSION
    return [word for word in words(name) if not any(form.fullmatch(word) for form in general)]


def _key(path: Path) -> Key:
    """A key that is equal for an image and its mask, as for `a_0000.png` and `a_mask.png`.

    It is also equal for `volume-1.nii` and `segmentation-1.nii`.
    """
    return tuple(_own_words(re.sub(r"(?<=\d)_0000$", "", bare_name(path))))


class _Index:
    """Finds the image that a file goes with."""

    def __init__(self, folder: Path, images: Sequence[Path]) -> None:
        self.folder = folder
        self.by_key: dict[Key, list[Path]] = defaultdict(list)
        self.by_folder: dict[Path, list[Path]] = defaultdict(list)
        for image in images:
            self.by_key[_key(image)].append(image)
            self.by_folder[image.parent].append(image)

    def owner(self, mask: Path) -> Path | None:
        """The nearest image whose name begins the mask's, or else the only one in its folder."""
        key, split, beside = _key(mask), split_in_path(mask.parts[:-1]), self.by_folder[mask.parent]
        if len(beside) == 1:
            return beside[0]
        for length in range(len(key), 0 if key else -1, -1):
            named = [*self.by_key.get(key[:length], ()), *self.by_key.get((*key, "0000"), ())]
            nearness = {
                image: len(set(mask.parts[:-1]) & set(image.parts[:-1]))
                for image in named
                if len({split, split_in_path(image.parts[:-1])} - {""}) < 2
            }
            if nearness:
                most = max(nearness.values())
                first, *rest = (image for image in nearness if nearness[image] == most)
                if rest:
                    raise Error(
                        f"{self.folder / mask} could go with {self.folder / first} or "
                        f"{self.folder / rest[0]}. Give a subfolder, or write a table with the "
                        "columns image and mask, and give that."
                    )
                return first
        return None


def _with_endings(images: Sequence[Path]) -> dict[Path, Path]:
    """The image of each file such as `a_vess.png` beside `a.jpg`, if most images have one."""
    named = {(image.parent, _key(image)): image for image in images}
    owners = {
        path: named[shorter]
        for path in images
        if (key := _key(path))[1:]
        and not key[-1].isdecimal()
        and (shorter := (path.parent, key[:-1])) in named
    }
    return owners if 2 * len(set(owners.values())) > len(images) - len(owners) else {}


def _in_flat_folders(folder: Path, images: Sequence[Path]) -> dict[Path, Path]:
    """The image of each file in a parallel folder whose pixels look like masks.

    Names alone do not tell these from classes, whose files may all count from 1.
    """
    keys: dict[Path, set[Key]] = defaultdict(set)
    for image in images:
        keys[image.parent].add(_key(image))
    counts = Counter(map(frozenset, keys.values()))
    firsts = {p.parent: p for p in images if counts[frozenset(keys[p.parent])] > 1}
    if len(firsts) > MOST_CLASSES:
        return {}
    flat = {parent for parent, path in firsts.items() if _is_flat(folder / path)}
    if flat in (set(), set(firsts)):
        return {}
    index = _Index(folder, [image for image in images if image.parent not in flat])
    return {p: owner for p in images if p.parent in flat and (owner := index.owner(p))}


def _is_flat(path: Path) -> bool:
    try:
        values = shrunk(read_pyramid(path).levels[-1], _SAMPLED_SIDE, nearest=True)
    except Error:  # reported with its row, when the study is opened
        return False
    return bool((values[..., 1:] == values[..., :-1]).mean() > _FLAT)


def _kind(path: Path, image: Path) -> list[str]:
    """The words in a file's path that its image's lacks, such as `hard exudates ex`."""
    folders = (name for name in path.parts[:-1] if name not in image.parts)
    extra_words = [
        word
        for name in folders
        if not split_in(name)
        for word in _own_words(re.sub(r"^\w\. ", "", name))
    ]
    extra_words += _key(path)[len(_key(image)) :]
    return [word for word in extra_words if not split_of(word)]


def _by_kind(folder: Path, owners: Mapping[Path, Path]) -> Columns:
    """A column for each kind of file, named by the words that set it apart."""
    kinds = {path: _kind(path, image) for path, image in owners.items()}
    distinct = [set(kind) for kind in set(map(tuple, kinds.values()))]
    common = set.intersection(*distinct) if distinct[1:] else set()
    columns: Columns = defaultdict(dict)
    for path, image in owners.items():
        name = "_".join(word for word in kinds[path] if word not in common) or "file"
        if (other := columns[name].setdefault(image, path)) != path:
            raise Error(
                f"{folder / image} could go with {folder / other} or {folder / path}. Give a "
                "subfolder, or write a table with the columns image and mask, and give that."
            )
    return dict(columns)
