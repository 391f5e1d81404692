"""DICOM SEG and RTSTRUCT. Each frame or contour is put on a slice of the image by its position."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from scipy import ndimage

from gigatrain.errors import Error
from gigatrain.images.formats._dicom_frames import Instance
from gigatrain.images.formats._volumes import LPS
from gigatrain.images.formats.signatures import formats_of
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.masks.annotations.raster import index_pairs, inside_rings
from gigatrain.images.masks.options import MaskOptions
from gigatrain.images.masks.segments import Segment
from gigatrain.images.masks.structures.source import Pieces, Structures
from gigatrain.images.regions import Region
from gigatrain.images.storage.blocks import damaged

_TOLERANCE = 0.25  # voxels by which a frame or a contour may be off the image's grid
_ROUNDING = 0.02  # voxels; a vertex this near to a pixel's centre was meant to be on it
_REFERENCES = (
    "ReferencedFrameOfReferenceSequence",
    "ReferencedSeriesSequence",
    "SourceImageSequence",
)


def read(path: Path) -> Structures | None:
    """Open a DICOM SEG or RTSTRUCT. Returns None for any other DICOM file."""
    try:
        header = pydicom.dcmread(path, force=True, stop_before_pixels=True)
    except Exception:  # a broken header, which the image's reader will report
        return None
    kind = {"SEG": _Segmentation, "RTSTRUCT": _Contours}.get(header.get("Modality"))
    try:
        return kind(path, header) if kind else None
    except Exception as error:  # elements are parsed when they are first used
        raise damaged(path, f"{type(error).__name__}: {error}") from error


def _uids(items: Iterable[Any]) -> set[str]:
    """The UIDs of the series and images that a sequence's items refer to, at any depth."""
    keywords = "SeriesInstanceUID", "ReferencedSOPInstanceUID"
    return {e.value for item in items for e in item.iterall() if e.keyword in keywords and e.value}


def _sources(header: Any) -> set[str]:
    """The UIDs of the series and images that a file says it was drawn on."""
    return _uids(item for keyword in _REFERENCES for item in header.get(keyword) or [])


def _first_header(pyramid: Pyramid) -> Any:
    """The header of the image's first file. It is empty if the image is no DICOM."""
    first = pyramid.files[0]
    path = first.dicom_frames[0][0] if first.dicom_frames else Path(first.levels[0]._name)
    is_dicom = path.is_file() and "dicom" in formats_of(path)
    return Instance(path).header if is_dicom else pydicom.Dataset()


class _Grid:
    """An image's voxel grid, checked against a mask's frames of reference and source UIDs."""

    def __init__(
        self, path: Path, pyramid: Pyramid, frames: Collection[str], sources: set[str]
    ) -> None:
        self._path, self._image = path, pyramid.levels[0]._name
        self.extent = pyramid.levels[0].shape[1:]
        if pyramid.affine is None:
            raise self.misfit("is placed by position, which is not stated in")
        self._to_voxels = np.linalg.inv(pyramid.affine) @ LPS
        header = _first_header(pyramid)
        # Some writers make up a frame of reference, and still name the right series.
        self.is_named = bool(
            {header.get("SeriesInstanceUID"), header.get("SOPInstanceUID")} & sources
        )
        image_frame = header.get("FrameOfReferenceUID")
        if image_frame and any(frames) and image_frame not in frames and not self.is_named:
            raise self.misfit("has another frame of reference than")

    def misfit(self, fact: str) -> Error:
        return Error(
            f"{self._path} {fact} {self._image}. Give the series that it was drawn on, and of "
            "several channels, list that one first."
        )

    def voxels(self, points: np.ndarray) -> np.ndarray:
        """Convert rows of LPS coordinates in millimetres to voxel coordinates."""
        return points @ self._to_voxels[:3, :3].T + self._to_voxels[:3, 3]

    def misses(self, voxels: np.ndarray) -> bool:
        """Whether the points lie wholly beyond one side of the image."""
        return bool(((voxels.max(0) < -0.5) | (voxels.min(0) + 0.5 > self.extent)).any())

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
    has_values = has_positions = True

    def __init__(self, path: Path, header: Any) -> None:
        labels = ((int(s.SegmentNumber), s.get("SegmentLabel")) for s in header.SegmentSequence)
        self.path, self.frame_shape = path, (header.get("Rows"), header.get("Columns"))
        self.segments = [Segment(str(name or f"Segment_{n}"), 0, n) for n, name in labels if n]

    def pieces(self, pyramid: Pyramid, wanted: Collection[int], options: MaskOptions) -> Pieces:
        instance = Instance(self.path)
        header, numbers = instance.header, {self.segments[k].value: k for k in wanted}
        grid: _Grid | None = None
        if len(pyramid.levels[0].shape) == 3:
            image_frames = _frames_on_picture(instance, pyramid)
        else:
            grid = _Grid(self.path, pyramid, [header.get("FrameOfReferenceUID")], _sources(header))
            image_frames = set(range(instance.count))
        half = header.get("MaximumFractionalValue", 0) / 2
        for k, frame in enumerate(frame[..., 0] for frame in instance.frames()):
            if header.get("SegmentationType") == "LABELMAP":
                masks = {value: frame == value for value in np.unique(frame).tolist()}
            else:
                segment = instance.get(k, "SegmentIdentification", "ReferencedSegmentNumber")
                masks = {int(segment or self.segments[0].value): frame > half}
            for value, mask in masks.items():
                if k in image_frames and value in numbers and mask.any():
                    whole = tuple((0, size) for size in mask.shape), mask
                    region, inside = _placed(mask, instance, k, grid) if grid else whole
                    yield numbers[value], region, inside


