"""Places a mask on its image: matches the order of their axes, and pads a cropped mask."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from gigatrain.errors import Error
from gigatrain.images.formats.signatures import formats_of
from gigatrain.images.image import Cropped, Image, ImageFile, Turned, View, pieces
from gigatrain.images.levels.orientation import EXIF_TURNS, exif_to_apply, is_open
from gigatrain.images.levels.pyramid import Pyramid, nearest_turn
from gigatrain.images.masks.options import MaskOptions
from gigatrain.images.masks.readings import on_qform, only_fit, same_pixels
from gigatrain.images.masks.segments import read_segments
from gigatrain.images.regions import Region, corner, lengths, slices

_OFFSET_TOLERANCE = 0.25  # voxels by which a mask may be offset from its image

# Takes the image and the mask as one interpretation places them, and the labels in the image's
# axes. Returns the labels on the image's whole grid, or raises if they do not fit.
Fitted = Callable[[Pyramid, Pyramid, Image], Image]


class _Plane(View):
    """A 2D view of a volume that has one slice."""

    def __init__(self, source: Image, axis: int) -> None:
        super().__init__(source, source.shape[: axis + 1] + source.shape[axis + 2 :])
        self._axis, self.spacing = axis, None

    def _read(self, region: Region) -> np.ndarray:
        box = (*region[: self._axis], (0, 1), *region[self._axis :])
        return self._source._read(box).squeeze(self._axis + 1)


class _Padded(View):
    """A volume of zeros that holds `source`, with its first voxel at `start`."""

    def __init__(self, source: Image, start: Sequence[int], extent: Sequence[int]) -> None:
        super().__init__(source, (source.shape[0], *extent))
        self._start = start

    def _read(self, region: Region) -> np.ndarray:
        out = np.zeros((self.shape[0], *lengths(region)), self.dtype)
        axes = zip(region, self._start, self._source.shape[1:], strict=True)
        part = tuple((max(lo, at), min(hi, at + size)) for (lo, hi), at, size in axes)
        if min(lengths(part)) > 0:
            in_source = tuple(
                (lo - at, hi - at) for (lo, hi), at in zip(part, self._start, strict=True)
            )
            out[slices(part, corner(region))] = self._source._read(in_source)
        return out


def with_axes_of(
    pyramid: Pyramid, mask: Pyramid, level: Image, fitted: Fitted, options: MaskOptions
) -> Image:
    """Transpose and flip `level` of `mask` to match the axes of `pyramid`.

    `mask` is as stored, with no orientation applied.
    """
    depth = 2 if mask.ijk else 0
    if len(pyramid.levels[0].shape) == 3 and len(level.shape) == 4 and level.shape[depth + 1] == 1:
        level = _Plane(level, depth)  # as ITK-SNAP and Slicer save the mask of a picture

    def read(image: Pyramid, file: Pyramid, exif: int) -> Image:
        turned = level if exif == 1 else Turned(level, *EXIF_TURNS[exif])
        if image.affine is None or file.affine is None:
            return _by_size(image, file, turned, fitted, options)
        turn = nearest_turn((np.linalg.inv(image.affine) @ file.affine)[:3, :3])
        return fitted(image, file, Turned(turned, *turn))

    exif = exif_to_apply(mask, pyramid.orientation)
    as_opened = partial(read, pyramid, on_qform(mask) if pyramid.orientation == "qform" else mask)
    readings = {"exif": partial(as_opened, exif)}
    if is_open(pyramid) and exif != pyramid.exif and len(level.shape) == 3:
        readings["stored"] = partial(as_opened, pyramid.exif)
    elif is_open(pyramid) and affines_disagree(pyramid, mask):
        by_qform = partial(read, on_qform(pyramid), on_qform(mask), exif)
        readings = {"sform": readings["exif"], "qform": by_qform}
    return only_fit(readings, "data.orientation", level._name, pyramid, same_pixels)


def affines_disagree(pyramid: Pyramid, mask: Pyramid | None) -> bool:
    """Whether the qforms put a mask elsewhere on its image than the sforms do.

    `mask` is None for a mask that has coordinates in millimetres, but no grid.
    """
    if pyramid.affine is None or (mask and mask.affine is None):
        return False
    moved = (pyramid.affine if pyramid.qform is None else pyramid.qform) @ _corners(pyramid)
    if mask and mask.affine is not None and mask.qform is not None:
        moved = mask.affine @ np.linalg.inv(mask.qform) @ moved
    offsets = np.linalg.inv(pyramid.affine) @ moved - _corners(pyramid)
    return bool(np.abs(offsets).max() > _OFFSET_TOLERANCE)


def axes_are_open(pyramid: Pyramid, mask: Pyramid, options: MaskOptions) -> bool:
    """Whether only their sizes can tell how the axes of an image and its mask correspond."""
    unplaced = pyramid.affine is None or mask.affine is None
    return unplaced and pyramid.ijk != mask.ijk and options.axes == "auto"


def _by_size(
    pyramid: Pyramid, mask: Pyramid, level: Image, fitted: Fitted, options: MaskOptions
) -> Image:
    """Match the axes of two files by their sizes, where at least one has no affine."""
    rank = len(pyramid.levels[0].shape) - 1
    if pyramid.ijk == mask.ijk or len(level.shape) != rank + 1:
        return fitted(pyramid, mask, level)
    # One of the two is NIfTI. ITK puts x first there, and nibabel keeps an array's y first.
    orders = {"yx": level, "xy": Turned(level, range(rank)[::-1], [False] * rank)}
    readings = {axes: partial(fitted, pyramid, mask, turned) for axes, turned in orders.items()}
    if options.axes != "auto":
        return readings[options.axes]()
    from_itk = rank == 2 and mask.ijk and _has_itk_directions(level._name)
    if from_itk:
        readings = dict(reversed(readings.items()))
    same = (lambda *_: True) if from_itk or options.version == 1 else same_pixels
    return only_fit(readings, "data.mask_axes", level._name, pyramid, same)


def _has_itk_directions(name: str) -> bool:
    """Whether a 2D NIfTI has the negative axes (left and posterior) that ITK writes."""
    import nibabel

    try:
        header = nibabel.load(name).header
    except nibabel.filebasedimages.ImageFileError:  # nibabel goes by the file's extension
        return False
    return bool((np.diag(header.get_best_affine())[:2] < 0).all())  # type: ignore[attr-defined]


def _corners(pyramid: ImageFile) -> np.ndarray:
    """The indices of the corner voxels, as homogeneous columns."""
    ends = ((0, size - 1) for size in pyramid.levels[0].shape[1:])
    return np.array(list(itertools.product(*ends, [1]))).T


def uncropped(path: Path, pyramid: Pyramid, mask: Pyramid, level: Image) -> Image | None:
    """Pad a cropped mask, which has the image's axes, to the whole grid. None if it is no crop.

    Only Slicer's files and DICOM count, which leave out what is empty. In another format,
    another size is more likely another case's mask.
    """
    extent = pyramid.levels[0].shape[1:]
    if level.shape[1:] == extent or not path.is_file():
        return None
    if not (read_segments(path) or "dicom" in formats_of(path)):
        return None
    if set(level.shape[1:]) == {1} and not level[:].any():  # Slicer's empty segmentation
        voxel = level if len(level.shape) == len(extent) + 1 else _Plane(level, 0)
        return _Padded(voxel, [0] * len(extent), extent)
    if pyramid.affine is None or mask.affine is None:
        return None
    places = (np.linalg.inv(pyramid.affine) @ mask.affine @ _corners(mask))[:3]
    start = np.rint(places.min(1)).astype(int)
    stop = start + level.shape[1:]
    misses = np.minimum(abs(places - start[:, None]), abs(places - stop[:, None] + 1))
    if max(misses.max(), abs(places.max(1) - stop + 1).max()) > _OFFSET_TOLERANCE:
        return None
    if (start < 0).any() or (stop > extent).any():
        inside = np.stack([np.maximum(start, 0), np.minimum(stop, extent)], 1) - start[:, None]
        box = tuple((lo, hi) for lo, hi in inside.tolist())
        if min(lengths(box)) < 1 or _count_nonzero(Cropped(level, box)) < _count_nonzero(level):
            raise Error(
                f"{level._name} has labels outside {pyramid.levels[0]._name}. "
                "Check that they belong together, and resample it onto the image's grid."
            )
    return _Padded(level, start.tolist(), extent)


def _count_nonzero(image: Image) -> int:
    return sum(int(np.count_nonzero(values)) for _, values in pieces(image))


def check_place(pyramid: ImageFile, mask: ImageFile) -> None:
    """Raise unless the mask's corners lie on those of the image."""
    if pyramid.affine is None or mask.affine is None:
        return
    ours, theirs = _corners(pyramid), _corners(mask)
    offsets = (np.linalg.inv(pyramid.affine) @ mask.affine @ theirs)[:, :, None] - ours[:, None]
    if np.abs(offsets).max(0).min(1).max() > _OFFSET_TOLERANCE:
        distance = np.linalg.norm(np.tensordot(pyramid.affine, offsets, 1), axis=0).min(1).max()
        raise Error(
            f"{mask.levels[0]._name} lies up to {distance:.3g} mm from {pyramid.levels[0]._name}. "
            "Check that they belong together, and resample it onto the image's grid."
        )
