"""nnU-Net's way from a file to a network's input, and from the network's output back.

An image is turned to the network's axes, cropped to its values that are not zero, normalised,
resampled and padded to the size of a window. Each step is a lazy view.
"""

import logging
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
import pydantic

from gigatrain.data.samples import ScaledImage
from gigatrain.errors import Error
from gigatrain.images.formats.tiff import spacing_beside
from gigatrain.images.image import Image, Turned, View, pieces
from gigatrain.images.intensity import Intensity, Tones, measure_channels
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.masks.components import Components
from gigatrain.images.masks.labels import IGNORED
from gigatrain.images.regions import DEFAULT_BLOCK, Region, blocks_in, corner, lengths
from gigatrain.images.views.spatial import Fill, Resampled, inverse_turn
from gigatrain.images.views.splines import Interpolated, Padded

log = logging.getLogger("gigatrain.images")

_SLAB = 16  # planes that are searched for cavities at a time


class Resampling(pydantic.BaseModel):
    """The arguments of nnU-Net's resampling. Thick slices are each resized on their own."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")

    order: Literal[0, 1, 3] = 3
    order_z: Literal[0, 1] = 0  # across thick slices
    force_separate_z: bool | None = False  # None leaves it to the spacings
    separate_z_anisotropy_threshold: float = 3

    def thick_axis(self, before: Sequence[float], after: Sequence[float]) -> int | None:
        """The axis across the slices, if it is resampled separately between these spacings."""
        if len(before) == 2 or self.force_separate_z is False:
            return None
        for spacing in (before, after):
            ratio = max(spacing) / min(spacing)
            if self.force_separate_z or ratio > self.separate_z_anisotropy_threshold:
                return int(np.argmax(spacing)) if list(spacing).count(max(spacing)) == 1 else None
        return None


class Plans(pydantic.BaseModel):
    """What nnU-Net's plans say of an input. It is stored, so fields keep their names."""

    model_config = pydantic.ConfigDict(frozen=True)

    # The axes are the file's own, slowest first, except that "ras" turns them to S, A and R.
    # A "picture" has a spacing of 1, and a "tiff" has its spacing in a JSON file beside it.
    reader: Literal["stored", "ras", "picture", "tiff"]
    transpose: tuple[int, ...]  # which of those each of the network's axes is
    spacing: tuple[pydantic.PositiveFloat, ...]  # a 2D network leaves out that across slices
    patch: tuple[pydantic.PositiveInt, ...]  # a window, which for a 2D network is one slice thick
    masked: tuple[bool, ...]  # whether a channel's z-scores leave out the zeros around a body
    images: Resampling
    logits: Resampling


@dataclass(frozen=True)
class PlannedImage(ScaledImage):
    """The network's input, with the way back to the file."""

    grid: "PlannedGrid" = field(kw_only=True)


