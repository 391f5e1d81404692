"""A mask's classes keep their place and their meaning, whichever program saved it."""

from pathlib import Path

import numpy as np
import pydicom
import pytest
import slicerio
import tifffile
from numpy.testing import assert_array_equal

import gigatrain
from gigatrain.data.masks import can_go_by_names, labels_in, open_mask
from gigatrain.images.formats import read_pyramid
from gigatrain.images.masks.background import given_mask
from gigatrain.images.masks.options import MaskOptions
from tests.support.annotations import ndpa, ndpa_outline, square
from tests.support.masks import NAMED, ORGANS, SWAPPED, classes_of, picture, png, slicer
from tests.support.slides import noise, sample, write_dicom, write_nifti, write_series

ITK = np.diag([-1, -1, 1, 1])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("form", ["y first", "x first", "x first with one slice"])
def test_a_nifti_mask_of_an_oblong_picture_is_placed_by_its_size(form, caplog):
    mask = noise(20, 30) % 2
    stored = {"y first": mask, "x first": mask.T, "x first with one slice": mask.T[..., None]}
    path, image = write_nifti(Path("m.nii.gz"), stored[form]), picture(20, 30)
    assert_array_equal(classes_of(path, image), mask)
    assert_array_equal(given_mask(path, image, MaskOptions.new()), mask)
    assert not caplog.text


@pytest.mark.parametrize(("affine", "axes", "other"), [(ITK, "xy", "yx"), (None, "yx", "xy")])
def test_the_axes_of_a_square_nifti_mask_can_be_stated(affine, axes, other):
    mask, image = noise(20, 20) % 2, picture()
    path = write_nifti(Path("m.nii.gz"), mask.T if axes == "xy" else mask, affine)
    assert_array_equal(classes_of(path, image, options=MaskOptions.new(axes)), mask)
    assert_array_equal(classes_of(path, image, options=MaskOptions.new(other)), mask.T)
    assert_array_equal(classes_of(path, image, options=MaskOptions(version=1)), mask)


def test_a_square_nifti_mask_stops_unless_it_is_from_itk_or_symmetric():
    mask, image = noise(20, 20) % 2, picture()
    assert_array_equal(classes_of(write_nifti(Path("itk.nii"), mask.T, ITK), image), mask)
    assert not classes_of(write_nifti(Path("empty.nii"), 0 * mask), image).any()
    path = write_nifti(Path("m.nii"), mask)
    with pytest.raises(gigatrain.Error, match=r"m\.nii fits image.*data\.mask_axes to yx"):
        classes_of(path, image)
    with pytest.raises(gigatrain.Error, match=r"data\.mask_axes"):
        given_mask(path, image, MaskOptions.new())


def test_the_axes_of_a_stack_and_of_a_nifti_image_are_matched_too():
    mask = noise(5, 8, 8) % 2
    tifffile.imwrite("stack.tif", mask, imagej=True, metadata={"axes": "ZYX"})
    path = write_nifti(Path("m.nii"), mask.T)
    assert_array_equal(classes_of(path, read_pyramid(Path("stack.tif"))), mask)
    flat = read_pyramid(write_nifti(Path("i.nii"), mask[:, 0].T))
    assert_array_equal(classes_of(png("m.png", mask[:, 0]), flat), mask[:, 0].T)
    with pytest.raises(gigatrain.Error, match=r"5×8 with data\.mask_axes: yx"):
        classes_of("m.png", flat, options=MaskOptions.new("yx"))


def test_colours_that_would_merge_are_refused_unless_they_are_mapped():
    truth = noise(20, 20) % 3
    png("m.png", np.array([(0, 0, 0), (255, 255, 255), (255, 0, 0)])[truth])
    with pytest.raises(gigatrain.Error, match=r"m.png .*\(255, 255, 255\) and \(255, 0, 0\)"):
        labels_in(Path("m.png"), picture(), None)
    assert_array_equal(classes_of("m.png", picture(), {"#ffffff": 1, "#FF0000": 2}), truth)
    with pytest.raises(gigatrain.Error, match='the colour "#ff0000", which has no class'):
        classes_of("m.png", picture(), {"#ffffff": 1})
    assert_array_equal(
        classes_of(png("g.png", truth % 2 * 255), picture(), {"#ffffff": 1}), truth % 2
    )


