"""`init` understands a data set as it is downloaded, or stops and says what it needs."""

import csv
import re
import zipfile
import zlib
from pathlib import Path

import nibabel
import numpy as np
import PIL.Image
import pytest
import torch
import yaml

from gigatrain.commands.init.command import init
from gigatrain.commands.init.names import split_in
from gigatrain.config.files import load_config
from gigatrain.distributed.job import Job
from gigatrain.errors import Error
from gigatrain.train.opening import open_study

pytestmark = pytest.mark.usefixtures("untimed_init")

CONFIG = Path("config.yaml")


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.fromarray(pixels).save(path)


def picture(path):
    save(path, np.random.default_rng(zlib.crc32(path.encode())).integers(0, 150, (32, 32, 3), "u1"))


def mask(path, values=(255,)):
    pixels = np.zeros((32, 32), "u1")
    for row, value in enumerate(values):
        pixels[row, 4:20] = value
    save(path, pixels)


def lines(path, *rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("\n".join(rows))


def written(source="d", *overrides, features=None):
    init(Path(source), CONFIG, features and Path(features), overrides)
    return yaml.safe_load(CONFIG.read_text())


def stops(pattern, source="d", *overrides, features=None):
    with pytest.raises(Error, match=pattern):
        written(source, *overrides, features=features)
    assert not CONFIG.exists()


def column(name):
    with Path("config.csv").open() as file:
        return [row[name] for row in csv.DictReader(file)]


def study():
    return open_study(load_config(CONFIG), Job(device=torch.device("cpu")))


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("TrainingData", "train"),
        ("b. Testing Set", "test"),
        ("ISIC2018_Task1_Validation_Input", "val"),
        ("train_val", "train"),
        ("imagesTs", "test"),
        ("train_test_split", ""),
        ("testis", ""),
    ],
)
def test_splits_in_names(name, split):
    assert split_in(name) == split


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("{side}Data/images/{k}.png", "{side}Data/masks/{k}.png"),
        ("{side}_{k}.bmp", "{side}_{k}_anno.bmp"),
        ("{side}/volume-{k}.png", "{side}/segmentation-{k}.png"),
        ("{side}/img/img000{k}.png", "{side}/label/label000{k}.png"),
        ("Seg/1. Original Images/{side} set/x{k}.jpg", "Seg/2. Groundtruths/{side} set/x{k}.png"),
        ("{side}_Input/ISIC_{k}.jpg", "{side}_GroundTruth/ISIC_{k}_segmentation.png"),
        ("{side}/c{k}/t2.png", "{side}/c{k}/gt.png"),
    ],
)
def test_each_image_gets_its_mask_and_its_split(image, label):
    places = [{"side": side, "k": k} for side in ("Test", "Train") for k in range(3)]
    for place in places:
        picture("d/" + image.format(**place))
        mask("d/" + label.format(**place))
    assert written()["task"] == "segmentation"
    assert column("image") == ["d/" + image.format(**place) for place in places]
    assert column("mask") == ["d/" + label.format(**place) for place in places]
    assert column("split") == ["test"] * 3 + ["train"] * 3


def test_masks_that_grow_from_file_to_file_are_no_volume():
    for k in range(9):
        picture(f"d/images/{k}.png")
        mask(f"d/masks/{k}.png", [255] * (k + 1))
    written()
    assert column("mask") == [f"d/masks/{k}.png" for k in range(9)]


def test_a_mask_file_for_each_kind_stops_until_one_is_named():
    for k in range(4):
        picture(f"d/images/eye_{k}.jpg")
        mask(f"d/truth/1. Hard Exudates/eye_{k}_EX.png")
    mask("d/truth/2. Haemorrhages/eye_1_HE.png")
    assert list(written()["data"]["mask"]) == ["hard_exudates_ex", "haemorrhages_he"]
    Path("config.yaml").unlink()
    assert written("d", "data.mask=haemorrhages_he")["task"] == "segmentation"
    assert list(map(bool, column("haemorrhages_he"))) == [False, True, False, False]


