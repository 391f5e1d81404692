"""Every format gives back what was written, in any region, thread and process, or is refused."""

import gzip
import multiprocessing
import operator
import struct
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import nibabel
import nrrd
import numpy as np
import PIL.Image
import pytest
import tifffile
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from pydicom import uid

import gigatrain
from gigatrain.images.formats import looks_like_image, png, read_pyramid, tiff
from gigatrain.images.storage import stored
from tests.support.formats import BYTES, RGB, VOLUME, last, metaimage
from tests.support.slides import noise, sample, write_dicom, write_nifti, write_series
from tests.support.views import VIEWS, regions

GREY, COLOUR = noise(1, 45, 52, dtype=np.uint16), noise(3, 45, 52, dtype=np.uint16)
CHANNELS = noise(2, 11, 45, 52, dtype=np.uint16)


def tiff_with(**options):
    return lambda path, values: tifffile.imwrite(path, values.squeeze(), **options)


def dicom_with(syntax=None, encode=None, **tags):
    def write(path, values):
        values = last(values) if len(values) == 3 else values[0]
        write_dicom(path, values, syntax, encode, **tags)

    return write


def nrrd_with(encoding):
    return lambda path, v: nrrd.write(str(path), v[0], {"encoding": encoding}, index_order="C")


def nifti_with(pack):
    return lambda path, v: path.write_bytes(pack(nibabel.Nifti1Image(last(v), None).to_bytes()))


def npy(path, values):
    with path.open("wb") as stream:
        np.save(stream, values)


def slices(path, values):
    path.mkdir()
    for k, plane in enumerate(values[0]):
        (path / f"slice{k}.png").write_bytes(imagecodecs.png_encode(plane))


def page_by_page(path, values):
    with tifffile.TiffWriter(path) as writer:
        for plane in values[0]:
            writer.write(plane)


def ome_zarr(path, values):
    axes = [{"name": "c"}, *({"name": name, "unit": "micrometer"} for name in "zyx")]
    scale = [{"type": "scale", "scale": [1, 4, 2, 2]}]
    scales = [{"axes": axes, "datasets": [{"path": "s0", "coordinateTransformations": scale}]}]
    group = zarr.create_group(path, attributes={"ome": {"multiscales": scales}})
    group.create_array("s0", data=values, chunks=(1, 8, 32, 32))


FORMATS = {
    "png": (GREY, lambda path, v: path.write_bytes(imagecodecs.png_encode(v[0]))),
    "colour png": (COLOUR, lambda path, v: path.write_bytes(imagecodecs.png_encode(last(v)))),
    "bmp": (BYTES, lambda path, v: PIL.Image.fromarray(last(v)).save(path, "BMP")),
    "jp2": (GREY, lambda path, v: path.write_bytes(imagecodecs.jpeg2k_encode(v[0], level=0))),
    "plain tiff": (GREY, tiff_with(byteorder=">")),
    "tiled tiff": (COLOUR, tiff_with(tile=(16, 16), photometric="rgb", planarconfig="separate")),
    "tiff stack": (VOLUME, tiff_with(compression="zlib")),
    "tiff page by page": (VOLUME, page_by_page),
    "ome stack": (CHANNELS, tiff_with(ome=True, tile=(32, 32), metadata={"axes": "CZYX"})),
    "imagej": (CHANNELS, lambda path, v: tifffile.imwrite(path, v.swapaxes(0, 1), imagej=True)),
    "dicom": (GREY, dicom_with()),
    "colour dicom": (BYTES, dicom_with(**RGB)),
    "deflated dicom": (VOLUME, dicom_with(uid.DeflatedExplicitVRLittleEndian)),
    "jpeg-ls frames": (CHANNELS[:1], dicom_with(uid.JPEGLSLossless, imagecodecs.jpegls_encode)),
    "jpeg 2000 frames": (VOLUME, dicom_with(uid.JPEG2000Lossless, imagecodecs.jpeg2k_encode)),
    "htj2k": (GREY, dicom_with(uid.HTJ2KLossless, imagecodecs.htj2k_encode)),
    "dicom series": (VOLUME, lambda path, v: write_series(path, v[0])),
    "nifti": (CHANNELS, nifti_with(bytes)),
    "gzipped nifti": (CHANNELS, nifti_with(gzip.compress)),
    "gzip in parts": (
        VOLUME,
        nifti_with(lambda b: gzip.compress(b[:999]) + gzip.compress(b[999:])),
    ),
    **{f"{name} nrrd": (VOLUME, nrrd_with(name)) for name in ("raw", "gzip", "bzip2")},
    "mha": (VOLUME, metaimage),
    "compressed mha": (VOLUME, lambda path, v: metaimage(path, v, True)),
    "npy": (CHANNELS, npy),
    "fortran npy": (VOLUME, lambda path, v: npy(path, np.asfortranarray(v[0]))),
    "slices": (CHANNELS[:1], slices),
    "zarr": (VOLUME, lambda path, v: zarr.create_array(path, data=v[0], chunks=(8, 32, 32))),
    "ome-zarr": (CHANNELS, ome_zarr),
}
FOLDERS = "dicom series", "slices", "zarr", "ome-zarr"


