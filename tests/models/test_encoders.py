"""Patch encoders from every source."""

import sys

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.testing import assert_close

from gigatrain import Error, Patchwise
from gigatrain.config.presets import PRESETS, find_preset
from gigatrain.config.schema import Model
from gigatrain.models.build import build
from gigatrain.models.encoders import load_encoder
from gigatrain.models.factories import code_files
from gigatrain.models.patch_encoders import TimmEncoder
from tests.support.classifiers import NEED, resolved, vit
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
        encoder = load_encoder(resolved(name=name))
        assert (encoder.patch, encoder.mean, encoder.std, encoder.mpp) == (32, MEAN, STD, None)
        assert_close(vectors(encoder, x), net.forward_head(net.forward_features(x), True))
    assert build(resolved(name="lab/net"), NEED).misfit is None


@pytest.mark.parametrize("kind", ["dinov2", "vit", "swin", "vit_mae"])
def test_transformers_models_give_their_own_vector(kind, cache, caplog):
    folder, x = publish(cache, "lab/net"), torch.randn(2, 3, 32, 32)
    net = save_transformers(folder, kind, max_shard_size="20KB" if kind == "vit" else "1GB")
    net.config.mask_ratio = 0.0
    output = net.base_model(x)
    expected = output.pooler_output if kind == "swin" else output.last_hidden_state[:, 0]
    for name in (str(folder), "lab/net"):
        encoder = load_encoder(resolved(name=name))
        assert (encoder.patch, encoder.mean, encoder.std) == (32, MEAN, STD)
        assert_close(vectors(encoder, x), expected)
    assert not [record for record in caplog.records if record.name == "gigatrain"]


def test_transformers_fetches_no_kernels_for_a_gpu(tmp_path):
    save_transformers(tmp_path)
    parts = load_encoder(resolved(name=str(tmp_path))).module.modules()
    assert {part.use_kernels for part in parts if hasattr(part, "use_kernels")} == {False}


def test_transformers_weights_from_a_file_or_in_part(tmp_path, caplog):
    net, x = save_transformers(tmp_path / "a"), torch.randn(1, 3, 32, 32)
    save_transformers(tmp_path / "b")
    model = resolved(name=str(tmp_path / "b"), pretrained=tmp_path / "a/model.safetensors")
    assert_close(vectors(load_encoder(model), x), net(x).pooler_output)
    deeper = resolved(name=str(tmp_path / "a"), args={"num_hidden_layers": 3}, tune="none")
    built = build(deeper, NEED)
    assert built.frozen is None and "stay random" in built.misfit
    with pytest.raises(Error, match="no setting 'depth'"):
        build(resolved(name=str(tmp_path / "a"), args={"depth": 3}), NEED)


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
        net = build(resolved(name=name), NEED, weights=False).module
    assert round(sum(p.numel() for p in net.backbone.parameters()) / 1e6) == millions
    assert (net.head.in_features, net.backbone.size) == (width, patch)
    assert find_preset(f"hf-hub:{PRESETS[name].repository}@main") is PRESETS[name]


@pytest.mark.parametrize("name", ["uni", "virchow2", "gigapath", "h-optimus-1"])
def test_presets_follow_their_model_cards(name, cache):
    small, preset = {"embed_dim": 16, "depth": 1, "num_heads": 2, "mlp_ratio": 4}, PRESETS[name]
    net = load_encoder(resolved(name=name, args=small, pretrained=False)).module.encoder.net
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
        encoder = load_encoder(resolved(name=name, args=small, pretrained=pretrained))
        assert_close(vectors(encoder, x), expected)
    assert (encoder.mpp, encoder.mean[0]) == (0.5, 0.707223 if "optimus" in name else 0.485)


def test_midnight_loads_a_weights_file_whose_position_embedding_is_for_518_pixels(tmp_path):
    import transformers

    small = {"hidden_size": 24, "num_hidden_layers": 1}
    published = {"image_size": 518, "patch_size": 14, "use_swiglu_ffn": True}
    config = transformers.Dinov2Config(num_attention_heads=24, **small, **published)
    (net := transformers.Dinov2Model(config).eval()).save_pretrained(tmp_path)
    model = resolved(name="midnight", args=small, pretrained=tmp_path / "model.safetensors")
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
        build(resolved(**settings), NEED)


def test_missing_extras_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(Error, match=r"gigatrain\[transformers\]"):
        build(resolved(name="midnight"), NEED, weights=False)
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
    assert not isinstance(build(resolved(name="tiny"), NEED).module.backbone, Patchwise)
    mine = build(resolved(backbone=f"{__name__}:own", patch=16), NEED).module
    assert mine.backbone(x).shape == (1, 6, 4, 4)
    cnn = load_encoder(resolved(name="tiny", patch=64))
    assert_close(vectors(cnn, x), cnn.module.encoder.net(x).mean((2, 3)))
    resized = vit(patch=64)[0].backbone
    expected = resized.encoder.net(torchvision.transforms.Resize(32)(x))
    assert_close(resized(x).flatten(1), expected)
    tokens = timm.create_model("vit_tiny_patch16_224", num_classes=0, global_pool="", **VIT)
    assert_close(TimmEncoder(tokens, None)(x[..., :32, :32]), tokens(x[..., :32, :32])[:, 0])


def test_an_encoders_identity_is_its_weights_and_shape_not_its_place(tmp_path):
    def identity(folder, **settings):
        return load_encoder(resolved(name=str(tmp_path / folder), **settings)).identity

    save_timm(tmp_path / "a"), save_timm(tmp_path / "b")
    first = identity("a")
    (tmp_path / "a").rename(tmp_path / "c")
    assert identity("c") == first
    others = identity("b"), identity("c", patch=64), identity("c", args={"num_heads": 4})
    assert len({first, *others}) == 4


def test_an_edit_to_a_factorys_imports_is_seen(tmp_path):
    (tmp_path / "parts.py").touch()
    for text, count in (("import os", 1), ("import parts", 2)):
        (tmp_path / "net.py").write_text(text)
        assert len(code_files(f"{tmp_path}/net.py:make")) == count
