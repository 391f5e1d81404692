"""DICOM SEG, RTSTRUCT and folders of organs as masks, and SEG as a result."""

import highdicom
import matplotlib.path
import nibabel
import numpy as np
import pydicom
import pytest

from gigatrain.data.masks import labels_in, open_mask
from gigatrain.errors import Error
from gigatrain.images.masks.options import MaskOptions
from gigatrain.images.opening import open_pyramid
from gigatrain.images.storage.arrays import InMemory
from gigatrain.images.writers import write_dicom_seg
from tests.support.series import TURNS, to_patient, write_ct, write_rtstruct, write_seg
from tests.support.slides import item, noise, write_dicom, write_nifti

SHAPE = 9, 21, 27  # a frame is no whole number of bytes
NUMBERS = {"liver": 1, "tumour": 2}


def organs():
    """A tumour inside a liver, which lacks two slices."""
    liver, tumour = np.zeros((2, *SHAPE), bool)
    liver[1:8, 3:17, 2:20], tumour[2:4, 5:9, 6:13] = noise(7, 14, 18) > 20, True
    liver[4:6] = False
    return {"liver": liver, "tumour": tumour}


def read(path, image, numbers=NUMBERS, **options):
    """In the axes of the image's file."""
    pyramid = open_pyramid(image)
    mask = open_mask(path, pyramid, None, numbers, 0, MaskOptions(**{"version": 2} | options))
    return pyramid.restore(mask, None, True)[0]


def read_by_highdicom(path, sources):
    return highdicom.seg.segread(path).get_pixels_by_source_instance(
        [source.SOPInstanceUID for source in sources], assert_missing_frames_are_empty=True
    )


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
@pytest.mark.parametrize("turn", TURNS)
def test_a_seg_reads_as_in_highdicom(tmp_path, turn, kind):
    sources, masks = write_ct(tmp_path / "ct", np.zeros(SHAPE), turn), organs()
    if kind == "LABELMAP":
        masks["liver"] &= ~masks["tumour"]
    path = write_seg(tmp_path / "seg.dcm", sources, masks, kind)
    liver, tumour = np.moveaxis(read_by_highdicom(path, sources) > 0.5, -1, 0)
    assert np.array_equal(tumour, masks["tumour"]) and not liver[4].any()
    assert np.array_equal(read(path, tmp_path / "ct"), np.where(tumour, 2, liver))


def test_which_of_overlapping_segments_wins(tmp_path):
    masks, ct = dict(reversed(organs().items())), tmp_path / "ct"
    path = write_seg(tmp_path / "seg.dcm", write_ct(ct, np.zeros(SHAPE)), masks)
    tumour, liver = masks.values()
    assert labels_in(path, open_pyramid(ct), None, MaskOptions.new(segment_names=True)) == set(
        masks
    )
    backwards = {"tumour": 2, "liver": 1}
    assert np.array_equal(read(path, ct, backwards), np.where(tumour, 2, liver))
    assert np.array_equal(read(path, ct, backwards, version=1), np.where(liver, 1, 2 * tumour))
    assert np.array_equal(read(path, ct, {"liver": 1, "*": 0}), liver)
    with pytest.raises(Error, match="the segment 'tumour', which has no class"):
        read(path, ct, {"liver": 1})


def test_a_seg_on_the_same_scan_as_nifti(tmp_path):
    masks = organs()
    path = write_seg(
        tmp_path / "seg.dcm", write_ct(tmp_path / "ct", np.zeros(SHAPE), "oblique"), masks
    )
    affine = open_pyramid(tmp_path / "ct").affine[:, [2, 1, 0, 3]]
    affine[:, 3] += (SHAPE[1] - 1) * affine[:, 1]  # with its rows reversed, as dcm2niix has them
    affine[:, 1] *= -1
    image = write_nifti(tmp_path / "ct.nii.gz", np.zeros(SHAPE[::-1], np.int16), affine)
    assert np.array_equal(
        read(path, image).T[:, ::-1], np.where(masks["tumour"], 2, masks["liver"])
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda s: s.update(
                {
                    "FrameOfReferenceUID": "1.9",
                    "SeriesInstanceUID": "1.8",
                    "SOPInstanceUID": f"{s.SOPInstanceUID[:50]}.1",
                }
            ),
            "another frame of reference",
        ),
        (lambda s: s.ImagePositionPatient.__setitem__(2, s.ImagePositionPatient[2] + 1), "between"),
        (
            lambda s: s.ImagePositionPatient.__setitem__(2, s.ImagePositionPatient[2] + 20),
            "outside",
        ),
        (
            lambda s: s.ImagePositionPatient.__setitem__(0, s.ImagePositionPatient[0] + 15),
            "outside",
        ),
        (lambda s: s.update({"PixelSpacing": [0.6, 0.75]}), "other voxels"),
    ],
)
def test_a_seg_of_another_series_is_refused(tmp_path, change, message):
    sources = write_ct(tmp_path / "ct", np.zeros(SHAPE))
    for source in sources:
        change(source)
    with pytest.raises(Error, match=f"seg.dcm .*{message}"):
        read(write_seg(tmp_path / "seg.dcm", sources, organs()), tmp_path / "ct")


