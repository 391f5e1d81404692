"""A study's labels mean the same in every mask, and none is lost."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gigatrain.config.files import load_config
from gigatrain.data.inputs import PreparedImage, open_case
from gigatrain.distributed.job import Job
from gigatrain.errors import Error
from gigatrain.images.storage.arrays import InMemory
from gigatrain.tasks.prediction import Inference, Prediction, Result
from gigatrain.train.opening import open_study
from tests.support.annotations import feature, square
from tests.support.masks import NAMED, ORGANS, SWAPPED, classes_of, png, slicer
from tests.support.slides import noise

TRUTH = noise(20, 20) % 3
BLACK, RED, GREEN, BLUE = [0, 0, 0], [255, 0, 0], [0, 255, 0], [0, 0, 255]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def study_of(*masks, **data):
    rows = ["image,mask,split"]
    for k, mask in enumerate(masks):
        if str(mask).endswith("nrrd"):
            image = slicer(f"{k}.nrrd", noise(*ORGANS.shape, seed=k))
        else:
            image = png(f"{k}.png", noise(20, 20, seed=k))
        rows.append(f"{image},{mask},{'val' if k else 'train'}")
    Path("t.csv").write_text("\n".join(rows))
    settings = {"task": "segmentation", "data": {"table": "t.csv", **data}}
    Path("c.yaml").write_text(json.dumps(settings))
    return open_study(load_config(Path("c.yaml")), Job())


def as_read_by(study, mask):
    """The classes of a mask that the study has not seen, as `evaluate` reads one."""
    image, task = study.dataset.image(study.dataset.cases[0]), study.task
    return classes_of(mask, image, task.numbers, study.preprocessing.masks, task.classes)


def test_white_is_ignored_beside_class_numbers_and_must_be_explained_beside_greys():
    numbered, grey = (png(f"m{v}.png", np.array([0, v, 255])[TRUTH]) for v in (1, 128))
    assert study_of(numbered).task.numbers == {"1": 1, "255": 255}
    with pytest.raises(Error, match=r"128 and 255.*data\.labels"):
        study_of(grey)
    assert_array_equal(as_read_by(study_of(grey, labels={"128": "a", "255": "b"}), grey), TRUTH)


def test_palettes_that_swap_their_colours_stop_a_study_and_are_read_rightly_in_a_test_set():
    first = png("a.png", TRUTH, BLACK + RED + GREEN)
    swapped = png("b.png", np.array([0, 2, 1])[TRUTH], BLACK + GREEN + RED)
    for labels in None, {"1": "a", "2": "b"}:
        with pytest.raises(Error, match=r"colour #00ff00 has the value 2 in .*a\.png and 1 in"):
            study_of(first, swapped, labels=labels)
    study = study_of(first)
    assert study.task.classes == ["background", "1", "2"]
    for mask in first, swapped, png("plain.png", TRUTH):
        assert_array_equal(as_read_by(study, mask), TRUTH)


def dice_of_truth(study, mask, **data):
    """Each class's Dice of `TRUTH` against a mask, as `evaluate` reads it with these keys."""
    case, spec = study.dataset.cases[0], study.spec
    case = replace(case, images=(replace(case.only_image, mask=Path(mask)),))
    task = study.task.for_table(spec.data.model_copy(update=data), spec.translation)
    images = [PreparedImage.of(one, study.preprocessing) for one in open_case(case, "auto")]
    result = Result(Prediction("", image=InMemory(TRUTH[None])))
    return task.scorer(case, images)(result, Inference()).metrics()["dice"].tolist()


def test_a_test_mask_whose_values_are_swapped_is_refused_until_data_labels_explains_it():
    first = png("a.png", TRUTH, BLACK + RED + GREEN)
    swapped = png("b.png", np.array([0, 2, 1])[TRUTH], BLACK + GREEN + RED)
    study = study_of(first, labels={"1": "a", "2": "b"})
    assert dice_of_truth(study, first) == [1, 1]
    with pytest.raises(Error, match=r"value 2 in the training masks and 1 in b\.png"):
        dice_of_truth(study, swapped)
    for labels in {"2": "a", "1": "b"}, {"#ff0000": "a", "#00ff00": "b"}:
        assert dice_of_truth(study, swapped, labels=labels) == [1, 1]
    study = study_of(slicer("a.seg.nrrd", ORGANS, NAMED), labels={"1": "organ", "2": "lesion"})
    with pytest.raises(Error, match="name cyst has the value 2 in the training masks"):
        dice_of_truth(study, slicer("b.seg.nrrd", SWAPPED, [("cyst", 0, 1), ("liver", 0, 2)]))


