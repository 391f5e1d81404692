"""No command replaces a file of the user's, or takes a stale result for a good one."""

import json
import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import nibabel
import numpy as np
import PIL.Image
import pytest
from gigatrain.runs.inspect import check

from gigatrain import Error, load
from gigatrain.commands.demo import synthetic
from gigatrain.config.schema import Model
from gigatrain.distributed import stopping
from gigatrain.distributed.job import Job
from gigatrain.infer import predict, results, stages
from gigatrain.infer.finding import Input
from gigatrain.infer.model import LoadedModel, load_model
from gigatrain.store import checkpoint, folder, trust
from gigatrain.tasks import heatmap_files
from tests.support.files import write_volumes
from tests.support.project import rows, weights

TABLE = "predictions/predictions.csv"
NET = """from torch import nn
from .parts import SIDE
def make(in_channels, num_classes):
    layer = nn.Conv2d(in_channels, num_classes, SIDE, SIDE)
    return nn.Sequential(layer, nn.AdaptiveAvgPool2d(1), nn.Flatten())
"""
VOXELS = """from torch import nn
def make(in_channels, num_classes):
    return nn.Conv3d(in_channels, num_classes, 1)
"""
FIT = "fit small.yaml output=runs/run"


def picture(name, seed):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    values = np.random.default_rng(seed).integers(256, size=(16, 16, 3), dtype=np.uint8)
    PIL.Image.fromarray(values).save(name, "BMP")  # all of one size


@pytest.fixture
def project(run):
    """Four pictures with one name, and a network in a package."""
    for seed, patient in enumerate("abcd"):
        picture(f"{patient}/x.bmp", seed)
    lines = "a/x.bmp,0,A,train", "b/x.bmp,1,B,train", "c/x.bmp,0,C,val", "d/x.bmp,1,D,val"
    Path("small.csv").write_text("\n".join(["image,label,patient,split", *lines]))
    Path("small.yaml").write_text(
        "task: classification\ndata: small.csv\nmodel: own.net:make\ntrain: {epochs: 1}\n"
    )
    Path("own").mkdir()
    for name, text in ("__init__", ""), ("net", NET), ("parts", "SIDE = 8\n"):
        Path(f"own/{name}.py").write_text(text)
    yield run
    forget_package()


def forget_package():
    for name in [name for name in sys.modules if name.partition(".")[0] == "own"]:
        del sys.modules[name]


@pytest.fixture
def trained(project):
    project(FIT)
    return project


@pytest.fixture
def warnings(monkeypatch):
    found = []
    monkeypatch.setattr(predict.log, "warning", lambda text, *parts: found.append(text % parts))
    return found


@pytest.fixture
def volumes(project):
    write_volumes(Path(), 2)
    Path("voxels.py").write_text(VOXELS)
    Path("v.yaml").write_text("task: segmentation\ndata: volumes.csv\nmodel: voxels.py:make\n")
    project("fit v.yaml train.epochs=1 output=runs/run")
    return project


def redone(output):
    """How many images a predict's output announces."""
    return len(output.splitlines()) - 1


def ids():
    return {row["image"].removeprefix("../"): row["id"] for row in rows(TABLE)}


def contents(path):
    return {file: file.read_bytes() for file in Path(path).rglob("*") if file.is_file()}


# Files of the user's


def test_evaluate_replaces_only_its_own_files(trained):
    Path("cases.csv").write_text("image,patient,label\nmine,1,2\n")
    before = contents(".")
    assert "cases.csv was not written by" in trained("evaluate runs/run --output .", fails=True)
    assert "metrics.csv was not" in trained("evaluate runs/run --output runs/run", fails=True)
    assert before.items() <= contents(".").items()
    trained("evaluate runs/run --output scores")
    Path("scores/.gigatrain-evaluate").unlink()  # as an earlier release left it
    trained("evaluate runs/run --output scores --split train")
    assert [row["patient"] for row in rows("scores/cases.csv")] == ["A", "B"]
    Path("scores/cases.csv").write_text(Path("scores/cases.csv").read_text() + "my note\n")
    assert "was edited" in trained("evaluate runs/run --output scores", fails=True)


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
        Path("out/.gigatrain-check").unlink()  # as an earlier release left it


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


