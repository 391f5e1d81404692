"""DICOM: a single picture, a multi-frame file, or a folder of one series. Axes are Z, Y, X."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from pydicom import uid

from gigatrain.errors import Error
from gigatrain.images.formats._dicom_frames import Instance, Values, lookup_table
from gigatrain.images.formats._dicom_slide import files_of_slide, read_slide
from gigatrain.images.formats._volumes import LPS, affine_of, single_level
from gigatrain.images.formats.signatures import files_in, formats_of
from gigatrain.images.levels.pyramid import Kind, Pyramid
from gigatrain.images.storage.blocks import damaged
from gigatrain.images.storage.stored import ArrayLevel, Decoded, Raw
from gigatrain.images.tones import Tones

log = logging.getLogger("gigatrain.images")

Frame = tuple[Instance, int]

_GAP_TOLERANCE = 0.1  # the share of a gap by which a slice may be off an even grid, due to rounding
_SIGMOID = 3  # window widths on each side of the centre, beyond which a sigmoid is flat


def _numbers(value: Any) -> np.ndarray | None:
    return None if value is None else np.array(value, float).ravel()


def _pixel_spacing(instance: Instance) -> np.ndarray | None:
    names = "PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing"
    spacings = (_numbers(instance.get(0, "PixelMeasures", name)) for name in names)
    return next((np.resize(s, 2) for s in spacings if s is not None and (s > 0).all()), None)


def _spect_geometry(header: Any, k: int) -> np.ndarray | None:
    """`_frame_geometry` for a SPECT reconstruction, which states only its first slice's position.

    The others follow along the normal, or against it if their spacing is negative.
    """
    detectors, gap = header.get("DetectorInformationSequence"), header.get("SpacingBetweenSlices")
    if not (detectors and gap and header.get("SliceVector")):
        return None
    across_down = _numbers(detectors[0].get("ImageOrientationPatient"))
    first = _numbers(detectors[0].get("ImagePositionPatient"))
    if across_down is None or first is None or not across_down.any():
        return None
    across, down, number = across_down[:3], across_down[3:], np.ravel(header.SliceVector)[k]
    return np.stack([down, across, first + (number - 1) * float(gap) * np.cross(across, down)])


def _frame_geometry(frame: Frame) -> np.ndarray | None:
    """The frame's column direction, row direction and position, as the rows of an array."""
    instance, k = frame
    if (place := _spect_geometry(instance.header, k)) is not None:
        return place
    across_down = _numbers(instance.get(k, "PlaneOrientation", "ImageOrientationPatient"))
    position = _numbers(instance.get(k, "PlanePosition", "ImagePositionPatient"))
    if across_down is None or position is None or not across_down.any():
        return None
    return np.stack([across_down[3:], across_down[:3], position])


