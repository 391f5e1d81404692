"""From a mask file, of any kind, to class numbers on its image's grid."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from gigatrain.errors import Error
from gigatrain.images.formats import read_pyramid
from gigatrain.images.image import Image, Region, lengths
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.masks.annotations import is_annotation, on_slide, rasterised, read_annotations
from gigatrain.images.masks.colours import Colours, Values, colour_name
from gigatrain.images.masks.labels import Relabelled, as_viewed, label_counts, on_grid, open_labels
from gigatrain.images.masks.options import MaskOptions
from gigatrain.images.masks.segments import Flattened, Segment, read_segments, voxel_counts
from gigatrain.images.masks.structures import Structures, painted, read_structures

Spacing = tuple[float, ...] | None

OTHERS = "*"  # in data.labels, the structures that it does not name
_COLOUR = re.compile("#[0-9a-f]{6}", re.IGNORECASE)


def can_go_by_names(paths: Iterable[Path | None], weighted: Iterable[str]) -> bool:
    """Whether segment names can be the classes, given all masks and the classes with a weight.

    They cannot if another mask has only values, or if a class is referred to by its value.
    """
    names: set[str] = set()
    for path in filter(None, paths):
        try:
            structures = read_structures(path)
            segments = structures.segments if structures else read_segments(path)
        except Error:  # it is reported with its row, when the mask is read
            continue
        if not (structures or segments or is_annotation(path)):
            return False
        names.update(segment.name for segment in segments)
    return not any(name.isdecimal() and name not in names for name in weighted)


def labels_in(
    path: Path | None, pyramid: Pyramid, spacing: Spacing, options: MaskOptions | None = None
) -> set[str]:
    """The names, or the values, that a mask has. Reads all of a label image."""
    options = options or MaskOptions()
    if path is None:
        return set()
    if structures := _structures(path, pyramid):
        all_alike = dict.fromkeys(range(len(structures.segments)), 0)
        present = label_counts(painted(structures, pyramid, all_alike, options))
        by_name = options.segment_names or not structures.has_values
        shown = (s for n, s in enumerate(structures.segments, start=1) if n in present)
        return {segment.name if by_name else str(segment.value) for segment in shown}
    if is_annotation(path):
        return set(read_annotations(path).names)
    mask, segments = read_pyramid(path, pyramid.orientation), read_segments(path)
    if segments and mask.levels[0].shape[0] > 1:
        return {s.name for s, size in voxel_counts(mask.levels[0], segments).items() if size}
    names = {segment.value: segment.name for segment in segments if not segment.layer}
    names = names if options.segment_names else {}
    values = label_counts(open_labels(path, pyramid, spacing, options))
    return {names.get(value, str(value)) for value in values}


def open_mask(
    path: Path | None,
    pyramid: Pyramid,
    spacing: Spacing,
    numbers: Mapping[str, int],
    outside: int,
    options: MaskOptions | None = None,
    classes: Sequence[str] = (),
) -> Image:
    """`numbers` has the class of each name, value and colour. Without a file, all is background."""
    options = options or MaskOptions()
    extent, steps = pyramid.grid(spacing)
    if path is None:
        return _EmptyMask(pyramid.levels[0]._name, (1, *extent), np.uint8, None)
    if structures := _structures(path, pyramid):
        return _by_structure(structures, pyramid, spacing, numbers, classes, options)
    if not is_annotation(path):
        mask = read_pyramid(path, pyramid.orientation)
        level, segments = mask.levels[0], read_segments(path)
        place = partial(on_grid, path, mask, pyramid=pyramid, spacing=spacing, options=options)
        values = {int(key): n for key, n in numbers.items() if key.removeprefix("-").isdecimal()}
        colours = {int(key[1:], 16): n for key, n in numbers.items() if _COLOUR.fullmatch(key)}
        if segments:
            labels, found, names = _by_segment(level, segments, numbers, classes, options)
            known = {value: n for value, n in values.items() if value not in names} | found
            return Relabelled(place(labels), {0: 0} | known, partial(_segment_text, names))
        if colours and Colours.are_in(level):
            return Relabelled(place(Colours(level, options)), {0: 0} | colours, _colour_text)
        greys = {rgb & 255: n for rgb, n in colours.items() if rgb == (rgb & 255) * 0x010101}
        return Relabelled(place(Values(level, options)), {0: 0} | greys | values)
    if len(extent) != 2:
        raise Error(f"{path} has outlines in a plane. Give a label volume, such as a NIfTI file.")
    annotations = read_annotations(path)
    if annotations.shapes and not annotations.names:
        raise Error(f"{path} has only points or lines, which cover no pixel. Draw areas instead.")
    annotations = on_slide(annotations, pyramid, options)
    return rasterised(annotations, numbers, extent, steps, pyramid.bounds, outside)


def _structures(path: Path, pyramid: Pyramid) -> Structures | None:
    """A SEG on an image without positions is read as a label image."""
    found = read_structures(path)
    return None if found and found.has_values and pyramid.affine is None else found


def _by_structure(
    structures: Structures,
    pyramid: Pyramid,
    spacing: Spacing,
    numbers: Mapping[str, int],
    classes: Sequence[str],
    options: MaskOptions,
) -> Image:
    name, by_name = str(structures.path), not structures.has_values
    keys = [_key(s, name, by_name, numbers, classes, options) for s in structures.segments]
    # The smaller lies on top, unless data.labels gives an order. What it leaves to `*` is lowest.
    order = {} if options.segment_names else {key: at for at, key in enumerate(numbers, start=1)}
    wanted = (k for k, key in enumerate(keys) if key in numbers or numbers.get(OTHERS) != 0)
    labels = painted(structures, pyramid, {k: order.get(keys[k], 0) for k in wanted}, options)
    known = {n: numbers.get(key, numbers.get(OTHERS)) for n, key in enumerate(keys, start=1)}
    names = {n: segment.name for n, segment in enumerate(structures.segments, start=1)}
    mapping = {0: 0} | {n: number for n, number in known.items() if number is not None}
    return Relabelled(as_viewed(labels, pyramid, spacing), mapping, partial(_segment_text, names))


def _colour_text(value: int) -> str:
    return f'the colour "{colour_name(value)}"'


def _segment_text(names: Mapping[int, str], value: int) -> str:
    return f"the segment {names[value]!r}" if value in names else f"the value {value}"


def _by_segment(
    level: Image,
    segments: Sequence[Segment],
    numbers: Mapping[str, int],
    classes: Sequence[str],
    options: MaskOptions,
) -> tuple[Image, dict[int, int], dict[int, str]]:
    """Flatten segments to one channel. Also returns each value's class and segment name."""
    layered = level.shape[0] > 1
    keys = {s: _key(s, level._name, layered, numbers, classes, options) for s in segments}
    if layered:
        sizes = voxel_counts(level, segments)
        # The smaller lies on top, as a tumour in an organ, unless data.labels gives an order.
        order = {} if options.segment_names else {key: at for at, key in enumerate(numbers)}
        drawn = sorted(
            filter(sizes.get, segments), key=lambda s: (order.get(keys[s], 0), -sizes[s])
        )
        labels: Image = Flattened(level, drawn)
        by_value = dict(enumerate(drawn, start=1))
        for value in sorted(by_value.keys() - label_counts(labels).keys()):
            options.warn(
                "covered",
                f"In {level._name}, other segments cover all of {by_value[value].name!r}. "
                "List it after them in data.labels, where later lines are painted over earlier.",
            )
    else:
        labels, by_value = Values(level, options), {s.value: s for s in segments if not s.layer}
    found = {value: numbers[keys[s]] for value, s in by_value.items() if keys[s] in numbers}
    return labels, found, {value: segment.name for value, segment in by_value.items()}


