"""Ways in which pictures code their values."""

import struct
import zlib

import numpy as np
import PIL.Image
import pytest
import tifffile
from numpy.testing import assert_array_equal

import gigatrain
from tests.slides import noise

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
