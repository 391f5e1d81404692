"""What the commands do so that a card need not wait for the host."""

import gc
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from gigatrain.distributed.garbage import short_collections
from gigatrain.engine.execute.decoded import DecodeCache
from gigatrain.errors import Error
from gigatrain.infer import stages
from gigatrain.infer.model import LoadedModel
from gigatrain.tasks.pooled.heatmap_files import Heatmap
from tests.product.test_cards import ILLEGAL
from tests.product.test_devices import GIGATRAIN, started
from tests.support.project import rows

OVERLAPPING = """
from gigatrain.infer import stages
stages.overlaps = lambda job: True
"""
COLLECTING = """
import gc, weakref
from gigatrain.distributed.garbage import short_collections

class Cycle:
    def __init__(self):
        self.itself = self

old = Cycle()
gone = weakref.ref(old)
with short_collections():
    assert not any(found is old for found in gc.get_objects())
    del old
    new = weakref.ref(Cycle())
    gc.collect()
    assert gone() and not new()
gc.collect()
assert not gone()
"""


def test_collections_pass_over_older_objects_which_are_freed_afterwards():
    subprocess.run([sys.executable, "-c", COLLECTING], check=True)


def test_objects_that_the_program_has_frozen_stay_so():
    with short_collections():  # conftest.py has frozen the libraries
        pass
    assert not any(found is vars(torch) for found in gc.get_objects())


@pytest.fixture
def overlapping(run, monkeypatch):
    """As `run`, with a trained model, and with `predict` as it is on a GPU."""
    run("fit run.yaml model.pooling=attention")
    monkeypatch.setattr(stages, "overlaps", lambda job: True)
    return run


def files(folder):
    found = (path for path in Path(folder).glob("[0-9]*/*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in found}


def test_the_next_slide_is_opened_and_the_last_written_during_a_prediction(
    overlapping, monkeypatch
):
    names = [f"{number}.tiff" for number in range(6)]
    opened, predicting, written = ({name: threading.Event() for name in names} for _ in range(3))
    plain = LoadedModel.open, LoadedModel.predict, Heatmap.write

    def open_image(model, paths, *rest):
        opened[paths[0].name].set()
        return plain[0](model, paths, *rest)

    def predict(model, images, *rest):
        at = names.index(images[0].name)
        predicting[names[at]].set()
        assert all(opened[name].wait(60) for name in names[: at + 2])
        assert not any(opened[name].is_set() for name in names[at + 2 :])
        assert all(written[name].wait(60) for name in names[:at])
        return plain[1](model, images, *rest)

    def write(heatmap, folder):
        at = names.index(heatmap.opened.name)
        assert all(predicting[name].wait(60) for name in names[: at + 2])
        plain[2](heatmap, folder)
        written[names[at]].set()

    with monkeypatch.context() as patch:
        patch.setattr(LoadedModel, "open", open_image)
        patch.setattr(LoadedModel, "predict", predict)
        patch.setattr(Heatmap, "write", write)
        said = overlapping("predict slides.csv --output beside")
    monkeypatch.setattr(stages, "overlaps", lambda job: False)
    assert said == overlapping("predict slides.csv --output plain").replace("plain", "beside")
    assert rows("beside/predictions.csv") == rows("plain/predictions.csv")
    assert files("beside") == files("plain") != {}


def test_the_next_slide_is_decoded_ahead(overlapping, monkeypatch):
    found, blocks_of = [], DecodeCache.blocks_of

    def noting(cache, image, growing):
        if not growing:  # a call asks
            found.append(any(other is image for other, _ in cache._ahead))
        return blocks_of(cache, image, growing)

    monkeypatch.setattr(DecodeCache, "blocks_of", noting)
    overlapping("predict slides.csv --table-only")
    assert found == [False] + [True] * 5


def test_a_failure_in_any_stage_ends_only_its_own_image(overlapping, monkeypatch):
    Path("1.tiff").write_bytes(b"no slide")
    plain = LoadedModel.predict, Heatmap.write

    def predict(model, images, *rest):
        if images[0].name == "3.tiff":
            raise Error("not finite")
        return plain[0](model, images, *rest)

    def write(heatmap, folder):
        if heatmap.opened.name == "5.tiff":
            raise Error("the disk is full")
        plain[1](heatmap, folder)

    monkeypatch.setattr(LoadedModel, "predict", predict)
    monkeypatch.setattr(Heatmap, "write", write)
    overlapping("predict slides.csv", fails=True)
    statuses = [row["status"] for row in rows("predictions/predictions.csv")]
    assert statuses[::2] == ["ok"] * 3 and "1.tiff" in statuses[1]
    assert statuses[3::2] == ["failed: not finite", "failed: the disk is full"]


def test_a_failed_gpu_loses_no_image_that_is_still_being_written(overlapping, monkeypatch):
    plain, failed = (LoadedModel.predict, Heatmap.write), threading.Event()

    def predict(model, images, *rest):
        if images[0].name == "1.tiff":
            failed.set()
            raise Error("The GPU failed") from RuntimeError(ILLEGAL)
        return plain[0](model, images, *rest)

    def write(heatmap, folder):
        assert failed.wait(60)
        plain[1](heatmap, folder)

    monkeypatch.setattr(LoadedModel, "predict", predict)
    monkeypatch.setattr(Heatmap, "write", write)
    assert "The GPU failed" in overlapping("predict slides.csv", fails=True)
    assert [row["status"] for row in rows("predictions/predictions.csv")] == ["ok"]
    assert Path("predictions/0/preview.png").exists()


def test_ranks_with_an_image_each_share_out_all_images(run, monkeypatch):
    monkeypatch.setattr(stages, "overlaps", stages.overlaps)  # so that it is restored
    Path("nets.py").write_text(Path("nets.py").read_text() + OVERLAPPING)
    run("fit run.yaml model.name=nets.py:Net")
    run("predict slides.csv --output one")
    with started([*GIGATRAIN, "predict", "slides.csv", "--devices", "2"]) as (launcher,):
        error = launcher.communicate(timeout=300)[1]
    assert launcher.returncode == 0, error
    one, two = (
        {row["id"]: float(row["prob_a"]) for row in rows(f"{folder}/predictions.csv")}
        for folder in ("one", "predictions")
    )
    assert len(one) == 6 and two == pytest.approx(one, abs=1e-5)
    assert files("predictions").keys() == files("one").keys()


@pytest.mark.parametrize(("teams", "count", "ahead"), [(1, 3, 2), (4, 4, 0), (2, 6, 4)])
def test_the_last_cases_are_left_for_idle_teams(teams, count, ahead, monkeypatch):
    """Here the other teams never come free, so this one takes all."""
    for stage in ("_open", "_predict", "_write"):
        monkeypatch.setattr(stages.Stages, stage, lambda *_: None)
    job = SimpleNamespace(device=torch.device("cuda"), team=SimpleNamespace(size=1), teams=teams)
    cases, ended = (stages.InFlight(number, [], []) for number in range(count)), []
    runner = stages.Stages(SimpleNamespace(), Path(), job, lambda _: None, ended.append)
    runner.run(lambda: next(cases, None), count)
    assert [case.number for case in ended] == list(range(count))
    assert sum(case.opening is not None for case in ended) == ahead
