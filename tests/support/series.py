"""A CT series that highdicom accepts, with a SEG or an RTSTRUCT on it."""

import highdicom
import numpy as np
import pydicom
from pydicom import uid
from pydicom.sr.coding import Code
from scipy.spatial.transform import Rotation

from tests.support.slides import item, write_dicom

SPACING = 2.5, 0.5, 0.75  # between slices, rows and columns
TURNS = {
    "axial": np.eye(3),
    "oblique": Rotation.from_euler("xyz", (25, -15, 40), degrees=True).as_matrix(),
    "sagittal": Rotation.from_euler("yx", (90, 90), degrees=True).as_matrix(),
}
_BLANK = "PatientBirthDate PatientSex AccessionNumber StudyID StudyDate StudyTime".split()


def to_patient(turn, voxels):
    """Convert (slice, row, column) to LPS coordinates."""
    return (np.asarray(voxels) * SPACING)[..., ::-1] @ TURNS[turn].T + (-30, 12, 100)


def write_ct(folder, values, turn="axial", frame="1.2.5"):
    """Write a CT series, named in reverse order. Returns the headers in the order of `values`."""
    folder.mkdir(parents=True)
    paths = [folder / f"{len(values) - k}.dcm" for k in range(len(values))]
    for k, path in enumerate(paths):
        write_dicom(
            path,
            values[k].astype(np.int16),
            SOPClassUID=uid.CTImageStorage,
            Modality="CT",
            StudyInstanceUID="1.2.4",
            FrameOfReferenceUID=frame,
            PatientName="Secret^Name",
            PatientID="secret-id",
            SliceThickness=SPACING[0],
            PixelSpacing=list(SPACING[1:]),
            ImageOrientationPatient=[f"{v:.8f}" for v in TURNS[turn].T[:2].ravel()],
            ImagePositionPatient=[f"{v:.6f}" for v in to_patient(turn, (k, 0, 0))],
            **dict.fromkeys(_BLANK),
        )
    return [pydicom.dcmread(path) for path in paths]


def write_seg(path, sources, masks, kind="BINARY"):
    """Write a SEG from `masks`, which has a volume for each name. Empty frames are left out."""
    tissue, values = Code("85756007", "SCT", "Tissue"), np.stack(list(masks.values()), -1)
    segments = [
        highdicom.seg.SegmentDescription(number, name, tissue, tissue, "MANUAL")
        for number, name in enumerate(masks, start=1)
    ]
    ids = uid.generate_uid(), 2, uid.generate_uid(), 1, "test", "test", "1", "1"
    highdicom.seg.Segmentation(sources, values.astype(np.uint8), kind, segments, *ids).save_as(path)
    return path


def write_rtstruct(path, turn, rings, frame="1.2.5"):
    """Write an RTSTRUCT. `rings` maps each name to contours, as rows of (slice, row, column)."""
    header = pydicom.Dataset()
    header.update({"SOPClassUID": uid.RTStructureSetStorage, "Modality": "RTSTRUCT"})
    header.StructureSetROISequence, header.ROIContourSequence = [], []
    for number, (name, outlines) in enumerate(rings.items(), start=7):
        contours = [
            item(
                ContourGeometricType="CLOSED_PLANAR" if len(ring) > 1 else "POINT",
                ContourData=[f"{v:.4f}" for v in to_patient(turn, ring).ravel()],
            )[0]
            for ring in outlines
        ]
        roi = item(ROINumber=number, ROIName=name, ReferencedFrameOfReferenceUID=frame)
        header.StructureSetROISequence += roi
        header.ROIContourSequence += item(ReferencedROINumber=number, ContourSequence=contours)
    header.save_as(path, implicit_vr=True, little_endian=True)  # without a preamble, as is common
    return path
