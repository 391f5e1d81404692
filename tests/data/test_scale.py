"""`data.scale`, and the cache of pictures that are read at a smaller size."""

import json
import pickle
from pathlib import Path

import h5py
import numpy as np
import PIL.Image
import pytest
import tifffile

import gigatrain
from gigatrain.images.formats import read_pyramid
from gigatrain.images.identity import pixel_digest
from gigatrain.images.levels.pyramid import Scale
from gigatrain.images.storage.arrays import InMemory
from gigatrain.images.views.spatial import Resampled


def photograph(path, height, width, seed=0, **options):
    values = np.random.default_rng(seed).integers(0, 255, (height, width, 3), np.uint8)
    PIL.Image.fromarray(values).save(path, dpi=(72, 72), **options)


def cached_bytes():
    return sum(file.stat().st_size for file in Path("cache").rglob("*.raw"))


@pytest.fixture
def photographs(run, monkeypatch):
    """Six JPEGs of 81×101 with masks, which count as too large to stay in memory."""
    monkeypatch.setattr("gigatrain.images.storage.stored._SMALL", 10_000)
    monkeypatch.setenv("GIGATRAIN_CACHE", str(Path("cache").absolute()))
    mask = np.zeros((81, 101), np.uint8)
    mask[20:60, 30:90] = 1
    PIL.Image.fromarray(mask).save("mask.png")
    for k in range(6):
        photograph(f"{k}.jpg", 81, 101, k)
    rows = (f"{k}.jpg,{k % 2},mask.png" for k in range(6))
    Path("slides.csv").write_text("\n".join(["image,label,mask", *rows]))
    return run


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_shrunk_picture_is_cached_at_that_size_with_the_same_pixels(photographs, orientation):
    (exif := PIL.Image.Exif())[0x112] = orientation
    photograph("a.jpg", 200, 301, exif=exif)
    pyramid = read_pyramid(Path("a.jpg"))
    view = pickle.loads(pickle.dumps(pyramid.view(Scale.of(0.3, 2))))
    pixels, digest = view[:], pixel_digest(pyramid.view(None), Path("a.jpg"))
    assert cached_bytes() == 3 * 60 * 90 + 32
    whole = InMemory(pyramid.levels[0][:])
    assert (pixels == Resampled(whole, view.shape[1:], [1 / 0.3] * 2)[:]).all()
    assert (view[:, 7:20, 9:33] == pixels[:, 7:20, 9:33]).all()
    assert digest == pixel_digest(whole, Path("a.jpg"))
    assert gigatrain.open("a.jpg", source_mpp=1, mpp=4).spacing == (0.004, 0.004)


@pytest.mark.slow
def test_a_classifier_reads_at_its_scale_in_every_command(photographs):
    assert "40×50" in photographs("check run.yaml data.scale=0.5")
    photographs("fit run.yaml data.scale=0.5 output=r")
    stored = json.loads(Path("r/model/model.json").read_text())["preprocessing"]
    assert (stored["scale"], stored["spacing"]) == (0.5, None)
    photographs("fit run.yaml data.scale=0.5 output=r train.epochs=2")
    assert "data.scale was 0.5" in photographs("fit run.yaml data.scale=0.25 output=r", fails=True)
    photographs("evaluate r")
    photographs("embed 0.jpg --model r --output e")
    with h5py.File(next(Path("e").glob("*.h5"))) as file:
        assert 50 < file["coords"][:, 0].max() < 101


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "file"),
    [
        ("segmentation model.args.widths=[4,4] model.pretrained=false", "mask"),
        ("translation translation.kind=reconstruction model.args.width=4", "translated"),
    ],
)
def test_dense_results_are_on_the_files_own_grid(photographs, task, file):
    Path("run.yaml").write_text("data: {table: slides.csv, scale: 0.5}\ntrain: {epochs: 1}\n")
    photographs(f"fit run.yaml task={task} output=r")
    photographs("evaluate r")
    photographs("predict 0.jpg --model r --output p")
    assert tifffile.imread(next(Path("p").rglob(f"{file}.ome.tif"))).shape[-2:] in {
        (81, 101),
        (101, 3),
    }


def test_images_with_a_resolution_are_scaled_only_on_request(run):
    assert "Replace it with data.mpp: 1" in run("check run.yaml data.scale=0.5", fails=True)
    assert "not both" in run("check run.yaml data.scale=0.5 data.mpp=1", fails=True)
    assert "0.5 of the stored size" in run("check run.yaml data.scale=0.5 data.spacing=stored")
