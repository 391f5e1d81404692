"""Real and made-up slides open with the right pixels, or are refused by name."""

import json
import multiprocessing
import os
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openslide
import psutil
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

import gigatrain
from gigatrain.images.formats import openslide as openslide_format
from gigatrain.images.formats import read_pyramid
from gigatrain.images.image import Turned
from tests.support.slides import noise, sample, write_slide

SLIDES = """CMU-1-Small-Region.svs hamamatsu_dapi.ndpi small.svs boxes.tiff cmu_ycbcr_bogus_mpp.tiff
cmu_webp.tiff grey_pyramid_lzw.tif qupath_export_ki67.ome.tif bfconvert_j2k.ome.tiff dicom_boxes
dicom_sm_image/sm_image.dcm""".split()
CMU = "wsi/CMU-1-Small-Region.svs"


@pytest.mark.parametrize("name", SLIDES)
def test_samples_have_their_reference_values(name):
    expected = json.loads(sample("expected.json").read_text())[f"wsi/{name}"]
    image = gigatrain.open(sample(f"wsi/{name}"))
    assert image.shape[1:] == tuple(expected["shape"]) and image.dtype == expected["dtype"]
    assert image[:].mean() == pytest.approx(expected["mean"], abs=0.5)
    assert len(read_pyramid(sample(f"wsi/{name}")).levels) == expected["levels"]
    mpp = expected.get("mpp") or expected.get("openslide", {}).get("mpp")
    if mpp and 0.1 < mpp < 10:
        assert image.spacing[1] * 1000 == pytest.approx(mpp, rel=1e-3)
    else:
        assert image.spacing is None


@pytest.mark.parametrize(
    ("name", "x", "y"), [(CMU, 900, 1000), ("wsi/aperio_j2k_ycbcr.svs", 5000, 4700)]
)
def test_stored_tiles_agree_with_openslide(name, x, y):
    theirs = np.array(openslide.OpenSlide(sample(name)).read_region((x, y), 0, (700, 600)))
    ours = gigatrain.open(sample(name))[:, y : y + 600, x : x + 700]
    assert_allclose(ours.transpose(1, 2, 0), theirs[..., :3], atol=1)


VIEWS = {
    "svs": lambda: gigatrain.open(sample(CMU)),
    "ndpi, stored level": lambda: gigatrain.open(sample("wsi/hamamatsu_dapi.ndpi"), level=2),
    "ndpi, made-up level": lambda: gigatrain.open(sample("wsi/hamamatsu_dapi.ndpi"), level=1),
    "openslide, uneven level": lambda: openslide_format.read(
        sample("wsi/aperio_j2k_ycbcr.svs")
    ).level(1),
    "shrunk": lambda: gigatrain.open(sample(CMU), mpp=1.37),
    "enlarged": lambda: gigatrain.open(sample("wsi/boxes.tiff"), source_mpp=1, mpp=0.3),
    "normalized": lambda: gigatrain.open(sample(CMU), mpp=2).normalized((0.1, 0.2, 0.3), 0.5),
    "turned": lambda: Turned(gigatrain.open(sample(CMU), mpp=2), (1, 0), (True, False)),
    "without background": lambda: gigatrain.open(sample(CMU), background="skip"),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_pixel_never_depends_on_the_region(name):
    image, generator = VIEWS[name](), np.random.default_rng(0)
    whole = image[:]
    regions = [
        (
            slice(None),
            *(
                slice(at, at + generator.integers(1, 600))
                for at in generator.integers(image.shape[1:])
            ),
        )
        for _ in range(12)
    ]
    copied = pickle.loads(pickle.dumps(image))
    with ThreadPoolExecutor(4) as pool:
        for region, part in zip(regions, pool.map(copied.__getitem__, regions), strict=True):
            assert_array_equal(part, whole[region])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_reading_after_fork(tmp_path):
    image = gigatrain.open(write_slide(tmp_path / "a.tiff", noise(300, 300, 3)))
    whole = image[:]
    with multiprocessing.get_context("fork").Pool(2) as pool:
        for part in pool.map(image.__getitem__, [np.s_[:]] * 8):
            assert_array_equal(part, whole)


@pytest.mark.parametrize(
    "index",
    [
        np.s_[0],
        np.s_[..., 5],
        np.s_[:, -20:, ::3],
        np.s_[::-1, 90:10:-7, 3],
        np.s_[:, 50:50],
        np.s_[:, 70:999],
    ],
)
def test_indexing_is_numpys(index, tmp_path):
    picture = noise(100, 130, 3)
    image = gigatrain.open(write_slide(tmp_path / "a.tiff", picture))
    assert_array_equal(image[index], picture.transpose(2, 0, 1)[index])


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((90, 70), {"rowsperstrip": 16, "compression": "lzw"}),
        ((3, 90, 70), {"tile": (32, 32), "photometric": "rgb", "planarconfig": "separate"}),
        ((5, 90, 70), {"tile": (32, 32), "ome": True, "metadata": {"axes": "CYX"}}),
        ((90, 70), {"byteorder": ">"}),
    ],
)
def test_depth_and_channels_survive(shape, options, tmp_path):
    values = noise(*shape, dtype=np.uint16)
    tifffile.imwrite(tmp_path / "deep", values, **options)
    assert_array_equal(gigatrain.open(tmp_path / "deep")[:], values.reshape(-1, 90, 70))


