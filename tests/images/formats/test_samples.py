"""The public X-rays, volumes and Zarr images have the values that other readers found."""

import json

import nibabel
import numpy as np
import pydicom
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gigatrain
from gigatrain.images.formats import looks_like_image, read_pyramid
from tests.support.slides import sample

XRAYS = """RG1_J2KI.dcm RG3_J2KR.dcm CR-MONO1-10-chest JPEG-LL.dcm JPGExtended.dcm
JLSL_16_15_1_1F.dcm mlut_18.dcm vlut_04.dcm""".split()
VOLUMES = """emri_small_RLE.dcm ct_philips_tilt ct_pcir_5slices anatomical.nii functional.nii
example_nifti2.nii.gz brain1_image.nrrd brain1_label.nrrd ball_detached
3DCT_lung_baseline_small.mha z-series.ome.tif""".split()
NAMES = [
    *(f"xray/{name}" for name in XRAYS),
    *(f"volume/{name}" for name in VOLUMES),
    "wsi/cmu_bioformats2raw.ome.zarr",
    "wsi/blobs_v05.ome.zarr",
]


def reference(name):
    return json.loads(sample("expected.json").read_text())[name]


@pytest.mark.parametrize("name", NAMES)
def test_samples_have_their_reference_values(name):
    expected, image = reference(name), gigatrain.open(sample(name))
    values = image[:]
    assert image.shape == values.shape == (expected["channels"], *expected["shape"])
    assert len(read_pyramid(sample(name)).levels) == expected["levels"]
    mean = expected.get("modality_lut_mean", expected.get("scaled_mean", expected["mean"]))
    lossy = name.endswith(("J2KI.dcm", "JPGExtended.dcm"))
    assert values.mean(dtype=float) == pytest.approx(mean, abs=0.5 if lossy else 1e-4)
    if mean == expected["mean"]:
        assert image.dtype == values.dtype == expected["dtype"]
        assert_allclose(
            (values.min(), values.max()), (expected["min"], expected["max"]), atol=lossy
        )
    if "spacing" in expected:
        assert image.spacing == pytest.approx(expected["spacing"][:3])


@pytest.mark.parametrize("name", ["volume/ct_philips_tilt", "volume/ct_pcir_5slices"])
def test_slices_are_in_order_of_position(name, caplog):
    expected, image = reference(name), gigatrain.open(sample(name))
    assert_allclose(image[0].mean((1, 2)) + 1024, expected["slice_means"], atol=1e-3)
    spacing = expected["slice_gaps_mm"][0], *expected["pixel_spacing_mm"]
    assert image.spacing == pytest.approx(spacing, abs=1e-4)
    assert ("tilt of 18.5°" in caplog.text) == bool(expected["gantry_tilt"])
    last = pydicom.dcmread(sample(name) / expected["slice_order"][-1])
    place = read_pyramid(sample(name)).affine @ (image.shape[1] - 1, 0, 0, 1)
    assert_allclose(place[:3] * (-1, -1, 1), last.ImagePositionPatient, atol=1e-6)


@pytest.mark.parametrize("name", ["anatomical.nii", "functional.nii", "example_nifti2.nii.gz"])
def test_nifti_agrees_with_nibabel(name):
    pyramid, theirs = read_pyramid(sample(f"volume/{name}")), nibabel.load(sample(f"volume/{name}"))
    assert_allclose(pyramid.affine, theirs.affine)
    canonical = nibabel.as_closest_canonical(theirs).get_fdata().T
    assert_allclose(pyramid.view(None)[:].squeeze(), canonical, rtol=1e-6)


@pytest.mark.parametrize("name", ["vlut_04.dcm", "CR-MONO1-10-chest"])
def test_windows_agree_with_pydicom(name):
    header = pydicom.dcmread(sample(f"xray/{name}"), force=True)
    header.file_meta.setdefault("TransferSyntaxUID", pydicom.uid.ImplicitVRLittleEndian)
    shown = pydicom.pixels.apply_voi_lut(header.pixel_array, header).astype(float)
    tables = header.get("VOILUTSequence")
    shown /= 2 ** (tables[0].LUTDescriptor[2] if tables else header.BitsStored) - 1
    shown = 1 - shown if header.PhotometricInterpretation == "MONOCHROME1" else shown
    assert_allclose(gigatrain.open(sample(f"xray/{name}")).normalized(0, 1)[0], shown, atol=1e-6)


def test_a_pixel_spacing_of_zero_is_none():
    assert gigatrain.open(sample("xray/RG1_J2KI.dcm")).spacing is None
    with pytest.raises(gigatrain.Error, match=r"RG1_J2KI.*source_spacing"):
        gigatrain.open(sample("xray/RG1_J2KI.dcm"), spacing=0.2)
    assert gigatrain.open(sample("xray/JPEG-LL.dcm")).spacing == (2.26, 2.26)


def test_bioformats2raw_has_the_slide_and_not_its_label():
    ours, svs = (
        gigatrain.open(sample(f"wsi/{name}"))
        for name in ("cmu_bioformats2raw.ome.zarr", "CMU-1-Small-Region.svs")
    )
    assert ours.spacing == pytest.approx(svs.spacing)
    # Its second level claims a factor of 2, and is shrunk by 3.86.
    coarse = ours._pyramid.level(1)
    assert coarse.spacing[0] * 768 == pytest.approx(ours.spacing[0] * 2967)
    assert_array_equal(ours[:, 1000:1100, 990:1100], svs[:, 1000:1100, 990:1100])


def test_what_looks_like_an_image():
    images = [name for name in NAMES if "detached" not in name] + ["wsi/dicom_boxes"]
    assert [name for name in images if not looks_like_image(sample(name))] == []
    others = "xray", "volume", "wsi", "labels", "expected.json", "annotations/asap-pointset.xml"
    assert not np.any([looks_like_image(sample(name)) for name in others])


@pytest.mark.parametrize("name", ["slide.ndpi", "slide", "slide.tif"])
def test_an_ndpi_over_4_gib_is_read_under_any_name(name, tmp_path):
    """The first page's directory is moved past 4 GiB, across a hole that takes no disk space."""
    original = sample("wsi/hamamatsu_dapi.ndpi")
    data, far = original.read_bytes(), 2**32 + 4096
    first = int.from_bytes(data[4:12], "little")
    tags = int.from_bytes(data[first : first + 2], "little")
    with (tmp_path / name).open("wb") as stream:
        stream.write(data[:4] + far.to_bytes(8, "little") + data[12:])
        stream.seek(far)
        stream.write(data[first : first + 2 + 12 * tags + 8 + 4 * tags])
    large, small = gigatrain.open(tmp_path / name), gigatrain.open(original)
    assert (large.shape, large.spacing) == (small.shape, small.spacing)
    assert (large[:, 500:700, 500:700] == small[:, 500:700, 500:700]).all()
