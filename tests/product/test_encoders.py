"""Patch encoders from every source, their tuning, and the pooling above them."""

import copy
import pickle
import sys

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from gigatrain import Error, Patchwise
from gigatrain.config.presets import PRESETS, find_preset
from gigatrain.config.schema import Model
from gigatrain.engine import oracle
from gigatrain.models import tuning
from gigatrain.models.build import NetworkRequirements, build
from gigatrain.models.classifier import Classifier, Standardize
from gigatrain.models.encoders import load_encoder
from gigatrain.models.factories import code_files
from gigatrain.models.patch_encoders import TimmEncoder
from gigatrain.models.tiny import tiny
from tests.support.encoders import (
    MEAN,
    STD,
    SWIN,
    VIT,
    offline_hub,
    publish,
    save_timm,
    save_transformers,
)

NEED = NetworkRequirements(channels=3, outputs=2)


def vit(**settings):
    args = VIT | settings.pop("args", {})
    model = Model(name="vit_tiny_patch16_224", args=args, pretrained=False, **settings)
    return build(model, NetworkRequirements(3, 2, background=1)).module, model


def vectors(encoder, x):
    return encoder.module(x)[:, :, 0, 0]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    return offline_hub(tmp_path / "hub", monkeypatch)


@pytest.mark.parametrize(
    ("architecture", "args", "file"),
    [
        ("vit_tiny_patch16_224", VIT, "model.safetensors"),
        ("swin_tiny_patch4_window7_224", SWIN, "pytorch_model.bin"),
    ],
)
def test_timm_models_give_what_their_classifiers_read(architecture, args, file, cache):
    folder, x = publish(cache, "lab/net"), torch.randn(2, 3, 32, 32)
    net = save_timm(folder, architecture, args, file)
    for name in (str(folder), "hf-hub:lab/net", "lab/net"):
        encoder = load_encoder(Model(name=name))
        assert (encoder.patch, encoder.mean, encoder.std, encoder.mpp) == (32, MEAN, STD, None)
        assert_close(vectors(encoder, x), net.forward_head(net.forward_features(x), True))
    assert build(Model(name="lab/net"), NEED).misfit is None


@pytest.mark.parametrize("kind", ["dinov2", "vit", "swin", "vit_mae"])
def test_transformers_models_give_their_own_vector(kind, cache, caplog):
    folder, x = publish(cache, "lab/net"), torch.randn(2, 3, 32, 32)
    net = save_transformers(folder, kind, max_shard_size="20KB" if kind == "vit" else "1GB")
    net.config.mask_ratio = 0.0
    output = net.base_model(x)
    expected = output.pooler_output if kind == "swin" else output.last_hidden_state[:, 0]
    for name in (str(folder), "lab/net"):
        encoder = load_encoder(Model(name=name))
        assert (encoder.patch, encoder.mean, encoder.std) == (32, MEAN, STD)
        assert_close(vectors(encoder, x), expected)
    assert not [record for record in caplog.records if record.name == "gigatrain"]


def test_transformers_fetches_no_kernels_for_a_gpu(tmp_path):
    save_transformers(tmp_path)
    parts = load_encoder(Model(name=str(tmp_path))).module.modules()
    assert {part.use_kernels for part in parts if hasattr(part, "use_kernels")} == {False}


def test_transformers_weights_from_a_file_or_in_part(tmp_path, caplog):
    net, x = save_transformers(tmp_path / "a"), torch.randn(1, 3, 32, 32)
    save_transformers(tmp_path / "b")
    model = Model(name=str(tmp_path / "b"), pretrained=tmp_path / "a/model.safetensors")
    assert_close(vectors(load_encoder(model), x), net(x).pooler_output)
    deeper = Model(name=str(tmp_path / "a"), args={"num_hidden_layers": 3}, tune="none")
    built = build(deeper, NEED)
    assert built.frozen is None and "stay random" in built.misfit
    with pytest.raises(Error, match="no setting 'depth'"):
        build(Model(name=str(tmp_path / "a"), args={"depth": 3}), NEED)


@pytest.mark.parametrize(
    ("name", "millions", "width", "patch"),
    [
        ("uni", 303, 1024, 256),
        ("uni2-h", 681, 1536, 256),
        ("virchow2", 631, 2560, 224),
        ("h-optimus-0", 1135, 1536, 224),
        ("gigapath", 1135, 1536, 256),
        ("phikon-v2", 303, 1024, 224),
        ("midnight", 1136, 1536, 224),
    ],
)
def test_presets_have_their_published_sizes(name, millions, width, patch):
    with torch.device("meta"):
        net = build(Model(name=name), NEED, weights=False).module
    assert round(sum(p.numel() for p in net.backbone.parameters()) / 1e6) == millions
    assert (net.head.in_features, net.backbone.size) == (width, patch)
    assert find_preset(f"hf-hub:{PRESETS[name].repository}@main") is PRESETS[name]