def _stacked(
    path: Path, frames: list[Frame]
) -> tuple[list[Frame], np.ndarray | None, np.ndarray | None]:
    """Sort the frames by position. Returns the frames, their spacing and their affine."""
    first, in_plane = frames[0][0], _pixel_spacing(frames[0][0])
    geometries = [place for frame in frames if (place := _frame_geometry(frame)) is not None]
    in_one_file = frames[-1][0] is first
    if in_one_file and (len(geometries) < len(frames) or not np.ptp(geometries, axis=0).any()):
        names = "SpacingBetweenSlices", "SliceThickness"
        gap = next(filter(None, (first.get(0, "PixelMeasures", name) for name in names)), None)
        return frames, np.r_[abs(gap), in_plane] if gap and in_plane is not None else None, None
    if len(geometries) < len(frames):
        raise Error(
            f"{path} holds {len(frames)} DICOM images without positions, so it is not a volume. "
            "Give one of its files."
        )
    places = np.array(geometries)
    if np.ptp(places[:, :2], axis=0).max() > 1e-2:
        raise Error(f"{path} has slices that are not parallel. Take out the localiser pictures.")
    down, across = places[0, :2]
    normal = np.cross(across, down)
    order = np.argsort(places[:, 2] @ normal, kind="stable")
    positions = places[order, 2]
    gaps, step = np.diff(positions @ normal), (positions[-1] - positions[0]) / (len(order) - 1)
    if gaps.min() < 1e-4:
        raise Error(
            f"{path} has several slices at one position, as of several phases or echoes. "
            "Keep each in a folder of its own, or convert it to NIfTI."
        )
    even = positions[0] + np.outer(range(len(order)), step)
    if np.linalg.norm(positions - even, axis=1).max() > _GAP_TOLERANCE * gaps.mean():
        raise Error(
            f"{path} has unevenly placed slices, with gaps from {gaps.min():.3g} to "
            f"{gaps.max():.3g} mm. Add any that are missing, or resample it to an even grid."
        )
    tilt = math.degrees(math.acos(min(step @ normal / np.linalg.norm(step), 1)))
    if tilt > 1:
        log.warning("%s has a gantry tilt of %.1f°. Its slices are used as they are.", path, tilt)
    frames = [frames[k] for k in order]
    if in_plane is None:
        return frames, None, None
    affine = LPS @ affine_of([step, down * in_plane[0], across * in_plane[1]], positions[0])
    return frames, np.r_[gaps.mean(), in_plane], affine


def _display(frame: Frame, values: Sequence[Values]) -> Tones | None:
    """The display mapping from the frame's first window or VOI table, and its polarity.

    Without either, it spans the `values` of all frames, since PET scales each frame differently.
    """
    instance, k = frame
    if not values[0].bits:
        return None
    ranges = [each.range for each in values]
    ends = min(low for low, _ in ranges), max(high for _, high in ranges)
    get = partial(instance.get, k, "FrameVOILUT")
    centre, width = _numbers(get("WindowCenter")), _numbers(get("WindowWidth"))
    (low, high), curve = ends, None
    if tables := get("VOILUTSequence"):
        low, entries = lookup_table(tables[0], low < 0, instance.syntax.is_little_endian)
        declared, used = int(tables[0].LUTDescriptor[2]), int(entries.max()).bit_length()
        # Some files declare the width of the words that hold the entries. A table that is as wide
        # as declared reaches at least a quarter of white.
        bits = declared if declared - 1 <= used <= declared or not used else used
        high, curve = low + max(len(entries) - 1, 1), entries / (2**bits - 1)
    elif centre is not None and width is not None and width[0] > 0:
        low, high = centre[0] - width[0] / 2, centre[0] + width[0] / 2
        if get("VOILUTFunction") == "SIGMOID":
            low, high = centre[0] - _SIGMOID * width[0], centre[0] + _SIGMOID * width[0]
            curve = 1 / (1 + np.exp(-4 * np.linspace(-_SIGMOID, _SIGMOID, 2**14 + 1)))
        elif get("VOILUTFunction") != "LINEAR_EXACT" and width[0] > 1:
            high -= 1
    if instance.inverted:
        low, high, curve = high, low, None if curve is None else 1 - curve[::-1]
    points = None if curve is None else tuple(curve.tolist())
    return Tones((float(low),), (float(high),), True, points, ends[instance.inverted])


def _write(slice_indices: dict[Path, list[int]], dtype: np.dtype, out: BinaryIO) -> None:
    """Write each file's frames to `out`, at their `slice_indices` in the volume."""
    for path, indices in slice_indices.items():
        instance = Instance(path)
        try:
            for k, (index, frame) in enumerate(zip(indices, instance.frames(), strict=True)):
                data = instance.values(k)(frame).astype(dtype).tobytes()
                out.seek(index * len(data))
                out.write(data)
        except (ValueError, RuntimeError) as error:
            raise damaged(path, error) from error
    out.seek(0, 2)


