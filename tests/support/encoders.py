"""Tiny models, saved as timm and transformers publish them."""

import json

import safetensors.torch
import timm
import torch

VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 3, "num_heads": 2}
SWIN = {"img_size": 32, "embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4}
MEAN, STD = (0.7, 0.6, 0.65), (0.2, 0.25, 0.3)
_LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
_CONFIGS = {
    "dinov2": ("AutoModel", _LAYERS | {"image_size": 64}),
    "vit": ("AutoModelForImageClassification", _LAYERS | {"intermediate_size": 32}),
    "vit_mae": ("AutoModel", _LAYERS | {"intermediate_size": 32}),
    "swin": (
        "AutoModelForImageClassification",
        {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4},
    ),
}


def save_timm(folder, architecture="vit_tiny_patch16_224", args=VIT, file="model.safetensors"):
    folder.mkdir(parents=True, exist_ok=True)
    net = timm.create_model(architecture, **args).eval()
    settings = {"mean": MEAN, "std": STD, "input_size": [3, 32, 32], "num_classes": 1000}
    settings["classifier"] = net.pretrained_cfg["classifier"]
    config = {"architecture": architecture, "model_args": args, "pretrained_cfg": settings}
    (folder / "config.json").write_text(json.dumps(config))
    save = safetensors.torch.save_file if file.endswith("safetensors") else torch.save
    save(net.state_dict(), folder / file)
    return net


def save_transformers(folder, kind="dinov2", **options):
    import transformers

    auto, settings = _CONFIGS[kind]
    config = transformers.AutoConfig.for_model(kind, **{"image_size": 32} | settings)
    net = getattr(transformers, auto).from_config(config).eval()
    net.save_pretrained(folder, **options)
    processor = {"image_mean": MEAN, "image_std": STD, "size": {"shortest_edge": 36}}
    processor["crop_size"] = {"height": 32, "width": 32}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return net


def publish(cache, repository, revision="a" * 40):
    """The folder for a model's files, as if it had been downloaded into the hub's cache."""
    root = cache / f"models--{repository.replace('/', '--')}"
    (root / "refs").mkdir(parents=True, exist_ok=True)
    (root / "refs" / "main").write_text(revision)
    return root / "snapshots" / revision


def offline_hub(cache, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return cache
