"""Background detection keeps all that may matter."""

import numpy as np
import PIL.Image
import pytest
from numpy.testing import assert_array_equal

import gigatrain
from gigatrain.images.masks.background import Detector
from gigatrain.images.opening import open_pyramid, without_background
from gigatrain.images.storage.arrays import InMemory
from tests.support.slides import noise, sample, write_dicom, write_nifti, write_slide


def glass(level=242):
    return (level - 2 + noise(800, 1000, 3) % 5).astype(np.uint8)


def opened(tmp_path, picture, **options):
    path = write_slide(tmp_path / "slide.tiff", picture, factors=(1, 4))
    return np.moveaxis(gigatrain.open(path, **{"background": "auto"} | options)[:], 0, -1)


@pytest.mark.parametrize(
    ("where", "colour"),
    [(np.s_[100:700, 501:504], (200, 140, 190)), (np.s_[20:780, 300:980], (234, 229, 238))],
    ids=["thin biopsy", "pale tissue"],
)
def test_tissue_is_kept_and_glass_turns_white(where, colour, tmp_path):
    picture = glass()
    picture[where] = colour
    found = opened(tmp_path, picture)
    assert_array_equal(found[where], picture[where])
    assert (found[:, :200] == 255).all()


def test_white_padding_does_not_make_glass_look_stained(tmp_path):
    picture = glass(235)
    picture[:, 500:], picture[100:200, 300:400] = 255, (200, 140, 190)
    assert (opened(tmp_path, picture)[400:] == 255).all()


def test_holes_in_tissue_are_kept(tmp_path):
    picture = glass()
    picture[100:700, 100:700] = 200, 140, 190
    picture[150:650, 150:650] = 242
    assert (opened(tmp_path, picture)[150:650, 150:650] == 242).all()


def test_an_all_tissue_crop_is_kept(tmp_path):
    crop = gigatrain.open(sample("wsi/CMU-1-Small-Region.svs"))[:, 1900:2400, 1000:1400].transpose(
        1, 2, 0
    )
    assert_array_equal(opened(tmp_path, crop), crop)


def test_a_real_slide_keeps_every_stained_pixel():
    path = sample("wsi/CMU-1-Small-Region.svs")
    before, after = gigatrain.open(path)[:], gigatrain.open(path, background="auto")[:]
    removed = (before != after).any(0)
    assert 0.3 < removed.mean() < 0.7
    assert (removed & (before.min(0) < 200)).sum() < 1e-3 * (before.min(0) < 200).sum()


def test_fluorescence_is_left_alone():
    path = sample("wsi/hamamatsu_dapi.ndpi")
    assert_array_equal(
        gigatrain.open(path, level=4, background="auto")[:], gigatrain.open(path, level=4)[:]
    )


def test_a_blank_slide_is_named_and_kept(tmp_path, caplog):
    assert_array_equal(opened(tmp_path, glass()), glass())
    assert "slide.tiff looks blank" in caplog.text


def test_air_round_a_body_turns_black_on_request(tmp_path):
    picture = 20 + noise(800, 1000, dtype=np.uint16) % 20
    picture[100:700, :500], picture[300:500, 100:300] = 3000, 25
    assert_array_equal(opened(tmp_path, picture)[..., 0], picture)
    found = opened(tmp_path, picture, background="skip")[..., 0]
    assert_array_equal(found[100:700, :500], picture[100:700, :500])
    assert not found[:, 600:].any()


@pytest.mark.parametrize("form", ["array", "png", "tiff"])
def test_the_users_mask_at_any_resolution(form, tmp_path):
    mask = np.zeros((80, 100), np.uint8)
    mask[10:30, 50:] = 1
    given = {"array": mask, "png": tmp_path / "mask.png", "tiff": tmp_path / "mask.tiff"}
    PIL.Image.fromarray(mask).save(given["png"])
    full = mask.repeat(10, 0).repeat(10, 1)
    write_slide(given["tiff"], full)
    expected = np.where(full[..., None], glass(), 255)
    assert_array_equal(opened(tmp_path, glass(), foreground=given[form]), expected)


@pytest.mark.parametrize(
    ("mask", "cause"),
    [(np.ones((100, 80)), "100×80.*800×1000"), (np.zeros((8, 10)), "zero everywhere")],
)
def test_a_mask_that_cannot_be_meant(mask, cause, tmp_path):
    with pytest.raises(gigatrain.Error, match=cause):
        opened(tmp_path, glass(), foreground=mask)


def test_air_is_found_in_either_polarity(tmp_path):
    picture = 20 + noise(200, 300, dtype=np.uint16) % 20
    picture[50:150, :100] = 3000
    inverse = {"BitsStored": 12, "PhotometricInterpretation": "MONOCHROME1"}
    two = write_dicom(tmp_path / "2", picture, BitsStored=12)
    one = write_dicom(tmp_path / "1", 4095 - picture, **inverse)
    a, b = (gigatrain.open(path, background="skip").normalized(0, 1)[0] for path in (one, two))
    assert_array_equal(a, b)
    assert not a[:, 150:].any() and a[50:150, :100].min() > 0.7