def _series(path: Path, instances: Sequence[Instance]) -> Pyramid:
    first = instances[0]
    series = {(i.header.get("SeriesInstanceUID"), i.shape) for i in instances}
    if len(series) > 1:
        raise Error(
            f"{path} holds {len(series)} DICOM series or sizes. Keep each in a folder of its own."
        )
    frames = [(instance, k) for instance in instances for k in range(instance.count)]
    spacing, affine, spatial = _pixel_spacing(first), None, [1, 2]
    if len(frames) > 1:
        (frames, spacing, affine), spatial = _stacked(path, frames), [0, 1, 2]
    values = [instance.values(k) for instance, k in frames]
    dtype = np.result_type(*{each.dtype(first.stored) for each in values})
    shape, middle = (len(frames), *first.shape), len(frames) // 2
    if (
        frames == [(first, k) for k in range(first.count)]
        and first.is_plain
        and (len({each.rescale for each in values}) == 1)
    ):
        array = Raw(first.path, first.offset, shape, first.stored)
        level = ArrayLevel(path, array, spatial, values[0], dtype)
    else:
        places = {instance: [0] * instance.count for instance in instances}
        for index, (instance, k) in enumerate(frames):
            places[instance][k] = index
        files = {instance.path.resolve(): indices for instance, indices in places.items()}
        decoded = Decoded.of(path, shape, dtype, partial(_write, files, dtype), list(files))
        decoded = replace(
            decoded, key=(*decoded.key, tuple(places[first]))
        )  # the order of the frames
        level = ArrayLevel(path, decoded, spatial)
    kind: Kind = "volume" if len(frames) > 1 else "xray"
    modality = str(first.header.get("Modality") or "") or None
    if modality in ("CR", "DX") and first.header.get("BodyPartExamined") == "BREAST":
        modality = "MG"  # readers of phosphor plates store a mammogram as CR
    pyramid = single_level(level, spacing, affine, "ct" if modality == "CT" else kind)
    pyramid.modality = modality
    pyramid.display = _display(frames[middle], values)
    pyramid.dicom_frames = [(instance.path, k) for instance, k in frames]
    return pyramid


def _is_slide(instance: Instance) -> bool:
    return instance.header.get("SOPClassUID") == uid.VLWholeSlideMicroscopyImageStorage


def _files(folder: Path) -> list[Path]:
    return [file for file in files_in(folder) if "dicom" in formats_of(file)]


def read(path: Path) -> Pyramid | None:
    files = _files(path) if path.is_dir() else [path]
    if path.is_dir():
        suffixes = {file.suffix for file in files}
        for file in sorted(set(files_in(path)) - set(files)):
            if file.suffix in suffixes and any(map(str.isdigit, file.stem)):
                raise damaged(file, "it is among the slices, but is not DICOM")
    instances = [instance for file in files if (instance := Instance(file)).is_image]
    if not instances:
        raise Error(f"{path} is DICOM without pixels, such as a report or an index. Give an image.")
    if _is_slide(instances[0]):
        if len({instance.header.get("SeriesInstanceUID") for instance in instances}) > 1:
            raise Error(f"{path} holds several DICOM slides. Give a file of one of them.")
        slide, finest = read_slide(
            path, instances if path.is_dir() else files_of_slide(instances[0])
        )
        slide.display = _display((finest, 0), [finest.values(0)])
        slide.modality = "SM"
        return slide
    return _series(path, instances)


def is_one_image(folder: Path) -> bool:
    """Whether a sample of the files belongs to one slide, or to one series of positioned slices."""
    files = _files(folder)
    few = {files[k * (len(files) - 1) // 4] for k in range(5)}
    instances = [instance for file in few if (instance := Instance(file)).is_image]
    if len(instances) < 2 or len({i.header.get("SeriesInstanceUID") for i in instances}) > 1:
        return False
    return all(
        _is_slide(i) or (i.count == 1 and _frame_geometry((i, 0)) is not None) for i in instances
    )