def test_palettes_in_another_order_can_be_read_by_colour():
    truth = noise(20, 20) % 3
    png("a.png", truth, [0, 0, 0, 255, 0, 0, 0, 255, 0])
    png("b.png", np.array([0, 2, 1])[truth], [0, 0, 0, 0, 255, 0, 255, 0, 0])
    for name in "a.png", "b.png":
        assert_array_equal(classes_of(name, picture(), {"#ff0000": 1, "#00ff00": 2}), truth)


@pytest.mark.parametrize("channels", [[0, 1, 2, 3], [0, 3]])
def test_black_paint_on_a_transparent_layer_needs_a_class(channels):
    truth, image = noise(20, 20) % 3, picture()
    png("m.png", np.array([(9, 9, 9, 0), (0, 0, 0, 255), (255,) * 4])[truth][..., channels])
    both = {"#000000": 1, "#ffffff": 2}
    assert_array_equal(classes_of("m.png", image, both), truth)
    for numbers in {"255": 2}, {"#ffffff": 2}:
        with pytest.raises(gigatrain.Error, match=r"m\.png has black paint.*data\.labels"):
            classes_of("m.png", image, numbers)
        assert_array_equal(classes_of("m.png", image, numbers, MaskOptions(version=1)), truth & 2)


NUMBERS = {"liver": 1, "cyst": 2}


@pytest.fixture
def scan():
    return read_pyramid(slicer("scan.nrrd", noise(6, 8, 10)))


@pytest.mark.parametrize("names", [("liver", "cyst"), ("肝", "囊肿"), ("2", "1")])
def test_segments_match_by_name(names, scan, caplog):
    options = MaskOptions.new(segment_names=True)
    a = slicer("a.seg.nrrd", ORGANS, [(names[0], 0, 1), (names[1], 0, 2), ("empty", 0, 3)])
    b = slicer("b.seg.nrrd", SWAPPED, [(names[1], 0, 1), (names[0], 0, 2)])
    for path in a, b:
        assert labels_in(path, scan, None, options) == {"0", *names}
        assert_array_equal(classes_of(path, scan, {names[0]: 1, names[1]: 2}, options), ORGANS)
    assert not caplog.text
    with pytest.raises(gigatrain.Error, match=f"segment '{names[1]}', which has no class"):
        classes_of(b, scan, {names[0]: 1}, options)


def test_with_labels_by_value_a_segment_takes_the_class_of_its_name_or_else_of_its_value(scan):
    path = slicer("b.seg.nrrd", SWAPPED, [("Cyst", 0, 1), ("Liver", 0, 2)])
    numbers = {"1": 1, "2": 2}
    assert_array_equal(classes_of(path, scan, numbers, None, ["", "liver", "cyst"]), ORGANS)
    assert_array_equal(classes_of(path, scan, numbers, None, ["", "lesion", "organ"]), SWAPPED)


def test_values_stay_the_classes_where_something_else_relies_on_them():
    named, plain = slicer("a.seg.nrrd", ORGANS, NAMED), slicer("b.nrrd", ORGANS)
    assert can_go_by_names([named, None], ["cyst"])
    assert not can_go_by_names([named, plain], []) and not can_go_by_names([named], ["2"])


@pytest.mark.parametrize("layers", [2, 3])
def test_overlapping_segments(layers, scan):
    voxels = np.uint8([ORGANS == 2, ORGANS > 0, 0 * ORGANS][:layers])
    path = slicer("m.seg.nrrd", voxels, [("cyst", 0, 1), ("liver", 1, 1)])
    assert labels_in(path, scan, None) == {"cyst", "liver"}
    found = MaskOptions.new(segment_names=True)
    assert_array_equal(classes_of(path, scan, {"cyst": 2, "liver": 1}, found), ORGANS)
    assert_array_equal(classes_of(path, scan, NUMBERS), ORGANS)
    backwards = {"cyst": 2, "liver": 1}
    assert_array_equal(classes_of(path, scan, backwards), ORGANS)
    assert_array_equal(classes_of(path, scan, backwards, MaskOptions(version=1)), ORGANS > 0)
    with pytest.raises(gigatrain.Error, match="which has no class"):
        classes_of(path, scan, {"1": 1})


def test_a_cropped_padded_or_empty_segmentation_is_put_in_its_place(scan):
    cropped = slicer("a.seg.nrrd", ORGANS[1:5, 2:7, 3:9], NAMED, (3, 2, 1))
    padded = slicer("b.seg.nrrd", np.pad(ORGANS, 2), NAMED, (-2, -2, -2))
    for path in cropped, padded:
        assert_array_equal(classes_of(path, scan, NUMBERS), ORGANS)
        assert_array_equal(given_mask(path, scan, MaskOptions.new()), ORGANS > 0)
    empty = slicer("c.seg.nrrd", ORGANS[:1, :1, :1], NAMED, (0.5, 99, 99))
    assert_array_equal(classes_of(empty, scan, NUMBERS), 0 * ORGANS)


