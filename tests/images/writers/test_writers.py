import itertools
import json
import resource
import tracemalloc
from xml.etree import ElementTree

import nibabel
import numpy as np
import pytest
import shapely
import shapely.geometry
import slicerio
import tifffile
from scipy import ndimage

from gigatrain.errors import Error
from gigatrain.images.image import Image
from gigatrain.images.masks.annotations import rasterised, read_annotations
from gigatrain.images.regions import lengths
from gigatrain.images.views.spatial import Resampled
from gigatrain.images.writers import (
    class_colour,
    geojson,
    outlines,
    volumes,
    write_geojson,
    write_nifti,
    write_ome_tiff,
    write_seg_nrrd,
)
from tests.support.slides import InMemory, noise

CLASSES = ["background", "tumour", "stroma", "absent"]
AWKWARD = 'a "b" <c> &amp; é\n肿瘤'


def pixels_read(image):
    return sum(np.prod(lengths(region)) for region in image.reads)


def levels_of(path):
    with tifffile.TiffFile(path) as tiff:
        assert tiff.is_ome and tiff.pages[0].is_tiled
        ome = ElementTree.fromstring(tiff.ome_metadata)
        return [level.asarray() for level in tiff.series[0].levels], tiff.series[0].axes, ome


@pytest.mark.parametrize(
    ("shape", "dtype", "axes"),
    [
        ((3, 530, 1041), np.uint8, "YXS"),
        ((1, 1025, 33), np.uint16, "YX"),
        ((3, 20, 600), np.int16, "CYX"),
        ((4, 20, 600), np.uint8, "CYX"),
        ((40, 9, 300), np.int32, "CYX"),
        ((2, 9, 514, 3), np.uint8, "CZYX"),
        ((3, 2, 20, 600), np.uint8, "ZYXS"),
    ],
)
def test_ome_tiff_keeps_values_and_averages_levels(tmp_path, shape, dtype, axes):
    image = InMemory(noise(*shape, dtype=dtype))
    write_ome_tiff(tmp_path / "a.ome.tif", image, False, "a")
    levels, found, _ = levels_of(tmp_path / "a.ome.tif")
    assert found == axes and len(levels) > 1 and pixels_read(image) == np.prod(shape[1:])
    expected = image.values
    for level in levels:
        level = np.moveaxis(level, -1, 0) if "S" in axes else level.reshape(expected.shape)
        assert level.dtype == dtype and np.array_equal(level, expected)
        total, count = expected.astype(float), np.ones(expected.shape)
        for axis in -1, -2:
            pairs = np.arange(0, total.shape[axis], 2)
            total, count = (np.add.reduceat(a, pairs, axis) for a in (total, count))
        expected = np.floor(total / count + 0.5)
    assert [path.name for path in tmp_path.iterdir()] == ["a.ome.tif"]


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 5, 1), (2, 1, 3), (1, 4, 5, 3), (1, 1100, 70)])
def test_label_levels_invent_no_labels(tmp_path, shape):
    values = noise(*shape) % 2 * 7
    write_ome_tiff(tmp_path / "a.ome.tif", InMemory(values), True, "a")
    for number, level in enumerate(levels_of(tmp_path / "a.ome.tif")[0]):
        expected = values[..., :: 2**number, :: 2**number]
        assert np.array_equal(level.squeeze(), expected.squeeze())