@pytest.mark.parametrize("name", ["uni", "virchow2", "gigapath", "h-optimus-1"])
def test_presets_follow_their_model_cards(name, cache):
    small, preset = {"embed_dim": 16, "depth": 1, "num_heads": 2, "mlp_ratio": 4}, PRESETS[name]
    net = load_encoder(Model(name=name, args=small, pretrained=False)).module.encoder.net
    (folder := publish(cache, preset.repository)).mkdir(parents=True)
    torch.save(net.state_dict(), folder / "pytorch_model.bin")
    x, transforms = torch.randn(1, 3, preset.patch, preset.patch), torchvision.transforms
    if name == "virchow2":
        tokens = net.forward_features(x)
        expected = torch.cat([tokens[:, 0], tokens[:, 5:].mean(1)], 1)
    else:
        transform = transforms.CenterCrop(224) if name == "gigapath" else transforms.Resize(224)
        expected = net.forward_features(transform(x))[:, 0]
    for pretrained in (True, folder, folder / "pytorch_model.bin"):
        encoder = load_encoder(Model(name=name, args=small, pretrained=pretrained))
        assert_close(vectors(encoder, x), expected)
    assert (encoder.mpp, encoder.mean[0]) == (0.5, 0.707223 if "optimus" in name else 0.485)


def test_midnight_loads_a_weights_file_whose_position_embedding_is_for_518_pixels(tmp_path):
    import transformers

    small = {"hidden_size": 24, "num_hidden_layers": 1}
    published = {"image_size": 518, "patch_size": 14, "use_swiglu_ffn": True}
    config = transformers.Dinov2Config(num_attention_heads=24, **small, **published)
    (net := transformers.Dinov2Model(config).eval()).save_pretrained(tmp_path)
    model = Model(name="midnight", args=small, pretrained=tmp_path / "model.safetensors")
    x = torch.randn(1, 3, 224, 224)
    assert_close(vectors(load_encoder(model), x), net(x).pooler_output)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "uni"}, "ask for access at https://huggingface.co/MahmoodLab/uni.*hf auth login"),
        ({"name": "hf-hub:lab/gated"}, "ask for access at https://huggingface.co/lab/gated"),
        ({"name": "uni2h"}, "Did you mean 'uni2-h'"),
        ({"name": "./nowhere"}, "nowhere is not a folder"),
        ({"name": "tiny", "heads": 5}, "must divide the 64 features"),
        ({"name": "tiny", "tune": 6}, "has only 5 blocks"),
        ({"backbone": f"{__name__}:own"}, "set model.patch"),
        ({"name": f"{__name__}:own", "tune": "none"}, "model.tune: .* has no part named backbone"),
        ({"name": "test_resnet", "pretrained": False, "patch": 32, "batchnorm": "train"}, "frozen"),
    ],
)
def test_mistakes_name_the_fix(settings, message, cache):
    with pytest.raises(Error, match=message):
        build(Model(**settings), NEED)


def test_missing_extras_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(Error, match=r"gigatrain\[transformers\]"):
        build(Model(name="midnight"), NEED, weights=False)
    with pytest.raises(Error, match=r"gigatrain\[lora\]"):
        vit(tune="lora")


def test_a_folder_does_not_shadow_a_published_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("resnet18", "uni", "tiny", "mine"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").touch()
        assert Model(name=name).name == (str(tmp_path / name) if name == "mine" else name)
        assert Model(name=f"./{name}").name == str(tmp_path / name)


def own(in_channels):
    return nn.Sequential(nn.Flatten(), nn.Linear(in_channels * 16 * 16, 6))


def test_patches_of_own_backbones_cnns_and_other_sizes():
    x = torch.randn(1, 3, 64, 64)
    assert not isinstance(build(Model(name="tiny"), NEED).module.backbone, Patchwise)
    mine = build(Model(backbone=f"{__name__}:own", patch=16), NEED).module
    assert mine.backbone(x).shape == (1, 6, 4, 4)
    cnn = load_encoder(Model(name="tiny", patch=64))
    assert_close(vectors(cnn, x), cnn.module.encoder.net(x).mean((2, 3)))
    resized = vit(patch=64)[0].backbone
    expected = resized.encoder.net(torchvision.transforms.Resize(32)(x))
    assert_close(resized(x).flatten(1), expected)
    tokens = timm.create_model("vit_tiny_patch16_224", num_classes=0, global_pool="", **VIT)
    assert_close(TimmEncoder(tokens, None)(x[..., :32, :32]), tokens(x[..., :32, :32])[:, 0])


def test_an_encoders_identity_is_its_weights_and_shape_not_its_place(tmp_path):
    def identity(folder, **settings):
        return load_encoder(Model(name=str(tmp_path / folder), **settings)).identity

    save_timm(tmp_path / "a"), save_timm(tmp_path / "b")
    first = identity("a")
    (tmp_path / "a").rename(tmp_path / "c")
    assert identity("c") == first
    others = identity("b"), identity("c", patch=64), identity("c", args={"num_heads": 4})
    assert len({first, *others}) == 4


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: timm.create_model("vit_tiny_patch16_224", **VIT), ["Block"] * 3),
        (
            lambda: timm.create_model("swin_tiny_patch4_window7_224", **SWIN),
            ["SwinTransformerBlock"] * 4,
        ),
        (lambda: timm.create_model("resnet18", channels=[4] * 4), ["BasicBlock"] * 8),
        (tiny, ["Conv2d"] * 5),
    ],
)
def test_blocks(make, expected):
    assert [type(block).__name__ for block in tuning.blocks(make())] == expected


