"""A file's levels, and the view of them at a given resolution."""

import copy
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from gigatrain.errors import Error
from gigatrain.images.image import Image, Turned
from gigatrain.images.levels.hounsfield import in_hounsfield_units
from gigatrain.images.storage.blocks import Level
from gigatrain.images.storage.stored import ArrayLevel, derived
from gigatrain.images.tones import Tones
from gigatrain.images.views.spatial import Resampled, inverse_turn

Kind = Literal["slide", "xray", "ct", "volume", "picture"]
Orientation = Literal["auto", "exif", "stored", "sform", "qform"]

# Plausible spacings in mm. This excludes wrong units, and defaults of 72 to 600 dpi.
_PLAUSIBLE = {
    "slide": (0.02e-3, 32e-3),
    "picture": (0.02e-3, 32e-3),
    "xray": (1e-3, 20),
    "ct": (1e-4, 100),
    "volume": (1e-7, 100),
}
_SAME_RESOLUTION = 1e-4  # relative difference below which two resolutions count as equal
# A level up to 3% too coarse is used, since the next one has 4 or 16 times the pixels.
_LEVEL_TOLERANCE = 0.97
_ROUNDING = 0.02  # relative error allowed in a ratio of spacings, since files round them
_WORTH_CACHING = 2  # stored pixels for each pixel of a view, from which the view is cached instead


class Approximate(tuple[float, ...]):
    """A target spacing with a tolerance, so that most images need no resampling.

    An axis is shrunk by a whole factor, such as 1, if that comes within the tolerance.
    An image without a spacing is read as stored.
    """

    TOLERANCE = 0.05


class Scale(tuple[float, ...]):
    """In place of a spacing: the stored pixels for each pixel, whatever the file's resolution."""

    @classmethod
    def of(cls, share: float, rank: int) -> "Scale":
        """The scale at which each of `rank` axes has this share of its stored length."""
        return cls((1 / share,) * rank)


def whole_factors(full: Sequence[int], shrunk: Sequence[int]) -> list[float] | None:
    """The whole downsampling factor from `full` to `shrunk`, for each axis. None if none fits."""
    pairs = list(zip(full, shrunk, strict=True))
    ratio = max(pairs)[0] / max(pairs)[1]
    for whole in (2 ** round(math.log2(ratio)), round(ratio)):
        if whole >= 1 and all(abs(a / whole - b) < 1 for a, b in pairs):
            return [whole] * len(pairs)
    return None


def stated_factors(
    full: Sequence[int], shrunk: Sequence[int], stated: Sequence[float], tile: Sequence[int]
) -> list[float] | None:
    """A level's downsampling factors from its metadata, where the sizes alone would mislead.

    1152 pixels shrunk by 4 are 288. Padded to tiles of 128 they are 384, which suggests 3.
    None if the sizes say the same, or if no padding explains the difference.
    """
    if (
        not all(1 - _ROUNDING < factor < math.inf for factor in stated)
        or max(stated) < 1 + _ROUNDING
    ):
        return None

    def exact(factors: Sequence[float]) -> bool:
        return all(abs(a / f - b) < 1 for a, b, f in zip(full, shrunk, factors, strict=True))

    def padded(a: int, b: int, factor: float, side: int) -> bool:
        """Whether padding of the level, or of level 0, explains its size along one axis."""
        more = side if side and b % side == 0 else 0
        less = side / factor if side and a % side == 0 else 0
        return -less - 1 < b - a / factor < more + 1

    whole = [round(f) if abs(f - round(f)) < _ROUNDING * f else f for f in stated]
    if exact(stated) or exact(whole) or not all(map(padded, full, shrunk, whole, tile)):
        return None
    return whole


def nearest_turn(directions: np.ndarray) -> tuple[list[int], list[bool]]:
    """The order and flips for `Turned` that align the columns of `directions` with the axes."""
    cosines = directions / np.linalg.norm(directions, axis=0)
    rows = range(len(cosines))
    order = max(itertools.permutations(rows), key=lambda axes: np.abs(cosines[rows, axes]).sum())
    return list(order), (cosines[rows, order] < 0).tolist()


def _resampled(extent: Sequence[int], steps: Sequence[float], image: Image) -> np.ndarray:
    return Resampled(image, extent, steps)[:]


