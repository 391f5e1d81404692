"""Masks with a file for each class become layers, which overlap as the files do."""

import json
from pathlib import Path

import nibabel
import numpy as np
import PIL.Image
import pytest

from gigatrain.data.crops import LabelPlaces, crop_start
from gigatrain.errors import Error
from gigatrain.images.masks.layers import class_counts
from tests.support.lesions import CLASSES, lesion_study, write_lesions

pytestmark = pytest.mark.usefixtures("in_folder")


@pytest.fixture
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def labels_of(study, number):
    return study.sample(study.dataset.cases[number]).labels


def test_classes_overlap_and_an_absent_file_is_an_absent_class():
    masks, study = write_lesions(), lesion_study()
    assert study.task.classes == ["background", *CLASSES] and masks[0].all(0).any()
    assert not masks[1][1].any() and not Path("patch/1.png").exists()
    for number in range(2):
        labels = labels_of(study, number)
        assert np.array_equal(labels[:], masks[number])
        assert np.array_equal(labels[:, 3:20, 5:27], masks[number][:, 3:20, 5:27])
    sizes = {0: (~masks[0].any(0)).sum(), 1: masks[0][0].sum(), 2: masks[0][1].sum()}
    assert class_counts(labels_of(study, 0)) == sizes
    for number, layer in enumerate(masks[0], start=1):
        assert layer[*LabelPlaces.of(labels_of(study, 0)).by_class[number].T].all()


def test_the_cache_follows_the_resolution_the_labels_and_the_files():
    masks = write_lesions()
    assert np.array_equal(labels_of(lesion_study(), 0)[:], masks[0])
    half = labels_of(lesion_study("data.scale=0.5"), 0)
    assert np.array_equal(half[:], masks[0][:, 1::2, 1::2])
    assert np.array_equal(
        labels_of(lesion_study("data.labels={255: ignore}"), 0)[:], masks[0] * 255
    )
    PIL.Image.fromarray(~masks[0][0]).save("spot/0.png")
    assert np.array_equal(labels_of(lesion_study(), 0)[0], ~masks[0][0])


def test_a_file_with_several_values_needs_data_labels():
    values = write_lesions()[0][0] * np.uint8(1)
    values[:2] = 7
    PIL.Image.fromarray(values).save("spot/0.png")
    with pytest.raises(Error, match=r"0\.png is the mask of one class, and has 2 values"):
        lesion_study()
    assert np.array_equal(labels_of(lesion_study("data.labels={'*': present}"), 0)[0], values > 0)
    labels = labels_of(lesion_study("data.labels={7: ignore}"), 0)
    assert np.array_equal(labels[0], np.where(values == 7, 255, values)) and labels[1].max() == 1


def test_a_class_may_be_drawn_as_outlines():
    write_lesions()
    ring = [[2, 3], [12, 3], [12, 9], [2, 9], [2, 3]]
    shape = {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}}
    for name in ("a0", "b0"):
        Path(f"{name}.geojson").write_text(json.dumps(shape | {"properties": {}}))
    study = lesion_study("data.mask={a: 'a{id}.geojson', b: 'b{id}.geojson'}")
    wanted = np.zeros(labels_of(study, 0).shape, bool)
    wanted[:, 3:9, 2:12] = True
    assert np.array_equal(labels_of(study, 0)[:], wanted) and not labels_of(study, 1)[:].any()
    assert wanted[1][*LabelPlaces.of(labels_of(study, 0)).by_class[2].T].all()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("data.mask.patch=pach/{id}.png", "no training image has a file for the class 'patch'"),
        ("data.mask.Background=x/{id}.png", "'Background' cannot be a class"),
        ("data.mask.patch=spot/{id}.png", "a template of its own"),
        ("data.mask=spot/{id}/..", "is a folder of 5 masks.*make data.mask a map"),
        ("data.regions={all: [spot]}", "Leave out regions"),
    ],
)
def test_mistakes_in_the_map_are_named(given, message):
    write_lesions()
    with pytest.raises(Error, match=message):
        lesion_study(given)


def test_what_a_wrong_path_would_look_like_is_warned_of(caplog):
    write_lesions()
    Path("patch/2.png").unlink()
    lesion_study()
    assert "no val image has a file for 'patch'" in caplog.text
    Path("lesions.csv").write_text("id,own\n0,patch/0.png\n1,pach/1.png\n2,\n")
    lesion_study("data.mask.patch=own", "data.val_fraction=0")
    assert "line 3: " in caplog.text and "1.png does not exist" in caplog.text


def test_another_table_must_have_the_classes_of_the_training():
    write_lesions()
    study = lesion_study()
    for mask in ("mask", {"spot": "spot"}):
        with pytest.raises(Error, match="a map with the classes spot, patch"):
            study.task.for_table(study.spec.data.model_copy(update={"mask": mask}), None)


@pytest.mark.parametrize(("shift", "places"), [(0, [8]), (0.5, range(5, 12)), (1, range(1, 16))])
def test_a_label_lies_off_the_centre_of_its_crop_by_the_shift(shift, places):
    shares = np.linspace(0, 0.999, 200)[:, None]
    starts = {crop_start([100], [16], share, np.array([50]), shift)[0] for share in shares}
    assert sorted(50 - start for start in starts) == list(places)


def test_the_labelled_voxels_of_every_class_choose_the_window_of_a_ct():
    values = np.full((20, 20, 20), -1000, np.int16)
    values[2:18, 2:18, 2:18], values[4:8, 4:8, 4:8], values[10:14, 4:8, 4:8] = 20, 100, 200
    for name, array in {"ct": values, "a": values == 100, "b": values == 200}.items():
        nibabel.save(nibabel.Nifti1Image(array.astype(np.int16), np.eye(4)), f"{name}0.nii")
    write_lesions()
    Path("lesions.csv").write_text("id\n0\n")
    given = "data.image=ct{id}.nii", "data.mask={a: 'a{id}.nii', b: 'b{id}.nii'}"
    study = lesion_study(*given, "data.intensity=ct", "data.val_fraction=0")
    assert study.preprocessing.intensity.limits == (100, 200)
    assert np.array_equal(labels_of(study, 0)[1], values.T == 200)
