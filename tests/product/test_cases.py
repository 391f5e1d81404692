"""Tables are read as people save them, and split by patient."""

import pytest

import gigatrain
from gigatrain.config.schema import Data
from gigatrain.data.cases import class_names, read_cases
from gigatrain.text import as_text, write_csv

CLEAN = "image,label,patient\nslides/é.svs,1,007\nslides/b.svs,0,7\nslides/c.svs,1,1e5\nslides/d.svs,0,NA\n"


def read(tmp_path, text, encoding="utf-8", seed=0, **options):
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    return read_cases(Data(table=tmp_path / "t.csv", **options), seed)


def essence(cases):
    return [(case.image, case.label, case.patient, case.split) for case in cases]


def test_ids_stay_text(tmp_path):
    cases = read(tmp_path, CLEAN)
    assert [case.patient for case in cases] == ["007", "7", "1e5", "NA"]
    assert cases[0].image == tmp_path / "slides" / "é.svs"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN.replace(",", ";").replace(";1;", ";1,0;"), "cp1252"),
        (CLEAN.replace(",", "\t").replace("\n", "\r\n"), "utf-16"),
        (CLEAN.replace("\n", "\r").replace("/", "\\"), "utf-8-sig"),
        ("Cohort A, exported today\n\n" + CLEAN.replace("\n", ",,\n,,\n"), "utf-8"),
        ("sep=,\n" + CLEAN.replace("image,label,patient", '" Image ", LABEL ,Patient'), "utf-8"),
        (CLEAN.replace(",1,007", ",1.0,007") + "image,label,patient\n", "utf-8"),
    ],
)
def test_saved_forms_read_alike(text, encoding, tmp_path):
    assert essence(read(tmp_path, text, encoding)) == essence(read(tmp_path, CLEAN))


def test_templates_and_other_column_names(tmp_path):
    text = "Slide ID,grade\n01,10\n02,2\n"
    cases = read(tmp_path, text, image="images/{slide_id}.tiff", label="Grade")
    assert cases[0].image == tmp_path / "images" / "01.tiff"
    assert class_names(cases) == ["2", "10"]


@pytest.mark.parametrize("seed", range(4))
def test_the_split_is_by_patient_and_by_class(seed, tmp_path):
    rows = "".join(f"{i}.svs,{int(i % 20 < 2)},{i % 20}\n" for i in range(60))
    cases = read(tmp_path, "image,label,patient\n" + rows, seed=seed)
    sides = [{c.patient for c in cases if c.split == side} for side in ("train", "val")]
    assert not sides[0] & sides[1] and list(map(len, sides)) == [15, 5]
    assert {c.label for c in cases if c.split == "val"} == {"0", "1"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("image,label\n", "no rows"),
        ("file,label\na,1\n", "no column 'image'. Its columns are: file, label"),
        ("image,label,label\na,1,2\n", "two columns named 'label'"),
        ("image,label\na,1\nb,\n", "line 3: 'label' is empty"),
        ("image,label\na,b,1\n", "line 2: there are more cells than columns"),
        ("image,label\na,Tumor\nb,tumor\n", "line 3.*also written 'Tumor'"),
        ("image,label,split\na,1,fold0\n", "line 2: 'fold0' is not a split"),
        (
            "image,label,patient,split\na,1,P,train\nb,0,P,val\n",
            "line 3: patient 'P' is in val here",
        ),
        ("image,label,split\na,1,train\n./a,1,test\n", "line 3: image .* is in test here"),
        ("PK\3\4\0\0", "not a text file"),
    ],
)
def test_mistakes_name_the_file_and_the_line(text, message, tmp_path):
    with pytest.raises(gigatrain.Error, match=f"t.csv.*{message}"):
        read(tmp_path, text)


def test_users_text_stays_text_in_a_spreadsheet(tmp_path):
    write_csv(tmp_path / "out.csv", [{"=a": "=1+1", "b": "-1", "c": "@x"}])
    assert (tmp_path / "out.csv").read_text() == "'=a,b,c\n'=1+1,-1,'@x\n"
    assert [as_text(cell) for cell in ("'=1+1", "'quoted", "-1", "")] == [
        "=1+1",
        "'quoted",
        "-1",
        "",
    ]
