"""Masks that have a file for each class, as `data.mask` names them if it is a map."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from gigatrain.data.cases import IGNORE, Case, parts_of
from gigatrain.data.mask_labels import check_background
from gigatrain.data.masks import OTHERS, Spacing, contents_of, legend_of, open_mask
from gigatrain.data.problems import Problems
from gigatrain.errors import Error
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.masks.annotations import is_annotation, read_annotations
from gigatrain.images.masks.labels import IGNORED, label_counts
from gigatrain.images.masks.layers import CachedLayers, Layers
from gigatrain.images.masks.options import MaskOptions

_CACHED = 2**30  # the most values of an image's layers that are kept in the disk cache
_NOT_THE_CLASS = {"0": 0, "background": 0, IGNORE: IGNORED}


def class_file_numbers(labels: Mapping[str, str]) -> dict[str, int]:
    """What each key of data.labels means in a class's file: 1 for the class, 0 or `IGNORED`."""
    return {key: _NOT_THE_CLASS.get(name.lower(), 1) for key, name in labels.items()}


def open_class_masks(
    files: Sequence[Path | None],
    pyramid: Pyramid,
    spacing: Spacing,
    numbers: Mapping[str, int],
    outside: int,
    options: MaskOptions,
) -> Layers:
    """Open a file for each class as the layers of one label image. None means an absent class.

    All that is drawn or is not zero in a file is its class, unless `numbers` says otherwise.
    """
    parts = [
        open_mask(path, pyramid, spacing, _numbers(path, numbers), outside, options)
        for path in files
    ]
    drawn = [is_annotation(path) for path in files if path]
    layers = Layers(pyramid.levels[0]._name, parts, pyramid.view(spacing).spacing, all(drawn))
    if layers.is_drawn or any(drawn) or math.prod(layers.shape) > _CACHED:
        return layers
    states = [path and _state(path) for path in files]
    placing = pyramid.grid(spacing), pyramid.turn, pyramid.levels[0].shape, pyramid.spacing
    affine = None if pyramid.affine is None else pyramid.affine.tolist()
    reading = pyramid.kind, pyramid.ijk, pyramid.exif, pyramid.orientation, options
    key = repr((states, placing, affine, reading, list(numbers.items())))
    return CachedLayers(layers, (key,), IGNORED in numbers.values())


def _state(path: Path) -> tuple[str, int, int]:
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns


def _numbers(path: Path | None, given: Mapping[str, int]) -> dict[str, int]:
    """The meaning of every value and name in a class's file."""
    others = given.get(OTHERS, 1)
    if path and is_annotation(path):
        names = list(read_annotations(path).names)
    else:
        named = ((value, text) for value, text in legend_of(path) if not text.startswith("#"))
        names = [str(value) for value, text in named if value and text not in given]
    return dict.fromkeys([*names, OTHERS], others) | dict(given)


def has_class(path: Path, pyramid: Pyramid, given: Mapping[str, int], options: MaskOptions) -> bool:
    """Whether any pixel or outline of a class's file is that class."""
    numbers = _numbers(path, given)
    if is_annotation(path):  # painting a whole slide takes long
        return any(numbers[name] == 1 for name in read_annotations(path).names)
    return 1 in label_counts(open_mask(path, pyramid, None, numbers, 0, options))


def check_class_masks(
    files: Sequence[Path | None], pyramid: Pyramid, numbers: Mapping[str, int], options: MaskOptions
) -> None:
    """Raise if it is unclear which pixels of a file are its class. Reads all of each file."""
    for path in filter(None, files):
        contents = contents_of(path, pyramid, None, options)
        if contents.are_names or OTHERS in numbers:
            continue
        labels = contents.labels.items()
        unlisted = [key for key, alias in labels if key not in numbers and alias not in numbers]
        if "0" in unlisted:
            check_background({path: contents})
        if len(values := [key for key in unlisted if key != "0"]) > 1:
            raise Error(
                f"{path} is the mask of one class, and has {len(values)} values besides 0, such as "
                f"{values[0]} and {values[-1]}. If all are the class, as when they number its "
                f'objects, set data.labels: {{"*": present}}. Or give a value another meaning, as '
                f"in {{{values[-1]}: {IGNORE}}}. Threshold the shades that JPEG leaves."
            )


def warn_of_absent_classes(names: Sequence[str], cases: Sequence[Case], problems: Problems) -> None:
    """Warn of a class that has no file in a whole split, which a wrong path would cause too."""
    for split in dict.fromkeys(case.split for case in cases):
        images = [(c.line, c.only_image) for c in parts_of(cases) if c.split == split]
        present = {name for _, image in images for name, _ in image.class_masks}
        absent = (f"no {split} image has a file for '{n}'" for n in names if n not in present)
        problems.warn(
            [(images[0][0], text) for text in absent],
            "The class counts as absent from them all. If it is not, correct data.mask.",
        )
