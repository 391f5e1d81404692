"""Tables in zip and gzip files, and `{column:stem}` in templates."""

import gzip
import io
import zipfile
from pathlib import Path

import openpyxl
import pytest

from gigatrain.config.schema import Data
from gigatrain.data.table import is_table, read_table
from gigatrain.data.unlabelled import read_inputs
from gigatrain.errors import Error

TEXT = b"image;label\na.png;1\n"


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def workbook():
    book = openpyxl.Workbook()
    for row in (["image", "label"], ["a.png", 1]):
        book.active.append(row)
    book.save(stream := io.BytesIO())
    return stream.getvalue()


@pytest.mark.parametrize(
    "members",
    [
        {"t.csv": TEXT},
        {"../t.csv.zip": TEXT},
        {"d/": b"", "d/t.csv": TEXT, "__MACOSX/d/._t.csv": b"\0\5", "README.md": b"Hello"},
        {"t.xlsx": workbook()},
    ],
)
def test_the_one_table_of_a_zip_file_is_read(tmp_path, members):
    (row,) = read_table(zipped(tmp_path / "t.csv.zip", members), ["label"]).rows
    assert row.cells == {"image": "a.png", "label": "1"}


@pytest.mark.parametrize("data", [gzip.compress(TEXT), workbook()], ids=["gzip", "workbook"])
def test_a_table_is_known_by_its_content(tmp_path, data):
    (tmp_path / "t").write_bytes(data)
    assert read_table(tmp_path / "t", ["label"]).rows[0]["image"] == "a.png"


def test_an_archive_without_exactly_one_sound_table_is_refused(tmp_path, monkeypatch):
    path = tmp_path / "t.zip"
    with pytest.raises(Error, match=r"2 tables.*a\.csv and b\.csv"):
        read_table(zipped(path, {"a.csv": TEXT, "b.csv": TEXT}), ())
    with pytest.raises(Error, match="no tables among 2 files"):
        read_table(zipped(path, {"a.png": b"", "b.png": b""}), ())
    for whole in (zipped(path, {"a.csv": TEXT}).read_bytes(), gzip.compress(TEXT)):
        path.write_bytes(whole[:-9])
        with pytest.raises(Error, match=r"t\.zip is damaged"):
            read_table(path, ())
    monkeypatch.setattr("gigatrain.data.table._LARGEST", 10)
    with pytest.raises(Error, match="unpacks to more than"):
        read_table(zipped(path, {"a.csv": TEXT}), ())


def test_a_compressed_image_is_no_table():
    assert all(is_table(Path(name)) for name in ("a.CSV", "a.tsv.gz", "a.csv.zip", "a.zip"))
    assert not is_table(Path("a.nii.gz"))


def test_stem_drops_the_extension_and_nothing_else(tmp_path):
    cells = {"T-1.90f67fdf-df.svs": "T-1.90f67fdf-df", "d/b.nii.gz": "d/b", "1.2.84": "1.2.84"}
    (tmp_path / "t.csv").write_text("\n".join(["Slide ID", *cells]))
    cases = read_inputs(Data(table=tmp_path / "t.csv", features="f/{slide_id:stem}.pt"))
    assert [case.paths[0] for case in cases] == [tmp_path / f"f/{s}.pt" for s in cells.values()]