def test_a_hand_made_or_corrected_mask_is_kept(volumes, warnings):
    Path("data/c1").mkdir(parents=True)
    shutil.copy("v0.nii.gz", "data/c1/c1.nii.gz")
    shutil.copy("m0.nii.gz", "data/c1/mask.nii.gz")
    line, mine = "predict data/c1/c1.nii.gz --output data", contents("data/c1")
    volumes(line)
    assert contents("data/c1") == mine and rows("data/predictions.csv")[0]["id"] == "c1-2"
    shutil.copy("m0.nii.gz", "data/c1-2/mask.nii.gz")
    corrected = contents("data/c1-2")
    assert redone(volumes(line)) == 0
    shutil.copy("v1.nii.gz", "data/c1/c1.nii.gz")
    volumes(line)
    assert contents("data/c1-2") == corrected and "c1-2/mask.nii.gz was edited" in warnings[-1]
    assert nibabel.load("data/c1-3/mask.nii.gz").shape == nibabel.load("v1.nii.gz").shape


def test_results_beside_their_images_are_not_predicted_in_turn(trained):
    picture("data/p/p.bmp", 0)
    assert [redone(trained("predict data --output data")) for _ in range(2)] == [1, 0]
    assert Path("data/p/preview.png").exists()


def test_a_table_of_the_users_is_kept(trained):
    Path("predictions.csv").write_text("id,image,status\n1,mine,ok\n")
    assert "not written by predict" in trained("predict a/x.bmp --output .", fails=True)
    trained("predict a/x.bmp")
    header, row = Path(TABLE).read_text().splitlines()
    Path(TABLE).write_text(f"{header},note\n{row},seen\n")
    picture("a/x.bmp", 9)
    assert redone(trained("predict a/x.bmp b/x.bmp")) == 2
    assert [row["note"] for row in rows(TABLE)] == ["seen", ""]


# Rows and ids


def test_ids_outlast_the_table(trained):
    trained("predict a/x.bmp")
    first, row = contents("predictions/x"), rows(TABLE)[0]
    Path(TABLE).unlink()
    trained("predict b/x.bmp")
    assert ids() == {"b/x.bmp": "x-2"} and contents("predictions/x") == first
    assert redone(trained("predict a/x.bmp")) == 0 and rows(TABLE)[1] == row


def test_two_predicts_into_one_folder_take_turns(trained, warnings, monkeypatch):
    original, second = LoadedModel.predict, load_model(Path("runs/run"))
    job = second, [Input(Path("b/x.bmp"))], Path("predictions"), predict.Options(), Job()
    other = threading.Thread(target=predict.predict_files, args=job)

    def meanwhile(model, *arguments, **options):
        if model is not second:
            other.start()
            while other.is_alive() and not warnings:
                time.sleep(0.01)
        return original(model, *arguments, **options)

    monkeypatch.setattr(LoadedModel, "predict", meanwhile)
    trained("predict a/x.bmp")
    other.join()
    assert ids() == {"a/x.bmp": "x", "b/x.bmp": "x-2"} and "Waiting" in warnings[0]