class PlannedGrid:
    """Where the network's input lies in one image. Finding that reads all of the image.

    The *stored* grid is that of `Pyramid.view(None)`.
    """

    def __init__(self, plans: Plans, pyramid: Pyramid) -> None:
        self._plans, self._pyramid, self._turn = plans, pyramid, _turn(plans, pyramid)
        turned = Turned(pyramid.view(None), *self._turn)
        self._whole, self._box = turned.shape[1:], _nonzero_box(turned)
        stored = _stored_spacing(plans, pyramid)
        self._before = [stored[axis] for axis in self._turn[0]]
        self._after = [*self._before[: len(stored) - len(plans.spacing)], *plans.spacing]
        axes = zip(self._before, self._after, lengths(self._box), strict=True)
        self._extent = [max(round(before / after * size), 1) for before, after, size in axes]
        self._padded = list(map(max, self._extent, plans.patch))
        self._margin = [(a - b) // 2 for a, b in zip(self._padded, self._extent, strict=True)]
        self.tones = Tones((0,), (1,))  # of the stored values, once `input` has measured them

    @property
    def largest_window(self) -> tuple[int, ...]:
        """All of the input, or for a 2D network one slice of it."""
        across = len(self._padded) - len(self._plans.spacing)
        return (1,) * across + tuple(self._padded[across:])

    def _cropped(self, image: Image) -> Image:
        return Turned(image, *self._turn).crop(corner(self._box), lengths(self._box))

    def input(self, rules: Sequence[Intensity]) -> PlannedImage:
        """The network's input, in the scale of each channel's rule."""
        image, settings = self._cropped(self._pyramid.view(None)), self._plans.images
        rules = rules if rules[1:] else [rules[0]] * image.shape[0]
        masked = np.array(self._plans.masked)
        if masked.any():
            image = _Inside(image, masked)
        self.tones = measure_channels(rules, image, self._pyramid)
        image = _Toned(image, self.tones)
        thick = settings.thick_axis(self._before, self._after)
        in_plane = [image.shape[1 + k] if k == thick else n for k, n in enumerate(self._extent)]
        if in_plane != list(image.shape[1:]):
            resized = Interpolated(image, in_plane, [settings.order] * len(in_plane))
            image = _Limited(resized, image, thick) if settings.order > 1 else resized
        image = Interpolated(image, self._extent, [settings.order_z] * len(in_plane))
        zero = tuple((rule.statistics or (0, 1))[0] for rule in rules)  # the network gets it as 0
        image = Padded(image, self._margin, self._padded, zero)
        image._pyramid, image._block_shape = None, DEFAULT_BLOCK[len(in_plane)]
        return PlannedImage(image, Tones((0,), (1,), clip=False), zero, grid=self)

    def labels(self, stored: Image) -> Image:
        """Labels on the stored grid, as labels of the network's input. Padding is ignored."""
        steps = [a / b for a, b in zip(lengths(self._box), self._extent, strict=True)]
        resized = Resampled(self._cropped(stored), self._extent, steps, nearest=True)
        return Padded(resized, self._margin, self._padded, IGNORED)

    def resized(self, output: Image) -> Image:
        """The network's output at the stored resolution, still cropped and in its own axes."""
        settings = self._plans.logits
        thick = settings.thick_axis(self._after, self._before)
        orders = [settings.order_z if k == thick else settings.order for k in range(len(self._box))]
        return Interpolated(output.crop(self._margin, self._extent), lengths(self._box), orders)

    def placed(self, resized: Image, fill: Fill) -> Image:
        """An image like those of `resized` on the stored grid, with `fill` outside the crop."""
        whole = Padded(resized, corner(self._box), self._whole, fill)
        image = Turned(whole, *inverse_turn(*self._turn))
        image.spacing = self._pyramid.view(None).spacing
        return image


def _turn(plans: Plans, pyramid: Pyramid) -> tuple[list[int], list[bool]]:
    """The order and flips from the stored grid to the network's axes."""
    order, flips = inverse_turn(*pyramid.turn)
    if plans.reader == "ras" and len(order) == 3:
        if pyramid.affine is None:
            raise Error(
                f"{pyramid.levels[0]._name} states no orientation, and the model needs "
                "its left and right. Save it with an affine, as NIfTI or NRRD."
            )
        order, flips = [0, 1, 2], [False] * 3
    elif pyramid.ijk:
        order, flips = order[::-1], flips[::-1]
    return [order[k] for k in plans.transpose], [flips[k] for k in plans.transpose]


def _stored_spacing(plans: Plans, pyramid: Pyramid) -> Sequence[float]:
    """The spacing that nnU-Net's reader gives the image, along the axes of the stored grid."""
    path, (order, _) = Path(pyramid.files[0].levels[0]._name), pyramid.turn
    spacing = pyramid.spacing
    if plans.reader == "picture":
        spacing = 1, 1
    elif plans.reader == "tiff" and not pyramid.override:
        spacing = (beside := spacing_beside(path)) or (1, 1, 1)
        if not beside:
            log.warning("No JSON file gives the spacing of %s. It is 1, as in nnU-Net.", path)
    if spacing is None:
        raise Error(
            f"{path} has no plausible spacing, so it cannot be resampled. State its true spacing "
            "with source_spacing (data.source_spacing in a config)."
        )
    return [spacing[axis] for axis in order]


def _nonzero(values: np.ndarray) -> np.ndarray:
    """Where any channel is not zero."""
    return np.asarray(values.any(0))


def _nonzero_box(image: Image) -> Region:
    """The smallest box with all values that are not zero, or the whole image if there is none."""
    used = [np.zeros(size, bool) for size in image.shape[1:]]
    for region, values in pieces(image):
        nonzero = _nonzero(values)
        for axis, (lo, hi) in enumerate(region):
            used[axis][lo:hi] |= nonzero.any(tuple(k for k in range(len(used)) if k != axis))
    return tuple((int(line.argmax()), len(line) - int(line[::-1].argmax())) for line in used)


class _Zeros(View):
    """1 where all channels are zero."""

    def __init__(self, source: Image) -> None:
        super().__init__(source, (1, *source.shape[1:]), np.uint8)

    def _read(self, region: Region) -> np.ndarray:
        return (~_nonzero(self._source._read(region)))[None].astype(np.uint8)


def _enclosed_zeros(image: Image) -> dict[int, bytes]:
    """The zeros of a volume that have no way to its faces, as compressed bits for each plane."""
    components, extent = Components(_Zeros(image), corners=False), image.shape[1:]
    is_open = np.arange(len(components.classes)) == 0
    for block in components.blocks():
        for axis, (lo, hi) in enumerate(block.region):
            is_open[block.numbers.take([0] * (lo == 0) + [-1] * (hi == extent[axis]), axis)] = True
    planes: dict[int, bytes] = {}
    slabs = blocks_in(tuple((0, size) for size in extent), (_SLAB, *extent[1:]))
    for _, region in slabs if not is_open.all() else ():
        enclosed = enumerate(~is_open[components._read(region)[0]], start=region[0][0])
        planes |= {at: zlib.compress(np.packbits(p).tobytes()) for at, p in enclosed if p.any()}
    return planes


class _Inside(View):
    """The source with NaN for the zeros around the body, in the `masked` channels.

    Z-scores leave NaN out, and then make it 0. Zeros within a volume's body stay.
    """

    def __init__(self, source: Image, masked: np.ndarray) -> None:
        super().__init__(source, dtype=np.float32)
        self._masked = masked
        self._enclosed = _enclosed_zeros(source) if len(source.shape) == 4 else {}

    def _read(self, region: Region) -> np.ndarray:
        values = self._source._read(region).astype(np.float32, copy=False)
        outside, within = ~_nonzero(values), tuple(slice(*span) for span in region[1:])
        for position in self._enclosed.keys() & range(*region[0]):
            bits = np.frombuffer(zlib.decompress(self._enclosed[position]), np.uint8)
            plane = np.unpackbits(bits, count=math.prod(self.shape[2:])).reshape(self.shape[2:])
            outside[position - region[0][0]] &= plane[within] == 0
        for channel in np.flatnonzero(self._masked):
            values[channel][outside] = np.nan
        return values


class _Toned(View):
    def __init__(self, source: Image, tones: Tones) -> None:
        super().__init__(source, dtype=np.float32)
        self._tones = tones

    def _read(self, region: Region) -> np.ndarray:
        values = self._source._read(region).astype(np.float32, copy=False)
        return self._tones.apply(values, len(region))


class _Limited(View):
    """A resized image, clipped to the range of its `original`, or of each slice across `axis`."""

    def __init__(self, resized: Image, original: Image, axis: int | None) -> None:
        super().__init__(resized)
        shape = [n if k in (-1, axis) else 1 for k, n in enumerate(self.shape, start=-1)]
        self._axis, others = axis, tuple(k + 1 for k in range(len(shape) - 1) if k != axis)
        self._low, self._high = (np.full(shape, end, np.float32) for end in (np.inf, -np.inf))
        for region, values in pieces(original):
            low, high = self._limits(region)
            np.minimum(low, values.min(others, keepdims=True), out=low)
            np.maximum(high, values.max(others, keepdims=True), out=high)

    def _limits(self, region: Region) -> tuple[np.ndarray, np.ndarray]:
        within = [slice(*span) if k == self._axis else slice(None) for k, span in enumerate(region)]
        return self._low[:, *within], self._high[:, *within]

    def _read(self, region: Region) -> np.ndarray:
        return self._source._read(region).clip(*self._limits(region))
