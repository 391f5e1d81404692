"""Label images, brought onto the grid of the image that they belong to."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gigatrain.errors import Error
from gigatrain.images.formats import read_as_stored
from gigatrain.images.image import Image, View, pieces
from gigatrain.images.levels.pyramid import Pyramid, whole_factors
from gigatrain.images.masks.colours import Values
from gigatrain.images.masks.options import MaskOptions
from gigatrain.images.masks.placing import check_place, uncropped, with_axes_of
from gigatrain.images.regions import DEFAULT_BLOCK, Region
from gigatrain.images.views.spatial import Resampled
from gigatrain.units import format_shape

IGNORED = 255
_MAX_VALUES = 2**16


def _factors(pyramid: Pyramid, extent: Sequence[int]) -> Sequence[float] | None:
    """A mask's downsampling factors relative to level 0. None if no mask can have this extent."""
    for number, level in enumerate(pyramid.levels):
        if level.shape[1:] == tuple(extent):
            return pyramid._factors(number)
    full = pyramid.levels[0].shape[1:]
    return (
        whole_factors(full, extent)
        if pyramid.kind == "slide" and len(extent) == len(full)
        else None
    )


def open_labels(
    path: Path,
    pyramid: Pyramid,
    spacing: tuple[float, ...] | None,
    options: MaskOptions | None = None,
) -> Image:
    """Open a mask file as one channel of integers, on the grid of `pyramid.view(spacing)`."""
    mask, options = read_as_stored(path), options or MaskOptions.new()
    # Always read the finest level: the others are often averages, which invent labels.
    return on_grid(path, mask, Values(mask.levels[0], options), pyramid, spacing, options)


def on_grid(
    path: Path,
    mask: Pyramid,
    labels: Image,
    pyramid: Pyramid,
    spacing: tuple[float, ...] | None,
    options: MaskOptions,
) -> Image:
    """Map `labels`, a view of the stored level 0 of `mask`, onto `pyramid.view(spacing)`."""
    labels = in_axes_of(path, mask, labels, pyramid, options)
    factors = _factors(pyramid, labels.shape[1:])
    assert factors is not None
    return as_viewed(labels, pyramid, spacing, factors)


def in_axes_of(
    path: Path, mask: Pyramid, labels: Image, pyramid: Pyramid, options: MaskOptions
) -> Image:
    """Turn `labels` to the axes of `pyramid`. Raises if they do not cover its grid."""

    def fitted(pyramid: Pyramid, mask: Pyramid, labels: Image) -> Image:
        image = pyramid.levels[0]
        if whole := uncropped(path, pyramid, mask, labels):
            return whole
        if _factors(pyramid, labels.shape[1:]) is None:
            if path.is_dir() and len(labels.shape) > len(image.shape):
                raise Error(
                    f"{path} is a folder of {labels.shape[1]} masks, and {image._name} is one "
                    "picture. If each is a class, make data.mask a map from the classes to their "
                    'files, as in {tumour: "masks/{id}/tumour.png"}.'
                )
            slide = pyramid.kind == "slide" and len(labels.shape) == len(image.shape)
            stated = options.axes != "auto" and pyramid.ijk != mask.ijk
            raise Error(
                f"{labels._name} is {format_shape(labels.shape[1:])}"
                + (f" with data.mask_axes: {options.axes}" if stated else "")
                + f", and {image._name} is {format_shape(image.shape[1:])}. "
                + "Give a mask of the image's size"
                + (", or of that size divided by a whole number." if slide else ".")
            )
        check_place(pyramid, mask)
        return labels

    return with_axes_of(pyramid, mask, labels, fitted, options)


def as_viewed(
    labels: Image,
    pyramid: Pyramid,
    spacing: tuple[float, ...] | None,
    factors: Sequence[float] = (1, 1, 1),
) -> Image:
    """Map `labels` from the axes of `pyramid` to the grid of `pyramid.view(spacing)`."""
    extent, steps = pyramid.grid(spacing)
    steps = [step / factors[axis] for step, axis in zip(steps, pyramid.turn[0], strict=True)]
    labels = Resampled(pyramid.oriented(labels), extent, steps, nearest=True)
    labels.spacing = pyramid.view(spacing).spacing
    return labels


def label_counts(image: Image) -> dict[int, int]:
    """The number of pixels of each value, in rising order of value."""
    counts: Counter[int] = Counter()
    for _, values in pieces(image):
        if values.dtype == np.uint8:
            numbers = np.bincount(values[values != 0], minlength=1)  # most are background
            numbers[0] = values.size - numbers.sum()
            distinct, numbers = numbers.nonzero()[0], numbers[numbers > 0]
        else:
            distinct, numbers = np.unique(values, return_counts=True)
        counts.update(dict(zip(distinct.tolist(), numbers.tolist(), strict=True)))
        if len(counts) > _MAX_VALUES:
            raise Error(
                f"{image._name} has more than {_MAX_VALUES} different values, so it is not a mask. "
                "Check that images and masks are not swapped."
            )
    return dict(sorted(counts.items()))


class Relabelled(View):
    """A uint8 view in which each value is replaced by its class in `mapping`. 255 is ignored.

    `describe` says what a value stands for, such as a colour, where it is not just a number.
    `others` is the class of the values that `mapping` lacks. Without it, they are an error.
    """

    def __init__(
        self,
        source: Image,
        mapping: dict[int, int],
        describe: Callable[[int], str] | None = None,
        others: int | None = None,
    ) -> None:
        super().__init__(source, dtype=np.uint8)
        self._describe, self._others = describe, others
        self._block_shape = DEFAULT_BLOCK[len(self.shape) - 1]
        self._values = np.array(sorted(mapping), np.int64)
        self._classes = np.array([mapping[value] for value in sorted(mapping)], np.uint8)

    def _blank(self, spans: Sequence[tuple[Any, Any]]) -> np.ndarray | None:
        return self._source._blank(spans)

    def _read(self, region: Region) -> np.ndarray:
        values = self._source._read(region)
        if values.dtype == np.uint8:  # a table is several times faster than a search
            classes, known = (table[values] for table in self._find(np.arange(256)))
        else:
            classes, known = self._find(values)
        if self._others is not None:
            return np.where(known, classes, np.uint8(self._others))
        if self._describe and not known.all():
            raise Error(
                f"{self._name} has {self._describe(int(values[~known][0]))}, which has no class. "
                "Add it to data.labels, with its class or with `ignore`."
            )
        if not known.all():
            raise Error(
                f"{self._name} has the value {values[~known][0]}, which is not among the labels "
                f"{self._values.tolist()}. Give it a class, have it ignored, or correct the mask."
            )
        return classes

    def _find(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The class of each value, and whether it has one."""
        places = np.searchsorted(self._values, values).clip(None, len(self._values) - 1)
        return self._classes[places], self._values[places] == values
