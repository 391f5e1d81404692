"""Writes a backbone as timm or transformers saves it, and checks it by loading it with them."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gigatrain.commands.export.program import explained, relative_error
from gigatrain.config.presets import find_preset
from gigatrain.engine import tensors_in
from gigatrain.errors import Error
from gigatrain.models.from_transformers import quiet_transformers
from gigatrain.models.patch_encoders import PatchEncoder
from gigatrain.models.tuning import backbones_in
from gigatrain.patchwise import Patchwise
from gigatrain.tasks.network import Network

_LIBRARIES = "timm", "transformers"
# These arguments say where weights come from, or are replaced by what is written.
_NOT_ARCHITECTURE = "pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path", "cache_dir"


def _library_network(module: nn.Module) -> Any:
    """The network of timm or transformers inside a run's, without our wrappers."""
    (part,) = backbones_in(module)
    part = part.encoder if isinstance(part, Patchwise) else part
    is_wrapper = type(part).__module__.startswith("gigatrain.")
    return part.net if is_wrapper else part


@torch.no_grad()
def write_encoder(merged: nn.Module, network: Network, folder: Path) -> dict[str, Any]:
    """Write the backbone of `merged`, and return a description. `network` is the run's own."""
    read = network.preprocessing
    if network.library not in _LIBRARIES:
        raise Error("the backbone is not a model of timm or transformers by name")
    if read.rank != 2:
        raise Error(f"its kernels are 3D, which {network.library} cannot load")
    ours, net = _library_network(network.module), _library_network(merged)
    wrapper = next((m for m in merged.modules() if isinstance(m, PatchEncoder)), None)
    patch = network.settings.patch
    resized = (wrapper and wrapper.size) or patch or net.pretrained_cfg["input_size"][-1]
    side = (wrapper and wrapper.crop) or resized
    x = torch.randn(2, read.channels, side, side, generator=torch.Generator().manual_seed(0))
    facts = {"library": network.library, "patch": patch, "resized": resized, "cropped": side}
    with explained():
        write = _timm if network.library == "timm" else _transformers
        actual, expected, more = write(net, ours, network, folder, x, resized)
        relative_error(actual, expected, "its output")
    if wrapper and wrapper.with_mean:
        more["features"] = "forward_features: the class token, then the mean of the patch tokens"
    return facts | more


def _timm(
    net: Any, ours: Any, network: Network, folder: Path, x: Tensor, resized: int
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Write the folder. Returns the features of `x` from it and from the run, and notes."""
    import timm

    settings, read = network.settings, network.preprocessing
    args = {k: v for k, v in settings.args.items() if k not in _NOT_ARCHITECTURE}
    if preset := find_preset(settings.name):
        args = {"img_size": x.shape[-1], "init_values": 1e-5} | preset.args | args
    args |= {"in_chans": read.channels, "num_classes": 0}
    # A class cannot stand in config.json, so whoever loads the model has to pass it.
    layers = {"mlp_layer": args.pop("mlp_layer")} if preset and "mlp_layer" in args else {}
    classes = {key: getattr(timm.layers, name) for key, name in layers.items()}
    architecture = preset.architecture if preset else settings.name.partition(".")[0]
    is_whole = hasattr(net, "forward_features")  # a U-Net has only the layers up to its last map
    if is_whole:
        saved = copy.copy(net)
    else:
        saved = timm.create_model(architecture, **args)
        if lacking := saved.load_state_dict(net.state_dict(), strict=False).missing_keys:
            raise Error(f"a U-Net's encoder lacks layers of timm's model, such as '{lacking[0]}'")
    saved.pretrained_cfg = {
        "architecture": architecture,
        "input_size": tuple(x.shape[1:]),
        "fixed_input_size": net.pretrained_cfg.get("fixed_input_size", False),
        "crop_pct": x.shape[-1] / resized,
        "interpolation": "bilinear",
        "mean": read.mean,
        "std": read.std,
        "num_classes": 0,
    }
    saved.to(memory_format=torch.contiguous_format)
    timm.models.save_for_hf(saved, str(folder), model_args=args, safe_serialization=True)
    options = classes if is_whole else {"features_only": True}
    loaded = timm.create_model(f"local-dir:{folder}", pretrained=True, **options).eval()
    notes: dict[str, Any] = {"features": "the model's output" if is_whole else "features_only"}
    notes |= {"arguments": {key: f"timm.layers.{name}" for key, name in layers.items()}}
    return tensors_in(loaded(x))[-1], tensors_in(ours(x))[-1], notes


def _transformers(
    net: Any, ours: Any, network: Network, folder: Path, x: Tensor, resized: int
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """The same for transformers."""
    read, side = network.preprocessing, x.shape[-1]
    with quiet_transformers(network.settings.name) as transformers:
        net.save_pretrained(folder)
        loaded = transformers.AutoModel.from_pretrained(folder, local_files_only=True).eval()
    processor = {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": resized},
        "crop_size": {"height": side, "width": side},
        "resample": 2,  # bilinear
        "image_mean": read.mean,
        "image_std": read.std,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(processor, indent=2) + "\n")
    actual, expected = (model(pixel_values=x, return_dict=True) for model in (loaded, ours))
    key = "last_hidden_state" if expected.get("pooler_output") is None else "pooler_output"
    has_class_token = hasattr(getattr(net, "embeddings", None), "cls_token")
    part = "" if key == "pooler_output" else "[:, 0]" if has_class_token else ", averaged"
    if (order := actual.get("ids_restore")) is not None:  # a masked autoencoder shuffles its tokens
        return actual[key][:, : -order.shape[1]], expected[key][:, :1], {"features": key + part}
    return actual[key], expected[key], {"features": key + part}
