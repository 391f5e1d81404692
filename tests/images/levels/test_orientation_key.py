"""`data.orientation` reaches images and masks in training, and is kept for prediction."""

from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import tifffile
from numpy.testing import assert_array_equal
from typer.testing import CliRunner

import gigatrain
from gigatrain.cli.commands import app
from gigatrain.data.masks import labels_in, open_mask
from gigatrain.images.formats import read_pyramid
from gigatrain.images.masks.background import given_mask
from gigatrain.images.masks.labels import open_labels
from gigatrain.images.masks.options import MaskOptions
from tests.support.formats import write_turned
from tests.support.slides import noise


@pytest.mark.slow
def test_a_model_keeps_the_orientation_that_it_was_trained_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for k in range(2):
        write_turned(f"{k}.jpg", PIL.Image.fromarray(noise(16, 32, 3, seed=k)), 6)
    PIL.Image.fromarray(np.tri(32, 16, dtype=np.uint8)).save("upright.png")
    write_turned("tagged.png", PIL.Image.fromarray(np.tri(16, 32, dtype=np.uint8)), 6)
    Path("t.csv").write_text("image,mask,split\n0.jpg,upright.png,train\n1.jpg,tagged.png,val\n")
    Path("c.yaml").write_text(
        "task: segmentation\ndata: {table: t.csv, orientation: exif}\n"
        "model: {name: unet, args: {widths: [4, 8]}}\ntrain: {epochs: 1}\n"
    )
    monkeypatch.setattr("gigatrain.infer.scores.RESAMPLES", 5)
    evaluate = "evaluate", "runs/c"
    for words in ("fit", "c.yaml"), ("predict", "0.jpg"), evaluate:
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
    assert tifffile.imread("predictions/0/mask.ome.tif").shape == (32, 16)
    assert gigatrain.open("0.jpg", orientation="exif").shape == (3, 32, 16)


def test_every_reader_of_a_mask_turns_it_with_its_image(tmp_path, caplog):
    stored = noise(16, 16) % 2
    path = write_turned(tmp_path / "mask.png", PIL.Image.fromarray(stored), 6)
    image = read_pyramid(path, "exif")
    assert labels_in(path, image, None) == {"0", "1"}
    for found in (
        open_mask(path, image, None, {"1": 1}, 0)[0],
        open_labels(path, image, None)[0],
        given_mask(path, image, MaskOptions.new()),
    ):
        assert_array_equal(found, np.rot90(stored, -1))
    assert not caplog.text
