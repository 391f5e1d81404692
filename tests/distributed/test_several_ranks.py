"""Commands give the same results on several processes as on one."""

import subprocess
from pathlib import Path

import pytest
from torch.testing import assert_close

from tests.support.files import write_volumes
from tests.support.processes import GIGATRAIN, on_ranks, two_nodes
from tests.support.project import STEADY, rows, weights

pytestmark = pytest.mark.slow

SETTINGS = "run.yaml model.name=nets.py:Net model.batchnorm=frozen train.images_per_step=3 train.balance=true"
SETTINGS += f" {STEADY}"
# Each is appended to the networks' file, and so runs on every rank.
LISTS_THREADS = """
import atexit, os, pathlib
tasks = pathlib.Path("/proc/self/task")
if "RANK" in os.environ:  # one write each, or the ranks' lines could mix
    atexit.register(lambda: os.write(1, b"left %a\\n" % [p.read_text() for p in tasks.glob("*/comm")]))
"""
OVERLAPS = """
import os
from gigatrain.infer import stages
if "RANK" in os.environ:
    stages.overlaps = lambda job: job.team.size == 1
"""


def append_to_nets(code):
    Path("nets.py").write_text(Path("nets.py").read_text() + code)


def assert_same_run(one, other):
    assert_close(weights(one), weights(other), rtol=1e-4, atol=1e-6)
    found = [
        [float(v) for row in rows(f"{run}/metrics.csv") for v in row.values()]
        for run in (one, other)
    ]
    assert found[0] == pytest.approx(found[1], rel=1e-5)


@pytest.mark.parametrize(("devices", "per_image"), [(2, 1), (4, 2)])
def test_devices_do_not_change_a_run_and_may_change_within_one(devices, per_image, trained):
    """Four images in steps of three leave a team with less to do, and then with nothing."""
    one = trained(f"{SETTINGS} train.epochs=3 output=runs/one")
    many = trained(f"{SETTINGS} train.epochs=1")
    flags = f"--devices {devices} --devices-per-image {per_image}"
    flags += " memory.tile=128" * (per_image > 1)  # ranks would not share images this small
    printed = on_ranks(devices, f"fit {SETTINGS} train.epochs=3 {flags}").stdout
    assert [line.split()[1] for line in printed.splitlines()[:-2]] == ["2", "3"]
    assert_same_run(one, many)


def test_launched_ranks_share_each_image_and_no_thread_of_a_group_outlives_the_job(run):
    """A thread that wakes while Python shuts down aborts a finished run, now and then."""
    append_to_nets(LISTS_THREADS)
    run(f"fit {SETTINGS} train.epochs=3 output=one")
    run(f"fit {SETTINGS} train.epochs=1 output=many")
    line = f"fit {SETTINGS} train.epochs=3 output=many --devices-per-image 2"
    done = subprocess.run([*GIGATRAIN, *line.split()], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("left") == 2 and "gloo" not in done.stdout
    printed = [line for line in done.stdout.splitlines() if line and not line.startswith("left")]
    assert [line.split()[1] for line in printed[:-2]] == ["2", "3"]
    assert_same_run("one", "many")


@pytest.mark.in_full
def test_devices_do_not_change_muon_on_batches_of_crops_or_the_surface_metrics(run):
    write_volumes(Path(), count=5)
    Path("seg.yaml").write_text(
        "task: segmentation\ndata: {table: volumes.csv, crop: 8, crops: 3, val_fraction: 0.4}\n"
        "model: {args: {widths: [6, 6], deep_supervision: true}}\n"
        "train: {epochs: 2, optimizer: muon, images_per_step: 2, schedule: constant, warmup: 0}\n"
    )
    run("fit seg.yaml output=one")
    run("evaluate one")
    run("fit seg.yaml train.epochs=1 output=many")
    on_ranks(2, "fit seg.yaml output=many --devices 2")
    on_ranks(2, "evaluate many --devices 2")
    assert_same_run("one", "many")
    one, many = (rows(f"{name}/evaluation/val/metrics.csv") for name in ("one", "many"))
    assert one == many and any("surface_dice" in row["metric"] for row in one)


def test_two_nodes_complete_a_run(trained):
    one = trained(f"{SETTINGS} train.epochs=3 output=runs/one")
    with two_nodes(
        f"fit {SETTINGS} train.epochs=3 output=two memory.tile=128 --devices-per-image 2"
    ) as nodes:
        errors = [node.communicate(timeout=400)[1] for node in nodes]
        assert [node.returncode for node in nodes] == [0, 0], errors
    assert_same_run(one, "two")


@pytest.mark.parametrize("images", ["0.tiff", "0.tiff 1.tiff 2.tiff"])
def test_prediction_on_two_devices(images, run, trained):
    trained("run.yaml")
    run(f"predict {images} --source-mpp 1 --output one")
    tiled = "--memory 1MiB"  # or the ranks would not share an image this small
    said = on_ranks(2, f"predict {images} --source-mpp 1 --output two {tiled} --devices 2").stderr
    assert all(said.count(f"{name} has 1 µm per pixel") == 1 for name in images.split())
    one, two = (
        {r["id"]: float(r["prob_a"]) for r in rows(f"{f}/predictions.csv")} for f in ("one", "two")
    )
    assert two == pytest.approx(one, rel=1e-5)
    assert len(list(Path("two").glob("*/preview.png"))) == len(images.split())


def test_ranks_that_open_and_write_in_threads_share_out_all_images(run):
    append_to_nets(OVERLAPS)
    run("fit run.yaml model.name=nets.py:Net")
    run("predict slides.csv --output one")
    on_ranks(2, "predict slides.csv --output two --devices 2")
    one, two = (
        {r["id"]: float(r["prob_a"]) for r in rows(f"{f}/predictions.csv")} for f in ("one", "two")
    )
    assert len(one) == 6 and two == pytest.approx(one, abs=1e-5)
    one, two = ({p.relative_to(f) for p in Path(f).glob("[0-9]*/*")} for f in ("one", "two"))
    assert one == two != set()
