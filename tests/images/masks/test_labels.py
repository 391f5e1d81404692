"""Masks as people save them arrive on the image's grid, or are refused."""

import nibabel
import numpy as np
import PIL.Image
import pytest
import tifffile
from numpy.testing import assert_array_equal

import gigatrain
from gigatrain.images.formats import read_pyramid
from gigatrain.images.masks.labels import Relabelled, label_counts, open_labels
from gigatrain.images.storage.arrays import InMemory
from tests.support.slides import noise, sample, write_nifti, write_slide

COARSE = noise(20, 25) % 2 * 2
MASK = COARSE.repeat(4, 0).repeat(4, 1)
RED = np.dstack([MASK, 0 * MASK, 0 * MASK])


@pytest.fixture
def slide(tmp_path):
    return read_pyramid(write_slide(tmp_path / "slide.tiff", noise(80, 100, 3), 0.5, (1, 2)))


def paletted(path):
    picture = PIL.Image.fromarray(MASK)
    picture.putpalette([0, 0, 0, 9, 9, 200, 30, 200, 70])
    picture.save(path, "PNG")


FORMS = {
    "png": lambda path: PIL.Image.fromarray(MASK).save(path, "PNG"),
    "palette": paletted,
    "grey as RGBA": lambda path: PIL.Image.fromarray(MASK).convert("RGBA").save(path, "PNG"),
    "floats": lambda path: tifffile.imwrite(path, MASK.astype("f4") + 1e-6),
    "red channel": lambda path: write_slide(path, RED, factors=(1, 8)),
    "lower level": lambda path: write_slide(path, MASK[::2, ::2]),
    "level that the slide lacks": lambda path: write_slide(path, COARSE),
}


@pytest.mark.parametrize("form", FORMS)
def test_masks_in_every_form(form, slide, tmp_path):
    FORMS[form](tmp_path / "mask")
    assert_array_equal(open_labels(tmp_path / "mask", slide, None)[:], MASK[None])
    assert_array_equal(open_labels(tmp_path / "mask", slide, (0.002, 0.002))[0], COARSE)
    odd = open_labels(tmp_path / "mask", slide, (0.0037, 0.0037))
    assert odd.shape[1:] == slide.view((0.0037, 0.0037)).shape[1:] and odd.dtype.kind in "iu"
    assert set(label_counts(odd)) == {0, 2}


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (MASK[:, :90], "80×90.*slide.tiff is 80×100"),
        (MASK / 4, "value 0.5"),
        (RED[..., ::-1], r"colour \(0, 0, 2\)"),
    ],
)
def test_masks_that_cannot_be_meant(values, cause, slide, tmp_path):
    tifffile.imwrite(tmp_path / "mask.tif", values)
    with pytest.raises(gigatrain.Error, match=f"mask.tif .*{cause}"):
        open_labels(tmp_path / "mask.tif", slide, None)[:]


def test_a_volumes_mask_is_placed_by_its_affine(tmp_path):
    labels, affine = noise(9, 12, 14) % 3, np.diag([-1.0, 2, 3, 1])
    pyramid = read_pyramid(write_nifti(tmp_path / "image.nii", labels, affine))
    flip = np.array([(0, 1, 0, 0), (-1, 0, 0, 11), (0, 0, 1, 0), (0, 0, 0, 1)])
    for name, values, place in (
        ("rounded", labels, affine + 1e-7),
        ("turned", labels[:, ::-1].transpose(1, 0, 2), affine @ flip),
    ):
        path = write_nifti(tmp_path / f"{name}.nii", values, place)
        assert_array_equal(open_labels(path, pyramid, None)[:], pyramid.view(None)[:])
        finer = pyramid.view(None)[:].repeat(3, 1).repeat(2, 2)
        assert_array_equal(open_labels(path, pyramid, (1, 1, 1))[:], finer)
    affine[0, 3] = 50
    with pytest.raises(gigatrain.Error, match=r"far.nii lies up to 50 mm from .*image.nii"):
        open_labels(write_nifti(tmp_path / "far.nii", labels, affine), pyramid, None)


def test_labels_that_were_scaled_into_bytes_are_rounded_but_probabilities_are_not(tmp_path):
    labels = noise(6, 7, 8) % 40
    pyramid = read_pyramid(write_nifti(tmp_path / "image.nii", labels))
    for name, values in ("labels", labels * 1.0), ("probabilities", labels / 39):
        nibabel.Nifti1Image(values, np.eye(4), dtype=np.uint8).to_filename(tmp_path / f"{name}.nii")
    assert abs(nibabel.load(tmp_path / "labels.nii").get_fdata() - labels).max() > 0.05
    assert_array_equal(
        open_labels(tmp_path / "labels.nii", pyramid, None)[:], pyramid.view(None)[:]
    )
    with pytest.raises(gigatrain.Error, match="labels are whole numbers"):
        open_labels(tmp_path / "probabilities.nii", pyramid, None)[:]


def test_a_real_mask():
    pyramid = read_pyramid(sample("volume/brain1_image.nrrd"))
    counts = label_counts(open_labels(sample("volume/brain1_label.nrrd"), pyramid, None))
    assert counts[1] / sum(counts.values()) == pytest.approx(0.002525, abs=1e-6)


@pytest.mark.parametrize("dtype", [np.uint8, np.int32])
def test_relabelling(dtype):
    image = InMemory(np.array([[[0, 7, 255]]], dtype))
    assert Relabelled(image, {0: 0, 7: 255, 255: 1})[:].tolist() == [[[0, 255, 1]]]
    with pytest.raises(gigatrain.Error, match="array has the value 7"):
        Relabelled(image, {0: 0, 255: 1})[:]
