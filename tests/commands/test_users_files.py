"""`evaluate`, `check`, `fit` and `demo` replace no file of the user's."""

import shutil
from pathlib import Path

from gigatrain.commands import check
from gigatrain.commands.demo import synthetic
from tests.support import packaged
from tests.support.packaged import FIT, contents, picture
from tests.support.project import rows

project, fitted = packaged.project, packaged.fitted


def test_evaluate_replaces_only_its_own_files(fitted):
    Path("cases.csv").write_text("image,patient,label\nmine,1,2\n")
    before = contents(".")
    assert "cases.csv was not written by" in fitted("evaluate runs/run --output .", fails=True)
    assert "metrics.csv was not" in fitted("evaluate runs/run --output runs/run", fails=True)
    assert before.items() <= contents(".").items()
    fitted("evaluate runs/run --output scores")
    fitted("evaluate runs/run --output scores --split train")
    assert [row["patient"] for row in rows("scores/cases.csv")] == ["A", "B"]
    Path("scores/cases.csv").write_text(Path("scores/cases.csv").read_text() + "my note\n")
    assert "was edited" in fitted("evaluate runs/run --output scores", fails=True)


def test_check_replaces_only_its_own_sheets_and_holds_one_at_a_time(project, monkeypatch):
    picture("out/thumbnails-1.png", 0)
    picture("out/thumbnails-best.png", 1)
    mine, thumbnail, written = contents("out"), check._thumbnail, []

    def watched(*arguments):
        written.append(len(list(Path("out").glob("*.png"))) - 2)
        return thumbnail(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(check, "_PER_SHEET", 2)
        patch.setattr(check, "_thumbnail", watched)
        project("check small.yaml --output out")
    assert written == [0, 0, 1, 1]
    for _ in range(2):
        project("check small.yaml --output out")
        assert mine.items() <= contents("out").items()
        assert sorted(p.stem[11:] for p in Path("out").glob("*.png")) == ["1", "2", "best"]


def test_fit_does_not_take_another_programs_folder_for_its_own(project):
    Path("theirs/checkpoints").mkdir(parents=True)
    Path("theirs/config.yaml").write_text("mine")
    assert "other files" in project("fit small.yaml output=theirs", fails=True)
    assert Path("theirs/config.yaml").read_text() == "mine"


def test_the_demo_draws_over_no_file(tmp_path):
    picture(name := tmp_path / synthetic.slide_name("classification", 0), 0)
    mine = name.read_bytes()
    synthetic.write_slides(tmp_path, "classification", 0)
    assert name.read_bytes() == mine and len(list(name.parent.iterdir())) == 2


def test_fit_does_not_overwrite_a_run(fitted):
    assert "train.lr was 0.001, and is 0.1" in fitted(f"{FIT} train.lr=0.1", fails=True)
    assert "already holds other files" in fitted("fit small.yaml output=.", fails=True)
    shutil.rmtree("runs/run/checkpoints")
    assert "already holds a trained model" in fitted(FIT, fails=True)


def test_the_demo_needs_a_folder_of_its_own(run):
    assert "is in use" in run("demo .", fails=True)
