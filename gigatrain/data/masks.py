"""From a mask file, of either kind, to class numbers on its image's grid."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from gigatrain.errors import Error
from gigatrain.images.annotations import is_annotation, rasterised, read_annotations
from gigatrain.images.image import Image, Region, lengths
from gigatrain.images.labels import Relabelled, label_counts, open_labels
from gigatrain.images.pyramid import Pyramid

Spacing = tuple[float, ...] | None


def labels_in(path: Path | None, pyramid: Pyramid, spacing: Spacing) -> set[str]:
    """The names, or the values, that a mask has. Reads all of a label image."""
    if path is None:
        return set()
    if is_annotation(path):
        return set(read_annotations(path).names)
    return set(map(str, label_counts(open_labels(path, pyramid, spacing))))


def open_mask(
    path: Path | None, pyramid: Pyramid, spacing: Spacing, numbers: Mapping[str, int], outside: int
) -> Image:
    """`numbers` has the class of each name and value. Without a file, all is background."""
    extent, steps = pyramid.grid(spacing)
    if path is None:
        return _Nothing(pyramid.levels[0]._name, (1, *extent), np.uint8, None)
    if not is_annotation(path):
        values = {int(key): n for key, n in numbers.items() if key.removeprefix("-").isdecimal()}
        return Relabelled(open_labels(path, pyramid, spacing), {0: 0} | values)
    if len(extent) != 2:
        raise Error(f"{path} has outlines in a plane. Give a label volume, such as a NIfTI file.")
    annotations = read_annotations(path)
    if annotations.shapes and not annotations.names:
        raise Error(f"{path} has only points or lines, which cover no pixel. Draw areas instead.")
    return rasterised(annotations, numbers, extent, steps, pyramid.bounds, outside)


class _Nothing(Image):
    def _read(self, region: Region) -> np.ndarray:
        return np.zeros((1, *lengths(region)), np.uint8)

    def _coarse_foreground(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.zeros(shape, bool)
