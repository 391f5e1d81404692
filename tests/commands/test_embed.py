"""`embed` writes what a plain loop over the patches gives, and goes on where it stopped."""

import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import openslide
import PIL.Image
import pytest
import torch
from numpy.testing import assert_allclose

import gigatrain
from gigatrain.distributed.job import Job
from gigatrain.features.writing import read_record
from gigatrain.infer import embedders
from gigatrain.infer.ensemble import load_model
from gigatrain.infer.finding import case_of
from gigatrain.store.run import Run
from gigatrain.tasks.pooled.frozen import encode
from tests.support.encoders import MEAN, STD, save_timm
from tests.support.files import write_volumes
from tests.support.pooled import skip_report
from tests.support.slides import write_slide
from tests.support.stored import STORED, copy_stored

EMBED = "--model tiny --patch 32 --output out"
BESIDES = ".gigatrain-embed", "kept-patches"


def read(path):
    with h5py.File(path) as file:
        return {name: file[name][:] for name in file}


@torch.no_grad()
def plain(net, slide, coords, level=0):
    with openslide.OpenSlide(slide) as opened:
        patches = [opened.read_region(at, level, (32, 32)).convert("RGB") for at in coords.tolist()]
    pixels = torch.from_numpy((np.stack(patches) / 255 - MEAN) / STD).permute(0, 3, 1, 2)
    return net.forward_head(net.forward_features(pixels.float()), pre_logits=True).numpy()


