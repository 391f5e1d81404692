"""Files that can be read in two orientations: pictures with EXIF, and NIfTI with two affines."""

import copy
from dataclasses import replace

import numpy as np

from gigatrain.errors import Error
from gigatrain.images.image import Turned
from gigatrain.images.levels.pyramid import Orientation, Pyramid
from gigatrain.images.regions import Region
from gigatrain.images.storage.blocks import Level
from gigatrain.images.storage.colours import Opaque, Paletted

_UNSPECIFIED = None, "auto"
# For each value of the EXIF tag, the order and flips that show the picture upright.
EXIF_TURNS = {
    1: ((0, 1), (False, False)),
    2: ((0, 1), (False, True)),
    3: ((0, 1), (True, True)),
    4: ((0, 1), (True, False)),
    5: ((1, 0), (False, False)),
    6: ((1, 0), (False, True)),
    7: ((1, 0), (True, True)),
    8: ((1, 0), (True, False)),
}


class _Upright(Level):
    def __init__(self, stored: Level, exif: int) -> None:
        self._stored, self._turned = stored, Turned(stored, *EXIF_TURNS[exif])
        super().__init__(stored._name, self._turned.shape, stored.dtype, None)
        self.cache_key = stored.cache_key and (stored.cache_key, exif)

    def _read(self, region: Region) -> np.ndarray:
        return self._turn(self._stored._read(self._turned._need(region)))

    def read_uncached(self) -> np.ndarray:
        return self._turn(self._stored.read_uncached())

    def _turn(self, values: np.ndarray) -> np.ndarray:
        order, flips = self._turned._order, self._turned._flips
        values = values.transpose(0, *(axis + 1 for axis in order))
        return np.flip(values, tuple(np.flatnonzero(flips) + 1)).copy()

    def check(self, pixels: float) -> None:
        self._stored.check(pixels)


def _upright(level: Level, exif: int) -> Level:
    if not isinstance(level, (Opaque, Paletted)):
        return _Upright(level, exif)
    level = copy.copy(level)  # masks are read from the raw codes, so those are turned
    level.codes, level._block_shape = _Upright(level.codes, exif), None
    level.shape = level.shape[0], *level.codes.shape[1:]
    return level


def is_open(pyramid: Pyramid) -> bool:
    """Whether the user left the file's orientation unspecified."""
    return pyramid.orientation in _UNSPECIFIED


def exif_to_apply(stored: Pyramid, orientation: Orientation | None) -> int:
    """The file's EXIF orientation if it is to be applied, and otherwise 1."""
    # Slide viewers ignore the tag, and only the finest level of a pyramid could be turned.
    by_default = orientation in _UNSPECIFIED and len(stored.levels) == 1
    is_tagged = stored.exif in EXIF_TURNS and len(stored.levels[0].shape) == 3
    return stored.exif if is_tagged and (by_default or orientation == "exif") else 1


def _with_exif(pyramid: Pyramid) -> Pyramid:
    order = EXIF_TURNS[pyramid.exif][0]
    claimed = pyramid.claimed and tuple(pyramid.claimed[axis] for axis in order)
    # Keep the finest level only: flipping the others would move their rounded edge to the origin.
    levels = [_upright(pyramid.levels[0], pyramid.exif)]
    return replace(pyramid, levels=levels, claimed=claimed, factors=None)


def _with_qform(pyramid: Pyramid, orientation: Orientation | None) -> Pyramid:
    sform, qform = pyramid.affine, pyramid.qform
    assert sform is not None and qform is not None
    if orientation == "qform":
        steps = np.linalg.norm(qform[:3, :3], axis=0)
        return replace(pyramid, affine=qform, claimed=tuple(steps.tolist()))
    # Registration moves and turns a volume, so only a mirrored affine is a contradiction.
    if orientation == "auto" and np.linalg.det(sform) * np.linalg.det(qform) < 0:
        raise Error(
            f"{pyramid.levels[0]._name} has a qform that mirrors its sform, so its left and right "
            "are unknown. Correct its header, or set data.orientation to sform (as nibabel reads "
            "it) or to qform (as ITK and Slicer may)."
        )
    return pyramid


def with_orientation(pyramid: Pyramid, orientation: Orientation | None) -> Pyramid:
    """Apply the chosen orientation. Afterwards, `exif` is the tag that was applied.

    "auto" and None apply EXIF and use the sform. "auto" is for a network's input, which is turned
    to the patient's axes, so it also refuses a file that contradicts itself on those.
    """
    if orientation not in (None, "auto", "exif", "stored", "sform", "qform"):
        raise Error(
            f"orientation={orientation!r} is unknown. Give 'exif' or 'stored' for pictures, "
            "and 'sform' or 'qform' for NIfTI."
        )
    pyramid.exif = exif_to_apply(pyramid, orientation)
    if pyramid.exif != 1:
        pyramid = _with_exif(pyramid)
    elif pyramid.affine is not None and pyramid.qform is not None:
        pyramid = _with_qform(pyramid, orientation)
    pyramid.orientation = orientation
    return pyramid


def check_turned_alike(first: Pyramid, other: Pyramid) -> None:
    """Raise if two pictures differ in EXIF orientation, but match in size with and without it."""
    ours, theirs = first.levels[0], other.levels[0]
    if first.exif == other.exif or not is_open(first) or ours.shape[1:] != theirs.shape[1:]:
        return
    if EXIF_TURNS[first.exif][0] == EXIF_TURNS[other.exif][0] or len(set(ours.shape[1:])) == 1:
        raise Error(
            f"{ours._name} and {theirs._name} have different EXIF orientations, and fit each other "
            "both as viewers show them and as they are stored. Set data.orientation to exif or to "
            "stored."
        )
