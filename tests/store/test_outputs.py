"""An `OutputFolder` replaces and removes only files that are as it wrote them."""

import os
import shutil
import threading

import pytest

from gigatrain.errors import Error
from gigatrain.store import outputs
from gigatrain.store.outputs import OutputFolder


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out"


def opened(path):
    """The folder as the next command finds it."""
    return OutputFolder(path, "evaluate")


def test_looking_writes_nothing(path):
    opened(path).check_free("a.csv")
    opened(path).remove_all()
    assert not path.exists()


@pytest.mark.parametrize("name", ["a.csv", "a b%20.csv", "{a}\nb ", "zoë", os.fsdecode(b"caf\xe9")])
def test_it_replaces_its_own_file(path, name):
    opened(path).write(name, b"first")
    opened(path).write(name, b"second")
    assert (path / name).read_bytes() == b"second"
    assert {file.name for file in path.iterdir()} == {".gigatrain-evaluate", name}


def edited(path):
    (path / "a").write_bytes(b"mine")


def of_another_command(path):
    (path / "a").unlink()
    OutputFolder(path, "predict").write("a", b"theirs")


def linked(path):
    (path / "a").symlink_to((path / "a").rename(path / "moved"))


def unlisted(path):
    (path / ".gigatrain-evaluate").unlink()


@pytest.mark.parametrize("change", [edited, of_another_command, linked, unlisted])
def test_any_other_file_is_kept(path, tmp_path, change):
    opened(path).write("a", b"ours")
    change(path)
    folder, before, finished = opened(path), (path / "a").read_bytes(), tmp_path / "finished"
    finished.write_bytes(b"new")
    for replace in (lambda: folder.write("a", b"new"), lambda: folder.move_in("a", finished)):
        with pytest.raises(Error, match="a was not written by evaluate, or was edited"):
            replace()
    folder.remove(["a"])
    folder.remove_all()
    assert (path / "a").read_bytes() == before


def test_a_folder_or_a_broken_link_is_in_the_way(path):
    (path / "folder").mkdir(parents=True)
    (path / "link").symlink_to("gone")
    assert list(map(opened(path).is_free, ["folder", "link", "other"])) == [False, False, True]


def test_it_knows_its_files_in_a_copy_of_the_folder(path, tmp_path):
    opened(path).write("a", b"ours")
    copy = shutil.copytree(path, tmp_path / "copy", copy_function=shutil.copyfile)
    assert opened(copy).is_ours("a")


def test_remove_all_leaves_subfolders_alone(path, tmp_path):
    (tmp_path / "finished").write_bytes(b"ours")
    opened(path).move_in("case/a", tmp_path / "finished")
    opened(path).write("a", b"ours")
    opened(path).remove_all()
    assert not (path / "a").exists() and (path / "case/a").exists()
    opened(path).remove(["case/a", "never written"])
    assert not (path / "case/a").exists()


@pytest.mark.parametrize("moved", [False, True])
def test_a_file_stays_ours_wherever_replacing_it_is_interrupted(path, tmp_path, monkeypatch, moved):
    def interrupted(source, target):
        if moved:
            source.replace(target)
        raise KeyboardInterrupt

    opened(path).write("a", b"old")
    (tmp_path / "finished").write_bytes(b"new")
    monkeypatch.setattr(outputs.shutil, "move", interrupted)
    with pytest.raises(KeyboardInterrupt):
        opened(path).move_in("a", tmp_path / "finished")
    assert (path / "a").read_bytes() == (b"new" if moved else b"old") and opened(path).is_ours("a")


@pytest.mark.parametrize("rest", [b'\n{"number": 2, "cu', b"\n0123abc", b"\n0123abc a%2"])
def test_a_line_that_is_cut_short_spoils_no_other(path, rest):
    opened(path).note({"number": 1})
    opened(path).write("a", b"ours")
    with (path / ".gigatrain-evaluate").open("ab") as manifest:
        manifest.write(rest)
    opened(path).note({"number": 3})
    assert opened(path).notes == [{"number": 1}, {"number": 3}] and opened(path).is_ours("a")


def test_a_second_writer_waits_and_then_knows_what_the_first_wrote(path, monkeypatch):
    first, second, waiting, seen = opened(path), opened(path), threading.Event(), []
    monkeypatch.setattr(outputs.log, "warning", lambda *_: waiting.set())

    def enter():
        with second.exclusive(announce=True):
            seen.append((second.notes, second.is_ours("a")))

    with first.exclusive():
        (other := threading.Thread(target=enter)).start()
        assert waiting.wait(30)
        first.write("a", b"ours")
        first.note({"done": "a"})
    other.join()
    with second.exclusive():  # it reads no line twice
        assert seen == [([{"done": "a"}], True)]


def test_a_folder_that_cannot_be_made_is_named(path):
    path.write_text("a file")
    for action in (
        lambda f: f.note({}),
        lambda f: f.write("a", b""),
        lambda f: f.exclusive().__enter__(),
    ):
        with pytest.raises(Error, match="out"):
            action(opened(path))
