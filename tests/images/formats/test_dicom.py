"""What DICOM files do beyond holding an array."""

from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pydicom import uid

import gigatrain
from gigatrain.images.formats import read_pyramid
from tests.support.formats import RGB, VOLUME, last
from tests.support.slides import item, write_dicom, write_series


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


SHIPPED = Path(pydicom.__file__).parent / "data"
# The files that ship with pydicom and are refused, other than for having no pixels.
REFUSED = {
    "MR_truncated.dcm": "holds 8130 of 8192 bytes",
    "badVR.dcm": "damaged.*'1A'",  # its number of frames
    "JPEG2000-embedded-sequence-delimiter.dcm": "damaged",  # four bytes are overwritten
    "no_meta.dcm": "not an image of a known format",  # a stray byte comes first
}


def pydicom_values(header):
    values = header.pixel_array
    if "PALETTE" in header.PhotometricInterpretation:
        colours = pydicom.pixels.apply_color_lut(values, header)
        return colours >> 8 * (colours.itemsize - values.itemsize)
    if header.SamplesPerPixel == 1:
        return pydicom.pixels.apply_modality_lut(values, header)
    return values


@pytest.mark.filterwarnings("ignore")
def test_every_file_that_ships_with_pydicom():
    paths = [p for p in SHIPPED.rglob("*") if p.is_file() and p.suffix in ("", ".dcm")]
    compared = []
    for path in (path for path in paths if path.name != "README"):
        header = pydicom.dcmread(path, force=True)
        if path.name in REFUSED or "Rows" not in header or not header.dir("PixelData"):
            with pytest.raises(gigatrain.Error, match=REFUSED.get(path.name, "without pixels")):
                gigatrain.open(path)[:]
            continue
        ours = last(gigatrain.open(path)[:]).squeeze()
        try:
            theirs = pydicom_values(header).squeeze()
        except RuntimeError:  # it lacks a decoder that we have
            continue
        assert_allclose(ours, theirs, rtol=1e-7 * (ours.dtype.kind == "f"), err_msg=path.name)
        compared.append(path.name)
    assert {"CT_small.dcm", "MR_small.dcm", "ExplVR_BigEnd.dcm"} < set(compared)
    assert len(compared) > 80


def test_pet_without_a_window_spans_all_its_slices(tmp_path):
    values = np.uint16([[0, 65535]])
    for k, slope in enumerate((0.5, 1, 4)):
        place = {"ImagePositionPatient": [0, 0, k], "ImageOrientationPatient": [1, 0, 0, 0, 1, 0]}
        write_dicom(tmp_path / f"{k}.dcm", values, Modality="PT", RescaleSlope=slope, **place)
    assert_allclose(gigatrain.open(tmp_path).normalized(0, 1)[0, :, 0, 1], [0.125, 0.25, 1])


CT = {"Modality": "CT", "RescaleIntercept": -1024}


@pytest.mark.parametrize(
    ("stored", "padding", "tags", "expected"),
    [
        (np.uint16([63536, 24]), [63536], CT, [-1024, -1000]),
        (np.uint16([63536, 24]), [-2000], CT, [-1024, -1000]),
        (np.uint16([63536, 2096]), [63536], CT | {"BitsStored": 12}, [-1024, 1072]),
        (np.int16([32767, 40]), [32767], {"Modality": "CT"}, [-1024, 40]),
        (np.uint16([4090, 4095, 7]), [4095, 4090], {"BitsStored": 12}, [0, 0, 7]),
        (np.uint8([0, 9]), [0], {"PhotometricInterpretation": "MONOCHROME1"}, [255, 9]),
        (np.int16([-2000, 24]), [-2000], CT, [-3024, -1000]),  # already black
        (np.int16([0, 40]), [0], {"Modality": "CT"}, [0, 40]),  # water, wrongly called padding
    ],
)
@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian])
def test_padding_is_never_bright(syntax, stored, padding, tags, expected, tmp_path):
    header = pydicom.dcmread(write_dicom(tmp_path / "a", stored[None], syntax, **tags))
    for name, value in zip(("PixelPaddingValue", "PixelPaddingRangeLimit"), padding, strict=False):
        header.add_new(name, "SS" if value < 0 else "US", value)
    header.save_as(tmp_path / "a")
    assert gigatrain.open(tmp_path / "a")[0, 0].tolist() == expected


@pytest.mark.parametrize(("vr", "data"), [("OB", b"\1\2\3\4"), ("OW", b"\2\1\4\3")])
def test_8_bits_in_big_endian(vr, data, tmp_path):
    header = pydicom.dcmread(write_dicom(tmp_path / "a", np.zeros((2, 2), np.uint8)))
    header.file_meta.TransferSyntaxUID = uid.ExplicitVRBigEndian
    header.add_new("PixelData", vr, data)
    pydicom.dcmwrite(
        tmp_path / "a", header, implicit_vr=False, little_endian=False, force_encoding=True
    )
    assert gigatrain.open(tmp_path / "a")[0].tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(("gap", "first"), [(4, 10), (-4, 18)])
def test_spect_is_stacked_along_the_sign_of_its_spacing(gap, first, tmp_path):
    values = np.arange(3 * 4 * 5, dtype=np.uint16).reshape(3, 4, 5)
    place = item(ImagePositionPatient=[0, 0, first], ImageOrientationPatient=[1, 0, 0, 0, 1, 0])
    tags = {"SliceVector": [1, 2, 3], "SpacingBetweenSlices": gap, "PixelSpacing": [2, 2]}
    stored = values[:: np.sign(gap)]
    path = write_dicom(tmp_path / "a", stored, DetectorInformationSequence=place, **tags)
    pyramid = read_pyramid(path)
    assert_array_equal(pyramid.view(None)[0], values[:, ::-1, ::-1])
    assert pyramid.spacing == (4, 2, 2)
    assert_allclose(pyramid.affine @ (2, 0, 0, 1), (0, 0, 18, 1))


@pytest.mark.parametrize(("top", "white"), [(4095, 4095), (30000, 65535), (65535, 65535)])
def test_a_voi_table_may_be_narrower_than_it_declares(top, white, tmp_path):
    (table,) = item()
    table.add_new("LUTDescriptor", "US", [3, 0, 16])
    table.add_new("LUTData", "US", [0, 1000, top])
    path = write_dicom(tmp_path / "a", np.uint16([[0, 1, 2]]), VOILUTSequence=[table])
    shown = gigatrain.open(path).normalized(0, 1)[0, 0]
    assert_allclose(shown, np.array([0, 1000, top]) / white, atol=1e-6)
