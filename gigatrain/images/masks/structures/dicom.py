"""DICOM SEG and RTSTRUCT. Each frame or contour is put on a slice of the image by its position."""

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from scipy import ndimage

from gigatrain.errors import Error
from gigatrain.images.formats._dicom_frames import Instance
from gigatrain.images.formats._volumes import LPS
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.masks.annotations.raster import inside_rings
from gigatrain.images.masks.options import MaskOptions
from gigatrain.images.masks.segments import Segment
from gigatrain.images.masks.structures.source import Pieces, Structures
from gigatrain.images.regions import Region
from gigatrain.images.storage.blocks import damaged

_TOLERANCE = 0.25  # voxels by which a frame or a contour may be off the image's grid
_ROUNDING = 0.02  # voxels; a vertex this near to a pixel's centre was meant to be on it


def read(path: Path) -> Structures | None:
    """None for another kind of DICOM."""
    try:
        header = pydicom.dcmread(path, force=True, stop_before_pixels=True)
    except Exception:  # a broken header, which the image's reader will name
        return None
    kind = {"SEG": _Segmentation, "RTSTRUCT": _Contours}.get(header.get("Modality"))
    try:
        return kind(path, header) if kind else None
    except Exception as error:  # elements are parsed when they are first used
        raise damaged(path, f"{type(error).__name__}: {error}") from error


class _Grid:
    """The voxels of an image, for a mask in the given frames of reference."""

    def __init__(self, path: Path, pyramid: Pyramid, frames: Collection[str]) -> None:
        self._path, self._image = path, pyramid.levels[0]._name
        self.extent = pyramid.levels[0].shape[1:]
        if pyramid.affine is None:
            raise self.misfit("is placed by position, which is not stated in")
        self._to_voxels = np.linalg.inv(pyramid.affine) @ LPS
        for file, _ in pyramid.dicom_frames[:1]:
            own = Instance(file).header.get("FrameOfReferenceUID")
            if own and any(frames) and own not in frames:
                raise self.misfit("has another frame of reference than")

    def misfit(self, fact: str) -> Error:
        return Error(
            f"{self._path} {fact} {self._image}. Give the series that it was drawn on, and of "
            "several channels, list that one first."
        )

    def voxels(self, points: np.ndarray) -> np.ndarray:
        """From rows of LPS millimetres."""
        return points @ self._to_voxels[:3, :3].T + self._to_voxels[:3, 3]

    def plane(self, voxels: np.ndarray) -> tuple[int, int]:
        """The axis and the index of the slice that the points lie in."""
        axis = int(np.ptp(voxels, axis=0).argmin())
        index = round(voxels[:, axis].mean())
        if abs(voxels[:, axis] - index).max() > _TOLERANCE:
            raise self.misfit("lies between the slices of")
        if not 0 <= index < self.extent[axis]:
            raise self.misfit("has labels outside")
        return axis, index

    def region(self, axis: int, index: int) -> Region:
        return tuple((index, index + 1) if k == axis else (0, n) for k, n in enumerate(self.extent))


class _Segmentation(Structures):
    has_values = True

    def __init__(self, path: Path, header: Any) -> None:
        found = ((int(s.SegmentNumber), s.get("SegmentLabel")) for s in header.SegmentSequence)
        self.path = path
        self.segments = [Segment(str(name or f"Segment_{n}"), 0, n) for n, name in found if n]

    def pieces(self, pyramid: Pyramid, wanted: Collection[int], options: MaskOptions) -> Pieces:
        instance = Instance(self.path)
        header, numbers = instance.header, {self.segments[k].value: k for k in wanted}
        grid = _Grid(self.path, pyramid, [header.get("FrameOfReferenceUID")])
        half = header.get("MaximumFractionalValue", 0) / 2
        for k, frame in enumerate(frame[..., 0] for frame in instance.frames()):
            if header.get("SegmentationType") == "LABELMAP":
                masks = {value: frame == value for value in np.unique(frame).tolist()}
            else:
                own = instance.get(k, "SegmentIdentification", "ReferencedSegmentNumber")
                masks = {int(own or self.segments[0].value): frame > half}
            for value, mask in masks.items():
                if value in numbers and mask.any():
                    yield numbers[value], *_placed(mask, instance, k, grid)