@pytest.mark.parametrize(
    ("shape", "extent"),
    [((1, 300, 170), (4097, 2300)), ((3, 70, 90), (2100, 2700)), ((1, 2, 90, 60), (3, 2049, 1100))],
)
def test_an_enlarged_mask_is_read_only_where_it_varies(tmp_path, shape, extent):
    values = np.zeros(shape, np.uint8)
    values[-1, ..., shape[-2] // 2 :, :] = 3
    values[0, ..., 2:9, 3:7] = 5
    mask = Resampled(InMemory(values), extent, np.divide(shape[1:], extent).tolist(), nearest=True)
    expected, read, regions = mask[:], mask._read, []
    mask._read = lambda region: regions.append(region) or read(region)
    write_ome_tiff(tmp_path / "a.ome.tif", mask, True, "a")
    levels = levels_of(tmp_path / "a.ome.tif")[0]
    assert len(levels) > 3
    for number, level in enumerate(levels):
        assert np.array_equal(level, expected[..., :: 2**number, :: 2**number].squeeze())
    assert 0 < sum(np.prod(lengths(region)) for region in regions) < 0.4 * np.prod(extent)


def test_heatmap_keeps_nan_resolution_and_names(tmp_path):
    values = np.full((2, 4, 600), np.nan, np.float32)
    values[:, 0, :2] = 0.25, 0.75
    image = InMemory(values)
    image.spacing = (0.0005, 0.00025)
    write_ome_tiff(tmp_path / "a.ome.tif", image, False, AWKWARD, [AWKWARD, "\x01"])
    (full, half), _, ome = levels_of(tmp_path / "a.ome.tif")
    assert full.dtype == np.float32 and np.array_equal(full, values, equal_nan=True)
    assert (half[:, 0, 0] == 0.5).all() and np.isfinite(half).sum() == 2
    assert [e.get("Name") for e in ome.iter() if e.get("Name")] == [AWKWARD, AWKWARD, "\ufffd"]
    pixels = ome.find(".//{*}Pixels")
    assert [pixels.get(f"PhysicalSize{axis}") for axis in "XYZ"] == ["0.25", "0.5", None]
    with tifffile.TiffFile(tmp_path / "a.ome.tif") as tiff:
        assert tiff.pages[0].resolution == (40_000, 20_000)


def features_of(path):
    content = json.loads(path.read_text())
    assert content["type"] == "FeatureCollection"
    return [(f["properties"], shapely.geometry.shape(f["geometry"])) for f in content["features"]]


def filled(features, shape, scale=(1, 1), bounds=(0, 0)):
    y, x = np.indices(shape) + 0.5
    out = np.zeros(shape, int)
    for properties, polygon in features:
        assert polygon.is_valid, shapely.is_valid_reason(polygon)
        inside = shapely.contains_xy(polygon, x * scale[1] - bounds[1], y * scale[0] - bounds[0])
        out += inside * CLASSES.index(properties["classification"]["name"])
    return out


def random_mask(seed, shares):
    return np.random.default_rng(seed).choice(3, (32, 45), p=shares).astype(np.uint8)


MASKS = {
    "noise": random_mask(0, [0.34, 0.33, 0.33]),
    "lace": random_mask(1, [0.3, 0.65, 0.05]),
    "holes": random_mask(2, [0.1, 0.1, 0.8]),
    "chessboard": np.indices((9, 16)).sum(0) % 2 + 1,
    "nested": np.abs(np.indices((33, 33)) - 16).max(0) // 2 % 2,
    "full": np.ones((16, 16), np.uint8),
    "empty": np.zeros((3, 20), np.uint8),
}


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_polygons_are_valid_whole_and_give_back_the_mask(tmp_path, monkeypatch, mask):
    monkeypatch.setattr(outlines, "_BLOCK", 8)
    path, place = tmp_path / "a.geojson", {"scale": (1.987, 4.01), "bounds": (1000, 37)}
    assert write_geojson(path, InMemory(mask[None]), CLASSES, **place) == 1
    features = features_of(path)
    assert np.array_equal(filled(features, mask.shape, **place), mask)
    assert len(features) == sum(ndimage.label(mask == label)[1] for label in (1, 2))
    again = rasterised(read_annotations(path), {"tumour": 1, "stroma": 2}, mask.shape, **place)
    assert np.array_equal(again[0], mask)


def test_geojson_properties_and_ignored_pixels(tmp_path):
    write_geojson(tmp_path / "a", InMemory(np.uint8([[[0, 1, 255]]])), ["glass", AWKWARD])
    [(properties, polygon)] = features_of(tmp_path / "a")
    assert polygon.equals(shapely.box(1, 0, 2, 1))
    classification = {"name": AWKWARD, "color": list(class_colour(1))}
    assert properties == {"objectType": "annotation", "classification": classification}


def test_an_intricate_mask_is_outlined_more_coarsely_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(geojson, "MAX_VERTICES", 300)
    monkeypatch.setattr(outlines, "_BLOCK", 16)
    mask = MASKS["noise"]
    assert write_geojson(tmp_path / "a", InMemory(mask[None]), CLASSES) == 4
    features = features_of(tmp_path / "a")
    expected = mask[::4, ::4].repeat(4, 0).repeat(4, 1)[:32, :45]
    assert np.array_equal(filled(features, mask.shape), expected)
    assert all(properties["measurements"] == {"Outline step": 4} for properties, _ in features)
    assert sum(polygon.area for _, polygon in features) == np.count_nonzero(expected)


AFFINES = {
    "plain": np.diag([2.5, 0.7, 0.8, 1]),
    "flipped": np.array([[0, 0, -0.8, 90], [0, -0.7, 0, 12], [-2.5, 0, 0, -3], [0, 0, 0, 1]]),
    "oblique": nibabel.affines.from_matvec(
        nibabel.eulerangles.euler2mat(0.3, -0.5, 1.1) * [2.5, -0.7, 0.8], [10, -20, 30.5]
    ),
}


def assert_same_in_space(found, found_affine, values, affine):
    """Each voxel of the file has the value that the image has at the same millimetres."""
    index = np.indices(found.shape).reshape(3, -1)
    source = nibabel.affines.apply_affine(np.linalg.inv(affine) @ found_affine, index.T).T
    assert found.size == values.size and np.abs(source - source.round()).max() < 1e-3
    assert np.array_equal(found[*index], values[*source.round().astype(int)])


@pytest.mark.parametrize("affine", AFFINES.values(), ids=AFFINES)
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("channels", "dtype"), [(1, "uint8"), (3, ">f4")])
def test_nifti(tmp_path, monkeypatch, affine, reverse, channels, dtype):
    monkeypatch.setattr(volumes, "_SLAB_BYTES", 200)
    image = InMemory(noise(channels, 5, 7, 9).astype(dtype))
    write_nifti(tmp_path / "a.nii.gz", image, affine, reverse)
    found = nibabel.load(tmp_path / "a.nii.gz")
    assert found.shape == ((9, 7, 5) if reverse else (5, 7, 9)) + (3,) * (channels > 1)
    assert found.get_data_dtype().name == image.dtype.name
    assert found.header.get_xyzt_units()[0] == "mm"
    assert len(image.reads) > 1 and pixels_read(image) == 5 * 7 * 9
    data = np.asarray(found.dataobj).reshape(*found.shape[:3], channels)
    for form, code in found.get_sform(coded=True), found.get_qform(coded=True):
        assert code == 1
        for channel in range(channels):
            assert_same_in_space(data[..., channel], form, image.values[channel], affine)


