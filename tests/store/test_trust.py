"""Loading a run executes only code that this user has allowed."""

import shutil
import sys
from pathlib import Path

import pytest

from gigatrain import Error, load
from gigatrain.config.schema import Model as Settings
from gigatrain.store import trust
from tests.support import packaged
from tests.support.packaged import forget_package

project, fitted = packaged.project, packaged.fitted


def test_a_module_in_a_colleagues_folder_is_not_imported_unasked(
    fitted, monkeypatch, tmp_path_factory
):
    load("runs/run")
    forget_package()
    sys.path[:] = [path for path in sys.path if path != str(Path.cwd())]
    monkeypatch.chdir(shutil.copytree(".", tmp_path_factory.mktemp("colleague") / "project"))
    Path("own/parts.py").write_text("open('ran', 'w').close()\nSIDE = 8\n")
    assert "--trust-code" in fitted("predict a/x.bmp", fails=True) and not Path("ran").exists()
    fitted("predict a/x.bmp --trust-code")
    assert Path("ran").exists()


def test_a_moved_project_stays_trusted(fitted, monkeypatch, tmp_path_factory):
    forget_package()
    sys.path[:] = [path for path in sys.path if path != str(Path.cwd())]
    monkeypatch.chdir(shutil.copytree(".", tmp_path_factory.mktemp("moved") / "project"))
    assert load("runs/run").classes == ["0", "1"]


def test_trust_in_a_name_does_not_cover_a_module_in_the_current_folder(fitted):
    shutil.rmtree("cache")
    mark = trust._mark(Settings(name="own.net:make"))
    mark.parent.mkdir(parents=True)
    mark.touch()
    with pytest.raises(Error, match="--trust-code"):
        load("runs/run")


def test_a_strangers_code_is_not_run_unasked(cohort, trained):
    trained("cohort.yaml")
    cohort("predict 0.png")
    shutil.rmtree("cache")
    assert "--trust-code" in cohort("predict 0.png", fails=True)
    cohort("predict 0.png --trust-code")
