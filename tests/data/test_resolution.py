"""A study reads all its images at one resolution, and stops where a file's is in doubt."""

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gigatrain.errors import Error
from gigatrain.images.opening import open_pyramid
from tests.support.slides import noise, write_dicom, write_nifti, write_slide
from tests.support.studies import settled


@pytest.fixture
def slide(tmp_path):
    def opened(mpp, true_mpp=None):
        path = write_slide(tmp_path / f"{mpp}.tif", noise(64, 64, 3), mpp)
        return open_pyramid(path, true_mpp)

    return opened


def side(preprocessing, pyramid):
    return preprocessing.scaled(pyramid, None).image.shape[-1]


def test_slides_are_read_at_the_median_and_of_two_at_the_coarser(slide):
    study = settled([slide(0.25), slide(0.5), slide(0.25), slide(0.5)])
    assert study.spacing == (0.0005, 0.0005)
    assert [side(study, slide(mpp)) for mpp in (0.25, 0.4, 0.5, 1)] == [32, 51, 64, 128]


def test_a_slide_at_nearly_that_resolution_keeps_its_pixels(slide):
    study, near = settled([slide(0.5)]), slide(0.486)
    assert_array_equal(study.view(near)[:], near.level(0)[:])
    assert study.view(near).spacing == pytest.approx((0.000486,) * 2)
    assert slide(0.2527).grid(study.spacing) == ([32, 32], [2, 2])
    assert side(settled([slide(0.5)], mpp=0.5), near) == 62  # a config's resolution is exact


def test_volumes_get_one_spacing_along_every_axis_however_they_are_stored(tmp_path):
    def volume(name, affine):
        return open_pyramid(write_nifti(tmp_path / name, noise(8, 8, 8), affine))

    study = settled([volume("usual.nii", np.diag([1.0, 1, 2, 1]))])
    thick = volume("thick.nii", np.diag([1.02, 1, 4, 1])[:, [2, 0, 1, 3]])
    assert study.spacing == (2, 1, 1) and study.view(thick).shape == (1, 16, 8, 8)
    assert thick.restore(study.view(thick), study.spacing, True).shape == (1, 8, 8, 8)
    with pytest.raises(Error, match=r"metres.nii has 0.002×0.001×0.001 mm.*source_spacing"):
        study.check(volume("metres.nii", np.diag([0.001, 0.001, 0.002, 1])))


def test_as_many_axial_as_sagittal_scans_are_not_made_thick_along_both_axes(tmp_path):
    scans = [
        open_pyramid(write_nifti(tmp_path / f"{k}.nii", noise(4, 4, 4), np.diag([*steps, 1])))
        for k, steps in enumerate([(0.5, 0.5, 5), (5, 0.5, 0.5)])
    ]
    assert settled(scans).spacing == (0.5, 0.5, 0.5)


def test_xrays_of_which_half_state_no_spacing_are_read_as_stored(tmp_path):
    def xray(pitch):
        values = noise(16, 16, dtype=np.uint16)
        path = write_dicom(
            tmp_path / str(pitch), values, Modality="DX", PixelSpacing=pitch and [pitch] * 2
        )
        return open_pyramid(path)

    xrays = [xray(0.1), xray(0.2), xray(None)]
    study = settled(xrays + xrays[2:])
    assert [side(study, each) for each in xrays] == [16] * 3
    assert side(settled(xrays), xrays[0]) == 8


def test_an_image_without_a_resolution_stops_only_where_that_matters(slide):
    unknown = slide(None)
    for others in [slide(0.5)] * 2, [slide(0.5), slide(0.25), unknown, unknown]:
        with pytest.raises(Error, match=r"None.tif states no.*data.source_mpp.*spacing: stored"):
            settled([*others, unknown]).check(unknown)
    assert side(settled([slide(0.5)]), slide(None, true_mpp=0.25)) == 32
    assert side(settled([unknown]), slide(0.25)) == 64
    mostly_unknown = settled([unknown, unknown, slide(0.5)])
    assert side(mostly_unknown, unknown) == 64
    with pytest.raises(Error, match=r"has 0.25 µm per pixel, and most training images have 0.5"):
        mostly_unknown.check(slide(0.25))


def test_stored_reads_every_image_as_it_is(slide):
    study = settled([slide(0.5)], spacing="stored")
    assert [side(study, slide(mpp)) for mpp in (None, 0.25, 8)] == [64] * 3


def test_a_much_coarser_image_is_refused(slide):
    with pytest.raises(Error, match=r"2.tif has 2 µm per pixel, and is read at 0.5 µm"):
        settled([slide(0.5)]).check(slide(2))


def test_a_claim_that_training_corrected_is_not_believed(slide):
    study = settled([slide(1, true_mpp=0.5), slide(0.25, true_mpp=0.25)])
    with pytest.raises(Error, match=r"1.tif claims 1 µm.*--source-mpp"):
        study.check(slide(1))
    assert [side(study, p) for p in (slide(1, true_mpp=0.5), slide(0.25))] == [64, 32]


def test_embed_keeps_a_folder_to_one_resolution(run):
    write_slide("fine.tiff", 80 + noise(128, 128, 3) // 8, mpp=0.25)
    write_slide("unknown.tiff", 80 + noise(64, 64, 3) // 8, mpp=None)
    line = "--model tiny --patch 32 --output out"
    run(f"embed 0.tiff {line}")
    assert "1 of 2 images failed" in run(f"embed fine.tiff unknown.tiff {line}", fails=True)
    for name, pixels in ("0", 32), ("fine", 64):
        with h5py.File(f"out/{name}.h5") as file:
            assert file["coords"].attrs["patch_size_level0"] == pixels
