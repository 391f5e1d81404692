"""Cases that belong together are on one side, and nothing that was seen is held out."""

import json
import shutil
from pathlib import Path

import numpy as np
import PIL.Image
import pydicom
import pytest

from gigatrain import Error
from gigatrain.config.conditions import DataSummary
from gigatrain.config.files import load_config
from gigatrain.config.resolve import resolve
from gigatrain.data.clusters import patient_key
from gigatrain.data.guessing import find_patients, find_splits
from gigatrain.data.table import Row
from gigatrain.distributed.job import Job
from gigatrain.store import saving
from gigatrain.store.seen import Seen
from gigatrain.train.opening import open_study
from tests.support.project import rows

NUMBERS = range(12)
PAIRS = [[k, k + 1] for k in NUMBERS[::2]]
ALONE = [[k] for k in NUMBERS]
SIDES = ["train"] * 9 + ["test"] * 3  # it cuts the pair of lines 10 and 11


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def picture(name, seed, patient=None):
    values = np.random.default_rng(seed).integers(0, 256, (8, 8), np.uint8)
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if patient is None:
        return PIL.Image.fromarray(values).save(name)
    data = pydicom.Dataset()
    data.SOPClassUID, data.PatientID = pydicom.uid.SecondaryCaptureImageStorage, patient
    data.set_pixel_data(values, "MONOCHROME2", 8)
    data.save_as(name, enforce_file_format=True)


