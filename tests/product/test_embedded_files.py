"""`embed` replaces only files that are as it wrote them."""

import shutil
from pathlib import Path

import h5py
import pytest

from gigatrain.features.writing import read_record

EMBED = "--model tiny --patch 32 --output out"


def change_a_value(file):
    file["features"][-1, -1] += 1


def drop_the_checksum(file):
    file.attrs["gigatrain"] = file.attrs["gigatrain"].replace('"content"', '"other"')


@pytest.mark.parametrize(
    "edit",
    [
        change_a_value,
        drop_the_checksum,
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
    assert "0.h5 is out of date" in run(f"embed 1.tiff 0.tiff {EMBED}", fails=True)
    assert {path.name: path.read_bytes() for path in Path("out").iterdir()} == {"0.h5": edited}


def test_a_long_name_is_kept_whole(run):
    stem = "n" * 250
    shutil.copy("0.tiff", f"{stem}.tiff")
    run(f"embed {stem}.tiff {EMBED}")
    assert [path.name for path in Path("out").iterdir()] == [f"{stem}.h5"]


def test_a_numbered_file_never_has_the_name_of_another_image(run):
    Path("more").mkdir()
    for source, name in (("1", "more/0"), ("2", "0-2"), ("3", "0-3")):
        shutil.copy(f"{source}.tiff", f"{name}.tiff")
    run(f"embed 0.tiff more/0.tiff 0-2.tiff {EMBED}")
    assert read_record(Path("out/0-2.h5"))["image"] == "../0-2.tiff"
    assert "0-3.h5 has the features of ../more/0.tiff" in run(f"embed 0-3.tiff {EMBED}", fails=True)
