"""`predict` replaces no file of the user's, and takes no stale result for a good one."""

import json
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import nibabel
import numpy as np
import PIL.Image

import gigatrain
from gigatrain.commands import predict
from gigatrain.distributed import stopping
from gigatrain.distributed.job import Job
from gigatrain.infer import predictions, stages
from gigatrain.infer.finding import case_of
from gigatrain.infer.model import Model
from gigatrain.store.run import Run
from tests.support import packaged
from tests.support.packaged import FIT, contents, picture
from tests.support.pooled import keep_three_slides
from tests.support.project import rows

project, fitted, volumes, warnings = (
    packaged.project,
    packaged.fitted,
    packaged.volumes,
    packaged.warnings,
)

TABLE = "predictions/predictions.csv"


def redone(output):
    """How many images a predict's output announces."""
    return len(output.splitlines()) - 1


def ids():
    return {row["image"].removeprefix("../"): row["id"] for row in rows(TABLE)}


# Files of the user's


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


def test_results_beside_their_images_are_not_predicted_in_turn(fitted):
    picture("data/p/p.bmp", 0)
    assert [redone(fitted("predict data --output data")) for _ in range(2)] == [1, 0]
    assert Path("data/p/preview.png").exists()


def test_a_table_of_the_users_is_kept(fitted):
    Path("predictions.csv").write_text("id,image,status\n1,mine,ok\n")
    assert "not written by this release of predict" in fitted(
        "predict a/x.bmp --output .", fails=True
    )
    fitted("predict a/x.bmp")
    header, row = Path(TABLE).read_text().splitlines()
    Path(TABLE).write_text(f"{header},note\n{row},seen\n")
    picture("a/x.bmp", 9)
    assert redone(fitted("predict a/x.bmp b/x.bmp")) == 2
    assert [row["note"] for row in rows(TABLE)] == ["seen", ""]


# Rows and ids


def test_ids_outlast_the_table(fitted):
    fitted("predict a/x.bmp")
    first, row = contents("predictions/x"), rows(TABLE)[0]
    Path(TABLE).unlink()
    fitted("predict b/x.bmp")
    assert ids() == {"b/x.bmp": "x-2"} and contents("predictions/x") == first
    assert redone(fitted("predict a/x.bmp")) == 0 and rows(TABLE)[1] == row


def test_two_predicts_into_one_folder_take_turns(fitted, warnings, monkeypatch):
    original, runs = Model.predict, [Run.open(Path("runs/run"))]
    job = runs, [case_of(Path("b/x.bmp"))], Path("predictions"), predict.Options(), Job()
    other = threading.Thread(target=predict.predict, args=job)

    def meanwhile(model, *arguments, **options):
        if threading.current_thread() is not other:
            other.start()
            while other.is_alive() and not warnings:
                time.sleep(0.01)
        return original(model, *arguments, **options)

    monkeypatch.setattr(Model, "predict", meanwhile)
    fitted("predict a/x.bmp")
    other.join()
    assert ids() == {"a/x.bmp": "x", "b/x.bmp": "x-2"} and "Waiting" in warnings[0]


def test_a_signal_or_a_kill_loses_no_finished_image(fitted, monkeypatch):
    original, ended, seen = Model.open, threading.Event(), []

    def end(status):
        seen.extend([status, len(rows(TABLE))])
        ended.set()
        raise SystemExit  # of the thread

    def interrupted(model, case):
        if case.paths[0].parent.name == "d":
            shutil.copytree("predictions", "killed")
            os.kill(os.getpid(), signal.SIGTERM)
            assert ended.wait(60)
            raise SystemExit(1)
        return original(model, case)

    with monkeypatch.context() as patch:
        patch.setattr(Model, "open", interrupted)
        patch.setattr(stages, "overlaps", lambda job: False)  # all before it are finished
        patch.setattr(stopping.os, "_exit", end)
        patch.setattr(threading, "excepthook", lambda _: None)
        patch.setattr(predict._Recorder, "record_and_halt", unlocking)
        patch.setattr(predict, "_SAVE_EVERY", 1e9)
        assert "Stopped by SIGTERM" in fitted("predict small.csv --table-only", fails=True)
    assert seen == [128 + signal.SIGTERM, 3] and len(rows("killed/predictions.csv")) == 1
    with Path("killed/.gigatrain-predict").open("a") as manifest:
        manifest.write('\n{"row": {"id": "x-4", "ima')
    assert redone(fitted("predict d/x.bmp --table-only --output killed")) == 1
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

    with predictions.opened(tmp_path, "weights", "model") as opened:
        opened._taken = Counting()
        names = [opened.id_for(str(n), Path("view.jpg"), "") for n in range(300)]
    assert names == ["view", *(f"view-{n}" for n in range(2, 301))] and opened._taken.looks == 300


