"""Specks and dust are no tissue, and small or faint tissue is no speck."""

import numpy as np
import pytest

from gigatrain.images.masks.background import Detector
from gigatrain.images.negligible import negligible
from gigatrain.images.opening import open_pyramid
from tests.support.slides import write_slide

STAIN, DUST, PALE = (200, 140, 190), (90, 90, 92), (234, 229, 238)


def section():
    picture = np.full((800, 1000, 3), 242, np.uint8)
    picture[40:400, 40:300] = STAIN
    return picture


def scatter(picture, colour, step):
    """Put squares of one mask cell on the right half, and return their cells."""
    for y in range(16, 780, step):
        for x in range(504, 980, step):
            picture[y : y + 8, x : x + 8] = colour
    return np.s_[2 : 780 // 8 : step // 8, 63 : 980 // 8 : step // 8]


def found(tmp_path, picture, mpp=1, version=3):
    path = write_slide(tmp_path / f"{mpp}.tiff", picture, mpp)
    return Detector("glass", version).find(open_pyramid(path))


@pytest.mark.parametrize(("colour", "step"), [(DUST, 96), (STAIN, 320)], ids=["dust", "stained"])
@pytest.mark.parametrize("mpp", [1, None])
def test_specks_go_and_earlier_detectors_keep_them(colour, step, mpp, tmp_path):
    specks = scatter(picture := section(), colour, step)
    mask = found(tmp_path, picture, mpp)
    assert mask[5:50, 5:37].all() and not mask[:, 50:].any()
    assert found(tmp_path, picture, mpp, version=2)[specks].all()


def test_a_cluster_of_a_few_cells_stays(tmp_path):
    picture = section()
    picture[400:416, 704:720] = STAIN
    assert found(tmp_path, picture)[50:52, 88:90].all()


def test_the_cells_of_a_smear_stay(tmp_path):
    cells = scatter(picture := section(), STAIN, 96)
    assert found(tmp_path, picture)[cells].all()


@pytest.mark.parametrize(
    "where", [np.s_[80:720, 704:712], np.s_[400:480, 704:784]], ids=["thin", "fragment"]
)
def test_pale_tissue_stays_beside_a_dark_section(where, tmp_path):
    picture = section()
    picture[where] = PALE
    assert found(tmp_path, picture).repeat(8, 0).repeat(8, 1)[where].all()


def test_fat_stays_though_only_the_corners_of_its_cells_show(tmp_path):
    corners = scatter(picture := section(), PALE, 48)
    assert found(tmp_path, picture)[corners].all()


def test_a_speck_is_small_in_millimetres(tmp_path):
    picture = section()
    picture[400:440, 704:744] = PALE
    assert not found(tmp_path, picture, mpp=0.5)[52, 90]
    assert found(tmp_path, picture, mpp=4)[52, 90]


def test_a_slide_with_only_dust_is_named(tmp_path, caplog):
    scatter(picture := np.full((800, 1000, 3), 242, np.uint8), DUST, 96)
    assert found(tmp_path, picture) is None and "looks blank" in caplog.text


def test_the_least_go_first_and_equal_ones_together():
    amounts = np.array([3, 1, 3, 0, 2, 91])
    assert negligible(amounts, amounts < 50, 0.07).tolist() == [0, 1, 0, 1, 1, 0]
    assert negligible(amounts, amounts == 3, 0.07).tolist() == [1, 0, 1, 0, 0, 0]
