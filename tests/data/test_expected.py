"""Hounsfield units are known in any format, and a model refuses input that it is not for."""

import h5py
import nibabel
import numpy as np
import PIL.Image
import pytest
from numpy.testing import assert_array_equal

from gigatrain.config.schema import Data
from gigatrain.data.cases import ImageFiles
from gigatrain.data.inputs.features import FeatureInput
from gigatrain.errors import Error
from gigatrain.features.files import open_features
from gigatrain.images.intensity import Intensity
from gigatrain.images.opening import open_channels, open_pyramid
from gigatrain.images.views.spatial import Warped
from tests.support.slides import noise, write_dicom, write_nifti, write_series
from tests.support.studies import settled

WINDOW, ZSCORE = Intensity("window", (-1000, 1000)), Intensity("zscore")
NORMAL = np.random.default_rng(0).normal(size=(12, 12, 12))
MRI = (abs(NORMAL) * 300).astype(np.int16)
CT = np.pad((40 + 10 * NORMAL[2:-2, 2:-2, 2:-2]).astype(np.int16), 2, constant_values=-1000)


@pytest.fixture
def volume(tmp_path):
    return lambda name, values: open_pyramid(write_nifti(tmp_path / f"{name}.nii", values))


@pytest.fixture
def picture(tmp_path):
    def opened(name, values):
        PIL.Image.fromarray(values).save(path := tmp_path / f"{name}.png")
        return open_pyramid(path)

    return opened


@pytest.mark.parametrize(
    ("values", "found"),
    [
        (CT, True),
        (CT[6].astype(np.float32), True),
        (np.pad(CT, 3, constant_values=-3024), True),
        (np.where(CT < 0, -100, CT), None),  # fat, without air
        (NORMAL * 1000, None),  # a subtraction
        (MRI, False),
        (NORMAL, False),
        (MRI.astype(np.uint16), False),
    ],
)
def test_hounsfield_units_are_known_by_their_air(values, found, tmp_path):
    np.save(tmp_path / "a.npy", values)
    assert open_pyramid(tmp_path / "a.npy").hounsfield == (found,)


def test_each_channel_of_a_file_gets_its_own_rule(volume):
    assert settled([volume("both", np.stack([MRI, CT], -1))]).intensity == (ZSCORE, WINDOW)
    ct = settled([volume("ct", CT)])
    assert (ct.kind, ct.intensity) == ("ct", WINDOW)


def test_only_a_ct_channel_is_padded_with_air(tmp_path):
    shifted = nibabel.affines.from_matvec(np.eye(3), [1, 0, 0])
    cut = write_nifti(tmp_path / "cut.nii", CT[1:-1], shifted)
    pyramid = open_channels([write_nifti(tmp_path / "mri.nii", MRI), cut])
    study = settled([pyramid], intensity="zscore")
    scaled = study.scaled(pyramid, None)
    assert_array_equal(scaled.image[:], [MRI.T, CT.T])
    widened = Warped(scaled.image, np.eye(3), True, scaled.fill, (14, 12, 12))
    assert widened[:, 0, 0, 0].tolist() == [0, -1000]
    earlier = study.model_copy(update={"ct_channels": ()})
    assert earlier.scaled(pyramid, None).image[1, 0, 0, 0] == 0


def test_another_modality_is_refused_unless_the_study_mixes_them(volume, tmp_path):
    mr, pet = (
        open_pyramid(write_series(tmp_path / code, MRI, Modality=code)) for code in ("MR", "PT")
    )
    ct, mri = volume("ct", CT), volume("mri", MRI)
    with pytest.raises(Error, match="PT is PET, and the model is for MRI"):
        settled([mr]).check(pet)
    with pytest.raises(Error, match=r"ct.nii holds Hounsfield units"):
        settled([mri], intensity="zscore").check(ct)
    with pytest.raises(Error, match=r"mri.nii holds deep values that are not.*data.intensity"):
        settled([ct, ct, mri]).check(mri)
    with pytest.raises(Error, match="PT is PET"):
        settled([mr, mr, pet], intensity=[0, 500]).check(pet)
    mixed = settled([ct, mr, pet], intensity="zscore")
    assert [mixed.scaled(p, None).fill for p in (ct, mri, pet)] == [(-1000,), 0, 0]


