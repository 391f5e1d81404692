"""`fit`, `predict`, `evaluate` and `embed` on a GPU, for every task, against the CPU."""

from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import PIL.Image
import pytest
import safetensors.torch
import torch
from numpy.testing import assert_allclose

from gigatrain.engine import Session
from gigatrain.engine.backend.internals import without_dispatch_modes
from gigatrain.engine.runner import Runner
from tests.support.encoders import VIT, save_timm, save_transformers
from tests.support.files import write_volumes
from tests.support.project import rows
from tests.support.slides import noise, write_slide
from tests.support.stores import keep_stores_in_ram

TILE = 48
# A norm makes a second sweep, which reads a store. A U-Net takes a minute on the mock.
NETS = """from torch import nn

def dense(in_channels, num_classes, rank=2):
    conv, norm = (getattr(nn, f"{name}{rank}d") for name in ("Conv", "InstanceNorm"))
    first, last = conv(in_channels, 8, 5, padding=2), conv(8, num_classes, 3, padding=1)
    return nn.Sequential(first, norm(8), nn.ReLU(), last)
"""
DENSE = "task=segmentation model.name=dense.py:dense"
GENERATOR = "model.args.width=4 model.args.blocks=1 model.norm=none translation.critic_width=4"
STUDIES = {
    "classification": "",
    "regression": "task=regression data.label=grade model.pooling=max",
    "survival": "task=survival data.time=grade data.event=event data.intervals=2",
    "mixed": "task=mixed data.targets.label=classification data.targets.grade=regression",
    "bags": "data.bag=bag data.covariates=[event] data.split=bag_split",
    "sampled": "train.backward_samples=99",
    "aggregator": "model.pooling=transformer data.bag=bag data.split=bag_split",
    "segmentation": DENSE,
    "volumes": f"{DENSE} model.args.rank=3 data.table=volumes.csv",
    "translation": f"task=translation model.name=generator {GENERATOR} translation.adversarial=0.1",
    # Standardised, a random encoder's gradients overflow in fp16, and the scaler skips both steps.
    "lora": "model=timm model.tune=lora model.standardize=false",
    "frozen": "model=transformers model.tune=none",
}
CONFIG = """task: classification
data: {table: study.csv}
model: {name: tiny}
train: {epochs: 1, optimizer: sgd, lr: 0.001}
"""
TABLE = """image,mask,target,label,grade,event,split,bag,bag_split
s0.tiff,mask0.png,target0.png,a,1,1,train,x,train
s1.tiff,mask1.png,target1.png,b,2,1,train,y,train
s2.tiff,mask2.png,target2.png,b,3,1,val,y,train
"""


@pytest.fixture
def study(run):
    """As `run`, with three small slides that serve every task, two volumes and two encoders."""
    for i in range(3):
        pixels = np.full((70, 80 + 4 * i, 3), 242, np.uint8)
        pixels[4:60, 6:56] = (150 - 30 * i, 60, 140) + noise(56, 50, 3, seed=i) // 4
        write_slide(Path(f"s{i}.tiff"), pixels, factors=(1,))
        PIL.Image.fromarray((pixels[..., 1] < 90).astype(np.uint8)).save(f"mask{i}.png")
        PIL.Image.fromarray(255 - pixels).save(f"target{i}.png")
    write_volumes(Path(), 2)
    save_timm(Path("timm"), args=VIT | {"depth": 1})
    Path("dense.py").write_text(NETS)
    Path("study.csv").write_text(TABLE)
    Path("study.yaml").write_text(CONFIG)
    return run


@contextmanager
def on_the_cpu():
    with pytest.MonkeyPatch.context() as patch, without_dispatch_modes():  # no sanitizer
        patch.setattr(torch.cuda, "is_available", lambda: False)
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("GIGATRAIN_CACHE", str(Path("cpu-cache").absolute()))
        yield


