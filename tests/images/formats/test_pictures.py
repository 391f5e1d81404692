"""Ways in which pictures code their values."""

import struct
import zlib

import imagecodecs
import numpy as np
import PIL.Image
import pytest
import tifffile
from numpy.testing import assert_array_equal

import gigatrain
from tests.support.slides import noise

# The first row and column of each pass of an interlaced PNG, and its steps.
PASSES = [
    (0, 0, 8, 8),
    (0, 4, 8, 8),
    (4, 0, 8, 4),
    (0, 2, 4, 4),
    (2, 0, 4, 2),
    (0, 1, 2, 2),
    (1, 0, 2, 1),
]


@pytest.mark.parametrize("depth", [1, 16])
def test_an_interlaced_png(depth, tmp_path):
    values = noise(19, 21, dtype=np.uint16) >> 16 - depth
    pack = np.packbits if depth == 1 else lambda row: row.astype(">u2")
    rows = [b"\0" + pack(row).tobytes() for y, x, dy, dx in PASSES for row in values[y::dy, x::dx]]
    chunks = (
        b"IHDR" + struct.pack(">IIB4B", 21, 19, depth, 0, 0, 0, 1),
        b"IDAT" + zlib.compress(b"".join(rows)),
        b"IEND",
    )
    packed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(packed))
    assert_array_equal(gigatrain.open(tmp_path / "a.png")[0], values)


@pytest.mark.parametrize(
    ("form", "mode"),
    [("TIFF", "1"), ("TIFF", "P"), ("TIFF", "RGBA"), ("GIF", "P"), ("BMP", "1"), ("WEBP", "RGB")],
)
def test_pictures_agree_with_pillow(form, mode, tmp_path):
    PIL.Image.fromarray(noise(19, 21, 3)).convert(mode).save(tmp_path / "a", form)
    with PIL.Image.open(tmp_path / "a") as picture:
        theirs = np.asarray(picture.convert("RGB")).transpose(2, 0, 1)
    ours = gigatrain.open(tmp_path / "a").normalized((0, 0, 0), 1)[:]
    assert_array_equal(np.rint(255 * ours), theirs)


def test_what_is_transparent_is_white(tmp_path):
    picture = np.uint8([[(10, 20, 30, 255), (10, 20, 30, 0)]])
    tifffile.imwrite(tmp_path / "a.tif", picture, photometric="rgb", extrasamples=[2])
    PIL.Image.fromarray(picture).save(tmp_path / "a.png")
    for name in ("a.tif", "a.png"):
        assert gigatrain.open(tmp_path / name)[:, 0].T.tolist() == [[10, 20, 30], [255] * 3]


def test_a_jpeg_past_pillows_own_limit(tmp_path, monkeypatch):
    PIL.Image.new("L", (64, 64), 99).save(tmp_path / "a.jpg")
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 10)
    assert (gigatrain.open(tmp_path / "a.jpg")[:] == 99).all()


@pytest.mark.parametrize("dtype", [np.uint16, np.int16])
def test_deep_colour_jpeg_2000(dtype, tmp_path):
    values = noise(19, 21, 3, dtype=np.uint16).view(dtype)
    (tmp_path / "a.jp2").write_bytes(imagecodecs.jpeg2k_encode(values, level=0))
    assert_array_equal(gigatrain.open(tmp_path / "a.jp2")[:], values.transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("u2", {"compression": "lzw", "predictor": True, "byteorder": ">"}),
        ("i4", {"compression": "zstd", "predictor": True}),
        ("f4", {"compression": "zlib", "predictor": True}),
        ("f2", {"byteorder": ">"}),
        ("u2", {"bitspersample": 12}),
        ("?", {"compression": "packbits"}),
    ],
)
def test_tiff_tiles_of_plain_bytes(dtype, options, tmp_path):
    values = (noise(19, 21) % 7).astype(dtype)
    tifffile.imwrite(tmp_path / "a", values, tile=(16, 16), **options)
    assert_array_equal(gigatrain.open(tmp_path / "a")[0], values)


def test_a_tiff_whose_edge_tiles_are_cropped(tmp_path):
    values = noise(19, 21)
    parts = (values[y : y + 16, x : x + 16].tobytes() for y in (0, 16) for x in (0, 16))
    options = {"shape": values.shape, "dtype": "u1", "tile": (16, 16), "compression": "zlib"}
    tifffile.imwrite(tmp_path / "a", map(zlib.compress, parts), **options)
    assert_array_equal(gigatrain.open(tmp_path / "a")[0], values)


def rare_codec(path):
    tifffile.imwrite(path, noise(16, 16), tile=(16, 16))
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        tiff.pages[0].tags["Compression"].overwrite(32809)


def test_one_file_of_an_ome_set_is_named(tmp_path, caplog):
    path = tmp_path / "a"
    planes = (
        f'<TiffData FirstZ="{z}" PlaneCount="1"><UUID FileName="{name}">{name}</UUID></TiffData>'
        for z, name in enumerate("ab")
    )
    sizes = 'SizeX="9" SizeY="9" SizeZ="2" SizeC="1" SizeT="1" DimensionOrder="XYZCT" Type="uint8"'
    text = f'<OME UUID="a"><Image><Pixels {sizes}>{"".join(planes)}</Pixels></Image></OME>'
    tifffile.imwrite(path, noise(9, 9), description=text, metadata=None)
    gigatrain.open(path)
    assert "a is one file of several" in caplog.text


def deep_jpeg(path):
    path.write_bytes(imagecodecs.jpeg_encode(noise(9, 9, dtype=np.uint16) >> 4, bitspersample=12))


def hex_nrrd(path):
    path.write_text("NRRD0004\ntype: uchar\ndimension: 2\nsizes: 1 1\nencoding: hex\n\nff")


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (rare_codec, "compressed as THUNDERSCAN.*Save it"),
        (deep_jpeg, "12-bit JPEG.*Save it"),
        (hex_nrrd, "encoding is hex.*Save it"),
        (lambda path: path.write_bytes(b"\x89HDF\r\n\x1a\n"), "known format.*bfconvert"),
    ],
)
def test_a_valid_file_that_cannot_be_read_is_not_called_damaged(write, cause, tmp_path):
    write(tmp_path / "a")
    with pytest.raises(gigatrain.Error, match=cause) as caught:
        gigatrain.open(tmp_path / "a")[:]
    assert "damaged" not in str(caught.value)