def test_a_crop_is_placed_on_an_image_with_other_axes():
    series = read_pyramid(write_series(Path("ct"), ORGANS, [0, 1, 2, 3, 4, 5], PixelSpacing=[1, 1]))
    crop = slicer("m.seg.nrrd", ORGANS[1:5, 2:7, 3:9][:, ::-1, ::-1], NAMED, (-8, -6, 1))
    assert_array_equal(classes_of(crop, series, NUMBERS), series.view(None)[0])


@pytest.mark.parametrize(
    ("segments", "origin", "cause"),
    [
        (NAMED, (8, 2, 1), "has labels outside"),
        (NAMED, (3.5, 2, 1), "is 4×5×6"),
        ((), (3, 2, 1), "is 4×5×6"),
        ([("liver", 0, 1), ("cyst", 0, 1)], (3, 2, 1), "gives the value 1 to both"),
    ],
)
def test_crops_that_cannot_be_meant(segments, origin, cause, scan):
    path = slicer("m.nrrd", ORGANS[1:5, 2:7, 3:9], segments, origin)
    with pytest.raises(gigatrain.Error, match=f"m.nrrd {cause}"):
        classes_of(path, scan, NUMBERS)


def test_a_dicom_seg_is_named_and_padded_and_never_merges_its_segments():
    def items(*contents):
        found = [pydicom.Dataset() for _ in contents]
        for item, content in zip(found, contents, strict=True):
            item.update(content)
        return found

    def seg(*names):
        places = (items({"ImagePositionPatient": [0, 0, 2 * k]}) for k in (2, 3))
        shared = {
            "PlaneOrientationSequence": items({"ImageOrientationPatient": [1, 0, 0, 0, 1, 0]}),
            "PixelMeasuresSequence": items({"PixelSpacing": [0.5, 0.75]}),
        }
        return write_dicom(
            Path(f"{len(names)}.dcm"),
            ORGANS[2:4] // 2,
            SegmentSequence=items(
                *({"SegmentNumber": n, "SegmentLabel": name} for n, name in enumerate(names, 1))
            ),
            SharedFunctionalGroupsSequence=items(shared),
            PerFrameFunctionalGroupsSequence=items(*({"PlanePositionSequence": p} for p in places)),
        )

    series = read_pyramid(write_series(Path("ct"), ORGANS))
    assert_array_equal(classes_of(seg("cyst"), series, NUMBERS), series.view(None)[0] // 2 * 2)
    with pytest.raises(gigatrain.Error, match="each of 2 segments"):
        classes_of(seg("liver", "cyst"), series)


def test_slicers_own_overlapping_segments():
    data = Path(slicerio.__file__).parent / "data"
    path, scan = data / "SegmentationOverlapping.seg.nrrd", read_pyramid(data / "CTChest4.nrrd")
    theirs = slicerio.read_segmentation(path)
    numbers = {segment["name"]: n for n, segment in enumerate(theirs["segments"], start=1)}
    expected = np.zeros(theirs["voxels"].shape[1:], np.uint8)
    masks = {s["name"]: theirs["voxels"][s["layer"]] == s["labelValue"] for s in theirs["segments"]}
    for name in sorted(masks, key=lambda name: -masks[name].sum()):
        expected[masks[name]] = numbers[name]
    found = scan.restore(open_mask(path, scan, None, numbers, 0), None, labels=True)
    assert len(np.unique(expected)) == 9
    assert_array_equal(found[0].T, expected)


def test_ndpa_is_placed_by_the_slides_offsets():
    # The scan is 3968 by 4864 pixels of 228.175 nm, with its middle at this point of the glass.
    x, y = 12538720, -96063
    Path("drawn").write_text(ndpa(("a", ndpa_outline(square(x, y - 45635, x + 22818, y)))))
    slide = read_pyramid(sample("wsi/hamamatsu_dapi.ndpi"))
    found = np.argwhere(classes_of("drawn", slide, {"a": 1}))
    assert [*found[0], *found[-1], len(found)] == [2232, 1984, 2431, 2083, 200 * 100]
    with pytest.raises(gigatrain.Error, match=r"drawn counts from .*image.png does not say"):
        classes_of("drawn", picture(), {"a": 1})
