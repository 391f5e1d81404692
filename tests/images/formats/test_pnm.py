"""PGM and PPM."""

import numpy as np
import PIL.Image
import pytest

import gigatrain
from gigatrain.errors import Error


@pytest.mark.parametrize(("shape", "dtype"), [((5, 7), "u1"), ((5, 7), "u2"), ((5, 7, 3), "u1")])
def test_pillows_files_keep_their_values(tmp_path, shape, dtype):
    values = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype)
    PIL.Image.fromarray(values).save(tmp_path / "a", "PPM")
    image = gigatrain.open(tmp_path / "a")
    assert image.dtype == dtype
    assert (image[:] == np.moveaxis(np.atleast_3d(values), 2, 0)).all()


@pytest.mark.parametrize(
    "data",
    [
        b"P5\n# 3 3\n2 1 # a comment\n40\n\n ",
        b"P5\r\n2 1\r\n40\r\n\n ",
        b"P5\r2 1\r40\r\n ",
        b"P2\n2 1\n40\n10\n32\n",
    ],
)
def test_pixels_that_look_like_white_space_are_kept(tmp_path, data):
    (tmp_path / "a.pgm").write_bytes(data)
    image = gigatrain.open(tmp_path / "a.pgm")
    assert image[:].tolist() == [[[10, 32]]]
    assert image.normalized(0, 1)[0, 0] == pytest.approx([0.25, 0.8])


@pytest.mark.parametrize("data", [b"P5 2 2 255 abc", b"P5 2 2", b"P2 2 1 255 1 300", b"P2 2 1 9 1"])
def test_a_damaged_file_is_named(tmp_path, data):
    (tmp_path / "a.pgm").write_bytes(data)
    with pytest.raises(Error, match=r"a\.pgm is cut short or damaged"):
        gigatrain.open(tmp_path / "a.pgm")[:]