@pytest.mark.parametrize("level", [0, 1])
def test_features_are_those_of_the_patches_at_their_coordinates(run, level):
    net, side = save_timm(Path("encoder")), 32 * 2**level
    run(f"embed 2.tiff --model encoder --mpp {0.5 * 2**level} --precision fp32 --output out")
    found = read("out/2.h5")
    assert (found["features"].dtype, found["coords"].dtype) == (np.float32, np.int64)
    assert_allclose(found["features"], plain(net, "2.tiff", found["coords"], level), atol=1e-4)
    corners = set(map(tuple, found["coords"].tolist()))
    tissue = {(x, y) for x in range(0, 130, side) for y in range(0, 110, side)}
    assert tissue <= corners and len(corners) < (212 // side) * (226 // side)
    with h5py.File("out/2.h5") as file:
        assert dict(file["features"].attrs) == {"name": "2", "encoder": "encoder"}
        assert dict(file["coords"].attrs) == {
            "patch_size": 32,
            "patch_size_level0": side,
            "level0_magnification": 20,
            "target_magnification": 20 // 2**level,
            "overlap": 0,
            "name": "2",
            "level0_width": 226,
            "level0_height": 212,
        }


@pytest.mark.parametrize(("given", "used"), [(None, "auto"), ("fp32", "fp32")])
def test_an_encoder_runs_in_the_default_precision_of_fit(monkeypatch, tmp_path, given, used):
    asked = []
    monkeypatch.setattr(embedders, "autocast_dtype", lambda name, kind: asked.append(name))
    embedders.make_embedder(embedders.Settings("tiny", 32, precision=given), [], tmp_path, Job())
    assert asked == [used]


def test_it_resumes_and_replaces_only_its_own_files(run):
    save_timm(Path("encoder"))
    Path("more").mkdir()
    shutil.copy("3.tiff", "more/0.tiff")
    Path("bad.tiff").write_text("no slide")
    line = "embed 0.tiff more 1.tiff --model encoder --precision fp32 --output out"
    assert "1 of 4 images failed" in run(f"{line} bad.tiff", fails=True)
    times = {path.name: path.stat().st_mtime_ns for path in Path("out").glob("*.h5")}
    assert sorted(written()) == ["0-2.h5", "0.h5", "1.h5"]
    shutil.copy("3.tiff", "1.tiff")
    run("embed more 1.tiff 0.tiff --model encoder --precision fp32 --output out")
    assert [n for n, then in times.items() if Path("out", n).stat().st_mtime_ns != then] == ["1.h5"]
    assert_allclose(read("out/1.h5")["features"], read("out/0-2.h5")["features"])
    assert "another model or other settings" in run(f"{line} --mpp 1", fails=True)
    with h5py.File("out/0.h5", "a") as file:
        file["notes"] = 1
    run(line)
    shutil.copy("4.tiff", "0.tiff")
    assert "was edited since" in run(line, fails=True)


@pytest.mark.parametrize(
    "settings",
    [pytest.param("model=encoder model.tune=lora", marks=pytest.mark.slow), "memory.tile=64"],
)
def test_a_run_gives_its_features_and_its_pooled_vector(run, settings, monkeypatch):
    skip_report(monkeypatch)
    save_timm(Path("encoder"))
    Path("slides.csv").write_text("image,label\n0.tiff,a\n1.tiff,b\n")
    run(f"fit run.yaml {settings} model.heads=2 model.standardize=true train.precision=fp32")
    run("embed slides.csv --model runs/run --output out")
    model, found = load_model([Run.open(Path("runs/run"))]), read("out/1.h5")
    image = model.open(case_of(Path("1.tiff"))).images[0].normalized
    module = model.network.module.cpu()
    with torch.no_grad():
        features, mask = module.encode(torch.from_numpy(image[:])[None])
        assert_allclose(found["pooled"], module.pool(features, mask)[0, : module.width], atol=1e-4)
    with h5py.File("out/1.h5") as file:
        columns, rows = (found["coords"] // file["coords"].attrs["patch_size"]).T
    assert len(rows) == mask.sum() and mask[0, 0, rows, columns].all()
    assert_allclose(found["features"], features[0, :, rows, columns].T, atol=1e-4)
    assert "Leave out --patch" in run("embed 0.tiff --model runs/run --mpp 1 --output o", True)


def test_embed_fit_and_predict_take_the_same_patches(run, monkeypatch):
    """The slide has specks, tissue in the last 8 columns, and a patch of pure white in that."""
    skip_report(monkeypatch)
    copy_stored("1d07a9c/frozen")
    picture = np.moveaxis(gigatrain.open("data/s0.tiff")[:], 0, -1).copy()
    picture[:97, 40:], picture[32:64, 96:128] = (200, 140, 190), 255
    write_slide(Path("data/s0.tiff"), picture, mpp=1)
    pooled = []

    def spy(*args):
        pooled.append(spool := encode(*args))
        return spool

    monkeypatch.setattr("gigatrain.tasks.pooled.frozen.encode", spy)
    run("fit frozen.yaml output=new train.epochs=1 train.precision=fp32")
    run("embed data/s0.tiff --model nets.py:encoder --patch 32 --precision fp32 --output named")
    run("embed data/s0.tiff --model new --output by-run")
    named, by_run = read("named/s0.h5"), read("by-run/s0.h5")
    tissue = np.zeros((7, 8), bool)
    tissue[:4, 1:], tissue[1, 3] = True, False
    for found in (named, by_run):  # `predict` opens an image as `embed` does with a run
        assert found["coords"].tolist() == (32 * np.argwhere(tissue)[:, ::-1]).tolist()
    assert_allclose(named["features"], by_run["features"], atol=1e-6)
    (trained_on,) = (spool for spool in pooled if np.array_equal(spool.mask, tissue))
    assert_allclose(next(trained_on.pieces())[1], named["features"], atol=1e-6)


def test_the_picture_shades_what_is_left_out_and_is_no_input(run):
    Path("out").mkdir()
    shutil.copy("2.tiff", "out")
    run(f"embed out {EMBED}")
    picture = np.asarray(PIL.Image.open(path := Path("out/kept-patches/2.png")))
    plain, kept = picture[38:488, 12:492].astype(int), picture[38:488, 504:984]
    assert (kept == plain)[50:230, 70:270].all() and (kept < plain - 30)[350:, 400:].all()
    path.write_text("mine")
    Path("out/2.h5").unlink()
    run(f"embed out {EMBED}")
    assert path.read_text() == "mine" and sorted(written()) == ["2.h5", "2.tiff"]


def test_a_folder_of_an_earlier_release_keeps_its_choice_of_patches(run):
    shutil.copytree(STORED / "1d07a9c", ".", dirs_exist_ok=True)
    before = read("embedded/s0.h5")
    shutil.copy("data/s0.tiff", "again.tiff")
    line = "embed again.tiff --model nets.py:encoder --patch 32 --precision fp32 --output"
    run(f"{line} embedded")
    run(f"{line} new")
    for name, values in before.items():
        assert_allclose(read("embedded/again.h5")[name], values, atol=1e-5)
    assert read("new/again.h5")["coords"][:, 0].max() > before["coords"][:, 0].max()


def test_volumes_get_a_pooled_vector_from_a_run(run, monkeypatch):
    skip_report(monkeypatch)
    write_volumes(Path(), 2)
    run("fit run.yaml data=volumes.csv")
    run("embed v0.nii.gz --model runs/run --output out")
    assert {name: v.shape for name, v in read("out/v0.h5").items()} == {"pooled": (64,)}
    assert "is a volume" in run("embed v0.nii.gz --model tiny --output named", fails=True)


@pytest.mark.slow
def test_two_devices_share_an_image(run):
    line = "embed 2.tiff --model tiny --patch 32 --precision fp32 --output"
    run(f"{line} one")
    command = [sys.executable, "-m", "gigatrain", *f"{line} two --devices 2".split()]
    subprocess.run(command, check=True, timeout=300)
    for name, values in read("one/2.h5").items():
        assert_allclose(read("two/2.h5")[name], values, atol=1e-5)


def written():
    return [path.name for path in Path("out").iterdir() if path.name not in BESIDES]


def change_a_value(file):
    file["features"][-1, -1] += 1


@pytest.mark.parametrize(
    "edit",
    [
        change_a_value,
        lambda file: Path("out/.gigatrain-embed").unlink(),
        lambda file: file["coords"].attrs.create("note", "checked"),
        lambda file: file.create_group("notes"),
    ],
)
def test_an_edited_file_is_kept(edit, run):
    run(f"embed 0.tiff {EMBED}")
    with h5py.File("out/0.h5", "r+") as file:
        edit(file)
    edited = Path("out/0.h5").read_bytes()
    run(f"embed 0.tiff {EMBED}")
    shutil.copy("2.tiff", "0.tiff")
    assert "0.h5 was not written by embed, or was edited" in run(
        f"embed 1.tiff 0.tiff {EMBED}", fails=True
    )
    assert written() == ["0.h5"] and Path("out/0.h5").read_bytes() == edited


def test_a_long_name_is_kept_whole(run):
    stem = "n" * 250
    shutil.copy("0.tiff", f"{stem}.tiff")
    run(f"embed {stem}.tiff {EMBED}")
    assert written() == [f"{stem}.h5"]


def test_a_numbered_file_never_has_the_name_of_another_image(run):
    Path("more").mkdir()
    for source, name in (("1", "more/0"), ("2", "0-2"), ("3", "0-3")):
        shutil.copy(f"{source}.tiff", f"{name}.tiff")
    run(f"embed 0.tiff more/0.tiff 0-2.tiff {EMBED}")
    assert read_record(Path("out/0-2.h5"))["image"] == "../0-2.tiff"
    assert "0-3.h5 has the features of ../more/0.tiff" in run(f"embed 0-3.tiff {EMBED}", fails=True)
