"""Tables are read as people save them, and split by patient."""

import zipfile

import openpyxl
import pytest

import gigatrain
from gigatrain.config.files import make_config
from gigatrain.data.cells import plain_numbers
from gigatrain.data.clusters import clustered
from gigatrain.data.problems import Problems
from gigatrain.data.splits import assign, read_given
from gigatrain.data.table import read_table
from gigatrain.tasks import case_table
from gigatrain.text import as_number, as_text, natural, write_csv

CLEAN = "image,label,patient\nslides/é.svs,1,007\nslides/b.svs,0,7\nslides/c.svs,1,1e5\nslides/d.svs,0,NA\n"


def read(tmp_path, text, encoding="utf-8", seed=0, task="classification", **options):
    if text is not None:
        (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    data = {"table": tmp_path / "t.csv"} | options
    config = make_config({"task": task, "data": data, "output": "."}, "test", tmp_path)
    problems, columns = Problems(config.data.table), case_table(config).columns
    table, given = read_given(config.data, columns, problems)
    cases = clustered(config.data, columns, table, given)
    cases = assign(config.data, seed, cases, columns.strata, problems, table)
    problems.stop_if_any()
    return cases


def essence(cases):
    return [(case.only_image.path, case.labels, case.patient, case.split) for case in cases]


def test_ids_stay_text(tmp_path):
    cases = read(tmp_path, CLEAN)
    assert [case.patient for case in cases] == ["007", "7", "1e5", "NA"]
    assert cases[0].only_image.path == tmp_path / "slides" / "é.svs"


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
    assert cases[0].only_image.path == tmp_path / "images" / "01.tiff"
    assert sorted((case.labels[0] for case in cases), key=natural) == ["2", "10"]


@pytest.mark.parametrize("seed", range(4))
def test_the_split_is_by_patient_and_by_class(seed, tmp_path):
    rows = "".join(f"{i}.svs,{int(i % 20 < 2)},{i % 20}\n" for i in range(60))
    cases = read(tmp_path, "image,label,patient\n" + rows, seed=seed)
    sides = [{c.patient for c in cases if c.split == side} for side in ("train", "val")]
    assert not sides[0] & sides[1] and list(map(len, sides)) == [15, 5]
    assert {c.labels[0] for c in cases if c.split == "val"} == {"0", "1"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("image,label\n", "no rows"),
        ("image,label\na,1\nb,NA\n", "line 3: 'label' is 'NA'"),
        ("file,label\na,1\n", "no column 'image'. Its columns are: file, label"),
        ("image,label,label\na,1,2\n", "two columns named 'label'"),
        ("image,label\na,1\nb,\n", "line 3: 'label' is empty"),
        ("image,label\na,b,1\n", "line 2: there are more cells than columns"),
        ("image,label\na,Tumor\nb,tumor\n", "line 3.*also written 'Tumor'"),
        ("image,label\na,Tumor\nb,Ｔumor.\n", "line 3.*also written 'Tumor'"),
        ("image,label,split\na,1,fold0\n", "line 2: 'fold0' is not a split"),
        (
            "image,label,patient,split\na,1,P,train\nb,0,P,val\n",
            "line 3: patient 'P' is in val here",
        ),
        ("image,label,split\na,1,train\n./a,1,test\n", "line 3: image .* is in test here"),
        ("image,label\na,1\nb,1\na,0\n", "line 4: .*on line 2 too, with another label"),
        ("PK\3\4\0\0", "not an xlsx workbook"),
        ("\0\1\2", "not a text file"),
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


def test_a_workbook_reads_like_its_csv(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for row in (["Cohort A"], [], *(line.split(",") for line in CLEAN.splitlines())):
        sheet.append([float(cell) if cell.isdigit() else cell for cell in row])
    sheet["C4"].value, sheet["C4"].number_format = 7, "000"
    book.save(tmp_path / "t.xlsx")
    assert essence(read(tmp_path, None, table=tmp_path / "t.xlsx")) == essence(
        read(tmp_path, CLEAN)
    )


def test_a_workbook_that_unpacks_to_too_much(tmp_path, monkeypatch):
    monkeypatch.setattr("gigatrain.data.table._LARGEST", 1000)
    with zipfile.ZipFile(tmp_path / "t.csv", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/workbook.xml", " " * 2000)
    with pytest.raises(gigatrain.Error, match="unpacks to more"):
        read(tmp_path, None)


def test_every_patient_is_validated_in_exactly_one_fold(tmp_path):
    text = "image,label,patient\n" + "".join(
        f"{i}.svs,{int(i % 15 < 3)},{i % 15}\n" for i in range(30)
    )
    folds = [
        [c for c in read(tmp_path, text, folds=3, fold=k) if c.split == "val"] for k in range(3)
    ]
    assert sorted(case.line for fold in folds for case in fold) == list(range(2, 32))
    assert all([case.labels for case in fold].count(("1",)) == 2 for fold in folds)


def test_filters_maps_patterns_and_repeats(tmp_path):
    text = "image,label,site\np1_a,Pos,A\np1_a,neg,A\np2_a,neg,b\np3_a,?,A\np4_a,pos,C\n"
    options = {"where": {"site": ["a", "B*"]}, "patient_pattern": r"p(\d)_", "repeats": "highest"}
    cases = read(tmp_path, text, labels={"pos": 1, "neg": 0, "?": "ignore"}, **options)
    assert [(c.only_image.path.name, c.labels, c.patient) for c in cases] == [
        ("p1_a", ("1",), "1"),
        ("p2_a", ("0",), "2"),
    ]
    with pytest.raises(gigatrain.Error, match=r"line 5: the label '\?' is not in data.labels"):
        read(tmp_path, text, labels={"pos": 1, "neg": 0}, **options)


def test_findings_may_be_unknown(tmp_path):
    text = "image,a,b\nx,1.0,\ny,-1.0,0.0\n"
    assert [c.labels for c in read(tmp_path, text, label=["a", "b"])] == [
        ("1", "ignore"),
        ("ignore", "0"),
    ]
    mapped = read(tmp_path, text, label=["a", "b"], labels={-1: 1, "": 0})
    assert [c.labels for c in mapped] == [("1", "0"), ("1", "0")]


def test_numbers_and_spacings_with_decimal_commas(tmp_path):
    text = "image;label;mpp\nx;1,5;0,25\ny;2,0;\n"
    cases = read(tmp_path, text, task="regression", source_mpp="mpp")
    assert [(c.labels, c.only_image.source_spacing) for c in cases] == [
        (("1.5",), 0.00025),
        (("2",), None),
    ]
    with pytest.raises(gigatrain.Error, match="line 2: '1,200' may mean two numbers"):
        read(tmp_path, 'image,label\nx,"1,200"\ny,950\n', task="regression")


@pytest.mark.parametrize(
    ("second", "option"), [("a", {"repeats": "highest"}), ("b", {"score_by": "patient"})]
)
def test_names_are_not_ranked_by_the_alphabet(second, option, tmp_path):
    text = f"image,label,patient\na,cancer,P\n{second},normal,P\n"
    with pytest.raises(gigatrain.Error, match=r"line 3: .*from lowest to highest"):
        read(tmp_path, text, **option)
    assert read(tmp_path, text, labels={"normal": "normal", "cancer": "cancer"}, **option)[
        0
    ].labels == ("cancer",)


@pytest.mark.parametrize("rows", [3, 20_000])
@pytest.mark.parametrize("delimiter", ",;")
def test_an_unclosed_quote_loses_no_rows(rows, delimiter, tmp_path):
    text = 'image,label,note\na,0,\nb,1,"large\n' + "".join(f"c{i},0,\n" for i in range(rows))
    for ending in ("", 'z,1,"small"\n'):
        with pytest.raises(gigatrain.Error, match=r"t.csv, line 3: a quote opens here"):
            read(tmp_path, (text + ending).replace(",", delimiter))


def test_cells_may_have_line_breaks_and_quotes(tmp_path, caplog):
    text = 'image,label,note\na,0,"one,\ntwo ""b"" " \nb,1,5" wide\nc,1,"last'
    assert [(c.line, c.only_image.path.name) for c in read(tmp_path, text)] == [
        (2, "a"),
        (4, "b"),
        (5, "c"),
    ]
    assert not caplog.text


@pytest.mark.parametrize(
    "rows",
    [
        'b,1,"\nc,0,"\nd,1,\n',
        'b,1,"\nc,0\n\nd,0,x\ne,0,"\nf,1\n',  # some rows leave out their last cell
        'b,",x\nc,0,x\nd,1,"\n',  # the quotes are in two columns
    ],
)
def test_rows_between_two_ditto_marks_are_not_lost(rows, tmp_path):
    with pytest.raises(gigatrain.Error, match="line 3: a quoted cell runs on over lines"):
        read(tmp_path, "image,label,note\na,0,pale\n" + rows)


def test_rows_under_another_header_are_not_lost(tmp_path):
    with pytest.raises(gigatrain.Error, match="a header on line 1 and another on line 4"):
        read(tmp_path, "image,label\na,0\nb,1\nimage,label,site\nc,0,x\nd,1,y\n")
    book = openpyxl.Workbook()
    for sheet in (book.active, book.create_sheet("Site B")):
        for row in (["image", "label"], ["a", 0], ["b", 1]):
            sheet.append(row)
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(gigatrain.Error, match="on the sheets 'Sheet' and 'Site B'"):
        read(tmp_path, None, table=tmp_path / "t.xlsx")
    book["Site B"].delete_rows(2, 2)
    book.save(tmp_path / "t.xlsx")
    assert len(read(tmp_path, None, table=tmp_path / "t.xlsx")) == 2


@pytest.mark.parametrize("required", [(), ("grade",)])
def test_comments_are_not_the_header(required, tmp_path):
    comments = "#Patient\tGrade\n#Who, exactly\tHow it looks\n#STRING\tSTRING\n#1\t1\n"
    for above in comments, "# note\n" * 30, "":
        (tmp_path / "t.txt").write_text(above + "ID\tGRADE\n#7\tG1\n#8\tG2\n")
        table = read_table(tmp_path / "t.txt", required)
        assert [(row["id"], row["grade"]) for row in table.rows] == [("#7", "G1"), ("#8", "G2")]
    (tmp_path / "t.txt").write_text("#,grade\n1,G1\n2,G2\n")
    assert read_table(tmp_path / "t.txt", required).columns == ["#", "grade"]


@pytest.mark.parametrize("mark", ["NA", "'--", "[Not Available]", "not reported", "#DIV/0!"])
def test_marks_for_missing_values_are_the_same_everywhere(mark, tmp_path):
    text = f"image,label,b,c\nx,1,{mark},{mark}\ny,0,2.5,1\n"
    with pytest.raises(gigatrain.Error, match=r"line 2: 'b' .* marks a missing value"):
        read(tmp_path, text, label="b")
    assert len(read(tmp_path, text, label="c", labels={mark: "ignore", 1: "yes"})) == 1
    with pytest.raises(gigatrain.Error, match=r"line 2: 'b' .*data.where"):
        read(tmp_path, text, task="survival", time="b", event="label")
    for where in "*[0-9]", "2.5":
        (case,) = read(tmp_path, text, task="regression", label="b", where={"b": where})
        assert case.labels == ("2.5",)
    assert [case.line for case in read(tmp_path, text, where={"b": mark})] == [2]
    case = read(tmp_path, text, label=["label", "c"], source_mpp="b")[0]
    assert case.labels == ("1", "ignore")
    assert case.only_image.source_spacing is None
    targets = {"label": "classification", "b": "regression"}
    assert read(tmp_path, text, task="mixed", targets=targets)[0].labels == ("1", "ignore")


def test_a_missing_covariate_takes_that_of_its_bag(tmp_path):
    text = "image,label,exam,age\nx,1,a,'--\ny,1,a,61\nz,1,a,NA\n"
    (case,) = read(tmp_path, text, bag="exam", covariates=["age"])
    assert case.covariates == ("61",)


def test_the_status_of_cbioportal_is_an_event(tmp_path):
    text = "image,t,status\nx,3,1:DECEASED\ny,4,0:LIVING\nz,5,1:Recurred/Progressed\n"
    cases = read(tmp_path, text, task="survival", time="t", event="status")
    assert [case.labels[1] for case in cases] == ["1", "0", "1"]
    with pytest.raises(gigatrain.Error, match="line 2: 'status' is '1:30'"):
        read(tmp_path, text.replace("DECEASED", "30"), task="survival", time="t", event="status")


@pytest.mark.parametrize(
    ("delimiter", "cells", "numbers"),
    [
        (";", ["1.250", "310,5", "1.000", "2,125"], [1250, 310.5, 1000, 2.125]),
        (";", ["1.250", "1.250,5", "−3"], [1250, 1250.5, -3]),
        (";", ["1.250", "0.5", "1 250,5", "1'250.5"], [1.25, 0.5, 1250.5, 1250.5]),
        (",", ["1,250", "2,000,000", "1.125"], [1250, 2e6, 1.125]),
        (",", ["1.250", "2.400", "3"], [1.25, 2.4, 3]),
        (";", ["1.250", "2.400"], None),
        ("\t", ["1.250", "640"], None),
    ],
)
def test_a_column_shows_its_thousands_separator(delimiter, cells, numbers, tmp_path):
    rows = [f'{k}{delimiter}"{cell}"{delimiter}"{cell}"' for k, cell in enumerate(cells)]
    text = "\n".join([delimiter.join(["image", "label", "dose"]), *rows])
    if numbers is None:
        with pytest.raises(gigatrain.Error, match=r"line 2: '1.250' may .* 1250 or 1.2500"):
            read(tmp_path, text, task="regression")
        return
    cases = read(tmp_path, text, task="regression", covariates=["dose"])
    assert [float(case.labels[0]) for case in cases] == numbers
    assert [as_number(case.covariates[0]) for case in cases] == numbers


def test_the_numbers_of_a_workbook_have_no_thousands_points():
    assert plain_numbers(["1.125", "40", "3,5"], "") == ["1.125", "40", "3,5"]
