"""Training and predicting from the feature files of other tools."""

import os
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
import torch
from numpy.testing import assert_allclose, assert_array_equal

import gigatrain
from gigatrain.config.files import load_config
from gigatrain.distributed.job import Job
from gigatrain.errors import Error
from gigatrain.features.files import open_features
from gigatrain.features.places import places_on
from gigatrain.images.opening import open_pyramid
from gigatrain.train.trainer import Trainer
from tests.support.pooled import step_of
from tests.support.project import rows

CORNERS = np.array([(x, y) for y in (0, 32) for x in (32, 64, 96)] + [(0, 96)])
FILES = "trident.h5", "clam.h5", "stamp.h5", "old_stamp.h5", "clam.pt", "legacy.pt"


def write(name, values, corners=CORNERS, encoder="uni_v1"):
    """In the layout that its name says. The slides have 0.5 µm a pixel."""
    if name.endswith(".pt"):
        zipped = "legacy" not in name
        return torch.save(torch.from_numpy(values), name, _use_new_zipfile_serialization=zipped)
    with h5py.File(name, "w") as file:
        if "old_stamp" in name:
            file["feats"], file["coords"] = values, corners / 2 * 224 / 256
            file.attrs["tile_size"] = 224
        elif "stamp" in name:
            file["feats"], file["coords"] = values.astype(np.float16), corners / 2
            file.attrs.update(unit="um", tile_size_um=16.0)
        else:
            file["features"], file["coords"] = values, corners
        if "trident" in name:
            file["features"].attrs["encoder"] = encoder
            file["coords"].attrs["patch_size_level0"] = 32


def vectors(seed, width=6):
    values = np.random.default_rng(seed).normal(seed % 2, size=(len(CORNERS), width))
    return values.astype(np.float16).astype(np.float32)


@pytest.fixture
def files(run):
    for number, name in enumerate(FILES):
        write(name, vectors(number))
    splits = 4 * ["train"] + 2 * ["val"]
    lines = (f"{name},{n}.tiff,{'ab'[n % 2]},{splits[n]}\n" for n, name in enumerate(FILES))
    Path("slides.csv").write_text("file,image,label,split\n" + "".join(lines))
    Path("run.yaml").write_text(
        "task: classification\ndata: {table: slides.csv, features: file}\ntrain: {epochs: 1}\n"
    )


def test_every_layout_gives_the_same_vectors_and_places(files):
    for number, name in enumerate(FILES):
        file = open_features(Path(name))
        assert_array_equal(file.vectors[:, :, 0].T, vectors(number))
        places = places_on(file, open_pyramid(Path("0.tiff")))
        if name.endswith(".pt"):
            assert places is None
            continue
        assert_allclose(places.corners[:, ::-1], CORNERS)
        assert_allclose(places.side, 512 if name == "old_stamp.h5" else 32)


def test_fit_evaluate_and_predict(run, files):
    assert "Vectors of 6 values in a file: 7" in run("check run.yaml")
    run("estimate-memory run.yaml")
    settings = "model.heads=2 model.standardize=true memory.tile=3 data.patches=5"
    run(f"fit run.yaml {settings} train.precision=fp32")
    run("evaluate runs/run")
    run("predict slides.csv")
    module, table = gigatrain.load("runs/run").module.cpu(), rows("predictions/predictions.csv")
    with torch.no_grad():
        bags = [torch.from_numpy(vectors(n).T)[None, ..., None] for n in range(len(FILES))]
        expected = [module(bag).softmax(1)[0, 1] for bag in bags]
        weights = module.attention(module.standardize(bags[0]))[0, :, :, 0]
    assert_allclose([float(row["prob_b"]) for row in table], expected, atol=1e-6)
    heat = np.full((5, 9), np.nan)
    heat[tuple(CORNERS.T[::-1] // 32)] = (weights / weights.mean(1, keepdim=True)).mean(0)
    assert_allclose(tifffile.imread("predictions/trident/heatmap.ome.tif"), heat, atol=1e-5)
    assert len(list(Path("predictions").glob("*/preview.png"))) == 4
    assert "trident" not in run("predict trident.h5")  # done, and its heatmap stays
    assert Path("predictions/trident/preview.png").exists()

    Path("new").mkdir()
    write("new/trident.h5", vectors(0), encoder="resnet50")
    write("new/wide.h5", vectors(0, 8))
    errors = run("predict new 0.tiff --output other", fails=True)
    assert "is from resnet50, and the model is for uni_v1" in errors
    assert "wide.h5 has vectors of 8 values, and the model takes 6" in errors
    assert "0.tiff is not a feature file" in errors
    write("clam.h5", vectors(0), CORNERS * 10)
    assert "clam.h5 do not lie on" in run("predict slides.csv", fails=True)


class Hostile:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def only_coords(name):
    with h5py.File(name, "w") as file:
        file["coords"] = CORNERS


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("clam.h5", lambda n: write(n, vectors(0, 8)), "has vectors of 8 values"),
        ("clam.h5", lambda n: write(n, vectors(0)[:0]), "has no vectors"),
        ("clam.h5", lambda n: write(n, vectors(0) * np.nan), "NaN"),
        ("clam.h5", lambda n: write(n, np.zeros((7, 4, 4, 3))), r"shape \(7, 4, 4, 3\)"),
        ("clam.h5", lambda n: os.truncate(n, 0), "is empty"),
        ("clam.h5", lambda n: os.truncate(n, 900), "cut short"),
        ("clam.h5", only_coords, "it holds 'coords'"),
        ("clam.pt", lambda n: os.truncate(n, 900), "cut short"),
        ("clam.pt", lambda n: torch.save(Hostile(), n), "is not a plain tensor"),
        ("clam.pt", lambda n: torch.save({"features": torch.ones(7, 6)}, n), "holds a dict"),
        ("clam.pt", lambda n: torch.save(torch.ones(7, 6).long(), n), "int64 values"),
    ],
)
def test_bad_files_are_named_before_training(files, name, make, message):
    make(name)
    with pytest.raises(Error, match=f"line .*{name}.*{message}"):
        Trainer(step_of(), Job())
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "setting",
    ["model=resnet18", "model.tune=lora", "data.mpp=1", "data.augment=true", "task=segmentation"],
)
def test_keys_for_pixels_are_refused(files, setting):
    with pytest.raises(Error, match="would do nothing"):
        load_config(Path("run.yaml"), [setting])
