"""A network starts from the weights, and with the preprocessing, that its user expects."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
import torchvision
from torch import nn
from torch.testing import assert_close

import gigatrain
from gigatrain.models import backbones
from gigatrain.models.build import NetworkRequirements, build
from gigatrain.models.tuning import transfer
from tests.support.classifiers import resolved
from tests.support.project import weights

NEED = NetworkRequirements(channels=3, outputs=2)


def own(prefix=None, skip=()):
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 1))
    if prefix is not None:
        state = {prefix + k: v for k, v in net.state_dict().items() if k[0] not in skip}
        net.load_state_dict(state, strict=False)
    return net


@pytest.mark.parametrize(
    ("args", "misfit"),
    [
        ({}, None),
        ({"prefix": "module."}, "6 of 6 tensors would stay random, such as '0.weight'."),
        ({"prefix": "", "skip": ["1"]}, "2 of 6 tensors would stay random, such as '1.weight'."),
        ({"prefix": "", "skip": ["2"]}, None),
    ],
)
def test_a_factory_may_leave_only_its_last_layer_random(args, misfit):
    assert build(resolved(name=f"{__name__}:own", args=args), NEED).misfit == misfit


def test_weights_that_do_not_fit_stop_check_and_fit_unless_they_are_meant_to(run):
    line = f"run.yaml model.name={__name__}:own model.args.prefix=module."
    for command in ("check", "fit"):
        assert "set model.partial_weights: true" in run(f"{command} {line}", fails=True)
    assert not Path("runs").exists()
    assert "No problems found" in run(f"check {line} model.partial_weights=true")


@pytest.mark.parametrize(
    ("absent", "needed"),
    [("head", []), ("attention", []), ("backbone.2.", ["backbone.2.weight", "backbone.2.bias"])],
)
def test_another_run_must_give_the_whole_backbone(absent, needed):
    net = build(resolved(name="tiny"), NEED).module
    result = transfer({k: v for k, v in net.state_dict().items() if absent not in k}, net)
    assert result.left and result.needed == needed


@pytest.mark.parametrize(("layers", "unused"), [([1, 1, 1, 1], False), ([2, 1, 1, 1], True)])
def test_a_weights_file_of_a_deeper_network(layers, unused, tmp_path):
    args = {"layers": [1, 1, 1, 1], "channels": [8] * 4}
    source = timm.create_model("resnet18", **args | {"layers": layers})
    torch.save(source.state_dict(), tmp_path / "w.pt")
    misfit = build(resolved(name="resnet18", args=args, pretrained=tmp_path / "w.pt"), NEED).misfit
    assert "lacks 4 layers, such as 'layer1.1.conv1'" in misfit if unused else not misfit


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A small model in a folder that stands for the hub. Without the folder, the hub is gone."""
    (folder := tmp_path / "hub").mkdir()
    args = {"layers": [1, 1, 1, 1], "channels": [8] * 4}
    settings = {"mean": [0.7, 0.6, 0.7], "std": [0.2] * 3, "num_classes": 1000, "classifier": "fc"}
    config = {"architecture": "resnet18", "model_args": args, "pretrained_cfg": settings}
    (folder / "config.json").write_text(json.dumps(config))
    state = timm.create_model("resnet18", **args).state_dict()
    safetensors.torch.save_file(state, folder / "model.safetensors")
    monkeypatch.setattr(
        "timm.models._hub.hf_hub_download", lambda repo_id, filename, **_: str(folder / filename)
    )
    return folder


def test_published_weights_that_fit_only_in_part(hub):
    assert build(resolved(name="hf-hub:lab/net"), NEED).misfit is None
    deeper = build(resolved(name="hf-hub:lab/net", args={"layers": [2, 1, 1, 1]}), NEED)
    assert "stay random, such as 'backbone.net.layer1.1.conv1.weight'" in deeper.misfit


def test_a_hub_model_predicts_without_the_hub(hub, run):
    run("fit run.yaml model.name=hf-hub:lab/net data.mpp=2")
    online = build(
        resolved(name="hf-hub:lab/net", heads=4), NetworkRequirements(3, 2, background=1)
    ).module.eval()
    online.load_state_dict(weights("runs/run"))
    hub.rename("gone")
    offline, x = gigatrain.load("runs/run").module.cpu(), torch.rand(1, 3, 64, 64)
    assert torch.equal(offline(x), online(x))
    assert offline.foreground.level == online.foreground.level == pytest.approx(5)


def test_torchvision_backbones_see_what_their_weights_saw(monkeypatch):
    whole = torchvision.models.googlenet(transform_input=True, aux_logits=False, init_weights=False)
    monkeypatch.setattr(torchvision.models, "get_model", lambda *_, **__: whole.eval())
    backbone = backbones.make_backbone("googlenet", {}, 3, 2, True, pretrained=True)
    x, seen = torch.rand(1, 3, 64, 64), []
    whole.conv1.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    whole(torchvision.transforms.functional.normalize(x, *backbones.IMAGENET))
    assert_close(torchvision.transforms.functional.normalize(x, *backbone.statistics), seen[0])
    monkeypatch.setattr(torchvision.models, "get_model", lambda *_, **__: nn.Identity())
    for name, mean in (("efficientnet_v2_l", 0.5), ("efficientnet_v2_s", 0.485)):
        assert (
            backbones.make_backbone(name, {}, 3, 2, True, pretrained=True).statistics[0][0] == mean
        )


def test_a_run_keeps_the_preprocessing_that_it_began_with(run, monkeypatch):
    monkeypatch.setattr(
        torchvision.models,
        "get_model",
        lambda *_, **__: nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU()),
    )
    line = "fit run.yaml model.name=efficientnet_v2_l"
    with monkeypatch.context() as earlier:
        earlier.setattr(backbones, "_torchvision_statistics", lambda *_: backbones.IMAGENET)
        run(line)
        before = gigatrain.load("runs/run").predict("0.tiff").probabilities
    assert gigatrain.load("runs/run").predict("0.tiff").probabilities == before
    run(f"{line} train.epochs=2")
    run(f"{line} output=new")
    cards = (json.loads(Path(f, "model/model.json").read_text()) for f in ("runs/run", "new"))
    assert [card["preprocessing"]["mean"][0] for card in cards] == [0.485, 0.5]
