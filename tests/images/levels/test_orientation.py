"""Units, and files that can be read in two orientations."""

import nibabel
import nrrd
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

import gigatrain
from gigatrain.images.formats import read_pyramid
from tests.support.formats import VOLUME, metaimage, write_turned
from tests.support.slides import noise


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_exif_orientation_is_applied_unless_stored_is_chosen(suffix, orientation, tmp_path, caplog):
    picture = PIL.Image.fromarray(noise(12, 20, 3))
    path = write_turned(tmp_path / f"a.{suffix}", picture, orientation)
    with PIL.Image.open(path) as opened:
        shown = np.asarray(PIL.ImageOps.exif_transpose(opened)).transpose(2, 0, 1)
    upright, stored = (read_pyramid(path, choice).level(0) for choice in ("exif", "stored"))
    assert_array_equal(upright[:, 2:9, 1:7], shown[:, 2:9, 1:7])
    assert upright.shape == shown.shape and stored.shape == (3, 12, 20) and not caplog.text
    assert_array_equal(gigatrain.open(path)[:], shown)


def test_a_turned_palette_picture_keeps_its_codes(tmp_path):
    picture = PIL.Image.fromarray(noise(12, 20, 3)).quantize(5)
    level = read_pyramid(write_turned(tmp_path / "a.png", picture, 6), "exif").levels[0]
    assert_array_equal(level.codes[0], np.rot90(picture, -1))
    assert_array_equal(np.moveaxis(level[:], 0, -1), np.rot90(picture.convert("RGB"), -1))


def test_broken_exif_leaves_a_picture_readable(tmp_path):
    PIL.Image.new("L", (8, 8), 99).save(tmp_path / "a.jpg", exif=b"Exif\0\0nonsense")
    assert (gigatrain.open(tmp_path / "a.jpg")[:] == 99).all()


QFORM = np.diag([-1.0, 2, 3, 1])
SFORM = nibabel.affines.from_matvec(np.diag([1.0, 2, 3]), (20, -30, 5))


def write_forms(path, qform=QFORM, codes=(1, 2), unit="mm", values=VOLUME[0]):
    image = nibabel.Nifti1Image(values, None)
    image.set_qform(qform, codes[0])
    image.set_sform(SFORM, codes[1])
    image.header.set_xyzt_units(unit)
    nibabel.save(image, path)
    return path


def test_a_qform_unlike_the_sform_is_named_or_chosen(tmp_path, caplog):
    read_pyramid(write_forms(tmp_path / "alike.nii", SFORM))
    path = write_forms(tmp_path / "a.nii")
    assert_allclose(read_pyramid(path, "qform").affine, QFORM)
    assert_allclose(read_pyramid(path, "sform").affine, SFORM)
    assert not caplog.text
    assert_allclose(read_pyramid(path).affine, SFORM)
    with pytest.raises(gigatrain.Error, match=r"mirror.*data.orientation"):
        read_pyramid(path, "auto")
    with pytest.raises(gigatrain.Error, match="orientation='itk' is unknown"):
        read_pyramid(path, "itk")


@pytest.mark.parametrize("unit", ["mm", "micron"])
@pytest.mark.parametrize("codes", [(1, 2), (1, 0), (0, 4), (0, 0)])
def test_a_prediction_keeps_both_affines(codes, unit, tmp_path):
    from gigatrain.tasks.dense.outputs import write_volume

    path = write_forms(tmp_path / "a.nii", codes=codes, unit=unit)
    pyramid = read_pyramid(path)
    write_volume(tmp_path / "out.nii.gz", pyramid.level(0), pyramid)
    given, written = nibabel.load(path), nibabel.load(tmp_path / "out.nii.gz")
    assert_array_equal(written.dataobj, VOLUME[0])
    assert_array_equal(written.get_qform(), given.get_qform())
    assert_array_equal(written.get_sform(), given.get_sform())
    assert (written.header["qform_code"], written.header["sform_code"]) == codes
    assert written.header.get_xyzt_units()[0] == unit


def test_each_axis_has_its_own_unit(tmp_path):
    units = ["nm", "microns", "mm"]
    nrrd.write(str(tmp_path / "a"), VOLUME[0], {"spacings": [500, 2, 0.004], "units": units})
    space = {"space": "RAS", "space directions": np.diag([500, 2, 0.004]), "space units": units}
    nrrd.write(str(tmp_path / "b"), VOLUME[0], space)
    sizes = {"axes": "ZYX", "unit": "nm", "yunit": "um", "zunit": "mm", "spacing": 0.004}
    tifffile.imwrite(
        tmp_path / "c", VOLUME[0], imagej=True, resolution=(1 / 500, 0.5), metadata=sizes
    )
    metaimage(tmp_path / "d", VOLUME, more="ElementSpacing = 0.5 2 4\nDistanceUnits = um\n")
    for name in "abcd":
        assert gigatrain.open(tmp_path / name).spacing == pytest.approx((4e-3, 2e-3, 5e-4))


def test_a_spacing_in_an_unknown_unit_counts_as_none(tmp_path):
    nrrd.write(str(tmp_path / "a"), VOLUME[0], {"spacings": [1, 1, 1], "units": ["mil"] * 3})
    assert gigatrain.open(tmp_path / "a").spacing is None


def test_a_stack_takes_its_spacing_from_the_file_that_nnunet_keeps_beside_it(tmp_path):
    tifffile.imwrite(path := tmp_path / "case_0000.tif", noise(5, 8, 8))
    (notes := tmp_path / "case.json").write_text('{"author": "x"}')
    assert gigatrain.open(path).spacing is None
    notes.write_text('{"spacing": [4, 2, 0.5]}')
    assert gigatrain.open(path).spacing == (4, 2, 0.5)
    notes.write_text('{"spacing": [4, 2]}')
    with pytest.raises(gigatrain.Error, match=r"case.json has the spacing \[4, 2\]"):
        gigatrain.open(path)