def _placed(mask: np.ndarray, instance: Instance, k: int, grid: _Grid) -> tuple[Region, np.ndarray]:
    """Frame `k` as a slice of the image."""
    found = [
        instance.get(k, "PlanePosition", "ImagePositionPatient"),
        instance.get(k, "PlaneOrientation", "ImageOrientationPatient"),
        instance.get(k, "PixelMeasures", "PixelSpacing"),
    ]
    if any(value is None for value in found):
        raise grid.misfit("has frames without a position, so it cannot be placed on")
    origin, directions, spacing = (np.array(value, float) for value in found)
    steps = directions.reshape(2, 3)[::-1] * spacing[:, None]  # to the next row and column
    lengths = np.array(mask.shape)[:, None]
    corners = grid.voxels(origin + np.vstack([np.zeros(3), steps * lengths]))
    axis, index = grid.plane(corners)
    gap = float(instance.get(k, "PixelMeasures", "SpacingBetweenSlices") or 0)
    normal = np.cross(*directions.reshape(2, 3))
    thickness = abs(grid.voxels(origin + gap * normal) - corners[0])[axis]
    corners = np.delete(corners, axis, 1)
    start, turn = corners[0].round(), ((corners[1:] - corners[0]) / lengths).round()
    off = abs(np.vstack([start, start + turn * lengths]) - corners).max()
    if off > _TOLERANCE or (abs(turn).sum(1) != 1).any() or thickness > 1.5:
        raise grid.misfit("has other voxels than")
    shape = tuple(np.delete(grid.extent, axis))
    placed = ndimage.affine_transform(mask, turn, -turn @ start, shape, order=0)
    if np.count_nonzero(placed) < np.count_nonzero(mask):
        raise grid.misfit("has labels outside")
    return grid.region(axis, index), np.expand_dims(placed, axis)


def _areas(item: Any) -> list[Any]:
    contours = item.get("ContourSequence") or []
    return [c for c in contours if c.ContourGeometricType.startswith("CLOSED")]


class _Contours(Structures):
    """Points and open lines cover no voxel, and are left out."""

    def __init__(self, path: Path, header: Any) -> None:
        self.path, rois = path, header.StructureSetROISequence
        names = {int(roi.ROINumber): str(roi.get("ROIName") or "").strip() for roi in rois}
        drawn = [int(i.ReferencedROINumber) for i in header.ROIContourSequence if _areas(i)]
        self.segments = [Segment(names[n] or f"ROI_{n}", 0, n) for n in dict.fromkeys(drawn)]
        self._frames = {roi.get("ReferencedFrameOfReferenceUID") for roi in rois}

    def pieces(self, pyramid: Pyramid, wanted: Collection[int], options: MaskOptions) -> Pieces:
        grid, numbers = (
            _Grid(self.path, pyramid, self._frames),
            {self.segments[k].value: k for k in wanted},
        )
        for item in pydicom.dcmread(self.path, force=True).ROIContourSequence:
            if (number := numbers.get(int(item.ReferencedROINumber))) is None:
                continue
            by_plane = defaultdict(list)
            for contour in _areas(item):
                voxels = grid.voxels(np.array(contour.ContourData, float).reshape(-1, 3))
                voxels = np.where(abs(voxels - voxels.round()) < _ROUNDING, voxels.round(), voxels)
                if np.count_nonzero(np.ptp(voxels, axis=0) > _ROUNDING) > 1:  # else it has no area
                    by_plane[grid.plane(voxels)].append(voxels)
            for (axis, index), rings in by_plane.items():
                region = grid.region(axis, index)
                plane = region[:axis] + region[axis + 1 :]
                mask = np.zeros(np.delete(grid.extent, axis), bool)
                for voxels in rings:  # one inside another is a hole
                    xy = np.delete(voxels, axis, 1)[:, ::-1] + 0.5
                    mask ^= inside_rings(xy, np.roll(xy, -1, 0), plane)
                yield number, region, np.expand_dims(mask, axis)