def _key(
    segment: Segment,
    file: str,
    layered: bool,
    numbers: Mapping[str, int],
    classes: Sequence[str],
    options: MaskOptions,
) -> str:
    """The key in `numbers` for a segment: its name where possible, and otherwise its value."""
    name, value = segment.name, str(segment.value)
    if options.segment_names or (name in numbers and (layered or not name.isdecimal())):
        return name
    # With {1: liver, 2: tumour}, a segment named tumour is one, whatever its value.
    same = [n for n, own in enumerate(classes) if n and own.casefold() == name.casefold()]
    keys = [key for key, n in numbers.items() if n in same and not name.isdecimal()]
    if keys and (layered or value not in keys):
        if value in numbers and not layered:
            options.warn(
                "renumbered",
                f"In {file}, the segment {name!r} has the value {value}, which data.labels gives "
                "to another class. It is matched by its name; use names in data.labels to say so.",
            )
        return keys[0]
    if layered:  # each layer counts its values from 1
        return name
    if not keys and value in numbers:
        options.compare("name", segment.value, name, file)
    return value


class _EmptyMask(Image):
    """All background."""

    def _read(self, region: Region) -> np.ndarray:
        return np.zeros((1, *lengths(region)), np.uint8)

    def _coarse_foreground(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.zeros(shape, bool)
