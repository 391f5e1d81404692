"""Bytes become text, and the user's folders stay where they were."""

from pathlib import Path

import pytest

from gigatrain import disk_cache
from gigatrain.errors import Error
from gigatrain.text import bare_name, read_text, write_text

WESTERN = ["", "é", "20×", "€", "5 µm", "ÄÖÜ", "“a”", "l’œdème", "coding: cp1252 é"]
CASES = [(word, "cp1252") for word in WESTERN] + [
    (word, encoding)
    for word in [*WESTERN, "✓", "肿瘤", "опухоль"]
    for encoding in ("utf-8", "utf-8-sig", "utf-16")
]


@pytest.mark.parametrize(("word", "encoding"), CASES)
def test_short_and_long_files_read_exactly(word, encoding, tmp_path):
    row = f"slides/patient_001.svs,{word}\r\n"
    for text in word, "image,label\n" + row, row * 200, "a.svs,0\n" * 900 + row:
        (tmp_path / "table.csv").write_bytes(text.encode(encoding))
        assert read_text(tmp_path / "table.csv") == text


def test_shift_jis_is_refused(tmp_path):
    (tmp_path / "table.csv").write_text("image,label\na.svs,腫瘍\nb.svs,正常\n", "shift_jis")
    with pytest.raises(Error, match=r"table\.csv is not a text file in UTF-8.*Save it as UTF-8"):
        read_text(tmp_path / "table.csv")


def test_a_dot_within_a_name_is_no_extension():
    names = "c.v2.nii.gz", "c.v2.png", "c.v2.seg.nrrd", "c.v2.OME.tiff", "c.v2.svs.geojson"
    assert {bare_name(Path(name)) for name in names} == {"c.v2"}


def test_a_file_with_the_longest_name_is_written(tmp_path):
    write_text(path := tmp_path / f"{'é' * 125}.json", "{}")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "{}"


def test_the_cache_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("GIGATRAIN_CACHE", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert disk_cache.cache_settings("decoded")[0] == tmp_path / ".cache" / "gigatrain" / "decoded"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("GIGATRAIN_CACHE", str(tmp_path / "own"))
    assert disk_cache.cache_settings("decoded")[0] == tmp_path / "own" / "decoded"
    assert disk_cache.user_cache() == tmp_path / "xdg" / "gigatrain"