def cells(form):
    """`k` is the row's number, `p` its pair's, and `v` its place in the pair."""
    return [form.format(k=k, p=k // 2, v=k % 2) for k in NUMBERS] if isinstance(form, str) else form


def study(overrides="", image="{k}.png", **columns):
    """The cases of a table of six pairs. Missing images are written."""
    columns = {"image": image, "label": [str(k // 2 % 2) for k in NUMBERS]} | columns
    columns = {name: cells(form) for name, form in columns.items()}
    for seed, name in enumerate(columns["image"]):
        if not Path(name).exists():
            picture(name, seed)
    lines = [columns, *zip(*columns.values(), strict=True)]
    Path("t.csv").write_text("\n".join(map(",".join, lines)))
    Path("c.yaml").write_text("task: classification\ndata: {table: t.csv}\nmodel: tiny\n")
    config = load_config(Path("c.yaml"), overrides.split())
    return open_study(config, Job(), decode="some").dataset.all_cases


def clusters(cases):
    """The rows' numbers in each cluster, after checking that it is on one side."""
    found = {}
    for case in cases:
        found.setdefault(case.cluster, []).append(case)
    assert all(len({case.split for case in own}) == 1 for own in found.values())
    assert {"train", "val"} <= {case.split for case in cases}
    return [[case.line - 2 for case in own] for own in found.values()]


@pytest.mark.parametrize(
    "table",
    [
        {"patient_id": "H{p}"},
        {"Subject": "{p}"},
        {"Mouse no.": "m{p}"},
        {"RID": "{p}"},
        {"eid": "100{p}"},
        {"case_id": "c{p}"},
        {"id_patient": "{p}"},
        {"#Patient Identifier": "{p}"},
        {"AnonPatientID": "{p}", "patient_name": "{v}", "subject_id": "XXXX"},
        {"image": "TCGA_CS_494{p}_1996_{v}.png"},
        {"image": "SOB_B_A-14-2254{p}AB-40-00{v}.png"},
        {"image": [f"{k // 2}_{('left', 'right')[k % 2]}.png" for k in NUMBERS]},
        {"PatientID": "H{p}", "case_id": "{v}"},
        {"patient": [f"{('P', 'p-')[k % 2]}{k // 2}" for k in NUMBERS]},
        {"slide": "TCGA-A1-000{p}-01Z-00-DX{v}"},
        {"image": "TCGA-A1-000{p}-01Z-00-DX{v}.png", "patient": "{k}"},
        {"image": "subject1_study/patient_00{p}_node_{v}.png"},
        {"image": "sub-0{p}/{v}.png"},
        {"image": "P0{p}_{v}.png"},
        {"exam": "{p}", "overrides": "data.score_by=exam data.patient=false"},
        {"who": "{p}", "donor_id": "{v}", "overrides": "data.patient=who"},
    ],
    ids=lambda table: " ".join(table),
)
def test_each_way_of_naming_patients_keeps_them_together(table):
    assert clusters(study(**table)) == PAIRS
    folds = f"{table.get('overrides', '')} data.folds=3 data.fold=1 data.nested=true"
    assert clusters(study(**table | {"overrides": folds})) == PAIRS


@pytest.mark.parametrize(
    "table",
    [
        {"patient_id": "H{p}", "overrides": "data.patient=false"},
        {"patient_age": "6{p}", "case": ["case", "control"] * 6, "donor": "{v}"},
        {"patient_id": ["unknown", "NA", ""] * 4},
        {"patient_id": "{k}", "animal_id": [str((k + 1) % 12) for k in NUMBERS]},
        {"animal": ["cat", "dog", "rat"] * 4, "overrides": "data.label=animal"},
        {"image": "patient1_study/{k}.png"},
        {"image": "pT{v}/mouse_{v}0x_{k}.png", "study_id": "{v}"},
        {"image": [f"{('sub-solid', 'solid')[k % 2]}/{k}.png" for k in NUMBERS]},
        {"image": [f"p{(16, 53)[k % 2]}_{k}.png" for k in NUMBERS]},
    ],
    ids=lambda table: " ".join(table),
)
def test_what_only_looks_like_an_id_joins_nothing(table):
    assert clusters(study(**table)) == ALONE


@pytest.mark.parametrize(("form", "expected"), [("H{p}", PAIRS), ("12345", ALONE)])
def test_dicom_names_the_patients_unless_all_files_have_one_id(form, expected):
    for k, patient in enumerate(cells(form)):
        picture(f"{k}.dcm", k, patient)
    assert clusters(study(image="{k}.dcm")) == expected
    if expected is PAIRS:
        with pytest.raises(Error, match=r"line 11: the patient is in test.*PatientID") as error:
            study(image="{k}.dcm", split=SIDES)
        assert "H4" not in str(error.value).partition("line 11")[2]


def test_evidence_of_several_kinds_is_joined_and_blank_images_are_no_copies(caplog, monkeypatch):
    monkeypatch.setattr("gigatrain.data.problems.log.propagate", True)
    picture("2.tif", 1)
    for name in ("10.png", "11.png"):
        PIL.Image.new("L", (8, 8), 255).save(name)
    names = [f"{k}.{'tif' if k == 2 else 'png'}" for k in NUMBERS]
    found = clusters(study(image=names, subject_id=[*"aabb", *map(str, range(8))]))
    assert found == [[0, 1, 2, 3], *ALONE[4:]]
    assert "2.tif is a copy of line 3's image, with another label" in caplog.text


def test_copies_are_found_among_more_files_than_can_be_open():
    names = [f"{k}.{kind}" for k in range(40) for kind in ("png", "tif", "bmp")]
    for name in names:
        picture(name, int(Path(name).stem))
    cases = study(image=names, label=[*"aaabbb"] * 20)
    assert clusters(cases) == np.arange(120).reshape(40, 3).tolist()


def test_spellings_of_an_id():
    assert patient_key("12") == patient_key("12.0") and patient_key("P 1") == patient_key("p1")
    assert patient_key("7") != patient_key("007") and patient_key("1-12") != patient_key("11-2")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (
            {"subject_id": "{p}"},
            "patient '4' is in test here and in train on line 10.*data.patient",
        ),
        ({"patient": [*"abcdefghiIjk"]}, "patient 'I' .* also written 'i'"),
        ({"exam": "{p}", "overrides": "data.score_by=exam"}, "the group '4'"),
        ({"image": [f"{k}.png" for k in (*range(9), "copy", 10, 11)]}, "0.png is a copy"),
        (
            {"patient_id": "{p}", "site": SIDES, "split": "train", "overrides": "data.folds=site"},
            "patient '4' is in fold 'test' here and in fold 'train'",
        ),
    ],
)
def test_a_given_split_that_cuts_a_cluster_stops(table, message):
    picture("copy.png", 0)
    with pytest.raises(Error, match=f"line 11: .*{message}"):
        study(**{"split": SIDES} | table)


def test_a_column_of_train_and_test_is_followed_whatever_its_name():
    held_out = [case.split == "test" for case in study(subset=SIDES)]
    assert held_out == [side == "test" for side in SIDES]
    with pytest.raises(Error, match=r"'a' and 'b'. Choose one with data.split"):
        study(a=SIDES, b=SIDES[::-1])
    with pytest.raises(Error, match="line 13: 'spare' is not a split"):
        study(subset=[*SIDES[:-1], "spare"])


def test_other_words_for_splits_are_followed_and_notes_are_not():
    cohorts = ["Training cohort"] * 6 + ["validate"] * 3 + ["Hold-out set"] * 3
    assert [case.split for case in study(cohort=cohorts)] == ["train"] * 6 + ["val"] * 3 + SIDES[9:]
    notes = [Row(k, {"note": text}) for k, text in enumerate(["test", "valid", *"abcdefghijk"])]
    assert find_splits(["note"], notes) == []


def test_lesions_stand_in_for_patients_that_are_not_named():
    table = [Row(k, {"lesion id": f"L{k // 2}", "patient id": str(k)}) for k in range(24)]
    assert [p.column for p in find_patients(["lesion_id"], table, "image")] == ["lesion_id"]
    found = find_patients(["lesion_id", "patient_id"], table, "image")
    assert [patients.column for patients in found] == ["patient_id"]


def test_found_patients_that_leave_no_validation_stop():
    with pytest.raises(Error, match=r"'patient id', 12 cases are of 1 patients.*data\.patient"):
        study(patient_id="0")
    assert {case.split for case in study("data.val_fraction=0", patient_id="0")} == {"train"}


def test_ids_that_a_table_gets_after_training_count_as_seen():
    cases = study(split=SIDES)
    config = load_config(Path("c.yaml"), ["output=a"])
    saving.begin(resolve(config, DataSummary("picture", 2)), cases)
    seen = Seen.of_new_run(None, cases).digests
    Path("a/sources.json").write_text(
        json.dumps({"files": {}, "images": {}, "code": "", "seen": seen})
    )
    tests = study(subject_id="{p}", split="train")[9:]
    match = Seen.read(Path("a")).match(config.data.table, tests, ["train", "val"])
    assert [case.line for case in match.certain] == [11]


def write_table(name, lines, header="image,label,patient"):
    Path(name).write_text("\n".join([header, *lines]))


def scored(output):
    return [Path(row["image"]).name for row in rows(f"{output}/cases.csv")]


@pytest.mark.parametrize("digests", [True, False])
def test_evaluate_scores_nothing_that_the_run_has_seen(digests, cohort, trained):
    trained("cohort.yaml output=a")
    if not digests:
        Path("a/sources.json").unlink()
    PIL.Image.open("0.png").save("converted.tif")
    new = ["26.png,0,y", "28.png,1,z"]
    line = "evaluate a --data o.csv --output e data.labels.0=a data.labels.1=b"
    write_table("o.csv", ["converted.tif,0,x", "24.png,0,x", *new])
    assert "2 of 4 cases are left out" in cohort(line) and scored("e") == ["26.png", "28.png"]
    write_table("o.csv", ["24.png,0,P-3", *new], "image,label,subject_id")
    assert "data.patient=false" in cohort(line, fails=True)
    cohort(f"{line} data.patient=false")
    assert scored("e") == ["24.png", "26.png", "28.png"]
    assert "all 24 cases" in cohort("evaluate a --data cohort.csv", fails=True)


def test_a_run_has_seen_what_its_first_weights_have_seen(cohort, trained):
    def validated(run):
        return [row["image"] for row in rows(f"{run}/splits.csv") if row["split"] == "val"]

    trained("cohort.yaml output=a")
    cohort("fit cohort.yaml output=same model.start_from=a train.seed=1")
    assert validated("same") == validated("a")
    cohort("fit cohort.yaml output=b model.start_from=a data.table=outside.csv")
    shutil.rmtree("a")
    assert "all 24 cases" in cohort("evaluate b --data cohort.csv", fails=True)
    lines = ["24.png,a,train", "26.png,b,train", "0.png,a,test"]
    write_table("t.csv", lines, "image,label,split")
    error = cohort("fit cohort.yaml output=c model.start_from=b data.table=t.csv", fails=True)
    assert "line 4" in error and "model.start_from" in error and not Path("c").exists()