def test_a_signal_or_a_kill_loses_no_finished_image(trained, monkeypatch):
    original, ended, seen = LoadedModel.open, threading.Event(), []

    def end(status):
        seen.extend([status, len(rows(TABLE))])
        ended.set()
        raise SystemExit  # of the thread

    def interrupted(model, paths, *arguments):
        if paths[0].parent.name == "d":
            shutil.copytree("predictions", "killed")
            os.kill(os.getpid(), signal.SIGTERM)
            assert ended.wait(60)
            raise SystemExit(1)
        return original(model, paths, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(LoadedModel, "open", interrupted)
        patch.setattr(stages, "overlaps", lambda job: False)  # all before it are finished
        patch.setattr(stopping.os, "_exit", end)
        patch.setattr(threading, "excepthook", lambda _: None)
        patch.setattr(predict._Recorder, "record_and_halt", unlocking)
        patch.setattr(predict, "_SAVE_EVERY", 1e9)
        assert "Stopped by SIGTERM" in trained("predict small.csv --table-only", fails=True)
    assert seen == [128 + signal.SIGTERM, 3] and len(rows("killed/predictions.csv")) == 1
    with Path("killed/.journal").open("a") as journal:
        journal.write('\n{"row": {"id": "x-4", "ima')
    assert redone(trained("predict d/x.bmp --table-only --output killed")) == 1
    assert [row["status"] for row in rows("killed/predictions.csv")] == ["ok"] * 4


def unlocking(recorder, record_and_halt=predict._Recorder.record_and_halt):
    """The process would end here, and the test's goes on."""
    record_and_halt(recorder)
    recorder._lock.release()


def test_repeated_names_are_numbered_in_linear_time(tmp_path):
    class Counting(set):
        looks = 0

        def __contains__(self, name):
            self.looks += 1
            return super().__contains__(name)

    with results.opened(tmp_path, "weights", "model", []) as opened:
        opened._taken = Counting()
        names = [opened.id_for(str(n), Path("view.jpg"), True) for n in range(300)]
    assert names == ["view", *(f"view-{n}" for n in range(2, 301))] and opened._taken.looks == 300


def test_table_only(trained):
    trained("predict a/x.bmp --table-only")
    assert [path.name for path in Path("predictions").glob("[!.]*")] == ["predictions.csv"]
    alone = rows(TABLE)
    assert redone(trained("predict a/x.bmp --table-only")) == 0
    assert redone(trained("predict a/x.bmp")) == 1 and rows(TABLE) == alone
    assert redone(trained("predict a/x.bmp --table-only")) == 0
    assert Path("predictions/x/preview.png").exists()
    picture("a/x.bmp", 9)
    trained("predict a/x.bmp --table-only")
    assert rows(TABLE) != alone and not contents("predictions/x")


def test_a_name_in_latin_1(trained):
    picture(os.fsdecode(b"new/caf\xe9.bmp"), 0)
    picture("new/zoë.bmp", 1)
    assert [redone(trained("predict new")) for _ in range(2)] == [2, 0]
    assert ids() == {"new/caf\\udce9.bmp": "caf_", "new/zoë.bmp": "zoë"}


# Stale results


def test_a_result_is_done_only_while_all_that_it_came_from_is_unchanged(trained):
    line, status = "predict a/x.bmp", Path("a/x.bmp").stat()
    trained("predict a/x.bmp b/x.bmp")
    os.utime("a/x.bmp", (1, 1))
    assert redone(trained(line)) == 0
    picture("a/x.bmp", 9)
    os.utime("a/x.bmp", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert redone(trained(line)) == 1
    Path("predictions/x/heatmap.ome.tif").unlink()
    assert redone(trained(line)) == 1
    Path("own/parts.py").write_text("SIDE = 2 * 4\n")
    assert redone(trained(line)) == 1
    assert [row["status"][:5] for row in rows(TABLE)] == ["ok", "stale"]
    card = json.loads((path := Path("runs/run/model/model.json")).read_text())
    path.write_text(json.dumps(card | {"classes": ["no", "yes"]}))
    assert redone(trained("predict a/x.bmp b/x.bmp")) == 2
    assert list(rows(TABLE)[0])[4:] == ["prob_no", "prob_yes"]


def test_a_changed_foreground_mask_is_a_changed_input(project):
    for patient in "abcd":
        PIL.Image.new("L", (16, 16), 255).save(f"{patient}.png".upper())
    project(f"{FIT} data.foreground={{patient}}.PNG")
    line = "predict a/x.bmp --foreground A.PNG"
    project(line)
    files = contents("predictions/x")
    project("predict a/x.bmp", fails=True)
    assert contents("predictions/x") == files  # a forgotten flag destroys nothing
    assert redone(project(line)) == 0 and rows(TABLE)[0]["status"] == "ok"
    PIL.Image.fromarray(np.tri(16, dtype=np.uint8) * 255).save("A.PNG")
    assert redone(project(line)) == 1
    assert "changed since: A.PNG." in project(f"{FIT} data.foreground={{patient}}.PNG", fails=True)


def test_a_result_outlasts_its_image_but_not_a_change_to_it(trained):
    trained("predict a/x.bmp")
    files = contents("predictions/x")
    Path("a/x.bmp").unlink()
    trained("predict a/x.bmp", fails=True)
    assert rows(TABLE)[0]["status"] == "ok" and contents("predictions/x") == files
    Path("a/x.bmp").write_text("broken")
    trained("predict a/x.bmp", fails=True)
    assert rows(TABLE)[0]["status"].startswith("failed") and not contents("predictions/x")


def test_a_prediction_folder_without_a_journal_is_taken_over(trained):
    trained("predict small.csv")
    Path("predictions/.journal").unlink()
    for image, name in ids().items():
        status = Path(image).stat()
        stamp = status.st_size, int(status.st_mtime), None, None, None, None
        for later in heatmap_files.OPTIONAL:  # which such a release did not write
            Path("predictions", name, later).unlink(missing_ok=True)
        Path(f"predictions/{name}/.source").write_text(repr(stamp))
    Path("predictions/x-2/preview.png").unlink()
    os.utime("c/x.bmp", (1, 1))
    Path("predictions/x-4/preview.png").write_text("mine")
    os.utime("predictions/x-4/preview.png", (time.time() + 9,) * 2)
    picture("d/x.bmp", 9)
    os.utime("d/x.bmp", (time.time() + 9,) * 2)
    assert [redone(trained("predict small.csv")) for _ in range(2)] == [3, 0]
    assert list(ids().values()) == ["x", "x-2", "x-3", "x-5"]
    assert Path("predictions/x-4/preview.png").read_text() == "mine"


# Runs


def test_fit_notices_changed_images_and_masks(volumes, warnings):
    line = "fit v.yaml train.epochs=2 output=runs/run"
    for name in "v0.nii.gz", "m1.nii.gz":
        saved, image = Path(name).read_bytes(), nibabel.load(name)
        nibabel.save(nibabel.Nifti1Image(np.flip(image.dataobj, 0), image.affine), name)
        assert f"changed since: {name}." in volumes(line, fails=True)
        Path(name).write_bytes(saved)
    Path("runs/run/sources.json").rename("sources.json")  # as an earlier release left it
    warnings.clear()
    volumes("fit v.yaml train.epochs=1 output=runs/run")
    assert "since the checkpoint: v0.nii.gz, m1.nii.gz." in warnings[-1]
    Path("sources.json").replace("runs/run/sources.json")
    Path("voxels.py").write_text(VOXELS + "# changed\n")
    assert volumes(line).startswith("epoch 2") and "voxels.py:make has changed" in warnings[-1]


def test_fit_notices_a_deleted_model_and_an_outdated_evaluation(trained, warnings, monkeypatch):
    before = contents("runs/run/model")
    trained("evaluate runs/run")
    shutil.rmtree("runs/run/model")
    trained(FIT)
    assert contents("runs/run/model") == before and "is missing" in warnings[0]
    assert Path("runs/run/evaluation/val/metrics.csv").exists()  # the model is the same
    monkeypatch.setattr("gigatrain.train.epochs._rank", lambda _, row: -row["epoch"])
    trained(f"{FIT} train.epochs=2")
    Path("runs/run/model/model.json").unlink()
    trained(f"{FIT} train.epochs=2")
    assert contents("runs/run/model") == before
    shutil.rmtree("runs/run/model")
    assert "after the best epoch, 1" in trained(f"{FIT} train.epochs=2", fails=True)


def test_one_changed_byte_in_a_checkpoint_or_a_model_is_found(trained):
    last, model = Path("runs/run") / checkpoint.LAST, Path("runs/run") / folder.WEIGHTS
    assert set(weights("runs/run")) == {"0.weight", "0.bias"}  # any reader still opens it
    data = last.read_bytes()
    for damaged in data[:-1] + bytes([data[-1] ^ 1]), data.replace(b'epoch\\": 1', b'epoch\\": 3'):
        last.write_bytes(damaged)
        assert "last.safetensors is damaged" in trained(FIT, fails=True)
    data = model.read_bytes()
    model.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(Error, match="checksum"):
        load("runs/run")


@pytest.mark.parametrize("earlier_release", [False, True])
def test_a_module_in_a_colleagues_folder_is_not_imported_unasked(
    earlier_release, trained, monkeypatch, tmp_path_factory
):
    if earlier_release:
        shutil.rmtree("cache")
        mark = trust._mark(Model(name="own.net:make"))
        mark.parent.mkdir(parents=True)
        Path("runs/run/config.yaml").touch()
        mark.touch()
    load("runs/run")
    forget_package()
    sys.path[:] = [path for path in sys.path if path != str(Path.cwd())]
    monkeypatch.chdir(shutil.copytree(".", tmp_path_factory.mktemp("colleague") / "project"))
    Path("own/parts.py").write_text("open('ran', 'w').close()\nSIDE = 8\n")
    assert "--trust-code" in trained("predict a/x.bmp", fails=True) and not Path("ran").exists()
    trained("predict a/x.bmp --trust-code")
    assert Path("ran").exists()


def test_a_moved_project_stays_trusted(trained, monkeypatch, tmp_path_factory):
    forget_package()
    sys.path[:] = [path for path in sys.path if path != str(Path.cwd())]
    monkeypatch.chdir(shutil.copytree(".", tmp_path_factory.mktemp("moved") / "project"))
    assert load("runs/run").classes == ["0", "1"]