def star(plane, radius, seed):
    angles = np.linspace(0, 2 * np.pi, 11, endpoint=False)
    points = np.random.default_rng(seed).uniform(0.7, 1, 11) * radius * np.exp(1j * angles)
    return np.stack([np.full(11, plane), 10.2 + points.real, 12.4 + points.imag], 1)


@pytest.mark.parametrize("turn", TURNS)
def test_contours_cover_the_voxels_whose_centres_they_hold(tmp_path, turn):
    sources = write_ct(tmp_path / "ct", np.zeros(SHAPE), turn)
    rings = {
        "liver": [star(1, 9, 0), star(1, 4, 1), star(2, 9, 2), star(5, 14, 3)],
        "isocentre": [[(3, 4, 5)]],
        "tumour": [star(2, 3, 4)],
    }
    path = write_rtstruct(tmp_path / "rs.dcm", turn, rings)
    # With pydicom and matplotlib, in millimetres within each slice.
    expected, items = np.zeros(SHAPE, int), pydicom.dcmread(path, force=True).ROIContourSequence
    for number, own in enumerate(items[::2], start=1):
        for k, source in enumerate(sources):
            across, down = np.reshape(source.ImageOrientationPatient, (2, 3))
            centres = np.argwhere(np.ones(SHAPE[1:])) * source.PixelSpacing
            inside = np.zeros(len(centres), bool)
            for contour in own.ContourSequence:
                points = np.reshape(contour.ContourData, (-1, 3)) - source.ImagePositionPatient
                if abs(points @ np.cross(across, down)).max() < 0.1:
                    outline = matplotlib.path.Path(np.stack([points @ down, points @ across], 1))
                    inside ^= outline.contains_points(centres)
            expected[k][inside.reshape(SHAPE[1:])] = number
    assert expected[1, 10, 12] == 0 < expected[1].sum() and not expected[3].any()
    assert np.array_equal(read(path, tmp_path / "ct"), expected)
    assert labels_in(path, open_pyramid(tmp_path / "ct"), None) == {"liver", "tumour"}


def test_a_contour_between_slices_is_refused(tmp_path):
    write_ct(tmp_path / "ct", np.zeros(SHAPE))
    path = write_rtstruct(tmp_path / "rs.dcm", "axial", {"liver": [star(1.5, 9, 0)]})
    with pytest.raises(Error, match=r"rs\.dcm lies between the slices"):
        read(path, tmp_path / "ct")


def box(plane, low, high):
    return [(plane, low, low), (plane, low, high), (plane, high, high), (plane, high, low)]


@pytest.mark.parametrize("turn", TURNS)
def test_contours_through_voxel_centres_keep_their_rim(tmp_path, turn):
    """These are the outlines that OpenCV traces: round a hole, too, they run through the mask."""
    write_ct(tmp_path / "ct", np.zeros(SHAPE), turn)
    hole = [(1, 4, 5), (1, 5, 4), (1, 6, 5), (1, 5, 6)]
    lines = [(2, 1, 1), (2, 4, 4)], [(3, 7, 2), (3, 7, 9)], [(4, 3, 3)] * 3
    path = write_rtstruct(tmp_path / "rs.dcm", turn, {"liver": [box(1, 2, 9), hole, *lines]})
    expected = np.zeros(SHAPE, int)
    expected[1, 2:10, 2:10], expected[1, 5, 5] = 1, 0
    expected[2, range(1, 5), range(1, 5)] = expected[3, 7, 2:10] = expected[4, 3, 3] = 1
    assert np.array_equal(read(path, tmp_path / "ct"), expected)
    assert read(path, tmp_path / "ct", version=1).sum() == 7 * 7 - 2


def naming(path, source):
    header = pydicom.dcmread(path, force=True)
    series = item(SeriesInstanceUID=source.SeriesInstanceUID)
    study = item(RTReferencedSeriesSequence=series)
    header.ReferencedFrameOfReferenceSequence = item(RTReferencedStudySequence=study)
    header.save_as(named := path.with_name("named.dcm"))
    return named


@pytest.mark.parametrize(
    ("frame", "planes", "cause"),
    [
        ("1.9", range(9), "another frame"),
        ("1.2.5", [-2.4, *range(-1, 11)], "labels outside|between"),
    ],
)
def test_contours_that_name_their_series_need_not_fit_it_otherwise(tmp_path, frame, planes, cause):
    source = write_ct(ct := tmp_path / "ct", np.zeros(SHAPE))[0]
    rings = {"liver": [box(plane, 1.5, 4.5) for plane in planes]}
    path = write_rtstruct(tmp_path / "rs.dcm", "axial", rings, frame)
    with pytest.raises(Error, match=cause):
        read(path, ct)
    found = read(naming(path, source), ct)
    assert found[:, 2:5, 2:5].all() and found.sum() == 9 * 9