@contextmanager
def engine_calls(tile=None):
    """Forces `tile` on the engine. Yields a list of each call's device and whether it was tiled."""
    calls, start, run = [], Session.__init__, Runner._run

    def starting(self, limits, *args, **kwargs):
        start(self, replace(limits, tile=tile), *args, **kwargs)

    def running(self, arguments, *args):
        result = run(self, arguments, *args)
        tiled = bool(self.last_plan) and max(sweep.tiles for sweep in self.last_plan.sweeps) > 1
        calls.append((arguments.device.type, tiled))
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Session, "__init__", starting)
        patch.setattr(Runner, "_run", running)
        yield calls


def numbers(path):
    """The cells of a table that are numbers, but for times and memory."""
    found = {}
    for line, row in enumerate(rows(path)):
        for name, cell in row.items():
            with suppress(ValueError):
                found[line, name] = float(cell)
    return {key: value for key, value in found.items() if "second" not in key[1]}


def summed_gradients(folder):
    """The optimizer's momentum, which shows a wrong gradient far better than a loss does."""
    tensors = safetensors.torch.load_file(f"{folder}/checkpoints/last.safetensors")
    return torch.cat([tensors[key].flatten() for key in sorted(tensors) if "momentum" in key])


def commands(study, name, folder, precision):
    """Trains, predicts and evaluates. Returns the numbers that each wrote."""
    study(f"fit study.yaml {STUDIES[name]} train.precision={precision} output={folder}")
    table = "volumes.csv" if name == "volumes" else "study.csv"
    study(f"predict {table} --model {folder} --output {folder}-predicted")
    study(f"evaluate {folder} --split train --output {folder}-scored")
    losses = {key: v for key, v in numbers(f"{folder}/metrics.csv").items() if "loss" in key[1]}
    return losses, *map(
        numbers, (f"{folder}-predicted/predictions.csv", f"{folder}-scored/cases.csv")
    )


@pytest.mark.parametrize("name", STUDIES)
def test_each_task_whole_and_in_tiles(name, study, monkeypatch):
    """In float32 it gives the CPU's numbers, and by default, in bfloat16, nearly its losses."""
    if name == "frozen":
        save_transformers(Path("transformers"))
    with on_the_cpu(), engine_calls() as calls:
        expected = commands(study, name, "cpu", "fp32")
    assert {device for device, _ in calls} == {"cpu"} and expected[0] and expected[2]

    with engine_calls() as calls:
        losses, *_ = commands(study, name, "whole", "auto")
    assert set(calls) == {("cuda", False)}
    assert losses == pytest.approx(expected[0], rel=0.05) and losses != expected[0]

    keep_stores_in_ram(monkeypatch)
    with engine_calls(16 if name == "volumes" else TILE) as calls:
        found = commands(study, name, "tiled", "fp32")
    assert ("cuda", True) in calls and {device for device, _ in calls} == {"cuda"}
    for ours, theirs in zip(found, expected, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4, nan_ok=True)
    ours, theirs = map(summed_gradients, ("tiled", "cpu"))
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", ["segmentation", "lora"])
def test_half_precision_in_tiles(name, precision, study):
    def loss(precision):
        study(f"fit study.yaml {STUDIES[name]} train.precision={precision} output={precision}")
        return float(rows(f"{precision}/metrics.csv")[0]["val_loss"])

    with on_the_cpu():
        expected = loss("fp32")
    with engine_calls(TILE) as calls:
        assert loss(precision) == pytest.approx(expected, rel=0.05)
        study(f"predict s0.tiff --model {precision}")
    assert set(calls) == {("cuda", True)}


@pytest.mark.parametrize("model", ["tiny --patch 16", "timm", "trained"])
def test_embed(model, study):
    """By default it computes in bfloat16, and writes float32."""

    def features(folder, flags=""):
        study(f"embed s0.tiff s1.tiff --model {model} --output {folder} {flags}")
        with h5py.File(f"{folder}/s1.h5") as file:
            return file["features"][:]

    with on_the_cpu():
        if model == "trained":
            study("fit study.yaml model=timm output=trained")
        expected = features("cpu")
    with engine_calls(TILE) as calls:
        assert_allclose(features("exact", "--precision fp32"), expected, atol=1e-4)
    assert ("cuda", True) in calls
    found = features("default")
    assert found.dtype == np.float32
    assert 1e-4 < np.linalg.norm(found - expected) / np.linalg.norm(expected) < 0.05
