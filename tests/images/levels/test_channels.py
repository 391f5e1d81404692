"""Several files as the channels of one image."""

import nibabel.processing
import numpy as np
import PIL.Image
import pytest
from numpy.testing import assert_array_equal

from gigatrain.errors import Error
from gigatrain.images.intensity import Intensity, Normalized, measure_channels
from gigatrain.images.opening import open_channels
from tests.support.files import OBLIQUE
from tests.support.slides import noise, write_nifti, write_slide

CT = noise(20, 24, 16).astype(np.int16) * 8 - 1000


def test_pet_is_resampled_onto_ct_as_by_nibabel(tmp_path):
    turned = np.array([(2.1, 0.2, 0, -3), (0, -2.2, 0.1, 25), (0.1, 0, 1.9, -2), (0, 0, 0, 1)])
    values = noise(14, 15, 11).astype(np.float32)
    ct = write_nifti(tmp_path / "ct.nii", CT, OBLIQUE)
    pet = write_nifti(tmp_path / "pet.nii", values, OBLIQUE @ turned)
    image = open_channels([ct, pet]).level(0)
    wanted = nibabel.processing.resample_from_to(nibabel.load(pet), nibabel.load(ct), 1).get_fdata()
    assert np.array_equal(image[0], CT) and (wanted > 0).mean() > 0.8
    assert abs(image[1] - wanted)[wanted > 0].max() < 1  # of 255, as places have ten bits
    assert np.array_equal(image[:, 3:9, 5:20, 2:7], image[:][:, 3:9, 5:20, 2:7])


def test_a_channel_in_other_axes_is_turned_without_interpolation(tmp_path):
    first = write_nifti(tmp_path / "a.nii", CT, OBLIQUE)
    nibabel.save(nibabel.load(first).as_reoriented([(2, -1), (0, 1), (1, -1)]), tmp_path / "b.nii")
    assert np.array_equal(open_channels([first, tmp_path / "b.nii"]).level(0)[:], [CT, CT])


def test_channels_that_do_not_belong_together_are_refused(tmp_path):
    far = OBLIQUE + np.outer([500, 0, 0, 0], [0, 0, 0, 1])
    paths = write_nifti(tmp_path / "a.nii", CT, OBLIQUE), write_nifti(tmp_path / "b.nii", CT, far)
    with pytest.raises(Error, match=r"b\.nii covers only 0%"):
        open_channels(paths)
    np.save(tmp_path / "c.npy", CT[1:])
    with pytest.raises(Error, match=r"c\.npy .* no position in space"):
        open_channels([paths[0], tmp_path / "c.npy"])


def test_slides_keep_their_levels(tmp_path):
    paths = [tmp_path / f"{k}.tiff" for k in range(2)]
    for k, path in enumerate(paths):
        write_slide(path, noise(128, 160, 3, seed=k), factors=(1, 2))
    each = [open_channels([path]).level(1)[:] for path in paths]
    assert np.array_equal(open_channels(paths).level(1)[:], np.concatenate(each))


def test_each_channel_has_its_own_rule(tmp_path):
    other = noise(20, 24, 16, seed=1).astype(np.int16)
    files = open_channels(
        [write_nifti(tmp_path / f"{k}.nii", v) for k, v in enumerate((CT, other))]
    )
    rules = Intensity("window", (-200, 300), (80, 40)), Intensity("zscore")
    tones = measure_channels(rules, image := files.level(0), files)
    found = Normalized(image, *zip(*(rule.statistics for rule in rules), strict=True), tones)
    wanted = (CT.clip(-200, 300) - 80) / 40, (other - other.mean()) / other.std()
    assert np.allclose(found[:], wanted, atol=1e-5)


def test_alpha_may_be_a_channel(tmp_path):
    values = noise(6, 7, 4)
    PIL.Image.fromarray(values).save(path := tmp_path / "a.png")
    assert open_channels([path]).level(0).shape == (3, 6, 7)
    assert_array_equal(
        open_channels([path], alpha="channel").level(0)[:], values.transpose(2, 0, 1)
    )