def test_contours_that_all_miss_their_series_are_refused(tmp_path):
    source = write_ct(tmp_path / "ct", np.zeros(SHAPE))[0]
    path = write_rtstruct(tmp_path / "rs.dcm", "axial", {"liver": [box(1, -9.5, -4.5)]})
    with pytest.raises(Error, match="all its contours outside"):
        read(naming(path, source), tmp_path / "ct")


def test_a_seg_on_a_registered_copy_is_placed_by_the_qform(tmp_path):
    masks = organs()
    path = write_seg(tmp_path / "seg.dcm", write_ct(tmp_path / "ct", np.zeros(SHAPE)), masks)
    affine = open_pyramid(tmp_path / "ct").affine
    image = nibabel.Nifti1Image(np.zeros(SHAPE, np.int16), affine + np.eye(4, k=3) * 90)
    image.set_qform(affine, "scanner")
    image.to_filename(tmp_path / "ct.nii")
    assert np.array_equal(
        read(path, tmp_path / "ct.nii"), np.where(masks["tumour"], 2, masks["liver"])
    )


def test_a_seg_on_radiographs_gives_each_its_own_frames(tmp_path):
    blank = "PatientID PatientBirthDate PatientSex AccessionNumber StudyID StudyDate StudyTime"
    tags = dict.fromkeys(blank.split()) | {
        "PatientName": "A^B",
        "StudyInstanceUID": "1.2.4",
        "Modality": "DX",
    }
    tags["SOPClassUID"] = pydicom.uid.DigitalXRayImageStorageForPresentation
    views = [write_dicom(tmp_path / f"{k}.dcm", noise(*SHAPE[1:]), **tags) for k in range(3)]
    masks = {name: mask[2:3] for name, mask in organs().items()}
    path = write_seg(tmp_path / "seg.dcm", [pydicom.dcmread(views[0])], masks)
    (liver,), (tumour,) = masks.values()
    assert np.array_equal(read(path, views[0]), np.where(tumour, 2, liver))
    seg = pydicom.dcmread(path)
    source = seg.PerFrameFunctionalGroupsSequence[1].DerivationImageSequence[0].SourceImageSequence
    source[0].ReferencedSOPInstanceUID = pydicom.dcmread(views[1]).SOPInstanceUID
    seg.save_as(path := tmp_path / "both.dcm")
    assert np.array_equal(read(path, views[0]), liver)
    assert np.array_equal(read(path, views[1]), 2 * tumour)
    with pytest.raises(Error, match=r"drawn on other images than .*2\.dcm"):
        read(path, views[2])


def test_a_folder_of_organs(tmp_path):
    image, masks = write_nifti(tmp_path / "ct.nii.gz", np.zeros(SHAPE, np.int16)), organs()
    (folder := tmp_path / "segmentations").mkdir()
    for name, mask in (masks | {"spleen": np.zeros(SHAPE)}).items():
        write_nifti(folder / f"{name}.nii.gz", mask.astype(np.uint8))
    assert labels_in(folder, open_pyramid(image), None) == {"liver", "tumour"}
    assert np.array_equal(read(folder, image), np.where(masks["tumour"], 2, masks["liver"]))
    write_nifti(folder / "all.nii.gz", read(folder, image))
    with pytest.raises(Error, match=r"all\.nii\.gz has several values"):
        read(folder, image)


def test_a_written_seg_keeps_classes_that_overlap(tmp_path):
    sources, masks = write_ct(tmp_path / "ct", np.zeros(SHAPE), next(iter(TURNS))), organs()
    layers = np.stack([masks["liver"], masks["tumour"]]).astype(np.uint8)
    path, classes = tmp_path / "mask.dcm", ["background", "liver", "tumour"]
    write_dicom_seg(path, InMemory(layers), open_pyramid(tmp_path / "ct"), classes)
    assert layers.all(0).any()
    assert np.array_equal(read_by_highdicom(path, sources), np.moveaxis(layers, 0, -1))


@pytest.mark.parametrize("turn", TURNS)
def test_a_written_seg_reads_back_and_names_no_patient(tmp_path, turn):
    sources, masks = write_ct(tmp_path / "ct", np.zeros(SHAPE), turn), organs()
    labels = np.where(masks["tumour"], 2, masks["liver"]).astype(np.uint8)
    path, classes = tmp_path / "mask.dcm", ["background", "liver", "tumour", "Größe\\\n"]
    write_dicom_seg(path, InMemory(labels[None]), open_pyramid(tmp_path / "ct"), classes)
    assert np.array_equal(read_by_highdicom(path, sources) @ [1, 2, 3], labels)
    assert np.array_equal(read(path, tmp_path / "ct"), labels)
    header = pydicom.dcmread(path)
    assert header.SegmentSequence[2].SegmentLabel == "Größe" and b"ecret" not in path.read_bytes()
    place = header.PerFrameFunctionalGroupsSequence[0].PlanePositionSequence[0].ImagePositionPatient
    assert any(np.allclose(place, to_patient(turn, (k, 0, 0)), atol=1e-4) for k in (1, 7))
