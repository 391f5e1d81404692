"""The commands' side of GPUs: the allocator, precision, failing cards and absent ranks."""

import os
import shutil
import socket
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import gigatrain
from gigatrain.distributed import job
from gigatrain.engine import precision
from gigatrain.infer import evaluate
from gigatrain.infer import model as loaded
from gigatrain.train import updates
from tests.product.test_devices import GIGATRAIN, started
from tests.support.project import rows

ILLEGAL = "CUDA error: an illegal memory access was encountered"
STORED = Path(__file__).parents[1] / "stored/format1"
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


def test_float32_is_not_tf32_in_backward_or_prediction_and_the_flags_come_back(run, monkeypatch):
    seen, gradients, conv = [], updates.Updater.gradients, torch.backends.cudnn.conv

    def noting(*args):
        seen.append(conv.fp32_precision)
        return gradients(*args)

    monkeypatch.setattr(updates.Updater, "gradients", noting)
    run("fit run.yaml train.precision=fp32")
    in_backward, model = len(seen), gigatrain.load("runs/run")
    model.module.register_forward_hook(lambda *_: seen.append(conv.fp32_precision))
    model.predict("0.tiff")
    assert 0 < in_backward < len(seen) and "tf32" not in seen
    assert conv.fp32_precision == "tf32" and torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(
    ("kind", "has_bf16", "wanted"),
    [
        ("cuda", True, [torch.bfloat16, None, torch.bfloat16, torch.float16]),
        ("cuda", False, [None, None, None, torch.float16]),
        ("cpu", True, [None] * 4),
    ],
)
def test_prediction_never_emulates_a_precision(kind, has_bf16, wanted, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda emulated: emulated or has_bf16)
    assert [precision.inference_dtype(p, kind) for p in ("auto", "fp32", "bf16", "fp16")] == wanted


@pytest.fixture
def half_on_the_cpu(monkeypatch):
    for module in (loaded, evaluate):
        monkeypatch.setattr(module, "inference_dtype", precision.autocast_dtype)


def test_a_run_predicts_in_the_precision_of_its_validation(run, half_on_the_cpu):
    run("fit run.yaml train.precision=bf16")
    run("evaluate runs/run")
    case = rows("runs/run/evaluation/val/cases.csv")[0]
    image, evaluated = Path(case["image"]).name, float(case["prob_a"])
    run(f"predict {image}")
    assert float(rows("predictions/predictions.csv")[0]["prob_a"]) == pytest.approx(evaluated)
    Path("runs/run/config.yaml").unlink()
    in_float32 = gigatrain.load("runs/run").predict(image).probabilities["a"]
    assert 1e-6 < abs(in_float32 - evaluated) < 0.02


@pytest.mark.parametrize("memory", ["1GiB", "200KiB"])
def test_masks_computed_in_bf16_reach_the_writers(memory, run, half_on_the_cpu):
    config = Path(shutil.copytree(STORED / "segmentation", "old"), "config.yaml")
    full = gigatrain.load("old").predict("3.tiff").image[0]
    config.write_text(config.read_text().replace("precision: auto", "precision: bf16"))
    run(f"predict 3.tiff --model old --memory {memory}")
    assert np.mean(gigatrain.open("predictions/3/mask.ome.tif")[0] == full) > 0.98


@pytest.fixture
def failing(run, monkeypatch):
    Path("nets.py").write_text(Path("nets.py").read_text() + FAILING)
    run("fit run.yaml model.name=nets.py:Net")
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


def test_a_failed_gpu_ends_every_rank_and_the_finished_rows_are_kept(failing):
    with started([*GIGATRAIN, "predict", "slides.csv", "--devices", "2"]) as (launcher,):
        error = launcher.communicate(timeout=300)[1]
    assert launcher.returncode and "On rank 1" in error and "The GPU failed" in error, error
    assert [row["status"] for row in rows("predictions/predictions.csv")] == ["ok", "ok"]


@pytest.fixture
def first_of_two(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    for name, value in env.items():
        monkeypatch.setenv(name, str(value))


def test_a_rank_that_never_starts_is_named(run, first_of_two, monkeypatch):
    monkeypatch.setattr(job, "_START_UP", 1)
    assert "Rank 1 did not start" in run("fit run.yaml --devices-per-image 2", fails=True)


def test_a_rank_that_dies_before_it_connects_ends_the_job(first_of_two):
    code = "from gigatrain.distributed import job; job._SILENCE = 1\nwith job.joined(1): pass"
    with started([sys.executable, "-c", code]) as (first,):
        job._rendezvous(1, 2).set("device1", "cpu")
        assert "Rank 1 has stopped answering" in first.communicate(timeout=300)[1]


def test_a_rank_without_a_gpu_does_not_join_those_with_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    store = dist.HashStore()
    store.set("device0", "cuda")
    with pytest.raises(gigatrain.Error, match=r"Rank 1 .* no usable GPU"):
        job._own_device(store, 1, 2)


def test_a_slurm_task_that_sees_one_gpu_takes_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(os, "environ", {"LOCAL_RANK": "3", "SLURM_STEP_NUM_TASKS": "4"})
    assert job._own_card() == 0


@pytest.mark.parametrize(
    ("per_image", "wanted"), [(1, [(4, False)]), (2, [(4, False), (2, True)]), (4, [(4, True)])]
)
def test_the_groups_that_are_used_are_warmed_up(per_image, wanted, monkeypatch):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    calls, init = [], dist.init_process_group
    monkeypatch.setattr(dist, "init_process_group", lambda _, **given: init("fake", **given))
    monkeypatch.setattr(job.Ranks, "gather", lambda *_: None)
    monkeypatch.setattr(
        job.Ranks, "warm_up", lambda r, _, pairs=True: calls.append((r.size, pairs))
    )
    try:
        job._groups(FakeStore(), 0, 4, per_image, torch.device("cpu"))
    finally:
        dist.destroy_process_group()
    assert [call for call in calls if call[0] > 1] == wanted


def test_a_wrong_network_interface_is_named(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    with pytest.raises(gigatrain.Error, match=r"absent0.*Set GLOO_SOCKET_IFNAME"):
        job._groups(dist.HashStore(), 0, 1, 1, torch.device("cpu"))
