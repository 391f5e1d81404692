"""What DICOM files do beyond holding an array."""

import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pydicom import Dataset, uid

import gigatrain
from tests.images.test_formats import RGB, VOLUME, last
from tests.slides import write_dicom, write_series


def test_unused_dicom_bits_are_dropped_and_the_sign_extended(tmp_path):
    values = np.array([[-2048, -1, 0, 2047]], np.int16)
    path = write_dicom(tmp_path / "a", values & 0xFFF | 0x4000, BitsStored=12)
    assert_array_equal(gigatrain.open(path)[0], values)


@pytest.mark.parametrize("space", ["RGB", "YBR_FULL_422"])
def test_colour_jpeg_in_dicom(space, tmp_path):
    picture = np.full((16, 16, 3), (200, 90, 30), np.uint8)
    options = {"colorspace": "RGB", "outcolorspace": "RGB"} if space == "RGB" else {}
    tags = RGB | {"PhotometricInterpretation": space}
    encoded = imagecodecs.jpeg_encode(picture, **options)
    path = write_dicom(tmp_path / "a", picture, uid.JPEGBaseline8Bit, lambda _: encoded, **tags)
    assert_allclose(last(gigatrain.open(path)[:]), picture, atol=2)


def test_each_slice_has_its_own_rescale(tmp_path):
    folder = write_series(tmp_path / "pet", VOLUME[0, :2])
    place = {"ImagePositionPatient": [0, 0, 4], "ImageOrientationPatient": [1, 0, 0, 0, 1, 0]}
    write_dicom(folder / "0.dcm", VOLUME[0, 2], RescaleSlope=0.5, RescaleIntercept=3, **place)
    assert_array_equal(gigatrain.open(folder)[0], [*VOLUME[0, :2], VOLUME[0, 2] * 0.5 + 3])


def test_enhanced_frames_are_in_order_of_position(tmp_path):
    def item(**tags):
        (made := Dataset()).update(tags)
        return [made]

    groups = [item(PlanePositionSequence=item(ImagePositionPatient=[0, 0, z])) for z in (3, 0, 6)]
    shared = item(
        PlaneOrientationSequence=item(ImageOrientationPatient=[1, 0, 0, 0, 1, 0]),
        PixelMeasuresSequence=item(PixelSpacing=[1, 2]),
    )
    path = write_dicom(
        tmp_path / "a",
        VOLUME[0, :3],
        PerFrameFunctionalGroupsSequence=[group[0] for group in groups],
        SharedFunctionalGroupsSequence=shared,
    )
    assert_array_equal(gigatrain.open(path)[0], VOLUME[0, [1, 0, 2]])
    assert gigatrain.open(path).spacing == (3, 1, 2)


@pytest.mark.parametrize(
    ("heights", "other", "cause"),
    [
        ([0, 2, 6], None, "gaps from 2 to 4 mm"),
        ([0, 2, 2], None, "several slices at one position"),
        ([0, 2, 4], {"SeriesInstanceUID": "1.2.4"}, "2 DICOM series"),
        ([0, 2, 4], {"ImageOrientationPatient": [0, 1, 0, 0, 0, 1]}, "not parallel"),
    ],
)
def test_slices_that_are_no_volume(heights, other, cause, tmp_path):
    folder = write_series(tmp_path / "scan", VOLUME[0, :3], heights)
    if other:
        write_dicom(folder / "x.dcm", VOLUME[0, 0], ImagePositionPatient=[0, 0, 6], **other)
    with pytest.raises(gigatrain.Error, match=f"scan .*{cause}"):
        gigatrain.open(folder)
