"""The precision that the commands compute in."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import gigatrain
from gigatrain.engine import precision
from gigatrain.infer import model as loaded
from gigatrain.train import updates
from tests.support.project import rows

STORED = Path(__file__).parents[1] / "stored/format1"


def test_float32_is_not_tf32_in_backward_or_prediction_and_the_flags_come_back(run, monkeypatch):
    seen, gradients, conv = [], updates.Updater.gradients, torch.backends.cudnn.conv

    def noting(*args):
        seen.append(conv.fp32_precision)
        return gradients(*args)

    monkeypatch.setattr(updates.Updater, "gradients", noting)
    run("fit run.yaml train.precision=fp32")
    in_backward, model = len(seen), gigatrain.load("runs/run")
    model.module.backbone.register_forward_hook(lambda *_: seen.append(conv.fp32_precision))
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
    monkeypatch.setattr(loaded, "inference_dtype", precision.autocast_dtype)


@pytest.mark.slow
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
