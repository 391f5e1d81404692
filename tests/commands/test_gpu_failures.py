"""The allocator that the commands ask for, and what they do when a GPU fails."""

import os
from pathlib import Path

import pytest

from gigatrain.train import updates
from tests.support.processes import (
    ILLEGAL,
    on_ranks,
)
from tests.support.project import rows

# The GPU fails at the third image of a process, if that is asked for. Rank 0 never ends its first.
FAILING = f"""
import os, time
seen, plain = set(), Net.forward
SLIDES = [(150 + 31 * i, 260 - 17 * i) for i in range(6)]  # planning tries other sizes too

def forward(self, x):
    if "FAIL" in os.environ and tuple(x.shape[2:]) in SLIDES:
        seen.add(tuple(x.shape))
        if os.environ.get("RANK") == "0":
            time.sleep(400)
        if len(seen) >= 3:
            raise RuntimeError("{ILLEGAL}")
    return plain(self, x)

Net.forward = forward
"""


@pytest.mark.parametrize("given", [None, "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_segments_expand_unless_the_user_has_set_up_the_allocator(given, run, monkeypatch):
    own = {given: "max_split_size_mb:64"} if given else {}
    monkeypatch.setattr(os, "environ", dict(own))
    run("--version")
    found = {name: value for name, value in os.environ.items() if name.endswith("ALLOC_CONF")}
    assert found == (own or {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})


@pytest.fixture
def failing(trained, monkeypatch):
    Path("nets.py").write_text(Path("nets.py").read_text() + FAILING)
    trained("run.yaml model.name=nets.py:Net")
    monkeypatch.setenv("FAIL", "1")


def test_a_failed_gpu_ends_the_command_and_is_not_blamed_on_the_model(failing, run, monkeypatch):
    error = run("predict slides.csv", fails=True)
    assert "2.tiff: The GPU failed" in error and "3.tiff" not in error
    assert [row["status"] for row in rows("predictions/predictions.csv")] == ["ok", "ok"]
    error = run("fit run.yaml model.name=nets.py:Net output=again", fails=True)
    assert "The GPU failed" in error and "the model" not in error

    def step(*_):
        raise RuntimeError(ILLEGAL)

    monkeypatch.setattr(updates.Updater, "step", step)
    assert "The GPU failed" in run("fit run.yaml output=late", fails=True)


@pytest.mark.slow
def test_a_failed_gpu_ends_every_rank_and_the_finished_rows_are_kept(failing):
    ending = on_ranks(2, "predict slides.csv --devices 2", fails=True)
    assert ending.statuses == [1, 1]
    assert "On rank 1" in ending.stderr and "The GPU failed" in ending.stderr, ending.stderr
    assert [row["status"] for row in rows("predictions/predictions.csv")] == ["ok", "ok"]
