"""`init` writes a config for a folder or a table, and asks where it cannot tell."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import yaml

from gigatrain.config.files import load_config
from tests.support.files import write_volumes
from tests.support.project import rows

pytestmark = pytest.mark.usefixtures("untimed_init")


def test_init_from_a_folder_of_classes(run):
    for i in range(6):
        Path("data", "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        shutil.move(f"{i}.tiff", f"data/{'ab'[i % 2]}")
    run("init data")
    assert "train images: 4 (2 'a', 2 'b')" in run("check config.yaml")
    assert "exists" in run("init data", fails=True)


def test_init_from_folders_of_images_and_masks(run):
    write_volumes(Path())
    for name, letter in (("imagesTr", "v"), ("labelsTr", "m")):
        Path("data", name).mkdir(parents=True)
        for i in range(4):
            shutil.move(f"{letter}{i}.nii.gz", f"data/{name}/case_{i}.nii.gz")
    run("init data")
    assert rows("config.csv")[1]["mask"] == "data/labelsTr/case_1.nii.gz"
    assert re.search(r"2: [\d.]+% of the pixels, in 3 images", run("check config.yaml"))


def test_init_finds_the_files_that_ids_stand_for(run):
    Path("train_images").mkdir()
    for i in range(6):
        shutil.move(f"{i}.tiff", f"train_images/id{i}.tiff")
    lines = "".join(f"id{i};A;{i % 2};P{i // 2}\n" for i in range(6))
    Path("train.csv").write_text("image_id;site: #1;isup grade;Patient ID\n" + lines)
    run("init train.csv")
    data = load_config(Path("config.yaml")).data
    assert (data.image, data.label) == ("train_images/{image_id}.tiff", "isup grade")


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{side}/images/{n}.tiff", "{side}/masks/{n}.tiff"),
        ("{side}/c{n}/imaging.tiff", "{side}/c{n}/segmentation.tiff"),
    ],
)
def test_init_gives_each_image_its_own_mask(image, mask, run):
    places = [{"side": side, "n": n} for side in ("train", "val") for n in (0, 1)]
    expected = [
        {"image": f"d/{image}".format(**p), "mask": f"d/{mask}".format(**p), "split": p["side"]}
        for p in places
    ]
    for name in (row[column] for row in expected for column in ("image", "mask")):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(name, np.eye(16, dtype=np.uint8))
    run("init d")
    assert rows("config.csv") == expected


def test_init_from_a_table_with_row_numbers_and_patients_folders(run):
    for i in range(6):
        Path(f"P{i}").mkdir()
    Path("t.csv").write_text(
        ",image,label,patient\n" + "".join(f"{i},{i}.tiff,{i % 2},P{i}\n" for i in range(6))
    )
    run("init t.csv")
    config = load_config(Path("config.yaml"))
    assert (config.task, config.data.image) == ("classification", "image")


def guessed(run, header, line, count=6):
    Path("t.csv").write_text("\n".join([header, *map(line, range(count))]))
    printed = run("init t.csv")
    return load_config(Path("config.yaml")), printed


@pytest.mark.parametrize(
    ("header", "cells"),
    [("case_id", "c{p}"), ("PatientID", "{p}"), ("slide", "TCGA-A1-000{p}-01Z"), ("fold", "{p}")],
)
def test_init_takes_no_patient_or_fold_for_the_label(header, cells, run):
    row = "{i}.tiff," + cells + ",{label}"
    config, _ = guessed(
        run, f"image,{header},her2", lambda i: row.format(i=i, p=i // 2, label=i % 2)
    )
    assert config.data.label == "her2"


def test_init_finds_barcodes_in_file_names_and_a_split_of_another_name(run):
    for i in range(6):
        shutil.move(f"{i}.tiff", f"TCGA-A1-000{i // 2}-DX{i}.tiff")
    sides = "train", "train", "valid"
    guessed(run, "file,set,y", lambda i: f"TCGA-A1-000{i // 2}-DX{i}.tiff,{sides[i // 2]},{i % 2}")
    printed = run("check config.yaml")
    assert "train images: 4 (2 '0', 2 '1'); patients: 2" in printed and "No problems" in printed


CELLS = {
    "number": ["310", "45", "61", "77", "45", "980"],
    "binary": list("010101"),
    "name": list("uvwxyz"),
    "words": ["Dead", "Alive"] * 3,
    "status": ["1:DECEASED", "0:LIVING"] * 3,
    "file": [f"{5 - i}.tiff" for i in range(6)],
}


@pytest.mark.parametrize(
    ("columns", "task", "keys", "asked"),
    [
        ("ki67:number", "regression", {"label": "ki67"}, ""),
        ("sex:binary target:number", "regression", {"label": "target"}, ""),
        ("days:number event:binary label:binary", "classification", {"label": "label"}, ""),
        ("name:name", None, {}, "data.label=COLUMN"),
        ("sex:binary her2:binary", None, {}, "data.label=COLUMN"),
        ("stage:binary her2:binary", None, {}, "data.label=COLUMN"),
        ("age_years:number her2_status:binary", None, {}, "data.label=COLUMN"),
        ("days:number event:binary", "survival", {"time": "days", "event": "event"}, ""),
        (
            "days:number censorship:binary",
            "survival",
            {"time": "days", "censored": "censorship"},
            "",
        ),
        (
            "OS_MONTHS:number OS_STATUS:status",
            "survival",
            {"time": "OS_MONTHS", "event": "OS_STATUS"},
            "",
        ),
        (
            "days:number vital:words",
            "survival",
            {"time": "days", "event": "vital", "labels": {"Dead": 1, "Alive": 0}},
            "",
        ),
        ("days:number status:binary", None, {}, "data.event=COLUMN"),
        ("survival_months:number", None, {}, "data.event=COLUMN"),
        ("days:number dead:binary her2:binary", None, {}, "task=survival"),
        ("mask_a:file mask_b:file", None, {}, "data.mask=COLUMN"),
        ("other:file", None, {}, "data.target=other"),
        ("target:file", "translation", {"target": "target"}, ""),
        ("other:file label:binary", "classification", {"label": "label"}, ""),
    ],
)
def test_init_guesses_no_outcome_among_several(columns, task, keys, asked, run):
    names, kinds = zip(*(column.split(":") for column in columns.split()), strict=True)
    lines = (",".join([f"{i}.tiff", *(CELLS[kind][i] for kind in kinds)]) for i in range(6))
    Path("t.csv").write_text("\n".join([",".join(["image", *names]), *lines]))
    if asked:
        assert asked in run("init t.csv", fails=True) and not Path("config.yaml").exists()
        return
    printed = run("init t.csv")
    written = yaml.safe_load(Path("config.yaml").read_text())
    assert written["task"] == task
    assert written["data"] == {"table": "t.csv", "image": "image"} | keys
    assert ("The files in other are not used" in printed) == ("other" in names)


@pytest.mark.parametrize(
    ("header", "keys", "image", "unused"),
    [
        ("thumbnail,slide,label", "", None, None),
        ("ihc,he,label", "task=translation", None, None),
        ("thumbnail,slide,label", "data.image=slide", "slide", "thumbnail"),
        ("thumbnail,Image,label", "", "Image", "thumbnail"),
        ("target,source,site", "", "source", None),
        ("ihc,he,site", "data.target=ihc", "he", None),
    ],
)
def test_init_takes_no_column_for_the_images_by_its_place(header, keys, image, unused, run):
    lines = (f"{5 - i}.tiff,{i}.tiff,{i % 2}" for i in range(6))
    Path("t.csv").write_text("\n".join([header, *lines]))
    printed = run(f"init t.csv {keys}", fails=not image)
    if not image:
        assert "data.image=COLUMN" in printed and not Path("config.yaml").exists()
        return
    assert load_config(Path("config.yaml")).data.image == image
    assert re.findall("The files in (.*) are not used", printed) == ([unused] if unused else [])


def test_init_names_the_files_that_a_dense_task_leaves_out(run):
    _, printed = guessed(run, "image,other,target", lambda i: ",".join([f"{i}.tiff"] * 3))
    assert "The files in other are not used" in printed


def test_init_knows_a_column_of_numbers_with_a_missing_one(run):
    cells = ["310", "45", "'--", "77", "45", "980"]
    Path("t.csv").write_text("image,ki67\n" + "".join(f"{i}.tiff,{cells[i]}\n" for i in range(6)))
    assert "line 4" in run("init t.csv", fails=True)
    assert load_config(Path("config.yaml")).task == "regression"


def test_init_keeps_the_split_beside_a_stray_image(run):
    for i, place in enumerate(["train/a", "train/b", "Test_set/a", "Test_set/b", "b"]):
        Path("d", place).mkdir(parents=True)
        shutil.move(f"{i}.tiff", f"d/{place}")
    assert "line 2: 'split' is empty" in run("init d", fails=True)
    assert [row["split"] for row in rows("config.csv")] == ["", "test", "test", "train", "train"]
    assert "line 2: 'split' is empty" in run("check config.yaml", fails=True)


def test_init_chooses_no_level_of_folders_among_several(run):
    for i in range(4):
        (folder := Path("d", "images", ("north", "south")[i // 2], "ab"[i % 2])).mkdir(parents=True)
        shutil.move(f"{i}.tiff", folder)
    assert "one of folder_1, folder_2" in run("init d", fails=True)
    assert [row["folder_2"] for row in rows("config.csv")] == list("abab")


@pytest.mark.parametrize(
    ("place", "label", "patient"),
    [
        ("P{p}", "", "P2"),
        ("LIDC-000{p}", "", "LIDC-0002"),
        ("grade{p}", "grade2", None),
        ("{c}/case_{p}", "b", "case_2"),
        ("patient{p}/{c}", "b", "patient2"),
        ("training/{c}", "b", None),
        ("name{i}x", "", None),
    ],
)
def test_init_makes_no_class_of_each_patient_folder(place, label, patient, run):
    for i in range(6):
        (folder := Path("d", place.format(i=i, p=i // 2, c="ab"[i % 2]))).mkdir(0o777, True, True)
        shutil.move(f"{i}.tiff", folder)
    run("init d", fails=not label)
    last = rows("config.csv")[-1]
    assert (last["label"], last.get("patient")) == (label, patient)


def test_init_names_a_latin_1_file(run):
    Path("d").mkdir()
    shutil.move("0.tiff", os.fsdecode(b"d/caf\xe9.tiff"))
    assert r"d/caf\xe9.tiff is not UTF-8" in run("init d", fails=True)
    assert not Path("config.csv").exists()


def test_init_does_not_write_the_config_over_its_table(run):
    assert "Give --output x.yaml" in run("init . --output x.csv", fails=True)
    assert not Path("x.csv").exists()
