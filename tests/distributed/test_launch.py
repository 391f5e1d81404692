"""How many processes a command starts, and how they are divided into teams."""

import os
import signal
import subprocess
import sys

import pytest

from gigatrain.distributed import launch


def test_devices_that_would_be_idle_are_refused(run):
    assert "--devices-per-image 2" in run("fit run.yaml --devices 2", fails=True)
    assert "groups of 2" in run("fit run.yaml --devices 3 --devices-per-image 2", fails=True)


def test_srun_needs_no_torchrun(monkeypatch):
    slurm = {"STEP_NUM_TASKS": "8", "STEP_NUM_NODES": "2", "PROCID": "5", "LOCALID": "1"}
    env = {f"SLURM_{name}": value for name, value in slurm.items()} | {"MASTER_ADDR": "first"}
    monkeypatch.setattr(os, "environ", env)
    assert launch.process_count(None, 4) == 8
    assert [env[name] for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")] == ["5", "1", "4"]


@pytest.mark.parametrize(
    "line",
    [
        "fit run.yaml train.images_per_step=3",
        "predict 0.tiff",
        "evaluate runs/run",
        "embed 0.tiff --model tiny --output features",
    ],
)
def test_each_command_starts_a_process_for_each_device(line, run, monkeypatch):
    counts = []
    monkeypatch.setattr(launch, "launch", lambda count: sys.exit(counts.append(count)))
    run(f"{line} --devices 3")
    assert counts == [3]


def test_devices_share_an_image_only_if_some_would_be_idle():
    assert [launch.sharing(6, images) for images in range(8)] == [6, 6, 3, 2, 2, 2, 1, 1]


def test_the_launcher_ends_the_other_ranks_and_exits_as_the_one_that_failed(monkeypatch):
    code = "import os, sys, time; sys.exit(3) if os.environ['RANK'] == '1' else time.sleep(100)"
    ranks, start = [], subprocess.Popen

    def stand_in(_, env):
        ranks.append(start([sys.executable, "-c", code], env=env))
        return ranks[-1]

    monkeypatch.setattr(launch, "_GRACE", 0)
    monkeypatch.setattr(subprocess, "Popen", stand_in)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with pytest.raises(SystemExit, match="3"):
        launch.launch(2)
    assert [rank.returncode for rank in ranks] == [-signal.SIGKILL, 3]