def test_a_long_axis_needs_nifti_2(tmp_path):
    values = noise(1, 2, 40_000, 2)
    write_nifti(tmp_path / "a.nii.gz", InMemory(values), np.eye(4), False)
    assert np.array_equal(nibabel.load(tmp_path / "a.nii.gz").dataobj, values[0])


@pytest.mark.parametrize("affine", AFFINES.values(), ids=AFFINES)
@pytest.mark.parametrize("reverse", [False, True])
def test_seg_nrrd(tmp_path, monkeypatch, affine, reverse):
    monkeypatch.setattr(volumes, "_SLAB_BYTES", 30)
    mask = np.zeros((5, 7, 9), np.uint8)
    mask[1:4, 2:4, 3:8], mask[4, 0, 1] = 1, 2
    write_seg_nrrd(tmp_path / "a.seg.nrrd", InMemory(mask[None]), affine, CLASSES, reverse)
    found = slicerio.read_segmentation(str(tmp_path / "a.seg.nrrd"))
    assert found["voxels"].shape == ((9, 7, 5) if reverse else (5, 7, 9))
    assert_same_in_space(found["voxels"], np.diag([-1, -1, 1, 1]) @ found["ijkToLPS"], mask, affine)
    assert [segment["name"] for segment in found["segments"]] == CLASSES[1:]
    assert len({segment["id"] for segment in found["segments"]}) == 3
    for label, segment in enumerate(found["segments"], start=1):
        assert (segment["labelValue"], segment["layer"]) == (label, 0)
        assert tuple(round(255 * value) for value in segment["color"]) == class_colour(label)
        spans = [
            (a.min(), a.max()) if len(a) else (0, -1) for a in np.where(found["voxels"] == label)
        ]
        assert list(segment["extent"]) == [end for span in spans for end in span]


