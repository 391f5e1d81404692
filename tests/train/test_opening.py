"""Opening a study, as `check` and `fit` do, warns of what is suspicious and of nothing else."""

import json
import logging
import re
import shutil
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

import gigatrain
from gigatrain.config.files import load_config
from gigatrain.distributed.job import Job
from gigatrain.train.opening import open_study
from tests.support.masks import slicer
from tests.support.slides import noise

SIDES = ["train"] * 4 + ["val"] * 2
UNET = "task=segmentation model=unet model.args.widths=[4,8]"


@pytest.fixture
def warnings(run, caplog):
    """Of the study that `check` and `fit` open."""

    def opened(overrides=""):
        caplog.clear()
        logging.getLogger("gigatrain").propagate = True
        config = load_config(Path("run.yaml"), overrides.split())
        open_study(config, Job(), decode="some")
        return "\n".join(r.getMessage() for r in caplog.records if r.levelno == logging.WARNING)

    return opened


def table(**columns):
    columns = {
        "image": [f"{i}.tiff" for i in range(6)],
        "label": "ababab",
        "split": SIDES,
    } | columns
    columns = {name: cells for name, cells in columns.items() if cells}
    lines = [columns, *zip(*columns.values(), strict=True)]
    Path("slides.csv").write_text("\n".join(map(",".join, lines)))


def test_check_and_fit_say_it_and_go_on(run, monkeypatch):
    said = []
    monkeypatch.setattr("tqdm.tqdm.write", lambda text, **_: said.append(text))
    table(label="ababaa")
    printed = run("check run.yaml")
    assert "1 warning" in printed and "No problems found" not in printed
    run("fit run.yaml")
    assert sum("val has only the class 'a'" in text for text in said) == 2


def test_copies_of_an_image_with_two_labels(warnings):
    table()
    assert not warnings()
    shutil.copy("0.tiff", "3.tiff")
    assert "3.tiff is a copy of line 2's image, with another label" in warnings()


@pytest.mark.parametrize(
    ("labels", "setting", "message"),
    [
        ("ababaa", "", "val has only the class 'a'"),
        ("abccab", "", "val has no class 'c'"),
        ("abcdab", "", "val has no class 'c' or 'd'"),
        ("010111", "data.label=[label]", "'label' never varies in val"),
        ("123455", "task=regression", "'label' never varies in val"),
    ],
)
def test_validation_that_cannot_be_scored(labels, setting, message, warnings):
    table(label=labels)
    assert message in warnings(setting)


def test_a_class_for_each_measurement(warnings):
    table(label="123456", split=None)
    assert "6 of the 6 classes have only one patient" in warnings()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.mask_axes=xy", "data.mask_axes does nothing without data.mask"),
        ("data.annotation_origin=image", "data.annotation_origin does nothing without data.mask"),
        ("data.orientation=qform", "data.orientation does nothing for 2D images"),
        ("data.outside=ignore", "data.outside does nothing"),
        ("model.name=nets.py:Net model.pooling=max", "pooling does nothing for a factory"),
        ("data.val_fraction=0.5", "val_fraction does nothing beside the table's val rows"),
        ("task=translation data.target=image data.label=y", "data.label does nothing"),
        ("data.background=keep model.pool_background=true", "nothing where no background is"),
        ("task=translation data.target=image translation.identity=1", "identity does nothing"),
    ],
)
def test_keys_that_do_nothing(setting, message, warnings):
    table()
    assert message in warnings(setting)


@pytest.mark.parametrize("labels", [False, True])
def test_a_class_that_vanishes_in_resampling(labels, warnings):
    for i in range(6):
        mask = np.zeros(gigatrain.open(f"{i}.tiff").shape[1:], np.uint8)
        mask[20:110, 30:130], mask[0, 0] = 1, 2 * (i == 1)
        PIL.Image.fromarray(mask).save(f"{i}.png")
    table(label=None, mask=[f"{i}.png" for i in range(6)])
    setting = UNET + " data.labels.1=1 data.labels.2=2" * labels
    Path("run.yaml").write_text("task: segmentation\ndata: {table: slides.csv}\n")
    assert "line 3: the class '2' of" in (found := warnings(f"{setting} data.mpp=4"))
    assert found.count("vanishes in resampling") == 1
    assert (
        "vanishes in" not in (found := warnings(setting))
        and "no val mask has the class '2'" in found
    )


@pytest.mark.parametrize("speck", [False, True])
@pytest.mark.parametrize("form", ["colours", "names", "mapped names"])
def test_a_colour_or_a_segment_that_vanishes_in_resampling(form, speck, warnings):
    mask = np.zeros((8, 16, 16), np.uint8)
    mask[:, 8:], mask[0, 0, 0] = 1, 2
    mask[:, :8, :8] |= np.uint8(0 if speck else 2)
    labels = {"#00ff00": "liver", "#0000ff": "cyst"}
    if form == "colours":
        names, colours = ("i.png", "m.png"), np.uint8([(0, 0, 0), (0, 255, 0), (0, 0, 255)])
        PIL.Image.fromarray(noise(16, 16, 3)).save(names[0])
        PIL.Image.fromarray(colours[mask[0]]).save(names[1])
    else:
        names = "i.nrrd", "m.seg.nrrd"
        slicer(names[0], noise(8, 16, 16))
        slicer(names[1], mask, [("liver", 0, 1), ("cyst", 0, 2)])
        labels = {"liver": "liver", "cyst": "cyst"} if form == "mapped names" else None
    Path("slides.csv").write_text(f"image,mask,split\n{','.join(names)},train\n")
    data = {"table": "slides.csv", "labels": labels, "source_spacing": 1, "spacing": 4}
    Path("run.yaml").write_text(json.dumps({"task": "segmentation", "data": data}))
    found = re.findall("the class '(.*)' of .* vanishes", warnings())
    assert found == (["cyst"] if speck else [])


def test_an_outline_that_vanishes_in_resampling(warnings):
    def square(name, at, side):
        ring = [[at, at], [at + side, at], [at + side, at + side], [at, at + side], [at, at]]
        geometry = {"type": "Polygon", "coordinates": [ring]}
        return {
            "type": "Feature",
            "geometry": geometry,
            "properties": {"classification": {"name": name}},
        }

    Path("a.geojson").write_text(json.dumps([square("Tumor", 48, 60), square("Mitosis", 32, 2)]))
    table(label=None, mask=["a.geojson"] * 6)
    assert "the class 'Mitosis'" in warnings(f"{UNET} data.mpp=8")
    assert not warnings(f"{UNET} data.mpp=0.5")


def test_a_warning_of_every_file_is_printed_for_a_few(run, monkeypatch):
    said = []
    monkeypatch.setattr("tqdm.tqdm.write", lambda text, **_: said.append(text))
    run("check run.yaml data.mpp=0.25")
    enlarged = [text for text in said if "is enlarged 2 times" in text]
    assert len(enlarged) == 5 and enlarged[-1].endswith("of this kind are not shown.")
