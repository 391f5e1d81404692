"""A mask that can be read in two ways takes the only reading that fits, or stops."""

import json
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import tifffile
from numpy.testing import assert_array_equal

from gigatrain.errors import Error
from gigatrain.images.formats import read_pyramid
from gigatrain.images.levels.orientation import check_turned_alike
from gigatrain.images.masks.background import given_mask
from gigatrain.images.masks.options import MaskOptions
from tests.support.annotations import feature, halo, square
from tests.support.formats import write_turned
from tests.support.masks import classes_of, picture, png
from tests.support.slides import noise, write_nifti

STORED = np.zeros((12, 40), np.uint8)
STORED[2:5, 25:35] = 1


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tagged(tag, orientation="auto"):
    """A picture that is its own mask, and its pixels as Pillow shows them."""
    path = write_turned(Path(f"{tag}.png"), PIL.Image.fromarray(STORED), tag)
    with PIL.Image.open(path) as opened:
        return read_pyramid(path, orientation), np.asarray(PIL.ImageOps.exif_transpose(opened))


def outlines(*corners):
    Path("drawn").write_text(json.dumps([feature([square(*box)], "1") for box in corners]))
    return "drawn"


def outline_of(mask):
    (top, left), (bottom, right) = np.argwhere(mask)[[0, -1]].tolist()
    return outlines((left, top, right + 1, bottom + 1))


@pytest.mark.parametrize("tag", [5, 6, 7, 8])
def test_a_mask_that_fits_a_turned_picture_one_way_follows_it(tag):
    image, shown = tagged(tag)
    for drawn_on in shown, STORED:
        assert_array_equal(classes_of(png("m.png", drawn_on), image), shown)
        assert_array_equal(given_mask(Path("m.png"), image, MaskOptions.new()), shown)
    assert_array_equal(classes_of(outline_of(STORED), image), shown)


@pytest.mark.parametrize("write", [outline_of, lambda mask: png("m.png", mask)])
@pytest.mark.parametrize("tag", [2, 3, 4])
def test_a_mask_that_fits_a_turned_picture_both_ways_needs_the_key(tag, write):
    image, shown = tagged(tag)
    with pytest.raises(Error, match=r"in two ways.*data\.orientation to exif"):
        classes_of(write(shown), image)
    assert_array_equal(classes_of(write(shown), tagged(tag, "exif")[0]), shown)
    assert_array_equal(classes_of(write(STORED), tagged(tag, "stored")[0]), STORED)


def test_a_mask_with_its_pictures_tag_or_without_labels_is_not_in_doubt():
    image, shown = tagged(3)
    assert_array_equal(classes_of("3.png", image), shown)
    assert not classes_of(png("empty.png", 0 * STORED), image).any()


def test_channels_and_targets_with_other_tags_need_the_key():
    with pytest.raises(Error, match=r"3\.png and 1\.png have different EXIF.*data\.orientation"):
        check_turned_alike(tagged(3)[0], tagged(1)[0])
    check_turned_alike(tagged(3, "exif")[0], tagged(1, "exif")[0])
    image, shown = tagged(6)
    check_turned_alike(image, read_pyramid(Path(png("upright.png", shown)), "auto"))


def test_a_pyramid_keeps_its_levels_whatever_its_tag():
    with tifffile.TiffWriter("slide.tif") as file:
        for side in 64, 32:
            tags = [("Orientation", "H", 1, 3, True)]
            file.write(noise(side, side), tile=(16, 16), extratags=tags, subfiletype=side == 32)
    slide = read_pyramid(Path("slide.tif"), "auto")
    assert len(slide.levels) == 2
    assert_array_equal(slide.levels[0][0], noise(64, 64))
    assert_array_equal(
        read_pyramid(Path("slide.tif"), "exif").levels[0][0], noise(64, 64)[::-1, ::-1]
    )


ORGAN = noise(6, 7, 8) % 2
MOVED = nibabel.affines.from_matvec(np.eye(3), (40, 0, 0))
HALF_TURN = nibabel.affines.from_matvec(np.diag([-1, -1, 1]), (5, 6, 0))  # the same box


def two_affines(name, qform):
    image = nibabel.Nifti1Image(ORGAN, np.eye(4))
    image.set_qform(qform, "scanner")
    image.to_filename(name)
    return Path(name)


@pytest.mark.parametrize("affine", [np.eye(4), MOVED])
def test_a_mask_on_either_affine_of_a_registered_volume(affine):
    image = read_pyramid(two_affines("i.nii", MOVED), "auto")
    assert_array_equal(classes_of(write_nifti(Path("m.nii"), ORGAN, affine), image), ORGAN.T)


def test_a_mask_that_fits_both_affines_needs_the_key_unless_it_has_both_too():
    path, mask = two_affines("i.nii", HALF_TURN), write_nifti(Path("m.nii"), ORGAN, HALF_TURN)
    assert_array_equal(classes_of(path, read_pyramid(path, "auto")), ORGAN.T)
    with pytest.raises(Error, match=r"m\.nii fits i\.nii in two ways.*data\.orientation to sform"):
        classes_of(mask, read_pyramid(path, "auto"))
    image = read_pyramid(path, "qform")
    assert_array_equal(classes_of(mask, image), image.view(None)[0])
    assert_array_equal(classes_of(mask, read_pyramid(path, "stored")), ORGAN[::-1, ::-1].T)


def scanned():
    return replace(picture(), bounds=(4, 6))


@pytest.mark.parametrize("dialect", ["GeoJSON", "HALO"])
def test_outlines_that_fit_from_both_origins_need_the_key(dialect):
    corners = square(5, 5, 8, 8)
    texts = {"GeoJSON": json.dumps(feature([corners])), "HALO": halo(("Polygon", 0, corners))}
    Path("drawn").write_text(texts[dialect])
    with pytest.raises(Error, match=r"data\.annotation_origin to bounds"):
        classes_of("drawn", scanned(), {"a": 1})
    for options, corner in (
        (MaskOptions.new(origin="bounds"), (9, 11)),
        (MaskOptions.new(origin="image"), (5, 5)),
        (MaskOptions(version=1), (9, 11)),
    ):
        found = classes_of("drawn", scanned(), {"a": 1}, options)
        assert found.sum() == 9 and tuple(np.argwhere(found)[0]) == corner


def test_one_outline_that_fits_from_one_origin_only_settles_it():
    either = [(8, 8, 9, 9)] * 20
    assert classes_of(outlines((0, 0, 3, 3), *either), scanned())[4:7, 6:9].all()
    assert classes_of(outlines((15, 5, 18, 8), *either), scanned())[5:8, 15:18].all()


def test_a_stray_outline_is_left_out_and_many_are_refused(caplog):
    inside, outside = (0, 0, 3, 3), (30, 0, 33, 3)
    assert classes_of(outlines(outside, *[inside] * 9), picture()).sum() == 9
    with pytest.raises(Error, match=r"drawn has 1 of its 2 areas outside image\.png"):
        classes_of(outlines(outside, inside), picture())
    assert "drawn has areas outside image.png, which are left out: 1." in caplog.text


def test_a_large_outline_from_a_finer_level_is_refused_and_a_frame_is_not():
    for boxes in [(2, 2, 90, 90)], [(30, 0, 90, 60), *[(0, 0, 3, 3)] * 10]:
        with pytest.raises(Error, match="drawn has most of what it outlines outside"):
            classes_of(outlines(*boxes), picture())
    assert classes_of(outlines((-50, -50, 60, 60)), picture()).all()
