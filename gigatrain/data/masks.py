"""From a mask file, of any kind, to class numbers on its image's grid."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gigatrain.errors import Error
from gigatrain.images.formats import read_as_stored
from gigatrain.images.image import Image, Region, lengths
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.masks.annotations import (
    is_annotation,
    layered,
    on_slide,
    rasterised,
    read_annotations,
)
from gigatrain.images.masks.annotations.overlaps import twin
from gigatrain.images.masks.colours import CLEAR, Colours, Values, colour_name, palette_of
from gigatrain.images.masks.labels import Relabelled, as_viewed, label_counts, on_grid
from gigatrain.images.masks.options import MaskOptions
from gigatrain.images.masks.painting import lines_of, painting_order
from gigatrain.images.masks.segments import Flattened, Segment, read_segments, voxel_counts
from gigatrain.images.masks.structures import Structures, painted, read_structures

Spacing = tuple[float, ...] | None

OTHERS = "*"  # in data.labels, the values and structures that it does not name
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


class Contents(NamedTuple):
    """What a mask file holds."""

    labels: dict[str, str | None]  # each name or value, with the value's colour or segment name
    are_names: bool = False
    covered: str | None = None  # a name that has no pixel left below other shapes
    has_palette: bool = False


def contents_of(
    path: Path | None, pyramid: Pyramid, spacing: Spacing, options: MaskOptions
) -> Contents:
    """The contents of a mask file. Reads all of a label image."""
    if path is None:
        return Contents({})
    if structures := _structures(path, pyramid, options):
        return _contents_of_structures(structures, pyramid, options)
    if is_annotation(path):
        annotations = read_annotations(path)
        return Contents(dict.fromkeys(annotations.names), True, twin(annotations))
    mask, segments = read_as_stored(path), read_segments(path)
    if segments and mask.levels[0].shape[0] > 1:
        return _contents_of_layers(mask.levels[0], segments, options)
    names = {segment.value: segment.name for segment in segments if not segment.layer}
    source = Values(mask.levels[0], options)
    values = label_counts(on_grid(path, mask, source, pyramid, spacing, options))
    if names and options.segment_names:
        return Contents({names.get(value, str(value)): None for value in values}, True)
    labels = {str(value): names.get(value) or source.colour_of(value) for value in values}
    return Contents(labels, has_palette=bool(source.palette))


def _contents_of_structures(
    structures: Structures, pyramid: Pyramid, options: MaskOptions
) -> Contents:
    def on_top(wanted: Sequence[Segment]) -> list[Segment]:
        lines = {k: 0 for k, segment in enumerate(structures.segments) if segment in wanted}
        present = label_counts(painted(structures, pyramid, lines, options)) if lines else {}
        return [s for n, s in enumerate(structures.segments, start=1) if n in present]

    shown = on_top(structures.segments)
    names = {segment.name for segment in shown}
    hidden = on_top([segment for segment in structures.segments if segment.name not in names])
    covered = hidden[0].name if hidden else None
    if options.segment_names or not structures.has_values:
        return Contents(dict.fromkeys(names), True, covered)
    return Contents({str(segment.value): segment.name for segment in shown}, False, covered)


def _contents_of_layers(
    level: Image, segments: Sequence[Segment], options: MaskOptions
) -> Contents:
    drawn = _from_lowest(level, dict.fromkeys(segments, 0), options)
    shown = {drawn[n - 1].name for n in label_counts(Flattened(level, drawn)) if n}
    names = dict.fromkeys(segment.name for segment in drawn)
    return Contents(names, True, min(names.keys() - shown, default=None))


def _from_lowest(level: Image, lines: Mapping[Segment, int], options: MaskOptions) -> list[Segment]:
    """The segments of a file with layers that are not empty, in the order of painting."""
    segments = list(lines)
    sizes = list(voxel_counts(level, segments).values())
    return [segments[k] for k in painting_order(sizes, list(lines.values()), options)]


def legend_of(path: Path | None) -> tuple[tuple[int, str], ...]:
    """Each value with its segment's name or its palette colour, from the mask's header alone."""
    if path is None or is_annotation(path):
        return ()
    structures = read_structures(path)
    if structures and not structures.has_values:
        return ()
    if segments := structures.segments if structures else read_segments(path):
        return tuple((segment.value, segment.name) for segment in segments)
    return () if structures else tuple(enumerate(palette_of(read_as_stored(path).levels[0])))


def labels_in(
    path: Path | None, pyramid: Pyramid, spacing: Spacing, options: MaskOptions | None = None
) -> set[str]:
    """The names, or the values, that a mask has. Reads all of a label image."""
    return set(contents_of(path, pyramid, spacing, options or MaskOptions.new()).labels)


def open_mask(
    path: Path | None,
    pyramid: Pyramid,
    spacing: Spacing,
    numbers: Mapping[str, int],
    outside: int,
    options: MaskOptions | None = None,
    classes: Sequence[str] = (),
) -> Image:
    """Open a mask as class numbers. Without a file, all is background.

    `numbers` has the class of each name, value and colour.
    """
    options = options or MaskOptions.new()
    extent, steps = pyramid.grid(spacing)
    if path is None:
        return _EmptyMask(pyramid.levels[0]._name, (1, *extent), np.uint8, None)
    if structures := _structures(path, pyramid, options):
        return _by_structure(structures, pyramid, spacing, numbers, classes, options)
    if not is_annotation(path):
        mask = read_as_stored(path)
        level, segments = mask.levels[0], read_segments(path)
        place = partial(on_grid, path, mask, pyramid=pyramid, spacing=spacing, options=options)
        values = {int(key): n for key, n in numbers.items() if key.removeprefix("-").isdecimal()}
        colours = {int(key[1:], 16): n for key, n in numbers.items() if _COLOUR.fullmatch(key)}
        if segments:
            labels, class_of, names = _by_segment(level, segments, numbers, classes, options)
            known = {value: n for value, n in values.items() if value not in names} | class_of
            return Relabelled(place(labels), {0: 0} | known, partial(_segment_text, names))
        black = 0 in colours and options.version > 1
        if colours and Colours.are_in(level, black):
            labels = place(Colours(level, options, black))
            return Relabelled(labels, {CLEAR: 0, 0: 0} | colours, _colour_text)
        greys = {rgb & 255: n for rgb, n in colours.items() if rgb == (rgb & 255) * 0x010101}
        labels = place(Values(level, options))
        return Relabelled(labels, {0: 0} | greys | values, others=numbers.get(OTHERS))
    if len(extent) != 2:
        raise Error(f"{path} has outlines in a plane. Give a label volume, such as a NIfTI file.")
    annotations = read_annotations(path)
    if annotations.shapes and not annotations.names:
        raise Error(f"{path} has only points or lines, which cover no pixel. Draw areas instead.")
    annotations, numbers = layered(on_slide(annotations, pyramid, options), numbers, options)
    return rasterised(annotations, numbers, extent, steps, pyramid.bounds, outside)


def _structures(path: Path, pyramid: Pyramid, options: MaskOptions) -> Structures | None:
    """The file's structures, or None if it is to be read as a label image.

    That includes a SEG on a slide, or on a volume without positions.
    """
    seg = read_structures(path)
    if not seg or not seg.has_values or pyramid.affine is not None:
        return seg
    on_picture = options.version > 1 and seg.frame_shape == pyramid.levels[0].shape[1:]
    return seg if on_picture else None


def _by_structure(
    structures: Structures,
    pyramid: Pyramid,
    spacing: Spacing,
    numbers: Mapping[str, int],
    classes: Sequence[str],
    options: MaskOptions,
) -> Image:
    by_name = not structures.has_values
    keys = [_key(s, by_name, numbers, classes, options) for s in structures.segments]
    lines = lines_of(keys, numbers)
    wanted = (k for k, key in enumerate(keys) if key in numbers or numbers.get(OTHERS) != 0)
    labels = painted(structures, pyramid, {k: lines[k] for k in wanted}, options)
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
    has_layers = level.shape[0] > 1
    keys = {s: _key(s, has_layers, numbers, classes, options) for s in segments}
    if has_layers:
        lines = dict(zip(keys, lines_of(keys.values(), numbers), strict=True))
        drawn = _from_lowest(level, lines, options)
        labels: Image = Flattened(level, drawn)
        by_value = dict(enumerate(drawn, start=1))
    else:
        labels, by_value = Values(level, options), {s.value: s for s in segments if not s.layer}
    class_of = {value: numbers[keys[s]] for value, s in by_value.items() if keys[s] in numbers}
    return labels, class_of, {value: segment.name for value, segment in by_value.items()}


def _key(
    segment: Segment,
    by_name: bool,
    numbers: Mapping[str, int],
    classes: Sequence[str],
    options: MaskOptions,
) -> str:
    """The key in `numbers` for a segment: its name where possible, and otherwise its value.

    `by_name` says that its value means nothing, as in a layer, which counts its values from 1.
    """
    name, value = segment.name, str(segment.value)
    if options.segment_names or (name in numbers and (by_name or not name.isdecimal())):
        return name
    # With {1: liver, 2: tumour}, a segment named tumour is one, whatever its value.
    same = [n for n, own in enumerate(classes) if n and own.casefold() == name.casefold()]
    keys = [key for key, n in numbers.items() if n in same and not name.isdecimal()]
    if keys and (by_name or value not in keys):
        return keys[0]
    return name if by_name else value


class _EmptyMask(Image):
    """A mask that is all background."""

    def _read(self, region: Region) -> np.ndarray:
        return np.zeros((1, *lengths(region)), np.uint8)

    def _coarse_foreground(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.zeros(shape, bool)
