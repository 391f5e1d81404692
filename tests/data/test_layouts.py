"""Data sets as nnU-Net, the Decathlon, BraTS and TotalSegmentator lay them out."""

import json
import re
import shutil
from pathlib import Path

import nibabel
import numpy as np
import PIL.Image
import pytest
import yaml

import gigatrain
from gigatrain.config.files import load_config
from gigatrain.config.recipes import dense
from gigatrain.data.brats import read_brats
from gigatrain.distributed.job import Job
from gigatrain.train.opening import open_study
from tests.support.files import OBLIQUE, write_volumes
from tests.support.marks import slow_except
from tests.support.project import rows
from tests.support.series import write_ct, write_rtstruct
from tests.support.slides import write_nifti

pytestmark = pytest.mark.usefixtures("untimed_init")

SMALL = "train.epochs=1 model.args.widths=[4,8]"
OLD_NAMES = "_t1 _t1ce _t2 _flair _seg"


@pytest.fixture
def scans(run):
    """Four pairs of a volume and its mask."""
    write_volumes(Path())
    return [[np.asarray(nibabel.load(f"{k}{i}.nii.gz").dataobj) for k in "vm"] for i in range(4)]


def save(path, values):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_nifti(path, values, OBLIQUE)


def nnunet(scans, labels=None):
    for i, (image, mask) in enumerate(scans):
        save(f"set/imagesTr/case_{i}_0000.nii.gz", image)
        save(f"set/imagesTr/case_{i}_0001.nii.gz", -image)
        save(f"set/labelsTr/case_{i}.nii.gz", mask)
    labels = labels or {"background": 0, "dark": 2, "bright": 1}
    notes = {"channel_names": {"1": "PET scan", "0": "CT "}, "labels": labels}
    Path("set/dataset.json").write_text(json.dumps(notes))


def decathlon(scans):
    for i, (image, mask) in enumerate(scans):
        save(f"set/imagesTr/case_{i}.nii.gz", np.stack([image, -image], -1))
        save(f"set/labelsTr/case_{i}.nii.gz", mask)
        Path(f"set/imagesTr/._case_{i}.nii.gz").write_bytes(b"\0\5\26\7")
    notes = {
        "modality": {"0": "T2", "1": "ADC"},
        "labels": {"0": "none", "1": "bright", "2": "dark"},
    }
    Path("set/dataset.json").write_text(json.dumps(notes))


