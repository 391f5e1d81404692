"""The named segments of a DICOM SEG, or of Slicer's .seg.nrrd, where they may overlap in layers."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gigatrain.errors import Error
from gigatrain.images.image import Image, View, pieces
from gigatrain.images.regions import Region

_FIELD = re.compile(r"Segment(\d+)_(\w+):=(.*)")


class Segment(NamedTuple):
    name: str
    layer: int
    value: int  # within its layer; it depends on the order of drawing, so it differs between files


def read_segments(path: Path) -> list[Segment]:
    """The segments in the header of a .seg.nrrd or DICOM SEG. Empty for any other file."""
    try:
        with path.open("rb") as file:
            head = file.read(132)
            if not head.startswith(b"NRRD000"):
                return _dicom_segments(path) if head[128:] == b"DICM" else []
            file.seek(0)
            # pynrrd is not used, since it drops non-ASCII characters from names.
            lines = takewhile(lambda line: line.strip(), file)
            header = b"".join(lines).decode(errors="backslashreplace")
    except OSError:  # a folder, or a fault that the image's reader will report
        return []
    by_number: dict[int, dict[str, str]] = defaultdict(dict)
    for number, key, text in _FIELD.findall(header):
        by_number[int(number)][key] = text.strip().replace("\\\\", "\\")
    try:
        # Before Slicer 4.11, each segment was a layer of zeros and ones.
        segments = [
            Segment(
                fields.get("Name") or fields.get("ID") or f"Segment_{number + 1}",
                int(fields.get("Layer", 0 if "LabelValue" in fields else number)),
                int(fields.get("LabelValue", 1)),
            )
            for number, fields in sorted(by_number.items())
        ]
    except ValueError:
        raise Error(
            f"{path} has a segment whose Layer or LabelValue is not an integer. "
            "Save it again in Slicer."
        ) from None
    owners: dict[tuple[int, int], str] = {}
    for name, layer, value in segments:
        if (other := owners.setdefault((layer, value), name)) != name:
            raise Error(
                f"{path} gives the value {value} to both {other!r} and {name!r}, so they cannot "
                "be told apart. Save it again in Slicer."
            )
    return segments


def _dicom_segments(path: Path) -> list[Segment]:
    import pydicom

    try:
        header = pydicom.dcmread(path, specific_tags=["SegmentationType", "SegmentSequence"])
        items = header.get("SegmentSequence", [])
        labels = [(int(item.SegmentNumber), str(item.get("SegmentLabel") or "")) for item in items]
    except Exception:  # a broken header, which the image's reader will report
        return []
    named = [Segment(name or f"Segment_{number}", 0, number) for number, name in labels if number]
    if header.get("SegmentationType") == "LABELMAP":
        return named
    if len({segment.name for segment in named}) > 1:
        raise Error(
            f"{path} is a DICOM SEG with frames of its own for each of {len(named)} segments, "
            "which is read only on a picture of its size or on a volume that has positions. Open "
            "it in Slicer, and save it as .seg.nrrd."
        )
    return [segment._replace(value=1) for segment in named[:1]]


def voxel_counts(layers: Image, segments: Sequence[Segment]) -> dict[Segment, int]:
    """Count the voxels of each segment. Raises if a nonzero voxel belongs to none."""
    counts = dict.fromkeys(segments, 0)
    owners = {(segment.layer, segment.value): segment for segment in segments}
    for _, values in pieces(layers):
        for layer, plane in enumerate(values):
            distinct, numbers = np.unique(plane[plane != 0], return_counts=True)
            for value, number in zip(distinct.tolist(), numbers.tolist(), strict=True):
                if (layer, value) not in owners:
                    raise Error(
                        f"{layers._name} has the value {value} in layer {layer}, which belongs to "
                        "no segment. Save it again in Slicer."
                    )
                counts[owners[layer, value]] += number
    return counts


class Flattened(View):
    """Layers merged into one channel: the 1-based index of the last segment at each voxel."""

    def __init__(self, layers: Image, segments: Sequence[Segment]) -> None:
        super().__init__(layers, (1, *layers.shape[1:]), np.uint16)
        self._segments = segments

    def _read(self, region: Region) -> np.ndarray:
        values = self._source._read(region)
        out = np.zeros((1, *values.shape[1:]), self.dtype)
        for number, segment in enumerate(self._segments, start=1):
            out[0, values[segment.layer] == segment.value] = number
        return out
