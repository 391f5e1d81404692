"""How masks and background are read, through the commands and when a run goes on."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import safetensors.torch

from gigatrain.data.inputs import measuring
from gigatrain.images import opening
from gigatrain.images.masks.background import Detector
from gigatrain.images.masks.options import MaskOptions
from tests.support.annotations import feature, square
from tests.support.masks import NAMED, ORGANS, SWAPPED, slicer
from tests.support.project import rows
from tests.support.slides import noise, write_nifti, write_slide
from tests.support.studies import opened_by

SEGMENT = "task=segmentation model.name=unet model.args.widths=[4,8]"
BRIGHT = """import torch
def make(in_channels, num_classes):
    layer = torch.nn.Conv2d(1, 2, 1)
    layer.weight.data = torch.tensor([0.0, 10]).view(2, 1, 1, 1)
    layer.bias.data = torch.tensor([1.0, 0])
    return layer
"""


def card(run):
    return json.loads(Path(run, "model/model.json").read_text())


def as_in_the_first_release(patch):
    """A run so begun has detector 1 and Slicer's values as classes."""
    measure = measuring.measure

    def first(*arguments):
        found = measure(*arguments)
        background = found.background and replace(found.background, version=1)
        masks = MaskOptions()
        return found.model_copy(update={"background": background, "masks": masks})

    patch.setattr(measuring, "measure", first)


@pytest.mark.slow
def test_a_run_goes_on_and_predicts_with_its_own_detector(run, monkeypatch):
    for i in range(6):
        picture = np.pad(np.full((200, 200, 3), 242, np.uint8), ((8, 8), (8, 8), (0, 0)))
        picture[40:80, 40:80] = 150 + 9 * i, 100, 170
        write_slide(f"{i}.tiff", picture)
    run("fit run.yaml output=new")
    fit = "fit run.yaml train.schedule=constant train.warmup=0"  # rates that ignore the length
    with monkeypatch.context() as patch:
        as_in_the_first_release(patch)
        run(f"{fit} output=old")
        run(f"{fit} output=whole train.epochs=2")
    run(f"{fit} output=old train.epochs=2")
    old, whole = (
        safetensors.torch.load_file(f"{name}/checkpoints/last.safetensors")
        for name in ("old", "whole")
    )
    assert all(old[key].equal(whole[key]) for key in whole)
    for name, version, glass in (("old", 1, 242), ("new", 3, 255)):
        assert Detector(**card(name)["preprocessing"]["background"]) == Detector("glass", version)
        (opened,) = opened_by(name, "0.tiff")
        assert opened.scaled.image[0, 150, 150] == glass


@pytest.mark.slow
def test_segment_names_are_the_classes_of_a_new_run_only(run, monkeypatch):
    for name in "ab":
        slicer(f"{name}.nrrd", noise(6, 8, 10, seed=ord(name)))
        slicer(f"{name}.seg.nrrd", ORGANS, NAMED)
    Path("slides.csv").write_text(
        "image,mask,split\na.nrrd,a.seg.nrrd,train\nb.nrrd,b.seg.nrrd,val\n"
    )
    with monkeypatch.context() as patch:
        as_in_the_first_release(patch)
        run(f"fit run.yaml {SEGMENT} output=old")
    assert run(f"fit run.yaml {SEGMENT} output=old train.epochs=2").startswith("epoch 2")
    assert card("old")["classes"] == ["background", "1", "2"]
    run(f"fit run.yaml {SEGMENT} output=new")
    assert card("new")["classes"] == ["background", "cyst", "liver"]
    slicer("b.seg.nrrd", SWAPPED, [("cyst", 0, 1), ("liver", 0, 2)])
    run(f"fit run.yaml {SEGMENT} output=swapped")
    assert rows("swapped/metrics.csv") == rows("new/metrics.csv")


def test_mask_axes_reaches_the_labels(run):
    where = np.zeros((64, 64), np.uint8)
    where[4:20, 30:60] = 1
    PIL.Image.fromarray(noise(64, 64, 3)).save("image.png")
    PIL.Image.fromarray(where).save("where.png")
    write_nifti("mask.nii", where.T)
    Path("slides.csv").write_text("image,mask,split,fg\nimage.png,mask.nii,train,where.png\n")
    # All but the labelled and the true place is skipped, so a right mask leaves no background.
    check = f"check run.yaml {SEGMENT} data.foreground=fg data.mask_axes="
    assert "  background:" not in run(check + "xy") and "  background: 11.7%" in run(check + "yx")


@pytest.mark.parametrize(("origin", "corner"), [("bounds", [26, 12]), ("image", [30, 20])])
def test_outlines_are_written_from_the_origin_that_they_were_read_from(
    origin, corner, run, monkeypatch
):
    read = opening.read_pyramid
    monkeypatch.setattr(opening, "read_pyramid", lambda *a: replace(read(*a), bounds=(8, 4)))
    picture = np.zeros((48, 64), np.uint8)
    picture[20:30, 30:50] = 255
    PIL.Image.fromarray(picture).save("image.png")
    Path("bright.py").write_text(BRIGHT)
    x, y = corner
    Path("drawn.geojson").write_text(json.dumps(feature([square(x, y, x + 20, y + 10)])))
    Path("slides.csv").write_text(
        "image,mask,split\nimage.png,drawn.geojson,train\nlarger.png,drawn.geojson,val\n"
    )
    PIL.Image.fromarray(np.pad(picture, (0, 16))).save("larger.png")
    run(f"fit run.yaml task=segmentation model.name=bright.py:make data.annotation_origin={origin}")
    assert float(rows("runs/run/metrics.csv")[0]["val_dice"]) == 1
    run("predict image.png")
    (found,) = json.loads(Path("predictions/image/annotations.geojson").read_text())["features"]
    ring = np.array(found["geometry"]["coordinates"][0])
    assert ring.min(0).tolist() == corner and ring.max(0).tolist() == [x + 20, y + 10]