def written(name, folder):
    """Under a name that says nothing of the format."""
    values, write = FORMATS[name]
    write(folder / f"{name}.dat", values)
    return folder / f"{name}.dat"


def cached_files(folder):
    """Entries, part files and their locks: all but the cache's own two files."""
    return [file for file in folder.glob("*") if file.name not in ("lock", "total")]


@pytest.fixture
def always_on_disk(monkeypatch):
    monkeypatch.setattr(stored, "_SMALL", 0)


@pytest.mark.parametrize("name", FORMATS)
def test_any_region_is_what_was_written(name, tmp_path, always_on_disk):
    values, image = FORMATS[name][0], gigatrain.open(written(name, tmp_path))
    assert (image.shape, image.dtype) == (values.shape, values.dtype)
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(image.__getitem__, regions(image)))
    for region, part in zip(regions(image), parts, strict=True):
        assert_array_equal(part, values[region])
    image._pyramid.levels[0].check(1e9)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_formats_and_views_read_alike_in_other_processes(method, tmp_path, always_on_disk):
    images = [gigatrain.open(written(name, tmp_path)) for name in FORMATS]
    images += [gigatrain.open(sample(f"wsi/{name}")) for name in ("small.svs", "dicom_boxes")]
    images += [view(rank) for view in VIEWS.values() for rank in (2, 3)]
    wholes = [image[:] for image in images]
    with multiprocessing.get_context(method).Pool(2) as pool:
        for image, whole in zip(images, wholes, strict=True):
            jobs = [(image, region) for region in regions(image)[:3]]
            for (_, region), part in zip(jobs, pool.starmap(operator.getitem, jobs), strict=True):
                assert_array_equal(part, whole[region])