def brats(scans, names=("-t1n", "-t1c", "-t2w", "-t2f", "-seg"), enhancing=3):
    for i, (image, mask) in enumerate(scans):
        mask = mask.copy()
        mask[3:5, 4:6, 3:6] = enhancing
        for name, values in zip(names, (image, -image, image // 2, image + 9, mask), strict=True):
            save(f"set/case_{i}/case_{i}{name}.nii.gz", values)


def total_segmentator(scans):
    for i, (image, mask) in enumerate(scans):
        save(f"set/case_{i}/ct.nii.gz", image)
        for value, name in enumerate(("bright", "dark"), start=1):
            save(f"set/case_{i}/segmentations/{name}.nii.gz", (mask == value).astype(np.uint8))
    lines = [f"case_{i};{'val' if i == 1 else 'train'}" for i in range(4)]
    Path("set/meta.csv").write_text("\n".join(["\ufeffimage_id;split", *lines]))


def data():
    """The keys under `data`, with those that are shown in comments."""
    return yaml.safe_load(re.sub("(?m)^  # ", "  ", Path("config.yaml").read_text()))["data"]


def rules():
    return open_study(load_config(Path("config.yaml")), Job()).preprocessing.rules


@pytest.mark.parametrize(
    "lay_out", slow_except([nnunet, decathlon, brats, total_segmentator], nnunet)
)
def test_from_init_to_predict(run, scans, lay_out):
    lay_out(scans)
    run("init set")
    assert "train images: 3" in run("check config.yaml")
    run(f"fit config.yaml {SMALL}")
    run("predict set")
    found = rows("predictions/predictions.csv")
    assert [row["id"] for row in found] == [f"case_{i}" for i in range(4)]
    mask = nibabel.load("predictions/case_3/mask.nii.gz")
    assert mask.shape == scans[3][1].shape and np.allclose(mask.affine, OBLIQUE)
    name = gigatrain.load("runs/config").classes[1]
    assert name == ("necrosis" if lay_out is brats else "bright")
    voxel = abs(np.linalg.det(OBLIQUE)) / 1000
    assert float(found[3][f"ml_{name}"]) == pytest.approx(
        voxel * (mask.get_fdata() == 1).sum(), 1e-4
    )


def test_the_rule_for_ct_is_from_the_foreground(run, scans):
    nnunet(scans)
    run("init set")
    assert data()["image"] == ["CT", "PET_scan"]
    assert data()["intensity"] == ["ct", "auto"]
    ct, other = rules()
    each = [image[mask > 0] for image, mask in scans]
    assert ct.limits == pytest.approx(np.percentile(np.concatenate(each), (0.5, 99.5)), abs=10)
    assert ct.moments[0] == pytest.approx(np.mean([own.mean() for own in each]), abs=20)
    assert (
        ct.moments[1] == pytest.approx(np.concatenate(each).std(), rel=0.02)
        and other.kind == "zscore"
    )
    assert data()["spacing"] == pytest.approx([1.50333, 1.00125, 2.0025])


def test_the_settings_are_chosen_without_the_test_rows(run, scans):
    for name in "vm":
        write_nifti(f"{name}3.nii.gz", scans[3][name == "m"], np.diag([9.0, 9, 9, 1]))
    Path("t.csv").write_text("image,mask,set\nv0.nii.gz,m0.nii.gz,train\nv3.nii.gz,m3.nii.gz,test")
    run("init t.csv")
    assert data()["spacing"] == pytest.approx([1.50333, 1.00125, 2.0025])


def test_depth():
    shapes = {(36, 50, 35): 4, (300, 512, 512): 6, (5, 9, 9): 2}
    assert {size: dense._depth(size, (1, 1, 1)) for size in shapes} == shapes


def test_regions_and_ignore_of_nnunet(run, scans):
    nnunet(scans, {"background": 0, "any": [1, 2], "dark": [2], "ignore": 3})
    run("init set")
    assert data()["labels"] == {"1": "1", "2": "dark", "3": "ignore"}
    assert data()["regions"] == {"any": [1, 2], "dark": [2]}


def test_brats_before_2023(run, scans):
    brats(scans, ("_t1", "_t1ce", "_t2", "_flair", "_seg"), enhancing=4)
    run("init set")
    assert data()["image"] == ["t1", "t1ce", "t2", "flair"]
    assert data()["regions"] == {"whole": [1, 2, 4], "core": [1, 4], "enhancing": [4]}


def brats_cases(folder, name, values, endings="-t1n -t1c -t2w -t2f -seg"):
    mask = np.resize(np.array(values, np.uint8), (4, 4, 4))
    for ending in endings.split():
        save(folder / name / f"{name}{ending}.nii.gz", mask)


@pytest.mark.parametrize(
    ("case", "regions"),
    [
        (
            ("Brats15_1", [1, 2, 3, 4], OLD_NAMES),
            {"whole": [1, 2, 3, 4], "core": [1, 3, 4], "enhancing": [4]},
        ),
        (
            ("BraTS-GLI-00005-100", [1, 2, 3, 4]),
            {"whole": [1, 2, 3], "core": [1, 3], "enhancing": [3], "cavity": [4]},
        ),
        (
            ("BraTS-PED-00001-000", [2, 4]),
            {"whole": [1, 2, 3, 4], "core": [1, 2, 3], "enhancing": [1], "cyst": [3]},
        ),
        (("BraTS-MEN-RT-0002-1", [0, 1], "_t1c _gtv"), {}),
    ],
)
def test_each_edition_of_brats_has_its_own_regions(case, regions, tmp_path):
    brats_cases(tmp_path, *case)
    assert read_brats(tmp_path).regions == regions


def test_the_editions_of_brats_are_not_guessed_or_mixed(tmp_path):
    for folder in "set", "BraTS2023-PED", "BraTS-PEDs2024":
        brats_cases(tmp_path / folder, "BraTS-PED-00001-000", [1, 2, 3])
    with pytest.raises(gigatrain.Error, match="do not show their edition"):
        read_brats(tmp_path / "set")
    assert read_brats(tmp_path / "BraTS2023-PED").labels["3"] == "enhancing"
    assert read_brats(tmp_path / "BraTS-PEDs2024").labels["1"] == "enhancing"
    brats_cases(tmp_path / "BraTS-PEDs2024", "BraTS-GLI-00001-000", [1, 2, 3])
    with pytest.raises(gigatrain.Error, match="BraTS-PED since 2024 and of BraTS since 2023"):
        read_brats(tmp_path / "BraTS-PEDs2024")


def describe(channels, **notes):
    notes |= {"channel_names": dict(enumerate(channels)), "labels": {"background": 0, "a": 1}}
    Path("set/dataset.json").write_text(json.dumps(notes), "utf-8-sig")


def test_nnunet_lists_its_files_and_names_its_scaling(run, scans, monkeypatch):
    Path("set").mkdir()
    monkeypatch.setenv("SCANS", str(Path.cwd()))
    images = [[f"../v{i}.nii.gz", f"$SCANS/v{i + 1}.nii.gz", f"../m{i}.nii.gz"] for i in (0, 2)]
    cases = {f"c{i}": {"images": own, "label": own[2]} for i, own in enumerate(images)}
    describe(["CT", "rescale_to_0_1", "noNorm"], dataset=cases)
    run("init set")
    assert (
        list(rows("config.csv")[1].values()) == "c1 v2.nii.gz v3.nii.gz m2.nii.gz m2.nii.gz".split()
    )
    assert data()["intensity"] == ["ct", "minmax", "none"]
    describe(["CT", "PET"], dataset=cases)
    assert "c0 has files for 3" in run("init set --output other.yaml", fails=True)


@pytest.mark.parametrize(("channels", "alpha"), [(3, None), (4, "channel")])
def test_nnunet_says_whether_alpha_is_a_channel(channels, alpha, run):
    for folder, ending, shape in ("imagesTr", "_0000", (8, 8, 4)), ("labelsTr", "", (8, 8)):
        Path("set", folder).mkdir(parents=True)
        for name in "c.v1", "c.v2":
            PIL.Image.fromarray(np.ones(shape, np.uint8)).save(f"set/{folder}/{name}{ending}.png")
    shutil.copy("0.tiff", "set/imagesTr/overview.tiff")
    describe(["rgb_to_0_1"] * channels, file_ending=".png")
    run("init set")
    assert rows("config.csv")[1]["mask"] == "set/labelsTr/c.v2.png"
    assert (data().get("alpha"), data()["intensity"]) == (alpha, [0, 255])
    assert f"{channels}×uint8" in run("check config.yaml data.patient=false data.val_fraction=0")


@pytest.mark.slow
def test_a_missing_sequence_names_its_case(run, scans):
    nnunet(scans)
    run("init set")
    run(f"fit config.yaml {SMALL}")
    files = [f"set/imagesTr/case_1_000{k}.nii.gz" for k in range(2)]
    run(f"predict {files[1]} {files[0]}")
    wanted = gigatrain.load("runs/config").predict(files).values["bright"]
    assert float(rows("predictions/predictions.csv")[0]["pixels_bright"]) == wanted
    save(files[1], scans[1][1] * 90)  # a change of the second file is noticed too
    run("predict config.csv")
    assert float(rows("predictions/predictions.csv")[0]["pixels_bright"]) != wanted
    with pytest.raises(gigatrain.Error, match="gives 1 of the model's 2 channels"):
        gigatrain.load("runs/config").predict(files[0])
    Path(files[1]).unlink()
    for line in ("init set --output other.yaml", "predict set", f"predict {files[0]}"):
        assert "case_1 lacks the channel PET" in run(line, fails=True)
    assert "case_1_0001.nii.gz does not exist" in run("check config.yaml", fails=True)


def test_a_channel_that_is_not_described_is_refused(run, scans):
    nnunet(scans)
    save("set/imagesTr/case_2_0002.nii.gz", scans[2][0])
    assert "case_2_0002.nii.gz is not among the 2 channels" in run("init set", fails=True)


def test_dicom_goes_in_with_contours_and_comes_out_as_a_seg(run, scans):
    for i, (image, _) in enumerate(scans[:3]):
        write_ct(Path(f"ct{i}"), image, "oblique")
        square = [[(k, 2.5, 1.5), (k, 8.5, 1.5), (k, 8.5, 7.5), (k, 2.5, 7.5)] for k in range(2, 8)]
        write_rtstruct(Path(f"rs{i}.dcm"), "oblique", {"bright": square})
    Path("cases.csv").write_text("image,mask\nct0,rs0.dcm\nct1,rs1.dcm\n")
    run("init cases.csv")
    assert data()["intensity"]["mean"] == pytest.approx(900, abs=5)
    run(f"fit config.yaml {SMALL}")
    run("predict ct2")
    Path("own.csv").write_text("image,mask\nct2,predictions/ct2/mask.dcm\n")
    run("evaluate runs/config --data own.csv")
    (case,) = rows("runs/config/evaluation/own/cases.csv")
    assert (float(case["dice"]), float(case["hd95"])) == (1, 0)