def test_frozen_layers_cost_no_backward():
    flops, x = {}, torch.randn(1, 3, 64, 64)
    for choice in ("none", 1, 2, "all"):
        net = vit(tune=choice)[0]
        loss = net(x).sum()
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        flops[choice] = counter.get_total_flops()
        if choice == 1:
            parameters = net.backbone.encoder.net.named_parameters()
            trained = {key[:8] for key, p in parameters if p.grad is not None}
            assert trained == {"blocks.2", "norm.wei", "norm.bia"}
    block = flops[2] - flops[1]
    assert flops["none"] < block / 10 and flops[1] < 1.1 * block and flops["all"] > 3 * block


@pytest.mark.parametrize("choice", ["none", "lora", 1, "all"])
def test_dropout_is_off_only_in_a_frozen_backbone(choice):
    (net, model), x = vit(tune=choice, args={"proj_drop_rate": 0.5}), torch.randn(1, 3, 32, 32)
    tuning.set_training(nn.Sequential(net), model)
    assert net(x).equal(net(x)) == (choice == "none") and net.head.training


@pytest.mark.parametrize("name", ["vit", "tiny"])
def test_lora_trains_adapters_alone_and_merges_into_a_plain_network(name):
    def make(**settings):
        if name == "vit":
            return vit(**settings)[0].eval()
        return build(Model(name="tiny", **settings), NEED).module

    net, x = make(tune="lora"), torch.randn(1, 3, 64, 64)
    trained = {key: p for key, p in net.backbone.named_parameters() if p.requires_grad}
    assert len(trained) == 2 * (12 if name == "vit" else 5) and all("lora_" in k for k in trained)
    before = net(x)
    for parameter in trained.values():
        nn.init.normal_(parameter, std=0.1)
    assert not torch.allclose(net(x), before)
    for settings in ({}, {"tune": "lora"}, {"tune": "lora", "lora_rank": 2}):
        other = make(**settings)
        assert not tuning.transfer(net.state_dict(), other).left
        assert_close(other(x), net(x))


def test_each_head_is_a_softmax_over_the_foreground_patches():
    net, x = vit(heads=4)[0].double(), torch.randn(1, 3, 70, 100).double()
    nn.init.normal_(net.attention.score.weight)
    x[..., 32:, :64] = net.foreground.level / 3
    features, mask = net.features(x)
    assert mask[0, 0].tolist() == [[1, 1, 1, 1], [0, 0, 1, 1], [0, 0, 1, 1]]
    keep = mask.flatten() > 0
    weights = net.attention(features).log().flatten(2)[0][:, keep].softmax(1)
    parts = features.flatten(2)[0][:, keep].chunk(4)
    pooled = torch.cat([part @ weight for part, weight in zip(parts, weights, strict=True)])
    logits, heat, spans = net.explain(x, 16)
    assert_close(logits[0], net.head(pooled))
    assert_close(net.classify(features, mask), net(x))
    assert_close(heat.flatten()[keep], weights.mean(0) * keep.sum())
    assert heat.flatten()[~keep].isnan().all() and spans == [70 / 32, 100 / 32]


def test_several_heads_stream_exactly_in_one_pass():
    net = Classifier(tiny(), 64, 2, "attention", heads=4, standardize=True).double()
    x = torch.randn(1, 3, 101, 139).double()
    net.standardize.fit(Standardize.moments(*net.features(x)).detach())
    comparison = oracle.compare(net, (x,), tile=40)
    assert comparison.error < 1e-9 and not comparison.plan.gathered
    assert [sweep.tiles > 1 for sweep in comparison.plan.sweeps] == [True]


def test_standardizing_uses_the_foreground_and_spares_dead_channels():
    features, mask = 100 + torch.randn(1, 3, 9, 9), (torch.rand(1, 1, 9, 9) > 0.5).float()
    features[:, 2] = 0
    layer = Standardize(3, 2)
    layer.fit(Standardize.moments(features * mask, mask))
    kept = layer(features).flatten(2)[0][:2, mask.flatten() > 0]
    assert_close(kept.mean(1), torch.zeros(2), atol=1e-4, rtol=0)
    assert_close(kept.std(1, correction=0), torch.ones(2))
    assert layer.std[2] > 0.01


def test_a_classifier_pickled_without_the_newer_parts():
    net, x = Classifier(tiny(), 64, 2, "attention"), torch.randn(1, 3, 32, 32)
    old = copy.deepcopy(net)
    del old.standardize
    assert pickle.loads(pickle.dumps(old))(x).equal(net(x))


def test_an_edit_to_a_factorys_imports_is_seen(tmp_path):
    (tmp_path / "parts.py").touch()
    for text, count in (("import os", 1), ("import parts", 2)):
        (tmp_path / "net.py").write_text(text)
        assert len(code_files(f"{tmp_path}/net.py:make")) == count
