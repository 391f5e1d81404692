"""What is opened is the scan, and all its levels show one scene, in one place and colour."""

import imagecodecs
import numpy as np
import openslide
import PIL.Image
import pytest
import tifffile
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from pydicom import dcmread, uid

import gigatrain
from gigatrain.images.formats import read_pyramid
from gigatrain.images.formats._tiff_tiles import OpenTiff, TiffLevel
from gigatrain.images.storage.blocks import File
from tests.support.slides import item, noise, write_dicom, write_slide

STAIN, GLASS = (190, 110, 170), 243


def tissue(height=512, width=512, box=np.s_[288:448, 320:480]):
    picture = np.full((height, width, 3), GLASS, np.uint8)
    picture[box] = STAIN
    return picture


def shrunk(picture, factor):
    return picture[factor // 2 :: factor, factor // 2 :: factor]


def padded(picture, tile=64):
    return np.pad(picture, [(0, -n % tile) for n in picture.shape[:2]] + [(0, 0)], "edge")


def pixels(path, **options):
    return np.moveaxis(gigatrain.open(path, **options)[:], 0, -1)


def widths(path):
    return [level.shape[-1] for level in read_pyramid(path).levels]


def write_pages(path, pictures, **options):
    with tifffile.TiffWriter(path) as writer:
        for picture in pictures:
            writer.write(picture, **{"tile": (64, 64), "metadata": None} | options)
    return path


def write_svs(path, pictures, **options):
    options = {"description": "Aperio Image Library v12\n|MPP = 0.5", "metadata": None} | options
    with tifffile.TiffWriter(path) as writer:
        for k, picture in enumerate(pictures):
            writer.write(picture, tile=(64, 64), **options)
            if k == 0:
                writer.write(shrunk(picture, 16), description="Aperio thumbnail", metadata=None)
    return path


def drop_tiles(path, page, numbers):
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        for name in ("TileByteCounts", "TileOffsets"):
            tag = tiff.pages[page].tags[name]
            tag.overwrite([0 if k in numbers else value for k, value in enumerate(tag.value)])


def write_level(path, planes, mm=0.0005, kind="VOLUME", keep=None, **tags):
    """A DICOM slide's level from pictures (H, W, C). With `keep`, only those tiles are stored."""
    height, width, samples = planes[0].shape
    corners = [(y, x) for y in range(0, height, 64) for x in range(0, width, 64)]
    corners = corners if keep is None else [corners[k] for k in keep]
    tiles = np.stack([padded(p)[y : y + 64, x : x + 64] for p in planes for y, x in corners])
    usual = {
        "SOPClassUID": uid.VLWholeSlideMicroscopyImageStorage,
        "ImageType": ["ORIGINAL", "PRIMARY", kind, "NONE"],
        "DimensionOrganizationType": "TILED_FULL" if keep is None else "TILED_SPARSE",
        "SamplesPerPixel": samples,
        "PhotometricInterpretation": "RGB" if samples == 3 else "MONOCHROME2",
        "TotalPixelMatrixRows": height,
        "TotalPixelMatrixColumns": width,
        "SharedFunctionalGroupsSequence": item(PixelMeasuresSequence=item(PixelSpacing=[mm, mm])),
    }
    if keep is not None:
        places = (
            item(
                RowPositionInTotalImagePixelMatrix=y + 1,
                ColumnPositionInTotalImagePixelMatrix=x + 1,
            )
            for y, x in corners
        )
        usual["PerFrameFunctionalGroupsSequence"] = [
            item(PlanePositionSlideSequence=p)[0] for p in places
        ]
    return write_dicom(path, tiles if samples == 3 else tiles[..., 0], **usual | tags)


def ycbcr_stream(tile):
    """As Aperio's: the components as they are, with no transform and no subsampling."""
    coded = np.asarray(PIL.Image.fromarray(tile).convert("YCbCr"))
    return imagecodecs.jpeg2k_encode(coded, codecformat="j2k", mct=False)


@pytest.mark.parametrize("factors", [(1, 8), (1, 16), (1, 2, 16), (1, 4, 32)])
@pytest.mark.parametrize("layout", ["marked", "unmarked", "shaped", "subifds", "ome"])
def test_levels_in_steps_of_8_or_16(layout, factors, tmp_path, caplog):
    path, pictures = tmp_path / "a.tif", [shrunk(tissue(), factor) for factor in factors]
    if layout == "marked":
        write_slide(path, tissue(), factors=factors)
    elif layout in ("unmarked", "shaped"):
        write_pages(path, pictures, metadata={} if layout == "shaped" else None)
    else:
        with tifffile.TiffWriter(path, ome=layout == "ome") as writer:
            writer.write(pictures[0], tile=(64, 64), subifds=len(factors) - 1)
            for picture in pictures[1:]:
                writer.write(picture, tile=(64, 64), subfiletype=1)
    assert widths(path) == [512 // factor for factor in factors] and not caplog.text
    assert_array_equal(pixels(path, level=len(factors) - 1), pictures[-1])


@pytest.mark.parametrize("factor", [2, 8])
def test_another_scene_of_a_levels_size_is_no_level(factor, tmp_path):
    other = tissue(box=np.s_[:256, :256])
    path = write_pages(tmp_path / "a.tif", [tissue(), shrunk(other, factor)])
    with pytest.raises(gigatrain.Error, match=r"a.tif holds 2 separate images.*bfconvert"):
        gigatrain.open(path)


def test_a_file_that_is_reopened_meanwhile_is_still_one_scene(tmp_path, monkeypatch):
    path = write_slide(tmp_path / "a.tif", tissue(), factors=(1, 2))
    monkeypatch.setattr(File, "handle", lambda _: OpenTiff(path))  # as when others displace it
    assert widths(path) == [512, 256]


def test_an_unnamed_label_is_no_second_scene(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(tissue(), tile=(64, 64), metadata=None)
        writer.write(noise(40, 90, 3), metadata=None)
    assert_array_equal(pixels(tmp_path / "a.tif"), tissue())


def test_an_overview_larger_than_the_scan_is_not_opened(tmp_path, caplog):
    scan = tissue(96, 128, np.s_[:9])
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
        for name, picture, mpp in ("macro image", noise(200, 128, 3), 20), ("20x", scan, 0.5):
            sizes = {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp}
            writer.write(picture, metadata={"Name": name} | sizes)
    assert_array_equal(pixels(tmp_path / "a.ome.tif"), scan)
    assert gigatrain.open(tmp_path / "a.ome.tif").spacing == (0.0005, 0.0005) and not caplog.text


def test_an_olympus_preview_is_not_taken_for_the_scan(tmp_path):
    path = write_pages(tmp_path / "s.vsi", [tissue()])
    with pytest.raises(gigatrain.Error, match=r"s.vsi .*preview.*bfconvert"):
        gigatrain.open(path)


def test_other_previews_are_refused(tmp_path):
    PIL.Image.fromarray(tissue(8, 8)).save(tmp_path / "a.jpg")
    (tmp_path / "a.isyntax").write_bytes(bytes(99_999))
    with pytest.raises(gigatrain.Error, match=r"may be only a preview of a.isyntax"):
        gigatrain.open(tmp_path)
    with pytest.raises(gigatrain.Error, match=r"a.mrxs is only a preview"):
        gigatrain.open((tmp_path / "a.jpg").rename(tmp_path / "a.mrxs"))


def test_an_aperio_stack_is_read_in_one_focal_plane(tmp_path):
    near, far = tissue(), 255 - tissue()
    path = write_svs(tmp_path / "a.svs", [near, far, shrunk(near, 4), shrunk(far, 4)])
    for factor in (1, 2, 4):
        assert_array_equal(pixels(path, mpp=0.5 * factor), shrunk(near, factor))


def test_empty_coarse_tiles_are_filled_from_finer_levels(tmp_path):
    path = write_svs(tmp_path / "a.svs", [shrunk(tissue(), factor) for factor in (1, 4, 8)])
    drop_tiles(path, 2, {3})
    drop_tiles(path, 3, {0})
    for level, factor in (1, 4), (2, 8):
        assert_array_equal(pixels(path, level=level), shrunk(tissue(), factor))
    assert gigatrain.open(path, background="auto")[:, 400, 400].tolist() == list(STAIN)


def test_one_channels_empty_tile_is_filled(tmp_path):
    values = noise(2, 64, 64, dtype=np.uint16)
    pictures = [values.repeat(2, 1).repeat(2, 2), values]
    path = write_pages(tmp_path / "a.tif", pictures, planarconfig="separate", photometric=1)
    drop_tiles(path, 1, {1})
    assert_array_equal(gigatrain.open(path, level=1)[:], values)


def test_what_no_level_has_is_white_and_costs_no_reading(tmp_path, monkeypatch):
    path = write_slide(tmp_path / "a.tif", tissue(), factors=(1, 2, 4))
    for page, tiles in enumerate([range(32), range(8), range(2)]):
        drop_tiles(path, page, tiles)
    image, decode, numbers = gigatrain.open(path, level=2), TiffLevel._decode, []
    monkeypatch.setattr(TiffLevel, "_decode", lambda *a: numbers.append(a[2]) or decode(*a))
    assert (image[:, :64] == 255).all() and len(numbers) == 2


def write_zarr(path, pictures, factors, name=""):
    axes = [{"name": "c"}, *({"name": axis, "unit": "micrometer"} for axis in "yx")]
    scales = [[{"type": "scale", "scale": [1, 0.5 * f, 0.5 * f]}] for f in factors]
    sets = [{"path": str(k), "coordinateTransformations": s} for k, s in enumerate(scales)]
    attributes = {"multiscales": [{"name": name, "axes": axes, "datasets": sets}]}
    group = zarr.create_group(path, attributes=attributes)
    for k, picture in enumerate(pictures):
        group.create_array(str(k), data=np.moveaxis(picture, -1, 0), chunks=(3, 64, 64))


@pytest.mark.parametrize("form", ["dicom", "sparse dicom", "tiff", "zarr"])
def test_levels_padded_to_whole_tiles_stay_in_place(form, tmp_path):
    path, picture, factors = tmp_path / "a", tissue(576, 704), (1, 2, 4, 16)
    pictures = [padded(shrunk(picture, factor)) for factor in factors]
    if form == "zarr":
        write_zarr(path, pictures, factors)
    elif form == "tiff":
        with tifffile.TiffWriter(path) as writer:
            for level, f in zip(pictures, factors, strict=True):
                tags = {"resolution": (2e4 / f,) * 2, "resolutionunit": 3, "metadata": None}
                writer.write(level, tile=(64, 64), subfiletype=int(f > 1), **tags)
    else:
        path.mkdir()
        for level, f in zip(pictures, factors, strict=True):
            keep = range(level[..., 0].size // 64**2) if "sparse" in form else None
            write_level(path / f"{f}.dcm", [level], 0.0005 * f, keep=keep)
    for level, factor in enumerate(factors):
        assert gigatrain.open(path, level=level).spacing == pytest.approx((0.0005 * factor,) * 2)
        # OpenSlide, which reads sparse colour, blurs edges by a fraction of a pixel.
        found = pixels(path, mpp=0.5 * factor)
        assert_allclose(found, shrunk(picture, factor), atol=10 if "sparse" in form else 0)


@pytest.mark.parametrize("claimed", [(1, 1), (1, 3.95), (1, 40)])
def test_a_levels_spacing_that_its_size_denies_is_ignored(claimed, tmp_path):
    write_zarr(tmp_path / "a", [tissue(), shrunk(tissue(), 4)], claimed)
    assert gigatrain.open(tmp_path / "a", level=1).spacing == (0.002, 0.002)


def test_a_zarr_whose_label_comes_first(tmp_path):
    zarr.create_group(tmp_path / "a")
    for k, name in enumerate(["label", "overview", "20x_01"]):
        write_zarr(tmp_path / f"a/{k}", [noise(8, 8, 3, seed=k)], [1], name)
    assert_array_equal(pixels(tmp_path / "a"), noise(8, 8, 3, seed=2))
    write_zarr(tmp_path / "a/3", [noise(8, 8, 3, seed=3)], [1], "20x_02")
    with pytest.raises(gigatrain.Error, match=r"2 separate images.*a/2"):
        gigatrain.open(tmp_path / "a")
    assert_array_equal(pixels(tmp_path / "a/3"), noise(8, 8, 3, seed=3))


@pytest.mark.parametrize("form", ["aperio", "tiff", "dicom slide", "dicom picture"])
def test_ycbcr_jpeg_2000_without_subsampling(form, tmp_path):
    path, picture = tmp_path / "a", tissue(64, 64, np.s_[:32])
    tags = {"syntax": uid.JPEG2000, "encode": ycbcr_stream, "PhotometricInterpretation": "YBR_ICT"}
    if form == "dicom slide":
        write_level(path, [picture], **tags)
    elif form == "dicom picture":
        write_dicom(path, picture, SamplesPerPixel=3, **tags)
    else:
        options = {"shape": picture.shape, "dtype": "uint8", "compression": 33003}
        if form == "aperio":
            options |= {"description": "Aperio Image Library v12\n", "photometric": "rgb"}
        else:
            options |= {"photometric": "ycbcr", "subsampling": (1, 1)}
        write_pages(path, [iter([bytes(ycbcr_stream(picture))])], **options)
    assert_allclose(pixels(path), picture, atol=3)
    if form == "aperio":
        theirs = openslide.OpenSlide(path).read_region((0, 0), 0, (64, 64))
        assert_allclose(pixels(path), np.asarray(theirs)[..., :3], atol=1)


def transformed_stream(tile):
    return imagecodecs.jpeg2k_encode(tile, codecformat="j2k", mct=True)


GREY, COLOUR = noise(100, 150, 1, dtype=np.uint16), noise(100, 150, 3)
SLIDES = {
    "grey": (GREY, {}),
    "sparse grey": (GREY, {"keep": [5, 4, 3, 2, 1, 0]}),
    "grey jpeg-ls": (GREY, {"syntax": uid.JPEGLSLossless, "encode": imagecodecs.jpegls_encode}),
    "jpeg-ls": (COLOUR // 4, {"syntax": uid.JPEGLSLossless, "encode": imagecodecs.jpegls_encode}),
    "deep colour": (noise(100, 150, 3, dtype=np.uint16), {}),
    "jpeg 2000 with its own transform": (
        COLOUR,
        {
            "syntax": uid.JPEG2000,
            "encode": transformed_stream,
            "PhotometricInterpretation": "YBR_ICT",
        },
    ),
}


@pytest.mark.parametrize("name", SLIDES)
def test_dicom_slides_keep_their_values(name, tmp_path):
    picture, tags = SLIDES[name]
    found = pixels(write_level(tmp_path / "a.dcm", [picture], **tags))
    assert_array_equal(found, picture, strict=True)


def test_a_jpeg_dicom_slide_agrees_with_openslide(tmp_path):
    tags = {"encode": imagecodecs.jpeg_encode, "PhotometricInterpretation": "YBR_FULL_422"}
    path = write_level(tmp_path / "a.dcm", [COLOUR], syntax=uid.JPEGBaseline8Bit, **tags)
    theirs = openslide.OpenSlide(path).read_region((0, 0), 0, (150, 100))
    assert_array_equal(pixels(path), np.asarray(theirs)[..., :3])


def test_a_dicom_slides_optical_paths_are_channels_of_one_focal_plane(tmp_path):
    planes = [noise(128, 128, 1, seed=k) for k in range(6)]
    paths = [*item(OpticalPathIdentifier="DAPI"), *item(OpticalPathIdentifier="FITC")]
    tags = {"OpticalPathSequence": paths, "TotalPixelMatrixFocalPlanes": 3}
    write_level(tmp_path / "0.dcm", planes, **tags)
    middle = [shrunk(planes[k], 2) for k in (1, 4)]
    write_level(tmp_path / "1.dcm", middle, 0.001, OpticalPathSequence=paths)
    assert_array_equal(pixels(tmp_path), np.dstack([planes[0], planes[3]]))
    assert widths(tmp_path) == [128]


def test_a_dicom_slide_opens_from_its_label_but_never_as_it(tmp_path):
    label = write_level(tmp_path / "label.dcm", [tissue()], kind="LABEL")
    write_level(tmp_path / "another.dcm", [tissue()], SeriesInstanceUID="1.2.4")
    with pytest.raises(gigatrain.Error, match=r"label.dcm is only the label"):
        gigatrain.open(label)
    write_level(tmp_path / "scan.dcm", [COLOUR])
    assert_array_equal(pixels(label), COLOUR)


def test_a_dicom_level_in_two_files_needs_both(tmp_path):
    header = dcmread(write_level(tmp_path / "0.dcm", [GREY]))
    frames = header.pixel_array
    for first in (0, 3):
        header.NumberOfFrames, header.ConcatenationFrameOffsetNumber = 3, first
        header.PixelData = frames[first : first + 3].tobytes()
        header.save_as(tmp_path / f"{first}.dcm")
    assert_array_equal(pixels(tmp_path), GREY)
    (tmp_path / "3.dcm").unlink()
    with pytest.raises(gigatrain.Error, match="lacks a part"):
        gigatrain.open(tmp_path)


def test_a_dicom_levels_missing_frames_are_filled(tmp_path):
    write_level(tmp_path / "0.dcm", [GREY.repeat(2, 0).repeat(2, 1)])
    write_level(tmp_path / "1.dcm", [GREY], 0.001, keep=[0, 4])
    assert_array_equal(pixels(tmp_path, level=1), GREY)