def test_what_was_not_scanned_is_white(tmp_path):
    tiles = iter([np.zeros((64, 64, 3), np.uint8), None])
    tifffile.imwrite(tmp_path / "a.tiff", tiles, shape=(64, 128, 3), dtype="uint8", tile=(64, 64))
    for pyramid in (read_pyramid(tmp_path / "a.tiff"), openslide_format.read(tmp_path / "a.tiff")):
        assert pyramid.level(0)[:, 0, 63:65].tolist() == [[0, 255]] * 3


def test_different_pyramids_read_alike_at_one_mpp(tmp_path):
    picture = gigatrain.open(sample(CMU))[:, 1000:1803, 700:1501].transpose(1, 2, 0)
    a, b = (
        gigatrain.open(write_slide(tmp_path / f"{factors}.tiff", picture, 0.25, factors), mpp=0.5)
        for factors in ((1, 2, 4), (1, 4, 16))
    )
    assert a.shape == b.shape == (3, 401, 400) and a.spacing == pytest.approx((0.0005, 0.0005))
    assert_allclose(a[:], b[:], atol=1)


@pytest.mark.parametrize(
    ("name", "claim"),
    [
        ("boxes.tiff", "352.8"),
        ("cmu_webp.tiff", "0.00499"),
        ("bfconvert_j2k.ome.tiff", "does not give"),
    ],
)
def test_an_absent_or_absurd_mpp_is_never_guessed(name, claim):
    with pytest.raises(gigatrain.Error, match=f"{name}.*{claim}.*source_mpp"):
        gigatrain.open(sample(f"wsi/{name}"), mpp=1)
    full, half = (
        gigatrain.open(sample(f"wsi/{name}"), mpp=mpp, source_mpp=0.5) for mpp in (0.5, 1)
    )
    assert half.shape[2] == full.shape[2] // 2


def test_the_image_is_never_whole_in_memory():
    tracemalloc.start()
    image = gigatrain.open(sample("wsi/aperio_j2k_ycbcr.svs"))
    assert image[:, 5000:5600, 5000:5600].shape == (3, 600, 600)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < np.prod(image.shape) / 20


def test_open_files_are_bounded(tmp_path):
    before = psutil.Process().num_fds()
    images = [
        gigatrain.open(write_slide(tmp_path / f"{i}.tiff", noise(20, 20, 3, seed=i)))
        for i in range(60)
    ]
    assert all(
        (image[0] == noise(20, 20, 3, seed=i)[..., 0]).all() for i, image in enumerate(images)
    )
    assert psutil.Process().num_fds() - before < 40


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: b"", "is empty"),
        (lambda: b"<html>Not found</html>", "not an image"),
        (lambda: b"II*\0" + b"\xff" * 99, "cut short or damaged"),
        (lambda: sample(CMU).read_bytes()[:900_000], "cut short or damaged"),
        (lambda: sample("wsi/cmu_webp.tiff").read_bytes()[:200_000], "cut short or damaged"),
        (lambda: sample("volume/z-series.ome.tif").read_bytes()[:200_000], "cut short or damaged"),
    ],
)
def test_bad_files_are_refused_by_name(content, cause, tmp_path):
    (tmp_path / "bad.svs").write_bytes(content())
    with pytest.raises(gigatrain.Error, match=f"bad.svs.*{cause}"):
        gigatrain.open(tmp_path / "bad.svs")


def test_a_mislabelled_dicom_slide_is_refused_with_its_cause():
    with pytest.raises(gigatrain.Error, match=r"dicom_cmu_mislabelled.*YBR_FULL"):
        gigatrain.open(sample("wsi/dicom_cmu_mislabelled"))


@pytest.mark.parametrize("part", [(0, 0.5), (0.5, 1)], ids=["start", "end"])
@pytest.mark.parametrize("read", [read_pyramid, openslide_format.read])
def test_a_damaged_tile_is_named_and_the_others_still_read(read, part, tmp_path):
    path = write_slide(tmp_path / "a.tiff", noise(128, 128, 3), compression="jpeg")
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        at, size = tiff.pages[0].dataoffsets[3], tiff.pages[0].databytecounts[3]
        file.seek(at + int(part[0] * size))
        file.write(bytes(size - size // 2))
    image = read(path).level(0)
    with pytest.raises(gigatrain.Error, match=r"a.tiff is damaged at x=\d+, y=\d+"):
        image[:]
    if read is read_pyramid:
        assert image[:, :64].shape == (3, 64, 128)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": 3}, "levels are 0 to 1"),
        ({"level": 1, "mpp": 1}, "not both"),
        ({"mpp": 0}, "above zero"),
    ],
)
def test_bad_options(options, message, tmp_path):
    with pytest.raises(gigatrain.Error, match=message):
        gigatrain.open(
            write_slide(tmp_path / "a.tiff", noise(64, 64, 3), factors=(1, 2)), **options
        )


@pytest.mark.parametrize("compression", [None, "lzw", "packbits"])
@pytest.mark.parametrize("harm", ["the file shrinks", "a tile is short"])
def test_a_short_tile_is_never_filled_with_black(harm, compression, tmp_path, monkeypatch):
    monkeypatch.setattr(tifffile.logger(), "disabled", True)  # its log must not be needed
    path = write_slide(tmp_path / "a.tiff", noise(128, 128, 3), compression=compression)
    if harm == "a tile is short":
        with tifffile.TiffFile(path, mode="r+b") as tiff:
            *sizes, last = tiff.pages[0].databytecounts
            tiff.pages[0].tags["TileByteCounts"].overwrite((*sizes, last // 2))
    slide = gigatrain.open(path)
    if harm == "the file shrinks":
        os.truncate(path, path.stat().st_size - 3000)
    with pytest.raises(gigatrain.Error, match=r"a\.tiff is damaged at x=64, y=64"):
        slide[:]
