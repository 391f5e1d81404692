"""Views in 2D and 3D: their values, their blank regions, and the way back to the file's grid."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from gigatrain.images.formats import read_pyramid
from gigatrain.images.reading import reader
from gigatrain.images.storage.arrays import InMemory, OnDisk
from gigatrain.images.views.spatial import Resampled, Warped
from tests.support.slides import noise, write_nifti, write_slide
from tests.support.views import (
    BLANK,
    EXTENTS,
    VIEWS,
    matrix,
    regions,
)


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("name", VIEWS)
def test_a_pixel_never_depends_on_the_region(name, rank, monkeypatch):
    image = VIEWS[name](rank)
    whole = image[:]
    monkeypatch.setattr(reader, "_DECODED", 20000)
    monkeypatch.setattr(reader, "_WORKSPACE", 50000)
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(image.__getitem__, regions(image)))
    for region, part in zip(regions(image), parts, strict=True):
        assert_array_equal(part, whole[region], strict=True)


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("name", BLANK)
def test_what_is_called_blank_is_the_constant(name, rank):
    image = BLANK[name](rank)
    starts = [np.arange(0, size - 5, 3) for size in image.shape[1:]]
    blank, whole = image._blank([(at, at + 5) for at in starts]), image[:]
    assert 0.2 < blank.mean() < 1
    for index in np.argwhere(blank):
        assert (whole[:, *(slice(3 * i, 3 * i + 5) for i in index)] == 255).all()


@pytest.mark.parametrize("rank", [2, 3])
def test_a_warp_agrees_with_scipy(rank):
    values, centre = noise(1, *EXTENTS[rank]).astype(float), (np.array(EXTENTS[rank]) - 1) / 2
    offset = centre - matrix(rank) @ centre
    theirs = ndimage.affine_transform(
        values[0], matrix(rank), offset, order=1, mode="grid-constant", cval=9
    )
    assert_allclose(Warped(InMemory(values), matrix(rank), False, 9)[0], theirs, atol=0.6)
    labels = values.astype(np.uint8) // 128 * 2
    assert set(np.unique(Warped(InMemory(labels), matrix(rank), True, 255)[:])) == {0, 2, 255}
    assert_array_equal(Warped(InMemory(labels), np.eye(rank), True, 255)[:], labels)


def test_shrinking_averages_images_and_picks_labels():
    stripes = InMemory(np.tile(np.uint8([0, 2]), (1, 4, 4, 4)))
    assert (Resampled(stripes, (2, 2, 4), (2, 2, 2))[:] == 1).all()
    assert (Resampled(stripes, (2, 2, 4), (2, 2, 2), nearest=True)[:] == 2).all()


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_any_orientation_has_one_view_and_a_way_back(order, tmp_path):
    values, affine = noise(9, 12, 14), np.diag([1.0, 2, 3, 1])
    plain = read_pyramid(write_nifti(tmp_path / "plain.nii", values, affine))
    turned, affine = values.transpose(order)[::-1], affine[:, [*order, 3]] * (-1, 1, 1, 1)
    pyramid = read_pyramid(write_nifti(tmp_path / "turned.nii", turned, affine))
    for spacing in (None, (1, 1, 0.5), (4, 1.3, 2.2)):
        view = pyramid.view(spacing)
        assert_array_equal(view[:], plain.view(spacing)[:])
        assert view.spacing == pytest.approx(spacing or (3, 2, 1))
        back = pyramid.restore(view, spacing, labels=False)
        assert (back.shape[1:], back.spacing) == (turned.shape, pyramid.spacing)
    assert_array_equal(pyramid.restore(pyramid.view(None), None, labels=False)[0], turned)
    finer = InMemory(pyramid.view(None)[:].repeat(3, 1).repeat(2, 2))
    assert_array_equal(pyramid.restore(finer, (1, 1, 1), labels=True)[0], turned)


def test_a_slide_is_restored_to_level_zero(tmp_path):
    picture = noise(20, 25).repeat(4, 0).repeat(4, 1)
    pyramid = read_pyramid(write_slide(tmp_path / "a.tiff", picture, 0.5, (1, 2)))
    spacing = (0.002, 0.002)
    assert_array_equal(pyramid.restore(pyramid.view(spacing), spacing, True)[0], picture)


@pytest.mark.parametrize("shape", [(2, 50, 9000), (2, 9, 40, 300), (1, 30, 30)])
def test_on_disk_is_an_array_with_no_name(shape, tmp_path):
    image, values = OnDisk(shape, np.float32, None, tmp_path), np.zeros(shape, np.float32)
    for seed, index in enumerate(regions(image)[:-1]):
        values[index] = noise(*values[index].shape, seed=seed)
        region = tuple(s.indices(size)[:2] for s, size in zip(index[1:], shape[1:], strict=True))
        image.write(region, values[index])
    for index in regions(image):
        assert_array_equal(image[index], values[index])
    assert not list(tmp_path.iterdir())


def test_on_disk_stays_out_of_memory(tmp_path):
    image, tile = OnDisk((1, 40000, 40000), np.uint8, None, tmp_path), noise(1, 250, 8000)
    before = psutil.Process().memory_info().rss
    for y in range(0, 40000, 1000):
        image.write(((y, y + 250), (y // 2, y // 2 + 8000)), tile)
        assert image[0, y + 9, y // 2 + 5] == tile[0, 9, 5]
    assert psutil.Process().memory_info().rss - before < 10 * tile.nbytes
