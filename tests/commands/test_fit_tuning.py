"""Runs that train only a part of a pretrained encoder, and store only that."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import gigatrain
from gigatrain.config.files import load_config
from gigatrain.data.cases import Case, ImageFiles
from gigatrain.infer.ensemble import load_model
from gigatrain.store.run import Run
from tests.support.encoders import offline_hub, publish, save_timm, save_transformers
from tests.support.project import STEADY, weights

FIT = "fit run.yaml data.mpp=2 data.augment=false data.val_fraction=0"
SMALL = "model.pretrained=false model.args.depth=1 model.args.embed_dim=16 model.args.num_heads=2"


@pytest.fixture(autouse=True)
def two_slides(run):
    Path("slides.csv").write_text("image,label\n0.tiff,a\n1.tiff,b\n")


def probabilities(folder):
    return gigatrain.load(folder).predict("0.tiff").probabilities


@pytest.mark.slow
def test_a_lora_run_stores_its_adapters_and_finds_the_rest(run, tmp_path, monkeypatch):
    cache = offline_hub(tmp_path / "hub", monkeypatch)
    save_transformers(first := publish(cache, "lab/net"))
    line = f"{FIT} model=lab/net model.tune=lora model.heads=2 {STEADY}"
    run(f"{line} train.epochs=2 output=straight")
    run(line)
    run(f"{line} train.epochs=2")
    assert_close(weights("runs/run"), weights("straight"), rtol=0, atol=0)
    for file in ("model/model", "checkpoints/last"):
        state = safetensors.torch.load_file(f"runs/run/{file}.safetensors")
        backbone = [key for key in state if "backbone" in key]
        assert backbone and all("lora_" in key for key in backbone)
    assert all(value.any() for key, value in weights("runs/run").items() if "lora_B" in key)
    before = probabilities("runs/run")
    run("predict 0.tiff --model runs/run")
    assert list(Path().glob("**/heatmap.ome.tif"))

    save_transformers(publish(cache, "lab/net", "b" * 40))  # the hub moves on
    assert probabilities("runs/run") == before
    assert "pretrained weights were" in run(f"{line} train.epochs=3", fails=True)

    shutil.copytree("runs/run", "elsewhere")
    first.rename("kept")
    with pytest.raises(
        gigatrain.Error, match=r"Copy model.safetensors .* elsewhere/model/pretrained"
    ):
        gigatrain.load("elsewhere")
    Path("elsewhere/model/pretrained").mkdir()
    shutil.copy("kept/model.safetensors", "elsewhere/model/pretrained")
    assert probabilities("elsewhere") == before


@pytest.mark.parametrize(
    "source",
    [
        "model=encoder",
        "model=hf-hub:lab/net",
        "model=encoder model.pretrained=encoder/model.safetensors",
    ],
)
def test_a_frozen_run_has_the_very_weights_of_its_source(source, run, tmp_path, monkeypatch):
    net = save_timm(folder := Path("encoder"))
    if "hub" in source:
        folder = shutil.move(folder, publish(offline_hub(tmp_path / "hub", monkeypatch), "lab/net"))
    run(f"{FIT} {source} model.tune=none")
    assert not any("backbone" in key for key in weights("runs/run"))
    state = gigatrain.load("runs/run").module.cpu().backbone.encoder.net.state_dict()
    assert_close(state, {key: net.state_dict()[key] for key in state}, rtol=0, atol=0)
    save_timm(Path(folder))
    with pytest.raises(gigatrain.Error, match="differ from those that it was trained with"):
        gigatrain.load("runs/run")


def test_tuning_a_frozen_run_starts_with_its_pooling(run):
    run(f"{FIT} model.tune=none model.heads=2 train.lr=0.1 output=frozen")
    run(f"{FIT} model.start_from=frozen train.lr=1e-12 output=tuned")
    tuned = Run(Path("tuned")).card.model
    assert (tuned.tune, tuned.heads, tuned.standardize) == ("all", 2, True)
    assert probabilities("tuned") == pytest.approx(probabilities("frozen"), abs=1e-5)


@pytest.mark.slow
def test_starting_from_another_run(run):
    save_timm(Path("encoder"))
    run(f"{FIT} model=encoder model.tune=lora model.standardize=true train.lr=0.01 output=first")
    before = probabilities("first")
    line = f"{FIT} model=encoder model.start_from=first model.tune=none"
    run(line := f"{line} train.lr=1e-12")
    shutil.rmtree("first")
    run(f"{line} train.epochs=2")
    assert probabilities("runs/run") == pytest.approx(before, abs=1e-5)
    stored = {key.split(".")[-2] for key in weights("runs/run") if "backbone" in key}
    assert stored == {"qkv", "proj", "fc1", "fc2"}  # the layers that adapters were merged into
    assert "no weight of" in run(
        f"{FIT} model=nets.py:volumes model.start_from=runs/run output=x", fails=True
    )


def test_standardized_features_and_the_backbones_rate(run):
    net = save_timm(Path("encoder"))
    run(f"{FIT} model=encoder model.standardize=true train.lr=0.01 train.backbone_lr=1e-12")
    shutil.rmtree("encoder")  # a run that trained it all needs nothing else
    model = load_model([Run(Path("runs/run"))])
    module, found = model.network.module.cpu(), []
    assert_close(module.backbone.encoder.net.norm.weight, net.norm.weight)
    for i in range(2):
        image = model.open(Case(0, (ImageFiles((Path(f"{i}.tiff"),)),))).images[0].normalized
        features, mask = module.encode(torch.from_numpy(image[:, :, :])[None])
        found.append(module.standardize(features)[0][:, mask[0, 0] > 0])
    assert_close(torch.cat(found, 1).mean(1), torch.zeros(16), atol=1e-3, rtol=0)
    assert_close(
        torch.cat(found, 1).std(1, correction=0).max(), torch.tensor(1.0), atol=1e-3, rtol=0
    )


def test_a_backbone_factory_moves_with_its_run_and_needs_trust(run, tmp_path, monkeypatch):
    Path("a").mkdir()
    Path("a/own.py").write_text("from torch import nn\ndef make(): return nn.Conv2d(3, 4, 8, 8)\n")
    Path("run.yaml").write_text("task: classification\ndata: slides.csv\ntrain: {epochs: 1}\n")
    run(f"{FIT} model.backbone=a/own.py:make model.heads=2 output=a/run")
    before = probabilities("a/run")
    Path("a").rename("b")
    with pytest.raises(gigatrain.Error, match="--trust-code"):
        gigatrain.load("b/run")
    assert gigatrain.load("b/run", trust_code=True).predict("0.tiff").probabilities == before
    assert load_config(Path("b/run/config.yaml")).model.backbone == f"{tmp_path}/b/own.py:make"
    assert "not both" in run("check run.yaml model.backbone=b/own.py:make model=tiny", fails=True)


def test_a_presets_resolution(run):
    assert load_config(Path("run.yaml"), ["model=uni"]).data.mpp == 0.5
    assert "No problems found" in run(f"check run.yaml model=uni {SMALL} data.val_fraction=0")
    assert "1 warning" in run(f"check run.yaml model=uni {SMALL} data.val_fraction=0 data.mpp=1")
    assert "not a trained run" in run("check run.yaml model.start_from=nowhere", fails=True)
    assert "in lower case" in run("check run.yaml model.tune=None", fails=True)
