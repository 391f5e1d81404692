"""Markers go and all of the breast stays, and `check` shows what the network sees."""

from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from gigatrain.data.mammograms import without_markers
from gigatrain.images.masks.background import Detector
from gigatrain.images.opening import open_pyramid
from gigatrain.store.run import Run
from tests.support.files import write_xray

Y, X = np.mgrid[:800, :800]
RADIUS = np.hypot((Y - 330) / 1.1, X - 100)
BREAST = (RADIUS < 300) & (X >= 100)
LABEL = np.s_[24:120, 440:520]


def film(join):
    """A padded film whose breast fades towards the skin, with a label and what joins the two."""
    values = np.where(BREAST, (300 + 25 * (300 - RADIUS)).clip(0, 3000), 0)
    if join == "fog":
        values[:, 100:600] = values[:, 100:600].clip(250)
    if join == "edge":
        values[:24, 100:600] = 3500
    if join == "skin":
        values[60:120, 300:440] = values[60:120, 300:440].clip(330)
    values[LABEL] = 4000
    return values


def kept(values, path, version=2):
    write_xray(path, values)
    return without_markers(Detector("air"), open_pyramid(path), version).repeat(8, 0).repeat(8, 1)


@pytest.mark.parametrize("join", ["fog", "edge", "skin"])
def test_a_label_that_is_joined_to_the_breast_goes(join, tmp_path):
    mask = kept(film(join), tmp_path / "a.dcm")
    assert mask[BREAST].all() and not mask[LABEL].any()
    assert kept(film(join), tmp_path / "b.dcm", version=1)[LABEL].all()


@pytest.mark.parametrize("fat", [200, 300, 600])
def test_dense_islands_in_a_dark_breast_stay(fat, tmp_path):
    values = fat * BREAST
    values[200:400, 100:220] = values[300:340, 300:340] = values[500:510, 200:210] = 4000
    assert kept(values, tmp_path / "a.dcm")[BREAST].all()


@pytest.mark.parametrize("step", [1, -1])
def test_a_fold_of_skin_at_the_chest_wall_stays(step, tmp_path):
    values = film("fog")
    values[640:720, 100:116] = values[720:, 100:170] = 3500
    assert kept(values[:, ::step], tmp_path / "a.dcm")[:, ::step][640:, 100:116].all()


def test_check_draws_each_breast_at_its_side_and_a_new_run_has_the_new_rule(cohort):
    for name, step in (("left", 1), ("right", -1)):
        write_xray(Path(f"{name}.dcm"), film("fog")[::4, ::4][:, ::step])
    Path("b.csv").write_text("image,label,split\nleft.dcm,a,train\nright.dcm,b,train\n")
    keys = "cohort.yaml data=b.csv data.val_fraction=0 data.side=left data.background=skip"
    out = cohort(f"check {keys} data.markers=remove")
    assert "Mirrored to put the breast at the left: 1 of 2 images" in out
    sheet = np.asarray(PIL.Image.open("checks/cohort/thumbnails-1.png"), float)
    first, second = sheet[32:232, 12:212], sheet[32:232, 280:480]
    assert first[:, :100].mean() > 2 * first[:, 100:].mean()
    assert abs(first - second).mean() < 2

    cohort(f"fit {keys} data.markers=remove")
    new = Run(Path("runs/cohort")).card.preprocessing
    earlier = type(new).model_validate(new.model_dump(exclude={"markers_version"}))
    assert (new.markers_version, earlier.markers_version) == (2, 1)
    assert "markers_version" in new.pixel_settings().keys() - earlier.pixel_settings().keys()