@pytest.mark.parametrize("spacing", [None, (2, 1.5, 2)])
def test_a_body_keeps_its_lungs_and_its_labels_in_any_orientation(spacing, tmp_path):
    values = np.full((170, 120, 20), -1000, np.int16)
    values[4:110, 4:116], values[12:102, 12:108] = 40, -990  # open at both ends
    pyramid = open_pyramid(write_nifti(tmp_path / "a.nii", values, np.diag([-1, 1, 1, 1])))
    image = pyramid.view(spacing)
    found, before = without_background(image, pyramid, Detector("air"), None), image[:]
    assert 0.5 < found._foreground_share < 0.9
    assert_array_equal(found[:], before)
    corner = [(np.array([0]), np.array([3]))] * 3
    for label, blank in ((255, True), (1, False)):
        labels = np.zeros(image.shape, np.uint8)
        labels[0, 2, 2, 2] = label
        kept = without_background(image, pyramid, Detector("air"), None, InMemory(labels))
        assert kept._blank(corner).item() == blank


def test_outlines_are_kept_without_being_read(tmp_path):
    class Outlines:
        def _coarse_foreground(self, shape):
            return np.indices(shape)[0] == 0

    picture = glass()
    picture[400:500, 400:500] = 200, 140, 190
    pyramid = open_pyramid(write_slide(tmp_path / "a.tiff", picture))
    found = without_background(pyramid.view(None), pyramid, Detector("glass"), None, Outlines())
    assert_array_equal(found[0, :8], picture[:8, :, 0])
    assert (found[:, 100:300] == 255).all()


def marked(colour, width=None):
    """Tissue with a lumen, inside a frame of this width or else a ring with soft edges."""
    picture = glass()
    picture[330:470, 430:570], picture[360:440, 460:540] = (200, 140, 190), 242
    if width:
        picture[:width] = picture[-width:] = picture[:, :width] = picture[:, -width:] = colour
        return picture
    y, x = np.ogrid[-400:400, -500:500]
    ink = np.clip((25 - abs(np.hypot(y, x) - 340)) / 12, 0, 1)[..., None]
    return (picture * (1 - ink) + ink * colour).astype(np.uint8)


MARKS = {
    "frame": (0, 24),
    "wide frame": (0, 180),
    "black pen": ((45, 45, 50),),
    "green pen": ((40, 130, 100),),
    "blue pen": ((35, 60, 160),),
    "red pen": ((205, 50, 65),),
}


@pytest.mark.parametrize("mark", MARKS.values(), ids=MARKS)
def test_glass_inside_a_frame_or_a_pen_ring_is_skipped(mark, tmp_path):
    picture = marked(*mark)
    found = opened(tmp_path, picture)
    assert (found[280:520, 280:390] == 255).all()
    assert_array_equal(found[330:470, 430:570], picture[330:470, 430:570])
    assert_array_equal(found[picture.min(2) < 200], picture[picture.min(2) < 200])


@pytest.mark.parametrize("mark", ["frame", "green pen"])
def test_the_first_detector_still_keeps_all_that_is_enclosed(mark, tmp_path):
    pyramid = open_pyramid(write_slide(tmp_path / "a.tiff", marked(*MARKS[mark])))
    assert Detector("glass", 1).find(pyramid)[35:65, 35:90].all()


@pytest.mark.parametrize("name", ["CMU-1-Small-Region.svs", "qupath_export_ki67.ome.tif"])
def test_no_stain_of_a_real_slide_is_taken_for_a_pen(name):
    pyramid = open_pyramid(sample(f"wsi/{name}"))
    assert_array_equal(Detector("glass", 2).find(pyramid), Detector("glass", 1).find(pyramid))


def test_a_bright_grey_body_on_black_is_no_slide_in_a_frame(tmp_path):
    picture = np.zeros((400, 400, 3), np.uint8)
    picture[100:300, :150] = 230
    assert not opened(tmp_path, picture, background="skip")[:, 200:].any()
    assert_array_equal(opened(tmp_path, picture), picture)


@pytest.mark.parametrize("colour", [(200, 90, 30), (255, 170, 120), (210, 210, 210)])
def test_the_black_round_a_bright_picture_is_skipped(colour, tmp_path):
    """A fundus, an overexposed one, and an X-ray with three channels."""
    y, x = np.ogrid[-200:200, -260:260]
    inside = np.hypot(y, x) < 215
    picture = np.where(inside[..., None], colour, 4).astype(np.uint8)
    picture[190:220, 300:330] = 250
    PIL.Image.fromarray(picture).save(path := tmp_path / "a.png")
    found = np.moveaxis(gigatrain.open(path, background="skip")[:], 0, -1)
    assert_array_equal(found[inside], picture[inside])
    assert not found[:, :16].any()
    assert_array_equal(gigatrain.open(path, background="auto")[:], gigatrain.open(path)[:])


def test_a_slide_with_much_tissue_and_an_unscanned_part_still_has_glass(tmp_path):
    picture = glass()
    picture[:, :300], picture[:, 300:850] = 0, (200, 140, 190)
    assert (opened(tmp_path, picture, background="skip")[:, 900:] == 255).all()