def test_table_only(fitted):
    fitted("predict a/x.bmp --table-only")
    assert [path.name for path in Path("predictions").glob("[!.]*")] == ["predictions.csv"]
    alone = rows(TABLE)
    assert redone(fitted("predict a/x.bmp --table-only")) == 0
    assert redone(fitted("predict a/x.bmp")) == 1 and rows(TABLE) == alone
    assert redone(fitted("predict a/x.bmp --table-only")) == 0
    assert Path("predictions/x/preview.png").exists()
    picture("a/x.bmp", 9)
    fitted("predict a/x.bmp --table-only")
    assert rows(TABLE) != alone and not contents("predictions/x")


def test_a_name_in_latin_1(fitted):
    picture(os.fsdecode(b"new/caf\xe9.bmp"), 0)
    picture("new/zoë.bmp", 1)
    assert [redone(fitted("predict new")) for _ in range(2)] == [2, 0]
    assert ids() == {"new/caf\\udce9.bmp": "caf_", "new/zoë.bmp": "zoë"}


# Stale results


def test_a_result_is_done_only_while_all_that_it_came_from_is_unchanged(fitted):
    line, status = "predict a/x.bmp", Path("a/x.bmp").stat()
    fitted("predict a/x.bmp b/x.bmp")
    os.utime("a/x.bmp", (1, 1))
    assert redone(fitted(line)) == 0
    picture("a/x.bmp", 9)
    os.utime("a/x.bmp", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert redone(fitted(line)) == 1
    Path("predictions/x/heatmap.ome.tif").unlink()
    assert redone(fitted(line)) == 1
    Path("own/parts.py").write_text("SIDE = 2 * 4\n")
    assert redone(fitted(line)) == 1
    assert [row["status"][:5] for row in rows(TABLE)] == ["ok", "stale"]
    card = json.loads((path := Path("runs/run/model/model.json")).read_text())
    path.write_text(json.dumps(card | {"classes": ["no", "yes"]}))
    assert redone(fitted("predict a/x.bmp b/x.bmp")) == 2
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


def test_a_result_outlasts_its_image_but_not_a_change_to_it(fitted):
    fitted("predict a/x.bmp")
    files = contents("predictions/x")
    Path("a/x.bmp").unlink()
    fitted("predict a/x.bmp", fails=True)
    assert rows(TABLE)[0]["status"] == "ok" and contents("predictions/x") == files
    Path("a/x.bmp").write_text("broken")
    fitted("predict a/x.bmp", fails=True)
    assert rows(TABLE)[0]["status"].startswith("failed") and not contents("predictions/x")


def test_a_folder_without_its_manifest_is_left_as_it_is(fitted):
    fitted("predict a/x.bmp")
    Path("predictions/.gigatrain-predict").unlink()
    before = contents("predictions")
    assert "Choose another folder" in fitted("predict a/x.bmp", fails=True)
    assert contents("predictions") == before


def test_each_image_has_its_row_and_a_folder_has_one_model(fitted):
    assert "1 of 3 images failed" in fitted("predict a/x.bmp gone.bmp b/x.bmp", fails=True)
    fitted("predict c/x.bmp a/x.bmp")
    found = [(row["id"], row["status"][:6]) for row in rows(TABLE)]
    assert found == [("x", "ok"), ("gone", "failed"), ("x-2", "ok"), ("x-3", "ok")]
    fitted("fit small.yaml train.seed=1 output=runs/second")
    assert "--model runs/second" in fitted("predict a/x.bmp", fails=True)
    assert "from another model" in fitted("predict a/x.bmp --model runs/second", fails=True)


def test_the_users_masks_are_needed_again_to_predict(run):
    keep_three_slides()
    for i in range(3):
        mask = np.zeros(gigatrain.open(f"{i}.tiff").shape[1:], np.uint8)
        mask[20:60, 30:130] = 255
        PIL.Image.fromarray(mask).save(f"{i}.tiff.png")
    run("fit run.yaml data.foreground={image}.png")
    assert "--foreground" in run("predict 0.tiff", fails=True)
    run("predict 0.tiff --foreground {stem}.tiff.png")