@pytest.mark.parametrize(
    ("other", "name"), [("photos/{k}_vess.png", "vess"), ("outlines/{k}.png", "outlines")]
)
def test_files_of_unknown_meaning_become_neither_images_nor_classes(other, name):
    for k in range(4):
        picture(f"d/photos/{k}.png")
        mask("d/" + other.format(k=k))
    stops(f"Fill in the column 'label'.*data.mask={name}")
    assert len(column("image")) == 4
    assert written("d", f"data.mask={name}")["task"] == "segmentation"


def test_classes_with_masks_for_some_images():
    for k in range(6):
        picture(f"d/{'benign' if k < 3 else 'normal'}/scan ({k}).png")
    for k in range(3):
        mask(f"d/benign/scan ({k})_mask.png")
    written("d", "task=classification")
    assert column("label") == ["benign"] * 3 + ["normal"] * 3


def test_masks_that_match_no_image_stop():
    for k in range(4):
        picture(f"d/images/a{k}.png")
        mask(f"d/masks/b{k}.png")
    stops("named as masks, and match no image")


@pytest.mark.parametrize("classes", [("cat", "dog"), ("label_0", "label_1")])
def test_classes_whose_files_have_the_same_names(classes):
    for name in classes:
        for k in range(3):
            picture(f"d/{name}/{k}.png")
    assert written()["data"]["label"] == "label"
    assert column("label") == [classes[0]] * 3 + [classes[1]] * 3


def test_tables_of_labels_go_with_the_images_of_their_split():
    for side, shift in ("a. Training", 0), ("b. Testing", 1):
        for k in range(6):
            picture(f"d/1. Images/{side} Set/eye_{k}.jpg")
        rows = (f"eye_{k},{(k + shift) % 3},{k % 2},," for k in range(6))
        lines(f"d/2. Groundtruths/{side} Labels.csv", "Image name,DR grade,Risk of edema ,,", *rows)
    assert written()["data"]["label"] == "DR grade"
    assert column("DR grade") == list("012012120120")
    assert column("split") == ["train"] * 6 + ["test"] * 6
    assert all("Testing Set" in name for name in column("image")[6:])


def test_a_copy_in_the_test_set_names_the_training_row_to_delete():
    for k in range(6):
        picture(f"d/{'train' if k else 'test'}/{'ab'[k % 2]}/{k}.png")
    Path("d/test/a/0.png").write_bytes(Path("d/train/a/4.png").read_bytes())
    written()
    line = 2 + column("image").index("d/train/a/4.png")
    with pytest.raises(Error, match=f"To keep the test set whole, delete line {line}"):
        study()


def test_a_competition_leaves_out_its_unlabelled_images(capsys):
    for k in range(8):
        picture(f"d/{'train' if k < 6 else 'test'}_images/i{k}.png")
    lines("d/train.csv", "id,diagnosis", *(f"i{k},{k % 2}" for k in range(6)), "gone,1")
    lines("d/test.csv", "id", "i6", "i7")
    lines("d/sample_submission.csv", "id,diagnosis", "i6,0", "i7,0")
    written()
    assert column("diagnosis") == list("010101")
    printed = capsys.readouterr().out
    assert "2 images are in no table" in printed and "1 more name no image" in printed


def test_two_tables_of_the_same_images_stop():
    for k in range(4):
        picture(f"d/i{k}.png")
    for name in "first", "second":
        lines(f"d/{name}.csv", "id,label", *(f"i{k},{k % 2}" for k in range(4)))
    stops("first.csv and .*second.csv both describe")


def test_a_table_does_not_hide_the_split_of_its_folders():
    names = [f"{'train' if k < 6 else 'test'}/{k}.png" for k in range(8)]
    for name in names:
        picture(name)
    lines("t.csv", "image,label", *(f"{name},{k % 2}" for k, name in enumerate(names)))
    stops("2 files of t.csv are a test set", "t.csv")
    written(".")
    assert column("split") == ["train"] * 6 + ["test"] * 2


@pytest.fixture
def clinical():
    Path("pt").mkdir()
    rows = [",case_id,slide_id,age,survival_months,censorship,subtype"]
    for k in range(12):
        torch.save(torch.randn(3, 4), f"pt/C{k}-DX1.a1.pt")
        rows.append(f"{k},C{k},C{k}-DX1.a1.svs,{40 + 3 * k},{1.5 * k + 1},{k % 3 == 0:d},{k % 2}")
    with zipfile.ZipFile("t.csv.zip", "w") as file:
        file.writestr("t.csv", "\n".join(rows))