def test_bit_depth_matters_only_where_the_scaling_depends_on_it(picture, tmp_path):
    values = noise(16, 16)
    shallow, deep = picture("a", values), picture("deep", values.astype(np.uint16) * 16)
    with pytest.raises(Error, match=r"deep.png holds uint16 values without a window"):
        settled([shallow]).check(deep)
    of_deep = settled([deep])
    first, second = (of_deep.scaled(p, None).normalized(0, 1)[:] for p in (shallow, deep))
    assert first == pytest.approx(second)
    xray = open_pyramid(write_dicom(tmp_path / "x", values.astype(np.uint16), Modality="DX"))
    assert settled([xray]).scaled(shallow, None).tones.high == (255,)


def test_grey_may_be_saved_as_colour_but_is_no_colour_picture(picture):
    values = noise(16, 16)
    grey, thrice = picture("grey", values), picture("thrice", np.dstack([values] * 3))
    colour = picture("colour", noise(16, 16, 3))
    assert settled([thrice]).scaled(grey, None).image.shape[0] == 1
    assert settled([grey, grey, thrice]).scaled(thrice, None).image.shape[0] == 3
    with pytest.raises(Error, match=r"grey.png has 1 channel, and most training images have 3"):
        settled([colour]).check(grey)
    with pytest.raises(Error, match=r"colour.png has 3 different channels"):
        settled([grey, grey, colour]).check(colour)


def test_grey_and_colour_are_mixed_only_by_choice_and_if_training_has_both(picture):
    grey, colour = picture("grey", noise(16, 16)), picture("colour", noise(16, 16, 3))
    mixed = settled([grey, grey, colour], intensity="display")
    assert [mixed.scaled(p, None).image.shape[0] for p in (grey, colour)] == [1, 3]
    with pytest.raises(Error, match=r"grey.png has 1 channel.*data.intensity to display"):
        settled([colour], intensity="display").check(grey)


def test_a_breast_on_a_phosphor_plate_is_a_mammogram(tmp_path):
    def xray(code, part):
        values = noise(16, 16, dtype=np.uint16)
        path = write_dicom(tmp_path / (code + part), values, Modality=code, BodyPartExamined=part)
        return open_pyramid(path)

    study = settled([xray("MG", "BREAST")])
    assert study.scaled(xray("CR", "BREAST"), None).image.shape == (1, 16, 16)
    with pytest.raises(Error, match="is X-ray, and the model is for mammography"):
        study.check(xray("CR", "CHEST"))


def test_a_model_that_records_no_expectations_only_warns(picture, caplog):
    earlier = settled([picture("a", noise(16, 16))]).model_copy(update={"expected": None})
    earlier.check(picture("deep", noise(16, 16, dtype=np.uint16)))
    assert "deep.png holds uint16 values" in caplog.text


def test_features_of_another_encoder_patch_or_magnification_are_refused(tmp_path):
    def features(encoder, **attributes):
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file["features"], file["coords"] = np.ones((2, 4)), np.zeros((2, 2))
            file["features"].attrs["encoder"] = encoder
            file["coords"].attrs.update(attributes)
        return FeatureInput(ImageFiles((tmp_path / "a.h5",), source="features"), "auto")

    first = [features("uni", patch_size=256, target_magnification=20)]
    data = Data(table="t.csv")
    study = FeatureInput.measure(data, first, FeatureInput.summarize(data, first), False)
    assert features("UNI").scaled(study).image.shape == (4, 2, 1)
    for encoder, attributes, message in [
        ("phikon", {}, "is from phikon, and the model is for uni"),
        ("uni", {"patch_size": 512}, "patches of 512 pixels"),
        ("uni", {"target_magnification": 40}, "at 40×, and the model is for 20×"),
    ]:
        with pytest.raises(Error, match=message):
            features(encoder, **attributes).scaled(study)


@pytest.mark.parametrize(("chunks", "written"), [(None, np.s_[:4]), ((2, 4), np.s_[4:])])
def test_a_feature_file_that_was_never_filled_is_refused(chunks, written, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("features", (8, 4), "f4", chunks=chunks)[written] = 1
    with pytest.raises(Error, match=r"a.h5 has vectors that are all zeros"):
        open_features(tmp_path / "a.h5")