def test_segment_names_stay_in_their_field(tmp_path):
    path, mask = tmp_path / "a.seg.nrrd", InMemory(np.uint8([[[[0, 1, 255]]]]))
    write_seg_nrrd(path, mask, np.eye(4), ["air", "a\n\nsizes: 1", "é\\n"], False)
    found = slicerio.read_segmentation(str(path))
    assert found["segments"][0]["name"] == "a  sizes: 1"
    assert found["voxels"].tolist() == [[[0, 1, 0]]]
    assert "Segment1_Name:=é\\\\n\n".encode() in path.read_bytes()


WRITERS = {
    "ome": (2, lambda path, image: write_ome_tiff(path, image, True, "a")),
    "geojson": (2, lambda path, image: write_geojson(path, image, CLASSES)),
    "nifti": (3, lambda path, image: write_nifti(path, image, np.eye(4), False)),
    "nrrd": (3, lambda path, image: write_seg_nrrd(path, image, np.eye(4), CLASSES, True)),
}


@pytest.mark.parametrize(("rank", "write"), WRITERS.values(), ids=WRITERS)
def test_running_out_of_space_is_an_error_and_keeps_the_old_file(tmp_path, rank, write):
    path, image = tmp_path / "result", InMemory(noise(1, *[{2: 100, 3: 22}[rank]] * rank) % 3)
    write(path, image)
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in 100, len(before) - 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(Error, match=r"result cannot be written.*Free some space"):
                write(path, image)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before


class Ones(Image):
    def _read(self, region):
        return np.ones((1, *lengths(region)), np.uint8)


@pytest.mark.parametrize(("rank", "write"), WRITERS.values(), ids=WRITERS)
def test_memory_stays_far_below_the_image(tmp_path, monkeypatch, rank, write):
    monkeypatch.setattr(volumes, "_SLAB_BYTES", 2**18)
    monkeypatch.setattr(outlines, "_BLOCK", 512)
    write(tmp_path / "imports", Ones("ones", (1, *[2] * rank), np.uint8, None))
    image = Ones("ones", (1, *[{2: 4096, 3: 256}[rank]] * rank), np.uint8, None)
    tracemalloc.start()
    try:
        write(tmp_path / "result", image)
        assert tracemalloc.get_traced_memory()[1] < np.prod(image.shape) / 4
    finally:
        tracemalloc.stop()


def test_class_colours_differ_and_are_neither_grey_nor_pink():
    colours = [class_colour(index) for index in range(256)]
    assert len(set(colours)) == 256
    for red, green, blue in colours:
        assert max(red, green, blue) - min(red, green, blue) > 90
        assert green >= min(red, blue)
    for one, other in itertools.combinations(colours[:8], 2):
        assert np.linalg.norm(np.subtract(one, other)) > 80