@dataclass(eq=False)
class Pyramid:
    """An open image file of any format: its levels and metadata. Most files have one level."""

    levels: Sequence[Level]  # finest first; no label or overview pictures
    claimed: tuple[float, ...] | None  # the spacing of level 0, as the file states it
    kind: Kind = "slide"
    affine: np.ndarray | None = None  # from the index of a voxel of level 0 to RAS, in mm
    bounds: tuple[int, ...] = (0, 0)  # (y, x) of the scanned area in level 0
    display: Tones | None = None  # the file's own window and polarity
    ijk: bool = False  # axes are in NIfTI's order i, j, k; most formats have the reverse
    override: tuple[float, ...] | None = None  # the user's spacing, which replaces `claimed`
    factors: list[list[float] | None] | None = None  # for each level, from `stated_factors`
    exif: int = 1  # the EXIF orientation; `with_orientation` resets it if it does not apply it
    qform: np.ndarray | None = None  # a NIfTI's second affine, if it has both
    nifti_fields: dict[str, Any] | None = None  # the header fields that give its geometry
    orientation: Orientation | None = None  # the user's choice for an ambiguous file
    parts: "Sequence[Pyramid]" = ()  # the files, if its channels come from several
    dicom_frames: Sequence[tuple[Path, int]] = ()  # each slice's file and frame number
    modality: str | None = None  # the DICOM modality code, if the file states one

    @property
    def files(self) -> "list[Pyramid]":
        """The file of each channel."""
        return [part for part in self.parts or [self] for _ in range(part.levels[0].shape[0])]

    @cached_property
    def hounsfield(self) -> tuple[bool | None, ...]:
        """Whether each channel is in Hounsfield units, or None where that cannot be told."""
        if self.parts:
            return tuple(channel for part in self.parts for channel in part.hounsfield)
        level = self.levels[-1]
        if self.modality not in (None, "OT", "OTHER", "UNKNOWN"):
            return (self.modality == "CT" and level.dtype != np.uint8,) * level.shape[0]
        return in_hounsfield_units(level, len(level.shape) - 2 if self.ijk else 0)

    @property
    def inverted(self) -> bool:
        """Whether high values are dark."""
        return self.display is not None and self.display.low > self.display.high

    @property
    def spacing(self) -> tuple[float, ...] | None:
        low, high = _PLAUSIBLE[self.kind]
        plausible = self.claimed and all(low <= value <= high for value in self.claimed)
        return self.override or (self.claimed if plausible else None)

    def _factors(self, level: int) -> list[float]:
        """A level's downsampling factors. They are whole numbers if rounding explains its size."""
        if self.factors and (stated := self.factors[level]):
            return stated
        pairs = list(zip(self.levels[0].shape[1:], self.levels[level].shape[1:], strict=True))
        return whole_factors(*zip(*pairs, strict=True)) or [a / b for a, b in pairs]

    def level(self, level: int) -> Image:
        if not isinstance(level, int) or not 0 <= level < len(self.levels):
            raise Error(
                f"{self.levels[0]._name} has no level {level!r}. Its levels are 0 to "
                f"{len(self.levels) - 1}; for other resolutions, give an mpp."
            )
        image = copy.copy(self.levels[level])
        image._pyramid = self
        if self.spacing:
            image.spacing = tuple(
                a * b for a, b in zip(self.spacing, self._factors(level), strict=True)
            )
        return image

    def _steps(self, spacing: tuple[float, ...]) -> list[float]:
        """The number of level-0 pixels per pixel of `spacing`, for each axis."""
        name, rank = self.levels[0]._name, len(self.levels[0].shape) - 1
        if len(spacing) != rank:
            raise Error(
                f"{name} has {rank} axes, and the spacing has {len(spacing)}. "
                "Give one number for each axis, and do not mix pictures with volumes."
            )
        approximate = isinstance(spacing, Approximate)
        if isinstance(spacing, Scale):
            return list(spacing)
        if self.spacing is None and approximate:
            return [1] * rank
        if self.spacing is None and self.kind not in ("slide", "picture"):
            claim = f"claims a spacing of {self.claimed} mm" if self.claimed else "has no spacing"
            raise Error(
                f"{name} {claim}, so it cannot be resampled. "
                "State its true spacing with source_spacing (data.source_spacing in a config)."
            )
        if self.spacing is None:
            claim = f"claims {self.claimed[-1] * 1000:.4g}" if self.claimed else "does not give its"
            raise Error(
                f"{name} {claim} µm per pixel, so it cannot be resampled. "
                "State its true resolution with source_mpp: for predict, --source-mpp; in a "
                "config, data.source_mpp, as a number for all files or as a column of the table."
            )
        steps = [a / b for a, b in zip(spacing, self.spacing, strict=True)]
        tolerance = Approximate.TOLERANCE if approximate else _SAME_RESOLUTION
        return [round(s) if abs(s - round(s)) < tolerance * s else s for s in steps]

    def _coarsest(self, steps: list[float]) -> int:
        fine_enough = (
            level
            for level in range(len(self.levels))
            if all(
                f * _LEVEL_TOLERANCE <= s for f, s in zip(self._factors(level), steps, strict=True)
            )
        )
        return max(fine_enough, default=0)

    def _extent(self, steps: list[float]) -> list[int]:
        pairs = zip(self.levels[0].shape[1:], steps, strict=True)
        return [max(int(size / step + 1e-3), 1) for size, step in pairs]

    def _shrunk(self, steps: list[float]) -> Image:
        level, extent = self._coarsest(steps), self._extent(steps)
        rest = [step / factor for step, factor in zip(steps, self._factors(level), strict=True)]
        view = Resampled(source := self.level(level), extent, rest)
        if self.levels[level].cache_key is None or math.prod(rest) < _WORTH_CACHING:
            return view
        # The same pixels, but only they are cached, and they are resampled only once.
        compute = partial(_resampled, extent, rest)
        array = derived(self.levels[level], (extent, rest), view.shape, view.dtype, compute)
        small = ArrayLevel(source._name, array, (1, 2))
        small.spacing, small._pyramid = view.spacing, self
        return small

    def level_for(self, spacing: tuple[float, ...]) -> int:
        return self._coarsest(self._steps(spacing))

    def at_spacing(self, spacing: tuple[float, ...]) -> Image:
        return self._shrunk(self._steps(spacing))

    def thumbnail(self, longest: int) -> Image:
        extent = self.levels[0].shape[1:]
        return self._shrunk([max(max(extent) / longest, 1)] * len(extent))

    def covering(self, extent: Sequence[int]) -> Image:
        """The whole image, resampled to exactly `extent`."""
        return self._shrunk([a / b for a, b in zip(self.levels[0].shape[1:], extent, strict=True)])

    @property
    def turn(self) -> tuple[list[int], list[bool]]:
        """The order and flips from the file's axes to S, A, R. Without an affine, the identity."""
        rank = len(self.levels[0].shape) - 1
        if self.affine is None:
            return list(range(rank)), [False] * rank
        return nearest_turn(self.affine[2::-1, :3])

    def oriented(self, image: Image) -> Image:
        """Turn `image` from the file's axes to those of `view`."""
        if self.affine is None:
            return image
        image = Turned(image, *self.turn)
        image._canonical = True
        return image

    def grid(self, spacing: tuple[float, ...] | None) -> tuple[list[int], list[float]]:
        """The extent of `view(spacing)`, and its level-0 pixels per pixel, in its axis order."""
        order = self.turn[0]
        if spacing is None:
            steps = [1.0] * len(order)
        elif len(spacing) == len(order):
            in_file = (spacing[axis] for axis in inverse_turn(*self.turn)[0])
            steps = self._steps(type(spacing)(in_file))
        else:
            steps = self._steps(spacing)
        extent = self._extent(steps)
        return [extent[axis] for axis in order], [steps[axis] for axis in order]

    def view(self, spacing: tuple[float, ...] | None) -> Image:
        """The network's input: reoriented, then resampled to `spacing` in the new axes."""
        if spacing is None or set(self.grid(spacing)[1]) == {1}:
            return self.oriented(self.level(0))
        if self.affine is None:
            return self.at_spacing(spacing)
        return Resampled(self.oriented(self.level(0)), *self.grid(spacing))

    def restore(self, image: Image, spacing: tuple[float, ...] | None, labels: bool) -> Image:
        """Map `image` from the grid of `view(spacing)` back to level 0, in the file's axes."""
        steps = [1 / step for step in self.grid(spacing)[1]]
        image = Resampled(image, self.grid(None)[0], steps, nearest=labels)
        if self.affine is not None:
            image = Turned(image, *inverse_turn(*self.turn))
        image.spacing, image._canonical = self.spacing, False
        return image