@pytest.mark.parametrize("share", [0.002, 0.6])
@pytest.mark.parametrize("name", [name for name in FORMATS if name not in FOLDERS])
def test_a_file_cut_short_is_refused_by_name(name, share, tmp_path):
    path = written(name, tmp_path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(gigatrain.Error, match=f"{name}.dat"):
        gigatrain.open(path)


@pytest.mark.parametrize("keep", [0, 300, 2000])
@pytest.mark.parametrize(("name", "file"), [("slices", "slice10.png"), ("dicom series", "1.dcm")])
def test_a_slice_cut_short_is_named(name, file, keep, tmp_path):
    path = written(name, tmp_path) / file
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(gigatrain.Error, match=f"{file} is cut short"):
        gigatrain.open(path.parent)


@pytest.mark.parametrize("name", ["png", "gzipped nifti", "compressed mha", "tiff stack", "zarr"])
def test_damage_inside_is_never_read_as_pixels(name, tmp_path, always_on_disk, cache_folder):
    path = written(name, tmp_path)
    file = path / "c/0/0/0" if path.is_dir() else path
    data = bytearray(file.read_bytes())
    at = 0 if path.is_dir() else len(data) // 3
    data[at : at + 50] = bytes(50)
    file.write_bytes(data)
    with pytest.raises(gigatrain.Error, match=f"{name}.dat is .*damaged"):
        gigatrain.open(path)[:]
    assert not cached_files(cache_folder)


def huge_png(path, side):
    data = bytearray(imagecodecs.png_encode(GREY[0]))
    data[16:24] = struct.pack(">II", side, side)
    path.write_bytes(data)


def huge_tiff(path):
    tifffile.imwrite(path, GREY[0], metadata=None)
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages[0].tags["ImageWidth"].overwrite(2**31)


def huge_nifti(path):
    header = nibabel.Nifti1Image(VOLUME[0], None).header
    header.set_data_shape((9000,) * 3)
    path.write_bytes(gzip.compress(header.binaryblock))


def huge_jpeg(path):
    data = bytearray(imagecodecs.jpeg_encode(last(BYTES)))
    at = data.index(b"\xff\xc0") + 5
    data[at : at + 4] = struct.pack(">HH", 65000, 65000)
    path.write_bytes(data)


def ome(path, doctype="", depth=1):
    sizes = f'SizeX="52" SizeY="45" SizeZ="{depth}" SizeC="1" SizeT="1"'
    pixels = f'<Pixels {sizes} DimensionOrder="XYZCT" Type="uint16"><TiffData/></Pixels>'
    text = f'<?xml version="1.0"?>{doctype}<OME><Image>{pixels}</Image></OME>'
    tifffile.imwrite(path, GREY[0], description=text, metadata=None)


ENTITIES = "".join(f'<!ENTITY e{k + 1} "{f"&e{k};" * 10}">' for k in range(9))
ABSURD = {
    "png past the limit": (lambda path: huge_png(path, 2**30), "no real image"),
    "png past its bytes": (lambda path: huge_png(path, 10**6), "too small"),
    "tiff": (huge_tiff, "no real image"),
    "nifti": (huge_nifti, "cannot hold"),
    "jpeg": (huge_jpeg, "only be decoded whole"),
    "mha": (lambda path: metaimage(path, VOLUME, size="999999 999999 999999"), "no real image"),
    "dicom": (lambda path: write_dicom(path, GREY[0], NumberOfFrames=10**9), "no real image"),
    "zarr": (lambda p: zarr.create_array(p, shape=(2**30,) * 2, chunks=(9, 9), dtype="u1"), "real"),
    "ome planes": (lambda path: ome(path, depth=10**6), "too small"),
    "ome planes elsewhere": (lambda path: ome(path, depth=3), "missing"),
    "entities": (lambda p: ome(p, f'<!DOCTYPE OME [<!ENTITY e0 "a">{ENTITIES}]>'), "entities"),
    "objects": (lambda path: npy(path, np.array([[None] * 9] * 9)), "object|damaged"),
    "wrong syntax": (lambda p: write_dicom(p, GREY[0], uid.MPEG2MPML, bytes), "MPEG2"),
}


@pytest.mark.parametrize("name", ABSURD)
def test_absurd_headers_are_refused_quickly(name, tmp_path):
    write, cause = ABSURD[name]
    write(tmp_path / "odd")
    start = time.process_time()
    with pytest.raises(gigatrain.Error, match=f"odd .*({cause})"):
        gigatrain.open(tmp_path / "odd")
    assert time.process_time() - start < 1


def test_a_jpeg_is_whole_or_refused(tmp_path):
    data = imagecodecs.jpeg_encode(last(BYTES))
    (tmp_path / "a.png").write_bytes(data)
    assert_allclose(
        last(gigatrain.open(tmp_path / "a.png")[:]), imagecodecs.jpeg_decode(data), atol=1
    )
    (tmp_path / "b.png").write_bytes(data[:-500])
    with pytest.raises(gigatrain.Error, match=r"b.png is cut short"):
        gigatrain.open(tmp_path / "b.png")


@pytest.mark.parametrize("mode", ["1", "P", "LA", "RGBA", "RGB"])
def test_png_in_bands_agrees_with_pillow(mode, tmp_path, monkeypatch):
    monkeypatch.setattr(png, "_BAND", 100)
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 10)
    picture = PIL.Image.fromarray(last(BYTES.cumsum(1, np.uint8) // 3))
    picture = picture.quantize(13) if mode == "P" else picture.convert(mode)
    picture.save(tmp_path / "a.png")
    shown = np.atleast_3d(picture.convert({"1": "L", "LA": "L"}.get(mode, "RGB"))) / 255
    assert_allclose(last(gigatrain.open(tmp_path / "a.png").normalized(0, 1)[:]), shown, atol=1e-6)


def test_one_large_strip_is_decoded_once(tmp_path, monkeypatch, always_on_disk, cache_folder):
    monkeypatch.setattr(tiff, "_LARGEST_PIECE", 100)
    tifffile.imwrite(tmp_path / "a.tif", last(COLOUR), compression="lzw", rowsperstrip=45)
    assert_array_equal(gigatrain.open(tmp_path / "a.tif")[:, 5:9], COLOUR[:, 5:9])
    assert len(cached_files(cache_folder)) == 1


def test_the_cache_is_bounded_and_never_stale(tmp_path, monkeypatch, always_on_disk, cache_folder):
    monkeypatch.setenv("GIGATRAIN_CACHE_SIZE", str(3 * VOLUME.nbytes))
    for k in range(7):
        path = write_nifti(tmp_path / f"{k % 5}.nii.gz", VOLUME[0] // (k + 1))
        assert_array_equal(gigatrain.open(path)[:], VOLUME // (k + 1))
    assert sum(file.stat().st_size for file in cached_files(cache_folder)) == 3 * VOLUME.nbytes


@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_fill_the_cache_together(tmp_path, always_on_disk, cache_folder):
    image = gigatrain.open(written("gzipped nifti", tmp_path))
    with multiprocessing.get_context("fork").Pool(3) as pool:
        for part in pool.starmap(operator.getitem, [(image, ...)] * 6):
            assert_array_equal(part, CHANNELS)
    assert [file.suffix for file in cached_files(cache_folder)] == [".raw"]


def test_a_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch, always_on_disk):
    path = written("png", tmp_path)
    monkeypatch.setenv("GIGATRAIN_CACHE", str(path))
    with pytest.raises(gigatrain.Error, match=r"png.dat must be decoded.*GIGATRAIN_CACHE"):
        gigatrain.open(path)[:]


@pytest.mark.parametrize("name", ["a.nii.gz", "a.png"])
def test_decoding_never_holds_the_image(name, tmp_path):
    values = np.zeros((256, 512, 512), np.uint8)
    values[:, 7, 9] = 1
    if name == "a.png":
        (tmp_path / name).write_bytes(imagecodecs.png_encode(values.reshape(8192, -1), level=1))
    else:
        write_nifti(tmp_path / name, values.T)
    image = gigatrain.open(tmp_path / name)
    tracemalloc.start()
    assert image[..., :10, :10].any() or image[..., :10, 3584:3600].any()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes * 0.6


def test_libraries_are_imported_only_when_needed(tmp_path):
    heavy = {"torch", "pydicom", "nibabel", "nrrd", "zarr", "openslide", "tifffile"}
    code = "import sys, gigatrain; gigatrain.open(sys.argv[1])[:]; print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code, written("npy", tmp_path)], capture_output=True
    )
    loaded = set(done.stdout.decode().split())
    assert "gigatrain.images.formats.npy" in loaded and not heavy & loaded


def test_every_format_puts_a_voxel_in_the_same_place(tmp_path):
    # In LPS, x runs along P, y along S and z along L.
    steps, origin = np.array([(0, 1.0, 0), (0, 0, 2), (3, 0, 0)]), (10, 20, 30)
    affine = np.array([(0, 0, -3, -10), (-1, 0, 0, -20), (0, 2, 0, 30), (0, 0, 0, 1.0)])
    write_nifti(tmp_path / "a.nii", VOLUME[0].T, affine)
    header = {"space": "left-posterior-superior", "space directions": steps, "space origin": origin}
    nrrd.write(str(tmp_path / "a.nrrd"), VOLUME[0].T, header)
    place = "TransformMatrix = 0 1 0 0 0 1 1 0 0\nOffset = 10 20 30\nElementSpacing = 1 2 3\n"
    metaimage(tmp_path / "a.mha", VOLUME, more=place)
    (tmp_path / "dicom").mkdir()
    for k, plane in enumerate(VOLUME[0]):
        tags = {"ImageOrientationPatient": [0, 1, 0, 0, 0, 1], "PixelSpacing": [2, 1]}
        position = [10 + 3 * k, 20, 30]
        write_dicom(tmp_path / f"dicom/{k}", plane, ImagePositionPatient=position, **tags)
    expected = VOLUME.transpose(0, 2, 3, 1)[:, :, ::-1, ::-1]
    for name in ("a.nii", "a.nrrd", "a.mha", "dicom"):
        pyramid = read_pyramid(tmp_path / name)
        assert_allclose(pyramid.affine, affine if name == "a.nii" else affine[:, [2, 1, 0, 3]])
        assert_array_equal(pyramid.view(None)[:], expected)
        assert pyramid.view(None).spacing == pytest.approx((2, 1, 3))


def test_the_spacing_of_stacks(tmp_path):
    sizes = {"axes": "ZYX", "PhysicalSizeZ": 4, "PhysicalSizeY": 2, "PhysicalSizeX": 2}
    tifffile.imwrite(tmp_path / "a", VOLUME[0], ome=True, metadata=sizes)
    sizes = {"axes": "ZYX", "spacing": 4, "unit": "um"}
    tifffile.imwrite(tmp_path / "b", VOLUME[0], imagej=True, resolution=(0.5, 0.5), metadata=sizes)
    for path in (tmp_path / "a", tmp_path / "b", written("ome-zarr", tmp_path)):
        assert gigatrain.open(path).spacing == pytest.approx((4e-3, 2e-3, 2e-3))


def test_a_nifti_pair(tmp_path):
    nibabel.save(nibabel.Nifti1Pair(VOLUME[0], np.eye(4)), tmp_path / "a.img")
    assert_array_equal(gigatrain.open(tmp_path / "a.hdr")[:], VOLUME)


def test_numbered_pictures_are_one_image_only_if_they_follow_on(tmp_path):
    slices(tmp_path / "cases", CHANNELS[:1])
    slices(tmp_path / "volume", (CHANNELS[:1] // 16).cumsum(1, np.uint16))
    assert looks_like_image(tmp_path / "volume") and not looks_like_image(tmp_path / "cases")


@pytest.mark.parametrize("share", [1, 0.02], ids=["photographs", "masks"])
def test_separate_pictures_are_no_volume_even_if_the_first_and_last_stand_out(share, tmp_path):
    random = np.random.default_rng(0)
    pictures = (random.random((1, 12, 40, 40)) < share) * random.integers(60, size=(1, 12, 40, 40))
    pictures[:, [0, -1]] = random.integers(255, size=(2, 40, 40))
    slices(tmp_path / "cases", pictures.astype(np.uint8))
    assert not looks_like_image(tmp_path / "cases")
