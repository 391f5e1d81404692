"""`predict` opens and writes beside its predictions, so that a GPU need not wait."""

import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from gigatrain.data.cases import Case
from gigatrain.distributed.job import Job
from gigatrain.distributed.progress import Progress
from gigatrain.engine.execute.decoded import DecodeCache
from gigatrain.errors import Error
from gigatrain.infer import stages
from gigatrain.infer.model import Model
from gigatrain.tasks.pooled.heatmap_files import Heatmap
from tests.support.processes import ILLEGAL
from tests.support.project import rows


@pytest.fixture
def overlapping(run, trained, monkeypatch):
    """As `run`, with a trained model, and with `predict` as it is on a GPU."""
    trained("run.yaml")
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
    plain = Model.open, Model.predict, Heatmap.write

    def open_image(model, case):
        opened[case.only_image.path.name].set()
        return plain[0](model, case)

    def predict(model, given, *rest):
        at = names.index(given.images[0].name)
        predicting[names[at]].set()
        assert all(opened[name].wait(60) for name in names[: at + 2])
        assert not any(opened[name].is_set() for name in names[at + 2 :])
        assert all(written[name].wait(60) for name in names[:at])
        return plain[1](model, given, *rest)

    def write(heatmap, folder):
        at = names.index(heatmap.opened.name)
        assert all(predicting[name].wait(60) for name in names[: at + 2])
        plain[2](heatmap, folder)
        written[names[at]].set()

    with monkeypatch.context() as patch:
        patch.setattr(Model, "open", open_image)
        patch.setattr(Model, "predict", predict)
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
    plain = Model.predict, Heatmap.write

    def predict(model, given, *rest):
        if given.images[0].name == "3.tiff":
            raise Error("not finite")
        return plain[0](model, given, *rest)

    def write(heatmap, folder):
        if heatmap.opened.name == "5.tiff":
            raise Error("the disk is full")
        plain[1](heatmap, folder)

    monkeypatch.setattr(Model, "predict", predict)
    monkeypatch.setattr(Heatmap, "write", write)
    overlapping("predict slides.csv", fails=True)
    statuses = [row["status"] for row in rows("predictions/predictions.csv")]
    assert statuses[::2] == ["ok"] * 3 and "1.tiff" in statuses[1]
    assert statuses[3::2] == ["failed: not finite", "failed: the disk is full"]


def test_a_failed_gpu_loses_no_image_that_is_still_being_written(overlapping, monkeypatch):
    plain, failed = (Model.predict, Heatmap.write), threading.Event()

    def predict(model, given, *rest):
        if given.images[0].name == "1.tiff":
            failed.set()
            raise Error("The GPU failed") from RuntimeError(ILLEGAL)
        return plain[0](model, given, *rest)

    def write(heatmap, folder):
        assert failed.wait(60)
        plain[1](heatmap, folder)

    monkeypatch.setattr(Model, "predict", predict)
    monkeypatch.setattr(Heatmap, "write", write)
    assert "The GPU failed" in overlapping("predict slides.csv", fails=True)
    assert [row["status"] for row in rows("predictions/predictions.csv")] == ["ok"]
    assert Path("predictions/0/preview.png").exists()


@pytest.mark.parametrize(("rank", "own"), [(0, [1, 4]), (1, [0, 2, 3])])
def test_a_team_opens_only_its_own_cases_and_all_but_the_first_ahead(rank, own, monkeypatch):
    opened, ended = [], []
    monkeypatch.setattr(stages.Stages, "_open", lambda _, one: opened.append(one.case.line))
    monkeypatch.setattr(stages.Stages, "_predict", lambda *_: None)
    world = SimpleNamespace(rank=rank, size=2, gather=lambda _: [dict.fromkeys(range(5))])
    job = Job(world, device=torch.device("cuda"))
    cases = [stages.Pending(Case(number, ()), [], False) for number in range(5)]
    with Progress(13, False) as progress:
        stages.Stages(None, SimpleNamespace(), Path(), job, ended.append).run(
            cases, [2, 6, 2, 2, 1], progress
        )
    assert opened == [one.case.line for one in ended] == own
    assert [one.case.line for one in ended if one.opening] == own[1:]