@pytest.mark.parametrize(
    ("key", "task", "keys"),
    [
        ("data.label=subtype", "classification", {"label": "subtype"}),
        ("data.label=age", "regression", {"label": "age"}),
        ("task=survival", "survival", {"time": "survival_months", "censored": "censorship"}),
    ],
)
def test_a_clinical_table_with_features(clinical, key, task, keys):
    stops("task=survival.*data.label=COLUMN with one of age, subtype", "t.csv.zip", features="pt")
    config = written("t.csv.zip", key, features="pt")
    assert config["task"] == task
    assert config["data"] == {"table": "t.csv.zip", "features": "pt/{slide_id:stem}.pt"} | keys


def test_features_of_another_table_stop(clinical):
    lines("other.csv", "slide,label", "a,0", "b,1")
    stops("No column of other.csv names the files in pt", "other.csv", features="pt")


@pytest.mark.parametrize("outcome", ["label", "mask"])
def test_the_comments_are_what_the_bare_config_gets(outcome):
    for k in range(6):
        picture(f"{k}.png")
        mask(f"m{k}.png")
    cells = (f"{k}.png," + (f"m{k}.png" if outcome == "mask" else str(k % 2)) for k in range(6))
    lines("t.csv", f"image,{outcome}", *cells)
    config = written("t.csv")
    assert config["data"] == {"table": "t.csv", "image": "image", outcome: outcome}
    assert not config["model"] and not config["train"]
    bare = study().spec.values()
    CONFIG.write_text(re.sub("(?m)^  # ", "  ", CONFIG.read_text()))
    assert {"train.epochs", "train.lr", "model.name"} <= load_config(CONFIG).given
    for key, value in study().spec.values().items():
        assert bare[key] == (pytest.approx(value, 1e-5) if isinstance(value, float) else value), key


def test_a_study_that_cannot_be_opened_gets_a_config_without_comments():
    for k in range(5):
        picture(f"{k}.png")
    lines("t.csv", "image,label", *(f"{k}.png,{k % 2}" for k in range(6)))
    with pytest.raises(Error, match=r"(?s)5\.png does not exist.*Wrote config.yaml without"):
        written("t.csv")
    assert "  # " not in CONFIG.read_text() and load_config(CONFIG).data.label == "label"


def test_a_channel_named_ct_gets_the_rule_for_ct_though_it_shows_no_air():
    labels = np.zeros((8, 8, 8), "u1")
    labels[2:6] = 1
    for k in range(3):
        scan = np.random.default_rng(k).normal(100.0 * labels, 10).astype("i2")
        for name, values in (f"imagesTr/c{k}_0000", scan), (f"labelsTr/c{k}", labels):
            Path("d", name).parent.mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), f"d/{name}.nii")
    lines("d/dataset.json", '{"channel_names": {"0": "CT"}, "labels": {"background": 0, "a": 1}}')
    assert written()["data"]["intensity"] == "ct"
    assert study().preprocessing.rules[0].moments == pytest.approx((100, 10), abs=2)


def numbered(values_of):
    for k in range(6):
        picture(f"d/images/{k}.png")
        mask(f"d/masks/{k}.png", values_of(k))


@pytest.mark.parametrize(
    "values_of", [lambda k: range(1, 4 + k), lambda k: range(9 * k, 9 * k + 7)]
)
def test_numbered_objects_are_no_classes(values_of):
    numbered(values_of)
    with pytest.raises(Error, match=r'number objects.*\{"\*": object\}'):
        written()
    CONFIG.unlink()
    written("d", 'data.labels={"*": object}')
    opened = study()
    assert opened.task.classes == ["background", "object"]
    case = opened.dataset.cases[-1]
    stored = np.asarray(PIL.Image.open(case.only_image.mask))
    assert (opened.sample(case).labels[:][0] == (stored > 0)).all()


@pytest.mark.parametrize(
    "values_of", [lambda k: range(1, 2 + k % 3), lambda k: set(range(1, 14)) - {2 * k}]
)
def test_classes_that_some_masks_lack_are_no_objects(values_of):
    numbered(values_of)
    assert written()["task"] == "segmentation"
