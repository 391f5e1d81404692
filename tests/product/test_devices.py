"""Commands on several processes, over loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from torch.testing import assert_close

from gigatrain.distributed import launch
from gigatrain.store import checkpoint
from tests.support.files import write_volumes
from tests.support.project import rows, weights

GIGATRAIN = [sys.executable, "-m", "gigatrain"]
SETTINGS = "run.yaml model.name=nets.py:Net model.batchnorm=frozen train.images_per_step=3 train.balance=true"
ENDLESS = "fit run.yaml train.epochs=100000 train.images_per_step=2 train.checkpoint_minutes=0"


def command(line, stream="stdout"):
    done = subprocess.run([*GIGATRAIN, *line.split()], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return getattr(done, stream)


def assert_same_run(one, other):
    assert_close(weights(one), weights(other), rtol=1e-4, atol=1e-6)
    found = [
        [float(v) for row in rows(f"{run}/metrics.csv") for v in row.values()]
        for run in (one, other)
    ]
    assert found[0] == pytest.approx(found[1], rel=1e-5)


@contextmanager
def started(*commands):
    """On the way out, ends whatever of them is left."""
    launchers = [
        subprocess.Popen(c, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        for c in commands
    ]
    try:
        yield launchers
    finally:
        for launcher in launchers:
            if launcher.poll() is None:
                for process in [*psutil.Process(launcher.pid).children(True), launcher]:
                    process.kill()


def two_nodes(line):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return started(
        *([*torchrun, f"--node-rank={n}", "-m", "gigatrain", *line.split()] for n in (0, 1))
    )


def ranks_once_training(launchers):
    while not Path("runs/run/metrics.csv").exists():
        assert all(p.poll() is None for p in launchers), launchers[0].communicate()[1]
        time.sleep(0.1)
    return [rank for launcher in launchers for rank in psutil.Process(launcher.pid).children()]


def assert_ended(launchers, ranks, cause):
    errors = [launcher.communicate(timeout=60)[1] for launcher in launchers]
    assert all(launcher.returncode for launcher in launchers) and cause in errors[0], errors
    assert not psutil.wait_procs(ranks, timeout=5)[1]
    assert checkpoint.read(Path("runs/run"))[0]["history"]
    return errors[0]


@pytest.mark.parametrize(("devices", "per_image"), [(2, 1), (2, 2), (4, 2)])
def test_devices_do_not_change_a_run_and_may_change_within_one(devices, per_image, run):
    """Four images in steps of three leave a team with less to do, and then with nothing."""
    run(f"fit {SETTINGS} train.epochs=3 output=one")
    run(f"fit {SETTINGS} train.epochs=1 output=many")
    printed = command(
        f"fit {SETTINGS} train.epochs=3 output=many --devices {devices} --devices-per-image {per_image}"
    )
    assert [line.split()[1] for line in printed.splitlines()[:-2]] == ["2", "3"]
    assert_same_run("one", "many")


@pytest.mark.in_full
def test_devices_do_not_change_muon_on_batches_of_crops_or_the_surface_metrics(run):
    write_volumes(Path(), count=5)
    Path("seg.yaml").write_text(
        "task: segmentation\ndata: {table: volumes.csv, crop: 8, crops: 3, val_fraction: 0.4}\n"
        "model: {args: {widths: [6, 6], deep_supervision: true}}\n"
        "train: {epochs: 2, optimizer: muon, images_per_step: 2}\n"
    )
    run("fit seg.yaml output=one")
    run("evaluate one")
    run("fit seg.yaml train.epochs=1 output=many")
    command("fit seg.yaml output=many --devices 2")
    command("evaluate many --devices 2")
    assert_same_run("one", "many")
    one, many = (rows(f"{name}/evaluation/val/metrics.csv") for name in ("one", "many"))
    assert one == many and any("surface_dice" in row["metric"] for row in one)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_no_thread_of_a_group_outlives_the_job(run):
    """One that wakes while Python shuts down aborts a finished run, now and then."""
    Path("nets.py").write_text(
        Path("nets.py").read_text()
        + "import atexit, pathlib\n"
        + "tasks = pathlib.Path('/proc/self/task')\n"
        + "atexit.register(lambda: print('left', [p.read_text() for p in tasks.glob('*/comm')]))\n"
    )
    printed = command(f"fit {SETTINGS} --devices-per-image 2")
    assert printed.count("left") == 2 and "gloo" not in printed


def test_two_nodes_complete_a_run(run):
    run(f"fit {SETTINGS} train.epochs=2 output=one")
    with two_nodes(f"fit {SETTINGS} train.epochs=2 output=two --devices-per-image 2") as nodes:
        errors = [node.communicate(timeout=400)[1] for node in nodes]
        assert [node.returncode for node in nodes] == [0, 0], errors
    assert_same_run("one", "two")


def test_a_killed_rank_on_another_node_ends_the_job(run):
    with two_nodes(ENDLESS) as nodes:
        ranks = ranks_once_training(nodes)
        ranks[1].send_signal(signal.SIGKILL)
        assert_ended(nodes, ranks, "Rank 1 has stopped answering")


def test_a_killed_rank_ends_the_job(run):
    with started([*GIGATRAIN, *ENDLESS.split(), "--devices", "2"]) as launchers:
        ranks = ranks_once_training(launchers)
        assert "Another fit is running" in run(ENDLESS, fails=True)
        next(rank for rank in ranks if rank.environ()["RANK"] == "0").kill()
        assert_ended(launchers, ranks, "Rank 0 was killed by SIGKILL")


@pytest.mark.parametrize("per_image", [1, 2])
def test_a_slide_that_becomes_unreadable_ends_the_job(per_image, run):
    line = f"{ENDLESS} --devices 2 --devices-per-image {per_image}"
    with started([*GIGATRAIN, *line.split()]) as launchers:
        ranks = ranks_once_training(launchers)
        os.truncate("3.tiff", 600)
        error = assert_ended(launchers, ranks, "3.tiff is damaged")
    assert error.count("Error:") == 1 and "Traceback" not in error


@pytest.mark.parametrize("images", ["0.tiff", "0.tiff 1.tiff 2.tiff"])
def test_prediction_on_two_devices(images, run):
    run("fit run.yaml")
    run(f"predict {images} --source-mpp 1 --output one")
    said = command(f"predict {images} --source-mpp 1 --output two --devices 2", "stderr")
    assert all(said.count(f"{name} has 1 µm per pixel") == 1 for name in images.split())
    one, two = (
        {r["id"]: float(r["prob_a"]) for r in rows(f"{f}/predictions.csv")} for f in ("one", "two")
    )
    assert two == pytest.approx(one, rel=1e-5)
    assert len(list(Path("two").glob("*/preview.png"))) == len(images.split())


def test_devices_that_would_be_idle_are_refused(run):
    assert "--devices-per-image 2" in run("fit run.yaml --devices 2", fails=True)
    assert "groups of 2" in run("fit run.yaml --devices 3 --devices-per-image 2", fails=True)


def test_srun_needs_no_torchrun(monkeypatch):
    slurm = {"STEP_NUM_TASKS": "8", "STEP_NUM_NODES": "2", "PROCID": "5", "LOCALID": "1"}
    env = {f"SLURM_{name}": value for name, value in slurm.items()} | {"MASTER_ADDR": "first"}
    monkeypatch.setattr(os, "environ", env)
    assert launch.process_count(None, 4) == 8
    assert [env[name] for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")] == ["5", "1", "4"]