@pytest.mark.parametrize(("paint", "ground"), [("ffffff", "000000"), ("ff0000", "ffffff")])
def test_a_palette_whose_background_may_come_second_must_be_explained(paint, ground):
    mask = png("a.png", 1 - TRUTH % 2, list(bytes.fromhex(paint + ground)))
    with pytest.raises(Error, match=rf"value 0 is #{paint} and 1 is #{ground}.*data\.labels"):
        study_of(mask)
    study = study_of(mask, labels={f"#{paint}": "lesion", f"#{ground}": "background"})
    assert_array_equal(as_read_by(study, mask), TRUTH % 2)


@pytest.mark.parametrize("form", ["palette", "RGB"])
def test_two_colours_become_one_class_only_if_data_labels_says_so(form):
    mask = TRUTH % 2
    if form == "palette":
        value, masks = "1", [png("a.png", mask, BLACK + RED), png("b.png", mask, BLACK + BLUE)]
    else:
        value, colours = "255", {"a.png": RED, "b.png": [255] * 3}
        masks = [png(name, mask[..., None] * np.uint8(rgb)) for name, rgb in colours.items()]
    with pytest.raises(Error, match=f"value {value} has the colour #ff0000 in .*a.png and #"):
        study_of(*masks)
    assert_array_equal(as_read_by(study_of(*masks, labels={value: "a"}), "b.png"), mask)


def test_a_palette_with_one_colour_for_all_is_read_by_its_indices():
    mask = png("a.png", TRUTH, BLACK * 3)
    assert_array_equal(as_read_by(study_of(mask), mask), TRUTH)


def test_segments_beside_a_plain_mask_must_agree_on_their_values():
    named, plain = slicer("a.seg.nrrd", ORGANS, NAMED), slicer("plain.nrrd", ORGANS)
    swapped = slicer("b.seg.nrrd", SWAPPED, [("cyst", 0, 1), ("liver", 0, 2)])
    for labels in None, {"1": "organ", "2": "lesion"}:
        with pytest.raises(Error, match=r"name cyst has the value 2 in .*data\.labels"):
            study_of(named, plain, swapped, labels=labels)
    for study in (
        study_of(named, plain),
        study_of(named, plain, swapped, labels={"1": "liver", "2": "cyst"}),
    ):
        for mask in named, plain, swapped:
            assert_array_equal(as_read_by(study, mask), ORGANS)


def outlines(name, *labels):
    Path(name).write_text(json.dumps([feature([square(0, 0, 9, 9)], label) for label in labels]))
    return name


def test_names_beside_values_must_be_matched():
    plain = png("plain.png", TRUTH % 2)
    with pytest.raises(Error, match=r"name 'tumour', and .*plain\.png has the value 1"):
        study_of(outlines("a.json", "tumour"), plain)
    assert study_of(outlines("a.json", "1"), plain).task.classes == ["background", "1"]


def test_two_spellings_of_a_name_are_one_class():
    task = study_of(outlines("a.json", "Tumour"), outlines("b.json", "tumour")).task
    assert len(task.classes) == 2 and task.numbers == {"Tumour": 1, "tumour": 1}


def test_a_class_that_is_wholly_covered_stops_a_study():
    layers = slicer("m.seg.nrrd", np.uint8([ORGANS > 0] * 2), [("liver", 0, 1), ("copy", 1, 1)])
    (organs := Path("organs_nrrd")).mkdir()
    for name, voxels in ("liver", ORGANS > 0), ("rest", ORGANS == 1), ("cyst", ORGANS == 2):
        slicer(str(organs / f"{name}.nrrd"), np.uint8(voxels))
    for mask in outlines("a.json", "liver", "copy"), layers, organs:
        with pytest.raises(Error, match=r"cover all of 'liver'.*data\.labels"):
            study_of(mask)


def test_a_class_that_resampling_loses_is_still_a_class():
    mask = np.ones((20, 20))
    mask[0, 0] = 2
    study = study_of(png("m.png", mask), source_mpp=1, mpp=4)
    assert study.task.classes == ["background", "1", "2"]
