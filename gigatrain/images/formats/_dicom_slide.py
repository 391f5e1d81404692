"""DICOM slides, read from their stored frames at full bit depth. A level is one or more files."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import uid
from pydicom.filereader import read_partial

from gigatrain.errors import Error
from gigatrain.images.formats._dicom_frames import Instance
from gigatrain.images.formats.signatures import files_in, formats_of
from gigatrain.images.image import value_range
from gigatrain.images.levels.pyramid import Pyramid, stated_factors
from gigatrain.images.levels.sparse import SparseLevel, link_levels
from gigatrain.images.storage.blocks import File, Level, check_size, damaged, unsupported

_SERIES_TAG = 0x0020000E
_PREVIEWS = {"LABEL", "OVERVIEW", "THUMBNAIL", "LOCALIZER"}
_CONVERT = "Convert it to OME-TIFF, such as with bfconvert."

Plane = tuple[str, tuple[float, float]]  # an optical path, and a focal plane's height and number


def _extent(instance: Instance) -> tuple[int, int]:
    return instance.header.TotalPixelMatrixRows, instance.header.TotalPixelMatrixColumns


def _grid(instance: Instance) -> list[int]:
    return [-(-n // tile) for n, tile in zip(_extent(instance), instance.shape[:2], strict=True)]


def _is_sparse(instance: Instance) -> bool:
    """Whether each frame states its position. Otherwise the frames fill the grid in order."""
    full = instance.header.get("DimensionOrganizationType") == "TILED_FULL"
    name = "RowPositionInTotalImagePixelMatrix"
    return not full and instance.get(0, "PlanePositionSlide", name) is not None


def _places(instance: Instance) -> dict[Plane, Any]:
    """Map each plane to its tile numbers and the numbers of the frames that hold those tiles."""
    header, (rows, columns) = instance.header, _grid(instance)
    paths = header.get("OpticalPathSequence") or []
    names = [str(path.get("OpticalPathIdentifier", "")) for path in paths] or [""]
    height = "ZOffsetInSlideCoordinateSystem"
    if not _is_sparse(instance):
        origin = (header.get("TotalPixelMatrixOriginSequence") or [{}])[0]
        z, frames = float(origin.get(height) or 0), np.arange(instance.count)
        first = int(header.get("ConcatenationFrameOffsetNumber") or 0)
        planes, tiles = np.divmod(frames + first, rows * columns)
        depth = int(header.get("TotalPixelMatrixFocalPlanes") or 1)
        names += map(str, range(len(names), planes[-1] // depth + 1))
        # Focal planes count from the middle one, which a single-plane level is assumed to show.
        return {
            (names[k // depth], (z, k % depth - (depth - 1) / 2)): (
                tiles[planes == k],
                frames[planes == k],
            )
            for k in np.unique(planes).tolist()
        }
    by_plane = defaultdict(list)
    for frame in range(instance.count):
        y, x = (
            instance.get(frame, "PlanePositionSlide", f"{axis}PositionInTotalImagePixelMatrix") - 1
            for axis in ("Row", "Column")
        )
        if y % instance.shape[0] or x % instance.shape[1]:
            raise unsupported(instance.path, "its frames lie on no regular grid", _CONVERT)
        row, column = y // instance.shape[0], x // instance.shape[1]
        name = instance.get(frame, "OpticalPathIdentification", "OpticalPathIdentifier")
        z = float(instance.get(frame, "PlanePositionSlide", height) or 0)
        if 0 <= row < rows and 0 <= column < columns:
            by_plane[str(name or names[0]), (z, 0)].append((row * columns + column, frame))
    return {plane: np.transpose(pairs) for plane, pairs in by_plane.items()}


class _Frames:
    """The files of one level. `tables` maps a plane and a tile to (file, frame), or to -1."""

    def __init__(self, instances: Sequence[Instance]) -> None:
        self.instances, grid = instances, _grid(instances[0])
        self.values = [instance.values(0) for instance in instances]
        self.tables: dict[Plane, np.ndarray] = {}
        for number, instance in enumerate(instances):
            for plane, (tiles, frames) in _places(instance).items():
                if plane not in self.tables:
                    self.tables[plane] = np.full((*grid, 2), -1, np.int32)
                table = self.tables[plane].reshape(-1, 2)
                table[tiles, 0], table[tiles, 1] = number, frames


@dataclass(frozen=True)
class _Opener:
    paths: tuple[Path, ...]

    def __call__(self, _: Path) -> _Frames:
        return _Frames([Instance(path) for path in self.paths])


class _Level(SparseLevel):
    def __init__(self, instances: Sequence[Instance], planes: Sequence[Plane]) -> None:
        first, self._planes = instances[0], planes
        file = File(first.path, _Opener(tuple(i.path.resolve() for i in instances)))
        shape = len(planes) * first.shape[2], *_extent(first)
        super().__init__(file, shape, first.values(0).dtype(first.stored), first.shape[:2])
        if first.shape[2] == 3:
            self._empty = value_range(self.dtype)[1]

    def _has_tiles(self, handle: _Frames, numbers: Sequence[range]) -> bool:
        box = tuple(slice(span.start, span.stop) for span in numbers)
        return any((handle.tables[plane][box] >= 0).any() for plane in self._planes)

    def _decode(self, handle: _Frames, number: tuple[int, ...]) -> np.ndarray:
        parts = {}
        for k, plane in enumerate(self._planes):
            file, frame = handle.tables[plane][number].tolist()
            if file >= 0:
                values = handle.values[file](handle.instances[file].frame(frame))
                parts[k] = values.transpose(2, 0, 1)
        if len(parts) == len(self._planes):
            return parts[0] if len(parts) == 1 else np.concatenate(list(parts.values()))
        out = self._missing_block(number)
        for k, part in parts.items():
            out[k * len(part) : (k + 1) * len(part)] = part[:, : out.shape[1], : out.shape[2]]
        return out


def files_of_slide(instance: Instance) -> list[Instance]:
    """Return `instance` and the other files of its series in the same folder."""
    instances = [instance]
    for file in files_in(instance.path.parent):
        try:
            if file.name == instance.path.name or "dicom" not in formats_of(file):
                continue
            with file.open("rb") as stream:
                header = read_partial(stream, lambda tag, *_: tag > _SERIES_TAG, force=True)
        except Exception:  # another slide's broken file is no reason to refuse this one
            continue
        if header.get("SeriesInstanceUID") == instance.header.get("SeriesInstanceUID"):
            instances.append(Instance(file))
    return instances


def _check(instance: Instance) -> None:
    check_size(instance.path, (instance.shape[2], *_extent(instance)))
    if instance.syntax.is_deflated:
        raise unsupported(instance.path, "it is a slide that is deflated as a whole", _CONVERT)
    in_jpeg = instance.syntax == uid.JPEGBaseline8Bit
    if in_jpeg and instance.photometric == "YBR_FULL" and b"JFIF" not in instance.encoded(0)[:32]:
        raise Error(
            f"{instance.path} calls its JPEG frames YBR_FULL, which the standard does not allow "
            "for slides, so their colours are unknown. Set its PhotometricInterpretation to "
            "RGB or YBR_FULL_422, whichever they are, or convert the original again."
        )


def _levels(groups: Sequence[Sequence[Instance]]) -> list[Level]:
    """The levels of the first focal plane, except those that lack that plane or a channel."""
    levels: list[Level] = []
    planes: list[Plane] = []
    for instances in groups:
        first = instances[0]
        for instance in instances:
            _check(instance)
        if len({(i.shape, i.stored) for i in instances}) > 1:
            raise unsupported(first.path, "one level has frames of several kinds", _CONVERT)
        tables = _Frames(instances).tables
        if not levels:
            focus = min(focus for _, focus in tables)
            planes = [plane for plane in tables if plane[1] == focus]
            planes = planes[:1] if first.shape[2] == 3 else planes
        if all(plane in tables for plane in planes):
            if not _is_sparse(first) and any((tables[plane] < 0).any() for plane in planes):
                raise damaged(first.path, "it has too few frames for its size, or lacks a part")
            level = _Level(instances, planes)
            if not levels or (level.shape[0], level.dtype) == (levels[0].shape[0], levels[0].dtype):
                levels.append(level)
    return levels


def _spacing(instance: Instance) -> tuple[float, ...] | None:
    stated = instance.get(0, "PixelMeasures", "PixelSpacing")
    spacing = None if stated is None else np.resize(np.array(stated, float), 2)
    return tuple(spacing.tolist()) if spacing is not None and (spacing > 0).all() else None


def read_slide(path: Path, instances: Sequence[Instance]) -> tuple[Pyramid, Instance]:
    """Return the slide's pyramid, and one file of its finest level."""
    by_size: dict[tuple[int, ...], list[Instance]] = defaultdict(list)
    for instance in instances:
        if instance.is_image and not _PREVIEWS & set(instance.header.get("ImageType") or ()):
            by_size[_extent(instance)].append(instance)
    if not by_size:
        raise Error(
            f"{path} is only the label or overview of a DICOM slide. "
            "Put the slide's other files in the same folder."
        )
    groups = [by_size[size] for size in sorted(by_size, reverse=True)]
    finest = groups[0][0]
    usual = finest.syntax in (uid.JPEGBaseline8Bit, uid.ExplicitVRLittleEndian)
    if usual and finest.shape[2] == 3 and finest.stored.itemsize == 1 and _is_sparse(finest):
        # OpenSlide reads the positions of many frames much faster than pydicom does.
        from gigatrain.images.formats import openslide

        pyramid = openslide.read(finest.path) or Pyramid(_levels(groups), None)
    else:
        pyramid = Pyramid(_levels(groups), None)
    pyramid.claimed, pyramid.factors = _spacing(finest), []
    for level in pyramid.levels:
        instance = by_size.get(level.shape[1:], [finest])[0]
        spacing, factors = _spacing(instance), None
        if spacing and pyramid.claimed:
            stated = np.divide(spacing, pyramid.claimed).tolist()
            factors = stated_factors(_extent(finest), level.shape[1:], stated, instance.shape[:2])
        pyramid.factors.append(factors)
    link_levels(pyramid.levels, [pyramid._factors(k) for k in range(len(pyramid.levels))])
    return pyramid, finest
