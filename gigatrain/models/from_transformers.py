"""Image models from the transformers library, which is an optional dependency."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gigatrain.config.presets import IMAGENET, Statistics
from gigatrain.errors import Error
from gigatrain.models import hub
from gigatrain.models.sources import Source
from gigatrain.models.weights import read_state, stay_random

log = logging.getLogger("gigatrain")

_LABELS = "id2label", "label2id"
# These keys make transformers fetch or select code to run, which a stored run must not do.
_CODE = "auto_map", "attn_implementation", "experts_implementation", "quantization_config"


@contextmanager
def quiet_transformers(name: str) -> Iterator[Any]:
    """Import transformers, and silence its progress bars and its warnings of unused weights."""
    try:
        import transformers
    except ImportError:
        raise Error(
            f"{name} needs transformers. Run: pip install 'gigatrain[transformers]'"
        ) from None
    control = transformers.logging
    level, bars = control.get_verbosity(), control.is_progress_bar_enabled()
    control.set_verbosity_error()
    control.disable_progress_bar()
    try:
        yield transformers
    finally:
        control.set_verbosity(level)
        if bars:
            control.enable_progress_bar()


def _architecture_only(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _architecture_only(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key not in _LABELS + _CODE and not key.startswith("_")
    }


def _config(transformers: Any, source: Source) -> Any:
    args = {key: value for key, value in source.args.items() if key != "input_size"}
    if "model_type" in args:  # a stored run holds the whole config
        return transformers.AutoConfig.for_model(**_architecture_only(args))
    if source.preset and not (source.folder and (source.folder / "config.json").is_file()):
        settings = {"model_type": source.name} | source.preset.args
    else:
        assert source.folder
        settings = hub.read_settings(source.folder / "config.json")
    if "auto_map" in settings or source.name not in transformers.CONFIG_MAPPING:
        raise Error(
            f"{source.repository or source.folder} needs code that transformers "
            f"{transformers.__version__} lacks. Upgrade it, or load the model in a file of your "
            "own, and set model.backbone to file.py:factory."
        )
    published = transformers.AutoConfig.for_model(**_architecture_only(settings))
    if unknown := [key for key in args if not hasattr(published, key)]:
        raise Error(f"model.args: {source.name} has no setting '{unknown[0]}'. Check the name.")
    if hasattr(published, "mask_ratio"):  # a masked autoencoder would hide most of each patch
        settings["mask_ratio"] = 0.0
    return transformers.AutoConfig.for_model(**_architecture_only(settings | args))


def make_network(source: Source, weights: Path | None) -> tuple[Any, dict[str, Any], str | None]:
    """The network, its whole config, and a sentence on any tensors missing from `weights`."""
    with quiet_transformers(source.repository or source.name) as transformers:
        config = _config(transformers, source)
        kind = transformers.MODEL_MAPPING[type(config)]
        kind = kind[0] if isinstance(kind, tuple) else kind
        missing: set[str] = set()
        if weights is None:
            whole = kind(config).float()
        else:
            is_folder = weights.is_dir() and hub.require_weights(weights)
            whole, report = kind.from_pretrained(
                weights if is_folder else None,
                state_dict=None if is_folder else read_state(weights),
                config=config,
                dtype=torch.float32,
                output_loading_info=True,
                use_kernels=False,  # otherwise some layers fetch GPU kernels from the hub
            )
            missing = set(report["missing_keys"])
    net = getattr(whole, "vision_model", whole)  # the image tower of a vision-language model
    if getattr(net, "main_input_name", "pixel_values") != "pixel_values":
        raise Error(f"{source.repository or source.name} takes no images. Check model.name.")
    # A linear pooler is untrained in published ViTs, whose classifiers read the class token.
    if isinstance(getattr(getattr(net, "pooler", None), "dense", None), nn.Linear):
        net.pooler = None
    used = set(net.parameters())
    random = [key for key, p in whole.named_parameters() if key in missing and p in used]
    if len(random) == len(used):
        raise Error(f"{weights} is for another network than {source.name}. Check model.name.")
    settings = _architecture_only(json.loads(config.to_json_string(use_diff=False)))
    return net, settings, stay_random(random, len(used))


def preprocessing(source: Source, config: dict[str, Any], warn: bool) -> tuple[int, Statistics]:
    """The input size, mean and standard deviation, from the model's image processor settings."""
    if source.preset:
        return source.args.get("input_size", source.preset.size), source.preset.statistics
    path = source.folder / "preprocessor_config.json" if source.folder else None
    settings = hub.read_settings(path) if path and path.is_file() else {}
    crop = settings.get("crop_size") if settings.get("do_center_crop", True) else None
    size = source.args.get("input_size") or crop or settings.get("size")
    size = size or config.get("vision_config", config).get("image_size", 224)
    if isinstance(size, dict):
        size = size.get("height") or size["shortest_edge"]
    size = size[0] if isinstance(size, list) else size
    if not settings.get("do_normalize", True):
        return size, ((0.0,) * 3, (1.0,) * 3)
    if settings.get("image_mean") is not None and settings.get("image_std") is not None:
        mean, std = (torch.tensor(settings[k], dtype=float) for k in ("image_mean", "image_std"))  # type: ignore[arg-type]
        return size, (tuple(mean.flatten().tolist()), tuple(std.flatten().tolist()))
    if warn:
        log.warning(
            "%s gives no image_mean and image_std in a preprocessor_config.json, so ImageNet's are "
            "used. If it is a copy of a preset, name that, with the folder as model.pretrained.",
            source.repository or source.folder,
        )
    return size, IMAGENET
