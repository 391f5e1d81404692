"""A mask as a DICOM SEG, which refers to the slices that it was predicted from."""

import hashlib
import logging
import re
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from gigatrain.images.image import Image
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.writers.colours import class_colour
from gigatrain.text import replacing

log = logging.getLogger("gigatrain.images")

# The only tags that are copied from the source. None of them names the patient.
_KEPT = """SOPClassUID SOPInstanceUID StudyInstanceUID SeriesInstanceUID FrameOfReferenceUID
Modality Rows Columns NumberOfFrames PixelSpacing SliceThickness SpacingBetweenSlices
ImageOrientationPatient ImagePositionPatient SharedFunctionalGroupsSequence
PerFrameFunctionalGroupsSequence""".split()
_BLANK = """PatientID PatientName PatientBirthDate PatientSex AccessionNumber StudyID StudyDate
StudyTime ReferringPhysicianName""".split()
_LONGEST_LABEL = 64


def _source(path: Path, thickness: float) -> Any:
    import pydicom

    header = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=_KEPT, force=True)
    for name in _BLANK:
        setattr(header, name, None)
    header.SliceThickness = header.get("SliceThickness") or f"{thickness:.6g}"
    return header


def write_dicom_seg(path: Path, mask: Image, pyramid: Pyramid, classes: Sequence[str]) -> None:
    """Write `mask`, on the grid of the DICOM volume `pyramid`. Segment n is class n."""
    import highdicom
    from pydicom.sr.coding import Code
    from pydicom.uid import generate_uid

    release, tissue = version("gigatrain"), Code("85756007", "SCT", "Tissue")
    family = Code("123110", "DCM", "Artificial Intelligence")
    segments = [
        highdicom.seg.SegmentDescription(
            number,
            re.sub(r"[\0-\x1f\x7f\\]", " ", name)[:_LONGEST_LABEL],
            tissue,
            tissue,
            "AUTOMATIC",
            highdicom.AlgorithmIdentificationSequence("gigatrain", family, release),
            display_color=highdicom.color.CIELabColor.from_rgb(*class_colour(number)),
        )
        for number, name in enumerate(classes[1:], start=1)
    ]
    files = list(dict.fromkeys(file for file, _ in pyramid.dicom_frames))
    places = {file: number for number, file in enumerate(files)}
    keys = [(places[file], frame) for file, frame in pyramid.dicom_frames]
    layers = mask[:][:, sorted(range(len(keys)), key=keys.__getitem__)]
    values = np.ascontiguousarray(np.moveaxis(layers, 0, -1) if len(layers) > 1 else layers[0])
    try:
        sources = [_source(file, (pyramid.spacing or [1])[0]) for file in files]
        content = [
            str(sources[0].SeriesInstanceUID),
            hashlib.sha256(values.data).hexdigest(),
            *classes,
        ]
        with warnings.catch_warnings(action="ignore"):  # warnings about the source's headers
            result = highdicom.seg.Segmentation(
                sources,
                values,
                "BINARY",
                segments,
                series_instance_uid=generate_uid(entropy_srcs=["series", *content]),
                series_number=300,
                sop_instance_uid=generate_uid(entropy_srcs=["instance", *content]),
                instance_number=1,
                manufacturer="gigatrain",
                manufacturer_model_name="gigatrain",
                software_versions=release,
                device_serial_number="none",
                series_description="gigatrain segmentation",
                specific_character_set="ISO_IR 192",
            )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        name = pyramid.levels[0]._name
        return log.warning("%s gets no DICOM SEG, as its header is incomplete: %s", name, error)
    with replacing(path) as partial:
        result.save_as(partial)