def _frames_on_picture(instance: Instance, pyramid: Pyramid) -> set[int]:
    """The frames of a SEG that were drawn on this picture. It may have some for other views."""
    groups = instance.header.get("PerFrameFunctionalGroupsSequence") or []
    derived = [_uids(group.get("DerivationImageSequence") or []) for group in groups]
    named = _sources(instance.header).union(*derived)
    picture_uid, all_frames = (
        _first_header(pyramid).get("SOPInstanceUID"),
        set(range(instance.count)),
    )
    if picture_uid in named:
        return all_frames - {
            k for k, uids in enumerate(derived) if uids and picture_uid not in uids
        }
    # A converted copy has no UID, so the SEG must refer to only one picture.
    if (picture_uid and named) or len(set().union(*derived)) > 1:
        raise Error(
            f"{instance.path} was drawn on other images than {pyramid.levels[0]._name}. "
            "Give the DICOM file that it was drawn on."
        )
    return all_frames


def _placed(mask: np.ndarray, instance: Instance, k: int, grid: _Grid) -> tuple[Region, np.ndarray]:
    """Place frame `k` on the image's grid. Returns the slice's region and its mask."""
    geometry = [
        instance.get(k, "PlanePosition", "ImagePositionPatient"),
        instance.get(k, "PlaneOrientation", "ImageOrientationPatient"),
        instance.get(k, "PixelMeasures", "PixelSpacing"),
    ]
    if any(value is None for value in geometry):
        raise grid.misfit("has frames without a position, so it cannot be placed on")
    origin, directions, spacing = (np.array(value, float) for value in geometry)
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
    """The structures of an RTSTRUCT. Points and open lines cover no voxel, and are left out."""

    has_positions = True

    def __init__(self, path: Path, header: Any) -> None:
        self.path, rois = path, header.StructureSetROISequence
        names = {int(roi.ROINumber): str(roi.get("ROIName") or "").strip() for roi in rois}
        drawn = [int(i.ReferencedROINumber) for i in header.ROIContourSequence if _areas(i)]
        self.segments = [Segment(names[n] or f"ROI_{n}", 0, n) for n in dict.fromkeys(drawn)]
        self._frames = {roi.get("ReferencedFrameOfReferenceUID") for roi in rois}
        self._sources = _sources(header)

    def pieces(self, pyramid: Pyramid, wanted: Collection[int], options: MaskOptions) -> Pieces:
        grid = _Grid(self.path, pyramid, self._frames, self._sources)
        numbers = {self.segments[k].value: k for k in wanted}
        items = pydicom.dcmread(self.path, force=True).ROIContourSequence
        misses = (grid.misses(_vertices(contour, grid)) for i in items for contour in _areas(i))
        if grid.is_named and numbers and all(misses):
            raise grid.misfit("has all its contours outside")
        for item in items:
            if (number := numbers.get(int(item.ReferencedROINumber))) is None:
                continue
            rings = [_vertices(contour, grid) for contour in _areas(item)]
            # A mask that was traced, as by rt-utils, has its outermost voxels as the vertices.
            traced = options.version > 1 and all((ring == ring.round()).all() for ring in rings)
            by_plane = defaultdict(list)
            for ring in rings:
                if grid.is_named and grid.misses(ring):  # such as a couch longer than the scan
                    continue
                if traced or np.count_nonzero(np.ptp(ring, axis=0) > _ROUNDING) > 1:
                    by_plane[grid.plane(ring)].append(ring)
            for (axis, index), plane_rings in by_plane.items():
                flat = [np.delete(ring, axis, 1) for ring in plane_rings]
                mask = _filled(flat, np.delete(grid.extent, axis).tolist(), traced)
                yield number, grid.region(axis, index), np.expand_dims(mask, axis)


def _vertices(contour: Any, grid: _Grid) -> np.ndarray:
    voxels = grid.voxels(np.array(contour.ContourData, float).reshape(-1, 3))
    return np.where(abs(voxels - voxels.round()) < _ROUNDING, voxels.round(), voxels)


def _filled(rings: list[np.ndarray], shape: list[int], with_rim: bool) -> np.ndarray:
    """Rasterise rings of (row, column) by pixel centres. A ring inside another is a hole."""
    mask = np.zeros(shape, bool)
    for ring in rings:
        xy = ring[:, ::-1] + 0.5
        mask ^= inside_rings(xy, np.roll(xy, -1, 0), tuple((0, size) for size in shape))
    if with_rim:
        for ring in rings:
            pixels = _centres_on(ring.astype(int))
            mask[tuple(pixels[((pixels >= 0) & (pixels < shape)).all(1)].T)] = True
    return mask


def _centres_on(ring: np.ndarray) -> np.ndarray:
    """The pixel centres that lie on the edges of a ring whose vertices are pixel centres."""
    edges = np.roll(ring, -1, 0) - ring
    counts = np.gcd(*edges.T).clip(1)
    edge, step = index_pairs(counts)
    return ring[edge] + edges[edge] // counts[edge, None] * step[:, None]
